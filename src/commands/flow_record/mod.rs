//! Reads a record of flows from files or from the cluster.

mod coverage;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use fairlead_manifests::Snapshot;
use fairlead_policy_flows::{NodeState, Query, Record};

pub use self::coverage::{Span, gaps, on_downtimes, recorded_namespaces, warnings};
use super::agents::AgentsArgs;
use super::cluster_flows;
use super::input::ClusterArgs;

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
            ..NodeState::default()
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
