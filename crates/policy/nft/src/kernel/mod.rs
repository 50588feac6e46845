//! nftables over netlink. The numbers are those of `linux/netfilter/nf_tables.h`.

mod read;
mod write;

use fairlead_netlink::{Bus, NETFILTER_HEADER, NFTABLES_GROUP, Socket, Subscription};

pub(crate) use self::write::Rejection;
use crate::diff::Operation;
use crate::state::TableState;
use crate::{Error, TABLE};

const SUBSYSTEM: u16 = 10;
const INET: u8 = 1;
const HEADER: [u8; NETFILTER_HEADER] = [INET, 0, 0, 0];
const FEATURE: &str = "nf_tables with the inet family (CONFIG_NF_TABLES_INET)";
/// The first attribute of every object.
const IN_TABLE: u16 = 1;

/// Each has three messages in a row: new, get and delete.
#[derive(Clone, Copy)]
enum Object {
    Table = 0,
    Chain = 3,
    Rule = 6,
    Set = 9,
    Elements = 12,
}

impl Object {
    fn add(self) -> u16 {
        SUBSYSTEM << 8 | self as u16
    }

    fn get(self) -> u16 {
        self.add() + 1
    }

    fn delete(self) -> u16 {
        self.add() + 2
    }
}

/// All that is done to the table, so that a test can stand between.
pub(crate) trait Nftables {
    /// If another program changes the table meanwhile, the monitor says so, and it is read again.
    fn read(&mut self) -> Result<TableState, Error>;
    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection>;
}

impl Nftables for Kernel {
    fn read(&mut self) -> Result<TableState, Error> {
        self.read_table()
    }

    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        self.send_batch(operations)
    }
}

/// One socket for the life of the agent: closing one after a deletion waits for the kernel's RCU.
pub(crate) struct Kernel {
    socket: Socket,
}

impl Kernel {
    pub fn open() -> Result<Self, Error> {
        let failed = |cause| Error::new("open a netfilter socket", &cause, Some(FEATURE));
        Ok(Self {
            socket: Socket::open(Bus::Netfilter).map_err(failed)?,
        })
    }

    pub fn monitor(&self) -> Result<Monitor, Error> {
        let failed = |cause| Error::new("listen for nftables changes", &cause, None);
        let subscription = Subscription::open(NFTABLES_GROUP).map_err(failed)?;
        Ok(Monitor {
            subscription,
            own_port: self.socket.port().map_err(failed)?,
        })
    }
}

/// Returns whether there was one.
pub fn remove_table() -> Result<bool, Error> {
    let mut kernel = Kernel::open()?;
    let is_there = kernel.read()?.flags.is_some();
    if is_there {
        kernel
            .commit(&[Operation::DeleteTable])
            .map_err(|rejection| rejection.error)?;
    }
    Ok(is_there)
}

/// Hears of others' changes to our table.
pub struct Monitor {
    subscription: Subscription,
    own_port: u32,
}

impl Monitor {
    /// Blocks until the table may have been changed.
    pub fn wait(&mut self) -> std::io::Result<()> {
        self.subscription.wait_for(|message| {
            message.port != self.own_port
                && message.payload.first() == Some(&INET)
                && message.attributes(NETFILTER_HEADER).text(IN_TABLE) == Some(TABLE)
        })
    }
}
