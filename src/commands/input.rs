//! Where a one-shot command reads its objects: files, the cluster, or the cluster with files applied over it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use fairlead_k8s::cluster::{Cluster, ClusterError, Connection};
use fairlead_manifests::{DiagnosticKind, Purpose, Reader, Snapshot};
use fairlead_model::ObjectName;
use fairlead_model::ports::Ports;
use fairlead_model::unsupported::LIST_LIMIT;
use fairlead_policy_analysis::{ClusterView, Enforcement, Lint};
use fairlead_policy_engine::Limit;

use crate::{output, progress};

#[derive(clap::Args)]
pub struct InputArgs {
    /// A manifest file, a directory (read recursively), a kustomization or - for standard input; may repeat
    /// [default: the cluster in the current kubeconfig]
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,

    #[command(flatten)]
    pub cluster: ClusterArgs,
}

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The kubeconfig of the cluster to read
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The context to use, of those in the kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Sources {
    pub cluster: bool,
    /// Their objects replace the cluster's of the same name.
    pub files: Vec<PathBuf>,
}

/// Holds the objects that were read, before their diagnostics are checked.
#[derive(Default)]
pub struct Input {
    pub reader: Reader,
    /// The default namespace is that of `-n`, else the kubeconfig's, else `default`.
    pub namespace: String,
}

impl InputArgs {
    pub fn read(&self, purpose: Purpose, namespace: Option<&str>) -> anyhow::Result<Input> {
        self.cluster.read(
            &Sources {
                cluster: self.files.is_empty(),
                files: self.files.clone(),
            },
            purpose,
            namespace,
        )
    }

    pub fn is_given(&self) -> bool {
        !self.files.is_empty() || self.cluster.is_given()
    }

    /// Reads the cluster for analysis, and gives up after `timeout`.
    pub fn read_cluster_within(&self, timeout: Duration) -> anyhow::Result<Input> {
        let read = self.cluster.with(async |cluster| {
            let namespace = cluster.default_namespace().to_owned();
            let mut reader = Reader::new(Purpose::Analysis, Some(namespace.clone()));
            let read = fairlead_manifests::live::read_policy_objects(cluster, Purpose::Analysis, &mut reader);
            let in_time = tokio::time::timeout(timeout, read).await.ok().transpose()?;
            Ok(in_time.map(|()| Input { reader, namespace }))
        })?;
        read.context("the API server did not answer in time")
    }

    pub fn network_objects(&self, node: Option<&str>) -> anyhow::Result<Snapshot> {
        if self.files.is_empty() {
            return self
                .cluster
                .with(async |cluster| fairlead_manifests::live::network_snapshot(cluster, node).await);
        }
        finish(self.read(Purpose::Enforcement, None)?.reader)
    }
}

impl ClusterArgs {
    pub fn read(
        &self,
        sources: &Sources,
        purpose: Purpose,
        namespace: Option<&str>,
    ) -> anyhow::Result<Input> {
        let start = |default: &str| {
            let namespace = namespace.unwrap_or(default).to_owned();
            Input {
                reader: Reader::new(purpose, Some(namespace.clone())),
                namespace,
            }
        };
        let mut input = start("default");
        if sources.cluster {
            self.with(async |cluster| {
                input = start(cluster.default_namespace());
                fairlead_manifests::live::read_policy_objects(cluster, purpose, &mut input.reader).await?;
                input
                    .reader
                    .add_live_unsupported(cluster.unsupported_policies(LIST_LIMIT).await);
                Ok(())
            })?;
        }
        progress::during("Reading the manifests".into(), || {
            input.reader.read_paths(&sources.files)
        });
        Ok(input)
    }

    pub fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub fn connection(&self) -> Connection {
        Connection {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            server: None,
        }
    }

    fn with<T>(&self, fetch: impl AsyncFnOnce(&Cluster) -> Result<T, ClusterError>) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        // A credential plugin may ask questions, so the progress line waits until it has run.
        let cluster = runtime.block_on(Cluster::connect(&self.connection()))?;
        Ok(progress::during("Reading the cluster".into(), || {
            runtime.block_on(fetch(&cluster))
        })?)
    }
}

/// Fails on any error in the input, and prints its warnings. Unsupported policies are left to the caller,
/// because they belong in its result.
pub fn finish(reader: Reader) -> anyhow::Result<Snapshot> {
    let snapshot = reader.finish()?;
    let warnings = snapshot
        .warnings
        .iter()
        .filter(|warning| warning.kind != DiagnosticKind::UnsupportedPolicy);
    for warning in warnings {
        output::warning(warning);
    }
    Ok(snapshot)
}

/// Warns of the policies that nodes refuse, since the result depends on that.
pub fn cluster_view(snapshot: &Snapshot, allow_to_node: Ports) -> ClusterView<'_> {
    let view = quiet_cluster_view(snapshot, allow_to_node);
    warn_of_refusals(view.cluster.refused());
    view
}

pub fn warn_of_refusals(refused: &BTreeMap<ObjectName, Limit>) {
    for (policy, limit) in refused {
        output::warning(format!("NetworkPolicy {policy}: {}", Lint::OverLimit(*limit)));
    }
}

/// With no ports in `allow_to_node`, those of the cluster's agents count.
pub fn quiet_cluster_view(snapshot: &Snapshot, mut allow_to_node: Ports) -> ClusterView<'_> {
    if allow_to_node.is_empty() {
        allow_to_node = Enforcement::common_allow_to_node(&snapshot.inventory);
    }
    let mut view = ClusterView::new(
        &snapshot.namespaces,
        &snapshot.policies,
        &snapshot.pods,
        &snapshot.inventory,
        allow_to_node,
    )
    .with_cluster_policies(&snapshot.cluster_policies, &snapshot.peer_nodes);
    view.undeclared_namespaces
        .clone_from(&snapshot.undeclared_namespaces);
    view
}
