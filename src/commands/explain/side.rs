//! One direction of an explanation: the verdict, and the policies and rules behind it.

use std::fmt;

use fairlead_manifests::{Location, Snapshot};
use fairlead_model::ObjectName;
use fairlead_model::mode::Mode;
use fairlead_model::plan::TierKind;
use fairlead_model::policy::{Direction, Origin};
use fairlead_policy_analysis::closest_rule;
use fairlead_policy_analysis::explain::EndVerdict;
use fairlead_policy_engine::{Cluster, Connection, Reason};
use serde::Serialize;

use crate::text::{BAD, GOOD, paint, plain};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Side {
    allowed: bool,
    reason: &'static str,
    allowed_by: Vec<PolicyRef>,
    isolated_by: Vec<PolicyRef>,
    nearest_miss: Option<ClosestRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    denied_by: Vec<PolicyRef>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    passed_by: Vec<PolicyRef>,
    /// What a later tier has that would decide the opposite.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    overrides: Vec<PolicyRef>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(skip)]
    summary: &'static str,
    #[serde(skip)]
    overridden_effect: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PolicyRef {
    policy: String,
    /// Only a ClusterNetworkPolicy has a tier, a priority and names for its rules.
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule_name: Option<String>,
    file: Option<String>,
    line: Option<u64>,
    /// Why the policy allows nothing, if nodes refuse it.
    #[serde(skip_serializing_if = "Option::is_none")]
    over_limit: Option<String>,
}

#[derive(Serialize)]
struct ClosestRule {
    #[serde(flatten)]
    source: PolicyRef,
    message: String,
}

impl Side {
    pub fn new(
        snapshot: &Snapshot,
        cluster: &Cluster<'_>,
        connection: &Connection<'_>,
        direction: Direction,
        verdict: &EndVerdict,
    ) -> Self {
        let source = |policy: &ObjectName, rule: Option<usize>| {
            PolicyRef::new(snapshot, cluster, policy, direction, rule)
        };
        let rule = |origin: &Origin| source(&origin.policy, Some(origin.rule));
        let sources = |reason: &Reason| match reason {
            Reason::Cluster(found) => vec![rule(&found.origin)],
            Reason::Allowed(origins) | Reason::NodeLocalDns(origins) => origins.iter().map(rule).collect(),
            Reason::Denied(policies) => policies.iter().map(|policy| source(policy, None)).collect(),
            Reason::NotSubject | Reason::NotIsolated | Reason::SamePod | Reason::OwnNode => Vec::new(),
        };
        let (reason, summary) = describe(verdict, direction);
        let mut side = Self {
            allowed: verdict.is_allowed(),
            reason,
            allowed_by: Vec::new(),
            isolated_by: Vec::new(),
            nearest_miss: None,
            denied_by: Vec::new(),
            passed_by: verdict.passes.iter().map(|pass| rule(&pass.origin)).collect(),
            overrides: verdict.overridden.iter().flat_map(sources).collect(),
            notes: verdict.notes.clone(),
            summary,
            overridden_effect: match verdict.overridden {
                Some(Reason::Denied(_)) => "isolates the pod",
                _ if verdict.reason.allows() => "would deny it",
                _ => "would allow it",
            },
        };
        match &verdict.reason {
            reason if reason.allows() => side.allowed_by = sources(reason),
            reason @ Reason::Cluster(_) => side.denied_by = sources(reason),
            reason => {
                side.isolated_by = sources(reason);
                side.nearest_miss =
                    closest_rule(cluster, connection, direction).map(|(mismatch, at)| ClosestRule {
                        source: rule(&at),
                        message: mismatch.to_string(),
                    });
            }
        }
        side
    }
}

/// Returns the reason's code, and the words for it.
fn describe(verdict: &EndVerdict, direction: Direction) -> (&'static str, &'static str) {
    let EndVerdict { reason, mode, .. } = verdict;
    match reason {
        _ if !reason.allows() && *mode == Mode::Audit => {
            (mode.name(), "its agent only audits; the policies deny it")
        }
        _ if !reason.allows() && *mode == Mode::Off => {
            (mode.name(), "its node's mode is off; the policies deny it")
        }
        Reason::NotSubject => ("not-subject", "policies apply only to pods on the pod network"),
        Reason::NotIsolated => ("not-isolated", "no policy isolates it in this direction"),
        Reason::SamePod => ("same-pod", "a pod can always reach itself"),
        Reason::OwnNode if direction == Direction::Ingress => {
            ("own-node", "a pod's own node can always reach it")
        }
        Reason::OwnNode => ("own-node", "--allow-to-node covers this port of its own node"),
        Reason::Cluster(_) if reason.allows() => ("rule", "a ClusterNetworkPolicy accepts it"),
        Reason::Cluster(_) => ("deny-rule", "a ClusterNetworkPolicy denies it"),
        Reason::Allowed(_) => ("rule", "a rule matches"),
        Reason::NodeLocalDns(_) => (
            "node-local-dns",
            "a rule for the cluster's DNS pods covers the node's DNS cache",
        ),
        Reason::Denied(_) => ("isolated", "it is isolated, and no rule matches"),
    }
}

impl PolicyRef {
    fn new(
        snapshot: &Snapshot,
        cluster: &Cluster<'_>,
        policy: &ObjectName,
        direction: Direction,
        rule: Option<usize>,
    ) -> Self {
        let Location { file, line } = snapshot.location(policy, rule.map(|index| (direction, index)));
        let mut guardrails = cluster.cluster_policies().iter();
        let guardrail = guardrails.find(|found| found.name == *policy);
        let mut rules = guardrail.iter().flat_map(|found| &found.rules[direction]);
        Self {
            policy: policy.to_string(),
            tier: guardrail.map(|found| TierKind::from(found.tier).name()),
            priority: guardrail.and_then(|found| found.priority),
            rule: rule.map(|index| format!("spec.{}[{index}]", direction.name())),
            rule_name: (rules.find(|found| Some(found.index) == rule))
                .and_then(|found| found.name.as_deref().map(Into::into)),
            file: file.as_deref().map(Into::into),
            line,
            over_limit: cluster.refused().get(policy).map(ToString::to_string),
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.allowed {
            paint(GOOD, "allowed")
        } else {
            paint(BAD, "denied")
        };
        writeln!(f, "{verdict}, as {}", self.summary)?;
        for (label, sources) in [
            ("passed on by", &self.passed_by),
            ("allowed by", &self.allowed_by),
            ("denied by", &self.denied_by),
            ("isolated by", &self.isolated_by),
        ] {
            for source in sources {
                writeln!(f, "  {label:<14}{source}")?;
            }
        }
        if let Some(ClosestRule { source, message }) = &self.nearest_miss {
            writeln!(f, "  nearest miss  {source}\n                {}", plain(message))?;
        }
        for source in &self.overrides {
            writeln!(f, "  overrides     {source}, which {}", self.overridden_effect)?;
        }
        for note in &self.notes {
            writeln!(f, "  {}", plain(note))?;
        }
        Ok(())
    }
}

impl fmt::Display for PolicyRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(tier) = self.tier {
            write!(f, "{tier} policy ")?;
        }
        f.write_str(&plain(&self.policy))?;
        if let Some(rule) = &self.rule {
            write!(f, " {rule}")?;
        }
        if let Some(name) = &self.rule_name {
            write!(f, " \"{}\"", plain(name))?;
        }
        if let Some(file) = &self.file {
            let location = Location {
                file: Some(file.as_str().into()),
                line: self.line,
            };
            write!(f, " ({})", plain(location))?;
        }
        if let Some(reason) = &self.over_limit {
            write!(f, ", which allows nothing: {reason}")?;
        }
        Ok(())
    }
}
