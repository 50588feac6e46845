//! Where there is no netlink, no socket can be opened.

use std::io;

use crate::NetlinkFamily;

pub(crate) enum Wait {
    Yes,
    No,
}

pub(crate) struct Fd(std::convert::Infallible);

impl Fd {
    pub fn open(_: NetlinkFamily, _: &[u32]) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn port(&self) -> io::Result<u32> {
        match self.0 {}
    }

    pub fn check_strictly(&self) -> io::Result<()> {
        match self.0 {}
    }

    pub fn ignore_port(&self, _: u32) -> io::Result<()> {
        match self.0 {}
    }

    pub fn enlarge_queue(&self, _: usize) -> io::Result<()> {
        match self.0 {}
    }

    pub fn set_receive_timeout(&self, _: std::time::Duration) -> io::Result<()> {
        match self.0 {}
    }

    pub fn send(&self, _: &[u8]) -> io::Result<()> {
        match self.0 {}
    }

    pub fn receive<'a>(&self, _: &'a mut [u8], _: Wait) -> io::Result<Option<&'a [u8]>> {
        match self.0 {}
    }
}
