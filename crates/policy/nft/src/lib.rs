//! A node plan as the nftables table `inet fairlead`, and the netlink calls that install it.
//!
//! A plan becomes a typed [`Ruleset`], which prints as text or is lowered to an image of what the
//! kernel holds. The [`Enforcer`] commits the difference between two images as one batch.

pub mod backend;
mod conntrack;
mod datapath;
mod denials;
mod diff;
mod enforcer;
mod error;
mod image;
mod kernel;
mod live;
mod lower;
mod node_addresses;
mod packed;
pub mod probe;
mod retained;
mod ruleset;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub use denials::{Denial, DenialLog, Ledger};
pub use enforcer::{Enforcer, Tally};
pub use error::Error;
pub use kernel::{Monitor, remove_table};
pub use live::judge;
pub use node_addresses::{AddressMonitor, NodeAddresses};
pub use ruleset::Ruleset;

const TABLE: &str = "fairlead";
