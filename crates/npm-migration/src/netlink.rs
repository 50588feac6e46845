//! The netlink requests for ipsets and nftables chains. They need no `ipset` program, and they work on a table
//! that `iptables-nft` cannot print.

use std::io::{self, ErrorKind};

use fairlead_netlink::{
    AttributeWriter, Attributes, NETFILTER_HEADER, NetlinkFamily, Request, Socket, flags,
};

use crate::error::Error;

// From linux/netfilter.h and linux/netfilter/nfnetlink.h.
const NFPROTO_IPV4: u8 = 2;
const NFNL_SUBSYS_IPSET: u8 = 6;
const NFNL_SUBSYS_NFTABLES: u8 = 10;
const IPV4_HEADER: [u8; NETFILTER_HEADER] = [NFPROTO_IPV4, 0, 0, 0];

// From linux/netfilter/nf_tables.h.
const NFT_MSG_GETCHAIN: u16 = message_type(NFNL_SUBSYS_NFTABLES, 4);
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;

// From linux/netfilter/ipset/ip_set.h.
const IPSET_CMD_DESTROY: u16 = message_type(NFNL_SUBSYS_IPSET, 3);
const IPSET_CMD_LIST: u16 = message_type(NFNL_SUBSYS_IPSET, 7);
const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_TYPENAME: u16 = 3;
const IPSET_ATTR_FLAGS: u16 = 6;
const IPSET_FLAG_LIST_HEADER: u32 = 1 << 2;
const IPSET_PROTOCOL: u8 = 6;
const IPSET_ERR_BUSY: i32 = 4100;

// From linux/netlink.h and asm-generic/errno.h.
const NLA_F_NET_BYTEORDER: u16 = 1 << 14;
const EPROTONOSUPPORT: i32 = 93;

const fn message_type(subsystem: u8, command: u8) -> u16 {
    u16::from_be_bytes([subsystem, command])
}

pub(crate) struct Ipset {
    pub name: String,
    /// The set is a `list:set`, which keeps its members from being destroyed.
    pub is_list: bool,
}

/// Asks whether an nftables chain exists. The socket stays open between calls, because closing one can block
/// every writer of nftables for an RCU grace period.
#[derive(Default)]
pub(crate) struct ChainLookup(Option<Socket>);

impl ChainLookup {
    pub fn exists(&mut self, table: &str, chain: &str) -> Result<bool, Error> {
        match self.get_chain(table, chain) {
            Err(cause) if is_unsupported(&cause) => Ok(false),
            answer => answer.map_err(|cause| Error::List {
                what: "nftables chains",
                cause,
            }),
        }
    }

    /// A socket that has failed may hold unread replies, so it is not used again.
    fn get_chain(&mut self, table: &str, chain: &str) -> io::Result<bool> {
        let mut socket = self
            .0
            .take()
            .map_or_else(|| Socket::open(NetlinkFamily::Netfilter), Ok)?;
        let request = Request::one(NFT_MSG_GETCHAIN, flags::ACK, &IPV4_HEADER, |attributes| {
            attributes
                .text(NFTA_CHAIN_TABLE, table)
                .text(NFTA_CHAIN_NAME, chain);
        });
        let exists = match socket.request(request, |_| {}).map_err(|failure| failure.error) {
            Ok(()) => true,
            Err(cause) if cause.kind() == ErrorKind::NotFound => false,
            Err(cause) => return Err(cause),
        };
        self.0 = Some(socket);
        Ok(exists)
    }
}

/// Lists the chains of one IPv4 nftables table.
pub(crate) fn list_chains(table: &str) -> Result<Vec<String>, Error> {
    let request = Request::one(NFT_MSG_GETCHAIN, flags::DUMP, &IPV4_HEADER, |_| {});
    list("nftables chains", &request, |chain| {
        if chain.text(NFTA_CHAIN_TABLE)? != table {
            return None;
        }
        chain.text(NFTA_CHAIN_NAME).map(str::to_owned)
    })
}

/// Returns the sets that are still in use. It adds to `destroyed`, even if it then fails.
pub(crate) fn destroy_unused_sets(names: Vec<String>, destroyed: &mut usize) -> Result<Vec<String>, Error> {
    let mut socket = Socket::open(NetlinkFamily::Netfilter).map_err(|cause| Error::List {
        what: "ipsets",
        cause,
    })?;
    let mut in_use = Vec::new();
    for name in names {
        let request = ipset_request(IPSET_CMD_DESTROY, flags::ACK, |set| {
            set.text(IPSET_ATTR_SETNAME, &name);
        });
        match socket.request(request, |_| {}).map_err(|failure| failure.error) {
            Ok(()) => *destroyed += 1,
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) if cause.raw_os_error() == Some(IPSET_ERR_BUSY) => in_use.push(name),
            Err(cause) => return Err(Error::Destroy { name, cause }),
        }
    }
    Ok(in_use)
}

pub(crate) fn list_sets() -> Result<Vec<Ipset>, Error> {
    let request = ipset_request(IPSET_CMD_LIST, flags::DUMP, |options| {
        options.be32(IPSET_ATTR_FLAGS | NLA_F_NET_BYTEORDER, IPSET_FLAG_LIST_HEADER);
    });
    list("ipsets", &request, |set| {
        let name = set.text(IPSET_ATTR_SETNAME)?.to_owned();
        Some(Ipset {
            name,
            is_list: set.text(IPSET_ATTR_TYPENAME)? == "list:set",
        })
    })
}

fn ipset_request(command: u16, flags: u16, more: impl FnOnce(&mut AttributeWriter<'_>)) -> Request {
    Request::one(command, flags, &IPV4_HEADER, |attributes| {
        more(attributes.bytes(IPSET_ATTR_PROTOCOL, &[IPSET_PROTOCOL]));
    })
}

/// A kernel that lacks the subsystem holds nothing in it.
fn list<T>(
    what: &'static str,
    request: &Request,
    parse: impl Fn(Attributes<'_>) -> Option<T>,
) -> Result<Vec<T>, Error> {
    let listed = Socket::open(NetlinkFamily::Netfilter)
        .and_then(|mut socket| socket.dump(request, |message| parse(message.attributes(NETFILTER_HEADER))));
    match listed {
        Err(cause) if is_unsupported(&cause) => Ok(Vec::new()),
        listed => listed.map_err(|cause| Error::List { what, cause }),
    }
}

/// nfnetlink answers EINVAL for a subsystem that it cannot load.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
        || error.raw_os_error() == Some(EPROTONOSUPPORT)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use fairlead_testkit::{Netns, require};

    use super::*;

    #[test]
    fn a_subsystem_that_the_kernel_lacks_is_empty_and_other_failures_are_errors() {
        let netns = require!(Netns::new("npm"));
        const UNASSIGNED_SUBSYSTEM: u16 = message_type(200, 0);
        let ask = |command| {
            let request = Request::one(command, flags::DUMP, &IPV4_HEADER, |_| {});
            netns.enter(|| list("things", &request, |_| Some(())))
        };
        assert_eq!(ask(UNASSIGNED_SUBSYSTEM).unwrap(), []);
        // This request lacks the protocol version that ipset requires.
        assert!(ask(IPSET_CMD_LIST).is_err());
    }
}
