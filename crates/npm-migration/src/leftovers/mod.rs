//! Removes what Azure NPM leaves on a Linux node: chains in the IPv4 filter table, and ipsets.
//!
//! Its rules go on judging packets by sets that no one updates, so they end up cutting off new pods.

mod kernel;
mod plan;

use std::io;

use self::plan::Plan;
use fairlead_iptables::Backend;
use fairlead_iptables::tool::{Installed, Tool};

const TABLE: &str = "filter";
const ENTRY_CHAIN: &str = "AZURE-NPM";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Iptables(#[from] fairlead_iptables::Error),
    #[error("cannot list the kernel's {what}: {cause}")]
    List { what: &'static str, cause: io::Error },
    #[error("iptables cannot name the rule `{0}`, which leads to a chain of NPM's; delete it by hand")]
    UnnameableJump(String),
    #[error("{count} of NPM's ipsets are still used by a rule or a list, such as {first}")]
    SetsInUse { count: usize, first: String },
    #[error("cannot destroy the ipset {name}: {cause}")]
    Destroy { name: String, cause: io::Error },
}

/// What one pass removed. With no failure, nothing of NPM's is left.
#[derive(Debug, Default)]
pub struct Report {
    pub jumps: usize,
    pub chains: usize,
    pub ipsets: usize,
    pub failures: Vec<Error>,
}

/// How far NPM's rules are from judging packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rules {
    /// No packet is sent to them.
    Missing,
    /// Its entry chain is empty, as from its start until it has a policy.
    Idle,
    Active,
}

/// Reads NPM's rules again and again. On nft it starts a process only when they have changed.
#[derive(Default)]
pub struct Observer(Option<Installed>);

impl Observer {
    /// The best that any back end shows. It blocks.
    pub fn rules(&mut self) -> Result<Rules, Error> {
        let installed = self.0.take().map_or_else(Installed::find, Ok)?;
        let seen: Vec<_> = installed
            .all()
            .iter()
            .map(|tool| rules_in(&tool.impatient()))
            .collect();
        // After a fault, the programs are looked for again.
        self.0 = seen.iter().all(Result::is_ok).then_some(installed);
        // A fault in one back end matters only if NPM is not at work in the other.
        if seen.iter().any(|rules| matches!(rules, Ok(Rules::Active))) {
            return Ok(Rules::Active);
        }
        seen.into_iter()
            .try_fold(Rules::Missing, |best, rules| Ok(best.max(rules?)))
    }
}

fn rules_in(tool: &Tool) -> Result<Rules, Error> {
    let may_have_chain = match tool.kernel_has_chain(TABLE, ENTRY_CHAIN) {
        None => true,
        Some(Err(cause)) if kernel::is_unsupported(&cause) => false,
        Some(answer) => answer.map_err(|cause| Error::List {
            what: "nftables chains",
            cause,
        })?,
    };
    if !may_have_chain
        || !tool
            .builtin_chain(TABLE, "FORWARD")?
            .iter()
            .any(|rule| rule.leads_to(ENTRY_CHAIN))
    {
        return Ok(Rules::Missing);
    }
    let is_empty = tool
        .chain(TABLE, ENTRY_CHAIN)?
        .is_none_or(|rules| rules.is_empty());
    Ok(if is_empty { Rules::Idle } else { Rules::Active })
}

/// Blocks, for seconds if the xtables lock is held. Call it only while NPM is not running.
pub fn remove_leftovers() -> Report {
    let mut report = Report::default();
    // Finding none is its only error: there are then no chains that we could remove.
    for tool in Installed::find().iter().flat_map(Installed::all) {
        match remove_chains(tool) {
            Ok(plan) => {
                report.jumps += plan.jumps();
                report.chains += plan.chains();
            }
            Err(error) => report.failures.push(error),
        }
    }
    // While its rules remain, so must the sets that they use.
    if report.failures.is_empty() {
        let outcome = kernel::destroy_sets(&mut report.ipsets);
        report.failures.extend(outcome.err());
    }
    report
}

fn remove_chains(tool: &Tool) -> Result<Plan, Error> {
    // iptables-nft fails on a kernel without nftables, and on a table with rules that it cannot print.
    // Neither is a failure of ours where NPM left nothing.
    if tool.backend == Backend::Nft && !kernel::nftables_holds_chains()? {
        return Ok(Plan::default());
    }
    let plan = Plan::for_table(&tool.table(TABLE)?)?;
    if plan.chains() > 0 {
        tool.commit(TABLE, &plan.lines())?;
    }
    Ok(plan)
}
