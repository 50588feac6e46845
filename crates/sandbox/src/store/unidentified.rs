//! Finds the pods that may be running at an address that nothing has reported.
//!
//! The kubelet reports no address while it pulls images or runs a `postStart` hook, and such a Pod looks just like
//! one that has no sandbox yet. So a Pod without an address counts if the CNI plugin may not have held it, and the
//! node has a sandbox that belongs to no known pod. Where the node cannot be scanned, it may always have one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fairlead_model::Uid;
use fairlead_model::pod::Pod;
use fairlead_runtime::ticker;

use crate::feed::Request;
use crate::{LinksByAddress, Sandboxes, gc};

const INTERVAL: Duration = Duration::from_secs(1);
/// A sandbox has its link before its ADD reaches us. After a reboot, that would make every waiting pod count.
const ADD_DELAY: Duration = Duration::from_secs(5);

/// When each unknown link was first seen.
#[derive(Default)]
struct UnknownLinks(BTreeMap<u32, Instant>);

impl UnknownLinks {
    /// Returns whether any of these has been unknown for `delay`, and forgets the others.
    fn observe(&mut self, links: BTreeSet<u32>, delay: Duration, now: Instant) -> bool {
        self.0.retain(|link, _| links.contains(link));
        for link in links {
            self.0.entry(link).or_insert(now);
        }
        self.0.values().any(|since| *since + delay <= now)
    }
}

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
    fn unidentified_pods(&self, unknown: &mut UnknownLinks) -> BTreeSet<Uid> {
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
            let bound_links = bindings.iter().flat_map(|binding| &binding.links).copied();
            let delay = plugin.installed_since.map_or(Duration::ZERO, |_| ADD_DELAY);
            let has_unknown = |scan| {
                let links = unknown_links(&scan, &known, bound_links.collect());
                unknown.observe(links, delay, Instant::now())
            };
            !suspects.is_empty() && self.scan().is_none_or(has_unknown)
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

    let links = Socket::open(NetlinkFamily::Route).and_then(|mut socket| route::uplinks(&mut socket, None));
    links.unwrap_or_default()
}

#[cfg(not(target_os = "linux"))]
fn uplinks() -> Vec<u32> {
    Vec::new()
}

/// A pod can have more addresses than it reports, so a link with one known address is known. But a pod with
/// `NET_ADMIN` can give itself another's address, so one that is on several links says nothing about them.
fn unknown_links(
    scan: &LinksByAddress,
    addresses: &BTreeSet<&IpAddr>,
    mut known: BTreeSet<u32>,
) -> BTreeSet<u32> {
    let links = addresses.iter().filter_map(|address| scan.get(address));
    known.extend(links.filter(|links| links.len() == 1).flatten());
    &scan.values().flatten().copied().collect::<BTreeSet<_>>() - &known
}

fn lacks_address(pod: &Pod) -> bool {
    pod.is_on_pod_network() && pod.addresses.is_empty()
}

pub(super) async fn run(sandboxes: Sandboxes) {
    let mut reported = BTreeSet::new();
    let mut unknown = UnknownLinks::default();
    let mut pods = sandboxes.local_pods();
    loop {
        if reported.is_empty() {
            _ = pods
                .wait_for(|pods| pods.as_deref().unwrap_or_default().iter().any(lacks_address))
                .await;
        }
        ticker::wait(INTERVAL).await;
        let mut found = BTreeSet::new();
        if sandboxes.pods().iter().any(lacks_address) {
            let sandboxes = sandboxes.clone();
            let pass = move || (sandboxes.unidentified_pods(&mut unknown), unknown);
            match tokio::task::spawn_blocking(pass).await {
                Ok(result) => (found, unknown) = result,
                Err(_) => return,
            }
        }
        if found != reported {
            reported.clone_from(&found);
            _ = sandboxes.0.feed.send(Request::Unidentified(found));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_cannot_pass_for_known_by_copying_an_address() {
        let [reported, other] = [1, 2].map(|number| IpAddr::from([198, 18, 0, number]));
        // The links of the reported address, those of the other, and those of the bindings.
        let cases: [([&[u32]; 3], _); 5] = [
            ([&[7], &[7], &[]], false),
            ([&[7], &[8], &[]], true),
            ([&[7, 8], &[8], &[]], true),
            ([&[7, 8], &[8], &[7]], true),
            ([&[7, 8], &[8], &[7, 8]], false),
        ];
        for (links, expected) in cases {
            let [of_reported, of_other, bound] = links.map(|links| links.iter().copied().collect());
            let scan = LinksByAddress::from([(reported, of_reported), (other, of_other)]);
            let unknown = unknown_links(&scan, &[&reported].into(), bound);
            assert_eq!(unknown.contains(&8), expected, "{links:?}");
        }
    }

    #[test]
    fn a_link_counts_only_once_its_add_is_overdue() {
        let start = Instant::now();
        let mut unknown = UnknownLinks::default();
        let found = [(0, 7), (4, 8), (8, 8), (9, 8), (10, 9)].map(|(second, link)| {
            unknown.observe([link].into(), ADD_DELAY, start + Duration::from_secs(second))
        });
        assert_eq!(found, [false, false, false, true, false]);
        assert!(unknown.observe([10].into(), Duration::ZERO, start));
    }
}
