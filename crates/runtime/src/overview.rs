//! What `fairlead status` shows. It names pods, so it is never served on the metrics port.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fairlead_model::mode::Mode;
use serde::{Deserialize, Serialize};

pub const FILE: &str = "agent.status";
/// A routine relist leaves the view out of date for less than this.
const MAX_SOURCE_AGE_SECONDS: u64 = 60;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub node: String,
    pub version: String,
    pub ready: bool,
    pub roles: Vec<RoleOverview>,
    /// The errors of the lists that are failing now, and of the objects that cannot be read.
    pub source_errors: Vec<String>,
    /// For how long changes may have been missed. It is 0 while every watch runs.
    #[serde(default)]
    pub source_age_seconds: u64,
    /// Policies of kinds that are not enforced, by name.
    #[serde(default)]
    pub unsupported_policies: Vec<String>,
    /// The reasons why that list may be incomplete.
    #[serde(default)]
    pub unlisted_policy_kinds: Vec<String>,
    /// Why each state file that is out of date cannot be saved.
    #[serde(default)]
    pub state_errors: Vec<String>,
    pub policy: Option<PolicyOverview>,
    pub ipam: Option<IpamOverview>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RoleOverview {
    pub role: String,
    /// `None` if it is ready.
    pub problem: Option<String>,
    /// Why it leaves its job to another program. It is ready all the same.
    pub standing_by: Option<String>,
    /// A fault that leaves it ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// The error stays here after its cause has passed.
    pub last_error: Option<LastError>,
}

impl RoleOverview {
    pub fn summary(&self) -> String {
        match (&self.problem, &self.standing_by, &self.warning) {
            (Some(problem), ..) => problem.clone(),
            (None, Some(reason), _) => format!("standing by: {reason}"),
            (None, None, Some(warning)) => format!("warning: {warning}"),
            (None, None, None) => "ready".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastError {
    /// The time is in RFC 3339 format.
    pub time: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyOverview {
    pub mode: Mode,
    pub mode_is_from_label: bool,
    pub pods: Vec<PodOverview>,
    /// The number of ClusterNetworkPolicies.
    #[serde(default)]
    pub cluster_policies: usize,
    /// Each names one that is invalid, or that this node does not enforce as written, and says why.
    #[serde(default)]
    pub cluster_policy_errors: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodOverview {
    pub pod: String,
    pub addresses: Vec<IpAddr>,
    /// The directions in which a policy isolates the pod.
    pub isolated: Vec<String>,
    pub state: PodState,
    pub error: Option<String>,
}

impl PodOverview {
    fn problem(&self) -> Option<String> {
        let what = match self.state {
            PodState::InForce | PodState::NotIsolated => return None,
            PodState::Audited | PodState::Off | PodState::StandingBy => return None,
            PodState::Pending if self.addresses.is_empty() => return None,
            PodState::Pending => "pending",
            PodState::Degraded => "degraded",
            PodState::Unenforced => "not in force",
            PodState::Unknown => "in an unknown state",
        };
        let cause = self.error.as_ref().map(|error| format!(": {error}"));
        Some(format!(
            "the rules of {} are {what}{}",
            self.pod,
            cause.unwrap_or_default()
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodState {
    InForce,
    NotIsolated,
    /// It has no address yet, or its rules are on their way.
    Pending,
    Audited,
    Off,
    /// It is left to Azure NPM.
    StandingBy,
    Degraded,
    Unenforced,
    /// The agent cannot tell whether its rules are in force. The policy role says why.
    Unknown,
}

/// Each count is a number of IP addresses in the pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IpamOverview {
    pub assigned: u64,
    pub available: u64,
    pub pending_programming: u64,
    pub pending_release: u64,
    pub withheld: u64,
    pub leaked: u64,
    pub contested: u64,
    /// The number of IP addresses requested from Azure, if the pool scales.
    pub requested: Option<i64>,
    pub owners: Vec<OwnerOverview>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerOverview {
    pub pod: Option<String>,
    pub sandbox: String,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum OverviewError {
    #[error("no agent is running with the state directory {0}")]
    NotRunning(PathBuf),
    #[error("cannot read the agent's status in {path}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("the status is stale: the agent has not answered for {0:?}, so its rules may not be in force")]
    NoAnswer(Duration),
    #[error(
        "the status in {0} is stale: the agent is frozen or cannot write there, so its rules may not be in force"
    )]
    NoHeartbeat(PathBuf),
}

impl Overview {
    /// Never returns a stale status. It can take some seconds to tell that the agent is frozen.
    pub fn read(state_dir: &Path) -> Result<Self, OverviewError> {
        #[cfg(target_os = "linux")]
        if let Some(answer) = crate::status_socket::query(state_dir) {
            return answer;
        }
        crate::status_file::read(state_dir)
    }

    pub fn source_is_stale(&self) -> bool {
        self.source_age_seconds > MAX_SOURCE_AGE_SECONDS
    }

    /// Whether every role is ready, the source is read in full, all state is saved, and no pod lacks its rules.
    pub fn is_healthy(&self) -> bool {
        self.problems().is_empty()
    }

    /// Returns each reason why the agent is not healthy.
    pub fn problems(&self) -> Vec<String> {
        let roles = self.roles.iter();
        let mut problems = Vec::from_iter(
            roles.filter_map(|role| Some(format!("{}: {}", role.role, role.problem.as_ref()?))),
        );
        if !self.ready && problems.is_empty() {
            problems.push("not ready".into());
        }
        problems.extend(
            self.source_errors
                .iter()
                .map(|error| format!("cannot read {error}")),
        );
        if self.source_is_stale() {
            problems.push(format!(
                "the view of the cluster is over {MAX_SOURCE_AGE_SECONDS} s old"
            ));
        }
        problems.extend(self.state_errors.iter().cloned());
        if self.ipam.as_ref().is_some_and(|ipam| ipam.contested > 0) {
            problems.push("an IP address has two owners".into());
        }
        if let Some(policy) = &self.policy {
            problems.extend(policy.pods.iter().filter_map(PodOverview::problem));
            problems.extend(policy.cluster_policy_errors.iter().cloned());
        }
        problems.extend(
            self.unsupported_policies
                .iter()
                .map(|policy| format!("not enforced: {policy}")),
        );
        problems.extend(self.unlisted_policy_kinds.iter().cloned());
        problems
    }

    /// Reads the status file, even if the agent that wrote it has exited.
    pub fn last_written(state_dir: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(state_dir.join(FILE))?)?)
    }
}
