//! One agent's record as it gives and saves it, and the queries that narrow it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{End, Flow, Timestamp, Verdict};

/// On the agent's query port, a GET of [`Query::to_path`] gives an [`Answer`].
pub const FLOWS_ROUTE: &str = "/v1/flows";
pub const NOT_ON_WINDOWS: &str =
    "Windows nodes record nothing, so their flows show only as the Linux end saw them";

#[derive(Debug, thiserror::Error)]
#[error("{0:?} has an invalid value")]
pub struct InvalidQuery(String);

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
        self.keeps([&flow.from, &flow.to], flow.verdict, flow.last_seen)
    }

    pub(crate) fn keeps(&self, ends: [&End; 2], verdict: Verdict, last_seen: Timestamp) -> bool {
        let has_end_in = |name| ends.iter().any(|end| end.namespace() == Some(name));
        self.namespace.as_deref().is_none_or(has_end_in)
            && (!self.denied || verdict != Verdict::Allowed)
            && self.since.is_none_or(|since| last_seen >= since)
    }

    /// The namespace must be a valid name, which needs no escaping.
    pub fn to_path(&self) -> String {
        let namespace = self.namespace.iter().map(|name| format!("&namespace={name}"));
        let since = self.since.iter().map(|since| format!("&since={}", since.0));
        format!(
            "{FLOWS_ROUTE}?denied={}{}",
            self.denied,
            String::from_iter(namespace.chain(since))
        )
    }

    /// Reads the part of a path behind the `?`. Unknown parameters are a later version's, and are ignored.
    pub fn parse(parameters: &str) -> Result<Self, InvalidQuery> {
        let mut query = Self::default();
        for (key, value) in parameters.split('&').filter_map(|pair| pair.split_once('=')) {
            let invalid = || InvalidQuery(key.into());
            match key {
                "namespace" => query.namespace = Some(value.into()),
                "denied" => query.denied = value.parse().map_err(|_| invalid())?,
                "since" => query.since = Some(Timestamp(value.parse().map_err(|_| invalid())?)),
                _ => {}
            }
        }
        Ok(query)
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
        if query.namespace.is_some() {
            self.losses.values_mut().for_each(|loss| loss.repeated = 0);
        }
        self
    }

    pub fn lost(&self) -> u64 {
        self.losses
            .values()
            .map(|loss| loss.count.saturating_sub(loss.repeated))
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Period {
    pub from: Timestamp,
    pub until: Timestamp,
}

/// Connections that the record lacks, because it or the kernel's buffer was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub count: u64,
    /// In an [`Answer`], this many of them also count in the namespace of their other end.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub repeated: u64,
    pub last_lost: Timestamp,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}
