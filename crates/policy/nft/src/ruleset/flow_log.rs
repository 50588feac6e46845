//! The chain that logs flows, and keeps a flood from hiding the rare ones.
//!
//! It logs every flow up to [`LOGS_PER_SECOND`]. Past that rate it logs only flows that it has not seen lately, each
//! from one of these budgets, and counts those that are over their budget.
//!
//! | The flow comes from | Its budget is that of | So that it is safe from |
//! |---|---|---|
//! | A local pod | That pod | Anyone else |
//! | One of the first [`MAX_SOURCES`] other sources | That source | Other sources |
//! | Any further source | Its network and its destination | Floods at other pods, and the internet's at a pod's peers |

use std::time::Duration;

use fairlead_dataplane::network_mask;
use fairlead_model::address::Family;

use super::flow_chains::{FlowMatch, Flows, LOG_CHAIN, Logged};
use super::text::address;
use super::{End, Match, Rule, Ruleset, Set, Statement, ip_version};

const LOGS_PER_SECOND: u32 = 15_000;
/// At this rate, a full node's pods cannot fill their set of recent flows.
pub(crate) const BUDGET_PER_SECOND: u32 = 20;
pub(crate) const BUDGET_BURST: u32 = 200;
pub(crate) const ELEMENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SOURCES: u32 = 1024;

/// The sets that a flood fills. Local pods have their own, which no one else can fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FloodSet {
    LocalRecent,
    LocalSources,
    Recent,
    Sources,
    Networks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FloodKey {
    /// Both addresses, the protocol and the destination port.
    Flow,
    Source,
    /// The source's network, and the destination.
    Network,
}

impl FloodSet {
    pub(super) const ALL: [Self; 5] = [
        Self::LocalRecent,
        Self::LocalSources,
        Self::Recent,
        Self::Sources,
        Self::Networks,
    ];

    pub fn name(self, family: Family) -> String {
        let noun = match self {
            Self::LocalRecent => "local_recent",
            Self::LocalSources => "local_sources",
            Self::Recent => "recent",
            Self::Sources => "sources",
            Self::Networks => "networks",
        };
        format!("{LOG_CHAIN}_{noun}{}", ip_version(family))
    }

    pub fn key(self) -> FloodKey {
        match self {
            Self::LocalRecent | Self::Recent => FloodKey::Flow,
            Self::LocalSources | Self::Sources => FloodKey::Source,
            Self::Networks => FloodKey::Network,
        }
    }

    /// The kernel gives the others room for 65,535 elements.
    pub fn size(self) -> Option<u32> {
        (self == Self::Sources).then_some(MAX_SOURCES)
    }

    pub(super) fn key_text(self, family: Family) -> String {
        let [source, destination] = [End::Source, End::Destination].map(|end| address(end, family));
        match self.key() {
            FloodKey::Flow => format!("{source} . {destination} . meta l4proto . th dport"),
            FloodKey::Source => source.to_string(),
            FloodKey::Network => format!("{source} & {} . {destination}", network_mask(family)),
        }
    }
}

impl Ruleset {
    pub(super) fn add_log_chain(&mut self, flows: Flows) {
        if self.chains.contains_key(LOG_CHAIN) {
            return;
        }
        let log = |is_in_flood| {
            FlowMatch::Log(Logged::Flow {
                is_denied: flows != Flows::Passed,
                is_in_flood,
            })
        };
        let below_limit = [FlowMatch::Limit(LOGS_PER_SECOND), log(false)];
        let mut rules = vec![Rule::new(below_limit.map(Match::Flow), Statement::Return)];
        for family in Family::ALL {
            let mut set = |set: FloodSet| {
                self.sets.insert(set.name(family), Set::Flood(set, family));
                set
            };
            let over_budget = |set| FlowMatch::OverBudget(set, family);
            let not_in = |set| FlowMatch::NotIn(set, family);
            let mut add_rules = |sources: Match, recent: FloodSet, losses: Vec<Vec<FlowMatch>>| {
                let all = |matches: Vec<FlowMatch>| {
                    std::iter::once(sources.clone()).chain(matches.into_iter().map(Match::Flow))
                };
                let count = |loss| Rule::new(all(loss).chain([Match::Counter]), Statement::Return);
                rules.push(Rule::new(
                    all(vec![FlowMatch::In(recent, family)]),
                    Statement::Return,
                ));
                rules.extend(losses.into_iter().map(count));
                // The log comes first, because a full set ends the rule.
                rules.push(Rule::new(
                    all(vec![log(true), FlowMatch::Add(recent, family)]),
                    Statement::Return,
                ));
                rules.push(Rule::new(all(Vec::new()), Statement::Return));
            };
            if let Some(local) = flows.local_sources(family) {
                add_rules(
                    Match::Address(End::Source, family, local),
                    set(FloodSet::LocalRecent),
                    vec![vec![over_budget(set(FloodSet::LocalSources))]],
                );
            }
            let is_family = match flows {
                Flows::Passed | Flows::Denied => FlowMatch::Family(family),
                Flows::DeniedAtBridgePort => FlowMatch::FrameFamily(family),
            };
            let [recent, sources, networks] =
                [FloodSet::Recent, FloodSet::Sources, FloodSet::Networks].map(set);
            let losses = vec![
                vec![over_budget(sources)],
                vec![not_in(sources), over_budget(networks)],
                vec![not_in(sources), not_in(networks)],
            ];
            add_rules(Match::Flow(is_family), recent, losses);
        }
        self.add_chain(LOG_CHAIN, rules);
    }
}
