//! Chooses the scratch endpoint's network and IP address. HNS must not pick the address, because the
//! node's IPAM would know nothing of it, and could assign it to a pod.

use std::net::{IpAddr, Ipv4Addr};

use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::ObjectKind;
use fairlead_hns::json;
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use uuid::Uuid;

use super::client::{Client, schema};
use super::{NAME, PRIVATE};
use crate::hns_probe::{Placement, ProbeError};

/// The ranges that are reserved for documentation.
const SPARE_PREFIXES: [[u8; 3]; 3] = [[192, 0, 2], [198, 51, 100], [203, 0, 113]];
/// A flag of networks: HNS does not bring it back after a reboot.
const NON_PERSISTENT: u32 = 8;

pub struct ScratchConfig {
    pub network_type: String,
    pub(super) network: Network,
    /// The endpoint's address, with the prefix length of its subnet.
    pub(super) address: Ipv4Net,
}

pub(super) enum Network {
    Existing(Uuid),
    /// A network is to be created with these settings.
    New(Value),
}

impl ScratchConfig {
    pub fn choose(client: &Client, placement: Option<&Placement>) -> Result<Self, ProbeError> {
        let networks = client.read_all(ObjectKind::Network, None)?;
        let Some(placement) = placement else {
            return Self::private(&networks);
        };
        let config = Self::given(&networks, placement)?;
        // Every network is searched, since the agent matches endpoints to pods by address alone.
        let address = IpAddr::V4(placement.address);
        let has_it =
            |(_, reply): &(Uuid, Value)| Endpoint::parse(reply).identity.addresses.contains(&address);
        if client.read_all(ObjectKind::Endpoint, None)?.iter().any(has_it) {
            return Err(ProbeError::AddressInUse(placement.address));
        }
        Ok(config)
    }

    /// A private network is a switch with no adapter, so nothing on it can reach or be reached.
    fn private(networks: &[(Uuid, Value)]) -> Result<Self, ProbeError> {
        let host = |[a, b, c]: [u8; 3], d| Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), 24);
        let is_unused = |prefix: &[u8; 3]| {
            let spare = host(*prefix, 0);
            let mut used = networks.iter().flat_map(|(_, reply)| subnets(reply));
            !used.any(|used| used.contains(&spare) || spare.contains(&used))
        };
        let prefix = SPARE_PREFIXES
            .into_iter()
            .find(is_unused)
            .ok_or(ProbeError::NoFreeRange)?;
        let routes = json!([{"NextHop": host(prefix, 1).addr(), "DestinationPrefix": "0.0.0.0/0"}]);
        let mut settings = schema();
        settings["Name"] = NAME.into();
        settings["Type"] = PRIVATE.into();
        settings["Flags"] = NON_PERSISTENT.into();
        settings["Ipams"] =
            json!([{"Type": "Static", "Subnets": [{"IpAddressPrefix": host(prefix, 0), "Routes": routes}]}]);
        Ok(Self {
            network_type: PRIVATE.into(),
            network: Network::New(settings),
            address: host(prefix, 10),
        })
    }

    fn given(
        networks: &[(Uuid, Value)],
        Placement { network, address }: &Placement,
    ) -> Result<Self, ProbeError> {
        let (id, reply) = networks
            .iter()
            .find(|(_, reply)| json::is(reply, "Name", network))
            .ok_or_else(|| {
                let known = networks
                    .iter()
                    .map(|(_, reply)| json::text(reply, "Name").to_owned())
                    .collect();
                ProbeError::NoSuchNetwork {
                    name: network.clone(),
                    known,
                }
            })?;
        let subnet = subnets(reply)
            .find(|subnet| subnet.network() < *address && *address < subnet.broadcast())
            .ok_or_else(|| ProbeError::AddressOutsideNetwork {
                address: *address,
                network: network.clone(),
            })?;
        if reply.to_string().contains(&format!("\"{address}\"")) {
            return Err(ProbeError::AddressOfNetwork {
                address: *address,
                network: network.clone(),
            });
        }
        Ok(Self {
            network_type: json::get(reply, "Type").to_string().trim_matches('"').into(),
            network: Network::Existing(*id),
            address: Ipv4Net::new_assert(*address, subnet.prefix_len()),
        })
    }

    /// `with_nat` gives it the policy that CNI plugins give a pod, to see what becomes of that.
    pub(super) fn endpoint_settings(&self, network: Uuid, with_nat: bool) -> Value {
        let mut settings = schema();
        settings["Name"] = NAME.into();
        settings["HostComputeNetwork"] = network.to_string().into();
        settings["IpConfigurations"] =
            json!([{"IpAddress": self.address.addr(), "PrefixLength": self.address.prefix_len()}]);
        if with_nat {
            settings["Policies"] =
                json!([{"Type": "OutBoundNAT", "Settings": {"Exceptions": [self.address.trunc()]}}]);
        }
        settings
    }
}

fn subnets(network: &Value) -> impl Iterator<Item = Ipv4Net> {
    let subnets = json::list(network, "Ipams")
        .iter()
        .flat_map(|ipam| json::list(ipam, "Subnets"));
    subnets.filter_map(|subnet| json::text(subnet, "IpAddressPrefix").parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_private_network_overlaps_no_other() {
        let address = |used: &[&str]| {
            let subnets: Vec<_> = used
                .iter()
                .map(|prefix| json!({"IpAddressPrefix": prefix}))
                .collect();
            let config = ScratchConfig::private(&[(Uuid::nil(), json!({"Ipams": [{"Subnets": subnets}]}))]);
            config.ok().map(|config| config.address.to_string())
        };
        assert_eq!(
            address(&["198.18.0.0/15", "2001:db8::/64"]).unwrap(),
            "192.0.2.10/24"
        );
        assert_eq!(address(&["192.0.2.128/25"]).unwrap(), "198.51.100.10/24");
        assert_eq!(
            address(&["192.0.2.0/24", "198.0.0.0/8"]).unwrap(),
            "203.0.113.10/24"
        );
        assert_eq!(address(&["192.0.0.0/4"]), None);
    }
}
