//! The report of the HNS probe. It is meant for a public bug report, so it holds no name, address or GUID of
//! the node's.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::questions::Question;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub fairlead: &'static str,
    #[serde(flatten)]
    pub system: System,
    pub scratch: ScratchSummary,
    /// Why the experiments did not reach their end.
    pub stopped: Option<String>,
    pub contradictions: usize,
    pub questions: Vec<Answer>,
}

/// A field is `None` if it cannot be read.
#[derive(Debug, Serialize)]
pub struct System {
    pub windows: Option<String>,
    pub hns: Option<String>,
    pub registry: BTreeMap<&'static str, Option<BTreeMap<String, u32>>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ScratchSummary {
    /// The answers about writes hold for this type of network.
    pub network_type: String,
    pub own_network: bool,
    /// Objects that a killed run had left.
    pub leftovers_removed: usize,
    /// Why something may be left.
    pub not_removed: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    pub number: usize,
    pub question: &'static str,
    pub settled: Settled,
    /// This is the most severe verdict in the evidence.
    pub verdict: Option<Verdict>,
    pub evidence: Vec<Observation>,
    pub open: Option<Unresolved>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Settled {
    No,
    Partly,
    Yes,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unresolved {
    pub why: &'static str,
    pub by_hand: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Observation {
    pub verdict: Verdict,
    pub found: String,
    pub assumed: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The agent assumes nothing about it.
    Noted,
    Agrees,
    /// The agent expects otherwise, and has a way to cope.
    Differs,
    /// Enforcement relies on the opposite.
    Contradicts,
}

impl Observation {
    pub(super) fn noted(found: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Noted,
            found: found.into(),
            assumed: None,
        }
    }

    pub(super) fn expected(assumed: &'static str, holds: bool, found: impl Into<String>) -> Self {
        let verdict = if holds { Verdict::Agrees } else { Verdict::Differs };
        Self {
            verdict,
            found: found.into(),
            assumed: Some(assumed),
        }
    }

    pub(super) fn relied_on(assumed: &'static str, holds: bool, found: impl Into<String>) -> Self {
        let verdict = if holds {
            Verdict::Agrees
        } else {
            Verdict::Contradicts
        };
        Self {
            verdict,
            ..Self::expected(assumed, holds, found)
        }
    }
}

#[derive(Default)]
pub(super) struct Evidence {
    observations: BTreeMap<Question, Vec<Observation>>,
    /// Questions for which this node lacks something to look at.
    gaps: BTreeSet<Question>,
}

impl Evidence {
    pub fn add(&mut self, question: Question, observation: Observation) {
        self.observations.entry(question).or_default().push(observation);
    }

    pub fn mark_incomplete(&mut self, question: Question) {
        self.gaps.insert(question);
    }
}

impl Report {
    pub(super) fn new(
        system: System,
        scratch: ScratchSummary,
        mut evidence: Evidence,
        stopped: Option<String>,
    ) -> Self {
        let answer = |(number, question): (usize, Question)| {
            let text = question.text();
            let found = evidence.observations.remove(&question).unwrap_or_default();
            let is_cut_short = stopped.is_some() && text.at_best > Settled::No;
            let reached = match (
                found.is_empty(),
                is_cut_short || evidence.gaps.contains(&question),
            ) {
                (true, _) => Settled::No,
                (false, true) => Settled::Partly,
                (false, false) => Settled::Yes,
            };
            let settled = reached.min(text.at_best);
            let why = if is_cut_short {
                "the experiments stopped early"
            } else {
                text.why_open
            };
            Answer {
                number,
                question: text.asks,
                settled,
                verdict: found.iter().map(|observation| observation.verdict).max(),
                evidence: found,
                open: (settled != Settled::Yes).then_some(Unresolved {
                    why,
                    by_hand: text.by_hand,
                }),
            }
        };
        let questions: Vec<_> = (1..).zip(Question::ALL).map(answer).collect();
        let observations = questions.iter().flat_map(|answer| &answer.evidence);
        let contradictions = observations
            .filter(|found| found.verdict == Verdict::Contradicts)
            .count();
        Self {
            fairlead: env!("CARGO_PKG_VERSION"),
            system,
            scratch,
            stopped,
            contradictions,
            questions,
        }
    }
}
