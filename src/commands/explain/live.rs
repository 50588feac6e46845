//! `explain --live`: the verdict of the rules that this node really holds.

use std::fmt;

use anyhow::{Context, ensure};
use fairlead_model::policy::ByDirection;
use fairlead_model::report::InstalledVerdict;
use fairlead_policy_engine::Connection;
use serde::Serialize;

use super::answer::{describe, service};
use crate::text::{BAD, CAUTION, GOOD, paint, plain};

/// On Linux, the rules are read again for each.
const MAX_PAIRS: usize = 256;

#[derive(Serialize)]
pub struct LiveExplanation {
    pub allowed: bool,
    from: String,
    to: String,
    port: String,
    egress: Side,
    ingress: Side,
}

#[derive(Serialize)]
struct Side {
    /// `None` if it cannot be told.
    allowed: Option<bool>,
    /// `None` if no rule of this node applies.
    by: Option<String>,
}

impl LiveExplanation {
    /// Shows a refused connection if there is one, and else one that a rule decides.
    pub fn new(connections: &[Connection<'_>]) -> anyhow::Result<Self> {
        ensure!(
            connections.len() <= MAX_PAIRS,
            "--live judges up to {MAX_PAIRS} pairs of addresses; name a pod"
        );
        let on_windows = fairlead_hns::system()
            .map(|hcn| fairlead_hns::Evaluator::read(&*hcn))
            .transpose()?;
        let mut answers = Vec::new();
        for connection @ Connection {
            from,
            to,
            protocol,
            port,
        } in connections
        {
            let Some((client, server)) = from.address().zip(to.address()) else {
                continue;
            };
            let ByDirection { ingress, egress } = match &on_windows {
                Some(judge) => judge.connection(client, server, *protocol, *port),
                None => fairlead_nft::evaluate(client, server, *protocol, *port)?,
            };
            let (egress, ingress) = (Side::from(egress), Side::from(ingress));
            let allowed = egress.allowed == Some(true) && ingress.allowed == Some(true);
            answers.push(Self {
                allowed,
                from: describe(*from),
                to: describe(*to),
                port: service(connection),
                egress,
                ingress,
            });
        }
        let most_telling = answers.into_iter().min_by_key(|answer| {
            (
                answer.allowed,
                answer.egress.by.is_none() && answer.ingress.by.is_none(),
            )
        });
        most_telling.context("--live needs an address at both ends, of one family")
    }

    /// Whether a rule that we cannot follow is all that stands in the way.
    pub fn is_undecided(&self) -> bool {
        !self.allowed && self.egress.allowed != Some(false) && self.ingress.allowed != Some(false)
    }
}

impl From<Option<InstalledVerdict>> for Side {
    fn from(held: Option<InstalledVerdict>) -> Self {
        held.map_or(
            Self {
                allowed: Some(true),
                by: None,
            },
            |InstalledVerdict { allowed, by }| Self {
                allowed,
                by: Some(by),
            },
        )
    }
}

impl fmt::Display for LiveExplanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.allowed {
            true => paint(GOOD, "Allowed"),
            false if self.is_undecided() => paint(CAUTION, "Undecided"),
            false => paint(BAD, "Denied"),
        };
        writeln!(
            f,
            "{verdict} on this node: {} to {} on port {}\n",
            plain(&self.from),
            plain(&self.to),
            self.port
        )?;
        for (heading, side) in [("Egress", &self.egress), ("Ingress", &self.ingress)] {
            let Some(by) = side.by.as_ref().map(plain) else {
                writeln!(f, "{heading}: no rule of this node applies")?;
                continue;
            };
            let verdict = side.allowed.map_or("cannot be told, for", |allowed| {
                if allowed { "allowed by" } else { "denied by" }
            });
            writeln!(f, "{heading}: {verdict} {by}")?;
        }
        Ok(())
    }
}
