//! Reads the kernel's log of flows.

use std::io;
use std::time::{Duration, Instant};

use etherparse::LaxIpSlice;
use fairlead_dataplane::{Connection, Outcome};
use fairlead_model::ports::Protocol;
use fairlead_netlink::{Message, NETFILTER_HEADER, NetlinkFamily, Socket};

use super::{RETRY_INTERVAL, Shared, State};
use crate::Error;
use crate::denials::bind_request;
use crate::ruleset::flow_chains::{ANSWER_LOG_GROUP, LOG_GROUP, Logged};
use crate::uapi::*;

/// This holds the rules' largest burst, in case the thread does not run meanwhile.
const QUEUE_BYTES: usize = 8 << 20;
/// The kernel sends its log in datagrams of this size, or after [`BATCH_DELAY`], so that we wake seldom.
const BATCH_BYTES: u32 = 15_000;
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// This is where Linux's ports for clients start by default.
const FIRST_CLIENT_PORT: u16 = 32768;

pub(super) fn run(shared: &Shared) {
    #[cfg(target_os = "linux")]
    stop_preempting();
    while !shared.events.is_closed() {
        let error = match open() {
            Ok(socket) => {
                shared.set_status(|state| {
                    state.log_status = Some(Ok(()));
                    state.unlisted = state.recorded.clone();
                });
                shared.has_work.notify_one();
                read(socket, shared)
            }
            Err(error) => error,
        };
        let feature = "nfnetlink_log (CONFIG_NETFILTER_NETLINK_LOG)";
        let error = Error::new("read the kernel's log of flows", &error, Some(feature));
        shared.set_status(|state| state.log_status = Some(Err(error.to_string())));
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// The pod whose packet fills a batch wakes this thread, which would then run in the middle of that pod's system
/// call. A batch thread has the same share of the CPU, and waits for its turn.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "rustix has no wrapper for this call")]
fn stop_preempting() {
    // SAFETY: The structure has only integers, so zeros are valid, and it outlives the call that reads it.
    let error = unsafe {
        let priority: libc::sched_param = std::mem::zeroed();
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_BATCH, &raw const priority)
    };
    if error != 0 {
        tracing::debug!(error, "the reader of the flow log keeps its scheduling policy");
    }
}

fn open() -> io::Result<Socket> {
    let mut socket = Socket::open(NetlinkFamily::Netfilter)?;
    socket.enlarge_queue(QUEUE_BYTES)?;
    let bytes_copied = Logged::DnsAnswer.bytes_copied();
    let flows = bind_request(LOG_GROUP, bytes_copied, |settings| {
        settings
            .be32(NFULA_CFG_NLBUFSIZ, BATCH_BYTES)
            .be32(NFULA_CFG_TIMEOUT, (BATCH_DELAY.as_millis() / 10) as u32)
            .bytes(NFULA_CFG_FLAGS, &NFULNL_CFG_F_SEQ.to_be_bytes());
    });
    // An answer is sent at once, so that it is ahead of the flow that it names.
    let answers = bind_request(ANSWER_LOG_GROUP, bytes_copied, |settings| {
        settings.be32(NFULA_CFG_QTHRESH, 1);
    });
    // A request passes over what is logged meanwhile, so the flows come last.
    for request in [answers, flows] {
        socket.request(request, |_| {}).map_err(|refusal| refusal.error)?;
    }
    Ok(socket)
}

fn read(mut socket: Socket, shared: &Shared) -> io::Error {
    let mut sequence = Sequence::default();
    loop {
        let mut messages = match socket.receive() {
            Ok(messages) => messages.peekable(),
            Err(error) => return error,
        };
        let mut state = shared.state.lock();
        let was_empty = state.window.is_empty();
        if messages.peek().is_none() {
            state.window.lose(sequence.overflowed());
        }
        for message in
            messages.filter(|message| message.kind == netfilter_message(NFNL_SUBSYS_ULOG, NFULNL_MSG_PACKET))
        {
            if let Some(number) = message.attributes(NETFILTER_HEADER).be32(NFULA_SEQ) {
                state.window.lose(sequence.missed_before(number));
            }
            take(&message, &mut state);
        }
        if was_empty && !state.window.is_empty() {
            shared.has_work.notify_one();
        }
    }
}

/// Counts the flows that a full socket dropped, by the gaps in their numbers.
#[derive(Default)]
struct Sequence {
    expected: Option<u32>,
    /// One flow of the next gap is already counted.
    is_ahead: bool,
}

impl Sequence {
    /// A gap shows only with the next flow, which may be long in coming, so an overflow counts as one at once.
    fn overflowed(&mut self) -> u64 {
        u64::from(!std::mem::replace(&mut self.is_ahead, true))
    }

    fn missed_before(&mut self, number: u32) -> u64 {
        let expected = self.expected.replace(number.wrapping_add(1));
        match number.wrapping_sub(expected.unwrap_or(number)) {
            0 => 0,
            gap => u64::from(gap) - u64::from(std::mem::take(&mut self.is_ahead)),
        }
    }
}

fn take(message: &Message<'_>, state: &mut State) {
    let packet = message.attributes(NETFILTER_HEADER);
    // A packet that leaves by a bridge port is logged with its Ethernet header.
    let is_frame = message.payload.first() == Some(&NFPROTO_NETDEV);
    let bytes = (packet.get(NFULA_PAYLOAD))
        .and_then(|bytes| bytes.get(if is_frame { ETH_HLEN } else { 0 }..))
        .unwrap_or_default();
    match packet.text(NFULA_PREFIX).and_then(Logged::of_prefix) {
        Some(Logged::Flow {
            is_denied,
            is_in_flood,
        }) => {
            state.window.is_in_flood |= is_in_flood;
            let Some((mut connection, is_start)) = connection(bytes) else {
                return;
            };
            if is_denied
                && let Some(link) = packet.be32(NFULA_IFINDEX_OUTDEV)
                && let Some(receiver) = state.pods.receiver(link, connection.destination)
            {
                connection.destination = receiver;
            }
            let outcome = match (is_denied, is_start) {
                (true, _) => Outcome::Denied,
                (false, true) => Outcome::Passed,
                (false, false) => Outcome::Open { was_learned: false },
            };
            (state.window).add(connection, outcome, Duration::ZERO, &state.pods.addresses);
        }
        Some(Logged::DnsAnswer) => _ = state.lookups.observe(bytes, Instant::now()),
        None => {}
    }
}

/// Returns a packet's connection, and whether the packet starts it.
fn connection(bytes: &[u8]) -> Option<(Connection, bool)> {
    let (packet, _) = LaxIpSlice::from_slice(bytes).ok()?;
    let protocol = packet.payload().ip_number.0;
    let transport = packet.payload().payload;
    let has_ports = Protocol::ALL.iter().any(|known| known.number() == protocol);
    let (source_port, port) = match *transport {
        [a, b, c, d, ..] if has_ports => (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])),
        _ => (0, 0),
    };
    let mut connection = Connection {
        source: packet.source_addr(),
        destination: packet.destination_addr(),
        protocol,
        port,
    };
    let tcp_flags = transport.get(TCP_FLAGS_OFFSET as usize);
    let is_start = protocol != Protocol::Tcp.number() || tcp_flags.is_none_or(|flags| flags & TCP_SYN != 0);
    // Conntrack picks an untracked connection up from whichever end speaks first, so only the ports tell the server.
    if !is_start && source_port < FIRST_CLIENT_PORT && port >= FIRST_CLIENT_PORT {
        std::mem::swap(&mut connection.source, &mut connection.destination);
        connection.port = source_port;
    }
    (protocol != IPPROTO_IGMP).then_some((connection, is_start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overflow_shows_at_once_and_each_dropped_flow_counts_once() {
        let mut sequence = Sequence::default();
        assert_eq!(sequence.missed_before(u32::MAX - 1), 0);
        assert_eq!([sequence.overflowed(), sequence.overflowed()], [1, 0]);
        assert_eq!(
            [u32::MAX, 5, 6, 9].map(|number| sequence.missed_before(number)),
            [0, 4, 0, 2]
        );
    }
}
