//! NetworkPolicy and ClusterNetworkPolicy in one shape.

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::cluster_policy::{ClusterPeer, ClusterRule};
use fairlead_model::domain::DomainPattern;
use fairlead_model::labels::Selector;
use fairlead_model::plan::{Action, TierKind};
use fairlead_model::pod::{PeerNode, Pod};
use fairlead_model::policy::{ByDirection, Direction, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_policy_engine::{blocks_of, networks_of};

use super::Cause;
use crate::{ClusterView, PortTable};

pub(crate) struct Policy<'a> {
    pub name: &'a ObjectName,
    pub subject: PodQuery,
    pub tier: TierKind,
    pub priority: Option<u16>,
    /// `None` for a direction that the policy says nothing of.
    pub rules: ByDirection<Option<Vec<Rule<'a>>>>,
}

pub(crate) struct Rule<'a> {
    pub index: usize,
    pub tier: TierKind,
    pub action: Action,
    /// Its numbered ports.
    pub ports: PortTable,
    /// A name that a cluster policy gives with no protocol is here with each.
    pub named_ports: Vec<PortName>,
    /// It lists no peers, and so matches all.
    pub has_any_peer: bool,
    pub queries: Vec<&'a PodQuery>,
    /// The addresses that it matches, whether or not a pod has them.
    pub networks: AddressSet,
    /// `networks`, and the addresses of the input's nodes that it selects.
    pub addresses: AddressSet,
    pub nodes: Vec<&'a Selector>,
    pub domains: Vec<&'a DomainPattern>,
}

/// Returns the policies in the order of evaluation.
pub(crate) fn policies<'a>(view: &ClusterView<'a>) -> Vec<Policy<'a>> {
    let mut policies = Vec::new();
    for policy in view.policies {
        let is_refused = view.cluster.refused().contains_key(&policy.name);
        let rules = ByDirection::from_fn(|direction| {
            let rules = policy.rules[direction].as_ref()?;
            Some(
                rules
                    .iter()
                    .filter(|_| !is_refused)
                    .map(Rule::namespaced)
                    .collect(),
            )
        });
        policies.push(Policy {
            name: &policy.name,
            subject: PodQuery::in_namespace(&policy.name.namespace, policy.pod_selector.clone()),
            tier: TierKind::NetworkPolicy,
            priority: None,
            rules,
        });
    }
    for &policy in view.cluster.cluster_policies() {
        let tier = policy.tier.into();
        let rules = ByDirection::from_fn(|direction| {
            let rules = policy.rules[direction].iter();
            Some(
                rules
                    .map(|rule| Rule::of_cluster(rule, tier, view.cluster.nodes()))
                    .collect(),
            )
        });
        policies.push(Policy {
            name: &policy.name,
            subject: policy.subject.clone(),
            tier,
            priority: policy.priority,
            rules,
        });
    }
    policies.sort_by_key(|policy| policy.tier);
    policies
}

impl<'a> Policy<'a> {
    pub fn rules(&self, direction: Direction) -> &[Rule<'a>] {
        self.rules[direction].as_deref().unwrap_or_default()
    }

    pub fn accepts(&self, direction: Direction) -> impl Iterator<Item = &Rule<'a>> {
        self.rules(direction).iter().filter(|rule| rule.is_accept())
    }

    pub fn is_cluster_wide(&self) -> bool {
        self.tier != TierKind::NetworkPolicy
    }

    /// Whether its subjects are denied whatever no rule of its tier decides.
    pub fn isolates(&self, direction: Direction) -> bool {
        !self.is_cluster_wide() && self.rules[direction].is_some()
    }

    /// Whether the two treat a pod that both select alike.
    pub fn acts_as(&self, other: &Self) -> bool {
        self.tier == other.tier
            && Direction::BOTH.into_iter().all(|direction| {
                let ours = self.rules(direction);
                let theirs = other.rules(direction);
                self.isolates(direction) == other.isolates(direction)
                    && ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|(ours, theirs)| ours.acts_as(theirs))
            })
    }

    pub fn cause(&self, direction: Direction, rule: Option<&Rule<'_>>) -> Cause<'a> {
        let action = rule.map_or(Action::Deny, |rule| rule.action);
        Cause {
            tier: self.tier,
            policy: self.name,
            direction,
            rule: rule.map(|rule| rule.index),
            action,
            is_denial: action == Action::Deny,
        }
    }
}

impl<'a> Rule<'a> {
    fn namespaced(rule: &'a PolicyRule) -> Self {
        let networks = match rule.peers {
            None => AddressSet::all(),
            Some(_) => blocks_of(rule),
        };
        let queries = rule.peers.iter().flatten().filter_map(|peer| match peer {
            Peer::Pods(query) => Some(query),
            Peer::Block(_) => None,
        });
        Self {
            index: rule.index,
            tier: TierKind::NetworkPolicy,
            action: Action::Accept,
            ports: PortTable::from(&rule.ports),
            named_ports: rule.named_ports.clone(),
            has_any_peer: rule.peers.is_none(),
            queries: queries.collect(),
            addresses: networks.clone(),
            networks,
            nodes: Vec::new(),
            domains: Vec::new(),
        }
    }

    fn of_cluster(rule: &'a ClusterRule, tier: TierKind, nodes: &[&PeerNode]) -> Self {
        let networks = match rule.peers {
            None => AddressSet::all(),
            Some(_) => networks_of(rule),
        };
        let named_ports = rule.named_ports.iter().flat_map(|name| {
            Protocol::ALL.map(|protocol| PortName {
                name: name.clone(),
                protocol,
            })
        });
        let mut built = Self {
            index: rule.index,
            tier,
            action: rule.action,
            ports: PortTable::from(&rule.ports),
            named_ports: named_ports.collect(),
            has_any_peer: rule.peers.is_none(),
            queries: Vec::new(),
            addresses: networks.clone(),
            networks,
            nodes: Vec::new(),
            domains: Vec::new(),
        };
        for peer in rule.listed_peers() {
            match peer {
                ClusterPeer::Pods(query) => built.queries.push(query),
                ClusterPeer::Networks(_) => {}
                ClusterPeer::Nodes(selector) => {
                    let selected = nodes.iter().filter(|node| selector.matches(&node.labels));
                    let addresses = selected.flat_map(|node| node.addresses.iter().copied());
                    built.addresses.insert_all(&addresses.collect());
                    built.nodes.push(selector);
                }
                ClusterPeer::Domains(patterns) => built.domains.extend(patterns),
            }
        }
        built
    }

    pub fn is_accept(&self) -> bool {
        self.action == Action::Accept
    }

    pub fn queries(&self) -> impl Iterator<Item = &'a PodQuery> {
        self.queries.iter().copied()
    }

    /// Returns the addresses at which it matches a pod. Only one on the host's network can have a node's.
    pub fn addresses_of(&self, pod: &Pod) -> &AddressSet {
        if pod.host_network {
            &self.addresses
        } else {
            &self.networks
        }
    }

    pub fn acts_as(&self, other: &Self) -> bool {
        self.action == other.action
            && self.ports == other.ports
            && self.named_ports == other.named_ports
            && self.queries == other.queries
            && self.networks == other.networks
            && self.addresses == other.addresses
            && self.nodes == other.nodes
            && self.domains == other.domains
    }
}

/// Whether a name is of the kind that the cluster's own DNS answers with pods' addresses.
pub(crate) fn is_internal(pattern: &DomainPattern) -> bool {
    let name = pattern.as_str();
    name.ends_with(".local") || name.split('.').any(|label| label == "svc")
}
