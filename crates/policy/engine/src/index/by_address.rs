//! Finds a remote pod by its IP address. Hash buckets keep the cost near one pointer for each address.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::Pod;

/// The largest cluster then has about 37 pods in a bucket.
const BUCKETS: u64 = 4096;

#[derive(Debug, Default)]
pub(super) struct PodsByAddress(BTreeMap<u64, Vec<Arc<Pod>>>);

impl PodsByAddress {
    pub fn add(&mut self, pod: &Arc<Pod>) {
        for address in &pod.addresses {
            self.0.entry(bucket_of(*address)).or_default().push(pod.clone());
        }
    }

    pub fn remove(&mut self, pod: &Pod) {
        for number in pod.addresses.iter().copied().map(bucket_of) {
            let Some(bucket) = self.0.get_mut(&number) else {
                continue;
            };
            bucket.retain(|listed| listed.uid != pod.uid);
            if bucket.is_empty() {
                self.0.remove(&number);
            }
        }
    }

    /// Two pods can report one address while the older one goes away.
    pub fn owner(&self, address: IpAddr) -> Option<&Pod> {
        let pods = self.0.get(&bucket_of(address))?.iter().map(|pod| &**pod);
        pods.filter(|pod| pod.addresses.contains(&address))
            .max_by_key(|pod| (pod.lifecycle, pod.created, &pod.uid))
    }
}

fn bucket_of(address: IpAddr) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(address) % BUCKETS
}
