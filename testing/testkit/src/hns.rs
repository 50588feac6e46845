//! A test's side of the stand-in for `computenetwork.dll`. It plays the CNI plugin, injects HNS faults,
//! and evaluates what the agent wrote. All of it is safe to use while the agent runs.

mod nic;
pub mod presets;
mod verdict;
mod vnet;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

pub use computenetwork::call::{Call, Finished, Object, Verb};
pub use computenetwork::faults::{Behaviour, Effect, EmptyUpdate, Fault, Feature, Filters, Quirk};
use computenetwork::journal::Journal;
pub use computenetwork::node::{self, Endpoint, Entry, LoadBalancer, Network, Node, Policy};
pub use computenetwork::{DIR_VARIABLE, error};
pub use nic::Nic;
pub use verdict::{MalformedPacket, Packet, ParsedEndpoint, Verdict, VerdictError, evaluate};
pub use vnet::{AzureVnet, acls_in};

/// The GUID of the network named `azure`, which is there from the start.
pub const AZURE_NETWORK: &str = "06560ccd-89f3-4c69-a1a1-00000000000a";

/// One node's HNS. Clones share it.
#[derive(Clone)]
pub struct Hns {
    dir: PathBuf,
    journal: Arc<Mutex<Journal>>,
}

/// A moment in the history of an [`Hns`].
#[derive(Clone, Copy, Debug)]
pub struct Mark(usize);

impl Mark {
    pub const START: Self = Self(0);
}

impl Hns {
    pub fn new(dir: &Path) -> Self {
        fs::create_dir_all(dir).expect("create the stand-in's directory");
        let journal = Journal::open(dir).expect("open the stand-in's journal");
        let hns = Self {
            dir: dir.to_owned(),
            journal: Arc::new(Mutex::new(journal)),
        };
        hns.put_network(Network {
            id: AZURE_NETWORK.into(),
            name: "azure".into(),
            policies: vec![],
        });
        hns
    }

    /// Returns the directory that the agent must find in [`DIR_VARIABLE`].
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds an ordinary pod's endpoint.
    pub fn attach(&self, addresses: &[&str], policies: Vec<Policy>) -> Nic {
        self.add(pod_endpoint(addresses, policies))
    }

    pub fn add(&self, endpoint: Endpoint) -> Nic {
        let nic = Nic::new(self, &endpoint.id);
        self.add_all([endpoint]);
        nic
    }

    pub fn add_all(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.append(endpoints.into_iter().map(Entry::Endpoint).collect());
    }

    pub fn put_network(&self, network: Network) {
        self.append(vec![Entry::Network(network)]);
    }

    pub fn network(&self, id: &str) -> Network {
        self.inspect(|node, _| node.networks[id].clone())
    }

    /// Makes the load balancers that kube-proxy would, with or without `--enable-dsr`.
    pub fn run_kube_proxy(&self, enable_dsr: bool) {
        let balancer = |frontend: Option<&str>, external, direct_server_return| LoadBalancer {
            id: new_guid(),
            frontend: frontend.map(|address| address.parse().expect("an IP address")),
            direct_server_return,
            external,
        };
        self.append(vec![Entry::LoadBalancers(vec![
            // A health check, a NodePort and two external addresses, none of which depend on the option.
            balancer(Some("203.0.113.80"), false, false),
            balancer(None, true, true),
            balancer(Some("203.0.113.80"), true, true),
            balancer(Some("203.0.113.81"), true, false),
            balancer(Some("198.19.0.1"), false, enable_dsr),
        ])]);
    }

    pub fn set_behaviour(&self, behaviour: Behaviour) {
        self.append(vec![Entry::Behaviour(behaviour)]);
    }

    /// Replaces all faults.
    pub fn set_faults(&self, faults: impl Into<Vec<Fault>>) {
        self.append(vec![Entry::Faults(faults.into())]);
    }

    pub fn mark(&self) -> Mark {
        self.inspect(|_, history| Mark(history.len()))
    }

    /// Returns the calls that have finished since `mark` and pass `wanted`, oldest first.
    pub fn calls_since(&self, mark: Mark, wanted: impl Fn(&Finished) -> bool) -> Vec<Finished> {
        self.inspect(|_, history| {
            let calls = history[mark.0..].iter().filter_map(|entry| match entry {
                Entry::Finished(finished) if wanted(finished) => Some(finished.clone()),
                _ => None,
            });
            calls.collect()
        })
    }

    /// Shows the node as it is, and every entry so far. The agent's calls wait meanwhile.
    pub fn inspect<T>(&self, look: impl FnOnce(&Node, &[Entry]) -> T) -> T {
        self.transact(|node, history| (look(node, history), vec![]))
    }

    fn append(&self, entries: Vec<Entry>) {
        self.transact(|_, _| ((), entries));
    }

    fn transact<T>(&self, step: impl FnOnce(&Node, &[Entry]) -> (T, Vec<Entry>)) -> T {
        let mut journal = self.journal.lock().unwrap_or_else(PoisonError::into_inner);
        journal
            .transact(step)
            .expect("read and write the stand-in's journal")
    }
}

/// Returns an endpoint as Azure CNI leaves it, in a sandbox of its own.
pub fn pod_endpoint(addresses: &[&str], policies: Vec<Policy>) -> Endpoint {
    let sandbox = new_guid();
    Endpoint {
        id: new_guid(),
        name: format!("{}-eth0", &sandbox[..8]),
        network: AZURE_NETWORK.into(),
        namespace: Some(sandbox),
        state: node::ATTACHED_SHARING,
        remote: false,
        addresses: addresses
            .iter()
            .map(|address| address.parse().expect("an IP address"))
            .collect(),
        policies,
    }
}

/// No two bytes of the fixed part are alike, so a GUID that is packed in the wrong order is not found.
pub fn new_guid() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!(
        "{:08x}-bdef-49f5-88b0-c9d484ee6716",
        NEXT.fetch_add(1, Ordering::Relaxed)
    )
}
