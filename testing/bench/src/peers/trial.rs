//! One start of a peer under one load. A start can take minutes, so every row with that load shares it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::anyhow;
use fairlead_testkit::{TIMEOUT, tool, wait_until};

use super::{Peer, Running};
use crate::fixture::{Edit, Fixture};
use crate::report::{Conditions, Figure, Measurement, PeerMeasurement};
use crate::rows::{api_load, cpu, flows, latency, memory};
use crate::{Context, Row};

pub struct Trial<'a> {
    peer: &'a Peer,
    /// Never empty. All have the load of the first.
    measures: Vec<Measure>,
    /// A peer with a startup delay waits it out while others are measured.
    started_early: Option<anyhow::Result<Running>>,
}

enum Measure {
    Api,
    Idle,
    Memory(memory::Case),
    Latency(latency::Case),
    Flows(flows::Case),
}

/// Orders the trials so that peers with a startup delay come last.
pub fn plan<'a>(context: &Context<'a>, rows: &[Row]) -> Vec<Trial<'a>> {
    let mut peers: Vec<_> = context.options.peers.iter().collect();
    peers.sort_by_key(|peer| peer.program.startup_delay());
    let trial = |peer: &'a Peer, measures| {
        let start = || {
            peer.program.check_machine()?;
            start(context, peer, context.any_fixture()?)
        };
        Trial {
            peer,
            measures,
            started_early: if peer.program.startup_delay().is_zero() {
                None
            } else {
                Some(start())
            },
        }
    };
    let trials = |peer| {
        measures_by_load(context, rows)
            .into_iter()
            .map(move |measures| trial(peer, measures))
    };
    peers.into_iter().flat_map(trials).collect()
}

/// The generator serves a peer only the loads that the real server cannot hold.
fn measures_by_load(context: &Context<'_>, rows: &[Row]) -> Vec<Vec<Measure>> {
    let standard = context.standard_load();
    let cases = memory::Case::all(context).into_iter();
    let mut groups: Vec<Vec<_>> = if context.options.real_api_server {
        let with_its_rows = |case: memory::Case| {
            if case.load != standard {
                return vec![Measure::Memory(case)];
            }
            // The peak is read before the edits of the latency row can raise it.
            [Measure::Api, Measure::Idle, Measure::Memory(case)]
                .into_iter()
                .chain(latency::Case::ALL.map(Measure::Latency))
                .collect()
        };
        cases.map(with_its_rows).collect()
    } else {
        let largest = cases
            .filter(|case| case.load.pods > standard.pods)
            .map(Measure::Memory);
        flows::Case::all(context)
            .into_iter()
            .map(Measure::Flows)
            .chain(largest)
            .map(|measure| vec![measure])
            .collect()
    };
    for group in &mut groups {
        group.retain(|measure| rows.contains(&measure.row()));
    }
    groups.retain(|group| !group.is_empty());
    groups
}

fn start(context: &Context<'_>, peer: &Peer, fixture: Rc<Fixture>) -> anyhow::Result<Running> {
    Running::start(peer, fixture, Duration::from_secs(context.options.peer_timeout))
}

impl Trial<'_> {
    pub fn run(mut self, context: &Context<'_>) -> Vec<PeerMeasurement> {
        let running = self.begin(context);
        let mut failure = running
            .as_ref()
            .map_err(|error| anyhow!("{error:#}"))
            .and_then(Running::enforce)
            .err();
        let mut results = Vec::new();
        for measure in &self.measures {
            let row = measure.row();
            let conditions = Conditions::now(context.options, &self.peer.binary);
            let mut figures = Vec::new();
            if let (Ok(running), None) = (&running, &failure) {
                match measure.figures(context, running) {
                    Ok(measured) => figures = measured,
                    Err(error) => failure = Some(error),
                }
            }
            let server = row.server(context.options.real_api_server).into();
            results.push(PeerMeasurement {
                peer: self.peer.program.name().into(),
                beside: measure.beside(),
                failure: failure.as_ref().map(|error| format!("{error:#}")),
                measurement: Measurement {
                    row,
                    server,
                    conditions,
                    figures,
                },
            });
        }
        drop(running);
        if let Some(fixture) = context.real_fixture.get() {
            restore(fixture);
        }
        results
    }

    /// Prepares the node and its load, and starts the peer unless it was started early.
    fn begin(&mut self, context: &Context<'_>) -> anyhow::Result<Running> {
        let ready = |fixture: &Fixture| {
            match &self.measures[0] {
                Measure::Api | Measure::Idle | Measure::Latency(_) => {
                    fixture.set_load(context.standard_load())
                }
                Measure::Memory(case) => fixture.set_load(case.load),
                Measure::Flows(case) => case.fill(context, fixture),
            }
            fixture.clean();
            self.peer.program.prepare_node(fixture.hosts.node());
        };
        if let Some(running) = self.started_early.take() {
            return running.inspect(|running| ready(running.fixture()));
        }
        self.peer.program.check_machine()?;
        let fixture = context.any_fixture()?;
        ready(&fixture);
        start(context, self.peer, fixture)
    }
}

/// Leaves the shared node as the next agent expects it, wherever this one stopped.
fn restore(fixture: &Fixture) {
    if let Some(load) = fixture.current_load() {
        for edit in [Edit::of_a_pod(load), Edit::Policy] {
            fixture.api.update(edit.object(load, false));
        }
    }
    fixture.clean();
    if tool("ipset").is_ok() {
        // A set is in use until the kernel has freed the rules that named it.
        wait_until("a peer's sets to go", TIMEOUT, || {
            let script = "iptables -F; iptables -X; iptables -t mangle -X; ipset flush && ipset destroy";
            fixture
                .hosts
                .node()
                .command("sh")
                .args(["-c", script])
                .output()
                .is_ok_and(|output| output.status.success())
        });
    }
}

impl Measure {
    fn row(&self) -> Row {
        match self {
            Self::Api => Row::Api,
            Self::Idle => Row::Idle,
            Self::Memory(_) => Row::Memory,
            Self::Latency(_) => Row::Latency,
            Self::Flows(_) => Row::Flows,
        }
    }

    fn beside(&self) -> String {
        match self {
            Self::Api => api_load::START_FIGURE.into(),
            Self::Idle => cpu::IDLE_FIGURE.into(),
            Self::Memory(case) => case.peak_name(),
            Self::Latency(case) => case.p99_name(),
            Self::Flows(case) => case.name(),
        }
    }

    /// They count only if the verdicts are still right afterwards.
    fn figures(&self, context: &Context<'_>, peer: &Running) -> anyhow::Result<Vec<Figure>> {
        let figures = match self {
            Self::Api => api_load::of_peer(context, peer)?,
            Self::Idle => cpu::idle_of_peer(context, peer),
            Self::Memory(case) => memory::of_peer(context, peer, case)?,
            Self::Latency(case) => latency::of_peer(context, peer, *case)?,
            Self::Flows(case) => flows::of_peer(context, peer, *case)?,
        };
        peer.wait_for_verdicts()?;
        Ok(figures)
    }
}
