//! Lists, deletes, terminates and releases conntrack entries.
//!
//! A flow is terminated by setting one bit of its conntrack label, on which the table drops its packets in
//! both directions. Other labels and the conntrack mark stay as they are.

mod recreate;
mod timeouts;

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use fairlead_netlink::{
    AttributeWriter, Attributes, Message, NETFILTER_HEADER, NetlinkFamily, Request, Socket, flags,
};

pub(crate) use self::timeouts::Timeouts;
use crate::Error;
use crate::uapi::*;

const UPDATE: u16 = netfilter_message(NFNL_SUBSYS_CTNETLINK, IPCTNL_MSG_CT_NEW);
const GET: u16 = netfilter_message(NFNL_SUBSYS_CTNETLINK, IPCTNL_MSG_CT_GET);
const DELETE: u16 = netfilter_message(NFNL_SUBSYS_CTNETLINK, IPCTNL_MSG_CT_DELETE);
const FEATURE: &str = "nf_conntrack_netlink (CONFIG_NF_CT_NETLINK)";

/// The conntrack label of a flow that we have terminated. OVN has bits 0 to 3 and those from 32, and
/// kube-network-policies has bit 100.
pub(crate) const TERMINATED_BIT: u8 = 30;
pub(crate) const TERMINATED_LABEL: [u8; 16] = (1_u128 << TERMINATED_BIT).to_le_bytes();
/// The label of a flow that a `domainNames` rule admitted.
pub(crate) const LEARNED_BIT: u8 = 29;
pub(crate) const LEARNED_LABEL: [u8; 16] = (1_u128 << LEARNED_BIT).to_le_bytes();
pub(crate) const NO_LABELS: [u8; 16] = [0; 16];

/// A flow as our chains see it: after DNAT, before SNAT.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FlowTuple {
    pub client: IpAddr,
    pub server: IpAddr,
    pub protocol: u8,
    /// The server's port is zero for a protocol without ports.
    pub port: u16,
    /// A `domainNames` rule admitted the flow.
    pub was_learned: bool,
}

#[derive(Debug)]
pub(crate) struct Flow {
    pub tuple: FlowTuple,
    pub mark: u32,
    pub is_terminated: bool,
    /// The flow belongs to another flow, as FTP's data does.
    pub related: bool,
    family: u8,
    /// These are the attributes as the kernel listed them.
    attributes: Vec<u8>,
}

impl Flow {
    fn header(&self) -> [u8; NETFILTER_HEADER] {
        netfilter_header(self.family, 0)
    }

    fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.attributes)
    }
}

pub(crate) struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Socket::open(NetlinkFamily::Netfilter)
            .map(Self)
            .map_err(|cause| Error::new("open a conntrack socket", &cause, Some(FEATURE)))
    }

    /// Lists the flows that are `wanted`. With a `mark`, the kernel sends only those that have it.
    pub fn flows(&mut self, mark: Option<u32>, wanted: impl Fn(&Flow) -> bool) -> Result<Vec<Flow>, Error> {
        let request = Request::one(GET, flags::DUMP, &netfilter_header(NFPROTO_UNSPEC, 0), |filter| {
            if let Some(mark) = mark {
                filter.be32(CTA_MARK, mark).be32(CTA_MARK_MASK, u32::MAX);
            }
        });
        let flows = self.0.dump(&request, |message| parse(message).filter(&wanted));
        flows.map_err(|cause| Error::new("list the conntrack entries", &cause, Some(FEATURE)))
    }

    pub fn delete(&mut self, flow: &Flow) -> Result<(), Error> {
        let by_id = |entry: &mut AttributeWriter<'_>| {
            if let Some(id) = flow.attributes().be32(CTA_ID) {
                entry.be32(CTA_ID, id);
            }
        };
        self.change(DELETE, flow, CTA_TUPLE_ORIG, by_id)
            .map_err(change_failed)
    }

    /// Has the kernel delete the flows with `address` at either end, which takes a fraction of the time of a
    /// list. Returns whether it did: before Linux 6.12, the incomplete tuple is refused and nothing is deleted.
    pub fn delete_all_of(&mut self, address: Ipv4Addr) -> bool {
        [CTA_TUPLE_ORIG, CTA_TUPLE_REPLY].into_iter().all(|tuple| {
            let request = Request::one(DELETE, flags::ACK, &netfilter_header(NFPROTO_IPV4, 0), |entry| {
                entry.nested(tuple, |tuple| {
                    _ = tuple.nested(CTA_TUPLE_IP, |addresses| {
                        _ = addresses.bytes(CTA_IP_V4_SRC, &address.octets())
                    })
                });
                // A filter numbers the two tuples as an entry does.
                entry.nested(CTA_FILTER, |filter| {
                    _ = filter.bytes(tuple, &CTA_FILTER_FLAG_IP_SRC.to_ne_bytes())
                });
            });
            self.0.request(request, |_| {}).is_ok()
        })
    }

    pub fn terminate(&mut self, flow: &Flow) -> Result<(), Error> {
        match self.set_label(flow, TERMINATED_LABEL) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => self.recreate_with_label(flow),
            result => result,
        }
        .map_err(change_failed)
    }

    pub fn release(&mut self, flow: &Flow) -> Result<(), Error> {
        self.set_label(flow, NO_LABELS).map_err(change_failed)
    }

    pub fn clear_mark(&mut self, flow: &Flow) -> Result<(), Error> {
        self.change(UPDATE, flow, CTA_TUPLE_ORIG, |entry| _ = entry.be32(CTA_MARK, 0))
            .map_err(change_failed)
    }

    /// Others' labels stay as they are.
    fn set_label(&mut self, flow: &Flow, value: [u8; 16]) -> io::Result<()> {
        self.change(UPDATE, flow, CTA_TUPLE_ORIG, |entry| {
            entry
                .bytes(CTA_LABELS, &value)
                .bytes(CTA_LABELS_MASK, &TERMINATED_LABEL);
        })
    }

    /// A `tuple` is always sent, because a deletion without one would empty the table.
    fn change(
        &mut self,
        kind: u16,
        flow: &Flow,
        tuple: u16,
        more: impl FnOnce(&mut AttributeWriter<'_>),
    ) -> io::Result<()> {
        let request = Request::one(kind, flags::ACK, &flow.header(), |entry| {
            entry.nested_bytes(tuple, flow.attributes().nested(tuple).0);
            if let Some(zone) = flow.attributes().get(CTA_ZONE) {
                entry.bytes(CTA_ZONE, zone);
            }
            more(entry);
        });
        match self.0.request(request, |_| {}) {
            Err(refusal) if refusal.error.kind() != io::ErrorKind::NotFound => Err(refusal.error),
            _ => Ok(()),
        }
    }
}

fn change_failed(cause: io::Error) -> Error {
    Error::new("change a conntrack entry", &cause, None)
}

fn parse(message: Message<'_>) -> Option<Flow> {
    let entry = message.attributes(NETFILTER_HEADER);
    let source = |tuple: Attributes<'_>| {
        let addresses = tuple.nested(CTA_TUPLE_IP);
        addresses
            .address(CTA_IP_V4_SRC)
            .or_else(|| addresses.address(CTA_IP_V6_SRC))
    };
    let original = entry.nested(CTA_TUPLE_ORIG);
    let reply = entry.nested(CTA_TUPLE_REPLY);
    let [protocol] = reply.nested(CTA_TUPLE_PROTO).array(CTA_PROTO_NUM)?;
    let port = reply
        .nested(CTA_TUPLE_PROTO)
        .array(CTA_PROTO_SRC_PORT)
        .map_or(0, u16::from_be_bytes);
    let labels = entry.array(CTA_LABELS).map_or(0, u128::from_le_bytes);
    Some(Flow {
        tuple: FlowTuple {
            client: source(original)?,
            server: source(reply)?,
            protocol,
            port,
            was_learned: labels >> LEARNED_BIT & 1 == 1,
        },
        mark: entry.be32(CTA_MARK).unwrap_or_default(),
        related: entry
            .be32(CTA_STATUS)
            .is_some_and(|status| status & IPS_EXPECTED != 0),
        is_terminated: labels >> TERMINATED_BIT & 1 == 1,
        family: *message.payload.first()?,
        attributes: entry.0.into(),
    })
}
