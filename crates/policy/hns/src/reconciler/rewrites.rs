//! Limits on writing one payload again and again, since each write can reset the pod's connections.
//!
//! A payload may fail to last because a rival overwrites it, or only seem to because HNS reports it
//! in a spelling that we cannot foresee. The read-back tells the two apart.

use std::time::{Duration, Instant};

use super::backoff::{FIRST_PAUSE, doubled};
use crate::acl::Acls;
use crate::endpoint::Endpoint;
use crate::merge;

const UNLIMITED_WRITES: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Rewrites {
    payload: Acls,
    /// How often HNS has taken it without its being seen to last.
    writes: u32,
    pub last_write: Option<Instant>,
    awaits_read_back: bool,
    /// The last read-back, if it differed from the payload.
    echo: Option<Endpoint>,
}

impl Rewrites {
    pub fn is_capped(&self) -> bool {
        self.writes >= UNLIMITED_WRITES
    }

    pub fn after_write(&mut self, now: Instant) {
        (self.writes, self.last_write, self.awaits_read_back) =
            (self.writes.saturating_add(1), Some(now), true);
    }

    pub fn after_read(&mut self, endpoint: &Endpoint) {
        let has_lasted = merge::is_in_force(&self.payload, endpoint);
        if std::mem::take(&mut self.awaits_read_back) {
            self.echo = (!has_lasted).then(|| endpoint.clone());
        } else if has_lasted {
            self.writes = 0;
        }
    }

    /// Whether to write `payload` now, over an endpoint that differs from it.
    pub fn permit(&mut self, payload: &Acls, endpoint: &Endpoint, is_open: bool, now: Instant) -> bool {
        if *payload != self.payload {
            *self = Self {
                payload: payload.clone(),
                last_write: self.last_write,
                ..Self::default()
            };
        }
        let Some(extra_writes) = self.writes.checked_sub(UNLIMITED_WRITES) else {
            return true;
        };
        let pause = doubled(FIRST_PAUSE, extra_writes).min(MAX_PAUSE);
        let has_paused = self.last_write.is_none_or(|last| now >= last + pause);
        let is_as_read_back = (self.echo.as_ref())
            .is_some_and(|echo| (&echo.ours, echo.has_malformed) == (&endpoint.ours, endpoint.has_malformed));
        if is_as_read_back {
            // No spelling explains these.
            has_paused && (is_open || endpoint.has_npm_to_remove() || !endpoint.lost.is_empty())
        } else {
            // Resetting connections is the lesser harm beside an open pod.
            has_paused || is_open
        }
    }
}
