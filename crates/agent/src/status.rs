//! Readiness, as a list of what each role still waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::gauge::Gauge;

use crate::Role;
use crate::metrics::{Labelled, Metrics};

#[derive(Default)]
struct Board {
    /// `None` is ready.
    waiting: BTreeMap<Role, Option<String>>,
    /// Further conditions of readiness, each with its problem if it has one.
    parts: BTreeMap<&'static str, Option<String>>,
    /// They explain a wait, but cause none: what a source last sent stays in force.
    source_failures: BTreeMap<&'static str, String>,
}

#[derive(Clone)]
pub(crate) struct Status {
    board: Arc<Mutex<Board>>,
    ready: Labelled<Gauge>,
}

impl Status {
    pub fn new(roles: &BTreeSet<Role>, metrics: &Metrics) -> Self {
        let ready = metrics.register("ready", "Whether the role has converged");
        let status = Self { board: Arc::default(), ready };
        roles.iter().for_each(|role| status.role(*role).waiting_for("its first pass"));
        status
    }

    pub fn role(&self, role: Role) -> RoleStatus {
        RoleStatus { status: self.clone(), role }
    }

    /// Returns whether this is news.
    pub fn source_failed(&self, resource: &'static str, message: &str) -> bool {
        self.board().source_failures.insert(resource, message.into()).is_none_or(|last| last != message)
    }

    /// Returns whether this is news.
    pub fn source_delivered(&self, resource: &'static str) -> bool {
        self.board().source_failures.remove(resource).is_some()
    }

    /// Whether every role is ready, and the text of `/readyz`.
    pub fn report(&self) -> (bool, String) {
        let board = self.board();
        let roles = board.waiting.iter().map(|(role, waiting)| match waiting {
            Some(what) => format!("{role}: waiting for {what}\n"),
            None => format!("{role}: ready\n"),
        });
        let parts = (board.parts.iter())
            .map(|(name, problem)| format!("{name}: {}\n", problem.as_deref().unwrap_or("ready")));
        let failures =
            board.source_failures.iter().map(|(name, message)| format!("last error of {name}: {message}\n"));
        let is_ready = board.waiting.values().chain(board.parts.values()).all(Option::is_none);
        (is_ready, roles.chain(parts).chain(failures).collect())
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone)]
pub(crate) struct RoleStatus {
    status: Status,
    role: Role,
}

impl RoleStatus {
    /// `what` completes the words "waiting for".
    pub fn waiting_for(&self, what: impl Into<String>) {
        self.set(Some(what.into()));
    }

    pub fn ready(&self) {
        if self.set(None) {
            tracing::info!(role = self.role.name(), "ready");
        }
    }

    /// Returns whether the role was waiting until now.
    fn set(&self, waiting: Option<String>) -> bool {
        self.status.ready.get_or_create(&[("role", self.role.name())]).set(i64::from(waiting.is_none()));
        self.status.board().waiting.insert(self.role, waiting).flatten().is_some()
    }
}

/// A condition of readiness that is no role.
#[cfg(target_os = "linux")]
pub(crate) struct PartStatus {
    status: Status,
    name: &'static str,
}

#[cfg(target_os = "linux")]
impl PartStatus {
    pub fn new(role: &RoleStatus, name: &'static str) -> Self {
        let part = Self { status: role.status.clone(), name };
        part.set(Some("starting".into()));
        part
    }

    /// Returns whether this is news.
    pub fn set(&self, problem: Option<String>) -> bool {
        self.status.board().parts.insert(self.name, problem.clone()) != Some(problem)
    }
}
