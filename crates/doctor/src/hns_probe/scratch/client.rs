//! Calls HNS with a timeout, and stops at Ctrl-C.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_hns::hcn::{ErrorKind, HcnError, Lifecycle, Machine, ObjectKind};
use fairlead_hns::job::live_endpoints;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::hns_probe::ProbeError;

/// The experiments get this long in all, and so does the cleanup.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(300);
const NETWORK_NOT_FOUND: u32 = 0x803B_0001;
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Outside `scratch`, it can only read.
pub struct Client {
    hcn: Arc<dyn Lifecycle>,
    pub(super) timeout: Duration,
    started: Instant,
    interrupted: Option<&'static AtomicBool>,
}

impl Client {
    pub(super) fn new(hcn: Arc<dyn Lifecycle>, timeout: Duration, interrupted: &'static AtomicBool) -> Self {
        Self {
            hcn,
            timeout,
            started: Instant::now(),
            interrupted: Some(interrupted),
        }
    }

    /// Returns a client for the cleanup, which has its own deadline and ignores Ctrl-C.
    pub(super) fn for_cleanup(&self) -> Self {
        Self {
            hcn: self.hcn.clone(),
            timeout: self.timeout,
            started: Instant::now(),
            interrupted: None,
        }
    }

    /// `what` completes "cannot". A call cannot be cancelled, so one that is given up leaves its thread behind.
    pub(super) fn call<T: Send + 'static>(
        &self,
        what: &'static str,
        call: impl FnOnce(&dyn Lifecycle) -> Result<T, HcnError> + Send + 'static,
    ) -> Result<T, ProbeError> {
        self.check_deadline()?;
        let hcn = self.hcn.clone();
        let (sender, answer) = mpsc::channel();
        let start = Instant::now();
        thread::spawn(move || _ = sender.send(call(&*hcn)));
        loop {
            match answer.recv_timeout(POLL_INTERVAL) {
                Ok(result) => return result.map_err(|error| ProbeError::Failed(what, error)),
                Err(RecvTimeoutError::Disconnected) => return Err(ProbeError::Panicked),
                Err(_) if start.elapsed() >= self.timeout => {
                    return Err(ProbeError::Hung(what, self.timeout));
                }
                Err(_) => self.check_deadline()?,
            }
        }
    }

    fn check_deadline(&self) -> Result<(), ProbeError> {
        if self.interrupted.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(ProbeError::Interrupted);
        }
        if self.started.elapsed() > TOTAL_TIMEOUT {
            Err(ProbeError::OutOfTime(TOTAL_TIMEOUT))
        } else {
            Ok(())
        }
    }

    pub fn hns_version(&self, machine: &'static dyn Machine) -> Option<String> {
        self.call("read the version", |_| Ok(machine.hns_version()))
            .ok()
            .flatten()
    }

    /// Lists the endpoints with the filter that the agent uses.
    pub fn live_endpoints(&self) -> Result<BTreeSet<Uuid>, ProbeError> {
        self.call("list the live endpoints", |hcn| live_endpoints(hcn))
    }

    pub fn list(&self, kind: ObjectKind, filter: Option<Value>) -> Result<BTreeSet<Uuid>, ProbeError> {
        let mut query = schema();
        if let Some(filter) = filter {
            query["Filter"] = filter.to_string().into();
        }
        self.call("list what HNS holds", move |hcn| {
            let ids = parse(&hcn.enumerate(kind, &query.to_string())?)?;
            ids.as_array().into_iter().flatten().map(guid).collect()
        })
    }

    /// Returns `None` if the object is gone.
    pub fn read(&self, kind: ObjectKind, id: Uuid) -> Result<Option<Value>, ProbeError> {
        self.call("read what HNS holds", move |hcn| {
            unless_gone(hcn.query(kind, id, &schema().to_string()))?
                .as_deref()
                .map(parse)
                .transpose()
        })
    }

    /// Reads every listed object that still exists. The caller checks each, since HNS may ignore the filter.
    pub(super) fn read_all(
        &self,
        kind: ObjectKind,
        filter: Option<Value>,
    ) -> Result<Vec<(Uuid, Value)>, ProbeError> {
        let read = |id| Ok(self.read(kind, id)?.map(|reply| (id, reply)));
        self.list(kind, filter)?
            .into_iter()
            .map(read)
            .filter_map(Result::transpose)
            .collect()
    }
}

/// The start of every document, and by itself a query for everything.
pub(super) fn schema() -> Value {
    json!({"SchemaVersion": {"Major": 2, "Minor": 0}})
}

pub(super) fn parse(reply: &str) -> Result<Value, HcnError> {
    if reply.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(reply).map_err(HcnError::unreadable_reply)
}

pub(super) fn guid(text: &Value) -> Result<Uuid, HcnError> {
    text.as_str()
        .unwrap_or_default()
        .parse()
        .map_err(HcnError::unreadable_reply)
}

pub(super) fn unless_gone<T>(result: Result<T, HcnError>) -> Result<Option<T>, HcnError> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound || error.code == NETWORK_NOT_FOUND => Ok(None),
        result => result.map(Some),
    }
}
