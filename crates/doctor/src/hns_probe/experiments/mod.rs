//! Writes to the scratch endpoint, each followed by a read. What the agent would write is spelled, and
//! read back, by the agent's own code.

mod payloads;
mod updates;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Stop;
use super::questions::Question;
use super::report::{Evidence, Observation};
use super::scratch::Scratch;
use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::{ErrorKind, HcnError};

/// Of a reply, in the evidence.
const MAX_QUOTED: usize = 400;

struct Bench<'a> {
    scratch: &'a Scratch<'a>,
    evidence: &'a mut Evidence,
    /// The policies that are no ACLs, as first read. Every write resends them, as the agent's do.
    other_policies: Vec<Value>,
}

struct Outcome {
    result: Result<(), HcnError>,
    took: Duration,
    after: Endpoint,
}

pub(super) fn run(scratch: &Scratch, timeout: Duration, evidence: &mut Evidence) -> Result<(), Stop> {
    let other_policies = Endpoint::parse(&scratch.read()?).other_policies;
    let mut bench = Bench {
        scratch,
        evidence,
        other_policies,
    };
    updates::control(&mut bench)?;
    updates::replacement(&mut bench)?;
    updates::resending(&mut bench)?;
    updates::rejection(&mut bench)?;
    payloads::spelling(&mut bench)?;
    payloads::features(&mut bench)?;
    payloads::defaults(&mut bench)?;
    payloads::curiosities(&mut bench)?;
    // No step of the sizes is over five times the last, so none should come near the timeout.
    payloads::sizes(&mut bench, timeout / 20)?;
    updates::omissions(&mut bench)
}

impl Bench<'_> {
    fn record(&mut self, question: Question, observation: Observation) {
        self.evidence.add(question, observation);
    }

    /// A failure that is not plainly the payload's must come twice to count as a refusal.
    fn send(&self, request: &str) -> Result<Outcome, Stop> {
        let attempt = || {
            let start = Instant::now();
            match self.scratch.modify(request.into()) {
                Err(Stop::Failed(_, error)) => Ok((Err(error), start.elapsed())),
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
    fn judge(&self, request: &str) -> Result<Outcome, Stop> {
        match self.send(request)? {
            Outcome {
                result: Err(error), ..
            } if error.means_going_away() => Err(Stop::Failed("write to the scratch endpoint", error)),
            outcome => Ok(outcome),
        }
    }

    fn request(&self, acls: &[Value]) -> String {
        update(&[&self.other_policies, acls].concat())
    }

    fn write(&self, acls: &[Value]) -> Result<Outcome, Stop> {
        self.judge(&self.request(acls))
    }

    /// Back to the two ACLs of the control, which HNS has been seen to take.
    fn reset(&self) -> Result<Endpoint, Stop> {
        let outcome = self.write(&allow_all())?;
        outcome
            .result
            .map_err(|error| Stop::Failed("reset the scratch endpoint", error))?;
        Ok(outcome.after)
    }
}

fn update(policies: &[Value]) -> String {
    json!({"ResourceType": "Policy", "RequestType": "Update", "Settings": {"Policies": policies}}).to_string()
}

/// An Allow In from a documentation range, with `fields` laid over it.
fn allow(fields: &[(&str, Value)]) -> Value {
    let mut settings = json!({"Action": "Allow", "Direction": "In", "RemoteAddresses": "203.0.113.0/24", "RuleType": "Switch", "Priority": 1000});
    fields
        .iter()
        .for_each(|(key, value)| settings[key] = value.clone());
    json!({"Type": "ACL", "Settings": settings})
}

/// As AKS puts them on every pod, with no `Id` and no `RuleType`.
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
