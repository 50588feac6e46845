//! `fairlead flows --follow`
//!
//! Each agent is polled over one forwarded stream that stays open, and a watch says when agents come and go.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use fairlead_k8s::cluster::{AgentError, Agents, Cluster, Target};
use fairlead_policy_flows::{Answer, Flow, Follower, NOT_ON_WINDOWS, Query};
use serde::Serialize;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::sleep;

use super::agents::{MAX_IN_FLIGHT, Session, by_message, by_message_briefly};
use super::cluster_flows;
use super::flows::describe;
use crate::output;
use crate::text::{count, plain};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Each retry is a call to the API server. A change to the agent's pod ends the wait.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(30);

enum Event {
    Flows(String, Vec<Flow>),
    /// It is sent for a node's first poll, and whenever it starts or stops answering.
    Health(String, Option<AgentError>),
    Warning(String),
}

#[derive(Serialize)]
struct Line<'a> {
    node: &'a str,
    #[serde(flatten)]
    flow: &'a Flow,
}

/// What the tasks of all nodes share.
struct Poller {
    cluster: Cluster,
    filter: Query,
    timeout: Duration,
    started: Instant,
    backlog: Duration,
    /// It bounds the streams that are being opened.
    slots: Semaphore,
    events: mpsc::UnboundedSender<Event>,
}

/// Prints the flows of the last `backlog`, and then new ones until standard output is closed.
pub fn run(session: &Session, filter: Query, backlog: Duration, is_json: bool) -> anyhow::Result<()> {
    let (windows, linux): (Vec<_>, Vec<_>) =
        (session.agents.all().into_iter()).partition(cluster_flows::is_windows);
    let windows = by_message_briefly(windows.iter().map(|target| (&*target.node, NOT_ON_WINDOWS)));
    windows.iter().for_each(output::warning);
    let mut first_poll = FirstPoll(linux.into_iter().map(|target| (target.node, None)).collect());
    if first_poll.0.is_empty() {
        bail!("the cluster has no Linux node");
    }

    let (events, mut arrived) = mpsc::unbounded_channel();
    let poller = Arc::new(Poller {
        cluster: session.cluster.clone(),
        filter,
        timeout: session.timeout,
        started: Instant::now(),
        backlog,
        slots: Semaphore::new(MAX_IN_FLIGHT),
        events,
    });
    session
        .runtime
        .spawn(poller.follow_cluster(session.agents.clone()));
    while let Some(event) = arrived.blocking_recv() {
        match event {
            Event::Flows(node, flows) => match print(&node, &flows, is_json) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                result => result.context("cannot write to standard output")?,
            },
            Event::Health(node, error) if first_poll.0.contains_key(&node) => {
                first_poll.record(node, error)?
            }
            Event::Health(node, Some(error)) => output::warning(format!("no answer from {node}: {error}")),
            Event::Health(node, None) => note(&format!("Following {node}")),
            Event::Warning(message) => output::warning(message),
        }
    }
    Ok(())
}

/// Holds each node's outcome until all have one, so that hundreds of nodes take a few lines.
struct FirstPoll(BTreeMap<String, Option<Option<AgentError>>>);

impl FirstPoll {
    fn record(&mut self, node: String, error: Option<AgentError>) -> anyhow::Result<()> {
        self.0.insert(node, Some(error));
        if self.0.values().any(Option::is_none) {
            return Ok(());
        }
        let outcomes = std::mem::take(&mut self.0);
        let errors = outcomes
            .iter()
            .filter_map(|(node, outcome)| Some((&**node, outcome.as_ref()?.as_ref()?)));
        for line in by_message(errors.clone().map(|(node, error)| (node, error.to_string()))) {
            output::warning(format!("no answer from {line}"));
        }
        let answered = outcomes.len() - errors.clone().count();
        // Waiting mends any other cause.
        if answered == 0
            && errors
                .into_iter()
                .any(|(_, error)| matches!(error, AgentError::Forbidden(_)))
        {
            bail!("no Linux node answered");
        }
        note(&format!(
            "Following {answered} of {}",
            count(outcomes.len(), "Linux node")
        ));
        Ok(())
    }
}

impl Poller {
    async fn follow_cluster(self: Arc<Self>, agents: Agents) {
        let mut nodes = BTreeMap::<String, watch::Sender<Target>>::new();
        let mut update = |agents: &Agents| {
            let linux = agents
                .with_policy_role()
                .into_iter()
                .filter(|target| !cluster_flows::is_windows(target));
            let targets = BTreeMap::from_iter(linux.map(|target| (target.node.clone(), target)));
            nodes.retain(|node, _| targets.contains_key(node));
            for (node, target) in targets {
                let current = nodes.entry(node).or_insert_with(|| {
                    let (sender, receiver) = watch::channel(target.clone());
                    tokio::spawn(self.clone().follow_node(receiver));
                    sender
                });
                if *current.borrow() != target {
                    current.send_replace(target);
                }
            }
        };
        update(&agents);
        let mut is_failing = false;
        let report = |outcome: Result<&Agents, _>| {
            match &outcome {
                Ok(agents) => update(agents),
                Err(_) if is_failing => {}
                Err(error) => self.send(Event::Warning(format!("{error}; new agents may be missed"))),
            }
            is_failing = outcome.is_err();
        };
        self.cluster.watch_agents(agents, report).await;
    }

    /// It ends when the node leaves the cluster.
    async fn follow_node(self: Arc<Self>, mut targets: watch::Receiver<Target>) {
        let mut node = NodeFeed::default();
        loop {
            let target = targets.borrow_and_update().clone();
            tokio::select! {
                () = self.poll(&target, &mut node) => {}
                changed = targets.changed() => if changed.is_err() {
                    let gone = AgentError::Failed("the node has left the cluster".into());
                    return self.send(Event::Health(target.node, Some(gone)));
                }
            }
        }
    }

    async fn poll(&self, target: &Target, node: &mut NodeFeed) {
        let mut client = target.port.clone().map(|port| self.cluster.agent_client(port));
        let mut retry_interval = POLL_INTERVAL;
        loop {
            let path = node.follower.query(&self.filter).to_path();
            let reply = match &mut client {
                Ok(client) => {
                    // Nodes that are down must not hold up those whose streams are open.
                    let _slot = match node.health {
                        Some(None) => None,
                        _ => self.slots.acquire().await.ok(),
                    };
                    client.get(&path, self.timeout).await
                }
                Err(error) => Err(error.clone()),
            };
            let answer = cluster_flows::decode(target, reply);
            let error = answer.as_ref().err().cloned();
            if node.health.as_ref().map(Option::is_some) != Some(error.is_some()) {
                self.send(Event::Health(target.node.clone(), error.clone()));
            }
            node.health = Some(error);
            let Ok(answer) = answer else {
                sleep(retry_interval).await;
                retry_interval = MAX_RETRY_INTERVAL.min(retry_interval * 2);
                continue;
            };
            self.report(answer, node);
            retry_interval = POLL_INTERVAL;
            sleep(POLL_INTERVAL).await;
        }
    }

    fn report(&self, answer: Answer, node: &mut NodeFeed) {
        let name = answer.node.clone();
        if node.not_recording != answer.not_recording {
            node.not_recording.clone_from(&answer.not_recording);
            self.send(match &answer.not_recording {
                Some(reason) => Event::Warning(format!("not recording on {name}: {reason}")),
                None => Event::Health(name.clone(), None),
            });
        }
        // A node that answers late has what it saw since the command started.
        let backlog = self.backlog.saturating_add(self.started.elapsed());
        let last_lost = answer.losses.values().map(|loss| loss.last_lost).max();
        let is_losing = last_lost.is_some_and(|time| answer.time.since(time) <= backlog);
        if is_losing && !node.is_losing {
            self.send(Event::Warning(format!(
                "{name} has lost connections, so flows may be missing"
            )));
        }
        node.is_losing = is_losing;
        let flows = node.follower.advance(answer, backlog);
        if !flows.is_empty() {
            self.send(Event::Flows(name, flows));
        }
    }

    fn send(&self, event: Event) {
        _ = self.events.send(event);
    }
}

/// What is known of one node. It outlasts the node's agent.
#[derive(Default)]
struct NodeFeed {
    follower: Follower,
    /// The error of the last poll, once there has been one.
    health: Option<Option<AgentError>>,
    not_recording: Option<String>,
    is_losing: bool,
}

fn print(node: &str, flows: &[Flow], is_json: bool) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    for flow in flows {
        let line = if is_json {
            serde_json::to_string(&Line { node, flow })?
        } else {
            let cause = flow
                .denied_by
                .as_ref()
                .map(|cause| format!("  by {}", describe(cause)));
            plain(format_args!(
                "{}  {:10}  {} -> {}  {}  x{}  on {node}{}",
                flow.last_seen,
                flow.verdict.name(),
                flow.from,
                flow.to,
                flow.port,
                flow.count,
                cause.unwrap_or_default()
            ))
        };
        writeln!(stdout, "{line}")?;
    }
    Ok(())
}

fn note(message: &str) {
    _ = writeln!(io::stderr(), "{}", plain(message));
}
