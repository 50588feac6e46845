//! Gathers links into policies: one for each selector, with one rule for each set of ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Protocol;
use ipnet::IpNet;

use super::addresses::{self, Group};
use super::selectors::Selection;
use super::{Note, PodSelector, Request};
use crate::text;
use crate::traffic::{Host, Link, Place, Resolver};

/// With a namespace's name and a number beside it, this stays under the 253 characters of an object's name.
const MAX_NAME_LENGTH: usize = 160;

pub type PortList = BTreeSet<(Protocol, u16)>;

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
    pub ports: PortList,
}

/// The policy of one workload, or of several that labels cannot tell apart.
pub struct Draft {
    pub name: String,
    pub workloads: BTreeSet<WorkloadName>,
    pub selector: PodSelector,
    pub rules: ByDirection<Vec<Rule>>,
    /// Egress that takes a ClusterNetworkPolicy.
    pub domains: BTreeMap<PortList, Vec<DomainPattern>>,
}

/// What one selector's pods need.
#[derive(Default)]
struct Needs {
    workloads: BTreeSet<WorkloadName>,
    peers: ByDirection<BTreeMap<Peer, (PortList, BTreeSet<String>)>>,
    clients: BTreeMap<(Protocol, u16), BTreeSet<IpAddr>>,
    domains: BTreeMap<DomainPattern, PortList>,
    widenings: BTreeSet<(Direction, String)>,
}

impl Needs {
    fn allow(&mut self, direction: Direction, port: (Protocol, u16), group: Group) {
        self.widenings.extend(group.widening.map(|how| (direction, how)));
        for peer in group.blocks {
            let (ports, comments) = self.peers[direction].entry(peer).or_default();
            ports.insert(port);
            if !group.comment.is_empty() {
                comments.insert(group.comment.clone());
            }
        }
    }
}

pub(super) fn from_links(
    resolver: &Resolver<'_>,
    request: &Request<'_>,
    links: &BTreeSet<Link>,
    selections: &BTreeMap<WorkloadName, Selection>,
    notes: &mut Vec<Note>,
) -> Vec<Draft> {
    let mut by_selector = BTreeMap::<_, Needs>::new();
    for link in links {
        let Some(port) = link.port.port() else { continue };
        let ends = [
            (Direction::Egress, &link.from, &link.to),
            (Direction::Ingress, &link.to, &link.from),
        ];
        for (direction, subject, peer) in ends {
            let Some(subject) = request.own(subject) else {
                continue;
            };
            let needs = by_selector.entry(&selections[subject].selector).or_default();
            needs.workloads.insert(subject.clone());
            let on_windows = resolver
                .view
                .groups
                .get(subject)
                .is_some_and(|group| group.on_windows);
            match (peer, direction) {
                (Host::Workload(name), _) => {
                    let pods = Peer::Pods {
                        namespace: name.name.namespace.to_string(),
                        selector: selections[name].selector.clone(),
                    };
                    let group = Group {
                        blocks: vec![pods],
                        comment: format!("{} {}", name.kind, name.name.name),
                        widening: None,
                    };
                    needs.allow(direction, port, group);
                }
                (Host::Address(address, Place::Outside(_)), Direction::Ingress) => {
                    needs.clients.entry(port).or_default().insert(*address);
                }
                (Host::Address(address, place), _) => match domain(place) {
                    // Only Linux agents learn addresses from DNS.
                    Some(name) if request.by_domain_name && !on_windows => {
                        needs.domains.entry(name).or_default().insert(port);
                    }
                    _ => needs.allow(
                        direction,
                        port,
                        addresses::of_host(resolver, *address, place, port.1),
                    ),
                },
            }
        }
    }
    let mut all = Vec::from_iter(by_selector);
    all.sort_by(|(_, a), (_, b)| a.workloads.cmp(&b.workloads));
    let mut taken = BTreeSet::new();
    let mut drafts = Vec::new();
    for (selector, mut needs) in all {
        for (port, clients) in std::mem::take(&mut needs.clients) {
            for group in addresses::of_clients(resolver, &clients) {
                needs.allow(Direction::Ingress, port, group);
            }
        }
        let name = unique_name(&needs.workloads, &mut taken);
        notes.extend(needs.widenings.iter().map(|(direction, how)| {
            let way = if *direction == Direction::Ingress {
                "from"
            } else {
                "to"
            };
            Note::new(
                "wider-addresses",
                format!("{name} allows {} {way} {how}", direction.name()),
            )
        }));
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for (domain, ports) in needs.domains {
            domains.entry(ports).or_default().push(domain);
        }
        drafts.push(Draft {
            name,
            workloads: needs.workloads,
            selector: selector.clone(),
            rules: ByDirection::from_fn(|direction| rules(&needs.peers[direction])),
            domains,
        });
    }
    drafts
}

/// A pod can look up a name with a `*` in it, and that must not become a wildcard.
pub(super) fn domain(place: &Place) -> Option<DomainPattern> {
    match place {
        Place::Outside(Some(name)) if !name.contains('*') => name.parse().ok(),
        _ => None,
    }
}

fn rules(peers: &BTreeMap<Peer, (PortList, BTreeSet<String>)>) -> Vec<Rule> {
    let mut by_ports = BTreeMap::<_, Vec<_>>::new();
    for (peer, (ports, comments)) in peers {
        by_ports
            .entry(ports)
            .or_default()
            .push((peer.clone(), text::some_of(comments)));
    }
    let rule = |(ports, peers): (&PortList, _)| Rule {
        peers,
        ports: ports.clone(),
    };
    by_ports.into_iter().map(rule).collect()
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
