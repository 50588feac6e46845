//! `cluster-policies.json`: the ClusterNetworkPolicies as they were last read.
//!
//! An agent that may not list them must neither hold up new pods nor drop the guardrails that were in force. A
//! saved plan has rules only for the pods of its time, so the objects themselves are saved too.

use std::sync::Arc;
use std::time::Duration;

use fairlead_k8s::cluster::{ClusterPolicyObjects, LastKnown};
use fairlead_model::plan::NodePlan;
use fairlead_runtime::state::{StateDir, StateFile};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};

use crate::cluster_policies;

pub const FILE: &str = "cluster-policies.json";
const VERSION: u64 = 1;
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct SavedClusterPolicies {
    file: StateFile<ClusterPolicyObjects>,
    last_known: LastKnown,
}

impl SavedClusterPolicies {
    pub fn open(dir: &StateDir, saved_plan: Option<&NodePlan>) -> Self {
        let (file, saved) = dir.open::<ClusterPolicyObjects>(FILE, VERSION);
        let saved = saved.unwrap_or_default();
        let mut pods = saved_plan.into_iter().flat_map(|plan| plan.endpoints.values());
        let is_lost = saved.is_empty() && pods.any(|pod| cluster_policies::of(pod).next().is_some());
        Self {
            file,
            last_known: LastKnown::new((!is_lost).then_some(saved)),
        }
    }

    pub fn last_known(&self) -> LastKnown {
        self.last_known.clone()
    }

    /// Call it before the source starts. A cluster that never had such a policy gets no file.
    pub fn spawn(self, tasks: &mut JoinSet<()>) {
        let changes = self.last_known.subscribe();
        tasks.spawn(async move {
            // The channel must stay open with manifests too, where no source holds it.
            let _sender = self.last_known;
            save_changes(Arc::new(self.file), changes).await;
        });
    }
}

async fn save_changes(
    file: Arc<StateFile<ClusterPolicyObjects>>,
    mut changes: watch::Receiver<Option<ClusterPolicyObjects>>,
) {
    while changes.changed().await.is_ok() {
        let objects = changes.borrow_and_update().clone().unwrap_or_default();
        let file = file.clone();
        if !spawn_blocking(move || file.save(&objects)).await.unwrap_or(false) {
            _ = tokio::time::timeout(RETRY_INTERVAL, changes.changed()).await;
            changes.mark_changed();
        }
    }
}
