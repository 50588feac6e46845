//! Replays recorded flows against the two sides of a change.

use std::collections::BTreeSet;

use fairlead_model::pod::Pod;
use fairlead_policy_flows::{End, Flow, Verdict};

use super::verdicts::Outcome;
use super::{Denial, Link, Resolver};
use crate::{Difference, Ends, MatrixPeer, Party};

#[derive(Default)]
pub struct Replay<'a> {
    /// The number of flows that got a verdict.
    pub replayed: usize,
    /// The old side allows these, and the new side denies them to at least one pod.
    pub broken: Vec<BrokenFlow<'a>>,
    /// These passed, as under audit, but both sides deny them.
    pub already_denied: Vec<BrokenFlow<'a>>,
    /// Each has the reason for which it got no verdict.
    pub unchecked: Vec<(&'a Flow, String)>,
}

pub struct BrokenFlow<'a> {
    pub flow: &'a Flow,
    /// These policies are on the new side.
    pub denials: BTreeSet<Denial>,
}

impl<'a> Replay<'a> {
    /// A flow that was denied when it was recorded cannot break, and is skipped.
    pub fn new(old: &Resolver<'_>, new: &Resolver<'_>, flows: impl IntoIterator<Item = &'a Flow>) -> Self {
        let mut replay = Self::default();
        for flow in flows.into_iter().filter(|flow| flow.verdict != Verdict::Denied) {
            if let Err(reason) = replay.add(old, new, flow) {
                replay.unchecked.push((flow, reason));
            }
        }
        replay
    }

    fn add(&mut self, old: &Resolver<'_>, new: &Resolver<'_>, flow: &'a Flow) -> Result<(), String> {
        let is_removed = |end: &&End| old.find(end).is_some() && new.find(end).is_none();
        if let Some(end) = [&flow.from, &flow.to].into_iter().find(is_removed) {
            return Err(format!("the change removes {end}"));
        }
        let after = outcomes(new, &new.links(flow).map_err(|error| error.to_string())?);
        let denied: Vec<_> = after
            .iter()
            .filter(|outcome| !outcome.denials.is_empty())
            .collect();
        if denied.is_empty() {
            self.replayed += 1;
            return Ok(());
        }
        let before = outcomes(old, &old.links(flow).unwrap_or_default());
        let (broken, others): (Vec<_>, Vec<_>) =
            denied.into_iter().partition(|now| was_allowed(now, &before));
        let with_denials = |outcomes: Vec<&Outcome<'_>>| BrokenFlow {
            flow,
            denials: outcomes
                .iter()
                .flat_map(|outcome| outcome.denials.clone())
                .collect(),
        };
        if !broken.is_empty() {
            self.broken.push(with_denials(broken));
        } else if flow.verdict == Verdict::WouldDeny
            || [&flow.from, &flow.to].iter().all(|end| is_in(new, end))
        {
            self.already_denied.push(with_denials(others));
        } else {
            // A named port or an ipBlock may have allowed it, and the record has neither for a pod.
            return Err("an end is not in the input, and by its recorded labels both sides deny it".into());
        }
        self.replayed += 1;
        Ok(())
    }
}

fn is_in(side: &Resolver<'_>, end: &End) -> bool {
    end.namespace().is_none() || side.find(end).is_some()
}

fn outcomes<'a>(side: &'a Resolver<'_>, links: &[Link]) -> Vec<Outcome<'a>> {
    links.iter().flat_map(|link| side.outcomes(link)).collect()
}

/// Whether the old side allowed the flow between some of these pods, or between those that they replace.
fn was_allowed(now: &Outcome<'_>, before: &[Outcome<'_>]) -> bool {
    let share_a_pod = |these: &[&Pod], those: &[&Pod]| {
        let names: BTreeSet<_> = these.iter().map(|pod| &pod.name).collect();
        those.iter().any(|pod| names.contains(&pod.name))
    };
    let is_same_end = |earlier: &Outcome<'_>, end: usize| {
        share_a_pod(&now.ends[end], &earlier.ends[end])
            || !before
                .iter()
                .any(|other| share_a_pod(&now.ends[end], &other.ends[end]))
    };
    let mut allowed = before.iter().filter(|earlier| earlier.denials.is_empty());
    before.is_empty() || allowed.any(|earlier| is_same_end(earlier, 0) && is_same_end(earlier, 1))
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
