//! The other nodes' addresses, as their pods on the host's network show them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_model::{Delta, Uid};
use fairlead_policy_engine::Index;

/// Each address has its pods, each with its time of creation and its node.
#[derive(Default)]
pub(super) struct Nodes(BTreeMap<IpAddr, BTreeMap<Uid, (i64, Arc<str>)>>);

impl Nodes {
    /// A deleted node's pods may linger after a new node has taken its address.
    pub fn at(&self, address: IpAddr) -> Option<&str> {
        self.0.get(&address)?.values().max().map(|(_, node)| &**node)
    }

    /// Call this before the index applies the change to the remote pods.
    pub fn observe(&mut self, delta: &Delta<Uid, Pod>, index: &Index) {
        match delta {
            Delta::Replace(pods) => {
                self.0.clear();
                pods.iter().for_each(|pod| self.add(pod));
            }
            Delta::Put(pod) => {
                self.remove(&pod.uid, index);
                self.add(pod);
            }
            Delta::Delete(uid) => self.remove(uid, index),
        }
    }

    fn add(&mut self, pod: &Pod) {
        let Some(node) =
            (pod.node.as_ref()).filter(|_| pod.host_network && pod.lifecycle != Lifecycle::Finished)
        else {
            return;
        };
        for address in &pod.addresses {
            (self.0.entry(*address).or_default()).insert(pod.uid.clone(), (pod.created, node.clone()));
        }
    }

    fn remove(&mut self, uid: &Uid, index: &Index) {
        for address in index.pod(uid).into_iter().flat_map(|pod| &pod.addresses) {
            if let Some(pods) = self.0.get_mut(address) {
                pods.remove(uid);
                if pods.is_empty() {
                    self.0.remove(address);
                }
            }
        }
    }
}
