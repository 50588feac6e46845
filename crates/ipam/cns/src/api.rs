//! CNS's REST API, as `azure-vnet`, `azure-ipam` and CNS's own debug client call it.
//!
//! An error is HTTP 200 with a code in the body. The plugins take a 404 as a sign to fall back to the
//! singular routes, so only an unknown path gets one.

mod addresses;
mod debug;
mod endpoints;
mod reply;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use fairlead_model::lease::{AddressStatus, IpRequest, Lease, Sandbox};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;

pub use crate::state::{Endpoint, Update};
pub use crate::wireserver::HostInterface;
use addresses::Form;
pub use reply::{ApiError, Code};
use reply::{Rejection, Reply};

/// The plugins call this port, whatever their conflist says.
pub const DEFAULT_PORT: u16 = 10090;
/// A real request has well under 1 KiB.
pub const MAX_REQUEST_BYTES: usize = 64 << 10;
/// The plugins have given up by this time.
const BODY_TIMEOUT: Duration = Duration::from_secs(15);
const ENDPOINTS: &str = "/network/endpoints/";

const ROUTES: [(&str, Route); 8] = [
    ("/network/requestipconfigs", Route::Request(Form::Plural)),
    ("/network/requestipconfig", Route::Request(Form::Singular)),
    ("/network/releaseipconfigs", Route::Release(Form::Plural)),
    ("/network/releaseipconfig", Route::Release(Form::Singular)),
    (ENDPOINTS, Route::Endpoint),
    ("/debug/ipaddresses", Route::Addresses),
    ("/debug/podcontext", Route::PodContext),
    ("/debug/restdata", Route::RestData),
];

/// What the routes ask of the agent. A future is dropped if its caller hangs up.
pub trait Backend: Send + Sync + 'static {
    /// `ifname` is the name under which the endpoint record gets the addresses; `azure-vnet` gives none.
    fn request(
        &self,
        ip_request: IpRequest,
        ifname: String,
    ) -> impl Future<Output = Result<Assignment, ApiError>> + Send;
    /// Releasing an unknown sandbox succeeds.
    fn release(&self, sandbox: Sandbox) -> impl Future<Output = Result<(), ApiError>> + Send;
    fn endpoint(&self, id: String) -> impl Future<Output = Option<Endpoint>> + Send;
    fn update_endpoint(
        &self,
        id: String,
        update: Update,
    ) -> impl Future<Output = Result<(), ApiError>> + Send;
    /// Returns whether there was a record. It frees no address.
    fn delete_endpoint(&self, id: String) -> impl Future<Output = Result<bool, ApiError>> + Send;
    fn address_statuses(&self) -> impl Future<Output = Vec<AddressStatus>> + Send;
    fn pool_summary(&self) -> impl Future<Output = PoolSummary> + Send;
    /// This is called once for each reply. The labels come from short fixed lists, never from the request.
    fn observe(&self, route: &'static str, verb: &'static str, code: &'static str, elapsed: Duration);
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub manage_endpoint_state: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub leases: Vec<Lease>,
    pub host: HostInterface,
    /// The endpoint's initial HNS ACLs, each as a flat object of settings.
    pub acls: Vec<Value>,
}

/// How many network containers and IP families the pool has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSummary {
    pub containers: usize,
    pub families: usize,
}

#[derive(Clone, Copy)]
enum Route {
    Request(Form),
    Release(Form),
    Endpoint,
    Addresses,
    PodContext,
    RestData,
}

pub fn router<B: Backend>(backend: Arc<B>, options: Options) -> Router {
    ROUTES
        .into_iter()
        .fold(Router::new(), |mut router, (path, route)| {
            let backend = Arc::clone(&backend);
            let handler = any(move |request: Request| {
                let backend = Arc::clone(&backend);
                async move { serve(&*backend, options, path, route, request).await }
            });
            if path == ENDPOINTS {
                router = router.route(&format!("{ENDPOINTS}{{*id}}"), handler.clone());
            }
            router.route(path, handler)
        })
}

async fn serve(
    backend: &impl Backend,
    options: Options,
    path: &'static str,
    route: Route,
    request: Request,
) -> Response {
    let started = Instant::now();
    let verb = verb(request.method());
    let answer = answer(backend, options, route, request).await;
    let code = answer
        .as_ref()
        .map_or(Code::InvalidRequest.name(), Reply::code_name);
    backend.observe(path, verb, code, started.elapsed());
    answer.into_response()
}

async fn answer(
    backend: &impl Backend,
    options: Options,
    route: Route,
    request: Request,
) -> Result<Reply, Rejection> {
    let (head, body) = request.into_parts();
    let body = read(body).await?;
    Ok(match route {
        Route::Request(form) => addresses::request(backend, options, form, &body).await?,
        Route::Release(form) => addresses::release(backend, options, form, &body).await?,
        Route::Endpoint => {
            let id = head.uri.path().strip_prefix(ENDPOINTS).unwrap_or_default();
            endpoints::answer(backend, options, &head.method, id, &body).await?
        }
        Route::Addresses => debug::addresses(backend, options, &body).await?,
        Route::PodContext => debug::pod_context(&backend.address_statuses().await),
        Route::RestData => debug::rest_data(&backend.address_statuses().await, options),
    })
}

async fn read(body: Body) -> Result<Bytes, Rejection> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_REQUEST_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Rejection(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("it has more than {MAX_REQUEST_BYTES} bytes"),
        )),
        Ok(Err(error)) => Err(Rejection(StatusCode::BAD_REQUEST, error.to_string())),
        Err(_) => Err(Rejection(
            StatusCode::REQUEST_TIMEOUT,
            format!("it took more than {BODY_TIMEOUT:?}"),
        )),
    }
}

fn verb(method: &Method) -> &'static str {
    ["GET", "POST", "PATCH", "DELETE", "PUT", "HEAD"]
        .into_iter()
        .find(|verb| method == verb)
        .unwrap_or("OTHER")
}
