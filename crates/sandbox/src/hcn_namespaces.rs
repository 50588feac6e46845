//! The liveness check on Windows, where a sandbox is an HCN namespace.
//!
//! A DEL never comes once our conflist is removed, and a binding that outlived its sandbox would give its rules to
//! the address's next pod.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fairlead_runtime::ticker;

use crate::metrics::EndReason;
use crate::{Attachment, Sandbox, Sandboxes};

const INTERVAL: Duration = Duration::from_secs(2);

/// HNS can hang, so it is not asked under the record's lock. Only sandboxes that were known before the listing can
/// be missing from it.
pub(crate) async fn end_gone_sandboxes(sandboxes: Sandboxes) {
    loop {
        ticker::wait(INTERVAL).await;
        let mut gone: BTreeMap<Attachment, String> = (sandboxes.lock().attached.iter())
            .filter_map(|(attachment, sandbox)| Some((attachment.clone(), namespace_of(sandbox)?)))
            .collect();
        let Some(hcn) = fairlead_hns::system().filter(|_| !gone.is_empty()) else {
            continue;
        };
        // The back end reports an HNS that fails.
        let Ok(Ok(listed)) = tokio::task::spawn_blocking(move || fairlead_hns::namespaces(&*hcn)).await
        else {
            continue;
        };
        let listed: BTreeSet<_> = listed.iter().map(ToString::to_string).collect();
        gone.retain(|_, namespace| !listed.contains(namespace));
        sandboxes.end(EndReason::Gone, |record| {
            record.detach(|attachment, sandbox| {
                let is_gone = gone
                    .get(attachment)
                    .is_some_and(|id| Some(id) == namespace_of(sandbox).as_ref());
                if is_gone {
                    tracing::info!(%attachment, "a sandbox went without a DEL");
                }
                is_gone
            })
        });
    }
}

fn namespace_of(sandbox: &Sandbox) -> Option<String> {
    sandbox.host.netns.as_ref()?.hcn_namespace()
}
