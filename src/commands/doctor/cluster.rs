//! Judges what the API server said.

use std::net::{IpAddr, UdpSocket};

use fairlead_k8s::cluster::Right;
use fairlead_model::mode::{MODE_LABEL, Mode};

use super::Roles;
use super::api::{Answers, NodeAnswers};
use super::report::Finding;
use crate::text::some_of;

pub fn server(answers: &Answers) -> Finding {
    match answers {
        Answers::NoKubeconfig(why) => Finding::skipped(why),
        Answers::NoAnswer(error) => Finding::failure(
            error,
            "check the kubeconfig's address and credentials; where Services do not work yet, pass --api-server",
        ),
        Answers::Given { .. } => Finding::ok("it answers, and accepts these credentials"),
    }
}

pub fn rights(answers: &Answers) -> Finding {
    let Answers::Given { asked, missing, .. } = answers else {
        return Finding::skipped(answers.excuse());
    };
    if missing.is_empty() {
        return Finding::ok(format!(
            "these credentials have all {asked} rights that the agent needs"
        ));
    }
    let by_resource: Vec<_> = missing
        .chunk_by(|a, b| a.resource == b.resource)
        .filter_map(describe)
        .collect();
    Finding::fault(
        missing != &[Right::CREATE_EVENTS],
        format!("these credentials may not {}", by_resource.join(", nor ")),
        "grant those verbs in the ClusterRole that is bound to the agent's service account",
    )
}

/// The verbs on one resource, which is spelt as `kubectl auth can-i` takes it.
fn describe(rights: &[Right]) -> Option<String> {
    let Right {
        group,
        resource,
        namespace,
        ..
    } = rights.first()?;
    let verbs: Vec<_> = rights.iter().map(|right| right.verb).collect();
    let dot = if group.is_empty() { "" } else { "." };
    let place = namespace
        .map(|namespace| format!(" in {namespace}"))
        .unwrap_or_default();
    Some(format!("{} {resource}{dot}{group}{place}", verbs.join(" or ")))
}

pub fn node(answers: &Answers, roles: Roles) -> Finding {
    let NodeAnswers {
        name, found, pods, ..
    } = match answers.node() {
        Ok(asked) => asked,
        Err(why) => return Finding::skipped(why),
    };
    let unreadable = |why| {
        Finding::failure(
            why,
            "the agent reads the same; check the API server and the object named",
        )
    };
    let lacks_right_to_list = |resource| {
        matches!(answers, Answers::Given { missing, .. }
            if missing.iter().any(|right| right.resource == resource && right.verb == "list"))
    };
    let node = match found {
        // The `rbac` check has already failed for it.
        Err(why) if lacks_right_to_list("nodes") => return Finding::skipped(why),
        Err(why) => return unreadable(why),
        Ok(Some(node)) => node,
        Ok(None) => {
            return Finding::failure(
                format!("the cluster has no Node named {name}"),
                "give --node the name that `kubectl get nodes` shows; in a pod, set NODE_NAME from spec.nodeName",
            );
        }
    };
    if let Err(why) = pods
        && roles.policy
        && !lacks_right_to_list("pods")
    {
        return unreadable(why);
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

pub fn policy_kinds(answers: &Answers) -> Vec<Finding> {
    let unsupported = match answers.unsupported() {
        None => return vec![Finding::skipped(answers.excuse())],
        Some(Err(why)) => {
            return vec![cannot_tell(format!(
                "cannot tell which policies of other kinds exist: {why}"
            ))];
        }
        Some(Ok(unsupported)) => unsupported,
    };
    if unsupported.is_empty() {
        return vec![Finding::ok(
            "the cluster has no policy of a kind that fairlead does not enforce",
        )];
    }
    let found = (!unsupported.found.is_empty()).then(|| {
        Finding::failure(
            format!("fairlead does not enforce {}", some_of(unsupported.found.keys())),
            "rewrite each as a NetworkPolicy and delete it, or leave policy to the engine that it is for",
        )
    });
    found
        .into_iter()
        .chain(unsupported.unlisted_messages().into_iter().map(cannot_tell))
        .collect()
}

fn cannot_tell(message: String) -> Finding {
    Finding::warning(
        message,
        "check that their API is served, and grant `list` on them as the chart does",
    )
}
