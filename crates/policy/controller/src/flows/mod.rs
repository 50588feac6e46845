//! The controller's share of the flow record. It tells the back end whose flows to capture, gives each captured flow
//! its [names] and its [verdict], and passes it to the [store].

mod finished;
mod names;
mod nodes;
mod store;
mod verdict;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use fairlead_dataplane::{FlowBatch, Outcome, Request, is_recorded};
use fairlead_k8s::cluster::DeferredClient;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::ports::Ports;
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::Index;
use fairlead_policy_flows::{Flow, FlowPort, RECORD_LABEL, Timestamp};
use fairlead_runtime::RoleContext;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::finished::FinishedPod;
use self::names::{Names, Naming};
pub use self::store::{FILE, FlowReader, read_saved};
use self::store::{Message, Store};
use self::verdict::Evaluator;

const STARTING: &str = "the agent is starting";

pub(crate) struct Recorder {
    store: Store,
    names: Names,
    /// These go to and come from the task that reads finished pods, if there is an API server.
    pods_to_read: Option<mpsc::Sender<FinishedPod>>,
    pods_read: Option<mpsc::UnboundedReceiver<FinishedPod>>,
    allow_to_node: Ports,
    /// The namespaces, the local pods or the modes have changed.
    is_outdated: bool,
    /// The namespaces with the label, as the back end was last told.
    labelled: Option<BTreeSet<Arc<str>>>,
    capture: Result<(), String>,
    /// The recorded namespaces or why there are none, as the store was last told.
    coverage: Option<Result<BTreeSet<Arc<str>>, String>>,
    has_recorded_pod: bool,
}

impl Recorder {
    pub fn open(context: &RoleContext, allow_to_node: Ports) -> Self {
        Self {
            store: Store::open(context, STARTING),
            names: Names::new(&context.node),
            pods_to_read: None,
            pods_read: None,
            allow_to_node,
            is_outdated: true,
            labelled: None,
            capture: Err(STARTING.into()),
            coverage: None,
            has_recorded_pod: false,
        }
    }

    pub fn read_finished_pods(&mut self, cluster: DeferredClient, tasks: &mut JoinSet<()>) {
        let (to_read, wanted) = mpsc::channel(finished::MAX_WAITING);
        let (found, read) = mpsc::unbounded_channel();
        self.pods_to_read = Some(to_read);
        self.pods_read = Some(read);
        tasks.spawn(finished::read(cluster, wanted, found));
    }

    /// Waits for a finished pod to be read, and names its flows. It is safe to cancel.
    pub async fn name_finished_pod(&mut self) -> Option<()> {
        let pod = self.pods_read.as_mut()?.recv().await?;
        let named = self.names.observe_finished(&pod);
        self.send_names(named);
        Some(())
    }

    pub fn reader(&self) -> FlowReader {
        self.store.reader()
    }

    /// The other end of a recorded pod's flow may be any pod.
    pub fn wants_remote_pods(&self) -> bool {
        self.has_recorded_pod
    }

    /// Call this before the index applies the change.
    pub fn observe(&mut self, change: &Change, index: &Index) {
        self.is_outdated |= matches!(change, Change::Namespaces(_));
        let named = self.names.observe(change, index, SystemTime::now().into());
        self.send_names(named);
        if matches!(change, Change::RemotePods(Delta::Delete(_))) {
            self.ask_for_finished_pods();
        }
    }

    pub fn set_capture(&mut self, status: Result<(), String>) {
        if let Err(error) = &status {
            tracing::warn!(error, "flows are not recorded; will retry");
        }
        self.capture = status;
        self.is_outdated = true;
    }

    /// Returns the request that must go to the back end together with this update.
    pub fn follow(&mut self, update: Option<&PlanUpdate>, index: &Index, plan: &NodePlan) -> Option<Request> {
        self.is_outdated |= update.is_some_and(|update| !update.is_only_of_peers());
        let namespaces = index
            .namespaces()
            .filter(|_| self.is_outdated && !cfg!(windows))?;
        self.is_outdated = false;
        let asks = namespaces
            .clone()
            .filter(|each| each.labels.get(RECORD_LABEL) == Some("true"));
        let labelled: BTreeSet<_> = asks.map(|each| each.name.clone()).collect();
        let is_recorded = |name: &&Arc<str>| is_recorded(name, &labelled, &plan.modes);
        let local = plan.endpoints.values().map(|pod| &pod.pod.namespace);
        self.has_recorded_pod = local.clone().any(|name| is_recorded(&name));

        let names = namespaces.map(|each| &each.name).chain(local);
        let coverage = match plan.modes.of_node() {
            Mode::Off if plan.modes.stands_by() => Err("the agent stands by for Azure NPM".into()),
            Mode::Off => Err("the node's mode is off".into()),
            Mode::Enforce | Mode::Audit => {
                (self.capture.clone()).map(|()| names.filter(is_recorded).cloned().collect())
            }
        };
        if self.coverage.as_ref() != Some(&coverage) {
            self.store
                .send(Message::Cover(coverage.clone(), SystemTime::now().into()));
            self.coverage = Some(coverage);
        }
        if self.labelled.as_ref() == Some(&labelled) {
            return None;
        }
        Some(Request::Record(self.labelled.insert(labelled).clone()))
    }

    pub fn record(&mut self, batch: FlowBatch, index: &Index, plan: &NodePlan) {
        let time = Timestamp::from(batch.time);
        let evaluator = Evaluator::new(plan, &self.allow_to_node);
        let mut flows = Vec::new();
        for observed in batch.observations {
            let connection = observed.connection;
            let assessment = evaluator.assess(&observed);
            let Some([from, to]) = self.names.ends_of(&observed, index, time) else {
                continue;
            };
            let flow = Flow {
                from,
                to,
                port: FlowPort::new(connection.protocol, connection.port),
                verdict: assessment.verdict,
                count: observed.count,
                first_seen: time,
                last_seen: time,
                seen_at: assessment.seen_at,
                denied_by: assessment.denied_by,
                exempt: assessment.exempt,
            };
            let is_listed = matches!(observed.outcome, Outcome::Open { .. });
            flows.push((flow, is_listed.then(|| time.saturating_sub(observed.idle))));
        }
        let namespace = |address| index.pod_at(address).map(|pod| pod.name.namespace.clone());
        let lost = batch.lost.into_iter();
        let lost =
            lost.map(|(ends, count)| (ends.map(|ends| ends.map(namespace)).unwrap_or_default(), count));
        self.store.send(Message::Add {
            flows,
            lost: lost.collect(),
            time,
            in_flight: batch.in_flight,
        });
        self.ask_for_finished_pods();
    }

    fn send_names(&self, named: Vec<Naming>) {
        for (address, end, owned) in named {
            self.store.send(Message::Name { address, end, owned });
        }
    }

    fn ask_for_finished_pods(&mut self) {
        if let Some(to_read) = &self.pods_to_read {
            for pod in self.names.take_pods_to_read() {
                _ = to_read.try_send(pod);
            }
        }
    }
}
