//! Lays out one direction of a pod's ordered rules as chains.
//!
//! | Chain | Holds |
//! |---|---|
//! | `in_DIGEST`, `out_DIGEST` | The tiers in order, up to the first that has a Pass rule |
//! | `*_stageN` | The tiers after the Nth such tier. A Pass is a `goto` to the next stage |
//! | `*_deny` | What a Deny rule does: it counts, logs and drops. In an audit it accepts |
//! | `*_partN` | A piece of a long run of Accept or of Deny rules; see [`super::port_tree`] |
//! | `*_reply` | A stage's rules with source and destination swapped; see [`super::reply_check`] |
//!
//! The last stage ends with the filter's default, so these chains always give a verdict. An `accept` ends
//! only our own base chain, which makes it the right verdict for "no opinion" too.

use std::collections::BTreeSet;

use fairlead_model::digest::Digest;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, DefaultAction};

use super::reply_check::{as_tcp_reply, reply_name};
use super::{Match, Rule, Ruleset, Statement, direction_prefix};
use crate::denials::DenialCounter;

/// Returns the pod's chain to which this chain belongs. Any other name is returned as it is.
pub(crate) fn parent_chain(name: &str) -> &str {
    let is_of_a_pod = name.starts_with("in_") || name.starts_with("out_");
    match name.match_indices('_').nth(1) {
        Some((end, _)) if is_of_a_pod => &name[..end],
        _ => name,
    }
}

/// Neighbouring rules that share an action, and so may be written in any order.
pub(super) struct MatchGroup {
    pub action: Action,
    /// Each entry is the matches of one nftables rule.
    pub entries: Vec<Vec<Match>>,
}

impl MatchGroup {
    pub fn deny_all() -> Self {
        Self {
            action: Action::Deny,
            entries: vec![Vec::new()],
        }
    }

    fn rules(&self, statement: &Statement) -> Vec<Rule> {
        self.entries
            .iter()
            .map(|matches| Rule::new(matches.clone(), statement.clone()))
            .collect()
    }
}

/// A filter whose peers and ports have become nftables matches.
pub(super) struct FilterRules {
    /// There is always a last stage, and it has no Pass rule.
    stages: Vec<Vec<MatchGroup>>,
    otherwise: DefaultAction,
}

impl FilterRules {
    pub fn new(otherwise: DefaultAction) -> Self {
        Self {
            stages: vec![Vec::new()],
            otherwise,
        }
    }

    pub fn deny_all() -> Self {
        Self::new(DefaultAction::Deny)
    }

    pub fn push_tier(&mut self, groups: Vec<MatchGroup>) {
        let has_pass = groups.iter().any(|group| group.action == Action::Pass);
        if let Some(stage) = self.stages.last_mut() {
            stage.extend(groups);
        }
        if has_pass {
            self.stages.push(Vec::new());
        }
    }

    /// The digest covers all that decides the chains' content. Changing it renames installed chains.
    pub fn chain_name(&self, counter: &DenialCounter) -> String {
        let mut text = String::new();
        for (index, stage) in self.stages.iter().enumerate() {
            if index > 0 {
                text += "next stage;";
            }
            for group in stage {
                let statement = match group.action {
                    Action::Accept => Statement::Accept,
                    Action::Deny => Statement::Drop,
                    Action::Pass => Statement::Return,
                };
                text.extend(group.rules(&statement).iter().map(|rule| format!("{rule};")));
            }
        }
        if self.otherwise == DefaultAction::NoOpinion {
            text += "no opinion;";
        }
        text += &counter.chain();
        format!("{}_{}", direction_prefix(counter.direction), Digest::of(&text))
    }

    /// Returns the names of the sets that the rules use.
    pub fn sets(&self) -> BTreeSet<String> {
        let matches = self
            .stages
            .iter()
            .flatten()
            .flat_map(|group| &group.entries)
            .flatten();
        let sets = matches.filter_map(|condition| match condition {
            Match::Address(.., set)
            | Match::NotAddress(.., set)
            | Match::Learned(.., set)
            | Match::PortSet(_, set) => Some(set.clone()),
            _ => None,
        });
        sets.collect()
    }

    /// Adds the chain `name` and all that it leads to, and returns their names.
    pub fn add_chains(
        &self,
        ruleset: &mut Ruleset,
        name: &str,
        counter: &DenialCounter,
        can_count: bool,
    ) -> Vec<String> {
        let is_audit = counter.mode == Mode::Audit;
        let mut chains = Vec::new();
        let denial = ruleset.denial(counter, can_count);
        let reply_denial = if is_audit {
            Statement::Return
        } else {
            Statement::Drop
        };
        let deny_chain = format!("{name}_deny");
        if self
            .stages
            .iter()
            .flatten()
            .any(|group| group.action == Action::Deny)
        {
            chains.push((deny_chain.clone(), denial.clone()));
        }

        let mut parts = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            let next = stage_name(name, index + 1);
            let pass = Statement::Goto(next.clone());
            let reply_pass = Statement::Goto(reply_name(&next));
            let mut rules = Vec::new();
            let mut replies = Vec::new();
            for group in stage {
                let (statement, reply_statement) = match group.action {
                    Action::Accept => (&Statement::Accept, &Statement::Return),
                    Action::Deny => (&Statement::Goto(deny_chain.clone()), &reply_denial),
                    Action::Pass => (&pass, &reply_pass),
                };
                replies.extend(group.rules(reply_statement).iter().filter_map(as_tcp_reply));
                // The kernel allows 16 levels of chains, and a part would put every later stage deeper.
                rules.extend(match group.action {
                    Action::Pass => group.rules(statement),
                    Action::Accept | Action::Deny => {
                        ruleset.divide_by_port(name, group.rules(statement), &mut parts)
                    }
                });
            }
            if index + 1 < self.stages.len() {
                rules.push(Rule::new([], pass));
                replies.push(Rule::new([], reply_pass));
            } else if self.otherwise == DefaultAction::Deny {
                rules.extend(denial.clone());
                replies.push(Rule::new([], reply_denial.clone()));
            } else {
                rules.push(Rule::new([], Statement::Accept));
                replies.push(Rule::new([], Statement::Return));
            }
            let stage_chain = stage_name(name, index);
            chains.push((reply_name(&stage_chain), replies));
            chains.push((stage_chain, rules));
        }

        let mut names = parts;
        names.extend(can_count.then(|| counter.chain()));
        for (name, rules) in chains {
            ruleset.add_chain(&name, rules);
            names.push(name);
        }
        names
    }
}

impl Ruleset {
    /// Returns the rules that deny a packet, and adds the chain in which they count and log it.
    pub(super) fn denial(&mut self, counter: &DenialCounter, can_count: bool) -> Vec<Rule> {
        let verdict = match counter.mode {
            Mode::Audit => Rule::new([], Statement::Accept),
            Mode::Enforce | Mode::Off => Rule::new([], Statement::Drop),
        };
        if !can_count {
            return vec![verdict];
        }
        let count_and_log = vec![
            Rule::new([Match::Counter], Statement::Continue),
            Rule::new([Match::LogLimit], Statement::Log(counter.chain())),
        ];
        self.add_chain(&counter.chain(), count_and_log);
        vec![Rule::new([], Statement::Jump(counter.chain())), verdict]
    }
}

fn stage_name(chain: &str, index: usize) -> String {
    match index {
        0 => chain.into(),
        _ => format!("{chain}_stage{index}"),
    }
}
