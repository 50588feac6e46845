//! Writes to the scratch endpoint, each followed by a read. What the agent would write is serialised, and
//! read back, by the agent's own code.

mod payloads;
mod updates;

use std::time::{Duration, Instant};

use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::{ErrorKind, HcnError};
use serde_json::{Value, json};

use super::ProbeError;
use super::questions::Question;
use super::report::{Evidence, Observation};
use super::scratch::Scratch;

/// The evidence quotes at most this many characters of a reply.
const MAX_QUOTED: usize = 400;

struct Experiments<'a> {
    scratch: &'a Scratch<'a>,
    evidence: &'a mut Evidence,
    /// These are the policies other than ACLs, as first read. Every write resends them, as the agent's do.
    other_policies: Vec<Value>,
}

struct Outcome {
    result: Result<(), HcnError>,
    took: Duration,
    after: Endpoint,
}

pub(super) fn run(scratch: &Scratch, timeout: Duration, evidence: &mut Evidence) -> Result<(), ProbeError> {
    let other_policies = Endpoint::parse(&scratch.read()?).other_policies;
    let mut experiments = Experiments {
        scratch,
        evidence,
        other_policies,
    };
    updates::control(&mut experiments)?;
    updates::replacement(&mut experiments)?;
    updates::resending(&mut experiments)?;
    updates::rejection(&mut experiments)?;
    payloads::round_trip(&mut experiments)?;
    payloads::features(&mut experiments)?;
    payloads::defaults(&mut experiments)?;
    payloads::edge_cases(&mut experiments)?;
    // No step of the sizes is over five times the last, so none should come near the timeout.
    payloads::sizes(&mut experiments, timeout / 20)?;
    updates::omissions(&mut experiments)
}

impl Experiments<'_> {
    fn record(&mut self, question: Question, observation: Observation) {
        self.evidence.add(question, observation);
    }

    /// A failure that is not plainly the payload's must come twice to count as a refusal.
    fn send(&self, request: &str) -> Result<Outcome, ProbeError> {
        let attempt = || {
            let start = Instant::now();
            match self.scratch.modify(request.into()) {
                Err(ProbeError::Failed(_, error)) => Ok((Err(error), start.elapsed())),
                result => result.map(|()| (Ok(()), start.elapsed())),
            }
        };
        let (result, took) = match attempt()? {
            (Err(error), _) if error.kind() != ErrorKind::InvalidPayload => attempt()?,
            first => first,
        };
        Ok(Outcome {
            result,
            took,
            after: Endpoint::parse(&self.scratch.read()?),
        })
    }

    /// An HNS that is stopping says nothing about the payload, and so ends the experiments.
    fn send_or_stop(&self, request: &str) -> Result<Outcome, ProbeError> {
        match self.send(request)? {
            Outcome {
                result: Err(error), ..
            } if error.means_going_away() => Err(ProbeError::Failed("write to the scratch endpoint", error)),
            outcome => Ok(outcome),
        }
    }

    fn request(&self, acls: &[Value]) -> String {
        update(&[&self.other_policies, acls].concat())
    }

    fn write(&self, acls: &[Value]) -> Result<Outcome, ProbeError> {
        self.send_or_stop(&self.request(acls))
    }

    /// Restores the two ACLs of the control experiment, which HNS has accepted before.
    fn reset(&self) -> Result<Endpoint, ProbeError> {
        let outcome = self.write(&allow_all())?;
        outcome
            .result
            .map_err(|error| ProbeError::Failed("reset the scratch endpoint", error))?;
        Ok(outcome.after)
    }
}

fn update(policies: &[Value]) -> String {
    json!({"ResourceType": "Policy", "RequestType": "Update", "Settings": {"Policies": policies}}).to_string()
}

/// Returns an inbound Allow from a documentation range, with `fields` overridden.
fn allow(fields: &[(&str, Value)]) -> Value {
    let mut settings = json!({"Action": "Allow", "Direction": "In", "RemoteAddresses": "203.0.113.0/24", "RuleType": "Switch", "Priority": 1000});
    for (key, value) in fields {
        settings[key] = value.clone();
    }
    json!({"Type": "ACL", "Settings": settings})
}

/// AKS puts these two ACLs on every pod, with no `Id` and no `RuleType`.
fn allow_all() -> [Value; 2] {
    ["In", "Out"].map(
        |way| json!({"Type": "ACL", "Settings": {"Action": "Allow", "Direction": way, "Priority": 65500}}),
    )
}

fn quote<'a>(values: impl IntoIterator<Item = &'a Value>) -> String {
    let text = values.into_iter().cloned().collect::<Value>().to_string();
    if text.chars().count() > MAX_QUOTED {
        format!("{text:.MAX_QUOTED$}...")
    } else {
        text
    }
}
