//! The exposure of one cluster: whom each workload's own policies admit, and what policies with no pods allow.
//!
//! The peer is unknown, so its own policies are not asked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Selector;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::{PortName, PortSet};

use super::{Exposure, Party, names_a_workload};
use crate::classes::Side;
use crate::outside::EVERY_ADDRESS;
use crate::symbolic::named_namespaces;
use crate::tiers::{Policy, Rule, allowed, path};
use crate::{Cause, PortTable};

/// A rule for all of these counts as matching every node and name, since many clusters have no IPv6.
static EVERY_IPV4_ADDRESS: LazyLock<AddressSet> = LazyLock::new(|| EVERY_ADDRESS.of_family(Family::V4));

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
                let any_pod = rule.has_any_peer.then(PodQuery::default);
                let mut peers: Vec<_> = rule.queries().cloned().chain(any_pod).map(Party::Pods).collect();
                if !rule.addresses.is_empty() {
                    peers.push(Party::Outside(rule.addresses.clone()));
                }
                peers.extend(hosts(rule));
                let opening = Opening {
                    ports: rule.ports.clone(),
                    named_ports: rule.named_ports.iter().cloned().collect(),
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

/// Returns the selectors that a class admits. One that gets the same as any pod is left out.
fn admitted<'a>(
    side: &Side<'a>,
    class: usize,
    direction: Direction,
) -> BTreeMap<Opening<'a>, Vec<Party<'a>>> {
    let policies = side.policies_of(class);
    let any_pod = PodQuery::default();
    let opening = |peer: &Party<'a>| opening(side, class, &policies, direction, peer);
    let of_any_pod = opening(&Party::Pods(any_pod.clone()));
    let rules = || policies.iter().flat_map(|policy| policy.rules(direction));
    let queries: BTreeSet<_> = rules()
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
    let of_any_host = opening(&Party::Outside(EVERY_IPV4_ADDRESS.clone()));
    let pods = open
        .into_iter()
        .chain(exact)
        .map(|query| (Party::Pods(query.clone()), &of_any_pod));
    let hosts = BTreeSet::from_iter(rules().flat_map(hosts))
        .into_iter()
        .map(|peer| (peer, &of_any_host));
    for (peer, usual) in pods.chain(hosts) {
        let opening = opening(&peer);
        if opening.ports != usual.ports || opening.named_ports != usual.named_ports {
            admitted.entry(opening).or_default().push(peer);
        }
    }
    if !of_any_pod.ports.is_empty() || !of_any_pod.named_ports.is_empty() {
        admitted.entry(of_any_pod).or_default().push(Party::Pods(any_pod));
    }
    admitted
}

/// Returns a rule's `nodes` and `domainNames` peers.
fn hosts<'a>(rule: &Rule<'a>) -> Vec<Party<'a>> {
    let nodes = rule
        .nodes
        .iter()
        .map(|selector| Party::Nodes((*selector).clone()));
    nodes
        .chain(
            rule.domains
                .iter()
                .map(|pattern| Party::Domains((*pattern).clone())),
        )
        .collect()
}

/// Returns what a class allows by the rules that match all that `peer` stands for.
fn opening<'a>(
    side: &Side<'a>,
    class: usize,
    policies: &[&Policy<'a>],
    direction: Direction,
    peer: &Party<'_>,
) -> Opening<'a> {
    let has_tiers = policies.iter().any(|policy| policy.is_cluster_wide());
    let matches = |rule: &Rule<'_>| rule.has_any_peer || covers(side, rule, peer, has_tiers);
    let matched = |rule: &Rule<'_>| matches(rule).then(|| side.rule_ports(rule, class, direction, None));
    let mut opening = Opening {
        ports: allowed(policies, direction, |_| PortTable::all(), |_, rule| matched(rule)),
        causes: path(policies, direction, PortTable::all(), matched),
        ..Opening::default()
    };
    opening.causes.retain(|cause| cause.rule.is_some());
    if direction == Direction::Egress && matches!(peer, Party::Pods(_)) {
        // A name has no number here, so it counts unless whole protocols are decided before its rule.
        let by_name = |rule: &Rule<'_>| {
            let names = rule.named_ports.iter().filter(|_| rule.is_accept());
            PortTable::from_iter(names.map(|name| (name.protocol, PortSet::all())))
        };
        for policy in policies {
            for rule in policy
                .accepts(direction)
                .filter(|rule| !rule.named_ports.is_empty() && matches(rule))
            {
                let cause = policy.cause(direction, Some(rule));
                let met = path(policies, direction, by_name(rule), |other| {
                    if std::ptr::eq(other, rule) {
                        Some(PortTable::all())
                    } else {
                        matched(other)
                    }
                });
                if met.contains(&cause) {
                    opening.causes.push(cause);
                    let names = rule.named_ports.iter().cloned();
                    opening
                        .named_ports
                        .extend(names.filter(|name| !opening.ports.has_all_of(name.protocol)));
                }
            }
        }
    }
    opening.causes.sort();
    opening.causes.dedup();
    opening
}

/// NetworkPolicy alone only adds up, so each of its selectors is listed with its own ports. Among tiers, a wider
/// selector can decide for a narrower one.
fn covers(side: &Side<'_>, rule: &Rule<'_>, peer: &Party<'_>, has_tiers: bool) -> bool {
    let is_within = |narrow: &Selector, wide: &Selector| {
        wide.requirements()
            .all(|required| narrow.requirements().any(|own| own == required))
    };
    let has_any_host = || EVERY_IPV4_ADDRESS.difference(&rule.networks).is_empty();
    match peer {
        Party::Pods(query) => {
            let has_namespaces = |wide: &Selector| {
                is_within(&query.namespaces, wide)
                    || named_namespaces(query).is_some_and(|names| {
                        names
                            .iter()
                            .all(|name| wide.matches(&side.namespace_labels(name)))
                    })
            };
            has_tiers && rule.networks == *EVERY_ADDRESS
                || rule.queries().any(|own| {
                    own == query
                        || *own == PodQuery::default()
                        || has_tiers && is_within(&query.pods, &own.pods) && has_namespaces(&own.namespaces)
                })
        }
        Party::Nodes(selector) => has_any_host() || rule.nodes.iter().any(|own| is_within(selector, own)),
        Party::Domains(pattern) => {
            has_any_host() || rule.domains.iter().any(|own| own.matches(pattern.as_str()))
        }
        Party::Outside(_) | Party::Workloads(_) => has_any_host(),
    }
}
