//! Deletes an endpoint that Azure's stateless CNI plugin had to leave behind. No other endpoint of a pod's is
//! ever deleted.

use std::collections::BTreeSet;
use std::net::IpAddr;

use uuid::Uuid;

use crate::addresses::addresses_of;
use crate::endpoint::is_remote;
use crate::hcn::{self, ErrorKind, HcnError, Lifecycle, ObjectKind};
use crate::job;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeleteOutcome {
    Deleted,
    NotFound,
    /// The endpoint was left alone, because nothing shows that it is the sandbox's.
    NotOwned,
}

/// Deletes the endpoint `id` if it has some of the sandbox's `addresses`, and no other. The call blocks.
pub fn delete_orphan(id: &str, addresses: &BTreeSet<IpAddr>) -> Result<DeleteOutcome, HcnError> {
    let Some((hcn, _)) = hcn::host() else {
        return Ok(DeleteOutcome::NotFound);
    };
    let Ok(id) = id.parse() else {
        return Ok(DeleteOutcome::NotOwned);
    };
    delete(&*hcn, id, addresses).or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(DeleteOutcome::NotFound),
        ErrorKind::RemoteEndpoint => Ok(DeleteOutcome::NotOwned),
        ErrorKind::InvalidPayload | ErrorKind::Unavailable | ErrorKind::Other => Err(error),
    })
}

fn delete(hcn: &dyn Lifecycle, id: Uuid, addresses: &BTreeSet<IpAddr>) -> Result<DeleteOutcome, HcnError> {
    let reply = job::read(hcn, ObjectKind::Endpoint, id)?;
    let held = BTreeSet::from_iter(addresses_of(id, &reply)?);
    if is_remote(&reply) || held.is_empty() || !held.is_subset(addresses) {
        return Ok(DeleteOutcome::NotOwned);
    }
    hcn.delete(ObjectKind::Endpoint, id)
        .map(|()| DeleteOutcome::Deleted)
}
