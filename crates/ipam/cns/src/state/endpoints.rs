//! `azure-endpoints.json`: a record for each sandbox, under its container's ID.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::path::Path;

use fairlead_model::FieldError;
use fairlead_model::lease::{IpRequest, Lease, Owner, Sandbox};
use serde::Serialize;

use super::endpoint::FIRST_INTERFACE;
use super::{Endpoint, StateError, Update, parse, read_if_present};
use crate::files;
use crate::go::{self, Fields, Struct};

/// `azure-vnet` names an endpoint by this much of the container's ID, a dash and the interface.
const SHORT_ID_LEN: usize = 8;

/// Fields that we do not know are kept, for the CNS that wrote them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Endpoints {
    #[serde(rename = "Endpoints")]
    records: BTreeMap<String, Endpoint>,
    #[serde(flatten)]
    unknown: Fields,
}

impl Struct for Endpoints {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        Ok(Self {
            records: fields.take("Endpoints")?,
            unknown: fields,
        })
    }
}

impl Endpoints {
    /// Returns `None` if there is no file.
    pub fn read(path: impl AsRef<Path>) -> Result<Option<Self>, StateError> {
        let path = path.as_ref();
        read_if_present(path)?
            .map(|bytes| parse(path, &bytes))
            .transpose()
    }

    /// Blocks until it is on disk. A failure leaves the old file whole.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), StateError> {
        let path = path.as_ref();
        serde_json::to_vec(self)
            .map_err(io::Error::from)
            .and_then(|bytes| files::replace(path, &bytes))
            .map_err(|error| StateError::Unwritable {
                path: path.into(),
                error,
            })
    }

    /// Returns an owner for each record that holds addresses of the pool. Two may list the same address.
    pub fn owners(&self) -> Vec<Owner> {
        let owner = |(key, record): (&String, &Endpoint)| Owner {
            sandbox: sandbox_of(key),
            pod: record.pod(),
            addresses: record.addresses(),
        };
        self.records
            .iter()
            .map(owner)
            .filter(|owner| !owner.addresses.is_empty())
            .collect()
    }

    /// Makes `leases` the sandbox's addresses. Repeating it changes nothing.
    pub fn assign(&mut self, ip_request: &IpRequest, ifname: &str, leases: &[Lease]) {
        let Some(record) = self.record_of(&ip_request.sandbox) else {
            return;
        };
        record.set_pod_if_unknown(ip_request.pod.as_ref());
        record.remove(|old| leases.iter().all(|lease| lease.address != old));
        let held = record.addresses();
        let mut fresh = BTreeSet::new();
        for Lease { address, container } in leases {
            if !held.contains(address) && fresh.insert(*address) {
                record.add(
                    ifname,
                    go::network(*address, container.subnet_of(*address).address.prefix_len()),
                );
            }
        }
        // The pool had these free, so another record that names one is stale, as after a PATCH that
        // came later than its release. CNS would not start from a file with both.
        let own = self.key_of(&ip_request.sandbox);
        self.records.retain(|key, other| {
            if own.as_ref() == Some(key) || other.addresses().is_disjoint(&fresh) {
                return true;
            }
            other.remove(|address| fresh.contains(&address));
            !other.addresses().is_empty()
        });
    }

    /// Adds what is missing of `owner`, and takes nothing from anyone.
    pub fn ensure(&mut self, owner: &Owner, prefix_len: impl Fn(IpAddr) -> u8) {
        if owner.addresses.is_empty() {
            return;
        }
        let Some(record) = self.record_of(&owner.sandbox) else {
            return;
        };
        record.set_pod_if_unknown(owner.pod.as_ref());
        let ifname = interface_name(&owner.sandbox.interface).unwrap_or(FIRST_INTERFACE);
        for &address in owner.addresses.difference(&record.addresses()) {
            record.add(ifname, go::network(address, prefix_len(address)));
        }
    }

    /// Returns whether there was a record.
    pub fn release(&mut self, sandbox: &Sandbox) -> bool {
        let before = self.records.len();
        self.records.retain(|key, _| !belongs(key, sandbox));
        self.records.len() < before
    }

    /// Finds a record by the container's ID, or else by the short name that old plugins used instead.
    pub fn get(&self, id: &str) -> Option<Endpoint> {
        self.records.get(&self.resolve(id)).cloned()
    }

    /// An unknown `id` gets a record.
    pub fn update(&mut self, id: &str, update: Update) {
        let key = self.resolve(id);
        let mut record = self.records.remove(&key).unwrap_or_default();
        record.apply(
            update,
            &self.records.values().flat_map(Endpoint::addresses).collect(),
        );
        self.records.insert(key, record);
    }

    /// Returns whether there was a record.
    pub fn delete(&mut self, id: &str) -> bool {
        self.records.remove(&self.resolve(id)).is_some()
    }

    fn resolve(&self, id: &str) -> String {
        let short = format!(
            "{}-{FIRST_INTERFACE}",
            id.chars().take(SHORT_ID_LEN).collect::<String>()
        );
        if !self.records.contains_key(id) && self.records.contains_key(&short) {
            short
        } else {
            id.into()
        }
    }

    fn key_of(&self, sandbox: &Sandbox) -> Option<String> {
        let own = preferred_key(sandbox)?;
        let other = || self.records.keys().find(|key| belongs(key, sandbox));
        Some(
            if self.records.contains_key(own) {
                own
            } else {
                other().unwrap_or(own)
            }
            .clone(),
        )
    }

    /// A record under a short name moves to the container's ID, by which alone CNS releases it.
    fn record_of(&mut self, sandbox: &Sandbox) -> Option<&mut Endpoint> {
        let key = self.key_of(sandbox)?;
        let record = self.records.remove(&key).unwrap_or_default();
        let key = if sandbox.container.is_empty() {
            key
        } else {
            sandbox.container.clone()
        };
        Some(self.records.entry(key).or_insert(record))
    }
}

fn preferred_key(sandbox: &Sandbox) -> Option<&String> {
    [&sandbox.container, &sandbox.interface]
        .into_iter()
        .find(|id| !id.is_empty())
}

fn belongs(key: &str, sandbox: &Sandbox) -> bool {
    preferred_key(sandbox).is_some_and(|own| key == own || sandbox_of(key).is(sandbox))
}

fn sandbox_of(key: &str) -> Sandbox {
    match interface_name(key) {
        Some(_) => Sandbox {
            container: String::new(),
            interface: key.into(),
        },
        None => Sandbox {
            container: key.into(),
            interface: String::new(),
        },
    }
}

/// Returns the `eth0` of a short name such as `3f813b02-eth0`.
fn interface_name(id: &str) -> Option<&str> {
    let (container, name) = id.rsplit_once('-')?;
    (container.len() <= SHORT_ID_LEN && name.strip_prefix("eth")?.parse::<u8>().is_ok()).then_some(name)
}
