//! The learned addresses, which three threads share, and their way into the kernel.
//!
//! An element is always written under the lock, as the cache has it at that moment, so writes cannot cross.
//! Long jobs take the lock anew for each element. It is fair, so an answer waits for one write, or for one copy
//! of the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use etherparse::LaxIpSlice;
use fairlead_model::address::Family;
use fairlead_model::dns::PROTOCOLS;
use fairlead_model::domain::DomainPattern;
use fairlead_netlink::QueuedPacket;
use fairlead_policy_dns::{Cache, Element};
use parking_lot::{FairMutex, FairMutexGuard};

use super::metrics::DnsMetrics;
use super::sets::{learned_key, learned_set_name};
use crate::encode::dns::WATCHDOG_SET;
use crate::kernel::{Kernel, MessageError, Nftables, TableId};
use crate::loopback::SetWriter;
use crate::state;

#[derive(Clone)]
pub(crate) struct Learned(Arc<FairMutex<State>>);

pub(super) struct State {
    pub cache: Cache,
    /// This maps the name of each pattern's set to it.
    pub patterns: BTreeMap<String, DomainPattern>,
    /// This maps each pod's link to the pod's addresses.
    pub senders: BTreeMap<u32, BTreeSet<IpAddr>>,
    /// These sockets are not the back end's, which may be waiting for a large commit.
    pub kernel: Option<Kernel>,
    pub set_writer: Option<SetWriter>,
    pub watchdog_writer: Option<SetWriter>,
    /// No rule dropped a message that had the main table's secret.
    pub has_leaked_secret: bool,
    /// Each is the result of the last such write.
    pub set_error: Option<String>,
    pub watchdog_error: Option<String>,
    pub metrics: DnsMetrics,
}

impl fmt::Debug for Learned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Learned")
    }
}

#[cfg(test)]
impl Default for Learned {
    fn default() -> Self {
        Self::new(
            Cache::new(Default::default()),
            DnsMetrics::new(&Default::default()),
        )
    }
}

impl Learned {
    pub(super) fn new(cache: Cache, metrics: DnsMetrics) -> Self {
        Self(Arc::new(FairMutex::new(State {
            cache,
            patterns: BTreeMap::new(),
            senders: BTreeMap::new(),
            kernel: None,
            set_writer: None,
            watchdog_writer: None,
            has_leaked_secret: false,
            set_error: None,
            watchdog_error: None,
            metrics,
        })))
    }

    /// Returns the name by which the pod at `pod` last looked `address` up, whether or not a rule allows it.
    pub fn name_of(&self, pod: IpAddr, address: IpAddr) -> Option<String> {
        self.lock().cache.name_of(pod, address).map(Into::into)
    }

    /// Returns the patterns under which the pod at `pod` has learned `address`.
    pub fn patterns_of(&self, pod: IpAddr, address: IpAddr) -> Vec<DomainPattern> {
        self.lock().cache.patterns_of(pod, address).cloned().collect()
    }

    pub fn set_has(&self, set: &str, pod: IpAddr, address: IpAddr) -> bool {
        let state = self.lock();
        state.patterns.get(set).is_some_and(|pattern| {
            let pattern = pattern.clone();
            state.cache.contains(&Element {
                pod,
                pattern,
                address,
            })
        })
    }

    pub(super) fn lock(&self) -> FairMutexGuard<'_, State> {
        self.0.lock()
    }

    /// Adds those elements to the kernel that the cache has, and deletes the others.
    pub(super) fn write(&self, elements: impl IntoIterator<Item = Element>) {
        for element in elements {
            self.lock().write(&element);
        }
    }

    /// When this returns, the packet's addresses are in the kernel.
    pub(super) fn observe(&self, packet: &QueuedPacket<'_>) {
        let mut state = self.lock();
        state.metrics.held.inc();
        if state.is_forged(packet) {
            return;
        }
        let changes = state.cache.observe(packet.bytes, Instant::now());
        for element in changes.delete.iter().chain(&changes.add) {
            state.write(element);
        }
        state.metrics.learned.inc_by(changes.add.len() as u64);
        state.show_metrics();
    }
}

impl State {
    pub fn show_metrics(&self) {
        self.metrics.show_cache(self.cache.stats());
    }

    pub fn renew_watchdog(&mut self) {
        let (Some(kernel), Some(writer)) = (&mut self.kernel, &self.watchdog_writer) else {
            return;
        };
        let renewed = PROTOCOLS.into_iter().try_for_each(|protocol| {
            let element = state::Element::new([protocol.number()]);
            let message = writer.message(WATCHDOG_SET, &element, true);
            message.map_or(Ok(()), |message| {
                kernel.with_table(TableId::DNS, |kernel| kernel.send_message(&message))
            })
        });
        self.watchdog_error = renewed.err().map(|error| error.to_string());
    }

    /// The source check drops such a packet, except in an audit or an exempt namespace.
    fn is_forged(&self, packet: &QueuedPacket<'_>) -> bool {
        let Some(own) = packet.link.and_then(|link| self.senders.get(&link)) else {
            return false;
        };
        !LaxIpSlice::from_slice(packet.bytes).is_ok_and(|(ip, _)| own.contains(&ip.source_addr()))
    }

    /// A set that the table lacks is filled once it is there.
    fn write(&mut self, element: &Element) {
        let (Some(kernel), Some(writer)) = (&mut self.kernel, &self.set_writer) else {
            return;
        };
        let set = learned_set_name(&element.pattern, Family::of(element.pod));
        let key = learned_key(element.pod, element.address);
        let Some(message) = writer.message(&set, &key, self.cache.contains(element)) else {
            return;
        };
        let error = kernel.send_message(&message).err();
        self.has_leaked_secret |= matches!(error, Some(MessageError::Delivered));
        self.metrics.write_failures.inc_by(error.is_some().into());
        self.set_error = error.map(|error| error.to_string());
    }
}
