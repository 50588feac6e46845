//! What a back end reports about a pod's rules.

use crate::{ObjectName, Uid};

/// A pod whose rules are not as planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodReport {
    pub uid: Uid,
    pub pod: ObjectName,
    pub fault: PodFault,
    pub message: String,
}

/// The variants are ordered with the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodFault {
    /// The pod should be isolated, and is not known to be.
    Unenforced,
    /// The dataplane refused some rules. They fail closed, so the pod is denied more than its policies say.
    Rejected,
    /// The pod's rules may be out of date.
    Stale,
    /// Another program's rule lets traffic past ours.
    Outranked,
}

/// The verdict of a node's installed rules on one end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstalledVerdict {
    /// It is `None` if the installed rules do not show the answer.
    pub allowed: Option<bool>,
    /// The deciding rule, or the reason.
    pub by: String,
}

/// Why a new pod cannot be given its initial rules. The text reaches the pod's Events.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RulesUnavailable(pub String);
