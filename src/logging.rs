//! The agent's logs, on standard error.

use std::io::{self, IsTerminal};

use anyhow::Context;
use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

/// The client library logs each failed request, which the agent already reports once.
const QUIET_LIBRARIES: &str = "kube_client=off,kube_runtime=off";

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Json,
    Text,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogArgs {
    /// [default: text on a terminal, else json]
    #[arg(long, value_enum, value_name = "FORMAT")]
    log_format: Option<LogFormat>,

    /// The least severe messages to log
    #[arg(long, default_value = "info", value_parser = ["error", "warn", "info", "debug", "trace"], value_name = "LEVEL")]
    log_level: String,
}

impl LogArgs {
    pub fn install(&self) -> anyhow::Result<()> {
        let filter =
            EnvFilter::try_new(format!("{},{QUIET_LIBRARIES}", self.log_level)).context("--log-level")?;
        let terminal = io::stderr().is_terminal();
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(io::stderr)
            .log_internal_errors(false);
        match self.log_format.unwrap_or(if terminal { LogFormat::Text } else { LogFormat::Json }) {
            LogFormat::Json => logs.json().flatten_event(true).init(),
            LogFormat::Text => {
                logs.with_ansi(terminal && std::env::var_os("NO_COLOR").is_none()).with_target(false).init()
            }
        }
        Ok(())
    }
}
