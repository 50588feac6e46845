//! The requests of our own plugin, as `"ipam": {"type": "fairlead"}`.

use std::collections::BTreeSet;

use fairlead_cni::server::IpamHandler;
use fairlead_cni::wire::{self, Allocate, Attachment, Leased, Reply};
use fairlead_model::lease::{IpRequest, Lease, Sandbox};
use futures::future::BoxFuture;

use super::Service;
use super::books::{Note, PluginNote};
use super::metrics::Ending;
use super::service::Request;

impl IpamHandler for Service {
    fn is_from_azure(&self) -> bool {
        self.config.is_from_azure()
    }

    fn answer(&self, request: wire::Request) -> BoxFuture<'_, Result<Reply, String>> {
        Box::pin(async move {
            match request {
                wire::Request::Allocate(allocate) => self.allocate(allocate).await,
                wire::Request::Release { attachment } => self.release_attachment(&attachment).await,
                wire::Request::CheckLease { attachment } => self.check(&attachment),
                wire::Request::GcLeases { network, valid } => self.collect_garbage(network, &valid).await,
                _ => Err("that is no request for the ipam role".into()),
            }
        })
    }
}

impl Service {
    pub async fn allocate(&self, allocate: Allocate) -> Result<Reply, String> {
        let Allocate {
            attachment,
            network,
            pod,
            uid,
            netns,
            desired,
        } = allocate;
        let plugin = Some(PluginNote { network, netns });
        let claim = IpRequest {
            sandbox: sandbox_of(&attachment),
            pod,
            desired,
        };
        let granted = self
            .request(Request {
                claim,
                uid,
                ifname: attachment.interface,
                plugin,
            })
            .await;
        granted
            .map(|granted| leased(&granted.leases))
            .map_err(|denial| denial.to_string())
    }

    pub async fn release_attachment(&self, attachment: &Attachment) -> Result<Reply, String> {
        self.release(sandbox_of(attachment), Ending::Release).await?;
        Ok(Reply::Done)
    }

    pub fn check(&self, attachment: &Attachment) -> Result<Reply, String> {
        let (books, claim) = (
            self.keeper.books(),
            IpRequest {
                sandbox: sandbox_of(attachment),
                pod: None,
                desired: Vec::new(),
            },
        );
        let owner = books
            .pool
            .owner_for(&claim)
            .ok_or_else(|| format!("{attachment} holds no address"))?;
        books
            .pool
            .leases_of(owner)
            .map(|leases| leased(&leases))
            .map_err(|refusal| refusal.to_string())
    }

    pub async fn collect_garbage(
        &self,
        network: String,
        valid: &BTreeSet<Attachment>,
    ) -> Result<Reply, String> {
        let valid: BTreeSet<_> = valid.iter().map(sandbox_of).collect();
        let is_on_network = move |note: &Note| {
            note.plugin
                .as_ref()
                .is_some_and(|plugin| plugin.network == network)
        };
        let ended = self.keeper.change(move |books| {
            books.release_where(|owner, note| is_on_network(note) && !valid.contains(&owner.sandbox))
        });
        self.metrics.ended(Ending::Gc, &ended.await?);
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
