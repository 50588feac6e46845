//! Blocking sockets for requests, dumps and multicast notifications.

use std::io;

use crate::sys::{Fd, Wait};
use crate::{Message, Request, messages};

pub(crate) const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_DUMP_INTR: u16 = 0x10;
/// An error quotes the message that caused it, and ours stay under 64 KiB.
const MAX_DATAGRAM_BYTES: usize = 128 * 1024;
const MAX_DUMP_ATTEMPTS: u32 = 10;
/// The queue has room for a kube-proxy sync. An overflow costs only one needless check.
const NOTIFICATION_QUEUE_BYTES: usize = 2 << 20;

/// A netlink protocol: `NETLINK_NETFILTER` or `NETLINK_ROUTE`.
#[derive(Clone, Copy, Debug)]
pub enum NetlinkFamily {
    Netfilter,
    Route,
}

#[derive(Debug)]
pub struct RequestError {
    pub error: io::Error,
    /// The position of the message at fault, if the kernel named one.
    pub message: Option<usize>,
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        Self { error, message: None }
    }
}

pub struct Socket {
    fd: Fd,
    next_sequence: u32,
    buffer: Vec<u8>,
}

impl Socket {
    pub fn open(family: NetlinkFamily) -> io::Result<Self> {
        Ok(Self {
            fd: Fd::open(family, &[])?,
            next_sequence: 1,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
        })
    }

    /// Makes the kernel heed the attributes of a dump request, or refuse it. Linux has this since 4.20.
    pub fn check_strictly(&self) -> io::Result<()> {
        self.fd.check_strictly()
    }

    /// Makes room for this many bytes of datagrams that nobody asked for.
    pub fn enlarge_queue(&self, bytes: usize) -> io::Result<()> {
        self.fd.enlarge_queue(bytes)
    }

    /// Returns the port ID that notifications of this socket's changes carry as [`Message::port`].
    pub fn port(&self) -> io::Result<u32> {
        self.fd.port()
    }

    /// Sends messages of which at least one asks for an acknowledgement, and passes on any replies.
    /// The kernel works during the send, so all that it has to say is queued when that returns.
    pub fn request(
        &mut self,
        request: Request,
        mut reply: impl FnMut(Message<'_>),
    ) -> Result<(), RequestError> {
        let count = request.message_count();
        let first = self.send(request)?;
        let mut failure = None;
        let mut acknowledged = false;
        let mut overflowed = false;
        loop {
            let datagram = match self.fd.receive(&mut self.buffer, Wait::No) {
                Ok(Some(datagram)) => datagram,
                Ok(None) => {
                    overflowed = true;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error.into()),
            };
            for message in messages(datagram) {
                let position = message.sequence.wrapping_sub(first) as usize;
                match (message.kind, outcome(&message)) {
                    _ if position >= count => {}
                    (NLMSG_ERROR, Ok(())) => acknowledged = true,
                    (NLMSG_ERROR, Err(error)) => {
                        _ = failure.get_or_insert(RequestError {
                            error,
                            message: Some(position),
                        })
                    }
                    _ => reply(message),
                }
            }
        }
        match failure {
            Some(failure) => Err(failure),
            None if acknowledged && !overflowed => Ok(()),
            None => Err(io::Error::other("the kernel's answer was lost").into()),
        }
    }

    /// Returns what `parse` makes of each reply. A dump that a change interrupts may have gaps, so it is redone.
    pub fn dump<T>(
        &mut self,
        request: &Request,
        mut parse: impl FnMut(Message<'_>) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..MAX_DUMP_ATTEMPTS {
            let sequence = self.send(request.clone())?;
            let mut found = Vec::new();
            let mut interrupted = false;
            let mut end = None;
            while end.is_none() {
                let datagram = self.fd.receive(&mut self.buffer, Wait::Yes)?;
                let datagram = datagram.ok_or_else(|| io::Error::other("part of a netlink dump was lost"))?;
                for message in messages(datagram).filter(|message| message.sequence == sequence) {
                    interrupted |= message.flags & NLM_F_DUMP_INTR != 0;
                    match message.kind {
                        NLMSG_ERROR | NLMSG_DONE => end = Some(outcome(&message)),
                        _ => found.extend(parse(message)),
                    }
                }
            }
            end.transpose()?;
            if !interrupted {
                return Ok(found);
            }
        }
        Err(io::Error::new(
            io::ErrorKind::Interrupted,
            "changes keep interrupting the netlink dump",
        ))
    }

    /// Blocks for a datagram that nobody asked for, such as a logged packet. One that was lost is empty.
    pub fn receive(&mut self) -> io::Result<impl Iterator<Item = Message<'_>>> {
        Ok(messages(
            self.fd.receive(&mut self.buffer, Wait::Yes)?.unwrap_or_default(),
        ))
    }

    pub(crate) fn into_parts(self) -> (Fd, Vec<u8>) {
        (self.fd, self.buffer)
    }

    fn send(&mut self, request: Request) -> io::Result<u32> {
        let first = self.next_sequence;
        self.next_sequence = first.wrapping_add(request.message_count() as u32);
        self.fd.send(&request.numbered_from(first)?)?;
        Ok(first)
    }
}

/// Reads the result in an `NLMSG_ERROR` or `NLMSG_DONE` message.
pub(crate) fn outcome(message: &Message<'_>) -> io::Result<()> {
    match message
        .payload
        .first_chunk()
        .map_or(0, |code| i32::from_ne_bytes(*code))
    {
        code @ ..0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
        _ => Ok(()),
    }
}

/// A multicast group. Notifications queue from the moment that it is opened.
pub struct Subscription {
    fd: Fd,
    buffer: Vec<u8>,
}

impl Subscription {
    /// Subscribes to one of netfilter's groups.
    pub fn open(group: u32) -> io::Result<Self> {
        Self::open_on(NetlinkFamily::Netfilter, group)
    }

    pub fn open_on(family: NetlinkFamily, group: u32) -> io::Result<Self> {
        Self::open_all(family, &[group])
    }

    pub fn open_all(family: NetlinkFamily, groups: &[u32]) -> io::Result<Self> {
        let fd = Fd::open(family, groups)?;
        fd.enlarge_queue(NOTIFICATION_QUEUE_BYTES)?;
        Ok(Self {
            fd,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
        })
    }

    /// Has the kernel discard the notifications that this [port](Socket::port) causes, before they take room
    /// in the queue.
    pub fn ignore_port(&self, port: u32) -> io::Result<()> {
        self.fd.ignore_port(port)
    }

    /// Returns whether a notification so far is of interest, or some were lost that may have been.
    pub fn has_notification(mut self, of_interest: impl Fn(Message<'_>) -> bool) -> io::Result<bool> {
        loop {
            match self.fd.receive(&mut self.buffer, Wait::No) {
                Ok(Some(datagram)) if !messages(datagram).any(&of_interest) => {}
                Ok(_) => return Ok(true),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    /// Blocks until a notification is of interest, or some were lost that may have been.
    pub fn wait_for(&mut self, of_interest: impl Fn(Message<'_>) -> bool) -> io::Result<()> {
        while let Some(datagram) = self.fd.receive(&mut self.buffer, Wait::Yes)? {
            if messages(datagram).any(&of_interest) {
                return Ok(());
            }
        }
        // After an overflow the kernel drops notifications, without another error, until the queue is
        // empty. Emptying it before the caller reads the rules leaves no change unseen.
        while self.fd.receive(&mut self.buffer, Wait::No).is_ok() {}
        Ok(())
    }
}
