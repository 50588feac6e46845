//! Answers our own plugin when it is called as `"ipam": {"type": "fairlead"}`.

use std::collections::BTreeSet;

use fairlead_cni::server::{IpamError, IpamHandler, IpamRequest};
use fairlead_cni::wire::{Allocate, Attachment, Leased, Reply};
use fairlead_model::lease::{IpRequest, Lease, Sandbox};
use futures::future::BoxFuture;

use super::Service;
use super::metrics::ReleaseReason;
use super::service::Request;

#[derive(Debug, thiserror::Error)]
#[error("{0} holds no address")]
struct NotAllocated(Attachment);

impl IpamHandler for Service {
    fn is_from_azure(&self) -> bool {
        self.config.is_from_azure()
    }

    fn answer(&self, request: IpamRequest) -> BoxFuture<'_, Result<Reply, IpamError>> {
        Box::pin(async move {
            match request {
                IpamRequest::Allocate(allocate) => self.allocate(allocate).await,
                IpamRequest::Release(attachment) => {
                    self.release(sandbox_of(&attachment), ReleaseReason::Release)
                        .await?;
                    Ok(Reply::Done)
                }
                IpamRequest::Check(attachment) => self.check(attachment),
                IpamRequest::Gc { network, valid } => self.collect_garbage(network, &valid).await,
            }
        })
    }
}

impl Service {
    async fn allocate(&self, allocate: Allocate) -> Result<Reply, IpamError> {
        let request = Request {
            ip_request: IpRequest {
                sandbox: sandbox_of(&allocate.attachment),
                pod: allocate.pod,
                desired: allocate.desired,
            },
            uid: allocate.uid,
            ifname: allocate.attachment.interface,
            network: Some(allocate.network),
            netns: allocate.netns,
        };
        Ok(leased(&self.request(request).await?.leases))
    }

    fn check(&self, attachment: Attachment) -> Result<Reply, IpamError> {
        let state = self.store.state();
        let ip_request = IpRequest {
            sandbox: sandbox_of(&attachment),
            pod: None,
            desired: Vec::new(),
        };
        let owner = state
            .pool
            .owner_for(&ip_request)
            .ok_or(NotAllocated(attachment))?;
        Ok(leased(&state.pool.leases_of(owner)?))
    }

    async fn collect_garbage(
        &self,
        network: String,
        valid: &BTreeSet<Attachment>,
    ) -> Result<Reply, IpamError> {
        let valid: BTreeSet<_> = valid.iter().map(sandbox_of).collect();
        let ended = self.store.change(move |state| {
            let is_on_network =
                |id: &Sandbox| state.sandboxes.allocated(id).network.as_ref() == Some(&network);
            let ended = state
                .pool
                .release_where(|owner| is_on_network(&owner.sandbox) && !valid.contains(&owner.sandbox));
            state.clean_up(ended)
        });
        self.metrics.released(ReleaseReason::Gc, &ended.await?);
        Ok(Reply::Done)
    }
}

pub(super) fn sandbox_of(attachment: &Attachment) -> Sandbox {
    Sandbox {
        container: attachment.container.clone(),
        interface: attachment.to_string(),
    }
}

fn leased(leases: &[Lease]) -> Reply {
    let leased = |Lease { address, container }: &Lease| {
        let subnet = container.subnet_of(*address);
        let with_prefix = ipnet::IpNet::new(*address, subnet.address.prefix_len());
        Leased {
            address: with_prefix.unwrap_or_else(|_| (*address).into()),
            gateway: subnet.gateway,
        }
    };
    Reply::Leased {
        addresses: leases.iter().map(leased).collect(),
    }
}
