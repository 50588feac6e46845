//! Collects what the roles subscribe to, and then starts the source with the watches that they need.

use std::sync::Arc;
use std::time::Duration;

use fairlead_ipam_controller::IpamInputs;
use fairlead_k8s::Report;
use fairlead_k8s::cluster::{Cluster, Connection, DeferredClient, PolicySubscription};
use fairlead_manifests::FirstLoad;
use fairlead_model::Change;
use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::metrics::Metrics;
use fairlead_runtime::source_health::SourceHealth;
use fairlead_runtime::status::Status;
use fairlead_sandbox::LocalPods;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinSet;

use crate::dispatcher::Dispatcher;
use crate::{Config, Error, IpamConfig, Source};

const REPORTS_IN_FLIGHT: usize = 256;
const MIN_CONNECT_RETRY: Duration = Duration::from_millis(250);
const MAX_CONNECT_RETRY: Duration = Duration::from_secs(2);

/// Starting the source consumes this, so no role can subscribe late and miss a change.
pub(crate) struct Inputs {
    node: String,
    source: Source,
    cluster: DeferredClient,
    first_load: FirstLoad,
    dispatcher: Dispatcher,
    policy: Option<PolicySubscription>,
    wants_network_config: bool,
    wants_subnet_states: bool,
}

impl Inputs {
    /// With `retry`, a kubeconfig that cannot be read is no error, and is tried again.
    pub async fn open(config: &Config, retry: bool) -> Result<Self, Error> {
        let cluster = match &config.source {
            Source::Cluster(connection) if !retry => Some(Cluster::connect(connection).await?),
            Source::Cluster(_) | Source::Manifests(_) => None,
        };
        Ok(Self {
            node: config.node.clone(),
            source: config.source.clone(),
            cluster: Arc::new(SetOnce::new_with(cluster)),
            first_load: FirstLoad::MayHaveFaultyPolicies,
            dispatcher: Dispatcher::default(),
            policy: None,
            wants_network_config: false,
            wants_subnet_states: false,
        })
    }

    /// The receiver gets [`Change::Node`] and [`Change::NetworkConfig`].
    pub fn for_snat(&mut self) -> UnboundedReceiver<Change> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.dispatcher.snat = Some(sender);
        self.wants_network_config = true;
        receiver
    }

    pub fn for_policy(
        &mut self,
        subscription: PolicySubscription,
        has_checkpoint: bool,
    ) -> UnboundedReceiver<Vec<Change>> {
        let (sender, changes) = mpsc::unbounded_channel();
        self.dispatcher.policy = Some(sender);
        self.policy = Some(subscription);
        if has_checkpoint {
            self.first_load = FirstLoad::MustBeFaultless;
        }
        changes
    }

    pub fn for_ipam(&mut self, config: &IpamConfig) -> IpamInputs {
        let (sender, changes) = mpsc::unbounded_channel();
        self.dispatcher.ipam = Some(sender);
        self.wants_network_config |= config.is_from_azure();
        self.wants_subnet_states = config.is_from_azure() && config.cns.subnet_scarcity;
        IpamInputs {
            changes,
            cluster: self.deferred_client(),
        }
    }

    pub fn local_pods(&self) -> LocalPods {
        self.dispatcher.local_pods.subscribe()
    }

    pub fn discover_links_for(&mut self, sandboxes: &fairlead_sandbox::Sandboxes) {
        self.dispatcher.sandboxes = Some(sandboxes.clone());
    }

    pub fn deferred_client(&self) -> Option<DeferredClient> {
        matches!(self.source, Source::Cluster(_)).then(|| self.cluster.clone())
    }

    pub fn start_source(self, status: Status, metrics: &Metrics, tasks: &mut JoinSet<()>) {
        let Self {
            node,
            source,
            cluster,
            first_load,
            dispatcher,
            policy,
            wants_network_config,
            wants_subnet_states,
        } = self;

        let (reports, received) = mpsc::channel(REPORTS_IN_FLIGHT);
        let has_ipam = dispatcher.ipam.is_some();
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
                    match policy {
                        Some(policy) => cluster.watch_policy_inputs(&node, policy, &reports).await,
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
        let health = SourceHealth::new(status, metrics, dispatcher.policy.is_some());
        tasks.spawn(dispatcher.run(received, health));
    }
}

async fn connect<'a>(
    late: &'a DeferredClient,
    connection: &Connection,
    reports: &mpsc::Sender<Report>,
) -> &'a Cluster {
    let resource = "kubeconfig";
    let mut backoff = Backoff::new(MIN_CONNECT_RETRY, MAX_CONNECT_RETRY);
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
                tokio::time::sleep(backoff.next_delay()).await;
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
