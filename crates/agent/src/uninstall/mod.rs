//! Removing what the agent leaves on a node when it exits.

mod stay;

use std::fs;
use std::path::Path;

use fairlead_snat::Reconciler;

pub use self::stay::stay;
use fairlead_ipam_controller as ipam;
use fairlead_policy_controller as policy;
use fairlead_runtime::overview::{self, Overview};
use fairlead_runtime::stale_marker::StaleMarker;
pub use fairlead_runtime::uninstall::{Options, Outcome};
use fairlead_runtime::{Role, failed, lock};
use fairlead_snat::controller as snat;

const FOR_CNS: &str = "any azure-endpoints.json, pending deletes and generated conflist, for Azure CNS; until it \
                       runs here, Azure's plugins can start no new pod";

pub fn run(options: &Options) -> Outcome {
    let mut outcome = Outcome::default();
    outcome.error = remove_all(options, &mut outcome).err();
    outcome
}

fn remove_all(options: &Options, outcome: &mut Outcome) -> Result<(), String> {
    let lock = match lock::acquire(&options.state_dir) {
        Ok(lock) => Ok(lock),
        Err(fairlead_runtime::Error::StateDir { path, source }) => Err(failed("use", &path, source)),
        Err(running) => return Err(format!("{running}; stop it first")),
    };
    // First, and even on a full disk, since no pod can start through the plugin without an agent.
    #[cfg(target_os = "linux")]
    fairlead_cni::server::uninstall(options, outcome)?;
    let lock = lock?;
    remove_policy(options.state_dir.join(policy::STATE_FILE).exists(), outcome)?;
    // Azure CNS keeps a chain of the same name. Only the saved state shows that this one is ours.
    if options.state_dir.join(snat::STATE_FILE).exists() {
        match why_keep_snat(options) {
            Some(reason) => outcome
                .left
                .push(format!("any SWIFT-POSTROUTING chain, {reason}")),
            None => remove_snat(outcome)?,
        }
    }
    if options.state_dir.join(ipam::STATE_FILE).exists() {
        outcome.left.push(FOR_CNS.into());
    }
    remove_state(&options.state_dir, outcome)?;
    for name in [policy::BEHIND_FILE, snat::STALE_MARKER_FILE] {
        StaleMarker::new(name, &options.state_dir, &options.cni_socket).clear();
    }
    // While we hold it, or an agent could lock a file that is about to lose its name.
    _ = fs::remove_file(options.state_dir.join(lock::FILE));
    drop(lock);
    // It may be a mount point, or hold others' files.
    _ = fs::remove_dir(&options.state_dir);
    Ok(())
}

fn remove_policy(has_run: bool, outcome: &mut Outcome) -> Result<(), String> {
    let Some(hcn) = fairlead_hns::system() else {
        let was_there = match fairlead_nft::remove_table() {
            // The snat role alone can run on a kernel without nftables.
            Err(fairlead_nft::Error::Feature { .. }) if !has_run => false,
            result => result.map_err(|error| error.to_string())?,
        };
        outcome
            .removed
            .extend(was_there.then(|| "the nftables table inet fairlead".into()));
        return Ok(());
    };
    let done =
        fairlead_hns::remove_acls(&*hcn).map_err(|error| format!("cannot list the endpoints: {error}"))?;
    outcome
        .removed
        .extend((done.written > 0).then(|| format!("our ACLs (endpoints: {})", done.written)));
    outcome.left.extend((done.with_fallback > 0).then(|| {
        format!(
            "the allow-all fallback, which goes with its pod (endpoints: {})",
            done.with_fallback
        )
    }));
    let failures = done
        .failures
        .iter()
        .map(|(id, error)| format!("endpoint {id}: {error}"));
    all_clear(failures)
}

fn why_keep_snat(options: &Options) -> Option<&'static str> {
    if options.keep_snat {
        return Some("as --keep-snat asks");
    }
    let has_snat = |last: Overview| last.roles.iter().any(|role| role.role == Role::Snat.name());
    Overview::last_written(&options.state_dir).is_ok_and(|last| !has_snat(last)).then_some(
        "which may be Azure CNS's by now, since the last agent had no snat role; `fairlead snat remove` removes it",
    )
}

fn remove_snat(outcome: &mut Outcome) -> Result<(), String> {
    let report = Reconciler::new(None).map_err(|error| error.to_string())?.remove();
    let backends = report.transactions.iter().map(|transaction| transaction.backend);
    outcome
        .removed
        .extend(backends.map(|backend| format!("SWIFT-POSTROUTING and its jumps ({backend})")));
    all_clear(
        [report.failure, report.cleanup_failure]
            .iter()
            .flatten()
            .map(ToString::to_string),
    )
}

fn remove_state(folder: &Path, outcome: &mut Outcome) -> Result<(), String> {
    let names = [
        overview::FILE,
        policy::STATE_FILE,
        policy::BEHIND_FILE,
        snat::STATE_FILE,
        ipam::STATE_FILE,
    ]
    .into_iter();
    #[cfg(target_os = "linux")]
    let names = names.chain([fairlead_cni::server::STATE_FILE]);
    let entries = match fs::read_dir(folder) {
        Err(error) if fairlead_runtime::state::is_absent(&error) => return Ok(()),
        entries => entries.map_err(|error| failed("read", folder, error))?,
    };
    for entry in entries.flatten() {
        let found = entry.file_name().to_string_lossy().into_owned();
        // With the files set aside as damaged, and unfinished writes.
        let is_form_of = |name: &str| {
            found.strip_prefix('.').unwrap_or(&found) == name
                || found.starts_with(&format!("{name}.damaged-"))
                || found.starts_with(&format!(".{name}."))
        };
        if names.clone().any(is_form_of) {
            outcome.remove_file(&entry.path())?;
        }
    }
    Ok(())
}

fn all_clear(failures: impl Iterator<Item = String>) -> Result<(), String> {
    let failures: Vec<_> = failures.collect();
    if failures.is_empty() {
        Ok(())
    } else {
        Err(failures.join("; "))
    }
}
