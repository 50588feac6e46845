//! Merges a filter's rules, so that the number and order of policies do not show in the dataplane.
//!
//! The first match in a tier wins, so only neighbouring rules with the same action can be merged.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::address::AddressSet;
use fairlead_model::domain::DomainPattern;
use fairlead_model::plan::{Action, Filter, PeerSetName, Peers, Rule, Tier};
use fairlead_model::ports::{PortSet, Ports, Protocol};

/// One protocol and its destination ports. `None` is every protocol, those without ports included.
pub type Service = Option<(Protocol, PortSet)>;

/// Neighbouring rules of one tier that share an action. The group matches what any of its entries
/// matches, so a back end may write the entries in any order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleGroup {
    pub action: Action,
    /// The services that match whatever the peer is.
    pub any_peer: BTreeSet<Service>,
    /// The CIDRs that match on each service. No set is empty.
    pub cidrs: BTreeMap<Service, AddressSet>,
    /// Each peer set, with a service on which its members match.
    pub peer_sets: BTreeSet<(PeerSetName, Service)>,
    /// Each domain pattern, with a service on which the addresses learned for it match. Only an Accept has any.
    pub domains: BTreeSet<(DomainPattern, Service)>,
}

/// Returns the groups of each tier. Both the tiers and their groups must be evaluated in this order, and
/// then `filter.otherwise`. A tier may have no groups.
pub fn merge_rules(filter: &Filter) -> Vec<Vec<RuleGroup>> {
    filter.tiers.iter().map(merge_tier).collect()
}

/// Splits a rule's ports by protocol.
pub fn services(ports: &Ports) -> Vec<Service> {
    match ports {
        Ports::Any => vec![None],
        Ports::Only(protocols) => protocols
            .iter()
            .map(|(protocol, ports)| Some((*protocol, ports.clone())))
            .collect(),
    }
}

/// Returns one tier's groups, in order.
pub fn merge_tier(tier: &Tier) -> Vec<RuleGroup> {
    let mut groups = Vec::new();
    for rules in tier.rules.chunk_by(|first, second| first.action == second.action) {
        let mut group = RuleGroup {
            action: rules[0].action,
            any_peer: BTreeSet::new(),
            cidrs: BTreeMap::new(),
            peer_sets: BTreeSet::new(),
            domains: BTreeSet::new(),
        };
        for rule in rules {
            group.add(rule);
        }
        groups.push(group);
    }
    groups
}

impl RuleGroup {
    fn add(&mut self, rule: &Rule) {
        for service in services(&rule.ports) {
            let (cidrs, sets) = match &rule.peers {
                Peers::Any => {
                    self.any_peer.insert(service);
                    continue;
                }
                Peers::Only { cidrs, sets } => (cidrs, sets),
                Peers::Domains(patterns) => {
                    let entries = patterns.iter().map(|pattern| (pattern.clone(), service.clone()));
                    self.domains.extend(entries);
                    continue;
                }
            };
            for name in sets {
                self.peer_sets.insert((name.clone(), service.clone()));
            }
            if !cidrs.is_empty() {
                self.cidrs.entry(service).or_default().insert_all(cidrs);
            }
        }
    }
}
