//! Applies the DELs that the plugin left as files because the agent did not confirm them.

use std::time::Duration;

use fairlead_runtime::ticker;
use fairlead_sandbox::Sandboxes;
use tokio::sync::watch;

use crate::missed::MissedDels;

const INTERVAL: Duration = Duration::from_secs(2);

/// A file is removed only once its DEL is on disk, and only by the agent that has the socket.
pub(super) async fn replay(missed: MissedDels, sandboxes: Sandboxes, serving: watch::Receiver<bool>) {
    loop {
        let listed = missed.list();
        if !listed.is_empty() {
            sandboxes.detach(|| missed.list());
            if *serving.borrow() && sandboxes.saved().await.is_ok() {
                for attachment in &listed {
                    missed.forget(attachment);
                }
            }
        }
        ticker::wait(INTERVAL).await;
    }
}
