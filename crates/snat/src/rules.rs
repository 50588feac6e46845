//! The SNAT rules that a node needs: three for each IPv4 pod subnet.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;

use fairlead_model::network::PodSubnet;

/// The host services that accept only the node's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Services {
    pub dns: Ipv4Addr,
    pub imds: Ipv4Addr,
}

impl Services {
    pub const AZURE: Self = Self {
        dns: Ipv4Addr::new(168, 63, 129, 16),
        imds: Ipv4Addr::new(169, 254, 169, 254),
    };

    /// Returns three rules for each subnet.
    pub fn rules(self, subnets: &BTreeSet<PodSubnet>) -> Vec<SnatRule> {
        let services = [
            (self.dns, Protocol::Udp, 53),
            (self.dns, Protocol::Tcp, 53),
            (self.imds, Protocol::Tcp, 80),
        ];
        let rules_of = |&subnet| {
            services.map(|(destination, protocol, port)| SnatRule {
                subnet,
                destination,
                protocol,
                port,
            })
        };
        subnets.iter().flat_map(rules_of).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnatRule {
    pub(crate) subnet: PodSubnet,
    pub(crate) destination: Ipv4Addr,
    pub(crate) protocol: Protocol,
    pub(crate) port: u16,
}

/// Both back ends print a rule in exactly this form, so listings can be compared as text.
impl fmt::Display for SnatRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            subnet: PodSubnet { cidr, node_ip },
            destination,
            protocol,
            port,
        } = self;
        let cidr = cidr.trunc();
        let protocol = protocol.name();
        write!(
            f,
            "-s {cidr} -d {destination}/32 -p {protocol} -m addrtype ! --dst-type LOCAL "
        )?;
        write!(f, "-m {protocol} --dport {port} -j SNAT --to-source {node_ip}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Udp,
    Tcp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }
}

/// The rules for 198.18.0.0/16, with DNS at 192.0.2.53 and IMDS at 192.0.2.80.
#[cfg(test)]
pub(crate) fn sample_rules() -> Vec<SnatRule> {
    let subnet = PodSubnet {
        cidr: "198.18.0.0/16".parse().unwrap(),
        node_ip: [198, 51, 100, 4].into(),
    };
    Services {
        dns: [192, 0, 2, 53].into(),
        imds: [192, 0, 2, 80].into(),
    }
    .rules(&[subnet].into())
}
