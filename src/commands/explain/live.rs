//! `explain --live`: evaluates the rules that are installed on this node.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, ensure};
use fairlead_model::policy::ByDirection;
use fairlead_model::ports::Protocol;
use fairlead_model::report::InstalledVerdict;
use fairlead_policy_analysis::explain::{InstalledOutcome, Route};
use fairlead_policy_engine::Connection;
use serde::Serialize;

use super::explanation::{describe, port_and_protocol};
use crate::text::{BAD, CAUTION, GOOD, paint, plain};

/// On Linux, the ruleset is read again for each pair of IP addresses.
const MAX_PAIRS: usize = 256;

#[derive(Serialize)]
pub struct LiveExplanation {
    pub allowed: bool,
    #[serde(skip)]
    pub undecided: bool,
    from: String,
    to: String,
    port: String,
    egress: Side,
    ingress: Side,
}

#[derive(Serialize)]
struct Side {
    /// `None` if a rule cannot be evaluated.
    allowed: Option<bool>,
    /// `None` if no rule of this node applies.
    by: Option<String>,
}

type Verdicts = ByDirection<Option<InstalledVerdict>>;

/// Reads the rules from HNS or nftables, and returns what evaluates them.
fn installed_rules() -> anyhow::Result<impl Fn(IpAddr, IpAddr, Protocol, u16) -> anyhow::Result<Verdicts>> {
    let on_windows = fairlead_hns::system()
        .map(|hcn| fairlead_hns::Evaluator::read(&*hcn))
        .transpose()?;
    Ok(move |client, server, protocol, port| match &on_windows {
        Some(evaluator) => Ok(evaluator.connection(client, server, protocol, port)),
        None => Ok(fairlead_nft::evaluate(client, server, protocol, port)?),
    })
}

/// Whether `server` has ingress rules on this node, which no Service's address does.
pub fn is_local_pod(client: IpAddr, server: IpAddr) -> anyhow::Result<bool> {
    let is_same_family = client.is_ipv4() == server.is_ipv4();
    Ok(is_same_family
        && installed_rules()?(client, server, Protocol::Tcp, 1)?
            .ingress
            .is_some())
}

impl LiveExplanation {
    pub fn new(routes: &[Route<'_>]) -> anyhow::Result<Self> {
        ensure!(
            routes.len() <= MAX_PAIRS,
            "--live evaluates up to {MAX_PAIRS} pairs of addresses; name a pod"
        );
        let evaluate = installed_rules()?;
        let flow = |seen: &Connection<'_>| Some((seen.from.address()?, seen.to.address()?, seen.port));
        let mut outcomes = Vec::new();
        for route in routes {
            let Some((leaving, arriving)) = flow(&route.egress).zip(flow(&route.ingress)) else {
                continue;
            };
            let verdicts_on = |(client, server, port)| evaluate(client, server, route.ingress.protocol, port);
            let mut verdicts = verdicts_on(arriving)?;
            if leaving != arriving {
                verdicts.egress = verdicts_on(leaving)?.egress;
            }
            outcomes.push(InstalledOutcome {
                connection: Connection {
                    from: route.egress.from,
                    ..route.ingress
                },
                verdicts,
            });
        }
        let outcome = InstalledOutcome::most_relevant(outcomes)
            .context("--live needs an address at both ends, of one family")?;
        Ok(Self {
            allowed: outcome.is_allowed(),
            undecided: outcome.is_undecided(),
            from: describe(outcome.connection.from),
            to: describe(outcome.connection.to),
            port: port_and_protocol(&outcome.connection),
            egress: outcome.verdicts.egress.into(),
            ingress: outcome.verdicts.ingress.into(),
        })
    }
}

impl From<Option<InstalledVerdict>> for Side {
    fn from(verdict: Option<InstalledVerdict>) -> Self {
        match verdict {
            Some(InstalledVerdict { allowed, by }) => Self {
                allowed,
                by: Some(by),
            },
            None => Self {
                allowed: Some(true),
                by: None,
            },
        }
    }
}

impl fmt::Display for LiveExplanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.allowed {
            true => paint(GOOD, "Allowed"),
            false if self.undecided => paint(CAUTION, "Undecided"),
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
