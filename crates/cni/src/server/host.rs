//! What the node shows of a sandbox.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::UnixDatagram;

use crate::wire::{Add, NetnsFile};
use fairlead_netlink::{Bus, Socket, route};
use rustix::io::Errno;
use rustix::net::netdevice;

use super::bindings::Witness;

/// The node's ends of a new sandbox's links: those that the result names, and, since not every plugin
/// names them, those of its host routes.
pub(super) fn links(add: &Add) -> BTreeSet<u32> {
    let (Ok(mut socket), host) = (Socket::open(Bus::Route), Host::new()) else {
        return BTreeSet::new();
    };
    let mut links: BTreeSet<_> = add
        .host_interfaces
        .iter()
        .filter_map(|name| host.index_of(name))
        .collect();
    links.extend(
        add.addresses
            .iter()
            .filter_map(|address| route::link_of_host_route(&mut socket, *address)),
    );
    links.retain(|index| route::is_paired(&mut socket, *index));
    links
}

/// Any socket will do to ask about the links of its namespace.
pub(super) struct Host(Option<UnixDatagram>);

impl Host {
    pub fn new() -> Self {
        Self(UnixDatagram::unbound().ok())
    }

    fn index_of(&self, name: &str) -> Option<u32> {
        netdevice::name_to_index(self.0.as_ref()?, name).ok()
    }
}

impl Witness for Host {
    fn link_is_gone(&self, index: u32) -> bool {
        self.0
            .as_ref()
            .is_some_and(|socket| netdevice::index_to_name(socket, index) == Err(Errno::NODEV))
    }

    fn netns_is_gone(&self, file: &NetnsFile) -> bool {
        file.path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
            && NetnsFile::at(&file.path).as_ref() == Some(file)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_missing_namespace_file_counts_only_in_the_very_folder_that_held_it() {
        let root = tempfile::tempdir().unwrap();
        let (folder, path) = (root.path().join("netns"), root.path().join("netns/c1"));
        fs::create_dir(&folder)
            .and_then(|()| fs::write(&path, ""))
            .unwrap();
        let file = NetnsFile::at(&path).unwrap();
        let is_gone = || Host::new().netns_is_gone(&file);
        assert!(!is_gone());
        fs::remove_file(&path).unwrap();
        assert!(is_gone());
        fs::rename(&folder, root.path().join("out-of-sight")).unwrap();
        assert!(!is_gone());
        fs::create_dir(&folder).unwrap();
        assert!(!is_gone());
    }
}
