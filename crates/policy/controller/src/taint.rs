//! `--remove-taint`: lets workloads onto the node once policy is taken care of.

use std::time::Duration;

use fairlead_k8s::cluster::{ClusterError, Removal, TaintKey, TaintWatch};
use prometheus_client::metrics::counter::Counter;
use tokio::time::sleep;

use fairlead_k8s::cluster::LateCluster;
use fairlead_model::mode::PolicyState;
use fairlead_runtime::RoleContext;
use fairlead_runtime::metrics::Labelled;
use fairlead_runtime::status::{PartStatus, RoleStatus};
use tokio::sync::watch;

const GATE_POLL: Duration = Duration::from_millis(100);
/// After each write, so that a fight over the taint stays cheap. It doubles while attempts fail.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(16);

/// Call it after the CNI installer has been started, whose condition it must see.
pub(crate) fn run(
    key: TaintKey,
    context: RoleContext,
    cluster: LateCluster,
    policy: watch::Receiver<PolicyState>,
) -> impl Future<Output = ()> {
    let removals: Labelled<Counter> = context
        .metrics
        .register("taint_removals", "Attempts to remove the start-up taint");
    _ = ["ok", "error"].map(|result| drop(removals.get_or_create(&[("result", result)])));
    let part = PartStatus::new(&context.status, "taint");
    // Only a taint that cannot be removed makes us unready; an API outage alone does not.
    part.set(None);
    let mut remover = Remover {
        key,
        policy,
        role: context.status,
        part,
        removals,
        pause: PAUSE,
    };
    async move {
        remover
            .follow(cluster.wait().await.watch_taint(&context.node, &remover.key))
            .await;
    }
}

struct Remover {
    key: TaintKey,
    policy: watch::Receiver<PolicyState>,
    role: RoleStatus,
    part: PartStatus,
    removals: Labelled<Counter>,
    pause: Duration,
}

impl Remover {
    async fn follow(&mut self, mut watch: TaintWatch) {
        loop {
            if let Some(removal) = watch.next().await {
                self.remove(&mut watch, &removal).await;
            } else {
                self.part.set(None);
                self.pause = PAUSE;
            }
        }
    }

    /// Returns once the taint is gone or the Node has changed.
    async fn remove(&mut self, watch: &mut TaintWatch, removal: &Removal) {
        loop {
            // The other roles have no say: what the taint keeps off the node may be what they wait for.
            while !(self.policy.borrow().is_in_force && self.role.part_is_met("cni install")) {
                sleep(GATE_POLL).await;
            }
            match watch.remove(removal).await {
                Ok(true) => break,
                Ok(false) => return,
                Err(error) => self.failed(&error),
            }
            sleep(self.pause).await;
            self.pause = (self.pause * 2).min(MAX_PAUSE);
        }
        self.removals.get_or_create(&[("result", "ok")]).inc();
        tracing::info!(key = %self.key, "removed the taint");
        self.part.set(None);
        sleep(PAUSE).await;
    }

    fn failed(&self, error: &ClusterError) {
        self.removals.get_or_create(&[("result", "error")]).inc();
        if self.part.set(Some(error.to_string())) {
            tracing::error!(%error, "the taint stays; will retry");
        }
    }
}
