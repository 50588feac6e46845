//! Random node plans with several tiers and all three actions, and the verdicts that they must give.
//!
//! Every plan has the same node and pods, so one test network serves them all. A test can use the [`plan`]
//! strategy in `proptest!`, or loop over [`sample_plans`], and then check each of the plan's [`probes`].

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::plan::{
    Action, Decision, DefaultAction, Endpoint, Filter, NodePlan, PeerPort, PeerSet, PeerSetName, Peers,
    Profile, Rule, Tier, TierKind,
};
use fairlead_model::policy::{Direction, Origin};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{ObjectName, Uid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{
    NODE_ADDRESSES, OUTSIDE_ADDRESSES, POD_ADDRESSES, address, ip_block, port_range, seeded, services,
};

/// The name, which is also the UID, and the addresses of each plan's pods. The other [`POD_ADDRESSES`]
/// belong to other nodes' pods.
pub const LOCAL_PODS: [(&str, [&str; 2]); 2] = [
    ("first", ["198.18.0.1", "2001:db8::1"]),
    ("second", ["198.18.0.2", "2001:db8::2"]),
];
const SELECTORS: [&str; 3] = ["red", "green", "blue"];
/// The selector of a TCP named port, which has a peer set for each of [`NAMED_PORT_NUMBERS`].
const NAMED_PORT: &str = "named port";
const NAMED_PORT_NUMBERS: [u16; 2] = [80, 81];

/// What one filter says about a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Deny,
    /// No rule decides, and the filter has no default. The traffic passes unless something else blocks it.
    NoOpinion,
}

impl From<Decision<'_>> for Verdict {
    fn from(decision: Decision<'_>) -> Self {
        match decision {
            Decision::Accept(_) => Self::Accept,
            Decision::Deny(_) | Decision::Default(DefaultAction::Deny) => Self::Deny,
            Decision::Default(DefaultAction::NoOpinion) => Self::NoOpinion,
        }
    }
}

/// A new connection to or from a local pod, and what must happen to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub pod: Uid,
    pub direction: Direction,
    pub pod_address: IpAddr,
    /// It has the family of `pod_address`, and is neither the pod itself nor the node.
    pub peer: IpAddr,
    /// The destination port, or `None` for a protocol without ports, such as ICMP.
    pub port: Option<(Protocol, u16)>,
    /// The verdict of this pod's filter alone.
    pub verdict: Verdict,
    /// Whether a real packet arrives. If the peer is a local pod, its filter has a say too.
    pub is_delivered: bool,
}

impl Probe {
    pub fn source(&self) -> IpAddr {
        match self.direction {
            Direction::Ingress => self.peer,
            Direction::Egress => self.pod_address,
        }
    }

    pub fn destination(&self) -> IpAddr {
        match self.direction {
            Direction::Ingress => self.pod_address,
            Direction::Egress => self.peer,
        }
    }
}

/// A plan for [`LOCAL_PODS`] in which every peer set is synced.
pub fn plan() -> impl Strategy<Value = NodePlan> {
    let profile = (filter(), filter()).prop_map(|(ingress, egress)| Profile { ingress, egress });
    let members = subsequence(&POD_ADDRESSES[..], 0..=6);
    let set_count = SELECTORS.len() + NAMED_PORT_NUMBERS.len();
    (vec(profile, LOCAL_PODS.len()), vec(members, set_count)).prop_map(|(profiles, members)| {
        let mut plan = NodePlan {
            revision: 1,
            node_addresses: NODE_ADDRESSES.map(address).into(),
            ..NodePlan::default()
        };
        let names = SELECTORS
            .map(pod_set)
            .into_iter()
            .chain(NAMED_PORT_NUMBERS.map(named_port_set));
        let members: BTreeMap<_, _> = names.zip(members).collect();
        for ((name, addresses), profile) in LOCAL_PODS.into_iter().zip(profiles) {
            for set_name in profile.peer_sets() {
                let set = PeerSet {
                    synced: true,
                    members: members[set_name].iter().copied().map(address).collect(),
                };
                plan.peer_sets.insert(set_name.clone(), set);
            }
            let endpoint = Endpoint {
                pod: ObjectName::new("a", name),
                addresses: addresses.map(address).into(),
                links: Default::default(),
                node_local_dns: Default::default(),
                profile: Arc::new(profile),
            };
            plan.endpoints.insert(Uid::new(name), endpoint);
        }
        plan
    })
}

/// The first `count` plans of the fixed seed, for tests that are too slow to shrink a failure.
pub fn sample_plans(count: u32) -> Vec<NodePlan> {
    let config = seeded(count);
    let cases = config.cases;
    let mut runner = TestRunner::new(config);
    let strategy = plan();
    (0..cases)
        .map(|_| strategy.new_tree(&mut runner).expect("a plan").current())
        .collect()
}

/// Every test address and port, for each pod and direction: over 800 probes. The verdicts come from
/// [`Filter::evaluate`].
pub fn probes(plan: &NodePlan) -> Vec<Probe> {
    let owners = plan.owners();
    let peers = POD_ADDRESSES.into_iter().chain(OUTSIDE_ADDRESSES).map(address);
    let mut probes = Vec::new();
    for (&pod_address, pod) in &owners {
        let is_peer =
            |peer: &IpAddr| peer.is_ipv4() == pod_address.is_ipv4() && owners.get(peer) != Some(pod);
        for peer in peers.clone().filter(is_peer) {
            for port in services().map(Some).chain([None]) {
                let verdict_at = |pod: &Uid, direction: Direction, peer: IpAddr| {
                    Verdict::from(plan.evaluate(&plan.endpoints[pod].profile[direction], peer, port))
                };
                for (direction, opposite) in [
                    (Direction::Ingress, Direction::Egress),
                    (Direction::Egress, Direction::Ingress),
                ] {
                    let verdict = verdict_at(pod, direction, peer);
                    let at_peer = owners
                        .get(&peer)
                        .map(|other| verdict_at(other, opposite, pod_address));
                    probes.push(Probe {
                        pod: pod.clone(),
                        direction,
                        pod_address,
                        peer,
                        port,
                        verdict,
                        is_delivered: verdict != Verdict::Deny && at_peer != Some(Verdict::Deny),
                    });
                }
            }
        }
    }
    probes
}

fn filter() -> impl Strategy<Value = Filter> {
    let otherwise = select(&[DefaultAction::NoOpinion, DefaultAction::Deny][..]);
    (vec(vec(rule(), 0..5), 0..4), otherwise).prop_map(|(tiers, otherwise)| {
        let last = tiers.len().saturating_sub(1);
        let kind = |index| match otherwise {
            _ if index < last => TierKind::Admin,
            DefaultAction::Deny => TierKind::NetworkPolicy,
            DefaultAction::NoOpinion => TierKind::Baseline,
        };
        let tiers = tiers.into_iter().enumerate();
        Filter {
            tiers: tiers
                .map(|(index, rules)| tier(index, kind(index), rules))
                .collect(),
            otherwise,
        }
    })
}

/// Each rule of a filter gets an origin of its own.
fn tier(index: usize, kind: TierKind, rules: Vec<(Action, (Peers, Ports))>) -> Tier {
    let policy = Arc::new(ObjectName::new("a", &format!("tier-{index}")));
    let rules = rules
        .into_iter()
        .enumerate()
        .map(|(rule, (action, (peers, ports)))| {
            Arc::new(Rule {
                action,
                peers,
                ports,
                origin: Origin {
                    policy: policy.clone(),
                    rule,
                },
            })
        });
    Tier {
        kind,
        rules: rules.collect(),
        policies: vec![policy],
    }
}

fn rule() -> impl Strategy<Value = (Action, (Peers, Ports))> {
    let named_port = select(&NAMED_PORT_NUMBERS[..]).prop_map(|number| {
        let peers = Peers::Only {
            cidrs: AddressSet::default(),
            sets: [named_port_set(number)].into(),
        };
        (peers, Ports::one(Protocol::Tcp, number..=number))
    });
    let action = select(&[Action::Accept, Action::Deny, Action::Pass][..]);
    (action, prop_oneof![6 => (peers(), ports()), 1 => named_port])
}

fn peers() -> impl Strategy<Value = Peers> {
    let listed =
        (vec(ip_block(), 0..3), subsequence(&SELECTORS[..], 0..=2)).prop_map(|(blocks, selectors)| {
            Peers::Only {
                cidrs: blocks.iter().flat_map(AddressSet::cidrs).collect(),
                sets: selectors.into_iter().map(pod_set).collect(),
            }
        });
    prop_oneof![1 => Just(Peers::Any), 5 => listed]
}

fn ports() -> impl Strategy<Value = Ports> {
    let listed = vec(port_range(), 1..4).prop_map(|ranges| {
        let mut ports = Ports::NONE;
        for (protocol, range) in ranges {
            ports.insert(protocol, range);
        }
        ports
    });
    prop_oneof![1 => Just(Ports::Any), 3 => listed]
}

fn pod_set(selector: &str) -> PeerSetName {
    PeerSetName {
        selector: selector.into(),
        port: PeerPort::Irrelevant,
    }
}

fn named_port_set(number: u16) -> PeerSetName {
    PeerSetName {
        selector: NAMED_PORT.into(),
        port: PeerPort::Number(number),
    }
}
