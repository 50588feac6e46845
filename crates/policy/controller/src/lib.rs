//! The policy controller: changes go through the index, and the resulting plan to a dataplane back end.

mod checkpoint;
mod cluster_policies;
mod control_loop;
mod denials;
pub mod fallback;
mod flows;
mod initial_rules;
mod last_known;
mod namespace_list;
mod overview;
mod peer_watch;
mod refusals;
mod reporter;
mod standby;
mod taint;
mod watchdog;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_dataplane::{self as dataplane, RestoredPlan};
use fairlead_k8s::cluster::{DeferredClient, Demand, PolicySubscription, TaintKey};
use fairlead_model::Change;
use fairlead_model::mode::{Mode, Modes, PolicyState};
use fairlead_model::plan::NodePlan;
use fairlead_model::pod::Pod;
use fairlead_model::ports::Ports;
use fairlead_npm_migration::RuleState;
use fairlead_policy_engine::{Index, Pending};
use fairlead_runtime::RoleContext;
use fairlead_runtime::status::ReadinessCheck;
use fairlead_sandbox::feed::Feed;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::checkpoint::Saver;
pub use self::checkpoint::{BEHIND as BEHIND_FILE, FILE as STATE_FILE};
use self::control_loop::ControlLoop;
use self::flows::Recorder;
pub use self::flows::{FILE as FLOWS_FILE, FlowReader, read_saved as read_saved_flows};
pub use self::last_known::FILE as CLUSTER_POLICIES_FILE;
use self::last_known::SavedClusterPolicies;
use self::namespace_list::NamespaceList;
pub use self::namespace_list::{BEHIND as NAMESPACES_BEHIND_FILE, FILE as NAMESPACES_FILE};
use self::peer_watch::OnDemandWatches;
use self::reporter::Reporter;
use self::standby::StandbyGate;

#[derive(Clone, Debug)]
pub struct PolicyConfig {
    /// These count as the node's IP addresses, in addition to those that Kubernetes reports.
    pub more_node_addresses: BTreeSet<IpAddr>,
    pub allow_to_node: Ports,
    pub modes: Modes,
    pub peer_coalesce: Duration,
    pub peer_watch_linger: Duration,
    pub resync: Duration,
    /// These are trusted for `domainNames`, besides the DNS Service and a node-local cache.
    pub more_resolvers: BTreeSet<IpAddr>,
    pub dns_grace: Duration,
    /// How long a stopped Azure NPM may take to return. `None` never stands by for it.
    pub npm_grace: Option<Duration>,
    pub remove_taint: Option<TaintKey>,
}

pub struct Inputs {
    pub changes: mpsc::UnboundedReceiver<Vec<Change>>,
    pub cluster: Option<DeferredClient>,
    pub sandboxes: Feed,
    pub npm_rule_state: watch::Receiver<RuleState>,
    /// If the agent installs the CNI plugin, the start-up taint stays until this passes.
    pub cni_install: Option<ReadinessCheck>,
}

/// The controller with its checkpoint read, before it runs.
pub struct Controller {
    config: PolicyConfig,
    context: RoleContext,
    saver: Saver,
    cluster_policies: SavedClusterPolicies,
    demand: watch::Sender<Demand>,
    has_checkpoint: bool,
    bound_pods: Vec<Pod>,
    restored: Option<RestoredPlan>,
    modes: Modes,
    state: watch::Sender<PolicyState>,
    recorder: Recorder,
}

impl Controller {
    pub fn restore(config: &PolicyConfig, context: RoleContext) -> Self {
        let (saver, saved) = Saver::open(&context, config);
        let has_checkpoint = saved.is_some();
        let cluster_policies =
            SavedClusterPolicies::open(&context.state, saved.as_ref().map(|saved| &saved.plan));
        let bound_pods = (saved.as_ref())
            .map(|saved| checkpoint::pods_at(&saver.bound, &saved.plan))
            .unwrap_or_default();
        let (modes, modes_for_add) = match &saved {
            None => (config.modes.clone(), config.modes.clone()),
            Some(saved) if saved.is_latest => (saved.plan.modes.clone(), saved.plan.modes.clone()),
            // Stand-by may have ended since the save, or the label may have changed, so ADD fails closed until there is a plan.
            Some(saved) => {
                let label = saved.plan.modes.label.filter(|label| *label == Mode::Enforce);
                (
                    Modes {
                        label,
                        ..config.modes.clone()
                    },
                    Modes::default(),
                )
            }
        };
        let saved = saved.filter(|saved| {
            saved.is_latest || !checkpoint::may_remove_rules(&saved.plan.modes, cfg!(windows))
        });
        let stood_by = saved.as_ref().map(|saved| saved.plan.modes.stands_by());
        let state = watch::Sender::new(PolicyState {
            modes: modes_for_add,
            is_standing_by: stood_by == Some(true),
            ..PolicyState::default()
        });
        Self {
            config: config.clone(),
            recorder: Recorder::open(&context, config.allow_to_node.clone()),
            context,
            saver,
            cluster_policies,
            demand: watch::Sender::default(),
            has_checkpoint,
            bound_pods,
            restored: saved,
            modes,
            state,
        }
    }

    pub fn has_checkpoint(&self) -> bool {
        self.has_checkpoint
    }

    /// The pods that had a binding in this boot when the checkpoint was saved, each with its bound addresses.
    pub fn bound_pods(&self) -> Vec<Pod> {
        self.bound_pods.clone()
    }

    pub fn subscription(&self) -> PolicySubscription {
        PolicySubscription {
            demand: self.demand.subscribe(),
            cluster_policies: self.cluster_policies.last_known(),
        }
    }

    pub fn flows(&self) -> FlowReader {
        self.recorder.reader()
    }

    pub fn state(&self) -> watch::Receiver<PolicyState> {
        self.state.subscribe()
    }

    /// Returns what the back end is to be started with.
    #[must_use]
    pub fn spawn(self, inputs: Inputs, tasks: &mut JoinSet<()>) -> dataplane::Context {
        let Self {
            config,
            context,
            saver,
            cluster_policies,
            demand,
            restored,
            modes,
            state,
            mut recorder,
            ..
        } = self;
        cluster_policies.spawn(tasks);
        let (requests, request_receiver) = mpsc::unbounded_channel();
        let (status_sender, dataplane_status) = watch::channel(dataplane::Status::default());
        let (event_sender, events) = mpsc::unbounded_channel();
        if let Some((key, cluster)) = config.remove_taint.clone().zip(inputs.cluster.clone()) {
            tasks.spawn(taint::run(
                key,
                context.clone(),
                cluster,
                state.subscribe(),
                inputs.cni_install,
            ));
        }
        if let Some(cluster) = inputs.cluster.clone() {
            recorder.read_finished_pods(cluster, tasks);
        }
        let stood_by = restored.as_ref().map(|restored| restored.plan.modes.stands_by());
        let latest = restored.as_ref().filter(|restored| restored.is_latest);
        let control_loop = ControlLoop {
            state,
            first_mode: modes.chosen(),
            watchdog: Default::default(),
            index: Index::new(config.more_node_addresses.clone())
                .with_modes(modes)
                .with_resolvers(config.more_resolvers.clone())
                .with_saved_plan(latest.map(|restored| &restored.plan)),
            standby_gate: StandbyGate::new(&config, stood_by, inputs.npm_rule_state),
            plan: NodePlan::default(),
            complete_since: None,
            last_pod_revision: 0,
            cluster_policy_changes: 0,
            shown: None,
            show_at: None,
            unconfirmed: Vec::new(),
            unidentified: BTreeSet::new(),
            namespace_list: NamespaceList::open(&context.state),
            requests,
            dataplane_status,
            watches: OnDemandWatches::new(demand, config.peer_watch_linger),
            reporter: Reporter::new(&context, inputs.cluster, tasks),
            status: context.status.clone(),
            recorder,
            saver,
        };
        tasks.spawn(control_loop.run(inputs.changes, inputs.sandboxes, events));
        let PolicyConfig {
            allow_to_node,
            peer_coalesce,
            resync,
            dns_grace,
            ..
        } = config;
        dataplane::Context {
            config: dataplane::Config {
                allow_to_node,
                peer_coalesce,
                resync,
                dns_grace,
            },
            restored,
            channels: dataplane::Channels {
                requests: request_receiver,
                status: status_sender,
                events: event_sender,
            },
            role: context,
        }
    }
}

fn list_name(list: Pending) -> &'static str {
    match list {
        Pending::Node => "the Node named by --node",
        Pending::Policies => "the network policies",
        Pending::ClusterPolicies => "the cluster network policies",
        Pending::LocalPods => "this node's pods",
        Pending::Namespaces | Pending::NamespaceLabels => "the namespaces",
        Pending::RemotePods => "other nodes' pods",
        Pending::Nodes => "the Nodes",
        Pending::DnsService => "the cluster's DNS Service",
        Pending::DnsPods => "the cluster's DNS pods",
    }
}
