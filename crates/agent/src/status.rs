//! Readiness, as a list of what each role still waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use prometheus_client::metrics::gauge::Gauge;

use crate::Role;
use crate::metrics::{Labelled, Metrics};
use crate::overview::{LastError, Overview, PolicyOverview, RoleOverview};

#[derive(Default)]
struct Board {
    /// `None` is ready.
    waiting: BTreeMap<Role, Option<String>>,
    /// Further conditions of readiness, each with its problem if it has one.
    parts: BTreeMap<&'static str, Option<String>>,
    /// They explain a wait, but cause none: what a source last sent stays in force.
    source_failures: BTreeMap<&'static str, String>,
    last_errors: BTreeMap<Role, LastError>,
    policy: Option<PolicyOverview>,
}

impl Board {
    fn roles(&self) -> Vec<RoleOverview> {
        let roles = self.waiting.iter().map(|(role, waiting)| RoleOverview {
            role: role.to_string(),
            problem: waiting.as_ref().map(|what| format!("waiting for {what}")),
            last_error: self.last_errors.get(role).cloned(),
        });
        let parts = self.parts.iter().map(|(name, problem)| RoleOverview {
            role: (*name).into(),
            problem: problem.clone(),
            last_error: None,
        });
        roles.chain(parts).collect()
    }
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
        let roles = board.roles();
        let lines = roles
            .iter()
            .map(|role| format!("{}: {}\n", role.role, role.problem.as_deref().unwrap_or("ready")));
        let failures =
            board.source_failures.iter().map(|(name, message)| format!("last error of {name}: {message}\n"));
        (roles.iter().all(|role| role.problem.is_none()), lines.chain(failures).collect())
    }

    pub fn overview(&self, node: &str) -> Overview {
        let board = self.board();
        let roles = board.roles();
        Overview {
            node: node.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: roles.iter().all(|role| role.problem.is_none()),
            roles,
            source_errors: board
                .source_failures
                .iter()
                .map(|(name, message)| format!("{name}: {message}"))
                .collect(),
            policy: board.policy.clone(),
        }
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

    pub fn failed(&self, message: String) {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        self.status.board().last_errors.insert(self.role, LastError { time, message });
    }

    pub fn show_policy(&self, overview: PolicyOverview) {
        self.status.board().policy = Some(overview);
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
