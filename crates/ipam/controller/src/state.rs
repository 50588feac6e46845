//! IPAM's state: the pool, and CNS's endpoint records, which must change in the same step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use fairlead_cns::state::Endpoints;
use fairlead_ipam_pool::{AllocationError, Pool, Scaler};
use fairlead_model::lease::{Lease, Owner, Sandbox};
use fairlead_model::pod::Pod;
use fairlead_model::pool_config::Spec;
use fairlead_sandbox::Sandboxes;

use super::service::Request;

#[derive(Clone)]
pub(super) struct IpamState {
    pub pool: Pool,
    pub sandboxes: Sandboxes,
    /// For each new owner, this is the only request that knows its addresses. It may free them if it fails.
    undoable_requests: BTreeMap<Sandbox, u64>,
    /// This is `Some` while the role maintains `azure-endpoints.json`.
    pub endpoints: Option<Arc<Endpoints>>,
    /// This is true from the take-over until CNS returns.
    pub is_serving: bool,
    pub is_exhausted: bool,
    /// These count how often `is_exhausted` has become false, and true.
    pub exhaustion_changes: [u64; 2],
    /// This is the NodeNetworkConfig spec that Azure should be given.
    pub wanted: Option<Spec>,
    /// This is `None` with manifests, to which nothing can be written.
    pub scaler: Option<Scaler>,
    pub pods: Arc<[Pod]>,
}

impl IpamState {
    pub fn new(pool: Pool, sandboxes: Sandboxes, scales: bool) -> Self {
        let scaler = scales.then(Scaler::default);
        let pods = Arc::default();
        Self {
            pool,
            sandboxes,
            undoable_requests: BTreeMap::new(),
            endpoints: None,
            is_serving: false,
            is_exhausted: false,
            exhaustion_changes: [0; 2],
            wanted: None,
            scaler,
            pods,
        }
    }

    /// Returns whether the state differs in anything that must not be acted on before it is on disk.
    pub fn differs_from(&self, saved: &Self) -> bool {
        self.pool.allocations() != saved.pool.allocations() || self.endpoints != saved.endpoints
    }

    /// Undoes a change that could not be saved. The inputs stay, and so does a hand-back to CNS.
    pub fn roll_back(&mut self, saved: &Self) {
        self.pool.restore(saved.pool.allocations().clone());
        self.endpoints = saved.endpoints.clone();
        self.wanted = None;
        self.undoable_requests = saved.undoable_requests.clone();
        if !(self.is_serving && saved.is_serving) {
            self.endpoints = None;
            self.is_serving = false;
        }
    }

    pub fn set_exhausted(&mut self, is_exhausted: bool) {
        self.exhaustion_changes[usize::from(is_exhausted)] += u64::from(is_exhausted != self.is_exhausted);
        self.is_exhausted = is_exhausted;
    }

    pub fn set_pods(&mut self, pods: Arc<[Pod]>) {
        self.pool.set_pods(pods.iter());
        // The record follows the pods by itself, but this step's write must already have the new labels.
        self.sandboxes.refresh_pods();
        self.pods = pods;
        if !self.is_serving {
            self.drop_outdated_bindings();
        }
    }

    /// `number` identifies the request for [`Self::undo`].
    pub fn request(
        &mut self,
        request: &Request,
        pod: Option<Arc<Pod>>,
        number: u64,
    ) -> Result<Vec<Lease>, AllocationError> {
        let ip_request = &request.ip_request;
        if !self.is_serving {
            return Err(AllocationError::NotReady("the node to be ours"));
        }
        let repeated = self.pool.owner_for(ip_request).map(|owner| owner.sandbox.clone());
        let leases = self.pool.request(ip_request)?;
        match &repeated {
            Some(sandbox) => self.undoable_requests.remove(sandbox),
            None => self.undoable_requests.insert(ip_request.sandbox.clone(), number),
        };
        let is_repeat = repeated.is_some();
        let sandbox = repeated.unwrap_or_else(|| ip_request.sandbox.clone());
        match (&mut self.endpoints, &request.network) {
            (Some(endpoints), None) => Arc::make_mut(endpoints).assign(ip_request, &request.ifname, &leases),
            _ => self.record_endpoints(|owner| owner.sandbox == sandbox),
        }
        self.sandboxes.record_request(
            &sandbox,
            is_repeat,
            pod,
            request.network.clone(),
            request.netns.clone(),
        );
        Ok(leases)
    }

    /// Gives up the addresses of a request that was not answered, unless a repeat has been told of them.
    pub fn undo(&mut self, number: u64) {
        let ended = self
            .pool
            .release_where(|owner| self.undoable_requests.get(&owner.sandbox) == Some(&number));
        self.clean_up(ended);
    }

    pub fn release(&mut self, sandbox: &Sandbox) -> Vec<Owner> {
        let ended = self.pool.release(sandbox);
        // A record can outlive its addresses, or come without any.
        if let Some(endpoints) = self.endpoints.as_mut().filter(|_| ended.is_empty()) {
            Arc::make_mut(endpoints).release(sandbox);
        }
        self.clean_up(ended)
    }

    /// Removes the endpoint records of owners that the pool has released, and returns those owners.
    pub fn clean_up(&mut self, ended: Vec<Owner>) -> Vec<Owner> {
        for owner in &ended {
            self.undoable_requests.remove(&owner.sandbox);
            if let Some(endpoints) = &mut self.endpoints {
                Arc::make_mut(endpoints).release(&owner.sandbox);
            }
        }
        // One record holds all of a sandbox's interfaces, and of two owners only one has a record.
        self.record_endpoints(|owner| {
            ended.iter().any(|gone| {
                gone.sandbox.id() == owner.sandbox.id() || !gone.addresses.is_disjoint(&owner.addresses)
            })
        });
        ended
    }

    /// Returns when to plan again, if nothing else happens.
    pub fn plan(&mut self, now: Instant) -> Option<Instant> {
        let scaler = self.scaler.as_mut().filter(|_| self.is_serving)?;
        self.wanted = scaler.plan(&mut self.pool, self.is_exhausted, now);
        scaler.deadline().filter(|_| self.wanted.is_some())
    }

    /// Tells the record of sandboxes which addresses each owner holds.
    pub fn report_allocations(&self) {
        self.sandboxes.set_allocations(self.pool.allocations().owners());
    }
}
