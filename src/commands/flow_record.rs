//! Reads a record of flows, and says how far it can be trusted.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, ensure};
use fairlead_manifests::Snapshot;
use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::traffic::suggest::Note;
use fairlead_policy_flows::{NodeState, Query, Record, Timestamp, Verdict};
use serde::Serialize;

use super::agents::AgentsArgs;
use super::cluster_flows;
use super::input::ClusterArgs;
use crate::text::count;

/// In place of a path, it stands for the records of the cluster's agents.
pub const CLUSTER: &str = "cluster";

/// Where `--flows` leads.
pub struct Source<'a> {
    /// Each is the output of `fairlead flows -o json` in a file, a directory of them or `-`; or else [`CLUSTER`].
    pub paths: &'a [PathBuf],
    pub cluster: &'a ClusterArgs,
    pub agents: &'a AgentsArgs,
    /// The agents are asked only for its flows.
    pub namespace: Option<&'a str>,
}

/// Reads and merges the records.
pub fn read(source: &Source<'_>, cluster: &Snapshot) -> anyhow::Result<Record> {
    let is_cluster = |path: &PathBuf| path.as_os_str() == CLUSTER;
    let mut record = match source.paths {
        [only] if is_cluster(only) => collect(source)?,
        paths => {
            ensure!(
                !paths.iter().any(is_cluster),
                "--flows {CLUSTER} cannot be combined with files; a file of that name is ./{CLUSTER}"
            );
            read_files(paths)?
        }
    };
    add_missing_nodes(&mut record, cluster);
    Ok(record)
}

fn collect(source: &Source<'_>) -> anyhow::Result<Record> {
    let query = Query {
        namespace: source.namespace.map(Into::into),
        ..Query::default()
    };
    let session = source.agents.connect(source.cluster);
    let record = cluster_flows::collect(&session.context("cannot collect the flows")?, &query)?;
    cluster_flows::warn_of_silent_nodes(&record);
    cluster_flows::ensure_any_answer(&record)?;
    Ok(record)
}

pub fn read_files(paths: &[PathBuf]) -> anyhow::Result<Record> {
    let mut files = BTreeSet::new();
    for path in paths {
        if !path.is_dir() {
            files.insert(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
        let mut found: Vec<_> = entries.iter().map(fs::DirEntry::path).collect();
        found.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
        ensure!(!found.is_empty(), "{} has no .json file", path.display());
        files.extend(found);
    }
    let mut records = Vec::new();
    for file in &files {
        records.extend(read_file(file)?);
    }
    Record::merge(records).context("the records were saved for different namespaces")
}

/// A record that names no node claims to be the whole cluster's.
fn add_missing_nodes(record: &mut Record, cluster: &Snapshot) {
    if record.nodes.is_empty() {
        return;
    }
    let of_pods = cluster.pods.iter().filter_map(|pod| pod.node.as_deref());
    let mut missing: BTreeSet<_> = cluster
        .nodes
        .iter()
        .map(|node| &*node.name)
        .chain(of_pods)
        .collect();
    for node in &record.nodes {
        missing.remove(&*node.name);
    }
    record.nodes.extend(missing.into_iter().map(|name| {
        NodeState {
            name: name.into(),
            os: if cluster.inventory.windows_nodes.contains(name) {
                "windows"
            } else {
                "linux"
            }
            .into(),
            error: Some("its record was not given".into()),
            not_recording: None,
        }
    }));
}

/// A file may hold several records, as it does if each node's output was appended to it.
fn read_file(path: &Path) -> anyhow::Result<Vec<Record>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => io::stdin().read_to_end(&mut bytes),
        _ => fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    let path = path.display();
    read.with_context(|| format!("cannot read {path}"))?;
    // A byte order mark overrides UTF-8, as in the UTF-16 that PowerShell writes.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{path} is not {} text", encoding.name());
    ensure!(
        !text.trim().is_empty(),
        "{path} is empty; the command that wrote it may have failed"
    );
    let records = serde_json::Deserializer::from_str(&text).into_iter();
    records.collect::<Result<_, _>>().map_err(|error| {
        let fault = if error.is_eof() {
            "is cut short"
        } else {
            "is not the output of `fairlead flows -o json`"
        };
        anyhow::Error::new(error).context(format!("{path} {fault}"))
    })
}

/// Returns the namespaces whose allowed flows are in the record. If it does not say, its flows have to show it.
pub fn recorded_namespaces(record: &Record) -> BTreeSet<&str> {
    let mut names: BTreeSet<_> = match &record.recorded {
        Some(recorded) => (recorded.iter())
            .filter(|(_, coverage)| !coverage.periods.is_empty())
            .map(|(name, _)| name.as_str())
            .collect(),
        None => (record.flows.iter())
            .filter(|flow| flow.verdict != Verdict::Denied)
            .flat_map(|flow| [flow.from.namespace(), flow.to.namespace()])
            .flatten()
            .collect(),
    };
    let filter = &record.filter;
    names.retain(|name| !filter.denied && filter.namespace.as_deref().is_none_or(|only| only == *name));
    names
}

/// Returns the known reasons for which flows of a namespace, or of any, may be missing.
pub fn gaps(record: &Record, namespace: Option<&str>) -> Vec<Note> {
    let mut gaps = Vec::new();
    let losses = record.losses.iter();
    let lost = match namespace.filter(|_| !record.losses.is_empty()) {
        Some(own) => (losses.filter(|(name, _)| name.is_empty() || *name == own))
            .fold(0, |sum: u64, (_, loss)| sum.saturating_add(loss.count)),
        None => record.lost,
    };
    if lost > 0 {
        let lost = count(lost.try_into().unwrap_or(usize::MAX), "connection");
        gaps.push(Note::new(
            "lost-flows",
            format!("the record lost {lost}, so flows may be missing"),
        ));
    }
    let mut add = |code, what: &str, is_meant: &dyn Fn(&NodeState) -> bool| {
        let nodes = some_of(
            record
                .nodes
                .iter()
                .filter(|node| is_meant(node))
                .map(|node| &node.name),
        );
        if !nodes.is_empty() {
            let message = format!("{what} ({nodes}), so flows of the pods there may be missing");
            gaps.push(Note::new(code, message));
        }
    };
    let is_windows = |node: &NodeState| node.os == "windows";
    add(
        "silent-nodes",
        "the record has nothing from some nodes",
        &|node| node.error.is_some() && !is_windows(node),
    );
    add("windows-nodes", "Windows nodes record nothing", &is_windows);
    add("nodes-not-recording", "some nodes are not recording", &|node| {
        node.not_recording.is_some() && !is_windows(node)
    });
    gaps
}

/// The time for which flows were recorded.
#[derive(Serialize)]
pub struct Span {
    from: Timestamp,
    until: Timestamp,
    /// It is less than the time between the two if recording was interrupted.
    seconds: u64,
}

impl Span {
    /// With no namespace, it is the shortest of any. If the record does not say, it is the span of the flows.
    pub fn of(record: &Record, namespace: Option<&str>) -> Option<Self> {
        let Some(recorded) = &record.recorded else {
            let query = Query {
                namespace: namespace.map(Into::into),
                ..Query::default()
            };
            let flows = record.flows.iter().filter(|flow| query.matches(flow));
            let from = flows.clone().map(|flow| flow.first_seen).min()?;
            return Self::total([(from, flows.map(|flow| flow.last_seen).max()?)].into_iter());
        };
        let since = record.filter.since.unwrap_or_default();
        let meant = recorded
            .iter()
            .filter(|(name, _)| namespace.is_none_or(|own| own == *name));
        let spans = meant.filter_map(|(_, coverage)| {
            let periods = coverage.periods.iter().filter(|period| period.until >= since);
            Self::total(periods.map(|period| (period.from.max(since), period.until)))
        });
        spans.min_by_key(|span| span.seconds)
    }

    fn total(periods: impl Iterator<Item = (Timestamp, Timestamp)> + Clone) -> Option<Self> {
        Some(Self {
            from: periods.clone().map(|(from, _)| from).min()?,
            until: periods.clone().map(|(_, until)| until).max()?,
            seconds: periods
                .map(|(from, until)| until.since(from).as_secs())
                .fold(0, u64::saturating_add),
        })
    }

    pub fn seconds(&self) -> u64 {
        self.seconds
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
        let (length, unit) = (units.into_iter())
            .find(|(length, _)| self.seconds >= 2 * length)
            .unwrap_or((1, "second"));
        let number = (self.seconds / length).try_into().unwrap_or(usize::MAX);
        write!(
            f,
            "{} between {} and {}",
            count(number, unit),
            self.from,
            self.until
        )
    }
}
