//! The periodic comparison of the record with the node: garbage collection, and then link discovery.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::pod::Liveness;
use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::ticker;

use crate::liveness::link_check;
use crate::metrics::EndReason;
use crate::record::Record;
use crate::{LinksByAddress, Sandbox, Sandboxes};

const INTERVAL: Duration = Duration::from_secs(2);
/// Some pods never have a link, as with ipvlan, and a scan visits every sandbox.
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) async fn run(sandboxes: Sandboxes) {
    let mut discovery = Discovery {
        wanted: BTreeSet::new(),
        backoff: Backoff::new(INTERVAL, MAX_SCAN_INTERVAL),
        next_scan: Instant::now(),
    };
    loop {
        ticker::wait(INTERVAL).await;
        let sandboxes = sandboxes.clone();
        let pass = tokio::task::spawn_blocking(move || {
            // The node is examined under the lock, so that no finding is older than a sandbox that it ends.
            sandboxes.end(EndReason::Gone, remove_gone);
            discovery.scan_if_due(&sandboxes);
            discovery
        });
        match pass.await {
            Ok(returned) => discovery = returned,
            Err(_) => return,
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
    /// The reported addresses that had no known link at the last pass.
    wanted: BTreeSet<(IpAddr, Uid)>,
    backoff: Backoff,
    next_scan: Instant,
}

impl Discovery {
    fn scan_if_due(&mut self, sandboxes: &Sandboxes) {
        // The pods are read before the scan, so that a new Pod is never given its predecessor's link.
        let pods = sandboxes.pods();
        let wanted = sandboxes.lock().addresses_without_link(&pods);
        let wanted: BTreeSet<_> = wanted
            .into_iter()
            .map(|(address, pod)| (address, pod.uid.clone()))
            .collect();
        let has_new = !wanted.is_subset(&self.wanted);
        self.wanted = wanted;
        if has_new {
            self.backoff.reset();
        } else if self.wanted.is_empty() || Instant::now() < self.next_scan {
            return;
        }
        self.next_scan = Instant::now() + self.backoff.next_delay();
        if let Some(scan) = scan() {
            sandboxes.update(|record| record.discover(&pods, &scan));
        }
    }
}

#[cfg(target_os = "linux")]
pub(crate) fn scan() -> Option<LinksByAddress> {
    crate::scan::addresses_in_use()
        .inspect_err(|error| tracing::warn!(%error, "cannot find the pods' links"))
        .ok()
}

/// Only Linux pods have host links.
#[cfg(not(target_os = "linux"))]
pub(crate) fn scan() -> Option<LinksByAddress> {
    None
}
