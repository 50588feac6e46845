//! The agent's logs, on standard error.

use std::io::{self, IsTerminal};

use anyhow::Context;
use clap::ValueEnum;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// The client library logs each failed request, which the agent already reports once.
const QUIET_LIBRARY: &str = "kube_client";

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
        let level: LevelFilter = self.log_level.parse().context("--log-level")?;
        let filter = Targets::new()
            .with_default(level)
            .with_target(QUIET_LIBRARY, LevelFilter::OFF);
        let terminal = io::stderr().is_terminal();
        let logs = tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .log_internal_errors(false);
        let logs = match self.log_format.unwrap_or(if terminal {
            LogFormat::Text
        } else {
            LogFormat::Json
        }) {
            LogFormat::Json => logs.json().flatten_event(true).boxed(),
            LogFormat::Text => logs
                .with_ansi(terminal && std::env::var_os("NO_COLOR").is_none())
                .with_target(false)
                .boxed(),
        };
        tracing_subscriber::registry().with(logs).with(filter).init();
        Ok(())
    }
}
