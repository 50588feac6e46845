//! Results go to standard output, and messages to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use anyhow::Context;
use clap::ValueEnum;
use serde::Serialize;

use crate::text::{BAD, CAUTION, paint, plain};

/// How a command that ran to its end came out: exit code 0 or 1.
pub enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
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
    pub fn is_json(&self) -> bool {
        matches!(self.output, Format::Json)
    }

    pub fn print(&self, result: &(impl Serialize + Display)) -> anyhow::Result<()> {
        match self.output {
            Format::Text => print(result),
            Format::Json => print_json(result),
        }
    }
}

/// `text` ends in a newline of its own. Its colours reach only a terminal, and none under `NO_COLOR`.
pub fn print(text: &impl Display) -> anyhow::Result<()> {
    to_stdout(anstream::stdout().lock(), |out| write!(out, "{text}"))
}

pub fn print_json(result: &impl Serialize) -> anyhow::Result<()> {
    to_stdout(io::stdout().lock(), |out| {
        serde_json::to_writer_pretty(&mut *out, result)?;
        writeln!(out)
    })
}

fn to_stdout(stdout: impl Write, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut stdout = BufWriter::new(stdout);
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        // The reader, such as `head`, has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

pub fn warning(message: impl Display) {
    _ = writeln!(
        anstream::stderr(),
        "{}: {}",
        paint(CAUTION, "warning"),
        plain(message)
    );
}

pub fn error(error: &anyhow::Error) {
    if tracing::dispatcher::has_been_set() {
        return tracing::error!("{error:#}");
    }
    for line in format!("{error:#}").lines() {
        _ = writeln!(anstream::stderr(), "{}: {}", paint(BAD, "error"), plain(line));
    }
}
