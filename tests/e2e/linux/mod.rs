//! The policy role on Linux, judged by packets between namespaces.
//!
//! Names that start `p1_` to `p21_` replay faults that other agents have shipped. Every denial has a
//! positive control: the same path or server, where policy allows it.

pub mod bed;
mod manifests;
pub mod objects;
mod ruleset;

mod addresses;
mod cluster;
mod conntrack;
mod datapath;
mod drift;
mod first_packet;
mod neighbours;
mod node_addresses;
mod operating;
mod preflight;
mod random;
mod reporting;
mod semantics;
mod standby;
mod writes;
