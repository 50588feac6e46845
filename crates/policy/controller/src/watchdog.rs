//! Notices a back end that has stopped answering. Its last report would otherwise stand for ever.

use std::time::{Duration, Instant};

use tokio::sync::oneshot::{self, error::TryRecvError};

use fairlead_dataplane::{Confirmation, Request};
use fairlead_runtime::status::STALL_TIMEOUT;
use fairlead_runtime::ticker;

const PING_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Watchdog {
    unanswered: Option<(Instant, oneshot::Receiver<()>)>,
    next_ping: Option<Instant>,
}

impl Watchdog {
    /// Returns a request to send, if one is due and the last has been answered or dropped.
    pub fn ping(&mut self, now: Instant) -> Option<Request> {
        if self.unanswered_since().is_some() || self.next_ping.is_some_and(|due| now < due) {
            return None;
        }
        let (reply, answer) = oneshot::channel();
        self.unanswered = Some((now, answer));
        self.next_ping = Some(ticker::after(now, PING_INTERVAL));
        Some(Request::Confirm(Confirmation {
            fresh_addresses: Vec::new(),
            reply,
        }))
    }

    pub fn has_timed_out(&mut self, now: Instant) -> bool {
        self.unanswered_since()
            .is_some_and(|sent| now > sent + STALL_TIMEOUT)
    }

    fn unanswered_since(&mut self) -> Option<Instant> {
        self.unanswered
            .take_if(|(_, answer)| answer.try_recv() != Err(TryRecvError::Empty));
        self.unanswered.as_ref().map(|(sent, _)| *sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_ping_that_stays_unanswered_times_out() {
        let mut watchdog = Watchdog::default();
        let start = Instant::now();
        let Some(Request::Confirm(ping)) = watchdog.ping(start) else {
            panic!("no ping")
        };
        assert!(!watchdog.has_timed_out(start + STALL_TIMEOUT));

        let late = start + STALL_TIMEOUT * 2;
        assert!(watchdog.ping(late).is_none() && watchdog.has_timed_out(late));
        ping.reply.send(()).unwrap();
        assert!(watchdog.ping(late).is_some() && !watchdog.has_timed_out(late));
    }
}
