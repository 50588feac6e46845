//! The shared handle to the record. Every change is passed on to the policy controller and the checkpoint.

mod missed_adds;
mod recovery;
mod unidentified;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fairlead_model::lease::{self, Owner};
use fairlead_model::pod::{Liveness, Pod};
use fairlead_runtime::metrics::{self, Metrics};
use fairlead_runtime::state::StateDir;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

pub use self::missed_adds::MissedAdd;
use self::unidentified::PluginCoverage;
use crate::checkpoint::{SaveError, Writer};
use crate::feed::{Feed, Request};
use crate::liveness::link_check;
use crate::metrics::{EndReason, SandboxMetrics};
use crate::record::Record;
use crate::{Attachment, LinksByAddress, LocalPods, NetnsFile, Sandbox, gc};

/// What the record needs before its first bindings are complete.
pub struct Inputs {
    pub local_pods: LocalPods,
    /// The sandboxes in IPAM's checkpoint.
    pub allocated: BTreeMap<lease::Sandbox, Sandbox>,
    /// The DELs that came while no agent ran.
    pub missed_dels: BTreeSet<Attachment>,
    /// The pods that the saved plan shows as bound, each with its addresses. They stand in for a lost checkpoint.
    pub last_bound: Vec<Pod>,
}

/// What becomes of the tracked connections of an address that a change gives to a sandbox.
#[derive(Clone, Copy, PartialEq)]
enum Flows {
    Forget,
    Keep,
}

#[derive(Clone)]
pub struct Sandboxes(Arc<Shared>);

struct Shared {
    record: Mutex<Record>,
    local_pods: LocalPods,
    feed: mpsc::UnboundedSender<Request>,
    checkpoint: Arc<Writer>,
    metrics: SandboxMetrics,
    plugin: Mutex<PluginCoverage>,
}

impl Sandboxes {
    /// Restores the record and starts its tasks. This is the only source of a [`Feed`], and the feed already
    /// holds the restored bindings, so no plan is ever computed without them.
    pub fn restore(
        state: &StateDir,
        metrics: &Metrics,
        inputs: Inputs,
        tasks: &mut JoinSet<()>,
    ) -> (Self, Feed) {
        let metrics = SandboxMetrics::new(metrics);
        let (checkpoint, saved, has_rebooted) = Writer::open(state);
        let is_lost = saved.is_none();
        let saved = saved.unwrap_or_default();
        let mut record = Record {
            allocated: inputs.allocated,
            ..saved.clone()
        };
        if has_rebooted {
            metrics.ended(EndReason::Reboot, record.detach(|_, _| true));
            record.discovered.clear();
        }
        metrics.ended(
            EndReason::Del,
            record.detach(|attachment, _| inputs.missed_dels.contains(attachment)),
        );
        metrics.ended(EndReason::Gone, gc::remove_gone(&mut record));
        let plugin = PluginCoverage::new(!record.attached.is_empty());
        if is_lost {
            recovery::recover(&mut record, inputs.last_bound, gc::scan_own_links);
        }
        metrics::set(&metrics.attached, record.attached.len());
        checkpoint.save_if_changed(&saved, &record);

        let (sender, feed) = mpsc::unbounded_channel();
        let bindings = record.bindings();
        let sandboxes = Self(Arc::new(Shared {
            record: Mutex::new(record),
            local_pods: inputs.local_pods,
            feed: sender,
            checkpoint: Arc::new(checkpoint),
            metrics,
            plugin: Mutex::new(plugin),
        }));
        // No restored address has a new owner, so no flow is forgotten.
        sandboxes.send(|reply| Request::Bind {
            bindings: Some(bindings),
            fresh_addresses: Vec::new(),
            reply,
        });
        tasks.spawn(sandboxes.0.checkpoint.clone().run());
        tasks.spawn(sandboxes.clone().follow_pods());
        tasks.spawn(gc::run(sandboxes.clone()));
        tasks.spawn(unidentified::run(sandboxes.clone()));
        #[cfg(windows)]
        tasks.spawn(crate::hcn_namespaces::end_gone_sandboxes(sandboxes.clone()));
        (sandboxes, feed)
    }

    pub fn local_pods(&self) -> LocalPods {
        self.0.local_pods.clone()
    }

    /// Brings each sandbox's snapshot of its pod up to date with the cache.
    pub fn refresh_pods(&self) {
        self.update(|record| record.refresh_pods(&self.pods()));
    }

    /// The reply comes once the dataplane has the bindings as they are now.
    pub fn confirm(&self) -> oneshot::Receiver<()> {
        self.send(|reply| Request::Bind {
            bindings: None,
            fresh_addresses: Vec::new(),
            reply,
        })
    }

    /// Waits for the next attempt to save `bindings.json` as it should be now.
    pub async fn saved(&self) -> Result<(), SaveError> {
        self.0.checkpoint.flush().await
    }

    async fn follow_pods(self) {
        let mut pods = self.local_pods();
        loop {
            self.refresh_pods();
            if let Some(listed) = &self.listed_pods() {
                self.end(EndReason::Gone, |record| recovery::end_outdated(record, listed));
            }
            if pods.changed().await.is_err() {
                return;
            }
        }
    }

    /// Returns `None` until the pods are listed.
    pub fn listed_pods(&self) -> Option<Arc<[Pod]>> {
        self.0.local_pods.borrow().clone()
    }

    pub(crate) fn pods(&self) -> Arc<[Pod]> {
        self.listed_pods().unwrap_or_default()
    }

    /// `change` returns how many attachments it ended.
    pub(crate) fn end(&self, reason: EndReason, change: impl FnOnce(&mut Record) -> usize) {
        self.update(|record| self.0.metrics.ended(reason, change(record)));
    }

    /// Returns the dataplane's confirmation, if the bindings changed.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Record)) -> Option<oneshot::Receiver<()>> {
        self.update_with(Flows::Forget, change)
    }

    /// The bindings are sent under the lock, so that an older list never follows a newer one.
    fn update_with(&self, flows: Flows, change: impl FnOnce(&mut Record)) -> Option<oneshot::Receiver<()>> {
        let mut record = self.lock();
        let before = record.clone();
        change(&mut record);
        if *record == before {
            return None;
        }
        metrics::set(&self.0.metrics.attached, record.attached.len());
        self.0.checkpoint.save_if_changed(&before, &record);
        let bindings = record.bindings();
        let bound = record.bound_addresses();
        let fresh_addresses: Vec<_> = bound
            .difference(&before.bound_addresses())
            .filter(|_| flows == Flows::Forget)
            .map(|(address, _)| *address)
            .collect();
        if fresh_addresses.is_empty() && bindings == before.bindings() {
            return None;
        }
        Some(self.send(|reply| Request::Bind {
            bindings: Some(bindings),
            fresh_addresses,
            reply,
        }))
    }

    /// Without the policy role nobody reads the feed, and the reply is dropped at once.
    pub(crate) fn send<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> Request,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.feed.send(request(reply));
        answer
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The CNI server calls these.
impl Sandboxes {
    /// Takes a new sandbox's addresses from their last owners, even before its pod is identified.
    pub fn supersede(&self, claimant: &Attachment, addresses: &BTreeSet<IpAddr>) {
        self.end(EndReason::Superseded, |record| {
            record.supersede(claimant, addresses)
        });
    }

    /// The reply comes once the dataplane has the binding, and has forgotten the flows of the addresses' last
    /// owners.
    pub fn attach(&self, attachment: Attachment, sandbox: Sandbox) -> oneshot::Receiver<()> {
        let confirmation = self.update(|record| {
            self.0
                .metrics
                .ended(EndReason::Superseded, record.attach(attachment, sandbox));
            // The Pod may have changed since it was identified, while there was no snapshot to refresh.
            record.refresh_pods(&self.pods());
        });
        confirmation.unwrap_or_else(|| self.confirm())
    }

    /// Ends the attachments that have had a DEL. `list` is called under the lock, so that its answer is never
    /// older than an attachment that it ends.
    pub fn detach(&self, list: impl FnOnce() -> BTreeSet<Attachment>) {
        self.end(EndReason::Del, |record| {
            let deleted = list();
            record.detach(|attachment, _| deleted.contains(attachment))
        });
    }

    /// Ends the network's attachments that the runtime's GC does not list as valid.
    pub fn retain_attachments(&self, network: &str, valid: &BTreeSet<Attachment>) {
        self.end(EndReason::Gc, |record| {
            record.detach(|attachment, sandbox| {
                sandbox.network.as_deref() == Some(network) && !valid.contains(attachment)
            })
        });
    }

    pub fn is_attached(&self, attachment: &Attachment, addresses: &BTreeSet<IpAddr>) -> bool {
        self.lock()
            .attached
            .get(attachment)
            .is_some_and(|sandbox| sandbox.addresses.is_superset(addresses))
    }
}

/// IPAM calls these. It must make all its changes from one thread, in step with its allocations.
impl Sandboxes {
    /// Records what an IPAM request tells of its sandbox. A new sandbox binds no address before
    /// [`Self::set_allocations`] lists it.
    pub fn record_request(
        &self,
        id: &lease::Sandbox,
        is_repeat: bool,
        pod: Option<Arc<Pod>>,
        network: Option<String>,
        netns: Option<NetnsFile>,
    ) {
        self.update(|record| {
            let sandbox = record.allocated.entry(id.clone()).or_default();
            sandbox.pod = pod.or(sandbox.pod.take());
            sandbox.network = network;
            sandbox.host.netns = netns;
            if !is_repeat {
                // The lost links of an earlier sandbox with this ID would be taken for proof that this one is gone.
                sandbox.host.links.clear();
            }
        });
    }

    /// Replaces all allocations. The sandboxes that are not listed end.
    pub fn set_allocations<'a>(&self, owners: impl Iterator<Item = &'a Owner>) {
        self.update(|record| record.set_allocations(owners));
    }

    /// Remembers the links on which a scan shows each owner's addresses.
    pub fn record_links<'a>(&self, owners: impl Iterator<Item = &'a Owner>, scan: &LinksByAddress) {
        self.update(|record| owners.for_each(|owner| record.record_links(owner, scan)));
    }

    pub fn all_allocated(&self) -> BTreeMap<lease::Sandbox, Sandbox> {
        self.lock().allocated.clone()
    }

    /// Undoes IPAM's changes since [`Self::all_allocated`] returned `earlier`. Pods keep their newest labels.
    pub fn restore_allocated(&self, earlier: BTreeMap<lease::Sandbox, Sandbox>) {
        self.update(|record| {
            record.allocated = earlier;
            record.refresh_pods(&self.pods());
        });
    }

    /// Forgets the pod of each owner for which `is_outdated` holds, so that its addresses are no longer bound.
    pub fn unbind_where<'a>(
        &self,
        owners: impl Iterator<Item = &'a Owner>,
        is_outdated: impl Fn(&Owner, &Pod) -> bool,
    ) {
        self.update(|record| {
            for owner in owners {
                if let Some(sandbox) = record.allocated.get_mut(&owner.sandbox) {
                    sandbox.pod.take_if(|pod| is_outdated(owner, pod));
                }
            }
        });
    }

    /// Returns what is known of an owner's sandbox, which may be nothing.
    pub fn allocated(&self, id: &lease::Sandbox) -> Sandbox {
        self.lock().allocated.get(id).cloned().unwrap_or_default()
    }

    pub fn has_bound_allocations(&self) -> bool {
        self.lock()
            .allocated
            .values()
            .any(|sandbox| sandbox.pod.is_some())
    }

    pub fn liveness(&self, id: &lease::Sandbox) -> Liveness {
        self.allocated(id).host.liveness(link_check())
    }
}
