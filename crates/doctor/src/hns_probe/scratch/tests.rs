//! What the stand-in DLL cannot bring about: a panic, and a reply about the wrong object.

use std::collections::BTreeMap;
use std::sync::Mutex;

use fairlead_hns::hcn::Hcn;
use serde_json::json;

use super::*;

const POD: Uuid = Uuid::from_u128(100);

/// Keeps each object as it was sent, and ignores filters.
struct Store {
    objects: Mutex<BTreeMap<Uuid, (ObjectKind, Value)>>,
    replies_with_the_pod: bool,
}

impl Store {
    fn with_a_pod(replies_with_the_pod: bool) -> Arc<Self> {
        let pod = (
            ObjectKind::Endpoint,
            json!({"ID": POD.to_string(), "Name": "0a1b2c3d-eth0"}),
        );
        Arc::new(Self {
            objects: Mutex::new([(POD, pod)].into()),
            replies_with_the_pod,
        })
    }

    fn ids(&self) -> Vec<Uuid> {
        self.objects.lock().unwrap().keys().copied().collect()
    }

    fn add(&self, kind: ObjectKind, settings: &str) -> Uuid {
        let id = Uuid::from_u128(self.ids().len() as u128);
        let mut object = parse(settings).unwrap();
        object["ID"] = id.to_string().into();
        self.objects.lock().unwrap().insert(id, (kind, object));
        id
    }

    fn run(self: &Arc<Self>, work: impl FnOnce(&Scratch) -> Result<(), ProbeError>) -> ProbeError {
        static NEVER: AtomicBool = AtomicBool::new(false);
        let session = Session::new(self.clone(), fairlead_testkit::TIMEOUT, &NEVER);
        let (ran, removed) =
            session.with_scratch(&ScratchConfig::choose(session.client(), None).unwrap(), work);
        removed.unwrap();
        assert_eq!(self.ids(), [POD]);
        ran.unwrap_err()
    }
}

impl Hcn for Store {
    fn enumerate(&self, kind: ObjectKind, _: &str) -> Result<String, HcnError> {
        let objects = self.objects.lock().unwrap();
        let of_kind = objects.values().filter(|(other, _)| *other == kind);
        Ok(of_kind
            .map(|(_, object)| object["ID"].clone())
            .collect::<Value>()
            .to_string())
    }

    fn query(&self, _: ObjectKind, id: Uuid, _: &str) -> Result<String, HcnError> {
        Ok(self.objects.lock().unwrap()[&id].1.to_string())
    }

    fn modify(&self, _: ObjectKind, _: Uuid, _: &str) -> Result<(), HcnError> {
        Ok(())
    }
}

impl Lifecycle for Store {
    fn create_network(&self, settings: &str, query: &str) -> Result<String, HcnError> {
        self.query(
            ObjectKind::Network,
            self.add(ObjectKind::Network, settings),
            query,
        )
    }

    fn create_endpoint(&self, _: Uuid, settings: &str, query: &str) -> Result<String, HcnError> {
        let id = self.add(ObjectKind::Endpoint, settings);
        self.query(
            ObjectKind::Endpoint,
            if self.replies_with_the_pod { POD } else { id },
            query,
        )
    }

    fn delete(&self, _: ObjectKind, id: Uuid) -> Result<(), HcnError> {
        self.objects.lock().unwrap().remove(&id);
        Ok(())
    }
}

#[test]
fn a_panic_leaves_nothing_behind() {
    let store = Store::with_a_pod(false);
    let mut held = 0;
    let error = store.run(|_| {
        held = store.ids().len();
        panic!("a fault in an experiment");
    });
    assert!(matches!(error, ProbeError::Panicked), "{error}");
    assert_eq!(held, 3);
}

#[test]
fn a_creation_that_describes_a_pod_gives_no_handle_to_it() {
    let error = Store::with_a_pod(true).run(|_| Ok(()));
    assert!(error.to_string().contains("another object"), "{error}");
}
