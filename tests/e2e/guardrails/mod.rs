//! ClusterNetworkPolicy, with real packets and the published definitions on a real API server.

mod crd;
pub mod fixture;
mod local_dns;
mod npm;
pub mod objects;
mod packets;
mod restart;
mod schema;
mod start_gate;
mod windows;
