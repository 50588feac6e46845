//! What must change in one back end's nat table. Pure: listings in, steps out.

use std::fmt;

use serde::{Serialize, Serializer};

use super::{CHAIN, CNI_CHAIN, POSTROUTING, SnatRule};
use fairlead_iptables::rule::Rule;

/// The parts of a nat table that concern us.
pub(super) struct Observed {
    pub postrouting: Vec<Rule>,
    /// `None` if our chain is missing, or holds something that iptables cannot print.
    pub chain: Option<Vec<Rule>>,
}

/// The steps of one transaction. Each prints as a line for `iptables-restore --noflush`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Plan(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Creates our chain, or empties it.
    ResetChain,
    AddRule(SnatRule),
    /// Deletes the first rule that reads so. An index could by now be someone else's rule.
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
    /// Leaves exactly the wanted rules in our chain, and one jump to it, ahead of any to `SWIFT`.
    pub(super) fn converge(observed: &Observed, wanted: &[SnatRule]) -> Self {
        let mut steps = Vec::new();
        if !observed
            .chain
            .as_ref()
            .is_some_and(|rules| same_in_any_order(rules, wanted))
        {
            steps.push(Step::ResetChain);
            steps.extend(wanted.iter().copied().map(Step::AddRule));
        }
        steps.extend(place_jump(&observed.postrouting));
        Self(steps)
    }

    /// Removes every jump to our chain.
    pub(super) fn disconnect(postrouting: &[Rule]) -> Self {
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
        let Self(jumps) = Self::disconnect(&observed.postrouting);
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

/// The rules that packets meet ahead of our jump, once it is in place.
pub(super) fn ahead_of_jump(postrouting: &[Rule]) -> &[Rule] {
    let end = live_jump(postrouting).or_else(|| first_related(postrouting));
    &postrouting[..end.unwrap_or(postrouting.len())]
}

/// The index of the jump that does the work: our first sound one, if no jump to `SWIFT` precedes it.
fn live_jump(postrouting: &[Rule]) -> Option<usize> {
    postrouting
        .iter()
        .take_while(|rule| !rule.leads_to(CNI_CHAIN))
        .position(is_sound_jump)
}

/// The index of the first rule that leads to `SWIFT` or to our chain: the place for a new jump.
fn first_related(postrouting: &[Rule]) -> Option<usize> {
    postrouting
        .iter()
        .position(|rule| is_ours(rule) || rule.leads_to(CNI_CHAIN))
}

fn place_jump(postrouting: &[Rule]) -> Vec<Step> {
    let live = live_jump(postrouting);
    let ours = || postrouting.iter().enumerate().filter(|(_, rule)| is_ours(rule));
    let surplus = || {
        ours()
            .filter(|&(index, _)| Some(index) != live)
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
    match live.map(|index| (index, &postrouting[index])) {
        // Deleting a twin takes the live jump, which comes first. So both go, and one is put back.
        Some((index, jump)) if surplus().any(|rule| rule == jump) => {
            steps.extend([delete(jump), insert_at(index, jump.spec.clone())]);
        }
        Some(_) => {}
        None => steps.push(match first_related(postrouting) {
            Some(index) => insert_at(index, format!("-j {CHAIN}")),
            None => Step::AppendJump,
        }),
    }
    steps
}

fn is_ours(rule: &Rule) -> bool {
    rule.leads_to(CHAIN) && rule.can_be_named()
}

/// A jump with a condition misses some pods, and a goto hides the rest of POSTROUTING from all.
fn is_sound_jump(rule: &Rule) -> bool {
    is_ours(rule) && rule.conditions.is_empty() && rule.target.as_ref().is_some_and(|target| !target.goto)
}

fn delete(rule: &Rule) -> Step {
    Step::DeleteJump {
        spec: rule.spec.clone(),
    }
}

fn same_in_any_order(rules: &[Rule], wanted: &[SnatRule]) -> bool {
    let mut present: Vec<&str> = rules.iter().map(|rule| rule.spec.as_str()).collect();
    let mut wanted: Vec<String> = wanted.iter().map(SnatRule::to_string).collect();
    present.sort_unstable();
    wanted.sort_unstable();
    present == wanted
}

#[cfg(test)]
mod tests;
