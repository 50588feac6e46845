//! Checks of whether a node can run the agent.

pub mod hns_probe;
