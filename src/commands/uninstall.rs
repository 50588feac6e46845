//! `fairlead uninstall`

use std::fmt;
use std::path::PathBuf;

use anyhow::bail;
use fairlead_agent::uninstall::{self, Options, Outcome};
use serde::Serialize;

use super::agent::STATE_DIR;
use super::cni::CniPaths;
use crate::output::{Answer, OutputArgs};
use crate::text::plain;

/// Remove the rules and files that a stopped agent has left on this node. Its pods are then open
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead uninstall --remove-plugin")]
pub struct Args {
    /// The agent's state folder
    #[arg(long, value_name = "FOLDER", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    cni: CniPaths,

    /// Remove the CNI plugin's binary too; pods that started through it may then fail to stop
    #[arg(long)]
    remove_plugin: bool,

    /// Leave the SNAT rules, for Azure CNS to take over
    #[arg(long)]
    keep_snat: bool,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report(Outcome);

pub fn run(args: Args) -> anyhow::Result<Answer> {
    let report = Report(uninstall::run(&Options {
        state_dir: args.state_dir,
        cni_socket: args.cni.cni_socket,
        cni_conf_dir: args.cni.cni_conf_dir,
        cni_bin_dir: args.cni.cni_bin_dir,
        remove_plugin: args.remove_plugin,
        keep_snat: args.keep_snat,
    }));
    args.output.print(&report)?;
    report.0.error.map_or(Ok(Answer::Yes), |error| bail!(error))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { removed, left, error } = &self.0;
        removed.iter().try_for_each(|thing| writeln!(f, "Removed {}", plain(thing)))?;
        left.iter().try_for_each(|thing| writeln!(f, "Left {}", plain(thing)))?;
        if removed.is_empty() && error.is_none() { writeln!(f, "Nothing to remove.") } else { Ok(()) }
    }
}
