//! When failed writes count as a rejection of their payload, and when the whole is tried again.

use std::time::{Duration, Instant};

use super::backoff::doubled;
use crate::acl::Acls;
use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, HcnError};
use crate::merge;
use crate::negotiate::Negotiator;

/// HNS does not document which codes a payload can cause.
const FAILURES_THAT_MEAN_REJECTION: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_secs(10);
const MAX_RETRY: Duration = Duration::from_secs(600);
/// Only our guess at what HNS called invalid can be wrong, and each attempt costs writes.
const RETRY_OF_THE_INVALID: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(super) struct Refusals {
    pub negotiator: Negotiator,
    /// The latest, until the whole payload is in force.
    pub rejection: Option<HcnError>,
    /// In a row, whatever the payload: on a busy node no two are the same.
    failures: u32,
    cause_may_pass: bool,
    partial_since: Option<Instant>,
    retries: u32,
}

impl Refusals {
    /// The next ACLs to write, unless the endpoint holds all that it can of `wanted`.
    pub fn next_payload(&mut self, wanted: &Acls, endpoint: &Endpoint, now: Instant) -> Option<Acls> {
        let pause = self.pause();
        if self
            .partial_since
            .take_if(|since| *since + pause <= now)
            .is_some()
        {
            (self.retries, self.cause_may_pass) = (self.retries.saturating_add(1), false);
            self.negotiator.reconsider();
        }
        loop {
            let proposal = self.negotiator.proposal(wanted);
            if self.negotiator.has_findings() {
                self.partial_since.get_or_insert(now);
            }
            if !merge::is_in_force(&proposal, endpoint) {
                return Some(proposal);
            }
            self.failures = 0;
            if !self.negotiator.is_searching() {
                if !self.negotiator.has_findings() {
                    *self = Self::default();
                }
                return None;
            }
            self.negotiator.accepted();
        }
    }

    pub fn after_success(&mut self) {
        self.failures = 0;
        self.negotiator.accepted();
    }

    /// Whether there is now another payload to try, with no pause.
    pub fn after_failure(&mut self, error: &HcnError, held: &Acls) -> bool {
        if error.means_going_away() {
            return false;
        }
        self.failures += 1;
        let is_invalid = error.kind() == ErrorKind::InvalidPayload;
        // Giving up on the fallback costs working Allows, so that takes the full count again.
        let is_expected = self.rejection.is_some() && !self.negotiator.is_falling_back();
        if !is_invalid && !is_expected && self.failures < FAILURES_THAT_MEAN_REJECTION {
            return false;
        }
        self.cause_may_pass |= !is_invalid;
        (self.rejection, self.failures) = (Some(error.clone()), 0);
        self.negotiator.rejected(held).is_ok()
    }

    fn pause(&self) -> Duration {
        if self.cause_may_pass {
            doubled(FIRST_RETRY, self.retries).min(MAX_RETRY)
        } else {
            RETRY_OF_THE_INVALID
        }
    }
}
