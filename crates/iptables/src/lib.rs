//! iptables, on its nft and legacy back ends, and the SNAT rules that we keep there.
//!
//! [`snat::Reconciler`] is the way in. It reads chains through the `iptables` programs, hands them to
//! a pure planner, and commits each plan with one `iptables-restore`. Every call blocks.
//! [`npm::remove_leftovers`] does the same to clear out Azure NPM's rules.

mod error;
pub mod monitor;
pub mod npm;
mod process;
mod rule;
pub mod snat;
mod tool;

pub use error::Error;
pub use tool::{Backend, legacy_chains};
