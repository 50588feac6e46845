//! Calls with a bounded wait.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;

use crate::hns_probe::Stop;
use fairlead_hns::hcn::{ErrorKind, HcnError, Lifecycle, Machine, ObjectKind};
use fairlead_hns::job::live_endpoints;

/// For the experiments, and again for the removal.
const TIME_ALLOWED: Duration = Duration::from_secs(300);
const NETWORK_NOT_FOUND: u32 = 0x803B_0001;
pub(super) const POLL: Duration = Duration::from_millis(50);

/// Outside `scratch`, it can only read.
pub struct Reader {
    hcn: Arc<dyn Lifecycle>,
    pub(super) timeout: Duration,
    began: Instant,
    interrupted: Option<&'static AtomicBool>,
}

impl Reader {
    pub(super) fn new(hcn: Arc<dyn Lifecycle>, timeout: Duration, interrupted: &'static AtomicBool) -> Self {
        Self {
            hcn,
            timeout,
            began: Instant::now(),
            interrupted: Some(interrupted),
        }
    }

    /// With time of its own, and deaf to Ctrl-C.
    pub(super) fn for_removal(&self) -> Self {
        Self {
            hcn: self.hcn.clone(),
            timeout: self.timeout,
            began: Instant::now(),
            interrupted: None,
        }
    }

    /// `what` completes "cannot". A call cannot be cancelled, so one that is given up leaves its thread behind.
    pub(super) fn call<T: Send + 'static>(
        &self,
        what: &'static str,
        call: impl FnOnce(&dyn Lifecycle) -> Result<T, HcnError> + Send + 'static,
    ) -> Result<T, Stop> {
        self.may_go_on()?;
        let (hcn, (sender, answer), start) = (self.hcn.clone(), mpsc::channel(), Instant::now());
        thread::spawn(move || _ = sender.send(call(&*hcn)));
        loop {
            match answer.recv_timeout(POLL) {
                Ok(result) => return result.map_err(|error| Stop::Failed(what, error)),
                Err(RecvTimeoutError::Disconnected) => return Err(Stop::Panicked),
                Err(_) if start.elapsed() >= self.timeout => return Err(Stop::Hung(what, self.timeout)),
                Err(_) => self.may_go_on()?,
            }
        }
    }

    fn may_go_on(&self) -> Result<(), Stop> {
        if self.interrupted.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(Stop::Interrupted);
        }
        if self.began.elapsed() > TIME_ALLOWED {
            Err(Stop::OutOfTime(TIME_ALLOWED))
        } else {
            Ok(())
        }
    }

    pub fn hns_version(&self, machine: &'static dyn Machine) -> Option<String> {
        self.call("read the version", |_| Ok(machine.hns_version()))
            .ok()
            .flatten()
    }

    /// As the agent lists them.
    pub fn live_endpoints(&self) -> Result<BTreeSet<Uuid>, Stop> {
        self.call("list the live endpoints", |hcn| live_endpoints(hcn))
    }

    pub fn list(&self, kind: ObjectKind, filter: Option<Value>) -> Result<BTreeSet<Uuid>, Stop> {
        let mut query = schema();
        if let Some(filter) = filter {
            query["Filter"] = filter.to_string().into();
        }
        self.call("list what HNS holds", move |hcn| {
            let ids = parse(&hcn.enumerate(kind, &query.to_string())?)?;
            ids.as_array().into_iter().flatten().map(guid).collect()
        })
    }

    /// `None` if it is gone.
    pub fn read(&self, kind: ObjectKind, id: Uuid) -> Result<Option<Value>, Stop> {
        self.call("read what HNS holds", move |hcn| {
            unless_gone(hcn.query(kind, id, &schema().to_string()))?
                .as_deref()
                .map(parse)
                .transpose()
        })
    }

    /// All that are listed and still there. The caller checks each, since HNS may ignore the filter.
    pub(super) fn read_all(
        &self,
        kind: ObjectKind,
        filter: Option<Value>,
    ) -> Result<Vec<(Uuid, Value)>, Stop> {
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
