//! Sends a message that changes a set element, and checks that it did. See [`crate::loopback`].

use std::io;
use std::net::{Ipv4Addr, UdpSocket};

use fairlead_netlink::{Request, flags};

use super::write::write_elements;
use super::{IN_TABLE, Kernel, message_type};
use crate::loopback::Message;
use crate::state::Element;
use crate::uapi::*;

#[derive(Debug, thiserror::Error)]
pub(crate) enum MessageError {
    /// A process that captures packets may have seen the secret.
    #[error("no rule dropped the message")]
    Delivered,
    #[error("the set did not change; it is full, or another program's rule dropped the message")]
    NoEffect,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Without the socket, every change is a commit.
pub(super) fn open_socket() -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl Kernel {
    pub(super) fn send_and_check(&mut self, message: &Message<'_>) -> Result<(), MessageError> {
        let socket = self.loopback.as_ref();
        let socket = socket.map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
        match socket.send_to(&message.payload, message.destination) {
            Ok(_) => return Err(MessageError::Delivered),
            Err(error) if error.raw_os_error() == Some(EPERM) => {}
            Err(error) => return Err(error.into()),
        }
        // Any program's drop gives the same error as ours, so only the set can tell what happened.
        if self.has_element(message.set, message.element)? == message.adds {
            Ok(())
        } else {
            Err(MessageError::NoEffect)
        }
    }

    /// The lookup does not wait for another program's commit.
    pub fn has_element(&mut self, set: &str, element: &Element) -> io::Result<bool> {
        let request = Request::one(
            message_type(NFT_MSG_GETSETELEM),
            flags::ACK,
            &self.table.header(),
            |list| {
                write_elements(list.text(IN_TABLE, self.table.name), set, &[element], false);
            },
        );
        match self.socket.request(request, |_| {}) {
            Ok(()) => Ok(true),
            Err(failure) if failure.error.raw_os_error() == Some(ENOENT) => Ok(false),
            Err(failure) => Err(failure.error),
        }
    }
}
