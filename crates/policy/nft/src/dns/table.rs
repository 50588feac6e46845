//! Keeps the table `inet fairlead-dns`. It is apart from the main table, so that a kernel that cannot queue
//! still isolates pods.

use fairlead_model::dns::PROTOCOLS;

use crate::bridge_ports::commit;
use crate::encode::dns::{self as encode, QueueStatement, Selection, WATCHDOG_SET};
use crate::enforcer::Stats;
use crate::kernel::{Kernel, Nftables, TableId};
use crate::loopback::SetWriter;
use crate::state::{Element, TableState};
use crate::{Error, diff, probe};

const FEATURE: &str = "nft_queue (CONFIG_NFT_QUEUE), or nft_compat with the NFQUEUE target";

#[derive(Default)]
pub(super) struct QueueTable {
    /// This is the table as it was last written, or `None` if that is not known.
    installed: Option<TableState>,
    statement: Option<QueueStatement>,
}

impl QueueTable {
    /// Finds out how this kernel queues packets. A dry run is no commit, so retries disturb no other program.
    pub fn probe(&mut self, kernel: &mut Kernel) -> Result<QueueStatement, Error> {
        if let Some(known) = self.statement {
            return Ok(known);
        }
        let statement = first_that_loads(|statement| {
            let table = encode::table(&Selection::default(), statement, 0);
            kernel.dry_run(probe::SCRATCH_TABLE, &diff::replacement(&table))
        })?;
        Ok(*self.statement.insert(statement))
    }

    /// Stops an earlier run's rules from queueing, since the kernel drops packets while a queue is half set up.
    pub fn pause(kernel: &mut Kernel) -> Result<(), Error> {
        kernel.with_table(TableId::DNS, |kernel| {
            let writer = SetWriter::new(&kernel.read()?)?;
            for protocol in PROTOCOLS {
                let element = Element::new([protocol.number()]);
                if let Some(message) = writer.message(WATCHDOG_SET, &element, false) {
                    // The renewal that follows reports a failure of the same kind.
                    _ = kernel.send_message(&message);
                }
            }
            Ok(())
        })
    }

    /// Returns the writer of the watchdog's set, if that may have changed.
    pub fn write(
        &mut self,
        kernel: &mut Kernel,
        selection: &Selection,
        queue_number: u16,
        may_have_drifted: bool,
        stats: &mut Stats,
    ) -> Result<Option<SetWriter>, Error> {
        let mut wanted = encode::table(selection, self.probe(kernel)?, queue_number);
        let expected = self.installed.take().filter(|table| table.flags.is_some());
        kernel.with_table(TableId::DNS, |kernel| {
            let is_known = expected.is_some() && !may_have_drifted;
            let installed = match expected.clone().filter(|_| is_known) {
                Some(expected) => expected,
                None => kernel.read()?,
            };
            let mut writer = SetWriter::new(&installed)?;
            writer.add_base_chain(&mut wanted);
            writer.add_set_rules(&mut wanted, &installed, |name| name == WATCHDOG_SET);
            commit(kernel, &installed, &wanted, stats)?;
            if expected.is_some_and(|expected| expected != installed) {
                tracing::warn!(
                    "the table {} was missing or changed; it is restored",
                    TableId::DNS
                );
                stats.repairs += 1;
            }
            self.installed = Some(wanted);
            Ok((!is_known).then_some(writer))
        })
    }

    pub fn remove(
        &mut self,
        kernel: &mut Kernel,
        may_have_drifted: bool,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let none = TableState::default();
        if self.installed.take().as_ref() != Some(&none) || may_have_drifted {
            kernel.with_table(TableId::DNS, |kernel| {
                let installed = kernel.read()?;
                commit(kernel, &installed, &none, stats)
            })?;
        }
        self.installed = Some(none);
        Ok(())
    }
}

fn first_that_loads(
    mut load: impl FnMut(QueueStatement) -> Result<(), Error>,
) -> Result<QueueStatement, Error> {
    let mut attempt = |statement| load(statement).map(|()| statement);
    attempt(QueueStatement::Native)
        .or_else(|_| attempt(QueueStatement::Compat))
        .map_err(|error| match error {
            Error::Other { cause, .. } | Error::Feature { cause, .. } => Error::Feature {
                attempt: "queue DNS answers".into(),
                cause,
                feature: FEATURE,
            },
            error => error,
        })
}
