//! When to watch other nodes' pods: while a local pod's rules need them, and a while longer, so
//! that a pod being replaced does not cost a fresh list of the whole cluster.

use std::time::{Duration, Instant};

pub(super) struct PeerWatch {
    linger: Duration,
    needed: bool,
    lingers_until: Option<Instant>,
}

impl PeerWatch {
    pub fn new(linger: Duration) -> Self {
        Self {
            linger,
            needed: false,
            lingers_until: None,
        }
    }

    /// Whether the watch should be running.
    pub fn update(&mut self, needed: bool, now: Instant) -> bool {
        if std::mem::replace(&mut self.needed, needed) {
            self.lingers_until = Some(now + self.linger);
        }
        needed || self.lingers_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watch_outlasts_the_last_need_by_the_linger() {
        let mut watch = PeerWatch::new(Duration::from_secs(300));
        let start = Instant::now();
        let steps = [
            (0, false, false),
            (1, true, true),
            (900, false, true),
            (1000, true, true),
            (1001, false, true),
        ];
        for (second, needed, expected) in steps
            .into_iter()
            .chain([(1300, false, true), (1301, false, false)])
        {
            assert_eq!(
                watch.update(needed, start + Duration::from_secs(second)),
                expected,
                "at {second} s"
            );
        }
    }
}
