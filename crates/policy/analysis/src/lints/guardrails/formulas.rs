//! States what rules match as formulas over one connection, so that the solver can compare them.

use std::cell::Cell;

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule};
use fairlead_model::labels::{Labels, NAMESPACE_NAME_LABEL, Selector};
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};

use super::RuleName;
use crate::symbolic::{Formula, Model, Solver, Test, TooComplex, Variable};
use crate::{ClusterView, PortTable};

/// What is known of one end of a connection.
#[derive(Clone, Copy)]
pub(super) enum End<'s> {
    Pod(&'s Pod),
    /// Any pod of this namespace.
    InNamespace(&'s str),
    /// Anything but a pod, dialled by its address.
    Host,
    Unknown,
}

/// A rule of a cluster policy, with the sets to which its formulas refer.
pub(super) struct Rule<'a> {
    pub policy: &'a ClusterNetworkPolicy,
    pub source: &'a ClusterRule,
    ports: PortTable,
    /// The addresses of the input's nodes that it selects.
    nodes: AddressSet,
}

impl<'a> Rule<'a> {
    /// Returns the rules of both tiers, in order of evaluation.
    pub fn all(view: &ClusterView<'a>, direction: Direction) -> Vec<Self> {
        let policies = view.cluster.cluster_policies().iter();
        let rules =
            policies.flat_map(|policy| policy.rules[direction].iter().map(move |rule| (*policy, rule)));
        let rules = rules.map(|(policy, source)| Self {
            policy,
            source,
            ports: PortTable::from(&source.ports),
            nodes: node_addresses(view, source),
        });
        rules.collect()
    }

    pub fn name(&self, direction: Direction) -> RuleName {
        RuleName::new(self.policy, direction, self.source)
    }
}

fn node_addresses(view: &ClusterView<'_>, rule: &ClusterRule) -> AddressSet {
    let selectors = rule.listed_peers().filter_map(|peer| match peer {
        ClusterPeer::Nodes(selector) => Some(selector),
        _ => None,
    });
    let nodes = view.cluster.nodes().iter();
    let selected =
        selectors.flat_map(|selector| nodes.clone().filter(move |node| selector.matches(&node.labels)));
    selected.flat_map(|node| &node.addresses).copied().collect()
}

/// A connection in one direction of a subject.
#[derive(Clone, Copy)]
pub(super) struct Flow<'s> {
    pub view: &'s ClusterView<'s>,
    pub direction: Direction,
    pub subject: End<'s>,
    pub peer: End<'s>,
}

/// The solver's variables are filed under a namespace, and these stand for what has none. No namespace has such a name.
const SUBJECT_POD: &str = "subject pod";
const SUBJECT_NAMESPACE: &str = "subject namespace";
const PEER_POD: &str = "peer pod";
const PEER_NAMESPACE: &str = "peer namespace";
const PEER_NODE: &str = "peer node";
const PORT_NAMES: &str = "port names";

const ADDRESS: Variable<'static> = Variable::Address(Direction::Ingress);

fn is_set<'s>(group: &'s str, key: &'s str) -> Formula<'s> {
    Formula::Atom(Variable::NamespaceLabel(group, key), Test::IsSet)
}

/// The labels are variables unless they are `known`.
fn has_labels<'s>(selector: &'s Selector, group: &'s str, known: Option<&Labels>) -> Formula<'s> {
    if let Some(labels) = known {
        return Formula::Constant(selector.matches(labels));
    }
    let requirements = selector.requirements();
    Formula::all(requirements.map(|required| {
        Formula::Atom(
            Variable::NamespaceLabel(group, &required.key),
            Test::Label(required),
        )
    }))
}

impl<'s> Flow<'s> {
    pub fn has_subject(&self, query: &'s PodQuery) -> Formula<'s> {
        self.is_pod(self.subject, query, SUBJECT_NAMESPACE, SUBJECT_POD)
    }

    pub fn has_subject_labels(&self, selector: &'s Selector) -> Formula<'s> {
        has_labels(selector, SUBJECT_POD, pod_of(self.subject).map(|pod| &pod.labels))
    }

    pub fn has_peer_pod(&self, query: &'s PodQuery) -> Formula<'s> {
        self.is_pod(self.peer, query, PEER_NAMESPACE, PEER_POD)
    }

    fn is_pod(&self, end: End<'s>, query: &'s PodQuery, namespace: &'s str, pod: &'s str) -> Formula<'s> {
        let name = match end {
            End::Pod(pod) => Some(&*pod.name.namespace),
            End::InNamespace(name) => Some(name),
            End::Host => return Formula::FALSE,
            End::Unknown => None,
        };
        let is_declared = |name: &&str| !self.view.undeclared_namespaces.contains(*name);
        let declared = name
            .filter(is_declared)
            .and_then(|name| self.view.cluster.namespace_labels(name));
        let in_namespace = query
            .namespaces
            .requirements()
            .map(|required| match (name, declared) {
                (Some(name), _) if required.key == NAMESPACE_NAME_LABEL => {
                    Formula::Constant(required.matches(Some(name)))
                }
                (_, Some(labels)) => Formula::Constant(required.matches(labels.get(&required.key))),
                _ => Formula::Atom(
                    Variable::NamespaceLabel(namespace, &required.key),
                    Test::Label(required),
                ),
            });
        // Only a pod is in a namespace.
        let is_pod = name.is_none().then(|| is_set(namespace, NAMESPACE_NAME_LABEL));
        Formula::all(is_pod.into_iter().chain(in_namespace))
            .and(|| has_labels(&query.pods, pod, pod_of(end).map(|pod| &pod.labels)))
    }

    fn peer_is_pod(&self) -> Formula<'s> {
        match self.peer {
            End::Pod(_) | End::InNamespace(_) => Formula::TRUE,
            End::Host => Formula::FALSE,
            End::Unknown => is_set(PEER_NAMESPACE, NAMESPACE_NAME_LABEL),
        }
    }

    pub fn has_peer_address(&self, addresses: &'s AddressSet) -> Formula<'s> {
        let own = pod_of(self.peer).map_or(&[][..], |pod| &pod.addresses);
        let inside = own.iter().filter(|address| addresses.contains(**address)).count();
        if !own.is_empty() && (inside == 0 || inside == own.len()) {
            return Formula::Constant(inside > 0);
        }
        Formula::Atom(ADDRESS, Test::Addresses(addresses))
    }

    pub fn has_port(&self, ports: &'s PortTable) -> Formula<'s> {
        if ports.is_empty() {
            return Formula::FALSE;
        }
        Formula::Atom(Variable::Port, Test::Ports(ports))
    }

    pub fn has_port_name(&self, name: &'s str) -> Formula<'s> {
        let (destination, is_pod) = match self.direction {
            Direction::Ingress => (self.subject, Formula::TRUE),
            Direction::Egress => (self.peer, self.peer_is_pod()),
        };
        let Some(pod) = pod_of(destination) else {
            let has_port = Formula::Atom(Variable::Port, Test::IsSet);
            return Formula::all([is_pod, is_set(PORT_NAMES, name), has_port]);
        };
        let declared = pod.named_ports.iter().filter(|(port, _)| *port.name == *name);
        Formula::any(declared.map(|(port, number)| {
            Formula::Atom(Variable::Port, Test::PortRange(port.protocol, *number, *number))
        }))
    }

    pub fn has_peer(&self, rule: &'s Rule<'_>, peer: &'s ClusterPeer) -> Formula<'s> {
        let is_host = || self.peer_is_pod().negated();
        match (peer, self.peer) {
            (ClusterPeer::Pods(query), _) => self.has_peer_pod(query),
            (ClusterPeer::Networks(networks), _) => self.has_peer_address(networks),
            (ClusterPeer::Nodes(_), End::Host) if !self.view.cluster.nodes().is_empty() => {
                self.has_peer_address(&rule.nodes)
            }
            (ClusterPeer::Nodes(selector), _) => Formula::all([
                is_host(),
                Formula::Atom(Variable::IsNewNode, Test::IsSet),
                has_labels(selector, PEER_NODE, None),
            ]),
            (ClusterPeer::Domains(patterns), End::Unknown) => {
                let has_name = |pattern| Formula::Atom(Variable::DomainName, Test::Domain(pattern));
                is_host().and(|| Formula::any(patterns.iter().map(has_name)))
            }
            (ClusterPeer::Domains(_), _) => Formula::FALSE,
        }
    }

    pub fn has_ports_of(&self, rule: &'s Rule<'_>) -> Formula<'s> {
        let by_name = rule
            .source
            .named_ports
            .iter()
            .map(|name| self.has_port_name(name));
        Formula::any([self.has_port(&rule.ports)].into_iter().chain(by_name))
    }

    pub fn matches(&self, rule: &'s Rule<'_>) -> Formula<'s> {
        let has_peer = || match &rule.source.peers {
            Some(peers) => Formula::any(peers.iter().map(|peer| self.has_peer(rule, peer))),
            None => Formula::TRUE,
        };
        (self.has_subject(&rule.policy.subject))
            .and(has_peer)
            .and(|| self.has_ports_of(rule))
    }
}

fn pod_of(end: End<'_>) -> Option<&Pod> {
    match end {
        End::Pod(pod) => Some(pod),
        End::InNamespace(_) | End::Host | End::Unknown => None,
    }
}

/// A rule, and the connections that it matches.
pub(super) type Match<'s> = (&'s Rule<'s>, Formula<'s>);

/// The rules of a tier in order, and the actions of theirs that count.
pub(super) type Tier<'t, 's> = (&'t [Match<'s>], &'t [Action]);

/// Past the solver's limit every question is answered so as to give no warning, and one policy is remembered.
#[derive(Default)]
pub(super) struct Search<'a> {
    solver: Solver,
    pub undecided: Cell<Option<&'a ObjectName>>,
}

impl<'a> Search<'a> {
    fn solve<'s>(
        &self,
        policy: &'a ObjectName,
        formula: Formula<'s>,
    ) -> Result<Option<Model<'s>>, TooComplex> {
        let has_address = Formula::Atom(ADDRESS, Test::IsSet);
        let found = self.solver.solve(&Formula::all([formula, has_address]));
        found.inspect_err(|_| self.undecided.set(self.undecided.get().or(Some(policy))))
    }

    pub fn is_impossible(&self, policy: &'a ObjectName, formula: Formula<'_>) -> bool {
        matches!(self.solve(policy, formula), Ok(None))
    }

    pub fn example<'s>(&self, policy: &'a ObjectName, formula: Formula<'s>) -> Option<Model<'s>> {
        self.solve(policy, formula).ok().flatten()
    }

    /// Returns the rules that decide all of `traffic` between them, or `None` if some of it escapes. Only a rule
    /// that catches an example enters the formula, so unrelated rules cost little.
    pub fn deciding<'s>(
        &self,
        policy: &'a ObjectName,
        mut traffic: Formula<'s>,
        tiers: &[Tier<'_, 's>],
    ) -> Option<Vec<&'s Rule<'s>>> {
        let mut deciding = Vec::new();
        while let Some(example) = self.solve(policy, traffic.clone()).ok()? {
            let (rule, decided) = tiers.iter().find_map(|(rules, actions)| {
                let counts = |rule: &Rule<'_>| actions.contains(&rule.source.action);
                let first = rules.iter().position(|(_, matches)| matches.holds(&example))?;
                let (rule, matches) = &rules[first];
                let others = rules[..first].iter().filter(|(rule, _)| !counts(rule));
                counts(rule).then(|| {
                    let escaped = Formula::any(others.map(|(_, matches)| matches.clone()));
                    (*rule, Formula::all([matches.clone(), escaped.negated()]))
                })
            })?;
            deciding.push(rule);
            traffic = Formula::all([traffic, decided.negated()]);
        }
        Some(deciding)
    }
}
