//! Gives the flow record to `fairlead flows` on this node.

use std::io;
use std::path::Path;

#[cfg(target_os = "linux")]
use fairlead_policy_controller::FlowReader;
use fairlead_policy_controller::read_saved_flows;
use fairlead_policy_flows::Answer;
#[cfg(target_os = "linux")]
use fairlead_runtime::status_socket;

#[cfg(target_os = "linux")]
const SOCKET: &str = "flows";

/// Enforcement does not depend on the socket, so the agent runs on without it.
#[cfg(target_os = "linux")]
pub(crate) async fn serve(flows: FlowReader, state_dir: std::path::PathBuf) {
    let document = || async { serde_json::to_vec(&flows.answer().await?).ok() };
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
