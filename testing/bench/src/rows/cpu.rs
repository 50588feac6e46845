//! The agent's CPU time under a flood of pod events, and with none.

use std::fs;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::{Agent, TIMEOUT, wait_until, write_then_rename};

use super::Figures;
use crate::Context;
use crate::fixture::{Edit, Fixture};
use crate::load::Load;
use crate::peers::Running;
use crate::report::{Figure, Target, millis};
use crate::usage::cpu_time;

const EVENT_INTERVAL: Duration = Duration::from_millis(1);
pub const IDLE_FIGURE: &str = "the policy role";
const MEMBER_WRITES: &str = r#"fairlead_nft_member_writes_total{result="ok"}"#;

pub fn per_event(context: &Context<'_>) -> Figures {
    let small = Load {
        pods: context.size(2_000, 100),
        ..context.standard_load()
    };
    let large = context.largest_load();
    let events = context.size(10_000, 100);
    // The same pods in both, so that the same sets change.
    let moving = small.local_pods..small.pods;
    let flood = |load| {
        context
            .generated(load)
            .map(|fixture| flood(&fixture, moving.clone(), events))
    };
    let [small_cost, small_batches] = flood(small)?;
    let [large_cost, large_batches] = flood(large)?;
    Ok(vec![
        Figure::new(format!("{} pods", large.pods), large_cost, "µs")
            .with_baseline(format!("{} pods", small.pods), small_cost)
            .target(Target::TimesBaseline(1.5)),
        Figure::new(
            format!("{} pods: nftables batches", large.pods),
            large_batches,
            "per event",
        )
        .with_baseline(format!("{} pods", small.pods), small_batches),
    ])
}

/// Each event gives a remote pod another address. A local pod admits every pod, so a set always changes.
/// Returns microseconds and batches, for each event.
fn flood(fixture: &Fixture, pods: Range<usize>, count: usize) -> [f64; 2] {
    let event = |number: usize| {
        let lap = number / pods.len();
        let index = pods.start + number % pods.len();
        if lap.is_multiple_of(2) {
            fixture.load().moved_pod(index)
        } else {
            fixture.load().pod(index)
        }
    };
    let events: Vec<_> = (0..count).map(event).collect();
    let agent = fixture.start();
    wait_until_idle(agent.pid());
    let batches = || {
        agent
            .metric(r#"fairlead_nft_commits_total{result="ok"}"#)
            .expect("a count of batches")
    };

    let batches_before = batches();
    let writes_before = agent.metric(MEMBER_WRITES);
    let time_before = cpu_time(agent.pid());
    let mut due = Instant::now();
    for event in events {
        sleep(due.saturating_duration_since(Instant::now()));
        fixture.generator().put(event);
        due += EVENT_INTERVAL;
    }
    wait_until("the events to change a set", TIMEOUT, || {
        agent.metric(MEMBER_WRITES) > writes_before
    });
    fixture.catch_up(Edit::PeerLabel);
    let time = cpu_time(agent.pid()) - time_before;
    let batches = batches() - batches_before;
    fixture.check_verdicts();
    [millis(time) * 1e3, batches].map(|total| total / count as f64)
}

pub fn idle(context: &Context<'_>) -> Figures {
    let fixture = context.standard_fixture()?;
    let cni = fixture.hosts.node().dir().join("cni");
    let network = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]}"#;
    for (dir, name, content) in [("bin", "ptp", ""), ("net.d", "10-pods.conflist", network)] {
        fs::create_dir_all(cni.join(dir)).expect("create a CNI directory");
        write_then_rename(cni.join(dir).join(name), content);
    }
    let measure = |name, agent: Agent| {
        wait_until("the plugin to be installed", TIMEOUT, || {
            agent.metric("fairlead_cni_installed") == Some(1.0)
        });
        let figure = idle_share(context, name, agent.pid());
        fixture.check_verdicts();
        figure
    };
    let figures = vec![
        // The target is what Azure NPM uses.
        measure(IDLE_FIGURE, fixture.start()).target(Target::AtMost(0.05)),
        measure("all three roles", fixture.start_with_all_roles()).target(Target::AtMost(0.2)),
    ];
    fs::remove_dir_all(cni).expect("remove the CNI directories");
    Ok(figures)
}

pub fn idle_of_peer(context: &Context<'_>, peer: &Running) -> Vec<Figure> {
    vec![idle_share(context, "network policy alone", peer.pid())]
}

fn idle_share(context: &Context<'_>, name: &str, pid: u32) -> Figure {
    wait_until_idle(pid);
    // The timers that a start sets must run out first.
    sleep(context.size(Duration::from_secs(15), Duration::ZERO));
    // Our slowest periodic work comes once a minute.
    let period = context.size(Duration::from_secs(60), Duration::from_millis(200));
    let before = cpu_time(pid);
    sleep(period);
    let share = (cpu_time(pid) - before).div_duration_f64(period);
    Figure::new(name, share * 100.0, "% of a core")
}

/// Lets the work of starting end. An agent that is never idle is measured as it is.
pub(super) fn wait_until_idle(pid: u32) {
    const POLL_INTERVAL: Duration = Duration::from_millis(300);
    for _ in 0..20 {
        let before = cpu_time(pid);
        sleep(POLL_INTERVAL);
        if cpu_time(pid) - before < POLL_INTERVAL / 20 {
            return;
        }
    }
}
