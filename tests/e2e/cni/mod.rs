//! The binary as a CNI plugin, against the real agent. The tests stand in for the container runtime.

mod bindings;
mod cluster;
mod connections;
mod directories;
mod discovery;
pub mod fixture;
mod install;
mod ipam;
mod large_policy;
mod outage;
mod protocol;
mod refusals;
mod socket;
mod start;
mod state;
mod status;
mod unenforced;
