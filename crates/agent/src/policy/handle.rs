//! What other parts of the agent see of the policy role, and ask of it.

use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::pod::{Binding, Pod};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use super::backend::BirthRequest;
use super::{Binder, Evidence};
use crate::inputs::LateCluster;
use crate::status::RoleStatus;

pub(super) type BindingList = (Option<(Binder, Vec<Binding>)>, oneshot::Sender<()>);

#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "the CNI plugin is for Linux"))]
#[derive(Clone)]
pub(crate) struct PolicyHandle {
    /// `None` until listed. Pods on the host's network and finished ones are included.
    pub local_pods: watch::Receiver<Option<Arc<[Pod]>>>,
    /// A complete, live plan is in the kernel, and nothing bypasses it.
    pub in_force: watch::Receiver<bool>,
    /// That, and the mode is `enforce`.
    pub enforcing: watch::Receiver<bool>,
    /// The node is left to Azure NPM.
    pub standing_by: watch::Receiver<bool>,
    /// For the role to learn of NPM's rules where its back end cannot see them.
    pub npm_evidence: watch::Sender<Evidence>,
    pub cluster: Option<LateCluster>,
    pub(super) status: RoleStatus,
    pub(super) modes: watch::Receiver<Modes>,
    pub(super) bindings: mpsc::UnboundedSender<BindingList>,
    pub(super) births: mpsc::UnboundedSender<BirthRequest>,
}

impl PolicyHandle {
    /// If not, no pod there may fail to start for want of its rules.
    pub fn enforces(&self, namespace: &str) -> bool {
        self.modes.borrow().of_namespace(namespace) == Mode::Enforce
    }

    /// Adds to a failure what the role waits for, and why.
    pub fn explain(&self, failure: &str) -> String {
        self.status.explain(failure)
    }

    /// Replaces all of a binder's bindings. The reply comes once a live plan with them is in the kernel, and the
    /// flows of each newly bound address are forgotten. The first list is the saved one, so nothing
    /// in it is new; it must be given before the source starts.
    pub fn set_bindings(&self, binder: Binder, all: Vec<Binding>) -> oneshot::Receiver<()> {
        self.order(Some((binder, all)))
    }

    /// The same reply, for the bindings as they are.
    pub fn confirm(&self) -> oneshot::Receiver<()> {
        self.order(None)
    }

    fn order(&self, list: Option<(Binder, Vec<Binding>)>) -> oneshot::Receiver<()> {
        let (reply, in_force) = oneshot::channel();
        _ = self.bindings.send((list, reply));
        in_force
    }

    /// The HNS ACL settings for a pod whose binding is confirmed, to be handed to Azure CNI. There are
    /// none on Linux, nor for a pod that is not isolated or not enforced. An error names the cause.
    pub fn acls_at_birth(&self, pod: Uid) -> oneshot::Receiver<Result<Vec<Value>, String>> {
        let (reply, acls) = oneshot::channel();
        if cfg!(windows) {
            _ = self.births.send(BirthRequest { pod, reply });
        } else {
            _ = reply.send(Ok(Vec::new()));
        }
        acls
    }
}
