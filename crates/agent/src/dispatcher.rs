//! Hands each role its share of the source's changes.

use fairlead_k8s::Report;
use fairlead_model::Change;
use fairlead_runtime::source_health::SourceHealth;
use fairlead_sandbox::{LocalPodCache, Sandboxes};
use tokio::sync::mpsc::{Receiver, UnboundedSender};

/// The queues to the roles are unbounded, so that a stalled role cannot hold up another.
#[derive(Default)]
pub(crate) struct Dispatcher {
    pub local_pods: LocalPodCache,
    pub sandboxes: Option<Sandboxes>,
    pub snat: Option<UnboundedSender<Change>>,
    pub policy: Option<UnboundedSender<Vec<Change>>>,
    pub ipam: Option<UnboundedSender<Vec<Change>>>,
}

impl Dispatcher {
    pub async fn run(mut self, mut reports: Receiver<Report>, health: SourceHealth) {
        while let Some(report) = reports.recv().await {
            match report {
                Report::Changes { resource, changes } => {
                    health.received(resource, &changes);
                    self.deliver(changes);
                }
                Report::LastKnown(change) => self.deliver(vec![*change]),
                Report::Stale { resource, since } => health.stale(resource, since),
                Report::Failure { resource, message } => health.failed(resource, &message),
                Report::Unreadable { resource, objects } => health.unreadable(resource, &objects),
                Report::Unsupported(policies) => health.unsupported(&policies),
            }
        }
    }

    fn deliver(&mut self, changes: Vec<Change>) {
        let select = |is_wanted: fn(&Change) -> bool| -> Vec<_> {
            changes
                .iter()
                .filter(|change| is_wanted(change))
                .cloned()
                .collect()
        };
        let for_snat = select(|change| matches!(change, Change::Node(_) | Change::NetworkConfig(_)));
        let for_ipam = select(|change| {
            matches!(
                change,
                Change::Node(_) | Change::NetworkConfig(_) | Change::SubnetStates(_)
            )
        });
        let local_pods = select(|change| matches!(change, Change::LocalPods(_)));

        if let Some(sandboxes) = &self.sandboxes {
            sandboxes.discover_listed(&local_pods);
        }
        // A pod can start once it is in the cache, so the policies that came with it must be queued first.
        if let Some(policy) = self.policy.as_ref().filter(|_| !changes.is_empty()) {
            _ = policy.send(changes);
        }
        // IPAM reads the cache after its changes, so it never sees a pool config that is newer than the pods.
        self.local_pods.apply(&local_pods);
        if let Some(ipam) = self.ipam.as_ref().filter(|_| !for_ipam.is_empty()) {
            _ = ipam.send(for_ipam);
        }
        if let Some(snat) = &self.snat {
            for change in for_snat {
                _ = snat.send(change);
            }
        }
    }
}
