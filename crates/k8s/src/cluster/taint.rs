//! Taking a start-up taint off our own Node.

use std::fmt;
use std::str::FromStr;

use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use super::object::Object;
use super::requests::NewestVersion;
use super::watcher::{Update, Watcher};
use super::{Cluster, ClusterError, resources};
use crate::decode::check_key;

/// Kubernetes and the cloud's controller set and clear these, for reasons of their own.
const RESERVED: [&str; 3] = [
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node-role.kubernetes.io/",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaintKey(String);

impl FromStr for TaintKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if RESERVED.iter().any(|prefix| text.starts_with(prefix)) {
            return Err("that taint is Kubernetes' own");
        }
        let key = check_key(text).map_err(|_| "give the taint's key alone, such as fairlead/not-ready")?;
        Ok(Self(key.into()))
    }
}

impl fmt::Display for TaintKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A patch that applies only to the resource version of the Node from which it was computed.
pub struct Removal(Value);

pub struct TaintWatch {
    nodes: Api<Object>,
    node: String,
    key: TaintKey,
    watcher: Watcher,
}

impl Cluster {
    pub fn watch_taint(&self, node: &str, key: &TaintKey) -> TaintWatch {
        let selection = resources::node(&self.client, Some(node)).selection;
        TaintWatch {
            nodes: selection.api(&self.client),
            node: node.into(),
            key: key.clone(),
            watcher: Watcher::new(selection, NewestVersion::default()),
        }
    }
}

impl TaintWatch {
    /// Waits for the Node's next version, which needs a removal if it has the taint.
    pub async fn next(&mut self) -> Option<Removal> {
        let mut listed = None;
        loop {
            // The main watch of the Node reports outages.
            let Update::Event(event) = self.watcher.next().await else {
                continue;
            };
            match event {
                Event::Init => listed = None,
                Event::InitApply(node) => listed = removal(&node, &self.key),
                Event::InitDone => return listed,
                Event::Apply(node) => return removal(&node, &self.key),
                Event::Delete(_) => return None,
            }
        }
    }

    /// `false` if the Node has changed meanwhile; the watch then brings its next version.
    pub async fn remove(&mut self, Removal(patch): &Removal) -> Result<bool, ClusterError> {
        let attempt = format!("cannot remove the taint {} from the Node {}", self.key, self.node);
        match self
            .nodes
            .patch(&self.node, &PatchParams::default(), &Patch::Merge(patch))
            .await
        {
            Ok(_) => Ok(true),
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
            Err(kube::Error::Api(status)) => {
                let hint = if status.is_forbidden() {
                    "; --remove-taint needs the right to patch nodes"
                } else {
                    ""
                };
                Err(ClusterError(format!(
                    "{attempt}: {}{hint}",
                    status.message.trim()
                )))
            }
            Err(error) => Err(ClusterError::new(attempt, &error)),
        }
    }
}

/// A patch replaces the whole list, so without the version it could undo another's change.
fn removal(node: &Object, TaintKey(key): &TaintKey) -> Option<Removal> {
    let node = node.trimmed().ok()?;
    let taints = node["spec"]["taints"].as_array()?;
    let others: Vec<_> = taints.iter().filter(|taint| taint["key"] != *key).collect();
    let version = node["metadata"]["resourceVersion"].as_str()?;
    (others.len() < taints.len())
        .then(|| Removal(json!({"metadata": {"resourceVersion": version}, "spec": {"taints": others}})))
}
