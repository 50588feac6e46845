//! Serves a request or a release, from whichever plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fairlead_cns::wireserver::HostInterface;
use fairlead_ipam_pool::AllocationError;
use fairlead_k8s::cluster::DeferredClient;
use fairlead_model::Uid;
use fairlead_model::lease::{IpRequest, Lease, Sandbox};
use fairlead_model::pod::Pod;
use fairlead_runtime::status::RoleStatus;
use fairlead_sandbox::{NetnsFile, PolicyClient, PolicyError};
use serde_json::Value;
use tokio::sync::{Mutex, broadcast, watch};
use tokio::time::{Instant, timeout_at};

use super::error::{ReleaseError, RequestError};
use super::metrics::{IpamMetrics, ReleaseReason};
use super::store::Store;
use super::{IpamConfig, gc};

/// A request that comes just after a start need not fail.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const RELEASES_IN_FLIGHT: usize = 1024;

pub struct Service {
    pub(super) config: IpamConfig,
    pub(super) node: String,
    pub(super) store: Store,
    pub(super) cluster: Option<DeferredClient>,
    pub(super) metrics: IpamMetrics,
    pub(super) host: watch::Sender<Option<HostInterface>>,
    /// This is held during a scan, so that an older scan never follows a newer.
    pub(super) scanning: Mutex<()>,
    /// This is when the oldest unfinished scan began.
    pub(super) scanning_since: watch::Sender<Option<std::time::Instant>>,
    policy: Option<PolicyClient>,
    status: RoleStatus,
    releases: broadcast::Sender<Sandbox>,
    requests: AtomicU64,
}

#[derive(Clone)]
pub(super) struct Request {
    pub ip_request: IpRequest,
    pub uid: Option<Uid>,
    /// This names the interface in a new endpoint record.
    pub ifname: String,
    /// Only our own plugin gives the CNI network and the namespace file.
    pub network: Option<String>,
    pub netns: Option<NetnsFile>,
}

pub(super) struct Allocated {
    pub leases: Vec<Lease>,
    /// On Windows, the endpoint is to be created with these ACLs.
    pub acls: Vec<Value>,
}

impl Service {
    pub(super) fn new(
        config: IpamConfig,
        node: String,
        store: Store,
        cluster: Option<DeferredClient>,
        policy: Option<PolicyClient>,
        metrics: IpamMetrics,
        status: RoleStatus,
    ) -> Self {
        let releases = broadcast::Sender::new(RELEASES_IN_FLIGHT);
        Self {
            config,
            node,
            store,
            cluster,
            metrics,
            host: watch::Sender::default(),
            scanning: Mutex::default(),
            scanning_since: watch::Sender::default(),
            policy,
            status,
            releases,
            requests: AtomicU64::default(),
        }
    }

    /// If it fails or is dropped, the sandbox is left with no address that it did not have before.
    pub(super) async fn request(&self, request: Request) -> Result<Allocated, RequestError> {
        let start = Instant::now();
        let ip_request = &request.ip_request;
        let number = self.requests.fetch_add(1, Ordering::Relaxed);
        let mut undo = Undo {
            store: &self.store,
            number: Some(number),
        };
        let result = tokio::select! {
            biased;
            () = released(self.releases.subscribe(), &ip_request.sandbox) => Err(RequestError::Released),
            result = self.allocate_and_protect(&request, number, start) => result,
        };
        self.metrics
            .observe_request(result.as_ref().err(), start.elapsed());
        let pod = ip_request.pod.as_ref().map(ToString::to_string);
        let sandbox = ip_request.sandbox.id();
        match &result {
            Ok(allocated) => {
                undo.number = None;
                let addresses: Vec<_> = allocated.leases.iter().map(|lease| lease.address).collect();
                tracing::info!(pod, sandbox, ?addresses, "assigned");
            }
            Err(error) => tracing::warn!(pod, sandbox, reason = %error, "refused an address"),
        }
        result
    }

    pub(super) async fn release(&self, sandbox: Sandbox, reason: ReleaseReason) -> Result<(), ReleaseError> {
        _ = self.releases.send(sandbox.clone());
        let ended = self
            .store
            .change(move |state| state.is_serving.then(|| state.release(&sandbox)))
            .await;
        self.metrics.released(
            reason,
            &ended
                .map_err(ReleaseError::NotSaved)?
                .ok_or(ReleaseError::NotServing)?,
        );
        Ok(())
    }

    async fn allocate_and_protect(
        &self,
        request: &Request,
        number: u64,
        start: Instant,
    ) -> Result<Allocated, RequestError> {
        let ready = self
            .store
            .wait_for(|state| state.is_serving && state.pool.waiting_for().is_none());
        _ = timeout_at(start + START_TIMEOUT, ready).await;
        let pod = self.unless_exempt(&request.ip_request, self.identify(request, start).await)?;
        let mut leases = self.assign(request, pod.clone(), number).await;
        // An address that the last scan showed in use may be free by now.
        if matches!(leases, Err(RequestError::Pool(_))) && self.store.state().pool.stats().unowned > 0 {
            gc::scan_if_quick(self).await;
            leases = self.assign(request, pod.clone(), number).await;
        }
        let leases = leases?;
        let acls = match self.policy.as_ref().zip(pod) {
            Some((policy, pod)) => {
                self.unless_exempt(&request.ip_request, self.protect(policy, &pod, start).await)?
            }
            None => Vec::new(),
        };
        Ok(Allocated { leases, acls })
    }

    async fn assign(
        &self,
        request: &Request,
        pod: Option<Arc<Pod>>,
        number: u64,
    ) -> Result<Vec<Lease>, RequestError> {
        let request = request.clone();
        let assigned = self
            .store
            .change(move |state| state.request(&request, pod, number))
            .await;
        assigned
            .map_err(RequestError::NotSaved)?
            .map_err(|error| match error {
                AllocationError::NotReady(_) => {
                    let message = self.status.explain(&error.to_string());
                    RequestError::NotReady(error, message)
                }
                error => RequestError::Pool(error),
            })
    }

    /// Returns `None` if no policy can apply. This comes before the assignment, so that one write saves both.
    async fn identify(&self, request: &Request, start: Instant) -> Result<Option<Arc<Pod>>, PolicyError> {
        let (Some(policy), Some(name)) = (&self.policy, &request.ip_request.pod) else {
            return Ok(None);
        };
        let state = self.store.state();
        let owner = state.pool.owner_for(&request.ip_request);
        if let Some(known) = owner.and_then(|owner| state.sandboxes.allocated(&owner.sandbox).pod) {
            return Ok(Some(known));
        }
        policy.identify(name, request.uid.as_ref(), start).await.map(Some)
    }

    /// Waits for the pod's rules, and returns its initial ACLs. The store has reported the binding by now.
    async fn protect(
        &self,
        policy: &PolicyClient,
        pod: &Pod,
        start: Instant,
    ) -> Result<Vec<Value>, PolicyError> {
        let confirmation = self.store.state().sandboxes.confirm();
        policy.wait_for_rules(confirmation, start).await?;
        policy.initial_rules(pod.uid.clone(), start).await
    }

    fn unless_exempt<T: Default>(
        &self,
        ip_request: &IpRequest,
        result: Result<T, PolicyError>,
    ) -> Result<T, RequestError> {
        let exempt = &self.config.exempt_namespaces;
        let namespace = ip_request.pod.as_ref().map_or("", |pod| &pod.namespace);
        let is_exempt = exempt.contains("*")
            || exempt.contains(namespace)
            || !self
                .policy
                .as_ref()
                .is_some_and(|policy| policy.enforces(namespace));
        match result {
            Err(reason) if is_exempt => {
                let pod = ip_request.pod.as_ref().map(ToString::to_string);
                tracing::warn!(
                    pod,
                    reason = reason.to_string(),
                    "a pod starts without waiting for its rules"
                );
                Ok(T::default())
            }
            result => result.map_err(RequestError::NotProtected),
        }
    }
}

async fn released(mut releases: broadcast::Receiver<Sandbox>, sandbox: &Sandbox) {
    loop {
        match releases.recv().await {
            Ok(other) if !other.is(sandbox) => {}
            // After a lag, this sandbox's release may be among those that were missed.
            Ok(_) | Err(_) => return,
        }
    }
}

/// Frees the addresses of a request that fails, or whose caller hangs up.
struct Undo<'a> {
    store: &'a Store,
    number: Option<u64>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.store.submit(move |state| state.undo(number));
        }
    }
}
