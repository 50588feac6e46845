//! Finds what the policies of this node's pods say of a captured flow.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_dataplane::{Observation, Outcome};
use fairlead_model::Uid;
use fairlead_model::domain::DomainPattern;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Decision, Endpoint, NodePlan, TierKind};
use fairlead_model::policy::Direction;
use fairlead_model::ports::Ports;
use fairlead_policy_flows::{Cause, FlowPort, SeenAt, Verdict};

use crate::denials;

pub(super) struct Assessment {
    pub verdict: Verdict,
    pub seen_at: SeenAt,
    pub denied_by: Option<Cause>,
    pub exempt: bool,
}

pub(super) struct Evaluator<'a> {
    plan: &'a NodePlan,
    allow_to_node: &'a Ports,
    owners: BTreeMap<IpAddr, Uid>,
}

/// What the policies of one local end say.
struct Side<'a> {
    direction: Direction,
    pod: &'a Endpoint,
    decision: Decision<'a>,
    is_exempt: bool,
}

impl Side<'_> {
    fn denies(&self) -> bool {
        self.decision.is_denied() && !self.is_exempt
    }

    fn cause(&self) -> Cause {
        let cause = denials::cause_of(&self.pod.profile[self.direction], self.decision);
        Cause {
            direction: self.direction,
            tier: cause.tier.map(|tier| tier.name().into()),
            rule: cause
                .rule
                .map(|rule| format!("{}[{}]", self.direction.name(), rule.origin.rule)),
            policies: cause.policies,
        }
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(plan: &'a NodePlan, allow_to_node: &'a Ports) -> Self {
        Self {
            plan,
            allow_to_node,
            owners: plan.owners(),
        }
    }

    /// Where policy is enforced, what the kernel did outranks the plan, which may have changed since.
    pub fn assess(&self, flow: &Observation) -> Assessment {
        let both = [Direction::Egress, Direction::Ingress].map(|direction| self.side(direction, flow));
        let seen_at = match both {
            [Some(_), None] => SeenAt::Source,
            [None, Some(_)] => SeenAt::Destination,
            _ => SeenAt::Both,
        };
        let sides = || both.iter().flatten();
        let in_mode = |mode| sides().filter(move |side| self.plan.mode_of(side.pod) == mode);
        let denier = match flow.outcome {
            Outcome::Denied => (in_mode(Mode::Enforce).find(|side| side.denies()))
                .or_else(|| in_mode(Mode::Enforce).rfind(|side| side.pod.profile[side.direction].can_deny())),
            Outcome::Passed => in_mode(Mode::Audit).find(|side| side.denies()),
            Outcome::Open { .. } => sides().find(|side| side.denies()),
        };
        let verdict = match (flow.outcome, denier) {
            (Outcome::Denied, _) => Verdict::Denied,
            (_, Some(_)) => Verdict::WouldDeny,
            (_, None) => Verdict::Allowed,
        };
        Assessment {
            verdict,
            seen_at,
            denied_by: denier.map(Side::cause),
            exempt: verdict == Verdict::Allowed && sides().any(|side| side.is_exempt),
        }
    }

    fn side(&self, direction: Direction, flow: &Observation) -> Option<Side<'a>> {
        let connection = flow.connection;
        let (own, peer) = match direction {
            Direction::Egress => (connection.source, connection.destination),
            Direction::Ingress => (connection.destination, connection.source),
        };
        let pod = self.plan.endpoints.get(self.owners.get(&own)?)?;
        let filter = &pod.profile[direction];
        let port = FlowPort::new(connection.protocol, connection.port).port();
        let is_learned = |patterns: &BTreeSet<DomainPattern>| {
            flow.outcome == Outcome::Open { was_learned: true }
                || flow
                    .learned_patterns
                    .iter()
                    .any(|pattern| patterns.contains(pattern))
        };
        let decision = self.plan.evaluate_with(filter, peer, port, is_learned);

        let has_port = |ports: &Ports| {
            port.map_or(*ports == Ports::Any, |(protocol, number)| {
                ports.contains(protocol, number)
            })
        };
        let cache = &pod.node_local_dns;
        let is_to_cache = has_port(&cache.ports) && !self.plan.node_addresses.contains(&peer);
        // Only the Admin tier comes before the exemptions, and its Accept of the DNS pods covers the cache.
        let accept = port
            .filter(|_| is_to_cache)
            .and_then(|(protocol, _)| cache.admin_accepts.get(&protocol));
        let is_denied_by_admin = || {
            let tiers = filter.tiers.iter().filter(|tier| tier.kind == TierKind::Admin);
            let mut earlier =
                (tiers.flat_map(|tier| &tier.rules)).take_while(|rule| Some(&rule.origin) != accept);
            earlier.any(|rule| matches!(decision, Decision::Deny(deny) if std::ptr::eq(&**rule, deny)))
        };
        let is_exempt = match direction {
            _ if own == peer => !matches!(decision, Decision::Deny(_)),
            Direction::Ingress => flow.is_from_node,
            Direction::Egress => {
                flow.is_to_node && (has_port(self.allow_to_node) || is_to_cache) && !is_denied_by_admin()
            }
        };
        Some(Side {
            direction,
            pod,
            decision,
            is_exempt,
        })
    }
}
