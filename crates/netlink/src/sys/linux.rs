//! The system calls behind a netlink socket.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::{MESSAGE_PORT_OFFSET, NetlinkFamily};

pub(crate) enum Wait {
    Yes,
    No,
}

pub(crate) struct Fd(OwnedFd);

impl Fd {
    pub fn open(family: NetlinkFamily, groups: &[u32]) -> io::Result<Self> {
        let protocol = match family {
            NetlinkFamily::Netfilter => Some(NETFILTER),
            // `NETLINK_ROUTE` is protocol zero, the default.
            NetlinkFamily::Route => None,
        };
        let fd = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        net::bind(&fd, &SocketAddrNetlink::new(0, mask))?;
        Ok(Self(fd))
    }

    pub fn port(&self) -> io::Result<u32> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(&self.0)?)?.pid())
    }

    pub fn check_strictly(&self) -> io::Result<()> {
        self.set_option(
            libc::SOL_NETLINK,
            libc::NETLINK_GET_STRICT_CHK,
            &libc::c_int::from(true),
        )
    }

    /// Attaches a classic BPF filter. It reads a datagram's first message, which comes from the same request
    /// as the rest.
    pub fn ignore_port(&self, port: u32) -> io::Result<()> {
        let instruction = |code: u32, k, jf| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        let mut program = [
            instruction(
                libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
                MESSAGE_PORT_OFFSET as u32,
                0,
            ),
            // The load is big-endian, and netlink is not.
            instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, port.to_be(), 1),
            // A filter returns the number of bytes to keep.
            instruction(libc::BPF_RET | libc::BPF_K, 0, 0),
            instruction(libc::BPF_RET | libc::BPF_K, u32::MAX, 0),
        ];
        let filter = libc::sock_fprog {
            len: program.len() as u16,
            filter: program.as_mut_ptr(),
        };
        self.set_option(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &filter)
    }

    #[allow(unsafe_code, reason = "rustix has no call for these options")]
    fn set_option<T>(&self, level: libc::c_int, name: libc::c_int, value: &T) -> io::Result<()> {
        let length = size_of::<T>() as libc::socklen_t;
        let value = std::ptr::from_ref(value).cast();
        // SAFETY: the descriptor is open, and the kernel only reads the value, and what it points to, during the call.
        let result = unsafe { libc::setsockopt(self.0.as_raw_fd(), level, name, value, length) };
        if result == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// Going past the system's limit needs a privilege that a user namespace lacks.
    pub fn enlarge_queue(&self, bytes: usize) -> io::Result<()> {
        sockopt::set_socket_recv_buffer_size_force(&self.0, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&self.0, bytes))
            .map_err(Into::into)
    }

    pub fn set_receive_timeout(&self, timeout: Duration) -> io::Result<()> {
        sockopt::set_socket_timeout(&self.0, sockopt::Timeout::Recv, Some(timeout)).map_err(Into::into)
    }

    /// A batch is atomic only as one datagram, so the buffer grows to fit it.
    pub fn send(&self, datagram: &[u8]) -> io::Result<()> {
        let send = || retry_on_intr(|| net::send(&self.0, datagram, SendFlags::empty()));
        match send() {
            Err(Errno::MSGSIZE) => {}
            sent => return Ok(sent.map(drop)?),
        }
        sockopt::set_socket_send_buffer_size_force(&self.0, datagram.len())
            .or_else(|_| sockopt::set_socket_send_buffer_size(&self.0, datagram.len()))?;
        Ok(send().map(drop)?)
    }

    /// Returns the next datagram, or `None` if one was lost.
    pub fn receive<'a>(&self, buffer: &'a mut [u8], wait: Wait) -> io::Result<Option<&'a [u8]>> {
        let flags = match wait {
            Wait::Yes => RecvFlags::TRUNC,
            Wait::No => RecvFlags::TRUNC | RecvFlags::DONTWAIT,
        };
        match retry_on_intr(|| net::recv(&self.0, &mut *buffer, flags)) {
            Ok((_, length)) => Ok(buffer.get(..length)),
            Err(Errno::NOBUFS) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}
