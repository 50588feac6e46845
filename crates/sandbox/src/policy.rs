//! Identifies a new sandbox's pod and waits for its rules, for both the CNI server and IPAM.

use std::sync::Arc;
use std::time::Duration;

use fairlead_k8s::cluster::{ClusterError, DeferredClient};
use fairlead_model::mode::{Mode, PolicyState};
use fairlead_model::pod::{NewSandbox, Pod};
use fairlead_model::{ObjectName, Uid};
use fairlead_runtime::RoleContext;
use fairlead_runtime::status::RoleStatus;
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::Sandboxes;
use crate::feed::{Request, RulesUnavailable};
use crate::pod::{find_pod, snapshot};

/// The agent gives up before the CNI plugin does, so that its reason reaches the pod's Events.
pub const AGENT_TIMEOUT: Duration = Duration::from_millis(4500);
/// The kubelet can hear of a pod before the agent does. The rest of [`AGENT_TIMEOUT`] is for the rules.
const POD_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a pod cannot be protected. The text reaches the pod's Events.
#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    /// The explanation adds to the cause what the policy role is waiting for.
    #[error("{explanation}")]
    NotReady { cause: NotReady, explanation: String },
    #[error("the API server has no pod {name} on {node}")]
    NoSuchPod { name: ObjectName, node: String },
    #[error("the runtime gave no UID for {name}, and the agent {error}")]
    Lookup {
        name: ObjectName,
        error: Box<ClusterError>,
    },
    #[error("{0}")]
    InitialRules(RulesUnavailable),
    #[error("the pod's ACLs are not in force: {0}")]
    Endpoint(RulesUnavailable),
}

#[derive(Debug, thiserror::Error)]
pub enum NotReady {
    #[error("the API server did not say in time which pod is {0}")]
    LookupTimeout(ObjectName),
    #[error("the agent has not listed this node's pods yet")]
    PodsNotListed,
    #[error("the agent knows no pod {name} with the UID {uid} on {node}")]
    UnknownUid {
        name: ObjectName,
        uid: Uid,
        node: String,
    },
    #[error("the agent knows no pod {name} on {node}")]
    UnknownPod { name: ObjectName, node: String },
    #[error("the pod's rules are not in force")]
    RulesFailed,
    #[error("the pod's rules are not in force after {AGENT_TIMEOUT:?}")]
    RulesTimeout,
    #[error("its ACLs were not ready in time")]
    InitialRulesTimeout,
    #[error("HNS did not take the pod's ACLs in time")]
    EndpointTimeout,
}

/// It exists only while the policy role runs.
#[derive(Clone)]
pub struct PolicyClient {
    pub state: watch::Receiver<PolicyState>,
    sandboxes: Sandboxes,
    node: String,
    cluster: Option<DeferredClient>,
    status: RoleStatus,
}

impl PolicyClient {
    /// The context is the policy role's.
    pub fn new(
        sandboxes: Sandboxes,
        context: RoleContext,
        cluster: Option<DeferredClient>,
        state: watch::Receiver<PolicyState>,
    ) -> Self {
        Self {
            state,
            sandboxes,
            node: context.node,
            cluster,
            status: context.status,
        }
    }

    /// In a namespace that is not enforced, no pod may fail to start for lack of its rules.
    pub fn enforces(&self, namespace: &str) -> bool {
        self.state.borrow().modes.of_namespace(namespace) == Mode::Enforce
    }

    /// Returns a snapshot of the pod. Even a pod that the API server has returned must arrive through the
    /// watch: while that lags, so may the watch of the policies that were created before the pod.
    pub async fn identify(
        &self,
        name: &ObjectName,
        uid: Option<&Uid>,
        start: Instant,
    ) -> Result<Arc<Pod>, PolicyError> {
        let deadline = start + POD_TIMEOUT;
        let uid = timeout_at(deadline, self.find_uid(name, uid)).await;
        let uid = uid.map_err(|_| self.not_ready(NotReady::LookupTimeout(name.clone())))??;
        let mut pods = self.sandboxes.local_pods();
        let find = |pods: &Option<Arc<[Pod]>>| find_pod(pods.as_deref()?, name, uid.as_ref()).map(snapshot);
        _ = timeout_at(deadline, pods.wait_for(|pods| find(pods).is_some())).await;
        let pods = pods.borrow().clone();
        if let Some(pod) = find(&pods) {
            return Ok(Arc::new(pod));
        }
        let name = name.clone();
        let node = self.node.clone();
        Err(self.not_ready(match (pods, uid) {
            (None, _) => NotReady::PodsNotListed,
            (_, Some(uid)) => NotReady::UnknownUid { name, uid, node },
            (_, None) => NotReady::UnknownPod { name, node },
        }))
    }

    pub async fn wait_for_rules(
        &self,
        confirmation: oneshot::Receiver<()>,
        start: Instant,
    ) -> Result<(), PolicyError> {
        match timeout_at(start + AGENT_TIMEOUT, confirmation).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(self.not_ready(NotReady::RulesFailed)),
            Err(_) => Err(self.not_ready(NotReady::RulesTimeout)),
        }
    }

    /// Waits until a bound sandbox's endpoints have their ACLs. On Linux, the confirmation of its binding says that.
    pub async fn wait_for_endpoints(
        &self,
        sandbox: NewSandbox,
        deadline: Instant,
    ) -> Result<(), PolicyError> {
        if !cfg!(windows) {
            return Ok(());
        }
        let confirmation = self
            .sandboxes
            .send(|reply| Request::ConfirmEndpoint { sandbox, reply });
        match timeout_at(deadline, confirmation).await {
            Ok(Ok(confirmed)) => confirmed.map_err(PolicyError::Endpoint),
            _ => Err(self.not_ready(NotReady::EndpointTimeout)),
        }
    }

    /// Returns the ACLs with which a bound pod's endpoint is to be created. Only Windows has any.
    pub async fn initial_rules(&self, pod: Uid, start: Instant) -> Result<Vec<Value>, PolicyError> {
        if !cfg!(windows) {
            return Ok(Vec::new());
        }
        let rules = self.sandboxes.send(|reply| Request::InitialRules { pod, reply });
        match timeout_at(start + AGENT_TIMEOUT, rules).await {
            Ok(Ok(rules)) => rules.map_err(PolicyError::InitialRules),
            _ => Err(self.not_ready(NotReady::InitialRulesTimeout)),
        }
    }

    /// The watch may still show an earlier pod of this name, so a name alone is enough only for manifests.
    async fn find_uid(&self, name: &ObjectName, uid: Option<&Uid>) -> Result<Option<Uid>, PolicyError> {
        let (None, Some(cluster)) = (uid, &self.cluster) else {
            return Ok(uid.cloned());
        };
        match cluster.wait().await.local_pod(&self.node, name).await {
            Ok(Some(pod)) => Ok(Some(pod.uid)),
            Ok(None) => Err(PolicyError::NoSuchPod {
                name: name.clone(),
                node: self.node.clone(),
            }),
            Err(error) => Err(PolicyError::Lookup {
                name: name.clone(),
                error: error.into(),
            }),
        }
    }

    fn not_ready(&self, cause: NotReady) -> PolicyError {
        let explanation = self.status.explain(&cause.to_string());
        PolicyError::NotReady { cause, explanation }
    }
}
