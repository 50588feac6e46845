//! The answers to the plugin's requests. An error is the reason that the pod's events will show.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fairlead_cni::wire::{AGENT_PATIENCE, Add, Attachment, Request};
use fairlead_model::Uid;
use fairlead_model::pod::Pod;
use tokio::sync::oneshot;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::bindings::{Bound, Traces, find_pod, snapshot};
use super::host;
use super::metrics::{CniMetrics, Ending};
use super::store::Store;
use crate::policy::PolicyHandle;

/// The kubelet can hear of a pod before we do. The rest of the time is for the rules.
const POD_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Handler {
    pub node: String,
    pub store: Arc<Store>,
    pub policy: PolicyHandle,
    pub metrics: Arc<CniMetrics>,
}

impl Handler {
    /// `hang_up` completes if the plugin goes away.
    pub async fn answer(&self, request: Request, hang_up: impl Future) -> Result<(), String> {
        let start = Instant::now();
        let (command, result) = match request {
            Request::Add(add) => {
                let result = tokio::select! {
                    // The runtime has moved on, and by now the address may be another sandbox's.
                    biased;
                    _ = hang_up => Err("the plugin stopped waiting".into()),
                    result = self.add(&add, start) => result,
                };
                self.metrics.held(start.elapsed());
                let (pod, attachment) = (&add.pod, &add.attachment);
                match &result {
                    Ok(()) => tracing::debug!(%pod, %attachment, addresses = ?add.addresses, "bound"),
                    Err(reason) => tracing::warn!(%pod, %attachment, reason, "refused an ADD"),
                }
                ("add", result)
            }
            Request::Del { attachment } => {
                self.store.end(Ending::Del, |bindings| bindings.end(|other, _| *other == attachment));
                ("del", self.saved(start).await)
            }
            Request::Gc { network, valid } => {
                let is_stale = |other: &_, bound: &Bound| bound.network == network && !valid.contains(other);
                self.store.end(Ending::Gc, |bindings| bindings.end(is_stale));
                ("gc", self.saved(start).await)
            }
            Request::Check { attachment, addresses } => {
                ("check", self.check(&attachment, &addresses, start).await)
            }
        };
        self.metrics.requests(command, result.is_ok()).inc();
        result
    }

    async fn add(&self, add: &Add, start: Instant) -> Result<(), String> {
        // At once: an exempt pod starts even if we never find it, and must not pass for the last owner.
        self.store.end(Ending::Superseded, |bindings| bindings.supersede(&add.attachment, &add.addresses));
        let pod = self.identify(add, start + POD_PATIENCE).await?;
        let bound = Bound {
            network: add.network.clone(),
            pod: snapshot(&pod),
            addresses: add.addresses.clone(),
            traces: Traces { links: block_in_place(|| host::links(add)), netns: add.netns.clone() },
        };
        let in_kernel = self.store.bind(add.attachment.clone(), bound);
        // After a failure the binding stays for the DEL to end, and serves a pod that is exempt.
        tokio::try_join!(self.saved(start), enforced(in_kernel, start))?;
        self.require_binding(&add.attachment, &add.addresses)
    }

    async fn check(
        &self,
        attachment: &Attachment,
        addresses: &BTreeSet<IpAddr>,
        start: Instant,
    ) -> Result<(), String> {
        self.require_binding(attachment, addresses)?;
        enforced(self.store.in_kernel(), start).await
    }

    /// Even a pod that the API server has shown us must come through the watch: while that lags, so may the
    /// watch of the policies that were made before the pod.
    async fn identify(&self, add: &Add, deadline: Instant) -> Result<Pod, String> {
        let name = &add.pod;
        let uid = timeout_at(deadline, self.uid(add)).await;
        let uid = uid.map_err(|_| format!("the API server did not say in time which pod is {name}"))??;
        let mut pods = self.policy.local_pods.clone();
        let find = |pods: &Option<Arc<[Pod]>>| find_pod(pods.as_deref()?, name, uid.as_ref()).cloned();
        _ = timeout_at(deadline, pods.wait_for(|pods| find(pods).is_some())).await;
        let pods = pods.borrow();
        find(&pods).ok_or_else(|| match (&*pods, &uid) {
            (None, _) => "the agent has not listed this node's pods yet".into(),
            (_, Some(uid)) => format!("the agent knows no pod {name} with the UID {uid} on {}", self.node),
            (_, None) => format!("the agent knows no pod {name} on {}", self.node),
        })
    }

    /// The watch may still show an earlier pod of this name, so a name alone will do only for manifests.
    async fn uid(&self, add: &Add) -> Result<Option<Uid>, String> {
        let (None, Some(cluster)) = (&add.uid, &self.policy.cluster) else { return Ok(add.uid.clone()) };
        match cluster.wait().await.local_pod(&self.node, &add.pod).await {
            Ok(Some(pod)) => Ok(Some(pod.uid)),
            Ok(None) => Err(format!("the API server has no pod {} on {}", add.pod, self.node)),
            Err(error) => Err(format!("the runtime gave no UID for {}, and the agent {error}", add.pod)),
        }
    }

    fn require_binding(&self, attachment: &Attachment, addresses: &BTreeSet<IpAddr>) -> Result<(), String> {
        (self.store.read(|bindings| bindings.holds(attachment, addresses)).then_some(()))
            .ok_or_else(|| format!("the agent has no binding of {attachment} to {addresses:?}"))
    }

    async fn saved(&self, start: Instant) -> Result<(), String> {
        match timeout_at(start + AGENT_PATIENCE, self.store.on_disk()).await {
            Ok(true) => Ok(()),
            Ok(false) => Err("the agent cannot save its bindings; its log says why".into()),
            Err(_) => Err("the agent's disk did not take its bindings in time".into()),
        }
    }
}

async fn enforced(in_kernel: oneshot::Receiver<()>, start: Instant) -> Result<(), String> {
    match timeout_at(start + AGENT_PATIENCE, in_kernel).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(_)) | Err(_) => Err("the pod's rules are not in force; the agent's /readyz says why".into()),
    }
}
