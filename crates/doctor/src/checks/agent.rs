//! Checks the status of a running agent. A node that could enforce policy may not be doing so.

use std::path::Path;

use fairlead_model::mode::{MODE_LABEL, Mode};
use fairlead_nft::probe::ChainName;
use fairlead_policy_analysis::text::some_of;
use fairlead_runtime::overview::{Overview, OverviewError, PodState, PolicyOverview};

use crate::{Finding, Status};

const TABLE: &str = "fairlead";
const SEE_STATUS: &str = "see `fairlead status` and the agent's log";

/// Doctor's own options say what the agent should be doing.
pub struct Expected<'a> {
    pub node: Option<&'a str>,
    pub roles: Vec<&'static str>,
}

/// `chains` are the node's, if they were read.
pub fn check(state_dir: &Path, expected: &Expected<'_>, chains: Option<&[ChainName]>) -> Vec<Finding> {
    let has_table = chains.map(|chains| chains.iter().any(|chain| chain.table == TABLE));
    let finding = match Overview::read(state_dir) {
        Ok(agent) => return check_status(&agent, expected, has_table),
        Err(error @ OverviewError::NotRunning(_)) if has_table == Some(true) => Finding::failure(
            format!("{error}, so nothing updates the node's rules and new pods are open"),
            "start the agent, or give doctor its --state-dir; to remove the rules, run `fairlead uninstall`",
        ),
        Err(error @ OverviewError::NotRunning(_)) => {
            Finding::skipped(format!("{error}, so no pod is known to be protected"))
        }
        Err(ref error @ OverviewError::Unreadable { ref source, .. }) => Finding::failure(
            format!("{error}: {source}"),
            "run as the agent's user, and check that the agent can write to its --state-dir",
        ),
        Err(error) => Finding::failure(error, "see the agent's log, and restart it if it hangs"),
    };
    vec![finding]
}

fn check_status(agent: &Overview, expected: &Expected<'_>, has_table: Option<bool>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(node) = expected.node.filter(|node| *node != agent.node) {
        findings.push(Finding::failure(
            format!("the agent runs for the Node {}, not {node}", agent.node),
            "give both the same --node",
        ));
    }
    for name in expected
        .roles
        .iter()
        .filter(|name| agent.roles.iter().all(|role| role.role != **name))
    {
        findings.push(Finding::warning(
            format!("the agent runs without the {name} role"),
            "add it to the agent's --roles, or leave it out of doctor's",
        ));
    }
    for role in &agent.roles {
        if role.problem.is_some() || role.standing_by.is_some() || role.warning.is_some() {
            let found = format!("{}: {}", role.role, role.summary());
            findings.push(Finding::fault(role.problem.is_some(), found, SEE_STATUS));
        }
    }
    for error in &agent.source_errors {
        findings.push(Finding::failure(
            format!("the agent misses changes, as it cannot read {error}"),
            SEE_STATUS,
        ));
    }
    for error in &agent.state_errors {
        findings.push(Finding::failure(
            error,
            "make the agent's --state-dir writable, with free space",
        ));
    }
    if agent.source_is_stale() {
        let found = format!(
            "the agent's view of the cluster is up to {} s old",
            agent.source_age_seconds
        );
        findings.push(Finding::failure(found, SEE_STATUS));
    }
    if !agent.unsupported_policies.is_empty() {
        let found = format!(
            "the agent does not enforce {}",
            some_of(agent.unsupported_policies.iter())
        );
        findings.push(Finding::failure(found, SEE_STATUS));
    }
    if let Some(policy) = &agent.policy {
        findings.extend(check_policy(policy, has_table));
    }
    if agent.ipam.as_ref().is_some_and(|ipam| ipam.contested > 0) {
        findings.push(Finding::failure("an IP address has two owners", SEE_STATUS));
    }
    // doctor must never pass an agent that `status` fails.
    if !agent.is_healthy() && findings.iter().all(|finding| finding.status != Status::Failure) {
        findings.push(Finding::failure("the agent is not healthy", SEE_STATUS));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("the agent is ready, and reports no fault"));
    }
    findings
}

fn check_policy(policy: &PolicyOverview, has_table: Option<bool>) -> Vec<Finding> {
    let pods_in = |state| {
        let mut pods = policy.pods.iter().filter(|pod| pod.state == state).peekable();
        let cause = pods
            .peek()?
            .error
            .as_ref()
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        Some(format!("{}{cause}", some_of(pods.map(|pod| &pod.pod))))
    };
    let errors = policy.cluster_policy_errors.iter();
    let mut findings: Vec<_> = errors.map(|error| Finding::failure(error, SEE_STATUS)).collect();
    if policy.mode != Mode::Enforce {
        let origin = if policy.mode_is_from_label {
            MODE_LABEL
        } else {
            "--mode"
        };
        let open = pods_in(PodState::Audited).or_else(|| pods_in(PodState::Off));
        let open = open
            .map(|pods| format!(", which leaves open {pods}"))
            .unwrap_or_default();
        findings.push(Finding::warning(
            format!("the agent's mode is {}{open}", policy.mode),
            format!("set {origin} to enforce"),
        ));
    }
    let has_running_pending_pod = policy
        .pods
        .iter()
        .any(|pod| pod.state == PodState::Pending && !pod.addresses.is_empty());
    for (state, is_failure, message) in [
        (PodState::Unenforced, true, "policy is not enforced for"),
        (PodState::Degraded, true, "the rules are not as planned for"),
        (
            PodState::Unknown,
            true,
            "the agent cannot tell whether policy is enforced for",
        ),
        (
            PodState::Pending,
            has_running_pending_pod,
            "the rules are not yet in force for",
        ),
    ] {
        let fault = |pods| Finding::fault(is_failure, format!("{message} {pods}"), SEE_STATUS);
        findings.extend(pods_in(state).map(fault));
    }
    if let Some(pods) = pods_in(PodState::InForce).filter(|_| has_table == Some(false)) {
        findings.push(Finding::failure(
            format!("the kernel has no table {TABLE}, though the agent reports rules for {pods}"),
            "run doctor in the node's network; if it is, restart the agent",
        ));
    }
    findings
}
