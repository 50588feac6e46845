//! The answers to the plugin's requests. An error is the reason that the pod's events will show.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::wire::{Add, Attachment};
use fairlead_sandbox::pod::AGENT_TIMEOUT;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::bindings::{Bound, Traces};
use super::host;
use super::metrics::{CniMetrics, Ending};
use super::store::Store;
use fairlead_sandbox::pod::{enforced, identify};
use fairlead_sandbox::policy::PolicyClient;

pub(super) struct Handler {
    pub node: String,
    pub store: Arc<Store>,
    pub policy: PolicyClient,
    pub metrics: Arc<CniMetrics>,
}

impl Handler {
    /// `hang_up` completes if the plugin goes away.
    pub async fn add(&self, add: &Add, hang_up: impl Future) -> Result<(), String> {
        let start = Instant::now();
        let result = tokio::select! {
            // The runtime has moved on, and by now the address may be another sandbox's.
            biased;
            _ = hang_up => Err("the plugin stopped waiting".into()),
            result = self.bind(add, start) => result,
        };
        self.metrics.held(start.elapsed());
        let (pod, attachment) = (&add.pod, &add.attachment);
        let Err(reason) = result else {
            tracing::debug!(%pod, %attachment, addresses = ?add.addresses, "bound");
            return Ok(());
        };
        let is_enforced = self.policy.enforces(&pod.namespace);
        if is_enforced && !add.exempt {
            tracing::warn!(%pod, %attachment, reason, "refused an ADD");
        } else {
            tracing::warn!(%pod, %attachment, reason, "a pod starts without waiting for its rules");
        }
        // The plugin lets an exempt pod start, and shows the reason as a warning.
        if is_enforced { Err(reason) } else { Ok(()) }
    }

    pub async fn del(&self, attachment: &Attachment) -> Result<(), String> {
        self.store.end(Ending::Del, |bindings| {
            bindings.end(|other, _| other == attachment)
        });
        self.saved(Instant::now()).await
    }

    pub async fn gc(&self, network: &str, valid: &BTreeSet<Attachment>) -> Result<(), String> {
        let is_stale = |other: &_, bound: &Bound| bound.network == network && !valid.contains(other);
        self.store.end(Ending::Gc, |bindings| bindings.end(is_stale));
        self.saved(Instant::now()).await
    }

    async fn bind(&self, add: &Add, start: Instant) -> Result<(), String> {
        // At once: an exempt pod starts even if we never find it, and must not pass for the last owner.
        self.store.end(Ending::Superseded, |bindings| {
            bindings.supersede(&add.attachment, &add.addresses)
        });
        let pod = identify(&self.policy, &self.node, &add.pod, add.uid.as_ref(), start).await?;
        let bound = Bound {
            network: add.network.clone(),
            pod,
            addresses: add.addresses.clone(),
            traces: Traces {
                links: block_in_place(|| host::links(add)),
                netns: add.netns.clone(),
            },
        };
        let in_kernel = self.store.bind(add.attachment.clone(), bound);
        // After a failure the binding stays for the DEL to end, and serves a pod that is exempt.
        tokio::try_join!(self.saved(start), enforced(&self.policy, in_kernel, start))?;
        self.require_binding(&add.attachment, &add.addresses)
    }

    pub async fn check(&self, attachment: &Attachment, addresses: &BTreeSet<IpAddr>) -> Result<(), String> {
        self.require_binding(attachment, addresses)?;
        enforced(&self.policy, self.store.in_kernel(), Instant::now()).await
    }

    fn require_binding(&self, attachment: &Attachment, addresses: &BTreeSet<IpAddr>) -> Result<(), String> {
        (self
            .store
            .read(|bindings| bindings.holds(attachment, addresses))
            .then_some(()))
        .ok_or_else(|| format!("the agent has no binding of {attachment} to {addresses:?}"))
    }

    async fn saved(&self, start: Instant) -> Result<(), String> {
        match timeout_at(start + AGENT_TIMEOUT, self.store.on_disk()).await {
            Ok(saved) => saved.map_err(|error| format!("the agent {error}")),
            Err(_) => Err("the agent's disk did not take its bindings in time".into()),
        }
    }
}
