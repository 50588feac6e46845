//! Starts the watches that the roles need, and hands each role its changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_ipam_controller::IpamInputs;
use fairlead_k8s::Report;
use fairlead_k8s::cluster::{Cluster, Connection, LateCluster};
use fairlead_manifests::FirstLoad;
use fairlead_model::Change;
use fairlead_model::unsupported::UnsupportedPolicies;
use fairlead_sandbox::{LocalPodCache, LocalPods};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{SetOnce, watch};
use tokio::task::JoinSet;

use crate::{Config, Error, IpamConfig, Source};
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::Status;

const REPORTS_IN_FLIGHT: usize = 256;
const CONNECT_RETRY: Duration = Duration::from_secs(2);

/// The queues to the roles are unbounded, so that a stalled role cannot hold up another.
pub(crate) struct Inputs {
    node: String,
    source: Source,
    cluster: LateCluster,
    first_load: FirstLoad,
    local_pods: LocalPodCache,
    snat: Option<UnboundedSender<Change>>,
    policy: Option<(UnboundedSender<Vec<Change>>, watch::Receiver<bool>)>,
    ipam: Option<UnboundedSender<Vec<Change>>>,
    wants_network_config: bool,
    wants_subnet_states: bool,
}

impl Inputs {
    /// If `patient`, a kubeconfig that cannot be read is no error, and is tried again.
    pub async fn open(config: &Config, patient: bool) -> Result<Self, Error> {
        let cluster = match &config.source {
            Source::Cluster(connection) if !patient => Some(Cluster::connect(connection).await?),
            Source::Cluster(_) | Source::Manifests(_) => None,
        };
        Ok(Self {
            node: config.node.clone(),
            source: config.source.clone(),
            cluster: Arc::new(SetOnce::new_with(cluster)),
            first_load: FirstLoad::MayHaveFaultyPolicies,
            local_pods: LocalPodCache::default(),
            snat: None,
            policy: None,
            ipam: None,
            wants_network_config: false,
            wants_subnet_states: false,
        })
    }

    /// [`Change::Node`] and [`Change::NetworkConfig`].
    pub fn for_snat(&mut self) -> UnboundedReceiver<Change> {
        let (sender, receiver) = mpsc::unbounded_channel();
        (self.snat, self.wants_network_config) = (Some(sender), true);
        receiver
    }

    /// Also returns the switch for the watch of other nodes' pods.
    pub fn for_policy(
        &mut self,
        has_checkpoint: bool,
    ) -> (UnboundedReceiver<Vec<Change>>, watch::Sender<bool>) {
        let (sender, changes) = mpsc::unbounded_channel();
        let (remote_pods_wanted, wanted) = watch::channel(false);
        self.policy = Some((sender, wanted));
        if has_checkpoint {
            self.first_load = FirstLoad::MustBeFaultless;
        }
        (changes, remote_pods_wanted)
    }

    pub fn for_ipam(&mut self, config: &IpamConfig) -> IpamInputs {
        let (sender, changes) = mpsc::unbounded_channel();
        self.ipam = Some(sender);
        self.wants_network_config |= config.is_from_azure();
        self.wants_subnet_states = config.is_from_azure() && config.cns.subnet_scarcity;
        IpamInputs {
            changes,
            cluster: self.late_cluster(),
        }
    }

    pub fn local_pods(&self) -> LocalPods {
        self.local_pods.subscribe()
    }

    pub fn late_cluster(&self) -> Option<LateCluster> {
        matches!(self.source, Source::Cluster(_)).then(|| self.cluster.clone())
    }

    pub fn spawn(self, status: Status, metrics: &Metrics, tasks: &mut JoinSet<()>) {
        let Self {
            node,
            source,
            cluster,
            first_load,
            local_pods,
            snat,
            policy,
            ipam,
            wants_network_config,
            wants_subnet_states,
        } = self;
        let (policy, remote_pods_wanted) = policy.unzip();
        let (reports, received) = mpsc::channel(REPORTS_IN_FLIGHT);
        let has_ipam = ipam.is_some();
        match source {
            Source::Manifests(paths) => {
                tasks.spawn_blocking(move || fairlead_manifests::watch(&paths, &node, first_load, &reports))
            }
            Source::Cluster(connection) => tasks.spawn(async move {
                let cluster = connect(&cluster, &connection, &reports).await;
                let network_config = async {
                    if wants_network_config {
                        cluster.watch_network_config(&node, &reports).await;
                    }
                };
                let subnet_states = async {
                    if wants_subnet_states {
                        cluster.watch_subnet_states(&reports).await;
                    }
                };
                let pods = async {
                    match remote_pods_wanted {
                        Some(wanted) => cluster.watch_policy_inputs(&node, wanted, &reports).await,
                        None if has_ipam => cluster.watch_local_pods(&node, &reports).await,
                        None => {}
                    }
                };
                tokio::join!(
                    cluster.watch_node(&node, &reports),
                    network_config,
                    subnet_states,
                    pods
                );
            }),
        };
        let errors = metrics.register(
            "source_errors",
            "Failures to read the API server or the manifests",
        );
        tasks.spawn(
            Dispatcher {
                local_pods,
                snat,
                policy,
                ipam,
                status,
                errors,
            }
            .run(received),
        );
    }
}

async fn connect<'a>(
    late: &'a LateCluster,
    connection: &Connection,
    reports: &mpsc::Sender<Report>,
) -> &'a Cluster {
    let resource = "kubeconfig";
    while !late.initialized() {
        match Cluster::connect(connection).await {
            Ok(cluster) => _ = late.set(cluster),
            Err(error) => {
                _ = reports
                    .send(Report::Failure {
                        resource,
                        message: error.to_string(),
                    })
                    .await;
                tokio::time::sleep(CONNECT_RETRY).await;
            }
        }
    }
    _ = reports
        .send(Report::Changes {
            resource,
            changes: Vec::new(),
        })
        .await;
    late.wait().await
}

struct Dispatcher {
    local_pods: LocalPodCache,
    snat: Option<UnboundedSender<Change>>,
    policy: Option<UnboundedSender<Vec<Change>>>,
    ipam: Option<UnboundedSender<Vec<Change>>>,
    status: Status,
    errors: Labelled<Counter>,
}

impl Dispatcher {
    async fn run(mut self, mut reports: mpsc::Receiver<Report>) {
        while let Some(report) = reports.recv().await {
            match report {
                Report::Changes { resource, changes } => self.deliver(resource, changes),
                Report::Stale { resource, since } => {
                    self.status
                        .edit_source(resource, |status| _ = status.stale_since.get_or_insert(since));
                }
                Report::Failure { resource, message } => self.failed(resource, &message),
                Report::Unreadable { resource, objects } => self.show_unreadable(resource, &objects),
                Report::Unsupported(policies) => self.show_unsupported(&policies),
            }
        }
    }

    fn failed(&self, resource: &'static str, message: &str) {
        self.errors.get_or_create(&[("resource", resource)]).inc();
        let before = self.status.edit_source(resource, |status| {
            status.stale_since.get_or_insert_with(Instant::now);
            status.failure = Some(message.into());
        });
        if before.failure.as_deref() != Some(message) {
            tracing::error!(
                resource,
                error = message,
                "cannot read the source in full; no rule is removed"
            );
        }
    }

    fn show_unreadable(&self, resource: &'static str, objects: &[String]) {
        let before = self
            .status
            .edit_source(resource, |status| status.unreadable = objects.into());
        let known: BTreeSet<_> = before.unreadable.iter().collect();
        for object in objects.iter().filter(|object| !known.contains(object)) {
            self.errors.get_or_create(&[("resource", resource)]).inc();
            tracing::error!(resource, error = object, "cannot read an object; it fails closed");
        }
    }

    fn show_unsupported(&self, policies: &UnsupportedPolicies) {
        // Without the policy role, we promise nothing about any policy.
        if self.policy.is_none() || !self.status.show_unsupported(policies) {
            return;
        }
        for policy in policies.found.keys() {
            tracing::warn!(%policy, "policies of this kind are not enforced");
        }
        for message in policies.unlisted_messages() {
            tracing::info!("{message}");
        }
    }

    fn deliver(&mut self, resource: &'static str, changes: Vec<Change>) {
        // A counter must be seen at zero for its first increase to show.
        _ = self.errors.get_or_create(&[("resource", resource)]);
        let before = self.status.edit_source(resource, |status| {
            status.stale_since = None;
            status.failure = None;
        });
        if before.failure.is_some() {
            tracing::info!(resource, "the source is readable again");
        }
        if changes.contains(&Change::Node(None)) {
            tracing::warn!("the cluster has no Node of the name given with --node");
        }
        self.local_pods.apply(&changes);
        if let Some(snat) = &self.snat {
            let relevant = changes
                .iter()
                .filter(|change| matches!(change, Change::Node(_) | Change::NetworkConfig(_)));
            relevant.for_each(|change| _ = snat.send(change.clone()));
        }
        if let Some(ipam) = &self.ipam {
            use Change::{LocalPods, NetworkConfig, Node, SubnetStates};
            let relevant = |change: &&Change| {
                matches!(
                    change,
                    Node(_) | NetworkConfig(_) | SubnetStates(_) | LocalPods(_)
                )
            };
            if changes.iter().any(|change| relevant(&change)) {
                _ = ipam.send(changes.iter().filter(relevant).cloned().collect());
            }
        }
        if let Some(policy) = &self.policy {
            _ = policy.send(changes);
        }
    }
}
