//! Taking the plugin out of the runtime's way.

use std::fs::{File, TryLockError};

use fairlead_cni::conflist;
use fairlead_cni::missed::MissedDels;

use super::folders::{self, Binary};
use crate::failed;
use crate::uninstall::{Options, Outcome};

pub(crate) fn uninstall(options: &Options, outcome: &mut Outcome) -> Result<(), String> {
    let (socket, folder) = (&options.cni_socket, &options.cni_conf_dir);
    // An agent with another state folder would put everything back.
    let lock = socket.with_added_extension("lock");
    if let Ok(Err(TryLockError::WouldBlock)) = File::open(&lock).map(|file| file.try_lock_shared()) {
        return Err(format!("an agent is listening on {}; stop it first", socket.display()));
    }
    let configs = folders::read_configs(folder).map_err(|error| failed("read", folder, error))?;
    let (ours, others): (Vec<_>, Vec<_>) = configs.iter().partition(|(name, _)| conflist::is_ours(name));
    ours.iter().try_for_each(|(name, _)| outcome.remove_file(&folder.join(name)))?;
    if let Some((name, _)) =
        others.iter().find(|(_, content)| content.as_ref().is_ok_and(conflist::uses_ours))
    {
        return Err(format!(
            "{} still uses our conflist, so new pods cannot start; restart the program that wrote it, then run this again",
            folder.join(name).display()
        ));
    }

    let binary = Binary::new(&options.cni_bin_dir).path;
    if options.remove_plugin {
        outcome.remove_file(&binary)?;
    } else if binary.exists() {
        outcome.left.push(format!(
            "{}, which the runtime may call when a running pod stops; on a drained node, pass --remove-plugin",
            binary.display()
        ));
    }
    MissedDels::beside(socket).clear();
    [socket, &lock].into_iter().try_for_each(|path| outcome.remove_file(path))
}
