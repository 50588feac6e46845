//! Builds a pod's profile from the policies that select it. Rules that are the same for every pod are shared.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Filter, PeerPort, Peers, Profile, Rule, Tier};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, NetworkPolicy, Origin, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, PortSet, Ports};

use super::peers::{PeerSets, SetQuery};
use crate::{Unenforceable, fail_closed};

#[derive(Debug)]
pub(super) struct CompiledPolicy {
    pub source: NetworkPolicy,
    name: Arc<ObjectName>,
    /// All of this policy's rules share this action.
    action: Action,
    /// They are built on first use, since most policies select no pod of this node.
    templates: OnceLock<ByDirection<Option<Box<[Template]>>>>,
}

impl PartialEq for CompiledPolicy {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl From<NetworkPolicy> for CompiledPolicy {
    fn from(source: NetworkPolicy) -> Self {
        Self::new(source, Action::Accept)
    }
}

impl CompiledPolicy {
    pub fn new(source: NetworkPolicy, action: Action) -> Self {
        Self {
            name: Arc::new(source.name.clone()),
            source,
            action,
            templates: OnceLock::new(),
        }
    }

    fn templates(&self) -> &ByDirection<Option<Box<[Template]>>> {
        self.templates.get_or_init(|| {
            ByDirection::from_fn(|direction| {
                let rules = self.source.rules[direction].as_ref()?;
                Some(
                    rules
                        .iter()
                        .flat_map(|rule| templates(rule, self.action, direction, &self.name))
                        .collect(),
                )
            })
        })
    }

    /// The queries behind the rules that `pod` gets from this policy.
    pub fn queries(&self, pod: &Pod) -> impl Iterator<Item = &Arc<SetQuery>> {
        let templates = self
            .templates()
            .iter()
            .flat_map(|(_, templates)| templates.iter().flatten());
        templates.flat_map(|template| match template {
            Template::OwnPorts { names, .. } if own_ports(pod, names).is_empty() => &[],
            Template::Fixed { queries, .. } | Template::OwnPorts { queries, .. } => queries.as_slice(),
            Template::PeerPorts { query, .. } => std::slice::from_ref(query),
        })
    }
}

#[derive(Debug)]
enum Template {
    Fixed {
        rule: Arc<Rule>,
        queries: Vec<Arc<SetQuery>>,
    },
    /// Ingress named ports, which the pod itself resolves.
    OwnPorts {
        action: Action,
        names: Vec<PortName>,
        peers: Peers,
        queries: Vec<Arc<SetQuery>>,
        origin: Origin,
    },
    /// An egress named port, which each peer resolves.
    PeerPorts {
        action: Action,
        query: Arc<SetQuery>,
        origin: Origin,
    },
}

impl Template {
    fn rules(&self, pod: &Pod, sets: &PeerSets) -> Vec<Arc<Rule>> {
        match self {
            Self::Fixed { rule, .. } => vec![rule.clone()],
            Self::OwnPorts {
                action,
                names,
                peers,
                origin,
                ..
            } => plan_rule(*action, peers.clone(), own_ports(pod, names), origin)
                .into_iter()
                .collect(),
            Self::PeerPorts {
                action,
                query,
                origin,
            } => (sets.ports(query))
                .filter_map(|port| {
                    let range = match port {
                        PeerPort::Number(number) => number..=number,
                        PeerPort::Unknown | PeerPort::Irrelevant => PortSet::EVERY_PORT,
                    };
                    let peers = Peers::Only {
                        cidrs: AddressSet::default(),
                        sets: [query.set_name(port)].into(),
                    };
                    plan_rule(
                        *action,
                        peers,
                        Ports::one(query.port.as_ref()?.protocol, range),
                        origin,
                    )
                })
                .collect(),
        }
    }
}

pub(super) fn build(pod: &Pod, selecting: &[&CompiledPolicy], sets: &PeerSets) -> Profile {
    Profile::from_fn(|direction| {
        let mut tier = Tier {
            policies: Vec::new(),
            rules: Vec::new(),
        };
        for policy in selecting {
            let Some(templates) = &policy.templates()[direction] else {
                continue;
            };
            tier.policies.push(policy.name.clone());
            tier.rules
                .extend(templates.iter().flat_map(|template| template.rules(pod, sets)));
        }
        if tier.policies.is_empty() {
            return Filter::default();
        }
        let filter = Filter {
            tiers: vec![tier],
            otherwise: DefaultAction::Deny,
        };
        if pod.is_unreadable {
            // Its labels are unknown, so any of these rules may or may not apply to it.
            return fail_closed(&filter, |_| Some(Unenforceable::Unusable));
        }
        filter
    })
}

fn templates(
    rule: &PolicyRule,
    action: Action,
    direction: Direction,
    policy: &Arc<ObjectName>,
) -> Vec<Template> {
    let mut templates = templates_with_action(rule, action, direction, policy);
    if action == Action::Pass {
        // Passing or skipping a pod with unknown labels could allow too much, so it reaches this Deny.
        templates.extend(templates_with_action(rule, Action::Deny, direction, policy));
    }
    templates
}

fn templates_with_action(
    rule: &PolicyRule,
    action: Action,
    direction: Direction,
    policy: &Arc<ObjectName>,
) -> Vec<Template> {
    let origin = Origin {
        policy: policy.clone(),
        rule: rule.index,
    };
    let mut cidrs = AddressSet::default();
    let mut selections = BTreeSet::new();
    for peer in rule.peers.iter().flatten() {
        match peer {
            Peer::Block(addresses) => cidrs.insert_all(addresses),
            Peer::Pods(query) => _ = selections.insert(query.clone()),
        }
    }
    let queries: Vec<_> = selections
        .iter()
        .map(|pods| SetQuery::new(pods.clone(), None, None, action))
        .collect();
    let sets = queries
        .iter()
        .map(|query| query.set_name(PeerPort::Irrelevant))
        .collect();
    let peers = if rule.peers.is_some() {
        Peers::Only {
            cidrs: cidrs.clone(),
            sets,
        }
    } else {
        Peers::Any
    };

    let fixed = plan_rule(action, peers.clone(), rule.ports.clone(), &origin);
    let mut templates = Vec::from_iter(fixed.map(|rule| Template::Fixed {
        rule,
        queries: queries.clone(),
    }));
    if rule.named_ports.is_empty() {
        return templates;
    }
    if direction == Direction::Ingress {
        templates.push(Template::OwnPorts {
            action,
            names: rule.named_ports.clone(),
            peers,
            queries,
            origin,
        });
        return templates;
    }
    let mut destinations: Vec<_> = selections.into_iter().map(|pods| (pods, None)).collect();
    if rule.peers.is_none() || !cidrs.is_empty() {
        destinations.push((PodQuery::default(), rule.peers.is_some().then_some(cidrs)));
    }
    for name in &rule.named_ports {
        templates.extend(destinations.iter().map(|(pods, within)| Template::PeerPorts {
            query: SetQuery::new(pods.clone(), Some(name.clone()), within.clone(), action),
            action,
            origin: origin.clone(),
        }));
    }
    templates
}

fn own_ports(pod: &Pod, names: &[PortName]) -> Ports {
    let mut ports = Ports::NONE;
    for name in names {
        for number in pod.port_numbers(name) {
            ports.insert(name.protocol, number..=number);
        }
    }
    ports
}

/// Returns `None` for a rule with no ports, which matches nothing.
fn plan_rule(action: Action, peers: Peers, ports: Ports, origin: &Origin) -> Option<Arc<Rule>> {
    (!ports.is_empty()).then(|| {
        Arc::new(Rule {
            action,
            peers,
            ports,
            origin: origin.clone(),
        })
    })
}
