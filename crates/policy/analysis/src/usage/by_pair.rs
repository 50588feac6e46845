//! Sorts the recorded flows into pairs, and notes the other pairs that a flow may have been of.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::{Node, Pod};
use fairlead_model::policy::Direction;
use fairlead_model::{ObjectName, dns};
use fairlead_policy_flows::{End, Flow, FlowPort, Record, SeenAt, Verdict};

use super::coverage::Evidence;
use super::openings::Openings;
use super::{Gap, Peer, Recorded};
use crate::traffic::{Host, Link, NotFound, Place, Resolver};
use crate::{ClusterView, PortTable};

#[derive(Default)]
pub(super) struct FlowsByPair<'a> {
    pub pairs: BTreeMap<(Peer<'a>, Peer<'a>), Seen<'a>>,
    pub denied_now: BTreeSet<usize>,
    pub evidence: Evidence<'a>,
}

/// What the record has of one pair.
#[derive(Default)]
pub(super) struct Seen<'a> {
    pub flows: Vec<usize>,
    pub links: Vec<(Link, &'a Flow)>,
    /// Flows that are listed elsewhere may have needed these ports.
    pub doubtful: PortTable,
}

/// Sorts one flow at a time.
struct Sorter<'s, 'a> {
    view: &'a ClusterView<'a>,
    resolver: Resolver<'a>,
    openings: &'s Openings<'s, 'a>,
    dns_servers: Vec<(&'a WorkloadName, &'a Pod)>,
    /// For a workload that the input lacks, those that may be the same under another name.
    lookalikes: BTreeMap<&'a End, Vec<Peer<'a>>>,
    /// Many absent pods have the same lookalikes, so the pairs are made last.
    doubts: BTreeMap<[Vec<Peer<'a>>; 2], PortTable>,
    found: FlowsByPair<'a>,
}

impl<'a> FlowsByPair<'a> {
    pub fn of(
        view: &'a ClusterView<'a>,
        nodes: &'a [Node],
        record: &'a Record,
        flows: &[&'a Flow],
        openings: &Openings<'_, 'a>,
    ) -> Self {
        let dns_servers = (view.groups.iter())
            .filter_map(|(name, group)| Some((name, *group.pods.iter().find(|pod| dns::is_server(pod))?)));
        let mut sorter = Sorter {
            view,
            resolver: Resolver::new(view, nodes, &record.flows),
            openings,
            dns_servers: dns_servers.collect(),
            lookalikes: BTreeMap::new(),
            doubts: BTreeMap::new(),
            found: Self::default(),
        };
        for (position, flow) in flows.iter().enumerate() {
            sorter.add_flow(position, flow);
        }
        let mut found = sorter.found;
        for ([sources, destinations], ports) in sorter.doubts {
            for from in &sources {
                for to in &destinations {
                    found.of_pair(from, to).doubtful.add(&ports);
                }
            }
        }
        found
    }

    fn of_pair(&mut self, from: &Peer<'a>, to: &Peer<'a>) -> &mut Seen<'a> {
        self.pairs.entry((from.clone(), to.clone())).or_default()
    }

    fn list(&mut self, from: &Peer<'a>, to: &Peer<'a>, position: usize) {
        let flows = &mut self.of_pair(from, to).flows;
        if flows.last() != Some(&position) {
            flows.push(position);
        }
    }
}

impl<'a> Sorter<'_, 'a> {
    fn add_flow(&mut self, position: usize, flow: &'a Flow) {
        for (end, other_side) in [(&flow.from, SeenAt::Destination), (&flow.to, SeenAt::Source)] {
            let name = self.resolver.find(end).filter(|_| flow.seen_at != other_side);
            self.found.evidence.on_linux.extend(name);
        }
        match self.resolver.links(flow) {
            Ok(links) => {
                for link in links {
                    let ends = [&link.from, &link.to].map(|host| self.peer(host));
                    self.add_link(position, flow, link, ends);
                }
            }
            Err(reason) => self.add_unresolved(position, flow, &reason),
        }
    }

    fn add_unresolved(&mut self, position: usize, flow: &'a Flow, reason: &NotFound) {
        let is_unnamed = matches!(reason, NotFound::PodAddress(_) | NotFound::Endpoints(_));
        let link = Link {
            from: self.as_recorded(&flow.from),
            to: self.as_recorded(&flow.to),
            port: flow.port,
        };
        let mut ends = [&link.from, &link.to].map(|host| self.peer(host));
        for (end, direction) in ends.iter_mut().zip([Direction::Egress, Direction::Ingress]) {
            match end {
                Peer::Addresses if is_unnamed => *end = Peer::OtherPods,
                Peer::Workload(name) if is_unnamed && has_passed(flow) => {
                    self.add_gap(name, direction, Gap::UnnamedPeer);
                }
                _ => {}
            }
        }
        self.add_link(position, flow, link, ends);
    }

    fn add_link(&mut self, position: usize, flow: &'a Flow, link: Link, [from, to]: [Peer<'a>; 2]) {
        let named = [
            by_name(&flow.from, &link.from, &from),
            by_name(&flow.to, &link.to, &to),
        ];
        self.found.list(&named[0], &named[1], position);
        self.found.list(&from, &to, position);
        let is_denied = !flow.exempt && self.openings.denies(&from, &to, &link);
        if is_denied {
            self.found.denied_now.insert(position);
        }
        if has_passed(flow) {
            self.add_doubts(flow, &link, [&from, &to], is_denied);
            self.add_dns(position, flow, &link, &from);
            self.add_gaps(&link, [&from, &to], is_denied && flow.verdict == Verdict::Allowed);
        }
        self.found.of_pair(&from, &to).links.push((link, flow));
    }

    fn add_doubts(&mut self, flow: &'a Flow, link: &Link, [from, to]: [&Peer<'a>; 2], is_denied: bool) {
        let port = PortTable::of_flow(link.port);
        // An ipBlock or a name may have let it pass, by an address that the input does not show.
        if is_denied || *from == Peer::OtherPods || *to == Peer::OtherPods {
            for (from, to) in [(from, &Peer::Addresses), (&Peer::Addresses, to)] {
                if matches!((from, to), (Peer::Workload(_), _) | (_, Peer::Workload(_))) {
                    self.found.of_pair(from, to).doubtful.add(&port);
                }
            }
        }
        let mut ends = [vec![from.clone()], vec![to.clone()]];
        for (peers, end) in ends.iter_mut().zip([&flow.from, &flow.to]) {
            if peers[0] == Peer::OtherPods {
                let lookalikes = self.lookalikes.entry(end);
                peers.extend_from_slice(lookalikes.or_insert_with(|| lookalikes_of(self.view, end)));
            }
        }
        if ends.iter().any(|peers| peers.len() > 1) {
            self.doubts.entry(ends).or_default().add(&port);
        }
    }

    /// A pod may query its node's DNS cache only if it may query the DNS pods, so such a flow needs their rule.
    /// Another address may be a cache's or their Service's too.
    fn add_dns(&mut self, position: usize, flow: &'a Flow, link: &Link, from: &Peer<'a>) {
        let (Host::Address(_, place), FlowPort::Port(protocol, dns::PORT), Peer::Workload(_)) =
            (&link.to, link.port, from)
        else {
            return;
        };
        let doubtful = &mut self.found.of_pair(from, &Peer::OtherPods).doubtful;
        doubtful.add(&PortTable::of_flow(link.port));
        for (name, server) in &self.dns_servers {
            let to = Peer::Workload(name);
            let port = FlowPort::Port(protocol, dns::port_of(server, protocol));
            if *place == Place::OwnNode {
                self.found.list(from, &to, position);
                let link = Link { port, ..link.clone() };
                self.found.of_pair(from, &to).links.push((link, flow));
            } else {
                self.found
                    .of_pair(from, &to)
                    .doubtful
                    .add(&PortTable::of_flow(port));
            }
        }
    }

    /// An address that got in where no rule admits addresses may be a pod's, if the input has no pod CIDRs.
    fn add_gaps(&mut self, link: &Link, [from, to]: [&Peer<'a>; 2], is_unexplained: bool) {
        for (direction, own, other) in [
            (Direction::Egress, from, &link.to),
            (Direction::Ingress, to, &link.from),
        ] {
            let (Peer::Workload(name), Host::Address(_, place)) = (own, other) else {
                continue;
            };
            match place {
                Place::Node(_) if direction == Direction::Ingress => {
                    self.add_gap(name, direction, Gap::Masqueraded)
                }
                Place::Outside(None) if is_unexplained => self.add_gap(name, direction, Gap::UnnamedPeer),
                _ => {}
            }
        }
    }

    fn add_gap(&mut self, name: &'a WorkloadName, direction: Direction, gap: Gap) {
        self.found.evidence.gaps.entry(name).or_default()[direction].insert(gap);
    }

    fn peer(&self, host: &Host) -> Peer<'a> {
        let Host::Workload(name) = host else {
            return Peer::Addresses;
        };
        let known = self.view.groups.get_key_value(name);
        known.map_or(Peer::OtherPods, |(name, _)| Peer::Workload(name))
    }

    fn as_recorded(&self, end: &End) -> Host {
        match end {
            End::Workload { workload, kind, .. } => {
                Host::Workload(self.resolver.find(end).cloned().unwrap_or_else(|| WorkloadName {
                    name: workload.clone(),
                    kind: kind.clone(),
                }))
            }
            End::Node { node, address } => Host::Address(*address, Place::Node(node.clone())),
            End::Address { address, name } => Host::Address(*address, Place::Outside(name.clone())),
        }
    }
}

pub(super) fn has_passed(flow: &Flow) -> bool {
    flow.verdict != Verdict::Denied
}

fn by_name<'a>(end: &End, host: &Host, peer: &Peer<'a>) -> Peer<'a> {
    Peer::Recorded(match host {
        _ if matches!(peer, Peer::Workload(_)) => return peer.clone(),
        Host::Workload(name) => Recorded::Workload(name.clone()),
        Host::Address(_, Place::Outside(Some(name))) => Recorded::Name(name.clone()),
        Host::Address(_, Place::Node(name)) => Recorded::Node(name.clone()),
        Host::Address(address, Place::OwnNode) => match end {
            End::Node { node, .. } => Recorded::Node(node.clone()),
            _ => Recorded::Node(address.to_string()),
        },
        Host::Address(address, Place::Outside(None)) => Recorded::Address(*address),
    })
}

/// Returns the workloads of the same namespace that have all the recorded labels, or none but those.
fn lookalikes_of<'a>(view: &'a ClusterView<'a>, end: &End) -> Vec<Peer<'a>> {
    let End::Workload { workload, labels, .. } = end else {
        return Vec::new();
    };
    let is_alike = |pod: &&Pod| {
        let is_shared = |(key, value): &(&String, &String)| pod.labels.get(key) == Some(value.as_str());
        let shared = labels.iter().filter(is_shared).count();
        shared > 0 && (shared == labels.len() || shared == pod.labels.iter().count())
    };
    let first = WorkloadName {
        name: ObjectName::new(&workload.namespace, ""),
        kind: String::new(),
    };
    (view.groups.range(first..))
        .take_while(|(name, _)| name.name.namespace == workload.namespace)
        .filter(|(_, group)| group.pods.iter().any(is_alike))
        .map(|(name, _)| Peer::Workload(name))
        .collect()
}
