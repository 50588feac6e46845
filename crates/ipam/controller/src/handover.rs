//! The books as the node passes from CNS to us, and back.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_cns::state::Endpoints;
use fairlead_ipam_pool::Scaler;
use fairlead_model::lease::Owner;
use fairlead_model::pod::Pod;
use ipnet::IpNet;

use super::books::Books;

impl Books {
    /// Returns how many of `owners` were news.
    pub fn take_over(&mut self, owners: Vec<Owner>, mut endpoints: Option<Endpoints>) -> usize {
        if let Some(endpoints) = &mut endpoints {
            self.pool
                .allocations()
                .reclaimed
                .iter()
                .for_each(|sandbox| _ = endpoints.release(sandbox));
        }
        let adopted = self.pool.adopt(owners);
        self.pool.forget_scan();
        (self.endpoints, self.is_serving) = (endpoints.map(Arc::new), true);
        self.scaler
            .iter_mut()
            .for_each(|scaler| *scaler = Scaler::default());
        self.record_endpoints(|_| true);
        self.drop_outdated_bindings();
        adopted
    }

    pub fn step_back(&mut self) {
        (self.endpoints, self.is_serving, self.wanted) = (None, false, None);
    }

    /// For when another program may have handed addresses out, since a binding would put its pod's rules on the
    /// address's next user. One stays while nothing speaks against it, or its pod would be open.
    pub fn drop_outdated_bindings(&mut self) {
        let live = || self.pods.iter().filter(|pod| pod.is_on_pod_network());
        for owner in self.pool.allocations().owners() {
            let is_outdated = |known: &mut Arc<Pod>| match live().find(|pod| pod.uid == known.uid) {
                Some(own) => {
                    !own.addresses.is_empty() && !shows(own, owner) && live().any(|pod| shows(pod, owner))
                }
                None => live().any(|pod| shows(pod, owner)) || self.pool.allocations().has_conflict(owner),
            };
            self.notes
                .get_mut(&owner.sandbox)
                .map(|note| note.pod.take_if(is_outdated));
        }
    }

    /// Whether every owner can be written with its subnet's mask.
    pub fn can_record_endpoints(&self) -> bool {
        self.pool
            .pool_config()
            .is_some_and(|supply| !supply.containers.is_empty())
    }

    /// CNS hands out what its file omits, and does not start if an address is there twice. So of two owners, the
    /// file gets one: that whose Pod shows the address, or else the newer.
    pub fn record_endpoints(&mut self, is_meant: impl Fn(&Owner) -> bool) {
        let can_record = self.can_record_endpoints();
        let Some(endpoints) = self.endpoints.as_mut().filter(|_| can_record) else {
            return;
        };
        let mut owners: Vec<_> = self
            .pool
            .allocations()
            .owners()
            .filter(|owner| is_meant(owner))
            .collect();
        owners.sort_by_cached_key(|owner| {
            self.pods
                .iter()
                .any(|pod| owner.pod.as_ref() == Some(&pod.name) && shows(pod, owner))
        });
        let prefix_len = |address: IpAddr| {
            let lease = self.pool.lease_of(address);
            lease
                .map_or(IpNet::from(address), |lease| {
                    lease.container.subnet_of(address).address
                })
                .prefix_len()
        };
        for owner in owners.into_iter().rev() {
            let overlaps = |other: &Owner| !other.addresses.is_disjoint(&owner.addresses);
            if !(self.pool.allocations().has_conflict(owner) && endpoints.owners().iter().any(overlaps)) {
                Arc::make_mut(endpoints).ensure(owner, prefix_len);
            }
        }
    }
}

fn shows(pod: &Pod, owner: &Owner) -> bool {
    pod.addresses
        .iter()
        .any(|address| owner.addresses.contains(address))
}
