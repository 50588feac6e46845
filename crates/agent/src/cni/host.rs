//! What the node shows of a sandbox.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::unix::net::UnixDatagram;

use fairlead_cni::wire::{Add, NetnsFile};
use fairlead_netlink::{Bus, Request, Socket, flags};
use rustix::io::Errno;
use rustix::net::netdevice;

use super::bindings::Witness;

const RTM_GETLINK: u16 = 18;
const LINK_HEADER: usize = 16;
const IFLA_LINKINFO: u16 = 18;
const IFLA_INFO_KIND: u16 = 1;
const RTM_GETROUTE: u16 = 26;
const ROUTE_HEADER: usize = 12;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// The kernel removes both ends of these with the sandbox. A bridge, say, comes and goes by itself.
const PAIRED_KINDS: [&str; 2] = ["veth", "netkit"];

/// The node's ends of a new sandbox's links: those that the result names, and, since not every plugin
/// names them, those of its host routes.
pub(super) fn links(add: &Add) -> BTreeSet<u32> {
    let (Ok(mut socket), host) = (Socket::open(Bus::Route), Host::new()) else { return BTreeSet::new() };
    let mut links: BTreeSet<_> = add.host_interfaces.iter().filter_map(|name| host.index_of(name)).collect();
    links.extend(add.addresses.iter().filter_map(|address| host_route(&mut socket, *address)));
    links.retain(|index| is_paired(&mut socket, *index));
    links
}

/// The link of a route to this address alone.
fn host_route(socket: &mut Socket, address: IpAddr) -> Option<u32> {
    let (family, bits, octets) = match address {
        IpAddr::V4(address) => (AF_INET, 32, address.octets().to_vec()),
        IpAddr::V6(address) => (AF_INET6, 128, address.octets().to_vec()),
    };
    let header = [&[family, bits, 0, 0, 0, 0, 0, 0][..], &RTM_F_FIB_MATCH.to_ne_bytes()].concat();
    let request = Request::one(RTM_GETROUTE, flags::ACK, &header, |out| _ = out.bytes(RTA_DST, &octets));
    let mut link = None;
    let answered = socket.request(request, |route| {
        link = route.attributes(ROUTE_HEADER).array(RTA_OIF).filter(|_| route.payload.get(1) == Some(&bits));
    });
    answered.ok().and(link).map(u32::from_ne_bytes)
}

fn is_paired(socket: &mut Socket, index: u32) -> bool {
    let mut header = [0; LINK_HEADER];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    let mut paired = false;
    _ = socket.request(Request::one(RTM_GETLINK, flags::ACK, &header, |_| {}), |link| {
        let kind = link.attributes(LINK_HEADER).nested(IFLA_LINKINFO).text(IFLA_INFO_KIND);
        paired = kind.is_some_and(|kind| PAIRED_KINDS.contains(&kind));
    });
    paired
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
        self.0.as_ref().is_some_and(|socket| netdevice::index_to_name(socket, index) == Err(Errno::NODEV))
    }

    fn netns_is_gone(&self, file: &NetnsFile) -> bool {
        file.path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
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
        fs::create_dir(&folder).and_then(|()| fs::write(&path, "")).unwrap();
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
