//! Names the ends of a flow, though the API server's view of a short-lived pod may be ahead or behind.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use fairlead_dataplane::Observation;
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::Index;
use fairlead_policy_flows::{End, MAX_FLOWS, NAMING_PERIOD, Period, Timestamp};

use super::finished::{FinishedPod, MAX_WAITING};
use super::nodes::Nodes;

/// A flow is named this soon after its first packet. The address may be another pod's a little later.
const REPORT_DELAY: Duration = Duration::from_secs(3);
/// The API server's clock, by which a pod was created, may be this far ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(2);
/// Conntrack forgets a closed connection sooner than this.
const RELEASE_MEMORY: Duration = Duration::from_secs(5 * 60);

/// An address, its name, and the time in which that holds.
pub(super) type Naming = (IpAddr, End, Period);

#[derive(Default)]
pub(super) struct Names {
    own_node: String,
    nodes: Nodes,
    /// The pods that have just ended, each with the time.
    ended: BTreeMap<IpAddr, (Pod, Timestamp)>,
    /// When each address was last given up. A pod that waited to start is older than its hold on its address.
    released: BTreeMap<IpAddr, Timestamp>,
    /// The addresses that were lately recorded without a name.
    unnamed: BTreeMap<IpAddr, Unnamed>,
    /// The remote pods that lately ended before their addresses were known.
    addressless: VecDeque<FinishedPod>,
    last_sweep: Timestamp,
}

struct Unnamed {
    first_as_client: Option<Timestamp>,
    last: Timestamp,
}

impl Names {
    pub fn new(own_node: &str) -> Self {
        Self {
            own_node: own_node.into(),
            ..Self::default()
        }
    }

    /// Returns `None` for connections that a former pod at one of the addresses left behind.
    pub fn ends_of(&mut self, flow: &Observation, index: &Index, now: Timestamp) -> Option<[End; 2]> {
        self.sweep(now);
        let connection = flow.connection;
        let last_packet = (!flow.idle.is_zero()).then(|| now.saturating_sub(flow.idle));
        let from = self.end_at(connection.source, flow.is_from_node, last_packet, index)?;
        let mut to = self.end_at(connection.destination, flow.is_to_node, last_packet, index)?;
        if let End::Address { address, .. } = from {
            // Neither the internet's clients nor a scan's targets can take all the room from new pods.
            let room = if connection.is_within_network() { 2 } else { 1 } * MAX_FLOWS;
            if let Some(unnamed) = self.note_unnamed(address, room, now) {
                unnamed.first_as_client.get_or_insert(now);
            }
        }
        if let End::Address { address, name } = &mut to {
            self.note_unnamed(*address, MAX_FLOWS, now);
            name.clone_from(&flow.name);
        }
        Some([from, to])
    }

    /// Returns the unnamed addresses that the change names. Call this before the index applies it.
    pub fn observe(&mut self, change: &Change, index: &Index, now: Timestamp) -> Vec<Naming> {
        self.sweep(now);
        match change {
            Change::RemotePods(delta) => self.nodes.observe(delta, index),
            Change::RemotePodsUnwatched => self.nodes = Nodes::default(),
            _ => {}
        }
        let (Change::LocalPods(delta) | Change::RemotePods(delta)) = change else {
            return Vec::new();
        };
        let pods = match delta {
            Delta::Replace(pods) => &pods[..],
            Delta::Put(pod) => std::slice::from_ref(pod),
            Delta::Delete(uid) => {
                if let Some(pod) = index.pod(uid).filter(|pod| pod.is_on_pod_network()) {
                    self.note_end(pod, index, now);
                    if pod.addresses.is_empty()
                        && pod.node.is_some()
                        && matches!(change, Change::RemotePods(_))
                    {
                        self.note_addressless(pod, now);
                    }
                }
                return Vec::new();
            }
        };
        let (finished, running): (Vec<_>, Vec<_>) =
            pods.iter().partition(|pod| pod.lifecycle == Lifecycle::Finished);
        let mut named = Vec::new();
        // A running pod has the better claim, so it comes first.
        for pod in running {
            named.extend(self.name(pod, Timestamp(u64::MAX)));
        }
        for pod in finished.into_iter().filter(|pod| !pod.host_network) {
            // A pod that finished long ago still shows its address.
            let has_just_ended = match index.pod(&pod.uid) {
                Some(known) => known.is_on_pod_network(),
                None => now.since(created(pod)) < NAMING_PERIOD,
            };
            if has_just_ended {
                named.extend(self.name(pod, now));
                self.note_end(pod, index, now);
            }
        }
        named
    }

    /// Returns the pods that ended with no known address, if a client without a name first came in their time.
    pub fn take_pods_to_read(&mut self) -> Vec<FinishedPod> {
        if self.addressless.is_empty() {
            return Vec::new();
        }
        let newest = self
            .unnamed
            .values()
            .filter_map(|each| each.first_as_client)
            .max();
        let (wanted, rest): (VecDeque<_>, _) = (self.addressless.drain(..))
            .partition(|each| newest >= Some(created(&each.pod).saturating_sub(CLOCK_SKEW)));
        self.addressless = rest;
        wanted.into()
    }

    /// Returns the unnamed addresses that are this pod's, which was read after it had ended.
    pub fn observe_finished(&mut self, FinishedPod { pod, ended }: &FinishedPod) -> Vec<Naming> {
        self.name(pod, Timestamp(ended.0 + REPORT_DELAY.as_secs()))
    }

    fn end_at(
        &self,
        address: IpAddr,
        is_own_node: bool,
        last_packet: Option<Timestamp>,
        index: &Index,
    ) -> Option<End> {
        let node = |name: &str| End::Node {
            node: name.into(),
            address,
        };
        if is_own_node {
            return Some(node(&self.own_node));
        }
        let running = index.pod_at(address).filter(|pod| !pod.host_network);
        let running = running.map(|pod| (pod, self.owned_from(pod, address)));
        let ended =
            || (self.ended.get(&address)).map(|(pod, _)| (pod, created(pod).saturating_sub(CLOCK_SKEW)));
        match running.or_else(ended) {
            Some((pod, from)) => last_packet
                .is_none_or(|time| time >= from)
                .then(|| End::of_pod(pod)),
            None => Some(
                self.nodes
                    .at(address)
                    .map_or(End::Address { address, name: None }, node),
            ),
        }
    }

    fn name(&mut self, pod: &Pod, until: Timestamp) -> Vec<Naming> {
        let mut named = Vec::new();
        for &address in &pod.addresses {
            if self.unnamed.remove(&address).is_none() {
                continue;
            }
            named.push(match pod.node.as_ref().filter(|_| pod.host_network) {
                // A node is older than its pods.
                Some(node) => {
                    let node = node.to_string();
                    (
                        address,
                        End::Node { node, address },
                        Period {
                            from: Timestamp(0),
                            until,
                        },
                    )
                }
                None => {
                    let from = self.owned_from(pod, address);
                    (address, End::of_pod(pod), Period { from, until })
                }
            });
        }
        named
    }

    /// Returns the earliest time at which the pod may have had the address.
    fn owned_from(&self, pod: &Pod, address: IpAddr) -> Timestamp {
        let released = self.released.get(&address).copied().unwrap_or_default();
        created(pod).max(released).saturating_sub(CLOCK_SKEW)
    }

    fn note_unnamed(&mut self, address: IpAddr, room: usize, now: Timestamp) -> Option<&mut Unnamed> {
        if self.unnamed.len() >= room && !self.unnamed.contains_key(&address) {
            return None;
        }
        let unnamed = self.unnamed.entry(address).or_insert(Unnamed {
            first_as_client: None,
            last: now,
        });
        unnamed.last = now;
        Some(unnamed)
    }

    fn note_end(&mut self, pod: &Pod, index: &Index, now: Timestamp) {
        for &address in &pod.addresses {
            self.ended.insert(address, (pod.clone(), now));
            if index.pod_at(address).is_some_and(|owner| owner.uid == pod.uid) {
                self.released.insert(address, now);
            }
        }
    }

    fn note_addressless(&mut self, pod: &Pod, ended: Timestamp) {
        if self.addressless.len() == MAX_WAITING {
            self.addressless.pop_front();
        }
        let pod = pod.clone();
        self.addressless.push_back(FinishedPod { pod, ended });
    }

    fn sweep(&mut self, now: Timestamp) {
        if std::mem::replace(&mut self.last_sweep, now) != now {
            self.ended.retain(|_, (_, time)| now.since(*time) <= REPORT_DELAY);
            self.released.retain(|_, time| now.since(*time) <= RELEASE_MEMORY);
            self.unnamed
                .retain(|_, each| now.since(each.last) <= NAMING_PERIOD);
            self.addressless
                .retain(|each| now.since(each.ended) <= REPORT_DELAY);
        }
    }
}

fn created(pod: &Pod) -> Timestamp {
    Timestamp(pod.created.try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests;
