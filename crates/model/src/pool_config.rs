//! The addresses that a node may hand to its pods, wherever they come from.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolConfig {
    pub containers: Vec<Arc<Container>>,
    /// This is present if a container is dynamic.
    pub scaling: Option<Scaling>,
}

/// One of Azure's network containers, or one of the Node's pod CIDRs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    pub kind: Kind,
    /// Azure's host must have programmed this version before a block that is new in it can be used.
    /// Always 0 for an overlay.
    pub version: i64,
    /// No address is in two blocks of a pool, and none is a node's own or a gateway's.
    pub blocks: Vec<Block>,
    /// This is IPv6 only in a container that has no IPv4.
    pub primary: Subnet,
    /// This is present in a container that has both families.
    pub primary_v6: Option<Subnet>,
    pub node_ip: Option<IpAddr>,
    /// The remaining fields are only passed on, and are empty if unknown.
    pub mac_address: String,
    pub status: String,
    pub subnet_name: String,
    pub subnet_arm_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Dynamic,
    Overlay,
    VnetBlock,
    PodCidr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// In a dynamic container a block is one address, which Azure knows by this name.
    pub name: Option<String>,
    /// The range is not empty, and is of one family. It may be far too large to list.
    pub addresses: RangeInclusive<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// The container's primary address, with the prefix length that its pods get.
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

/// `status.scaler` and `spec` of a NodeNetworkConfig, as written; what is absent is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scaling {
    pub batch_size: i64,
    pub request_percent: i64,
    pub release_percent: i64,
    pub max_count: i64,
    pub spec: Spec,
}

/// What the node asks of Azure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    pub requested: i64,
    /// The names of the blocks that Azure may take back.
    pub not_in_use: BTreeSet<String>,
}

impl Container {
    /// Returns the subnet from which `address` takes its prefix length and gateway.
    pub fn subnet_of(&self, address: IpAddr) -> Subnet {
        self.primary_v6
            .filter(|_| address.is_ipv6())
            .unwrap_or(self.primary)
    }
}
