//! Decides which link is whose, for the pods that no CNI ADD has told of. No link is ever two pods'.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::pod::Pod;

use super::{LinksByAddress, Record, Sandbox};
use crate::pod::snapshot;

/// The links that may be pods', by the addresses that show on them.
#[derive(Debug, Default)]
pub(crate) struct PodLinks {
    /// The node has a host route to each of these, which no pod can change.
    pub routed: LinksByAddress,
    /// These are on the other end of a link that has no such route. A pod with `NET_ADMIN` can add any.
    pub held: LinksByAddress,
}

impl PodLinks {
    /// Returns the links of an address, or none if several sandboxes hold it and nothing tells whose it is.
    pub fn of(&self, address: IpAddr) -> BTreeSet<u32> {
        let only_holder = self.held.get(&address).filter(|links| links.len() == 1);
        self.routed
            .get(&address)
            .or(only_holder)
            .cloned()
            .unwrap_or_default()
    }
}

type Owners<'a> = BTreeMap<IpAddr, &'a Pod>;

impl Record {
    pub fn linked_pods(&self) -> BTreeSet<Uid> {
        let linked = self.with_links().filter_map(|sandbox| sandbox.pod.as_ref());
        linked.map(|pod| pod.uid.clone()).collect()
    }

    pub fn has_discovered(&self, link: u32) -> bool {
        self.discovered
            .values()
            .any(|sandbox| sandbox.host.links.contains(&link))
    }

    pub fn forget_discovered(&mut self, link: u32) {
        self.discovered
            .retain(|_, sandbox| !(sandbox.host.links.remove(&link) && sandbox.host.links.is_empty()));
    }

    /// Returns the addresses that Pods report and whose link is not known, each with the Pod that owns it.
    pub fn addresses_without_link<'a>(&self, pods: &'a [Pod]) -> Owners<'a> {
        let mut owners = self.owners(pods);
        for sandbox in self.with_links() {
            for address in &sandbox.addresses {
                if owners.get(address).is_some_and(|owner| sandbox.is_of(&owner.uid)) {
                    owners.remove(address);
                }
            }
        }
        owners
    }

    /// Brings the discovered sandboxes up to date with the Pods and the node's links.
    pub fn discover(&mut self, pods: &[Pod], links: &PodLinks) {
        let owners = self.owners(pods);
        let routed = by_link(&links.routed);
        let held = by_link(&links.held);
        let current: BTreeMap<_, _> = pods.iter().map(|pod| (&pod.uid, pod)).collect();
        self.discovered.retain(|uid, sandbox| {
            let pod = current.get(uid).copied();
            // A running pod can change the addresses on its interface, so they tell only of a Pod that has gone.
            let is_reused = |link| {
                let shown = routed
                    .get(link)
                    .or_else(|| held.get(link).filter(|_| pod.is_none()));
                shown.is_some_and(|shown| shown.is_disjoint(&sandbox.addresses))
            };
            let is_shared = |link| {
                routed
                    .get(link)
                    .is_some_and(|routed| has_several_owners(routed, &owners))
            };
            !sandbox
                .host
                .links
                .iter()
                .any(|link| is_reused(link) || is_shared(link))
                && !is_superseded(sandbox, pod, &owners)
        });

        let mut wanted = Vec::from_iter(self.addresses_without_link(pods));
        wanted.sort_by_key(|(_, pod)| pod.created);
        // The first round finds a forger by its own address, which leaves one link for its victim in the second.
        for (address, pod) in wanted.iter().chain(&wanted) {
            let is_free = |link: &u32| {
                self.with_links()
                    .all(|other| other.is_of(&pod.uid) || !other.host.links.contains(link))
                    && !routed
                        .get(link)
                        .is_some_and(|routed| has_several_owners(routed, &owners))
            };
            let free = |links: &BTreeSet<u32>| Vec::from_iter(links.iter().copied().filter(is_free));
            let only_holder = || links.held.get(address).map(free).filter(|links| links.len() == 1);
            let found = links
                .routed
                .get(address)
                .map(free)
                .or_else(only_holder)
                .unwrap_or_default();
            if !found.is_empty() {
                let sandbox = self.discovered.entry(pod.uid.clone()).or_default();
                sandbox.pod.get_or_insert_with(|| Arc::new(snapshot(pod)));
                sandbox.host.links.extend(found);
                sandbox.addresses.insert(*address);
            }
        }

        // A status lists one address of each family at most, and the node may route more to the pod.
        let mut taken: BTreeSet<_> = owners.into_keys().collect();
        taken.extend(
            self.attached
                .values()
                .chain(self.allocated.values())
                .flat_map(|other| &other.addresses),
        );
        for (uid, sandbox) in &mut self.discovered {
            if let Some(pod) = current.get(uid).filter(|pod| !pod.addresses.is_empty()) {
                sandbox
                    .addresses
                    .retain(|address| pod.addresses.contains(address));
            }
            let more = sandbox
                .host
                .links
                .iter()
                .filter_map(|link| routed.get(link))
                .flatten();
            sandbox
                .addresses
                .extend(more.filter(|address| !taken.contains(address)));
        }
    }

    /// Returns each address that a Pod reports, with the Pod that owns it.
    fn owners<'a>(&self, pods: &'a [Pod]) -> Owners<'a> {
        // Two Pods can report one address while the older one goes away. The last one inserted wins.
        let mut claimants: Vec<_> = pods.iter().filter(|pod| pod.is_on_pod_network()).collect();
        claimants.sort_by_key(|pod| (pod.lifecycle, pod.created, &pod.uid));
        let mut owners = Owners::new();
        for pod in claimants {
            owners.extend(pod.addresses.iter().map(|address| (*address, pod)));
        }
        // CNI and IPAM outrank a Pod's status, so nothing is discovered for an address that they gave to another.
        for sandbox in self.attached.values().chain(self.allocated.values()) {
            for address in sandbox.addresses.iter().filter(|_| sandbox.pod.is_some()) {
                if owners
                    .get(address)
                    .is_some_and(|owner| !sandbox.is_of(&owner.uid))
                {
                    owners.remove(address);
                }
            }
        }
        owners
    }

    /// Returns the sandboxes whose links are known to be their own.
    fn with_links(&self) -> impl Iterator<Item = &Sandbox> {
        let sandboxes = self.attached.values().chain(self.discovered.values());
        sandboxes.filter(|sandbox| !sandbox.host.links.is_empty())
    }
}

/// Whether the sandbox's `pod` has moved to another, or a Pod with a stronger claim reports one of its addresses.
fn is_superseded(sandbox: &Sandbox, pod: Option<&Pod>, owners: &Owners<'_>) -> bool {
    let mut claims = (sandbox.addresses.iter()).filter_map(|address| Some((address, *owners.get(address)?)));
    match pod.filter(|pod| !pod.addresses.is_empty()) {
        Some(pod) => {
            !pod.addresses
                .iter()
                .any(|address| sandbox.addresses.contains(address))
                || claims.any(|(address, owner)| owner.uid != pod.uid && pod.addresses.contains(address))
        }
        None => claims.any(|(_, owner)| {
            sandbox
                .pod
                .as_ref()
                .is_none_or(|last| owner.created >= last.created)
        }),
    }
}

/// A link behind which several pods are leads to a router, and is none of theirs.
fn has_several_owners(addresses: &BTreeSet<IpAddr>, owners: &Owners<'_>) -> bool {
    let mut pods = addresses.iter().filter_map(|address| owners.get(address));
    pods.next()
        .is_some_and(|first| pods.any(|other| other.uid != first.uid))
}

fn by_link(links: &LinksByAddress) -> BTreeMap<u32, BTreeSet<IpAddr>> {
    let mut by_link = BTreeMap::<_, BTreeSet<_>>::new();
    for (address, links) in links {
        for link in links {
            by_link.entry(*link).or_default().insert(*address);
        }
    }
    by_link
}
