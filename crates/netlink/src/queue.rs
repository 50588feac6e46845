//! A netfilter queue, which holds packets until they are accepted. It never drops or changes one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::socket::{NLMSG_ERROR, outcome};
use crate::sys::{Fd, Wait};
use crate::{Message, NETFILTER_HEADER, NetlinkFamily, Request, Socket, flags, messages};

// From linux/netfilter/nfnetlink_queue.h. The high byte of a message's type is the subsystem.
const NFQNL_MSG_PACKET: u16 = 0x300;
const NFQNL_MSG_VERDICT: u16 = 0x301;
const NFQNL_MSG_CONFIG: u16 = 0x302;

const NFQA_PACKET_HDR: u16 = 1;
const NFQA_VERDICT_HDR: u16 = 2;
const NFQA_IFINDEX_INDEV: u16 = 5;
const NFQA_IFINDEX_PHYSINDEV: u16 = 7;
const NFQA_PAYLOAD: u16 = 10;

const NFQA_CFG_CMD: u16 = 1;
const NFQA_CFG_PARAMS: u16 = 2;
const NFQA_CFG_QUEUE_MAXLEN: u16 = 3;
const NFQA_CFG_MASK: u16 = 4;
const NFQA_CFG_FLAGS: u16 = 5;

const NFQNL_CFG_CMD_BIND: u8 = 1;
const NFQNL_COPY_PACKET: u8 = 2;
const NFQA_CFG_F_FAIL_OPEN: u32 = 0x1;
const NFQA_CFG_F_GSO: u32 = 0x4;
const NF_ACCEPT: u32 = 1;

/// This limits what is held. Packets that find the socket full leave a gap in the IDs, and so can be counted,
/// whereas those that find the queue full leave no trace.
const SOCKET_BYTES: usize = 4 << 20;
const MAX_PACKETS: u32 = u32::MAX;

pub struct QueuedPacket<'a> {
    /// The packet starts with its IP header.
    pub bytes: &'a [u8],
    /// The link by which it came in; on a bridge, the port. The node's own packets have none.
    pub link: Option<u32>,
}

/// What one call of [`Queue::receive`] met, besides packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// These packets passed unseen because the queue was full, or the kernel dropped them while they were held.
    pub missed: u32,
    pub timed_out: bool,
    /// No packet is held, and none will be. See [`QueueCloser::close`].
    pub is_drained: bool,
}

pub struct Queue {
    sender: QueueCloser,
    buffer: Vec<u8>,
    last_id: u32,
}

impl Queue {
    /// Fails with `PermissionDenied` or `ResourceBusy` if another program has this number.
    pub fn bind(number: u16, timeout: Duration) -> io::Result<Self> {
        let mut socket = Socket::open(NetlinkFamily::Netfilter)?;
        let features = NFQA_CFG_F_FAIL_OPEN | NFQA_CFG_F_GSO;
        let copy = [&u32::from(u16::MAX).to_be_bytes()[..], &[NFQNL_COPY_PACKET]].concat();
        let request = Request::one(NFQNL_MSG_CONFIG, flags::ACK, &header(number), |settings| {
            settings
                .bytes(NFQA_CFG_CMD, &[NFQNL_CFG_CMD_BIND, 0, 0, 0])
                .bytes(NFQA_CFG_PARAMS, &copy)
                .be32(NFQA_CFG_QUEUE_MAXLEN, 0)
                .be32(NFQA_CFG_MASK, features)
                .be32(NFQA_CFG_FLAGS, features);
        });
        // Rules may already lead here. With a length of zero, no packet arrives among the kernel's answers.
        socket.request(request, |_| {}).map_err(|refusal| refusal.error)?;
        let (fd, buffer) = socket.into_parts();
        fd.enlarge_queue(SOCKET_BYTES)?;
        fd.set_receive_timeout(timeout)?;
        let fd = Arc::new(fd);
        let sender = QueueCloser { fd, number };
        sender.set_length(MAX_PACKETS, 0)?;
        Ok(Self {
            sender,
            buffer,
            last_id: 0,
        })
    }

    pub fn closer(&self) -> QueueCloser {
        self.sender.clone()
    }

    /// Waits for a packet, up to the timeout, and accepts it once `inspect` has returned.
    pub fn receive(&mut self, mut inspect: impl FnMut(QueuedPacket<'_>)) -> io::Result<Received> {
        let mut received = Received::default();
        let datagram = match self.sender.fd.receive(&mut self.buffer, Wait::Yes) {
            Ok(datagram) => datagram.unwrap_or_default(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                received.timed_out = true;
                return Ok(received);
            }
            Err(error) => return Err(error),
        };
        for message in messages(datagram) {
            if message.kind == NLMSG_ERROR {
                // Only the closing message asks for an acknowledgement. A verdict fails if its packet is gone.
                match outcome(&message) {
                    Ok(()) => received.is_drained = true,
                    Err(_) => received.missed += 1,
                }
            } else if let Some((id, packet)) = packet(message) {
                received.missed += id.wrapping_sub(self.last_id).saturating_sub(1);
                self.last_id = id;
                inspect(packet);
                self.sender.accept(id)?;
            }
        }
        Ok(received)
    }
}

/// Closes a queue from another thread than the one that receives.
#[derive(Clone)]
pub struct QueueCloser {
    fd: Arc<Fd>,
    number: u16,
}

impl QueueCloser {
    /// Lets all later packets pass. The receiver gets those that are held, and then learns that it is done.
    /// Closing the socket any earlier would drop them.
    pub fn close(&self) -> io::Result<()> {
        self.set_length(0, flags::ACK)
    }

    fn set_length(&self, packets: u32, flags: u16) -> io::Result<()> {
        self.send(Request::one(
            NFQNL_MSG_CONFIG,
            flags,
            &header(self.number),
            |settings| {
                settings.be32(NFQA_CFG_QUEUE_MAXLEN, packets);
            },
        ))
    }

    fn accept(&self, id: u32) -> io::Result<()> {
        self.send(Request::one(
            NFQNL_MSG_VERDICT,
            0,
            &header(self.number),
            |verdict| {
                verdict.bytes(
                    NFQA_VERDICT_HDR,
                    &[NF_ACCEPT.to_be_bytes(), id.to_be_bytes()].concat(),
                );
            },
        ))
    }

    fn send(&self, request: Request) -> io::Result<()> {
        self.fd.send(&request.numbered_from(0)?)
    }
}

fn header(number: u16) -> [u8; NETFILTER_HEADER] {
    let [high, low] = number.to_be_bytes();
    [0, 0, high, low]
}

fn packet(message: Message<'_>) -> Option<(u32, QueuedPacket<'_>)> {
    if message.kind != NFQNL_MSG_PACKET {
        return None;
    }
    let attributes = message.attributes(NETFILTER_HEADER);
    let id = u32::from_be_bytes(*attributes.get(NFQA_PACKET_HDR)?.first_chunk()?);
    let port = attributes.be32(NFQA_IFINDEX_PHYSINDEV);
    let packet = QueuedPacket {
        bytes: attributes.get(NFQA_PAYLOAD).unwrap_or_default(),
        link: port.or_else(|| attributes.be32(NFQA_IFINDEX_INDEV)),
    };
    Some((id, packet))
}
