//! Other agents for NetworkPolicy, measured under the same loads. Whatever goes wrong with one is a result.

mod program;
mod running;
mod telemetry;
mod trial;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context as _, anyhow, bail, ensure};

use self::program::Program;
pub use self::running::Running;
pub use self::trial::plan;
use crate::{Options, Row};

/// A program and its binary, from `NAME=PATH`.
#[derive(Clone, Debug)]
pub struct Peer {
    program: Program,
    binary: PathBuf,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, path) = text.split_once('=').context("a peer is given as NAME=PATH")?;
        let program = Program::ALL
            .into_iter()
            .find(|program| program.name() == name)
            .with_context(|| {
                format!(
                    "no peer is called {name:?}; there are {}",
                    Program::ALL.map(Program::name).join(", ")
                )
            })?;
        let binary = std::fs::canonicalize(path).map_err(|error| anyhow!("cannot find {path:?}: {error}"))?;
        if !binary
            .metadata()
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        {
            bail!("{path} is not an executable file");
        }
        Ok(Self { program, binary })
    }
}

/// Refuses, before anything runs, what must not run or would measure nothing.
pub fn check(options: &Options, rows: &[Row]) -> anyhow::Result<()> {
    let peers = &options.peers;
    let takes_peers = |row: &Row| match row {
        Row::Memory | Row::Flows => true,
        Row::Api | Row::Latency | Row::Idle => options.real_api_server,
        _ => false,
    };
    if !peers.is_empty() && !rows.iter().any(takes_peers) {
        bail!(
            "peers take part only in the rows memory and flows, and with --real-api-server in api, latency and idle"
        );
    }
    for (index, Peer { program, binary }) in peers.iter().enumerate() {
        let name = program.name();
        ensure!(
            peers[..index].iter().all(|other| other.program != *program),
            "{name} is given twice"
        );
        if *program == Program::AzureNpm {
            let bytes = std::fs::read(binary).with_context(|| format!("read {}", binary.display()))?;
            telemetry::ensure_no_key(&bytes)
                .with_context(|| format!("{} will not be run", binary.display()))?;
        }
    }
    Ok(())
}
