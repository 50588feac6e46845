//! The policy role on Linux, tested with packets between namespaces.
//!
//! Many of these tests replay faults that other agents have shipped. Every denial has a
//! positive control: the same path or server, where policy allows it.

pub mod churn;
pub mod fixture;
mod manifests;
pub mod neighbours;
pub mod objects;
pub mod ruleset;

mod addresses;
mod cluster;
mod conntrack;
mod datapath;
mod drift;
pub mod first_packet;
mod flow_record;
mod limits;
pub mod link_scope;
mod local_dns;
mod node_addresses;
mod operating;
mod preflight;
mod random;
mod reporting;
pub mod sandboxes;
mod semantics;
pub mod source_check;
mod standby;
mod writes;
