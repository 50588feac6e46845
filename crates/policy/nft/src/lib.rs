//! A node plan as the nftables table `inet fairlead`, and the netlink calls that install it.
//!
//! A plan becomes a typed [`Ruleset`], which prints as text or is lowered to an state of what the
//! kernel holds. The [`Enforcer`] commits the difference between two images as one batch.

pub mod backend;
mod conntrack;
mod datapath;
mod denials;
mod diff;
mod encode;
mod enforcer;
mod error;
mod kernel;
mod live;
mod node_addresses;
mod packed;
mod peer_sets;
pub mod probe;

mod ruleset;
mod state;
mod uapi;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use denials::{Denial, DenialCounter, DenialLog};
pub use enforcer::{Enforcer, Stats};
pub use error::Error;
pub use kernel::{Monitor, remove_table};
pub use live::evaluate;
pub use node_addresses::{AddressMonitor, NodeAddresses};
pub use ruleset::Ruleset;

const TABLE: &str = "fairlead";
