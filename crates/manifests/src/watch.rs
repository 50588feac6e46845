//! Reloads manifests once writing has stopped. It polls, which works alike on Windows, on network
//! file systems and through the swapped links of a mounted ConfigMap.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use fairlead_k8s::Report;
use tokio::sync::mpsc;

use super::{Diagnostic, DiagnosticKind, LoadError, files, load};

const RESOURCE: &str = "manifests";
/// Files must look the same on two polls in a row, and again after they are read.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// A failure may pass with no change to the files, as when the process runs out of descriptors.
const POLLS_PER_RETRY: u32 = 25;

/// What to do when the very first read finds faulty policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstLoad {
    /// Rules from an earlier run are in force, and stay as they are.
    MustBeFaultless,
    /// There is nothing to fall back on, so go ahead: the faulty policies isolate their pods.
    MayHaveFaultyPolicies,
}

/// Blocks until `reports` is closed.
pub fn watch(paths: &[PathBuf], node: &str, mut first_load: FirstLoad, reports: &mpsc::Sender<Report>) {
    let mut loaded = None;
    let mut retry_in = None;
    let mut previous = fingerprint(paths);
    while !reports.is_closed() {
        std::thread::sleep(POLL_INTERVAL);
        retry_in = retry_in.map(|polls: u32| polls.saturating_sub(1));
        let current = fingerprint(paths);
        let is_stable = current == std::mem::replace(&mut previous, current.clone());
        if !is_stable || (loaded.as_ref() == Some(&current) && retry_in != Some(0)) {
            continue;
        }
        let result = load(paths);
        if fingerprint(paths) != current {
            continue;
        }
        loaded = Some(current);
        retry_in = result.is_err().then_some(POLLS_PER_RETRY);
        let failure = result.as_ref().err().map(ToString::to_string);
        let snapshot = match result {
            Ok(snapshot) => Some(snapshot),
            Err(LoadError { diagnostics, partial }) => {
                let is_usable = diagnostics
                    .iter()
                    .all(|diagnostic| diagnostic.kind == DiagnosticKind::InvalidPolicy);
                (is_usable && first_load == FirstLoad::MayHaveFaultyPolicies).then_some(*partial)
            }
        };
        if let Some(snapshot) = snapshot {
            first_load = FirstLoad::MustBeFaultless;
            for warning in &snapshot.warnings {
                tracing::warn!("{warning}");
            }
            tracing::info!(
                policies = snapshot.policies.len(),
                pods = snapshot.pods.len(),
                "manifests loaded"
            );
            _ = reports.blocking_send(Report::Unsupported(snapshot.unsupported.clone()));
            _ = reports.blocking_send(Report::Changes {
                resource: RESOURCE,
                changes: snapshot.into_changes(node),
            });
        }
        if let Some(message) = failure {
            _ = reports.blocking_send(Report::Failure {
                resource: RESOURCE,
                message,
            });
        }
    }
}

#[derive(Clone, PartialEq)]
struct FileStat {
    length: u64,
    modified: Option<SystemTime>,
    /// This reveals a replaced file that has the same length and modification time.
    created: Option<SystemTime>,
}

type Fingerprint = Vec<Result<Vec<(PathBuf, Option<FileStat>)>, Diagnostic>>;

fn fingerprint(paths: &[PathBuf]) -> Fingerprint {
    let with_stat = |file: PathBuf| {
        let stat = file.metadata().ok().map(|metadata| FileStat {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            created: metadata.created().ok(),
        });
        (file, stat)
    };
    paths
        .iter()
        .map(|path| {
            Ok(files::find(path, files::is_manifest)?
                .into_iter()
                .map(with_stat)
                .collect())
        })
        .collect()
}
