//! The plan on disk, from which isolation returns after a reboot with no API server.
//!
//! A new mode, or a new restriction on a running pod, is saved at once. A change of peers alone is saved
//! within 30 s, any other change within 5 s, and everything at exit. A marker file exists while the back end
//! may have a later plan than the checkpoint, and such a checkpoint replaces no rules at the next start.

mod format;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fairlead_dataplane::RestoredPlan;
use fairlead_model::Uid;
use fairlead_model::digest::Digest;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{Action, DefaultAction, Endpoint, Filter, NodePlan, PlanUpdate, Rule};
use fairlead_model::pod::Pod;
use fairlead_runtime::RoleContext;
use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state::{self, StateFile, boot_id};
use tokio::task::JoinSet;

use self::format::{SandboxAddresses, SavedPlan, VERSION};
use crate::PolicyConfig;

pub const FILE: &str = "policy.json";
/// This file exists while the back end may have a later plan than [`FILE`] does.
pub const BEHIND: &str = "policy.behind";
/// Peers change all the time, and saved members serve only until their set is synced.
const PEER_SAVE_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// A write can be megabytes long and is synced, which would delay the rules that the change is about. So it
/// waits until changes have paused for this long, up to [`MAX_DEBOUNCE`].
const DEBOUNCE: Duration = Duration::from_millis(100);
const MAX_DEBOUNCE: Duration = Duration::from_secs(5);

/// Whether a stale plan in these modes could undo later enforcement, and so must not be used.
///
/// The Linux back end leaves a table alone for a stale plan. The Windows one removes the ACLs of pods that
/// it does not enforce, which only `--mode off` may ask for, since that is the emergency switch.
pub(super) fn may_remove_rules(modes: &Modes, is_windows: bool) -> bool {
    let is_switched_off = modes.label.is_none() && modes.flag == Mode::Off;
    modes.stands_by() || (is_windows && modes.chosen() != Mode::Enforce && !is_switched_off)
}

/// How soon a change must be on disk.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Lazy,
    Debounced,
    Immediate,
}

impl Urgency {
    /// Rates an update that changes more than peers. A loss of power must undo neither a mode nor a
    /// restriction on a running pod.
    pub fn of(update: &PlanUpdate, before: &NodePlan) -> Self {
        let is_restricted = |(uid, pod): (&Uid, &Option<Endpoint>)| {
            let Some((old, new)) = before.endpoints.get(uid).zip(pod.as_ref()) else {
                return false;
            };
            new.profile
                .iter()
                .any(|(direction, filter)| may_add_restriction(&old.profile[direction], filter))
        };
        if update.modes.is_some() || update.endpoints.iter().any(is_restricted) {
            Self::Immediate
        } else {
            Self::Debounced
        }
    }
}

/// Any change to the Deny and Pass rules counts, because even the removal of a Pass can expose a Deny.
fn may_add_restriction(old: &Filter, new: &Filter) -> bool {
    let restricts = |rule: &&Rule| rule.action != Action::Accept;
    let gains_default_deny = new.otherwise == DefaultAction::Deny && old.otherwise != DefaultAction::Deny;
    gains_default_deny || !new.rules().filter(restricts).eq(old.rules().filter(restricts))
}

/// Drops what ended with an earlier boot.
///
/// No pod that the CNI plugin guards starts before there is a live plan. So the rules for an old sandbox's
/// address could only hit an exempt pod that now has it, and the API server may depend on that pod.
fn forget_earlier_boot(saved: &mut SavedPlan, boot_id: &str) {
    let Some(ended) = saved.bound.take_if(|bound| bound.boot_id != boot_id) else {
        return;
    };
    saved.remove_addresses(&ended.addresses);
    // NPM's rules ended with the boot too, and it needs the API server to write them again.
    saved.standing_by = false;
}

/// Reads the saved plan from outside the agent. It is `None` if its writer kept no list of namespaces.
pub(super) fn read(path: &Path) -> io::Result<Option<NodePlan>> {
    let mut saved: SavedPlan = state::read(path, VERSION)?;
    if let Some(boot_id) = boot_id() {
        forget_earlier_boot(&mut saved, &boot_id);
    }
    Ok(saved.lists_namespaces.then(|| saved.into_plan(&Modes::default())))
}

/// Returns the plan's pods that have any of these addresses. A plan holds no labels, so they fail closed.
pub(super) fn pods_at(addresses: &BTreeSet<IpAddr>, plan: &NodePlan) -> Vec<Pod> {
    let pods = plan.endpoints.iter().map(|(uid, endpoint)| Pod {
        addresses: endpoint.addresses.intersection(addresses).copied().collect(),
        is_unreadable: true,
        ..Pod::planned(uid.clone(), endpoint.pod.clone(), Default::default())
    });
    pods.filter(|pod| !pod.addresses.is_empty()).collect()
}

/// Writes the newest plan in the background, one write at a time.
pub(super) struct Saver {
    file: Arc<StateFile<SavedPlan>>,
    stale_marker: StaleMarker,
    writer: String,
    boot_id: Option<String>,
    /// The IP addresses of the node's sandboxes.
    pub bound: BTreeSet<IpAddr>,
    due: Option<Instant>,
    /// A write must begin by then. It is `None` if only peers have changed since the last one began.
    deadline: Option<Instant>,
    writing: JoinSet<bool>,
    /// The lock is held during a write. The flag is set at exit, so that no older plan replaces the last.
    closed: Arc<Mutex<bool>>,
}

impl Saver {
    pub fn open(context: &RoleContext, config: &PolicyConfig) -> (Self, Option<RestoredPlan>) {
        let (file, saved) = context.state.open::<SavedPlan>(FILE, VERSION);
        let settings = (env!("CARGO_PKG_VERSION"), &config.allow_to_node, &config.modes);
        let mut saver = Self {
            file: Arc::new(file),
            stale_marker: context.state.stale_marker(BEHIND),
            writer: Digest::of(&format!("{settings:?}")).to_string(),
            boot_id: boot_id(),
            bound: BTreeSet::new(),
            due: None,
            deadline: None,
            writing: JoinSet::new(),
            closed: Arc::default(),
        };
        let restored = saved.map(|saved| saver.restore(saved, config));
        (saver, restored)
    }

    fn restore(&mut self, mut saved: SavedPlan, config: &PolicyConfig) -> RestoredPlan {
        // In another boot or network namespace, a pod's interface index may be the uplink's.
        if saved.bound.as_ref().is_none_or(|bound| {
            Some(&bound.boot_id) != self.boot_id.as_ref() || state::is_another_netns(bound.netns_cookie)
        }) {
            saved.remove_links();
        }
        if let Some(boot_id) = &self.boot_id {
            forget_earlier_boot(&mut saved, boot_id);
            self.bound = saved
                .bound
                .take()
                .map(|bound| bound.addresses)
                .unwrap_or_default();
        }
        saved.standing_by &= config.npm_grace.is_some();
        RestoredPlan {
            is_latest: !self.stale_marker.is_set(),
            is_written_alike: saved.writer.as_ref() == Some(&self.writer),
            plan: saved.into_plan(&config.modes),
        }
    }

    /// Schedules a write. It must be called before the back end hears of the change.
    pub fn changed(&mut self, urgency: Urgency, now: Instant) {
        let deadline = match urgency {
            Urgency::Lazy => {
                self.due.get_or_insert(now + PEER_SAVE_INTERVAL);
                return;
            }
            Urgency::Debounced => now + MAX_DEBOUNCE,
            Urgency::Immediate => now,
        };
        let deadline = self.deadline.map_or(deadline, |earlier| earlier.min(deadline));
        self.due = Some(deadline.min(now + DEBOUNCE));
        self.deadline = Some(deadline);
        self.stale_marker.set();
    }

    /// Returns `None` during a write too, because its end is the next thing to wait for.
    pub fn next_write(&self) -> Option<Instant> {
        self.due.filter(|_| self.writing.is_empty())
    }

    pub fn save_if_due(&mut self, plan: &NodePlan, now: Instant) {
        if self.writing.is_empty() && self.due.take_if(|due| *due <= now).is_some() {
            self.deadline = None;
            let write = self.prepare_write(plan);
            let closed = self.closed.clone();
            self.writing
                .spawn_blocking(move || closed.lock().is_ok_and(|closed| !*closed && write()));
        }
    }

    /// Saves the last plan at exit, so that the next start knows which pod had each address. It blocks.
    pub fn save_pending(&mut self, plan: &NodePlan) {
        let Ok(mut closed) = self.closed.lock() else {
            return;
        };
        *closed = true;
        if (self.due.take().is_some() || !self.writing.is_empty()) && self.prepare_write(plan)() {
            self.stale_marker.clear();
        }
    }

    /// Returns the blocking write, which tells whether it succeeded.
    fn prepare_write(&self, plan: &NodePlan) -> impl FnOnce() -> bool + use<> {
        let file = self.file.clone();
        let plan = plan.clone();
        let writer = self.writer.clone();
        let bound = self.boot_id.clone().map(|boot_id| SandboxAddresses {
            boot_id,
            netns_cookie: state::netns_cookie(),
            addresses: self.bound.clone(),
        });
        move || {
            let mut saved = SavedPlan::new(plan);
            saved.writer = Some(writer);
            saved.bound = bound;
            saved.lists_namespaces = true;
            file.save(&saved)
        }
    }

    /// Waits for the write in progress. It never returns if there is none.
    pub async fn finished(&mut self) {
        match self.writing.join_next().await {
            Some(Ok(true)) if self.deadline.is_some() => {}
            Some(Ok(true)) => self.stale_marker.clear(),
            Some(Ok(false) | Err(_)) => self.due = self.due.or(Some(Instant::now() + RETRY_INTERVAL)),
            None => std::future::pending().await,
        }
    }
}
