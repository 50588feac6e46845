//! A request or a release, from whichever plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fairlead_cns::wireserver::HostInterface;
use fairlead_ipam_pool::AllocationError;
use fairlead_model::Uid;
use fairlead_model::lease::{IpRequest, Lease, Sandbox};
use fairlead_model::pod::Pod;
use fairlead_sandbox::pod::AGENT_TIMEOUT;
use serde_json::Value;
use tokio::sync::{Mutex, broadcast, watch};
use tokio::time::{Instant, timeout_at};

use super::books::{Note, PluginNote};
use super::keeper::Keeper;
use super::metrics::{Ending, IpamMetrics};
use super::{IpamConfig, sweeper};
use fairlead_k8s::cluster::LateCluster;
use fairlead_runtime::status::RoleStatus;
use fairlead_sandbox::pod as sandbox_pod;
use fairlead_sandbox::policy::PolicyClient;

/// A request that comes just after a start need not fail.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const RELEASES_IN_FLIGHT: usize = 1024;

pub struct Service {
    pub(super) config: IpamConfig,
    pub(super) node: String,
    pub(super) keeper: Keeper,
    pub(super) cluster: Option<LateCluster>,
    pub(super) metrics: IpamMetrics,
    pub(super) host: watch::Sender<Option<HostInterface>>,
    /// Held during a survey, so that an older one never follows a newer.
    pub(super) surveying: Mutex<()>,
    /// Since when the node has owed us a survey.
    pub(super) surveying_since: watch::Sender<Option<std::time::Instant>>,
    policy: Option<PolicyClient>,
    status: RoleStatus,
    releases: broadcast::Sender<Sandbox>,
    requests: AtomicU64,
}

pub(super) struct Request {
    pub claim: IpRequest,
    pub uid: Option<Uid>,
    pub ifname: String,
    pub plugin: Option<PluginNote>,
}

pub(super) struct Granted {
    pub leases: Vec<Lease>,
    /// On Windows, those with which the endpoint is to be born.
    pub acls: Vec<Value>,
}

/// The text reaches the pod's events.
#[derive(Debug, thiserror::Error)]
pub(super) enum Denial {
    #[error(transparent)]
    Pool(AllocationError),
    /// The text adds to the refusal what the role waits for.
    #[error("{1}")]
    NotReady(AllocationError, String),
    #[error("the assignment cannot be saved: {0}")]
    NotSaved(String),
    #[error("the pod cannot be protected, so it gets no address: {0}")]
    NotProtected(String),
    #[error("the sandbox was released while its request waited")]
    Released,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum NotReleased {
    #[error("the release cannot be saved: {0}")]
    NotSaved(String),
    #[error("the agent is not handing out this node's addresses")]
    NotServing,
}

impl From<NotReleased> for String {
    fn from(error: NotReleased) -> Self {
        error.to_string()
    }
}

impl Denial {
    pub const REASONS: [&str; 3] = ["not-saved", "not-protected", "released"];

    pub fn reason(&self) -> &'static str {
        let [not_saved, not_protected, released] = Self::REASONS;
        match self {
            Self::Pool(refusal) | Self::NotReady(refusal, _) => refusal.reason(),
            Self::NotSaved(_) => not_saved,
            Self::NotProtected(_) => not_protected,
            Self::Released => released,
        }
    }
}

impl Service {
    pub(super) fn new(
        config: IpamConfig,
        node: String,
        keeper: Keeper,
        cluster: Option<LateCluster>,
        policy: Option<PolicyClient>,
        metrics: IpamMetrics,
        status: RoleStatus,
    ) -> Self {
        let (host, surveying, surveying_since, requests) = Default::default();
        let releases = broadcast::Sender::new(RELEASES_IN_FLIGHT);
        Self {
            config,
            node,
            keeper,
            cluster,
            metrics,
            host,
            surveying,
            surveying_since,
            policy,
            status,
            releases,
            requests,
        }
    }

    /// If it fails or is dropped, the sandbox is left with no address that it did not have before.
    pub(super) async fn request(&self, request: Request) -> Result<Granted, Denial> {
        let (start, claim) = (Instant::now(), &request.claim);
        let number = self.requests.fetch_add(1, Ordering::Relaxed);
        let mut undo = Undo {
            keeper: &self.keeper,
            number: Some(number),
        };
        let result = tokio::select! {
            biased;
            () = released(self.releases.subscribe(), &claim.sandbox) => Err(Denial::Released),
            result = self.grant(&request, number, start) => result,
        };
        self.metrics.answered(result.as_ref().err(), start.elapsed());
        let (pod, sandbox) = (claim.pod.as_ref().map(ToString::to_string), claim.sandbox.id());
        match &result {
            Ok(granted) => {
                undo.number = None;
                let addresses: Vec<_> = granted.leases.iter().map(|lease| lease.address).collect();
                tracing::info!(pod, sandbox, ?addresses, "assigned");
            }
            Err(denial) => tracing::warn!(pod, sandbox, reason = %denial, "refused an address"),
        }
        result
    }

    pub(super) async fn release(&self, sandbox: Sandbox, ending: Ending) -> Result<(), NotReleased> {
        _ = self.releases.send(sandbox.clone());
        let ended = self
            .keeper
            .change(move |books| books.is_serving.then(|| books.release(&sandbox)))
            .await;
        self.metrics.ended(
            ending,
            &ended
                .map_err(NotReleased::NotSaved)?
                .ok_or(NotReleased::NotServing)?,
        );
        Ok(())
    }

    async fn grant(&self, request: &Request, number: u64, start: Instant) -> Result<Granted, Denial> {
        let ready = self
            .keeper
            .wait_for(|books| books.is_serving && books.pool.waiting_for().is_none());
        _ = timeout_at(start + START_TIMEOUT, ready).await;
        let pod = self.unless_exempt(&request.claim, self.identify(request, start).await)?;
        let note = Note {
            pod: pod.clone(),
            plugin: request.plugin.clone(),
        };
        let mut leases = self.assign(request, note.clone(), number).await;
        // What the last survey withholds may be gone by now.
        if matches!(leases, Err(Denial::Pool(_))) && self.keeper.books().pool.stats().unowned > 0 {
            sweeper::survey_if_quick(self).await;
            leases = self.assign(request, note, number).await;
        }
        let leases = leases?;
        let acls = match self.policy.as_ref().zip(pod) {
            Some((policy, pod)) => self.unless_exempt(&request.claim, protect(policy, &pod, start).await)?,
            None => Vec::new(),
        };
        Ok(Granted { leases, acls })
    }

    async fn assign(&self, request: &Request, note: Note, number: u64) -> Result<Vec<Lease>, Denial> {
        let (claim, ifname) = (request.claim.clone(), request.ifname.clone());
        let assigned = self
            .keeper
            .change(move |books| books.request(&claim, &ifname, note, number))
            .await;
        assigned
            .map_err(Denial::NotSaved)?
            .map_err(|refusal| match refusal {
                AllocationError::NotReady(_) => {
                    let message = self.status.explain(&refusal.to_string());
                    Denial::NotReady(refusal, message)
                }
                refusal => Denial::Pool(refusal),
            })
    }

    /// `None` if no policy can apply. It comes before the assignment, so that one write saves both.
    async fn identify(&self, request: &Request, start: Instant) -> Result<Option<Arc<Pod>>, String> {
        let (Some(policy), Some(name)) = (&self.policy, &request.claim.pod) else {
            return Ok(None);
        };
        let books = self.keeper.books();
        let owner = books.pool.owner_for(&request.claim);
        if let Some(known) = owner.and_then(|owner| books.notes.get(&owner.sandbox)?.pod.clone()) {
            return Ok(Some(known));
        }
        let pod = sandbox_pod::identify(policy, &self.node, name, request.uid.as_ref(), start).await?;
        Ok(Some(Arc::new(pod)))
    }

    fn unless_exempt<T: Default>(&self, claim: &IpRequest, result: Result<T, String>) -> Result<T, Denial> {
        let (exempt, namespace) = (
            &self.config.exempt_namespaces,
            claim.pod.as_ref().map_or("", |pod| &pod.namespace),
        );
        let is_exempt = exempt.contains("*")
            || exempt.contains(namespace)
            || !self
                .policy
                .as_ref()
                .is_some_and(|policy| policy.enforces(namespace));
        match result {
            Err(reason) if is_exempt => {
                let pod = claim.pod.as_ref().map(ToString::to_string);
                tracing::warn!(pod, reason, "a pod starts without waiting for its rules");
                Ok(T::default())
            }
            result => result.map_err(Denial::NotProtected),
        }
    }
}

/// The keeper has given the policy role the binding by now.
async fn protect(policy: &PolicyClient, pod: &Pod, start: Instant) -> Result<Vec<Value>, String> {
    sandbox_pod::enforced(policy, policy.confirm(), start).await?;
    let acls = timeout_at(start + AGENT_TIMEOUT, policy.initial_rules(pod.uid.clone())).await;
    match acls {
        Ok(Ok(acls)) => acls.map_err(|error| error.to_string()),
        _ => Err(policy.explain("its ACLs were not ready in time")),
    }
}

async fn released(mut releases: broadcast::Receiver<Sandbox>, sandbox: &Sandbox) {
    loop {
        match releases.recv().await {
            Ok(other) if !other.is(sandbox) => {}
            // Its own may be among those that were missed.
            Ok(_) | Err(_) => return,
        }
    }
}

/// For a request that fails, or whose caller hangs up.
struct Undo<'a> {
    keeper: &'a Keeper,
    number: Option<u64>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.number
            .into_iter()
            .for_each(|number| self.keeper.tell(move |books| books.undo(number)));
    }
}
