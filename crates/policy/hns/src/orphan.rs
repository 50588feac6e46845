//! Deleting an endpoint that Azure's stateless plugin had to leave behind. Nothing else of a pod's is
//! ever deleted.

use std::collections::BTreeSet;
use std::net::IpAddr;

use uuid::Uuid;

use crate::census::addresses_of;
use crate::endpoint::is_remote;
use crate::hcn::{self, HcnError, Lifecycle, ObjectKind, Remedy};
use crate::job;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Deleted,
    NotFound,
    /// Nothing shows that it is the sandbox's.
    Spared,
}

/// Deletes the endpoint `id` if it has some of the sandbox's `addresses`, and no other. It blocks.
pub fn delete_orphan(id: &str, addresses: &BTreeSet<IpAddr>) -> Result<Fate, HcnError> {
    let Some((hcn, _)) = hcn::host() else {
        return Ok(Fate::NotFound);
    };
    let Ok(id) = id.parse() else {
        return Ok(Fate::Spared);
    };
    delete(&*hcn, id, addresses).or_else(|error| match error.remedy() {
        Remedy::Forget => Ok(Fate::NotFound),
        Remedy::Skip => Ok(Fate::Spared),
        Remedy::ChangePayload | Remedy::ListAgain | Remedy::Retry => Err(error),
    })
}

fn delete(hcn: &dyn Lifecycle, id: Uuid, addresses: &BTreeSet<IpAddr>) -> Result<Fate, HcnError> {
    let reply = job::read(hcn, ObjectKind::Endpoint, id)?;
    let held = BTreeSet::from_iter(addresses_of(id, &reply)?);
    if is_remote(&reply) || held.is_empty() || !held.is_subset(addresses) {
        return Ok(Fate::Spared);
    }
    hcn.delete(ObjectKind::Endpoint, id).map(|()| Fate::Deleted)
}
