//! The addresses of one peer set, and what of them has yet to be published.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_model::plan::MemberChange;

use super::pods::Pods;

/// How many selected pods have an address. When two pods report it, the first to go must not remove it.
#[derive(Debug, Default)]
pub(super) struct AddressRefCounts {
    pub bound: i32,
    pub reported: i32,
    published: bool,
    touched: bool,
}

#[derive(Debug, Default)]
pub(super) struct Members {
    claims: BTreeMap<IpAddr, AddressRefCounts>,
    touched: Vec<IpAddr>,
    /// `None` until the set is first published.
    published_synced: Option<bool>,
}

impl Members {
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    pub fn is_claimed(&self, address: IpAddr) -> bool {
        self.claims.contains_key(&address)
    }

    pub fn is_published(&self) -> bool {
        self.published_synced.is_some()
    }

    pub fn touch(&mut self, address: IpAddr) -> &mut AddressRefCounts {
        let claims = self.claims.entry(address).or_default();
        if !std::mem::replace(&mut claims.touched, true) {
            self.touched.push(address);
        }
        claims
    }

    /// Counts every pod out.
    pub fn reset(&mut self) {
        for address in Vec::from_iter(self.claims.keys().copied()) {
            let claims = self.touch(address);
            claims.bound = 0;
            claims.reported = 0;
        }
    }

    pub fn publish(&mut self, synced: bool, pods: &Pods) -> Option<MemberChange> {
        let mut change = MemberChange {
            synced,
            ..MemberChange::default()
        };
        self.touched.sort_unstable();
        for address in std::mem::take(&mut self.touched) {
            let Some(claims) = self.claims.get_mut(&address) else {
                continue;
            };
            claims.touched = false;
            let member = claims.bound > 0 || (claims.reported > 0 && !pods.is_bound(address));
            match (std::mem::replace(&mut claims.published, member), member) {
                (false, true) => change.added.push(address),
                (true, false) => change.removed.push(address),
                _ => {}
            }
            if claims.bound == 0 && claims.reported == 0 {
                self.claims.remove(&address);
            }
        }
        let synced_changed = self.published_synced.replace(synced) != Some(synced);
        (synced_changed || !change.added.is_empty() || !change.removed.is_empty()).then_some(change)
    }
}
