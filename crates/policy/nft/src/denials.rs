//! Counts and logs the packets that the rules deny, or in an audit would deny.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::LaxIpSlice;
use fairlead_model::mode::Mode;
use fairlead_model::policy::Direction;
use fairlead_model::ports::Protocol;
use fairlead_netlink::{AttributeWriter, Message, NETFILTER_HEADER, NetlinkFamily, Request, Socket, flags};

use crate::Error;
use crate::ruleset::direction_prefix;
use crate::uapi::*;

pub(crate) const LOG_GROUP: u16 = 0xfa1e;
/// The limit applies to each namespace and direction, so that a noisy one hides no other.
pub(crate) const LOGS_PER_SECOND: u64 = 10;
pub(crate) const LOG_BURST: u32 = 20;
/// Every counter is read this often, in case the log does not work on this node.
const ALL_READ_INTERVAL: Duration = Duration::from_secs(60);
/// This is enough to reach the ports behind a few IPv6 extension headers.
const BYTES_COPIED: u32 = 256;

/// Identifies the chain that counts and logs one namespace's denials in one direction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DenialCounter {
    pub namespace: String,
    pub direction: Direction,
    pub mode: Mode,
    /// It counts the drops of the source check, and not those of a policy.
    pub is_spoofed: bool,
}

/// The first word of a counter's chain gives its mode, and whether it is the source check's.
const CHAIN_PREFIXES: [(&str, Mode, bool); 4] = [
    ("denied", Mode::Enforce, false),
    ("audit", Mode::Audit, false),
    ("spoofed", Mode::Enforce, true),
    ("audit-spoofed", Mode::Audit, true),
];

impl DenialCounter {
    pub(crate) fn of_spoofing(namespace: &str, mode: Mode) -> Self {
        Self {
            namespace: namespace.into(),
            direction: Direction::Egress,
            mode,
            is_spoofed: true,
        }
    }

    pub(crate) fn chain(&self) -> String {
        let (prefix, ..) = CHAIN_PREFIXES
            .into_iter()
            .find(|(_, mode, is_spoofed)| (*mode, *is_spoofed) == (self.mode, self.is_spoofed))
            .unwrap_or(CHAIN_PREFIXES[0]);
        format!("{prefix}_{}_{}", direction_prefix(self.direction), self.namespace)
    }

    pub(crate) fn of_chain(name: &str) -> Option<Self> {
        let (prefix, rest) = name.split_once('_')?;
        let (direction, namespace) = rest.split_once('_')?;
        let (_, mode, is_spoofed) = CHAIN_PREFIXES.into_iter().find(|(known, ..)| *known == prefix)?;
        Some(Self {
            direction: Direction::BOTH
                .into_iter()
                .find(|known| direction_prefix(*known) == direction)?,
            mode,
            is_spoofed,
            namespace: namespace.into(),
        })
    }
}

/// Turns the kernel's counters, which restart with their chains, into increases. Each read is a request of
/// its own, so a counter is read only if the log shows activity, and otherwise rarely.
#[derive(Debug, Default)]
pub(crate) struct CounterReader {
    counts: BTreeMap<DenialCounter, u64>,
    /// The log's rate limit may hide a burst's last packets, so these are read until they stop changing.
    active: BTreeSet<DenialCounter>,
    next_full_read: Option<Instant>,
}

impl CounterReader {
    pub fn read_all_next(&mut self) {
        self.next_full_read = None;
    }

    /// Calls `packets` to read each counter that is due, and returns the increases. If one cannot be read,
    /// a later call returns its increase.
    pub fn increases(
        &mut self,
        counters: BTreeSet<DenialCounter>,
        logged: BTreeSet<DenialCounter>,
        now: Instant,
        mut packets: impl FnMut(&DenialCounter) -> Option<u64>,
    ) -> Vec<(DenialCounter, u64)> {
        let reads_all = self.next_full_read.is_none_or(|due| due <= now);
        if reads_all {
            self.next_full_read = Some(now + ALL_READ_INTERVAL);
        }
        self.counts.retain(|counter, _| counters.contains(counter));
        let was_active = std::mem::take(&mut self.active);
        let mut increases = Vec::new();
        for counter in counters {
            let before = self.counts.get(&counter).copied();
            if !(reads_all || before.is_none() || logged.contains(&counter) || was_active.contains(&counter))
            {
                continue;
            }
            let count = packets(&counter);
            if count != Some(before.unwrap_or(0)) {
                self.active.insert(counter.clone());
            }
            let Some(count) = count else { continue };
            self.counts.insert(counter.clone(), count);
            increases.push((counter, count.checked_sub(before.unwrap_or(0)).unwrap_or(count)));
        }
        increases
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Denial {
    pub counter: DenialCounter,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// This is a port such as `80/tcp`, or a protocol's name or number alone.
    pub service: String,
    /// The link on the side of the pod whose rules denied the packet.
    pub link: Option<u32>,
}

pub(crate) struct DenialLog(Socket);

impl DenialLog {
    pub fn open() -> Result<Self, Error> {
        let failed = |cause| {
            Error::new(
                "listen for denied packets",
                &cause,
                Some("nfnetlink_log (CONFIG_NETFILTER_NETLINK_LOG)"),
            )
        };
        let mut socket = Socket::open(NetlinkFamily::Netfilter).map_err(failed)?;
        let request = bind_request(LOG_GROUP, BYTES_COPIED, |settings| {
            _ = settings.be32(NFULA_CFG_QTHRESH, 1)
        });
        socket
            .request(request, |_| {})
            .map_err(|refusal| failed(refusal.error))?;
        Ok(Self(socket))
    }

    /// Blocks until the kernel logs some packets.
    pub fn wait(&mut self) -> io::Result<Vec<Denial>> {
        Ok(self.0.receive()?.filter_map(denial).collect())
    }
}

/// Asks for the packets that are logged to `group`.
pub(crate) fn bind_request(
    group: u16,
    bytes_copied: u32,
    more: impl FnOnce(&mut AttributeWriter<'_>),
) -> Request {
    let configure = netfilter_message(NFNL_SUBSYS_ULOG, NFULNL_MSG_CONFIG);
    // This is `struct nfulnl_msg_config_mode`, which ends in a byte of padding.
    let mode = [&bytes_copied.to_be_bytes()[..], &[NFULNL_COPY_PACKET, 0]].concat();
    Request::one(
        configure,
        flags::ACK,
        &netfilter_header(NFPROTO_UNSPEC, group),
        |settings| {
            settings
                .bytes(NFULA_CFG_CMD, &[NFULNL_CFG_CMD_BIND])
                .bytes(NFULA_CFG_MODE, &mode);
            more(settings);
        },
    )
}

fn denial(message: Message<'_>) -> Option<Denial> {
    let attributes = message.attributes(NETFILTER_HEADER);
    let counter = DenialCounter::of_chain(attributes.text(NFULA_PREFIX)?)?;
    // A packet that leaves by a bridge port is logged with its Ethernet header.
    let is_frame =
        message.payload.first() == Some(&NFPROTO_NETDEV) && counter.direction == Direction::Ingress;
    let start = if is_frame { ETH_HLEN } else { 0 };
    let (packet, _) = LaxIpSlice::from_slice(attributes.get(NFULA_PAYLOAD)?.get(start..)?).ok()?;
    let number = packet.payload().ip_number;
    let transport = packet.payload().payload;
    let protocol = Protocol::ALL
        .into_iter()
        .find(|protocol| protocol.number() == number.0);
    let service = match (protocol, transport) {
        (Some(protocol), [_, _, high, low, ..]) => {
            format!("{}/{protocol}", u16::from_be_bytes([*high, *low]))
        }
        _ => number
            .keyword_str()
            .map_or_else(|| number.0.to_string(), Into::into),
    };
    let link = match counter.direction {
        // For a bridged packet, the first is the port and the second the bridge.
        Direction::Egress => attributes
            .be32(NFULA_IFINDEX_PHYSINDEV)
            .or_else(|| attributes.be32(NFULA_IFINDEX_INDEV)),
        Direction::Ingress => attributes.be32(NFULA_IFINDEX_OUTDEV),
    };
    Some(Denial {
        counter,
        link,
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
        let counter = DenialCounter::of_chain("audit_out_my-shop").unwrap();
        let mut reader = CounterReader::default();
        assert_eq!(
            (&*counter.chain(), counter.mode, counter.direction),
            ("audit_out_my-shop", Mode::Audit, Direction::Egress)
        );
        let all = || BTreeSet::from([counter.clone()]);
        let mut read = |count| reader.increases(all(), all(), Instant::now(), |_| Some(count))[0].1;
        assert_eq!([5, 7, 7, 3].map(&mut read), [5, 2, 0, 3]);
    }

    #[test]
    fn a_counter_is_read_when_new_when_logged_until_it_rests_and_once_a_minute() {
        let all = BTreeSet::from([DenialCounter::of_chain("denied_in_shop").unwrap()]);
        let mut reader = CounterReader::default();
        let start = Instant::now();
        let mut read = |(second, is_logged, count)| {
            let logged = if is_logged { all.clone() } else { BTreeSet::new() };
            let now = start + Duration::from_secs(second);
            reader
                .increases(all.clone(), logged, now, |_| count)
                .pop()
                .map(|(_, increase)| increase)
        };
        for (step, increase) in [
            ((0, false, Some(0)), Some(0)),
            ((5, false, Some(1)), None),
            ((10, true, None), None),
            ((15, false, Some(4)), Some(4)),
            ((20, false, Some(9)), Some(5)),
            ((25, false, Some(9)), Some(0)),
            ((30, false, Some(11)), None),
            ((60, false, Some(11)), Some(2)),
        ] {
            assert_eq!(read(step), increase, "{step:?}");
        }
    }
}
