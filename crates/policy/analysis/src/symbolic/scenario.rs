//! Turns policies into formulas about a connection between two ends, each known or not.

use std::sync::LazyLock;

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::labels::{NAMESPACE_NAME_LABEL, Requirement, Selector};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, PodQuery};

use super::formula::{Formula, Model, Test, Variable};
use super::{Namespaces, Rules};
use crate::Cause;
use crate::classes::address_in;
use crate::outside::EVERY_ADDRESS;
use crate::tiers::{Policy, Rule, decided_by, is_internal, opposite, path};

/// A namespace whose name is unknown too. Its own policies are not known, so only the other end can be asked.
pub(crate) const ANY_NAMESPACE: &str = "*";

pub(crate) const IS_NEW_NODE: Formula<'static> = Formula::Atom(Variable::IsNewNode, Test::IsSet);

static FAMILIES: LazyLock<[AddressSet; 2]> =
    LazyLock::new(|| Family::ALL.map(|family| EVERY_ADDRESS.of_family(family)));

#[derive(Clone, Copy)]
pub(crate) enum End<'s> {
    Known(&'s Pod),
    /// A known pod that has no IP address yet, and may get any.
    Planned(&'s Pod),
    /// Any pod of this namespace.
    Unknown(&'s str),
    Outside,
}

impl<'s> End<'s> {
    pub fn pod(self) -> Option<&'s Pod> {
        match self {
            Self::Known(pod) | Self::Planned(pod) => Some(pod),
            Self::Unknown(_) | Self::Outside => None,
        }
    }

    pub fn namespace(self) -> Option<&'s str> {
        match self {
            Self::Known(pod) | Self::Planned(pod) => Some(&pod.name.namespace),
            Self::Unknown(namespace) => Some(namespace),
            Self::Outside => None,
        }
    }
}

/// An end is named by the direction that governs it: the source by `Egress`.
#[derive(Clone)]
pub(crate) struct Scenario<'s, 'a> {
    pub rules: &'s Rules<'s, 'a>,
    /// With `None`, every namespace has just the labels that the input gives it.
    pub namespaces: Option<&'s Namespaces>,
    pub ends: ByDirection<End<'s>>,
    /// Whether an unknown destination can have named ports.
    pub has_named_ports: bool,
    /// Whether `domainNames` can match.
    pub has_domain_names: bool,
}

impl<'s, 'a> Scenario<'s, 'a> {
    /// The connection passes the policies of one end.
    pub fn passes(&self, end: Direction) -> Formula<'s> {
        self.is_decided_by(end, |rule| rule.is_none_or(Rule::is_accept))
    }

    /// The verdict at one end is that of a rule that `is_wanted` or, for `None`, the default.
    pub fn is_decided_by(
        &self,
        end: Direction,
        is_wanted: impl Fn(Option<&Rule<'a>>) -> bool,
    ) -> Formula<'s> {
        decided_by(
            &self.policies(end),
            end,
            |policy| self.is_subject(policy, end),
            |policy, rule| Some(self.is_subject(policy, end).and(|| self.matches(rule, end))),
            is_wanted,
        )
    }

    pub fn is_allowed(&self) -> Formula<'s> {
        self.passes(Direction::Ingress)
            .and(|| self.passes(Direction::Egress))
    }

    pub fn is_isolated(&self, end: Direction) -> Formula<'s> {
        let isolating = self
            .policies(end)
            .into_iter()
            .filter(|policy| policy.isolates(end));
        Formula::any(isolating.map(|policy| self.is_subject(policy, end)))
    }

    /// Returns the rules and the isolation that the connection of `model` meets at one end.
    pub fn path(&self, end: Direction, model: &Model<'s>) -> Vec<Cause<'a>> {
        let mut policies = self.policies(end);
        policies.retain(|policy| self.is_subject(policy, end).holds(model));
        path(&policies, end, Formula::TRUE, |rule| {
            self.matches(rule, end).holds(model).then_some(Formula::TRUE)
        })
    }

    fn policies(&self, end: Direction) -> Vec<&'s Policy<'a>> {
        let namespace = self.ends[end].namespace().filter(|_| self.is_selectable(end));
        namespace
            .map(|name| self.rules.in_namespace(name))
            .unwrap_or_default()
    }

    fn is_selectable(&self, end: Direction) -> bool {
        self.ends[end].pod().is_none_or(Pod::is_on_pod_network)
    }

    fn is_subject(&self, policy: &'s Policy<'_>, end: Direction) -> Formula<'s> {
        if self.ends[end].pod().is_some_and(|pod| pod.is_unreadable) {
            return self.is_in_namespace(&policy.subject, end);
        }
        self.has_labels(&policy.subject, end)
    }

    /// Unlike a policy's selector, this can match a pod on the host's network.
    pub fn has_labels(&self, query: &'s PodQuery, end: Direction) -> Formula<'s> {
        let test = |required: &'s Requirement| match self.ends[end].pod() {
            Some(pod) => Formula::Constant(required.matches(pod.labels.get(&required.key))),
            None => Formula::Atom(Variable::PodLabel(end, &required.key), Test::Label(required)),
        };
        self.is_in_namespace(query, end)
            .and(|| Formula::all(query.pods.requirements().map(test)))
    }

    fn is_in_namespace(&self, query: &'s PodQuery, end: Direction) -> Formula<'s> {
        let Some(name) = self.ends[end].namespace() else {
            return Formula::FALSE;
        };
        Formula::all(query.namespaces.requirements().map(|required| {
            if required.key == NAMESPACE_NAME_LABEL && name != ANY_NAMESPACE {
                Formula::Constant(required.matches(Some(name)))
            } else if self
                .namespaces
                .is_none_or(|namespaces| namespaces.is_declared(name))
            {
                let labels = self.rules.side.view.cluster.namespace_labels(name);
                Formula::Constant(required.matches(labels.and_then(|labels| labels.get(&required.key))))
            } else {
                Formula::Atom(
                    Variable::NamespaceLabel(name, &required.key),
                    Test::Label(required),
                )
            }
        }))
    }

    /// A rule of the end `subject` matches the connection.
    pub fn matches(&self, rule: &'s Rule<'_>, subject: Direction) -> Formula<'s> {
        let peer = opposite(subject);
        let addresses = match self.ends[peer] {
            End::Known(pod) | End::Planned(pod) => rule.addresses_of(pod),
            End::Unknown(_) => &rule.networks,
            End::Outside => &rule.addresses,
        };
        let by_address = if addresses.is_empty() {
            Formula::FALSE
        } else if *addresses == *EVERY_ADDRESS {
            Formula::TRUE
        } else {
            self.has_address(addresses, peer)
        };
        let queries = rule.queries().filter(|_| self.is_selectable(peer));
        let by_labels = queries.map(|query| self.has_labels(query, peer));
        let as_node = rule.nodes.iter().map(|selector| self.is_new_node(selector));
        let is_outside = matches!(self.ends[peer], End::Outside);
        let domains = rule
            .domains
            .iter()
            .filter(|pattern| self.has_domain_names && (is_outside || is_internal(pattern)));
        let by_name = domains.map(|pattern| Formula::Atom(Variable::DomainName, Test::Domain(pattern)));
        Formula::any(
            [by_address]
                .into_iter()
                .chain(by_labels)
                .chain(as_node)
                .chain(by_name),
        )
        .and(|| self.has_port(rule))
    }

    /// The destination is a node that the input lacks, and `selector` matches it.
    pub fn is_new_node(&self, selector: &'s Selector) -> Formula<'s> {
        let is_node = match self.ends.ingress {
            End::Outside => IS_NEW_NODE,
            End::Planned(pod) => Formula::Constant(pod.host_network),
            End::Known(_) | End::Unknown(_) => Formula::FALSE,
        };
        let test = |required: &'s Requirement| {
            Formula::Atom(Variable::NodeLabel(&required.key), Test::Label(required))
        };
        is_node.and(|| Formula::all(selector.requirements().map(test)))
    }

    fn has_port(&self, rule: &'s Rule<'_>) -> Formula<'s> {
        if rule.ports.has_other_protocols() {
            return Formula::TRUE;
        }
        let range =
            |protocol, first, last| Formula::Atom(Variable::Port, Test::PortRange(protocol, first, last));
        let mut ports = Vec::new();
        if !rule.ports.is_empty() {
            ports.push(Formula::Atom(Variable::Port, Test::Ports(&rule.ports)));
        }
        for name in &rule.named_ports {
            match self.ends.ingress {
                End::Known(pod) | End::Planned(pod) if pod.is_on_pod_network() => {
                    ports.extend(
                        pod.port_numbers(name)
                            .map(|port| range(name.protocol, port, port)),
                    );
                }
                End::Unknown(_) if self.has_named_ports => ports.push(Formula::all([
                    Formula::Atom(Variable::Names(name), Test::IsSet),
                    range(name.protocol, 1, u16::MAX),
                ])),
                _ => {}
            }
        }
        Formula::any(ports)
    }

    pub fn has_address(&self, addresses: &'s AddressSet, end: Direction) -> Formula<'s> {
        let End::Known(pod) = self.ends[end] else {
            return Formula::Atom(Variable::Address(end), Test::Addresses(addresses));
        };
        by_family(Family::ALL.map(|family| address_in(pod, family).is_some_and(|ip| addresses.contains(ip))))
    }

    /// Adds to `formula` that both ends use one IP family. A pod with no address suits either.
    pub fn in_one_family(&self, formula: Formula<'s>) -> Formula<'s> {
        let atoms = formula.atoms();
        let suits = |end| match self.ends[end] {
            End::Known(pod) if !pod.addresses.is_empty() => {
                by_family(Family::ALL.map(|family| address_in(pod, family).is_some()))
            }
            // An address that nothing asks about stays out of the example.
            _ if atoms
                .iter()
                .all(|(variable, _)| *variable != Variable::Address(end)) =>
            {
                Formula::TRUE
            }
            _ => {
                let [v4, v6] = &*FAMILIES;
                let mismatch =
                    |addresses, families| self.has_address(addresses, end).and(|| by_family(families));
                Formula::any([mismatch(v4, [false, true]), mismatch(v6, [true, false])]).negated()
            }
        };
        Formula::all([formula, suits(Direction::Egress), suits(Direction::Ingress)])
    }
}

/// Holds for IPv4 and for IPv6 as given.
fn by_family<'s>([v4, v6]: [bool; 2]) -> Formula<'s> {
    let is_ipv6 = Formula::Atom(Variable::IsIpv6, Test::IsSet);
    match (v4, v6) {
        (true, false) => is_ipv6.negated(),
        (false, true) => is_ipv6,
        _ => Formula::Constant(v4),
    }
}
