//! Lays out a [`ResolvedTier`] as chains, which the pods of a namespace share whatever their other policies.
//!
//! | Chain | Holds |
//! |---|---|
//! | `in_DIGEST_admin`, and its `_partN` | A tree that leads from the port to its narrowest class |
//! | `*_classN` | The lookups of one class, and then a `goto` to the wider one |
//! | `*_listed` | The rules one by one, for a packet that matches one of the tier's domain names |
//!
//! The pod's chain jumps here, and every further step is a `goto`, so a Pass is a `return`. In the twins for
//! the [reply check](super::reply_check) an Accept returns too, which can only make that check stricter.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairlead_dataplane::merge_rules;
use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, DefaultAction, Filter, Peers, Tier};
use fairlead_model::ports::Protocol;

use super::build::Builder;
use super::filter_chains::{MatchGroup, deny_chain, parent_chain, sets_of, tier_suffix};
use super::reply_check::{as_tcp_reply, reply_name};
use super::resolved::ResolvedTier;
use super::{End, Match, Rule, Set, Statement, direction_prefix};
use crate::denials::DenialCounter;
use crate::peer_sets::resolved_set_name;

const BRANCHES: usize = 8;

/// A resolved tier's first chain, and the names of all the chains and sets that it needs.
pub(super) struct TierChains {
    pub name: String,
    pub needs: BTreeSet<String>,
}

impl Builder<'_> {
    /// Returns `None` if the tier must be listed, as it is when the kernel has refused anything.
    pub(super) fn resolved_tier(
        &mut self,
        tier: &Tier,
        counter: &DenialCounter,
        families: &[Family],
    ) -> Option<TierChains> {
        if self
            .refused
            .iter()
            .any(|name| DenialCounter::of_chain(name).is_none())
        {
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
        let peer = End::of_pod(counter.direction).other();
        let lookups = self.class_lookups(&resolved, peer, families);
        let (domains, listed) = self.domain_rules(tier, peer, families);
        needs.extend(sets_of(lookups.iter().flatten().chain(&listed)));

        let digests = Vec::from_iter(resolved.classes.iter().map(|class| class.digest.to_string()));
        let listed_text = Vec::from_iter(listed.iter().map(MatchGroup::text));
        let text = format!(
            "{digests:?}{:?}{listed_text:?}{families:?}{}",
            resolved.ports,
            counter.chain()
        );
        let stem = format!("{}_{}", direction_prefix(counter.direction), Digest::of(&text));
        let mut layout = Layout {
            name: format!("{stem}{}", tier_suffix(tier.kind)),
            chains: Vec::new(),
        };
        layout.add_all(&resolved, &lookups, domains, &listed);

        let deny = deny_chain(&stem);
        let denial = self.ruleset.denial(counter, self.can_count());
        self.ruleset.add_chain(&deny, denial);
        needs.insert(deny.clone());
        for (name, rules) in layout.chains {
            let replies = rules.iter().filter_map(|rule| reply(rule, &deny)).collect();
            for (name, rules) in [(reply_name(&name), replies), (name, rules)] {
                self.ruleset.add_chain(&name, rules);
                needs.insert(name);
            }
        }
        Some(TierChains {
            name: layout.name,
            needs,
        })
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
                self.ruleset.sets.insert(name.clone(), set);
                self.ruleset.resolved.insert(name, tier.clone());
            }
        }
        Some(names)
    }

    /// Returns each class's lookups, in order. The members of a Pass set are in the Deny set too.
    fn class_lookups(&mut self, tier: &ResolvedTier, peer: End, families: &[Family]) -> Vec<Vec<MatchGroup>> {
        let mut classes = Vec::new();
        for class in &tier.classes {
            let mut groups = Vec::new();
            for action in [Action::Accept, Action::Pass, Action::Deny] {
                let families = families.iter().filter(|_| class.pod_actions.contains(&action));
                let entries = families.map(|&family| {
                    vec![Match::Address(
                        peer,
                        family,
                        resolved_set_name(class.digest, family, action),
                    )]
                });
                let entries = entries.collect();
                groups.push(MatchGroup { action, entries });
            }
            for (action, addresses) in tier.cidrs(class) {
                let mut entries = Vec::new();
                for family in Family::ALL {
                    let addresses = addresses.of_family(family);
                    if !addresses.is_empty() {
                        let set = self.cidr_set(family, addresses);
                        entries.extend(set.map(|set| vec![Match::Address(peer, family, set)]));
                    }
                }
                groups.push(MatchGroup { action, entries });
            }
            classes.push(groups);
        }
        classes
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
        let filter = Filter {
            tiers: vec![of_domains, tier.clone()],
            otherwise: DefaultAction::NoOpinion,
        };
        let tiers = merge_rules(&filter).into_iter();
        let mut tiers = tiers.map(|groups| self.listed_tier(groups, peer, families).0);
        let domains = tiers.next().into_iter().flatten().flat_map(|group| group.entries);
        (domains.collect(), tiers.next().unwrap_or_default())
    }
}

struct Layout {
    name: String,
    chains: Vec<(String, Vec<Rule>)>,
}

impl Layout {
    fn add_all(
        &mut self,
        tier: &ResolvedTier,
        lookups: &[Vec<MatchGroup>],
        domains: Vec<Vec<Match>>,
        listed: &[MatchGroup],
    ) {
        for (index, (class, groups)) in tier.classes.iter().zip(lookups).enumerate() {
            let mut rules = self.rules(groups);
            rules.extend(class.wider.map(|wider| Rule::new([], self.goto_class(wider))));
            self.chains.push((self.class_name(index), rules));
        }
        let mut first = Vec::new();
        if !domains.is_empty() {
            let name = format!("{}_listed", self.name);
            let to_list = |mut matches: Vec<Match>| {
                matches.retain(|each| *each != Match::SetLearnedLabel);
                Rule::new(matches, Statement::Goto(name.clone()))
            };
            first.extend(domains.into_iter().map(to_list));
            self.chains.push((name, self.rules(listed)));
        }
        for ports in tier.ports.chunk_by(|one, other| one.0 == other.0) {
            first.extend(self.branches(ports));
        }
        first.push(Rule::new([], self.goto_class(0)));
        self.chains.push((self.name.clone(), first));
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
                let name = format!("{}_part{}", self.name, self.chains.len());
                self.chains.push((name.clone(), part));
                Statement::Goto(name)
            };
            let matches = [
                Match::Protocol(*protocol),
                Match::PortRange(End::Destination, span),
            ];
            rules.push(Rule::new(matches, next));
        }
        rules
    }

    fn rules(&self, groups: &[MatchGroup]) -> Vec<Rule> {
        let rules = groups.iter().flat_map(|group| {
            group.rules(&match group.action {
                Action::Accept => Statement::Accept,
                Action::Deny => Statement::Goto(deny_chain(parent_chain(&self.name))),
                Action::Pass => Statement::Return,
            })
        });
        rules.collect()
    }

    fn class_name(&self, class: usize) -> String {
        format!("{}_class{class}", self.name)
    }

    fn goto_class(&self, class: usize) -> Statement {
        Statement::Goto(self.class_name(class))
    }
}

fn reply(rule: &Rule, deny_chain: &str) -> Option<Rule> {
    let statement = match &rule.statement {
        Statement::Goto(chain) if chain == deny_chain => Statement::Drop,
        Statement::Goto(chain) => Statement::Goto(reply_name(chain)),
        _ => Statement::Return,
    };
    as_tcp_reply(&Rule::new(rule.matches.clone(), statement))
}
