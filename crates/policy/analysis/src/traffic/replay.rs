//! Replays recorded flows against the two sides of a change.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::ObjectName;
use fairlead_model::mode::Mode;
use fairlead_model::policy::{Direction, NetworkPolicy};
use fairlead_policy_flows::{End, Flow, Verdict};

use super::services::Move;
use super::verdicts::{Class, Outcome, Verdicts, with_merged_blocks};
use super::{Denial, Destination, Link, Resolver};
use crate::{Difference, Ends, Enforcement, MatrixPeer, Party};

#[derive(Default)]
pub struct Replay<'a> {
    /// The number of flows that got a verdict.
    pub replayed: usize,
    /// These pass on the old side, and the new side denies them to at least one pod.
    pub broken: Vec<BrokenFlow<'a>>,
    /// These passed, as under audit, but both sides deny them alike.
    pub already_denied: Vec<BrokenFlow<'a>>,
    /// Each has the reason for which it got no verdict.
    pub unchecked: Vec<(&'a Flow, String)>,
    /// The change ends an audit, so it can break flows without changing a policy.
    pub enforces_more: bool,
}

pub struct BrokenFlow<'a> {
    pub flow: &'a Flow,
    /// These policies are on the new side.
    pub denials: BTreeSet<Denial>,
    /// The denied destinations to which a changed Service now leads.
    pub moved_to: BTreeSet<Destination>,
}

struct Side<'a> {
    verdicts: Verdicts<'a>,
    enforcement: Enforcement<'a>,
}

struct Change<'o, 'n> {
    old: Side<'o>,
    new: Side<'n>,
    moves: BTreeMap<Destination, Move>,
    /// The old side's policies that the change edits or deletes.
    edited: BTreeSet<&'o ObjectName>,
}

enum Replayed<'a> {
    Passes,
    Broken(BrokenFlow<'a>),
    AlreadyDenied(BrokenFlow<'a>),
}

impl<'a> Replay<'a> {
    /// A flow that was denied when it was recorded cannot break, and is skipped.
    pub fn new(old: &Resolver<'_>, new: &Resolver<'_>, flows: impl IntoIterator<Item = &'a Flow>) -> Self {
        let [old_policies, new_policies] = [with_merged_blocks(old), with_merged_blocks(new)];
        let later: BTreeMap<_, _> = new_policies
            .iter()
            .map(|policy| (&policy.name, &policy.rules))
            .collect();
        let edited = (old_policies.iter()).filter(|policy| later.get(&policy.name) != Some(&&policy.rules));
        let change = Change {
            old: Side::new(old, &old_policies),
            new: Side::new(new, &new_policies),
            moves: old.moves(new),
            edited: edited.map(|policy| &policy.name).collect(),
        };
        let mut replay = Self {
            enforces_more: !change
                .old
                .enforcement
                .weakened_since(&change.new.enforcement)
                .is_empty(),
            ..Self::default()
        };
        for flow in flows.into_iter().filter(|flow| flow.verdict != Verdict::Denied) {
            let replayed = change.replay(flow);
            replay.replayed += usize::from(replayed.is_ok());
            match replayed {
                Ok(Replayed::Passes) => {}
                Ok(Replayed::Broken(broken)) => replay.broken.push(broken),
                Ok(Replayed::AlreadyDenied(denied)) => replay.already_denied.push(denied),
                Err(reason) => replay.unchecked.push((flow, reason)),
            }
        }
        replay
    }
}

impl<'a> Side<'a> {
    fn new(resolver: &'a Resolver<'a>, policies: &'a [NetworkPolicy]) -> Self {
        Self {
            verdicts: Verdicts::new(resolver, policies),
            enforcement: Enforcement::new(resolver.nodes, resolver.view.input_pods, resolver.view.inventory),
        }
    }

    fn has(&self, end: &End) -> bool {
        end.namespace().is_none() || self.verdicts.resolver.find(end).is_some()
    }

    /// Whether the flow is denied in this direction, at a pod whose policies are enforced.
    fn drops(&self, outcome: &Outcome<'_>, direction: Direction) -> bool {
        let [client, server] = &outcome.ends;
        let subjects = if direction == Direction::Egress {
            client
        } else {
            server
        };
        outcome.denials.iter().any(|denial| denial.direction == direction)
            && subjects
                .iter()
                .any(|pod| self.enforcement.mode_of(pod) == Mode::Enforce)
    }
}

impl Change<'_, '_> {
    /// The error says why the flow gets no verdict.
    fn replay<'a>(&self, flow: &'a Flow) -> Result<Replayed<'a>, String> {
        let ends = [&flow.from, &flow.to];
        if let Some(end) = ends.iter().find(|end| self.old.has(end) && !self.new.has(end)) {
            return Err(format!("the change removes {end}"));
        }
        let recorded = (self.new.verdicts.resolver.links(flow)).map_err(|error| error.to_string())?;
        let mut denied = Vec::new();
        for (link, is_moved) in recorded.into_iter().flat_map(|link| self.follow_services(link)) {
            let outcomes = self.new.verdicts.outcomes(&link).into_iter();
            let outcomes = outcomes.filter(|outcome| !outcome.denials.is_empty());
            denied.extend(outcomes.map(|outcome| (outcome, is_moved.then(|| link.destination()))));
        }
        if denied.is_empty() {
            return Ok(Replayed::Passes);
        }
        let links = self.old.verdicts.resolver.links(flow).unwrap_or_default();
        let before = Vec::from_iter(links.iter().flat_map(|link| self.old.verdicts.outcomes(link)));
        let (broken, others): (Vec<_>, Vec<_>) = (denied.into_iter()).partition(|(now, _)| {
            let mut earlier = counterparts(now, &before);
            before.is_empty() || earlier.any(|earlier| self.breaks(flow, earlier, now))
        });
        if !broken.is_empty() {
            return Ok(Replayed::Broken(BrokenFlow::new(flow, broken)));
        }
        if flow.verdict == Verdict::Allowed {
            // A named port or an ipBlock may have allowed it, and the record has neither for a pod.
            if !ends.iter().all(|end| self.new.has(end)) {
                return Err(
                    "an end is not in the input, and by its recorded labels both sides deny it".into(),
                );
            }
            if let Some(policy) = before.iter().find_map(|earlier| self.edited_in_doubt(earlier)) {
                return Err(format!(
                    "it was allowed, though the input does not show by which rule, and the change edits {policy}"
                ));
            }
        }
        Ok(Replayed::AlreadyDenied(BrokenFlow::new(flow, others)))
    }

    /// The record has the pod behind a Service, but the client will ask for the Service again. The flag marks the
    /// links that the record does not have.
    fn follow_services(&self, link: Link) -> Vec<(Link, bool)> {
        let Some(moved) = self.moves.get(&link.destination()) else {
            return vec![(link, false)];
        };
        let destinations = Vec::from_iter(moved.added.iter().cloned());
        let added = Link::between(std::slice::from_ref(&link.from), &destinations);
        let kept = (!moved.is_replaced).then_some((link, false));
        added.into_iter().map(|link| (link, true)).chain(kept).collect()
    }

    /// A flow that passed against its policies breaks too, once an end that let it through drops it.
    fn breaks(&self, flow: &Flow, earlier: &Outcome<'_>, now: &Outcome<'_>) -> bool {
        let was_dropped = |direction| self.old.drops(earlier, direction);
        let passed = flow.verdict == Verdict::WouldDeny || !Direction::BOTH.into_iter().any(was_dropped);
        let is_newly_dropped = |direction| self.new.drops(now, direction) && !was_dropped(direction);
        earlier.denials.is_empty() || (passed && Direction::BOTH.into_iter().any(is_newly_dropped))
    }

    /// A manifest's pod has no address, so it may lie in an `ipBlock` of a policy that seems to deny it.
    fn edited_in_doubt<'o>(&self, earlier: &'o Outcome<'_>) -> Option<&'o ObjectName> {
        let lacks_address = |class: &Class<'_>| class.first().is_some_and(|pod| pod.addresses.is_empty());
        let mut policies = earlier.denials.iter().map(|denial| &denial.policy);
        (policies.find(|name| self.edited.contains(name))).filter(|_| earlier.ends.iter().any(lacks_address))
    }
}

impl<'a> BrokenFlow<'a> {
    fn new(flow: &'a Flow, denied: Vec<(Outcome<'_>, Option<Destination>)>) -> Self {
        let (outcomes, moved_to): (Vec<_>, Vec<_>) = denied.into_iter().unzip();
        Self {
            flow,
            denials: outcomes.into_iter().flat_map(|outcome| outcome.denials).collect(),
            moved_to: moved_to.into_iter().flatten().collect(),
        }
    }
}

/// Returns the old side's outcomes for some of the same pods, or for those that they replace.
fn counterparts<'b, 'o>(
    now: &Outcome<'_>,
    before: &'b [Outcome<'o>],
) -> impl Iterator<Item = &'b Outcome<'o>> {
    let mut found = Vec::from_iter(before);
    for end in [0, 1].into_iter().filter(|_| before.len() > 1) {
        let names: BTreeSet<_> = now.ends[end].iter().map(|pod| &pod.name).collect();
        let shares_a_pod =
            |earlier: &&Outcome<'_>| earlier.ends[end].iter().any(|pod| names.contains(&pod.name));
        if found.iter().any(shares_a_pod) {
            found.retain(shares_a_pod);
        }
    }
    found.into_iter()
}

/// Returns the namespaces that lose connections of which neither end is recorded.
pub fn unrecorded_namespaces(
    closed: &Difference<'_>,
    is_recorded: impl Fn(&str) -> bool,
) -> BTreeSet<String> {
    let unrecorded_in = |group: &Vec<MatrixPeer<'_>>| -> BTreeSet<String> {
        let namespaces = group.iter().filter_map(|peer| match peer {
            MatrixPeer::Workload(name) => Some(&*name.name.namespace),
            MatrixPeer::Namespace(name) => Some(*name),
            MatrixPeer::Outside(_) => None,
        });
        namespaces
            .filter(|name| !is_recorded(name))
            .map(Into::into)
            .collect()
    };
    let by_group: Vec<_> = closed.connections.groups.iter().map(unrecorded_in).collect();
    // `None` stands for outside addresses, where nothing records.
    let unrecorded = |ends: &Ends| match ends {
        Ends::Groups(groups) => Some(BTreeSet::from_iter(
            groups.iter().flat_map(|group| &by_group[*group]),
        )),
        Ends::Outside(_) => None,
    };
    let mut found = BTreeSet::new();
    for block in &closed.connections.blocks {
        let ends = [unrecorded(&block.from), unrecorded(&block.to)];
        if ends.iter().flatten().all(|names| !names.is_empty()) {
            found.extend(ends.into_iter().flatten().flatten().cloned());
        }
    }
    let is_no_pod = |peer: &Party<'_>| !matches!(peer, Party::Pods(_) | Party::Workloads(_));
    for exposure in closed
        .exposure
        .iter()
        .filter(|found| found.peers.iter().any(is_no_pod))
    {
        if let Party::Workloads(names) = &exposure.subject {
            let namespaces = names.iter().map(|name| &*name.name.namespace);
            found.extend(namespaces.filter(|name| !is_recorded(name)).map(String::from));
        }
    }
    found
}
