//! The `fairlead` command line.

mod commands;
mod logging;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::commands::{agent, cni, compile, snat};
use crate::output::Answer;

/// Kubernetes node networking agent: NetworkPolicy enforcement and SNAT reconciliation.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 success, 1 a \"no\" (such as a plan that would change something), 2 an error."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Agent(Box<agent::Args>),
    Compile(compile::Args),
    Snat(snat::Args),
}

fn main() -> ExitCode {
    if cni::is_called() {
        return cni::run();
    }
    let result = match Cli::parse().command {
        Command::Agent(args) => agent::run(*args),
        Command::Compile(args) => compile::run(&args),
        Command::Snat(args) => snat::run(args),
    };
    match result {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(1),
        Err(error) => {
            output::error(&error);
            ExitCode::from(2)
        }
    }
}
