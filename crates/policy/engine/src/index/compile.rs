//! Builds a pod's profile from the policies that select it. Rules that are the same for every pod are shared.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Filter, PeerPort, Peers, Profile, Rule, Tier, TierKind};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, NetworkPolicy, Origin, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, PortSet, Ports};

use super::limits::{Selecting, Size};
use super::peers::PeerSets;
use super::set_query::SetQuery;
use crate::{Unenforceable, fail_closed};

/// A set for each selector, and for each named port of it, can be shared with other rules and outlasts an edit.
/// Past this many, the rule has one set for them all, so that it costs their sum and not their product.
pub(super) const MAX_SETS_PER_RULE: usize = 64;

#[derive(Debug)]
pub(super) struct CompiledPolicy {
    pub source: NetworkPolicy,
    name: Arc<ObjectName>,
    /// All of this policy's rules share this action.
    pub action: Action,
    pub size: Size,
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
            size: Size::of(&source),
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

    /// The queries behind the rules that `pod` gets from this policy, or that any pod may get.
    pub fn queries(&self, pod: Option<&Pod>) -> impl Iterator<Item = &Arc<SetQuery>> {
        let templates = self
            .templates()
            .iter()
            .flat_map(|(_, templates)| templates.iter().flatten());
        templates.flat_map(move |template| match template {
            Template::OwnPorts { names, .. } if pod.is_some_and(|pod| own_ports(pod, names).is_empty()) => {
                &[]
            }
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
    /// Egress named ports of one protocol, which each peer resolves.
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
                        Ports::one(query.ports.first()?.protocol, range),
                        origin,
                    )
                })
                .collect(),
        }
    }
}

pub(super) fn build(pod: &Pod, selecting: &Selecting, sets: &PeerSets) -> Profile {
    Profile::from_fn(|direction| {
        if !selecting.is_isolated[direction] {
            return Filter::default();
        }
        let mut tier = Tier {
            kind: TierKind::NetworkPolicy,
            policies: Vec::new(),
            rules: Vec::new(),
        };
        for policy in &selecting.admitted {
            let Some(templates) = &policy.templates()[direction] else {
                continue;
            };
            tier.policies.push(policy.name.clone());
            tier.rules
                .extend(templates.iter().flat_map(|template| template.rules(pod, sets)));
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
    let selections = Vec::from_iter(selections);
    let queries: Vec<_> = groups(&selections, selections.len() > MAX_SETS_PER_RULE)
        .map(|pods| SetQuery::new(pods, &[], None, action))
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
    let mut names = rule.named_ports.clone();
    names.sort();
    names.dedup();
    if direction == Direction::Ingress {
        templates.push(Template::OwnPorts {
            action,
            names,
            peers,
            queries,
            origin,
        });
        return templates;
    }
    let every_pod = [PodQuery::default()];
    let in_blocks = (rule.peers.is_none() || !cidrs.is_empty())
        .then(|| (&every_pod[..], rule.peers.is_some().then_some(&cidrs)));
    let is_merged = selections.len().max(1) * names.len() > MAX_SETS_PER_RULE;
    let selected = groups(&selections, is_merged).map(|pods| (pods, None));
    let destinations: Vec<_> = selected.chain(in_blocks).collect();
    // The sort is stable, so each protocol's names stay sorted.
    names.sort_by_key(|name| name.protocol);
    let by_protocol = names.chunk_by(|first, second| first.protocol == second.protocol);
    for names in by_protocol.flat_map(|names| groups(names, is_merged)) {
        templates.extend(destinations.iter().map(|(pods, within)| Template::PeerPorts {
            query: SetQuery::new(pods, names, *within, action),
            action,
            origin: origin.clone(),
        }));
    }
    templates
}

/// Returns the items all together, or one by one.
fn groups<T>(items: &[T], is_merged: bool) -> impl Iterator<Item = &[T]> {
    items.chunks(if is_merged { usize::MAX } else { 1 })
}

/// `names` must be sorted.
fn own_ports(pod: &Pod, names: &[PortName]) -> Ports {
    let mut ports = Ports::NONE;
    for (name, number) in pod.named_ports.iter() {
        if names.binary_search(name).is_ok() {
            ports.insert(name.protocol, *number..=*number);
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
