//! The one cache of this node's Pod objects, for every role that needs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairlead_model::pod::Pod;
use fairlead_model::{Change, Delta, Uid};
use tokio::sync::watch;

/// The value is `None` until the pods are listed. Pods on the host's network and finished ones are included.
pub type LocalPods = watch::Receiver<Option<Arc<[Pod]>>>;

#[derive(Default)]
pub struct LocalPodCache {
    pods: BTreeMap<Uid, Pod>,
    is_synced: bool,
    published: watch::Sender<Option<Arc<[Pod]>>>,
}

impl LocalPodCache {
    pub fn subscribe(&self) -> LocalPods {
        self.published.subscribe()
    }

    pub fn apply(&mut self, changes: &[Change]) {
        let mut has_changed = false;
        for change in changes {
            let Change::LocalPods(delta) = change else {
                continue;
            };
            has_changed = true;
            match delta {
                Delta::Put(pod) => _ = self.pods.insert(pod.uid.clone(), pod.clone()),
                Delta::Delete(uid) => _ = self.pods.remove(uid),
                Delta::Replace(pods) => {
                    self.pods = pods.iter().map(|pod| (pod.uid.clone(), pod.clone())).collect();
                    self.is_synced = true;
                }
            }
        }
        if has_changed && self.is_synced {
            self.published
                .send_replace(Some(self.pods.values().cloned().collect()));
        }
    }
}
