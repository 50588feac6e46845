//! The lints of ClusterNetworkPolicy.

mod formulas;
mod order;
mod overridden;
mod reach;

use std::collections::BTreeSet;
use std::fmt;

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterRule};
use fairlead_model::labels::Selector;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};

use self::formulas::{Rule, Search};
use super::{Finding, Lint, describe_selector};
use crate::{ClusterView, text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuardrailLint {
    /// This rule of a policy with the same tier and priority has another action for some of the same traffic.
    Tied(RuleName),
    Shadowed(BTreeSet<RuleName>),
    ContradictorySubject,
    ContradictoryPeer,
    NamedPortWithoutPods,
    SubjectMatchesNoPod(PodQuery),
    PeerMatchesNoPod(PodQuery),
    PeerMatchesNoNode(Selector),
    /// The Admin tier denies these peers and ports of a NetworkPolicy's rule or, if none is listed, all of it.
    Overridden {
        parts: Vec<String>,
        by: BTreeSet<RuleName>,
    },
    LeavesOutsideClients,
    NamesRestrictNothing,
    NamesOnWindows,
    ChurnsAcls,
    /// The solver gave up at this policy.
    TooComplex,
}

/// A rule of a cluster policy, as a message names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleName {
    policy: ObjectName,
    direction: Direction,
    index: usize,
    action: Action,
    name: Option<Box<str>>,
}

/// `pods` has one of each class, and `is_on_windows` says whether a policy selects a Windows pod.
pub(super) fn findings<'a>(
    view: &ClusterView<'a>,
    pods: &[&'a Pod],
    is_on_windows: impl Fn(&ClusterNetworkPolicy) -> bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for policy in view.cluster.cluster_policies() {
        findings.extend(reach::findings(view, policy, pods, is_on_windows(policy)));
    }
    let search = Search::default();
    for direction in Direction::BOTH {
        let rules = Rule::all(view, direction);
        findings.extend(order::findings(view, &search, direction, &rules));
        findings.extend(overridden::findings(view, &search, pods, direction, &rules));
        if direction == Direction::Egress {
            findings.extend(reach::unrestricted_names(view, &search, &rules));
        }
    }
    let undecided = search.undecided.get();
    findings.extend(undecided.map(|policy| finding(policy, None, GuardrailLint::TooComplex)));
    findings
}

fn finding(policy: &ObjectName, rule: Option<(Direction, usize)>, lint: GuardrailLint) -> Finding {
    Finding {
        policy: policy.clone(),
        rule,
        lint: Lint::Guardrail(lint),
    }
}

impl GuardrailLint {
    pub(super) fn code(&self) -> &'static str {
        match self {
            Self::Tied(_) => "tied-priority",
            Self::Shadowed(_)
            | Self::ContradictorySubject
            | Self::ContradictoryPeer
            | Self::NamedPortWithoutPods => "never-matches",
            Self::SubjectMatchesNoPod(_) | Self::PeerMatchesNoPod(_) | Self::PeerMatchesNoNode(_) => {
                "selects-nothing"
            }
            Self::Overridden { .. } => "overridden",
            Self::LeavesOutsideClients => "outside-clients",
            Self::NamesRestrictNothing => "names-restrict-nothing",
            Self::NamesOnWindows => "names-on-windows",
            Self::ChurnsAcls => "acl-churn",
            Self::TooComplex => "skipped",
        }
    }
}

impl fmt::Display for GuardrailLint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let selectors = |query: &PodQuery| {
            let pods = describe_selector(&query.pods);
            format!(
                "pods: {pods}; namespaces: {}",
                describe_selector(&query.namespaces)
            )
        };
        match self {
            Self::Tied(other) => write!(
                f,
                "{other} has the same priority and another action for some of this rule's traffic, \
                 and comes first only by its name; give them different priorities"
            ),
            Self::Shadowed(rules) => write!(
                f,
                "the rule never matches, as all of its traffic first meets {}",
                text::some_of(rules)
            ),
            Self::ContradictorySubject => f.write_str("its subject contradicts itself, so it selects no pod"),
            Self::ContradictoryPeer => f.write_str("a peer's selector contradicts itself, so it never matches"),
            Self::NamedPortWithoutPods => f.write_str(
                "only pods have named ports, so one never matches another host of these networks; give its number",
            ),
            Self::SubjectMatchesNoPod(query) => {
                write!(f, "its subject ({}) matches no pod, so it guards nothing", selectors(query))
            }
            Self::PeerMatchesNoPod(query) => write!(f, "a peer ({}) matches no pod", selectors(query)),
            Self::PeerMatchesNoNode(selector) => {
                write!(f, "a peer (nodes: {}) matches no node", describe_selector(selector))
            }
            Self::Overridden { parts, by } if parts.is_empty() => write!(
                f,
                "the rule allows nothing, as the Admin tier overrides it with {}",
                text::some_of(by)
            ),
            Self::Overridden { parts, by } => write!(
                f,
                "the rule does not allow {}, as the Admin tier overrides that with {}",
                text::some_of(parts),
                text::some_of(by)
            ),
            Self::LeavesOutsideClients => f.write_str(
                "the rule denies every pod, but not nodes or clients outside the cluster; only a NetworkPolicy does",
            ),
            Self::NamesRestrictNothing => f.write_str(
                "the rule accepts its domainNames, but nothing later denies other hosts; \
                 add a Deny of 0.0.0.0/0 and ::/0",
            ),
            Self::NamesOnWindows => f.write_str("it selects Windows pods, for which domainNames allow nothing"),
            Self::ChurnsAcls => f.write_str(
                "on Windows, each selected peer that comes or goes rewrites the ACLs of every subject, \
                 which can reset their connections; a networks peer does not",
            ),
            Self::TooComplex => f.write_str(
                "its selectors combine with the guardrails' in too many ways, so not all rules were compared",
            ),
        }
    }
}

impl RuleName {
    fn new(policy: &ClusterNetworkPolicy, direction: Direction, rule: &ClusterRule) -> Self {
        Self {
            policy: policy.name.clone(),
            direction,
            index: rule.index,
            action: rule.action,
            name: rule.name.clone(),
        }
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (direction, action) = (self.direction.name(), self.action.name());
        write!(f, "{} spec.{direction}[{}] ({action}", self.policy, self.index)?;
        if let Some(name) = &self.name {
            write!(f, " \"{name}\"")?;
        }
        f.write_str(")")
    }
}
