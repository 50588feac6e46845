//! What other parts of the agent see of the policy role, and ask of it.

use std::sync::Arc;

use fairlead_model::pod::{Binding, Pod};
use tokio::sync::{mpsc, oneshot, watch};

use crate::inputs::LateCluster;

pub(super) type BindingList = (Vec<Binding>, oneshot::Sender<()>);

#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "the CNI plugin is for Linux"))]
#[derive(Clone)]
pub(crate) struct PolicyHandle {
    /// `None` until listed. Pods on the host's network and finished ones are included.
    pub local_pods: watch::Receiver<Option<Arc<[Pod]>>>,
    /// A complete, live plan is in the kernel, and nothing bypasses it.
    pub in_force: watch::Receiver<bool>,
    /// That, and the mode is `enforce`.
    pub enforcing: watch::Receiver<bool>,
    pub cluster: Option<LateCluster>,
    pub(super) bindings: mpsc::UnboundedSender<BindingList>,
}

#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "the CNI plugin is for Linux"))]
impl PolicyHandle {
    /// Replaces all bindings. The reply comes once a live plan with them is in the kernel, and the
    /// flows of each newly bound address are forgotten. The first list is the saved one, so nothing
    /// in it is new; it must be given before the source starts.
    pub fn set_bindings(&self, all: Vec<Binding>) -> oneshot::Receiver<()> {
        let (reply, in_force) = oneshot::channel();
        _ = self.bindings.send((all, reply));
        in_force
    }
}
