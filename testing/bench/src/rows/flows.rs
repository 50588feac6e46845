//! The time to send a flow's first packet from pod to pod, through egress and ingress policy. The kernel
//! carries it all the way within the sender's system call, unless a peer queues it for a process to evaluate.

use std::fs;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fairlead_testkit::pods::{Traffic, assert_dropped};
use fairlead_testkit::{AgentSpec, MissingPrerequisite, TIMEOUT};

use super::Figures;
use crate::Context;
use crate::fixture::{Fixture, Hosts};
use crate::guardrails::{self, ACCEPTED_PORT};
use crate::load::{Load, OPEN_PORT, apps, ingress_policy};
use crate::peers::Running;
use crate::prober::{drain, is_answered, sender};
use crate::report::{Figure, Target, median, millis};

/// A batch must fit in a socket's buffer.
const BATCH: u16 = 100;
/// With all policies on one pod, each policy admits one port, two above the last so that none can be merged.
const FIRST_PORT: u16 = 10_000;
/// The agent chooses the order of its rules, so this many are tried and the slowest counts.
const PORTS_TRIED: u16 = 10;
/// A slow agent gets as many rounds as fit in this, and at least [`MIN_ROUNDS`].
const TIME_BUDGET: Duration = Duration::from_secs(10);
const MIN_ROUNDS: u16 = 3;
const CONNTRACK_ALONE: &str = "nft 'add table inet bare; \
    add chain inet bare out { type filter hook postrouting priority 94; }; \
    add rule inet bare out ct state established,related accept'";

pub(super) struct Path<'a> {
    hosts: &'a Hosts,
    receiver: UdpSocket,
    port: u16,
    is_open: bool,
    /// Microseconds for each flow, one for each batch.
    pub costs: Vec<f64>,
}

#[derive(Clone, Copy)]
pub enum Case {
    /// This many policies in the cluster.
    ClusterWide(usize),
    /// This many on the server. Each has a port and a selector of its own, and every selector matches the client.
    OnOnePod(u16),
}

impl Case {
    pub fn all(context: &Context<'_>) -> Vec<Self> {
        let spread = context
            .size(&[10, 100, 1_000, 5_000][..], &[10])
            .iter()
            .copied()
            .map(Self::ClusterWide);
        spread.chain([Self::OnOnePod(context.size(1_000, 20))]).collect()
    }

    pub fn name(self) -> String {
        match self {
            Self::ClusterWide(count) => format!("{count} policies"),
            Self::OnOnePod(count) => format!("{count} policies on one pod: the slowest match"),
        }
    }

    pub fn fill(self, context: &Context<'_>, fixture: &Fixture) {
        let (policies, on_server) = match self {
            Self::ClusterWide(count) => (count, 0),
            Self::OnOnePod(count) => (10, count),
        };
        fixture.set_load(Load {
            policies,
            pods: context.size(5_000, 20),
            ..context.standard_load()
        });
        for number in 0..on_server {
            let name = format!("crowd-{number}");
            fixture.generator().put(ingress_policy(
                &name,
                vec![apps(&["client", &name])].into(),
                FIRST_PORT + 2 * number,
            ));
        }
    }

    fn paths(self, hosts: &Hosts) -> Vec<Path<'_>> {
        let Self::OnOnePod(on_server) = self else {
            return vec![Path::new(hosts, OPEN_PORT, true)];
        };
        let tried =
            (0..PORTS_TRIED).map(|step| FIRST_PORT + 2 * ((on_server - 1) * step / (PORTS_TRIED - 1)));
        let matches = tried.map(|port| Path::new(hosts, port, true));
        matches
            .chain([Path::new(hosts, FIRST_PORT + 2 * on_server, false)])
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
                .with_baseline("conntrack alone", median(&bare.costs))
                .samples(bare.costs.len())
        };
        let mut figures = vec![slowest(self.name(), true)];
        if let Self::OnOnePod(count) = self {
            figures.push(slowest(format!("{count} policies on one pod: a miss"), false));
        }
        figures
    }
}

pub fn measure(context: &Context<'_>) -> Figures {
    let bare = conntrack_alone()?;
    let cases = Case::all(context);
    let fixtures = cases
        .iter()
        .map(|case| enforced(context, *case))
        .collect::<Result<Vec<_>, _>>()?;
    let cluster_policies = context.size(100, 5);
    let guarded = with_guardrails(context, cluster_policies)?;
    let mut bare = Path::new(&bare, OPEN_PORT, true);
    let mut paths: Vec<_> = cases
        .iter()
        .zip(&fixtures)
        .map(|(case, fixture)| case.paths(&fixture.hosts))
        .collect();
    paths.push(
        [OPEN_PORT, ACCEPTED_PORT]
            .map(|port| Path::new(&guarded, port, true))
            .into(),
    );
    time(context, &mut bare, &mut paths, TIMEOUT).expect("the right verdict on every flow");
    let through_guardrails = paths
        .pop()
        .into_iter()
        .flatten()
        .zip(["no match", "the last rule"]);
    let through_guardrails = through_guardrails.map(|(path, outcome)| {
        let name = format!("{cluster_policies} cluster policies of 25 rules: {outcome}");
        Figure::new(name, median(&path.costs), "µs")
            .with_baseline("conntrack alone", median(&bare.costs))
            .samples(bare.costs.len())
            .target(Target::TimesBaseline(2.0))
    });

    let figures = |(case, paths): (&Case, &Vec<_>)| {
        let target = Target::TimesBaseline(if matches!(case, Case::ClusterWide(_)) {
            1.5
        } else {
            2.0
        });
        case.figures(paths, &bare)
            .into_iter()
            .map(move |figure| figure.target(target))
    };
    Ok(cases
        .iter()
        .zip(&paths)
        .flat_map(figures)
        .chain(through_guardrails)
        .collect())
}

pub fn of_peer(context: &Context<'_>, peer: &Running, case: Case) -> anyhow::Result<Vec<Figure>> {
    let bare = conntrack_alone()?;
    let hosts = &peer.fixture().hosts;
    let admits_stranger = is_answered(&hosts.stranger, &hosts.server, FIRST_PORT);
    ensure!(
        !admits_stranger,
        "a wrong verdict: a stranger reaches the server on {FIRST_PORT}/udp"
    );
    let mut bare = Path::new(&bare, OPEN_PORT, true);
    let mut paths = [case.paths(hosts)];
    time(context, &mut bare, &mut paths, peer.timeout())?;
    let mut figures = case.figures(&paths[0], &bare);
    if !peer.decides_in_the_kernel() {
        // Nothing tells when a queued packet is dropped.
        figures.truncate(1);
    }
    Ok(figures)
}

pub(super) fn conntrack_alone() -> Result<Hosts, MissingPrerequisite> {
    let hosts = Hosts::new()?;
    hosts.node().run(CONNTRACK_ALONE);
    Ok(hosts)
}

/// The rules stay, and the agent would only disturb the timing.
fn enforced(context: &Context<'_>, case: Case) -> Result<Fixture, MissingPrerequisite> {
    let fixture = Fixture::empty(&context.options.fairlead, false)?;
    case.fill(context, &fixture);
    drop(fixture.start());
    let checked = fixture
        .hosts
        .node()
        .run("nft list map inet fairlead checked_links");
    assert_eq!(
        checked.matches("jump").count(),
        2,
        "both pods must have their source check"
    );
    assert_dropped(
        &fixture
            .hosts
            .stranger
            .probes(&fixture.hosts.server, Traffic::Udp(FIRST_PORT)),
    );
    Ok(fixture)
}

/// The agent reads manifests, since the generator serves no custom resource definition for these policies.
fn with_guardrails(context: &Context<'_>, count: usize) -> Result<Hosts, MissingPrerequisite> {
    let hosts = Hosts::new()?;
    let load = Load {
        pods: context.size(5_000, 20),
        ..context.standard_load()
    };
    let policies = guardrails::policies(count, load)
        .into_iter()
        .map(|policy| policy.to_string());
    let items = Vec::from_iter(load.objects().map(|object| object.json).chain(policies));
    let manifests = hosts.node().dir().join("cluster.json");
    let list = format!(
        r#"{{"apiVersion":"v1","kind":"List","items":[{}]}}"#,
        items.join(",\n")
    );
    fs::write(&manifests, list).expect("write the manifests");
    let spec = AgentSpec::new(hosts.node(), &context.options.fairlead);
    spec.manifests(manifests).start().wait_ready();
    assert_dropped(&hosts.stranger.probes(&hosts.server, Traffic::Udp(OPEN_PORT)));
    Ok(hosts)
}

pub(super) fn time<'a>(
    context: &Context<'_>,
    bare: &mut Path<'a>,
    paths: &mut [Vec<Path<'a>>],
    timeout: Duration,
) -> anyhow::Result<()> {
    let start = Instant::now();
    let has_time = |round: &u16| *round < MIN_ROUNDS || start.elapsed() < TIME_BUDGET;
    for round in (0..context.size(51, 1)).take_while(has_time) {
        bare.time_batch(round, timeout)?;
        for path in paths.iter_mut().flatten() {
            path.time_batch(round, timeout)?;
        }
    }
    Ok(())
}

impl<'a> Path<'a> {
    pub fn new(hosts: &'a Hosts, port: u16, is_open: bool) -> Self {
        Self {
            hosts,
            receiver: hosts.server.udp_server(port),
            port,
            is_open,
            costs: Vec::new(),
        }
    }

    /// Each round has source ports of its own, so that every packet makes a conntrack entry.
    fn time_batch(&mut self, round: u16, timeout: Duration) -> anyhow::Result<()> {
        let client = &self.hosts.client;
        let expected = if self.is_open { BATCH.into() } else { 0 };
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
            let mut took = start.elapsed();
            let mut arrived = drain(&self.receiver);
            while arrived < expected && took < timeout {
                std::thread::yield_now();
                took = start.elapsed();
                arrived += drain(&self.receiver);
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
