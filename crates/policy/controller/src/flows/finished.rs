//! Reads the addresses of other nodes' pods that finished before they were reported to run.
//!
//! The watch leaves finished pods out, so it shows such a pod as deleted while it still had no address.

use std::time::Duration;

use fairlead_k8s::cluster::DeferredClient;
use fairlead_model::pod::Pod;
use fairlead_policy_flows::{NAMING_PERIOD, Timestamp};
use tokio::sync::mpsc;

/// Every node may ask about the same pod.
const REQUEST_INTERVAL: Duration = Duration::from_millis(250);
/// A pod that waited behind more than these would be too late to name its flows.
pub(super) const MAX_WAITING: usize = (NAMING_PERIOD.as_millis() / REQUEST_INTERVAL.as_millis()) as usize;

#[derive(Clone, Debug)]
pub(super) struct FinishedPod {
    pub pod: Pod,
    /// The time at which it left the watch.
    pub ended: Timestamp,
}

pub(super) async fn read(
    cluster: DeferredClient,
    mut wanted: mpsc::Receiver<FinishedPod>,
    found: mpsc::UnboundedSender<FinishedPod>,
) {
    while let Some(FinishedPod { pod, ended }) = wanted.recv().await {
        let node = pod.node.as_deref().unwrap_or_default();
        match cluster.wait().await.local_pod(node, &pod.name).await {
            Ok(Some(read)) if read.uid == pod.uid => _ = found.send(FinishedPod { pod: read, ended }),
            Ok(_) => {}
            Err(error) => {
                tracing::debug!(%error, pod = %pod.name, "a finished pod's flows may lack its name")
            }
        }
        tokio::time::sleep(REQUEST_INTERVAL).await;
    }
}
