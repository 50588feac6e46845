//! Turns the outside clients of one port, and the nodes that may masquerade them, into `ipBlock` peers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::{AddressSet, Family};
use ipnet::IpNet;

use super::Peer;
use super::addresses::{Addresses, Group, PRIVATE_RANGES, everything, is_private, range_of};
use crate::traffic::Place;
use crate::traffic::services::Frontend;

/// More clients than this on one port are taken to be a few of many.
const MAX_LISTED_CLIENTS: usize = 16;

#[derive(Default)]
pub(super) struct Clients<'a> {
    outside: BTreeSet<IpAddr>,
    nodes: BTreeSet<IpAddr>,
    /// A Service that leads to the port, and for which nodes masquerade clients.
    masqueraded: Option<Frontend<'a>>,
}

impl<'a> Clients<'a> {
    pub fn add(&mut self, address: IpAddr, place: &Place, frontends: &[Frontend<'a>]) {
        let masqueraded = frontends.iter().copied().find(Frontend::is_masqueraded);
        self.masqueraded = self.masqueraded.or(masqueraded);
        match place {
            Place::Outside(_) => self.outside.insert(address),
            Place::Node(_) | Place::OwnNode => self.nodes.insert(address),
        };
    }

    pub fn groups(mut self, addresses: &Addresses<'_>) -> Vec<Group> {
        let mut groups = Vec::new();
        if let Some(frontend) = &self.masqueraded {
            for family in Family::ALL {
                let is_of_family = |address: &IpAddr| Family::of(*address) == family;
                let is_public = |address: &IpAddr| is_of_family(address) && !is_private(*address);
                if !self.nodes.iter().any(is_of_family) {
                    if self.outside.iter().any(is_of_family) {
                        groups.extend(addresses.of_masquerading_nodes(family, frontend));
                    }
                } else if self.outside.iter().any(is_public) {
                    groups.push(addresses.of_public_clients(family, frontend));
                    self.outside.retain(|client| !is_public(client));
                }
            }
        }
        if !self.nodes.is_empty() {
            let mut nodes = addresses.of_nodes(&self.nodes);
            if let (Some(widening), Some(frontend)) = (&mut nodes.widening, &self.masqueraded) {
                *widening += &format!(
                    ". Nodes may have masqueraded clients of the Service {}; a client that is not listed is denied \
                     whenever it comes through the pod's own node, so add the clients' range, or set \
                     externalTrafficPolicy to Local and record again",
                    frontend.service.name
                );
            }
            groups.push(nodes);
        }
        groups.extend(addresses.of_clients(&self.outside));
        groups
    }
}

impl Addresses<'_> {
    /// Returns the addresses under which a client may arrive if another node than the pod's takes its connection.
    fn of_masquerading_nodes(&self, family: Family, frontend: &Frontend<'_>) -> Option<Group> {
        let is_of_family =
            |group: &&BTreeSet<IpAddr>| group.iter().all(|address| Family::of(*address) == family);
        let nodes = self
            .node_groups
            .iter()
            .find(is_of_family)
            .filter(|nodes| nodes.len() > 1)?;
        Some(Group {
            widening: Some(format!(
                "every node's address, and so from any client of the Service {}, since nodes masquerade those unless \
                 its externalTrafficPolicy is Local",
                frontend.service.name
            )),
            ..Group::listing(nodes.iter().copied(), "a node, which masquerades outside clients")
        })
    }

    /// The public clients that were recorded are only those that hit the pod's own node. The rest get in through the
    /// other nodes anyway, and would fail now and then. Private ranges stay closed, since they can reach a pod directly.
    fn of_public_clients(&self, family: Family, frontend: &Frontend<'_>) -> Group {
        let service = &frontend.service.name;
        let (block, pods) = self.without_pods(everything(family), PRIVATE_RANGES.into_iter().collect());
        Group {
            blocks: vec![block],
            comment: format!("any public client of the Service {}", service.name),
            widening: Some(format!(
                "every public address{pods}, since the Service {service} has public clients, and nodes hid some by \
                 masquerading them"
            )),
        }
    }

    /// Returns the peers for the outside clients of one port.
    fn of_clients(&self, clients: &BTreeSet<IpAddr>) -> Vec<Group> {
        let mut by_range = BTreeMap::<_, Vec<_>>::new();
        for client in clients {
            by_range.entry(range_of(*client)).or_default().push(*client);
        }
        let group = |(range, clients): (IpNet, Vec<IpAddr>)| {
            let count = clients.len();
            if count <= MAX_LISTED_CLIENTS {
                return Group::listing(clients, "an outside client");
            }
            let (cidr, except, described) = if range.prefix_len() == 0 {
                (
                    range,
                    PRIVATE_RANGES.into_iter().collect(),
                    "every public address".into(),
                )
            } else {
                let cidr = covering(&clients).unwrap_or(range);
                (cidr, AddressSet::default(), format!("all of {cidr}"))
            };
            let (block, pods) = self.without_pods(cidr, except);
            Group {
                blocks: vec![block],
                comment: format!("{count} clients were seen"),
                widening: Some(format!("{described}{pods}, since it had {count} clients there")),
            }
        };
        by_range.into_iter().map(group).collect()
    }

    /// An `ipBlock` matches pods too. The words say whether some are left in this one.
    fn without_pods(&self, cidr: IpNet, mut except: AddressSet) -> (Peer, &'static str) {
        except.insert_all(&self.resolver.pod_cidrs);
        let except = except.intersection(&AddressSet::from_iter([cidr]));
        let pods = &self.resolver.pods_by_address;
        let mut inside = pods.range(cidr.network()..=cidr.broadcast());
        let has_pods = inside.any(|(address, _)| !except.contains(*address));
        let except = except.cidrs().collect();
        let words = if has_pods { ", which includes pods" } else { "" };
        (Peer::Block { cidr, except }, words)
    }
}

/// Returns the smallest CIDR that has all of these sorted addresses.
fn covering(addresses: &[IpAddr]) -> Option<IpNet> {
    let last = addresses.last()?;
    std::iter::successors(Some(IpNet::from(*addresses.first()?)), IpNet::supernet)
        .find(|cidr| cidr.contains(last))
}
