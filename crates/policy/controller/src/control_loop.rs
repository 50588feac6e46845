//! The loop from changes to plans. It never waits for the kernel, HNS or the API server.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use fairlead_dataplane::{Confirmation, EndpointConfirmation, Event, InitialRulesRequest, Request, Status};
use fairlead_model::mode::{Mode, PolicyState};
use fairlead_model::plan::{NodePlan, PlanUpdate};
use fairlead_model::pod::Binding;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_model::{Change, Delta, Uid};
use fairlead_policy_engine::{Index, Pending};
use fairlead_runtime::status::RoleStatus;
use fairlead_runtime::ticker;
use fairlead_sandbox::feed::{self, Feed};
use tokio::sync::{mpsc, oneshot, watch};

use crate::checkpoint::{Saver, Urgency};
use crate::cluster_policies::{self, Host};
use crate::flows::Recorder;
use crate::initial_rules::InitialRulesQueue;
use crate::namespace_list::NamespaceList;
use crate::overview::{self, OverviewInputs};
use crate::peer_watch::OnDemandWatches;
use crate::reporter::Reporter;
use crate::standby::StandbyGate;
use crate::watchdog::Watchdog;
use crate::{denials, list_name, refusals};

/// This limit keeps a flood of changes from delaying the plan.
const MAX_CHANGES_PER_PLAN: usize = 1024;
/// The tick drives the timers of the peer watch, of the stand-by decision and of Events.
const TICK: Duration = Duration::from_secs(1);
/// The short timers that an input starts have all expired by then, so the loop ticks less often.
const IDLE_AFTER: Duration = Duration::from_secs(12);
/// Computing the status visits every pod, so it waits until the back end has done its work.
const STATUS_DELAY: Duration = Duration::from_millis(250);

const OUTRANKED: &str = "another pod has a stronger claim to its address, and that pod's rules apply to it";
const UNIDENTIFIED: &str =
    "it may be running, but its status has no address yet and the CNI plugin did not hold it";

pub(crate) struct ControlLoop {
    pub index: Index,
    pub standby_gate: StandbyGate,
    pub plan: NodePlan,
    /// The first revision that was computed from complete lists. It is `None` while a list is missing.
    pub complete_since: Option<u64>,
    /// The last revision that changed more than peers.
    pub last_pod_revision: u64,
    /// It counts changes to cluster policies, which can alter the status and leave the plan as it is.
    pub cluster_policy_changes: u64,
    /// The inputs from which the status was last computed.
    pub shown: Option<OverviewInputs>,
    pub show_at: Option<Instant>,
    /// These confirmations wait here until there is a plan.
    pub unconfirmed: Vec<Confirmation>,
    /// The pods that may be running at an address that nothing has reported.
    pub unidentified: BTreeSet<Uid>,
    pub namespace_list: NamespaceList,
    pub requests: mpsc::UnboundedSender<Vec<Request>>,
    pub dataplane_status: watch::Receiver<Status>,
    pub watches: OnDemandWatches,
    pub state: watch::Sender<PolicyState>,
    /// The mode to report until there is a plan.
    pub first_mode: Mode,
    pub watchdog: Watchdog,
    pub reporter: Reporter,
    pub status: RoleStatus,
    pub saver: Saver,
    pub recorder: Recorder,
}

impl ControlLoop {
    pub async fn run(
        mut self,
        mut changes: mpsc::UnboundedReceiver<Vec<Change>>,
        mut sandboxes: Feed,
        mut events: mpsc::UnboundedReceiver<Event>,
    ) {
        let mut batches = Vec::new();
        let mut sandbox_requests = Vec::new();
        let mut initial_rules = InitialRulesQueue::default();
        let mut last_input = Instant::now();
        loop {
            let now = Instant::now();
            self.status.heartbeat();
            self.update_plan(now).await;
            self.saver.save_if_due(&self.plan, now);
            self.publish(now);
            for request in initial_rules.take_ready(&self.plan, &self.pending(now), now) {
                _ = self.requests.send(vec![request]);
            }
            let is_idle = now > last_input + IDLE_AFTER;
            let tick = if is_idle { ticker::IDLE_PERIOD } else { TICK };
            let wake = self
                .saver
                .next_write()
                .into_iter()
                .chain(self.show_at)
                .fold(ticker::after(now, tick), Instant::min);
            tokio::select! {
                // The first plan must include the saved sandboxes, so they come first.
                biased;
                1.. = sandboxes.recv_many(&mut sandbox_requests, usize::MAX) => {
                    // A policy that came before a pod must be in the plan that lets the pod start.
                    let queued: Vec<_> = (0..changes.len()).map_while(|_| changes.try_recv().ok()).collect();
                    self.apply_changes(queued.into_iter().flatten());
                    for request in sandbox_requests.drain(..) {
                        match request {
                            feed::Request::Bind { bindings, fresh_addresses, reply } => {
                                self.bind(bindings, fresh_addresses, reply);
                            }
                            feed::Request::Unidentified(pods) => self.unidentified = pods,
                            feed::Request::ConfirmEndpoint { sandbox, reply } => {
                                let request = Request::ConfirmEndpoint(EndpointConfirmation { sandbox, reply });
                                _ = self.requests.send(vec![request]);
                            }
                            feed::Request::InitialRules { pod, reply } => {
                                initial_rules.push(InitialRulesRequest { pod, reply }, Instant::now());
                            }
                        }
                    }
                }
                () = self.saver.finished() => {}
                count = changes.recv_many(&mut batches, MAX_CHANGES_PER_PLAN) => match count {
                    0 => return,
                    _ => self.apply_changes(batches.drain(..).flatten()),
                },
                Ok(()) = self.dataplane_status.changed() => {}
                Ok(()) = self.standby_gate.rule_state.changed() => {}
                Some(()) = self.recorder.name_finished_pod() => {}
                Some(event) = events.recv() => match event {
                    Event::Denied(denial) => denials::log(&denial, &self.index, &self.plan),
                    Event::Spoofed(denial) => denials::log_spoofed(&denial, &self.plan),
                    Event::Flows(batch) => self.recorder.record(batch, &self.index, &self.plan),
                    Event::Capture(status) => self.recorder.set_capture(status),
                    Event::StartedUnprotected { uid, pod, endpoint } => {
                        self.reporter.started_unprotected(uid, pod, &endpoint);
                    }
                },
                () = tokio::time::sleep_until(wake.into()) => continue,
            }
            last_input = Instant::now();
        }
    }

    fn bind(
        &mut self,
        bindings: Option<Vec<Binding>>,
        mut fresh_addresses: Vec<IpAddr>,
        reply: oneshot::Sender<()>,
    ) {
        if let Some(all) = bindings {
            self.saver.bound = all
                .iter()
                .filter(|binding| !binding.is_discovered)
                .flat_map(|binding| &binding.addresses)
                .copied()
                .collect();
            self.apply_changes([Change::Bindings(Delta::Replace(all))]);
        }
        // A retried ADD still needs the connections of the abandoned ADD's addresses to be deleted.
        for abandoned in self
            .unconfirmed
            .extract_if(.., |confirmation| confirmation.reply.is_closed())
        {
            fresh_addresses.extend(abandoned.fresh_addresses);
        }
        fresh_addresses.sort();
        fresh_addresses.dedup();
        self.unconfirmed.push(Confirmation {
            fresh_addresses,
            reply,
        });
    }

    fn apply_changes(&mut self, changes: impl IntoIterator<Item = Change>) {
        let mut policies_changed = false;
        for change in changes {
            policies_changed |= matches!(change, Change::Policies(_));
            self.cluster_policy_changes += u64::from(matches!(change, Change::ClusterPolicies(_)));
            self.namespace_list.observe(&change);
            self.recorder.observe(&change, &self.index);
            self.index.apply(change);
        }
        if policies_changed {
            self.reporter.policies(self.index.policies());
        }
    }

    async fn update_plan(&mut self, now: Instant) {
        let npm_isolates = self.dataplane_status.borrow().npm_isolates;
        let next = self
            .standby_gate
            .flush(&mut self.index, npm_isolates, now)
            .inspect(|next| self.apply_update(next));
        let modes = self.state.borrow().modes.clone();
        // The back end must not hear of a namespace's first policy while the saved list has that namespace.
        self.namespace_list.restrict(&self.index, modes).await;
        if self.plan.revision == 0 {
            return;
        }
        self.namespace_list.save_if_due(now);
        self.edit_state(|state| state.is_standing_by = self.plan.modes.stands_by());
        let is_complete = self.pending(now).is_empty();
        self.complete_since = is_complete.then(|| self.complete_since.unwrap_or(self.plan.revision));
        // They go in one batch. Otherwise a fresh address's connections would be re-evaluated before they are deleted.
        let confirmations = self
            .unconfirmed
            .drain(..)
            .map(Request::Confirm)
            .chain(self.watchdog.ping(now));
        let record = self.recorder.follow(next.as_ref(), &self.index, &self.plan);
        let requests: Vec<_> = next
            .map(Request::Update)
            .into_iter()
            .chain(record)
            .chain(confirmations)
            .collect();
        if !requests.is_empty() {
            _ = self.requests.send(requests);
        }
    }

    fn apply_update(&mut self, update: &PlanUpdate) {
        if update.node_addresses.as_ref().is_some_and(BTreeSet::is_empty) && cfg!(windows) {
            tracing::warn!(
                "the node has no known address, so isolated pods refuse its probes; see --node-ip"
            );
        }
        let only_peers = self.complete_since.is_some() && update.is_only_of_peers();
        let urgency = if only_peers {
            Urgency::Lazy
        } else {
            Urgency::of(update, &self.plan)
        };
        self.saver.changed(urgency, Instant::now());
        if let Some(modes) = update
            .modes
            .as_ref()
            .filter(|modes| modes.chosen() != self.plan.modes.chosen())
        {
            tracing::warn!(
                mode = modes.chosen().name(),
                from_label = modes.label.is_some(),
                "the mode is set"
            );
        }
        self.last_pod_revision = if update.is_only_of_peers() {
            self.last_pod_revision
        } else {
            update.revision
        };
        if let Some(modes) = &update.modes {
            self.edit_state(|state| state.modes = modes.clone());
        }
        self.plan.apply(update);
    }

    fn publish(&mut self, now: Instant) {
        let watching = self
            .watches
            .update(&self.index, self.recorder.wants_remote_pods(), now);
        let Status {
            revision,
            waiting_for,
            mut pod_reports,
            ..
        } = self.dataplane_condition(now);
        self.report_pods_without_address(&mut pod_reports);
        pod_reports.extend(refusals::pod_reports(&self.index, &self.plan));
        pod_reports.extend(cluster_policies::pod_reports(&self.plan));
        self.reporter.refusals(&self.index);
        let mode = if self.plan.revision > 0 {
            self.plan.modes.chosen()
        } else {
            self.first_mode
        };
        self.reporter
            .node(&self.plan, mode, &pod_reports, self.index.sizes(), watching, now);

        let inputs = OverviewInputs {
            last_pod_revision: self.last_pod_revision,
            is_written: revision >= self.last_pod_revision,
            is_complete: self.complete_since.is_some(),
            is_dataplane_working: waiting_for.is_none(),
            pod_reports,
            cluster_policy_changes: self.cluster_policy_changes,
            host: self.host(),
        };
        let is_outdated = self.plan.revision > 0 && self.shown.as_ref() != Some(&inputs);
        // A role that turns ready must not show the pods as they were before.
        let delay = if self.state.borrow().is_in_force {
            STATUS_DELAY
        } else {
            Duration::ZERO
        };
        self.show_at = is_outdated.then(|| self.show_at.unwrap_or(now + delay).min(now + delay));
        if self.show_at.take_if(|due| *due <= now).is_some() {
            let problems = cluster_policies::problems(self.index.cluster_policies(), &self.plan, inputs.host);
            let count = self.index.cluster_policies().count();
            self.status
                .show_policy(overview::of(&self.plan, &inputs, count, &problems));
            self.reporter.cluster_policies(count, problems);
            self.shown = Some(inputs);
        }

        let mut awaited: Vec<_> = self.pending(now).into_iter().map(list_name).collect();
        awaited.extend(waiting_for.as_deref());
        if awaited.is_empty() && self.complete_since.is_none_or(|first| revision < first) {
            awaited.push("its first pass");
        }
        self.edit_state(|state| {
            state.is_in_force = awaited.is_empty();
            state.is_enforcing = state.is_in_force
                && revision >= self.last_pod_revision
                && self.plan.modes.of_node() == Mode::Enforce;
        });
        match (awaited.is_empty(), self.plan.modes.stands_by()) {
            (false, _) => self.status.waiting_for(awaited.join(", ")),
            (true, true) => self.status.standing_by(self.standby_gate.reason()),
            (true, false) => self.status.ready(),
        }
    }

    fn pending(&self, now: Instant) -> Vec<Pending> {
        let mut lists = self.index.pending();
        lists.retain(|list| *list != Pending::DnsService || self.watches.awaits_dns_service(now));
        lists
    }

    fn host(&self) -> Host {
        let mut pods = self.index.local_pods().into_iter().flatten();
        Host {
            is_windows: cfg!(windows),
            runs_npm: pods.any(|pod| pod.is_azure_npm() && pod.running_since.is_some()),
        }
    }

    /// No back end can enforce policy for these pods, though they may be running.
    fn report_pods_without_address(&self, reports: &mut Vec<PodReport>) {
        let outranked = self
            .index
            .pods_without_their_address()
            .map(|(uid, _)| (uid, OUTRANKED));
        let unidentified = self.unidentified.iter().map(|uid| (uid, UNIDENTIFIED));
        for (uid, message) in outranked.chain(unidentified) {
            let Some(pod) = self.plan.endpoints.get(uid) else {
                continue;
            };
            let is_open = pod.addresses.is_empty() && pod.profile.is_isolated();
            let is_reported = |report: &PodReport| report.uid == *uid && report.fault == PodFault::Unenforced;
            if is_open && self.plan.mode_of(pod) == Mode::Enforce && !reports.iter().any(is_reported) {
                reports.push(PodReport {
                    uid: uid.clone(),
                    pod: pod.pod.clone(),
                    fault: PodFault::Unenforced,
                    message: message.into(),
                });
            }
        }
    }

    fn edit_state(&self, edit: impl FnOnce(&mut PolicyState)) {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            edit(state);
            *state != before
        });
    }

    /// Returns what the back end reports, or a fault if it has stopped answering.
    fn dataplane_condition(&mut self, now: Instant) -> Status {
        let condition = self.dataplane_status.borrow_and_update().clone();
        // A back end that reports a fault holds its confirmations until that is over.
        if condition.waiting_for.is_some() || !self.watchdog.has_timed_out(now) {
            return condition;
        }
        let exposed = self.plan.enforced().filter(|(_, pod)| !pod.addresses.is_empty());
        let pod_reports = exposed.map(|(uid, pod)| PodReport {
            uid: uid.clone(),
            pod: pod.pod.clone(),
            fault: PodFault::Unenforced,
            message: "the dataplane does not answer, so its rules are neither checked nor updated".into(),
        });
        Status {
            waiting_for: Some("the dataplane, which does not answer".into()),
            pod_reports: pod_reports.collect(),
            ..condition
        }
    }
}

/// The last plan is saved at exit, so that a deleted peer is not allowed again after a reboot.
impl Drop for ControlLoop {
    fn drop(&mut self) {
        self.saver.save_pending(&self.plan);
    }
}
