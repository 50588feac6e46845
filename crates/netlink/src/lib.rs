//! Netlink framing and blocking sockets, for nftables, conntrack, packet queues and routes.
//!
//! `netlink-packet-netfilter` would give typed messages, but it has no `ct` expression, and
//! its parser formats a whole list anew for each of its elements, which is quadratic on a set dump.

mod queue;
mod read;
pub mod route;
mod socket;
#[cfg_attr(not(target_os = "linux"), path = "sys/unsupported.rs")]
#[cfg_attr(target_os = "linux", path = "sys/linux.rs")]
mod sys;
mod write;

pub use queue::{Queue, QueueCloser, QueuedPacket, Received};
pub use read::{Attributes, Message, messages};
pub use socket::{NetlinkFamily, RequestError, Socket, Subscription};
pub use write::{AttributeWriter, Request, flags};

/// These are the offsets of the fields in `struct nlmsghdr`, which starts with the message's length.
const MESSAGE_TYPE_OFFSET: usize = 4;
const MESSAGE_FLAGS_OFFSET: usize = 6;
const MESSAGE_SEQUENCE_OFFSET: usize = 8;
const MESSAGE_PORT_OFFSET: usize = 12;
const MESSAGE_HEADER: usize = 16;
/// `struct nlattr` also starts with a length.
const ATTRIBUTE_TYPE_OFFSET: usize = 2;
const ATTRIBUTE_HEADER: usize = 4;
const ALIGNMENT: usize = 4;

/// Every netfilter message starts with an address family, a version and a resource id.
pub const NETFILTER_HEADER: usize = 4;
/// The multicast group on which the kernel announces changes to nftables, iptables-nft's included.
pub const NFTABLES_GROUP: u32 = 7;

#[cfg(test)]
mod tests {
    use super::*;

    fn two_messages() -> Request {
        let mut request = Request::default();
        for kind in [7, 8] {
            request.message(kind, flags::ACK, &[1, 0, 0, 0], |attributes| {
                attributes
                    .text(1, "odd")
                    .nested(2, |inner| _ = inner.be32(3, 0x0102_0304))
                    .bytes(4, &[9]);
            });
        }
        request
    }

    #[test]
    fn what_is_written_reads_back() {
        let bytes = two_messages().numbered_from(41).unwrap();
        let read: Vec<_> = messages(&bytes).collect();
        assert_eq!(
            read.iter().map(|m| (m.kind, m.sequence)).collect::<Vec<_>>(),
            [(7, 41), (8, 42)]
        );
        let attributes = read[1].attributes(NETFILTER_HEADER);
        assert_eq!(
            (attributes.text(1), attributes.nested(2).be32(3)),
            (Some("odd"), Some(0x0102_0304))
        );
        assert_eq!((attributes.get(4), attributes.get(5)), (Some(&[9][..]), None));
    }

    #[test]
    fn reading_stops_at_a_cut_or_a_zero_length() {
        let bytes = two_messages().numbered_from(0).unwrap();
        assert!((0..bytes.len()).all(|cut| messages(&bytes[..cut]).count() == cut * 2 / bytes.len()));
        assert_eq!(messages(&[0; 64]).count(), 0);
    }

    #[test]
    fn an_attribute_too_long_for_its_length_field_is_refused_not_cut() {
        let mut request = Request::default();
        request.message(1, 0, &[], |attributes| _ = attributes.bytes(1, &[0; 65_532]));
        assert!(request.numbered_from(0).is_err());
    }
}
