//! Watches new sandboxes until the runtime first calls the plugin, which is the only proof that both CNI
//! directories are right. A directory can hold the node's plugins and still not be the runtime's.
//!
//! containerd runs the earlier plugins of a chain before it looks for our binary. If it cannot find that, a new
//! link appears on the node, no ADD comes, and no pod ever reports the link's address.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, Uid};
use fairlead_sandbox::{LinksByAddress, Sandboxes};

/// The plugins ahead of ours take less than this, even on a busy node.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A pod that was already starting may have got past our conflist, and reports no address while it pulls images.
const TIMEOUT_BESIDE_STARTING_PODS: Duration = Duration::from_secs(120);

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
            }
            let is_new = self.known_pods.insert(pod.uid.clone()) && !links.is_subset(&self.known_links);
            if is_new && self.verdict == Verdict::Unknown {
                self.verdict = Verdict::Bypassed(pod.name.clone());
            }
            self.known_links.extend(links);
        }
        let present: BTreeSet<_> = scan.into_values().flatten().collect();
        if self.verdict == Verdict::Blocking {
            self.unclaimed
                .take_if(|(unclaimed, _)| unclaimed.is_disjoint(&present));
            return;
        }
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
        }
    }
}

fn is_starting(pod: &Pod) -> bool {
    pod.is_on_pod_network() && pod.addresses.is_empty()
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    /// A second, the pods by name with the last byte of their address, and the links with that of theirs.
    type Step<'a> = (u64, &'a [(&'a str, Option<u8>)], &'a [(u32, u8)]);

    fn address(number: u8) -> IpAddr {
        [198, 18, 0, number].into()
    }

    /// The conflist is written at the first step. Returns the verdict after each of the others.
    fn verdicts(steps: &[Step<'_>]) -> Vec<Verdict> {
        let start = Instant::now();
        let mut steps = steps.iter().map(|(second, pods, links)| {
            let pod = |(name, number): &(&str, Option<u8>)| Pod {
                addresses: number.map(address).into_iter().collect(),
                ..Pod::planned(Uid::new(name), ObjectName::new("shop", name), Default::default())
            };
            let scan = links
                .iter()
                .map(|(link, number)| (address(*number), [*link].into()));
            let pods: Vec<_> = pods.iter().map(pod).collect();
            (
                start + Duration::from_secs(*second),
                pods,
                LinksByAddress::from_iter(scan),
            )
        });
        let (_, pods, scan) = steps.next().unwrap();
        let mut verification = Verification::new(&pods, &scan);
        let step = |(now, pods, scan): (_, Vec<_>, _)| {
            verification.step(&pods, || Some(scan), now);
            verification.verdict.clone()
        };
        steps.map(step).collect()
    }

    #[test]
    fn a_sandbox_that_hangs_condemns_our_conflist_even_once_its_pod_starts_in_another() {
        let found = verdicts(&[
            (0, &[], &[]),
            (1, &[("web", None)], &[(7, 1)]),
            (15, &[("web", None)], &[]),
            (16, &[("web", None)], &[(8, 2)]),
            (30, &[("web", Some(2))], &[(9, 2)]),
        ]);
        assert_eq!(
            found,
            [
                Verdict::Unknown,
                Verdict::Unknown,
                Verdict::Blocking,
                Verdict::Blocking
            ]
        );
    }

    #[test]
    fn neither_a_pod_that_waits_for_a_volume_nor_a_foreign_container_condemns_it() {
        let found = verdicts(&[
            (0, &[("old", Some(1))], &[(5, 1), (6, 200)]),
            (1, &[("old", Some(1)), ("web", None)], &[(5, 1), (6, 200)]),
            (900, &[("old", Some(1)), ("web", None)], &[(5, 1), (6, 200)]),
            (901, &[("old", Some(1))], &[(5, 1), (7, 201)]),
            (1800, &[("old", Some(1))], &[(5, 1), (7, 201)]),
        ]);
        assert_eq!(found, [const { Verdict::Unknown }; 4]);
    }

    #[test]
    fn a_pod_that_got_ahead_of_the_conflist_has_longer_and_clears_it_by_starting() {
        let found = verdicts(&[
            (0, &[("web", None)], &[]),
            (1, &[("web", None)], &[(7, 1)]),
            (120, &[("web", None)], &[(7, 1)]),
            (121, &[("web", None)], &[(7, 1)]),
            (300, &[("web", Some(1))], &[(7, 1)]),
        ]);
        assert_eq!(
            found,
            [
                Verdict::Unknown,
                Verdict::Unknown,
                Verdict::Blocking,
                Verdict::Unknown
            ]
        );
    }

    #[test]
    fn only_a_new_pod_on_a_new_link_has_bypassed_the_plugin() {
        let found = verdicts(&[
            (0, &[], &[(5, 1)]),
            (1, &[("seen-late", Some(1))], &[(5, 1)]),
            (2, &[("web", Some(2))], &[(6, 2)]),
        ]);
        assert_eq!(
            found,
            [
                Verdict::Unknown,
                Verdict::Bypassed(ObjectName::new("shop", "web"))
            ]
        );
    }
}
