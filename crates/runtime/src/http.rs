//! `/healthz`, `/readyz` and `/metrics`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::connections::Connections;
use crate::http_server;
use crate::metrics::Metrics;
use crate::status::Status;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const BIND_RETRY: Duration = Duration::from_secs(2);
const MAX_CONNECTIONS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// `bound` is the outcome of the first attempt to bind `address`.
pub async fn serve(
    address: SocketAddr,
    bound: io::Result<TcpListener>,
    status: Status,
    metrics: Arc<Metrics>,
) {
    let scraped = status.clone();
    let scrape = move || async move {
        scraped.update_metrics();
        let text = metrics.encode().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(header::CONTENT_TYPE, OPENMETRICS)], text))
    };
    serve_routes(
        address,
        bound,
        probes(move || status.report()).route("/metrics", get(scrape)),
    )
    .await;
}

/// `report` says whether we are ready, and gives the text of `/readyz`.
pub fn probes(report: impl Fn() -> (bool, String) + Clone + Send + Sync + 'static) -> Router {
    let readiness = move || async move {
        let (ready, text) = report();
        (
            if ready {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
            text,
        )
    };
    // Health depends on nothing outside: a restart cannot fix the API server or HNS.
    Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(readiness))
}

pub async fn serve_routes(address: SocketAddr, bound: io::Result<TcpListener>, routes: Router) {
    let listener = bind_with_retries(address, bound).await;
    tracing::info!(address = %listener.local_addr().unwrap_or(address), "listening");
    http_server::serve(listener, routes, Connections::new(MAX_CONNECTIONS, IDLE_TIMEOUT)).await;
}

/// `bound` is the outcome of the first attempt.
pub(crate) async fn bind_with_retries(
    address: SocketAddr,
    mut bound: io::Result<TcpListener>,
) -> TcpListener {
    if let Err(error) = &bound {
        tracing::error!(%address, %error, "cannot listen; will retry");
    }
    loop {
        match bound {
            Ok(listener) => return listener,
            Err(_) => tokio::time::sleep(BIND_RETRY).await,
        }
        bound = http_server::bind(address);
    }
}
