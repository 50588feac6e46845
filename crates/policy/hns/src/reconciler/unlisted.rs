//! Tracks the endpoints that the usual listing leaves out, because no container has attached them yet.
//!
//! They are found for a CNI ADD, or by a visit to every namespace while an isolated pod has no endpoint.

use std::collections::BTreeSet;
use std::time::Instant;

use uuid::Uuid;

use super::Reconciler;
use super::endpoint_state::{CallError, EndpointState};
use crate::hcn::ErrorKind;

impl Reconciler {
    pub(super) fn track_unlisted<'a>(&mut self, ids: impl IntoIterator<Item = &'a Uuid>, now: Instant) {
        for id in ids.into_iter().filter(|id| !self.skipped.contains(id)) {
            self.unlisted.insert(*id);
            self.unread.retain(|unread| unread != id);
            self.states
                .entry(*id)
                .or_insert_with(|| EndpointState::new(*id, now));
        }
    }

    /// Adds to a listing the endpoints that it misses, for as long as they exist and may be a pod's.
    pub(super) fn with_unlisted(&mut self, listed: &BTreeSet<Uuid>, now: Instant) -> BTreeSet<Uuid> {
        self.unlisted.retain(|id| {
            let Some(state) = self.states.get_mut(id) else {
                return false;
            };
            if listed.contains(id) {
                // HNS may take now what it refused before, so no back-off must delay the write.
                if state.error.is_some() {
                    state.reset(now);
                }
                return false;
            }
            let is_gone =
                matches!(&state.error, Some(CallError::Read(error)) if error.kind() == ErrorKind::NotFound);
            let is_nobodys = state.endpoint.is_some() && state.owners.is_empty();
            self.held.iter().any(|held| held.has(id)) || !(is_gone || is_nobodys)
        });
        listed | &self.unlisted
    }

    /// Returns whether an isolated pod lacks an endpoint, though all are read and no plugin is creating one.
    pub(super) fn misses_an_endpoint(&self) -> bool {
        let is_all_read =
            self.unread.is_empty() && self.states.values().all(|state| state.endpoint.is_some());
        let owners: BTreeSet<_> = self.states.values().flat_map(|state| &state.owners).collect();
        let mut running = self.plan.enforced().filter(|(_, pod)| !pod.addresses.is_empty());
        is_all_read && running.any(|(uid, _)| !owners.contains(uid) && !self.pending.contains(uid))
    }
}
