//! Whether Azure NPM's rules are in force, and how to read that from iptables.

use fairlead_iptables::{Backend, InstalledBackends, Runner};

use crate::TABLE;
use crate::error::Error;
use crate::netlink::ChainLookup;

const ENTRY_CHAIN: &str = "AZURE-NPM";

/// What is known of NPM's rules on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RuleState {
    #[default]
    NotReadYet,
    Unreadable,
    Known(Rules),
}

/// The variants are ordered by how much of NPM's job the rules do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rules {
    /// Nothing jumps to NPM's entry chain.
    Missing,
    /// The entry chain is empty, as it is from NPM's start until there is a policy.
    Empty,
    Active,
}

/// Reads NPM's rules from every installed iptables back end.
#[derive(Default)]
pub(crate) struct RuleReader {
    installed: Option<InstalledBackends>,
    nftables: ChainLookup,
}

impl RuleReader {
    /// Returns the greatest [`Rules`] of any back end. It blocks.
    pub fn read(&mut self) -> Result<Rules, Error> {
        let installed = self.installed.take().map_or_else(InstalledBackends::find, Ok)?;
        let results: Vec<_> = installed
            .all()
            .iter()
            .map(|runner| self.read_backend(&runner.with_short_lock_wait()))
            .collect();
        // After a failure, the next call searches PATH again.
        if results.iter().all(Result::is_ok) {
            self.installed = Some(installed);
        }
        // A failure in one back end matters only if NPM is not active in the other.
        if results.iter().any(|rules| matches!(rules, Ok(Rules::Active))) {
            return Ok(Rules::Active);
        }
        results
            .into_iter()
            .try_fold(Rules::Missing, |best, rules| Ok(best.max(rules?)))
    }

    fn read_backend(&mut self, runner: &Runner) -> Result<Rules, Error> {
        // iptables-nft fails on a kernel without nftables, and on native rules that it cannot print. Neither
        // failure matters if NPM has no chain there.
        if runner.backend == Backend::Nft && !self.nftables.exists(TABLE, ENTRY_CHAIN)? {
            return Ok(Rules::Missing);
        }
        let forward = runner.builtin_chain(TABLE, "FORWARD")?;
        if !forward.iter().any(|rule| rule.leads_to(ENTRY_CHAIN)) {
            return Ok(Rules::Missing);
        }
        let is_empty = runner
            .chain(TABLE, ENTRY_CHAIN)?
            .is_none_or(|rules| rules.is_empty());
        Ok(if is_empty { Rules::Empty } else { Rules::Active })
    }
}
