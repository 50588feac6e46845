//! Finds one of a cluster's many pods by its address, for little more than a pointer to each.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::pod::Pod;

/// The largest cluster then has about 37 pods on a page.
const PAGES: u64 = 4096;

#[derive(Debug, Default)]
pub(super) struct Directory(BTreeMap<u64, Vec<Arc<Pod>>>);

impl Directory {
    pub fn add(&mut self, pod: &Arc<Pod>) {
        pod.addresses
            .iter()
            .for_each(|address| self.0.entry(page_of(*address)).or_default().push(pod.clone()));
    }

    pub fn remove(&mut self, pod: &Pod) {
        for number in pod.addresses.iter().copied().map(page_of) {
            let Some(page) = self.0.get_mut(&number) else {
                continue;
            };
            page.retain(|listed| listed.uid != pod.uid);
            if page.is_empty() {
                self.0.remove(&number);
            }
        }
    }

    /// Two pods can report one address while the older one goes away.
    pub fn owner(&self, address: IpAddr) -> Option<&Pod> {
        let pods = self.0.get(&page_of(address))?.iter().map(|pod| &**pod);
        pods.filter(|pod| pod.addresses.contains(&address))
            .max_by_key(|pod| (pod.lifecycle, pod.created, &pod.uid))
    }
}

fn page_of(address: IpAddr) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(address) % PAGES
}
