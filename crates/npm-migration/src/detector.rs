//! The NPM detector. On Linux, it polls NPM's rules while NPM has a pod here or the policy role stands by.

use std::time::Duration;

use fairlead_model::pod::Pod;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::Inputs;
use crate::error::Error;
use crate::rules::{RuleReader, RuleState, Rules};

pub(crate) async fn run(mut inputs: Inputs, rule_state: watch::Sender<RuleState>, interval: Duration) {
    let mut reader = RuleReader::default();
    let mut last_pods = Vec::new();
    let mut last_error = None;
    let mut due = Instant::now();
    loop {
        let pods = npm_pods(
            inputs
                .local_pods
                .borrow_and_update()
                .as_deref()
                .unwrap_or_default(),
        );
        let is_needed = inputs.policy.borrow_and_update().is_standing_by || !pods.is_empty();
        if !is_needed {
            rule_state.send_if_modified(|state| std::mem::take(state) != RuleState::NotReadYet);
        } else if pods != last_pods || due <= Instant::now() {
            let rules = read_on_own_thread(&mut reader).await;
            let error = rules.as_ref().err().map(Error::to_string);
            if error.is_some() && error != last_error {
                tracing::warn!(error, "cannot tell whether Azure NPM enforces");
            }
            rule_state.send_replace(rules.map_or(RuleState::Unreadable, RuleState::Known));
            due = Instant::now() + interval;
            last_error = error;
        }
        last_pods = pods;
        tokio::select! {
            changed = inputs.local_pods.changed() => if changed.is_err() { return },
            changed = inputs.policy.changed() => if changed.is_err() { return },
            () = sleep_until(due), if is_needed => {}
        }
    }
}

fn npm_pods(pods: &[Pod]) -> Vec<Pod> {
    pods.iter().filter(|pod| pod.is_azure_npm()).cloned().collect()
}

async fn read_on_own_thread(reader: &mut RuleReader) -> Result<Rules, Error> {
    let mut moved = std::mem::take(reader);
    let work = move || (moved.read(), moved);
    let (rules, returned) = fairlead_runtime::run_on_thread("npm", work)
        .await
        .ok_or(Error::ThreadFailed)?;
    *reader = returned;
    rules
}
