//! Picks the one connection that `explain` shows, out of all that a query stands for.

use std::collections::BTreeMap;

use fairlead_model::mode::Mode;
use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::report::InstalledVerdict;
use fairlead_policy_engine::{Connection, TrafficPeer, Verdict, evaluate};

use super::{QueryError, Route};
use crate::{ClusterView, Enforcement};

/// What the policies say about a connection, and what the agents make of that.
#[derive(Clone)]
pub struct Outcome<'a> {
    pub route: Route<'a>,
    pub verdict: Verdict,
    /// The mode at each end. Only `enforce` drops what the policies deny.
    pub modes: ByDirection<Mode>,
    /// This connection is denied, but another one of the query is allowed.
    pub partly_allowed: bool,
}

impl<'a> Outcome<'a> {
    /// Prefers a denied connection, then one that only a mode lets pass, and then one between two different pods.
    pub fn of(
        view: &ClusterView<'_>,
        enforcement: &Enforcement<'_>,
        routes: &[Route<'a>],
    ) -> Result<Self, QueryError> {
        let mut clusters = BTreeMap::new();
        let mut outcomes = Vec::new();
        for route in routes {
            let Route { egress, ingress } = route;
            let client = egress.from.selectable_pod();
            let to_node = client.and_then(|pod| enforcement.allow_to_node(pod));
            let of_client = match to_node.filter(|ports| ports.contains(egress.protocol, egress.port)) {
                Some(ports) => &*clusters
                    .entry(ports)
                    .or_insert_with(|| view.cluster.clone().allowing_to_node(ports.clone())),
                None => &view.cluster,
            };
            let mode = |pod: Option<_>| pod.map_or(Mode::Enforce, |pod| enforcement.mode_of(pod));
            let at_client = evaluate(of_client, egress);
            let at_server = evaluate(&view.cluster, ingress);
            outcomes.push(Self {
                route: *route,
                verdict: Verdict {
                    egress: at_client.egress,
                    ingress: at_server.ingress,
                    passes: ByDirection {
                        egress: at_client.passes.egress,
                        ingress: at_server.passes.ingress,
                    },
                },
                modes: ByDirection {
                    egress: mode(client),
                    ingress: mode(ingress.to.selectable_pod()),
                },
                partly_allowed: false,
            });
        }
        let to_others = || {
            outcomes
                .iter()
                .filter(|outcome| !is_to_itself(&outcome.route.ingress))
        };
        let shown = to_others()
            .min_by_key(|outcome| (outcome.is_allowed(), outcome.verdict.allowed()))
            .or(outcomes.first())
            .ok_or(QueryError::NoCommonFamily)?;
        Ok(Self {
            partly_allowed: !shown.is_allowed() && to_others().any(Self::is_allowed),
            ..shown.clone()
        })
    }

    pub fn is_allowed(&self) -> bool {
        Direction::BOTH
            .into_iter()
            .all(|direction| self.passes(direction))
    }

    pub fn passes(&self, direction: Direction) -> bool {
        let reason = match direction {
            Direction::Egress => &self.verdict.egress,
            Direction::Ingress => &self.verdict.ingress,
        };
        reason.allows() || self.modes[direction] != Mode::Enforce
    }
}

fn is_to_itself(connection: &Connection<'_>) -> bool {
    match (connection.from, connection.to) {
        (TrafficPeer::Pod(from, _), TrafficPeer::Pod(to, _)) => from.uid == to.uid,
        _ => false,
    }
}

/// What the rules that are installed on a node say about a connection.
pub struct InstalledOutcome<'a> {
    pub connection: Connection<'a>,
    /// A direction has `None` if no rule of the node applies to it.
    pub verdicts: ByDirection<Option<InstalledVerdict>>,
}

impl InstalledOutcome<'_> {
    /// Prefers a connection that is not allowed, and then one that a rule decides.
    pub fn most_relevant(outcomes: Vec<Self>) -> Option<Self> {
        outcomes
            .into_iter()
            .min_by_key(|outcome| (outcome.is_allowed(), outcome.decisions().next().is_none()))
    }

    pub fn is_allowed(&self) -> bool {
        self.decisions().all(|allowed| allowed == Some(true))
    }

    /// Whether no rule denies the connection, but one rule cannot be evaluated.
    pub fn is_undecided(&self) -> bool {
        !self.is_allowed() && self.decisions().all(|allowed| allowed != Some(false))
    }

    fn decisions(&self) -> impl Iterator<Item = Option<bool>> {
        [&self.verdicts.egress, &self.verdicts.ingress]
            .into_iter()
            .flatten()
            .map(|verdict| verdict.allowed)
    }
}
