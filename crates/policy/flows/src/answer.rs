//! One agent's record as it gives and saves it, and the queries that narrow it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Flow, Timestamp, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query {
    /// Keeps the flows with an end in this namespace.
    pub namespace: Option<String>,
    /// Keeps the flows that were denied, or would have been.
    pub denied: bool,
    /// Keeps the flows last seen at this time or later. Their counts stay whole.
    pub since: Option<Timestamp>,
}

impl Query {
    pub fn matches(&self, flow: &Flow) -> bool {
        let has_end_in = |name| {
            [&flow.from, &flow.to]
                .iter()
                .any(|end| end.namespace() == Some(name))
        };
        self.namespace.as_deref().is_none_or(has_end_in)
            && (!self.denied || flow.verdict != Verdict::Allowed)
            && self.since.is_none_or(|since| flow.last_seen >= since)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub node: String,
    /// `linux` or `windows`.
    pub os: String,
    /// The node's clock when it answered, or when it saved the record that was read from its disk.
    pub time: Timestamp,
    /// Why the node records nothing now. The flows that it recorded earlier are still given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_recording: Option<String>,
    /// When each namespace's allowed flows were recorded, whether or not it had pods on the node.
    #[serde(default)]
    pub recorded: BTreeMap<String, Coverage>,
    /// By the namespace of each end. The empty name has the losses that may be any namespace's.
    #[serde(default)]
    pub losses: BTreeMap<String, Loss>,
    pub flows: Vec<Flow>,
}

impl Answer {
    /// Keeps the flows that the query asks for, and the periods and losses that bear on them.
    #[must_use]
    pub fn filtered(mut self, query: &Query) -> Self {
        let is_asked =
            |name: &str| name.is_empty() || query.namespace.as_deref().is_none_or(|asked| asked == name);
        let is_recent = |loss: &Loss| query.since.is_none_or(|since| loss.last_lost >= since);
        self.flows.retain(|flow| query.matches(flow));
        self.recorded.retain(|name, _| is_asked(name));
        self.losses.retain(|name, loss| is_asked(name) && is_recent(loss));
        self
    }

    pub fn lost(&self) -> u64 {
        self.losses
            .values()
            .map(|loss| loss.count)
            .fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// Oldest first. Between two periods the label was off, or no agent was recording.
    pub periods: Vec<Period>,
    /// The last period has not ended.
    pub ongoing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub from: Timestamp,
    pub until: Timestamp,
}

/// Connections that the record lacks, because it or the kernel's buffer was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub count: u64,
    pub last_lost: Timestamp,
}
