//! Which pods may query a node-local DNS cache, by the index and by the evaluator.

use fairlead_model::address::parse_cidr;
use fairlead_model::labels::{Labels, Selector};
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{Peer, PodQuery, PolicyRule};
use fairlead_model::ports::Protocol::{Tcp, Udp};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{Change, Delta, ObjectName};
use fairlead_testkit::arbitrary::address;

use super::objects::*;
use crate::{Cluster, Connection, Index, Pending, TrafficPeer, evaluate};

const BOTH: &str = "53/udp,53/tcp";

fn coredns(ports: &[(&str, Protocol, u16)]) -> Pod {
    let port = |(name, protocol, number): &(&str, _, _)| (named(name, *protocol), *number);
    Pod {
        name: ObjectName::new("kube-system", "coredns"),
        labels: Labels::from_iter([("k8s-app", "kube-dns")]),
        named_ports: ports.iter().map(port).collect(),
        ..pod("coredns", 256)
    }
}

fn on_1053() -> Pod {
    coredns(&[("metrics", Tcp, 9153), ("dns", Udp, 1053), ("dns-tcp", Tcp, 1053)])
}

fn system() -> Namespace {
    Namespace::new("kube-system", &Labels::from_iter([("role", "system")]))
}

fn kube_dns(namespace: &str) -> Peer {
    Peer::Pods(PodQuery::in_namespace(namespace, label("k8s-app", "kube-dns")))
}

fn by_namespace_label() -> Peer {
    Peer::Pods(PodQuery {
        namespaces: label("role", "system"),
        pods: Selector::default(),
    })
}

fn block(cidr: &str) -> Peer {
    Peer::Block(parse_cidr(cidr).into_iter().collect())
}

fn ports(text: &str) -> Ports {
    text.parse().unwrap_or(Ports::NONE)
}

fn synced_node(rule: &PolicyRule, dns_pods: &[Pod]) -> TestNode {
    let mut node = TestNode::new(Index::default(), &[egress("p", [rule.clone()])], &[pod("web", 1)]);
    node.step(Change::DnsPods(Delta::Replace(dns_pods.into())));
    node.step(Change::Namespaces(Delta::Replace(vec![system()])));
    node
}

fn opened(node: &TestNode) -> Ports {
    node.endpoint(&pod("web", 1)).node_local_dns.ports.clone()
}

#[test]
fn the_cache_is_open_in_each_protocol_in_which_a_dns_pod_is() {
    let usual = [coredns(&[("dns", Udp, 53), ("dns-tcp", Tcp, 53)])];
    let unprivileged = [on_1053()];
    let unnamed = [coredns(&[("", Udp, 5353)])];
    let impostor = Pod {
        name: ObjectName::new("shop", "coredns"),
        ..usual[0].clone()
    };
    let with_impostor = [
        on_1053(),
        Pod {
            uid: pod("other", 2).uid,
            ..impostor
        },
    ];
    let by_name = |peers: Vec<_>, name, protocol| PolicyRule {
        named_ports: vec![named(name, protocol)],
        ..rule(peers, "")
    };
    let to_dns = || [kube_dns("kube-system")];
    let cases: [(PolicyRule, &[Pod], &str); _] = [
        (rule(to_dns(), BOTH), &usual, BOTH),
        (rule(to_dns(), "53/udp"), &usual, "53/udp"),
        (rule(to_dns(), "53/tcp,53/sctp"), &usual, "53/tcp"),
        (rule(to_dns(), "all"), &usual, BOTH),
        (rule(to_dns(), BOTH), &[], BOTH),
        (rule(to_dns(), BOTH), &[coredns(&[])], BOTH),
        (rule([by_namespace_label()], BOTH), &usual, BOTH),
        (rule([block("198.18.1.0/24")], BOTH), &usual, BOTH),
        (rule([block("198.18.2.0/24")], BOTH), &usual, ""),
        (rule([app("db")], BOTH), &usual, ""),
        (rule(to_dns(), BOTH), &unprivileged, ""),
        (rule(to_dns(), "9153/tcp"), &unprivileged, ""),
        (rule(to_dns(), "1053/udp,1053/tcp"), &unprivileged, BOTH),
        (rule([], "1053/udp"), &unprivileged, "53/udp"),
        (rule([], "1053/udp"), &usual, ""),
        (rule(to_dns(), "5353/udp,5353/tcp"), &unnamed, BOTH),
        (by_name(to_dns().into(), "dns-tcp", Tcp), &unprivileged, "53/tcp"),
        (by_name(Vec::new(), "dns", Udp), &unprivileged, "53/udp"),
        (by_name(Vec::new(), "metrics", Tcp), &unprivileged, ""),
        (rule([kube_dns("shop")], "all"), &with_impostor, ""),
    ];
    for (rule, dns_pods, expected) in cases {
        assert_eq!(
            opened(&synced_node(&rule, dns_pods)),
            ports(expected),
            "{rule:?} {dns_pods:?}"
        );

        let policy = egress("p", [rule.clone()]);
        let namespace = system();
        let cluster = Cluster::new([&namespace], [&policy]).with_dns_pods(dns_pods);
        let web = pod("web", 1);
        let allows = |to, protocol, port| {
            let from = TrafficPeer::Pod(&web, None);
            evaluate(
                &cluster,
                &Connection {
                    from,
                    to,
                    protocol,
                    port,
                },
            )
            .allowed()
        };
        let cache = TrafficPeer::NodeLocal(address("192.0.2.53"));
        for protocol in Protocol::ALL {
            assert_eq!(
                allows(cache, protocol, 53),
                ports(expected).contains(protocol, 53),
                "{rule:?}"
            );
            assert!(!allows(cache, protocol, 54));
            assert!(!allows(TrafficPeer::Outside(address("192.0.2.53")), protocol, 53));
        }
    }
}

#[test]
fn the_dns_pods_are_followed_without_all_pods_and_outlast_an_outage() {
    let mut node = synced_node(&rule([block("198.18.1.0/24")], "1053/udp"), &[on_1053()]);
    assert!(!node.index.wants_remote_pods());
    let at = |number| Pod {
        addresses: pod("coredns", number).addresses,
        ..on_1053()
    };
    let pending = Pod {
        addresses: [].into(),
        ..on_1053()
    };
    for (change, expected) in [
        (Delta::Delete(on_1053().uid), "53/udp"),
        (Delta::Put(pending), "53/udp"),
        (Delta::Put(at(512)), ""),
        (Delta::Put(at(257)), "53/udp"),
    ] {
        node.step(Change::DnsPods(change));
        assert_eq!(opened(&node), ports(expected));
    }
}

#[test]
fn a_restart_keeps_the_saved_answer_until_the_lists_are_in_and_invents_none() {
    let to_dns = rule([by_namespace_label()], "1053/udp");
    let before = synced_node(&to_dns, &[on_1053()]).plan;
    let restarted = |saved, rules: &[PolicyRule]| {
        let index = Index::default().with_saved_plan(saved);
        TestNode::new(index, &[egress("p", rules.to_vec())], &[pod("web", 1)])
    };
    assert_eq!(opened(&restarted(None, &[rule([], "1053/udp")])), Ports::NONE);
    assert_eq!(opened(&restarted(Some(&before), &[])), Ports::NONE);

    let mut node = restarted(Some(&before), &[to_dns]);
    assert!(node.index.pending().contains(&Pending::DnsPods));
    let unlabelled = Namespace::new("kube-system", &Labels::default());
    for (change, expected) in [
        (Change::RemotePods(Delta::Replace(Vec::new())), "53/udp"),
        (Change::DnsPods(Delta::Replace(vec![on_1053()])), "53/udp"),
        (Change::Namespaces(Delta::Replace(vec![unlabelled])), ""),
        (Change::Namespaces(Delta::Put(system())), "53/udp"),
    ] {
        node.step(change);
        assert_eq!(opened(&node), ports(expected));
    }
    assert_eq!(node.index.pending(), []);
}

#[test]
fn an_unreadable_pod_gets_no_cache() {
    let mut node = synced_node(&rule([kube_dns("kube-system")], BOTH), &[]);
    assert_eq!(opened(&node), ports(BOTH));
    node.step(Change::LocalPods(Delta::Put(Pod {
        is_unreadable: true,
        ..pod("web", 1)
    })));
    assert_eq!(opened(&node), Ports::NONE);
}
