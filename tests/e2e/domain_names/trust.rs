//! Only a trusted resolver's answer teaches, and only the pod that it was sent to.

use std::net::{SocketAddr, UdpSocket};

use fairlead_testkit::dns::{Query, Reply, send_as};
use fairlead_testkit::pods::{Outcome, Topology, assert_answered, assert_dropped};
use fairlead_testkit::require;
use serde_json::json;

use super::fixture::*;
use crate::linux::fixture::{udp, wait_for_all};
use crate::linux::objects::{local, namespace};

#[test]
fn another_pods_answer_and_an_untrusted_resolvers_teach_nothing() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        let [neighbour, tenant] = [2, 3].map(|number| node.fixture.pod(number));
        let [server, public] = [1, 53].map(|number| node.fixture.outside(number));
        let on_the_node = node.fixture.node.clone();
        let untrusted = [&tenant, &public, &on_the_node];
        let _resolvers = untrusted.map(|host| node.zone.serve(host, 53));
        // Trust goes by the address that the pod asked, though the backend is the same.
        add_service(&node.fixture, 2, &node.coredns);
        node.apply([
            local("neighbour", &neighbour),
            namespace("tenant", json!({})),
            local("tenant/dns", &tenant),
        ]);

        node.look_up(&neighbour, API, LONG_TTL, &server);
        assert_answered(&calls(&neighbour, &server));
        let held = node.fixture.count(HELD);
        for host in untrusted {
            node.ask(&node.web, host.addresses(), API);
        }
        node.ask(&node.web, &service(2), API);
        assert_dropped(&node.calls(&server));
        node.ask(&tenant, &service(0), API);
        assert_eq!(
            node.fixture.count(HELD),
            held,
            "nor is an answer held for a pod with no such rule"
        );

        node.ask(&node.web, &service(0), API);
        assert_answered(&node.calls(&server));
    }
}

#[test]
fn a_forged_answer_teaches_nothing() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        let forger = node.fixture.pod(2);
        let [forged, genuine] = [1, 2].map(|number| node.fixture.outside(number));
        node.apply([namespace("tenant", json!({})), local("tenant/forger", &forger)]);

        for (family, cluster_ip) in service(0).into_iter().enumerate() {
            // The lookup leaves a conntrack entry, which a forged answer can match.
            let socket = node
                .web
                .netns()
                .enter(|| UdpSocket::bind((node.web.addresses()[family], 0)));
            let socket = socket.unwrap();
            Query::new(cluster_ip, API).send_on(&socket).unwrap();
            let victim = socket.local_addr().unwrap();
            let backend = SocketAddr::new(node.coredns.addresses()[family], BACKEND_PORT);
            let answer = |server| Reply::new(API, cluster_ip.is_ipv6(), &records(API, LONG_TTL, server));
            let own = SocketAddr::new(forger.addresses()[family], 53);
            for source in [backend, SocketAddr::new(cluster_ip, 53), own] {
                send_as(&forger, source, victim, &answer(&forged));
            }
            send_as(&node.coredns, backend, victim, &answer(&genuine));
        }
        wait_for_all(&node.calls(&genuine), Outcome::Answered);
        assert_dropped(&node.calls(&forged));
    }
}

#[test]
fn a_name_grants_no_access_to_dns_and_allows_nothing_without_a_trusted_resolver() {
    let mut node = require!(Node::new(Topology::Routed));
    let server = node.fixture.outside(1);
    node.fixture.spec = node.fixture.spec.clone().without("--trusted-resolvers");
    node.fixture.apply([]);
    node.look_up(&node.web, API, LONG_TTL, &server);
    assert_dropped(&node.calls(&server));
    node.fixture
        .agent()
        .wait_for_log(&["domainNames", "--trusted-resolvers"]);

    let queries = udp(&node.web, &node.coredns, 53);
    assert_answered(&queries);
    node.fixture.apply([allow_only([allow_names(&PATTERNS)])]);
    assert_dropped(&queries);
}
