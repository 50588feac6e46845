//! Prints a verdict with its reasons, as JSON or as text.

use std::fmt;

use fairlead_manifests::{Location, Snapshot};
use fairlead_model::ObjectName;
use fairlead_model::mode::Mode;
use fairlead_model::policy::{Direction, Origin};
use fairlead_policy_analysis::explain::{Outcome, Route, Routes};
use fairlead_policy_analysis::{ClusterView, Mismatch, closest_rule};
use fairlead_policy_engine::{Cluster, Connection, Reason, TrafficPeer, evaluate};
use serde::Serialize;

use crate::text::{BAD, GOOD, paint, plain};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// This is true only if every pair of pods is allowed, in every IP family.
    pub allowed: bool,
    /// Some pairs are allowed, and the one shown is not.
    partly_allowed: bool,
    from: String,
    to: String,
    port: String,
    /// Each step at which a node changes the connection's addresses.
    translations: Vec<String>,
    egress: Side,
    ingress: Side,
    #[serde(skip)]
    heading: String,
    /// The input cannot show whether the destination is a node-local DNS cache, and one would be allowed.
    #[serde(skip)]
    may_be_cache: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Side {
    allowed: bool,
    reason: &'static str,
    allowed_by: Vec<PolicyRef>,
    isolated_by: Vec<PolicyRef>,
    nearest_miss: Option<ClosestRule>,
    #[serde(skip)]
    summary: &'static str,
}

#[derive(Serialize)]
struct PolicyRef {
    policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    file: Option<String>,
    line: Option<u64>,
    /// Why the policy allows nothing, if nodes refuse it.
    #[serde(rename = "overLimit", skip_serializing_if = "Option::is_none")]
    over_limit: Option<String>,
}

#[derive(Serialize)]
struct ClosestRule {
    #[serde(flatten)]
    source: PolicyRef,
    message: String,
}

impl Explanation {
    /// `names` are the client and the server as the user typed them.
    pub fn new(
        snapshot: &Snapshot,
        view: &ClusterView<'_>,
        names: [&str; 2],
        routes: &Routes<'_>,
        outcome: &Outcome<'_>,
    ) -> Self {
        let Outcome {
            route,
            verdict,
            modes,
            partly_allowed,
        } = outcome;
        let side = |direction, reason, connection| {
            let mismatch = || closest_rule(&view.cluster, connection, direction);
            Side::new(snapshot, &view.cluster, direction, reason, mismatch).in_mode(modes[direction])
        };
        let server = route.ingress.to;
        let port = port_and_protocol(&route.ingress);
        let port_owner = match server {
            _ if !routes.is_forwarded => "",
            TrafficPeer::Pod(..) => "its pods' ",
            _ => "its endpoints' ",
        };
        Self {
            allowed: outcome.is_allowed(),
            partly_allowed: *partly_allowed,
            may_be_cache: !outcome.passes(Direction::Egress)
                && routes.external_name.is_none()
                && is_allowed_as_cache(&view.cluster, &route.egress),
            heading: format!("{} to {} on {port_owner}port {port}", names[0], names[1]),
            from: describe(route.egress.from),
            to: routes.external_name.map_or_else(|| describe(server), Into::into),
            port,
            translations: translations(routes, route),
            egress: side(Direction::Egress, &verdict.egress, &route.egress),
            ingress: side(Direction::Ingress, &verdict.ingress, &route.ingress),
        }
    }
}

fn translations(routes: &Routes<'_>, Route { egress, ingress }: &Route<'_>) -> Vec<String> {
    let mut steps = Vec::from_iter(routes.via.iter().map(|via| format!("It goes through {via}.")));
    if egress.from.selectable_pod().is_some() && egress.to.address() != ingress.to.address() {
        let port = port_and_protocol(egress);
        steps.push(format!(
            "The client's policies see {} on port {port}.",
            describe(egress.to)
        ));
    }
    if egress.from.address() != ingress.from.address() {
        steps.push(format!(
            "The server's policies see it come from {}, since externalTrafficPolicy is not Local.",
            describe(ingress.from)
        ));
    }
    steps
}

fn is_allowed_as_cache(cluster: &Cluster<'_>, connection: &Connection<'_>) -> bool {
    let TrafficPeer::Outside(address) = connection.to else {
        return false;
    };
    let to = TrafficPeer::NodeLocal(address);
    let verdict = evaluate(cluster, &Connection { to, ..*connection });
    matches!(verdict.egress, Reason::NodeLocalDns(_))
}

pub fn port_and_protocol(connection: &Connection<'_>) -> String {
    format!(
        "{}/{}",
        connection.port,
        connection.protocol.name().to_lowercase()
    )
}

pub fn describe(peer: TrafficPeer<'_>) -> String {
    match peer {
        TrafficPeer::Pod(pod, None) => pod.name.to_string(),
        TrafficPeer::Pod(pod, Some(address)) => format!("{} ({address})", pod.name),
        TrafficPeer::Node(name, address) => format!("node {name} ({address})"),
        TrafficPeer::NodeLocal(address) => format!("the pod's own node ({address})"),
        TrafficPeer::Outside(address) => address.to_string(),
    }
}

impl Side {
    fn new(
        snapshot: &Snapshot,
        cluster: &Cluster<'_>,
        direction: Direction,
        reason: &Reason,
        mismatch: impl FnOnce() -> Option<(Mismatch, Origin)>,
    ) -> Self {
        let source = |policy: &ObjectName, rule: Option<usize>| {
            let Location { file, line } = snapshot.location(policy, rule.map(|index| (direction, index)));
            let rule = rule.map(|index| format!("spec.{}[{index}]", direction.name()));
            PolicyRef {
                policy: policy.to_string(),
                rule,
                file: file.as_deref().map(Into::into),
                line,
                over_limit: cluster.refused().get(policy).map(ToString::to_string),
            }
        };
        let (code, summary) = match reason {
            Reason::NotSubject => ("not-subject", "policies apply only to pods on the pod network"),
            Reason::NotIsolated => ("not-isolated", "no policy isolates it in this direction"),
            Reason::SamePod => ("same-pod", "a pod can always reach itself"),
            Reason::OwnNode if direction == Direction::Ingress => {
                ("own-node", "a pod's own node can always reach it")
            }
            Reason::OwnNode => ("own-node", "--allow-to-node covers this port of its own node"),
            Reason::Cluster(_) => ("rule", "a rule of a cluster policy matches"),
            Reason::Allowed(_) => ("rule", "a rule matches"),
            Reason::NodeLocalDns(_) => (
                "node-local-dns",
                "a rule for the cluster's DNS pods covers the node's DNS cache",
            ),
            Reason::Denied(_) => ("isolated", "it is isolated, and no rule matches"),
        };

        let mut side = Self {
            allowed: reason.allows(),
            reason: code,
            summary,
            allowed_by: Vec::new(),
            isolated_by: Vec::new(),
            nearest_miss: None,
        };
        if let Reason::Allowed(origins) | Reason::NodeLocalDns(origins) = reason {
            side.allowed_by = origins
                .iter()
                .map(|origin| source(&origin.policy, Some(origin.rule)))
                .collect();
        } else if let Reason::Denied(policies) = reason {
            side.isolated_by = policies.iter().map(|policy| source(policy, None)).collect();
            side.nearest_miss = mismatch().map(|(mismatch, at)| ClosestRule {
                source: source(&at.policy, Some(at.rule)),
                message: mismatch.to_string(),
            });
        }
        side
    }

    fn in_mode(self, mode: Mode) -> Self {
        let summary = match mode {
            Mode::Audit if !self.allowed => "its agent only audits; the policies deny it",
            Mode::Off if !self.allowed => "its node's mode is off; the policies deny it",
            _ => return self,
        };
        Self {
            allowed: true,
            reason: mode.name(),
            summary,
            ..self
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |allowed, yes, no| if allowed { paint(GOOD, yes) } else { paint(BAD, no) };
        let denied = if self.partly_allowed {
            "Partly denied"
        } else {
            "Denied"
        };
        writeln!(
            f,
            "{}: {}",
            verdict(self.allowed, "Allowed", denied),
            plain(&self.heading)
        )?;
        if self.partly_allowed {
            writeln!(f, "Some pods or address families are allowed. This one is not.")?;
        }
        for step in &self.translations {
            writeln!(f, "{}", plain(step))?;
        }
        for (heading, peer, side) in [
            ("Egress from", &self.from, &self.egress),
            ("Ingress to", &self.to, &self.ingress),
        ] {
            writeln!(
                f,
                "\n{heading} {}: {}, as {}",
                plain(peer),
                verdict(side.allowed, "allowed", "denied"),
                side.summary
            )?;
            for source in &side.allowed_by {
                writeln!(f, "  allowed by    {source}")?;
            }
            for source in &side.isolated_by {
                writeln!(f, "  isolated by   {source}")?;
            }
            if let Some(ClosestRule { source, message }) = &side.nearest_miss {
                writeln!(f, "  nearest miss  {source}\n                {}", plain(message))?;
            }
        }
        if self.may_be_cache {
            writeln!(
                f,
                "\nIt is allowed if {0} is a Linux node's DNS cache; if so, pass --node-local-dns {0}.",
                self.to
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for PolicyRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&plain(&self.policy))?;
        if let Some(rule) = &self.rule {
            write!(f, " {rule}")?;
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
