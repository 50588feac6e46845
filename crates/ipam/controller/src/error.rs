//! The role's errors. Those of a request reach the pod's Events.

use std::io;
use std::path::PathBuf;

use fairlead_cns::state::StateError;
use fairlead_ipam_pool::AllocationError;
use fairlead_k8s::cluster::ClusterError;
use fairlead_sandbox::PolicyError;
use tokio::task::JoinError;

/// Why a change was undone.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum StoreError {
    /// The text names the file and the cause.
    #[error("{0}")]
    Write(String),
    #[error("the agent is stopping")]
    Stopping,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error(transparent)]
    Pool(AllocationError),
    /// The text adds to the pool's error what the role is waiting for.
    #[error("{1}")]
    NotReady(AllocationError, String),
    #[error("the assignment cannot be saved: {0}")]
    NotSaved(StoreError),
    #[error("the pod cannot be protected, so it gets no address: {0}")]
    NotProtected(PolicyError),
    #[error("the sandbox was released while its request waited")]
    Released,
}

impl RequestError {
    /// These are metric label values, beside those of [`AllocationError`].
    pub const REASONS: [&str; 3] = ["not-saved", "not-protected", "released"];

    pub fn reason(&self) -> &'static str {
        let [not_saved, not_protected, released] = Self::REASONS;
        match self {
            Self::Pool(error) | Self::NotReady(error, _) => error.reason(),
            Self::NotSaved(_) => not_saved,
            Self::NotProtected(_) => not_protected,
            Self::Released => released,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ReleaseError {
    #[error("the release cannot be saved: {0}")]
    NotSaved(StoreError),
    #[error("the agent is not handing out this node's addresses")]
    NotServing,
}

#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    #[error(transparent)]
    Netlink(#[from] io::Error),
    #[error("this system has no HNS")]
    NoHns,
    #[error("cannot list the endpoints: {0}")]
    Hns(Box<dyn std::error::Error + Send + Sync>),
    #[error("the node is slow to say which addresses are in use")]
    Slow,
    #[error(transparent)]
    Task(#[from] JoinError),
}

/// A failure of the work beside requests. It is logged and counted, and the work is tried again.
#[derive(Debug, thiserror::Error)]
pub(super) enum TaskError {
    #[error("the API server did not list the pods in time")]
    ListTimeout,
    #[error("the API server did not take the NodeNetworkConfig's spec in time")]
    SpecTimeout,
    #[error("cannot use {path}: {error}")]
    AsyncDeletes { path: PathBuf, error: io::Error },
    #[error("HNS does not answer about the endpoint of {0}")]
    DeleteTimeout(String),
    #[error("cannot delete the endpoint {endpoint} of {sandbox}: {error}")]
    DeleteEndpoint {
        endpoint: String,
        sandbox: String,
        error: Box<dyn std::error::Error + Send + Sync>,
    },
    #[error(transparent)]
    Cluster(Box<ClusterError>),
    #[error(transparent)]
    AzureState(#[from] StateError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Release(#[from] ReleaseError),
    #[error(transparent)]
    Task(#[from] JoinError),
}
