//! Answers the chained plugin's ADD, DEL, CHECK and GC.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::NewSandbox;
use fairlead_sandbox::{AGENT_TIMEOUT, HostResources, PolicyClient, Sandbox, Sandboxes};
use tokio::time::{Instant, timeout_at};

use super::metrics::CniMetrics;
use super::router::RequestError;
use crate::missed_adds::MissedAdds;
use crate::wire::{Add, Attachment, NetnsFile};

pub(super) struct Handler {
    pub sandboxes: Sandboxes,
    pub policy: PolicyClient,
    pub missed_adds: MissedAdds,
    pub metrics: Arc<CniMetrics>,
}

impl Handler {
    /// `hang_up` completes if the plugin goes away.
    pub async fn add(&self, add: &Add, hang_up: impl Future) -> Result<(), RequestError> {
        let start = Instant::now();
        self.sandboxes.plugin_called(add.chained_by_hand);
        let result = tokio::select! {
            // After a hang-up the runtime has moved on, and the address may already be another sandbox's.
            biased;
            _ = hang_up => Err(RequestError::HungUp),
            result = self.bind(add, start) => result,
        };
        self.metrics.observe_add(start.elapsed());
        let Add { pod, attachment, .. } = add;
        let Err(error) = result else {
            tracing::debug!(%pod, %attachment, addresses = ?add.addresses, "bound");
            return Ok(());
        };
        let reason = error.to_string();
        let is_enforced = self.policy.enforces(&pod.namespace);
        if is_enforced && !add.exempt {
            tracing::warn!(%pod, %attachment, reason, "refused an ADD");
        } else {
            tracing::warn!(%pod, %attachment, reason, "a pod starts without waiting for its rules");
        }
        // The plugin lets an exempt pod start, and shows the reason as a warning.
        if is_enforced {
            return Err(error);
        }
        // The mode may change to `enforce` before the pod's status shows its address.
        if !matches!(error, RequestError::HungUp) {
            _ = self.missed_adds.record(add);
        }
        Ok(())
    }

    pub async fn del(&self, attachment: Attachment) -> Result<(), RequestError> {
        // If a plugin ahead of ours fails an ADD, as a pod's annotations can make it do, we get only the DEL.
        self.sandboxes.plugin_called(false);
        self.sandboxes.detach(|| [attachment].into());
        self.saved(Instant::now()).await
    }

    pub async fn gc(&self, network: &str, valid: &BTreeSet<Attachment>) -> Result<(), RequestError> {
        self.sandboxes.retain_attachments(network, valid);
        self.saved(Instant::now()).await
    }

    pub async fn check(
        &self,
        attachment: &Attachment,
        addresses: &BTreeSet<IpAddr>,
    ) -> Result<(), RequestError> {
        self.require_binding(attachment, addresses)?;
        Ok(self
            .policy
            .wait_for_rules(self.sandboxes.confirm(), Instant::now())
            .await?)
    }

    async fn bind(&self, add: &Add, start: Instant) -> Result<(), RequestError> {
        // An exempt pod starts even if it is never identified, and must not pass for the address's last owner.
        self.sandboxes.supersede(&add.attachment, &add.addresses);
        let pod = self.policy.identify(&add.pod, add.uid.as_ref(), start).await?;
        let new_sandbox = NewSandbox {
            pod: pod.uid.clone(),
            addresses: add.addresses.clone(),
            namespace: add.netns.as_ref().and_then(NetnsFile::hcn_namespace),
        };
        let sandbox = Sandbox {
            pod: Some(pod),
            addresses: add.addresses.clone(),
            network: Some(add.network.clone()),
            host: HostResources {
                links: tokio::task::block_in_place(|| add.host_links()),
                netns: add.netns.clone(),
            },
        };
        let confirmation = self.sandboxes.attach(add.attachment.clone(), sandbox);
        let enforced = async {
            self.policy.wait_for_rules(confirmation, start).await?;
            let deadline = start + AGENT_TIMEOUT + add.time_for_hns();
            Ok(self.policy.wait_for_endpoints(new_sandbox, deadline).await?)
        };
        // After a failure the binding stays until the DEL, because an exempt pod starts anyway.
        tokio::try_join!(self.saved(start), enforced)?;
        self.require_binding(&add.attachment, &add.addresses)
    }

    fn require_binding(
        &self,
        attachment: &Attachment,
        addresses: &BTreeSet<IpAddr>,
    ) -> Result<(), RequestError> {
        if !self.sandboxes.is_attached(attachment, addresses) {
            return Err(RequestError::NotBound(attachment.clone(), addresses.clone()));
        }
        Ok(())
    }

    async fn saved(&self, start: Instant) -> Result<(), RequestError> {
        let saved = timeout_at(start + AGENT_TIMEOUT, self.sandboxes.saved()).await;
        Ok(saved.map_err(|_| RequestError::SaveTimeout)??)
    }
}
