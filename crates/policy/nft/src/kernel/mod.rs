//! Reads, writes and monitors the nftables table over netlink.

mod loopback;
mod read;
mod write;

use std::io;
use std::net::UdpSocket;

use fairlead_netlink::{NETFILTER_HEADER, NFTABLES_GROUP, NetlinkFamily, Socket, Subscription};

pub(crate) use self::loopback::MessageError;
pub(crate) use self::write::Rejection;
use crate::diff::Operation;
use crate::loopback::Message;
use crate::state::TableState;
use crate::uapi::*;
use crate::{Error, TABLE};

const FEATURE: &str = "nf_tables with the inet family (CONFIG_NF_TABLES_INET)";
/// Chains, rules, sets and elements all name their table in the attribute that holds a table's own name.
const IN_TABLE: u16 = NFTA_TABLE_NAME;

/// Names one of our tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TableId {
    family: u8,
    name: &'static str,
}

impl TableId {
    pub const MAIN: Self = Self {
        family: NFPROTO_INET,
        name: TABLE,
    };
    /// This and the next exist only where pods are on a bridge; see [`crate::bridge_ports`].
    pub const PORTS: Self = Self {
        family: NFPROTO_NETDEV,
        name: TABLE,
    };
    pub const BRIDGES: Self = Self {
        family: NFPROTO_INET,
        name: "fairlead-bridges",
    };
    /// These two exist only while tc redirects a bridged pod's packets. `physdev` refuses the `inet` family.
    pub const REDIRECTED4: Self = Self {
        family: NFPROTO_IPV4,
        name: "fairlead-tags",
    };
    pub const REDIRECTED6: Self = Self {
        family: NFPROTO_IPV6,
        name: "fairlead-tags",
    };
    /// This exists only while some pod has a `domainNames` rule; see [`crate::dns`].
    pub const DNS: Self = Self {
        family: NFPROTO_INET,
        name: "fairlead-dns",
    };
    /// This exists only while some pod's allowed flows are recorded; see [`crate::flows`].
    pub const FLOWS: Self = Self {
        family: NFPROTO_INET,
        name: "fairlead-flows",
    };
    pub const ALL: [Self; 7] = [
        Self::MAIN,
        Self::DNS,
        Self::FLOWS,
        Self::PORTS,
        Self::BRIDGES,
        Self::REDIRECTED4,
        Self::REDIRECTED6,
    ];

    fn header(self) -> [u8; NETFILTER_HEADER] {
        netfilter_header(self.family, 0)
    }
}

impl std::fmt::Display for TableId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let family = match self.family {
            NFPROTO_INET => "inet",
            NFPROTO_IPV4 => "ip",
            NFPROTO_IPV6 => "ip6",
            _ => "netdev",
        };
        write!(f, "{family} {}", self.name)
    }
}

fn message_type(message: u16) -> u16 {
    netfilter_message(NFNL_SUBSYS_NFTABLES, message)
}

/// The table's reads and writes. Tests implement it to inject failures.
pub(crate) trait Nftables {
    /// If another program changes the table meanwhile, the monitor says so, and it is read again.
    fn read(&mut self) -> Result<TableState, Error>;
    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection>;
    /// Changes one set element with no commit.
    fn send_message(&mut self, message: &Message<'_>) -> Result<(), MessageError>;
}

impl Nftables for Kernel {
    fn read(&mut self) -> Result<TableState, Error> {
        self.read_table()
    }

    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        self.send_batch(operations)
    }

    fn send_message(&mut self, message: &Message<'_>) -> Result<(), MessageError> {
        self.send_and_check(message)
    }
}

/// One socket serves for the life of the agent, because closing one after a deletion waits for the kernel's
/// RCU.
pub(crate) struct Kernel {
    socket: Socket,
    loopback: io::Result<UdpSocket>,
    table: TableId,
}

impl Kernel {
    pub fn open() -> Result<Self, Error> {
        let failed = |cause| Error::new("open a netfilter socket", &cause, Some(FEATURE));
        Ok(Self {
            socket: Socket::open(NetlinkFamily::Netfilter).map_err(failed)?,
            loopback: loopback::open_socket(),
            table: TableId::MAIN,
        })
    }

    /// Works on another table through the same socket, so that the monitor knows the changes as ours.
    pub fn with_table<T>(&mut self, table: TableId, work: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.table, table);
        let result = work(self);
        self.table = usual;
        result
    }

    pub fn monitor(&self) -> Result<Monitor, Error> {
        let failed = |cause| Error::new("listen for nftables changes", &cause, None);
        let subscription = Subscription::open(NFTABLES_GROUP).map_err(failed)?;
        // Our own large batches would overflow the queue, and each overflow costs a read of the whole table.
        let own_port = self.socket.port().map_err(failed)?;
        subscription.ignore_port(own_port).map_err(failed)?;
        Ok(Monitor {
            subscription,
            own_port,
        })
    }
}

/// Listens for other programs' changes to our table.
pub(crate) struct Monitor {
    subscription: Subscription,
    own_port: u32,
}

impl Monitor {
    /// Blocks until the table may have been changed.
    pub fn wait(&mut self) -> io::Result<()> {
        self.subscription.wait_for(|message| {
            let is_about = |table: TableId| {
                message.payload.first() == Some(&table.family)
                    && message.attributes(NETFILTER_HEADER).text(IN_TABLE) == Some(table.name)
            };
            message.port != self.own_port && TableId::ALL.into_iter().any(is_about)
        })
    }
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use fairlead_testkit::{Netns, require};

    use super::*;

    #[test]
    fn only_other_sockets_changes_reach_the_monitors_queue() {
        let netns = require!(Netns::new("monitor"));
        let open = || netns.enter(Kernel::open).unwrap();
        let mut ours = open();
        let [first, second] = [(); 2].map(|()| netns.enter(|| ours.monitor()).unwrap());
        assert!(ours.commit(&[Operation::AddTable]).is_ok());
        assert!(!first.subscription.has_notification(|_| true).unwrap());
        assert!(open().commit(&[Operation::DeleteTable]).is_ok());
        assert!(second.subscription.has_notification(|_| true).unwrap());
    }
}
