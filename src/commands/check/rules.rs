//! Every code that `check` reports, with the description that SARIF carries.

use crate::report::Rule;

pub const BAD_SUPPRESSION: &str = "bad-suppression";
pub const UNISOLATED_INGRESS: &str = "unisolated-ingress";
pub const UNISOLATED_EGRESS: &str = "unisolated-egress";

const fn rule(code: &'static str, summary: &'static str, help: &'static str) -> Rule {
    Rule { code, summary, help }
}

static ERRORS: &[Rule] = &[
    rule(
        "unreadable",
        "A file or object cannot be read.",
        "Fix it, or leave it out. Until then, the checks that need the whole input are skipped.",
    ),
    rule(
        "invalid",
        "The API server would refuse the object.",
        "Correct the field that the message names.",
    ),
    rule(
        "over-limit",
        "The policy is past its namespace's limits, and allows nothing.",
        "Use fewer rules, peers or ports in the namespace.",
    ),
    rule(
        BAD_SUPPRESSION,
        "An annotation cannot suppress a finding.",
        "Write it as fairlead/ignore-CODE: REASON, with the code of a warning.",
    ),
];

static WARNINGS: &[Rule] = &[
    rule(
        "unknown-field",
        "The API server would drop a field.",
        "Correct its spelling or indentation. A rule that loses its peers admits everyone.",
    ),
    rule(
        "ignored-rules",
        "There are rules for a direction that policyTypes leaves out.",
        "Add the direction to policyTypes, or remove the rules.",
    ),
    rule(
        "null-label",
        "A label has no value, which tools read in different ways.",
        "Give it a value, or remove it.",
    ),
    rule(
        "selects-nothing",
        "A selector matches no pod or workload.",
        "Compare it with the labels of the pod template.",
    ),
    rule(
        "no-dns",
        "The policies keep a workload from the cluster's DNS.",
        "Allow UDP and TCP to the cluster's DNS pods.",
    ),
    rule(
        "webhook-cut-off",
        "The API server may not reach an admission webhook.",
        "Admit kube-system's konnectivity-agent pods on the webhook's port.",
    ),
    rule(
        "ignored-by-npm",
        "Azure NPM on Windows did not enforce the policy, and fairlead will.",
        "Make sure that it allows all the traffic that its pods need.",
    ),
    rule(
        "acl-churn",
        "On Windows, a selector peer costs a write for each pod that comes or goes.",
        "Use an ipBlock or a networks peer if the pod has long-lived connections.",
    ),
    rule(
        "tied-priority",
        "Two cluster policies have the same tier and priority, and disagree.",
        "Give them different priorities, since the API leaves their order open.",
    ),
    rule(
        "never-matches",
        "A cluster policy's rule, subject or peer can never match.",
        "Move the rule before those that shadow it, correct it, or remove it.",
    ),
    rule(
        "overridden",
        "The Admin tier denies all of a peer or a port that a NetworkPolicy allows.",
        "Ask the cluster's administrators for a Pass, or remove what has no effect.",
    ),
    rule(
        "outside-clients",
        "A cluster policy denies ingress from every pod, but not from nodes or outside clients.",
        "Add a default-deny NetworkPolicy for ingress to each namespace.",
    ),
    rule(
        "names-restrict-nothing",
        "A rule accepts domain names, and nothing later denies other hosts.",
        "Follow it with a Deny of 0.0.0.0/0 and ::/0, or isolate the pods with a NetworkPolicy.",
    ),
    rule(
        "names-on-windows",
        "A domainNames peer allows nothing for Windows pods.",
        "Give them a networks peer or a proxy, or leave them out of the subject.",
    ),
    rule(
        "legacy-cidr",
        "A CIDR has a form that newer API servers refuse.",
        "Write it without host bits, leading zeros or IPv4-mapped form.",
    ),
    rule(
        "unsupported-policy",
        "A policy is of a kind that fairlead does not enforce.",
        "Rewrite it as a NetworkPolicy. Traffic that only it denies is allowed.",
    ),
    rule(
        "duplicate",
        "An object or a key is defined twice.",
        "Remove one definition. The later one wins.",
    ),
    rule(
        "skipped",
        "An object or a file was left out of the analysis.",
        "Make sure that it creates no pods and holds no policy.",
    ),
    rule(
        UNISOLATED_INGRESS,
        "No policy isolates a workload or namespace for ingress.",
        "Add a default-deny policy for ingress to the namespace, and allow what is needed.",
    ),
    rule(
        UNISOLATED_EGRESS,
        "No policy isolates a workload or namespace for egress.",
        "Add a default-deny policy for egress to the namespace, and allow what is needed.",
    ),
];

static OTHER: Rule = rule("other", "The input has a problem.", "See the message.");

pub fn find(code: &str) -> &'static Rule {
    let mut all = ERRORS.iter().chain(WARNINGS);
    all.find(|rule| rule.code == code).unwrap_or(&OTHER)
}

pub fn is_error(code: &str) -> bool {
    ERRORS.iter().any(|rule| rule.code == code)
}

pub fn is_warning(code: &str) -> bool {
    WARNINGS.iter().any(|rule| rule.code == code)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_rules_are_those_of_the_reference() {
        let page = include_str!("../../../docs/reference/output.md");
        let rows = page
            .lines()
            .skip_while(|line| *line != "| Code | Means |")
            .skip(2);
        let documented: BTreeSet<_> = rows
            .map_while(|row| row.split('|').nth(1))
            .flat_map(|codes| codes.split('`').skip(1).step_by(2))
            .collect();
        let described = super::ERRORS.iter().chain(super::WARNINGS).map(|rule| rule.code);
        assert_eq!(documented, described.collect());
    }
}
