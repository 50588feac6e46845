//! The requests that the sandbox record sends to the policy controller.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::Uid;
use fairlead_model::pod::{Binding, NewSandbox};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

/// The controller reads all that waits here before it computes its first plan.
pub type Feed = mpsc::UnboundedReceiver<Request>;

pub enum Request {
    /// The reply comes once a live plan with these bindings is in the dataplane.
    Bind {
        /// The complete list. `None` leaves the bindings as they are.
        bindings: Option<Vec<Binding>>,
        /// These have just gone to a new sandbox, so the connections of their last owner must be forgotten.
        fresh_addresses: Vec<IpAddr>,
        reply: oneshot::Sender<()>,
    },
    /// The complete list of the pods that may be running at an address that nothing has reported.
    Unidentified(BTreeSet<Uid>),
    /// This follows a confirmed `Bind`, on Windows. The reply comes once HNS shows the ACLs on the sandbox's endpoints.
    ConfirmEndpoint {
        sandbox: NewSandbox,
        reply: oneshot::Sender<Result<(), RulesUnavailable>>,
    },
    /// Asks for the endpoint policies with which Azure CNI is to create a bound pod's endpoint. Only Windows
    /// has any, and only for a pod that is isolated and enforced.
    InitialRules {
        pod: Uid,
        reply: oneshot::Sender<Result<Vec<Value>, RulesUnavailable>>,
    },
}

pub use fairlead_model::report::RulesUnavailable;
