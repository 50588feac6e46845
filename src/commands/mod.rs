//! One file to a subcommand, and the options that several share.

pub mod agent;
mod input;
mod node;
pub mod snat;
