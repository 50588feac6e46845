//! Words the lists of a suggestion as warnings, and keeps those few enough to read.

use std::collections::BTreeMap;

use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::traffic::suggest::{Checked, Note, Suggestion};

use crate::commands::unsupported::first_lines;

/// The ports of one pair of ends share a warning, so that a scan does not bury the other flows.
pub fn on_left_out(suggestion: &Suggestion<'_>) -> Vec<Note> {
    let mut positions = BTreeMap::new();
    let mut pairs = Vec::new();
    for (flow, reason) in &suggestion.left_out {
        let ends = format!("{} -> {}", flow.from, flow.to);
        let position = *positions.entry((ends.clone(), reason)).or_insert(pairs.len());
        if position == pairs.len() {
            pairs.push((ends, reason, Vec::new()));
        }
        pairs[position].2.push(flow.port);
    }
    let note = |(ends, reason, ports)| {
        let message = format!("{ends} on {} is not admitted: {reason}", some_of(ports));
        Note::new("left-out", message)
    };
    pairs.into_iter().map(note).collect()
}

pub fn on_checked(checked: &Checked) -> impl Iterator<Item = Note> {
    let denied = checked.still_denied.iter().map(|(link, denials)| {
        let policies = some_of(denials.iter().map(|denial| &denial.policy));
        Note::new("still-denied", format!("{link} is still denied, by {policies}"))
    });
    let wider = checked.also_allowed.iter().map(|link| {
        let message =
            format!("{link} was not recorded, and is allowed too, because workloads share their labels");
        Note::new("shared-labels", message)
    });
    denied.chain(checked.notes.iter().cloned()).chain(wider)
}

/// Many warnings of one kind must not bury the others.
pub fn first_of_each_kind(notes: &[Note]) -> Vec<String> {
    let mut by_code = BTreeMap::<_, Vec<_>>::new();
    for note in notes {
        by_code.entry(note.code).or_default().push(&note.message);
    }
    let kinds = notes.iter().filter_map(|note| by_code.remove(note.code));
    kinds
        .flat_map(|messages| first_lines(messages.into_iter()))
        .collect()
}
