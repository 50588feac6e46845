//! The policy role: changes go through the index to this platform's back end. This loop never
//! waits for the kernel, HNS or the API server.

mod backend;
mod binders;
mod births;
mod denials;
mod handle;
mod handover;
mod hns;
mod nft;
mod overview;
mod peer_watch;
mod reporter;
mod saved;
mod standby;
mod watchdog;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_hns::BornUnprotected;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Ports;
use fairlead_model::report::{PodReport, Trouble};
use fairlead_model::{Change, Delta};
use fairlead_policy::{Index, Pending};
use fairlead_source::cluster::TaintKey;
use fairlead_source::manifests::FirstLoad;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::backend::{BirthRequest, Condition, Confirmation, Link, Order};
pub(crate) use self::binders::Binder;
use self::binders::Binders;
use self::births::Births;
use self::denials::Logged;
use self::handle::BindingList;
pub(crate) use self::handle::PolicyHandle;
use self::handover::Handover;
use self::overview::Basis;
use self::peer_watch::PeerWatch;
use self::reporter::Reporter;
pub(crate) use self::saved::{BEHIND as BEHIND_FILE, FILE as STATE_FILE};
use self::saved::{Saver, Urgency};
pub(crate) use self::standby::Evidence;
use self::watchdog::Watchdog;
use crate::inputs::Inputs;
use crate::status::RoleStatus;
use crate::{RoleContext, beat};

/// So that a flood of changes cannot hold back the plan.
const CHANGES_AT_ONCE: usize = 1024;
/// Serves the timers: the linger, NPM's comings and goings, and the grace before a report.
const TICK: Duration = Duration::from_secs(1);
/// Drawing the status visits every pod, which the back end should not have to compete with.
const STATUS_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct PolicyConfig {
    /// Counted as the node's, beside those that Kubernetes reports.
    pub more_node_addresses: BTreeSet<IpAddr>,
    pub allow_to_node: Ports,
    pub modes: Modes,
    pub peer_coalesce: Duration,
    pub peer_watch_linger: Duration,
    pub resync: Duration,
    /// How long a stopped Azure NPM may take to return. `None` never stands by for it.
    pub npm_grace: Option<Duration>,
    pub remove_taint: Option<TaintKey>,
}

pub(crate) fn spawn(
    config: &PolicyConfig,
    context: RoleContext,
    inputs: &mut Inputs,
    tasks: &mut JoinSet<()>,
) -> PolicyHandle {
    let (saver, saved) = Saver::open(&context, config);
    let first_load =
        if saved.is_some() { FirstLoad::MustBeFaultless } else { FirstLoad::MayHaveFaultyPolicies };
    let inputs = inputs.for_policy(first_load);
    let (modes, modes_for_add) = match &saved {
        None => (config.modes.clone(), config.modes.clone()),
        Some(saved) if saved.is_latest => (saved.plan.modes.clone(), saved.plan.modes.clone()),
        // The stand-by may have ended since, or the label changed. So ADD fails closed until there is a plan.
        Some(saved) => {
            let label = saved.plan.modes.label.filter(|label| *label == Mode::Enforce);
            (Modes { label, ..config.modes.clone() }, Modes::default())
        }
    };
    let saved =
        saved.filter(|saved| saved.is_latest || !saved::may_remove_rules(&saved.plan.modes, cfg!(windows)));
    let stood_by = saved.as_ref().map(|saved| saved.plan.modes.stands_by());
    let (npm_evidence, evidence) = watch::channel(Evidence::default());

    let ((orders, received), (published, condition)) =
        (mpsc::unbounded_channel(), watch::channel(Condition::default()));
    let (born_unprotected, unprotected) = mpsc::unbounded_channel();
    let link = Link { orders: received, condition: published, born_unprotected };
    let logged = Logged::default();
    match fairlead_hns::system() {
        Some(hcn) => {
            tasks.spawn(hns::run(config, hcn, saved.map(|saved| saved.plan), link, &context.metrics))
        }
        None => tasks.spawn(nft::run(config, saved, link, logged.clone(), &context)),
    };

    let (published_modes, watched_modes) = watch::channel(modes_for_add);
    let role = PolicyRole {
        modes: published_modes,
        first_mode: modes.chosen(),
        watchdog: Watchdog::default(),
        index: Index::new(config.more_node_addresses.clone()).with_modes(modes),
        handover: Handover::new(config, stood_by, evidence),
        plan: NodePlan::default(),
        complete_since: None,
        pods_changed_in: 0,
        shown: None,
        show_at: None,
        binders: Binders::default(),
        unconfirmed: Vec::new(),
        orders,
        condition,
        peer_watch: PeerWatch::new(config.peer_watch_linger),
        remote_pods_wanted: inputs.remote_pods_wanted,
        local_pods: watch::Sender::default(),
        in_force: watch::Sender::default(),
        enforcing: watch::Sender::default(),
        standing_by: watch::Sender::new(stood_by == Some(true)),
        reporter: Reporter::new(&context, inputs.cluster.clone(), tasks),
        status: context.status.clone(),
        saver,
    };
    let (bindings, binding_lists) = mpsc::unbounded_channel();
    let (local_pods, in_force) = (role.local_pods.subscribe(), role.in_force.subscribe());
    let (enforcing, standing_by) = (role.enforcing.subscribe(), role.standing_by.subscribe());
    let (births, birth_requests) = mpsc::unbounded_channel();
    tasks.spawn(role.run(inputs.changes, binding_lists, birth_requests, unprotected, logged));
    PolicyHandle {
        local_pods,
        in_force,
        enforcing,
        standing_by,
        npm_evidence,
        cluster: inputs.cluster,
        status: context.status,
        modes: watched_modes,
        bindings,
        births,
    }
}

struct PolicyRole {
    index: Index,
    handover: Handover,
    plan: NodePlan,
    /// The first revision drawn from complete lists, while they stay so.
    complete_since: Option<u64>,
    /// The last revision that changed more than peers.
    pods_changed_in: u64,
    /// What the status was last drawn from.
    shown: Option<Basis>,
    show_at: Option<Instant>,
    binders: Binders,
    /// Held back until there is a plan.
    unconfirmed: Vec<Confirmation>,
    orders: mpsc::UnboundedSender<Vec<Order>>,
    condition: watch::Receiver<Condition>,
    peer_watch: PeerWatch,
    remote_pods_wanted: watch::Sender<bool>,
    local_pods: watch::Sender<Option<Arc<[Pod]>>>,
    in_force: watch::Sender<bool>,
    enforcing: watch::Sender<bool>,
    standing_by: watch::Sender<bool>,
    modes: watch::Sender<Modes>,
    /// The mode to report until there is a plan.
    first_mode: Mode,
    watchdog: Watchdog,
    reporter: Reporter,
    status: RoleStatus,
    saver: Saver,
}

impl PolicyRole {
    async fn run(
        mut self,
        mut changes: mpsc::UnboundedReceiver<Vec<Change>>,
        mut bindings: mpsc::UnboundedReceiver<BindingList>,
        mut birth_requests: mpsc::UnboundedReceiver<BirthRequest>,
        mut unprotected: mpsc::UnboundedReceiver<BornUnprotected>,
        logged: Logged,
    ) {
        let (mut batches, mut denials) = (Vec::new(), denials::listen(logged));
        let mut births = Births::default();
        loop {
            let now = Instant::now();
            self.status.heartbeat();
            self.advance(now);
            self.saver.save_if_due(&self.plan, now);
            self.publish(now);
            for order in births.release(&self.plan, &self.index.pending(), now) {
                _ = self.orders.send(vec![order]);
            }
            let wake = self
                .saver
                .next_write()
                .into_iter()
                .chain(self.show_at)
                .fold(beat::after(now, TICK), Instant::min);
            tokio::select! {
                // Saved bindings must be in before the first plan is drawn.
                biased;
                Some(list) = bindings.recv() => self.bind(list),
                Some(request) = birth_requests.recv() => births.hold(request, Instant::now()),
                Some(pod) = unprotected.recv() => self.reporter.born_unprotected(pod),
                () = self.saver.finished() => {}
                count = changes.recv_many(&mut batches, CHANGES_AT_ONCE) => match count {
                    0 => return,
                    _ => self.absorb(batches.drain(..).flatten()),
                },
                Ok(()) = self.condition.changed() => {}
                Ok(()) = self.handover.evidence.changed() => {}
                Some(denial) = denials.recv() => denials::log(&denial, &self.index, &self.plan),
                () = tokio::time::sleep_until(wake.into()) => {}
            }
        }
    }

    fn bind(&mut self, (list, reply): BindingList) {
        let mut fresh_addresses = Vec::new();
        if let Some((binder, bindings)) = list {
            fresh_addresses = self.binders.replace(binder, bindings);
            let all = self.binders.merged();
            self.saver.bound = all.iter().flat_map(|binding| &binding.addresses).copied().collect();
            self.absorb([Change::Bindings(Delta::Replace(all))]);
        }
        // Another may be waiting for the flows of an abandoned one to be forgotten.
        for abandoned in self.unconfirmed.extract_if(.., |confirmation| confirmation.reply.is_closed()) {
            fresh_addresses.extend(abandoned.fresh_addresses);
        }
        fresh_addresses.sort();
        fresh_addresses.dedup();
        self.unconfirmed.push(Confirmation { fresh_addresses, reply });
    }

    fn absorb(&mut self, changes: impl IntoIterator<Item = Change>) {
        let (mut policies_changed, mut pods_changed) = (false, false);
        for change in changes {
            policies_changed |= matches!(change, Change::Policies(_));
            pods_changed |= matches!(change, Change::LocalPods(_));
            self.index.apply(change);
        }
        if policies_changed {
            self.reporter.policies(self.index.policies());
        }
        if pods_changed {
            self.local_pods.send_replace(self.index.local_pods().map(|pods| pods.cloned().collect()));
        }
    }

    fn advance(&mut self, now: Instant) {
        let npm_isolates = self.condition.borrow().npm_isolates;
        let next = self.handover.flush(&mut self.index, npm_isolates, now).inspect(|next| self.adopt(next));
        if self.plan.revision == 0 {
            return;
        }
        update(&self.standing_by, self.plan.modes.stands_by());
        let is_complete = self.index.pending().is_empty();
        self.complete_since = is_complete.then(|| self.complete_since.unwrap_or(self.plan.revision));
        // Apart, an address that is known to be fresh would first have its flows judged.
        let confirmations = self.unconfirmed.drain(..).map(Order::Confirm).chain(self.watchdog.ping(now));
        let orders: Vec<_> = next.map(Order::Update).into_iter().chain(confirmations).collect();
        if !orders.is_empty() {
            _ = self.orders.send(orders);
        }
    }

    fn adopt(&mut self, update: &PlanUpdate) {
        if update.node_addresses.as_ref().is_some_and(BTreeSet::is_empty) && cfg!(windows) {
            tracing::warn!(
                "the node has no known address, so isolated pods refuse its probes; see --node-ip"
            );
        }
        let only_peers = self.complete_since.is_some() && update.is_only_of_peers();
        let urgency = if only_peers { Urgency::Lazy } else { Urgency::of(update, &self.plan) };
        self.saver.changed(urgency, Instant::now());
        if let Some(modes) = update.modes.as_ref().filter(|modes| modes.chosen() != self.plan.modes.chosen())
        {
            tracing::warn!(
                mode = modes.chosen().name(),
                from_label = modes.label.is_some(),
                "the mode is set"
            );
        }
        self.pods_changed_in = if update.is_only_of_peers() { self.pods_changed_in } else { update.revision };
        update.modes.iter().for_each(|modes| _ = self.modes.send_replace(modes.clone()));
        self.plan.apply(update);
    }

    fn publish(&mut self, now: Instant) {
        let watching = self.peer_watch.update(self.index.wants_remote_pods(), now);
        if update(&self.remote_pods_wanted, watching) {
            tracing::info!(watching, "the need to watch other nodes' pods changed");
        }
        let Condition { revision, waiting_for, mut troubled_pods, .. } = self.dataplane_condition(now);
        let outbid = self
            .index
            .pods_without_their_address()
            .filter(|(_, pod)| pod.profile.is_isolated() && self.plan.mode_of(pod) == Mode::Enforce);
        troubled_pods.extend(outbid.map(|(uid, pod)| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            trouble: Trouble::Unenforced,
            message:
                "another pod has a stronger claim to its address, and that pod's rules apply to it".into(),
        }));
        let mode = if self.plan.revision > 0 { self.plan.modes.chosen() } else { self.first_mode };
        self.reporter.node(&self.plan, mode, &troubled_pods, self.index.sizes(), watching, now);

        let basis = Basis {
            pods_changed_in: self.pods_changed_in,
            is_written: revision >= self.pods_changed_in,
            is_complete: self.complete_since.is_some(),
            is_dataplane_working: waiting_for.is_none(),
            troubled_pods,
        };
        let is_outdated = self.plan.revision > 0 && self.shown.as_ref() != Some(&basis);
        // A role that turns ready must not show the pods as they were before.
        let delay = if *self.in_force.borrow() { STATUS_DELAY } else { Duration::ZERO };
        self.show_at = is_outdated.then(|| self.show_at.unwrap_or(now + delay).min(now + delay));
        if self.show_at.take_if(|due| *due <= now).is_some() {
            self.status.show_policy(overview::of(&self.plan, &basis));
            self.shown = Some(basis);
        }

        let mut awaited: Vec<_> = self.index.pending().into_iter().map(list_name).collect();
        awaited.extend(waiting_for.as_deref());
        if awaited.is_empty() && self.complete_since.is_none_or(|first| revision < first) {
            awaited.push("its first pass");
        }
        update(&self.in_force, awaited.is_empty());
        update(
            &self.enforcing,
            awaited.is_empty()
                && revision >= self.pods_changed_in
                && self.plan.modes.of_node() == Mode::Enforce,
        );
        match (awaited.is_empty(), self.plan.modes.stands_by()) {
            (false, _) => self.status.waiting_for(awaited.join(", ")),
            (true, true) => self.status.standing_by(self.handover.reason()),
            (true, false) => self.status.ready(),
        }
    }

    /// What the back end reports, unless it has stopped answering.
    fn dataplane_condition(&mut self, now: Instant) -> Condition {
        let condition = self.condition.borrow_and_update().clone();
        // A back end that reports a fault holds its confirmations until that is over.
        if condition.waiting_for.is_some() || !self.watchdog.has_timed_out(now) {
            return condition;
        }
        let exposed = self.plan.enforced().filter(|(_, pod)| !pod.addresses.is_empty());
        let troubled_pods = exposed.map(|(uid, pod)| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            trouble: Trouble::Unenforced,
            message: "the dataplane does not answer, so its rules are neither checked nor updated".into(),
        });
        Condition {
            waiting_for: Some("the dataplane, which does not answer".into()),
            troubled_pods: troubled_pods.collect(),
            ..condition
        }
    }
}

/// A peer that has just gone must not come back with a reboot.
impl Drop for PolicyRole {
    fn drop(&mut self) {
        self.saver.save_pending(&self.plan);
    }
}

/// Returns whether the value is new.
fn update(sender: &watch::Sender<bool>, value: bool) -> bool {
    sender.send_if_modified(|last| std::mem::replace(last, value) != value)
}

fn list_name(list: Pending) -> &'static str {
    match list {
        Pending::Node => "the Node named by --node",
        Pending::Policies => "the network policies",
        Pending::LocalPods => "this node's pods",
        Pending::Namespaces => "the namespaces",
        Pending::RemotePods => "other nodes' pods",
    }
}
