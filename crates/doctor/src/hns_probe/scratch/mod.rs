//! The scratch endpoint, from its creation to its removal.
//!
//! It is never attached. The agent lists only attached endpoints, and so does not see it.

mod cleanup;
mod client;
mod config;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::{HcnError, Lifecycle, ObjectKind};
use fairlead_hns::json;
use serde_json::Value;
use uuid::Uuid;

pub(super) use self::client::Client;
use self::client::{POLL_INTERVAL, guid, parse, schema};
use self::config::Network;
pub(super) use self::config::ScratchConfig;
use super::ProbeError;

/// The scratch endpoint has this name, and so does a network that is created for it.
pub const NAME: &str = fairlead_hns::endpoint::PROBE_ENDPOINT_NAME;
const PRIVATE: &str = "Private";

pub(super) struct Session {
    client: Client,
}

/// This handle is the only way to write. Its GUID comes from the call that created it, and from nowhere else.
pub(super) struct Scratch<'a> {
    client: &'a Client,
    id: Uuid,
    network: Uuid,
}

#[derive(Default)]
struct Created {
    objects: Vec<(ObjectKind, Uuid)>,
    /// Each creation holds a clone until HNS answers it.
    in_flight: Arc<()>,
}

impl Session {
    pub fn new(hcn: Arc<dyn Lifecycle>, timeout: Duration, interrupted: &'static AtomicBool) -> Self {
        Self {
            client: Client::new(hcn, timeout, interrupted),
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn remove_leftovers(&self) -> Result<usize, ProbeError> {
        cleanup::delete_all(&self.client)
    }

    /// Returns how the work ended, and how the removal did, which follows whatever happens.
    pub fn with_scratch(
        &self,
        config: &ScratchConfig,
        work: impl FnOnce(&Scratch) -> Result<(), ProbeError>,
    ) -> (Result<(), ProbeError>, Result<(), ProbeError>) {
        let mut created = Created::default();
        let ran = catch_unwind(AssertUnwindSafe(|| work(&self.set_up(config, &mut created)?)));
        (
            ran.unwrap_or(Err(ProbeError::Panicked)),
            remove(&self.client.for_cleanup(), &created),
        )
    }

    fn set_up(&self, config: &ScratchConfig, created: &mut Created) -> Result<Scratch<'_>, ProbeError> {
        let network = match &config.network {
            Network::Existing(id) => *id,
            Network::New(settings) => self.create(created, None, settings)?.0,
        };
        let mut create = |with_nat| {
            self.create(
                created,
                Some(network),
                &config.endpoint_settings(network, with_nat),
            )
        };
        let (id, reply) = match create(true) {
            // Not every type of network takes the policy.
            Err(ProbeError::Failed(..)) => create(false)?,
            result => result?,
        };
        let is_as_asked = Endpoint::parse(&reply).identity.addresses == [IpAddr::V4(config.address.addr())];
        if matches!(config.network, Network::Existing(_)) && !is_as_asked {
            return Err(ProbeError::WrongAddress);
        }
        Ok(Scratch {
            client: &self.client,
            id,
            network,
        })
    }

    /// Creates an endpoint `on` a network or, with `None`, a network.
    fn create(
        &self,
        created: &mut Created,
        on: Option<Uuid>,
        settings: &Value,
    ) -> Result<(Uuid, Value), ProbeError> {
        let (kind, what) = match on {
            Some(_) => (ObjectKind::Endpoint, "create the scratch endpoint"),
            None => (ObjectKind::Network, "create the scratch network"),
        };
        let settings = settings.to_string();
        let query = schema().to_string();
        let in_flight = created.in_flight.clone();
        let (id, reply) = self.client.call(what, move |hcn| {
            let _in_flight = in_flight;
            let reply = parse(&match on {
                Some(network) => hcn.create_endpoint(network, &settings, &query)?,
                None => hcn.create_network(&settings, &query)?,
            })?;
            if !cleanup::is_scratch(&reply) {
                return Err(HcnError::unreadable_reply("it describes another object"));
            }
            Ok((guid(json::get(&reply, "ID"))?, reply))
        })?;
        created.objects.push((kind, id));
        Ok((id, reply))
    }
}

fn remove(client: &Client, created: &Created) -> Result<(), ProbeError> {
    let start = Instant::now();
    let is_creating = || Arc::strong_count(&created.in_flight) > 1;
    while is_creating() && start.elapsed() < client.timeout {
        thread::sleep(POLL_INTERVAL);
    }
    let may_yet_appear = is_creating();
    // Deleting by GUID works even if reading does not. The search by name then confirms it.
    for (kind, id) in created.objects.iter().rev() {
        _ = cleanup::delete(client, *kind, *id);
    }
    cleanup::delete_all(client)?;
    if may_yet_appear {
        return Err(ProbeError::CreationPending);
    }
    Ok(())
}

impl Scratch<'_> {
    pub fn id(&self) -> Uuid {
        self.id
    }

    pub fn network(&self) -> Uuid {
        self.network
    }

    pub fn read(&self) -> Result<Value, ProbeError> {
        let reply = self.client.read(ObjectKind::Endpoint, self.id)?;
        reply.ok_or(ProbeError::EndpointGone)
    }

    pub fn modify(&self, request: String) -> Result<(), ProbeError> {
        let id = self.id;
        self.client.call("write to the scratch endpoint", move |hcn| {
            hcn.modify(ObjectKind::Endpoint, id, &request)
        })
    }
}
