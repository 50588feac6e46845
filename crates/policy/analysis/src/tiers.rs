//! Policies as the analysis sees them: a direction is an ordered list of tiers, and then a default that allows.
//!
//! [`allowed`] defines that meaning once, for sets of ports, for sets of addresses and for formulas.

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::Action;
use fairlead_model::policy::{ByDirection, Direction, Peer, PodQuery, PolicyRule};
use fairlead_policy_engine::blocks_of;

use crate::{ClusterView, PortTable};

/// What is responsible for a verdict at one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause<'a> {
    pub policy: &'a ObjectName,
    pub direction: Direction,
    /// The position of the rule that allows the connection. With `None`, the policy isolates the pod where the
    /// connection is denied: in a diff, that is on the other side.
    pub rule: Option<usize>,
}

pub(crate) struct Policy<'a> {
    pub name: &'a ObjectName,
    pub subject: PodQuery,
    /// Lower tiers come first.
    pub tier: usize,
    /// Its subjects are denied whatever no rule of its tier decides.
    pub isolates: bool,
    /// `None` for a direction that the policy says nothing of.
    pub rules: ByDirection<Option<Vec<Rule<'a>>>>,
}

pub(crate) struct Rule<'a> {
    pub action: Action,
    pub source: &'a PolicyRule,
    /// Its numbered ports.
    pub ports: PortTable,
    /// The addresses that it matches, whether or not a pod has them.
    pub addresses: AddressSet,
}

/// Returns the policies in the order of evaluation.
pub(crate) fn policies<'a>(view: &ClusterView<'a>) -> Vec<Policy<'a>> {
    let mut policies = Vec::new();
    for policy in view.policies {
        let is_refused = view.cluster.refused().contains_key(&policy.name);
        let rules = ByDirection::from_fn(|direction| {
            let rules = policy.rules[direction].as_ref()?;
            Some(rules.iter().filter(|_| !is_refused).map(Rule::accept).collect())
        });
        policies.push(Policy {
            name: &policy.name,
            subject: PodQuery::in_namespace(&policy.name.namespace, policy.pod_selector.clone()),
            tier: 0,
            isolates: true,
            rules,
        });
    }
    policies
}

impl<'a> Policy<'a> {
    pub fn rules(&self, direction: Direction) -> &[Rule<'a>] {
        self.rules[direction].as_deref().unwrap_or_default()
    }

    pub fn accepts(&self, direction: Direction) -> impl Iterator<Item = &Rule<'a>> {
        let rules = self.rules(direction).iter();
        rules.filter(|rule| rule.is_accept())
    }

    pub fn isolates(&self, direction: Direction) -> bool {
        self.isolates && self.rules[direction].is_some()
    }

    /// Whether it has a Deny or a Pass, which make the order of rules matter.
    pub fn is_ordered(&self, direction: Direction) -> bool {
        let mut rules = self.rules(direction).iter();
        rules.any(|rule| rule.action != Action::Accept)
    }

    /// Whether anything can be denied because of it.
    pub fn restricts(&self, direction: Direction) -> bool {
        self.isolates(direction) || self.is_ordered(direction)
    }

    /// Whether the two treat a pod that both select alike.
    pub fn acts_as(&self, other: &Self) -> bool {
        self.tier == other.tier
            && Direction::BOTH.into_iter().all(|direction| {
                let ours = self.rules(direction);
                let theirs = other.rules(direction);
                self.isolates(direction) == other.isolates(direction)
                    && ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|(ours, theirs)| ours.acts_as(theirs))
            })
    }

    pub fn cause(&self, direction: Direction, rule: Option<&Rule<'_>>) -> Cause<'a> {
        Cause {
            policy: self.name,
            direction,
            rule: rule.map(|rule| rule.source.index),
        }
    }
}

impl<'a> Rule<'a> {
    fn accept(source: &'a PolicyRule) -> Self {
        Self {
            action: Action::Accept,
            source,
            ports: PortTable::of(source, None),
            addresses: match source.peers {
                None => AddressSet::all(),
                Some(_) => blocks_of(source),
            },
        }
    }

    pub fn is_accept(&self) -> bool {
        self.action == Action::Accept
    }

    pub fn queries(&self) -> impl Iterator<Item = &'a PodQuery> + use<'a> {
        self.source.peers.iter().flatten().filter_map(|peer| match peer {
            Peer::Pods(query) => Some(query),
            Peer::Block(_) => None,
        })
    }

    pub fn acts_as(&self, other: &Self) -> bool {
        self.action == other.action
            && self.source.peers == other.source.peers
            && self.source.ports == other.source.ports
            && self.source.named_ports == other.source.named_ports
    }
}

/// A set of connections, in any representation.
pub(crate) trait Traffic: Clone {
    fn everything() -> Self;
    fn union(parts: impl Iterator<Item = Self>) -> Self;
    fn minus(self, other: Self) -> Self;
}

/// Returns what `policies`, which are in order, allow in one direction. `selected` gives the traffic whose subject
/// a policy selects, and `matched` the part of it that one of its rules matches, if any.
pub(crate) fn allowed<'p, 'a, T: Traffic>(
    policies: &[&'p Policy<'a>],
    direction: Direction,
    selected: impl Fn(&'p Policy<'a>) -> T,
    matched: impl Fn(&'p Policy<'a>, &'p Rule<'a>) -> Option<T>,
) -> T {
    // The first match wins, so each step back wraps what comes after it.
    let mut allowed = T::everything();
    for tier in policies.chunk_by(|a, b| a.tier == b.tier).rev() {
        let next_tier = allowed.clone();
        let isolating = tier.iter().filter(|policy| policy.isolates(direction));
        allowed = allowed.minus(T::union(isolating.map(|policy| selected(policy))));
        let mut rules = Vec::new();
        for policy in tier {
            rules.extend(policy.rules(direction).iter().map(|rule| (*policy, rule)));
        }
        for run in rules.chunk_by(|a, b| a.1.action == b.1.action).rev() {
            let hit = T::union(run.iter().filter_map(|(policy, rule)| matched(policy, rule)));
            allowed = match run[0].1.action {
                Action::Accept => T::union([hit, allowed].into_iter()),
                Action::Deny => allowed.minus(hit),
                Action::Pass => {
                    let passed = next_tier.clone().minus(T::everything().minus(hit.clone()));
                    T::union([passed, allowed.minus(hit)].into_iter())
                }
            };
        }
    }
    allowed
}

pub(crate) fn opposite(direction: Direction) -> Direction {
    match direction {
        Direction::Ingress => Direction::Egress,
        Direction::Egress => Direction::Ingress,
    }
}

/// Turns a subject and its peer into a source and a destination, and back.
pub(crate) fn oriented<T>(direction: Direction, subject: T, peer: T) -> (T, T) {
    match direction {
        Direction::Ingress => (peer, subject),
        Direction::Egress => (subject, peer),
    }
}
