//! What passes between the policy controller and a back end, which runs as a task of its own.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fairlead_model::mode::Mode;
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::pod::NewSandbox;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Ports;
use fairlead_model::report::{PodReport, RulesUnavailable};
use fairlead_model::{ObjectName, Uid};
use fairlead_runtime::RoleContext;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use crate::FlowBatch;

/// Everything that a back end is started with. The back end runs until `channels.requests` is closed.
pub struct Context {
    pub config: Config,
    pub restored: Option<RestoredPlan>,
    pub channels: Channels,
    pub role: RoleContext,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub allow_to_node: Ports,
    /// A back end with costly writes batches peer updates for this long.
    pub peer_coalesce: Duration,
    pub resync: Duration,
    /// An address from a DNS answer is allowed for this long past its TTL.
    pub dns_grace: Duration,
}

/// The plan of an earlier run, from the checkpoint.
#[derive(Clone, Debug)]
pub struct RestoredPlan {
    pub plan: NodePlan,
    /// No later plan was ever written, so rules that differ from this one have drifted.
    pub is_latest: bool,
    /// This version wrote the plan, with the same settings. Otherwise, rules may differ without any drift.
    pub is_written_alike: bool,
}

pub enum Request {
    /// The first update is a whole plan.
    Update(PlanUpdate),
    Confirm(Confirmation),
    ConfirmEndpoint(EndpointConfirmation),
    InitialRules(InitialRulesRequest),
    /// Gives the namespaces whose label asks for their allowed flows to be recorded.
    Record(BTreeSet<Arc<str>>),
}

/// A confirmation is answered once all earlier requests are in force, or dropped if that cannot be promised. Where a
/// pod has no endpoint yet, it is answered once the back end's plan holds them. It need not wait for a large change
/// that concerns no new sandbox, or only others than those at its addresses.
pub struct Confirmation {
    /// These IP addresses were just given to a new sandbox, which must not inherit their connections.
    pub fresh_addresses: Vec<IpAddr>,
    pub reply: oneshot::Sender<()>,
}

/// Where rules are written to each endpoint, this is answered once a bound sandbox's endpoints have theirs.
#[derive(Debug)]
pub struct EndpointConfirmation {
    pub sandbox: NewSandbox,
    pub reply: oneshot::Sender<Result<(), RulesUnavailable>>,
}

/// Asks for the rules with which another program is to create a pod's endpoint. They are opaque here.
pub struct InitialRulesRequest {
    pub pod: Uid,
    pub reply: oneshot::Sender<Result<Vec<Value>, RulesUnavailable>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The revision of the last update that the back end has acted on.
    pub revision: u64,
    /// Why the back end is not ready. The text completes the words "waiting for".
    pub waiting_for: Option<String>,
    pub pod_reports: Vec<PodReport>,
    /// Whether Azure NPM's rules isolate some pod, where only the back end can see that.
    pub npm_isolates: bool,
}

pub enum Event {
    /// A pod's endpoint was created without its initial rules, and was open until the back end found it.
    StartedUnprotected {
        uid: Uid,
        pod: ObjectName,
        endpoint: String,
    },
    Denied(Denial),
    /// A pod sent a packet from an address that is not its own.
    Spoofed(Denial),
    Flows(FlowBatch),
    /// Says whether flows are captured, or why not. It is sent whenever that changes.
    Capture(Result<(), String>),
}

/// A packet that policy denied, or in an audit would have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub direction: Direction,
    pub mode: Mode,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The name by which the source looked the destination up, if the back end saw that answer.
    pub destination_name: Option<String>,
    /// The destination port and protocol, such as `80/tcp`.
    pub port: String,
    /// The host link of the pod whose rules denied the packet, if that is known.
    pub link: Option<u32>,
}

/// The back end's ends of its channels to the controller.
pub struct Channels {
    /// The requests of one batch must be acted on together.
    pub requests: mpsc::UnboundedReceiver<Vec<Request>>,
    pub status: watch::Sender<Status>,
    /// The back end limits the rate of these.
    pub events: mpsc::UnboundedSender<Event>,
}

impl Channels {
    /// This limit keeps a flood of requests from stopping a back end from acting on them.
    pub const MAX_BATCH: usize = 1024;

    pub fn publish(&self, status: Status) {
        self.status
            .send_if_modified(|last| std::mem::replace(last, status) != *last);
    }
}
