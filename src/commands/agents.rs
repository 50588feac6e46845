//! Asks every agent of a cluster, through the API server.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::ensure;
use fairlead_k8s::cluster::{AgentError, Agents, Cluster, Reply, Target};
use fairlead_k8s::decode::selector::is_dns_label;
use fairlead_policy_analysis::text::some_of;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc};

use super::input::ClusterArgs;
use crate::progress;

/// Each request in flight holds a connection to the API server, and one from there to a kubelet.
pub const MAX_IN_FLIGHT: usize = 64;

#[derive(clap::Args)]
pub struct AgentsArgs {
    /// The namespace that the chart is installed in [default: kube-system, or else the only one with agents]
    #[arg(long, value_name = "NAME", value_parser = namespace_name)]
    agent_namespace: Option<String>,

    /// How long each node may take to answer [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = super::agent::duration)]
    node_timeout: Option<Duration>,
}

pub struct Session {
    /// Requests run on its thread, so that decoding one answer does not make others time out.
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub agents: Agents,
    pub timeout: Duration,
}

impl AgentsArgs {
    pub fn is_given(&self) -> bool {
        self.agent_namespace.is_some() || self.node_timeout.is_some()
    }

    pub fn connect(&self, cluster: &ClusterArgs) -> anyhow::Result<Session> {
        let timeout = self.node_timeout.unwrap_or(Duration::from_secs(15));
        ensure!(!timeout.is_zero(), "--node-timeout must be above zero");
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        let cluster = runtime.block_on(Cluster::connect(&cluster.connection()))?;
        let agents = progress::during("Finding the agents".into(), || {
            runtime.block_on(cluster.find_agents(self.agent_namespace.as_deref()))
        })?;
        Ok(Session {
            runtime,
            cluster,
            agents,
            timeout,
        })
    }
}

impl Session {
    /// Gets `path` from each target, and passes on the replies as they arrive.
    pub fn ask(
        &self,
        targets: Vec<Target>,
        path: &str,
        mut take: impl FnMut(Target, Result<Reply, AgentError>),
    ) {
        let total = targets.len();
        let slots = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        let (replies, mut arrived) = mpsc::channel(1);
        for target in targets {
            let client = target.port.clone().map(|port| self.cluster.agent_client(port));
            let path = path.to_owned();
            let timeout = self.timeout;
            let slots = slots.clone();
            let replies = replies.clone();
            self.runtime.spawn(async move {
                let _slot = slots.acquire().await;
                let reply = async { client?.get(&path, timeout).await }.await;
                _ = replies.send((target, reply)).await;
            });
        }
        drop(replies);
        let done = AtomicUsize::new(0);
        let message = || format!("Asking the agents: {} of {total}", done.load(Ordering::Relaxed));
        progress::updating(message, || {
            while let Some((target, reply)) = arrived.blocking_recv() {
                take(target, reply);
                done.fetch_add(1, Ordering::Relaxed);
            }
        });
        assert_eq!(done.into_inner(), total, "a request ended without a result");
    }
}

/// An agent speaks only for the node that its pod is on.
pub fn check_node(target: &Target, claimed: &str) -> Result<(), AgentError> {
    if claimed == target.node {
        return Ok(());
    }
    Err(AgentError::Unreadable(format!(
        "it answered for the node {claimed}"
    )))
}

/// Turns pairs of a node and a message into a line for each message, which names all its nodes.
pub fn by_message<'a, M: Ord + Display>(pairs: impl IntoIterator<Item = (&'a str, M)>) -> Vec<String> {
    group(pairs, |nodes| nodes.join(", "))
}

/// The same, for a message that may hold for hundreds of nodes. It names a few, and counts the rest.
pub fn by_message_briefly<'a, M: Ord + Display>(
    pairs: impl IntoIterator<Item = (&'a str, M)>,
) -> Vec<String> {
    group(pairs, |nodes| some_of(nodes))
}

fn group<'a, M: Ord + Display>(
    pairs: impl IntoIterator<Item = (&'a str, M)>,
    list: fn(&[&str]) -> String,
) -> Vec<String> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (node, message) in pairs {
        nodes.entry(message).or_default().push(node);
    }
    let mut groups = Vec::from_iter(nodes);
    groups.sort_by_key(|(_, nodes)| nodes[0]);
    let line = |(message, nodes): (M, Vec<&str>)| format!("{}: {message}", list(&nodes));
    groups.into_iter().map(line).collect()
}

pub fn namespace_name(text: &str) -> Result<String, &'static str> {
    (is_dns_label(text).then(|| text.into())).ok_or("that is not the name of a namespace")
}
