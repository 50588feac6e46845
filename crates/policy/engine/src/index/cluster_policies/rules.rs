//! Compiles one rule of a cluster policy. All its pod selectors share one peer set, and so do its node
//! selectors, so that a rule costs a packet the same however many peers it has.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::cluster_policy::{ClusterPeer, ClusterRule};
use fairlead_model::labels::Selector;
use fairlead_model::plan::{Action, Peers};
use fairlead_model::policy::{Direction, Origin, PodQuery};
use fairlead_model::ports::{PortName, Protocol};

use crate::index::set_query::{Membership, SetQuery};
use crate::index::template::{Template, every_numbered_port, listed_peers};
use crate::networks_of;

pub(super) fn templates(rule: &ClusterRule, direction: Direction, policy: &Arc<ObjectName>) -> Vec<Template> {
    let mut pods = BTreeSet::new();
    let mut nodes = BTreeSet::new();
    let mut domains = BTreeSet::new();
    for peer in rule.listed_peers() {
        match peer {
            ClusterPeer::Pods(query) => _ = pods.insert(query.clone()),
            ClusterPeer::Nodes(selector) => _ = nodes.insert(selector.clone()),
            ClusterPeer::Domains(patterns) => domains.extend(patterns.iter().cloned()),
            ClusterPeer::Networks(_) => {}
        }
    }
    let mut compiler = Compiler {
        rule,
        direction,
        origin: Origin {
            policy: policy.clone(),
            rule: rule.index,
        },
        pods: pods.into_iter().collect(),
        nodes: nodes.into_iter().collect(),
        networks: networks_of(rule),
        templates: Vec::new(),
    };
    match rule.action {
        Action::Accept => compiler.add_rule(Membership::Certain),
        Action::Deny => compiler.add_rule(Membership::Possible),
        Action::Pass => {
            compiler.add_rule(Membership::Certain);
            compiler.deny_doubtful_peers();
        }
    }
    if rule.action != Action::Accept {
        compiler.deny_unreadable_destinations();
    }
    if rule.action == Action::Accept && !domains.is_empty() {
        compiler.add_numbered_ports(Action::Accept, Peers::Domains(domains), &[]);
    }
    compiler.templates
}

struct Compiler<'a> {
    rule: &'a ClusterRule,
    direction: Direction,
    origin: Origin,
    pods: Vec<PodQuery>,
    nodes: Vec<Selector>,
    networks: AddressSet,
    templates: Vec<Template>,
}

impl Compiler<'_> {
    fn add_rule(&mut self, membership: Membership) {
        let action = self.rule.action;
        let queries = self.queries(membership);
        if self.rule.peers.is_none() {
            self.add_for_peers(action, Peers::Any, &[]);
        } else if !queries.is_empty() || !self.networks.is_empty() {
            self.add_for_peers(action, listed_peers(self.networks.clone(), &queries), &queries);
        }
        self.add_peer_ports(action, membership);
    }

    /// A peer that only may match a Pass could be allowed too much, whether it passes or goes on to the next rule.
    fn deny_doubtful_peers(&mut self) {
        for query in self.queries(Membership::Doubtful) {
            let queries = [query];
            self.add_for_peers(
                Action::Deny,
                listed_peers(AddressSet::default(), &queries),
                &queries,
            );
        }
        self.add_peer_ports(Action::Deny, Membership::Doubtful);
    }

    /// An unreadable pod is in no set of a named port, though it may have that port at any number.
    fn deny_unreadable_destinations(&mut self) {
        for query in self.destinations(&[], Membership::Unreadable) {
            let queries = [query];
            let peers = listed_peers(AddressSet::default(), &queries);
            let deny = Template::fixed(Action::Deny, peers, &queries, every_numbered_port(), &self.origin);
            self.templates.extend(deny);
        }
    }

    /// Adds the ports that do not depend on the peer.
    fn add_for_peers(&mut self, action: Action, peers: Peers, queries: &[Arc<SetQuery>]) {
        self.add_numbered_ports(action, peers.clone(), queries);
        if self.direction == Direction::Ingress && !self.rule.named_ports.is_empty() {
            self.templates.push(Template::OwnPorts {
                action,
                names: self.port_names(&Protocol::ALL),
                peers,
                queries: queries.into(),
                origin: self.origin.clone(),
            });
        }
    }

    fn add_numbered_ports(&mut self, action: Action, peers: Peers, queries: &[Arc<SetQuery>]) {
        let ports = self.rule.ports.clone();
        (self.templates).extend(Template::fixed(action, peers, queries, ports, &self.origin));
    }

    fn add_peer_ports(&mut self, action: Action, membership: Membership) {
        for protocol in Protocol::ALL {
            for query in self.destinations(&self.port_names(&[protocol]), membership) {
                self.templates.push(Template::PeerPorts {
                    action,
                    query,
                    origin: self.origin.clone(),
                });
            }
        }
    }

    fn queries(&self, membership: Membership) -> Vec<Arc<SetQuery>> {
        let pods = (!self.pods.is_empty()).then(|| SetQuery::of_pods(&self.pods, &[], None, membership));
        let nodes = (!self.nodes.is_empty()).then(|| SetQuery::of_nodes(&self.nodes, membership));
        pods.into_iter().chain(nodes).collect()
    }

    /// Returns the queries for the pods on which the rule's egress named ports are looked up, if it has any.
    fn destinations(&self, names: &[PortName], membership: Membership) -> Vec<Arc<SetQuery>> {
        let mut queries = Vec::new();
        if self.direction == Direction::Ingress || self.rule.named_ports.is_empty() {
            return queries;
        }
        if !self.pods.is_empty() {
            queries.push(SetQuery::of_pods(&self.pods, names, None, membership));
        }
        if self.rule.peers.is_none() || !self.networks.is_empty() {
            let within = self.rule.peers.is_some().then_some(&self.networks);
            queries.push(SetQuery::of_pods(
                &[PodQuery::default()],
                names,
                within,
                membership,
            ));
        }
        queries
    }

    /// The rule gives no protocol, so each name is looked for under each of these. The result is sorted.
    fn port_names(&self, protocols: &[Protocol]) -> Vec<PortName> {
        let names = self.rule.named_ports.iter().flat_map(|name| {
            protocols.iter().map(|protocol| PortName {
                name: name.clone(),
                protocol: *protocol,
            })
        });
        BTreeSet::from_iter(names).into_iter().collect()
    }
}
