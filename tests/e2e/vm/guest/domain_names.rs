//! `domainNames` with the native `queue` statement, which the other tests' kernel may lack, and with IPVS.

use std::net::SocketAddr;

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::run_with_input;
use fairlead_testkit::vm::assert_in_guest;

use super::ipvs::Service;
use crate::domain_names::fixture::{API, BACKEND_PORT, LONG_TTL, Node, records, service};

#[test]
#[ignore = "runs in the virtual machine"]
fn an_answer_from_an_ipvs_service_is_held_by_the_native_queue() {
    assert_in_guest();
    let mut node = Node::new(Topology::Routed).unwrap();
    let netns = node.fixture.netns().clone();
    let server = node.fixture.outside(1);
    Service::start_proxy(&netns);
    let mut rules = String::new();
    for (address, backend) in service(1).into_iter().zip(node.coredns.addresses()) {
        netns.run(&format!("ip addr add {address} dev kube-ipvs0"));
        let virtual_server = SocketAddr::new(address, 53);
        let backend = SocketAddr::new(*backend, BACKEND_PORT);
        rules += &format!("-A -u {virtual_server} -s rr\n-a -u {virtual_server} -r {backend} -m\n");
    }
    run_with_input(netns.command("ipvsadm").arg("--restore"), &rules);
    node.apply([]);
    let hold = netns.run("nft list chain inet fairlead-dns hold");
    assert!(hold.contains("queue flags bypass"), "{hold}");

    assert_dropped(&node.calls(&server));
    node.zone.set(API, records(API, LONG_TTL, &server));
    node.ask(&node.web, &service(1), API);
    assert_answered(&node.calls(&server));
}
