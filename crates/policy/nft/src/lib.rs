//! The Linux dataplane. It enforces a node's plan with the nftables table `inet fairlead`, over netlink.
//!
//! A plan becomes a typed [`Ruleset`], which prints as `nft` text or is encoded as the table state that the
//! kernel should hold. The enforcer writes the difference between two table states, and then
//! updates conntrack. [`backend::run`] is the loop around it.

pub mod backend;
mod batches;
mod bridge_ports;
mod conntrack;
mod copies;
mod denials;
mod diff;
mod dns;
mod encode;
mod enforcer;
mod error;
mod flows;
mod kernel;
mod live;
mod loopback;
mod node_addresses;
mod packed;
mod peer_sets;
mod pod_interfaces;
mod pod_network;
pub mod probe;

mod ruleset;
mod state;
mod uapi;
mod uninstall;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

use denials::{DenialCounter, DenialLog};
pub use dns::STATE_FILE as DNS_STATE_FILE;
use enforcer::Enforcer;
pub use error::Error;
use kernel::Monitor;
pub use live::evaluate;
use node_addresses::AddressMonitor;
pub use node_addresses::NodeAddresses;
pub use ruleset::Ruleset;
pub use uninstall::uninstall;

const TABLE: &str = "fairlead";
