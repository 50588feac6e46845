//! ClusterNetworkPolicy. Each connection is decided by the plan and by the evaluator, which must agree.

mod doubt;
mod index;
mod verdicts;

use std::collections::BTreeSet;

use fairlead_model::address::parse_cidr;
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::labels::{Labels, Selector};
use fairlead_model::plan::{Action, NodePlan};
use fairlead_model::pod::{Namespace, PeerNode, Pod};
use fairlead_model::policy::{ByDirection, PodQuery};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{Change, Delta, ObjectName, Uid};
use fairlead_testkit::arbitrary::{World, address};

use super::objects::{TestNode, label, pod};
use super::properties::cluster_of;
use crate::{Connection, TrafficPeer, Verdict, compile, evaluate};

const NODE_ADDRESS: &str = "192.0.2.2";

fn client() -> Pod {
    Pod {
        node: Some("n1".into()),
        ..pod("client", 1)
    }
}

fn server() -> Pod {
    Pod {
        node: Some("n2".into()),
        ..pod("server", 2)
    }
}

fn worker() -> PeerNode {
    PeerNode {
        name: "n2".into(),
        labels: Labels::from_iter([("role", "worker")]),
        addresses: [address(NODE_ADDRESS)].into(),
        is_unreadable: false,
    }
}

fn shop(team: &str) -> Namespace {
    Namespace::new("shop", &Labels::from_iter([("team", team)]))
}

fn all_pods() -> ClusterPeer {
    ClusterPeer::Pods(PodQuery::default())
}

fn of_team(team: &str) -> PodQuery {
    PodQuery {
        namespaces: label("team", team),
        pods: Selector::default(),
    }
}

fn network(cidr: &str) -> ClusterPeer {
    ClusterPeer::Networks(parse_cidr(cidr).into_iter().collect())
}

/// `ports` is a list of numbers, `all`, or else a port's name.
fn rule(action: Action, peer: ClusterPeer, ports: &str) -> ClusterRule {
    let numbered = ports.parse::<Ports>();
    ClusterRule {
        index: 0,
        name: None,
        action,
        peers: Some(vec![peer]),
        named_ports: Vec::from_iter(numbered.is_err().then(|| ports.into())),
        ports: numbered.unwrap_or(Ports::NONE),
    }
}

/// Egress rules for every pod.
fn admin(name: &str, priority: u16, rules: impl IntoIterator<Item = ClusterRule>) -> ClusterNetworkPolicy {
    let rules = rules.into_iter().enumerate();
    ClusterNetworkPolicy {
        name: ObjectName::cluster_scoped(name),
        uid: Uid::new(name),
        tier: ClusterTier::Admin,
        priority: Some(priority),
        subject: PodQuery::default(),
        rules: ByDirection {
            ingress: Vec::new(),
            egress: rules.map(|(index, rule)| ClusterRule { index, ..rule }).collect(),
        },
        faults: Vec::new(),
    }
}

fn baseline(name: &str, priority: u16, rules: impl IntoIterator<Item = ClusterRule>) -> ClusterNetworkPolicy {
    ClusterNetworkPolicy {
        tier: ClusterTier::Baseline,
        ..admin(name, priority, rules)
    }
}

fn as_ingress(mut policy: ClusterNetworkPolicy) -> ClusterNetworkPolicy {
    policy.rules.ingress = std::mem::take(&mut policy.rules.egress);
    policy
}

/// The client is on this node, the server is on the worker, and both are in `shop`, of the red team.
struct Fixture(World);

impl Fixture {
    fn new(policies: impl IntoIterator<Item = ClusterNetworkPolicy>) -> Self {
        Self(World::default())
            .with(Change::Namespaces(Delta::Replace(vec![shop("red")])))
            .with(Change::ClusterPolicies(Delta::Replace(Vec::from_iter(policies))))
            .with(Change::Nodes(Delta::Replace(vec![worker()])))
            .with(Change::LocalPods(Delta::Replace(vec![client()])))
            .with(Change::RemotePods(Delta::Replace(vec![server()])))
    }

    fn with(mut self, change: Change) -> Self {
        self.0.apply(change);
        self
    }

    fn plan(&self) -> NodePlan {
        compile(self.0.changes(), &BTreeSet::new()).unwrap()
    }

    /// Returns a node that has had those of the lists that `is_sent`.
    fn node(&self, is_sent: fn(&Change) -> bool) -> TestNode {
        let mut node = TestNode::default();
        for change in self.0.changes().into_iter().filter(is_sent) {
            node.index.apply(change);
        }
        node.step(Change::Node(None));
        node
    }

    /// Decides a connection from the client.
    #[track_caller]
    fn verdict(&self, to: TrafficPeer<'_>, protocol: Protocol, port: u16) -> Verdict {
        let client = &self.0.local_pods[&client().uid];
        let connection = Connection {
            from: at_its_address(client),
            to,
            protocol,
            port,
        };
        let verdict = evaluate(&cluster_of(&self.0), &connection);
        let plan = self.plan();
        let filter = &plan.endpoints[&client.uid].profile.egress;
        let planned = plan.evaluate(filter, to.address().unwrap(), Some((protocol, port)));
        assert_eq!(!planned.is_denied(), verdict.egress.allows(), "{verdict:?}");
        verdict
    }

    #[track_caller]
    fn reaches_server(&self, port: u16) -> bool {
        let server = at_its_address(&self.0.remote_pods[&server().uid]);
        self.verdict(server, Protocol::Tcp, port).allowed()
    }

    #[track_caller]
    fn reaches(&self, outside: &str) -> bool {
        self.verdict(TrafficPeer::Outside(address(outside)), Protocol::Tcp, 80)
            .allowed()
    }
}

fn at_its_address(pod: &Pod) -> TrafficPeer<'_> {
    TrafficPeer::Pod(pod, pod.addresses.first().copied())
}
