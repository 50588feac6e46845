//! The kernel's tracked flows. The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

mod recreate;

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use fairlead_netlink::{AttributeWriter, Attributes, Bus, Message, NETFILTER_HEADER, Request, Socket, flags};

use crate::Error;

const UPDATE: u16 = 0x100;
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
const MARK_MASK: u16 = 21;
const LABELS: u16 = 22;
const LABELS_MASK: u16 = 23;
const FILTER: u16 = 25;
const BY_SOURCE: u32 = 0x1;
const IPV4: u8 = 2;
const STATUS_EXPECTED: u32 = 0x1;
const FEATURE: &str = "nf_conntrack_netlink (CONFIG_NF_CT_NETLINK)";

/// The conntrack label of a flow that we have terminated. OVN has bits 0 to 3 and those from 32, and
/// kube-network-policies has bit 100.
pub(crate) const TERMINATED_BIT: u8 = 30;
pub(crate) const TERMINATED_LABEL: [u8; 16] = (1_u128 << TERMINATED_BIT).to_le_bytes();

/// A flow as our chains see it: after DNAT, before SNAT.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FlowTuple {
    pub client: IpAddr,
    pub server: IpAddr,
    pub protocol: u8,
    /// Zero for a protocol without ports.
    pub port: u16,
}

#[derive(Debug)]
pub(crate) struct Flow {
    pub tuple: FlowTuple,
    pub mark: u32,
    pub is_terminated: bool,
    /// It belongs to another flow, as FTP's data does.
    pub related: bool,
    family: u8,
    /// As the kernel listed them.
    attributes: Vec<u8>,
}

impl Flow {
    fn header(&self) -> [u8; NETFILTER_HEADER] {
        [self.family, 0, 0, 0]
    }

    fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.attributes)
    }
}

pub(crate) struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Socket::open(Bus::Netfilter)
            .map(Self)
            .map_err(|cause| Error::new("open a conntrack socket", &cause, Some(FEATURE)))
    }

    /// The flows that are `wanted`. With a `mark`, the kernel sends only those that have it.
    pub fn flows(&mut self, mark: Option<u32>, wanted: impl Fn(&Flow) -> bool) -> Result<Vec<Flow>, Error> {
        let request = Request::one(GET, flags::DUMP, &[0; NETFILTER_HEADER], |filter| {
            mark.into_iter()
                .for_each(|mark| _ = filter.be32(MARK, mark).be32(MARK_MASK, u32::MAX));
        });
        let flows = self.0.dump(&request, |message| parse(message).filter(&wanted));
        flows.map_err(|cause| Error::new("list the conntrack entries", &cause, Some(FEATURE)))
    }

    pub fn delete(&mut self, flow: &Flow) -> Result<(), Error> {
        let by_id = |entry: &mut AttributeWriter<'_>| {
            if let Some(id) = flow.attributes().be32(ID) {
                entry.be32(ID, id);
            }
        };
        self.change(DELETE, flow, ORIGINAL, by_id).map_err(change_failed)
    }

    /// Has the kernel delete the flows with `address` at either end, which takes a fraction of the time of a
    /// list. Returns whether it did: before Linux 6.12, the incomplete tuple is refused and nothing is deleted.
    pub fn delete_all_of(&mut self, address: Ipv4Addr) -> bool {
        [ORIGINAL, REPLY].into_iter().all(|tuple| {
            let request = Request::one(DELETE, flags::ACK, &[IPV4, 0, 0, 0], |entry| {
                entry.nested(tuple, |tuple| {
                    _ = tuple.nested(1, |ends| _ = ends.bytes(1, &address.octets()))
                });
                // A filter numbers the two tuples as an entry does.
                entry.nested(FILTER, |filter| _ = filter.bytes(tuple, &BY_SOURCE.to_ne_bytes()));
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
        self.set_label(flow, [0; 16]).map_err(change_failed)
    }

    pub fn clear_mark(&mut self, flow: &Flow) -> Result<(), Error> {
        self.change(UPDATE, flow, ORIGINAL, |entry| _ = entry.be32(MARK, 0))
            .map_err(change_failed)
    }

    /// Others' labels stay as they are.
    fn set_label(&mut self, flow: &Flow, value: [u8; 16]) -> io::Result<()> {
        self.change(UPDATE, flow, ORIGINAL, |entry| {
            entry.bytes(LABELS, &value).bytes(LABELS_MASK, &TERMINATED_LABEL);
        })
    }

    /// Always with a `tuple`: a deletion without one would empty the table.
    fn change(
        &mut self,
        kind: u16,
        flow: &Flow,
        tuple: u16,
        more: impl FnOnce(&mut AttributeWriter<'_>),
    ) -> io::Result<()> {
        let request = Request::one(kind, flags::ACK, &flow.header(), |entry| {
            entry.nested_bytes(tuple, flow.attributes().nested(tuple).0);
            if let Some(zone) = flow.attributes().get(ZONE) {
                entry.bytes(ZONE, zone);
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
    let source = |tuple: Attributes<'_>| tuple.nested(1).address(1).or_else(|| tuple.nested(1).address(3));
    let (original, reply) = (entry.nested(ORIGINAL), entry.nested(REPLY));
    let [protocol] = reply.nested(2).array(1)?;
    let port = reply.nested(2).array(2).map_or(0, u16::from_be_bytes);
    Some(Flow {
        tuple: FlowTuple {
            client: source(original)?,
            server: source(reply)?,
            protocol,
            port,
        },
        mark: entry.be32(MARK).unwrap_or_default(),
        related: entry
            .be32(STATUS)
            .is_some_and(|status| status & STATUS_EXPECTED != 0),
        is_terminated: entry
            .array(LABELS)
            .is_some_and(|bits| u128::from_le_bytes(bits) >> TERMINATED_BIT & 1 == 1),
        family: *message.payload.first()?,
        attributes: entry.0.into(),
    })
}
