//! What the properties cannot show: behaviour before the lists arrive, which pod owns an address, and reasons.

use std::collections::BTreeSet;

use fairlead_model::labels::{Labels, Operator, Requirement, Selector};
use fairlead_model::mode::Mode;
use fairlead_model::plan::{NodePlan, PeerPort, PlanUpdate};
use fairlead_model::pod::{Binding, Lifecycle, Namespace, Node, Pod};
use fairlead_model::policy::{ByDirection, NetworkPolicy, Origin, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, Ports, Protocol};
use fairlead_model::{Change, Delta, ObjectName, Uid};
use fairlead_testkit::arbitrary::address;

use crate::{Cluster, Connection, Index, Pending, Reason, TrafficPeer, evaluate};

fn pod(uid: &str, app: &str, ip: &str) -> Pod {
    Pod {
        uid: Uid::new(uid),
        name: ObjectName::new("shop", app),
        labels: Labels::from_iter([("app", app)]),
        node: Some("n1".into()),
        addresses: [address(ip)].into(),
        host_addresses: [address("192.0.2.1")].into(),
        named_ports: [(
            PortName {
                name: "http".into(),
                protocol: Protocol::Tcp,
            },
            8080,
        )]
        .into(),
        host_network: false,
        mirror_of: None,
        controller: None,
        running_since: None,
        is_unreadable: false,
        lifecycle: Lifecycle::Active,
        created: 1,
    }
}

fn app(name: &str) -> Selector {
    Selector::from_iter([Requirement::equals("app", name)])
}

fn rule(query: PodQuery) -> PolicyRule {
    let ports = Ports::one(Protocol::Tcp, 80..=80);
    PolicyRule {
        index: 0,
        peers: Some(vec![Peer::Pods(query)]),
        ports,
        named_ports: Vec::new(),
    }
}

fn policy(name: &str, ingress: Option<Vec<PolicyRule>>, egress: Option<Vec<PolicyRule>>) -> NetworkPolicy {
    NetworkPolicy {
        name: ObjectName::new("shop", name),
        uid: Uid::new(name),
        pod_selector: app("web"),
        rules: ByDirection { ingress, egress },
        faults: Vec::new(),
        is_oversized: false,
    }
}

fn from_clients() -> NetworkPolicy {
    policy(
        "from-clients",
        Some(vec![rule(PodQuery::in_namespace("shop", app("client")))]),
        None,
    )
}

#[derive(Default)]
struct Fixture {
    index: Index,
    plan: NodePlan,
}

impl Fixture {
    /// A node with the pod `web`, which knows nothing yet of namespaces or other pods.
    fn with(policy: NetworkPolicy) -> Self {
        let mut fixture = Self::default();
        fixture.step(Change::Node(None));
        fixture.step(Change::Policies(Delta::Replace(vec![policy])));
        fixture.step(Change::ClusterPolicies(Delta::Replace(Vec::new())));
        fixture.step(Change::LocalPods(Delta::Replace(vec![pod(
            "web",
            "web",
            "198.18.0.1",
        )])));
        fixture
    }

    fn step(&mut self, change: Change) -> Option<PlanUpdate> {
        self.index.apply(change);
        self.index.flush().inspect(|update| self.plan.apply(update))
    }

    fn members(&self) -> Vec<String> {
        self.plan
            .peer_sets
            .values()
            .flat_map(|set| &set.members)
            .map(ToString::to_string)
            .collect()
    }

    fn addresses(&self, uid: &str) -> Vec<String> {
        self.plan.endpoints[&Uid::new(uid)]
            .addresses
            .iter()
            .map(ToString::to_string)
            .collect()
    }
}

#[test]
fn there_is_no_plan_from_a_partial_view() {
    let lists = [
        (Pending::Node, Change::Node(None)),
        (Pending::Policies, Change::Policies(Delta::Replace(Vec::new()))),
        (
            Pending::ClusterPolicies,
            Change::ClusterPolicies(Delta::Replace(Vec::new())),
        ),
        (
            Pending::LocalPods,
            Change::LocalPods(Delta::Replace(vec![pod("web", "web", "198.18.0.1")])),
        ),
    ];
    for (missing, last) in &lists {
        let mut fixture = Fixture::default();
        assert_eq!(
            fixture.step(Change::LocalPods(Delta::Put(pod("web", "web", "198.18.0.1")))),
            None
        );
        for (_, list) in lists.iter().filter(|(list, _)| list != missing) {
            assert_eq!(fixture.step(list.clone()), None);
        }
        assert_eq!(fixture.index.pending(), [*missing]);
        assert!(fixture.step(last.clone()).is_some());
    }
}

#[test]
fn an_unreadable_pod_is_isolated_by_every_policy_of_its_namespace_and_admitted_by_none() {
    let mut fixture = Fixture::with(policy("from-all", Some(vec![rule(PodQuery::default())]), None));
    let unreadable = Pod {
        is_unreadable: true,
        ..pod("odd", "other", "198.18.0.2")
    };
    fixture.step(Change::LocalPods(Delta::Put(unreadable)));
    let profile = &fixture.plan.endpoints[&Uid::new("odd")].profile;
    assert!(profile.is_isolated());
    assert!(profile.ingress.tiers.iter().all(|tier| tier.rules.is_empty()));
    assert_eq!(fixture.members(), ["198.18.0.1"]);
}

#[test]
fn a_node_that_has_neither_an_object_nor_pods_is_still_awaited() {
    let mut fixture = Fixture::with(from_clients());
    fixture.step(Change::LocalPods(Delta::Replace(Vec::new())));
    assert_eq!(fixture.index.pending(), [Pending::Node]);
}

#[test]
fn isolation_does_not_wait_for_remote_pods() {
    let mut fixture = Fixture::with(from_clients());
    assert!(fixture.plan.endpoints[&Uid::new("web")].profile.is_isolated());
    assert_eq!(fixture.index.pending(), [Pending::RemotePods]);
    assert_eq!(
        fixture
            .plan
            .peer_sets
            .values()
            .map(|set| set.synced)
            .collect::<Vec<_>>(),
        [false]
    );

    fixture.step(Change::RemotePods(Delta::Replace(Vec::new())));
    assert_eq!(fixture.index.pending(), []);
    assert_eq!(
        fixture
            .plan
            .peer_sets
            .values()
            .map(|set| set.synced)
            .collect::<Vec<_>>(),
        [true]
    );
}

#[test]
fn a_new_peer_changes_only_members_and_an_unselected_pod_changes_nothing() {
    let mut fixture = Fixture::with(from_clients());
    fixture.step(Change::RemotePods(Delta::Replace(Vec::new())));
    let update = fixture
        .step(Change::RemotePods(Delta::Put(pod("c", "client", "198.18.1.1"))))
        .unwrap();
    assert!(update.endpoints.is_empty());
    assert_eq!(fixture.members(), ["198.18.1.1"]);
    assert_eq!(
        fixture.step(Change::RemotePods(Delta::Put(pod("d", "db", "198.18.1.2")))),
        None
    );
}

#[test]
fn only_a_peer_that_gives_up_its_address_has_departed() {
    let client = pod("c", "client", "198.18.1.1");
    for (change, departed) in [
        (Change::RemotePods(Delta::Delete(client.uid.clone())), true),
        (
            Change::RemotePods(Delta::Replace(vec![pod("d", "db", "198.18.1.1")])),
            true,
        ),
        (
            Change::RemotePods(Delta::Put(Pod {
                labels: Labels::default(),
                ..client.clone()
            })),
            false,
        ),
        (Change::RemotePodsUnwatched, false),
    ] {
        let mut fixture = Fixture::with(from_clients());
        fixture.step(Change::RemotePods(Delta::Replace(vec![client.clone()])));
        assert_eq!(
            fixture
                .step(change)
                .unwrap()
                .departed
                .contains(&client.addresses[0]),
            departed
        );
    }
}

#[test]
fn a_peer_that_was_relabelled_still_departs() {
    let mut fixture = Fixture::with(from_clients());
    let client = pod("c", "client", "198.18.1.1");
    fixture.step(Change::RemotePods(Delta::Replace(vec![client.clone()])));
    fixture.step(Change::RemotePods(Delta::Put(Pod {
        labels: Labels::default(),
        ..client.clone()
    })));
    assert_eq!(
        fixture
            .step(Change::RemotePods(Delta::Delete(client.uid)))
            .unwrap()
            .departed,
        [client.addresses[0]].into()
    );
}

#[test]
fn an_unseen_namespace_does_not_slip_through_a_negative_selector() {
    let not_untrusted = Requirement {
        key: "untrusted".into(),
        operator: Operator::DoesNotExist,
    };
    let query = PodQuery {
        namespaces: Selector::from_iter([not_untrusted]),
        pods: app("client"),
    };
    let mut fixture = Fixture::with(policy("p", Some(vec![rule(query)]), None));
    fixture.step(Change::RemotePods(Delta::Replace(vec![pod(
        "c",
        "client",
        "198.18.1.1",
    )])));
    assert_eq!(
        (fixture.members().len(), fixture.index.pending()),
        (0, vec![Pending::Namespaces])
    );
    assert!(fixture.plan.peer_sets.values().all(|set| !set.synced));

    fixture.step(Change::Namespaces(Delta::Replace(vec![Namespace::new(
        "shop",
        &Labels::default(),
    )])));
    assert_eq!(fixture.members(), ["198.18.1.1"]);
}

#[test]
fn an_egress_named_port_stands_for_unknown_numbers_until_remote_pods_are_listed() {
    let named_ports = vec![PortName {
        name: "http".into(),
        protocol: Protocol::Tcp,
    }];
    let to_http = PolicyRule {
        index: 0,
        peers: None,
        ports: Ports::NONE,
        named_ports,
    };
    let mut fixture = Fixture::with(policy("p", None, Some(vec![to_http])));
    let ports = |fixture: &Fixture| {
        fixture
            .plan
            .peer_sets
            .keys()
            .map(|name| name.port)
            .collect::<Vec<_>>()
    };
    assert_eq!(ports(&fixture), [PeerPort::Number(8080), PeerPort::Unknown]);
    fixture.step(Change::RemotePods(Delta::Replace(Vec::new())));
    assert_eq!(ports(&fixture), [PeerPort::Number(8080)]);
}

#[test]
fn a_remote_pod_is_found_by_the_address_that_it_has_now() {
    let mut fixture = Fixture::with(from_clients());
    let newer = Pod {
        created: 2,
        ..pod("newer", "db", "198.18.1.1")
    };
    for (change, expected) in [
        (
            Delta::Replace(vec![pod("older", "db", "198.18.1.1")]),
            [Some("older"), None],
        ),
        (Delta::Put(newer.clone()), [Some("newer"), None]),
        (
            Delta::Put(Pod {
                lifecycle: Lifecycle::Finished,
                ..newer
            }),
            [Some("older"), None],
        ),
        (
            Delta::Put(pod("older", "db", "2001:db8::1")),
            [None, Some("older")],
        ),
        (Delta::Delete(Uid::new("older")), [None, None]),
    ] {
        fixture.step(Change::RemotePods(change));
        let found =
            ["198.18.1.1", "2001:db8::1"].map(|ip| Some(fixture.index.pod_at(address(ip))?.uid.as_str()));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_shared_address_goes_to_the_live_and_then_the_newest_pod() {
    let mut fixture = Fixture::with(from_clients());
    let newer = Pod {
        created: 2,
        ..pod("newer", "db", "198.18.0.1")
    };
    fixture.step(Change::LocalPods(Delta::Put(newer.clone())));
    assert_eq!(
        (fixture.addresses("web").len(), fixture.addresses("newer").len()),
        (0, 1)
    );
    assert!(
        fixture
            .index
            .pods_without_their_address()
            .map(|(uid, _)| uid.as_str())
            .eq(["web"])
    );
    fixture.step(Change::LocalPods(Delta::Put(Pod {
        lifecycle: Lifecycle::Terminating,
        ..newer
    })));
    assert_eq!(
        (fixture.addresses("web").len(), fixture.addresses("newer").len()),
        (1, 0)
    );
}

#[test]
fn a_discovered_sandbox_adds_to_the_status_and_outlives_its_pod() {
    let mut fixture = Fixture::with(from_clients());
    let mut expected = fixture.plan.endpoints[&Uid::new("web")].clone();
    expected.addresses.insert(address("198.18.0.77"));
    expected.links.insert(7);
    fixture.step(Change::Bindings(Delta::Put(Binding {
        sandbox: "s".into(),
        pod: pod("web", "web", "198.18.0.1"),
        addresses: expected.addresses.iter().copied().collect(),
        links: expected.links.clone(),
        is_discovered: true,
    })));
    assert_eq!(fixture.plan.endpoints[&Uid::new("web")], expected);

    fixture.step(Change::LocalPods(Delta::Put(pod("web", "web", "198.18.0.2"))));
    assert_eq!(fixture.addresses("web"), ["198.18.0.2"]);
    fixture.step(Change::LocalPods(Delta::Delete(Uid::new("web"))));
    assert_eq!(fixture.plan.endpoints[&Uid::new("web")], expected);
    fixture.step(Change::Bindings(Delta::Delete("s".into())));
    assert!(fixture.plan.endpoints.is_empty());
}

#[test]
fn a_binding_outranks_every_status_and_outlives_its_pod() {
    let mut fixture = Fixture::with(from_clients());
    fixture.step(Change::RemotePods(Delta::Replace(vec![pod(
        "c",
        "client",
        "198.18.0.9",
    )])));
    let binding = Binding {
        sandbox: "s".into(),
        pod: pod("web", "web", "198.18.0.1"),
        addresses: [address("198.18.0.9")].into(),
        links: [].into(),
        is_discovered: false,
    };
    fixture.step(Change::Bindings(Delta::Put(binding)));
    fixture.step(Change::LocalPods(Delta::Delete(Uid::new("web"))));
    assert_eq!(
        (fixture.addresses("web"), fixture.members()),
        (vec!["198.18.0.9".into()], vec![])
    );

    // Its namesake has another UID, and inherits nothing.
    fixture.step(Change::LocalPods(Delta::Put(Pod {
        labels: Labels::default(),
        ..pod("web-2", "web", "198.18.0.9")
    })));
    assert!(
        fixture.addresses("web-2").is_empty()
            && fixture.plan.endpoints[&Uid::new("web")].profile.is_isolated()
    );
    fixture.step(Change::Bindings(Delta::Delete("s".into())));
    assert_eq!(
        (fixture.plan.endpoints.len(), fixture.addresses("web-2")),
        (1, vec!["198.18.0.9".into()])
    );
}

#[test]
fn the_pods_give_the_nodes_address_only_when_the_node_does_not() {
    let mut fixture = Fixture::with(from_clients());
    assert_eq!(
        fixture.plan.node_addresses,
        BTreeSet::from([address("192.0.2.1")])
    );
    let addresses = BTreeSet::from([address("192.0.2.2")]);
    fixture.step(Change::Node(Some(Node {
        name: "n1".into(),
        addresses: addresses.clone(),
        ..Node::default()
    })));
    assert_eq!(fixture.plan.node_addresses, addresses);
}

#[test]
fn the_evaluator_gives_its_reasons() {
    let policies = [from_clients(), policy("deny", Some(Vec::new()), Some(Vec::new()))];
    let cluster = Cluster::new([], &policies).allowing_to_node(Ports::one(Protocol::Tcp, 53..=53));
    let web = pod("web", "web", "198.18.0.1");
    let client = pod("c", "client", "198.18.0.2");
    let on_host = Pod {
        host_network: true,
        node: Some("n2".into()),
        ..client.clone()
    };
    let web = TrafficPeer::Pod(&web, None);
    let client = TrafficPeer::Pod(&client, None);
    let on_host = TrafficPeer::Pod(&on_host, None);
    let own_node = TrafficPeer::Node("n1", address("192.0.2.1"));
    let denied =
        |names: &[&str]| Reason::Denied(names.iter().map(|name| ObjectName::new("shop", name)).collect());
    let allowed = Reason::Allowed(vec![Origin {
        policy: policies[0].name.clone().into(),
        rule: 0,
    }]);
    for (from, to, port, expected) in [
        (client, web, 80, (Reason::NotIsolated, allowed)),
        (
            client,
            web,
            81,
            (Reason::NotIsolated, denied(&["from-clients", "deny"])),
        ),
        (
            on_host,
            web,
            80,
            (Reason::NotSubject, denied(&["from-clients", "deny"])),
        ),
        (web, web, 81, (Reason::SamePod, Reason::SamePod)),
        (own_node, web, 81, (Reason::NotSubject, Reason::OwnNode)),
        (web, own_node, 81, (denied(&["deny"]), Reason::NotSubject)),
        (web, own_node, 53, (Reason::OwnNode, Reason::NotSubject)),
        (
            web,
            TrafficPeer::Node("n2", address("192.0.2.2")),
            53,
            (denied(&["deny"]), Reason::NotSubject),
        ),
    ] {
        let verdict = evaluate(
            &cluster,
            &Connection {
                from,
                to,
                protocol: Protocol::Tcp,
                port,
            },
        );
        assert_eq!((verdict.egress, verdict.ingress), expected);
    }
}

#[test]
fn a_mode_label_outlasts_its_node_and_ends_with_its_removal() {
    let node = |mode| {
        Some(Node {
            name: "n1".into(),
            mode,
            ..Node::default()
        })
    };
    let mut fixture = Fixture::with(from_clients());
    for (node, expected) in [
        (node(Some(Mode::Off)), Mode::Off),
        (None, Mode::Off),
        (node(None), Mode::Enforce),
    ] {
        fixture.step(Change::Node(node));
        assert_eq!(fixture.plan.modes.of_node(), expected);
    }
}
