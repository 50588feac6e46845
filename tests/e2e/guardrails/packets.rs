//! What guardrails do to packets on Linux, including the faults that other implementations have shipped.

use std::net::IpAddr;

use fairlead_testkit::pods::{
    Datagram, Flow, Host, Payload, Probe, Topology, Traffic, assert_answered, assert_arrive, assert_dropped,
    assert_lost,
};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::objects::*;
use crate::linux::fixture::{Fixture, on_port, tcp, udp};
use crate::linux::link_scope::Pod;
use crate::linux::objects::{deny_all, egress, ingress, labelled, local, pods, remote, with};
use crate::linux::ruleset::nft;
use crate::windows::objects::node;

fn from(action: &str, peer: Value) -> Value {
    json!({"action": action, "from": [peer]})
}

fn every_pod() -> Value {
    json!({"namespaces": {}})
}

fn everywhere() -> Value {
    json!({"networks": ["0.0.0.0/0", "::/0"]})
}

fn app(name: &str) -> Value {
    json!({"pods": pods(name)})
}

/// Only `web` is its subject.
fn for_web(name: &str, tier: &str, rules: Value) -> Value {
    with(guardrail(name, tier, 1, rules), "spec/subject", app("web"))
}

/// Returns a node with the local pod `web`, and a pod `client` on another node.
fn web_and_client(mut fixture: Fixture) -> (Fixture, Host, Host) {
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    fixture.stage([local("web", &web), remote("client", &client)]);
    (fixture, web, client)
}

#[test]
fn a_pass_in_the_last_tier_allows() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let rules = [on_udp(from("Pass", app("client")), 80), from("Deny", every_pod())];
    fixture.apply([for_web("last", "Baseline", json!({"ingress": rules}))]);
    assert_answered(&udp(&client, &web, 80));
    assert_dropped(&udp(&client, &web, 81));
}

#[test]
fn a_pass_for_one_port_beside_a_rule_for_all_still_reaches_the_lower_tiers() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let pass = |port| on_udp(from("Pass", app("client")), port);
    let rules = [pass(80), pass(81), from("Accept", app("client"))];
    fixture.apply([
        for_web("admin", "Admin", json!({"ingress": rules})),
        ingress(
            "web",
            "web",
            json!([{"ports": [{"protocol": "UDP", "port": 81}]}]),
        ),
    ]);
    assert_answered(&[udp(&client, &web, 81), udp(&client, &web, 82)].concat());
    assert_dropped(&udp(&client, &web, 80));
}

#[test]
fn probes_reach_a_pod_that_only_a_cluster_policy_selects_and_every_protocol_is_denied() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let (mut fixture, web, client) = web_and_client(require!(Fixture::new(topology)));
        let outside = fixture.outside(1);
        let rules = json!({"ingress": [from("Deny", every_pod())], "egress": [to("Deny", everywhere())]});
        fixture.apply([for_web("closed", "Admin", rules)]);
        // No neighbour is known yet, so these need neighbour discovery too.
        assert_answered(&[tcp(&fixture.node, &web, 80), tcp(&outside, &web, 80)].concat());
        let pings = [
            client.probes(&web, Traffic::Ping),
            web.probes(&outside, Traffic::Ping),
        ];
        assert_dropped(
            &[
                pings.concat(),
                on_port(&client, &web, 80),
                tcp(&web, &fixture.node, 80),
            ]
            .concat(),
        );
    }
}

#[test]
fn a_nodes_peer_does_not_match_the_pods_on_the_node() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let other_node = fixture.outside(1);
    let addresses = Vec::from_iter(other_node.addresses().iter().map(ToString::to_string));
    fixture.apply([
        node("n2", &[&addresses[0], &addresses[1]]),
        admin_egress("nodes", "Deny", json!({"nodes": {}})),
    ]);
    assert_answered(&tcp(&web, &client, 80));
    assert_dropped(&[tcp(&web, &other_node, 80), tcp(&web, &fixture.node, 80)].concat());
}

#[test]
fn baseline_does_not_override_network_policy_nor_match_the_source_port() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let mut rule = from("Deny", app("client"));
    rule["protocols"] = json!([{"tcp": {"destinationPort": {"number": 40_000}}}]);
    fixture.apply([for_web("baseline", "Baseline", json!({"ingress": [rule]}))]);
    assert_dropped(&tcp(&client, &web, 40_000));
    for probe in tcp(&client, &web, 80) {
        assert!(Flow::open_from(&probe, 40_000).reaches_server());
    }
    fixture.apply([ingress("web", "web", json!([{"from": [pods("client")]}]))]);
    assert_answered(&tcp(&client, &web, 40_000));
}

#[test]
fn a_host_network_pod_in_a_denied_namespace_does_not_block_its_node() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let other_node = fixture.outside(1);
    let rules = json!({"ingress": [from("Deny", every_pod())], "egress": [to("Deny", every_pod())]});
    fixture.apply([
        with(remote("daemon", &other_node), "spec/hostNetwork", true),
        for_web("closed", "Admin", rules),
    ]);
    assert_answered(&[tcp(&other_node, &web, 80), tcp(&web, &other_node, 80)].concat());
    assert_dropped(&[tcp(&client, &web, 80), tcp(&web, &client, 80)].concat());
}

#[test]
fn an_unknown_peer_or_subject_is_not_skipped() {
    let unknown_subject = with(
        admin_egress("unknown", "Deny", app("client")),
        "spec/subject",
        json!({}),
    );
    let unknown_peer = |action| admin_egress("unknown", action, json!({}));
    for policy in [unknown_peer("Deny"), unknown_peer("Pass"), unknown_subject] {
        let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
        // A file with a fault is never in force in full, so the fixture cannot wait for that.
        fixture.stage([policy]);
        fixture.launch();
        fixture.agent().wait_ready();
        assert_dropped(&tcp(&web, &client, 80));
        assert_answered(&tcp(&client, &web, 80));
    }
}

#[test]
fn a_pod_that_reaches_itself_through_a_service_is_exempt_only_from_network_policy() {
    let (mut fixture, web, _) = web_and_client(require!(Fixture::routed()));
    let service: IpAddr = "198.51.100.200".parse().unwrap();
    let backend = web.addresses()[0];
    nft(
        fixture.netns(),
        &format!(
            "table ip services {{
                chain to {{ type nat hook prerouting priority dstnat; ip daddr {service} dnat to {backend}; }}
                chain back {{ type nat hook postrouting priority srcnat; ip saddr {backend} masquerade; }}
            }}"
        ),
    );
    let hairpin = |port| {
        let probe = udp(&web, &web, port).remove(0);
        [Probe {
            via: Some((service, port).into()),
            ..probe
        }]
    };
    let deny = |port| json!({"ingress": [on_udp(from("Deny", app("web")), port)]});
    fixture.apply([
        for_web("admin", "Admin", deny(80)),
        for_web("baseline", "Baseline", deny(81)),
    ]);
    assert_dropped(&[hairpin(80), hairpin(81)].concat());
    assert_answered(&hairpin(82));

    fixture.apply([deny_all()]);
    assert_dropped(&hairpin(80));
    assert_answered(&[hairpin(81), hairpin(83)].concat());
}

#[test]
fn node_local_dns_is_behind_the_admin_tier() {
    let (mut fixture, web, _) = web_and_client(require!(Fixture::routed()));
    fixture.netns().run("ip addr add 192.0.2.53/32 dev lo");
    let cache = Host::new(fixture.netns(), ["192.0.2.53".parse().unwrap()]);
    let to_dns_pods = json!([{"to": [{"namespaceSelector": {}}]}]);
    let rules = json!({"egress": [on_udp(to("Deny", networks(&cache)), 53)]});
    fixture.apply([
        egress("dns", "web", to_dns_pods),
        for_web("admin", "Admin", rules),
    ]);
    assert_answered(&tcp(&web, &cache, 53));
    assert_dropped(&udp(&web, &cache, 53));
}

#[test]
fn a_new_pod_that_escaped_a_deny_loses_only_its_forbidden_connections() {
    let (mut fixture, web, client) = web_and_client(require!(Fixture::routed()));
    let late = fixture.remote_pod(2);
    fixture.apply([]);
    let older = Flow::open(&udp(&client, &web, 80)[0]);
    let rules = [
        on_udp(from("Pass", app("client")), 81),
        on_udp(from("Pass", every_pod()), 82),
        from("Deny", app("client")),
    ];
    fixture.apply([for_web("admin", "Admin", json!({"ingress": rules}))]);
    let [escaped, passed] = [80, 81].map(|port| Flow::open(&udp(&late, &web, port)[0]));

    fixture.stage([labelled(remote("late", &late), "client")]);
    fixture.write();
    wait_until("the connection to be terminated", TIMEOUT, || {
        !escaped.reaches_server()
    });
    assert!(passed.reaches_server() && older.reaches_server());
}

#[test]
fn on_a_bridge_a_subject_loses_only_the_link_scope_traffic_that_a_rule_could_deny() {
    let mut fixture = require!(Fixture::new(Topology::Bridged));
    let [web, denied, friend] = [1, 2, 3].map(|number| Pod::new(&fixture, Topology::Bridged, number));
    fixture.stage([
        local("web", &web.host),
        local("denied", &denied.host),
        local("friend", &friend.host),
    ]);
    let udp_to = |sender: &Pod, receiver: &Pod, port| {
        let own = receiver.host.addresses()[1].to_string();
        let mut datagrams = sender.to_pod(receiver);
        let link_local = datagrams[0].source.to_string();
        datagrams.push(Datagram::new(&sender.host, &link_local, &receiver.host, &own));
        datagrams.retain(|datagram| matches!(datagram.payload, Payload::Udp(_)));
        Vec::from_iter(
            datagrams
                .into_iter()
                .map(|datagram| datagram.carrying(Payload::Udp(port))),
        )
    };
    fixture.apply([for_web(
        "admin",
        "Admin",
        json!({"ingress": [from("Pass", app("denied"))]}),
    )]);
    assert_arrive(&udp_to(&denied, &web, 80));

    let rules = json!({
        "ingress": [on_udp(from("Deny", app("denied")), 80)],
        "egress": [on_udp(to("Deny", app("denied")), 80)],
    });
    fixture.apply([for_web("admin", "Admin", rules)]);
    // The ports' table is written after the main one.
    wait_until("the port to be closed", TIMEOUT, || {
        fixture
            .netns()
            .run("nft list table netdev fairlead")
            .contains("@senders")
    });
    assert_lost(&udp_to(&denied, &web, 80));
    assert_arrive(&udp_to(&denied, &web, 81));
    let mut from_own_address = udp_to(&friend, &web, 80);
    from_own_address.retain(|datagram| friend.host.addresses().contains(&datagram.source));
    assert_arrive(&from_own_address);
    assert_lost(&udp_to(&web, &denied, 80));
    assert_arrive(&udp_to(&web, &denied, 81));
}
