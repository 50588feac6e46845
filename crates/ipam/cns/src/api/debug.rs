//! The pool, as CNS's debug client and Azure's log collectors read it.

use std::collections::BTreeMap;

use fairlead_model::lease::{AddressState, AddressStatus, Owner};
use serde_json::{Value, json};

use super::reply::{Rejection, Reply};
use super::{Backend, Options};
use crate::go::{self, Fields, JsonError};

/// Go's zero time. We do not record when an address last changed state.
const NO_TIME: &str = "0001-01-01T00:00:00Z";

pub(super) async fn addresses(
    backend: &impl Backend,
    options: Options,
    body: &[u8],
) -> Result<Reply, Rejection> {
    let filter: Vec<String> = go::parse::<Fields>(body)?
        .take("IPConfigStateFilter")
        .map_err(JsonError::from)?;
    let address_statuses = backend.address_statuses().await;
    let wanted = address_statuses
        .iter()
        .filter(|entry| filter.iter().any(|name| name == state_name(entry.state)));
    Ok(success(
        "IPConfigurationStatus",
        wanted.map(|entry| status(entry, options)).collect(),
    ))
}

pub(super) fn pod_context(address_statuses: &[AddressStatus]) -> Reply {
    success("PodContext", ids_by_owner(address_statuses))
}

pub(super) fn rest_data(address_statuses: &[AddressStatus], options: Options) -> Reply {
    let states: Value = address_statuses
        .iter()
        .map(|entry| (entry.id.as_str(), status(entry, options)))
        .collect();
    let data =
        json!({"PodIPIDByPodInterfaceKey": ids_by_owner(address_statuses), "PodIPConfigState": states});
    success("HTTPRestServiceData", data)
}

fn success(key: &str, value: Value) -> Reply {
    Reply::new(None, |status| json!({key: value, "Response": status}))
}

fn ids_by_owner(address_statuses: &[AddressStatus]) -> Value {
    let mut ids = BTreeMap::<_, Vec<_>>::new();
    for entry in address_statuses {
        if let Some(owner) = &entry.owner {
            ids.entry(owner.sandbox.to_string()).or_default().push(&entry.id);
        }
    }
    json!(ids)
}

/// The client reads these keys in this case only.
fn status(entry: &AddressStatus, options: Options) -> Value {
    json!({
        "state": state_name(entry.state),
        "ID": entry.id,
        "IPAddress": entry.address,
        "NCID": entry.container_id,
        "LastStateTransition": NO_TIME,
        "PodInfo": entry.owner.as_ref().map(|owner| pod_info(owner, options)),
    })
}

fn pod_info(owner: &Owner, options: Options) -> Value {
    let (namespace, name) = crate::namespace_and_name(owner.pod.as_ref());
    json!({
        "podName": name,
        "podNamespace": namespace,
        "PodInfraContainerID": owner.sandbox.container,
        "PodInterfaceID": owner.sandbox.to_string(),
        // Which of the two is the key: 1 for the interface, 2 for the container.
        "Version": if options.manage_endpoint_state { 2 } else { 1 },
        "SecondaryInterfaceSet": false,
    })
}

fn state_name(state: AddressState) -> &'static str {
    match state {
        AddressState::PendingProgramming => "PendingProgramming",
        AddressState::Available => "Available",
        AddressState::Assigned => "Assigned",
        AddressState::PendingRelease => "PendingRelease",
    }
}
