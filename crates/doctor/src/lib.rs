//! The checks of `fairlead doctor`: whether a node can run the agent, and whether a running agent works.
//!
//! [`ClusterState::fetch`] asks the API server, and [`run_checks`] examines the node. Neither changes
//! anything, and neither asks the wireserver. A check that cannot be made is reported as skipped or
//! failed, never as passed. Only [`hns_probe`] writes, and only to an HNS endpoint of its own.

mod api;
mod checks;
pub mod hns_probe;
mod options;
mod report;

use std::time::Duration;

pub use self::api::{ApiError, ClusterState, connect};
pub use self::checks::run_checks;
pub use self::options::{IpamOptions, Options};
pub use self::report::{Check, Finding, Report, Status};

/// The API server and HNS get this long to answer each request.
const TIMEOUT: Duration = Duration::from_secs(8);
const IS_LINUX: bool = cfg!(target_os = "linux");
