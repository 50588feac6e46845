//! Builds a pod's profile from the policies that select it. Rules that are the same for every pod are shared.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use fairlead_model::ObjectName;
use fairlead_model::plan::{Action, DefaultAction, Filter, Peers, Profile, Tier, TierKind};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, NetworkPolicy, Origin, Peer, PodQuery, PolicyRule};

use super::cluster_policies::CompiledClusterPolicy;
use super::limits::{Selecting, Size};
use super::peers::PeerSets;
use super::set_query::{Membership, SetQuery};
use super::template::{Template, listed_peers};
use crate::blocks_of;

/// A set for each selector, and for each named port of it, can be shared with other rules and outlasts an edit.
/// Past this many, the rule has one set for them all, so that it costs their sum and not their product.
pub(super) const MAX_SETS_PER_RULE: usize = 64;

/// The policies of both kinds that select a pod.
#[derive(Debug)]
pub(super) struct PodPolicies {
    /// In order of evaluation. They are apart from the namespace's policies, so its limits never refuse one.
    pub cluster: Vec<Arc<CompiledClusterPolicy>>,
    pub namespaced: Selecting,
}

/// Each policy of a tier, with its rules for one direction.
type TierTemplates<'a> = Vec<(&'a Arc<ObjectName>, &'a [Template])>;

impl PodPolicies {
    pub fn has_ingress_named_ports(&self) -> bool {
        let mut cluster_rules = self
            .cluster
            .iter()
            .flat_map(|policy| &policy.source.rules.ingress);
        (self.namespaced.admitted.iter()).any(|policy| policy.size.has_ingress_named_ports)
            || cluster_rules.any(|rule| !rule.named_ports.is_empty())
    }

    /// Returns the queries behind the pod's rules.
    pub fn queries(&self, pod: &Pod) -> Vec<Arc<SetQuery>> {
        (Direction::BOTH.into_iter())
            .flat_map(|direction| self.tiers(pod, direction))
            .flat_map(|(_, policies)| policies)
            .flat_map(|(_, templates)| templates)
            .flat_map(|template| template.queries(Some(pod)))
            .cloned()
            .collect()
    }

    pub fn build(&self, pod: &Pod, sets: &PeerSets) -> Profile {
        let tier = |(kind, policies): (TierKind, TierTemplates<'_>)| Tier {
            kind,
            policies: policies.iter().map(|(name, _)| Arc::clone(name)).collect(),
            rules: (policies.iter().flat_map(|(_, templates)| *templates))
                .flat_map(|template| template.rules(pod, sets))
                .collect(),
        };
        Profile::from_fn(|direction| Filter {
            tiers: self.tiers(pod, direction).map(tier).collect(),
            otherwise: if self.namespaced.is_isolated[direction] {
                DefaultAction::Deny
            } else {
                DefaultAction::NoOpinion
            },
        })
    }

    /// Returns the tiers that the pod's traffic can reach, in order.
    fn tiers(&self, pod: &Pod, direction: Direction) -> impl Iterator<Item = (TierKind, TierTemplates<'_>)> {
        let cluster_tier = |kind| {
            let policies: Vec<_> = (self.cluster.iter())
                .filter(|policy| TierKind::from(policy.source.tier) == kind)
                .map(|policy| (&policy.name, &policy.templates()[direction][..]))
                .filter(|(_, templates)| !templates.is_empty())
                .collect();
            (!policies.is_empty()).then_some((kind, policies))
        };
        let last = if self.namespaced.is_isolated[direction] {
            let policies = self.namespaced.admitted.iter().filter_map(|policy| {
                let templates = policy.templates()[direction].as_deref()?;
                // The labels of an unreadable pod are unknown, so none of these rules is sure to apply to it.
                Some((&policy.name, if pod.is_unreadable { &[] } else { templates }))
            });
            Some((TierKind::NetworkPolicy, policies.collect()))
        } else {
            cluster_tier(TierKind::Baseline)
        };
        cluster_tier(TierKind::Admin).into_iter().chain(last)
    }
}

#[derive(Debug)]
pub(super) struct CompiledPolicy {
    pub source: NetworkPolicy,
    name: Arc<ObjectName>,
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
        Self {
            name: Arc::new(source.name.clone()),
            size: Size::of(&source),
            source,
            templates: OnceLock::new(),
        }
    }
}

impl CompiledPolicy {
    fn templates(&self) -> &ByDirection<Option<Box<[Template]>>> {
        self.templates.get_or_init(|| {
            ByDirection::from_fn(|direction| {
                let rules = self.source.rules[direction].as_ref()?.iter();
                Some(
                    rules
                        .flat_map(|rule| templates(rule, direction, &self.name))
                        .collect(),
                )
            })
        })
    }

    /// Returns the queries behind the rules that any pod may get from this policy.
    pub fn queries(&self) -> impl Iterator<Item = &Arc<SetQuery>> {
        (self.templates().iter())
            .flat_map(|(_, templates)| templates.iter().flatten())
            .flat_map(|template| template.queries(None))
    }
}

fn templates(rule: &PolicyRule, direction: Direction, policy: &Arc<ObjectName>) -> Vec<Template> {
    let action = Action::Accept;
    let origin = Origin {
        policy: policy.clone(),
        rule: rule.index,
    };
    let cidrs = blocks_of(rule);
    let selections = rule.peers.iter().flatten().filter_map(|peer| match peer {
        Peer::Pods(query) => Some(query.clone()),
        Peer::Block(_) => None,
    });
    let selections = Vec::from_iter(BTreeSet::from_iter(selections));
    let queries: Vec<_> = groups(&selections, selections.len() > MAX_SETS_PER_RULE)
        .map(|pods| SetQuery::of_pods(pods, &[], None, Membership::Certain))
        .collect();
    let peers = match rule.peers {
        Some(_) => listed_peers(cidrs.clone(), &queries),
        None => Peers::Any,
    };

    let fixed = Template::fixed(action, peers.clone(), &queries, rule.ports.clone(), &origin);
    let mut templates = Vec::from_iter(fixed);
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
            query: SetQuery::of_pods(pods, names, *within, Membership::Certain),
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
