//! Finding scratch objects by their name, and deleting them.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use uuid::Uuid;

use super::calls::{Reader, guid, unless_gone};
use super::{NAME, PRIVATE};
use crate::hns_probe::Stop;
use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::ObjectKind;
use fairlead_hns::json;

const ATTEMPTS: usize = 3;
const PAUSE: Duration = Duration::from_millis(500);

/// Succeeds once a search finds nothing, with the number that it deleted.
pub(super) fn sweep(reader: &Reader) -> Result<usize, Stop> {
    let (mut deleted, mut failure) = (0, None);
    for _ in 0..ATTEMPTS {
        let round = find(reader).and_then(|found| {
            found
                .iter()
                .try_for_each(|(kind, id)| delete(reader, *kind, *id))?;
            Ok(found.len())
        });
        match round {
            Ok(0) => return Ok(deleted),
            Ok(count) => deleted += count,
            Err(stop @ Stop::Failed(..)) => {
                failure = Some(stop);
                thread::sleep(PAUSE);
            }
            Err(stop) => return Err(stop),
        }
    }
    Err(failure.unwrap_or_else(|| Stop::Unfit(format!("HNS still lists {NAME} after deleting it"))))
}

pub(super) fn delete(reader: &Reader, kind: ObjectKind, id: Uuid) -> Result<(), Stop> {
    let what = match kind {
        ObjectKind::Endpoint => "delete the scratch endpoint",
        ObjectKind::Network => "delete the scratch network",
    };
    reader.call(what, move |hcn| unless_gone(hcn.delete(kind, id)).map(drop))
}

/// Endpoints come first. Nothing that a pod uses is returned, whatever its name.
fn find(reader: &Reader) -> Result<Vec<(ObjectKind, Uuid)>, Stop> {
    let mut found = Vec::new();
    for (id, endpoint) in reader.read_all(ObjectKind::Endpoint, Some(json!({"Name": NAME})))? {
        if is_scratch(&endpoint) {
            found.push((ObjectKind::Endpoint, id));
        }
    }
    for (id, network) in reader.read_all(ObjectKind::Network, None)? {
        if json::text(&network, "Name") != NAME {
            continue;
        }
        // A network takes its endpoints with it.
        let endpoints = reader.read_all(
            ObjectKind::Endpoint,
            Some(json!({"VirtualNetwork": id.to_string()})),
        )?;
        let is_a_pods = |(_, endpoint): &(Uuid, Value)| {
            guid(json::get(endpoint, "HostComputeNetwork")) == Ok(id) && has_sandbox(endpoint)
        };
        if !json::is(&network, "Type", PRIVATE) || endpoints.iter().any(is_a_pods) {
            return Err(Stop::Unfit(format!(
                "the network {NAME} is not private, or a container uses it, so it is left alone"
            )));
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
