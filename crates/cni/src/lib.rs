//! The CNI plugin, its socket to the agent, and our conflist.
//!
//! ```text
//! runtime ─ environment, JSON ─ plugin ─┬─ wire, over the socket ─┬─ agent
//!    ▲                                  └─ missed calls, as files ┘    │
//!    └──────────────────────────── conflist ───────────────────────────┘
//! ```

mod client;
mod config;
#[cfg(any(windows, target_os = "linux"))]
mod conflist;
mod error;
mod invocation;
mod ipam;
pub mod missed;
mod missed_adds;
pub mod plugin;
#[cfg(any(windows, target_os = "linux"))]
pub mod server;
pub mod wire;

pub use self::config::{CniConfig, CniInstall};

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

pub const DEFAULT_SOCKET: &str = if cfg!(windows) {
    r"C:\ProgramData\fairlead\run\agent.sock"
} else {
    "/run/fairlead/agent.sock"
};
/// The plugin's `type`, and so the name of its binary.
pub const PLUGIN_TYPE: &str = "fairlead";

/// This key of the plugin's configuration names the file that our conflist mirrors. It also tells our conflist, and
/// another tool's copy of it, from a chain made by hand.
const SOURCE_KEY: &str = "mirrorOf";
/// The chart has the plugin's values once for each system.
const CHART_PREFIX: &str = if cfg!(windows) { "windows." } else { "" };
const LATEST_VERSION: &str = "1.1.0";
/// The oldest comes first. Before 0.3.0 there were no chains.
const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", LATEST_VERSION];
