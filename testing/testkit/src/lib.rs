//! The test harness: network namespaces, packet probes, a real API server and stand-ins. It is not shipped.
//!
//! A helper that fails panics with the cause, as an assertion would. One that finds this machine
//! lacking something returns [`MissingPrerequisite`], which [`require!`] turns into a skip.
//!
//! ```ignore
//! let node = require!(Netns::new("node"));
//! let api = require!(ApiServer::start(&node));
//! api.apply_yaml(POLICY);
//! let agent = AgentSpec::new(&node, env!("CARGO_BIN_EXE_fairlead")).kubeconfig(api.kubeconfig()).start();
//! agent.wait_ready();
//! ```

#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
mod apiserver;
pub mod arbitrary;
#[cfg(target_os = "linux")]
mod browser;
#[cfg(target_os = "linux")]
pub mod cns;
#[cfg(target_os = "linux")]
pub mod dns;
mod files;
#[cfg(target_os = "linux")]
pub mod hns;
#[cfg(target_os = "linux")]
mod http;
#[cfg(target_os = "linux")]
pub mod iptables;
#[cfg(target_os = "linux")]
pub mod kubelet;
#[cfg(target_os = "linux")]
mod netns;
#[cfg(target_os = "linux")]
pub mod pods;
#[cfg(target_os = "linux")]
pub mod port_forward;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
pub mod sctp;
mod skip;
#[cfg(target_os = "linux")]
pub mod vm;
mod wait;
#[cfg(target_os = "linux")]
mod wine;

pub use files::{repo_root, write_then_rename};
pub use skip::{MissingPrerequisite, tool, upstream_data};
pub use wait::{TIMEOUT, holds_for, wait_for, wait_until};
#[cfg(target_os = "linux")]
pub use {
    agent::{Agent, AgentSpec, DNS_IP, IMDS_IP, sum_samples},
    apiserver::ApiServer,
    browser::Browser,
    http::Response,
    netns::Netns,
    nix::sys::signal::Signal,
    process::{Process, run, run_with_input},
    wine::Wine,
};
