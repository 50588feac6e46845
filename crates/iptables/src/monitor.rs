//! The kernel's announcements of nftables changes, which cover iptables-nft but not iptables-legacy.

use std::io;

const NETLINK_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const ATTRIBUTE_HEADER: usize = 4;
const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFPROTO_IPV4: u8 = 2;
/// `NFTA_TABLE_NAME`, `NFTA_CHAIN_TABLE` and `NFTA_RULE_TABLE` alike.
const NFTA_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
/// The kernel packs announcements into datagrams of 8 KiB at most.
const DATAGRAM_LIMIT: usize = 64 * 1024;

/// Listens for changes to some chains of one IPv4 table.
pub struct Monitor {
    socket: socket::Socket,
    interest: Interest,
    buffer: Vec<u8>,
}

impl Monitor {
    /// Changes from now on are queued, so open this before the first read of the rules.
    pub fn open(table: &'static str, chains: &'static [&'static str]) -> io::Result<Self> {
        let (socket, buffer) = (socket::Socket::subscribe()?, vec![0; DATAGRAM_LIMIT]);
        Ok(Self { socket, interest: Interest { table, chains }, buffer })
    }

    /// Blocks until one of the chains may have changed.
    pub fn wait(&mut self) -> io::Result<()> {
        loop {
            match self.socket.receive(&mut self.buffer)? {
                Some(datagram) if !self.interest.touched_by(datagram) => {}
                // What was lost may have concerned us.
                Some(_) | None => return Ok(()),
            }
        }
    }
}

struct Interest {
    table: &'static str,
    chains: &'static [&'static str],
}

impl Interest {
    fn touched_by(&self, datagram: &[u8]) -> bool {
        let length = |message: &[u8]| usize::try_from(u32::from_ne_bytes(*message.first_chunk()?)).ok();
        records(datagram, NETLINK_HEADER, length)
            .any(|message| self.touched_by_message(message) == Some(true))
    }

    fn touched_by_message(&self, message: &[u8]) -> Option<bool> {
        let [subsystem, kind] = u16_at(message, 4)?.to_be_bytes();
        let family = *message.get(NETLINK_HEADER)?;
        let attributes = message.get(NETLINK_HEADER + NETFILTER_HEADER..)?;
        if u16::from(subsystem) != NFNL_SUBSYS_NFTABLES || family != NFPROTO_IPV4 {
            return None;
        }
        // The NEW and DEL messages of each object, from `enum nf_tables_msg_types`.
        let chain_attribute = match kind {
            0 | 2 => None,
            3 | 5 => Some(NFTA_CHAIN_NAME),
            6 | 8 => Some(NFTA_RULE_CHAIN),
            _ => return None,
        };
        let is_our_chain =
            |attribute| text(attributes, attribute).is_some_and(|name| self.chains.contains(&name));
        Some(text(attributes, NFTA_TABLE)? == self.table && chain_attribute.is_none_or(is_our_chain))
    }
}

fn text(attributes: &[u8], wanted: u16) -> Option<&str> {
    let length = |attribute: &[u8]| u16_at(attribute, 0).map(usize::from);
    let attribute = records(attributes, ATTRIBUTE_HEADER, length).find(|a| u16_at(a, 2) == Some(wanted))?;
    str::from_utf8(attribute.get(ATTRIBUTE_HEADER..)?.strip_suffix(&[0])?).ok()
}

/// Netlink's framing, for messages and attributes alike: a length that counts its header, padded to 4.
fn records(
    mut bytes: &[u8],
    header: usize,
    length: impl Fn(&[u8]) -> Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(bytes).filter(|&length| length >= header)?)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(target_os = "linux")]
mod socket {
    use std::io;
    use std::os::fd::OwnedFd;

    use rustix::io::{Errno, retry_on_intr};
    use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
    use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};

    const NFNLGRP_NFTABLES: u32 = 7;
    /// Room for a kube-proxy sync. An overflow costs only one needless check.
    const QUEUE_BYTES: usize = 2 << 20;

    pub struct Socket(OwnedFd);

    impl Socket {
        pub fn subscribe() -> io::Result<Self> {
            let fd = net::socket_with(
                AddressFamily::NETLINK,
                SocketType::RAW,
                SocketFlags::CLOEXEC,
                Some(NETFILTER),
            )?;
            sockopt::set_socket_recv_buffer_size_force(&fd, QUEUE_BYTES)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(&fd, QUEUE_BYTES))?;
            net::bind(&fd, &SocketAddrNetlink::new(0, 1 << (NFNLGRP_NFTABLES - 1)))?;
            Ok(Self(fd))
        }

        /// The next datagram, or `None` if announcements were lost.
        pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
            match retry_on_intr(|| net::recv(&self.0, &mut *buffer, RecvFlags::TRUNC)) {
                Ok((_, length)) => Ok(buffer.get(..length)),
                Err(Errno::NOBUFS) => {
                    self.discard_backlog(buffer);
                    Ok(None)
                }
                Err(errno) => Err(errno.into()),
            }
        }

        /// After an overflow the kernel drops announcements, without another error, until the queue is
        /// empty. Emptying it before the caller reads the rules leaves no change unseen.
        fn discard_backlog(&self, buffer: &mut [u8]) {
            while retry_on_intr(|| net::recv(&self.0, &mut *buffer, RecvFlags::DONTWAIT)).is_ok() {}
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod socket {
    use std::io;

    pub enum Socket {}

    impl Socket {
        pub fn subscribe() -> io::Result<Self> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub fn receive<'a>(&self, _: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
            match *self {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW_CHAIN: u16 = 3;
    const DELETE_TABLE: u16 = 2;
    const DELETE_RULE: u16 = 8;
    const NAT: Interest = Interest { table: "nat", chains: &["POSTROUTING"] };

    fn message(kind: u16, family: u8, names: &[(u16, &str)]) -> Vec<u8> {
        let mut body = vec![family, 0, 0, 0];
        for (attribute, name) in names {
            body.extend((name.len() as u16 + 5).to_ne_bytes());
            body.extend(attribute.to_ne_bytes());
            body.extend(name.bytes());
            body.resize((body.len() + 1).next_multiple_of(4), 0);
        }
        let length = (body.len() as u32 + 16).to_ne_bytes();
        [&length[..], &(0x0a00 | kind).to_ne_bytes(), &[0; 10], &body].concat()
    }

    #[test]
    fn hears_only_of_its_own_table_and_chains() {
        for (message, heard) in [
            (message(DELETE_RULE, 2, &[(1, "nat"), (2, "POSTROUTING")]), true),
            (message(NEW_CHAIN, 2, &[(1, "nat"), (3, "POSTROUTING")]), true),
            (message(DELETE_TABLE, 2, &[(1, "nat")]), true),
            (message(DELETE_RULE, 2, &[(1, "nat"), (2, "KUBE-POSTROUTING")]), false),
            (message(DELETE_RULE, 2, &[(1, "mangle"), (2, "POSTROUTING")]), false),
            (message(DELETE_RULE, 10, &[(1, "nat"), (2, "POSTROUTING")]), false),
        ] {
            assert_eq!(NAT.touched_by(&message), heard, "{message:?}");
        }
    }

    #[test]
    fn reads_every_message_of_a_datagram_and_stops_at_a_cut() {
        let datagram = ["filter", "nat"].map(|table| message(DELETE_TABLE, 2, &[(1, table)])).concat();
        assert!(NAT.touched_by(&datagram));
        assert!((0..datagram.len()).all(|cut| !NAT.touched_by(&datagram[..cut])));
        assert!(!NAT.touched_by(&[0; 64]));
    }
}
