//! The calls that the stand-in serves, and what it logs of each.

use serde::{Deserialize, Serialize};

use crate::error::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    Endpoint,
    Network,
    Namespace,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    Enumerate,
    Open,
    Query,
    Modify,
    Close,
    Create,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub verb: Verb,
    pub object: Object,
    /// The object's GUID, in lower case. An enumeration has none, nor has a call on a bad handle.
    /// The creation of an endpoint has its network's.
    pub id: Option<String>,
    /// The query, the modify request or the new object, as it was sent.
    pub input: String,
}

impl Call {
    pub fn is(&self, verb: Verb, id: &str) -> bool {
        self.verb == verb && self.id.as_deref() == Some(id)
    }
}

/// A call that has returned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    pub call: Call,
    pub failure: Option<Failure>,
    /// How many handles the calling process held afterwards.
    pub open_handles: usize,
}
