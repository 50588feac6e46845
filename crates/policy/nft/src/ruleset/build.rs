//! Turns a plan into a ruleset: the sets that its rules need, and the matches that use them.
//!
//! Chains and fixed sets are named by their content, so pods with the same rules share a chain, and a
//! restart arrives at the same names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_dataplane::{RetainedPeers, RuleGroup, Service, merge_tier};
use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::digest::Digest;
use fairlead_model::domain::DomainPattern;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{
    Action, DefaultAction, Endpoint, Filter, NodeLocalDns, NodePlan, PeerSetName, TierKind,
};
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Ports;

use super::filter_chains::{FilterRules, MatchGroup, parent_chain};
use super::flow_chains::Reporting;
use super::long_tiers::LongTiers;
use super::pod_chains::{PodChain, PodEntry};
use super::text::interval;
use super::{End, Match, Ruleset, Set, ip_version};
use crate::denials::DenialCounter;
use crate::dns::learned_set_name;
use crate::peer_sets::{peer_families, peer_set_name};
use crate::state::TableState;

impl Ruleset {
    pub fn of(plan: &NodePlan, allow_to_node: &Ports) -> Self {
        Self::build(plan, allow_to_node, &RetainedPeers::default(), &BTreeSet::new())
    }

    /// Builds a ruleset without the sets and chains that the kernel has `refused`. It allows nothing that
    /// the full ruleset denies.
    pub(crate) fn build(
        plan: &NodePlan,
        allow_to_node: &Ports,
        retained: &RetainedPeers,
        refused: &BTreeSet<String>,
    ) -> Self {
        let builder = Builder {
            ruleset: Self::default(),
            long_tiers: LongTiers::new(),
            plan,
            allow_to_node,
            retained,
            refused,
            installed: &TableState::default(),
        };
        builder.finish(plan.endpoints.iter())
    }

    /// Builds the ruleset of a node that has only these `pods`, without the peer sets that are `installed`.
    pub(crate) fn of_pods(
        pods: &BTreeSet<Uid>,
        plan: &NodePlan,
        allow_to_node: &Ports,
        installed: &TableState,
    ) -> Self {
        let builder = Builder {
            ruleset: Self::default(),
            long_tiers: LongTiers::new(),
            plan,
            allow_to_node,
            retained: &RetainedPeers::default(),
            refused: &BTreeSet::new(),
            installed,
        };
        builder.finish(pods.iter().filter_map(|uid| plan.endpoints.get_key_value(uid)))
    }
}

pub(super) struct Builder<'a> {
    pub ruleset: Ruleset,
    pub long_tiers: LongTiers,
    pub plan: &'a NodePlan,
    pub allow_to_node: &'a Ports,
    pub retained: &'a RetainedPeers,
    pub refused: &'a BTreeSet<String>,
    pub installed: &'a TableState,
}

impl<'a> Builder<'a> {
    fn finish(mut self, pods: impl Iterator<Item = (&'a Uid, &'a Endpoint)>) -> Ruleset {
        // The mode `off` is the emergency switch, so it leaves not even a hook.
        if self.plan.modes.of_node() == Mode::Off {
            return self.ruleset;
        }
        let can_count = Reporting::without(self.refused).can_count();
        let mut built = BTreeMap::new();
        for (uid, pod) in pods {
            let mode = self.plan.mode_of(pod);
            let families = peer_families(self.plan, pod);
            let chains = ByDirection::from_fn(|direction| {
                let filter = &pod.profile[direction];
                if !filter.can_deny() {
                    return None;
                }
                let counter = DenialCounter {
                    namespace: pod.pod.namespace.to_string(),
                    direction,
                    mode,
                    is_spoofed: false,
                };
                let dns = (direction == Direction::Egress).then_some(&pod.node_local_dns);
                let chain: &Arc<PodChain> =
                    built
                        .entry((counter, filter, dns, families))
                        .or_insert_with_key(|(counter, ..)| {
                            Arc::new(self.pod_chain(counter, filter, dns, families))
                        });
                self.comment(&chain.name, pod.pod.to_string());
                if !chain.is_complete {
                    self.ruleset.incomplete.insert(uid.clone());
                }
                Some(chain.clone())
            });
            let namespace = &*pod.pod.namespace;
            let is_checked = !pod.links.is_empty() && self.plan.modes.checks_sources(namespace);
            let source_check = is_checked.then(|| {
                let counter = DenialCounter::of_spoofing(namespace, mode);
                Arc::new(self.ruleset.add_source_check(&counter, can_count))
            });
            let entry = PodEntry {
                addresses: pod.addresses.iter().copied().collect(),
                links: pod.links.iter().copied().collect(),
                source_check,
                is_audited: mode == Mode::Audit,
                chains,
            };
            self.ruleset.pods.0.insert(uid.clone(), entry);
        }
        self.ruleset.add_base_chains();
        self.ruleset
    }

    fn pod_chain(
        &mut self,
        counter: &DenialCounter,
        filter: &Filter,
        dns: Option<&NodeLocalDns>,
        families: &[Family],
    ) -> PodChain {
        // The kernel refuses sets, which merged rules share, so refusals are dealt with after merging.
        let filter = self.retained.degrade(self.plan, filter, |_| false);
        let peer = End::of_pod(counter.direction).other();
        let mut rules = FilterRules::new(filter.otherwise);
        let link_local = self.link_local_denials(&filter, counter.direction);
        let mut is_complete = link_local.is_some();
        let mut needs = BTreeSet::new();
        rules.push(link_local.unwrap_or_else(|| vec![MatchGroup::deny_all()]));
        let mut exemptions = vec![self.exemptions(&filter, counter.direction)];
        if let Some(access) = dns {
            let accepted = self.node_local_dns_by_admin(access, &filter);
            is_complete &= accepted.is_some();
            rules.push(Vec::from_iter(accepted));
            exemptions.push(self.node_local_dns(&access.ports));
        }
        for tier in &filter.tiers {
            if tier.kind != TierKind::Admin {
                rules.push(std::mem::take(&mut exemptions));
            }
            if let Some(long) = self.long_tier(tier, counter.direction, families) {
                rules.push_long_tier(tier.kind, counter.direction, long.name.clone());
                is_complete &= long.is_complete;
                needs.extend(long.needs.iter().cloned());
            } else {
                let (groups, has_all) = self.listed_tier(merge_tier(tier), peer, families);
                is_complete &= has_all;
                rules.push_tier(tier.kind, groups);
            }
        }
        rules.push(exemptions);

        let name = rules.chain_name(counter);
        if self.refused.iter().any(|refused| parent_chain(refused) == name) {
            rules = FilterRules::new(DefaultAction::Deny);
            if filter.tiers.iter().all(|tier| tier.kind != TierKind::Admin) {
                rules.push(vec![self.exemptions(&filter, counter.direction)]);
            }
            is_complete = false;
        }
        let reporting = Reporting::without(self.refused);
        let chains = rules.add_chains(&mut self.ruleset, &name, counter, reporting);
        needs.extend(chains.into_iter().chain(rules.sets()).map(Arc::from));
        PodChain {
            name,
            is_complete,
            needs: needs.into_iter().collect(),
        }
    }

    /// Returns a tier's rules in their order, and whether the kernel has refused none of their sets.
    pub fn listed_tier(
        &mut self,
        tier: Vec<RuleGroup>,
        peer: End,
        families: &[Family],
    ) -> (Vec<MatchGroup>, bool) {
        let mut groups = Vec::new();
        let mut is_complete = true;
        for group in tier.into_iter().flat_map(with_deny_behind_pass) {
            let entries = self.group_matches(&group, peer, families);
            let lacks_a_set = entries.contains(&None);
            is_complete &= !lacks_a_set;
            // Leaving out an Accept only closes traffic, but leaving out a Deny or a Pass can open it.
            groups.push(if lacks_a_set && group.action != Action::Accept {
                MatchGroup::deny_all()
            } else {
                MatchGroup {
                    action: group.action,
                    entries: entries.into_iter().flatten().collect(),
                }
            });
        }
        (groups, is_complete)
    }

    /// Returns the matches of each nftables rule. An entry is `None` if the kernel refused a set that it needs.
    fn group_matches(
        &mut self,
        group: &RuleGroup,
        peer: End,
        families: &[Family],
    ) -> Vec<Option<Vec<Match>>> {
        let mut entries: Vec<_> = group
            .any_peer
            .iter()
            .map(|service| self.matches(None, service))
            .collect();
        for family in Family::ALL {
            let mut push = |builder: &mut Self, set: Option<String>, service: &Service| {
                entries.push(
                    set.and_then(|set| builder.matches(Some(Match::Address(peer, family, set)), service)),
                );
            };
            for (service, addresses) in &group.cidrs {
                let addresses = addresses.of_family(family);
                if !addresses.is_empty() {
                    let set = self.cidr_set(family, addresses);
                    push(self, set, service);
                }
            }
            for (name, service) in group.peer_sets.iter().filter(|_| families.contains(&family)) {
                let set = self.peer_set(name, family, group.action);
                push(self, set, service);
            }
            for (pattern, service) in group.domains.iter().filter(|_| families.contains(&family)) {
                entries.push(self.domain_matches(pattern, family, service));
            }
        }
        entries
    }

    fn domain_matches(
        &mut self,
        pattern: &DomainPattern,
        family: Family,
        service: &Service,
    ) -> Option<Vec<Match>> {
        let set = self.set(learned_set_name(pattern, family), |_| Set::Learned(family))?;
        self.comment(&set, pattern.to_string());
        let mut matches = self.matches(Some(Match::Learned(End::Destination, family, set)), service)?;
        matches.push(Match::SetLearnedLabel);
        Some(matches)
    }

    pub fn cidr_set(&mut self, family: Family, addresses: AddressSet) -> Option<String> {
        let intervals: Vec<_> = addresses.ranges().map(interval).collect();
        let name = format!("cidrs{}_{}", ip_version(family), Digest::of(&intervals.join(",")));
        self.set(name, |_| Set::Cidrs(family, addresses))
    }

    pub fn peer_set(&mut self, name: &PeerSetName, family: Family, action: Action) -> Option<String> {
        let set = peer_set_name(name, family, action);
        if self.installed.sets.contains_key(&set) {
            return Some(set);
        }
        let set = self.set(set, |builder| {
            let members = builder.retained.members(builder.plan, name);
            Set::Peers(
                family,
                members.filter(|address| Family::of(*address) == family).collect(),
            )
        })?;
        self.comment(&set, name.selector.to_string());
        Some(set)
    }

    /// Returns `None` if the kernel refused the set of these ports.
    pub fn matches(&mut self, peers: Option<Match>, service: &Service) -> Option<Vec<Match>> {
        let mut matches = Vec::from_iter(peers);
        if let Some((protocol, ports)) = service {
            matches.push(Match::Protocol(*protocol));
            match &ports.ranges().collect::<Vec<_>>()[..] {
                _ if ports.is_all() => {}
                [range] => matches.push(Match::PortRange(End::Destination, range.clone())),
                _ => {
                    let name = format!("ports_{}", Digest::of(&ports.to_string()));
                    let set = self.set(name, |_| Set::Ports(ports.clone()))?;
                    matches.push(Match::PortSet(End::Destination, set));
                }
            }
        }
        Some(matches)
    }

    /// Adds the set if it is new, and returns its name unless the kernel refused it.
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

    fn comment(&mut self, object: &str, comment: String) {
        self.ruleset
            .comments
            .entry(object.into())
            .or_default()
            .insert(comment);
    }
}

/// The pods that a Pass selects are in a Deny set behind it too; see [`crate::peer_sets`].
fn with_deny_behind_pass(group: RuleGroup) -> impl Iterator<Item = RuleGroup> {
    let deny = (group.action == Action::Pass && !group.peer_sets.is_empty()).then(|| RuleGroup {
        action: Action::Deny,
        any_peer: BTreeSet::new(),
        cidrs: BTreeMap::new(),
        ..group.clone()
    });
    [group].into_iter().chain(deny)
}
