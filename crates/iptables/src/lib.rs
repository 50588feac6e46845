//! Runs iptables, on its nft and legacy back ends. Every call blocks.

mod error;
pub mod listings;
pub mod monitor;
pub mod nftables;
pub mod process;
pub mod rule;
pub mod shortcut;
pub mod tool;

pub use error::Error;
pub use tool::{Backend, legacy_chains};
