//! Tells the operator how the policy role is doing: by metric, and for a fault also by log and Event.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_k8s::cluster::{Demand, Subject, Warning};
use fairlead_model::Uid;
use fairlead_model::mode::Mode;
use fairlead_model::plan::NodePlan;
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_policy_engine::{Index, Sizes};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use fairlead_k8s::cluster::DeferredClient;
use fairlead_runtime::RoleContext;
use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::metrics::{Labelled, Metrics, set};
use fairlead_runtime::status::RoleStatus;

use crate::cluster_policies::Problem;
use crate::refusals::ReportedRefusals;

/// A fault gets an Event only after this long, because every pod briefly lacks an endpoint as it starts and stops.
const GRACE: Duration = Duration::from_secs(10);
const MAX_QUEUED_EVENTS: usize = 512;
const EVENT_ATTEMPTS: u32 = 3;
const EVENT_RETRY: Duration = Duration::from_secs(2);

pub(super) struct Reporter {
    metrics: PolicyMetrics,
    registry: Arc<Metrics>,
    /// These gauges are absent until there is a plan, because zeros would claim that no pod is open.
    pod_metrics: Option<PodMetrics>,
    status: RoleStatus,
    events: Option<mpsc::Sender<Warning>>,
    reported_policies: BTreeSet<(Uid, String)>,
    cluster_policy_problems: BTreeSet<Problem>,
    refusals: ReportedRefusals,
    /// When each fault began. The time becomes `None` once the fault has had its Event.
    faults: BTreeMap<(Uid, PodFault), Option<Instant>>,
}

impl Reporter {
    pub fn new(context: &RoleContext, cluster: Option<DeferredClient>, tasks: &mut JoinSet<()>) -> Self {
        let events = cluster.map(|cluster| {
            let (sender, receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
            tasks.spawn(record_events(cluster, context.node.clone(), receiver));
            sender
        });
        let metrics = PolicyMetrics::new(&context.metrics);
        Self {
            metrics,
            registry: context.metrics.clone(),
            pod_metrics: None,
            status: context.status.clone(),
            events,
            reported_policies: BTreeSet::new(),
            cluster_policy_problems: BTreeSet::new(),
            refusals: ReportedRefusals::default(),
            faults: BTreeMap::new(),
        }
    }

    pub fn policies<'a>(&mut self, policies: impl Iterator<Item = &'a NetworkPolicy>) {
        let reported = std::mem::take(&mut self.reported_policies);
        for policy in policies.filter(|policy| !policy.faults.is_empty()) {
            let faults = policy
                .faults
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join("; ");
            let message =
                format!("The policy isolates its pods, but what cannot be read allows nothing: {faults}");
            let key = (policy.uid.clone(), message.clone());
            if !reported.contains(&key) {
                let name = policy.name.clone();
                let uid = policy.uid.clone();
                self.warn(Warning {
                    subject: Subject::Policy,
                    name,
                    uid,
                    reason: "InvalidPolicy",
                    message,
                });
            }
            self.reported_policies.insert(key);
        }
        set(&self.metrics.policies_invalid, self.reported_policies.len());
    }

    pub fn cluster_policies(&mut self, count: usize, problems: BTreeSet<Problem>) {
        let (invalid, unenforced): (Vec<_>, Vec<_>) =
            problems.iter().partition(|problem| problem.is_invalid());
        let unenforced: BTreeSet<_> = unenforced.iter().map(|problem| &problem.policy).collect();
        set(&self.metrics.cluster_policies, count);
        set(&self.metrics.cluster_policies_invalid, invalid.len());
        set(&self.metrics.cluster_policies_unenforced, unenforced.len());
        for problem in problems.difference(&self.cluster_policy_problems) {
            self.warn(Warning {
                subject: Subject::ClusterPolicy,
                name: problem.policy.clone(),
                uid: problem.uid.clone(),
                reason: problem.reason(),
                message: problem.message(),
            });
        }
        self.cluster_policy_problems = problems;
    }

    pub fn refusals(&mut self, index: &Index) {
        for warning in self.refusals.update(index) {
            self.warn(warning);
        }
        set(&self.metrics.policies_over_limit, self.refusals.count());
    }

    pub fn node(
        &mut self,
        plan: &NodePlan,
        chosen_mode: Mode,
        pod_reports: &[PodReport],
        sizes: Sizes,
        watching: Demand,
        now: Instant,
    ) {
        let earlier = std::mem::take(&mut self.faults);
        for pod in pod_reports {
            let key = (pod.uid.clone(), pod.fault);
            let mut since = earlier.get(&key).copied().unwrap_or(Some(now));
            let (reason, summary, grace) = match pod.fault {
                PodFault::Unenforced => ("NotEnforced", "The pod should be isolated, and is not", GRACE),
                PodFault::Stale => ("RulesStale", "The pod's rules may be out of date", GRACE),
                PodFault::Rejected => (
                    "RulesRejected",
                    "Some traffic that policy allows is blocked",
                    Duration::ZERO,
                ),
                PodFault::Outranked => (
                    "RulesOutranked",
                    "Traffic that policy forbids may pass",
                    Duration::ZERO,
                ),
            };
            if since.take_if(|since| now >= *since + grace).is_some() {
                let name = pod.pod.clone();
                let uid = pod.uid.clone();
                let message = format!("{summary}: {}", pod.message);
                self.warn(Warning {
                    subject: Subject::Pod,
                    name,
                    uid,
                    reason,
                    message,
                });
            }
            self.faults.insert(key, since);
        }

        if plan.revision > 0 || !pod_reports.is_empty() {
            self.pod_metrics
                .get_or_insert_with(|| PodMetrics::new(&self.registry));
        }
        if let Some(pods) = &self.pod_metrics {
            let unenforced = pod_reports
                .iter()
                .filter(|pod| pod.fault == PodFault::Unenforced)
                .count();
            set(&pods.unenforced, unenforced);
            set(&pods.degraded, pod_reports.len() - unenforced);
            set(
                &pods.isolated,
                plan.endpoints
                    .values()
                    .filter(|pod| pod.profile.is_isolated())
                    .count(),
            );
        }
        let metrics = &self.metrics;
        for mode in Mode::ALL {
            set(
                &metrics.mode.get_or_create(&[("mode", mode.name())]),
                (mode == chosen_mode).into(),
            );
        }
        set(&metrics.policies, sizes.policies);
        set(
            &metrics.pods_watched.get_or_create(&[("scope", "local")]),
            sizes.local_pods,
        );
        set(
            &metrics.pods_watched.get_or_create(&[("scope", "remote")]),
            sizes.remote_pods,
        );
        set(&metrics.peer_watch, watching.remote_pods.into());
        set(&metrics.node_watch, watching.nodes.into());
    }

    pub fn started_unprotected(&self, uid: Uid, pod: fairlead_model::ObjectName, endpoint: &str) {
        let message = format!(
            "The pod's endpoint {endpoint} was created without the ACLs that came with its address, so no \
             policy applied until the agent found it. The likely cause is an azure-vnet older than v1.6.20, \
             which ignores them"
        );
        self.warn(Warning {
            subject: Subject::Pod,
            name: pod,
            uid,
            reason: "BornUnprotected",
            message,
        });
    }

    fn warn(&self, warning: Warning) {
        tracing::error!(reason = warning.reason, object = %warning.name, "{}", warning.message);
        self.status
            .failed(format!("{}: {}", warning.name, warning.message));
        if self
            .events
            .as_ref()
            .is_some_and(|events| events.try_send(warning).is_err())
        {
            tracing::warn!("too many Events are waiting to be recorded; one is dropped");
        }
    }
}

async fn record_events(cluster: DeferredClient, node: String, mut warnings: mpsc::Receiver<Warning>) {
    while let Some(warning) = warnings.recv().await {
        let mut backoff = Backoff::new(EVENT_RETRY, 2 * EVENT_RETRY);
        for attempt in 1..=EVENT_ATTEMPTS {
            match cluster.wait().await.warn(&node, &warning).await {
                Ok(()) => break,
                Err(error) if attempt == EVENT_ATTEMPTS => tracing::warn!("{error}"),
                Err(_) => tokio::time::sleep(backoff.next_delay()).await,
            }
        }
    }
}

struct PolicyMetrics {
    mode: Labelled<Gauge>,
    policies: Gauge,
    policies_invalid: Gauge,
    policies_over_limit: Gauge,
    pods_watched: Labelled<Gauge>,
    peer_watch: Gauge,
    node_watch: Gauge,
    cluster_policies: Gauge,
    cluster_policies_invalid: Gauge,
    cluster_policies_unenforced: Gauge,
}

impl PolicyMetrics {
    fn new(metrics: &Metrics) -> Self {
        Self {
            mode: metrics.register("policy_mode", "Whether the node is in this mode"),
            policies: metrics.register("policies", "NetworkPolicies in the cluster"),
            policies_invalid: metrics
                .register("policies_invalid", "NetworkPolicies that cannot be read in full"),
            policies_over_limit: metrics.register(
                "policies_over_limit",
                "NetworkPolicies that are past their namespace's limits",
            ),
            pods_watched: metrics.register("pods_watched", "Pods held in memory"),
            peer_watch: metrics.register("peer_watch_active", "Whether other nodes' pods are watched"),
            node_watch: metrics.register("node_watch_active", "Whether all Nodes are watched"),
            cluster_policies: metrics.register("cluster_policies", "ClusterNetworkPolicies in the cluster"),
            cluster_policies_invalid: metrics.register(
                "cluster_policies_invalid",
                "ClusterNetworkPolicies that cannot be read in full",
            ),
            cluster_policies_unenforced: metrics.register(
                "cluster_policies_unenforced",
                "ClusterNetworkPolicies that this node does not enforce as written",
            ),
        }
    }
}

struct PodMetrics {
    isolated: Gauge,
    unenforced: Gauge,
    degraded: Gauge,
}

impl PodMetrics {
    fn new(metrics: &Metrics) -> Self {
        Self {
            isolated: metrics.register("pods_isolated", "Local pods that a policy isolates"),
            unenforced: metrics.register(
                "pods_unenforced",
                "Local pods that should be isolated and are not",
            ),
            degraded: metrics.register(
                "pods_degraded",
                "Local pods with rules rejected, stale or outranked",
            ),
        }
    }
}
