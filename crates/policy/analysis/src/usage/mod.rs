//! Compares what policies allow with what was recorded, to find the access that is never used.
//!
//! People delete rules on that claim, so every doubt counts against it. `coverage` decides whether the record would
//! have a pair's flows, `by_pair` sorts the flows into pairs, and `openings` holds them against what is allowed.

mod by_pair;
mod coverage;
mod openings;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Node;
use fairlead_policy_flows::{Flow, Query, Record, Verdict};

use self::by_pair::FlowsByPair;
pub use self::coverage::{Coverage, Gap};
use self::openings::Openings;
use crate::classes::Side;
use crate::{Cause, ClusterView, Matrix, Party, PortTable};

/// A row or a column. A flow with an end that the input lacks is listed twice: under the end's own name, and under
/// [`Self::Addresses`] or [`Self::OtherPods`], which are what the policies speak of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer<'a> {
    Addresses,
    OtherPods,
    Workload(&'a WorkloadName),
    Recorded(Recorded),
}

/// An end that only the record has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recorded {
    Name(String),
    Address(std::net::IpAddr),
    Node(String),
    Workload(WorkloadName),
}

pub struct Usage<'a> {
    /// The flows that start or end in the namespace that was asked for.
    pub flows: Vec<&'a Flow>,
    /// The positions of the flows that the input's policies deny, whatever their verdict was.
    pub denied_now: BTreeSet<usize>,
    /// A pair that is not here has no flow. All that it allows is unused if [`Coverage::has`] it, and else unknown.
    pub pairs: BTreeMap<(Peer<'a>, Peer<'a>), Pair<'a>>,
    pub coverage: Coverage<'a>,
    /// The rules that allow a recorded flow of an input's workload, or may.
    pub rules_in_use: BTreeSet<Cause<'a>>,
}

pub struct Pair<'a> {
    pub state: State,
    /// A flow was denied, would have been, or is by the input's policies.
    pub has_attempts: bool,
    /// Positions in [`Usage::flows`].
    pub flows: Vec<usize>,
    pub access: Vec<Access<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Used,
    /// Some ports or peers are used, and others never.
    PartlyUsed,
    Unused,
    Unknown,
    Denied,
}

/// The allowed ports of a pair, in three parts.
pub struct Access<'a> {
    /// The addresses or pods that are meant, if an end is not a workload.
    pub party: Option<Party<'a>>,
    pub used: Part<'a>,
    pub unused: Part<'a>,
    pub unknown: Part<'a>,
    /// A rule names ports of a pod that the input lacks, so their use is unknown too.
    pub has_named_ports: bool,
}

pub struct Part<'a> {
    pub ports: PortTable,
    pub rules: Vec<Cause<'a>>,
}

impl<'a> Usage<'a> {
    /// `matrix` must have its rules, and be of the same `namespace`.
    pub fn of(
        view: &'a ClusterView<'a>,
        nodes: &'a [Node],
        matrix: &Matrix<'a>,
        record: &'a Record,
        namespace: Option<&str>,
    ) -> Self {
        let query = Query {
            namespace: namespace.map(Into::into),
            ..Query::default()
        };
        let flows = Vec::from_iter(record.flows.iter().filter(|flow| query.matches(flow)));
        let [side] = Side::all([view]);
        let openings = Openings::new(&side, matrix);
        let by_pair = FlowsByPair::of(view, nodes, record, &flows, &openings);
        let mut usage = Self {
            flows,
            denied_now: by_pair.denied_now,
            pairs: BTreeMap::new(),
            coverage: Coverage::of(view, nodes, record, namespace, by_pair.evidence),
            rules_in_use: BTreeSet::new(),
        };
        for ((from, to), seen) in by_pair.pairs {
            let access = openings.access(&from, &to, &seen, usage.coverage.has(&from, &to));
            for each in &access {
                usage.rules_in_use.extend(&each.used.rules);
            }
            let is_attempt = |position: &usize| {
                usage.flows[*position].verdict != Verdict::Allowed || usage.denied_now.contains(position)
            };
            let is_listed_only = [&from, &to].iter().any(|peer| matches!(peer, Peer::Recorded(_)));
            let pair = Pair {
                state: if is_listed_only && !seen.flows.iter().all(is_attempt) {
                    State::Used
                } else {
                    State::of(&access)
                },
                has_attempts: seen.flows.iter().any(is_attempt),
                flows: seen.flows,
                access,
            };
            usage.pairs.insert((from, to), pair);
        }
        usage
    }
}

impl State {
    fn of(access: &[Access<'_>]) -> Self {
        let has_used = access.iter().any(|each| !each.used.ports.is_empty());
        let has_unused = access.iter().any(|each| !each.unused.ports.is_empty());
        let has_unknown = (access.iter()).any(|each| each.has_named_ports || !each.unknown.ports.is_empty());
        match (has_used, has_unused, has_unknown) {
            (true, true, _) => Self::PartlyUsed,
            (true, false, _) => Self::Used,
            (false, _, true) => Self::Unknown,
            (false, true, false) => Self::Unused,
            (false, false, false) => Self::Denied,
        }
    }
}
