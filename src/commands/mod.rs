//! One file to a subcommand, and the options that several share.

pub mod agent;
pub mod cni;
pub mod compile;
mod input;
mod node;
pub mod snat;
