//! One pass of the cleanup: it deletes NPM's chains in the IPv4 filter table, and then its ipsets.

use std::thread::sleep;
use std::time::Duration;

use fairlead_iptables::{Backend, InstalledBackends, Runner};

use super::plan::{Plan, owns_chain, sets_to_destroy};
use crate::error::Error;
use crate::{TABLE, netlink};

/// The kernel releases a set a moment after the rule or list that used it is deleted.
const DESTROY_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(100), Duration::from_secs(1)];

/// What one pass removed. If there is no failure, nothing of NPM's is left.
#[derive(Debug, Default)]
pub(super) struct Report {
    pub jumps: usize,
    pub chains: usize,
    pub ipsets: usize,
    pub failures: Vec<Error>,
}

/// This blocks for seconds if the xtables lock is held. Call it only while NPM is not running.
pub(super) fn remove_leftovers() -> Report {
    let mut report = Report::default();
    // `find` fails only if iptables is not installed, and then there are no chains that we could remove.
    for runner in InstalledBackends::find().iter().flat_map(InstalledBackends::all) {
        match remove_chains(runner) {
            Ok(plan) => {
                report.jumps += plan.jumps();
                report.chains += plan.chains();
            }
            Err(error) => report.failures.push(error),
        }
    }
    // While its rules remain, so must the sets that they use.
    if report.failures.is_empty() {
        let outcome = destroy_sets(&mut report.ipsets);
        report.failures.extend(outcome.err());
    }
    report
}

fn remove_chains(runner: &Runner) -> Result<Plan, Error> {
    // iptables-nft fails on a kernel without nftables, and on a table with rules that it cannot print.
    // Neither is a failure of ours where NPM left nothing.
    if runner.backend == Backend::Nft && !netlink::list_chains(TABLE)?.iter().any(|chain| owns_chain(chain)) {
        return Ok(Plan::default());
    }
    let plan = Plan::for_table(&runner.table(TABLE)?)?;
    if plan.chains() > 0 {
        runner.commit(TABLE, &plan.lines())?;
    }
    Ok(plan)
}

/// Adds to `destroyed`, even if it then fails. A set in use is not flushed, because that would change what
/// another program's rule does.
fn destroy_sets(destroyed: &mut usize) -> Result<(), Error> {
    let mut remaining = sets_to_destroy(netlink::list_sets()?);
    for delay in DESTROY_DELAYS {
        if remaining.is_empty() {
            break;
        }
        sleep(delay);
        remaining = netlink::destroy_unused_sets(remaining, destroyed)?;
    }
    match remaining.first() {
        None => Ok(()),
        Some(first) => Err(Error::SetsInUse {
            count: remaining.len(),
            first: first.clone(),
        }),
    }
}
