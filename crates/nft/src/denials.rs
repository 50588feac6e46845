//! The packets that the rules deny, or in an audit would: counted in the kernel, and logged at a bounded rate.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use etherparse::LaxIpSlice;
use fairlead_model::mode::Mode;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use fairlead_netlink::{Bus, Message, NETFILTER_HEADER, Request, Socket, flags};

use crate::Error;
use crate::ruleset::way;

pub(crate) const LOG_GROUP: u16 = 0xfa1e;
/// For each namespace and direction, so that a noisy one hides no other.
pub(crate) const LOGS_PER_SECOND: u64 = 10;
pub(crate) const LOG_BURST: u32 = 20;
/// From `linux/netfilter/nfnetlink_log.h`.
const CONFIGURE: u16 = 0x401;
const PAYLOAD: u16 = 9;
const PREFIX: u16 = 10;
/// Enough for the ports behind a few IPv6 extension headers.
const BYTES_COPIED: u32 = 256;

/// Whose denials one chain records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ledger {
    pub namespace: String,
    pub direction: Direction,
    pub mode: Mode,
}

impl Ledger {
    pub(crate) fn chain(&self) -> String {
        let verb = if self.mode == Mode::Audit { "audit" } else { "denied" };
        format!("{verb}_{}_{}", way(self.direction), self.namespace)
    }

    pub(crate) fn of_chain(name: &str) -> Option<Self> {
        let [verb, direction, namespace] = name.splitn(3, '_').collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            namespace: namespace.into(),
            direction: Direction::BOTH.into_iter().find(|known| way(*known) == direction)?,
            mode: [("denied", Mode::Enforce), ("audit", Mode::Audit)]
                .into_iter()
                .find(|(known, _)| *known == verb)?
                .1,
        })
    }
}

/// Turns readings of the kernel's counters, which restart with their chains, into increases.
#[derive(Debug, Default)]
pub(crate) struct Readings(BTreeMap<Ledger, u64>);

impl Readings {
    pub fn increases(&mut self, now: BTreeMap<Ledger, u64>) -> Vec<(Ledger, u64)> {
        let before = std::mem::replace(&mut self.0, now);
        let increase =
            |ledger, count: u64| count.checked_sub(before.get(ledger).copied().unwrap_or(0)).unwrap_or(count);
        self.0.iter().map(|(ledger, count)| (ledger.clone(), increase(ledger, *count))).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub ledger: Ledger,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// As in `80/tcp`, or a protocol's name or number alone.
    pub service: String,
}

pub struct DenialLog(Socket);

impl DenialLog {
    pub fn open() -> Result<Self, Error> {
        let failed = |cause| {
            Error::new(
                "listen for denied packets",
                &cause,
                Some("nfnetlink_log (CONFIG_NETFILTER_NETLINK_LOG)"),
            )
        };
        let mut socket = Socket::open(Bus::Netfilter).map_err(failed)?;
        let [high, low] = LOG_GROUP.to_be_bytes();
        let (bind, copy_packets, one_at_a_time) =
            ([1], [&BYTES_COPIED.to_be_bytes()[..], &[2, 0]].concat(), 1);
        let request = Request::one(CONFIGURE, flags::ACK, &[0, 0, high, low], |settings| {
            settings.bytes(1, &bind).bytes(2, &copy_packets).be32(5, one_at_a_time);
        });
        socket.request(request, |_| {}).map_err(|refusal| failed(refusal.error))?;
        Ok(Self(socket))
    }

    /// Blocks until some arrive.
    pub fn wait(&mut self) -> io::Result<Vec<Denial>> {
        Ok(self.0.receive()?.filter_map(denial).collect())
    }
}

fn denial(message: Message<'_>) -> Option<Denial> {
    let attributes = message.attributes(NETFILTER_HEADER);
    let (packet, _) = LaxIpSlice::from_slice(attributes.get(PAYLOAD)?).ok()?;
    let (number, transport) = (packet.payload().ip_number, packet.payload().payload);
    let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.number() == number.0);
    let service = match (protocol, transport) {
        (Some(protocol), [_, _, high, low, ..]) => {
            format!("{}/{protocol}", u16::from_be_bytes([*high, *low]))
        }
        _ => number.keyword_str().map_or_else(|| number.0.to_string(), Into::into),
    };
    Some(Denial {
        ledger: Ledger::of_chain(attributes.text(PREFIX)?)?,
        source: packet.source_addr(),
        destination: packet.destination_addr(),
        service: service.to_lowercase(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_restarts_loses_nothing_since() {
        let (ledger, mut readings) = (Ledger::of_chain("audit_out_my-shop").unwrap(), Readings::default());
        assert_eq!(
            (&*ledger.chain(), ledger.mode, ledger.direction),
            ("audit_out_my-shop", Mode::Audit, Direction::Egress)
        );
        let increases = [5, 7, 7, 3].map(|count| readings.increases([(ledger.clone(), count)].into())[0].1);
        assert_eq!(increases, [5, 2, 0, 3]);
    }
}
