//! The policy role: changes go through the index to this platform's back end. This loop never
//! waits for the kernel, HNS or the API server.

mod backend;
mod denials;
mod handle;
mod hns;
mod nft;
mod overview;
mod peer_watch;
mod reporter;
mod saved;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Ports;
use fairlead_model::report::{PodReport, Trouble};
use fairlead_model::{Change, Delta};
use fairlead_policy::{Index, Pending};
use fairlead_source::manifests::FirstLoad;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::backend::{Condition, Confirmation, Link, Order};
use self::handle::BindingList;
pub(crate) use self::handle::PolicyHandle;
use self::peer_watch::PeerWatch;
use self::reporter::Reporter;
use self::saved::Saver;
pub(crate) use self::saved::{BEHIND as BEHIND_FILE, FILE as STATE_FILE};
use crate::RoleContext;
use crate::inputs::Inputs;
use crate::status::RoleStatus;

/// So that a flood of changes cannot hold back the plan.
const CHANGES_AT_ONCE: usize = 1024;
/// Serves the timers: the lazy save, the linger and the grace before a report.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct PolicyConfig {
    /// Counted as the node's, beside those that Kubernetes reports.
    pub more_node_addresses: BTreeSet<IpAddr>,
    pub allow_to_node: Ports,
    pub modes: Modes,
    pub peer_coalesce: Duration,
    pub peer_watch_linger: Duration,
    pub resync: Duration,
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
    let modes = saved.as_ref().map_or(&config.modes, |saved| &saved.plan.modes).clone();

    let ((orders, received), (published, condition)) =
        (mpsc::unbounded_channel(), watch::channel(Condition::default()));
    let link = Link { orders: received, condition: published };
    match fairlead_hns::system() {
        Some(hcn) => {
            tasks.spawn(hns::run(config, hcn, saved.map(|saved| saved.plan), link, &context.metrics))
        }
        None => tasks.spawn(nft::run(config, saved, link, &context)),
    };

    let role = PolicyRole {
        index: Index::new(config.more_node_addresses.clone()).with_modes(modes),
        plan: NodePlan::default(),
        complete_since: None,
        pods_changed_in: 0,
        shown: None,
        bound: None,
        unconfirmed: Vec::new(),
        orders,
        condition,
        peer_watch: PeerWatch::new(config.peer_watch_linger),
        remote_pods_wanted: inputs.remote_pods_wanted,
        local_pods: watch::Sender::default(),
        in_force: watch::Sender::default(),
        enforcing: watch::Sender::default(),
        reporter: Reporter::new(&context, inputs.cluster.clone(), tasks),
        status: context.status,
        saver,
    };
    let (bindings, binding_lists) = mpsc::unbounded_channel();
    let (local_pods, in_force) = (role.local_pods.subscribe(), role.in_force.subscribe());
    let enforcing = role.enforcing.subscribe();
    tasks.spawn(role.run(inputs.changes, binding_lists));
    PolicyHandle { local_pods, in_force, enforcing, cluster: inputs.cluster, bindings }
}

struct PolicyRole {
    index: Index,
    plan: NodePlan,
    /// The first revision drawn from complete lists, while they stay so.
    complete_since: Option<u64>,
    /// The last revision that changed more than peers.
    pods_changed_in: u64,
    /// What the status was last drawn from.
    shown: Option<(u64, bool, Vec<PodReport>)>,
    /// Each bound address with its sandbox; `None` before the first list.
    bound: Option<BTreeSet<(IpAddr, Arc<str>)>>,
    /// Held back until there is a plan.
    unconfirmed: Vec<Confirmation>,
    orders: mpsc::UnboundedSender<Order>,
    condition: watch::Receiver<Condition>,
    peer_watch: PeerWatch,
    remote_pods_wanted: watch::Sender<bool>,
    local_pods: watch::Sender<Option<Arc<[Pod]>>>,
    in_force: watch::Sender<bool>,
    enforcing: watch::Sender<bool>,
    reporter: Reporter,
    status: RoleStatus,
    saver: Saver,
}

impl PolicyRole {
    async fn run(
        mut self,
        mut changes: mpsc::UnboundedReceiver<Vec<Change>>,
        mut bindings: mpsc::UnboundedReceiver<BindingList>,
    ) {
        let (mut batches, mut denials) = (Vec::new(), denials::listen());
        loop {
            let now = Instant::now();
            self.saver.save_if_due(&self.plan, now);
            self.publish(now);
            tokio::select! {
                // Saved bindings must be in before the first plan is drawn.
                biased;
                Some(list) = bindings.recv() => self.bind(list),
                () = self.saver.finished() => {}
                count = changes.recv_many(&mut batches, CHANGES_AT_ONCE) => match count {
                    0 => return,
                    _ => self.absorb(batches.drain(..).flatten()),
                },
                Ok(()) = self.condition.changed() => {}
                Some(denial) = denials.recv() => denials::log(&denial, &self.index, &self.plan),
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    fn bind(&mut self, (bindings, reply): BindingList) {
        let pairs = bindings
            .iter()
            .flat_map(|binding| binding.addresses.iter().map(|ip| (*ip, binding.sandbox.clone())));
        let now: BTreeSet<_> = pairs.collect();
        let fresh = self.bound.iter().flat_map(|before| now.difference(before)).map(|(address, _)| *address);
        self.unconfirmed.retain(|confirmation| !confirmation.reply.is_closed());
        self.unconfirmed.push(Confirmation { fresh_addresses: fresh.collect(), reply });
        self.saver.bound = now.iter().map(|(address, _)| *address).collect();
        self.bound = Some(now);
        self.absorb([Change::Bindings(Delta::Replace(bindings))]);
    }

    fn absorb(&mut self, changes: impl IntoIterator<Item = Change>) {
        let (mut policies_changed, mut pods_changed) = (false, false);
        for change in changes {
            policies_changed |= matches!(change, Change::Policies(_));
            pods_changed |= matches!(change, Change::LocalPods(_));
            self.index.apply(change);
        }
        if let Some(update) = self.index.flush() {
            self.pass_on(update);
        }
        let is_complete = self.index.pending().is_empty();
        self.complete_since = is_complete.then(|| self.complete_since.unwrap_or(self.plan.revision));
        if self.plan.revision > 0 {
            self.unconfirmed
                .drain(..)
                .for_each(|confirmation| _ = self.orders.send(Order::Confirm(confirmation)));
        }
        if policies_changed {
            self.reporter.policies(self.index.policies());
        }
        if pods_changed {
            self.local_pods.send_replace(self.index.local_pods().map(|pods| pods.cloned().collect()));
        }
    }

    fn pass_on(&mut self, update: PlanUpdate) {
        if update.node_addresses.as_ref().is_some_and(BTreeSet::is_empty) && cfg!(windows) {
            tracing::warn!(
                "the node has no known address, so isolated pods refuse its probes; see --node-ip"
            );
        }
        let only_peers = self.complete_since.is_some() && update.is_only_of_peers();
        self.saver.changed(only_peers, Instant::now());
        if let Some(modes) =
            update.modes.as_ref().filter(|modes| modes.of_node() != self.plan.modes.of_node())
        {
            tracing::warn!(
                mode = modes.of_node().name(),
                from_label = modes.label.is_some(),
                "the mode is set"
            );
        }
        self.pods_changed_in = if update.is_only_of_peers() { self.pods_changed_in } else { update.revision };
        self.plan.apply(&update);
        _ = self.orders.send(Order::Update(update));
    }

    fn publish(&mut self, now: Instant) {
        let watching = self.peer_watch.update(self.index.wants_remote_pods(), now);
        if update(&self.remote_pods_wanted, watching) {
            tracing::info!(watching, "the need to watch other nodes' pods changed");
        }
        let Condition { revision, waiting_for, mut troubled_pods } =
            self.condition.borrow_and_update().clone();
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
        self.reporter.node(&self.plan, &troubled_pods, self.index.sizes(), watching, now);

        let basis = (self.pods_changed_in, revision >= self.pods_changed_in, troubled_pods);
        if self.plan.revision > 0 && self.shown.as_ref() != Some(&basis) {
            self.status.show_policy(overview::of(&self.plan, &basis.2, basis.1));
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
        if awaited.is_empty() { self.status.ready() } else { self.status.waiting_for(awaited.join(", ")) }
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
