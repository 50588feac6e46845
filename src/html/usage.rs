//! The recorded flows and what they say of the matrix, in the shape that `page/data.d.ts` describes.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_policy_analysis::usage::{Access, Gap, Peer, Recorded, State, Usage};
use fairlead_policy_analysis::{Cause, Party};
use fairlead_policy_flows::{Flow, Record};
use serde::Serialize;

use super::data::{ADDRESSES, OTHER_PODS};
use super::numbered::Numbered;
use crate::text::{self, plain};

pub struct Traffic<'a> {
    pub record: &'a Record,
    /// For how long each namespace's allowed flows were recorded.
    pub spans: BTreeMap<String, Span>,
}

#[derive(Clone, Serialize)]
pub struct Span {
    pub seconds: u64,
    pub text: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageData {
    recorded_peers: Vec<RecordedPeer>,
    coverage: Vec<Option<Coverage>>,
    spans: Vec<(String, Span)>,
    pairs: Vec<Pair>,
    parts: Numbered<Part>,
    flows: Vec<FlowRow>,
    rules_in_use: Vec<usize>,
    texts: Numbered<String>,
}

#[derive(Serialize)]
struct RecordedPeer {
    group: &'static str,
    name: String,
    note: String,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Coverage {
    ingress: Vec<usize>,
    egress: Vec<usize>,
    host_network: bool,
}

#[derive(Serialize)]
struct Pair {
    from: usize,
    to: usize,
    state: &'static str,
    attempts: bool,
    flows: Vec<usize>,
    parts: Vec<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Part {
    state: &'static str,
    ports: String,
    label: Option<String>,
    rules: Vec<usize>,
}

#[derive(Serialize)]
struct FlowRow {
    from: usize,
    to: usize,
    port: String,
    verdict: &'static str,
    count: u64,
    first: u64,
    last: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<usize>,
}

impl UsageData {
    /// `positions` has the workloads' places among the peers, which `externals` others come before.
    pub fn of(
        usage: &Usage<'_>,
        traffic: &Traffic<'_>,
        positions: &BTreeMap<&WorkloadName, usize>,
        externals: usize,
        mut sources: impl FnMut(&[Cause<'_>]) -> Vec<usize>,
    ) -> Self {
        let mut data = Self {
            coverage: vec![None; externals],
            spans: Vec::from_iter(
                traffic
                    .spans
                    .iter()
                    .map(|(name, span)| (plain(name), span.clone())),
            ),
            rules_in_use: sources(&Vec::from_iter(usage.rules_in_use.iter().copied())),
            ..Self::default()
        };
        for (_, gaps) in usage.coverage.iter() {
            let mut texts =
                |gaps: &BTreeSet<Gap>| gaps.iter().map(|gap| data.texts.number(plain(gap))).collect();
            let coverage = Coverage {
                ingress: texts(&gaps.ingress),
                egress: texts(&gaps.egress),
                host_network: gaps.egress.contains(&Gap::HostNetwork),
            };
            data.coverage.push(Some(coverage));
        }
        for (position, flow) in usage.flows.iter().enumerate() {
            data.add_flow(flow, usage.denied_now.contains(&position));
        }

        let ends = usage.pairs.keys().flat_map(|(from, to)| [from, to]);
        let recorded = Vec::from_iter(BTreeSet::from_iter(ends.filter_map(|peer| match peer {
            Peer::Recorded(recorded) => Some(recorded),
            _ => None,
        })));
        data.recorded_peers = recorded.iter().map(|peer| RecordedPeer::of(peer)).collect();
        let position = |peer: &Peer<'_>| match peer {
            Peer::Addresses => ADDRESSES,
            Peer::OtherPods => OTHER_PODS,
            Peer::Workload(name) => positions[*name],
            Peer::Recorded(peer) => {
                externals + positions.len() + recorded.partition_point(|other| *other < peer)
            }
        };
        // A rule's location is looked up once, however many pairs it allows.
        let mut known = BTreeMap::new();
        for ((from, to), pair) in &usage.pairs {
            let mut parts = Vec::new();
            for access in &pair.access {
                for (state, ports, rules) in parts_of(access) {
                    let rules = known.entry(rules).or_insert_with(|| sources(rules));
                    parts.push(data.parts.number(Part {
                        state: name_of(state),
                        ports,
                        label: access.party.as_ref().map(label),
                        rules: rules.clone(),
                    }));
                }
            }
            data.pairs.push(Pair {
                from: position(from),
                to: position(to),
                state: name_of(pair.state),
                attempts: pair.has_attempts,
                flows: pair.flows.clone(),
                parts,
            });
        }
        data
    }

    fn add_flow(&mut self, flow: &Flow, is_denied_now: bool) {
        let note = match &flow.denied_by {
            Some(cause) if !cause.policies.is_empty() => {
                let place = cause.rule.as_deref().unwrap_or(cause.direction.name());
                Some(format!("By {} ({place})", cause.policies.join(", ")))
            }
            _ if flow.exempt => Some("The node exempts it from policy".into()),
            _ if is_denied_now => Some("These policies deny it".into()),
            _ => None,
        };
        let row = FlowRow {
            from: self.texts.number(plain(&flow.from)),
            to: self.texts.number(plain(&flow.to)),
            port: flow.port.to_string(),
            verdict: flow.verdict.name(),
            count: flow.count,
            first: flow.first_seen.0,
            last: flow.last_seen.0,
            note: note.map(|note| self.texts.number(plain(note))),
        };
        self.flows.push(row);
    }
}

impl RecordedPeer {
    fn of(peer: &Recorded) -> Self {
        let (group, name, note) = match peer {
            Recorded::Name(name) => ("Outside peers", plain(name), String::new()),
            Recorded::Address(address) => ("Outside peers", address.to_string(), String::new()),
            Recorded::Node(name) => ("Nodes", plain(name), String::new()),
            Recorded::Workload(name) => ("Absent workloads", plain(&name.name), plain(&name.kind)),
        };
        Self { group, name, note }
    }
}

fn parts_of<'p, 'a>(access: &'p Access<'a>) -> impl Iterator<Item = (State, String, &'p [Cause<'a>])> {
    let parts = [
        (State::Unused, &access.unused),
        (State::Used, &access.used),
        (State::Unknown, &access.unknown),
    ];
    parts.into_iter().filter_map(|(state, part)| {
        let numbers = (!part.ports.is_empty()).then(|| part.ports.to_string());
        let names = (state == State::Unknown && access.has_named_ports).then(|| "named ports".to_owned());
        let ports = Vec::from_iter(numbers.into_iter().chain(names)).join("; ");
        (!ports.is_empty()).then_some((state, ports, &part.rules[..]))
    })
}

fn label(party: &Party<'_>) -> String {
    match party {
        Party::Outside(addresses) => text::addresses(addresses),
        _ => plain(party),
    }
}

fn name_of(state: State) -> &'static str {
    match state {
        State::Used => "used",
        State::PartlyUsed => "partly",
        State::Unused => "unused",
        State::Unknown => "unknown",
        State::Denied => "denied",
    }
}
