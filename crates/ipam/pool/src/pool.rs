//! Handing addresses out, and taking them back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use fairlead_model::ObjectName;
use fairlead_model::address::Family;
use fairlead_model::lease::{Claim, Lease, Owner, Sandbox};
use fairlead_model::pod::Pod;
use fairlead_model::pool_config::{Kind, PoolConfig};

use crate::refusal::Usage;
use crate::stock::{Programming, Shelf, Stock};
use crate::{Ledger, Limits, Refusal};

/// The addresses that the node's own network shows in use, each with the links that lead to it, if any do.
pub type Sightings = BTreeMap<IpAddr, BTreeSet<u32>>;

/// The addresses in the status of each pod that needs or has a sandbox.
pub(crate) type Reports = BTreeMap<ObjectName, BTreeSet<IpAddr>>;

#[derive(Clone, Debug)]
pub struct Pool {
    pub(crate) ledger: Ledger,
    pub(crate) stock: Arc<Stock>,
    pub(crate) reports: Option<Arc<Reports>>,
    pub(crate) sightings: Option<Arc<Sightings>>,
    /// Since when the node has shown nothing of each owner.
    pub(crate) absent: BTreeMap<Sandbox, Instant>,
}

impl Pool {
    /// If `is_gated`, a new address waits until the host has programmed it.
    pub fn new(ledger: Ledger, programming: BTreeMap<String, Programming>, is_gated: bool) -> Self {
        let stock = Arc::new(Stock::new(programming, is_gated));
        Self {
            ledger,
            stock,
            reports: None,
            sightings: None,
            absent: BTreeMap::new(),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Undoes changes that did not reach the disk.
    pub fn restore(&mut self, ledger: Ledger) {
        self.ledger = ledger;
    }

    pub fn programming(&self) -> &BTreeMap<String, Programming> {
        &self.stock.programming
    }

    pub fn pool_config(&self) -> Option<&PoolConfig> {
        self.stock.supply.as_ref()
    }

    pub fn families(&self) -> Vec<Family> {
        self.stock.families()
    }

    /// An owner keeps an address that leaves the supply, so that it is not free if it returns.
    pub fn set_pool_config(&mut self, supply: PoolConfig) {
        Arc::make_mut(&mut self.stock).set_pool_config(supply);
    }

    /// By container ID in lower case.
    pub fn set_host_versions(&mut self, versions: &BTreeMap<String, i64>) {
        Arc::make_mut(&mut self.stock).set_host_versions(versions);
    }

    /// Whether the wireserver has something to confirm.
    pub fn awaits_host(&self) -> bool {
        self.stock.shelves().any(|shelf| !shelf.is_programmed)
    }

    pub fn has_programmed_addresses(&self) -> bool {
        self.stock.shelves().any(|shelf| shelf.is_programmed)
    }

    /// All of this node's pods.
    pub fn set_pods<'a>(&mut self, pods: impl IntoIterator<Item = &'a Pod>) {
        let reports = reports_of(pods);
        self.change_evidence(|pool| {
            for released in &mut pool.ledger.released {
                let address = released.address;
                released
                    .shown_by
                    .take_if(|pod| !reports.get(pod).is_some_and(|all| all.contains(&address)));
            }
            pool.reports = Some(Arc::new(reports));
        });
    }

    /// An address that was in use with no known owner is reused last as well.
    pub(crate) fn change_evidence(&mut self, change: impl FnOnce(&mut Self)) {
        let before = self.in_use();
        change(self);
        for address in before.difference(&self.in_use()) {
            if self.stock.shelf_of(*address).is_some() {
                let released = self
                    .ledger
                    .released
                    .iter()
                    .find(|released| released.address == *address);
                self.ledger
                    .put_last(*address, released.and_then(|released| released.shown_by.clone()));
            }
        }
    }

    /// What must be known before any address is handed out. It completes the words "waiting for".
    pub fn awaited(&self) -> Option<&'static str> {
        match self {
            Self { reports: None, .. } => Some("this node's pods"),
            Self { sightings: None, .. } => Some("a survey of the addresses in use on the node"),
            _ if self.stock.containers().next().is_none() => Some("the node's addresses for pods"),
            _ => None,
        }
    }

    /// Takes in all the owners in another program's file, and returns how many were news. They displace nobody: an
    /// address that then has two owners is free once both are gone.
    pub fn adopt(&mut self, owners: Vec<Owner>) -> usize {
        let ledger = &mut self.ledger;
        ledger
            .reclaimed
            .retain(|sandbox| owners.iter().any(|owner| owner.sandbox.is(sandbox)));
        let (known_before, mut adopted) = (ledger.holdings.len(), 0);
        for owner in owners {
            let known = ledger
                .find(&owner.sandbox)
                .flat_map(|known| &known.addresses)
                .copied()
                .collect();
            if owner.addresses.is_subset(&known)
                || ledger.reclaimed.iter().any(|dead| dead.is(&owner.sandbox))
            {
                continue;
            }
            adopted += 1;
            match ledger
                .holdings
                .iter_mut()
                .find(|holding| holding.owner.sandbox == owner.sandbox)
            {
                Some(holding) => holding.owner.addresses.extend(owner.addresses),
                None => ledger.add(owner),
            }
        }
        // Their age is unknown, and none may pass for its pod's newest.
        ledger.holdings.rotate_left(known_before);
        adopted
    }

    /// The owner that a repeat of this claim means.
    pub fn owner_for<'a>(&'a self, claim: &'a Claim) -> Option<&'a Owner> {
        // Two IDs can share their first 8 characters.
        self.ledger.find(&claim.sandbox).find(|owner| {
            owner.sandbox.container == claim.sandbox.container
                || owner.pod.is_none()
                || owner.pod == claim.pod
        })
    }

    /// One address of each family, or none at all. A repeat gets the same, whatever it asks for.
    pub fn request(&mut self, claim: &Claim) -> Result<Vec<Lease>, Refusal> {
        self.awaited()
            .map_or(Ok(()), |what| Err(Refusal::NotReady(what)))?;
        self.absent.remove(&claim.sandbox);
        if let Some(owner) = self.owner_for(claim) {
            return self.leases_of(owner);
        }
        let in_use = self.in_use();
        let addresses = if claim.desired.is_empty() {
            let pick = |family| {
                self.free(family, &in_use)
                    .next()
                    .ok_or_else(|| self.shortage(family, &in_use))
            };
            self.families().into_iter().map(pick).collect::<Result<_, _>>()?
        } else {
            self.check_desired(&claim.desired, &in_use)?
        };
        let owner = Owner {
            sandbox: claim.sandbox.clone(),
            pod: claim.pod.clone(),
            addresses,
        };
        let leases = self.leases_of(&owner)?;
        self.ledger.add(owner);
        Ok(leases)
    }

    /// Returns the owners that ended; an unknown sandbox ends none.
    pub fn release(&mut self, sandbox: &Sandbox) -> Vec<Owner> {
        let meant: BTreeSet<_> = self
            .ledger
            .find(sandbox)
            .map(|owner| owner.sandbox.clone())
            .collect();
        self.release_where(|owner| meant.contains(&owner.sandbox))
    }

    pub fn release_where(&mut self, mut is_over: impl FnMut(&Owner) -> bool) -> Vec<Owner> {
        self.ledger.end(|holding| is_over(&holding.owner))
    }

    pub fn leases_of(&self, owner: &Owner) -> Result<Vec<Lease>, Refusal> {
        let lease = |&address: &IpAddr| match self.lease_of(address) {
            None => Err(Refusal::Unavailable(
                address,
                "is this sandbox's, but no longer this node's",
            )),
            Some(_) if self.ledger.is_contested(owner) => Err(Refusal::Unavailable(
                address,
                "is this sandbox's, but another claims its addresses too",
            )),
            Some(lease) => Ok(lease),
        };
        owner.addresses.iter().map(lease).collect()
    }

    /// `None` outside the supply.
    pub fn lease_of(&self, address: IpAddr) -> Option<Lease> {
        Some(Lease {
            address,
            container: self.stock.shelf_of(address)?.container.clone(),
        })
    }

    /// Held by an owner, shown by a Pod, or seen on the node.
    pub(crate) fn in_use(&self) -> BTreeSet<IpAddr> {
        let outdated: BTreeSet<_> = (self.ledger.released.iter())
            .filter_map(|released| Some((released.shown_by.as_ref()?, released.address)))
            .collect();
        let reported = (self.reports.iter().flat_map(|reports| reports.iter()))
            .flat_map(|(pod, addresses)| addresses.iter().map(move |address| (pod, *address)))
            .filter(|report| !outdated.contains(report))
            .map(|(_, address)| address);
        let held = self.ledger.owners().flat_map(|owner| &owner.addresses);
        held.chain(self.sightings.iter().flat_map(|sightings| sightings.keys()))
            .copied()
            .chain(reported)
            .collect()
    }

    /// In the order of use: those never used, then the released, the oldest first.
    pub(crate) fn free(&self, family: Family, in_use: &BTreeSet<IpAddr>) -> impl Iterator<Item = IpAddr> {
        let is_usable = move |shelf: &Shelf| {
            shelf.family() == family && shelf.is_programmed && !self.is_given_back(shelf)
        };
        let released = || self.ledger.released.iter().map(|released| released.address);
        let used_before: BTreeSet<_> = released().collect();
        let unused = (self
            .stock
            .shelves()
            .filter(move |shelf| is_usable(shelf))
            .flat_map(Shelf::addresses))
        .filter(move |address| !used_before.contains(address));
        let reusable = released().filter(move |address| self.stock.shelf_of(*address).is_some_and(is_usable));
        unused.chain(reusable).filter(|address| !in_use.contains(address))
    }

    pub(crate) fn is_given_back(&self, shelf: &Shelf) -> bool {
        let scaling = self.pool_config().and_then(|supply| supply.scaling.as_ref());
        shelf.block.name.as_ref().is_some_and(|name| {
            self.ledger.given_back.contains(name)
                || scaling.is_some_and(|scaling| scaling.spec.not_in_use.contains(name))
        })
    }

    /// As with CNS, a request that names an address need not wait for the host to program it.
    fn check_desired(
        &self,
        desired: &[IpAddr],
        in_use: &BTreeSet<IpAddr>,
    ) -> Result<BTreeSet<IpAddr>, Refusal> {
        let desired: BTreeSet<_> = desired.iter().copied().collect();
        let mut families = BTreeSet::new();
        for &address in &desired {
            let problem = match self.stock.shelf_of(address) {
                None => "is not in this node's pool",
                Some(_) if in_use.contains(&address) => "is in use",
                Some(shelf) if self.is_given_back(shelf) => "is being given back to Azure",
                Some(shelf) if !families.insert(shelf.family()) => {
                    "is the second of its family in the request"
                }
                Some(_) => continue,
            };
            return Err(Refusal::Unavailable(address, problem));
        }
        Ok(desired)
    }

    fn shortage(&self, family: Family, in_use: &BTreeSet<IpAddr>) -> Refusal {
        let kept = || {
            self.stock
                .shelves()
                .filter(|shelf| shelf.family() == family && !self.is_given_back(shelf))
        };
        let unused =
            |shelf: &Shelf| shelf.size() - in_use.range(shelf.block.addresses.clone()).count() as u64;
        let pending = || kept().filter(|shelf| !shelf.is_programmed && unused(shelf) > 0);
        if let Some(Shelf { container, .. }) = pending().next() {
            let (pending, version) = (pending().map(unused).sum(), container.version);
            return Refusal::NotProgrammed {
                family,
                pending,
                container: container.id.clone(),
                version,
            };
        }
        let size = kept().map(Shelf::size).sum();
        let leaked = self
            .leaked()
            .filter(|address| Family::of(*address) == family)
            .count();
        let held: BTreeSet<_> = self.ledger.owners().flat_map(|owner| &owner.addresses).collect();
        let unowned = kept().flat_map(|shelf| in_use.range(shelf.block.addresses.clone()));
        let usage = Usage {
            family,
            size,
            leaked,
            withheld: unowned.filter(|ip| !held.contains(ip)).count(),
        };
        let limits = self
            .pool_config()
            .and_then(|supply| Some(Limits::of(supply.scaling.as_ref()?, false)));
        let growing = (self
            .stock
            .containers()
            .find(|container| container.kind == Kind::Dynamic))
        .filter(|_| limits.is_some_and(|limits| size < limits.max));
        match growing {
            Some(container) => Refusal::WaitingForAzure {
                usage,
                status: container.status.clone(),
            },
            None => Refusal::Full(usage),
        }
    }
}

pub(crate) fn reports_of<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Reports {
    let mut reports = Reports::new();
    for pod in pods.into_iter().filter(|pod| pod.is_on_pod_network()) {
        reports
            .entry(pod.name.clone())
            .or_default()
            .extend(&pod.addresses);
    }
    reports
}
