//! Requests for a new endpoint's initial rules wait here until the plan can answer them.

use std::time::{Duration, Instant};

use fairlead_model::plan::NodePlan;
use fairlead_model::report::RulesUnavailable;
use fairlead_policy_engine::Pending;

use super::list_name;
use fairlead_dataplane::{InitialRulesRequest, Request};

/// This is shorter than the caller's own timeout, so that the caller is told why it was refused.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct InitialRulesQueue {
    waiting: Vec<(InitialRulesRequest, Instant)>,
}

impl InitialRulesQueue {
    pub fn push(&mut self, request: InitialRulesRequest, now: Instant) {
        self.waiting.push((request, now + TIMEOUT));
    }

    /// Returns the requests that the back end can now answer. Those that have waited too long are refused.
    pub fn take_ready(&mut self, plan: &NodePlan, pending: &[Pending], now: Instant) -> Vec<Request> {
        let mut requests = Vec::new();
        for (request, deadline) in std::mem::take(&mut self.waiting) {
            match pending.iter().find(|list| must_wait(&request, **list, plan)) {
                _ if request.reply.is_closed() => {}
                None => requests.push(Request::InitialRules(request)),
                Some(_) if now < deadline => self.waiting.push((request, deadline)),
                Some(list) => {
                    _ = request.reply.send(Err(RulesUnavailable(format!(
                        "the agent is waiting for {}",
                        list_name(*list)
                    ))));
                }
            }
        }
        requests
    }
}

/// A pod waits for its own rules only, and never for remote peers.
fn must_wait(request: &InitialRulesRequest, list: Pending, plan: &NodePlan) -> bool {
    match list {
        Pending::Node
        | Pending::Policies
        | Pending::ClusterPolicies
        | Pending::LocalPods
        | Pending::NamespaceLabels => true,
        Pending::Namespaces => (plan.enforced().filter(|(uid, _)| **uid == request.pod))
            .flat_map(|(_, pod)| pod.profile.peer_sets())
            .any(|name| plan.peer_sets.get(name).is_some_and(|set| !set.synced)),
        Pending::RemotePods | Pending::Nodes | Pending::DnsPods | Pending::DnsService => false,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use fairlead_model::plan::{
        Action, DefaultAction, Endpoint, Filter, PeerPort, PeerSet, PeerSetName, Peers, Profile, Rule, Tier,
        TierKind,
    };
    use fairlead_model::policy::Origin;
    use fairlead_model::ports::Ports;
    use fairlead_model::{ObjectName, Uid};
    use tokio::sync::oneshot;

    use super::*;

    /// `web` admits a peer set that is not synced, and `db` admits nothing.
    fn plan() -> NodePlan {
        let set = PeerSetName {
            selector: "clients".into(),
            port: PeerPort::Irrelevant,
        };
        let rule = Rule {
            action: Action::Accept,
            peers: Peers::Only {
                cidrs: Default::default(),
                sets: [set.clone()].into(),
            },
            ports: Ports::Any,
            origin: Origin {
                policy: Arc::new(ObjectName::new("default", "policy")),
                rule: 0,
            },
        };
        let pod = |name, rules| {
            let ingress = Filter {
                tiers: vec![Tier {
                    kind: TierKind::NetworkPolicy,
                    policies: Vec::new(),
                    rules,
                }],
                otherwise: DefaultAction::Deny,
            };
            let profile = Arc::new(Profile {
                ingress,
                ..Profile::default()
            });
            (
                Uid::new(name),
                Endpoint {
                    pod: ObjectName::new("default", name),
                    addresses: [].into(),
                    links: Default::default(),
                    node_local_dns: Default::default(),
                    profile,
                },
            )
        };
        NodePlan {
            peer_sets: [(set, PeerSet::default())].into(),
            endpoints: [pod("web", vec![Arc::new(rule)]), pod("db", Vec::new())].into(),
            ..NodePlan::default()
        }
    }

    #[test]
    fn a_request_waits_for_the_lists_that_its_pod_needs_and_then_says_which() {
        let plan = plan();
        let now = Instant::now();
        for (pod, list, waits) in [
            ("db", Pending::Policies, true),
            ("web", Pending::Namespaces, true),
            ("db", Pending::Namespaces, false),
            ("web", Pending::RemotePods, false),
        ] {
            for list_arrives in [true, false] {
                let (mut initial_rules, (reply, mut answer)) =
                    (InitialRulesQueue::default(), oneshot::channel());
                initial_rules.push(
                    InitialRulesRequest {
                        pod: Uid::new(pod),
                        reply,
                    },
                    now,
                );
                assert_eq!(
                    initial_rules.take_ready(&plan, &[list], now).is_empty(),
                    waits,
                    "{pod} {list:?}"
                );
                if waits && list_arrives {
                    assert_eq!(initial_rules.take_ready(&plan, &[], now).len(), 1);
                } else if waits {
                    assert!(initial_rules.take_ready(&plan, &[list], now + TIMEOUT).is_empty());
                    assert!(
                        answer
                            .try_recv()
                            .unwrap()
                            .unwrap_err()
                            .0
                            .ends_with(list_name(list))
                    );
                }
            }
        }
    }
}
