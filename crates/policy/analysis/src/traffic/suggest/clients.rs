//! Turns the outside clients of one port, and the nodes that may masquerade them, into `ipBlock` peers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::address::{AddressSet, Family};
use ipnet::IpNet;

use super::Peer;
use super::addresses::{Addresses, Group, PRIVATE_RANGES, everything, range_of};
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
        for (frontend, family) in self
            .masqueraded
            .iter()
            .flat_map(|found| Family::ALL.map(|family| (found, family)))
        {
            let is_of_family = |address: &IpAddr| Family::of(*address) == family;
            if self.nodes.iter().any(is_of_family) {
                groups.push(addresses.of_hidden_clients(family, frontend));
                self.outside.retain(|client| !is_of_family(client));
                self.nodes
                    .retain(|node| !is_of_family(node) || addresses.resolver.pod_cidrs.contains(*node));
            } else if self.outside.iter().any(is_of_family) {
                groups.extend(addresses.of_masquerading_nodes(family, frontend));
            }
        }
        groups.extend((!self.nodes.is_empty()).then(|| addresses.of_nodes(&self.nodes)));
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

    /// A client that was recorded as a node arrives under its own address whenever it hits the pod's own node.
    fn of_hidden_clients(&self, family: Family, frontend: &Frontend<'_>) -> Group {
        let service = &frontend.service.name;
        let (block, pods) = self.without_pods(everything(family), AddressSet::default());
        Group {
            blocks: vec![block],
            comment: format!("any client of the Service {}", service.name),
            widening: Some(format!(
                "every address{pods}, since nodes hid the clients of the Service {service} by masquerading them; to \
                 list the clients, set its externalTrafficPolicy to Local and record again"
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
