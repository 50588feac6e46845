//! Results go to standard output, and messages to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;
use clap::ValueEnum;
use serde::Serialize;

/// How a command that ran to its end came out: exit code 0 or 1.
pub enum Answer {
    Yes,
    No,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

impl OutputArgs {
    /// The text of `result` ends in a newline of its own.
    pub fn print(&self, result: &(impl Serialize + Display)) -> anyhow::Result<()> {
        let text = match self.output {
            Format::Text => result.to_string(),
            Format::Json => serde_json::to_string_pretty(result)? + "\n",
        };
        let mut stdout = io::stdout().lock();
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            // The reader, such as `head`, has seen enough.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }
}

pub fn warning(message: impl Display) {
    _ = writeln!(io::stderr(), "warning: {message}");
}

pub fn error(error: &anyhow::Error) {
    if tracing::dispatcher::has_been_set() {
        return tracing::error!("{error:#}");
    }
    format!("{error:#}").lines().for_each(|line| _ = writeln!(io::stderr(), "error: {line}"));
}
