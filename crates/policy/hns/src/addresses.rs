//! Finds the IP addresses that this node's endpoints have, for IPAM. An address that is missing from the
//! answer may be given to another pod, so any doubt is an error.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use fairlead_model::address::parse_address;
use serde_json::Value;
use uuid::Uuid;

use crate::endpoint::{DESTROYED, is_remote};
use crate::hcn::{ErrorKind, Hcn, HcnError, ObjectKind};
use crate::{job, json};

const MAX_LISTINGS: usize = 4;

/// No known filter separates kube-proxy's remote endpoints from local ones that are not yet attached. A
/// remote endpoint never becomes local, so the process reads each only once.
static REMOTE: Mutex<BTreeSet<Uuid>> = Mutex::new(BTreeSet::new());

/// Returns the addresses of every local endpoint that is not destroyed. The call blocks.
pub fn addresses_in_use(hcn: &dyn Hcn) -> Result<BTreeSet<IpAddr>, HcnError> {
    Ok(local_endpoints(hcn)?.into_values().flatten().collect())
}

/// Returns the same addresses, by endpoint.
pub(crate) fn local_endpoints(hcn: &dyn Hcn) -> Result<BTreeMap<Uuid, Vec<IpAddr>>, HcnError> {
    // The lock is not held during the calls, which can hang.
    let known = || REMOTE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut remote = known().clone();
    let addresses = scan(hcn, &mut remote);
    *known() = remote;
    addresses
}

fn scan(hcn: &dyn Hcn, remote: &mut BTreeSet<Uuid>) -> Result<BTreeMap<Uuid, Vec<IpAddr>>, HcnError> {
    let mut addresses = BTreeMap::new();
    let mut listings = 0;
    loop {
        // The listing has no filter, because an endpoint could change its state between two filtered listings.
        let ids = job::list_all(hcn, ObjectKind::Endpoint)?;
        listings += 1;
        remote.retain(|id| ids.contains(id));
        let unread: Vec<_> = ids
            .difference(remote)
            .filter(|id| !addresses.contains_key(*id))
            .copied()
            .collect();
        let mut not_found = None;
        for id in unread {
            match job::read(hcn, ObjectKind::Endpoint, id) {
                Ok(reply) if is_remote(&reply) => _ = remote.insert(id),
                Ok(reply) => _ = addresses.insert(id, addresses_of(id, &reply)?),
                Err(error) => match error.kind() {
                    ErrorKind::RemoteEndpoint => _ = remote.insert(id),
                    ErrorKind::NotFound => not_found = Some(error),
                    ErrorKind::InvalidPayload | ErrorKind::Unavailable | ErrorKind::Other => {
                        return Err(error);
                    }
                },
            }
        }
        // HNS also says "not found" of endpoints that stay, or that come back under another id.
        match not_found {
            None => return Ok(addresses),
            Some(error) if listings == MAX_LISTINGS => return Err(error),
            Some(_) => {}
        }
    }
}

pub(crate) fn addresses_of(id: Uuid, reply: &Value) -> Result<Vec<IpAddr>, HcnError> {
    if json::number(reply, "State") == Some(DESTROYED) {
        return Ok(Vec::new());
    }
    let unreadable = |cause: String| HcnError::unreadable_reply(format!("endpoint {id}: {cause}"));
    // An empty list may be left out, and one such endpoint must not stop every pod from starting.
    let entries = json::get(reply, "IpConfigurations")
        .as_array()
        .into_iter()
        .flatten();
    let address = |entry| parse_address(json::text(entry, "IpAddress"));
    entries
        .map(|entry| address(entry).map_err(|error| unreadable(error.to_string())))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use serde_json::json;

    use super::*;

    const NOT_FOUND: u32 = 0x803B_0002;

    /// An endpoint's id is its index.
    #[derive(Default)]
    struct Fake {
        endpoints: Vec<Result<Value, u32>>,
        /// These are returned in turn, before the listings of all endpoints.
        listings: Mutex<Vec<String>>,
        reads: AtomicUsize,
    }

    impl Hcn for Fake {
        fn enumerate(&self, _: ObjectKind, _: &str) -> Result<String, HcnError> {
            let mut listings = self.listings.lock().unwrap();
            Ok(if listings.is_empty() {
                listing(0..self.endpoints.len())
            } else {
                listings.remove(0)
            })
        }

        fn query(&self, _: ObjectKind, id: Uuid, _: &str) -> Result<String, HcnError> {
            self.reads.fetch_add(1, Relaxed);
            let endpoint = self.endpoints[usize::try_from(id.as_u128()).unwrap()].clone();
            endpoint.map(|reply| reply.to_string()).map_err(|code| HcnError {
                code,
                message: "no".into(),
            })
        }

        fn modify(&self, _: ObjectKind, _: Uuid, _: &str) -> Result<(), HcnError> {
            panic!("a scan writes nothing")
        }
    }

    fn listing(ids: impl IntoIterator<Item = usize>) -> String {
        Value::from_iter(ids.into_iter().map(|id| Uuid::from_u128(id as u128).to_string())).to_string()
    }

    fn endpoint(state: u8, flags: u8, address: &str) -> Value {
        json!({"State": state, "Flags": flags, "IpConfigurations": [{"IpAddress": address}]})
    }

    fn addresses_found(
        endpoints: &[Result<Value, u32>],
        listings: &[String],
    ) -> Result<Vec<String>, HcnError> {
        let fake = Fake {
            endpoints: endpoints.into(),
            listings: listings.to_vec().into(),
            ..Fake::default()
        };
        Ok(scan(&fake, &mut BTreeSet::new())?
            .values()
            .flatten()
            .map(ToString::to_string)
            .collect())
    }

    #[test]
    fn every_state_but_destroyed_counts_and_remote_endpoints_are_read_once() {
        let local = (0..=7).map(|state| endpoint(state, 0, &format!("198.18.1.{state}")));
        let remote = std::iter::repeat_n(endpoint(1, 1, "198.18.2.1"), 4000);
        let fake = Fake {
            endpoints: local.chain(remote).map(Ok).collect(),
            ..Fake::default()
        };
        let expected = [0, 1, 2, 3, 4, 5, 7].map(|state| IpAddr::from([198, 18, 1, state]));
        for reads in [4008, 8] {
            assert_eq!(addresses_in_use(&fake), Ok(expected.into()));
            assert_eq!(fake.reads.swap(0, Relaxed), reads);
        }
    }

    #[test]
    fn an_endpoint_is_gone_only_once_a_listing_says_so() {
        let endpoints = [Err(NOT_FOUND), Ok(endpoint(3, 0, "198.18.1.6"))];
        assert_eq!(
            addresses_found(&endpoints, &[listing([0]), listing([1])]).unwrap(),
            ["198.18.1.6"]
        );
        assert_eq!(addresses_found(&endpoints, &[]).unwrap_err().code, NOT_FOUND);
    }

    #[test]
    fn doubt_is_an_error() {
        for doubtful in [Err(0x803B_0020), Ok(endpoint(3, 0, "198.18.1"))] {
            assert!(
                addresses_found(&[Ok(endpoint(3, 0, "198.18.1.6")), doubtful.clone()], &[]).is_err(),
                "{doubtful:?}"
            );
        }
        assert!(addresses_found(&[], &[String::new()]).is_err());
        assert_eq!(addresses_found(&[], &[]), Ok(Vec::new()));
        assert_eq!(addresses_found(&[Ok(json!({"State": 3}))], &[]), Ok(Vec::new()));
    }
}
