//! The ipam role. Azure's plugins, wireserver and control plane are stand-ins.

mod api;
mod config;
mod crashes;
pub mod fixture;
mod plugin;
mod policy;
mod reclaim;
mod scaling;
pub mod takeover;
mod uninstall;
