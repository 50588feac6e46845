//! One reconciliation pass: it reads the nat table, plans, commits, and reads again to verify.

use fairlead_iptables::{Backend, Error, InstalledBackends, Runner};
use serde::Serialize;

use crate::backend_choice::{self, BackendChoice, ChoiceReason};
use crate::plan::{self, Observed, Plan};
use crate::{CHAIN, POSTROUTING, ShadowingRule, SnatRule, TABLE, shadowing};

/// Another writer can spoil a plan between our read and our commit, so one try is not enough.
const MAX_WRITES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    DryRun,
    Write,
}

/// What a pass did or, in a dry run, would do. A pass that fails has still done what is listed here.
#[derive(Debug, Default)]
pub struct Report {
    /// The active back end, if the pass got as far as choosing one.
    pub choice: Option<BackendChoice>,
    pub transactions: Vec<Transaction>,
    pub shadows: Vec<ShadowingRule>,
    /// Why the pass did not reach its goal.
    pub failure: Option<Error>,
    /// Why one back end could not be cleaned, when the goal was reached in the other.
    pub cleanup_failure: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Transaction {
    pub backend: Backend,
    #[serde(rename = "lines")]
    pub plan: Plan,
}

pub struct Reconciler {
    installed: InstalledBackends,
    requested: Option<Backend>,
}

impl Reconciler {
    /// Finds the iptables programs. With no back end requested, each pass follows the node's own.
    pub fn new(requested: Option<Backend>) -> Result<Self, Error> {
        let installed = InstalledBackends::find()?;
        if let Some(backend) = requested {
            installed.get(backend)?;
        }
        Ok(Self { installed, requested })
    }

    /// Programs the desired rules in the active back end, and only then removes our jumps from the other.
    /// `last` is the previous pass's back end, which is kept while the node has no Kubernetes chains.
    pub fn converge(&self, desired: &[SnatRule], last: Option<Backend>, mode: Mode) -> Report {
        let mut report = Report::default();
        match self.converge_active(desired, last, mode, &mut report) {
            Ok(active) => report.cleanup_failure = self.remove_jumps(active.other(), mode, &mut report).err(),
            Err(error) => report.failure = Some(error),
        }
        report
    }

    /// Removes our chain and its jumps from every back end, carrying on after a failure.
    pub fn remove(&self) -> Report {
        let mut report = Report::default();
        for runner in self.installed.all() {
            let outcome = commit_until_converged(runner, Mode::Write, &mut report, || {
                Ok((Plan::remove(&observe(runner)?), ()))
            });
            if report.failure.is_none() {
                report.failure = outcome.err();
            } else {
                report.cleanup_failure = outcome.err();
            }
        }
        report
    }

    /// Whether any back end holds a jump to our chain. None does after a reboot.
    pub fn has_jump(&self) -> bool {
        self.installed
            .all()
            .iter()
            .any(|runner| has_our_jump(&runner.with_short_lock_wait()).unwrap_or(false))
    }

    /// Whether a legacy table could affect a pass. The kernel sends no notification of changes to one.
    pub(crate) fn depends_on_legacy_tables(&self) -> bool {
        let Ok(legacy) = self.installed.get(Backend::Legacy) else {
            return false;
        };
        [TABLE, backend_choice::HINT_TABLE]
            .iter()
            .any(|table| legacy.may_have_table(table).unwrap_or(true))
    }

    fn converge_active(
        &self,
        desired: &[SnatRule],
        last: Option<Backend>,
        mode: Mode,
        report: &mut Report,
    ) -> Result<Backend, Error> {
        let backend = report.choice.insert(self.choose(last)?).backend;
        let runner = self.installed.get(backend)?;
        let postrouting = commit_until_converged(runner, mode, report, || {
            let observed = observe(runner)?;
            Ok((Plan::converge(&observed, desired), observed.postrouting))
        })?;
        // The search only produces warnings, so it skips a chain that cannot be listed.
        let list = |chain: &str| runner.chain(TABLE, chain).ok().flatten();
        report.shadows = shadowing::find(plan::ahead_of_jump(&postrouting), desired, list);
        Ok(backend)
    }

    fn remove_jumps(&self, backend: Backend, mode: Mode, report: &mut Report) -> Result<(), Error> {
        let Ok(runner) = self.installed.get(backend).map(Runner::with_short_lock_wait) else {
            return Ok(());
        };
        commit_until_converged(&runner, mode, report, || {
            Ok((Plan::remove_jumps(&runner.builtin_chain(TABLE, POSTROUTING)?), ()))
        })
    }

    fn choose(&self, last: Option<Backend>) -> Result<BackendChoice, Error> {
        match (self.requested, self.installed.all()) {
            (Some(backend), _) => Ok(BackendChoice {
                backend,
                reason: ChoiceReason::Requested,
            }),
            (None, [only]) => Ok(BackendChoice {
                backend: only.backend,
                reason: ChoiceReason::OnlyOneInstalled,
            }),
            (None, _) => backend_choice::choose(&self.installed, last),
        }
    }
}

impl backend_choice::Node for InstalledBackends {
    fn has_chain(&self, backend: Backend, table: &str, chain: &str) -> Result<bool, Error> {
        Ok(self.get(backend)?.chain(table, chain)?.is_some())
    }

    fn has_our_jump(&self, backend: Backend) -> Result<bool, Error> {
        has_our_jump(self.get(backend)?)
    }
}

fn has_our_jump(runner: &Runner) -> Result<bool, Error> {
    Ok(runner
        .builtin_chain(TABLE, POSTROUTING)?
        .iter()
        .any(|rule| rule.leads_to(CHAIN)))
}

/// Commits plans until a fresh read needs none, and returns what came with that read.
fn commit_until_converged<T>(
    runner: &Runner,
    mode: Mode,
    report: &mut Report,
    read_and_plan: impl Fn() -> Result<(Plan, T), Error>,
) -> Result<T, Error> {
    let backend = runner.backend;
    let mut refused: Option<(Plan, Error)> = None;
    let mut writes = 0;
    loop {
        let (plan, seen) = read_and_plan()?;
        if plan.is_empty() {
            return Ok(seen);
        }
        if mode == Mode::DryRun {
            report.transactions.push(Transaction { backend, plan });
            return Ok(seen);
        }
        match refused.take() {
            // The table has not changed, so the same plan would fail in the same way.
            Some((same, error)) if same == plan || writes == MAX_WRITES => return Err(error),
            _ if writes == MAX_WRITES => return Err(Error::Contended { backend, writes }),
            _ => writes += 1,
        }
        match runner.commit(TABLE, &plan.lines()) {
            Ok(()) => report.transactions.push(Transaction { backend, plan }),
            Err(error) => refused = Some((plan, error)),
        }
    }
}

fn observe(runner: &Runner) -> Result<Observed, Error> {
    // POSTROUTING always exists, so reading it shows that iptables works at all.
    let postrouting = runner.builtin_chain(TABLE, POSTROUTING)?;
    let mut chain = runner.chain(TABLE, CHAIN)?;
    if chain.is_none() && postrouting.iter().any(|rule| rule.leads_to(CHAIN)) {
        // A chain with a jump exists. Only if it fails to list again is it one that needs rewriting.
        chain = runner.chain(TABLE, CHAIN)?;
    }
    Ok(Observed { postrouting, chain })
}
