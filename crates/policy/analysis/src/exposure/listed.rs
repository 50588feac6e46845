//! The exposure of one cluster: whom each workload's own policies admit, and what policies with no pods allow.
//!
//! The peer is unknown, so its own policies are not asked.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::PortName;

use super::{Exposure, Party, names_a_workload};
use crate::classes::Side;
use crate::tiers::{Policy, Rule, allowed};
use crate::{Cause, PortTable};

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Opening<'a> {
    ports: PortTable,
    named_ports: BTreeSet<PortName>,
    causes: Vec<Cause<'a>>,
}

pub(crate) fn listed<'a>(side: &Side<'a>, namespace: Option<&str>) -> Vec<Exposure<'a>> {
    let is_in_scope = |name: &str| namespace.is_none_or(|namespace| namespace == name);
    let mut of_class = BTreeMap::<usize, BTreeSet<&'a WorkloadName>>::new();
    for (&name, members) in side
        .workloads
        .iter()
        .filter(|(name, _)| is_in_scope(&name.name.namespace))
    {
        for member in &members.distinct {
            of_class.entry(member.class).or_default().insert(name);
        }
    }
    let mut merged = BTreeMap::<_, BTreeSet<_>>::new();
    for (class, workloads) in of_class {
        for direction in Direction::BOTH {
            for (opening, peers) in admitted(side, class, direction) {
                merged
                    .entry((direction, peers, opening))
                    .or_default()
                    .extend(&workloads);
            }
        }
    }
    let entry = |direction, subject, peers, opening: Opening<'a>| Exposure {
        direction,
        subject,
        peers,
        ports: opening.ports,
        named_ports: opening.named_ports,
        causes: opening.causes,
        example: None,
    };
    let mut entries = Vec::new();
    for ((direction, peers, opening), workloads) in merged {
        entries.push(entry(
            direction,
            Party::Workloads(Vec::from_iter(workloads)),
            peers,
            opening,
        ));
    }

    let in_use: BTreeSet<_> = side.classes.iter().flat_map(|class| &class.policies).collect();
    for (position, policy) in side.policies.iter().enumerate() {
        let is_shown =
            namespace.is_none_or(|name| policy.subject.namespaces.matches(&side.namespace_labels(name)));
        for direction in Direction::BOTH
            .into_iter()
            .filter(|_| is_shown && !in_use.contains(&position))
        {
            for rule in policy.accepts(direction) {
                let any_pod = rule.source.peers.is_none().then(PodQuery::default);
                let mut peers: Vec<_> = rule.queries().cloned().chain(any_pod).map(Party::Pods).collect();
                if !rule.addresses.is_empty() {
                    peers.push(Party::Outside(rule.addresses.clone()));
                }
                let opening = Opening {
                    ports: rule.ports.clone(),
                    named_ports: rule.source.named_ports.iter().cloned().collect(),
                    causes: vec![policy.cause(direction, Some(rule))],
                };
                if !peers.is_empty() {
                    entries.push(entry(
                        direction,
                        Party::Pods(policy.subject.clone()),
                        peers,
                        opening,
                    ));
                }
            }
        }
    }
    entries.sort_by(|a, b| (&a.subject, a.direction).cmp(&(&b.subject, b.direction)));
    entries
}

/// Returns the selectors that a class admits. One that gets no more than any pod does is left out.
fn admitted<'a>(
    side: &Side<'a>,
    class: usize,
    direction: Direction,
) -> BTreeMap<Opening<'a>, Vec<Party<'a>>> {
    let policies = side.policies_of(class);
    let any_pod = PodQuery::default();
    let of_any_pod = opening(side, class, &policies, direction, &any_pod);
    let rules = policies.iter().flat_map(|policy| policy.accepts(direction));
    let queries: BTreeSet<_> = rules
        .flat_map(Rule::queries)
        .filter(|query| **query != any_pod)
        .collect();
    let (mut exact, open): (Vec<_>, Vec<_>) = queries
        .into_iter()
        .partition(|query| names_a_workload(query, side));
    // Beside a wider selector that matches the same pods, a reader would take that one's ports for all they get.
    let widely_matched: BTreeSet<_> = open.iter().flat_map(|query| side.matched_by(query)).collect();
    exact.retain(|query| {
        side.matched_by(query)
            .iter()
            .any(|class| widely_matched.contains(class))
    });

    let mut admitted = BTreeMap::<_, Vec<_>>::new();
    for query in open.into_iter().chain(exact) {
        let opening = opening(side, class, &policies, direction, query);
        if opening.ports != of_any_pod.ports || opening.named_ports != of_any_pod.named_ports {
            admitted
                .entry(opening)
                .or_default()
                .push(Party::Pods(query.clone()));
        }
    }
    if !of_any_pod.ports.is_empty() || !of_any_pod.named_ports.is_empty() {
        admitted.insert(of_any_pod, vec![Party::Pods(any_pod)]);
    }
    admitted
}

/// Returns what a class allows through the rules that have `query` as a peer, or that match every pod.
fn opening<'a>(
    side: &Side<'a>,
    class: usize,
    policies: &[&Policy<'a>],
    direction: Direction,
    query: &PodQuery,
) -> Opening<'a> {
    let any_pod = PodQuery::default();
    let matches = |rule: &Rule<'_>| {
        rule.source.peers.is_none() || rule.queries().any(|peer| peer == query || *peer == any_pod)
    };
    let mut opening = Opening {
        ports: allowed(
            policies,
            direction,
            |_| PortTable::all(),
            |_, rule| matches(rule).then(|| side.rule_ports(rule, class, direction, None)),
        ),
        ..Opening::default()
    };
    for policy in policies {
        for rule in policy.accepts(direction).filter(|rule| matches(rule)) {
            opening.causes.push(policy.cause(direction, Some(rule)));
            if direction == Direction::Egress {
                let names = rule.source.named_ports.iter().cloned();
                opening
                    .named_ports
                    .extend(names.filter(|name| !opening.ports.has_all_of(name.protocol)));
            }
        }
    }
    opening
}
