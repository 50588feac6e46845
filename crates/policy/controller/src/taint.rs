//! Removes the start-up taint of `--remove-taint` once policy is in force, which lets workloads onto the node.

use std::time::Duration;

use fairlead_k8s::cluster::{ClusterError, Removal, TaintKey, TaintWatch};
use prometheus_client::metrics::counter::Counter;
use tokio::time::sleep;

use fairlead_k8s::cluster::DeferredClient;
use fairlead_model::mode::PolicyState;
use fairlead_runtime::RoleContext;
use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::metrics::Labelled;
use fairlead_runtime::status::ReadinessCheck;
use tokio::sync::watch;

const GATE_POLL: Duration = Duration::from_millis(100);
/// This pause follows each write, so that a conflict over the taint stays cheap.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(16);

pub(crate) fn run(
    key: TaintKey,
    context: RoleContext,
    cluster: DeferredClient,
    policy: watch::Receiver<PolicyState>,
    cni_install: Option<ReadinessCheck>,
) -> impl Future<Output = ()> {
    let removals: Labelled<Counter> = context
        .metrics
        .register("taint_removals", "Attempts to remove the start-up taint");
    for result in ["ok", "error"] {
        _ = removals.get_or_create(&[("result", result)]);
    }
    let check = ReadinessCheck::new(&context.status, "taint");
    // Only a taint that cannot be removed makes us unready; an API outage alone does not.
    check.set(None);
    let mut remover = TaintRemover {
        key,
        policy,
        cni_install,
        check,
        removals,
        backoff: Backoff::new(PAUSE, MAX_PAUSE),
    };
    async move {
        remover
            .follow(cluster.wait().await.watch_taint(&context.node, &remover.key))
            .await;
    }
}

struct TaintRemover {
    key: TaintKey,
    policy: watch::Receiver<PolicyState>,
    cni_install: Option<ReadinessCheck>,
    check: ReadinessCheck,
    removals: Labelled<Counter>,
    backoff: Backoff,
}

impl TaintRemover {
    async fn follow(&mut self, mut watch: TaintWatch) {
        loop {
            if let Some(removal) = watch.next().await {
                self.remove(&mut watch, &removal).await;
            } else {
                self.check.set(None);
                self.backoff.reset();
            }
        }
    }

    /// Returns once the taint is gone or the Node has changed.
    async fn remove(&mut self, watch: &mut TaintWatch, removal: &Removal) {
        loop {
            // Other roles' readiness is ignored, because they may be waiting for a pod that the taint keeps off the node.
            while !(self.policy.borrow().is_in_force
                && self.cni_install.as_ref().is_none_or(ReadinessCheck::passes))
            {
                sleep(GATE_POLL).await;
            }
            match watch.remove(removal).await {
                Ok(true) => break,
                Ok(false) => return,
                Err(error) => self.failed(&error),
            }
            sleep(self.backoff.next_delay()).await;
        }
        self.removals.get_or_create(&[("result", "ok")]).inc();
        tracing::info!(key = %self.key, "removed the taint");
        self.check.set(None);
        sleep(PAUSE).await;
    }

    fn failed(&self, error: &ClusterError) {
        self.removals.get_or_create(&[("result", "error")]).inc();
        if self.check.set(Some(error.to_string())) {
            tracing::error!(%error, "the taint stays; will retry");
        }
    }
}
