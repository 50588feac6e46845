//! The pool, with what must change in the same step: each owner's pod, and CNS's endpoint records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use fairlead_cni::wire::NetnsFile;
use fairlead_cns::state::Endpoints;
use fairlead_ipam_pool::{AllocationError, Pool, Scaler};
use fairlead_model::lease::{IpRequest, Lease, Owner, Sandbox};
use fairlead_model::pod::{Binding, Pod};
use fairlead_model::pool_config::Spec;

use fairlead_sandbox::pod as sandbox_pod;

#[derive(Clone)]
pub(super) struct Books {
    pub pool: Pool,
    pub notes: BTreeMap<Sandbox, Note>,
    /// For each new owner: the one request that knows of its addresses, and may give them up if it fails.
    sole_requests: BTreeMap<Sandbox, u64>,
    /// While we keep `azure-endpoints.json`.
    pub endpoints: Option<Arc<Endpoints>>,
    /// From the take-over until CNS returns.
    pub is_serving: bool,
    pub is_exhausted: bool,
    /// How often it has become false, and true.
    pub exhaustion_changes: [u64; 2],
    /// What Azure should be asked for.
    pub wanted: Option<Spec>,
    /// `None` with manifests, to which nothing can be written.
    pub scaler: Option<Scaler>,
    pub pods: Arc<[Pod]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Note {
    /// As last seen, if the policy role knows of this owner.
    pub pod: Option<Arc<Pod>>,
    pub plugin: Option<PluginNote>,
}

/// What our own plugin tells, and Azure's do not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PluginNote {
    pub network: String,
    pub netns: Option<NetnsFile>,
}

impl Books {
    pub fn new(pool: Pool, notes: BTreeMap<Sandbox, Note>, scales: bool) -> Self {
        let scaler = scales.then(Scaler::default);
        let pods = Arc::default();
        Self {
            pool,
            notes,
            sole_requests: BTreeMap::new(),
            endpoints: None,
            is_serving: false,
            is_exhausted: false,
            exhaustion_changes: [0; 2],
            wanted: None,
            scaler,
            pods,
        }
    }

    /// Whether it differs in anything that must not be acted on before it is on disk.
    pub fn differs_from(&self, saved: &Self) -> bool {
        self.pool.allocations() != saved.pool.allocations()
            || self.notes != saved.notes
            || self.endpoints != saved.endpoints
    }

    /// What was heard from outside stays, and so does a step back.
    pub fn roll_back(&mut self, saved: &Self) {
        self.pool.restore(saved.pool.allocations().clone());
        (self.notes, self.endpoints, self.wanted) = (saved.notes.clone(), saved.endpoints.clone(), None);
        self.sole_requests = saved.sole_requests.clone();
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
        for known in self.notes.values_mut().filter_map(|note| note.pod.as_mut()) {
            if let Some(newer) = sandbox_pod::refreshed(known, &pods).filter(|newer| *newer != **known) {
                *known = Arc::new(newer);
            }
        }
        self.pods = pods;
        if !self.is_serving {
            self.drop_outdated_bindings();
        }
    }

    /// `ifname` names the interface in a new endpoint record.
    pub fn request(
        &mut self,
        claim: &IpRequest,
        ifname: &str,
        note: Note,
        number: u64,
    ) -> Result<Vec<Lease>, AllocationError> {
        if !self.is_serving {
            return Err(AllocationError::NotReady("the node to be ours"));
        }
        let repeated = self.pool.owner_for(claim).map(|owner| owner.sandbox.clone());
        let leases = self.pool.request(claim)?;
        match &repeated {
            Some(sandbox) => self.sole_requests.remove(sandbox),
            None => self.sole_requests.insert(claim.sandbox.clone(), number),
        };
        let sandbox = repeated.unwrap_or_else(|| claim.sandbox.clone());
        match (&mut self.endpoints, &note.plugin) {
            (Some(endpoints), None) => Arc::make_mut(endpoints).assign(claim, ifname, &leases),
            _ => self.record_endpoints(|owner| owner.sandbox == sandbox),
        }
        let known = self.notes.entry(sandbox).or_default();
        *known = Note {
            pod: note.pod.or(known.pod.take()),
            plugin: note.plugin,
        };
        Ok(leases)
    }

    /// Gives up the addresses of a request that was not answered, unless a repeat has been told of them.
    pub fn undo(&mut self, number: u64) {
        let ended = self
            .pool
            .release_where(|owner| self.sole_requests.get(&owner.sandbox) == Some(&number));
        self.close(ended);
    }

    pub fn release(&mut self, sandbox: &Sandbox) -> Vec<Owner> {
        let ended = self.pool.release(sandbox);
        // A record can outlive its addresses, or come without any.
        if let Some(endpoints) = self.endpoints.as_mut().filter(|_| ended.is_empty()) {
            Arc::make_mut(endpoints).release(sandbox);
        }
        self.close(ended)
    }

    pub fn release_where(&mut self, is_over: impl Fn(&Owner, &Note) -> bool) -> Vec<Owner> {
        let (notes, none) = (&self.notes, Note::default());
        let ended = self
            .pool
            .release_where(|owner| is_over(owner, notes.get(&owner.sandbox).unwrap_or(&none)));
        self.close(ended)
    }

    /// Forgets the rest of owners that the pool has ended.
    pub fn close(&mut self, ended: Vec<Owner>) -> Vec<Owner> {
        for owner in &ended {
            self.notes.remove(&owner.sandbox);
            self.sole_requests.remove(&owner.sandbox);
            self.endpoints
                .iter_mut()
                .for_each(|endpoints| _ = Arc::make_mut(endpoints).release(&owner.sandbox));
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

    pub fn bindings(&self) -> Vec<Binding> {
        let binding = |owner: &Owner| {
            let Sandbox { container, interface } = &owner.sandbox;
            Some(Binding {
                sandbox: format!("lease {container} {interface}").into(),
                pod: Pod::clone(self.notes.get(&owner.sandbox)?.pod.as_ref()?),
                addresses: owner.addresses.iter().copied().collect(),
            })
        };
        self.pool.allocations().owners().filter_map(binding).collect()
    }
}
