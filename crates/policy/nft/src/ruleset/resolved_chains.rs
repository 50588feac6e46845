//! Lays out a [`ResolvedTier`] as the chains of a [long tier](super::long_tiers).
//!
//! | Chain | Holds |
//! |---|---|
//! | The first | A tree that leads from the port to its narrowest class |
//! | `*_classN` | The lookups of one class, and then a `goto` to the wider one |
//! | `*_partN` | A branch of the tree, or the lookups that tell the action for a peer that a class has |
//! | `*_listed` | The rules one by one, for a packet that matches one of the tier's domain names |
//!
//! Every step is a `goto`, so that a `return` leaves the tier.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairlead_dataplane::merge_tier;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::plan::{Action, Peers, Tier};
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;

use super::build::Builder;
use super::filter_chains::{MatchGroup, sets_of};
use super::flow_chains::is_for_reporting;
use super::long_tiers::{LongTier, TierChains};
use super::resolved::{PortClass, ResolvedTier};
use super::{End, Match, Rule, Set, Statement};
use crate::peer_sets::resolved_set_name;

const BRANCHES: usize = 8;

/// A class's lookups among its pods, or among its CIDRs. If there are several actions, the Deny's sets have the
/// others' addresses too, so that any other peer takes one lookup.
type Lookups = BTreeMap<Action, MatchGroup>;

impl Builder<'_> {
    /// Returns `None` if the tier must be listed, as it is when the kernel has refused anything.
    pub(super) fn resolved_tier(
        &mut self,
        tier: &Tier,
        direction: Direction,
        families: &[Family],
    ) -> Option<LongTier> {
        if !self.refused.iter().all(|name| is_for_reporting(name)) {
            return None;
        }
        let resolved = Arc::new(ResolvedTier::of(tier)?);
        let mut needs = self.add_resolved_sets(&resolved, families)?;
        // A restart finds each selector's members in its own set, which no packet meets.
        for rule in &tier.rules {
            for name in rule.peers.sets() {
                needs.extend(
                    families
                        .iter()
                        .filter_map(|family| self.peer_set(name, *family, rule.action)),
                );
            }
        }
        let peer = End::of_pod(direction).other();
        let (domains, listed) = self.domain_rules(tier, peer, families);
        needs.extend(sets_of(listed.iter()));

        let digests = Vec::from_iter(resolved.classes.iter().map(|class| class.digest.to_string()));
        let listed_text = Vec::from_iter(listed.iter().map(MatchGroup::text));
        let text = format!("{digests:?}{:?}{listed_text:?}{families:?}", resolved.ports);
        let mut chains = TierChains::new(direction, tier.kind, &text);
        for (index, class) in resolved.classes.iter().enumerate() {
            let cidrs = self.cidr_lookups(resolved.cidrs(class), peer);
            needs.extend(sets_of(cidrs.values()));
            let mut rules = chains.lookup_rules(pod_lookups(class, peer, families));
            rules.extend(chains.lookup_rules(cidrs));
            rules.extend(class.wider.map(|wider| Rule::new([], chains.goto_class(wider))));
            chains.add(chains.class_name(index), rules);
        }
        chains.add_first(&resolved, domains, &listed);
        Some(chains.finish(&mut self.ruleset, needs))
    }

    /// Adds the tier's sets of pods that are not installed, and returns the names of all.
    fn add_resolved_sets(
        &mut self,
        tier: &Arc<ResolvedTier>,
        families: &[Family],
    ) -> Option<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        let mut missing = Vec::new();
        for &family in families {
            for name in tier.set_names(family) {
                if !self.installed.has(&name) && !self.ruleset.sets.contains_key(&name) {
                    missing.push((family, name.clone()));
                }
                names.insert(name);
            }
        }
        if !missing.is_empty() {
            let mut members = tier.members(|name| self.retained.members(self.plan, name).collect())?;
            for (family, name) in missing {
                let set = Set::Peers(family, members.remove(&name).unwrap_or_default());
                self.ruleset.sets.insert(name, set);
            }
        }
        // Installed sets pass to this version too, since a change of peers evaluates every version that has one.
        let sets = names.iter().map(|name| (name.clone(), tier.clone()));
        self.ruleset.resolved.extend(sets);
        Some(names)
    }

    fn cidr_lookups(&mut self, mut cidrs: BTreeMap<Action, AddressSet>, peer: End) -> Lookups {
        if cidrs.len() > 1 {
            let mut all = AddressSet::default();
            for addresses in cidrs.values() {
                all.insert_all(addresses);
            }
            cidrs.insert(Action::Deny, all);
        }
        let mut lookups = Lookups::new();
        for (action, addresses) in cidrs {
            let mut entries = Vec::new();
            for family in Family::ALL {
                let addresses = addresses.of_family(family);
                if !addresses.is_empty() {
                    let set = self.cidr_set(family, addresses);
                    entries.extend(set.map(|set| vec![Match::Address(peer, family, set)]));
                }
            }
            lookups.insert(action, MatchGroup { action, entries });
        }
        lookups
    }

    /// Only the kernel knows a domain name's addresses, so their rules cannot be resolved. Returns the matches
    /// of those rules, and the whole tier as a list.
    fn domain_rules(
        &mut self,
        tier: &Tier,
        peer: End,
        families: &[Family],
    ) -> (Vec<Vec<Match>>, Vec<MatchGroup>) {
        let mut of_domains = tier.clone();
        of_domains
            .rules
            .retain(|rule| matches!(rule.peers, Peers::Domains(_)));
        if of_domains.rules.is_empty() {
            return Default::default();
        }
        let (domains, _) = self.listed_tier(merge_tier(&of_domains), peer, families);
        let (listed, _) = self.listed_tier(merge_tier(tier), peer, families);
        let domains = domains.into_iter().flat_map(|group| group.entries);
        (domains.collect(), listed)
    }
}

fn pod_lookups(class: &PortClass, peer: End, families: &[Family]) -> Lookups {
    let group = |&action| {
        let set = |family| resolved_set_name(class.digest, family, action);
        let entry = |&family| vec![Match::Address(peer, family, set(family))];
        let entries = families.iter().map(entry).collect();
        (action, MatchGroup { action, entries })
    };
    class.pod_actions.iter().map(group).collect()
}

impl TierChains {
    fn lookup_rules(&mut self, mut lookups: Lookups) -> Vec<Rule> {
        let all = lookups.remove(&Action::Deny);
        let mut others = self.rules(&Vec::from_iter(lookups.into_values()));
        let Some(all) = all else {
            return others;
        };
        let deny = self.statement(Action::Deny);
        if others.is_empty() {
            return all.rules(&deny);
        }
        others.push(Rule::new([], deny));
        all.rules(&self.add_part(others))
    }

    fn add_first(&mut self, tier: &ResolvedTier, domains: Vec<Vec<Match>>, listed: &[MatchGroup]) {
        let mut first = Vec::new();
        if !domains.is_empty() {
            let name = format!("{}_listed", self.name);
            let to_list = |mut matches: Vec<Match>| {
                matches.retain(|each| *each != Match::SetLearnedLabel);
                Rule::new(matches, Statement::Goto(name.clone()))
            };
            first.extend(domains.into_iter().map(to_list));
            self.add(name, self.rules(listed));
        }
        for ports in tier.ports.chunk_by(|one, other| one.0 == other.0) {
            first.extend(self.branches(ports));
        }
        first.push(Rule::new([], self.goto_class(0)));
        self.add(self.name.clone(), first);
    }

    /// Returns the rules that lead to the classes of these ports, which share a protocol.
    fn branches(&mut self, ports: &[(Protocol, RangeInclusive<u16>, usize)]) -> Vec<Rule> {
        let mut rules = Vec::new();
        for group in ports.chunks(ports.len().div_ceil(BRANCHES)) {
            let (protocol, first, class) = &group[0];
            let span = *first.start()..=*group[group.len() - 1].1.end();
            let next = if group.len() == 1 {
                self.goto_class(*class)
            } else {
                let mut part = self.branches(group);
                part.push(Rule::new([], self.goto_class(0)));
                self.add_part(part)
            };
            let matches = [
                Match::Protocol(*protocol),
                Match::PortRange(End::Destination, span),
            ];
            rules.push(Rule::new(matches, next));
        }
        rules
    }

    fn class_name(&self, class: usize) -> String {
        format!("{}_class{class}", self.name)
    }

    fn goto_class(&self, class: usize) -> Statement {
        Statement::Goto(self.class_name(class))
    }
}
