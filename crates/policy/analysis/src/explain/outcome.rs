//! Picks the one connection that `explain` shows, out of all that a query stands for.

use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::report::InstalledVerdict;
use fairlead_policy_engine::{Connection, TrafficPeer};

use super::evaluator::{EndVerdict, Evaluator};
use super::{QueryError, Route, Routes};
use crate::{ClusterView, Enforcement};

/// What the policies say about a connection, and what the agents make of that.
#[derive(Clone)]
pub struct Outcome<'a> {
    pub route: Route<'a>,
    pub ends: ByDirection<EndVerdict>,
    /// This connection is denied, but another one of the query is allowed.
    pub partly_allowed: bool,
}

impl<'a> Outcome<'a> {
    /// Prefers a denied connection, then one that only a mode lets pass, and then one between two different pods.
    pub fn of(
        view: &ClusterView<'_>,
        enforcement: &Enforcement<'_>,
        routes: &Routes<'a>,
    ) -> Result<Self, QueryError> {
        let evaluator = Evaluator::new(view, enforcement, routes);
        let mut outcomes = Vec::new();
        for route in &routes.all {
            outcomes.push(Self {
                route: *route,
                ends: ByDirection {
                    egress: evaluator.verdict(&route.egress, Direction::Egress)?,
                    ingress: evaluator.verdict(&route.ingress, Direction::Ingress)?,
                },
                partly_allowed: false,
            });
        }
        // A guardrail can keep a pod from reaching itself through a Service.
        let relevant = || {
            let all = outcomes.iter();
            all.filter(|outcome| !is_to_itself(&outcome.route.ingress) || !outcome.policies_allow())
        };
        let shown = relevant()
            .min_by_key(|outcome| (outcome.is_allowed(), outcome.policies_allow()))
            .or(outcomes.first())
            .ok_or(QueryError::NoCommonFamily)?;
        Ok(Self {
            partly_allowed: !shown.is_allowed() && relevant().any(Self::is_allowed),
            ..shown.clone()
        })
    }

    pub fn is_allowed(&self) -> bool {
        self.ends.iter().all(|(_, end)| end.is_allowed())
    }

    fn policies_allow(&self) -> bool {
        self.ends.iter().all(|(_, end)| end.reason.allows())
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
