//! Watches new sandboxes until the runtime first calls the plugin, which is the only proof that both CNI
//! directories are right. A directory can hold the node's plugins and still not be the runtime's.
//!
//! containerd runs the earlier plugins of a chain before it looks for our binary. If it cannot find that, a new
//! link appears on the node, no ADD comes, and no pod ever reports the link's address.
//!
//! A container that is no pod's can look the same, and so can a pod that got ahead of our conflist. New pods are open
//! while the conflist is removed, so it stays removed only if that lets a waiting pod start.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, Uid};
use fairlead_sandbox::{LinksByAddress, Sandboxes};

/// The plugins ahead of ours take less than this, even on a busy node.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A pod that was already starting may have got past our conflist, and reports no address while it pulls images.
const TIMEOUT_BESIDE_STARTING_PODS: Duration = Duration::from_secs(120);
/// Once our conflist is out of the way, the kubelet tears a hung sandbox down within this time.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(60);
/// Its pod then pulls its images, and reports an address within this time.
const START_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Unknown,
    /// This pod started without the plugin.
    Bypassed(ObjectName),
    /// Our conflist keeps pods from starting.
    Blocking,
}

pub(super) struct Verification {
    /// The links that are older than our conflist, or belong to a pod that has started.
    known_links: BTreeSet<u32>,
    /// The pods that are older than our conflist, or have started.
    known_pods: BTreeSet<Uid>,
    /// The new links whose addresses no pod reports, and when the first appeared.
    unclaimed: Option<(BTreeSet<u32>, Instant)>,
    timeout: Duration,
    verdict: Verdict,
    /// It exists from the verdict `Blocking` until the removal of our conflist is seen to help.
    removal: Option<Removal>,
}

struct Removal {
    time: Instant,
    /// The pods that had no address then.
    waiting: BTreeSet<Uid>,
    has_pod_started: bool,
}

impl Verification {
    /// Call it before the conflist is written. It returns `None` if there is nothing to prove, or no way to do so.
    pub fn begin(sandboxes: &Sandboxes) -> Option<Self> {
        if sandboxes.was_plugin_called() {
            return None;
        }
        Some(Self::new(&sandboxes.listed_pods()?, &sandboxes.scan()?))
    }

    pub fn check(&mut self, sandboxes: &Sandboxes) -> Verdict {
        let pods = sandboxes.listed_pods().unwrap_or_default();
        self.step(&pods, || sandboxes.scan(), Instant::now());
        self.verdict.clone()
    }

    fn new(pods: &[Pod], scan: &LinksByAddress) -> Self {
        Self {
            known_links: scan.values().flatten().copied().collect(),
            known_pods: pods.iter().map(|pod| pod.uid.clone()).collect(),
            unclaimed: None,
            timeout: if pods.iter().any(is_starting) {
                TIMEOUT_BESIDE_STARTING_PODS
            } else {
                TIMEOUT
            },
            verdict: Verdict::Unknown,
            removal: None,
        }
    }

    fn step(&mut self, pods: &[Pod], scan: impl FnOnce() -> Option<LinksByAddress>, now: Instant) {
        let has_starting_pod = pods.iter().any(is_starting);
        let started = || {
            pods.iter()
                .filter(|pod| pod.is_on_pod_network() && !pod.addresses.is_empty())
        };
        let has_new_pod = started().any(|pod| !self.known_pods.contains(&pod.uid));
        if !has_starting_pod && !has_new_pod && self.unclaimed.is_none() {
            return;
        }
        let Some(scan) = scan() else { return };
        for pod in started() {
            let links = pod.addresses.iter().filter_map(|address| scan.get(address));
            let links: BTreeSet<_> = links.flatten().copied().collect();
            // The sandbox that seemed to hang has started, so we were not in its way.
            if self
                .unclaimed
                .take_if(|(unclaimed, _)| !unclaimed.is_disjoint(&links))
                .is_some()
            {
                self.verdict = Verdict::Unknown;
                self.removal = None;
            }
            let is_new = self.known_pods.insert(pod.uid.clone()) && !links.is_subset(&self.known_links);
            if is_new && self.verdict == Verdict::Unknown {
                self.verdict = Verdict::Bypassed(pod.name.clone());
            }
            self.known_links.extend(links);
        }
        if self.verdict == Verdict::Blocking {
            return self.review_removal(pods, &scan, now);
        }
        let present: BTreeSet<_> = scan.into_values().flatten().collect();
        if !has_starting_pod {
            // These belong to no pod, but to Docker's containers, for example.
            self.known_links.extend(present);
            self.unclaimed = None;
            return;
        }
        for link in present.difference(&self.known_links) {
            self.unclaimed
                .get_or_insert((BTreeSet::new(), now))
                .0
                .insert(*link);
        }
        if self
            .unclaimed
            .as_ref()
            .is_some_and(|(_, since)| now >= *since + self.timeout)
        {
            self.verdict = Verdict::Blocking;
            let waiting = pods.iter().filter(|pod| is_starting(pod));
            self.removal = Some(Removal {
                time: now,
                waiting: waiting.map(|pod| pod.uid.clone()).collect(),
                has_pod_started: false,
            });
        }
    }

    /// Starts afresh, which brings our conflist back, unless the hung links go and a waiting pod starts.
    fn review_removal(&mut self, pods: &[Pod], scan: &LinksByAddress, now: Instant) {
        let (Some(removal), Some((hung, _))) = (&mut self.removal, &self.unclaimed) else {
            return;
        };
        let waiting = pods.iter().filter(|pod| removal.waiting.contains(&pod.uid));
        let has_waiting_pod = waiting.clone().any(is_starting);
        removal.has_pod_started |= waiting.clone().any(|pod| !pod.addresses.is_empty());
        let has_hung_link = scan.values().any(|links| !links.is_disjoint(hung));
        if removal.has_pod_started && !has_hung_link {
            self.removal = None;
            self.unclaimed = None;
            return;
        }
        let timeout = if has_hung_link {
            TEARDOWN_TIMEOUT
        } else {
            START_TIMEOUT
        };
        if now >= removal.time + timeout || !(has_waiting_pod || removal.has_pod_started) {
            *self = Self::new(pods, scan);
        }
    }
}

fn is_starting(pod: &Pod) -> bool {
    pod.is_on_pod_network() && pod.addresses.is_empty()
}
