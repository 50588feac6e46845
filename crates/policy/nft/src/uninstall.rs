//! This back end's share of `fairlead uninstall`.

use fairlead_runtime::uninstall::{self, Outcome};

use crate::Error;
use crate::diff::Operation;
use crate::enforcer::remove_table;
use crate::kernel::{Kernel, Nftables, TableId};

/// `has_run` says whether the policy role has saved state on this node.
pub fn uninstall(has_run: bool, outcome: &mut Outcome) -> Result<(), uninstall::Error> {
    for table in TableId::ALL {
        let removed = match table {
            TableId::MAIN => remove_table(),
            _ => Kernel::open().and_then(|mut kernel| kernel.with_table(table, remove)),
        };
        match removed {
            Ok(true) => outcome.removed.push(format!("the nftables table {table}")),
            Ok(false) => {}
            // The snat role alone can run on a kernel without nftables.
            Err(Error::Feature { .. }) if !has_run => {}
            Err(error) => return Err(uninstall::Error::role(error)),
        }
    }
    Ok(())
}

/// Deletes one of the small tables, and returns whether there was one.
fn remove(kernel: &mut Kernel) -> Result<bool, Error> {
    let is_there = kernel.read()?.flags.is_some();
    if is_there {
        kernel
            .commit(&[Operation::DeleteTable])
            .map_err(|rejection| rejection.error)?;
    }
    Ok(is_there)
}
