//! Checks the API server, the agent's RBAC permissions, the Node and the kinds of policy in the cluster.

use std::net::{IpAddr, UdpSocket};

use fairlead_k8s::cluster::Permission;
use fairlead_model::mode::{MODE_LABEL, Mode};
use fairlead_policy_analysis::text::some_of;

use crate::api::NodeState;
use crate::options::Roles;
use crate::{ApiError, ClusterState, Finding};

pub fn server(state: &ClusterState) -> Finding {
    match state.error() {
        None => Finding::ok("it answers, and accepts these credentials"),
        Some(error @ ApiError::NoKubeconfig(_)) => Finding::skipped(error),
        Some(error) => Finding::failure(
            error,
            "check the kubeconfig's address and credentials; where Services do not work yet, pass --api-server",
        ),
    }
}

pub fn rights(state: &ClusterState) -> Finding {
    let responses = match state.responses() {
        Ok(responses) => responses,
        Err(reason) => return Finding::skipped(reason),
    };
    let needed = responses.needed_rights;
    let missing = &responses.missing_permissions;
    if missing.is_empty() {
        return Finding::ok(format!(
            "these credentials have all {needed} rights that the agent needs"
        ));
    }
    missing_rights(missing != &[Permission::CREATE_EVENTS], missing, "")
}

pub fn missing_rights(is_failure: bool, missing: &[Permission], consequence: &str) -> Finding {
    let by_resource: Vec<_> = missing
        .chunk_by(|a, b| a.resource == b.resource)
        .filter_map(describe)
        .collect();
    Finding::fault(
        is_failure,
        format!(
            "these credentials may not {}{consequence}",
            by_resource.join(", nor ")
        ),
        "grant those verbs in the ClusterRole that is bound to the agent's service account",
    )
}

/// Lists the verbs on one resource, which is spelled as `kubectl auth can-i` takes it.
fn describe(rights: &[Permission]) -> Option<String> {
    let Permission {
        group,
        resource,
        namespace,
        name,
        ..
    } = rights.first()?;
    let verbs: Vec<_> = rights.iter().map(|right| right.verb).collect();
    let dot = if group.is_empty() { "" } else { "." };
    let place = namespace
        .map(|namespace| format!(" in {namespace}"))
        .unwrap_or_default();
    let name = name.map(|name| format!("/{name}")).unwrap_or_default();
    Some(format!(
        "{} {resource}{dot}{group}{name}{place}",
        verbs.join(" or ")
    ))
}

pub fn node(state: &ClusterState, roles: Roles) -> Finding {
    let NodeState {
        name, found, pods, ..
    } = match state.node() {
        Ok(node) => node,
        Err(reason) => return Finding::skipped(reason),
    };
    let unreadable = |reason| {
        Finding::failure(
            reason,
            "the agent reads the same; check the API server and the object named",
        )
    };
    let lacks_right_to_list = |resource| {
        let is_list = |right: &Permission| right.resource == resource && right.verb == "list";
        state
            .responses()
            .is_ok_and(|responses| responses.missing_permissions.iter().any(is_list))
    };
    let node = match found {
        // The `rbac` check has already failed for it.
        Err(reason) if lacks_right_to_list("nodes") => return Finding::skipped(reason),
        Err(reason) => return unreadable(reason),
        Ok(Some(node)) => node,
        Ok(None) => {
            return Finding::failure(
                format!("the cluster has no Node named {name}"),
                "give --node the name that `kubectl get nodes` shows; in a pod, set NODE_NAME from spec.nodeName",
            );
        }
    };
    if let Err(reason) = pods
        && roles.policy
        && !lacks_right_to_list("pods")
    {
        return unreadable(reason);
    }
    if let Some(mode) = node.mode.filter(|mode| roles.policy && *mode != Mode::Enforce) {
        return Finding::warning(
            format!("the Node {name} has the label {MODE_LABEL}={mode}, which leaves pods open"),
            format!("run `kubectl label node {name} {MODE_LABEL}-`"),
        );
    }
    // Only an address of this network namespace can be bound. Nothing is sent.
    let is_local = |address: &IpAddr| UdpSocket::bind((*address, 0)).is_ok();
    if !node.addresses.is_empty() && !node.addresses.iter().any(is_local) {
        return Finding::warning(
            format!("no address of the Node {name} is here, so the other checks may be of another network"),
            "run doctor on that node; in a pod, set hostNetwork",
        );
    }
    Finding::ok(format!("the Node {name} exists"))
}

pub fn policy_kinds(state: &ClusterState) -> Vec<Finding> {
    let unsupported = match state.unsupported() {
        None => {
            return state
                .responses()
                .err()
                .map(Finding::skipped)
                .into_iter()
                .collect();
        }
        Some(Err(reason)) => {
            return vec![cannot_tell(format!(
                "cannot tell which policies of other kinds exist: {reason}"
            ))];
        }
        Some(Ok(unsupported)) => unsupported,
    };
    if unsupported.is_empty() {
        return vec![Finding::ok(
            "the cluster has no policy of a kind that fairlead does not enforce",
        )];
    }
    let mut findings = Vec::new();
    if !unsupported.found.is_empty() {
        findings.push(Finding::failure(
            format!("fairlead does not enforce {}", some_of(unsupported.found.keys())),
            "rewrite each as a NetworkPolicy and delete it, or leave policy to the engine that it is for",
        ));
    }
    findings.extend(unsupported.unlisted_messages().into_iter().map(cannot_tell));
    findings
}

fn cannot_tell(message: String) -> Finding {
    Finding::warning(
        message,
        "check that their API is served, and grant `list` on them as the chart does",
    )
}
