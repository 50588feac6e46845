//! Gives the flow record and the status to `fairlead flows` and `fairlead status --cluster`.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::SystemTime;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::get;
use fairlead_policy_controller::{FlowReader, read_saved_flows};
use fairlead_policy_flows::{Answer, FLOWS_ROUTE, NOT_ON_WINDOWS, Query};
use fairlead_runtime::query_port::{self, STATUS_ROUTE};
use fairlead_runtime::status::Status;
#[cfg(target_os = "linux")]
use fairlead_runtime::status_socket;

#[cfg(target_os = "linux")]
const SOCKET: &str = "flows";

/// Only the policy role has a record.
pub(crate) async fn serve_port(
    address: SocketAddr,
    node: String,
    status: Status,
    record: Option<FlowReader>,
) {
    let name = node.clone();
    let flows = move |uri: Uri, headers: HeaderMap| async move {
        let query = match Query::parse(uri.query().unwrap_or_default()) {
            Ok(query) => query,
            Err(error) => return (StatusCode::BAD_REQUEST, error.to_string()).into_response(),
        };
        let answer = match record {
            _ if cfg!(windows) => Some(empty_answer(name, NOT_ON_WINDOWS)),
            None => Some(empty_answer(name, "the agent does not run the policy role")),
            Some(record) => record.answer(query).await,
        };
        match answer {
            Some(answer) => query_port::json(answer, &headers).await,
            None => (StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping").into_response(),
        }
    };
    let overview =
        move |headers: HeaderMap| async move { query_port::json(status.overview(&node), &headers).await };
    let routes = Router::new()
        .route(FLOWS_ROUTE, get(flows))
        .route(STATUS_ROUTE, get(overview));
    query_port::serve(address, routes).await;
}

fn empty_answer(node: String, reason: &str) -> Answer {
    Answer {
        node,
        os: std::env::consts::OS.into(),
        time: SystemTime::now().into(),
        not_recording: Some(reason.into()),
        ..Answer::default()
    }
}

/// Enforcement does not depend on the socket, so the agent runs on without it.
#[cfg(target_os = "linux")]
pub(crate) async fn serve_socket(flows: FlowReader, state_dir: std::path::PathBuf) {
    let document = || async { serde_json::to_vec(&flows.answer(Query::default()).await?).ok() };
    if let Err(error) = status_socket::serve_document(&state_dir, SOCKET, document).await {
        tracing::warn!(%error, "cannot bind the socket of the flow record");
    }
    std::future::pending().await
}

/// Asks the agent that has this state directory, or else reads the record that it last saved.
pub fn read_flows(state_dir: &Path) -> io::Result<Answer> {
    #[cfg(target_os = "linux")]
    if let Some(document) = status_socket::read_document(state_dir, SOCKET) {
        return Ok(serde_json::from_slice(&document?)?);
    }
    read_saved_flows(state_dir)
}
