//! Continuous allowed and denied probes, with every packet accounted for.

use std::fmt;
use std::time::{Duration, Instant};
use std::{panic, thread};

use super::pinned_thread::PinnedThread;
use super::probe::round;
use super::{Outcome, Probe};

const PAUSE: Duration = Duration::from_millis(2);
const MAX_DURATION: Duration = Duration::from_secs(600);

/// Counts of new flows. Nothing is sent twice, so one dropped packet is one lost flow.
#[derive(Clone, Debug, Default)]
pub struct TrafficStats {
    pub answered: usize,
    pub dropped: usize,
    /// Allowed probes that got no answer, each with its time.
    pub lost: Vec<String>,
    /// Denied probes that arrived.
    pub leaked: Vec<String>,
}

impl TrafficStats {
    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(self.lost.is_empty() && self.leaked.is_empty(), "{self}");
        assert!(
            self.answered > 0 && self.dropped > 0,
            "too little traffic: {self}"
        );
    }
}

impl fmt::Display for TrafficStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            answered,
            dropped,
            lost,
            leaked,
        } = self;
        write!(
            f,
            "{answered} answered, {} lost; {dropped} dropped, {} leaked",
            lost.len(),
            leaked.len()
        )?;
        for line in lost.iter().take(5).chain(leaked.iter().take(5)) {
            write!(f, "\n  {line}")?;
        }
        Ok(())
    }
}

/// Sends all the probes every few milliseconds, from before `work` starts until after it ends.
pub fn probe_during(allowed: &[Probe], denied: &[Probe], work: impl FnOnce() + Send) -> TrafficStats {
    let probes = [allowed, denied].concat();
    let start = Instant::now();
    let mut stats = TrafficStats::default();
    let mut count = |pinned: &PinnedThread| {
        for (index, (probe, outcome)) in probes.iter().zip(round(pinned, &probes)).enumerate() {
            let describe = || format!("after {:?}, {probe}: {outcome:?}", start.elapsed());
            match (index < allowed.len(), outcome) {
                (true, Outcome::Answered) => stats.answered += 1,
                (true, _) => stats.lost.push(describe()),
                (false, Outcome::Dropped) => stats.dropped += 1,
                (false, _) => stats.leaked.push(describe()),
            }
        }
    };
    let netns = probes.first().expect("at least one probe").client.netns();
    PinnedThread::with(netns, &mut count);
    thread::scope(|scope| {
        // The work starts here, so that it inherits neither the sending thread's CPU nor its namespace.
        let work = scope.spawn(work);
        PinnedThread::with(netns, |pinned| {
            while !work.is_finished() {
                assert!(start.elapsed() < MAX_DURATION, "the work outlasted the traffic");
                count(pinned);
                thread::sleep(PAUSE);
            }
            count(pinned);
        });
        work.join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload));
    });
    stats
}
