//! Finds shadowing rules: other programs' rules that match the pods' DNS or IMDS flows ahead of our jump.
//!
//! Each desired rule's flow, new and unmarked, is traced through those rules and the chains that they call.
//! The search evaluates addresses, protocols, ports, marks and the output interface. A rule with any other
//! match is never reported, because a warning that is usually false would be ignored.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use fairlead_iptables::rule::Rule;
use ipnet::Ipv4Net;
use serde::Serialize;

use crate::{CHAIN, POSTROUTING, SnatRule};

/// Bounds the listings that one search asks for.
const MAX_CHAINS: usize = 16;
const TERMINATING_TARGETS: [&str; 4] = ["MASQUERADE", "SNAT", "NETMAP", "ACCEPT"];

/// Another program's rule that decides some of our flows first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ShadowingRule {
    pub chain: String,
    pub rule: String,
}

impl fmt::Display for ShadowingRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "`-A {} {}` takes pods' DNS or IMDS flows before {CHAIN} sees them",
            self.chain, self.rule
        )
    }
}

/// `earlier` is POSTROUTING up to our jump; `list` gives the rules of another chain, if it is one.
pub(super) fn find(
    earlier: &[Rule],
    desired: &[SnatRule],
    list: impl FnMut(&str) -> Option<Vec<Rule>>,
) -> Vec<ShadowingRule> {
    let mut search = Search {
        list,
        chains: BTreeMap::new(),
    };
    let mut shadows: Vec<ShadowingRule> = desired
        .iter()
        .filter_map(|flow| search.walk(POSTROUTING, earlier, flow, &mut Vec::new()))
        .collect();
    shadows.sort();
    shadows.dedup();
    shadows
}

struct Search<List> {
    list: List,
    chains: BTreeMap<String, Vec<Rule>>,
}

impl<List: FnMut(&str) -> Option<Vec<Rule>>> Search<List> {
    fn walk(
        &mut self,
        chain: &str,
        rules: &[Rule],
        flow: &SnatRule,
        seen: &mut Vec<String>,
    ) -> Option<ShadowingRule> {
        for rule in rules {
            let Some(target) = &rule.target else { continue };
            let coverage = rule_coverage(rule, flow);
            let matches = coverage >= Coverage::Part;
            let leaves_chain = target.goto || target.name == "RETURN";
            if matches
                && (TERMINATING_TARGETS.contains(&target.name.as_str())
                    || leaves_chain && chain == POSTROUTING)
            {
                return Some(ShadowingRule {
                    chain: chain.into(),
                    rule: rule.spec.clone(),
                });
            }
            if matches && !target.has_options && target.name != "RETURN" && !seen.contains(&target.name) {
                seen.push(target.name.clone());
                let called = self.rules_of(&target.name);
                if let Some(shadow) = self.walk(&target.name, &called, flow, seen) {
                    return Some(shadow);
                }
            }
            if leaves_chain && matches!(coverage, Coverage::All | Coverage::Unknown) {
                break;
            }
        }
        None
    }

    fn rules_of(&mut self, chain: &str) -> Vec<Rule> {
        if !self.chains.contains_key(chain) && self.chains.len() < MAX_CHAINS {
            self.chains
                .insert(chain.into(), (self.list)(chain).unwrap_or_default());
        }
        self.chains.get(chain).cloned().unwrap_or_default()
    }
}

/// How much of a flow a match covers. A rule covers the least of what its matches do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Coverage {
    Nothing,
    Unknown,
    Part,
    All,
}

impl Coverage {
    fn all_if(matches: bool) -> Self {
        if matches { Self::All } else { Self::Nothing }
    }

    fn negated(self) -> Self {
        match self {
            Self::Nothing => Self::All,
            Self::All => Self::Nothing,
            Self::Unknown | Self::Part => self,
        }
    }
}

fn rule_coverage(rule: &Rule, flow: &SnatRule) -> Coverage {
    let mut words = rule.conditions.iter().map(String::as_str).peekable();
    let mut coverage = Coverage::All;
    while words.peek().is_some() {
        let negated = words.next_if_eq(&"!").is_some();
        let option = words.next().unwrap_or_default();
        let value = words
            .next_if(|word| *word != "!" && !word.starts_with('-'))
            .unwrap_or_default();
        let this = option_coverage(option, value, flow).unwrap_or(Coverage::Unknown);
        coverage = coverage.min(if negated { this.negated() } else { this });
    }
    coverage
}

fn option_coverage(option: &str, value: &str, flow: &SnatRule) -> Option<Coverage> {
    Some(match option {
        "-m" => Coverage::All,
        "-s" => {
            let source: Ipv4Net = value.parse().ok()?;
            match (
                source.contains(&flow.subnet.cidr),
                flow.subnet.cidr.contains(&source),
            ) {
                (false, true) => Coverage::Part,
                (covers, _) => Coverage::all_if(covers),
            }
        }
        "-d" => Coverage::all_if(value.parse::<Ipv4Net>().ok()?.contains(&flow.destination)),
        "--dst-range" => {
            let (first, last) = value.split_once('-')?;
            Coverage::all_if(
                (first.parse::<Ipv4Addr>().ok()?..=last.parse().ok()?).contains(&flow.destination),
            )
        }
        "-p" => Coverage::all_if(value == flow.protocol.name()),
        "--dport" | "--dports" => {
            let holds_port = |range: &str| {
                let (first, last) = range.split_once(':').unwrap_or((range, range));
                Some((first.parse().ok()?..=last.parse().ok()?).contains(&flow.port))
            };
            Coverage::all_if(
                value
                    .split(',')
                    .map(holds_port)
                    .collect::<Option<Vec<_>>>()?
                    .contains(&true),
            )
        }
        "--dst-type" | "--src-type" if value == "LOCAL" => Coverage::Nothing,
        "--mark" => Coverage::all_if(value.split('/').next() == Some("0x0")),
        // The flow leaves by the node's uplink, whose name we can only guess.
        "-o" => Coverage::all_if(
            ["eth", "en", "bond", "azure"]
                .iter()
                .any(|uplink| value.starts_with(uplink)),
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::sample_rules;

    fn reported(earlier: &[&str], other: &[&str]) -> Vec<String> {
        let parse = |specs: &[&str]| specs.iter().copied().map(Rule::parse).collect::<Vec<_>>();
        let shadows = find(&parse(earlier), &sample_rules(), |chain| {
            (chain == "OTHER").then(|| parse(other))
        });
        shadows.into_iter().map(|shadow| shadow.rule).collect()
    }

    #[test]
    fn a_rule_that_matches_any_of_our_flows_is_reported() {
        for rule in [
            "-j MASQUERADE",
            "-o eth0 -j MASQUERADE",
            "-s 198.18.7.0/24 ! -o cni0 -j SNAT --to-source 198.51.100.9",
            "-p udp -m multiport --dports 20:25,53 -j ACCEPT",
            "-m iprange ! --dst-range 192.0.2.53-192.0.2.53 -m addrtype ! --dst-type LOCAL -j MASQUERADE",
        ] {
            assert_eq!(reported(&[rule], &[]), [rule]);
            assert_eq!(
                reported(&["-j OTHER"], &["-d 203.0.113.0/24 -j RETURN", rule]),
                [rule]
            );
        }
        assert_eq!(reported(&["-j RETURN"], &[]), ["-j RETURN"]);
        assert_eq!(reported(&["-g OTHER"], &[]), ["-g OTHER"]);
    }

    #[test]
    fn a_rule_about_other_traffic_is_not_reported() {
        for rule in [
            "-s 203.0.113.0/24 ! -o docker0 -j MASQUERADE",
            "! -s 198.18.0.0/15 -j MASQUERADE",
            "! -d 192.0.2.0/24 -j MASQUERADE",
            "-o wg0 -j MASQUERADE",
            "-p tcp -m tcp --dport 443 -j MASQUERADE",
            "-m mark --mark 0x2000/0x2000 -j MASQUERADE",
            "-m set --match-set KUBE-LOOP-BACK dst,dst,src -j MASQUERADE",
            "-j LOG",
        ] {
            assert_eq!(reported(&[rule], &[]), [""; 0], "{rule}");
        }
    }

    #[test]
    fn a_return_protects_the_flows_that_it_matches_in_full() {
        let masquerade = "-j MASQUERADE --random-fully";
        for (guard, reported_rules) in [
            ("-m mark ! --mark 0x4000/0x4000 -j RETURN", 0),
            ("-d 192.0.2.0/24 -j RETURN", 0),
            ("-m set --match-set no-masq dst -j RETURN", 0),
            ("-d 192.0.2.53/32 -j RETURN", 1),
            ("-s 198.18.7.0/24 -j RETURN", 1),
        ] {
            assert_eq!(
                reported(&["-j OTHER"], &[guard, masquerade]).len(),
                reported_rules,
                "{guard}"
            );
        }
    }

    #[test]
    fn ends_even_if_chains_listed_at_different_times_form_a_loop() {
        assert_eq!(
            reported(&["-j OTHER"], &["-j OTHER", "-j MASQUERADE"]),
            ["-j MASQUERADE"]
        );
    }
}
