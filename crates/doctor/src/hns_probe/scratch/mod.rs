//! The scratch endpoint, from its creation to its removal.
//!
//! It is never attached. The agent lists only attached endpoints, and so does not see it.

mod calls;
mod site;
mod sweep;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use uuid::Uuid;

pub(super) use self::calls::Reader;
use self::calls::{POLL, guid, parse, schema};
use self::site::Network;
pub(super) use self::site::Site;
use super::Stop;
use fairlead_hns::endpoint::Endpoint;
use fairlead_hns::hcn::{HcnError, Lifecycle, ObjectKind};
use fairlead_hns::json;

/// Of the endpoint, and of its network if that is made for it.
pub const NAME: &str = fairlead_hns::endpoint::PROBE_ENDPOINT_NAME;
const PRIVATE: &str = "Private";

pub(super) struct Session {
    reader: Reader,
}

/// The only way to write. Its GUID comes from the call that created it, and from nowhere else.
pub(super) struct Scratch<'a> {
    reader: &'a Reader,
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
            reader: Reader::new(hcn, timeout, interrupted),
        }
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn remove_leftovers(&self) -> Result<usize, Stop> {
        sweep::sweep(&self.reader)
    }

    /// Returns how the work ended, and how the removal did, which follows whatever happens.
    pub fn with_scratch(
        &self,
        site: &Site,
        work: impl FnOnce(&Scratch) -> Result<(), Stop>,
    ) -> (Result<(), Stop>, Result<(), Stop>) {
        let mut created = Created::default();
        let ran = catch_unwind(AssertUnwindSafe(|| work(&self.set_up(site, &mut created)?)));
        (
            ran.unwrap_or(Err(Stop::Panicked)),
            remove(&self.reader.for_removal(), &created),
        )
    }

    fn set_up(&self, site: &Site, created: &mut Created) -> Result<Scratch<'_>, Stop> {
        let network = match &site.network {
            Network::Existing(id) => *id,
            Network::New(settings) => self.create(created, None, settings)?.0,
        };
        let mut create =
            |with_nat| self.create(created, Some(network), &site.endpoint_settings(network, with_nat));
        let (id, reply) = match create(true) {
            // Not every type of network takes the policy.
            Err(Stop::Failed(..)) => create(false)?,
            result => result?,
        };
        let is_as_asked = Endpoint::parse(&reply).identity.addresses == [IpAddr::V4(site.address.addr())];
        if matches!(site.network, Network::Existing(_)) && !is_as_asked {
            return Err(Stop::Unfit(
                "HNS did not give the scratch endpoint the address that it asked for".into(),
            ));
        }
        Ok(Scratch {
            reader: &self.reader,
            id,
            network,
        })
    }

    /// An endpoint `on` a network, or else a network.
    fn create(
        &self,
        created: &mut Created,
        on: Option<Uuid>,
        settings: &Value,
    ) -> Result<(Uuid, Value), Stop> {
        let (kind, what) = match on {
            Some(_) => (ObjectKind::Endpoint, "create the scratch endpoint"),
            None => (ObjectKind::Network, "create the scratch network"),
        };
        let (settings, query, in_flight) = (
            settings.to_string(),
            schema().to_string(),
            created.in_flight.clone(),
        );
        let (id, reply) = self.reader.call(what, move |hcn| {
            let _in_flight = in_flight;
            let reply = parse(&match on {
                Some(network) => hcn.create_endpoint(network, &settings, &query)?,
                None => hcn.create_network(&settings, &query)?,
            })?;
            if !sweep::is_scratch(&reply) {
                return Err(HcnError::unreadable_reply("it describes another object"));
            }
            Ok((guid(json::get(&reply, "ID"))?, reply))
        })?;
        created.objects.push((kind, id));
        Ok((id, reply))
    }
}

fn remove(reader: &Reader, created: &Created) -> Result<(), Stop> {
    let (start, is_creating) = (Instant::now(), || Arc::strong_count(&created.in_flight) > 1);
    while is_creating() && start.elapsed() < reader.timeout {
        thread::sleep(POLL);
    }
    let may_yet_appear = is_creating();
    // By GUID first, which works even if reading does not. The sweep tries again, and has the last word.
    for (kind, id) in created.objects.iter().rev() {
        _ = sweep::delete(reader, *kind, *id);
    }
    sweep::sweep(reader)?;
    if may_yet_appear {
        return Err(Stop::Unfit(
            "HNS has not answered a creation, and may still carry it out".into(),
        ));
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

    pub fn read(&self) -> Result<Value, Stop> {
        let reply = self.reader.read(ObjectKind::Endpoint, self.id)?;
        reply.ok_or_else(|| Stop::Unfit("the scratch endpoint has vanished".into()))
    }

    pub fn modify(&self, request: String) -> Result<(), Stop> {
        let id = self.id;
        self.reader.call("write to the scratch endpoint", move |hcn| {
            hcn.modify(ObjectKind::Endpoint, id, &request)
        })
    }
}
