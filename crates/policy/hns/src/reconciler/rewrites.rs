//! Limits how often one payload is written again, because each write can reset the pod's connections.
//!
//! A payload may not last because a conflicting agent overwrites it. It may also only seem not to last,
//! because HNS reports it in a form that we cannot parse. The read that follows a write tells the two apart.
//!
//! After three writes of one payload, repairs back off to a minute apart, but a missing Block goes back at
//! once. An endpoint that still looks as it did after the last write is written only if it lacks a Block or
//! another program's ACL, or if it has Azure NPM's.

use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

use super::MIN_RETRY_DELAY;
use crate::acl::Acls;
use crate::endpoint::Endpoint;
use crate::merge;

const WRITES_BEFORE_CAP: u32 = 3;
const MAX_DELAY: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Rewrites {
    payload: Acls,
    /// This counts the writes of `payload` since a read last showed that it persisted.
    writes: u32,
    pub last_write: Option<Instant>,
    /// Once capped, the next write waits this long after the last.
    delay: Duration,
    backoff: Backoff,
    awaits_read_back: bool,
    /// This is the endpoint as read after the last write, if it differed from the payload.
    read_back: Option<Endpoint>,
}

impl Default for Rewrites {
    fn default() -> Self {
        Self {
            payload: Acls::new(),
            writes: 0,
            last_write: None,
            delay: Duration::ZERO,
            backoff: Backoff::new(MIN_RETRY_DELAY, MAX_DELAY),
            awaits_read_back: false,
            read_back: None,
        }
    }
}

impl Rewrites {
    pub fn is_capped(&self) -> bool {
        self.writes >= WRITES_BEFORE_CAP
    }

    pub fn after_write(&mut self, now: Instant) {
        self.writes = self.writes.saturating_add(1);
        self.last_write = Some(now);
        self.awaits_read_back = true;
        if self.is_capped() {
            self.delay = self.backoff.next_delay();
        }
    }

    pub fn after_read(&mut self, endpoint: &Endpoint) {
        let has_lasted = merge::is_in_force(&self.payload, endpoint);
        if std::mem::take(&mut self.awaits_read_back) {
            self.read_back = (!has_lasted).then(|| endpoint.clone());
        } else if has_lasted {
            self.writes = 0;
            self.backoff.reset();
        }
    }

    /// Returns whether to write `payload` now, over an endpoint that differs from it.
    pub fn permit(&mut self, payload: &Acls, endpoint: &Endpoint, is_open: bool, now: Instant) -> bool {
        if *payload != self.payload {
            *self = Self {
                payload: payload.clone(),
                last_write: self.last_write,
                ..Self::default()
            };
        }
        if !self.is_capped() {
            return true;
        }
        let has_waited = self.last_write.is_none_or(|last| now >= last + self.delay);
        let is_as_read_back = self.read_back.as_ref().is_some_and(|read_back| {
            read_back.ours == endpoint.ours && read_back.has_malformed == endpoint.has_malformed
        });
        if is_as_read_back {
            // The way in which HNS formats ACLs cannot explain any of these.
            has_waited && (is_open || endpoint.has_npm_to_remove() || !endpoint.lost.is_empty())
        } else {
            // An open pod is worse than reset connections.
            has_waited || is_open
        }
    }
}
