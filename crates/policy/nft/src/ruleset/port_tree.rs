//! Divides a long run of rules into a tree of short chains, so that a packet skips most rules for other
//! ports.
//!
//! The rules share one verdict, so their order does not matter. The jump to a part matches whatever any rule
//! in it could, and a part in which nothing matches returns. So the shape of the tree decides only the cost.

use std::ops::RangeInclusive;

use fairlead_model::ports::Protocol;

use super::{End, Match, Rule, Ruleset, Set, Statement};

/// A run is divided once it has more rules than this for one protocol.
const MAX_RULES: usize = 32;
const BRANCHES: usize = 8;
const PART: &str = "_part";

/// A rule, after the lowest and the highest port that it can match.
type RuleWithPortSpan = (u16, u16, Rule);

impl Ruleset {
    /// Divides `rules`, which must share a verdict. Returns those that stay in the chain `name`, and adds
    /// the names of the new chains to `parts`.
    pub(super) fn divide_by_port(
        &mut self,
        name: &str,
        mut rules: Vec<Rule>,
        parts: &mut Vec<String>,
    ) -> Vec<Rule> {
        for protocol in Protocol::ALL {
            let span = |rule: &Rule| self.span(rule, protocol);
            if rules.iter().filter_map(span).count() <= MAX_RULES {
                continue;
            }
            let mut spanned: Vec<RuleWithPortSpan> = rules
                .extract_if(.., |rule| span(rule).is_some())
                .filter_map(|rule| span(&rule).map(|ports| (*ports.start(), *ports.end(), rule)))
                .collect();
            spanned.sort_by_key(|(low, high, _)| (*low, *high));
            rules.extend(self.branch(name, protocol, &spanned, parts));
        }
        rules
    }

    fn branch(
        &mut self,
        name: &str,
        protocol: Protocol,
        sorted: &[RuleWithPortSpan],
        parts: &mut Vec<String>,
    ) -> Vec<Rule> {
        let are_alike = sorted
            .windows(2)
            .all(|pair| (pair[0].0, pair[0].1) == (pair[1].0, pair[1].1));
        if sorted.len() <= MAX_RULES || are_alike {
            return sorted.iter().map(|(.., rule)| rule.clone()).collect();
        }
        let branches = sorted.chunks(sorted.len().div_ceil(BRANCHES)).map(|group| {
            let ports = group[0].0..=group.iter().fold(0, |highest, (_, high, _)| highest.max(*high));
            let rules = self.branch(name, protocol, group, parts);
            let part = format!("{name}{PART}{}", parts.len());
            self.add_chain(&part, rules);
            parts.push(part.clone());
            Rule::new(
                [
                    Match::Protocol(protocol),
                    Match::PortRange(End::Destination, ports),
                ],
                Statement::Jump(part),
            )
        });
        branches.collect()
    }

    /// Returns `None` unless the rule is for some ports of this protocol.
    fn span(&self, rule: &Rule, protocol: Protocol) -> Option<RangeInclusive<u16>> {
        match &rule.matches[..] {
            [.., Match::Protocol(its), _] if *its != protocol => None,
            [.., Match::Protocol(_), Match::PortRange(End::Destination, range)] => Some(range.clone()),
            [.., Match::Protocol(_), Match::PortSet(End::Destination, name)] => {
                let Set::Ports(ports) = self.sets.get(name)? else {
                    return None;
                };
                Some(*ports.ranges().next()?.start()..=*ports.ranges().last()?.end())
            }
            _ => None,
        }
    }
}
