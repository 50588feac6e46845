//! SNAT on real iptables, on both back ends.

mod agent;
mod backends;
mod cluster;
mod command;
pub mod fixture;
mod packets;
mod rules;
