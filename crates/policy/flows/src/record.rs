//! The merged record of several nodes, as `fairlead flows -o json` prints it and `--flows` reads it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Answer, Coverage, Flow, Loss, Outage, Query, Timestamp};

/// Only `flows` is required, so that other tools can write one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub flows: Vec<Flow>,
    /// The number of connections that the record lacks.
    #[serde(default)]
    pub lost: u64,
    /// The same by namespace. The empty name has the losses that may be any namespace's.
    #[serde(default)]
    pub losses: BTreeMap<String, Loss>,
    /// When any node recorded each namespace's allowed flows. `None` if the writer does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recorded: Option<BTreeMap<String, Coverage>>,
    #[serde(default)]
    pub filter: Filter,
    /// Every node that was meant to answer.
    #[serde(default)]
    pub nodes: Vec<NodeState>,
    /// It was saved node by node, so the cluster may have others than `nodes`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

impl Record {
    pub fn of_node(answer: Answer, query: Query) -> Self {
        let mut answer = answer.filtered(&query);
        let lost = answer.lost();
        answer.losses.values_mut().for_each(|loss| loss.repeated = 0);
        Self {
            lost,
            flows: answer.flows,
            losses: answer.losses,
            recorded: Some(answer.recorded),
            filter: Filter::from(&query),
            nodes: vec![NodeState {
                name: answer.node,
                os: answer.os,
                not_recording: answer.not_recording,
                ..NodeState::default()
            }],
            partial: true,
        }
    }

    /// Keeps the flows that the query asks for. Returns `None` if the record was saved for another namespace.
    pub fn filtered(mut self, query: &Query) -> Option<Self> {
        if let Some(asked) = &query.namespace
            && self.filter.namespace.get_or_insert_with(|| asked.clone()) != asked
        {
            return None;
        }
        self.filter.denied |= query.denied;
        self.filter.since = self.filter.since.max(query.since);
        self.flows.retain(|flow| query.matches(flow));
        Some(self)
    }
}

/// The options that kept flows out of a [`Record`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub namespace: Option<String>,
    pub denied: bool,
    pub since: Option<Timestamp>,
}

impl From<&Query> for Filter {
    fn from(query: &Query) -> Self {
        Self {
            namespace: query.namespace.clone(),
            denied: query.denied,
            since: query.since,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeState {
    pub name: String,
    /// `linux` or `windows`.
    pub os: String,
    /// Why the node did not answer.
    pub error: Option<String>,
    /// Why it records nothing now.
    pub not_recording: Option<String>,
    /// When its Node was created. If that is unknown, it is taken to have joined when it began to record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outages: Vec<Outage>,
}

impl NodeState {
    pub fn is_windows(&self) -> bool {
        self.os == "windows"
    }
}
