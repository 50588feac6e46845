//! Applies the ADDs and DELs that the plugin left as files because the agent did not confirm them.

use fairlead_runtime::ticker;
use fairlead_sandbox::Sandboxes;
use tokio::sync::watch;

use crate::missed::MissedDels;
use crate::missed_adds::MissedAdds;

/// A file is removed only once its call is on disk, and only by the agent that has the socket.
pub(super) async fn replay(
    dels: MissedDels,
    adds: MissedAdds,
    sandboxes: Sandboxes,
    serving: watch::Receiver<bool>,
) {
    let mut pods = sandboxes.local_pods();
    loop {
        let deleted = dels.list();
        if !deleted.is_empty() {
            sandboxes.detach(|| dels.list());
        }
        pods.mark_unchanged();
        if *serving.borrow() {
            adds.remove_outdated();
        }
        let has_adds = !adds.list().is_empty();
        if has_adds || !deleted.is_empty() {
            sandboxes.plugin_called(false);
        }
        let added = if has_adds {
            sandboxes.attach_missed(|| adds.list())
        } else {
            Vec::new()
        };
        let has_changed = !deleted.is_empty() || !added.is_empty();
        if has_changed && *serving.borrow() && sandboxes.saved().await.is_ok() {
            deleted.iter().for_each(|attachment| dels.forget(attachment));
            added.iter().for_each(|attachment| adds.forget(attachment));
        }
        tokio::select! {
            () = ticker::wait(ticker::IDLE_PERIOD) => {}
            // A running sandbox may be waiting for its Pod.
            Ok(()) = pods.changed() => {}
        }
    }
}
