//! Options about traffic between a pod and its own node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_model::ports::Ports;

#[derive(clap::Args)]
pub struct NodeTrafficArgs {
    /// An address of the node that its Node object does not list; may repeat
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    node_ip: Vec<IpAddr>,

    #[command(flatten)]
    to_node: ToNodeArgs,
}

#[derive(clap::Args)]
pub struct ToNodeArgs {
    /// Ports of its own node that a pod may reach whatever its egress policy: all, or a list such
    /// as 53/udp,53/tcp
    #[arg(long, value_name = "PORTS")]
    allow_to_node: Option<Ports>,
}

impl ToNodeArgs {
    pub fn ports(&self) -> Ports {
        self.allow_to_node.clone().unwrap_or(Ports::NONE)
    }
}

impl NodeTrafficArgs {
    pub fn more_node_addresses(&self) -> BTreeSet<IpAddr> {
        self.node_ip.iter().map(IpAddr::to_canonical).collect()
    }

    pub fn allow_to_node(&self) -> Ports {
        self.to_node.ports()
    }
}
