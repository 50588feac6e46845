//! Passes each request on the socket to the role that answers it.

use std::sync::Arc;

use crate::wire::{Reply, Request};

use super::handler::Handler;
use super::metrics::CniMetrics;

/// The ipam role, which answers the plugin when that is called as an IPAM plugin.
pub trait IpamHandler: Send + Sync {
    /// If so, Azure's plugins call it and ours does not.
    fn is_from_azure(&self) -> bool;
    fn answer(&self, request: Request) -> futures::future::BoxFuture<'_, Result<Reply, String>>;
}

pub(super) struct Desk {
    pub policy: Option<Handler>,
    pub ipam: Option<Arc<dyn IpamHandler>>,
    pub metrics: Arc<CniMetrics>,
}

impl Desk {
    /// `hang_up` completes if the plugin goes away.
    pub async fn answer(&self, request: Request, hang_up: impl Future) -> Result<Reply, String> {
        let policy = || {
            self.policy
                .as_ref()
                .ok_or("the agent does not run the policy role")
        };
        let ipam = || self.ipam.as_ref().ok_or("the agent does not run the ipam role");
        let (command, result) = match request {
            Request::Add(add) => ("add", policy()?.add(&add, hang_up).await),
            Request::Del { attachment } => ("del", policy()?.del(&attachment).await),
            Request::Gc { network, valid } => ("gc", policy()?.gc(&network, &valid).await),
            Request::Check {
                attachment,
                addresses,
            } => ("check", policy()?.check(&attachment, &addresses).await),
            Request::Allocate(_) => {
                return tokio::select! {
                    biased;
                    _ = hang_up => Err("the plugin stopped waiting".into()),
                    reply = ipam()?.answer(request) => reply,
                };
            }
            Request::Release { .. } | Request::CheckLease { .. } | Request::GcLeases { .. } => {
                return ipam()?.answer(request).await;
            }
        };
        self.metrics.requests(command, result.is_ok()).inc();
        result.map(|()| Reply::Done)
    }
}
