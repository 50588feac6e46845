//! From starting the agent on a clean node until it enforces, beside only fetching the lists that it needs.

use std::time::{Duration, Instant};

use fairlead_testkit::tool;

use super::Figures;
use crate::curl::Lists;
use crate::fixture::{Fixture, Hosts};
use crate::load::OPEN_PORT;
use crate::prober::Prober;
use crate::report::{Figure, Target, median, millis};
use crate::{Context, usage};

const INTERVAL: Duration = Duration::from_millis(2);

pub fn measure(context: &Context<'_>) -> Figures {
    tool("curl")?;
    let fixture = context.standard_fixture()?;
    drop(fixture.start());
    let lists = Lists::find(&fixture);
    let pages = fixture.load().remote_pod_pages();
    assert!(
        lists.pages_of_remote_pods() >= pages,
        "the baseline must fetch every pod"
    );

    let round = |_| (millis(lists.fetch_and_discard()), start(&fixture));
    let (fetched, starts): (Vec<_>, Vec<_>) = (0..context.size(3, 1)).map(round).unzip();
    let [isolated, enforced, processor] =
        [0, 1, 2].map(|part| median(&starts.iter().map(|times| millis(times[part])).collect::<Vec<_>>()));
    Ok(vec![
        Figure::new("remote peers admitted", enforced, "ms")
            .with_baseline("fetching the lists", median(&fetched))
            .target(Target::TimesBaseline(1.3)),
        Figure::new("pods isolated", isolated, "ms"),
        Figure::new("the agent's CPU time", processor, "ms"),
    ])
}

/// The time until a stranger is shut out, the time until a remote peer is let in after that, and CPU time.
fn start(fixture: &Fixture) -> [Duration; 3] {
    let Hosts {
        server,
        peer,
        stranger,
        ..
    } = &fixture.hosts;
    let [peer, stranger] = [peer, stranger].map(|host| Prober::new(host, server, OPEN_PORT));
    fixture.clean();
    stranger.first_that(true, INTERVAL);

    let start = Instant::now();
    let agent = fixture.spec.start();
    let isolated = stranger.first_that(false, INTERVAL) - start;
    let enforced = peer.first_that(true, INTERVAL) - start;
    agent.wait_ready();
    let processor = usage::cpu_time(agent.pid());
    fixture.check_verdicts();
    [isolated, enforced, processor]
}
