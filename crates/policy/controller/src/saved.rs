//! The plan on disk, from which isolation returns after a reboot with no API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fairlead_dataplane::RestoredPlan;
use fairlead_model::digest::Digest;
use fairlead_model::mode::{Mode, Modes, Npm};
use fairlead_model::plan::{DefaultAction, Endpoint, NodePlan, PeerSet, PeerSetName, PlanUpdate, Profile};
use fairlead_model::{ObjectName, Uid};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::PolicyConfig;
use fairlead_runtime::RoleContext;
use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state::{StateFile, boot_id};

pub const FILE: &str = "policy.json";
/// Exists while the back end may have a later plan than the file does.
pub const BEHIND: &str = "policy.behind";
const VERSION: u64 = 1;
/// Peers churn all the time, and no pod's isolation depends on them. Also the pause after a failure.
const LAZY: Duration = Duration::from_secs(30);
/// A write has megabytes and a sync, which would delay the rules and the addresses that the change is about.
/// So it waits for a lull in the changes, though not for long.
const LULL: Duration = Duration::from_millis(100);
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedPlan {
    /// From the Node's label, so that a reboot does not undo the emergency switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mode: Option<Mode>,
    /// Versions that cannot stand by pass over it, and enforce.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    standing_by: bool,
    /// Stands for the version and the settings that shape the rules.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    writer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bound: Option<Bound>,
    node_addresses: BTreeSet<IpAddr>,
    peer_sets: Vec<(PeerSetName, PeerSet)>,
    groups: Vec<Group>,
}

/// The addresses that the CNI plugin gave to sandboxes, all of which end with the boot.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bound {
    boot_id: String,
    addresses: BTreeSet<IpAddr>,
}

/// The pods that share a profile.
#[derive(Serialize, Deserialize)]
struct Group {
    pods: Vec<SavedPod>,
    profile: Arc<Profile>,
}

#[derive(Serialize, Deserialize)]
struct SavedPod {
    uid: Uid,
    pod: ObjectName,
    addresses: BTreeSet<IpAddr>,
}

impl SavedPlan {
    fn new(plan: NodePlan) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (
            uid,
            Endpoint {
                pod,
                addresses,
                links: _,
                profile,
            },
        ) in plan.endpoints
        {
            groups
                .entry(profile)
                .or_default()
                .push(SavedPod { uid, pod, addresses });
        }
        Self {
            mode: plan.modes.label,
            standing_by: plan.modes.stands_by(),
            writer: None,
            bound: None,
            node_addresses: plan.node_addresses,
            peer_sets: plan.peer_sets.into_iter().collect(),
            groups: groups
                .into_iter()
                .map(|(profile, pods)| Group { pods, profile })
                .collect(),
        }
    }

    /// No guarded pod starts before there is a live plan, so after a reboot their rules could only
    /// fall on an exempt pod that gets one of their addresses, and the API server may depend on that pod.
    fn forget_bound_before(&mut self, boot_id: &str) {
        let Some(Bound { addresses: ended, .. }) = self.bound.take_if(|bound| bound.boot_id != boot_id)
        else {
            return;
        };
        // NPM's rules ended with the boot too, and it needs the API server to write them again.
        self.standing_by = false;
        let pods = self
            .groups
            .iter_mut()
            .flat_map(|group| &mut group.pods)
            .map(|pod| &mut pod.addresses);
        for addresses in pods.chain(self.peer_sets.iter_mut().map(|(_, set)| &mut set.members)) {
            addresses.retain(|address| !ended.contains(address));
        }
    }

    fn into_plan(self, flags: &Modes) -> NodePlan {
        let endpoints = self.groups.into_iter().flat_map(|Group { pods, profile }| {
            pods.into_iter().map(move |SavedPod { uid, pod, addresses }| {
                (
                    uid,
                    Endpoint {
                        pod,
                        addresses,
                        links: Default::default(),
                        profile: profile.clone(),
                    },
                )
            })
        });
        NodePlan {
            revision: 0,
            modes: Modes {
                label: self.mode,
                npm: if self.standing_by {
                    Npm::Enforcing
                } else {
                    Npm::Away
                },
                ..flags.clone()
            },
            node_addresses: self.node_addresses,
            peer_sets: self.peer_sets.into_iter().collect(),
            endpoints: endpoints.collect(),
        }
    }
}

/// Whether a stale plan in these modes could undo later enforcement, and so must not be used.
///
/// The Linux back end leaves a table alone for a stale plan. The Windows one removes the ACLs of pods that
/// it does not enforce, which only `--mode off` may ask for, since that is the emergency switch.
pub(super) fn may_remove_rules(modes: &Modes, is_windows: bool) -> bool {
    let is_switched_off = modes.label.is_none() && modes.flag == Mode::Off;
    modes.stands_by() || (is_windows && modes.chosen() != Mode::Enforce && !is_switched_off)
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Lazy,
    InALull,
    AtOnce,
}

impl Urgency {
    /// Of more than a change of peers. A loss of power must undo neither a mode nor a running pod's isolation.
    pub fn of(update: &PlanUpdate, before: &NodePlan) -> Self {
        let gains_isolation = |(uid, pod): (&Uid, &Option<Endpoint>)| {
            let Some((old, new)) = before.endpoints.get(uid).zip(pod.as_ref()) else {
                return false;
            };
            new.profile.iter().any(|(way, filter)| {
                filter.otherwise == DefaultAction::Deny && old.profile[way].otherwise != DefaultAction::Deny
            })
        };
        if update.modes.is_some() || update.endpoints.iter().any(gains_isolation) {
            Self::AtOnce
        } else {
            Self::InALull
        }
    }
}

/// Writes the newest plan in the background, one write at a time.
pub(super) struct Saver {
    file: Arc<StateFile<SavedPlan>>,
    behind: StaleMarker,
    writer: String,
    boot_id: Option<String>,
    pub bound: BTreeSet<IpAddr>,
    due: Option<Instant>,
    /// By when a write must begin, if more than peers has changed since the last did.
    urgent: Option<Instant>,
    writing: JoinSet<bool>,
    /// Held during a write. Set once the exit's is made, which no older plan may replace.
    closed: Arc<Mutex<bool>>,
}

impl Saver {
    pub fn open(context: &RoleContext, config: &PolicyConfig) -> (Self, Option<RestoredPlan>) {
        let (file, saved) = context.state.open::<SavedPlan>(FILE, VERSION);
        let (behind, boot_id) = (context.state.stale_marker(BEHIND), boot_id());
        let writer = Digest::of(&format!(
            "{:?}",
            (env!("CARGO_PKG_VERSION"), &config.allow_to_node, &config.modes)
        ))
        .to_string();
        let saved = saved.map(|mut saved| {
            boot_id
                .iter()
                .for_each(|boot_id| saved.forget_bound_before(boot_id));
            saved.standing_by &= config.npm_grace.is_some();
            let is_written_alike = saved.writer.as_ref() == Some(&writer);
            RestoredPlan {
                plan: saved.into_plan(&config.modes),
                is_latest: !behind.is_set(),
                is_written_alike,
            }
        });
        let (file, bound, writing) = (Arc::new(file), BTreeSet::new(), JoinSet::new());
        (
            Self {
                file,
                behind,
                writer,
                boot_id,
                bound,
                due: None,
                urgent: None,
                writing,
                closed: Arc::default(),
            },
            saved,
        )
    }

    /// Call it before the back end hears of the change.
    pub fn changed(&mut self, urgency: Urgency, now: Instant) {
        let latest = match urgency {
            Urgency::Lazy => return self.due = self.due.or(Some(now + LAZY)),
            Urgency::InALull => now + MAX_WAIT,
            Urgency::AtOnce => now,
        };
        let latest = self.urgent.map_or(latest, |earlier| earlier.min(latest));
        (self.due, self.urgent) = (Some(latest.min(now + LULL)), Some(latest));
        self.behind.set();
    }

    /// `None` also during a write, whose end is the next thing to wait for.
    pub fn next_write(&self) -> Option<Instant> {
        self.due.filter(|_| self.writing.is_empty())
    }

    pub fn save_if_due(&mut self, plan: &NodePlan, now: Instant) {
        if self.writing.is_empty() && self.due.take_if(|due| *due <= now).is_some() {
            self.urgent = None;
            let (write, closed) = (self.write(plan), self.closed.clone());
            self.writing
                .spawn_blocking(move || closed.lock().is_ok_and(|closed| !*closed && write()));
        }
    }

    /// For the exit, so that the next start knows who had each address. It blocks.
    pub fn save_pending(&mut self, plan: &NodePlan) {
        let Ok(mut closed) = self.closed.lock() else {
            return;
        };
        *closed = true;
        if (self.due.take().is_some() || !self.writing.is_empty()) && self.write(plan)() {
            self.behind.clear();
        }
    }

    fn write(&self, plan: &NodePlan) -> impl FnOnce() -> bool + use<> {
        let (file, plan, writer) = (self.file.clone(), plan.clone(), Some(self.writer.clone()));
        let bound = self.boot_id.clone().map(|boot_id| Bound {
            boot_id,
            addresses: self.bound.clone(),
        });
        move || {
            file.save(&SavedPlan {
                writer,
                bound,
                ..SavedPlan::new(plan)
            })
        }
    }

    /// Waits for the write in progress; for ever, if there is none.
    pub async fn finished(&mut self) {
        match self.writing.join_next().await {
            Some(Ok(true)) if self.urgent.is_some() => {}
            Some(Ok(true)) => self.behind.clear(),
            Some(Ok(false) | Err(_)) => self.due = self.due.or(Some(Instant::now() + LAZY)),
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never edit this file to fit the code: nodes hold files like it. Add a version and migrate.
    const VERSION_1: &str = include_str!("testdata/policy-v1.json");

    #[test]
    fn a_version_1_file_opens_whole() {
        let file: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
        let plan = SavedPlan::deserialize(&file["state"])
            .unwrap()
            .into_plan(&Modes::default());
        assert_eq!(
            plan.endpoints
                .values()
                .map(|pod| pod.profile.is_isolated())
                .collect::<Vec<_>>(),
            [true, true, false]
        );
        assert_eq!(serde_json::to_value(SavedPlan::new(plan)).unwrap(), file["state"]);
    }

    #[test]
    fn new_isolation_and_a_new_mode_wait_for_no_lull() {
        let file: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
        let isolated = SavedPlan::deserialize(&file["state"])
            .unwrap()
            .into_plan(&Modes::default());
        let mut open = isolated.clone();
        open.endpoints
            .values_mut()
            .for_each(|pod| pod.profile = Arc::default());
        let pods_of = |plan: &NodePlan| PlanUpdate {
            modes: None,
            ..plan.as_update()
        };
        assert_eq!(Urgency::of(&pods_of(&isolated), &open), Urgency::AtOnce);
        assert_eq!(Urgency::of(&isolated.as_update(), &isolated), Urgency::AtOnce);
        assert_eq!(Urgency::of(&pods_of(&isolated), &isolated), Urgency::InALull);
        assert_eq!(Urgency::of(&pods_of(&open), &isolated), Urgency::InALull);
    }

    #[test]
    fn on_windows_a_stale_plan_is_used_only_to_enforce_or_under_the_off_flag() {
        for (flag, label, is_dropped) in [
            (Mode::Enforce, None, false),
            (Mode::Enforce, Some(Mode::Off), true),
            (Mode::Enforce, Some(Mode::Audit), true),
            (Mode::Audit, None, true),
            (Mode::Audit, Some(Mode::Enforce), false),
            (Mode::Off, None, false),
        ] {
            let modes = Modes {
                flag,
                label,
                ..Modes::default()
            };
            assert_eq!(may_remove_rules(&modes, true), is_dropped, "{modes:?}");
            assert!(!may_remove_rules(&modes, false));
        }
    }

    /// A released version refuses a higher format, and takes `mode` for the Node's label.
    #[test]
    fn standing_by_adds_one_key_to_version_1_and_changes_no_other() {
        let mut state = serde_json::from_str::<serde_json::Value>(VERSION_1).unwrap()["state"].take();
        state["standingBy"] = true.into();
        let plan = SavedPlan::deserialize(&state)
            .unwrap()
            .into_plan(&Modes::default());
        assert_eq!(plan.enforced().count(), 0);
        assert_eq!(
            (VERSION, serde_json::to_value(SavedPlan::new(plan)).unwrap()),
            (1, state)
        );
    }
}
