//! Keeps the record in step with the node: garbage collection, and link discovery.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::pod::{Lifecycle, Liveness, Pod};
use fairlead_model::{Change, Delta, Uid};
use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::ticker;
use tokio::sync::mpsc;
use tokio::time::sleep_until;

use crate::liveness::link_check;
use crate::metrics::EndReason;
use crate::record::{PodLinks, Record};
use crate::{LinksByAddress, Sandbox, Sandboxes};

/// Each pod that starts or stops changes links and routes several times.
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(20);
/// The kernel announces nothing of the addresses inside a sandbox, so a scan is also repeated. It backs off,
/// because some pods never have a link, as with ipvlan.
const MIN_RESCAN_INTERVAL: Duration = Duration::from_millis(200);
const MAX_RESCAN_INTERVAL: Duration = Duration::from_secs(60);

/// What the kernel has announced of the node's links and their host routes.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) enum LinkChange {
    Deleted(u32),
    Changed,
    /// This also stands for announcements that were lost.
    Rerouted,
}

pub(crate) async fn run(sandboxes: Sandboxes) {
    let (sender, mut link_changes) = mpsc::unbounded_channel();
    watch_links(sender);
    let mut pods = sandboxes.local_pods();
    let mut discovery = Discovery {
        wanted: BTreeSet::new(),
        ever_linked: BTreeSet::new(),
        backoff: Backoff::new(MIN_RESCAN_INTERVAL, MAX_RESCAN_INTERVAL),
        next_scan: None,
    };
    let mut changes = vec![LinkChange::Rerouted];
    let mut next_collection = ticker::after(Instant::now(), ticker::IDLE_PERIOD);
    loop {
        let now = Instant::now();
        let collects = next_collection <= now;
        if collects {
            next_collection = ticker::after(now, ticker::IDLE_PERIOD);
        }
        changes.extend(std::iter::from_fn(|| link_changes.try_recv().ok()));
        let seen = std::mem::take(&mut changes);
        let sandboxes = sandboxes.clone();
        let pass = tokio::task::spawn_blocking(move || {
            if collects {
                // The node is examined under the lock, so that no finding is older than a sandbox that it ends.
                sandboxes.end(EndReason::Gone, remove_gone);
            }
            discovery.follow(&sandboxes, &seen);
            discovery
        });
        match pass.await {
            Ok(returned) => discovery = returned,
            Err(_) => return,
        }
        let due = discovery
            .next_scan
            .map_or(next_collection, |scan| scan.min(next_collection));
        tokio::select! {
            () = sleep_until(due.into()) => continue,
            Ok(()) = pods.changed() => {}
            Some(change) = link_changes.recv() => changes.push(change),
        }
        sleep_until((now + MIN_PASS_INTERVAL).into()).await;
    }
}

impl Sandboxes {
    /// Finds the links of a whole list of Pods. It is for before the policy controller has the list, so that
    /// the first plan of an agent that has lost its state takes no source check away.
    pub fn discover_listed(&self, changes: &[Change]) {
        for change in changes {
            let Change::LocalPods(Delta::Replace(pods)) = change else {
                continue;
            };
            let wanted: BTreeSet<_> = self.lock().addresses_without_link(pods).into_keys().collect();
            if !wanted.is_empty()
                && let Some(links) = tokio::task::block_in_place(|| scan_pod_links(&wanted))
            {
                self.update(|record| record.discover(pods, &links));
            }
        }
    }
}

/// Returns how many attachments ended. A sandbox that IPAM reported stays until IPAM frees its addresses.
pub(crate) fn remove_gone(record: &mut Record) -> usize {
    let is_link_gone = link_check();
    let is_gone = |sandbox: &Sandbox| sandbox.host.liveness(&is_link_gone) == Liveness::Gone;
    record.discovered.retain(|_, sandbox| !is_gone(sandbox));
    record.detach(|attachment, sandbox| {
        if !is_gone(sandbox) {
            return false;
        }
        let pod = sandbox.pod.as_ref().map(|pod| pod.name.to_string());
        tracing::info!(pod, %attachment, "a sandbox went without a DEL");
        true
    })
}

struct Discovery {
    /// The reported addresses that had no known link after the last pass.
    wanted: BTreeSet<(IpAddr, Uid)>,
    /// The Pods whose link has been known.
    ever_linked: BTreeSet<Uid>,
    backoff: Backoff,
    next_scan: Option<Instant>,
}

impl Discovery {
    fn follow(&mut self, sandboxes: &Sandboxes, changes: &[LinkChange]) {
        // The pods are read before the scan, so that a new Pod is never given its predecessor's link.
        let pods = self.running_pods(sandboxes, &sandboxes.pods());
        let mut is_rerouted = false;
        for change in changes {
            match change {
                // The index may already be a new link's, which the liveness check would take for the old one.
                LinkChange::Deleted(link) if sandboxes.lock().has_discovered(*link) => {
                    sandboxes.update(|record| record.forget_discovered(*link));
                }
                LinkChange::Deleted(_) | LinkChange::Changed => {}
                LinkChange::Rerouted => is_rerouted = true,
            }
        }
        let wanted = || -> BTreeSet<_> {
            let wanted = sandboxes.lock().addresses_without_link(&pods).into_iter();
            wanted.map(|(address, pod)| (address, pod.uid.clone())).collect()
        };
        let before = wanted();
        let may_succeed = !before.is_subset(&self.wanted) || !(before.is_empty() || changes.is_empty());
        if may_succeed {
            self.backoff.reset();
        }
        let is_due = self.next_scan.is_some_and(|due| due <= Instant::now());
        if !(may_succeed || is_due || (is_rerouted && !sandboxes.lock().discovered.is_empty())) {
            self.wanted = before;
            return;
        }
        if let Some(links) = scan_pod_links(&before.into_iter().map(|(address, _)| address).collect()) {
            sandboxes.update(|record| record.discover(&pods, &links));
        }
        self.wanted = wanted();
        self.next_scan = (!self.wanted.is_empty()).then(|| Instant::now() + self.backoff.next_delay());
    }

    /// A terminating Pod that has lost its link gets no other, though its status may show a new pod's address.
    fn running_pods(&mut self, sandboxes: &Sandboxes, pods: &[Pod]) -> Vec<Pod> {
        let linked = sandboxes.lock().linked_pods();
        let had_link = |pod: &&Pod| linked.contains(&pod.uid) || self.ever_linked.contains(&pod.uid);
        self.ever_linked = pods.iter().filter(had_link).map(|pod| pod.uid.clone()).collect();
        let has_stopped = |pod: &Pod| {
            pod.lifecycle != Lifecycle::Active
                && self.ever_linked.contains(&pod.uid)
                && !linked.contains(&pod.uid)
        };
        pods.iter().filter(|pod| !has_stopped(pod)).cloned().collect()
    }
}

/// Returns every address in use, with the links that are known to be its pod's. It blocks.
pub(crate) fn scan_own_links() -> Option<LinksByAddress> {
    let in_use: BTreeSet<_> = scan()?.into_keys().collect();
    let links = scan_pod_links(&in_use)?;
    Some(
        in_use
            .into_iter()
            .map(|address| (address, links.of(address)))
            .collect(),
    )
}

#[cfg(target_os = "linux")]
pub(crate) fn scan() -> Option<LinksByAddress> {
    crate::scan::addresses_in_use()
        .inspect_err(|error| tracing::warn!(%error, "cannot find the addresses in use"))
        .ok()
}

#[cfg(target_os = "linux")]
fn scan_pod_links(wanted: &BTreeSet<IpAddr>) -> Option<PodLinks> {
    crate::scan::pod_links(wanted)
        .inspect_err(|error| tracing::warn!(%error, "cannot find the pods' links"))
        .ok()
}

#[cfg(target_os = "linux")]
fn watch_links(sender: mpsc::UnboundedSender<LinkChange>) {
    if let Err(error) = crate::scan::watch_links(move |change| sender.send(change).is_ok()) {
        tracing::warn!(%error, "cannot listen for changes to links, so pods' links are found late");
    }
}

/// Only Linux pods have host links.
#[cfg(not(target_os = "linux"))]
pub(crate) fn scan() -> Option<LinksByAddress> {
    None
}

#[cfg(not(target_os = "linux"))]
fn scan_pod_links(_: &BTreeSet<IpAddr>) -> Option<PodLinks> {
    None
}

#[cfg(not(target_os = "linux"))]
fn watch_links(_: mpsc::UnboundedSender<LinkChange>) {}
