//! What the CNI server and the ipam role ask of the policy role.

use std::sync::{Arc, Mutex, PoisonError};

use fairlead_k8s::cluster::LateCluster;
use fairlead_model::Uid;
use fairlead_model::mode::{Mode, PolicyState};
use fairlead_model::pod::Binding;
use fairlead_runtime::status::RoleStatus;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use crate::LocalPods;
pub use crate::binders::Binder;
use crate::binders::Binders;
use crate::feed::{Feed, Request, RulesUnavailable};

#[derive(Clone)]
pub struct PolicyClient {
    pub local_pods: LocalPods,
    pub cluster: Option<LateCluster>,
    pub state: watch::Receiver<PolicyState>,
    status: RoleStatus,
    binders: Arc<Mutex<Binders>>,
    requests: mpsc::UnboundedSender<Request>,
}

impl PolicyClient {
    pub fn new(
        local_pods: LocalPods,
        cluster: Option<LateCluster>,
        state: watch::Receiver<PolicyState>,
        status: RoleStatus,
    ) -> (Self, Feed) {
        let (requests, feed) = mpsc::unbounded_channel();
        (
            Self {
                local_pods,
                cluster,
                state,
                status,
                binders: Arc::default(),
                requests,
            },
            feed,
        )
    }

    /// If not, no pod there may fail to start for want of its rules.
    pub fn enforces(&self, namespace: &str) -> bool {
        self.state.borrow().modes.of_namespace(namespace) == Mode::Enforce
    }

    /// Adds to a failure what the role waits for, and why.
    pub fn explain(&self, failure: &str) -> String {
        self.status.explain(failure)
    }

    /// Replaces all of a binder's bindings. The first list is the saved one, so nothing in it is new.
    pub fn set_bindings(&self, binder: Binder, all: Vec<Binding>) -> oneshot::Receiver<()> {
        let (reply, in_force) = oneshot::channel();
        // The lock is held while sending, so that an older list never follows a newer one.
        let mut binders = self.binders.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh_addresses = binders.replace(binder, all);
        _ = self.requests.send(Request::Bind {
            bindings: Some(binders.merged()),
            fresh_addresses,
            reply,
        });
        in_force
    }

    /// The reply comes once the bindings, as they are, are in force.
    pub fn confirm(&self) -> oneshot::Receiver<()> {
        let (reply, in_force) = oneshot::channel();
        _ = self.requests.send(Request::Bind {
            bindings: None,
            fresh_addresses: Vec::new(),
            reply,
        });
        in_force
    }

    pub fn initial_rules(&self, pod: Uid) -> oneshot::Receiver<Result<Vec<Value>, RulesUnavailable>> {
        let (reply, rules) = oneshot::channel();
        if cfg!(windows) {
            _ = self.requests.send(Request::InitialRules { pod, reply });
        } else {
            _ = reply.send(Ok(Vec::new()));
        }
        rules
    }
}
