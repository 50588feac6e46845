//! A back end's word on a pod whose rules are not as planned.

use crate::{ObjectName, Uid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodReport {
    pub uid: Uid,
    pub pod: ObjectName,
    pub fault: PodFault,
    pub message: String,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodFault {
    /// It should be isolated, and is not known to be.
    Unenforced,
    /// It is isolated, without some Allows that the node will not take.
    Rejected,
    /// Its rules may be out of date.
    Stale,
    /// Another program's rule lets traffic past ours.
    Outranked,
}

/// What the rules that a node really holds say to one end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstalledVerdict {
    /// `None` if it cannot be told.
    pub allowed: Option<bool>,
    /// The deciding rule, or the reason.
    pub by: String,
}

/// Why a new pod cannot be given its first rules. The text reaches the pod's Events.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RulesUnavailable(pub String);
