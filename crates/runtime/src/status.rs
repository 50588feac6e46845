//! Readiness, as a list of what each role still waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use fairlead_model::unsupported::UnsupportedPolicies;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;

use crate::Role;
use crate::metrics::{Labelled, Metrics};
use crate::overview::{IpamOverview, LastError, Overview, PodState, PolicyOverview, RoleOverview};
use crate::source_status::{ResourceStatus, SourceMetrics, SourceStatus};

/// A loop that has not run for this long is stuck, and what it last reported is stale.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq)]
enum Progress {
    Waiting(String),
    StandingBy(String),
    Ready,
}

#[derive(Clone, PartialEq)]
struct Check {
    problem: Option<String>,
    warning: Option<String>,
}

#[derive(Default)]
struct State {
    progress: BTreeMap<Role, Progress>,
    /// The readiness checks that are not roles.
    checks: BTreeMap<&'static str, Check>,
    source: SourceStatus,
    /// Why each file's last save failed. The rules are in force all the same, so only ipam waits for its file.
    state_errors: BTreeMap<&'static str, String>,
    /// When each role's loop last ran.
    heartbeats: BTreeMap<Role, Instant>,
    last_errors: BTreeMap<Role, LastError>,
    policy: Option<PolicyOverview>,
    ipam: Option<IpamOverview>,
}

impl State {
    fn is_stalled(&self, role: Role) -> bool {
        self.heartbeats
            .get(&role)
            .is_some_and(|last| last.elapsed() > STALL_TIMEOUT)
    }

    /// `None` if the role is ready.
    fn problem(&self, role: Role) -> Option<String> {
        let unsaved = self
            .state_errors
            .get(crate::state::IPAM_FILE)
            .filter(|_| role == Role::Ipam);
        let waiting = match self.progress.get(&role)? {
            Progress::Waiting(what) => Some(format!("waiting for {what}")),
            Progress::Ready => unsaved.map(|error| format!("waiting for its state to be saved: {error}")),
            Progress::StandingBy(_) => None,
        };
        if !self.is_stalled(role) {
            return waiting;
        }
        let earlier = waiting
            .map(|waiting| format!("; it was {waiting}"))
            .unwrap_or_default();
        Some(format!(
            "stalled for over {STALL_TIMEOUT:?}, so its status is stale{earlier}"
        ))
    }

    fn source_errors(&self) -> impl Iterator<Item = String> {
        self.source
            .failures()
            .map(|failure| format!("last error of {failure}"))
    }

    fn policy(&self) -> Option<PolicyOverview> {
        let mut policy = self.policy.clone()?;
        if self.is_stalled(Role::Policy) {
            for pod in &mut policy.pods {
                pod.state = PodState::Unknown;
            }
        }
        Some(policy)
    }

    /// Such pods leave the node ready, so that one tenant's policy cannot take it out of service.
    fn troubled_pod_counts(&self) -> impl Iterator<Item = String> {
        let states = [
            (PodState::Unenforced, "unenforced"),
            (PodState::Degraded, "degraded"),
        ];
        states.into_iter().filter_map(|(state, name)| {
            let count = self
                .policy
                .as_ref()?
                .pods
                .iter()
                .filter(|pod| pod.state == state)
                .count();
            (count > 0).then(|| format!("{name} pods: {count}"))
        })
    }

    fn roles(&self) -> Vec<RoleOverview> {
        let roles = self.progress.iter().map(|(role, progress)| RoleOverview {
            role: role.to_string(),
            problem: self.problem(*role),
            standing_by: match progress {
                Progress::StandingBy(reason) => Some(reason.clone()),
                Progress::Waiting(_) | Progress::Ready => None,
            },
            warning: None,
            last_error: self.last_errors.get(role).cloned(),
        });
        let checks = self.checks.iter().map(|(name, check)| RoleOverview {
            role: (*name).into(),
            problem: check.problem.clone(),
            standing_by: None,
            warning: check.warning.clone(),
            last_error: None,
        });
        roles.chain(checks).collect()
    }
}

#[derive(Clone)]
pub struct Status {
    state: Arc<Mutex<State>>,
    changed: Arc<Notify>,
    ready: Labelled<Gauge>,
    standing_by: Labelled<Gauge>,
    source_metrics: SourceMetrics,
}

impl Status {
    pub fn new(roles: &BTreeSet<Role>, metrics: &Metrics) -> Self {
        let ready = metrics.register("ready", "Whether the role has converged");
        let standing_by = metrics.register(
            "standing_by",
            "Whether the role leaves its job to another program",
        );
        let source_metrics = SourceMetrics::new(metrics);
        let status = Self {
            state: Arc::default(),
            changed: Arc::default(),
            ready,
            standing_by,
            source_metrics,
        };
        roles
            .iter()
            .for_each(|role| status.role(*role).waiting_for("its first pass"));
        status
    }

    pub fn role(&self, role: Role) -> RoleStatus {
        RoleStatus {
            status: self.clone(),
            role,
        }
    }

    /// Returns the resource's status as it was before.
    pub fn edit_source(
        &self,
        resource: &'static str,
        edit: impl FnOnce(&mut ResourceStatus),
    ) -> ResourceStatus {
        let mut before = ResourceStatus::default();
        self.change(|state| {
            let status = state.source.resource(resource);
            before = status.clone();
            edit(status);
            *status != before
        });
        before
    }

    /// Returns whether anything changed.
    pub fn show_unsupported(&self, policies: &UnsupportedPolicies) -> bool {
        self.change(|state| std::mem::replace(&mut state.source.unsupported, policies.clone()) != *policies)
    }

    /// `None` says that the file has been saved. It returns whether anything changed.
    pub fn set_state_error(&self, file: &'static str, error: Option<&str>) -> bool {
        self.change(|state| match error {
            Some(error) => state
                .state_errors
                .insert(file, error.into())
                .is_none_or(|last| last != error),
            None => state.state_errors.remove(file).is_some(),
        })
    }

    /// Call it before each scrape, since a stalled role cannot update its own gauge.
    pub fn update_metrics(&self) {
        let state = self.state();
        self.source_metrics.update(&state.source);
        for (role, progress) in &state.progress {
            let label = [("role", role.name())];
            self.ready
                .get_or_create(&label)
                .set(state.problem(*role).is_none().into());
            self.standing_by
                .get_or_create(&label)
                .set(matches!(progress, Progress::StandingBy(_)).into());
        }
    }

    /// Whether every role is ready, and the text of `/readyz`.
    pub fn report(&self) -> (bool, String) {
        let state = self.state();
        let roles = state.roles();
        let lines = (roles
            .iter()
            .map(|role| format!("{}: {}", role.role, role.summary())))
        .chain(state.troubled_pod_counts())
        .chain(state.source_errors())
        .chain(state.state_errors.values().cloned());
        (
            roles.iter().all(|role| role.problem.is_none()),
            lines.map(|line| line + "\n").collect(),
        )
    }

    pub fn overview(&self, node: &str) -> Overview {
        let state = self.state();
        let roles = state.roles();
        Overview {
            node: node.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: roles.iter().all(|role| role.problem.is_none()),
            roles,
            source_errors: state
                .source
                .failures()
                .chain(state.source.unreadable_objects())
                .collect(),
            source_age_seconds: state.source.age_seconds(),
            unsupported_policies: state
                .source
                .unsupported
                .found
                .keys()
                .map(ToString::to_string)
                .collect(),
            unlisted_policy_kinds: state.source.unsupported.unlisted_messages(),
            state_errors: state.state_errors.values().cloned().collect(),
            policy: state.policy(),
            ipam: state.ipam.clone(),
        }
    }

    /// Returns once the overview may differ from what it was at the last return. It serves one caller.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// `edit` returns whether it changed anything, and this passes that on.
    fn change(&self, edit: impl FnOnce(&mut State) -> bool) -> bool {
        let has_changed = edit(&mut self.state());
        has_changed.then(|| self.changed.notify_one());
        has_changed
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone)]
pub struct RoleStatus {
    status: Status,
    role: Role,
}

impl RoleStatus {
    /// `what` completes the words "waiting for".
    pub fn waiting_for(&self, what: impl Into<String>) {
        self.set(Progress::Waiting(what.into()));
    }

    pub fn ready(&self) {
        if self.set(Progress::Ready) {
            tracing::info!(role = self.role.name(), "ready");
        }
    }

    /// Another program does the role's job. This counts as ready, and ends with either call above.
    pub fn standing_by(&self, reason: impl Into<String>) {
        let reason = reason.into();
        if self.set(Progress::StandingBy(reason.clone())) {
            tracing::info!(role = self.role.name(), reason, "standing by");
        }
    }

    /// Once a role has called this, it must do so well within every [`STALL_TIMEOUT`].
    pub fn heartbeat(&self) {
        self.status.change(|state| {
            let was_stalled = state.is_stalled(self.role);
            state.heartbeats.insert(self.role, Instant::now());
            was_stalled
        });
    }

    /// Adds to a failure what the role waits for and the sources' errors. The text reaches a pod's events.
    pub fn explain(&self, failure: &str) -> String {
        let state = self.status.state();
        let problem = state
            .problem(self.role)
            .map(|problem| format!("the {} role is {problem}", self.role));
        let checks = std::iter::once(failure.to_owned())
            .chain(problem)
            .chain(state.source_errors());
        checks.collect::<Vec<_>>().join("; ")
    }

    pub fn failed(&self, message: String) {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let error = LastError { time, message };
        self.status
            .change(|state| state.last_errors.insert(self.role, error.clone()) != Some(error));
    }

    /// Whether the last save of some state file that pods depend on failed.
    pub fn has_state_errors(&self) -> bool {
        let state = self.status.state();
        (state.state_errors.keys()).any(|file| *file != crate::state::FLOWS_FILE)
    }

    pub fn show_ipam(&self, overview: Option<IpamOverview>) {
        self.status
            .change(|state| std::mem::replace(&mut state.ipam, overview) != state.ipam);
    }

    pub fn show_policy(&self, overview: PolicyOverview) {
        self.status
            .change(|state| state.policy.replace(overview) != state.policy);
    }

    /// Returns whether anything changed.
    fn set(&self, progress: Progress) -> bool {
        self.status
            .change(|state| state.progress.insert(self.role, progress.clone()) != Some(progress))
    }
}

/// A readiness check that is not a role, such as the CNI installer.
#[derive(Clone)]
pub struct ReadinessCheck {
    status: Status,
    name: &'static str,
}

impl ReadinessCheck {
    pub fn new(role: &RoleStatus, name: &'static str) -> Self {
        let check = Self {
            status: role.status.clone(),
            name,
        };
        check.set(Some("starting".into()));
        check
    }

    /// Returns whether anything changed.
    pub fn set(&self, problem: Option<String>) -> bool {
        self.replace(Check {
            problem,
            warning: None,
        })
    }

    /// Shows a fault, and lets the check pass all the same.
    pub fn warn(&self, warning: String) {
        self.replace(Check {
            problem: None,
            warning: Some(warning),
        });
    }

    pub fn passes(&self) -> bool {
        self.status.state().checks[self.name].problem.is_none()
    }

    fn replace(&self, check: Check) -> bool {
        self.status
            .change(|state| state.checks.insert(self.name, check.clone()) != Some(check))
    }
}
