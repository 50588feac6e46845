//! From a change's arrival on a bare watch to the first packet that meets the new verdict.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use fairlead_testkit::{TIMEOUT, tool};

use super::Figures;
use crate::Context;
use crate::curl::Watch;
use crate::fixture::{Edit, Fixture};
use crate::load::OPEN_PORT;
use crate::peers::Running;
use crate::prober::Prober;
use crate::report::{Figure, Target, millis, percentile};

const INTERVAL: Duration = Duration::from_micros(100);
/// Between changes, so that no two share a batch.
const PAUSE: Duration = Duration::from_millis(30);
/// A peer gets as many changes of each kind as fit in this, and at least [`MIN_SAMPLES`].
const PEER_TIME_BUDGET: Duration = Duration::from_secs(15);
const MIN_SAMPLES: usize = 2;

#[derive(Clone, Copy)]
pub struct Case {
    name: &'static str,
    edit: Edit,
}

/// Opens and closes in turn, and keeps the times from each write to the watch, and to the packet.
struct Samples<'a> {
    fixture: &'a Fixture,
    case: Case,
    watch: Watch,
    prober: Prober,
    to_watch: Vec<f64>,
    to_packet: Vec<f64>,
}

impl Case {
    pub const ALL: [Self; 2] = [
        Self {
            name: "policy edit",
            edit: Edit::Policy,
        },
        Self {
            name: "peer change",
            edit: Edit::PeerLabel,
        },
    ];

    pub fn p99_name(self) -> String {
        format!("{}: after the event, p99", self.name)
    }
}

pub fn measure(context: &Context<'_>) -> Figures {
    tool("curl")?;
    let fixture = context.standard_fixture()?;
    let _agent = fixture.start();
    let mut figures = Vec::new();
    for case in Case::ALL {
        let [p99, median, from_write] = of_case(context, &fixture, case);
        figures.extend([p99.target(Target::AtMost(10.0)), median, from_write]);
        fixture.check_verdicts();
    }
    Ok(figures)
}

/// Returns the 99th percentile, on a fixture whose agent runs.
pub(super) fn of_peer_change(context: &Context<'_>, fixture: &Fixture) -> Figure {
    let [_, peer_change] = Case::ALL;
    let [p99, ..] = of_case(context, fixture, peer_change);
    p99
}

fn of_case(context: &Context<'_>, fixture: &Fixture, case: Case) -> [Figure; 3] {
    let mut samples = Samples::new(fixture, case);
    for _ in 0..max_samples(context) {
        samples.take(2 * TIMEOUT).expect("the verdict changes");
    }
    samples.figures()
}

pub fn of_peer(context: &Context<'_>, peer: &Running, case: Case) -> anyhow::Result<Vec<Figure>> {
    tool("curl")?;
    let mut samples = Samples::new(peer.fixture(), case);
    let start = Instant::now();
    for taken in 0..max_samples(context) {
        if taken >= MIN_SAMPLES && taken.is_multiple_of(2) && start.elapsed() > PEER_TIME_BUDGET {
            break;
        }
        // So that no change waits behind the last, or always meets the same phase of a peer's timer.
        peer.wait_until_idle()?;
        thread::sleep(context.size(Duration::from_millis(taken as u64 * 191 % 500), Duration::ZERO));
        samples
            .take(peer.timeout())
            .with_context(|| format!("no changed verdict within {:?}", peer.timeout()))?;
    }
    Ok(samples.figures().into())
}

/// It is even, so the last change closes.
fn max_samples(context: &Context<'_>) -> usize {
    context.size(200, 4)
}

impl<'a> Samples<'a> {
    fn new(fixture: &'a Fixture, case: Case) -> Self {
        Self {
            fixture,
            case,
            watch: Watch::open(fixture, &case.edit.object(fixture.load(), false)),
            prober: Prober::new(&fixture.hosts.stranger, &fixture.hosts.server, OPEN_PORT),
            to_watch: Vec::new(),
            to_packet: Vec::new(),
        }
    }

    fn take(&mut self, timeout: Duration) -> Option<()> {
        let opens = self.to_packet.len().is_multiple_of(2);
        let object = self.case.edit.object(self.fixture.load(), opens);
        let prober = &self.prober;
        thread::sleep(PAUSE);
        let (written, changed) = thread::scope(|scope| {
            let changed = scope.spawn(|| prober.first_within(timeout, opens, INTERVAL));
            thread::sleep(10 * INTERVAL);
            let written = Instant::now();
            self.fixture.api.update(object);
            (written, changed.join().expect("the prober can send"))
        });
        self.to_packet.push(millis(changed? - written));
        self.to_watch.push(millis(self.watch.next_arrival() - written));
        Some(())
    }

    fn figures(&self) -> [Figure; 3] {
        let Self {
            case,
            to_watch,
            to_packet,
            ..
        } = self;
        let between: Vec<_> = to_packet
            .iter()
            .zip(to_watch)
            .map(|(packet, watch)| packet - watch)
            .collect();
        [
            Figure::new(case.p99_name(), percentile(&between, 99), "ms").samples(between.len()),
            Figure::new(
                format!("{}: after the event, median", case.name),
                percentile(&between, 50),
                "ms",
            ),
            Figure::new(
                format!("{}: after the write, p99", case.name),
                percentile(to_packet, 99),
                "ms",
            )
            .with_baseline("a bare watch", percentile(to_watch, 99)),
        ]
    }
}
