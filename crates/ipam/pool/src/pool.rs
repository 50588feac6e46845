//! Allocates and releases IP addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use fairlead_model::ObjectName;
use fairlead_model::address::Family;
use fairlead_model::lease::{IpRequest, Lease, Owner, Sandbox};
use fairlead_model::pod::Pod;
use fairlead_model::pool_config::{Kind, PoolConfig};

use crate::blocks::{Blocks, NcVersions, PoolBlock};
use crate::error::Usage;
use crate::{AllocationError, Allocations, Limits};

/// The addresses that the node's own network shows in use, each with the links that lead to it, if any do.
pub type IpsInUse = BTreeMap<IpAddr, BTreeSet<u32>>;

/// The addresses in the status of each pod that needs or has a sandbox.
pub(crate) type PodIps = BTreeMap<ObjectName, BTreeSet<IpAddr>>;

#[derive(Clone, Debug)]
pub struct Pool {
    pub(crate) allocations: Allocations,
    pub(crate) blocks: Arc<Blocks>,
    pub(crate) pod_ips: Option<Arc<PodIps>>,
    pub(crate) ips_in_use: Option<Arc<IpsInUse>>,
    /// The time since which the scans have shown nothing of each sandbox.
    pub(crate) absent: BTreeMap<Sandbox, Instant>,
}

impl Pool {
    /// With `waits_for_programming`, a new address is not allocated until the host has programmed it.
    pub fn new(
        allocations: Allocations,
        nc_versions: BTreeMap<String, NcVersions>,
        waits_for_programming: bool,
    ) -> Self {
        let blocks = Arc::new(Blocks::new(nc_versions, waits_for_programming));
        Self {
            allocations,
            blocks,
            pod_ips: None,
            ips_in_use: None,
            absent: BTreeMap::new(),
        }
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    /// Undoes changes that did not reach the disk.
    pub fn restore(&mut self, allocations: Allocations) {
        self.allocations = allocations;
    }

    pub fn nc_versions(&self) -> &BTreeMap<String, NcVersions> {
        &self.blocks.nc_versions
    }

    pub fn pool_config(&self) -> Option<&PoolConfig> {
        self.blocks.config.as_ref()
    }

    pub fn families(&self) -> Vec<Family> {
        self.blocks.families()
    }

    /// An owner keeps an address that leaves the pool, so that the address is not free if it returns.
    pub fn set_pool_config(&mut self, config: PoolConfig) {
        Arc::make_mut(&mut self.blocks).set_pool_config(config);
    }

    /// The keys of `versions` are container IDs in lower case.
    pub fn set_host_versions(&mut self, versions: &BTreeMap<String, i64>) {
        Arc::make_mut(&mut self.blocks).set_host_versions(versions);
    }

    /// Whether the wireserver has something to confirm.
    pub fn has_pending_programming(&self) -> bool {
        self.blocks.entries().any(|entry| !entry.is_programmed)
    }

    pub fn has_programmed_addresses(&self) -> bool {
        self.blocks.entries().any(|entry| entry.is_programmed)
    }

    /// `pods` must be all of this node's pods.
    pub fn set_pods<'a>(&mut self, pods: impl IntoIterator<Item = &'a Pod>) {
        let pod_ips = pod_ips_of(pods);
        self.update_ips_in_use(|pool| {
            for released in &mut pool.allocations.released {
                let address = released.address;
                released
                    .reported_by
                    .take_if(|pod| !pod_ips.get(pod).is_some_and(|all| all.contains(&address)));
            }
            pool.pod_ips = Some(Arc::new(pod_ips));
        });
    }

    /// Applies `change`. An address that it frees is reused last, like a released one.
    pub(crate) fn update_ips_in_use(&mut self, change: impl FnOnce(&mut Self)) {
        let before = self.in_use();
        change(self);
        for address in before.difference(&self.in_use()) {
            if self.blocks.containing(*address).is_some() {
                let released = self
                    .allocations
                    .released
                    .iter()
                    .find(|released| released.address == *address);
                self.allocations.queue_for_reuse(
                    *address,
                    released.and_then(|released| released.reported_by.clone()),
                );
            }
        }
    }

    /// Returns what is still missing before any address can be allocated. The text follows "waiting for".
    pub fn waiting_for(&self) -> Option<&'static str> {
        match self {
            Self { pod_ips: None, .. } => Some("this node's pods"),
            Self { ips_in_use: None, .. } => Some("a scan of the IP addresses in use on the node"),
            _ if self.blocks.containers().next().is_none() => Some("the node's addresses for pods"),
            _ => None,
        }
    }

    /// Imports all the owners in another program's file, and returns how many were new. They displace nobody:
    /// an address that then has two owners is free once both are gone.
    pub fn adopt(&mut self, owners: Vec<Owner>) -> usize {
        let allocations = &mut self.allocations;
        allocations
            .reclaimed
            .retain(|sandbox| owners.iter().any(|owner| owner.sandbox.is(sandbox)));
        let known_before = allocations.active.len();
        let mut adopted = 0;
        for owner in owners {
            let known = allocations
                .find(&owner.sandbox)
                .flat_map(|known| &known.addresses)
                .copied()
                .collect();
            if owner.addresses.is_subset(&known)
                || allocations.reclaimed.iter().any(|dead| dead.is(&owner.sandbox))
            {
                continue;
            }
            adopted += 1;
            match allocations
                .active
                .iter_mut()
                .find(|known| known.sandbox == owner.sandbox)
            {
                Some(known) => known.addresses.extend(owner.addresses),
                None => allocations.add(owner),
            }
        }
        // Imported allocations go first, because their age is unknown and none may count as its pod's newest.
        allocations.active.rotate_left(known_before);
        adopted
    }

    /// Returns the existing owner, if this request is a repeat.
    pub fn owner_for<'a>(&'a self, ip_request: &'a IpRequest) -> Option<&'a Owner> {
        // Two IDs can share their first 8 characters.
        self.allocations.find(&ip_request.sandbox).find(|owner| {
            owner.sandbox.container == ip_request.sandbox.container
                || owner.pod.is_none()
                || owner.pod == ip_request.pod
        })
    }

    /// Allocates one address of each family, or none at all. A repeat gets the same addresses, whatever it
    /// asks for.
    pub fn request(&mut self, ip_request: &IpRequest) -> Result<Vec<Lease>, AllocationError> {
        if let Some(what) = self.waiting_for() {
            return Err(AllocationError::NotReady(what));
        }
        self.absent.remove(&ip_request.sandbox);
        if let Some(owner) = self.owner_for(ip_request) {
            return self.leases_of(owner);
        }
        let in_use = self.in_use();
        let addresses = if ip_request.desired.is_empty() {
            let pick = |family| {
                self.free(family, &in_use)
                    .next()
                    .ok_or_else(|| self.exhaustion_error(family, &in_use))
            };
            self.families().into_iter().map(pick).collect::<Result<_, _>>()?
        } else {
            self.check_desired(&ip_request.desired, &in_use)?
        };
        let owner = Owner {
            sandbox: ip_request.sandbox.clone(),
            pod: ip_request.pod.clone(),
            addresses,
        };
        let leases = self.leases_of(&owner)?;
        self.allocations.add(owner);
        Ok(leases)
    }

    /// Returns the owners that ended; an unknown sandbox ends none.
    pub fn release(&mut self, sandbox: &Sandbox) -> Vec<Owner> {
        let meant: BTreeSet<_> = self
            .allocations
            .find(sandbox)
            .map(|owner| owner.sandbox.clone())
            .collect();
        self.release_where(|owner| meant.contains(&owner.sandbox))
    }

    pub fn release_where(&mut self, mut should_remove: impl FnMut(&Owner) -> bool) -> Vec<Owner> {
        self.allocations.end(|owner| should_remove(owner))
    }

    pub fn leases_of(&self, owner: &Owner) -> Result<Vec<Lease>, AllocationError> {
        let lease = |&address: &IpAddr| match self.lease_of(address) {
            None => Err(AllocationError::Unavailable(
                address,
                "is this sandbox's, but no longer this node's",
            )),
            Some(_) if self.allocations.has_conflict(owner) => Err(AllocationError::Unavailable(
                address,
                "is this sandbox's, but another claims its addresses too",
            )),
            Some(lease) => Ok(lease),
        };
        owner.addresses.iter().map(lease).collect()
    }

    /// Returns `None` for an address outside the pool.
    pub fn lease_of(&self, address: IpAddr) -> Option<Lease> {
        Some(Lease {
            address,
            container: self.blocks.containing(address)?.container.clone(),
        })
    }

    /// Returns the addresses that are allocated, listed by a Pod, or found on the node.
    pub(crate) fn in_use(&self) -> BTreeSet<IpAddr> {
        let outdated: BTreeSet<_> = (self.allocations.released.iter())
            .filter_map(|released| Some((released.reported_by.as_ref()?, released.address)))
            .collect();
        let reported = (self.pod_ips.iter().flat_map(|pod_ips| pod_ips.iter()))
            .flat_map(|(pod, addresses)| addresses.iter().map(move |address| (pod, *address)))
            .filter(|report| !outdated.contains(report))
            .map(|(_, address)| address);
        let held = self.allocations.owners().flat_map(|owner| &owner.addresses);
        held.chain(self.ips_in_use.iter().flat_map(|ips_in_use| ips_in_use.keys()))
            .copied()
            .chain(reported)
            .collect()
    }

    /// Returns the free addresses in the order of allocation: the never used, then the released, the oldest
    /// first.
    pub(crate) fn free(&self, family: Family, in_use: &BTreeSet<IpAddr>) -> impl Iterator<Item = IpAddr> {
        let is_usable = move |entry: &PoolBlock| {
            entry.family() == family && entry.is_programmed && !self.is_pending_release(entry)
        };
        let released = || self.allocations.released.iter().map(|released| released.address);
        let used_before: BTreeSet<_> = released().collect();
        let unused = (self
            .blocks
            .entries()
            .filter(move |entry| is_usable(entry))
            .flat_map(PoolBlock::addresses))
        .filter(move |address| !used_before.contains(address));
        let reusable =
            released().filter(move |address| self.blocks.containing(*address).is_some_and(is_usable));
        unused.chain(reusable).filter(|address| !in_use.contains(address))
    }

    pub(crate) fn is_pending_release(&self, entry: &PoolBlock) -> bool {
        let scaling = self.pool_config().and_then(|config| config.scaling.as_ref());
        entry.block.name.as_ref().is_some_and(|name| {
            self.allocations.pending_release.contains(name)
                || scaling.is_some_and(|scaling| scaling.spec.not_in_use.contains(name))
        })
    }

    /// As with CNS, a request that names an address need not wait for the host to program it.
    fn check_desired(
        &self,
        desired: &[IpAddr],
        in_use: &BTreeSet<IpAddr>,
    ) -> Result<BTreeSet<IpAddr>, AllocationError> {
        let desired: BTreeSet<_> = desired.iter().copied().collect();
        let mut families = BTreeSet::new();
        for &address in &desired {
            let problem = match self.blocks.containing(address) {
                None => "is not in this node's pool",
                Some(_) if in_use.contains(&address) => "is in use",
                Some(entry) if self.is_pending_release(entry) => "is being given back to Azure",
                Some(entry) if !families.insert(entry.family()) => {
                    "is the second of its family in the request"
                }
                Some(_) => continue,
            };
            return Err(AllocationError::Unavailable(address, problem));
        }
        Ok(desired)
    }

    fn exhaustion_error(&self, family: Family, in_use: &BTreeSet<IpAddr>) -> AllocationError {
        let kept = || {
            self.blocks
                .entries()
                .filter(|entry| entry.family() == family && !self.is_pending_release(entry))
        };
        let unused =
            |entry: &PoolBlock| entry.size() - in_use.range(entry.block.addresses.clone()).count() as u64;
        let pending = || kept().filter(|entry| !entry.is_programmed && unused(entry) > 0);
        if let Some(PoolBlock { container, .. }) = pending().next() {
            return AllocationError::NotProgrammed {
                family,
                pending: pending().map(unused).sum(),
                container: container.id.clone(),
                version: container.version,
            };
        }
        let size = kept().map(PoolBlock::size).sum();
        let leaked = self
            .leaked()
            .filter(|address| Family::of(*address) == family)
            .count();
        let held: BTreeSet<_> = self
            .allocations
            .owners()
            .flat_map(|owner| &owner.addresses)
            .collect();
        let unowned = kept().flat_map(|entry| in_use.range(entry.block.addresses.clone()));
        let usage = Usage {
            family,
            size,
            leaked,
            unowned: unowned.filter(|ip| !held.contains(ip)).count(),
        };
        let limits = self
            .pool_config()
            .and_then(|config| Some(Limits::of(config.scaling.as_ref()?, false)));
        let growing = (self
            .blocks
            .containers()
            .find(|container| container.kind == Kind::Dynamic))
        .filter(|_| limits.is_some_and(|limits| size < limits.max));
        match growing {
            Some(container) => AllocationError::WaitingForAzure {
                usage,
                status: container.status.clone(),
            },
            None => AllocationError::Full(usage),
        }
    }
}

pub(crate) fn pod_ips_of<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> PodIps {
    let mut pod_ips = PodIps::new();
    for pod in pods.into_iter().filter(|pod| pod.is_on_pod_network()) {
        pod_ips
            .entry(pod.name.clone())
            .or_default()
            .extend(&pod.addresses);
    }
    pod_ips
}
