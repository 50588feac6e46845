//! The blocking calls to HNS that the reconciler asks for, and their results.

use std::collections::BTreeSet;
use std::time::Instant;

use fairlead_model::pod::NewSandbox;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::endpoint::{Endpoint, LIVE_STATES};
use crate::hcn::{ErrorKind, Hcn, HcnError, ObjectKind};
use crate::load_balancers::DirectServerReturn;
use crate::{json, namespaces};

#[derive(Debug)]
pub enum Job {
    List,
    /// It holds the endpoints that are already known.
    ListUnattached(BTreeSet<Uuid>),
    Find(Vec<NewSandbox>),
    CheckDsr,
    Read(Uuid),
    Write(Uuid, String),
    RemoveNpmSets,
}

#[derive(Debug)]
pub enum JobResult {
    Listed(Result<BTreeSet<Uuid>, HcnError>),
    ListedUnattached(Result<BTreeSet<Uuid>, HcnError>),
    Found(Vec<(NewSandbox, Result<BTreeSet<Uuid>, HcnError>)>),
    CheckedDsr(Result<DirectServerReturn, HcnError>),
    Read(Uuid, Result<Box<Endpoint>, HcnError>),
    Written(Uuid, Result<(), HcnError>),
    /// It holds the number of SetPolicies that were removed.
    RemovedNpmSets(Result<usize, HcnError>),
}

impl Job {
    pub fn run(self, hcn: &dyn Hcn) -> JobResult {
        match self {
            Self::List => JobResult::Listed(live_endpoints(hcn)),
            Self::ListUnattached(known) => {
                JobResult::ListedUnattached(namespaces::unattached_endpoints(hcn, &known))
            }
            Self::Find(sandboxes) => {
                let find = |sandbox| {
                    let found = namespaces::endpoints_of(hcn, &sandbox);
                    (sandbox, found)
                };
                JobResult::Found(sandboxes.into_iter().map(find).collect())
            }
            Self::CheckDsr => JobResult::CheckedDsr(DirectServerReturn::detect(hcn)),
            Self::Read(id) => JobResult::Read(id, read_endpoint(hcn, id)),
            Self::Write(id, request) => {
                JobResult::Written(id, hcn.modify(ObjectKind::Endpoint, id, &request))
            }
            Self::RemoveNpmSets => JobResult::RemovedNpmSets(remove_npm_sets(hcn)),
        }
    }
}

/// Lists the attached endpoints of every network. The filter leaves out kube-proxy's remote endpoints, of
/// which there can be thousands.
pub fn live_endpoints(hcn: &dyn Hcn) -> Result<BTreeSet<Uuid>, HcnError> {
    let mut ids = BTreeSet::new();
    for state in LIVE_STATES {
        let mut query = query();
        query["Filter"] = json!({"State": state}).to_string().into();
        ids.extend(enumerate(hcn, ObjectKind::Endpoint, &query)?);
    }
    Ok(ids)
}

pub fn read_endpoint(hcn: &dyn Hcn, id: Uuid) -> Result<Box<Endpoint>, HcnError> {
    let start = Instant::now();
    let reply = read(hcn, ObjectKind::Endpoint, id)?;
    Ok(Box::new(Endpoint {
        read_took: start.elapsed(),
        ..Endpoint::parse(&reply)
    }))
}

fn remove_npm_sets(hcn: &dyn Hcn) -> Result<usize, HcnError> {
    let mut removed = 0;
    for id in enumerate(hcn, ObjectKind::Network, &query())? {
        let Some(network) = read_if_present(hcn, ObjectKind::Network, id)? else {
            continue;
        };
        let (nested, plain): (Vec<_>, Vec<_>) = json::list(&network, "Policies")
            .iter()
            .filter(|policy| json::is(policy, "Type", "SetPolicy"))
            .filter(|policy| json::text(json::get(policy, "Settings"), "Id").starts_with("azure-npm-"))
            .partition(|policy| json::is(json::get(policy, "Settings"), "PolicyType", "NESTEDIPSET"));
        // HNS keeps a set while a nested one refers to it.
        for sets in [nested, plain].into_iter().filter(|sets| !sets.is_empty()) {
            let request =
                json!({"ResourceType": "Policy", "RequestType": "Remove", "Settings": {"Policies": sets}});
            hcn.modify(ObjectKind::Network, id, &request.to_string())?;
            removed += sets.len();
        }
    }
    Ok(removed)
}

pub fn query() -> Value {
    json!({"SchemaVersion": {"Major": 2, "Minor": 0}})
}

fn enumerate(hcn: &dyn Hcn, kind: ObjectKind, query: &Value) -> Result<Vec<Uuid>, HcnError> {
    let reply = hcn.enumerate(kind, &query.to_string())?;
    if reply.trim().is_empty() {
        return Ok(Vec::new());
    }
    parse_ids(&reply)
}

/// An empty reply is an error here, since callers act on what the list lacks.
pub(crate) fn list_all(hcn: &dyn Hcn, kind: ObjectKind) -> Result<BTreeSet<Uuid>, HcnError> {
    parse_ids(&hcn.enumerate(kind, &query().to_string())?).map(BTreeSet::from_iter)
}

pub fn parse_ids(reply: &str) -> Result<Vec<Uuid>, HcnError> {
    let ids: Option<Vec<String>> = serde_json::from_str(reply).map_err(HcnError::unreadable_reply)?;
    ids.iter()
        .flatten()
        .map(|id| id.parse().map_err(HcnError::unreadable_reply))
        .collect()
}

pub fn read(hcn: &dyn Hcn, kind: ObjectKind, id: Uuid) -> Result<Value, HcnError> {
    let reply = hcn.query(kind, id, &query().to_string())?;
    serde_json::from_str(&reply)
        .map(Value::Object)
        .map_err(HcnError::unreadable_reply)
}

/// An object can be deleted between a listing and its read.
pub(crate) fn read_if_present(hcn: &dyn Hcn, kind: ObjectKind, id: Uuid) -> Result<Option<Value>, HcnError> {
    match read(hcn, kind, id) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
