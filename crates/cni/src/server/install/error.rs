//! The installer's faults. Their text is what `status`, `doctor` and the log show.

use std::io;
use std::path::{Path, PathBuf};

use fairlead_model::ObjectName;

use crate::CHART_PREFIX;
use crate::conflist;

/// Why new pods may not go through an up-to-date plugin.
#[derive(Debug, thiserror::Error)]
pub(super) enum InstallError {
    #[error("waiting for the socket")]
    NoSocket,
    #[error("waiting for the rules to be in force")]
    NotEnforcing,
    #[error("waiting for the agent's state to be saved, without which the plugin would refuse every pod")]
    CannotSave,
    #[error(
        "there is no network configuration in {0}; if the runtime keeps its own elsewhere, set --cni-conf-dir \
         (the chart's {CHART_PREFIX}cni.confDir)"
    )]
    NoNetwork(PathBuf),
    #[error(
        "waiting for {0}: --cni-bin-dir (the chart's {CHART_PREFIX}cni.binDir) must be the directory that holds the \
         node's own plugin"
    )]
    WrongBinDir(PathBuf),
    #[error(
        "a new pod hung and the runtime never called {0}, so our conflist is removed; set --cni-bin-dir (the chart's \
         {CHART_PREFIX}cni.binDir) to the directory in which the runtime looks for plugins"
    )]
    NotFoundByRuntime(PathBuf),
    #[error(
        "{pod} started without the plugin, so the runtime may not read {dir}; check --cni-conf-dir (the chart's \
         {CHART_PREFIX}cni.confDir)"
    )]
    NotUsedByRuntime { pod: ObjectName, dir: PathBuf },
    #[error("in {dir}, {problem}")]
    Conflist {
        dir: PathBuf,
        problem: conflist::Problem,
    },
    #[error("cannot {verb} {path}: {error}")]
    File {
        verb: &'static str,
        path: PathBuf,
        error: io::Error,
    },
}

pub(super) fn failed(verb: &'static str, path: &Path, error: io::Error) -> InstallError {
    InstallError::File {
        verb,
        path: path.into(),
        error,
    }
}
