//! Checks for a node-local DNS cache, which egress policies would cut pods off from. No query is sent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::{fs, io};

use fairlead_model::ports::{Ports, Protocol};
use fairlead_policy_analysis::text::some_of;

use crate::Finding;

const PORT: u16 = 53;
const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];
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

pub fn check(listeners: &[(Protocol, IpAddr)], interfaces: &[String], allow_to_node: &Ports) -> Finding {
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
    let is_served = |protocol| interface.is_some() || listeners.iter().any(|(served, _)| *served == protocol);
    let blocked: Vec<_> = (PROTOCOLS.into_iter())
        .filter(|protocol| is_served(*protocol) && !allow_to_node.contains(*protocol, PORT))
        .map(|protocol| format!("{PORT}/{}", protocol.name().to_lowercase()))
        .collect();
    if blocked.is_empty() {
        return Finding::ok(format!("{found}, and --allow-to-node lets every pod reach it"));
    }
    Finding::warning(
        format!("{found}, and egress policies will cut pods off from it"),
        format!(
            "add {} to --allow-to-node, or allow its address in each egress policy",
            blocked.join(",")
        ),
    )
}
