//! Ingress and egress isolation in both families, and the node's own access to its pods.

use fairlead_testkit::pods::{Host, Outcome, assert_answered, assert_dropped};
use fairlead_testkit::sctp::Servers;
use serde_json::json;

use super::{routed_node, sctp, tcp_and_udp};
use crate::linux::fixture::wait_for_all;
use crate::linux::objects::*;

#[test]
#[ignore = "runs in the virtual machine"]
fn pods_are_isolated_in_tcp_udp_and_sctp() {
    let mut fixture = routed_node();
    let web = fixture.pod(1);
    let client = fixture.pod(2);
    let stranger = fixture.outside(1);
    let node = fixture.node.clone();
    let allowed = [(&client, &web, 80), (&node, &web, 81)];
    // Only the server's ingress policy denies the first two, and only the client's egress policy the rest.
    let denied = [
        (&stranger, &web, 80),
        (&stranger, &web, 81),
        (&client, &stranger, 80),
        (&client, &node, 80),
    ];
    let plain = |(from, to, port)| tcp_and_udp(from, to, port);
    let associations = |(from, to, port)| sctp(from, to, port);
    let allowed_sctp = allowed.map(associations).concat();
    let denied_sctp = denied.map(associations).concat();
    let mut servers = Servers::default();
    assert_answered(&denied.map(plain).concat());
    servers.assert_verdicts(&denied_sctp, &[]);

    fixture.stage(link("client", "web", 80));
    fixture.apply([local("web", &web), local("client", &client)]);
    assert_answered(&allowed.map(plain).concat());
    assert_dropped(&[denied.map(plain).concat(), tcp_and_udp(&client, &web, 81)].concat());
    servers.assert_verdicts(&allowed_sctp, &denied_sctp);

    // A port that is open in one protocol stays closed in the others.
    let ports = json!([{"protocol": "SCTP", "port": 81}, {"protocol": "TCP", "port": 80}]);
    fixture.apply([ingress("by-protocol", "web", json!([{"ports": ports}]))]);
    assert_dropped(&tcp_and_udp(&stranger, &web, 81));
    servers.assert_verdicts(&sctp(&stranger, &web, 81), &sctp(&stranger, &web, 80));
}

#[test]
#[ignore = "runs in the virtual machine"]
fn an_address_is_admitted_for_as_long_as_the_node_has_it() {
    let mut fixture = routed_node();
    let web = fixture.pod(1);
    fixture.apply([local("web", &web), deny_all()]);
    assert_answered(&tcp_and_udp(&fixture.node, &web, 80));

    // The Node object does not list these.
    let addresses @ [v4, v6] = ["192.0.2.7", "2001:db8:5::7"];
    fixture.netns().run(&format!(
        "ip addr add {v4} dev eth0; ip addr add {v6} dev eth0 nodad"
    ));
    let node = Host::new(fixture.netns(), addresses.map(|address| address.parse().unwrap()));
    wait_for_all(&tcp_and_udp(&node, &web, 80), Outcome::Answered);

    fixture.netns().run(&format!(
        "ip addr del {v4}/32 dev eth0; ip addr del {v6}/128 dev eth0"
    ));
    let next_owner = fixture.remote_at(&addresses);
    wait_for_all(&tcp_and_udp(&next_owner, &web, 80), Outcome::Dropped);
}
