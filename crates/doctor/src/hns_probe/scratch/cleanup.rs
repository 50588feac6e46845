//! Finds scratch objects by their name, and deletes them.

use std::thread;
use std::time::Duration;

use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::ObjectKind;
use fairlead_hns::json;
use serde_json::{Value, json};
use uuid::Uuid;

use super::client::{Client, guid, unless_gone};
use super::{NAME, PRIVATE};
use crate::hns_probe::ProbeError;

const ATTEMPTS: usize = 3;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Succeeds once a search finds nothing, with the number that it deleted.
pub(super) fn delete_all(client: &Client) -> Result<usize, ProbeError> {
    let mut deleted = 0;
    let mut failure = None;
    for _ in 0..ATTEMPTS {
        let round = find(client).and_then(|found| {
            for (kind, id) in &found {
                delete(client, *kind, *id)?;
            }
            Ok(found.len())
        });
        match round {
            Ok(0) => return Ok(deleted),
            Ok(count) => deleted += count,
            Err(error @ ProbeError::Failed(..)) => {
                failure = Some(error);
                thread::sleep(RETRY_INTERVAL);
            }
            Err(error) => return Err(error),
        }
    }
    Err(failure.unwrap_or(ProbeError::NotDeleted))
}

pub(super) fn delete(client: &Client, kind: ObjectKind, id: Uuid) -> Result<(), ProbeError> {
    let what = if kind == ObjectKind::Network {
        "delete the scratch network"
    } else {
        "delete the scratch endpoint"
    };
    client.call(what, move |hcn| unless_gone(hcn.delete(kind, id)).map(drop))
}

/// Endpoints come first. Nothing that a pod uses is returned, whatever its name.
fn find(client: &Client) -> Result<Vec<(ObjectKind, Uuid)>, ProbeError> {
    let mut found = Vec::new();
    for (id, endpoint) in client.read_all(ObjectKind::Endpoint, Some(json!({"Name": NAME})))? {
        if is_scratch(&endpoint) {
            found.push((ObjectKind::Endpoint, id));
        }
    }
    for (id, network) in client.read_all(ObjectKind::Network, None)? {
        if json::text(&network, "Name") != NAME {
            continue;
        }
        // A network takes its endpoints with it.
        let endpoints = client.read_all(
            ObjectKind::Endpoint,
            Some(json!({"VirtualNetwork": id.to_string()})),
        )?;
        let belongs_to_pod = |(_, endpoint): &(Uuid, Value)| {
            guid(json::get(endpoint, "HostComputeNetwork")) == Ok(id) && has_sandbox(endpoint)
        };
        if !json::is(&network, "Type", PRIVATE) || endpoints.iter().any(belongs_to_pod) {
            return Err(ProbeError::NetworkInUse);
        }
        found.push((ObjectKind::Network, id));
    }
    Ok(found)
}

pub(super) fn is_scratch(object: &Value) -> bool {
    json::text(object, "Name") == NAME && !has_sandbox(object)
}

fn has_sandbox(endpoint: &Value) -> bool {
    Endpoint::parse(endpoint).identity.sandbox.is_some()
}
