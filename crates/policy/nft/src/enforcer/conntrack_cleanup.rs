//! Decides what happens to open flows once new rules are in the kernel.
//!
//! Flows outlive a change of policy or labels. Their conntrack entries are deleted when a pod gives up its
//! address, or a new sandbox is given one.
//!
//! An address's flows are revalidated when they may have begun under the wrong rules: an isolated pod's
//! address first becomes known, a peer joins the set of a Deny or a Pass, a peer has left a set while no
//! agent ran, a crash has left the address's owner unknown, or the node loses the address. All flows are
//! revalidated after the table is repaired.
//!
//! A forbidden flow is terminated, and is released again if the rules come to allow it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{NodePlan, PlanUpdate};

use super::Stats;
use crate::Error;
use crate::conntrack::{Conntrack, Flow, FlowTuple};
use crate::pod_network::PodNetwork;
use crate::ruleset::{LEGACY_TERMINATED_MARK, Ruleset};

/// A sweep walks the whole conntrack table, and other nodes' pods come and go all the time.
const LAZY_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel walks its table twice for each address, so one sweep is faster for more than this.
const MAX_SINGLE_DELETES: usize = 4;
/// Terminated flows expire with no notification, so a rule change reloads their list if it is older than this.
const TERMINATED_MAX_AGE: Duration = Duration::from_secs(600);

pub(super) struct ConntrackCleanup {
    conntrack: Conntrack,
    /// Maps local addresses to pods. It is `None` before the first plan, whose pods were all already here.
    owners: Option<BTreeMap<IpAddr, Uid>>,
    /// These come from a saved plan that may be out of date. They show only which pods surely kept their
    /// addresses.
    earlier_owners: Option<BTreeMap<IpAddr, Uid>>,
    /// An entry from an address's former owner would let a stranger past the new owner's rules.
    delete_now: BTreeSet<IpAddr>,
    delete_soon: BTreeSet<IpAddr>,
    /// These are like `delete_now`, and a new sandbox waits for their deletion.
    fresh: BTreeSet<IpAddr>,
    /// These addresses' flows may have begun under another pod's rules, or under none.
    to_revalidate: AddressSet,
    /// The rules were not in force for a while, so any flow may be a forbidden one.
    must_revalidate_all: bool,
    /// The rules have changed, and may now allow a flow that was terminated.
    must_review_terminated: bool,
    /// The kernel cannot list flows by label, so the terminated flows are cached, with the time of their
    /// listing.
    terminated: Option<(Vec<FlowTuple>, Instant)>,
    next_lazy_sweep: Instant,
}

impl ConntrackCleanup {
    /// If `saved` is current, it is the plan under which the present entries were made.
    pub fn open(saved: Option<&NodePlan>, is_current: bool, now: Instant) -> Result<Self, Error> {
        Ok(Self {
            conntrack: Conntrack::open()?,
            // An earlier run may have terminated some. Looking also shows whether the kernel can list flows.
            terminated: None,
            owners: saved.filter(|_| is_current).map(NodePlan::owners),
            earlier_owners: saved.filter(|_| !is_current).map(NodePlan::owners),
            delete_now: BTreeSet::new(),
            delete_soon: BTreeSet::new(),
            fresh: BTreeSet::new(),
            to_revalidate: AddressSet::default(),
            must_revalidate_all: false,
            must_review_terminated: false,
            next_lazy_sweep: now,
        })
    }

    /// Notes the addresses that `update` has reassigned. It is already applied to `plan`.
    pub fn track_owners(&mut self, plan: &NodePlan, update: &PlanUpdate) {
        if !update.endpoints.is_empty() || update.node_addresses.is_some() || self.owners.is_none() {
            let after = plan.owners();
            if let Some(before) = &self.owners {
                let reassigned = before
                    .iter()
                    .filter(|(address, uid)| after.get(address) != Some(uid));
                self.delete_now.extend(reassigned.map(|(address, _)| address));
                let arrived = after.iter().filter(|(address, uid)| {
                    !before.contains_key(address) && plan.endpoints[*uid].profile.is_isolated()
                });
                self.to_revalidate
                    .insert_all(&arrived.map(|(address, _)| *address).collect());
            } else if let Some(earlier) = self.earlier_owners.take() {
                let unsure = after
                    .iter()
                    .filter(|(address, uid)| earlier.get(address) != Some(uid));
                self.to_revalidate
                    .insert_all(&unsure.map(|(address, _)| *address).collect());
            }
            // If a local pod has the address again, its flows are kept.
            self.delete_soon.retain(|address| !after.contains_key(address));
            self.owners = Some(after);
        }
        let is_remote = |address: &&IpAddr| self.owners.as_ref().is_none_or(|all| !all.contains_key(address));
        self.delete_soon.extend(update.departed.iter().filter(is_remote));
        self.review_terminated();
    }

    /// The rules have changed, and may now allow a flow that was terminated.
    pub fn review_terminated(&mut self) {
        self.must_review_terminated |= self
            .terminated
            .as_ref()
            .is_none_or(|(flows, _)| !flows.is_empty());
    }

    pub fn delete(&mut self, addresses: &[IpAddr]) {
        self.fresh.extend(addresses);
    }

    pub fn revalidate(&mut self, addresses: &AddressSet) {
        self.to_revalidate.insert_all(addresses);
    }

    pub fn revalidate_all(&mut self) {
        self.must_revalidate_all = true;
    }

    pub fn due(&self) -> Option<Instant> {
        if self.must_review_terminated || !self.delete_soon.is_empty() || !self.to_revalidate.is_empty() {
            Some(self.next_lazy_sweep)
        } else {
            None
        }
    }

    /// Does what is due. `rules` is called only if a flow must be evaluated. Without it, flows are only deleted.
    pub fn sweep(
        &mut self,
        rules: Option<impl FnOnce() -> Ruleset>,
        pod_network: &mut PodNetwork,
        stats: &mut Stats,
        now: Instant,
    ) -> Result<(), Error> {
        self.delete_fresh();
        if !self.must_revalidate_all && self.delete_now.is_empty() && self.due().is_none_or(|due| now < due) {
            return Ok(());
        }
        let swept = self.sweep_now(rules, pod_network, stats);
        // The interval runs from the sweep's end, so that sweeps of a large table leave time for repairs.
        self.next_lazy_sweep = Instant::now() + LAZY_SWEEP_INTERVAL;
        swept
    }

    /// Has the kernel find and delete new sandboxes' flows, and leaves the rest to the sweep. The kernel's
    /// filter is trusted with IPv4 only.
    fn delete_fresh(&mut self) {
        let fresh = std::mem::take(&mut self.fresh);
        let spares_a_sweep = self.delete_now.is_empty()
            && fresh.len() <= MAX_SINGLE_DELETES
            && fresh.iter().all(IpAddr::is_ipv4);
        for address in fresh {
            match address {
                IpAddr::V4(v4) if spares_a_sweep && self.conntrack.delete_all_of(v4) => {
                    self.to_revalidate.remove(address.into());
                }
                _ => {
                    self.delete_now.insert(address);
                }
            }
        }
    }

    fn sweep_now(
        &mut self,
        rules: Option<impl FnOnce() -> Ruleset>,
        pod_network: &mut PodNetwork,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        if !self.delete_now.is_empty() || !self.delete_soon.is_empty() {
            let is_stale =
                |address| self.delete_now.contains(&address) || self.delete_soon.contains(&address);
            for flow in self.conntrack.flows(None, |flow| {
                is_stale(flow.tuple.client) || is_stale(flow.tuple.server)
            })? {
                self.conntrack.delete(&flow)?;
                stats.flows_deleted += 1;
            }
            for address in self.delete_now.union(&self.delete_soon) {
                self.to_revalidate.remove((*address).into());
            }
            self.delete_now.clear();
            self.delete_soon.clear();
        }
        if let Some(rules) = rules
            && (self.must_revalidate_all || self.must_review_terminated || !self.to_revalidate.is_empty())
        {
            self.evaluate(rules, pod_network, stats)?;
            self.must_revalidate_all = false;
            self.must_review_terminated = false;
            self.to_revalidate = AddressSet::default();
        }
        Ok(())
    }

    /// Terminates forbidden flows and releases allowed ones. A deleted entry would come back, the wrong way
    /// round, with the server's next packet, whereas a label stays.
    fn evaluate(
        &mut self,
        rules: impl FnOnce() -> Ruleset,
        pod_network: &mut PodNetwork,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let rules = LazyCell::new(rules);
        let needs_revalidation = |tuple: &FlowTuple| {
            self.must_revalidate_all
                || self.to_revalidate.contains(tuple.client)
                || self.to_revalidate.contains(tuple.server)
        };
        let mut is_allowed = |tuple: &FlowTuple| {
            rules.allows(tuple)
                || rules.is_from_node(tuple)
                || (rules.allows_to_node(tuple) && pod_network.is_local(tuple.server))
        };
        if let Some((flows, listed_at)) = &self.terminated
            && !self.must_revalidate_all
            && self.to_revalidate.is_empty()
            && listed_at.elapsed() < TERMINATED_MAX_AGE
            && !flows.iter().any(&mut is_allowed)
        {
            return Ok(());
        }
        self.terminated = None;
        let needs_attention = |flow: &Flow| {
            flow.is_terminated
                || flow.mark == LEGACY_TERMINATED_MARK
                || (needs_revalidation(&flow.tuple) && !flow.related && !rules.allows(&flow.tuple))
        };
        let mut terminated = Vec::new();
        for flow in self.conntrack.flows(None, needs_attention)? {
            let has_old_mark = flow.mark == LEGACY_TERMINATED_MARK;
            if is_allowed(&flow.tuple) {
                if flow.is_terminated {
                    self.conntrack.release(&flow)?;
                }
                stats.flows_released += u64::from(flow.is_terminated || has_old_mark);
            } else {
                if !flow.is_terminated {
                    self.conntrack.terminate(&flow)?;
                    stats.flows_terminated += u64::from(!has_old_mark);
                }
                terminated.push(flow.tuple);
            }
            if has_old_mark {
                self.conntrack.clear_mark(&flow)?;
            }
        }
        self.terminated = Some((terminated, Instant::now()));
        Ok(())
    }
}
