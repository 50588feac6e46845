//! The time to send a flow's first packet from pod to pod, through egress and ingress policy. The kernel
//! carries it all the way within the sender's system call, unless a peer queues it for a process to judge.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::Figures;
use crate::bench::Context;
use crate::bench::fixture::{Fixture, Hosts};
use crate::bench::load::{Load, OPEN_PORT, admission, apps};
use crate::bench::peers::Running;
use crate::bench::prober::{drain, is_answered, sender};
use crate::bench::report::{Figure, Target, median, millis};
use crate::pods::{Traffic, assert_dropped};
use crate::{MissingPrerequisite, TIMEOUT};

/// Few enough for a socket's buffer.
const BATCH: u16 = 100;
/// On the crowded pod, each policy admits one port, two above the last so that none can be merged.
const FIRST_PORT: u16 = 10_000;
/// The agent chooses the order of its rules, so this many are tried and the slowest counts.
const PORTS_TRIED: u16 = 10;
/// A slow contender gets as many rounds as fit in this, and at least [`FEWEST_ROUNDS`].
const TIME_FOR_ROUNDS: Duration = Duration::from_secs(10);
const FEWEST_ROUNDS: u16 = 3;
const CONNTRACK_ALONE: &str = "nft 'add table inet bare; \
    add chain inet bare out { type filter hook postrouting priority 94; }; \
    add rule inet bare out ct state established,related accept'";

struct Path<'a> {
    hosts: &'a Hosts,
    receiver: UdpSocket,
    port: u16,
    is_open: bool,
    /// Microseconds for each flow, one for each batch.
    costs: Vec<f64>,
}

#[derive(Clone, Copy)]
pub enum Case {
    /// This many policies in the cluster.
    Spread(usize),
    /// This many on the server. Each has a port and a selector of its own, and every selector matches the client.
    Crowded(u16),
}

impl Case {
    pub fn all(context: &Context<'_>) -> Vec<Self> {
        let spread = context
            .size(&[10, 100, 1_000, 5_000][..], &[10])
            .iter()
            .copied()
            .map(Self::Spread);
        spread.chain([Self::Crowded(context.size(1_000, 20))]).collect()
    }

    pub fn name(self) -> String {
        match self {
            Self::Spread(count) => format!("{count} policies"),
            Self::Crowded(count) => format!("{count} policies on one pod: the slowest match"),
        }
    }

    pub fn fill(self, context: &Context<'_>, fixture: &Fixture) {
        let (policies, crowd) = match self {
            Self::Spread(count) => (count, 0),
            Self::Crowded(count) => (10, count),
        };
        fixture.hold(Load {
            policies,
            pods: context.size(5_000, 20),
            ..context.standard_load()
        });
        for number in 0..crowd {
            let name = format!("crowd-{number}");
            fixture.generator().put(admission(
                &name,
                vec![apps(&["client", &name])].into(),
                FIRST_PORT + 2 * number,
            ));
        }
    }

    fn paths(self, hosts: &Hosts) -> Vec<Path<'_>> {
        let Self::Crowded(crowd) = self else {
            return vec![Path::new(hosts, OPEN_PORT, true)];
        };
        let tried = (0..PORTS_TRIED).map(|step| FIRST_PORT + 2 * ((crowd - 1) * step / (PORTS_TRIED - 1)));
        let matches = tried.map(|port| Path::new(hosts, port, true));
        matches
            .chain([Path::new(hosts, FIRST_PORT + 2 * crowd, false)])
            .collect()
    }

    fn figures(self, paths: &[Path<'_>], bare: &Path<'_>) -> Vec<Figure> {
        let slowest = |name, is_open| {
            let costs = paths
                .iter()
                .filter(|path| path.is_open == is_open)
                .map(|path| median(&path.costs));
            let figure = Figure::new(name, costs.fold(0.0, f64::max), "µs");
            figure
                .beside("conntrack alone", median(&bare.costs))
                .samples(bare.costs.len())
        };
        let mut figures = vec![slowest(self.name(), true)];
        if let Self::Crowded(count) = self {
            figures.push(slowest(format!("{count} policies on one pod: a miss"), false));
        }
        figures
    }
}

pub fn measure(context: &Context<'_>) -> Figures {
    let (bare, cases) = (conntrack_alone()?, Case::all(context));
    let fixtures = cases
        .iter()
        .map(|case| enforced(context, *case))
        .collect::<Result<Vec<_>, _>>()?;
    let mut bare = Path::new(&bare, OPEN_PORT, true);
    let mut paths: Vec<_> = cases
        .iter()
        .zip(&fixtures)
        .map(|(case, fixture)| case.paths(&fixture.hosts))
        .collect();
    time(context, &mut bare, &mut paths, TIMEOUT).expect("the right verdict on every flow");

    let figures = |(case, paths): (&Case, &Vec<_>)| {
        let target = Target::TimesBaseline(if matches!(case, Case::Spread(_)) { 1.4 } else { 2.0 });
        case.figures(paths, &bare)
            .into_iter()
            .map(move |figure| figure.target(target))
    };
    Ok(cases.iter().zip(&paths).flat_map(figures).collect())
}

pub fn of_peer(context: &Context<'_>, peer: &Running, case: Case) -> anyhow::Result<Vec<Figure>> {
    let (bare, hosts) = (conntrack_alone()?, &peer.fixture().hosts);
    let admits_stranger = is_answered(&hosts.stranger, &hosts.server, FIRST_PORT);
    ensure!(
        !admits_stranger,
        "a wrong verdict: a stranger reaches the server on {FIRST_PORT}/udp"
    );
    let (mut bare, mut paths) = (Path::new(&bare, OPEN_PORT, true), [case.paths(hosts)]);
    time(context, &mut bare, &mut paths, peer.patience())?;
    let mut figures = case.figures(&paths[0], &bare);
    if !peer.decides_in_the_kernel() {
        // Nothing tells when a queued packet is dropped.
        figures.truncate(1);
    }
    Ok(figures)
}

fn conntrack_alone() -> Result<Hosts, MissingPrerequisite> {
    Hosts::new().inspect(|hosts| drop(hosts.node().run(CONNTRACK_ALONE)))
}

/// The rules stay, and the agent would only disturb the timing.
fn enforced(context: &Context<'_>, case: Case) -> Result<Fixture, MissingPrerequisite> {
    let fixture = Fixture::vacant(&context.options.fairlead, false)?;
    case.fill(context, &fixture);
    drop(fixture.start());
    assert_dropped(
        &fixture
            .hosts
            .stranger
            .probes(&fixture.hosts.server, Traffic::Udp(FIRST_PORT)),
    );
    Ok(fixture)
}

fn time<'a>(
    context: &Context<'_>,
    bare: &mut Path<'a>,
    paths: &mut [Vec<Path<'a>>],
    patience: Duration,
) -> anyhow::Result<()> {
    let start = Instant::now();
    let has_time = |round: &u16| *round < FEWEST_ROUNDS || start.elapsed() < TIME_FOR_ROUNDS;
    for round in (0..context.size(51, 1)).take_while(has_time) {
        bare.time_batch(round, patience)?;
        paths
            .iter_mut()
            .flatten()
            .try_for_each(|path| path.time_batch(round, patience))?;
    }
    Ok(())
}

impl<'a> Path<'a> {
    fn new(hosts: &'a Hosts, port: u16, is_open: bool) -> Self {
        Self {
            hosts,
            receiver: hosts.server.udp_server(port),
            port,
            is_open,
            costs: Vec::new(),
        }
    }

    /// Each round has source ports of its own, so that every packet makes a conntrack entry.
    fn time_batch(&mut self, round: u16, patience: Duration) -> anyhow::Result<()> {
        let (client, expected) = (&self.hosts.client, if self.is_open { BATCH.into() } else { 0 });
        drain(&self.receiver);
        let (took, arrived) = client.netns().enter(|| {
            let ports = (0..BATCH).map(|offset| 2_000 + round * BATCH + offset);
            let senders: Vec<_> = ports
                .map(|source_port| sender(client, source_port, self.port))
                .collect();
            let start = Instant::now();
            for sender in &senders {
                sender.send(&[0]).expect("send a datagram");
            }
            let (mut took, mut arrived) = (start.elapsed(), drain(&self.receiver));
            while arrived < expected && took < patience {
                std::thread::yield_now();
                (took, arrived) = (start.elapsed(), arrived + drain(&self.receiver));
            }
            (took, arrived)
        });
        let port = self.port;
        ensure!(
            arrived == expected,
            "a wrong verdict: {arrived} of {BATCH} flows to {port}/udp arrived, not {expected}"
        );
        self.costs.push(millis(took) * 1e3 / f64::from(BATCH));
        Ok(())
    }
}
