//! Read, plan, commit, and read again.

use std::{panic, thread};

use serde::Serialize;

use super::choose::{self, Choice, Reason};
use super::plan::{self, Observed, Plan};
use super::{CHAIN, POSTROUTING, Shadow, SnatRule, TABLE, shadow};
use fairlead_iptables::tool::{Installed, Tool};
use fairlead_iptables::{Backend, Error};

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
    pub choice: Option<Choice>,
    pub transactions: Vec<Transaction>,
    pub shadows: Vec<Shadow>,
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
    installed: Installed,
    requested: Option<Backend>,
}

impl Reconciler {
    /// Finds the iptables programs. With no back end requested, each pass follows the node's own.
    pub fn new(requested: Option<Backend>) -> Result<Self, Error> {
        let installed = Installed::find()?;
        requested.map(|backend| installed.get(backend)).transpose()?;
        Ok(Self { installed, requested })
    }

    /// Puts the wanted rules in force in the active back end, and only then disconnects the other.
    /// `last` is the back end of the pass before, which counts while the node gives no better sign.
    pub fn converge(&self, wanted: &[SnatRule], last: Option<Backend>, mode: Mode) -> Report {
        let mut report = Report::default();
        match self.converge_active(wanted, last, mode, &mut report) {
            Ok(active) => report.cleanup_failure = self.disconnect(active.other(), mode, &mut report).err(),
            Err(error) => report.failure = Some(error),
        }
        report
    }

    /// Removes our chain and its jumps from every back end, carrying on after a failure.
    pub fn remove(&self) -> Report {
        let mut report = Report::default();
        for tool in self.installed.all() {
            let outcome = settle(tool, Mode::Write, &mut report, || {
                Ok((Plan::remove(&observe(tool)?), ()))
            });
            let slot = if report.failure.is_none() {
                &mut report.failure
            } else {
                &mut report.cleanup_failure
            };
            *slot = outcome.err();
        }
        report
    }

    /// Whether any back end is seen to hold a jump to our chain, as none does after a boot.
    pub fn is_connected(&self) -> bool {
        self.installed
            .all()
            .iter()
            .any(|tool| has_our_jump(&tool.impatient()).unwrap_or(false))
    }

    fn converge_active(
        &self,
        wanted: &[SnatRule],
        last: Option<Backend>,
        mode: Mode,
        report: &mut Report,
    ) -> Result<Backend, Error> {
        let backend = report.choice.insert(self.choose(last)?).backend;
        let tool = self.installed.get(backend)?;
        let postrouting = settle(tool, mode, report, || {
            let observed = observe(tool)?;
            Ok((Plan::converge(&observed, wanted), observed.postrouting))
        })?;
        // Advice only: a chain that cannot be listed is passed over.
        let list = |chain: &str| tool.chain(TABLE, chain).ok().flatten();
        report.shadows = shadow::find(plan::ahead_of_jump(&postrouting), wanted, list);
        Ok(backend)
    }

    fn disconnect(&self, backend: Backend, mode: Mode, report: &mut Report) -> Result<(), Error> {
        let Ok(tool) = self.installed.get(backend).map(Tool::impatient) else {
            return Ok(());
        };
        settle(&tool, mode, report, || {
            Ok((Plan::disconnect(&tool.builtin_chain(TABLE, POSTROUTING)?), ()))
        })
    }

    fn choose(&self, last: Option<Backend>) -> Result<Choice, Error> {
        match (self.requested, self.installed.all()) {
            (Some(backend), _) => Ok(Choice {
                backend,
                reason: Reason::Requested,
            }),
            (None, [only]) => Ok(Choice {
                backend: only.backend,
                reason: Reason::OnlyOneInstalled,
            }),
            (None, _) => choose::choose(&self.installed, last),
        }
    }
}

impl choose::Node for Installed {
    fn has_chain(&self, backend: Backend, table: &str, chain: &str) -> Result<bool, Error> {
        self.get(backend)?.has_chain(table, chain)
    }

    fn has_our_jump(&self, backend: Backend) -> Result<bool, Error> {
        has_our_jump(self.get(backend)?)
    }
}

fn has_our_jump(tool: &Tool) -> Result<bool, Error> {
    Ok(tool
        .builtin_chain(TABLE, POSTROUTING)?
        .iter()
        .any(|rule| rule.leads_to(CHAIN)))
}

/// Commits plans until a fresh read needs none, and returns what came with that read.
fn settle<T>(
    tool: &Tool,
    mode: Mode,
    report: &mut Report,
    read_and_plan: impl Fn() -> Result<(Plan, T), Error>,
) -> Result<T, Error> {
    let backend = tool.backend;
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
            // The table has not moved under us, so the same plan would fail in the same way.
            Some((same, error)) if same == plan || writes == MAX_WRITES => return Err(error),
            _ if writes == MAX_WRITES => return Err(Error::Contended { backend, writes }),
            _ => writes += 1,
        }
        match tool.commit(TABLE, &plan.lines()) {
            Ok(()) => report.transactions.push(Transaction { backend, plan }),
            Err(error) => refused = Some((plan, error)),
        }
    }
}

fn observe(tool: &Tool) -> Result<Observed, Error> {
    let (postrouting, mut chain) = thread::scope(|scope| {
        let read_chain = || tool.chain(TABLE, CHAIN);
        // Legacy's programs would only wait for each other's lock.
        let beside = (tool.backend == Backend::Nft)
            .then(|| thread::Builder::new().spawn_scoped(scope, read_chain).ok())
            .flatten();
        // POSTROUTING always exists, so reading it shows that iptables works at all.
        let postrouting = tool.builtin_chain(TABLE, POSTROUTING)?;
        let chain = beside.map_or_else(read_chain, |reader| {
            reader.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        Ok::<_, Error>((postrouting, chain?))
    })?;
    if chain.is_none() && postrouting.iter().any(|rule| rule.leads_to(CHAIN)) {
        // A chain with a jump exists. Only if it fails to list again is it one that needs rewriting.
        chain = tool.chain(TABLE, CHAIN)?;
    }
    Ok(Observed { postrouting, chain })
}
