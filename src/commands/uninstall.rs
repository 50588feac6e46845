//! `fairlead uninstall`

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::bail;
use fairlead_agent::uninstall::{self, Options, Outcome};
use serde::Serialize;

use super::agent::{STATE_DIR, run_to_end};
use super::cni::{CACHE_DIR, CniPaths};
use crate::logging::LogArgs;
use crate::output::{Answer, OutputArgs};
use crate::text::plain;

/// Remove the rules and files that a stopped agent has left on this node. Its pods are then open
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead uninstall --remove-plugin")]
pub struct Args {
    /// The agent's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    cni: CniPaths,

    /// Where the container runtime notes each sandbox's network, which shows whether the plugin is still needed
    #[arg(long, value_name = "DIR", default_value = CACHE_DIR)]
    cni_cache_dir: PathBuf,

    /// Remove the CNI plugin's binary even if pods may have started through it; they may then fail to stop
    #[arg(long)]
    remove_plugin: bool,

    /// Leave the SNAT rules, for Azure CNS to take over
    #[arg(long)]
    keep_snat: bool,

    /// For a DaemonSet: retry until the node is clean, then wait for a signal
    #[arg(long)]
    stay: bool,

    /// With --stay, serve /healthz here, and /readyz, which is 200 once the node is clean
    #[arg(long, value_name = "ADDRESS:PORT", requires = "stay")]
    listen: Option<SocketAddr>,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    logs: LogArgs,
}

#[derive(Serialize)]
struct Report(Outcome);

pub fn run(args: Args) -> anyhow::Result<Answer> {
    let options = Options {
        state_dir: args.state_dir,
        cni_socket: args.cni.cni_socket,
        cni_conf_dir: args.cni.cni_conf_dir,
        cni_bin_dir: args.cni.cni_bin_dir,
        cni_cache_dir: args.cni_cache_dir,
        remove_plugin: args.remove_plugin,
        keep_snat: args.keep_snat,
    };
    let report = Report(if args.stay {
        args.logs.install()?;
        run_to_end(uninstall::stay(options, args.listen))??
    } else {
        uninstall::run(&options)
    });
    args.output.print(&report)?;
    report.0.error.map_or(Ok(Answer::Yes), |error| bail!(error))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { removed, left, error } = &self.0;
        for item in removed {
            writeln!(f, "Removed {}", plain(item))?;
        }
        for item in left {
            writeln!(f, "Left {}", plain(item))?;
        }
        if removed.is_empty() && error.is_none() {
            writeln!(f, "Nothing to remove.")
        } else {
            Ok(())
        }
    }
}
