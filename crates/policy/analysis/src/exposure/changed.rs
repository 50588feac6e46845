//! The exposure that a change adds: connections that it would open if more pods or namespaces were on both sides.
//!
//! A connection is opened only if one end newly allows it. So each [`Grant`]
//! is asked whether it lets something through that its end denied before. An unknown pod can be the twin of any
//! pod that has not changed, which keeps the work independent of the number of workloads.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use fairlead_model::plan::TierKind;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::PortSet;

use super::grants::{Grant, Subjects};
use super::question::{Candidate, Found, Known, Question};
use super::search::Search;
use super::{Exposure, Party, names_a_workload};
use crate::classes::Side;
use crate::outside::EVERY_ADDRESS;
use crate::symbolic::{Namespaces, Rules, Solver};
use crate::tiers::Rule;
use crate::{Cause, Connections, Ends, PortTable, TooComplex, Undecided};

struct Changes<'s, 'a> {
    search: &'s Search<'s, 'a>,
    known: &'s [Known<'a>],
    /// The positions in `known` of changed pods whose workload is on both sides.
    edited: Vec<usize>,
    /// The ports that the connections already show for a cause; with `true`, to or from outside addresses.
    reported: BTreeMap<(Cause<'a>, bool), PortTable>,
    has_named_ports: bool,
    reads_namespace_labels: bool,
    /// Whether a cluster policy chooses its subjects by them.
    selects_by_namespace_labels: bool,
    /// It is there if any rule has a `nodes` peer.
    any_node: Option<Selector>,
}

/// `connections` are those that `after` opens between the workloads of the input.
pub(crate) fn changed<'a>(
    after: &Side<'a>,
    before: &Side<'a>,
    connections: &Connections<'a>,
    scope: Option<&str>,
) -> Result<Vec<Exposure<'a>>, Undecided> {
    let namespaces = Namespaces::of(&[after, before], []);
    let relabelled = namespaces
        .declared()
        .filter(|name| after.namespace_labels(name) != before.namespace_labels(name));
    let search = Search {
        after: Rules::of(after),
        before: Rules::of(before),
        relabelled: relabelled.map(str::to_owned).collect(),
        namespaces,
        scope,
        any_pod: PodQuery::default(),
        solver: Solver::default(),
    };
    let subjects = Subjects::of(&search);
    let changes = Changes::new(&search, &subjects.known, connections);
    let mut entries = Vec::new();
    for direction in Direction::BOTH {
        for grant in &subjects.grants(&search, direction) {
            entries.extend(changes.exposure(grant).map_err(|TooComplex| Undecided {
                policy: grant.policy.map(|policy| policy.name.clone()),
            })?);
        }
    }
    Ok(entries)
}

impl<'s, 'a> Changes<'s, 'a> {
    fn new(search: &'s Search<'s, 'a>, known: &'s [Known<'a>], connections: &Connections<'a>) -> Self {
        let mut reported = BTreeMap::<_, PortTable>::new();
        for block in &connections.blocks {
            let is_outside = [&block.from, &block.to]
                .iter()
                .any(|ends| matches!(ends, Ends::Outside(_)));
            for cause in &block.causes {
                reported
                    .entry((*cause, is_outside))
                    .or_default()
                    .add(&block.ports);
            }
        }
        let policies = || {
            search
                .after
                .side
                .policies
                .iter()
                .chain(&search.before.side.policies)
        };
        let selects_by_namespace_labels = policies().any(|policy| policy.subject.reads_namespace_labels());
        let rules = || {
            policies().flat_map(|policy| {
                Direction::BOTH
                    .into_iter()
                    .flat_map(|direction| policy.rules(direction))
            })
        };
        Self {
            edited: (0..known.len())
                .filter(|pod| known[*pod].is_changed && !known[*pod].before.is_empty())
                .collect(),
            known,
            reported,
            has_named_ports: rules().any(|rule| !rule.named_ports.is_empty()),
            reads_namespace_labels: selects_by_namespace_labels
                || rules()
                    .flat_map(Rule::queries)
                    .any(PodQuery::reads_namespace_labels),
            selects_by_namespace_labels,
            any_node: rules().any(|rule| !rule.nodes.is_empty()).then(Selector::default),
            search,
        }
    }

    /// Narrows a query to the namespaces that it matches only since their labels changed.
    fn newly_matched(&self, query: &PodQuery) -> Option<PodQuery> {
        let names = self
            .search
            .relabelled
            .iter()
            .filter(|_| query.reads_namespace_labels());
        let names: Vec<_> = names
            .filter(|name| self.search.matches_namespace(query, name) == [false, true])
            .collect();
        (!names.is_empty()).then(|| {
            let by_name = Requirement {
                key: NAMESPACE_NAME_LABEL.into(),
                operator: Operator::In(names.into_iter().collect()),
            };
            PodQuery {
                namespaces: query
                    .namespaces
                    .requirements()
                    .cloned()
                    .chain([by_name])
                    .collect(),
                pods: query.pods.clone(),
            }
        })
    }

    /// Returns one entry for a grant, or more if its peers or subjects gain different ports.
    fn exposure(&self, grant: &Grant<'_, 'a>) -> Result<Vec<Exposure<'a>>, TooComplex> {
        let any_peer = grant.rule.is_none_or(|rule| rule.has_any_peer);
        let mut queries: Vec<_> = grant.rule.iter().flat_map(|rule| rule.queries()).collect();
        let narrowed = queries
            .iter()
            .filter(|_| !grant.is_new)
            .filter_map(|query| self.newly_matched(query));
        let narrowed: Vec<_> = narrowed.collect();
        queries.extend(any_peer.then_some(&self.search.any_pod));
        let addresses = grant.rule.map_or(&*EVERY_ADDRESS, |rule| &rule.addresses);

        // Each peer comes with whether it can gain anything from a subject that has not changed.
        let mut peers: Vec<_> = queries
            .iter()
            .map(|query| (Candidate::Pods(query), grant.is_new))
            .collect();
        peers.extend(narrowed.iter().map(|query| (Candidate::Pods(query), true)));
        if !addresses.is_empty() {
            peers.push((Candidate::Outside(addresses), grant.is_new));
            let any_node = self
                .any_node
                .iter()
                .filter(|_| grant.direction == Direction::Egress);
            peers.extend(any_node.map(|any_node| (Candidate::Nodes(any_node, addresses), grant.is_new)));
        }
        if let Some(rule) = grant.rule {
            let pods = (!any_peer && !rule.networks.is_empty()).then_some(Candidate::PodsAt(&rule.networks));
            let nodes = rule
                .nodes
                .iter()
                .map(|selector| Candidate::Nodes(selector, &EVERY_ADDRESS));
            let domains = rule.domains.iter().map(|pattern| Candidate::Domains(pattern));
            peers.extend(
                pods.into_iter()
                    .chain(nodes)
                    .chain(domains)
                    .map(|peer| (peer, grant.is_new)),
            );
        }
        let is_deny = grant.rule.is_some_and(|rule| !rule.is_accept());
        let has_names = grant.rule.is_some_and(|rule| !rule.named_ports.is_empty());
        if grant.is_new || !any_peer || has_names || is_deny {
            let edited = self.edited.iter().map(|position| &self.known[*position]);
            let may_match = |known: &&Known<'_>| {
                let matches = |pod: &&Pod| {
                    queries.iter().any(|query| {
                        query.pods.matches(&pod.labels)
                            && query.may_match_namespace(&pod.name.namespace, None)
                    })
                };
                !addresses.is_empty()
                    || if is_deny {
                        known.before.iter().any(matches)
                    } else {
                        matches(&known.pod)
                    }
            };
            peers.extend(
                edited
                    .filter(may_match)
                    .map(|known| (Candidate::Known(known), true)),
            );
        }

        let cause = grant
            .policy
            .map(|policy| policy.cause(grant.direction, grant.rule));
        let reported = |is_outside| {
            cause
                .and_then(|cause| self.reported.get(&(cause, is_outside)))
                .cloned()
                .unwrap_or_default()
        };
        let mut by_address = reported(true);
        let mut entries = BTreeMap::new();
        for (peer, is_new) in peers {
            // What the connections show of this grant is not reported again.
            let (party, shown) = match peer {
                Candidate::Known(known) => (
                    Party::Workloads(known.workloads.iter().copied().collect()),
                    reported(false),
                ),
                Candidate::Pods(query) if names_a_workload(query, self.search.after.side) => {
                    (Party::Pods(query.clone()), reported(false))
                }
                Candidate::Pods(query) => (Party::Pods(query.clone()), PortTable::default()),
                Candidate::Domains(pattern) => (Party::Domains(pattern.clone()), PortTable::default()),
                Candidate::Nodes(selector, _)
                    if grant
                        .rule
                        .is_some_and(|rule| rule.nodes.iter().any(|own| std::ptr::eq(*own, selector))) =>
                {
                    (Party::Nodes(selector.clone()), PortTable::default())
                }
                Candidate::Nodes(selector, _) => (Party::Nodes(selector.clone()), by_address.clone()),
                Candidate::Outside(addresses) | Candidate::PodsAt(addresses) => {
                    (Party::Outside(addresses.clone()), by_address.clone())
                }
            };
            for (subject, found) in self.subjects(grant, peer, is_new, &shown)? {
                if matches!(peer, Candidate::Outside(_)) {
                    by_address.add(&found.ports);
                }
                let key = (subject.clone(), found.ports.clone(), found.named_ports.clone());
                let entry = entries.entry(key).or_insert_with(|| Exposure {
                    direction: grant.direction,
                    subject,
                    peers: Vec::new(),
                    ports: found.ports,
                    named_ports: found.named_ports,
                    causes: with_tiers(cause, found.causes),
                    example: Some(found.example),
                });
                if !entry.peers.contains(&party) {
                    entry.peers.push(party.clone());
                }
            }
        }
        Ok(entries.into_values().collect())
    }

    /// Returns the subjects that gain ports with one peer: workloads, and then unknown pods for what remains.
    fn subjects(
        &self,
        grant: &Grant<'_, 'a>,
        peer: Candidate<'_, 'a>,
        is_new: bool,
        shown: &PortTable,
    ) -> Result<Vec<(Party<'a>, Found<'a>)>, TooComplex> {
        let mut subjects = grant.subjects.iter().map(|position| &self.known[*position]);
        if !is_new && !subjects.clone().any(|known| known.is_changed) {
            return Ok(Vec::new());
        }
        let mut ports = grant.rule.map_or_else(PortTable::all, |rule| rule.ports.clone());
        let names = grant.rule.iter().flat_map(|rule| &rule.named_ports);
        ports.add(&names.map(|name| (name.protocol, PortSet::all())).collect());
        let ports = ports.difference(shown);
        let ask = |subject, ports: &PortTable, with_named_ports: bool| {
            self.search.opened(Question {
                direction: grant.direction,
                rule: grant.rule,
                subject,
                peer,
                ports,
                with_named_ports: with_named_ports && self.has_named_ports && shown.is_empty(),
            })
        };
        let query = grant.policy.map(|policy| &policy.subject).filter(|_| is_new);
        let mut unknown = match query {
            Some(query) => ask(Candidate::Pods(query), &ports, true)?,
            None => None,
        };

        let is_undeclared =
            |known: &Known<'_>| !self.search.namespaces.is_declared(&known.pod.name.namespace);
        let can_gain = |known: &&Known<'_>| match peer {
            Candidate::Outside(_) => {
                known.is_changed && self.selects_by_namespace_labels && is_undeclared(known)
            }
            // The connections cover two known pods, unless a Namespace object that the input lacks could matter.
            Candidate::Known(peer) => {
                let is_itself = std::ptr::eq(*known, peer)
                    && peer.workloads.iter().all(|name| name.kind == WorkloadName::POD);
                known.is_changed
                    && !is_itself
                    && self.reads_namespace_labels
                    && (is_undeclared(known) || is_undeclared(peer))
            }
            Candidate::Pods(_) | Candidate::PodsAt(_) | Candidate::Nodes(..) | Candidate::Domains(_) => {
                known.is_changed || unknown.is_some()
            }
        };
        let mut alike = BTreeMap::<_, (BTreeSet<_>, _)>::new();
        for known in subjects.by_ref().filter(can_gain) {
            if let Some(found) = ask(Candidate::Known(known), &ports, true)? {
                let key = (found.ports.clone(), found.named_ports.clone());
                alike
                    .entry(key)
                    .or_insert((BTreeSet::new(), found))
                    .0
                    .extend(&known.workloads);
            }
        }
        if let Some(query) = query.filter(|_| unknown.is_some() && !alike.is_empty()) {
            let rest = ports.difference(&PortTable::sum(alike.keys().map(|(ports, _)| ports)));
            unknown = ask(Candidate::Pods(query), &rest, false)?;
        }
        let known = alike
            .into_values()
            .map(|(workloads, found)| (Party::Workloads(Vec::from_iter(workloads)), found));
        Ok(known
            .chain(query.cloned().map(Party::Pods).zip(unknown))
            .collect())
    }
}

/// Adds to a grant's own cause those of other tiers that the example meets, such as a new Pass.
fn with_tiers<'a>(own: Option<Cause<'a>>, mut others: Vec<Cause<'a>>) -> Vec<Cause<'a>> {
    let is_baseline = own.is_some_and(|own| own.tier == TierKind::Baseline);
    others.retain(|other| Some(*other) != own && (other.tier != TierKind::NetworkPolicy || is_baseline));
    own.into_iter().chain(others).collect()
}
