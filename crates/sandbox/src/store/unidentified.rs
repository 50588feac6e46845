//! Finds the pods that may be running at an address that nothing has reported.
//!
//! The kubelet reports no address while it pulls images or runs a `postStart` hook, and such a Pod looks just like
//! one that has no sandbox yet. So a Pod without an address counts if the CNI plugin may not have held it, and the
//! node has a sandbox that belongs to no known pod. Where the node cannot be scanned, it may always have one.

use std::collections::BTreeSet;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fairlead_model::Uid;
use fairlead_model::pod::Pod;
use fairlead_runtime::ticker;

use crate::feed::Request;
use crate::{LinksByAddress, Sandboxes, gc};

const INTERVAL: Duration = Duration::from_secs(1);

/// What is known of which pods go through the CNI plugin.
#[derive(Clone, Copy)]
pub(super) struct PluginCoverage {
    installed_since: Option<SystemTime>,
    /// Only a call proves that the runtime uses our conflist.
    first_call: Option<SystemTime>,
    is_chained_by_hand: bool,
}

impl PluginCoverage {
    pub fn new(was_called_earlier: bool) -> Self {
        Self {
            installed_since: None,
            first_call: was_called_earlier.then_some(UNIX_EPOCH),
            is_chained_by_hand: false,
        }
    }

    fn holds(&self, pod: &Pod) -> bool {
        let created = UNIX_EPOCH.checked_add(Duration::from_secs(pod.created.try_into().unwrap_or(0)));
        let is_older = |since: Option<SystemTime>| since.is_some() && since < created;
        self.is_chained_by_hand || (is_older(self.installed_since) && is_older(self.first_call))
    }
}

impl Sandboxes {
    /// Records since when our conflist has been in effect without a break, if it is now.
    pub fn set_plugin_installed(&self, since: Option<SystemTime>) {
        self.plugin().installed_since = since;
    }

    pub fn plugin_called(&self, is_chained_by_hand: bool) {
        let mut plugin = self.plugin();
        plugin.first_call.get_or_insert_with(SystemTime::now);
        plugin.is_chained_by_hand |= is_chained_by_hand;
    }

    /// Whether the runtime is known to have called the plugin in this boot.
    pub fn was_plugin_called(&self) -> bool {
        self.plugin().first_call.is_some()
    }

    /// Returns the addresses that the node's sandboxes hold, where those can be found. It blocks.
    pub fn scan(&self) -> Option<LinksByAddress> {
        let mut scan = gc::scan()?;
        let uplinks = uplinks();
        scan.retain(|_, links| !links.iter().all(|link| uplinks.contains(link)));
        Some(scan)
    }

    fn plugin(&self) -> MutexGuard<'_, PluginCoverage> {
        self.0.plugin.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It blocks.
    fn unidentified_pods(&self) -> BTreeSet<Uid> {
        let pods = self.pods();
        let record = self.lock().clone();
        let bindings = record.bindings();
        let plugin = *self.plugin();
        let mut suspects: Vec<_> = pods.iter().filter(|pod| lacks_address(pod)).collect();
        suspects.retain(|pod| bindings.iter().all(|binding| binding.pod.uid != pod.uid));

        let running = pods.iter().filter(|pod| pod.is_on_pod_network());
        let mut known: BTreeSet<_> = running.flat_map(|pod| &pod.addresses).collect();
        known.extend(bindings.iter().flat_map(|binding| &binding.addresses));
        known.extend(record.discovered.values().flat_map(|sandbox| &sandbox.addresses));
        let has_unknown_sandbox = if record.allocated.is_empty() {
            suspects.retain(|pod| !plugin.holds(pod));
            // A pod can have more addresses than it reports, so a link with one known address is known.
            let is_all_known = |scan: LinksByAddress| {
                let known_links = known.iter().filter_map(|address| scan.get(address));
                let known_links: BTreeSet<_> = known_links.flatten().collect();
                scan.values().flatten().all(|link| known_links.contains(link))
            };
            !suspects.is_empty() && !self.scan().is_some_and(is_all_known)
        } else {
            // Every sandbox asks IPAM for its addresses, and only an exempt one gets them without a binding.
            let mut allocated = record.allocated.values().flat_map(|sandbox| &sandbox.addresses);
            allocated.any(|address| !known.contains(address))
        };
        let suspects = suspects.into_iter().filter(|_| has_unknown_sandbox);
        suspects.map(|pod| pod.uid.clone()).collect()
    }
}

/// A node that is itself a container, as in kind, has a veth pair that leads to no sandbox.
#[cfg(target_os = "linux")]
fn uplinks() -> Vec<u32> {
    use fairlead_netlink::{NetlinkFamily, Socket, route};

    let links =
        Socket::open(NetlinkFamily::Route).and_then(|mut socket| route::links_with_subnet(&mut socket));
    links.unwrap_or_default()
}

#[cfg(not(target_os = "linux"))]
fn uplinks() -> Vec<u32> {
    Vec::new()
}

fn lacks_address(pod: &Pod) -> bool {
    pod.is_on_pod_network() && pod.addresses.is_empty()
}

pub(super) async fn run(sandboxes: Sandboxes) {
    let mut reported = BTreeSet::new();
    loop {
        ticker::wait(INTERVAL).await;
        let mut found = BTreeSet::new();
        if sandboxes.pods().iter().any(lacks_address) {
            let sandboxes = sandboxes.clone();
            match tokio::task::spawn_blocking(move || sandboxes.unidentified_pods()).await {
                Ok(pods) => found = pods,
                Err(_) => return,
            }
        }
        if found != reported {
            reported.clone_from(&found);
            _ = sandboxes.0.feed.send(Request::Unidentified(found));
        }
    }
}
