//! The exposure that a change adds: connections that it would open if more pods or namespaces were on both sides.
//!
//! A connection is opened only if one end newly allows it, by a rule or for want of isolation. So each such *grant*
//! is asked whether it lets something through that its end denied before. An unknown pod can be the twin of any
//! pod that has not changed, which keeps the work independent of the number of workloads.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Operator, Requirement};
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::PortSet;

use super::search::{Candidate, Found, Known, Question, Search};
use super::{Exposure, Party, names_a_workload};
use crate::classes::Side;
use crate::symbolic::{Namespaces, Rules, Solver};
use crate::tiers::{Policy, Rule};
use crate::{Cause, Connections, Ends, PortTable, TooComplex, Undecided};

/// One way for an end to allow a connection.
struct Grant<'s, 'a> {
    direction: Direction,
    /// Without a rule, it is the policy that isolated the subject before, if any did.
    policy: Option<&'s Policy<'a>>,
    rule: Option<&'s Rule<'a>>,
    /// Its subjects in the input, as positions in [`Changes::known`].
    subjects: &'s [usize],
    /// Otherwise it can allow something new only to an end that has itself changed.
    is_new: bool,
}

struct Changes<'s, 'a> {
    search: Search<'s, 'a>,
    known: Vec<Known<'a>>,
    /// The positions in `known` of changed pods whose workload is on both sides.
    edited: Vec<usize>,
    /// The ports that the connections already show for a cause; with `true`, to or from outside addresses.
    reported: BTreeMap<(Cause<'a>, bool), PortTable>,
    has_named_ports: bool,
    reads_namespace_labels: bool,
    every_address: AddressSet,
}

/// `connections` are those that `after` opens between the workloads of the input.
pub(crate) fn changed<'a>(
    after: &Side<'a>,
    before: &Side<'a>,
    connections: &Connections<'a>,
    scope: Option<&str>,
) -> Result<Vec<Exposure<'a>>, Undecided> {
    let mut known = Vec::new();
    let mut positions = BTreeMap::new();
    let mut subjects = vec![Vec::new(); after.policies.len()];
    let mut earlier_subjects = vec![Vec::new(); before.policies.len()];
    for (&name, members) in &after.workloads {
        for member in &members.pods {
            let earlier = before.counterparts(name, member.pod);
            let earlier_traits = Vec::from_iter(earlier.iter().map(|member| member.traits));
            let is_changed = member.pod.is_unreadable || !earlier_traits.contains(&member.traits);
            // Edited pods are paired with each other, and a lone pod must not be paired with itself.
            let alone = (is_changed && !earlier.is_empty() && name.kind == WorkloadName::POD).then_some(name);
            let key = (member.traits, earlier_traits, alone);
            let position = *positions.entry(key).or_insert_with(|| {
                for policy in &after.classes[member.class].policies {
                    subjects[*policy].push(known.len());
                }
                let policies = earlier
                    .iter()
                    .flat_map(|member| &before.classes[member.class].policies);
                for policy in BTreeSet::from_iter(policies) {
                    earlier_subjects[*policy].push(known.len());
                }
                known.push(Known {
                    pod: member.pod,
                    before: earlier.iter().map(|member| member.pod).collect(),
                    workloads: BTreeSet::new(),
                    is_changed,
                });
                known.len() - 1
            });
            known[position].workloads.insert(name);
        }
    }
    let changes = Changes::new(after, before, known, connections, scope);

    let all_policies = || after.policies.iter().chain(&before.policies);
    let earlier_policies: BTreeMap<_, _> = before
        .policies
        .iter()
        .map(|policy| (policy.name, policy))
        .collect();
    let mut entries = Vec::new();
    for direction in Direction::BOTH {
        // With a Deny or a Pass anywhere, an unchanged rule can come to decide more.
        let is_ordered = all_policies().any(|policy| policy.is_ordered(direction));
        let is_stable = |policy: &Policy<'_>| !is_ordered && !changes.is_relabelled(&policy.subject);
        let mut grants = Vec::new();
        for (policy, subjects) in after.policies.iter().zip(&subjects) {
            let earlier = earlier_policies
                .get(policy.name)
                .filter(|earlier| earlier.subject == policy.subject && is_stable(policy));
            for rule in policy.accepts(direction) {
                let is_new = !earlier
                    .is_some_and(|earlier| earlier.rules(direction).iter().any(|old| old.acts_as(rule)));
                grants.push(Grant {
                    direction,
                    policy: Some(policy),
                    rule: Some(rule),
                    subjects,
                    is_new,
                });
            }
        }
        let isolating = after.policies.iter().filter(|policy| policy.isolates(direction));
        let isolated: BTreeSet<_> = isolating.map(|policy| &policy.subject).collect();
        let mut never_isolated: BTreeSet<_> = (0..changes.known.len())
            .filter(|known| changes.known[*known].is_changed)
            .collect();
        for (policy, subjects) in before
            .policies
            .iter()
            .zip(&earlier_subjects)
            .filter(|(policy, _)| policy.restricts(direction))
        {
            let is_new = !(isolated.contains(&policy.subject) && is_stable(policy));
            grants.push(Grant {
                direction,
                policy: Some(policy),
                rule: None,
                subjects,
                is_new,
            });
            for subject in subjects {
                never_isolated.remove(subject);
            }
        }
        let subjects = &Vec::from_iter(never_isolated);
        grants.push(Grant {
            direction,
            policy: None,
            rule: None,
            subjects,
            is_new: false,
        });
        for grant in &grants {
            entries.extend(changes.exposure(grant).map_err(|TooComplex| Undecided {
                policy: grant.policy.map(|policy| policy.name.clone()),
            })?);
        }
    }
    Ok(entries)
}

impl<'s, 'a> Changes<'s, 'a> {
    fn new(
        after: &'s Side<'a>,
        before: &'s Side<'a>,
        known: Vec<Known<'a>>,
        connections: &Connections<'a>,
        scope: Option<&'s str>,
    ) -> Self {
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
        let namespaces = Namespaces::of(&[after, before], []);
        let relabelled = namespaces
            .declared()
            .filter(|name| after.namespace_labels(name) != before.namespace_labels(name));
        let rules = || {
            let policies = after.policies.iter().chain(&before.policies);
            policies.flat_map(|policy| {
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
            has_named_ports: rules().any(|rule| !rule.source.named_ports.is_empty()),
            reads_namespace_labels: rules()
                .flat_map(Rule::queries)
                .any(PodQuery::reads_namespace_labels),
            every_address: AddressSet::all(),
            search: Search {
                after: Rules::of(after),
                before: Rules::of(before),
                relabelled: relabelled.map(str::to_owned).collect(),
                namespaces,
                scope,
                any_pod: PodQuery::default(),
                solver: Solver::default(),
            },
        }
    }

    /// Returns whether `query` matches the namespace before and after.
    fn matches_namespace(&self, query: &PodQuery, name: &str) -> [bool; 2] {
        [&self.search.before, &self.search.after]
            .map(|rules| query.namespaces.matches(&rules.side.namespace_labels(name)))
    }

    fn is_relabelled(&self, query: &PodQuery) -> bool {
        let mut matches = self
            .search
            .relabelled
            .iter()
            .map(|name| self.matches_namespace(query, name));
        query.reads_namespace_labels() && matches.any(|[before, after]| before != after)
    }

    /// Narrows a query to the namespaces that it matches only since their labels changed.
    fn newly_matched(&self, query: &PodQuery) -> Option<PodQuery> {
        let names = self
            .search
            .relabelled
            .iter()
            .filter(|_| query.reads_namespace_labels());
        let names: Vec<_> = names
            .filter(|name| self.matches_namespace(query, name) == [false, true])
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
        let any_peer = grant.rule.is_none_or(|rule| rule.source.peers.is_none());
        let mut queries: Vec<_> = grant.rule.iter().flat_map(|rule| rule.queries()).collect();
        let narrowed = queries
            .iter()
            .filter(|_| !grant.is_new)
            .filter_map(|query| self.newly_matched(query));
        let narrowed: Vec<_> = narrowed.collect();
        queries.extend(any_peer.then_some(&self.search.any_pod));
        let addresses = grant.rule.map_or(&self.every_address, |rule| &rule.addresses);

        // Each peer comes with whether it can gain anything from a subject that has not changed.
        let mut peers: Vec<_> = queries
            .iter()
            .map(|query| (Candidate::Pods(query), grant.is_new))
            .collect();
        peers.extend(narrowed.iter().map(|query| (Candidate::Pods(query), true)));
        if !addresses.is_empty() {
            peers.push((Candidate::Outside(addresses), grant.is_new));
            peers.extend((!any_peer).then_some((Candidate::PodsAt(addresses), grant.is_new)));
        }
        let has_names = grant.rule.is_some_and(|rule| !rule.source.named_ports.is_empty());
        if grant.is_new || !any_peer || has_names {
            let edited = self.edited.iter().map(|position| &self.known[*position]);
            let may_match = |known: &&Known<'_>| {
                let matches = |query: &&PodQuery| {
                    query.pods.matches(&known.pod.labels)
                        && query.may_match_namespace(&known.pod.name.namespace, None)
                };
                queries.iter().any(matches) || !addresses.is_empty()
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
                    causes: cause.into_iter().collect(),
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
    ) -> Result<Vec<(Party<'a>, Found)>, TooComplex> {
        let mut subjects = grant.subjects.iter().map(|position| &self.known[*position]);
        if !is_new && !subjects.clone().any(|known| known.is_changed) {
            return Ok(Vec::new());
        }
        let mut ports = grant.rule.map_or_else(PortTable::all, |rule| rule.ports.clone());
        let names = grant.rule.iter().flat_map(|rule| &rule.source.named_ports);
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
            Candidate::Outside(_) => false,
            // The connections cover two known pods, unless a Namespace object that the input lacks could matter.
            Candidate::Known(peer) => {
                let is_itself = std::ptr::eq(*known, peer)
                    && peer.workloads.iter().all(|name| name.kind == WorkloadName::POD);
                known.is_changed
                    && !is_itself
                    && self.reads_namespace_labels
                    && (is_undeclared(known) || is_undeclared(peer))
            }
            Candidate::Pods(_) | Candidate::PodsAt(_) => known.is_changed || unknown.is_some(),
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
