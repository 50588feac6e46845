//! Checks for a DNS server on the node that egress policies would cut pods off from. No query is sent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::{fs, io};

use fairlead_model::dns::{PORT, PROTOCOLS};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_policy_analysis::text::some_of;

use crate::Finding;

/// NodeLocal DNSCache and AKS's LocalDNS keep these interfaces even while they restart.
const INTERFACES: [&str; 2] = ["nodelocaldns", "localdns"];

#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}: {cause}")]
pub struct SocketTableError {
    path: String,
    cause: io::Error,
}

/// Returns the sockets that listen on port 53.
pub fn listeners() -> Result<Vec<(Protocol, IpAddr)>, SocketTableError> {
    let mut found = Vec::new();
    for protocol in PROTOCOLS {
        for family in ["", "6"] {
            let path = format!("/proc/net/{}{family}", protocol.name().to_lowercase());
            match fs::read_to_string(&path) {
                Ok(table) => found.extend(table.lines().filter_map(listener).map(|ip| (protocol, ip))),
                Err(error) if error.kind() == io::ErrorKind::NotFound && family == "6" => {}
                Err(cause) => return Err(SocketTableError { path, cause }),
            }
        }
    }
    Ok(found)
}

/// A line has a number, then the local and the remote end. An address is 32-bit words in the host's order.
fn listener(line: &str) -> Option<IpAddr> {
    let mut ends = line.split_whitespace().skip(1).map(|end| end.split_once(':'));
    let (address, port) = ends.next()??;
    let (_, remote_port) = ends.next()??;
    if u16::from_str_radix(port, 16) != Ok(PORT) || u16::from_str_radix(remote_port, 16) != Ok(0) {
        return None;
    }
    let word = |at| {
        u32::from_str_radix(address.get(at..at + 8)?, 16)
            .ok()
            .map(u32::to_ne_bytes)
    };
    let octets = (0..address.len())
        .step_by(8)
        .map(word)
        .collect::<Option<Vec<_>>>()?
        .concat();
    let v4 = <[u8; 4]>::try_from(&*octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(&*octets).map(IpAddr::from))
        .ok()
        .map(|ip| ip.to_canonical())
}

/// `reported` has the addresses that the agent takes from the Node, as far as they are known.
pub fn check(
    listeners: &[(Protocol, IpAddr)],
    interfaces: &[String],
    reported: &BTreeSet<IpAddr>,
    allow_to_node: &Ports,
) -> Finding {
    let listeners: Vec<_> = listeners
        .iter()
        .filter(|(_, address)| !address.is_loopback())
        .collect();
    let addresses: BTreeSet<_> = listeners.iter().map(|(_, address)| address).collect();
    let interface = interfaces.iter().find(|name| INTERFACES.contains(&name.as_str()));
    let found = match (addresses.is_empty(), interface) {
        (false, _) => format!("a DNS server listens on this node at {}", some_of(addresses)),
        (true, Some(name)) => format!("this node has the interface {name} of a DNS cache"),
        (true, None) => return Finding::ok("this node serves no DNS to its pods"),
    };
    let closed: Vec<_> = listeners
        .iter()
        .filter(|(protocol, _)| !allow_to_node.contains(*protocol, PORT))
        .filter(|(_, address)| address.is_unspecified() || reported.contains(address))
        .collect();
    if !closed.is_empty() {
        let port = |protocol: &Protocol| format!("{PORT}/{}", protocol.name().to_lowercase());
        let is_closed = |protocol: &&Protocol| closed.iter().any(|(served, _)| served == *protocol);
        let ports: Vec<_> = PROTOCOLS.iter().filter(is_closed).map(port).collect();
        return Finding::warning(
            format!("{found}, and egress policies cut pods off from the addresses that the Node reports"),
            format!(
                "if pods use it there, add {} to --allow-to-node, or allow that address in each egress policy",
                ports.join(",")
            ),
        );
    }
    let clients = if PROTOCOLS
        .iter()
        .all(|protocol| allow_to_node.contains(*protocol, PORT))
    {
        "--allow-to-node lets every pod reach it"
    } else if reported.is_empty() {
        "pods that may reach the cluster's DNS pods reach it too, unless the Node reports its address"
    } else {
        "pods that may reach the cluster's DNS pods reach it too"
    };
    Finding::ok(format!("{found}, and {clients}"))
}
