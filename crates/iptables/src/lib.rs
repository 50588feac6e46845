//! Runs iptables, on its nft and legacy back ends. Every call blocks.

mod backend;
mod error;
mod monitor;
mod process;
pub mod rule;

pub use backend::{Backend, InstalledBackends, Runner, legacy_chains};
pub use error::Error;
pub use monitor::Monitor;
