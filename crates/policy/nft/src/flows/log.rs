//! Reads the kernel's log of flows.

use std::io;
use std::time::{Duration, Instant};

use etherparse::LaxIpSlice;
use fairlead_dataplane::{Connection, Outcome};
use fairlead_model::ports::Protocol;
use fairlead_netlink::{Attributes, NETFILTER_HEADER, NetlinkFamily, Socket};

use super::{RETRY_INTERVAL, Shared, State};
use crate::Error;
use crate::ruleset::flow_chains::{LOG_GROUP, Logged};
use crate::uapi::*;

/// This holds the rules' largest burst, in case the thread does not run meanwhile.
const QUEUE_BYTES: usize = 8 << 20;
/// The kernel sends its log in datagrams of this size, or after [`BATCH_DELAY`], so that we wake seldom.
const BATCH_BYTES: u32 = 15_000;
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// This is where Linux's ports for clients start by default.
const FIRST_CLIENT_PORT: u16 = 32768;

pub(super) fn run(shared: &Shared) {
    while !shared.events.is_closed() {
        let error = match open() {
            Ok(socket) => {
                shared.set_status(|state| state.log_status = Some(Ok(())));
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

fn open() -> io::Result<Socket> {
    let mut socket = Socket::open(NetlinkFamily::Netfilter)?;
    socket.enlarge_queue(QUEUE_BYTES)?;
    let request = crate::denials::bind_request(LOG_GROUP, Logged::DnsAnswer.bytes_copied(), |settings| {
        settings
            .be32(NFULA_CFG_NLBUFSIZ, BATCH_BYTES)
            .be32(NFULA_CFG_TIMEOUT, (BATCH_DELAY.as_millis() / 10) as u32)
            .bytes(NFULA_CFG_FLAGS, &NFULNL_CFG_F_SEQ.to_be_bytes());
    });
    socket.request(request, |_| {}).map_err(|refusal| refusal.error)?;
    Ok(socket)
}

fn read(mut socket: Socket, shared: &Shared) -> io::Error {
    let mut expected = None;
    loop {
        let messages = match socket.receive() {
            Ok(messages) => messages,
            Err(error) => return error,
        };
        let mut state = shared.state.lock();
        let was_empty = state.window.is_empty();
        for message in
            messages.filter(|message| message.kind == netfilter_message(NFNL_SUBSYS_ULOG, NFULNL_MSG_PACKET))
        {
            let packet = message.attributes(NETFILTER_HEADER);
            // A gap in the numbers shows how many packets a full socket dropped.
            if let Some(number) = packet.be32(NFULA_SEQ) {
                let missed = expected.map_or(0, |expected| number.wrapping_sub(expected));
                state.window.lose(missed.into());
                expected = Some(number.wrapping_add(1));
            }
            take(packet, &mut state);
        }
        if was_empty && !state.window.is_empty() {
            shared.has_work.notify_one();
        }
    }
}

fn take(packet: Attributes<'_>, state: &mut State) {
    let bytes = packet.get(NFULA_PAYLOAD).unwrap_or_default();
    match packet.text(NFULA_PREFIX).and_then(Logged::of_prefix) {
        Some(Logged::Flow {
            is_denied,
            is_in_flood,
        }) => {
            state.window.is_in_flood |= is_in_flood;
            if let Some((connection, is_start)) = connection(bytes) {
                let outcome = match (is_denied, is_start) {
                    (true, _) => Outcome::Denied,
                    (false, true) => Outcome::Passed,
                    (false, false) => Outcome::Open { was_learned: false },
                };
                state.window.add(connection, outcome);
            }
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
