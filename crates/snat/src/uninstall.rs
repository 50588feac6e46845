//! This role's share of `fairlead uninstall`.

use fairlead_runtime::Role;
use fairlead_runtime::overview::Overview;
use fairlead_runtime::uninstall::{Error, Options, Outcome};

use crate::Reconciler;
use crate::controller::STATE_FILE;

pub fn uninstall(options: &Options, outcome: &mut Outcome) -> Result<(), Error> {
    // Azure CNS keeps a chain of the same name. Only the saved state shows that this one is ours.
    if !options.state_dir.join(STATE_FILE).exists() {
        return Ok(());
    }
    if let Some(reason) = reason_to_keep(options) {
        outcome
            .left
            .push(format!("any SWIFT-POSTROUTING chain, {reason}"));
        return Ok(());
    }
    let report = Reconciler::new(None).map_err(Error::role)?.remove();
    for transaction in &report.transactions {
        outcome.removed.push(format!(
            "SWIFT-POSTROUTING and its jumps ({})",
            transaction.backend
        ));
    }
    Error::unless_empty([report.failure, report.cleanup_failure].iter().flatten())
}

fn reason_to_keep(options: &Options) -> Option<&'static str> {
    if options.keep_snat {
        return Some("as --keep-snat asks");
    }
    let last = Overview::last_written(&options.state_dir).ok()?;
    if last.roles.iter().any(|role| role.role == Role::Snat.name()) {
        return None;
    }
    Some(
        "which may be Azure CNS's by now, since the last agent had no snat role; `fairlead snat remove` removes it",
    )
}
