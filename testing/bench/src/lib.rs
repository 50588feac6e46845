//! The benchmarks behind docs/performance.md. Each row checks verdicts before it measures.
#![cfg(target_os = "linux")]

mod chart;
mod curl;
mod fixture;
mod generator;
mod guardrails;
mod load;
mod peers;
mod pod;
mod prober;
mod report;
mod rows;
mod server;
mod tenant;
mod usage;

use std::cell::OnceCell;
use std::io::Write;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context as _, ensure};
use clap::ValueEnum;
use fairlead_testkit::{MissingPrerequisite, write_then_rename};

use self::fixture::Fixture;
use self::load::Load;
pub use self::peers::Peer;
use self::report::{Conditions, Measurement, Report};
pub use self::rows::Row;

/// Measure a fairlead binary, in throwaway network namespaces
#[derive(Debug, clap::Parser)]
pub struct Options {
    /// The binary to measure
    pub fairlead: PathBuf,

    /// The directory for results.json and results.svg. Rows that are not run keep their earlier results
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,

    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub rows: Vec<Row>,

    /// Small loads and few samples, which show only that the harness works
    #[arg(long)]
    pub quick: bool,

    /// Run only the rows that can use a real kube-apiserver, on one. It takes minutes to fill
    #[arg(long)]
    pub real_api_server: bool,

    /// Other agents to measure: kube-network-policies, kube-router or azure-npm, each with its binary
    #[arg(long, value_name = "NAME=PATH", value_delimiter = ',')]
    pub peers: Vec<Peer>,

    /// Measure the peers, and not fairlead
    #[arg(long, requires = "peers")]
    pub peers_only: bool,

    /// How long a peer may take to enforce a load or a change
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub peer_timeout: u64,
}

/// What the rows of one run share.
struct Context<'a> {
    options: &'a Options,
    real_fixture: OnceCell<Rc<Fixture>>,
}

impl Context<'_> {
    fn size<T>(&self, full: T, quick: T) -> T {
        if self.options.quick { quick } else { full }
    }

    fn standard_load(&self) -> Load {
        self.size(Load::STANDARD, Load::SMALL)
    }

    fn largest_load(&self) -> Load {
        Load {
            pods: self.size(150_000, 1_500),
            ..self.standard_load()
        }
    }

    fn generated(&self, load: Load) -> Result<Fixture, MissingPrerequisite> {
        let fixture = Fixture::empty(&self.options.fairlead, false)?;
        fixture.set_load(load);
        Ok(fixture)
    }

    /// Returns a fixture on the chosen server. The real server is shared, so it may hold an earlier load.
    fn any_fixture(&self) -> Result<Rc<Fixture>, MissingPrerequisite> {
        if let Some(fixture) = self.real_fixture.get() {
            return Ok(fixture.clone());
        }
        let fixture = Rc::new(Fixture::empty(
            &self.options.fairlead,
            self.options.real_api_server,
        )?);
        Ok(if self.options.real_api_server {
            self.real_fixture.get_or_init(|| fixture).clone()
        } else {
            fixture
        })
    }

    /// On the real server, a load must have the sizes of the standard one.
    fn fixture(&self, load: Load) -> Result<Rc<Fixture>, MissingPrerequisite> {
        let fixture = self.any_fixture()?;
        fixture.set_load(load);
        Ok(fixture)
    }

    fn standard_fixture(&self) -> Result<Rc<Fixture>, MissingPrerequisite> {
        self.fixture(self.standard_load())
    }
}

/// Prints and saves each row as it ends. A wrong verdict of fairlead's panics; a peer's, like a missed
/// target, is only reported.
pub fn run(options: &Options, out: &mut impl Write) -> anyhow::Result<()> {
    ensure!(
        options.fairlead.is_file(),
        "there is no binary at {}",
        options.fairlead.display()
    );
    let rows = chosen_rows(options)?;
    peers::check(options, &rows)?;
    std::fs::create_dir_all(&options.out).with_context(|| format!("create {}", options.out.display()))?;
    let results = options.out.join("results.json");
    let mut report = Report::read(&results)?;
    let save = |report: &Report| -> anyhow::Result<()> {
        write_then_rename(&results, serde_json::to_string_pretty(report)? + "\n");
        write_then_rename(options.out.join("results.svg"), chart::draw(report));
        Ok(())
    };
    let context = Context {
        options,
        real_fixture: OnceCell::new(),
    };
    let trials = peers::plan(&context, &rows);
    for &row in rows.iter().filter(|_| !options.peers_only) {
        let conditions = Conditions::now(options, &options.fairlead);
        match row.measure(&context) {
            Ok(figures) => {
                let server = row.server(options.real_api_server).into();
                let measurement = Measurement {
                    row,
                    server,
                    conditions,
                    figures,
                };
                writeln!(out, "{measurement}")?;
                report.put(measurement);
                save(&report)?;
            }
            Err(missing) => writeln!(out, "SKIPPED {}: {missing}\n", row.name())?,
        }
    }
    for measurement in trials.into_iter().flat_map(|trial| trial.run(&context)) {
        writeln!(out, "{measurement}")?;
        report.put_peer(measurement);
        save(&report)?;
    }
    save(&report)
}

fn chosen_rows(options: &Options) -> anyhow::Result<Vec<Row>> {
    let can_run = |row: &Row| row.can_run_on(options.real_api_server);
    if let Some(row) = options.rows.iter().find(|row| !can_run(row)) {
        let verb = if options.real_api_server {
            "cannot use"
        } else {
            "needs"
        };
        anyhow::bail!("the row {} {verb} --real-api-server", row.name());
    }
    let rows = if options.rows.is_empty() {
        Row::value_variants()
    } else {
        &options.rows
    };
    Ok(rows.iter().copied().filter(can_run).collect())
}
