//! Decides whether the record would have a connection, had there been one. One recorded end is enough, since a node
//! with a recorded pod names the other end too.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Node;
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_policy_flows::{RECORD_LABEL, Record};

use super::Peer;
use crate::text::some_of;
use crate::{ClusterView, WorkloadPods};

/// Why the record may lack allowed flows of a workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Gap {
    #[error("--denied left the allowed flows out")]
    OnlyDenied,
    #[error("--since left older flows out")]
    OnlyRecent,
    #[error("-n left out the flows of all namespaces but {0}")]
    OnlyNamespace(String),
    #[error("the record does not say when allowed flows were recorded")]
    NoPeriods,
    #[error("the namespace {0} is not recorded; label it {RECORD_LABEL}=true")]
    NotRecorded(String),
    #[error("the record lost flows that may be of the namespace {0}")]
    Lost(String),
    /// Pods move, so any workload may have run there.
    #[error("the record lacks flows of some nodes ({0})")]
    SilentNodes(String),
    #[error("some nodes ({0}) missed much of the time in which the others recorded")]
    Outages(String),
    #[error("the record was saved node by node, and the input does not say which others there are")]
    Partial,
    #[error("Windows nodes record nothing")]
    Windows,
    #[error("the input does not say where its pods run, and Windows nodes record nothing")]
    MaybeWindows,
    #[error("a pod on the host's network is recorded as its node")]
    HostNetwork,
    #[error("some flows have only an address for what may be a pod")]
    UnnamedPeer,
    #[error("some connections came from another node's address, which may stand for any client")]
    Masqueraded,
}

/// What the flows themselves show of the coverage.
#[derive(Default)]
pub(super) struct Evidence<'a> {
    pub gaps: BTreeMap<&'a WorkloadName, ByDirection<BTreeSet<Gap>>>,
    /// Their own node recorded a flow of theirs.
    pub on_linux: BTreeSet<&'a WorkloadName>,
}

pub struct Coverage<'a>(BTreeMap<&'a WorkloadName, ByDirection<BTreeSet<Gap>>>);

impl<'a> Coverage<'a> {
    pub(super) fn of(
        view: &'a ClusterView<'a>,
        nodes: &[Node],
        record: &Record,
        namespace: Option<&str>,
        mut evidence: Evidence<'a>,
    ) -> Self {
        let on_windows = record.nodes.iter().filter(|node| node.is_windows());
        let mut windows: BTreeSet<_> = on_windows.map(|node| node.name.as_str()).collect();
        windows.extend(view.inventory.windows_nodes.iter().map(String::as_str));
        let of_nodes = of_nodes(view, nodes, record, &windows);
        let mut by_namespace = BTreeMap::new();
        let mut coverage = BTreeMap::new();
        for (name, group) in &view.groups {
            let own = &*name.name.namespace;
            let shared = by_namespace.entry(own).or_insert_with(|| {
                Vec::from_iter(
                    of_namespace(record, own, namespace)
                        .into_iter()
                        .chain(of_nodes.clone()),
                )
            });
            let placement = of_placement(group, &windows, evidence.on_linux.contains(name));
            let mut gaps = evidence.gaps.remove(name).unwrap_or_default();
            for direction in Direction::BOTH {
                gaps[direction].extend(shared.iter().chain(&placement).cloned());
            }
            coverage.insert(name, gaps);
        }
        Self(coverage)
    }

    /// Returns each workload with its gaps. Where it has none, all its flows in that direction are in the record.
    pub fn iter(&self) -> impl Iterator<Item = (&'a WorkloadName, &ByDirection<BTreeSet<Gap>>)> {
        self.0.iter().map(|(name, gaps)| (*name, gaps))
    }

    /// Whether the record would have any connection of this pair.
    pub fn has(&self, from: &Peer<'_>, to: &Peer<'_>) -> bool {
        let gaps = |peer: &Peer<'_>, direction| match peer {
            Peer::Workload(name) => self.0.get(*name).map(|gaps| &gaps[direction]),
            _ => None,
        };
        let ends = [gaps(from, Direction::Egress), gaps(to, Direction::Ingress)];
        let ends = || ends.iter().flatten();
        ends().any(|gaps| gaps.is_empty()) && !ends().any(|gaps| gaps.contains(&Gap::HostNetwork))
    }
}

fn of_namespace(record: &Record, name: &str, asked: Option<&str>) -> Option<Gap> {
    let filter = &record.filter;
    if filter.denied {
        return Some(Gap::OnlyDenied);
    }
    let mut limits = [filter.namespace.as_deref(), asked].into_iter().flatten();
    if let Some(only) = limits.find(|only| *only != name) {
        return Some(Gap::OnlyNamespace(only.into()));
    }
    let Some(recorded) = &record.recorded else {
        return Some(Gap::NoPeriods);
    };
    let periods = recorded.get(name).into_iter().flat_map(|each| &each.periods);
    let starts = periods
        .filter(|each| each.from < each.until)
        .map(|each| each.from);
    let Some(start) = starts.min() else {
        return Some(Gap::NotRecorded(name.into()));
    };
    if filter.since.is_some_and(|since| since > start) {
        return Some(Gap::OnlyRecent);
    }
    let downtimes = record.downtimes(Some(name)).into_iter();
    let nodes = some_of(downtimes.filter(|each| each.is_serious).map(|each| each.node));
    if !nodes.is_empty() {
        return Some(Gap::Outages(nodes));
    }
    let shares = record.losses.values().map(|loss| loss.count);
    let is_shared_out = shares.fold(0, u64::saturating_add) >= record.lost;
    let has_lost = [name, ""].iter().any(|key| record.losses.contains_key(*key));
    (has_lost || !is_shared_out).then(|| Gap::Lost(name.into()))
}

/// A record that names no node claims to be the whole cluster's.
fn of_nodes(
    view: &ClusterView<'_>,
    nodes: &[Node],
    record: &Record,
    windows: &BTreeSet<&str>,
) -> Option<Gap> {
    if record.nodes.is_empty() {
        return None;
    }
    let of_pods = view.input_pods.iter().filter_map(|pod| pod.node.as_deref());
    let mut silent: BTreeSet<_> = nodes.iter().map(|node| &*node.name).chain(of_pods).collect();
    if silent.is_empty() && record.partial {
        return Some(Gap::Partial);
    }
    for node in &record.nodes {
        silent.remove(&*node.name);
    }
    let failed = (record.nodes.iter()).filter(|node| node.error.is_some() || node.not_recording.is_some());
    silent.extend(failed.map(|node| &*node.name));
    let names = some_of(silent.difference(windows));
    (!names.is_empty()).then_some(Gap::SilentNodes(names))
}

fn of_placement(group: &WorkloadPods<'_>, windows: &BTreeSet<&str>, is_seen_on_linux: bool) -> Option<Gap> {
    let nodes = || group.pods.iter().filter_map(|pod| pod.node.as_deref());
    if group.pods.iter().any(|pod| pod.host_network) {
        Some(Gap::HostNetwork)
    } else if group.on_windows || nodes().any(|node| windows.contains(node)) {
        Some(Gap::Windows)
    } else if !windows.is_empty() && nodes().next().is_none() && !is_seen_on_linux {
        Some(Gap::MaybeWindows)
    } else {
        None
    }
}
