//! Finds the chart's agent on each node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::pin::pin;
use std::time::SystemTime;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, PartialObjectMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};

use super::list::describe;
use super::port_forward::{AgentError, QueryPort};
use super::{Cluster, ClusterError, resources};

const SELECTOR: &str = "app.kubernetes.io/name=fairlead";
const RELEASE_LABEL: &str = "app.kubernetes.io/instance";
const OS_LABEL: &str = "kubernetes.io/os";
const USUAL_NAMESPACE: &str = "kube-system";

/// The nodes of a cluster, and the agents of one namespace.
#[derive(Clone)]
pub struct Agents {
    namespace: String,
    nodes: BTreeMap<String, NodeFacts>,
    pods: BTreeMap<String, AgentPod>,
}

/// One agent, or a node that has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub node: String,
    pub os: String,
    /// When the Node was created.
    pub created: Option<SystemTime>,
    pub pod: Option<String>,
    pub port: Result<QueryPort, AgentError>,
}

#[derive(Clone)]
struct NodeFacts {
    os: String,
    created: Option<SystemTime>,
}

#[derive(Clone)]
struct AgentPod {
    namespace: String,
    name: String,
    node: String,
    release: Option<String>,
    has_policy_role: bool,
    port: Result<u16, AgentError>,
}

impl Cluster {
    /// Looks in `namespace`, or else in kube-system, or else in the only namespace that has agents.
    ///
    /// Agents of two namespaces are never mixed, since a tenant could add to the answers.
    pub async fn find_agents(&self, namespace: Option<&str>) -> Result<Agents, ClusterError> {
        let mut pods = self.agent_pods(Some(namespace.unwrap_or(USUAL_NAMESPACE))).await;
        if namespace.is_none() && pods.as_ref().is_ok_and(Vec::is_empty) {
            pods = self.agent_pods(None).await;
        }
        let pods = pods.map_err(|error| list_error("pods", &error))?;
        let namespaces = Vec::from_iter(BTreeSet::from_iter(pods.iter().map(|pod| pod.namespace.clone())));
        let namespace = match &namespaces[..] {
            [only] => only.clone(),
            [] => {
                let place = namespace.map_or("this cluster".into(), |name| format!("the namespace {name}"));
                return Err(ClusterError(format!(
                    "{place} has no agent: no hostNetwork pod with the label {SELECTOR} runs one; \
                     install the Helm chart, or check --context and --agent-namespace"
                )));
            }
            several => {
                return Err(ClusterError(format!(
                    "the namespaces {} all have agents; name the one to trust with --agent-namespace",
                    several.join(", ")
                )));
            }
        };
        let nodes = Api::<Node>::all(self.client.clone());
        let nodes = nodes.list_metadata(&ListParams::default()).await;
        let nodes = nodes.map_err(|error| list_error("nodes", &error))?;
        Ok(Agents {
            namespace,
            nodes: nodes
                .iter()
                .map(|node| (node.name_any(), NodeFacts::of(node)))
                .collect(),
            pods: pods.into_iter().map(|pod| (pod.name.clone(), pod)).collect(),
        })
    }

    /// Keeps `agents` current, and reports each change or failure. It runs until it is dropped.
    pub async fn watch_agents(
        &self,
        mut agents: Agents,
        mut report: impl FnMut(Result<&Agents, ClusterError>),
    ) {
        enum Update {
            Node(Box<Event<PartialObjectMeta<Node>>>),
            Pod(Box<Event<Pod>>),
        }
        let nodes = watcher(Api::all(self.client.clone()), watcher::Config::default());
        let pods = Api::namespaced(self.client.clone(), &agents.namespace);
        let pods = watcher(pods, watcher::Config::default().labels(SELECTOR));
        let mut updates = pin!(stream::select(
            (nodes.default_backoff()).map(|event| event.map(|event| Update::Node(event.into()))),
            (pods.default_backoff()).map(|event| event.map(|event| Update::Pod(event.into()))),
        ));
        let mut listed_nodes = BTreeMap::new();
        let mut listed_pods = BTreeMap::new();
        while let Some(update) = updates.next().await {
            let is_visible = match update {
                Ok(Update::Node(event)) => apply(*event, &mut agents.nodes, &mut listed_nodes, |node| {
                    Some(NodeFacts::of(node))
                }),
                Ok(Update::Pod(event)) => apply(*event, &mut agents.pods, &mut listed_pods, AgentPod::of),
                // A watch that has expired is followed by a new list.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => false,
                Err(error) => {
                    report(Err(ClusterError::new(
                        "cannot watch the nodes and their agents",
                        &error,
                    )));
                    false
                }
            };
            if is_visible {
                report(Ok(&agents));
            }
        }
    }

    async fn agent_pods(&self, namespace: Option<&str>) -> Result<Vec<AgentPod>, kube::Error> {
        let mut selection = resources::all(&self.client, "v1", "Pod", "pods");
        selection.namespace = namespace.map(Into::into);
        selection.labels = Some(SELECTOR.into());
        let mut pods = Vec::new();
        // A pod that cannot be read is no agent, and its node is then reported as having none.
        let read = |object: super::Object| pods.extend(object.parse().ok().as_ref().and_then(AgentPod::of));
        selection.each(read).await?;
        Ok(pods)
    }
}

impl Agents {
    /// Returns every agent, and every node that has none, by node.
    pub fn all(&self) -> Vec<Target> {
        self.targets(|_| true)
    }

    /// The same, for the agents with the policy role.
    pub fn with_policy_role(&self) -> Vec<Target> {
        self.targets(|pod| pod.has_policy_role)
    }

    fn targets(&self, is_wanted: impl Fn(&AgentPod) -> bool) -> Vec<Target> {
        let mut by_node = BTreeMap::<_, BTreeMap<_, &AgentPod>>::new();
        for pod in self.pods.values() {
            // An evicted pod may linger beside its replacement.
            let chosen = by_node
                .entry(&pod.node)
                .or_default()
                .entry(&pod.release)
                .or_insert(pod);
            if chosen.port.is_err() {
                *chosen = pod;
            }
        }
        let mut targets = Vec::new();
        for (node, facts) in &self.nodes {
            let target = |pod, port| Target {
                node: node.clone(),
                os: facts.os.clone(),
                created: facts.created,
                pod,
                port,
            };
            let mut pods = Vec::from_iter(by_node.remove(node).unwrap_or_default().into_values());
            // Where no agent is of the wanted kind, the others can say so themselves.
            if pods.iter().any(|pod| is_wanted(pod)) {
                pods.retain(|pod| is_wanted(pod));
            }
            if pods.is_empty() {
                targets.push(target(None, Err(AgentError::NoAgent)));
            }
            targets.extend(pods.into_iter().map(|pod| {
                let port = pod.port.clone().map(|port| QueryPort {
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    port,
                });
                target(Some(pod.name.clone()), port)
            }));
        }
        targets
    }
}

impl AgentPod {
    fn of(pod: &Pod) -> Option<Self> {
        // Any tenant can copy the labels, but the host's network takes an administrator's consent.
        let spec = pod.spec.as_ref().filter(|spec| spec.host_network == Some(true))?;
        let (container, arguments) = spec.containers.iter().find_map(|container| {
            let arguments = container.args.as_deref()?;
            (arguments.first()? == "agent").then_some((container, arguments))
        })?;
        let option = |prefix| arguments.iter().rev().find_map(|word| word.strip_prefix(prefix));
        let address = option("--query-address=").and_then(|text| text.parse::<SocketAddr>().ok());
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            node: spec.node_name.clone()?,
            release: pod.labels().get(RELEASE_LABEL).cloned(),
            has_policy_role: option("--roles=").is_none_or(|roles| roles.contains("policy")),
            port: match why_not_running(pod, &container.name) {
                Some(reason) => Err(AgentError::NotRunning(reason)),
                None => address.map(|address| address.port()).ok_or(AgentError::TooOld),
            },
        })
    }
}

fn why_not_running(pod: &Pod, container: &str) -> Option<String> {
    let status = pod.status.as_ref();
    let mut containers = status
        .iter()
        .flat_map(|status| &status.container_statuses)
        .flatten();
    let state = containers
        .find(|each| each.name == container)
        .and_then(|own| own.state.as_ref());
    let reason = state.and_then(|state| match (&state.waiting, &state.terminated) {
        (Some(waiting), _) => waiting.reason.clone(),
        (None, ended) => ended.as_ref()?.reason.clone(),
    });
    let phase = status
        .and_then(|status| status.phase.as_deref())
        .unwrap_or("Pending");
    reason.or_else(|| (phase != "Running").then(|| phase.into()))
}

impl NodeFacts {
    fn of(node: &PartialObjectMeta<Node>) -> Self {
        Self {
            os: node.labels().get(OS_LABEL).map_or("linux", |os| os).into(),
            created: node.creation_timestamp().map(|time| time.0.into()),
        }
    }
}

/// Returns whether `current` may have changed. A relist gathers in `listed` until it is complete.
fn apply<K: ResourceExt, T>(
    event: Event<K>,
    current: &mut BTreeMap<String, T>,
    listed: &mut BTreeMap<String, T>,
    decode: impl Fn(&K) -> Option<T>,
) -> bool {
    let is_visible = !matches!(event, Event::Init | Event::InitApply(_));
    let entry = |object: &K| Some((object.name_any(), decode(object)?));
    match event {
        Event::Init => listed.clear(),
        Event::InitApply(object) => listed.extend(entry(&object)),
        Event::InitDone => *current = std::mem::take(listed),
        Event::Apply(object) => {
            current.remove(&object.name_any());
            current.extend(entry(&object));
        }
        Event::Delete(object) => _ = current.remove(&object.name_any()),
    }
    is_visible
}

fn list_error(plural: &str, error: &kube::Error) -> ClusterError {
    let failure = ClusterError(format!("cannot list {plural}: {}", describe(error)));
    if !matches!(error, kube::Error::Api(status) if status.is_forbidden()) {
        return failure;
    }
    failure.with_advice(
        "asking the agents takes list on nodes, and in the agents' namespace (--agent-namespace) list on pods \
         and get and create on pods/portforward",
    )
}
