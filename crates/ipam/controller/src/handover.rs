//! Changes IPAM's state as the node passes from CNS to us, and back.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_cns::state::Endpoints;
use fairlead_ipam_pool::Scaler;
use fairlead_model::lease::Owner;
use fairlead_model::pod::Pod;
use ipnet::IpNet;

use super::state::IpamState;

impl IpamState {
    /// Returns how many of `owners` were new.
    pub fn take_over(&mut self, owners: Vec<Owner>, mut endpoints: Option<Endpoints>) -> usize {
        if let Some(endpoints) = &mut endpoints {
            for sandbox in &self.pool.allocations().reclaimed {
                endpoints.release(sandbox);
            }
        }
        let adopted = self.pool.adopt(owners);
        self.pool.forget_scan();
        self.endpoints = endpoints.map(Arc::new);
        self.is_serving = true;
        if let Some(scaler) = &mut self.scaler {
            *scaler = Scaler::default();
        }
        self.record_endpoints(|_| true);
        self.drop_outdated_bindings();
        adopted
    }

    pub fn hand_back(&mut self) {
        self.endpoints = None;
        self.is_serving = false;
        self.wanted = None;
    }

    /// Call this when another program may have allocated addresses, because a stale binding would put its pod's
    /// rules on the address's next user. A binding stays unless a Pod or a conflict contradicts it, or its pod
    /// would be open.
    pub fn drop_outdated_bindings(&mut self) {
        let live = || self.pods.iter().filter(|pod| pod.is_on_pod_network());
        let allocations = self.pool.allocations();
        self.sandboxes.unbind_where(allocations.owners(), |owner, known| {
            let is_reported = live().any(|pod| reports_address_of(pod, owner));
            match live().find(|pod| pod.uid == known.uid) {
                Some(own) => is_reported && !own.addresses.is_empty() && !reports_address_of(own, owner),
                None => is_reported || allocations.has_conflict(owner),
            }
        });
    }

    /// Returns whether every owner can be written with its subnet's mask.
    pub fn can_record_endpoints(&self) -> bool {
        self.pool
            .pool_config()
            .is_some_and(|pool_config| !pool_config.containers.is_empty())
    }

    /// CNS hands out what its file omits, and does not start if an address is there twice. So of two owners, the
    /// file gets one: that whose Pod reports the address, or else the newer.
    pub fn record_endpoints(&mut self, is_selected: impl Fn(&Owner) -> bool) {
        let can_record = self.can_record_endpoints();
        let Some(endpoints) = self.endpoints.as_mut().filter(|_| can_record) else {
            return;
        };
        let mut owners: Vec<_> = self
            .pool
            .allocations()
            .owners()
            .filter(|owner| is_selected(owner))
            .collect();
        owners.sort_by_cached_key(|owner| {
            self.pods
                .iter()
                .any(|pod| owner.pod.as_ref() == Some(&pod.name) && reports_address_of(pod, owner))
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

fn reports_address_of(pod: &Pod, owner: &Owner) -> bool {
    pod.addresses
        .iter()
        .any(|address| owner.addresses.contains(address))
}
