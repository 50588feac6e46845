//! From a peer's change to the first packet that meets the new verdict, while other peers keep changing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::tool;

use super::{Figures, latency};
use crate::Context;
use crate::fixture::{Edit, Fixture};
use crate::report::{Figure, Target};

pub const CHANGES_PER_SECOND: u32 = 50;
/// The changes end even if the work panics.
const MAX_DURATION: Duration = Duration::from_secs(120);

pub fn measure(context: &Context<'_>) -> Figures {
    tool("curl")?;
    let fixture = context.generated(context.standard_load())?;
    let _agent = fixture.start();
    let quiet = latency::of_peer_change(context, &fixture);
    let busy = while_peers_change(&fixture, || latency::of_peer_change(context, &fixture));
    fixture.check_verdicts();
    let name = format!("peer change among {CHANGES_PER_SECOND} a second: after the event, p99");
    let figure = Figure { name, ..busy };
    Ok(vec![
        figure
            .with_baseline("with no other change", quiet.value)
            .target(Target::AtMost(10.0)),
    ])
}

/// Each change gives a remote pod another address. A local pod admits every pod, so a set always changes.
pub fn while_peers_change<T>(fixture: &Fixture, work: impl FnOnce() -> T) -> T {
    let load = fixture.load();
    let is_done = AtomicBool::new(false);
    let (result, moved) = thread::scope(|scope| {
        let changes = scope.spawn(|| {
            let start = Instant::now();
            let pods = load.local_pods..load.pods;
            let laps = [true, false].into_iter().cycle();
            let mut changes = laps.flat_map(|moves| pods.clone().map(move |index| (index, moves)));
            let mut count = 0;
            while !is_done.load(Ordering::Relaxed) && start.elapsed() < MAX_DURATION {
                let Some((index, moves)) = changes.next() else {
                    break;
                };
                let pod = if moves {
                    load.moved_pod(index)
                } else {
                    load.pod(index)
                };
                fixture.generator().put(pod);
                count += 1;
                let due = start + Duration::from_secs(count) / CHANGES_PER_SECOND;
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            pods.take(count as usize)
        });
        let result = work();
        is_done.store(true, Ordering::Relaxed);
        (result, changes.join().expect("the generator takes changes"))
    });
    // The next call must find every pod where it began.
    for index in moved {
        fixture.generator().put(load.pod(index));
    }
    fixture.catch_up(Edit::PeerLabel);
    result
}
