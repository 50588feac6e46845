//! Keeps the policy role told of NPM's rules on Linux, while they could matter.

use std::time::Duration;

use crate::leftovers::{Observer, Rules};
use fairlead_model::pod::Pod;
use tokio::time::{Instant, sleep_until};

use crate::Inputs;
use crate::standby::Evidence;
use tokio::sync::watch;

pub(super) async fn run(mut inputs: Inputs, evidence: watch::Sender<Evidence>, period: Duration) {
    let (mut last, mut due, mut last_error) = (Vec::new(), Instant::now(), None);
    let mut observer = Observer::default();
    loop {
        let pods: Vec<Pod> = (inputs
            .local_pods
            .borrow_and_update()
            .as_deref()
            .unwrap_or_default()
            .iter())
        .filter(|pod| pod.is_azure_npm())
        .cloned()
        .collect();
        let matters = inputs.policy.borrow_and_update().is_standing_by || !pods.is_empty();
        if !matters {
            evidence.send_if_modified(|last| std::mem::take(last) != Evidence::Awaited);
        } else if pods != last || due <= Instant::now() {
            let seen;
            (seen, observer) = look(observer).await;
            let error = seen.as_ref().err().cloned();
            if error.is_some() && error != last_error {
                tracing::warn!(error, "cannot tell whether Azure NPM enforces");
            }
            evidence.send_replace(seen.map_or(Evidence::Unreadable, Evidence::Seen));
            (due, last_error) = (Instant::now() + period, error);
        }
        last = pods;
        tokio::select! {
            changed = inputs.local_pods.changed() => if changed.is_err() { return },
            changed = inputs.policy.changed() => if changed.is_err() { return },
            () = sleep_until(due), if matters => {}
        }
    }
}

async fn look(mut observer: Observer) -> (Result<Rules, String>, Observer) {
    let work = move || (observer.rules().map_err(|error| error.to_string()), observer);
    let done = fairlead_runtime::on_own_thread("npm", work).await;
    done.unwrap_or_else(|| (Err("its thread failed".into()), Observer::default()))
}
