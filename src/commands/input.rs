//! Where a one-shot command reads its objects: files, or the cluster.

use std::path::PathBuf;

use fairlead_source::cluster::{Cluster, ClusterError, Connection};
use fairlead_source::manifests::{self, Snapshot};

use crate::output;

#[derive(clap::Args)]
pub struct InputArgs {
    /// A manifest file, a folder (read recursively) or - for standard input; may repeat
    /// [default: the cluster in the current kubeconfig]
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,

    /// The kubeconfig of the cluster to read
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    kubeconfig: Option<PathBuf>,
}

impl InputArgs {
    /// `fetch` takes from a cluster just what the command needs, and so needs no other rights.
    pub fn read(
        &self,
        fetch: impl AsyncFnOnce(&Cluster) -> Result<Snapshot, ClusterError>,
    ) -> anyhow::Result<Snapshot> {
        let snapshot = if self.files.is_empty() {
            let connection = Connection { kubeconfig: self.kubeconfig.clone(), server: None };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { fetch(&Cluster::connect(&connection).await?).await })?
        } else {
            manifests::load(&self.files)?
        };
        snapshot.warnings.iter().for_each(output::warning);
        Ok(snapshot)
    }
}
