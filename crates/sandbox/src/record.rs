//! The sandboxes, and the rules for which of them holds an IP address. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::lease;
use fairlead_model::pod::{Binding, Pod};
use serde::{Deserialize, Serialize};

pub(crate) use self::discovery::PodLinks;
use crate::HostResources;
use crate::pod::refreshed;

mod discovery;
#[cfg(test)]
mod tests;

/// The IP addresses in use on the node, each with the indexes of the host links that lead to it.
pub type LinksByAddress = BTreeMap<IpAddr, BTreeSet<u32>>;

/// One interface of one sandbox, as CNI names it. The CNI socket carries this type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attachment {
    pub container: String,
    pub interface: String,
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.container, self.interface)
    }
}

/// What is known of one interface of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    /// The pod as last seen. IPAM does not identify the pod unless the policy role runs.
    pub pod: Option<Arc<Pod>>,
    pub addresses: BTreeSet<IpAddr>,
    /// The name of the CNI network, which only our own plugin reports.
    pub network: Option<String>,
    pub host: HostResources,
}

/// Each source names sandboxes in its own way, so each has its own map. They can describe the same sandbox.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Record {
    /// These are known from CNI ADD.
    pub attached: BTreeMap<Attachment, Sandbox>,
    /// These are known from an IPAM request. One has no addresses until IPAM reports its allocation.
    pub allocated: BTreeMap<lease::Sandbox, Sandbox>,
    /// These were found by the link that carries a Pod's reported address.
    pub discovered: BTreeMap<Uid, Sandbox>,
}

impl Record {
    /// Takes the addresses from other sandboxes, and returns how many attachments are left with none. An
    /// attachment keeps its other addresses, because a clash is no proof that its sandbox is gone.
    pub fn supersede(&mut self, claimant: &Attachment, addresses: &BTreeSet<IpAddr>) -> usize {
        for (attachment, sandbox) in &mut self.attached {
            if attachment != claimant {
                sandbox.addresses.retain(|address| !addresses.contains(address));
            }
        }
        self.discovered
            .retain(|_, sandbox| sandbox.addresses.is_disjoint(addresses));
        self.detach(|_, sandbox| sandbox.addresses.is_empty())
    }

    /// Returns how many attachments the new one supersedes. A link has one sandbox at a time, so the kernel
    /// has reused the index of any other's that is the same.
    pub fn attach(&mut self, attachment: Attachment, sandbox: Sandbox) -> usize {
        let shares_a_link = |other: &Sandbox| !other.host.links.is_disjoint(&sandbox.host.links);
        self.discovered.retain(|_, other| !shares_a_link(other));
        let superseded = self.supersede(&attachment, &sandbox.addresses)
            + self.detach(|id, other| id.container != attachment.container && shares_a_link(other));
        self.attached.insert(attachment, sandbox);
        superseded
    }

    /// Returns how many attachments ended.
    pub fn detach(&mut self, mut has_ended: impl FnMut(&Attachment, &Sandbox) -> bool) -> usize {
        self.attached
            .extract_if(.., |attachment, sandbox| has_ended(attachment, sandbox))
            .count()
    }

    pub fn set_allocations<'a>(&mut self, owners: impl Iterator<Item = &'a lease::Owner>) {
        let mut before = std::mem::take(&mut self.allocated);
        for owner in owners {
            let mut sandbox = before.remove(&owner.sandbox).unwrap_or_default();
            sandbox.addresses.clone_from(&owner.addresses);
            self.allocated.insert(owner.sandbox.clone(), sandbox);
        }
    }

    /// A sandbox whose Pod is missing keeps its last snapshot.
    pub fn refresh_pods(&mut self, pods: &[Pod]) {
        let sandboxes = self
            .attached
            .values_mut()
            .chain(self.allocated.values_mut())
            .chain(self.discovered.values_mut());
        for known in sandboxes.filter_map(|sandbox| sandbox.pod.as_mut()) {
            if let Some(newer) = refreshed(known, pods).filter(|newer| *newer != **known) {
                *known = Arc::new(newer);
            }
        }
    }

    /// Adds the links on which a scan shows an owner's addresses.
    pub fn record_links(&mut self, owner: &lease::Owner, scan: &LinksByAddress) {
        let pod = self
            .allocated
            .get(&owner.sandbox)
            .and_then(|sandbox| sandbox.pod.as_ref());
        let addresses = owner.addresses.iter();
        let links: Vec<_> = addresses
            .flat_map(|address| self.links_to(*address, pod.map(|pod| &pod.uid), scan))
            .collect();
        let sandbox = self.allocated.entry(owner.sandbox.clone()).or_default();
        sandbox.host.links.extend(links);
    }

    /// A pod with `NET_ADMIN` can give itself any address, so the links of other pods than `pod` are left out.
    fn links_to(&self, address: IpAddr, pod: Option<&Uid>, scan: &LinksByAddress) -> Vec<u32> {
        let is_anothers = |link: &u32| {
            let mut holders = self.all().filter(|other| other.host.links.contains(link));
            pod.is_some_and(|uid| holders.any(|other| other.pod.is_some() && !other.is_of(uid)))
        };
        let links = scan.get(&address).into_iter().flatten().copied();
        links.filter(|link| !is_anothers(link)).collect()
    }

    /// Returns each bound address with its sandbox's name. A new pair means that the address has a new owner.
    pub fn bound_addresses(&self) -> BTreeSet<(IpAddr, Arc<str>)> {
        let mut bound = BTreeSet::new();
        for binding in self.attached_bindings().chain(self.allocated_bindings()) {
            bound.extend(
                binding
                    .addresses
                    .iter()
                    .map(|address| (*address, binding.sandbox.clone())),
            );
        }
        bound
    }

    /// Returns the sandboxes as the policy controller sees them. An allocation outranks an attachment of
    /// another pod, because IPAM knows best whose address it is.
    pub fn bindings(&self) -> Vec<Binding> {
        let allocated: Vec<_> = self.allocated_bindings().collect();
        let mut owners = BTreeMap::new();
        for binding in &allocated {
            owners.extend(
                binding
                    .addresses
                    .iter()
                    .map(|address| (*address, &binding.pod.uid)),
            );
        }
        let mut bindings: Vec<_> = self.attached_bindings().collect();
        for binding in &mut bindings {
            let is_its_own =
                |address: &IpAddr| owners.get(address).is_none_or(|uid| **uid == binding.pod.uid);
            binding.addresses = binding.addresses.iter().copied().filter(is_its_own).collect();
        }
        bindings.extend(allocated);
        for (uid, sandbox) in &self.discovered {
            if let Some(binding) = sandbox.binding(format!("discovered {uid}")) {
                bindings.push(Binding {
                    is_discovered: true,
                    ..binding
                });
            }
        }
        bindings
    }

    fn attached_bindings(&self) -> impl Iterator<Item = Binding> {
        self.attached
            .iter()
            .filter_map(|(attachment, sandbox)| sandbox.binding(attachment.to_string()))
    }

    /// IPAM records every link that may lead to an address, so these links are left to discovery.
    fn allocated_bindings(&self) -> impl Iterator<Item = Binding> {
        self.allocated.iter().filter_map(|(id, sandbox)| {
            Some(Binding {
                links: BTreeSet::new(),
                ..sandbox.binding(format!("lease {} {}", id.container, id.interface))?
            })
        })
    }

    fn all(&self) -> impl Iterator<Item = &Sandbox> {
        self.attached
            .values()
            .chain(self.allocated.values())
            .chain(self.discovered.values())
    }
}

impl Sandbox {
    fn is_of(&self, uid: &Uid) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.uid == *uid)
    }

    fn binding(&self, name: String) -> Option<Binding> {
        let pod = self.pod.as_deref().filter(|_| !self.addresses.is_empty())?;
        Some(Binding {
            sandbox: name.into(),
            pod: pod.clone(),
            addresses: self.addresses.iter().copied().collect(),
            links: self.host.links.clone(),
            is_discovered: false,
        })
    }
}
