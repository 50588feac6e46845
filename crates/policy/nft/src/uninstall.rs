//! This back end's share of `fairlead uninstall`.

use fairlead_runtime::uninstall::{self, Outcome};

use crate::{Error, remove_table};

/// `has_run` says whether the policy role has saved state on this node.
pub fn uninstall(has_run: bool, outcome: &mut Outcome) -> Result<(), uninstall::Error> {
    match remove_table() {
        Ok(true) => outcome.removed.push("the nftables table inet fairlead".into()),
        Ok(false) => {}
        // The snat role alone can run on a kernel without nftables.
        Err(Error::Feature { .. }) if !has_run => {}
        Err(error) => return Err(uninstall::Error::role(error)),
    }
    Ok(())
}
