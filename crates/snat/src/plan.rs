//! Computes what must change in one back end's nat table. It does no I/O.
//!
//! The chain is left alone if it holds exactly the desired rules, in any order, so that its counters keep
//! running. Otherwise it is replaced whole, in the same transaction as any change to the jump, so no flow
//! meets a partial chain.
//!
//! POSTROUTING ends up with one plain jump to our chain, ahead of any jump to `SWIFT`:
//!
//! - If it has neither jump, ours is appended.
//! - If `SWIFT` comes first, ours takes its position.
//! - Duplicates of ours are deleted, and so is one with a condition or `-g`.

use std::fmt;

use fairlead_iptables::rule::Rule;
use serde::{Serialize, Serializer};

use crate::{CHAIN, CNI_CHAIN, POSTROUTING, SnatRule};

/// The parts of a nat table that concern us.
pub(super) struct Observed {
    pub postrouting: Vec<Rule>,
    /// This is `None` if our chain is missing, or holds something that iptables cannot print.
    pub chain: Option<Vec<Rule>>,
}

/// The steps of one transaction. Each prints as a line for `iptables-restore --noflush`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Plan(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    /// Creates our chain, or empties it.
    ResetChain,
    AddRule(SnatRule),
    /// Deletes the first rule with this text. An index could by now point at another program's rule.
    DeleteJump {
        spec: String,
    },
    /// The position counts from 1.
    InsertJump {
        position: usize,
        spec: String,
    },
    AppendJump,
    DeleteChain,
}

impl Plan {
    /// Leaves exactly the desired rules in our chain, and one jump to it, ahead of any to `SWIFT`.
    pub(super) fn converge(observed: &Observed, desired: &[SnatRule]) -> Self {
        let mut steps = Vec::new();
        if !observed
            .chain
            .as_ref()
            .is_some_and(|rules| same_in_any_order(rules, desired))
        {
            steps.push(Step::ResetChain);
            steps.extend(desired.iter().copied().map(Step::AddRule));
        }
        steps.extend(place_jump(&observed.postrouting));
        Self(steps)
    }

    /// Removes every jump to our chain.
    pub(super) fn remove_jumps(postrouting: &[Rule]) -> Self {
        Self(
            postrouting
                .iter()
                .filter(|rule| is_ours(rule))
                .map(delete)
                .collect(),
        )
    }

    /// Removes our chain with its jumps.
    pub(super) fn remove(observed: &Observed) -> Self {
        let Self(jumps) = Self::remove_jumps(&observed.postrouting);
        if observed.chain.is_none() && jumps.is_empty() {
            return Self::default();
        }
        Self([vec![Step::ResetChain], jumps, vec![Step::DeleteChain]].concat())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(Step::to_string).collect()
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ResetChain => write!(f, ":{CHAIN} - [0:0]"),
            Self::AddRule(rule) => write!(f, "-A {CHAIN} {rule}"),
            Self::DeleteJump { spec } => write!(f, "-D {POSTROUTING} {spec}"),
            Self::InsertJump { position, spec } => write!(f, "-I {POSTROUTING} {position} {spec}"),
            Self::AppendJump => write!(f, "-A {POSTROUTING} -j {CHAIN}"),
            Self::DeleteChain => write!(f, "-X {CHAIN}"),
        }
    }
}

impl Serialize for Step {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Returns the rules that packets meet ahead of our jump, once it is in place.
pub(super) fn ahead_of_jump(postrouting: &[Rule]) -> &[Rule] {
    let end = effective_jump(postrouting).or_else(|| insertion_point(postrouting));
    &postrouting[..end.unwrap_or(postrouting.len())]
}

/// Returns the index of our first plain jump, unless a jump to `SWIFT` precedes it.
fn effective_jump(postrouting: &[Rule]) -> Option<usize> {
    postrouting
        .iter()
        .take_while(|rule| !rule.leads_to(CNI_CHAIN))
        .position(is_plain_jump)
}

/// Returns the position for a new jump: that of the first rule that leads to `SWIFT` or to our chain.
fn insertion_point(postrouting: &[Rule]) -> Option<usize> {
    postrouting
        .iter()
        .position(|rule| is_ours(rule) || rule.leads_to(CNI_CHAIN))
}

fn place_jump(postrouting: &[Rule]) -> Vec<Step> {
    let effective = effective_jump(postrouting);
    let ours = || postrouting.iter().enumerate().filter(|(_, rule)| is_ours(rule));
    let surplus = || {
        ours()
            .filter(|&(index, _)| Some(index) != effective)
            .map(|(_, rule)| rule)
    };
    let mut steps: Vec<Step> = surplus().map(delete).collect();
    let insert_at = |index: usize, spec: String| {
        let deleted_ahead = ours().filter(|&(other, _)| other < index).count();
        Step::InsertJump {
            position: index - deleted_ahead + 1,
            spec,
        }
    };
    match effective.map(|index| (index, &postrouting[index])) {
        // Deleting a duplicate by its text removes the effective jump, which comes first. So both are
        // deleted, and one is put back.
        Some((index, jump)) if surplus().any(|rule| rule == jump) => {
            steps.extend([delete(jump), insert_at(index, jump.spec.clone())]);
        }
        Some(_) => {}
        None => steps.push(match insertion_point(postrouting) {
            Some(index) => insert_at(index, format!("-j {CHAIN}")),
            None => Step::AppendJump,
        }),
    }
    steps
}

fn is_ours(rule: &Rule) -> bool {
    rule.leads_to(CHAIN) && rule.can_be_deleted()
}

/// A jump with a condition misses some pods, and a goto hides the rest of POSTROUTING from all.
fn is_plain_jump(rule: &Rule) -> bool {
    is_ours(rule) && rule.conditions.is_empty() && rule.target.as_ref().is_some_and(|target| !target.goto)
}

fn delete(rule: &Rule) -> Step {
    Step::DeleteJump {
        spec: rule.spec.clone(),
    }
}

fn same_in_any_order(rules: &[Rule], desired: &[SnatRule]) -> bool {
    let mut present: Vec<&str> = rules.iter().map(|rule| rule.spec.as_str()).collect();
    let mut desired: Vec<String> = desired.iter().map(SnatRule::to_string).collect();
    present.sort_unstable();
    desired.sort_unstable();
    present == desired
}

#[cfg(test)]
mod tests;
