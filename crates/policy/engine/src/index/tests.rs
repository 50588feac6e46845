//! What the index does for rules that deny or pass, whose peer sets must not miss a pod.

use fairlead_model::labels::{Labels, NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use fairlead_model::plan::{Action, Decision, NodePlan};
use fairlead_model::policy::{ByDirection, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::Ports;
use fairlead_testkit::arbitrary::address;

use super::*;

const PEER: &str = "198.18.1.1";

/// A node whose one pod has a single ingress rule, for client pods of red namespaces other than `exempt`.
struct Fixture {
    index: Index,
    plan: NodePlan,
}

impl Fixture {
    fn new(action: Action, remote_pods: Vec<Pod>) -> Self {
        let not_exempt = Requirement {
            key: NAMESPACE_NAME_LABEL.into(),
            operator: Operator::NotIn(["exempt"].into_iter().collect()),
        };
        let rule = PolicyRule {
            index: 0,
            peers: Some(vec![Peer::Pods(PodQuery {
                namespaces: Selector::from_iter([Requirement::equals("team", "red"), not_exempt]),
                pods: Selector::from_iter([Requirement::equals("app", "client")]),
            })]),
            ports: Ports::Any,
            named_ports: Vec::new(),
        };
        let policy = NetworkPolicy {
            name: ObjectName::new("shop", "p"),
            uid: Uid::new("p"),
            pod_selector: Selector::default(),
            rules: ByDirection {
                ingress: Some(vec![rule]),
                egress: None,
            },
            faults: Vec::new(),
            is_oversized: false,
        };
        let mut fixture = Self {
            index: Index::default(),
            plan: NodePlan::default(),
        };
        let policies = Delta::Replace(vec![Arc::new(CompiledPolicy::new(policy, action))]);
        fixture
            .index
            .policies
            .apply(policies, |policy| policy.source.name.clone());
        fixture.index.apply(Change::Node(None));
        fixture
            .index
            .apply(Change::Namespaces(Delta::Replace(vec![namespace(
                "known", "red",
            )])));
        fixture
            .index
            .apply(Change::RemotePods(Delta::Replace(remote_pods)));
        let web = Pod::planned(Uid::new("web"), ObjectName::new("shop", "web"), Labels::default());
        fixture.step(Change::LocalPods(Delta::Replace(vec![web])));
        fixture
    }

    fn step(&mut self, change: Change) {
        self.index.apply(change);
        if let Some(update) = self.index.flush() {
            self.plan.apply(&update);
        }
    }

    /// Returns the action of the rule that decides traffic from [`PEER`], if any does.
    fn deciding_action(&self) -> Option<Action> {
        let filter = &self.plan.endpoints[&Uid::new("web")].profile.ingress;
        match self.plan.evaluate(filter, address(PEER), None) {
            Decision::Accept(rule) | Decision::Deny(rule) => Some(rule.action),
            Decision::Default(_) => None,
        }
    }
}

fn namespace(name: &str, team: &str) -> Namespace {
    Namespace::new(name, &Labels::from_iter([("team", team)]))
}

fn peer(namespace: &str, app: &str) -> Pod {
    Pod {
        addresses: [address(PEER)].into(),
        ..Pod::planned(
            Uid::new("peer"),
            ObjectName::new(namespace, "peer"),
            Labels::from_iter([("app", app)]),
        )
    }
}

#[test]
fn a_pod_that_might_match_is_denied_by_a_deny_or_pass_and_not_accepted() {
    use Action::{Accept, Deny, Pass};
    let unreadable = Pod {
        is_unreadable: true,
        ..peer("known", "")
    };
    for (pod, expected) in [
        (peer("known", "client"), [Some(Accept), Some(Deny), None]),
        (peer("unseen", "client"), [None, Some(Deny), Some(Deny)]),
        (unreadable, [None, Some(Deny), Some(Deny)]),
        (peer("unseen", "db"), [None; 3]),
        (peer("exempt", "client"), [None; 3]),
    ] {
        let decided =
            [Accept, Deny, Pass].map(|action| Fixture::new(action, vec![pod.clone()]).deciding_action());
        assert_eq!(decided, expected, "{pod:?}");
    }
}

#[test]
fn the_labels_of_a_namespace_decide_once_it_is_seen() {
    for (action, team, expected) in [
        (Action::Deny, "red", Some(Action::Deny)),
        (Action::Deny, "blue", None),
        (Action::Pass, "red", None),
        (Action::Pass, "blue", None),
    ] {
        let mut fixture = Fixture::new(action, vec![peer("unseen", "client")]);
        fixture.step(Change::Namespaces(Delta::Put(namespace("unseen", team))));
        assert_eq!(fixture.deciding_action(), expected, "{action:?} {team}");
    }
}
