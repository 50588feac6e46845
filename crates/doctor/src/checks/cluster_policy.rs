//! Checks whether the cluster has ClusterNetworkPolicy, and whether the agent may read it.

use fairlead_k8s::cluster::{Channel, Permission};

use super::cluster::missing_rights;
use crate::api::ClusterPolicyApi;
use crate::{ClusterState, Finding};

const UPGRADE: &str = "upgrade fairlead, and keep serving a version that it reads until then";

pub fn check(state: &ClusterState) -> Vec<Finding> {
    match state.responses().map(|responses| &responses.cluster_policy) {
        Err(reason) => vec![Finding::skipped(reason)],
        Ok(None) => Vec::new(),
        Ok(Some(Err(error))) => vec![Finding::failure(
            error,
            "check that the API server's discovery works, and that these credentials may use it",
        )],
        Ok(Some(Ok(api))) => check_api(api),
    }
}

fn check_api(api: &ClusterPolicyApi) -> Vec<Finding> {
    let definition = &api.definition;
    let Some((version, channel)) = definition.version.zip(api.channel.as_ref()) else {
        return vec![match definition.unreadable_reason() {
            Some(reason) => Finding::failure(reason, UPGRADE),
            None => Finding::ok("ClusterNetworkPolicy is not installed, so the cluster has no guardrails"),
        }];
    };
    let channel = match channel {
        Ok(Channel::Standard) => "the standard channel, without nodes and domainNames peers".into(),
        Ok(Channel::Experimental) => "the experimental channel".into(),
        Err(error) => format!("an unknown channel ({error})"),
    };
    let (for_policies, for_names): (Vec<_>, Vec<_>) =
        (api.missing_permissions.iter()).partition(|right| Permission::of_cluster_policies().contains(right));
    let installed = format!("ClusterNetworkPolicy {version} is installed from {channel}");
    let mut findings = if for_policies.is_empty() {
        vec![Finding::ok(format!(
            "{installed}, and these credentials may read it"
        ))]
    } else {
        let consequence = ", so new and changed guardrails are not enforced";
        vec![
            Finding::ok(installed),
            missing_rights(true, &for_policies, consequence),
        ]
    };
    if !for_names.is_empty() {
        findings.push(missing_rights(
            false,
            &for_names,
            ", which domainNames peers need",
        ));
    }
    if !definition.unknown_versions.is_empty() {
        let versions = definition.unknown_versions.join(" and ");
        let found = format!("it is also served as {versions}, whose new fields fairlead cannot see");
        findings.push(Finding::warning(found, UPGRADE));
    }
    findings
}
