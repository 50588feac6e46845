//! Decides when failed writes count as a rejection of their payload, and when the whole is tried again.
//!
//! A payload is rejected if HNS calls it invalid, or if three writes in a row fail while reads succeed. The
//! endpoint then takes the next [`Step`] at once. It stays at the step that HNS accepts, so that a change of
//! peers still costs one write, and the pod is reported with the ACLs that were left out.
//!
//! The whole payload is tried again when the pod's policies change, and otherwise on a timer.

use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

use crate::acl::{Acl, Acls};
use crate::degrade::{self, Step};
use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, HcnError};
use crate::merge;

/// HNS does not document which error codes a payload can cause.
const FAILURES_THAT_MEAN_REJECTION: u32 = 3;
const MIN_RETRY_DELAY: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(600);
/// A feature that HNS called invalid is unlikely to start working, and each attempt costs a write.
const INVALID_FEATURE_RETRY_DELAY: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Rejections {
    pub step: Step,
    /// The last payload lacks these wanted ACLs.
    pub omitted: Vec<Acl>,
    /// This is the latest rejection. It is kept until the whole payload is in force.
    pub error: Option<HcnError>,
    /// The last payload was made from these.
    wanted: Acls,
    /// HNS has accepted no payload since the last rejection.
    is_stepping_down: bool,
    /// This counts failures in a row whatever their payload, because on a busy node no two are the same.
    failures: u32,
    may_be_transient: bool,
    retry_is_due: bool,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

impl Default for Rejections {
    fn default() -> Self {
        Self {
            step: Step::Everything,
            omitted: Vec::new(),
            error: None,
            wanted: Acls::new(),
            is_stepping_down: false,
            failures: 0,
            may_be_transient: false,
            retry_is_due: false,
            retry_at: None,
            backoff: Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY),
        }
    }
}

impl Rejections {
    /// Tries the whole payload again, but only once HNS has accepted some step. Otherwise, frequent policy
    /// changes could keep the Blocks from ever being written.
    pub fn retry_whole_payload(&mut self) {
        self.retry_is_due = true;
    }

    /// Returns the next ACLs to write, unless the endpoint already holds all that it can of `wanted`.
    pub fn next_payload(&mut self, wanted: &Acls, endpoint: &Endpoint, now: Instant) -> Option<Acls> {
        self.wanted.clone_from(wanted);
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            self.may_be_transient = false;
            self.retry_whole_payload();
        }
        if self.is_stepping_down && merge::is_in_force(&self.step.payload(wanted, &endpoint.ours), endpoint) {
            self.after_success();
        }
        if !self.is_stepping_down && std::mem::take(&mut self.retry_is_due) {
            self.step = Step::Everything;
        }

        let payload = self.step.payload(wanted, &endpoint.ours);
        let parts = wanted.difference(&payload).flat_map(degrade::split_port_ranges);
        self.omitted = parts.filter(|part| !payload.contains(part)).collect();
        let is_whole = payload == *wanted;
        if !is_whole && !self.is_stepping_down && self.retry_at.is_none() {
            self.retry_at = Some(now + self.retry_delay());
        }
        if !merge::is_in_force(&payload, endpoint) {
            return Some(payload);
        }
        self.failures = 0;
        if is_whole {
            *self = Self::default();
        }
        None
    }

    pub fn after_success(&mut self) {
        self.failures = 0;
        self.is_stepping_down = false;
    }

    /// Returns whether there is a smaller payload to try at once.
    pub fn after_failure(&mut self, error: &HcnError, installed: &Acls) -> bool {
        if error.means_going_away() {
            return false;
        }
        self.failures += 1;
        let is_invalid = error.kind() == ErrorKind::InvalidPayload;
        // Giving up the installed Allows cuts off working traffic, so that takes the full count again.
        let is_expected = self.error.is_some() && self.step != Step::BlocksOnly { keeps_allows: true };
        if !is_invalid && !is_expected && self.failures < FAILURES_THAT_MEAN_REJECTION {
            return false;
        }
        self.may_be_transient |= !is_invalid;
        self.error = Some(error.clone());
        self.failures = 0;
        self.is_stepping_down = true;
        if let Some(step) = self.step.next(&self.wanted, installed) {
            self.step = step;
            return true;
        }
        // HNS rejects even a bare Block, so the payload is probably not the cause.
        self.step = Step::BlocksOnly {
            keeps_allows: installed.iter().any(degrade::is_optional),
        };
        self.retry_whole_payload();
        false
    }

    /// Returns whether HNS has accepted the current step.
    pub fn is_settled(&self) -> bool {
        !self.is_stepping_down
    }

    fn retry_delay(&mut self) -> Duration {
        // With only Blocks, the cause is unknown, and it may be a peer that will soon be gone.
        if self.may_be_transient || matches!(self.step, Step::BlocksOnly { .. }) {
            self.backoff.next_delay()
        } else {
            INVALID_FEATURE_RETRY_DELAY
        }
    }
}
