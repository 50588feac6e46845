//! Binds the sandboxes that the CNI plugin let start without the agent.

use std::sync::Arc;

use fairlead_model::pod::Liveness;
use fairlead_model::{ObjectName, Uid};

use super::Flows;
use crate::liveness::link_check;
use crate::metrics::EndReason;
use crate::pod::{find_pod, snapshot};
use crate::{Attachment, Sandbox, Sandboxes};

/// An ADD whose pod is running without a binding.
pub struct MissedAdd {
    pub attachment: Attachment,
    pub pod: ObjectName,
    pub uid: Option<Uid>,
    pub sandbox: Sandbox,
}

impl Sandboxes {
    /// Returns the attachments that are now bound, or gone. The others wait for their Pod, though their addresses
    /// leave their last owners at once. `list` is called under the lock, so that it never undoes a later ADD or DEL.
    pub fn attach_missed(&self, list: impl FnOnce() -> Vec<MissedAdd>) -> Vec<Attachment> {
        let mut settled = Vec::new();
        // The connections of these addresses are by now the running pods' own.
        self.update_with(Flows::Keep, |record| {
            let pods = self.pods();
            for MissedAdd {
                attachment,
                pod,
                uid,
                mut sandbox,
            } in list()
            {
                if sandbox.host.liveness(link_check()) == Liveness::Gone {
                    settled.push(attachment);
                    continue;
                }
                let superseded = record.supersede(&attachment, &sandbox.addresses);
                self.0.metrics.ended(EndReason::Superseded, superseded);
                if let Some(found) = find_pod(&pods, &pod, uid.as_ref()) {
                    sandbox.pod = Some(Arc::new(snapshot(found)));
                    record.attach(attachment.clone(), sandbox);
                    settled.push(attachment);
                }
            }
        });
        settled
    }
}
