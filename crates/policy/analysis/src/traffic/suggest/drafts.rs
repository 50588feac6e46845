//! Gathers links into policies: one for each selector, with one rule for each set of ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::{ByDirection, Direction};
use ipnet::IpNet;

use super::addresses::{Addresses, Group};
use super::clients::Clients;
use super::ports::{self, EPHEMERAL, Port, PortRange};
use super::{Context, Note, PodSelector};
use crate::text;
use crate::traffic::{Host, Link, Place};

/// With a namespace's name and a number beside it, this stays under the 253 characters of an object's name.
const MAX_NAME_LENGTH: usize = 160;
/// Few applications use more ports of one peer.
const MAX_USUAL_PORTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Pods {
        namespace: String,
        selector: PodSelector,
    },
    Block {
        cidr: IpNet,
        except: Vec<IpNet>,
    },
}

pub struct Rule {
    /// Each has a comment, which may be empty.
    pub peers: Vec<(Peer, String)>,
    pub ports: Vec<PortRange>,
}

/// The policy of one workload, or of several that labels cannot tell apart.
pub struct Draft {
    pub name: String,
    pub workloads: BTreeSet<WorkloadName>,
    pub selector: PodSelector,
    pub rules: ByDirection<Vec<Rule>>,
    /// Egress that takes a ClusterNetworkPolicy.
    pub domains: BTreeMap<Vec<PortRange>, Vec<DomainPattern>>,
}

/// What one selector's pods need.
#[derive(Default)]
struct Needs<'a> {
    workloads: BTreeSet<WorkloadName>,
    peers: ByDirection<BTreeMap<Peer, Use>>,
    /// The addresses of a port become peers together, once all of them are known.
    clients: BTreeMap<Port, Clients<'a>>,
    node_servers: BTreeMap<Port, BTreeSet<IpAddr>>,
    domains: BTreeMap<DomainPattern, BTreeSet<Port>>,
    /// Each has its code, and a message that follows the policy's name.
    warnings: BTreeSet<(&'static str, String)>,
}

#[derive(Default)]
struct Use {
    ports: BTreeSet<Port>,
    comments: BTreeSet<String>,
}

/// Returns the drafts, and notes on where they allow more than the links.
pub(super) fn from_links(
    context: &Context<'_>,
    links: &BTreeSet<Link>,
    selectors: &BTreeMap<WorkloadName, PodSelector>,
) -> (Vec<Draft>, Vec<Note>) {
    let addresses = Addresses::new(context.resolver);
    let mut by_selector = BTreeMap::<_, Needs<'_>>::new();
    for link in links {
        let Some(port) = link.port.port() else { continue };
        let ends = [
            (Direction::Egress, &link.from, &link.to),
            (Direction::Ingress, &link.to, &link.from),
        ];
        for (direction, subject, peer) in ends {
            let Some(subject) = context.own(subject) else {
                continue;
            };
            let needs = by_selector.entry(&selectors[subject]).or_default();
            needs.workloads.insert(subject.clone());
            match (peer, direction) {
                (Host::Workload(name), _) => needs.allow(direction, port, pods_of(name, &selectors[name])),
                (Host::Address(address, Place::Outside(_)), Direction::Ingress)
                    if addresses.is_api_server(*address) =>
                {
                    needs.allow(direction, port, addresses.of_api_servers());
                }
                (Host::Address(address, place), Direction::Ingress) => {
                    let clients = needs.clients.entry(port).or_default();
                    clients.add(*address, place, context.frontends_of(link));
                }
                (Host::Address(address, place), Direction::Egress) => match domain(context, link) {
                    Some(name) => _ = needs.domains.entry(name).or_default().insert(port),
                    None => match addresses.of_server(*address, place, port.1) {
                        Some(group) => needs.allow(direction, port, group),
                        None => _ = needs.node_servers.entry(port).or_default().insert(*address),
                    },
                },
            }
        }
    }
    let mut all = Vec::from_iter(by_selector);
    all.sort_by(|(_, a), (_, b)| a.workloads.cmp(&b.workloads));
    let mut taken = BTreeSet::new();
    let mut drafts = Vec::new();
    let mut notes = Vec::new();
    for (selector, mut needs) in all {
        needs.allow_addresses(&addresses);
        let name = unique_name(&needs.workloads, &mut taken);
        let rules = ByDirection::from_fn(|direction| needs.rules(direction, context.request.namespace));
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for (domain, ports) in std::mem::take(&mut needs.domains) {
            let ports = needs.ranges(Direction::Egress, &domain.to_string(), &ports);
            domains.entry(ports).or_default().push(domain);
        }
        let warnings = needs.warnings.into_iter();
        notes.extend(warnings.map(|(code, message)| Note::new(code, format!("{name} {message}"))));
        drafts.push(Draft {
            name,
            workloads: needs.workloads,
            selector: selector.clone(),
            rules,
            domains,
        });
    }
    (drafts, notes)
}

impl Needs<'_> {
    fn allow(&mut self, direction: Direction, port: Port, group: Group) {
        let warning = |how| ("wider-addresses", format!("{} {how}", allows(direction)));
        self.warnings.extend(group.widening.map(warning));
        for peer in group.blocks {
            let used = self.peers[direction].entry(peer).or_default();
            used.ports.insert(port);
            if !group.comment.is_empty() {
                used.comments.insert(group.comment.clone());
            }
        }
    }

    fn allow_addresses(&mut self, addresses: &Addresses<'_>) {
        for (port, nodes) in std::mem::take(&mut self.node_servers) {
            self.allow(Direction::Egress, port, addresses.of_nodes(&nodes));
        }
        for (port, clients) in std::mem::take(&mut self.clients) {
            for group in clients.groups(addresses) {
                self.allow(Direction::Ingress, port, group);
            }
        }
    }

    /// The namespace's own pods come first, then those of others, and then addresses.
    fn rules(&mut self, direction: Direction, own_namespace: &str) -> Vec<Rule> {
        let mut peers = Vec::from_iter(std::mem::take(&mut self.peers[direction]));
        peers.sort_by_key(
            |(peer, _)| !matches!(peer, Peer::Pods { namespace, .. } if namespace == own_namespace),
        );
        let mut positions = BTreeMap::new();
        let mut rules = Vec::new();
        for (peer, used) in peers {
            let comment = text::some_of(used.comments);
            let described = match &peer {
                Peer::Block { cidr, .. } => &cidr.to_string(),
                Peer::Pods { .. } => &comment,
            };
            let ports = self.ranges(direction, described, &used.ports);
            let position = *positions.entry(ports.clone()).or_insert(rules.len());
            if position == rules.len() {
                let peers = Vec::new();
                rules.push(Rule { peers, ports });
            }
            rules[position].peers.push((peer, comment));
        }
        rules
    }

    fn ranges(&mut self, direction: Direction, peer: &str, recorded: &BTreeSet<Port>) -> Vec<PortRange> {
        let (ranges, is_widened) = ports::ranges(recorded);
        let allows = allows(direction);
        let count = recorded.len();
        if is_widened {
            let message = format!(
                "{allows} {peer} on every port from {} up, since {count} ports were recorded and they seem random",
                EPHEMERAL.start()
            );
            self.warnings.insert(("wider-ports", message));
        } else if count > MAX_USUAL_PORTS {
            let message = format!("{allows} {peer} on {count} ports; if that was a scan, delete the rule");
            self.warnings.insert(("many-ports", message));
        }
        ranges
    }
}

/// Returns the name by which a link is allowed in place of its address, if it is.
pub(super) fn domain(context: &Context<'_>, link: &Link) -> Option<DomainPattern> {
    let client = context.resolver.view.groups.get(link.from.workload()?);
    // Only Linux agents learn addresses from DNS.
    let is_possible = context.request.by_domain_name && !client.is_some_and(|group| group.on_windows);
    is_possible.then(|| looked_up_name(link)).flatten()
}

/// A pod can look up a name with a `*` in it, and that must not become a wildcard.
pub(super) fn looked_up_name(link: &Link) -> Option<DomainPattern> {
    match &link.to {
        Host::Address(_, Place::Outside(Some(name))) if !name.contains('*') => name.parse().ok(),
        _ => None,
    }
}

fn pods_of(name: &WorkloadName, selector: &PodSelector) -> Group {
    let pods = Peer::Pods {
        namespace: name.name.namespace.to_string(),
        selector: selector.clone(),
    };
    Group {
        blocks: vec![pods],
        comment: format!("{} {}", name.kind, name.name.name),
        widening: None,
    }
}

fn allows(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "allows ingress from",
        Direction::Egress => "allows egress to",
    }
}

fn unique_name(workloads: &BTreeSet<WorkloadName>, taken: &mut BTreeSet<String>) -> String {
    let first = workloads.first().map_or("", |workload| &*workload.name.name);
    let valid = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    let plain: String = format!("allow-{first}")
        .chars()
        .map(valid)
        .take(MAX_NAME_LENGTH)
        .collect();
    let plain = plain.trim_end_matches('-');
    let mut name = plain.to_owned();
    let mut number = 1;
    while !taken.insert(name.clone()) {
        number += 1;
        name = format!("{plain}-{number}");
    }
    name
}
