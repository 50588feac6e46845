//! Stands in for the API server, where the real one is too slow to fill or to flood.
//!
//! It serves paged lists and watches over plain HTTP on a namespace's loopback, and takes no writes. Unlike
//! the real server, it cuts each page from the current objects, and speaks only HTTP/1.1. That has no pings,
//! so the agent reopens an idle watch from time to time, which it does less often with the real server.

mod http;
mod store;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use fairlead_testkit::{Netns, write_then_rename};
use serde_json::json;

use self::store::Store;
use super::load::Object;

pub struct Generator {
    netns: Netns,
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    store: Mutex<Store>,
    changed: Condvar,
}

impl Shared {
    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().expect("no earlier request has failed")
    }

    fn change(&self, change: impl FnOnce(&mut Store)) {
        change(&mut self.store());
        self.changed.notify_all();
    }
}

impl Generator {
    pub fn start(netns: &Netns, objects: impl Iterator<Item = Object>) -> Self {
        let shared = Arc::<Shared>::default();
        let listener = netns
            .enter(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
            .expect("listen");
        let address = listener.local_addr().expect("a bound address");
        let generator = Self {
            netns: netns.clone(),
            address,
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for connection in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.store().is_closed)
            {
                let shared = shared.clone();
                // An error means that the client has gone.
                thread::spawn(move || _ = http::serve(&connection, &shared));
            }
        });
        write_then_rename(generator.kubeconfig(), kubeconfig_of(&generator.url()));
        generator.fill(objects);
        generator
    }

    /// Sends no watch events, so it must be called before any client connects.
    pub fn fill(&self, objects: impl Iterator<Item = Object>) {
        self.shared.change(|store| {
            for object in objects {
                store.insert(object);
            }
        });
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.netns.dir().join("generator.kubeconfig")
    }

    pub fn put(&self, object: Object) {
        self.shared.change(|store| store.put(object));
    }

    pub fn delete(&self, object: Object) {
        self.shared.change(|store| store.delete(object));
    }

    /// Ends every watch with a 410, so that its client has to list again.
    pub fn expire_watches(&self) {
        self.shared.change(Store::expire);
    }

    /// Counts since the start, or since the watches last expired.
    pub fn pod_pages_served(&self) -> usize {
        self.shared.store().pod_pages_served
    }
}

pub fn kubeconfig_of(server: &str) -> String {
    json!({"apiVersion": "v1", "kind": "Config", "current-context": "bench",
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "clusters": [{"name": "bench", "cluster": {"server": server}}],
        "users": [{"name": "bench", "user": {}}]})
    .to_string()
}

impl Drop for Generator {
    fn drop(&mut self) {
        self.shared.change(Store::close);
        // Wakes the thread that accepts.
        let _ = self.netns.enter(|| TcpStream::connect(self.address));
    }
}
