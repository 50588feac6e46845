//! The `fairlead` command line.

mod allocator;
mod commands;
mod html;
mod kubectl;
mod logging;
mod output;
mod progress;
#[cfg(all(test, target_os = "linux"))]
mod reference;
mod report;
mod static_glibc;
mod text;

use std::env;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{
    agent, check, cni, compile, completions, diff, doctor, explain, flows, matrix, pre_delete, snat, status,
    suggest, test, uninstall,
};
use crate::output::Answer;

/// Enforces, explains and suggests Kubernetes network policies. Can also allocate pod IP addresses and keep SNAT rules.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 success, 1 a \"no\" (such as a denied connection, a difference or a finding), 2 an error."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Agent(Box<agent::Args>),
    Status(status::Args),
    Flows(flows::Args),
    Explain(explain::Args),
    Matrix(matrix::Args),
    Diff(diff::Args),
    Test(test::Args),
    Check(check::Args),
    Suggest(suggest::Args),
    Doctor(doctor::Args),
    Compile(compile::Args),
    Snat(snat::Args),
    Uninstall(uninstall::Args),
    PreDelete(pre_delete::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    allocator::configure();
    if cni::is_called() {
        return cni::run();
    }
    let mut arguments: Vec<_> = env::args_os().collect();
    let mut command = Cli::command();
    if kubectl::is_completer(&arguments) {
        return exit_code(output::print(&kubectl::complete(command, &arguments)).map(|()| Answer::Yes));
    }
    if kubectl::is_plugin(&arguments) {
        command = kubectl::rename(command);
        kubectl::put_subcommand_first(&mut arguments);
    }
    let matches = command.get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match cli.command {
        Command::Agent(args) => agent::run(*args, matches.subcommand_matches("agent").unwrap_or(&matches)),
        Command::Status(args) => status::run(&args),
        Command::Flows(args) => flows::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Matrix(args) => matrix::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Suggest(args) => suggest::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
        Command::Compile(args) => compile::run(&args),
        Command::Snat(args) => snat::run(args),
        Command::Uninstall(args) => uninstall::run(args),
        Command::PreDelete(args) => pre_delete::run(&args),
    };
    exit_code(result)
}

fn exit_code(result: anyhow::Result<Answer>) -> ExitCode {
    match result {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(1),
        Err(error) => {
            output::error(&error);
            ExitCode::from(2)
        }
    }
}
