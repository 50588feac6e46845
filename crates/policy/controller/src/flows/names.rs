//! Names the ends of a flow, though the API server's view of a short-lived pod may be ahead or behind.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::Index;
use fairlead_policy_flows::{End, MAX_FLOWS, NAMING_PERIOD, Timestamp};

/// A flow is named this soon after its first packet. The address may be another pod's a little later.
const REPORT_DELAY: Duration = Duration::from_secs(3);
/// The API server's clock, by which a pod was created, may be this far ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

pub(super) struct Names {
    own_node: String,
    /// The other nodes, as their pods on the host's network show them.
    nodes: BTreeMap<IpAddr, Arc<str>>,
    /// The pods that have just ended, each with the time.
    ended: BTreeMap<IpAddr, (Pod, Instant)>,
    /// The addresses that were lately recorded without a name.
    unnamed: BTreeMap<IpAddr, Instant>,
    next_sweep: Instant,
}

impl Names {
    pub fn new(own_node: &str) -> Self {
        Self {
            own_node: own_node.into(),
            nodes: BTreeMap::new(),
            ended: BTreeMap::new(),
            unnamed: BTreeMap::new(),
            next_sweep: Instant::now(),
        }
    }

    pub fn end_at(&mut self, address: IpAddr, is_own_node: bool, index: &Index, now: Instant) -> End {
        self.sweep(now);
        let node = |name: &str| End::Node {
            node: name.into(),
            address,
        };
        if is_own_node {
            return node(&self.own_node);
        }
        let running = index.pod_at(address).filter(|pod| !pod.host_network);
        if let Some(pod) = running.or_else(|| self.ended.get(&address).map(|(pod, _)| pod)) {
            return End::of_pod(pod);
        }
        if let Some(name) = self.nodes.get(&address) {
            return node(name);
        }
        if self.unnamed.len() < MAX_FLOWS || self.unnamed.contains_key(&address) {
            self.unnamed.insert(address, now);
        }
        End::Address { address, name: None }
    }

    /// Returns the unnamed addresses that the change names, each with the time from which the name holds.
    pub fn observe(&mut self, change: &Change, index: &Index, now: Instant) -> Vec<(IpAddr, End, Timestamp)> {
        self.sweep(now);
        if matches!(
            change,
            Change::RemotePodsUnwatched | Change::RemotePods(Delta::Replace(_))
        ) {
            self.nodes.clear();
        }
        let (Change::LocalPods(delta) | Change::RemotePods(delta)) = change else {
            return Vec::new();
        };
        let pods = match delta {
            // A pod that finished long ago still shows its address.
            Delta::Replace(pods) => pods
                .iter()
                .filter(|pod| pod.lifecycle != Lifecycle::Finished)
                .collect(),
            Delta::Put(pod) if pod.lifecycle != Lifecycle::Finished => vec![pod],
            Delta::Put(pod) => {
                let was_running = index.pod(&pod.uid).is_some_and(Pod::is_on_pod_network);
                Vec::from_iter(was_running.then(|| self.note_end(pod, now)))
            }
            Delta::Delete(uid) => {
                if let Some(pod) = index.pod(uid).filter(|pod| pod.is_on_pod_network()) {
                    self.note_end(pod, now);
                }
                Vec::new()
            }
        };
        let mut named = Vec::new();
        for pod in pods {
            let node = pod.node.as_ref().filter(|_| pod.host_network);
            for &address in &pod.addresses {
                self.nodes.extend(node.map(|node| (address, node.clone())));
                if self.unnamed.remove(&address).is_none() {
                    continue;
                }
                let created = Timestamp(pod.created.try_into().unwrap_or_default());
                let end = node.map_or_else(
                    || End::of_pod(pod),
                    |node| End::Node {
                        node: node.to_string(),
                        address,
                    },
                );
                named.push((address, end, created.saturating_sub(CLOCK_SKEW)));
            }
        }
        named
    }

    fn note_end<'a>(&mut self, pod: &'a Pod, now: Instant) -> &'a Pod {
        self.ended
            .extend(pod.addresses.iter().map(|address| (*address, (pod.clone(), now))));
        pod
    }

    fn sweep(&mut self, now: Instant) {
        if self.next_sweep <= now {
            self.next_sweep = now + Duration::from_secs(1);
            self.ended.retain(|_, (_, time)| now < *time + REPORT_DELAY);
            self.unnamed.retain(|_, time| now < *time + NAMING_PERIOD);
        }
    }
}
