//! The order of evaluation, and what each kind of peer matches.

use fairlead_model::dns;
use fairlead_model::plan::Action::{Accept, Deny, Pass};
use fairlead_model::plan::{Decision, DefaultAction};
use fairlead_model::ports::Protocol::{Tcp, Udp};

use super::*;
use crate::tests::objects::{self, named};
use crate::{Lookup, Reason, evaluate_after};

fn network_policy(ports: &str) -> Change {
    Change::Policies(Delta::Put(objects::egress("own", [objects::rule([], ports)])))
}

fn to_server(fixture: &Fixture, port: u16) -> Verdict {
    fixture.verdict(at_its_address(&server()), Tcp, port)
}

fn between<'a>(from: TrafficPeer<'a>, to: TrafficPeer<'a>, port: u16) -> Connection<'a> {
    let protocol = Tcp;
    Connection {
        from,
        to,
        protocol,
        port,
    }
}

#[test]
fn priority_then_name_then_position_orders_rules() {
    let fixture = Fixture::new([
        admin("a", 2, [rule(Deny, all_pods(), "all")]),
        admin("c", 1, [rule(Accept, all_pods(), "1-4")]),
        admin(
            "b",
            1,
            [rule(Accept, all_pods(), "1"), rule(Deny, all_pods(), "1-2")],
        ),
    ]);
    assert_eq!(
        [1, 2, 3, 5].map(|port| fixture.reaches_server(port)),
        [true, false, true, false]
    );
}

#[test]
fn an_admin_rule_overrides_network_policy_both_ways() {
    let rules = [rule(Deny, all_pods(), "1"), rule(Accept, all_pods(), "2")];
    let fixture = Fixture::new([admin("a", 0, rules)]).with(network_policy("1,3"));
    assert_eq!(
        [1, 2, 3, 4].map(|port| fixture.reaches_server(port)),
        [false, true, true, false]
    );
}

#[test]
fn baseline_never_overrides_network_policy() {
    let rules = [rule(Deny, all_pods(), "1"), rule(Accept, all_pods(), "2")];
    let fixture = Fixture::new([baseline("b", 0, rules)]);
    assert_eq!([1, 2].map(|port| fixture.reaches_server(port)), [false, true]);
    let fixture = fixture.with(network_policy("1"));
    assert_eq!([1, 2].map(|port| fixture.reaches_server(port)), [true, false]);
    assert!(fixture.plan().peer_sets.is_empty());
}

#[test]
fn a_pass_for_one_port_beside_a_rule_for_all_keeps_the_lower_tiers() {
    let mut pass = rule(Pass, all_pods(), "1-2");
    pass.name = Some("delegate".into());
    let fixture = Fixture::new([
        admin("a", 0, [pass]),
        admin("later", 1, [rule(Deny, all_pods(), "all")]),
        baseline(
            "b",
            0,
            [rule(Accept, all_pods(), "9"), rule(Deny, all_pods(), "2")],
        ),
    ]);
    assert_eq!(
        [1, 2, 9].map(|port| fixture.reaches_server(port)),
        [true, false, false]
    );

    let verdict = to_server(&fixture, 2);
    let (Reason::Cluster(denied), [passed]) = (&verdict.egress, &verdict.passes.egress[..]) else {
        panic!("{verdict:?}");
    };
    let named = [passed, denied].map(|found| (found.tier, &*found.origin.policy.name, found.origin.rule));
    assert_eq!(
        named,
        [(ClusterTier::Admin, "a", 0), (ClusterTier::Baseline, "b", 1)]
    );
    assert_eq!(passed.rule_name.as_deref(), Some("delegate"));
}

#[test]
fn a_pass_in_the_last_tier_allows() {
    let rules = [rule(Pass, all_pods(), "1"), rule(Deny, all_pods(), "all")];
    let fixture = Fixture::new([baseline("b", 0, rules)]);
    assert_eq!([1, 2].map(|port| fixture.reaches_server(port)), [true, false]);
    assert_eq!(to_server(&fixture, 1).egress, Reason::NotIsolated);
}

#[test]
fn a_subject_is_not_isolated_and_an_empty_selection_matches_nothing() {
    let nobody = || ClusterPeer::Pods(of_team("blue"));
    let rules = [Pass, Accept, Deny].map(|action| rule(action, nobody(), "all"));
    let fixture = Fixture::new([admin("a", 0, rules), admin("b", 1, [rule(Deny, all_pods(), "1")])]);
    assert_eq!([1, 2].map(|port| fixture.reaches_server(port)), [false, true]);
}

#[test]
fn host_network_pods_are_neither_subjects_nor_in_a_deny_set() {
    let on_host = |pod| Pod {
        host_network: true,
        ..pod
    };
    let fixture = Fixture::new([admin("a", 0, [rule(Deny, all_pods(), "all")])]);
    assert!(!fixture.reaches_server(80));
    let fixture = fixture.with(Change::RemotePods(Delta::Put(on_host(server()))));
    assert!(fixture.reaches_server(80));
    let fixture = fixture.with(Change::LocalPods(Delta::Put(on_host(client()))));
    assert!(fixture.plan().endpoints.is_empty());
}

#[test]
fn probes_and_outside_clients_reach_a_pod_that_only_a_cluster_policy_selects() {
    let deny_all = ClusterRule {
        peers: None,
        ..rule(Deny, all_pods(), "1")
    };
    let fixture = Fixture::new([as_ingress(admin(
        "a",
        0,
        [deny_all, rule(Deny, all_pods(), "all")],
    ))]);
    let (client, server) = (client(), server());
    let admits = |from, port| {
        evaluate(
            &cluster_of(&fixture.0),
            &between(from, at_its_address(&client), port),
        )
        .allowed()
    };
    let other_node = TrafficPeer::Node("n2", address(NODE_ADDRESS));
    assert!(admits(TrafficPeer::Node("n1", address("192.0.2.1")), 1) && !admits(other_node, 1));
    assert!(admits(other_node, 2) && !admits(at_its_address(&server), 2));
}

#[test]
fn networks_match_pods_and_nodes_by_address_in_one_family() {
    let fixture = Fixture::new([admin("a", 0, [rule(Deny, network("0.0.0.0/0"), "all")])]);
    assert!(!fixture.reaches_server(80) && !fixture.reaches(NODE_ADDRESS));
    assert!(fixture.reaches("2001:db8::1"));
}

#[test]
fn nodes_match_their_addresses_and_not_their_pods() {
    for (role, is_reached) in [("worker", false), ("control-plane", true)] {
        let nodes = ClusterPeer::Nodes(label("role", role));
        let fixture = Fixture::new([admin("a", 0, [rule(Deny, nodes, "all")])]);
        assert_eq!(fixture.reaches(NODE_ADDRESS), is_reached);
        assert!(fixture.reaches_server(80));
    }
}

#[test]
fn only_a_rule_without_protocols_matches_icmp() {
    for (ports, is_denied) in [("all", true), ("1-65535", false)] {
        let plan = Fixture::new([admin("a", 0, [rule(Deny, all_pods(), ports)])]).plan();
        let filter = &plan.endpoints[&client().uid].profile.egress;
        assert_eq!(
            plan.evaluate(filter, server().addresses[0], None).is_denied(),
            is_denied
        );
    }
}

#[test]
fn the_destination_pod_gives_a_named_port_its_number_and_protocol() {
    let declaring = |pod, number| Pod {
        named_ports: [(named("dns", Udp), number)].into(),
        ..pod
    };
    let server = declaring(server(), 5353);
    for peer in [all_pods(), network("0.0.0.0/0")] {
        let fixture = Fixture::new([admin("a", 0, [rule(Deny, peer, "dns")])])
            .with(Change::LocalPods(Delta::Put(declaring(client(), 53))))
            .with(Change::RemotePods(Delta::Put(server.clone())));
        let allowed = [(Udp, 5353), (Tcp, 5353), (Udp, 53)]
            .map(|(protocol, port)| fixture.verdict(at_its_address(&server), protocol, port).allowed());
        assert_eq!(allowed, [false, true, true]);
        let outside = TrafficPeer::Outside(address("203.0.113.9"));
        assert!(fixture.verdict(outside, Udp, 5353).allowed());
    }
}

#[test]
fn a_pod_is_exempt_from_itself_but_through_a_service_only_from_network_policy() {
    let client = client();
    let reaches_itself = |fixture: &Fixture, port, is_through_service| {
        let connection = between(at_its_address(&client), at_its_address(&client), port);
        let lookup = Lookup {
            is_through_service,
            ..Lookup::default()
        };
        evaluate_after(&cluster_of(&fixture.0), &connection, lookup).allowed()
    };
    let fixture = Fixture::new([
        admin("a", 0, [rule(Deny, all_pods(), "1")]),
        baseline("b", 0, [rule(Deny, all_pods(), "2")]),
    ]);
    assert_eq!(
        [1, 2, 3].map(|port| reaches_itself(&fixture, port, false)),
        [true; 3]
    );
    assert_eq!(
        [1, 2, 3].map(|port| reaches_itself(&fixture, port, true)),
        [false, false, true]
    );
    let fixture = fixture.with(network_policy("9"));
    assert_eq!(
        [1, 3].map(|port| reaches_itself(&fixture, port, true)),
        [false, true]
    );
}

#[test]
fn allow_to_node_is_behind_the_admin_tier_and_ahead_of_baseline() {
    let fixture = Fixture::new([
        admin("a", 0, [rule(Deny, network("0.0.0.0/0"), "1")]),
        baseline("b", 0, [rule(Deny, network("0.0.0.0/0"), "all")]),
    ]);
    let cluster = cluster_of(&fixture.0).allowing_to_node("1-2".parse().unwrap());
    let client = client();
    let own_node = TrafficPeer::Node("n1", address("192.0.2.1"));
    let allowed = |port| evaluate(&cluster, &between(at_its_address(&client), own_node, port)).allowed();
    assert_eq!([1, 2, 3].map(allowed), [false, true, false]);
}

#[test]
fn an_accept_for_the_dns_pods_opens_the_node_local_cache_unless_an_earlier_rule_denies_it() {
    let dns_pods = || ClusterPeer::Pods(PodQuery::in_namespace(dns::NAMESPACE, Selector::default()));
    let to_dns = |action| rule(action, dns_pods(), "53");
    let deny = |cidr| rule(Deny, network(cidr), "all");
    let deny_all = || deny("0.0.0.0/0");
    let lower = || baseline("b", 0, [to_dns(Accept), deny_all()]);
    // Each case has the policy and position of the Admin rule that accepts the cache, if one does.
    for (policies, is_opened, admin_accept, is_allowed) in [
        (vec![lower()], true, None, true),
        (vec![baseline("b", 0, [deny_all()])], false, None, false),
        (vec![admin("a", 0, [to_dns(Deny)]), lower()], false, None, false),
        (
            vec![admin("a", 0, [deny("192.0.2.0/24")]), lower()],
            true,
            None,
            false,
        ),
        (
            vec![admin("a", 0, [to_dns(Accept), deny_all()])],
            true,
            Some(("a", 0)),
            true,
        ),
        (
            vec![admin("a", 0, [deny("192.0.2.0/24"), to_dns(Accept)])],
            true,
            Some(("a", 1)),
            false,
        ),
        (
            vec![admin("z", 0, [to_dns(Accept)]), admin("a", 1, [deny_all()])],
            true,
            Some(("z", 0)),
            true,
        ),
    ] {
        let fixture = Fixture::new(policies);
        let client = client();
        let plan = fixture.plan();
        let access = &plan.endpoints[&client.uid].node_local_dns;
        assert_eq!(access.ports.contains(Tcp, 53), is_opened);
        let planned = access.admin_accepts.get(&Tcp);
        assert_eq!(
            planned.map(|origin| (&*origin.policy.name, origin.rule)),
            admin_accept
        );
        let query = between(
            at_its_address(&client),
            TrafficPeer::NodeLocal(address("192.0.2.10")),
            53,
        );
        assert_eq!(evaluate(&cluster_of(&fixture.0), &query).allowed(), is_allowed);
    }
}

#[test]
fn a_domain_name_matches_only_after_its_lookup_and_at_its_place() {
    let pattern = "*.example.test".parse().unwrap();
    let rules = [
        rule(Deny, network("203.0.113.1/32"), "all"),
        rule(Accept, ClusterPeer::Domains(vec![pattern]), "443"),
    ];
    let fixture = Fixture::new([admin("a", 0, rules)]).with(network_policy("1"));
    let client = client();
    for (domain_name, to, port, expected) in [
        (Some("api.example.test"), "203.0.113.9", 443, true),
        (Some("api.example.test"), "203.0.113.9", 80, false),
        (Some("api.example.test"), "203.0.113.1", 443, false),
        (Some("example.test"), "203.0.113.9", 443, false),
        (None, "203.0.113.9", 443, false),
    ] {
        let connection = between(at_its_address(&client), TrafficPeer::Outside(address(to)), port);
        let lookup = Lookup {
            domain_name,
            ..Lookup::default()
        };
        let verdict = evaluate_after(&cluster_of(&fixture.0), &connection, lookup);
        assert_eq!(verdict.allowed(), expected, "{domain_name:?} {to} {port}");
    }
    let plan = fixture.plan();
    let profile = &plan.endpoints[&client.uid].profile;
    assert_eq!(profile.domain_patterns().count(), 1);
    let decision = plan.evaluate(&profile.egress, address("203.0.113.9"), Some((Tcp, 443)));
    assert_eq!(decision, Decision::Default(DefaultAction::Deny));
}
