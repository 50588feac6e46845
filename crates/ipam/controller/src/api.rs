//! Serves CNS's API to Azure's plugins.

use std::sync::Arc;
use std::time::Duration;

use fairlead_cns::api::{self, ApiError, Assignment, Backend, Code, Endpoint, PoolSummary, Update};
use fairlead_cns::state::Endpoints;
use fairlead_model::lease::{AddressStatus, IpRequest, Sandbox};
use fairlead_model::pool_config::Kind;
use fairlead_runtime::connections::Connections;
use fairlead_runtime::http_server;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::Service;
use super::error::{ReleaseError, RequestError};
use super::metrics::ReleaseReason;
use super::service::{Allocated, Request};

/// The wireserver's answer, or the fallback for it, comes well within this.
const HOST_TIMEOUT: Duration = Duration::from_secs(5);
/// This is more than the pods that a node can hold.
const MAX_CONNECTIONS: usize = 256;
/// This is longer than the routes wait for a body, so that a slow client is told why.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) async fn serve(service: Arc<Service>, listener: Option<TcpListener>) {
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    let options = api::Options {
        manage_endpoint_state: service.config.cns.manage_endpoint_state,
    };
    let routes = api::router(Arc::new(Api(service)), options);
    http_server::serve(listener, routes, Connections::new(MAX_CONNECTIONS, IDLE_TIMEOUT)).await;
}

struct Api(Arc<Service>);

impl Api {
    async fn change_endpoints<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Endpoints) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let changed = self
            .0
            .store
            .change(|state| state.endpoints.as_mut().map(Arc::make_mut).map(change))
            .await;
        let changed =
            changed.map_err(|error| unexpected(format!("the endpoint cannot be saved: {error}")))?;
        changed.ok_or_else(|| unexpected("the agent does not keep this node's endpoints".into()))
    }
}

impl Backend for Api {
    async fn request(&self, ip_request: IpRequest, ifname: String) -> Result<Assignment, ApiError> {
        let mut host = self.0.host.subscribe();
        let host = timeout(HOST_TIMEOUT, host.wait_for(Option::is_some))
            .await
            .ok()
            .and_then(|host| *host.ok()?);
        let host = host.ok_or_else(|| unexpected("the node's own interface is not known yet".into()))?;
        let is_azure_vnet = ifname.is_empty();
        match self
            .0
            .request(Request {
                ip_request,
                uid: None,
                ifname,
                network: None,
                netns: None,
            })
            .await
        {
            Ok(Allocated { mut leases, acls }) => {
                // Outside an overlay, `azure-vnet` derives the node's IPv4 route and rules from the last entry.
                if is_azure_vnet && leases.iter().all(|lease| lease.container.kind != Kind::Overlay) {
                    leases.sort_by_key(|lease| lease.address.is_ipv4());
                }
                Ok(Assignment { leases, host, acls })
            }
            Err(error @ (RequestError::Pool(_) | RequestError::NotReady(..))) => Err(ApiError {
                code: Code::AllocationFailed,
                message: error.to_string(),
            }),
            Err(error) => Err(unexpected(error.to_string())),
        }
    }

    async fn release(&self, sandbox: Sandbox) -> Result<(), ApiError> {
        match self.0.release(sandbox, ReleaseReason::Release).await {
            // A failed DEL would keep the kubelet from freeing the disk. The owner stays until it is reclaimed.
            Ok(()) | Err(ReleaseError::NotSaved(_)) => Ok(()),
            Err(error) => Err(unexpected(error.to_string())),
        }
    }

    async fn endpoint(&self, id: String) -> Option<Endpoint> {
        self.0.store.state().endpoints.as_ref()?.get(&id)
    }

    async fn update_endpoint(&self, id: String, update: Update) -> Result<(), ApiError> {
        self.change_endpoints(move |endpoints| endpoints.update(&id, update))
            .await
    }

    async fn delete_endpoint(&self, id: String) -> Result<bool, ApiError> {
        self.change_endpoints(move |endpoints| endpoints.delete(&id))
            .await
    }

    async fn address_statuses(&self) -> Vec<AddressStatus> {
        self.0.store.state().pool.address_statuses()
    }

    async fn pool_summary(&self) -> PoolSummary {
        let pool = &self.0.store.state().pool;
        let containers = pool
            .pool_config()
            .map_or(0, |pool_config| pool_config.containers.len());
        PoolSummary {
            containers,
            families: pool.families().len(),
        }
    }

    fn observe(&self, route: &'static str, verb: &'static str, code: &'static str, elapsed: Duration) {
        self.0.metrics.observe_route(route, verb, code, elapsed);
    }
}

fn unexpected(message: String) -> ApiError {
    ApiError {
        code: Code::Unexpected,
        message,
    }
}
