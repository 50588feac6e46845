//! The loopback port on which the agent gives its status and its flows.
//!
//! It asks for no credentials. A workstation reaches it by port forwarding, so the API server decides who may ask.

use std::io::{self, BufWriter};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use crate::connections::Connections;
use crate::{http, http_server};

/// A GET gives what `fairlead status -o json` prints on the node.
pub const STATUS_ROUTE: &str = "/v1/status";
/// Each connection may hold a copy of the whole flow record.
const MAX_CONNECTIONS: usize = 16;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A port that is taken is retried, since enforcement does not depend on it.
pub async fn serve(address: SocketAddr, routes: Router) {
    let listener = http::bind_with_retries(address, http_server::bind(address)).await;
    tracing::info!(%address, "serving queries");
    let routes = routes.layer(middleware::from_fn(require_loopback_host));
    let connections = Connections::new(MAX_CONNECTIONS, IDLE_TIMEOUT);
    // With `route_localnet`, which kube-proxy sets, a pod can address the node's loopback.
    http_server::serve_only(listener, routes, connections, |peer| peer.ip().is_loopback()).await;
}

/// Answers with `value`. A record repeats its labels, so gzip spares the API server most of the bytes.
pub async fn json(value: impl Serialize + Send + 'static, request: &HeaderMap) -> Response {
    let accepted = request.get(header::ACCEPT_ENCODING);
    let gzip = accepted.is_some_and(|list| list.to_str().is_ok_and(|list| list.contains("gzip")));
    let encode = move || -> io::Result<Vec<u8>> {
        if !gzip {
            return Ok(serde_json::to_vec(&value)?);
        }
        let mut encoder = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
        serde_json::to_writer(&mut encoder, &value)?;
        encoder.into_inner()?.finish()
    };
    let Ok(Ok(body)) = tokio::task::spawn_blocking(encode).await else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    let encoding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    ([(header::CONTENT_TYPE, "application/json")], encoding, body).into_response()
}

/// A web page could otherwise read the port through DNS rebinding, on a workstation that forwards it.
async fn require_loopback_host(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST);
    let authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_loopback = |host: &str| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    };
    if authority.is_some_and(|authority| is_loopback(authority.host())) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "the Host header must name loopback").into_response()
    }
}
