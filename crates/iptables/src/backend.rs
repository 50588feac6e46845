//! The `iptables` programs of each back end: finding them, listing a chain and committing a transaction.

use std::path::{Path, PathBuf};
use std::process::Command;

use std::time::Duration;
use std::{env, fmt, fs, io};

use serde::Serialize;

use crate::rule::{Rule, Table, parse_listing, parse_table};

use crate::{Error, process};

/// How long a legacy program waits for the xtables lock. The nft programs take no lock.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const SHORT_LOCK_WAIT: Duration = Duration::from_secs(1);
/// How long a program may run after that wait.
const RUN_TIMEOUT: Duration = Duration::from_secs(10);
const LEGACY_TABLES: &str = "/proc/thread-self/net/ip_tables_names";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    /// Both back ends, in order of preference.
    pub const ALL: [Self; 2] = [Self::Nft, Self::Legacy];

    pub fn other(self) -> Self {
        match self {
            Self::Nft => Self::Legacy,
            Self::Legacy => Self::Nft,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Lists the user-defined chains of a legacy table, which netlink does not show.
pub fn legacy_chains(table: &str) -> Result<Vec<String>, Error> {
    Ok(InstalledBackends::find()?
        .get(Backend::Legacy)?
        .with_short_lock_wait()
        .table(table)?
        .user_chains)
}

/// The back ends whose programs are on PATH. There is at least one.
pub struct InstalledBackends(Vec<Runner>);

impl InstalledBackends {
    pub fn find() -> Result<Self, Error> {
        if !cfg!(target_os = "linux") {
            return Err(Error::NotLinux);
        }
        let named = |backend| Runner::on_path(&format!("iptables-{backend}"), backend);
        let mut runners: Vec<Runner> = Backend::ALL.into_iter().filter_map(named).collect();
        if runners.len() < Backend::ALL.len() {
            // Distributions with one back end may ship it under the plain name alone.
            let plain =
                Runner::plain().filter(|plain| runners.iter().all(|runner| runner.backend != plain.backend));
            runners.extend(plain);
        }
        if runners.is_empty() {
            Err(Error::NotInstalled)
        } else {
            Ok(Self(runners))
        }
    }

    pub fn all(&self) -> &[Runner] {
        &self.0
    }

    pub fn get(&self, backend: Backend) -> Result<&Runner, Error> {
        self.0
            .iter()
            .find(|runner| runner.backend == backend)
            .ok_or(Error::BackendNotInstalled(backend))
    }
}

/// Runs `iptables` and `iptables-restore` of one back end.
#[derive(Clone)]
pub struct Runner {
    pub backend: Backend,
    iptables: PathBuf,
    restore: PathBuf,
    lock_wait: Duration,
}

impl Runner {
    /// Returns a runner that gives up on the xtables lock sooner, for work that must not delay more urgent
    /// work.
    pub fn with_short_lock_wait(&self) -> Self {
        Self {
            lock_wait: SHORT_LOCK_WAIT,
            ..self.clone()
        }
    }

    /// Lists the rules of a built-in chain.
    pub fn builtin_chain(&self, table: &str, chain: &str) -> Result<Vec<Rule>, Error> {
        if self.may_have_table(table)? {
            self.list(table, chain)
        } else {
            Ok(Vec::new())
        }
    }

    /// Lists the rules of a chain, or returns `None` if iptables will not show it. iptables-nft gives the
    /// same answer for a missing chain and for one with rules that it cannot print. Any other failure is an
    /// error.
    pub fn chain(&self, table: &str, chain: &str) -> Result<Option<Vec<Rule>>, Error> {
        if !self.may_have_table(table)? {
            return Ok(None);
        }
        match self.list(table, chain) {
            Err(Error::Failed { code: Some(1), .. }) => Ok(None),
            listed => listed.map(Some),
        }
    }

    /// Lists every chain and rule of a table.
    pub fn table(&self, table: &str) -> Result<Table, Error> {
        if self.may_have_table(table)? {
            self.read(&["-t", table, "-S"], parse_table)
        } else {
            Ok(Table::default())
        }
    }

    /// Applies all of the lines or none, and leaves the rest of the table as it is.
    pub fn commit(&self, table: &str, lines: &[String]) -> Result<(), Error> {
        let input = format!("*{table}\n{}\nCOMMIT\n", lines.join("\n"));
        self.run(self.command(&self.restore).arg("--noflush"), input)
            .map(drop)
    }

    /// Merely listing a legacy table loads its modules and creates it, so the kernel is asked first.
    pub fn may_have_table(&self, table: &str) -> Result<bool, Error> {
        if self.backend == Backend::Nft {
            return Ok(true);
        }
        match fs::read_to_string(LEGACY_TABLES) {
            Ok(names) => Ok(names.lines().any(|name| name == table)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(cause) => Err(Error::Read {
                path: LEGACY_TABLES,
                cause,
            }),
        }
    }

    fn list(&self, table: &str, chain: &str) -> Result<Vec<Rule>, Error> {
        self.read(&["-t", table, "-S", chain], |listing| {
            parse_listing(chain, listing)
        })
    }

    fn read<T>(&self, args: &[&str], parse: impl FnOnce(&str) -> Result<T, &str>) -> Result<T, Error> {
        let mut command = self.command(&self.iptables);
        let listing = self.run(command.args(args), String::new())?;
        parse(&listing).map_err(|text| Error::Listing {
            command: process::describe(&command),
            text: text.into(),
        })
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        if self.backend == Backend::Legacy {
            command.args(["--wait", &self.lock_wait.as_secs().to_string()]);
        }
        command
    }

    fn run(&self, command: &mut Command, input: String) -> Result<String, Error> {
        process::run(command, input, self.lock_wait + RUN_TIMEOUT)
    }

    fn on_path(name: &str, backend: Backend) -> Option<Self> {
        Some(Self {
            backend,
            iptables: find_program(name)?,
            restore: find_program(&format!("{name}-restore"))?,
            lock_wait: LOCK_WAIT,
        })
    }

    fn plain() -> Option<Self> {
        let mut command = Command::new(find_program("iptables")?);
        let version = process::run(command.arg("--version"), String::new(), RUN_TIMEOUT).ok()?;
        let backend = if version.contains("nf_tables") {
            Backend::Nft
        } else {
            Backend::Legacy
        };
        Self::on_path("iptables", backend)
    }
}

fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path)
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}
