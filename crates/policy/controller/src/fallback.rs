//! Decides from saved state whether a pod may start while the agent is down. It runs in the CNI plugin.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state;

use crate::checkpoint;
use crate::namespace_list::{self, SavedNamespaces};

/// Why a pod must wait for the agent. The text reaches the pod's Events.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the pod must wait for it, since the namespace {0} has a policy or is new to it")]
    NotListed(String),
    #[error("the pod must wait for it, since {path} cannot be read: {error}")]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("the pod must wait for it, since its list of namespaces without a policy is out of date")]
    Stale,
    #[error("the pod needs another address, since the rules of an earlier pod still apply to {0}")]
    AddressHasRules(IpAddr),
}

pub fn check(
    state_dir: &Path,
    cni_socket: &Path,
    namespace: &str,
    addresses: &BTreeSet<IpAddr>,
) -> Result<(), Refusal> {
    let is_set = |marker| StaleMarker::new(marker, state_dir, cni_socket).is_set();
    let list: SavedNamespaces = read(state_dir, namespace_list::FILE, |path| {
        state::read(path, namespace_list::VERSION)
    })?;
    if !list.contains(namespace) {
        return Err(Refusal::NotListed(namespace.into()));
    }
    let plan = read(state_dir, checkpoint::FILE, checkpoint::read)?;
    let plan = plan
        .filter(|_| !is_set(namespace_list::BEHIND))
        .ok_or(Refusal::Stale)?;
    if list.enforces_none {
        return Ok(());
    }

    // At such an address the pod would be isolated as its last owner was, or be admitted in its place.
    let isolated = plan.endpoints.values().filter(|pod| pod.profile.is_isolated());
    let peers = plan.peer_sets.values().map(|set| &set.members);
    let mut unsaved = BTreeSet::new();
    if is_set(checkpoint::BEHIND) {
        unsaved = read(
            state_dir,
            fairlead_sandbox::STATE_FILE,
            fairlead_sandbox::saved_addresses,
        )?;
    }
    let mut with_rules = isolated.map(|pod| &pod.addresses).chain(peers).chain([&unsaved]);
    match with_rules.find_map(|set| set.intersection(addresses).next()) {
        Some(address) => Err(Refusal::AddressHasRules(*address)),
        None => Ok(()),
    }
}

fn read<T>(dir: &Path, name: &str, load: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Refusal> {
    let path = dir.join(name);
    load(&path).map_err(|error| Refusal::Unreadable { path, error })
}
