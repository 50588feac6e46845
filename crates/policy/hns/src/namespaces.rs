//! Finds endpoints through their HCN namespace, which is the pod's sandbox.
//!
//! The usual listing shows only attached endpoints, and a new sandbox's is attached only when a container starts.
//! No filter tells it from kube-proxy's thousands of remote endpoints, but those are in no namespace.

use std::collections::BTreeSet;

use fairlead_model::pod::NewSandbox;
use uuid::Uuid;

use crate::endpoint::{DESTROYED, DETACHED};
use crate::hcn::{Hcn, HcnError, ObjectKind};
use crate::{addresses, job, json};

/// Returns the GUID of every namespace. The call blocks.
pub fn namespaces(hcn: &dyn Hcn) -> Result<BTreeSet<Uuid>, HcnError> {
    job::list_all(hcn, ObjectKind::Namespace)
}

/// Returns a sandbox's endpoints, whatever their state. If its namespace shows none, they are found by address.
pub(crate) fn endpoints_of(hcn: &dyn Hcn, sandbox: &NewSandbox) -> Result<BTreeSet<Uuid>, HcnError> {
    let namespace = sandbox.namespace.as_ref().and_then(|id| id.parse().ok());
    match namespace.map(|namespace| endpoints_in(hcn, namespace)) {
        Some(Ok(ids)) if !ids.is_empty() => return Ok(ids),
        Some(Err(error)) => tracing::warn!(%error, "cannot read a sandbox's HNS namespace"),
        _ => {}
    }
    let mut local = addresses::local_endpoints(hcn)?;
    local.retain(|_, held| held.iter().any(|address| sandbox.addresses.contains(address)));
    Ok(local.into_keys().collect())
}

/// Returns the endpoints of all sandboxes that are neither among `attached` nor on their way out.
pub(crate) fn unattached_endpoints(
    hcn: &dyn Hcn,
    attached: &BTreeSet<Uuid>,
) -> Result<BTreeSet<Uuid>, HcnError> {
    let mut found = BTreeSet::new();
    for namespace in namespaces(hcn)? {
        for id in endpoints_in(hcn, namespace)?.difference(attached) {
            let reply = job::read_if_present(hcn, ObjectKind::Endpoint, *id)?;
            if reply.is_some_and(|reply| !matches!(json::number(&reply, "State"), Some(DETACHED | DESTROYED)))
            {
                found.insert(*id);
            }
        }
    }
    Ok(found)
}

fn endpoints_in(hcn: &dyn Hcn, namespace: Uuid) -> Result<BTreeSet<Uuid>, HcnError> {
    let reply = job::read_if_present(hcn, ObjectKind::Namespace, namespace)?.unwrap_or_default();
    json::list(&reply, "Resources")
        .iter()
        .filter(|resource| json::is(resource, "Type", "Endpoint"))
        .map(|resource| json::text(json::get(resource, "Data"), "Id").parse())
        .collect::<Result<_, _>>()
        .map_err(HcnError::unreadable_reply)
}
