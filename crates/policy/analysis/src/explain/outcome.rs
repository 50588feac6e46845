//! Picks the one connection that `explain` shows, out of all that a query stands for.

use fairlead_model::policy::ByDirection;
use fairlead_model::report::InstalledVerdict;
use fairlead_policy_engine::{Connection, TrafficPeer, Verdict, evaluate};

use super::QueryError;
use crate::ClusterView;

/// What the policies say about a connection.
pub struct Outcome<'a> {
    pub connection: Connection<'a>,
    pub verdict: Verdict,
    /// This connection is denied, but another one of the query is allowed.
    pub partly_allowed: bool,
}

impl<'a> Outcome<'a> {
    /// Prefers a denied connection, and then one between two different pods.
    pub fn of(view: &ClusterView<'_>, connections: &[Connection<'a>]) -> Result<Self, QueryError> {
        let evaluated: Vec<_> = connections
            .iter()
            .map(|connection| (*connection, evaluate(&view.cluster, connection)))
            .collect();
        let to_others = || {
            evaluated
                .iter()
                .filter(|(connection, _)| !is_to_itself(connection))
        };
        let (connection, verdict) = to_others()
            .min_by_key(|(_, verdict)| verdict.allowed())
            .or(evaluated.first())
            .ok_or(QueryError::NoCommonFamily)?;
        Ok(Self {
            connection: *connection,
            verdict: verdict.clone(),
            partly_allowed: !verdict.allowed() && to_others().any(|(_, verdict)| verdict.allowed()),
        })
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
