//! What must happen to open flows once new rules are in the kernel.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_model::Uid;
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::ports::{Ports, Protocol};

use super::Tally;
use crate::Error;
use crate::conntrack::{Conntrack, Ends, Flow};
use crate::datapath::Datapath;
use crate::ruleset::{CUT_MARK, Ruleset};

/// A sweep walks the whole conntrack table, and other nodes' pods come and go all the time.
const LAZY_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel walks its table twice for each, so more are better served by one sweep.
const MAX_SINGLE_DELETES: usize = 4;
/// Terminated flows expire unseen, so they are listed again at a change of rules after this long.
const TERMINATED_MAX_AGE: Duration = Duration::from_secs(600);

pub(super) struct Flows {
    conntrack: Conntrack,
    /// `None` until there is a plan. The first one only tells of pods that were already here.
    owners: Option<BTreeMap<IpAddr, Uid>>,
    /// From a saved plan that may be out of date. It shows only which pods surely kept their addresses.
    earlier_owners: Option<BTreeMap<IpAddr, Uid>>,
    /// An entry from an address's former owner would let a stranger past the new one's rules.
    forget_now: BTreeSet<IpAddr>,
    forget_soon: BTreeSet<IpAddr>,
    /// As `forget_now`, and a new sandbox waits for it.
    fresh: BTreeSet<IpAddr>,
    /// Their flows may have begun under another pod's rules, or under none. Allowed ones carry on.
    doubted: BTreeSet<IpAddr>,
    /// The rules were not in force for a while, so any flow may be a forbidden one.
    judge_all: bool,
    /// The rules have changed, and may now allow a flow that was cut.
    judge_cut: bool,
    /// The terminated flows, and when they were listed. The kernel cannot list flows by label. `None` if unknown.
    terminated: Option<(Vec<Ends>, Instant)>,
    next_lazy_sweep: Instant,
}

impl Flows {
    /// If `saved` is current, it is the plan under which the present entries were made.
    pub fn open(saved: Option<&NodePlan>, is_current: bool, now: Instant) -> Result<Self, Error> {
        Ok(Self {
            conntrack: Conntrack::open()?,
            // An earlier run may have terminated some. Looking also shows whether the kernel can list flows.
            terminated: None,
            owners: saved.filter(|_| is_current).map(NodePlan::owners),
            earlier_owners: saved.filter(|_| !is_current).map(NodePlan::owners),
            forget_now: BTreeSet::new(),
            forget_soon: BTreeSet::new(),
            fresh: BTreeSet::new(),
            doubted: BTreeSet::new(),
            judge_all: false,
            judge_cut: false,
            next_lazy_sweep: now,
        })
    }

    /// `update` is already applied to `plan`.
    pub fn follow(&mut self, plan: &NodePlan, update: &PlanUpdate) {
        if !update.endpoints.is_empty() || update.node_addresses.is_some() || self.owners.is_none() {
            let after = plan.owners();
            if let Some(before) = &self.owners {
                let passed_on = before
                    .iter()
                    .filter(|(address, uid)| after.get(address) != Some(uid));
                self.forget_now.extend(passed_on.map(|(address, _)| address));
                let arrived = after.iter().filter(|(address, uid)| {
                    !before.contains_key(address) && plan.endpoints[*uid].profile.is_isolated()
                });
                self.doubted.extend(arrived.map(|(address, _)| address));
            } else if let Some(earlier) = self.earlier_owners.take() {
                let unsure = after
                    .iter()
                    .filter(|(address, uid)| earlier.get(address) != Some(uid));
                self.doubted.extend(unsure.map(|(address, _)| address));
            }
            // The flows of an address that is a local pod's again are that pod's own.
            self.forget_soon.retain(|address| !after.contains_key(address));
            self.owners = Some(after);
        }
        let is_remote = |address: &&IpAddr| self.owners.as_ref().is_none_or(|all| !all.contains_key(address));
        self.forget_soon.extend(update.departed.iter().filter(is_remote));
        self.review_terminated();
    }

    /// The rules have changed, and may now allow a flow that was terminated.
    pub fn review_terminated(&mut self) {
        self.judge_cut |= self
            .terminated
            .as_ref()
            .is_none_or(|(flows, _)| !flows.is_empty());
    }

    pub fn forget(&mut self, addresses: &[IpAddr]) {
        self.fresh.extend(addresses);
    }

    pub fn doubt(&mut self, addresses: BTreeSet<IpAddr>) {
        self.doubted.extend(addresses);
    }

    pub fn distrust_all(&mut self) {
        self.judge_all = true;
    }

    pub fn due(&self) -> Option<Instant> {
        let has_work = self.judge_cut || !self.forget_soon.is_empty() || !self.doubted.is_empty();
        has_work.then_some(self.next_lazy_sweep)
    }

    /// Does what is due. `rules` is called only if a flow must be judged.
    pub fn sweep(
        &mut self,
        rules: impl FnOnce() -> Ruleset,
        allow_to_node: &Ports,
        datapath: &mut Datapath,
        tally: &mut Tally,
        now: Instant,
    ) -> Result<(), Error> {
        self.forget_fresh();
        if !self.judge_all && self.forget_now.is_empty() && self.due().is_none_or(|due| now < due) {
            return Ok(());
        }
        let swept = self.sweep_now(rules, allow_to_node, datapath, tally);
        // From its end, so that sweeps of a large table leave time for repairs.
        self.next_lazy_sweep = Instant::now() + LAZY_SWEEP_INTERVAL;
        swept
    }

    /// Leaves to the sweep those that the kernel will not look for. Its filter is trusted with IPv4 only.
    fn forget_fresh(&mut self) {
        let fresh = std::mem::take(&mut self.fresh);
        let spares_a_sweep = self.forget_now.is_empty()
            && fresh.len() <= MAX_SINGLE_DELETES
            && fresh.iter().all(IpAddr::is_ipv4);
        for address in fresh {
            match address {
                IpAddr::V4(v4) if spares_a_sweep && self.conntrack.delete_all_of(v4) => {
                    self.doubted.remove(&address)
                }
                _ => self.forget_now.insert(address),
            };
        }
    }

    fn sweep_now(
        &mut self,
        rules: impl FnOnce() -> Ruleset,
        allow_to_node: &Ports,
        datapath: &mut Datapath,
        tally: &mut Tally,
    ) -> Result<(), Error> {
        if !self.forget_now.is_empty() || !self.forget_soon.is_empty() {
            let is_stale =
                |address| self.forget_now.contains(&address) || self.forget_soon.contains(&address);
            for flow in self.conntrack.flows(None, |flow| {
                is_stale(flow.ends.client) || is_stale(flow.ends.server)
            })? {
                self.conntrack.delete(&flow)?;
                tally.flows_deleted += 1;
            }
            self.doubted.retain(|address| !is_stale(*address));
            (self.forget_now, self.forget_soon) = Default::default();
        }
        if self.judge_all || self.judge_cut || !self.doubted.is_empty() {
            self.judge(rules, allow_to_node, datapath, tally)?;
            (self.judge_all, self.judge_cut, self.doubted) = Default::default();
        }
        Ok(())
    }

    /// A deleted entry would come back, the wrong way round, with the server's next packet. A label stays.
    fn judge(
        &mut self,
        rules: impl FnOnce() -> Ruleset,
        to_node: &Ports,
        datapath: &mut Datapath,
        tally: &mut Tally,
    ) -> Result<(), Error> {
        let rules = LazyCell::new(rules);
        let in_doubt = |ends: &Ends| {
            self.judge_all || self.doubted.contains(&ends.client) || self.doubted.contains(&ends.server)
        };
        let mut is_allowed = |ends: &Ends| {
            rules.allows(ends)
                || rules.is_from_node(ends)
                || (is_among(to_node, ends) && datapath.is_local(ends.server))
        };
        if let Some((flows, listed_at)) = &self.terminated
            && !self.judge_all
            && self.doubted.is_empty()
            && listed_at.elapsed() < TERMINATED_MAX_AGE
            && !flows.iter().any(&mut is_allowed)
        {
            return Ok(());
        }
        self.terminated = None;
        let is_suspect = |flow: &Flow| {
            flow.is_terminated
                || flow.mark == CUT_MARK
                || (in_doubt(&flow.ends) && !flow.related && !rules.allows(&flow.ends))
        };
        let mut terminated = Vec::new();
        for flow in self.conntrack.flows(None, is_suspect)? {
            let has_old_mark = flow.mark == CUT_MARK;
            if is_allowed(&flow.ends) {
                if flow.is_terminated {
                    self.conntrack.release(&flow)?;
                }
                tally.flows_released += u64::from(flow.is_terminated || has_old_mark);
            } else {
                if !flow.is_terminated {
                    self.conntrack.terminate(&flow)?;
                    tally.flows_cut += u64::from(!has_old_mark);
                }
                terminated.push(flow.ends);
            }
            if has_old_mark {
                self.conntrack.clear_mark(&flow)?;
            }
        }
        self.terminated = Some((terminated, Instant::now()));
        Ok(())
    }
}

fn is_among(ports: &Ports, ends: &Ends) -> bool {
    let matches =
        |protocol: Protocol| protocol.number() == ends.protocol && ports.contains(protocol, ends.port);
    *ports == Ports::Any || Protocol::ALL.into_iter().any(matches)
}
