//! A plan as a ruleset. Chains and fixed sets are named by their content, so pods with the same rules
//! share a chain, and a restart arrives at the same names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::digest::Digest;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, DefaultAction, Endpoint, Filter, NodePlan, PeerPort, PeerSetName, Peers};
use fairlead_model::policy::ByDirection;
use fairlead_model::ports::{PortSet, Ports, Protocol};

use super::base_chains::reply;
use super::pod_chains::{PodChain, PodEntry};
use super::{Chain, End, Match, Rule, Ruleset, Set, Statement, direction_prefix, ip_version, parent_chain};
use crate::denials::DenialCounter;
use crate::retained::{Retained, pod_set};
use crate::state::TableState;

/// `None` is every protocol.
type Service = Option<(Protocol, PortSet)>;

/// One direction's allows, merged so that neither the number of policies nor their order shows.
#[derive(Default)]
struct Allows {
    anyone: BTreeSet<Service>,
    cidrs: BTreeMap<Service, AddressSet>,
    pods: BTreeSet<(PeerSetName, Service)>,
}

impl Ruleset {
    pub fn of(plan: &NodePlan, allow_to_node: &Ports) -> Self {
        Self::build(plan, allow_to_node, &Retained::default(), &BTreeSet::new())
    }

    /// Leaves out the allows that need a `refused` set or chain.
    pub(crate) fn build(
        plan: &NodePlan,
        allow_to_node: &Ports,
        retained: &Retained,
        refused: &BTreeSet<String>,
    ) -> Self {
        Builder {
            ruleset: Self::default(),
            plan,
            retained,
            refused,
            installed: &TableState::default(),
        }
        .finish(plan.endpoints.iter(), allow_to_node)
    }

    /// As if the node had only these `pods`, and without the sets of peers that are `installed`.
    pub(crate) fn of_pods(
        pods: &BTreeSet<Uid>,
        plan: &NodePlan,
        allow_to_node: &Ports,
        installed: &TableState,
    ) -> Self {
        let (retained, refused) = (&Retained::default(), &BTreeSet::new());
        Builder {
            ruleset: Self::default(),
            plan,
            retained,
            refused,
            installed,
        }
        .finish(
            pods.iter().filter_map(|uid| plan.endpoints.get_key_value(uid)),
            allow_to_node,
        )
    }
}

struct Builder<'a> {
    ruleset: Ruleset,
    plan: &'a NodePlan,
    retained: &'a Retained,
    refused: &'a BTreeSet<String>,
    installed: &'a TableState,
}

impl<'a> Builder<'a> {
    fn finish(
        mut self,
        pods: impl Iterator<Item = (&'a Uid, &'a Endpoint)>,
        allow_to_node: &Ports,
    ) -> Ruleset {
        // The emergency switch leaves not even a hook.
        if self.plan.modes.of_node() == Mode::Off {
            return self.ruleset;
        }
        let mut built = BTreeMap::new();
        for (uid, pod) in pods {
            let mode = self.plan.mode_of(pod);
            let chains = ByDirection::from_fn(|direction| {
                let filter =
                    Some(&pod.profile[direction]).filter(|filter| filter.otherwise == DefaultAction::Deny)?;
                let counter = DenialCounter {
                    namespace: pod.pod.namespace.to_string(),
                    direction,
                    mode,
                };
                let chain: &Arc<PodChain> = (built.entry((counter, filter)))
                    .or_insert_with_key(|(counter, _)| Arc::new(self.pod_chain(counter, filter)));
                self.note(&chain.name, pod.pod.to_string());
                self.ruleset
                    .incomplete
                    .extend((!chain.is_complete).then(|| uid.clone()));
                Some(chain.clone())
            });
            let addresses = pod.addresses.iter().copied().collect();
            let entry = PodEntry {
                addresses,
                is_audited: mode == Mode::Audit,
                chains,
            };
            self.ruleset.pods.0.insert(uid.clone(), entry);
        }
        let to_node = services(allow_to_node)
            .iter()
            .filter_map(|service| self.allow(None, service))
            .collect();
        self.ruleset.add_base_chains(to_node);
        self.ruleset
    }

    fn pod_chain(&mut self, counter: &DenialCounter, filter: &Filter) -> PodChain {
        let direction = counter.direction;
        let (allows, peer) = (self.merge(filter), End::of_pod(direction).other());
        let mut rules: Vec<_> = allows
            .anyone
            .iter()
            .map(|service| self.allow(None, service))
            .collect();
        for family in Family::ALL {
            for (service, addresses) in &allows.cidrs {
                let addresses: AddressSet = addresses
                    .cidrs()
                    .filter(|cidr| Family::of(cidr.addr()) == family)
                    .collect();
                if !addresses.is_empty() {
                    let name = format!(
                        "cidrs{}_{}",
                        ip_version(family),
                        Digest::of(&addresses.to_string())
                    );
                    let set = self.set(name, |_| Set::Cidrs(family, addresses));
                    rules.push(
                        set.and_then(|set| self.allow(Some(Match::Address(peer, family, set)), service)),
                    );
                }
            }
            for (name, service) in &allows.pods {
                let set = self.pod_set(name, family);
                rules.push(set.and_then(|set| self.allow(Some(Match::Address(peer, family, set)), service)));
            }
        }

        let lacks_a_set = rules.contains(&None);
        let mut rules: Vec<_> = rules.into_iter().flatten().collect();
        let text: String = rules.iter().map(|rule| format!("{rule};")).collect();
        let name = format!(
            "{}_{}",
            direction_prefix(direction),
            Digest::of(&(text + &counter.chain()))
        );
        let is_refused = self.refused.iter().any(|refused| parent_chain(refused) == name)
            || self.refused.contains(&reply(&name));
        if is_refused {
            rules.clear();
        }
        let mut replies: Vec<_> = rules.iter().filter_map(as_tcp_reply).collect();
        let is_audit = counter.mode == Mode::Audit;
        replies.push(Rule::new(
            [],
            if is_audit {
                Statement::Return
            } else {
                Statement::Drop
            },
        ));
        let sets: BTreeSet<_> = rules
            .iter()
            .flat_map(|rule| &rule.matches)
            .filter_map(set_of)
            .cloned()
            .collect();
        let (mut rules, mut chains) = self.ruleset.divide(&name, rules);
        chains.extend([name.clone(), reply(&name), counter.chain()]);
        rules.extend(self.record(counter));
        rules.push(Rule::new(
            [],
            if is_audit {
                Statement::Accept
            } else {
                Statement::Drop
            },
        ));
        self.ruleset.chains.insert(
            reply(&name),
            Chain {
                hook: None,
                rules: replies,
            },
        );
        self.ruleset
            .chains
            .insert(name.clone(), Chain { hook: None, rules });
        let needs = chains.into_iter().chain(sets).map(Into::into).collect();
        PodChain {
            name,
            is_complete: !is_refused && !lacks_a_set,
            needs,
        }
    }

    /// A jump to the chain that counts and logs. Enforcement goes on if the kernel cannot do those.
    fn record(&mut self, counter: &DenialCounter) -> Option<Rule> {
        if self
            .refused
            .iter()
            .any(|name| DenialCounter::of_chain(name).is_some())
        {
            return None;
        }
        let name = counter.chain();
        let rules = vec![
            Rule::new([Match::Counter], Statement::Continue),
            Rule::new([Match::LogLimit], Statement::Log(name.clone())),
        ];
        self.ruleset
            .chains
            .insert(name.clone(), Chain { hook: None, rules });
        Some(Rule::new([], Statement::Jump(name)))
    }

    fn merge(&self, filter: &Filter) -> Allows {
        let mut allows = Allows::default();
        for rule in filter.rules() {
            // Merging across rules is sound only while they all allow.
            assert_eq!(
                rule.action,
                Action::Accept,
                "no policy kind has other actions yet"
            );
            for service in services(&rule.ports) {
                let Peers::Only { cidrs, sets } = &rule.peers else {
                    allows.anyone.insert(service);
                    continue;
                };
                allows
                    .pods
                    .extend(sets.iter().flat_map(|name| self.resolve(name, &service)));
                allows.cidrs.entry(service).or_default().insert_all(cidrs);
            }
        }
        allows
    }

    /// The set that stands for port numbers not yet known becomes those that were installed.
    fn resolve(&self, name: &PeerSetName, service: &Service) -> Vec<(PeerSetName, Service)> {
        let (PeerPort::Unknown, Some((protocol, _))) = (name.port, service) else {
            return vec![(name.clone(), service.clone())];
        };
        let numbered = |number| {
            let name = PeerSetName {
                port: PeerPort::Number(number),
                ..name.clone()
            };
            (name, Some((*protocol, PortSet::from_iter([number..=number]))))
        };
        self.retained.port_numbers(name).map(numbered).collect()
    }

    fn pod_set(&mut self, name: &PeerSetName, family: Family) -> Option<String> {
        let set = pod_set(name, family);
        if self.installed.sets.contains_key(&set) {
            return Some(set);
        }
        let set = self.set(set, |builder| {
            let members = builder.retained.members(builder.plan, name);
            Set::Addresses(
                family,
                members.filter(|address| Family::of(*address) == family).collect(),
            )
        })?;
        self.note(&set, name.selector.to_string());
        Some(set)
    }

    /// `None` if it needs a set that the kernel refused.
    fn allow(&mut self, peers: Option<Match>, service: &Service) -> Option<Rule> {
        let mut matches = Vec::from_iter(peers);
        if let Some((protocol, ports)) = service {
            matches.push(Match::Protocol(*protocol));
            match &ports.ranges().collect::<Vec<_>>()[..] {
                _ if ports.is_all() => {}
                [range] => matches.push(Match::PortRange(End::Destination, range.clone())),
                _ => {
                    let name = format!("ports_{}", Digest::of(&ports.to_string()));
                    matches.push(Match::PortSet(
                        End::Destination,
                        self.set(name, |_| Set::Ports(ports.clone()))?,
                    ));
                }
            }
        }
        Some(Rule::new(matches, Statement::Accept))
    }

    fn set(&mut self, name: String, content: impl FnOnce(&Self) -> Set) -> Option<String> {
        if self.refused.contains(&name) {
            return None;
        }
        if !self.ruleset.sets.contains_key(&name) {
            let content = content(self);
            self.ruleset.sets.insert(name.clone(), content);
        }
        Some(name)
    }

    fn note(&mut self, object: &str, note: String) {
        self.ruleset.notes.entry(object.into()).or_default().insert(note);
    }
}

fn set_of(condition: &Match) -> Option<&String> {
    match condition {
        Match::Address(.., set) | Match::PortSet(_, set) => Some(set),
        _ => None,
    }
}

fn services(ports: &Ports) -> Vec<Service> {
    match ports {
        Ports::Any => vec![None],
        Ports::Only(protocols) => protocols
            .iter()
            .map(|(protocol, ports)| Some((*protocol, ports.clone())))
            .collect(),
    }
}

/// It only spares a packet the drop: the packet must still pass as what it seems to be.
pub(super) fn as_tcp_reply(rule: &Rule) -> Option<Rule> {
    let turned = rule.matches.iter().map(|matched| match matched.clone() {
        Match::Address(end, family, set) => Some(Match::Address(end.other(), family, set)),
        Match::PortRange(end, range) => Some(Match::PortRange(end.other(), range)),
        Match::PortSet(end, set) => Some(Match::PortSet(end.other(), set)),
        other => (other == Match::Protocol(Protocol::Tcp)).then_some(other),
    });
    Some(Rule {
        matches: turned.collect::<Option<_>>()?,
        statement: Statement::Return,
    })
}
