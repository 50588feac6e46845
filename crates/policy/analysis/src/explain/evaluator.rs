//! Evaluates one end of a connection as its node would, and finds what the deciding tier overrides.

use std::collections::BTreeSet;

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::ClusterTier;
use fairlead_model::mode::Mode;
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::{Cluster, ClusterMatch, Connection, Reason, TrafficPeer};

use super::names::{evaluate_names, exceptions};
use super::unknowns::{denied_address, unknown_labels};
use super::{QueryError, Routes};
use crate::lints::DnsAccess;
use crate::{ClusterView, Enforcement, text};

#[derive(Clone)]
pub struct EndVerdict {
    pub reason: Reason,
    /// The Pass rules on the way to `reason`.
    pub passes: Vec<ClusterMatch>,
    /// What the next tier would have said, if that is the opposite.
    pub overridden: Option<Reason>,
    /// Only `enforce` drops what the policies deny.
    pub mode: Mode,
    /// One sentence for each thing that the verdict depends on besides the rules.
    pub notes: Vec<String>,
}

impl EndVerdict {
    pub fn is_allowed(&self) -> bool {
        self.reason.allows() || self.mode != Mode::Enforce
    }
}

pub(super) struct Evaluator<'a> {
    view: &'a ClusterView<'a>,
    enforcement: &'a Enforcement<'a>,
    routes: &'a Routes<'a>,
    only_namespaced: Cluster<'a>,
    only_baseline: Cluster<'a>,
    on_windows: BTreeSet<&'a ObjectName>,
    /// `None` if the client looks up no name.
    dns: Option<DnsAccess<'a>>,
}

impl<'a> Evaluator<'a> {
    pub fn new(view: &'a ClusterView<'a>, enforcement: &'a Enforcement<'a>, routes: &'a Routes<'a>) -> Self {
        let cluster = &view.cluster;
        let guardrails = cluster.cluster_policies().iter().copied();
        Self {
            view,
            enforcement,
            routes,
            only_namespaced: cluster.clone().with_cluster_policies([]),
            only_baseline: Cluster::new(view.namespaces, [])
                .with_cluster_policies(guardrails.filter(|policy| policy.tier == ClusterTier::Baseline))
                .with_nodes(cluster.nodes().iter().copied()),
            on_windows: windows_pods(view),
            dns: (!routes.domain_names.is_empty()).then(|| DnsAccess::of(view)),
        }
    }

    pub fn verdict(
        &self,
        connection: &Connection<'_>,
        direction: Direction,
    ) -> Result<EndVerdict, QueryError> {
        let (subject, peer) = match direction {
            Direction::Egress => (connection.from, connection.to),
            Direction::Ingress => (connection.to, connection.from),
        };
        let mut verdict = EndVerdict {
            reason: Reason::NotSubject,
            passes: Vec::new(),
            overridden: None,
            mode: Mode::Enforce,
            notes: Vec::new(),
        };
        let Some(pod) = subject.selectable_pod() else {
            return Ok(verdict);
        };
        let decide = |cluster: &Cluster<'_>, names: &[String]| {
            let mut found = evaluate_names(cluster, connection, names, self.routes.is_forwarded);
            let passes = std::mem::take(&mut found.passes[direction]);
            match direction {
                Direction::Egress => (found.egress, passes),
                Direction::Ingress => (found.ingress, passes),
            }
        };
        // The pod's own agent may exempt more ports than all agents do.
        let to_node = (self.enforcement.allow_to_node(pod))
            .filter(|ports| ports.contains(connection.protocol, connection.port));
        let of_agent = to_node.map(|ports| self.view.cluster.clone().allowing_to_node(ports.clone()));
        let mut cluster = of_agent.as_ref().unwrap_or(&self.view.cluster);

        let mut names = &self.routes.domain_names[..];
        let allows = |cluster: &Cluster<'_>, names: &[String]| decide(cluster, names).0.allows();
        if direction == Direction::Egress {
            let needs_name = allows(cluster, names) && !allows(cluster, &[]);
            if self.on_windows.contains(&pod.name) {
                names = &[];
                let note = "A domainNames peer has this name, but on Windows such a peer allows nothing.";
                verdict.notes.extend(needs_name.then(|| note.into()));
            } else if let Some(policy) = self.dns.as_ref().and_then(|dns| dns.denied_by(pod)) {
                names = &[];
                verdict.notes.push(if needs_name {
                    format!("A domainNames peer has this name, but needs a lookup, and {policy} keeps the pod from DNS.")
                } else {
                    format!("{policy} keeps the pod from DNS, so it cannot look the name up.")
                });
            }
        }

        if let TrafficPeer::Pod(server, None) = connection.to
            && direction == Direction::Egress
            && allows(cluster, names)
            && let Some(denied) = denied_address(cluster, connection)
        {
            if denied.is_certain {
                let to = TrafficPeer::Pod(server, Some(denied.address));
                return self.verdict(&Connection { to, ..*connection }, direction);
            }
            verdict.notes.push(format!(
                "A guardrail denies it if {}, which has no address yet, gets one such as {}.",
                server.name, denied.address
            ));
        }

        let namespaced = decide(&self.only_namespaced, &[]).0;
        if let Some(note) = self.left_to_npm(pod, &decide(cluster, names).0, &namespaced) {
            cluster = &self.only_namespaced;
            verdict.notes.push(note.into());
        }
        (verdict.reason, verdict.passes) = decide(cluster, names);
        verdict.mode = self.enforcement.mode_of(pod);
        let next_tier = match &verdict.reason {
            Reason::Cluster(rule) if rule.tier == ClusterTier::Baseline => None,
            Reason::Cluster(_) if namespaced != Reason::NotIsolated => Some(namespaced),
            Reason::Cluster(_) | Reason::Allowed(_) | Reason::Denied(_) => {
                Some(decide(&self.only_baseline, names).0)
            }
            _ => None,
        };
        verdict.overridden = next_tier.filter(|next| {
            matches!(next, Reason::Cluster(_) | Reason::Allowed(_) | Reason::Denied(_))
                && next.allows() != verdict.reason.allows()
        });

        if let Some(host) = self
            .routes
            .external_name
            .filter(|_| verdict.mode == Mode::Enforce)
        {
            let exceptions = exceptions(cluster, connection, host, names)?;
            if !exceptions.is_empty() {
                let opposite = if verdict.reason.allows() {
                    "denied"
                } else {
                    "allowed"
                };
                let addresses = text::addresses(&exceptions);
                verdict
                    .notes
                    .push(format!("It is {opposite} if {host} resolves to {addresses}."));
            }
        }
        verdict
            .notes
            .extend(unknown_labels(self.view, pod, peer.selectable_pod(), direction));
        Ok(verdict)
    }

    /// Says why NetworkPolicy alone decides on a node with Azure NPM, if that changes the verdict.
    fn left_to_npm(&self, pod: &Pod, ours: &Reason, npms: &Reason) -> Option<&'static str> {
        let mode = self.enforcement.mode_beside_npm(pod)?;
        if ours.allows() == npms.allows() {
            None
        } else if ours.allows() {
            Some(
                "A guardrail accepts it, but Azure NPM runs on the pod's node, and drops what NetworkPolicy denies.",
            )
        } else if self.on_windows.contains(&pod.name) {
            Some("A guardrail denies it, but is not enforced: on Windows, the agent stands by for Azure NPM.")
        } else if mode == Mode::Enforce {
            None
        } else {
            Some(
                "A guardrail denies it, but the agent's mode is audit or off, and Azure NPM ignores guardrails.",
            )
        }
    }
}

/// Names also cover the second replica that a query adds to a pod template.
pub(super) fn windows_pods<'a>(view: &ClusterView<'a>) -> BTreeSet<&'a ObjectName> {
    let groups = view.groups.values().filter(|group| group.on_windows);
    groups
        .flat_map(|group| &group.pods)
        .map(|pod| &pod.name)
        .collect()
}
