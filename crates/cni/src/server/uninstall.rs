//! The plugin's share of `fairlead uninstall`: it removes our conflist, binary and socket.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use fairlead_runtime::uninstall::{Error, Options, Outcome};
use serde_json::Value;

use super::files::{self, Binary};
use crate::missed::MissedDels;
use crate::missed_adds::MissedAdds;
use crate::{DEFAULT_SOCKET, PLUGIN_TYPE, conflist};

/// Something that the administrator must fix before the plugin can go.
#[derive(Debug, thiserror::Error)]
enum InUse {
    #[error("an agent is listening on {0}; stop it first")]
    Socket(PathBuf),
    #[error("new pods cannot start while {file} still uses {fix}, then run this again")]
    Config { file: PathBuf, fix: &'static str },
}

pub fn uninstall(options: &Options, outcome: &mut Outcome) -> Result<(), Error> {
    let socket = &options.cni_socket;
    let dir = &options.cni_conf_dir;
    // An agent with another state directory would put everything back.
    let lock = socket.with_added_extension("lock");
    if let Ok(Err(TryLockError::WouldBlock)) = File::open(&lock).map(|file| file.try_lock_shared()) {
        return Err(Error::role(InUse::Socket(socket.clone())));
    }
    let configs = files::read_configs(dir).map_err(|error| Error::file("read", dir, error))?;
    let (ours, others): (Vec<_>, Vec<_>) = configs.iter().partition(|(name, _)| conflist::is_ours(name));
    for (name, _) in ours {
        outcome.remove_file(&dir.join(name))?;
    }
    for (name, content) in others {
        let fix = match content {
            Ok(content) if conflist::takes_our_addresses(content) && !conflist::uses_ours(content) => {
                "our plugin for addresses; drain the node, since no other IPAM plugin knows which are in use, name \
                 another there"
            }
            Ok(content) if conflist::uses_ours(content) => "our conflist; restart the program that wrote it",
            Ok(content) if conflist::calls_our_plugin(content) => "our plugin; take that out of its chain",
            _ => continue,
        };
        return Err(Error::role(InUse::Config {
            file: dir.join(name),
            fix,
        }));
    }

    remove_binary(options, outcome)?;
    let temp_files = files::temp_files(&options.cni_bin_dir, |name| {
        name == files::program_name(PLUGIN_TYPE)
    });
    for path in temp_files
        .chain(files::temp_files(dir, conflist::is_ours))
        .chain([socket.clone(), lock])
    {
        outcome.remove_file(&path)?;
    }
    MissedAdds::beside(socket).clear();
    MissedDels::beside(socket).clear();
    MissedDels::of_leases(socket).clear();
    // Without its directory, the plugin records no more missed DELs. The directory may be a mount point.
    _ = socket
        .parent()
        .filter(|dir| dir.ends_with(PLUGIN_TYPE) || Path::new(DEFAULT_SOCKET).parent() == Some(dir))
        .map(fs::remove_dir);
    Ok(())
}

fn remove_binary(options: &Options, outcome: &mut Outcome) -> Result<(), Error> {
    let binary = Binary::new(&options.cni_bin_dir).path;
    let cache = &options.cni_cache_dir;
    let reason = match sandboxes_that_may_call(cache) {
        _ if options.remove_plugin || !binary.exists() => return outcome.remove_file(&binary),
        Ok(0) => return outcome.remove_file(&binary),
        Ok(count) => format!("sandboxes that may have started through it: {count}"),
        Err(error) => Error::file("read", cache, error).to_string(),
    };
    outcome.left.push(format!(
        "{}, which the runtime may call when a running pod stops ({reason}); on a drained node, pass --remove-plugin",
        binary.display()
    ));
    Ok(())
}

/// From ADD to DEL, libcni keeps a file with the configuration that each sandbox started with. Our
/// bindings would not do: an exempt pod can start through the plugin without one.
fn sandboxes_that_may_call(cache: &Path) -> io::Result<usize> {
    let config_in = |path: &Path| -> Option<Value> {
        let entry = files::read_json(path).ok()?;
        serde_json::from_slice(&BASE64_STANDARD.decode(entry["config"].as_str()?).ok()?).ok()
    };
    fs::read_dir(cache)?.try_fold(0, |count, entry| {
        let config = config_in(&entry?.path());
        Ok(count + usize::from(config.as_ref().is_none_or(conflist::may_call_our_plugin)))
    })
}
