//! Gives a long cluster tier chains of its own, which all its pods share whatever their namespace and other
//! policies.
//!
//! | Chain | Holds |
//! |---|---|
//! | `in_DIGEST_admin`, `*_baseline` | The tier's [resolved form](super::resolved_chains), or else its rules in order |
//! | `*_deny` | The tagging of a denied packet |
//!
//! The pod's chain jumps here, and a Pass returns to it. A Deny returns too, with a tag in the packet's priority,
//! because only the pod's chain knows the namespace that counts the denial, and whether it is audited.
//!
//! In the twins for the [reply check](super::reply_check) a Deny drops. An Accept returns like a Pass, which can
//! only make that check stricter.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_dataplane::merge_tier;
use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, Tier, TierKind};
use fairlead_model::policy::Direction;

use super::build::Builder;
use super::filter_chains::{MatchGroup, deny_chain, parent_chain, sets_of, tier_suffix};
use super::link_chains::denied_tag;
use super::reply_check::{as_tcp_reply, reply_name};
use super::{End, LinkKey, Match, Rule, Ruleset, Statement, direction_prefix};

/// A tier with no more peers than this, over all its rules, is cheap enough to list in each pod's chain.
const MAX_INLINE_PEERS: usize = 48;

pub(super) type LongTiers = BTreeMap<(Direction, Vec<Family>, Tier), Arc<LongTier>>;

pub(super) struct LongTier {
    /// This is the name of its first chain.
    pub name: String,
    /// The kernel has refused nothing that the tier needs.
    pub is_complete: bool,
    /// These are the names of all its chains and sets.
    pub needs: Vec<Arc<str>>,
}

/// Matches a packet that a long tier has denied.
pub(super) fn is_denied(direction: Direction) -> Match {
    Match::Link(LinkKey::Tag, denied_tag(direction))
}

impl Builder<'_> {
    /// Adds the tier's chains if they are new. Returns `None` unless it is a long cluster tier.
    pub(super) fn long_tier(
        &mut self,
        tier: &Tier,
        direction: Direction,
        families: &[Family],
    ) -> Option<Arc<LongTier>> {
        let peers = tier.rules.iter().map(|rule| rule.peers.sets().count().max(1));
        if tier.kind == TierKind::NetworkPolicy || peers.sum::<usize>() <= MAX_INLINE_PEERS {
            return None;
        }
        let key = (direction, families.to_vec(), tier.clone());
        if !self.long_tiers.contains_key(&key) {
            let resolved = self.resolved_tier(tier, direction, families);
            let built = resolved.unwrap_or_else(|| self.long_list(tier, direction, families));
            self.long_tiers.insert(key.clone(), Arc::new(built));
        }
        self.long_tiers.get(&key).cloned()
    }

    fn long_list(&mut self, tier: &Tier, direction: Direction, families: &[Family]) -> LongTier {
        let peer = End::of_pod(direction).other();
        let (mut groups, mut is_complete) = self.listed_tier(merge_tier(tier), peer, families);
        let text: String = groups.iter().map(MatchGroup::text).collect();
        let mut chains = TierChains::new(direction, tier.kind, &text);
        let name = chains.name.clone();
        let is_refused = |refused: &String| parent_chain(refused) == parent_chain(&name);
        if self.refused.iter().any(is_refused) {
            (groups, is_complete) = (vec![MatchGroup::deny_all()], false);
        }

        let mut divided = Vec::new();
        let mut parts = Vec::new();
        for group in &groups {
            let rules = group.rules(&chains.statement(group.action));
            let earlier_parts = parts.len();
            // A return from a part would not leave the tier.
            divided.extend(match group.action {
                Action::Pass => rules,
                Action::Accept | Action::Deny => self.ruleset.divide_by_port(&name, rules, &mut parts),
            });
            if group.action == Action::Deny && parts.len() > earlier_parts {
                divided.push(Rule::new([is_denied(direction)], chains.statement(Action::Deny)));
            }
        }
        chains.add(name.clone(), chains.rules(&groups));
        let mut needs = sets_of(groups.iter());
        needs.extend(parts);
        let tier = chains.finish(&mut self.ruleset, needs);
        // Only the twin stays undivided.
        self.ruleset.add_chain(&name, divided);
        LongTier { is_complete, ..tier }
    }
}

/// A long tier's chains, before they get their twins.
pub(super) struct TierChains {
    pub name: String,
    direction: Direction,
    chains: Vec<(String, Vec<Rule>)>,
}

impl TierChains {
    /// `text` must differ whenever the chains' content does.
    pub fn new(direction: Direction, kind: TierKind, text: &str) -> Self {
        let digest = Digest::of(&format!("{kind:?} {text}"));
        Self {
            name: format!("{}_{digest}{}", direction_prefix(direction), tier_suffix(kind)),
            direction,
            chains: Vec::new(),
        }
    }

    pub fn add(&mut self, name: String, rules: Vec<Rule>) {
        self.chains.push((name, rules));
    }

    /// Adds a chain under a new name, and returns the way there.
    pub fn add_part(&mut self, rules: Vec<Rule>) -> Statement {
        let name = format!("{}_part{}", self.name, self.chains.len());
        self.add(name.clone(), rules);
        Statement::Goto(name)
    }

    pub fn rules(&self, groups: &[MatchGroup]) -> Vec<Rule> {
        let rules = |group: &MatchGroup| group.rules(&self.statement(group.action));
        groups.iter().flat_map(rules).collect()
    }

    pub fn statement(&self, action: Action) -> Statement {
        match action {
            Action::Accept => Statement::Accept,
            Action::Deny => Statement::Goto(deny_chain(parent_chain(&self.name))),
            Action::Pass => Statement::Return,
        }
    }

    /// Adds the chains and their twins to the ruleset. `needs` names all else that they need.
    pub fn finish(self, ruleset: &mut Ruleset, mut needs: BTreeSet<String>) -> LongTier {
        let deny = deny_chain(parent_chain(&self.name));
        for (name, rules) in self.chains {
            let replies = rules.iter().filter_map(|rule| reply(rule, &deny)).collect();
            for (name, rules) in [(reply_name(&name), replies), (name, rules)] {
                ruleset.add_chain(&name, rules);
                needs.insert(name);
            }
        }
        let tag = Rule::new([], Statement::SetTag(denied_tag(self.direction)));
        ruleset.add_chain(&deny, vec![tag]);
        needs.insert(deny);
        LongTier {
            name: self.name,
            is_complete: true,
            needs: needs.into_iter().map(Into::into).collect(),
        }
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
