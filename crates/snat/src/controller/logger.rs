//! Logs what each check found. Checks repeat, so a finding is logged only when it is new.

use fairlead_iptables::Error;

use crate::{BackendChoice, Report, ShadowingRule};

#[derive(Default)]
pub(super) struct CheckLogger {
    choice: Option<BackendChoice>,
    shadows: Vec<ShadowingRule>,
    failure: Option<String>,
    cleanup_failure: Option<String>,
}

impl CheckLogger {
    /// Why the last check failed, if it did.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn record(&mut self, report: &Report, drift: bool) {
        if let Some(choice) = report.choice
            && self.choice != Some(choice)
        {
            self.choice = Some(choice);
            tracing::info!(backend = %choice.backend, reason = %choice.reason, "chose the iptables back end");
        }
        for transaction in &report.transactions {
            let backend = transaction.backend;
            let lines = transaction.plan.lines().join("; ");
            tracing::info!(%backend, drift, lines, "wrote SNAT rules");
        }
        if let Some(error) = changed_error(&mut self.failure, report.failure.as_ref()) {
            tracing::error!(error, "cannot put the SNAT rules in force; retrying");
        }
        if let Some(error) = changed_error(&mut self.cleanup_failure, report.cleanup_failure.as_ref()) {
            tracing::warn!(error, "cannot check the other iptables back end for stale jumps");
        }
        if report.failure.is_none() {
            for shadow in report
                .shadows
                .iter()
                .filter(|shadow| !self.shadows.contains(shadow))
            {
                tracing::warn!("{shadow}");
            }
            self.shadows.clone_from(&report.shadows);
        }
    }
}

/// Remembers the error, and returns it unless it is the same as last time.
fn changed_error<'a>(last: &'a mut Option<String>, error: Option<&Error>) -> Option<&'a str> {
    let before = std::mem::replace(last, error.map(Error::to_string));
    last.as_deref().filter(|&now| before.as_deref() != Some(now))
}
