//! Passes each request on the socket to the role that answers it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_runtime::Role;
use fairlead_sandbox::{PolicyError, SaveError};
use futures::future::BoxFuture;

use super::handler::Handler;
use super::metrics::CniMetrics;
use crate::wire::{Allocate, Attachment, Reply, Request, WireError};

/// What the plugin asks when it is called as an IPAM plugin.
#[derive(Debug)]
pub enum IpamRequest {
    Allocate(Allocate),
    Release(Attachment),
    Check(Attachment),
    Gc {
        network: String,
        valid: BTreeSet<Attachment>,
    },
}

/// The ipam role's own error, whose type this crate cannot name.
pub type IpamError = Box<dyn std::error::Error + Send + Sync>;

/// The ipam role implements this.
pub trait IpamHandler: Send + Sync {
    /// If the pool is Azure's, then Azure's plugins call the role and ours does not.
    fn is_from_azure(&self) -> bool;
    fn answer(&self, request: IpamRequest) -> BoxFuture<'_, Result<Reply, IpamError>>;
}

/// Why a request is refused. The text reaches the pod's Events.
#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("the agent cannot use the request: {0}")]
    Unreadable(WireError),
    #[error("the agent does not run the {0} role")]
    NoRole(Role),
    #[error("fairlead is an IPAM plugin only on Linux")]
    NoIpamPlugin,
    #[error("the plugin stopped waiting")]
    HungUp,
    #[error("the agent has no binding of {0} to {1:?}")]
    NotBound(Attachment, BTreeSet<IpAddr>),
    #[error("the agent's disk did not take its bindings in time")]
    SaveTimeout,
    #[error(transparent)]
    Save(#[from] SaveError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("{0}")]
    Ipam(IpamError),
}

pub(super) struct RequestRouter {
    pub policy: Option<Handler>,
    pub ipam: Option<Arc<dyn IpamHandler>>,
    pub metrics: Arc<CniMetrics>,
}

impl RequestRouter {
    /// `hang_up` completes if the plugin goes away.
    pub async fn answer(&self, request: Request, hang_up: impl Future) -> Result<Reply, RequestError> {
        let policy = || self.policy.as_ref().ok_or(RequestError::NoRole(Role::Policy));
        let (command, result) = match request {
            Request::Add(add) => ("add", policy()?.add(&add, hang_up).await),
            Request::Del { attachment } => ("del", policy()?.del(attachment).await),
            Request::Gc { network, valid } => ("gc", policy()?.gc(&network, &valid).await),
            Request::Check {
                attachment,
                addresses,
            } => ("check", policy()?.check(&attachment, &addresses).await),
            Request::Allocate(allocate) => {
                return tokio::select! {
                    biased;
                    _ = hang_up => Err(RequestError::HungUp),
                    reply = self.ask_ipam(IpamRequest::Allocate(allocate)) => reply,
                };
            }
            Request::Release { attachment } => return self.ask_ipam(IpamRequest::Release(attachment)).await,
            Request::CheckLease { attachment } => return self.ask_ipam(IpamRequest::Check(attachment)).await,
            Request::GcLeases { network, valid } => {
                return self.ask_ipam(IpamRequest::Gc { network, valid }).await;
            }
        };
        self.metrics.requests(command, result.is_ok()).inc();
        result.map(|()| Reply::Done)
    }

    async fn ask_ipam(&self, request: IpamRequest) -> Result<Reply, RequestError> {
        if cfg!(windows) {
            return Err(RequestError::NoIpamPlugin);
        }
        let ipam = self.ipam.as_ref().ok_or(RequestError::NoRole(Role::Ipam))?;
        ipam.answer(request).await.map_err(RequestError::Ipam)
    }
}
