//! What one agent costs kube-apiserver and etcd, for its start and for one pod event.
//!
//! One watcher's share of an event is lost in the cost of the write. So that share is measured with many bare
//! watches like the agent's, and with the alternatives to them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use fairlead_testkit::tool;

use super::Figures;
use crate::curl::{Encoding, Lists, Watchers, local_pods, remote_pods};
use crate::fixture::{Edit, Fixture};
use crate::peers::Running;
use crate::report::{Figure, Target, median, millis};
use crate::{Context, usage};

pub const START_FIGURE: &str = "start: server CPU";
const EVENT_INTERVAL: Duration = Duration::from_millis(10);

/// Measures the CPU time of kube-apiserver and etcd from a moment on.
pub struct Meter<'a> {
    fixture: &'a Fixture,
    start: Instant,
    used_before: Duration,
}

/// The CPU time that the server used, and the time in which it did.
#[derive(Clone, Copy)]
pub struct Reading {
    used: Duration,
    elapsed: Duration,
}

impl<'a> Meter<'a> {
    pub fn start(fixture: &'a Fixture) -> Self {
        Self {
            fixture,
            start: Instant::now(),
            used_before: fixture.api.cpu_time(),
        }
    }

    /// Collecting an earlier step's garbage could cost more than the step that is measured.
    fn after_collection(fixture: &'a Fixture) -> Self {
        fixture.api.collect_garbage();
        Self::start(fixture)
    }

    pub fn read(&self) -> Reading {
        Reading {
            used: self.fixture.api.cpu_time() - self.used_before,
            elapsed: self.start.elapsed(),
        }
    }
}

impl Reading {
    fn idle(context: &Context<'_>, fixture: &Fixture) -> Self {
        let meter = Meter::after_collection(fixture);
        sleep(context.size(Duration::from_secs(5), Duration::from_millis(100)));
        meter.read()
    }

    fn millis_above(self, idle: Self) -> f64 {
        millis(self.used) - millis(idle.used) * self.elapsed.div_duration_f64(idle.elapsed)
    }
}

pub fn measure(context: &Context<'_>) -> Figures {
    tool("curl")?;
    let fixture = context.standard_fixture()?;
    let idle = Reading::idle(context, &fixture);
    let mut figures = starts(context, &fixture, idle);
    let agent = fixture.start();
    figures.push(bytes_per_event(context, &fixture, agent.pid()));
    fixture.catch_up(Edit::PeerLabel);
    drop(agent);
    figures.extend(cpu_per_event(context, &fixture));
    Ok(figures)
}

pub fn of_peer(context: &Context<'_>, peer: &Running) -> anyhow::Result<Vec<Figure>> {
    let fixture = peer.fixture();
    let bytes = usage::bytes_from_server(fixture.hosts.node(), &[peer.pid()]);
    let start = peer.server_use_at_start().context("it has not started")?;
    let figures = vec![
        Figure::new(
            START_FIGURE,
            start.millis_above(Reading::idle(context, fixture)),
            "ms",
        ),
        Figure::new("start: sent", bytes / 1e6, "MB"),
        bytes_per_event(context, fixture, peer.pid()),
    ];
    peer.wait_until_idle()?;
    Ok(figures)
}

fn starts(context: &Context<'_>, fixture: &Fixture, idle: Reading) -> Vec<Figure> {
    let lists = Lists::find(fixture);
    let medians = |round: &dyn Fn() -> f64| {
        let sample = |_| {
            let meter = Meter::after_collection(fixture);
            let bytes = round();
            (meter.read().millis_above(idle), bytes / 1e6)
        };
        let (times, sizes): (Vec<_>, Vec<_>) = (0..context.size(3, 1)).map(sample).unzip();
        (median(&times), median(&sizes))
    };
    let (time, size) = medians(&|| {
        let agent = fixture.start();
        usage::bytes_from_server(fixture.hosts.node(), &[agent.pid()])
    });
    let (json_time, json_size) = medians(&|| lists.fetch_and_count(Encoding::Json));
    let (protobuf_time, protobuf_size) = medians(&|| lists.fetch_and_count(Encoding::Protobuf));
    vec![
        Figure::new(START_FIGURE, time, "ms")
            .with_baseline("fetching the lists", json_time)
            .target(Target::TimesBaseline(1.3)),
        Figure::new("start: sent", size, "MB").with_baseline("fetching the lists", json_size),
        Figure::new("the lists as protobuf: server CPU", protobuf_time, "ms"),
        Figure::new("the lists as protobuf: sent", protobuf_size, "MB"),
    ]
}

fn bytes_per_event(context: &Context<'_>, fixture: &Fixture, pid: u32) -> Figure {
    let received = || usage::bytes_from_server(fixture.hosts.node(), &[pid]);
    let before = received();
    let events = change_remote_pods(context, fixture);
    let bytes = received() - before;
    assert!(bytes > 0.0, "the agent must watch other nodes' pods");
    Figure::new("pod event: sent", bytes / events, "bytes")
}

fn cpu_per_event(context: &Context<'_>, fixture: &Fixture) -> Vec<Figure> {
    let count = context.size(200, 2);
    let per_event = |watchers: Option<&Watchers>| {
        let received = || {
            watchers.map_or(0.0, |watchers| {
                usage::bytes_from_server(fixture.hosts.node(), &watchers.pids())
            })
        };
        let before = received();
        let meter = Meter::after_collection(fixture);
        let events = change_remote_pods(context, fixture);
        [millis(meter.read().used) * 1e3, received() - before].map(|total| total / events)
    };
    let [write, _] = per_event(None);
    let mut figures = vec![Figure::new("pod event: server CPU for the write", write, "µs")];
    for (name, fields, encoding) in [
        ("a watch like the agent's", remote_pods(), Encoding::Json),
        ("a protobuf watch", remote_pods(), Encoding::Protobuf),
        ("a watch of local pods", local_pods(), Encoding::Json),
    ] {
        let watchers = Watchers::open(fixture, &fields, encoding, count);
        let [time, bytes] = per_event(Some(&watchers));
        figures.extend([
            Figure::new(format!("{name}: server CPU"), (time - write) / count as f64, "µs"),
            Figure::new(format!("{name}: sent"), bytes / count as f64, "bytes"),
        ]);
    }
    figures
}

/// Returns the number of events, once the server has had time to send the last.
fn change_remote_pods(context: &Context<'_>, fixture: &Fixture) -> f64 {
    let load = fixture.load();
    let count = context.size(300, 5);
    for index in (load.local_pods..load.pods).take(count) {
        fixture.api.touch(&load.pod(index));
        sleep(EVENT_INTERVAL);
    }
    sleep(Duration::from_millis(200));
    count as f64
}
