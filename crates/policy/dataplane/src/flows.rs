//! The flows that a back end captures for the record.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fairlead_model::address::Family;
use fairlead_model::domain::DomainPattern;
use fairlead_model::mode::{Mode, Modes};

/// Whether a namespace's allowed flows are recorded. `labelled` has the namespaces that ask for it.
pub fn is_recorded(namespace: &str, labelled: &BTreeSet<Arc<str>>, modes: &Modes) -> bool {
    match modes.of_namespace(namespace) {
        Mode::Enforce => labelled.contains(namespace),
        Mode::Audit => true,
        Mode::Off => false,
    }
}

const NETWORK_MASK_V4: Ipv4Addr = Ipv4Addr::new(0xff, 0, 0, 0);
const NETWORK_MASK_V6: Ipv6Addr = Ipv6Addr::new(0xffff, 0xffff, 0, 0, 0, 0, 0, 0);

/// A flood's sources are grouped by network. One is large enough for a cluster, and the internet has few.
pub fn network_mask(family: Family) -> IpAddr {
    match family {
        Family::V4 => NETWORK_MASK_V4.into(),
        Family::V6 => NETWORK_MASK_V6.into(),
    }
}

pub struct FlowBatch {
    pub time: SystemTime,
    pub observations: Vec<Observation>,
    /// The connections that the back end had no room for, by source and destination if it knows them.
    pub lost: Vec<(Option<[IpAddr; 2]>, u64)>,
    /// The back end reports no more until this is dropped.
    pub in_flight: Arc<()>,
}

/// A connection after DNAT and before SNAT, without its client's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// It is zero for a protocol without ports.
    pub port: u16,
}

impl Connection {
    /// Both ends are in one [network](network_mask), as two pods most likely are.
    pub fn is_within_network(&self) -> bool {
        match (self.source, self.destination) {
            (IpAddr::V4(a), IpAddr::V4(b)) => a & NETWORK_MASK_V4 == b & NETWORK_MASK_V4,
            (IpAddr::V6(a), IpAddr::V6(b)) => a & NETWORK_MASK_V6 == b & NETWORK_MASK_V6,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Denied,
    /// The rules let it pass, which in an audit says nothing of policy.
    Passed,
    /// It was found open, so it may have been reported before, and may be older than the policies.
    Open {
        /// A `domainNames` rule admitted it.
        was_learned: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Observation {
    pub connection: Connection,
    pub outcome: Outcome,
    pub count: u64,
    /// How long ago the last packet was. An open connection may be older than the pod that now has its address.
    pub idle: Duration,
    pub is_from_node: bool,
    pub is_to_node: bool,
    /// The name by which the source looked the destination up.
    pub name: Option<String>,
    /// The patterns under which the source has learned the destination.
    pub learned_patterns: Vec<DomainPattern>,
}
