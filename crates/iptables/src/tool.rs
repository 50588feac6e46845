//! The `iptables` programs of each back end: finding them, listing a chain, committing a transaction.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::rule::{Rule, Table, parse_listing, parse_table};
use crate::shortcut::Shortcut;
use crate::{Error, process};

/// How long a legacy program waits for the xtables lock. The nft programs take no lock.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// How long a program may run beyond that.
const RUN_LIMIT: Duration = Duration::from_secs(10);
const LEGACY_TABLES: &str = "/proc/thread-self/net/ip_tables_names";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    /// In order of preference.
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

/// The chains that programs have added to a legacy table. Netlink shows only those of nft.
pub fn legacy_chains(table: &str) -> Result<Vec<String>, Error> {
    Ok(Installed::find()?
        .get(Backend::Legacy)?
        .impatient()
        .table(table)?
        .user_chains)
}

/// The back ends whose programs are on PATH: at least one.
pub struct Installed(Vec<Tool>);

impl Installed {
    pub fn find() -> Result<Self, Error> {
        if !cfg!(target_os = "linux") {
            return Err(Error::NotLinux);
        }
        let named = |backend| Tool::on_path(&format!("iptables-{backend}"), backend);
        let mut tools: Vec<Tool> = Backend::ALL.into_iter().filter_map(named).collect();
        if tools.len() < Backend::ALL.len() {
            // Distributions with one back end may ship it under the plain name alone.
            let plain = Tool::plain().filter(|plain| tools.iter().all(|tool| tool.backend != plain.backend));
            tools.extend(plain);
        }
        if tools.is_empty() {
            Err(Error::NotInstalled)
        } else {
            Ok(Self(tools))
        }
    }

    pub fn all(&self) -> &[Tool] {
        &self.0
    }

    pub fn get(&self, backend: Backend) -> Result<&Tool, Error> {
        self.0
            .iter()
            .find(|tool| tool.backend == backend)
            .ok_or(Error::BackendNotInstalled(backend))
    }
}

#[derive(Clone)]
pub struct Tool {
    pub backend: Backend,
    iptables: PathBuf,
    restore: PathBuf,
    lock_wait: Duration,
    /// Only nft has one.
    shortcut: Option<Arc<Shortcut>>,
}

impl Tool {
    /// The same programs, for work that must not hold up something more urgent.
    pub fn impatient(&self) -> Self {
        Self {
            lock_wait: Duration::from_secs(1),
            ..self.clone()
        }
    }

    /// The rules of a built-in chain.
    pub fn builtin_chain(&self, table: &str, chain: &str) -> Result<Vec<Rule>, Error> {
        if self.may_hold(table)? {
            self.list(table, chain)
        } else {
            Ok(Vec::new())
        }
    }

    /// The rules of a chain, or `None` if iptables will not show it. iptables-nft answers alike for a
    /// missing chain and for one with rules that it cannot print. Any other failure is an error.
    pub fn chain(&self, table: &str, chain: &str) -> Result<Option<Vec<Rule>>, Error> {
        if !self.may_hold(table)? || matches!(self.kernel_has_chain(table, chain), Some(Ok(false))) {
            return Ok(None);
        }
        match self.list(table, chain) {
            Err(Error::Failed { code: Some(1), .. }) => Ok(None),
            listed => listed.map(Some),
        }
    }

    pub fn has_chain(&self, table: &str, chain: &str) -> Result<bool, Error> {
        match self.kernel_has_chain(table, chain) {
            Some(Ok(has_chain)) => Ok(has_chain),
            None | Some(Err(_)) => Ok(self.chain(table, chain)?.is_some()),
        }
    }

    /// `None` for legacy, whose chains netlink does not show.
    pub fn kernel_has_chain(&self, table: &str, chain: &str) -> Option<io::Result<bool>> {
        Some(self.shortcut.as_ref()?.has_chain(table, chain))
    }

    /// Every chain and rule of a table.
    pub fn table(&self, table: &str) -> Result<Table, Error> {
        if self.may_hold(table)? {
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
    pub fn may_hold(&self, table: &str) -> Result<bool, Error> {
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
        let list = || {
            self.read(&["-t", table, "-S", chain], |listing| {
                parse_listing(chain, listing)
            })
        };
        match &self.shortcut {
            Some(shortcut) => shortcut.rules(table, chain, list),
            None => list(),
        }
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
        process::run(command, input, self.lock_wait + RUN_LIMIT)
    }

    fn on_path(name: &str, backend: Backend) -> Option<Self> {
        let (iptables, restore) = (find_program(name)?, find_program(&format!("{name}-restore"))?);
        let shortcut = (backend == Backend::Nft).then(Arc::default);
        Some(Self {
            backend,
            iptables,
            restore,
            lock_wait: LOCK_WAIT,
            shortcut,
        })
    }

    fn plain() -> Option<Self> {
        let mut command = Command::new(find_program("iptables")?);
        let version = process::run(command.arg("--version"), String::new(), RUN_LIMIT).ok()?;
        Self::on_path(
            "iptables",
            if version.contains("nf_tables") {
                Backend::Nft
            } else {
                Backend::Legacy
            },
        )
    }
}

fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path)
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}
