//! Links, and the namespaces to which they lead.

use std::collections::BTreeSet;
use std::io;

use super::{INDEX_OFFSET, interface_index};
use crate::{Message, Request, Socket, flags};

/// The kernel removes both ends of these with the sandbox. A bridge, say, comes and goes by itself.
const PAIRED_KINDS: [&str; 2] = ["veth", "netkit"];

const ENODEV: i32 = 19;
const AF_UNSPEC: u8 = 0;

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
/// This is the size of `struct ifinfomsg`.
pub const LINK_HEADER: usize = 16;
const IFLA_IFNAME: u16 = 3;
const IFLA_LINK: u16 = 5;
const IFLA_MASTER: u16 = 10;
const IFLA_LINKINFO: u16 = 18;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_TARGET_NETNSID: u16 = 46;
const IFLA_INFO_KIND: u16 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 8;

const RTM_GETNSID: u16 = 90;
/// This is the size of `struct rtgenmsg`, with its padding.
const NSID_HEADER: usize = 4;
const NETNSA_NSID: u16 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// A physical interface has none, and neither has loopback.
    pub kind: Option<String>,
    /// The bridge, bond or VRF of which this link is a port.
    pub master: Option<u32>,
    /// The other end's index, in its own namespace.
    pub peer: Option<u32>,
    /// `None` if that is ours, or is being destroyed.
    pub peer_namespace: Option<i32>,
}

impl Link {
    fn of(message: Message<'_>) -> Option<Self> {
        let link = message.attributes(LINK_HEADER);
        Some(Self {
            index: interface_index(message)?,
            // A name need not be UTF-8.
            name: link.text(IFLA_IFNAME).unwrap_or_default().into(),
            kind: link.nested(IFLA_LINKINFO).text(IFLA_INFO_KIND).map(Into::into),
            master: link.array(IFLA_MASTER).map(u32::from_ne_bytes),
            peer: link.array(IFLA_LINK).map(u32::from_ne_bytes),
            peer_namespace: link
                .array(IFLA_LINK_NETNSID)
                .map(i32::from_ne_bytes)
                .filter(|id| *id >= 0),
        })
    }

    pub fn is_paired(&self) -> bool {
        self.kind
            .as_deref()
            .is_some_and(|kind| PAIRED_KINDS.contains(&kind))
    }

    pub fn is_bridge(&self) -> bool {
        self.kind.as_deref() == Some("bridge")
    }
}

pub fn links(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let request = Request::one(RTM_GETLINK, flags::DUMP, &[0; LINK_HEADER], |out| {
        out.bytes(IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
    });
    socket.dump(&request, Link::of)
}

pub fn paired_links(socket: &mut Socket) -> io::Result<Vec<Link>> {
    Ok(links(socket)?.into_iter().filter(Link::is_paired).collect())
}

/// Looks up a link in the namespace with this ID, or else in ours.
pub fn link(socket: &mut Socket, namespace: Option<i32>, index: u32) -> Option<Link> {
    let mut header = [0; LINK_HEADER];
    header[INDEX_OFFSET..][..size_of::<u32>()].copy_from_slice(&index.to_ne_bytes());
    let request = Request::one(RTM_GETLINK, flags::ACK, &header, |out| {
        if let Some(id) = namespace {
            out.bytes(IFLA_TARGET_NETNSID, &id.to_ne_bytes());
        }
    });
    let mut link = None;
    _ = socket.request(request, |message| link = Link::of(message));
    link
}

/// Returns `None` if no link has that name.
pub fn link_index(socket: &mut Socket, name: &str) -> io::Result<Option<u32>> {
    let request = Request::one(RTM_GETLINK, flags::ACK, &[0; LINK_HEADER], |out| {
        out.text(IFLA_IFNAME, name);
    });
    let mut index = None;
    match socket.request(request, |link| index = interface_index(link)) {
        Err(failure) if failure.error.raw_os_error() != Some(ENODEV) => Err(failure.error),
        _ => Ok(index),
    }
}

pub fn is_link_change(message: Message<'_>) -> bool {
    matches!(message.kind, RTM_NEWLINK | RTM_DELLINK)
}

/// A link that only leaves its bridge is announced in the same way, but under the bridge's address family.
pub fn deleted_link(message: Message<'_>) -> Option<u32> {
    interface_index(message)
        .filter(|_| message.kind == RTM_DELLINK && message.payload.first() == Some(&AF_UNSPEC))
}

/// Returns whether a live namespace has this ID in ours.
pub fn has_namespace(socket: &mut Socket, id: i32) -> io::Result<bool> {
    let request = Request::one(RTM_GETNSID, flags::ACK, &[0; NSID_HEADER], |out| {
        _ = out.bytes(NETNSA_NSID, &id.to_ne_bytes())
    });
    match socket.request(request, |_| {}) {
        Ok(()) => Ok(true),
        Err(failure) if failure.error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(failure) => Err(failure.error),
    }
}

pub fn namespace_ids(socket: &mut Socket) -> io::Result<BTreeSet<i32>> {
    let request = Request::one(RTM_GETNSID, flags::DUMP, &[0; NSID_HEADER], |_| {});
    let ids = socket.dump(&request, |message| {
        let id = message.attributes(NSID_HEADER).array(NETNSA_NSID)?;
        Some(i32::from_ne_bytes(id))
    })?;
    Ok(ids.into_iter().collect())
}
