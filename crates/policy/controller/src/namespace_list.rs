//! `namespaces.json`: the namespaces whose pods the CNI plugin may start while the agent is down.
//!
//! The file may lack a namespace, but must never have one too many. So a namespace leaves it on disk before the back
//! end hears of its first policy, and joins it at leisure. If a save fails, the file is removed and marked as stale.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use fairlead_model::mode::{Mode, Modes};
use fairlead_model::{Change, Delta};
use fairlead_policy_engine::Index;
use fairlead_runtime::stale_marker::StaleMarker;
use fairlead_runtime::state::{StateDir, StateFile};
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};

pub const FILE: &str = "namespaces.json";
/// This file exists while [`FILE`] cannot be trusted.
pub const BEHIND: &str = "namespaces.behind";
pub(super) const VERSION: u64 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

type Names = BTreeSet<Arc<str>>;

/// The file names what may start, and not what must wait, so that an unknown namespace waits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedNamespaces {
    /// No policy selects a pod in these, on this node or any other.
    unselected: Names,
    /// These are audited, while the others are enforced.
    audited: Names,
    pub enforces_none: bool,
}

impl SavedNamespaces {
    pub fn contains(&self, namespace: &str) -> bool {
        self.enforces_none || self.unselected.contains(namespace) || self.audited.contains(namespace)
    }

    fn new(namespaces: &Names, selected: &Names, modes: &Modes) -> Self {
        let is_open = |name: &str| modes.of_namespace(name) != Mode::Enforce;
        let audited = modes.audit_namespaces.iter().filter(|name| is_open(name));
        Self {
            unselected: namespaces - selected,
            audited: audited.map(|name| name.as_str().into()).collect(),
            // No namespace has an empty name, so this asks about those that the modes do not list.
            enforces_none: is_open(""),
        }
    }

    /// Takes away what these policies and modes no longer allow, and adds nothing.
    fn restricted(&self, selected: &Names, modes: &Modes) -> Self {
        let allowed = Self::new(&self.unselected, selected, modes);
        Self {
            unselected: allowed.unselected,
            audited: &allowed.audited & &self.audited,
            enforces_none: allowed.enforces_none && self.enforces_none,
        }
    }
}

pub(super) struct NamespaceList {
    writer: Arc<Writer>,
    /// The content of the latest write, which may still be under way.
    saved: SavedNamespaces,
    revision: u64,
    /// The cluster's namespaces. It is `None` until they are listed.
    namespaces: Option<Names>,
    /// The namespaces that have a NetworkPolicy.
    with_policy: Names,
    /// The namespaces in which a cluster policy may restrict a pod.
    guarded: Names,
    /// The namespaces that may have joined or left `guarded`. `None` is all of them.
    to_review: Option<Names>,
    modes: Option<Modes>,
    policies_changed: bool,
    may_be_outdated: bool,
    next_save: Instant,
    writing: Option<JoinHandle<()>>,
}

impl NamespaceList {
    pub fn open(dir: &StateDir) -> Self {
        let (file, saved) = dir.open::<SavedNamespaces>(FILE, VERSION);
        let stale_marker = dir.stale_marker(BEHIND);
        // The plugin would believe a file that we ignore, such as another node's.
        if saved.is_none() && file.exists() {
            stale_marker.set();
        }
        let saved = saved.filter(|_| !stale_marker.is_set());
        Self {
            writer: Arc::new(Writer {
                file,
                stale_marker,
                revision: Mutex::new(0),
                has_no_file: AtomicBool::new(saved.is_none()),
            }),
            saved: saved.unwrap_or_default(),
            revision: 0,
            namespaces: None,
            with_policy: Names::new(),
            guarded: Names::new(),
            to_review: None,
            modes: None,
            policies_changed: false,
            may_be_outdated: true,
            next_save: Instant::now(),
            writing: None,
        }
    }

    pub fn observe(&mut self, change: &Change) {
        match (change, &mut self.namespaces) {
            (Change::Policies(_), _) => self.policies_changed = true,
            (Change::ClusterPolicies(_), _) => self.to_review = None,
            (Change::Namespaces(Delta::Replace(all)), names) => {
                *names = Some(all.iter().map(|namespace| namespace.name.clone()).collect());
                self.to_review = None;
            }
            (Change::Namespaces(Delta::Put(namespace)), Some(names)) => {
                names.insert(namespace.name.clone());
                if let Some(to_review) = &mut self.to_review {
                    to_review.insert(namespace.name.clone());
                }
            }
            (Change::Namespaces(Delta::Delete(name)), Some(names)) => {
                names.remove(name);
                self.guarded.remove(name);
            }
            _ => return,
        }
        self.may_be_outdated = true;
    }

    /// Returns once the disk lists no namespace that needs the agent. That takes a write only if one has just begun to.
    pub async fn restrict(&mut self, index: &Index, modes: Modes) {
        let has_more_guarded = self.review(index);
        if std::mem::take(&mut self.policies_changed) {
            // Even a policy that cannot be read has its namespace.
            self.with_policy = index
                .policies()
                .map(|policy| policy.name.namespace.clone())
                .collect();
        } else if !has_more_guarded && self.modes.as_ref() == Some(&modes) {
            return;
        }
        let restricted = self.saved.restricted(&self.selected(), &modes);
        self.modes = Some(modes);
        self.may_be_outdated = true;
        if restricted != self.saved {
            _ = self.write(restricted).await;
        }
    }

    /// Brings the file up to date in the background. Call it only once the policies are listed.
    pub fn save_if_due(&mut self, now: Instant) {
        let has_no_file = self.writer.has_no_file.load(Ordering::Relaxed);
        let is_idle = self.writing.as_ref().is_none_or(JoinHandle::is_finished);
        let is_due = (self.may_be_outdated || has_no_file) && is_idle && self.next_save <= now;
        let (true, Some(namespaces), Some(modes)) = (is_due, &self.namespaces, &self.modes) else {
            return;
        };
        self.may_be_outdated = false;
        self.next_save = now + SAVE_INTERVAL;
        let current = SavedNamespaces::new(namespaces, &self.selected(), modes);
        if current != self.saved || has_no_file {
            self.writing = Some(self.write(current));
        }
    }

    fn selected(&self) -> Names {
        &self.with_policy | &self.guarded
    }

    /// Brings `guarded` up to date, and returns whether it gained a namespace.
    fn review(&mut self, index: &Index) -> bool {
        let names = self.to_review.replace(Names::new()).unwrap_or_else(|| {
            self.guarded.clear();
            let known = self.namespaces.iter().flatten();
            known.chain(&self.saved.unselected).cloned().collect()
        });
        let mut has_gained = false;
        for name in names {
            if index.is_guarded(&name) {
                has_gained |= self.guarded.insert(name);
            } else {
                self.guarded.remove(&name);
            }
        }
        has_gained
    }

    fn write(&mut self, content: SavedNamespaces) -> JoinHandle<()> {
        self.saved = content.clone();
        self.revision += 1;
        let revision = self.revision;
        let writer = self.writer.clone();
        spawn_blocking(move || writer.write(revision, &content))
    }
}

struct Writer {
    file: StateFile<SavedNamespaces>,
    stale_marker: StaleMarker,
    /// The latest revision that was written. The lock is held during a write.
    revision: Mutex<u64>,
    /// The disk has no list that can be trusted.
    has_no_file: AtomicBool,
}

impl Writer {
    fn write(&self, revision: u64, content: &SavedNamespaces) {
        let mut latest = self.revision.lock().unwrap_or_else(PoisonError::into_inner);
        if revision < *latest {
            return;
        }
        *latest = revision;
        let is_saved = self.file.save(content);
        self.has_no_file.store(!is_saved, Ordering::Relaxed);
        if is_saved {
            self.stale_marker.clear();
        } else if self.file.exists() && self.file.remove().is_err() {
            // The marker goes beside the CNI socket if the disk is read-only.
            self.stale_marker.set();
        }
    }
}

#[cfg(test)]
mod tests {
    use fairlead_model::mode::Npm;

    use super::*;

    const ALL: [&str; 4] = ["open", "shop", "trial", "unknown"];

    fn names(names: &[&str]) -> Names {
        names.iter().map(|name| Arc::from(*name)).collect()
    }

    fn listed(saved: &SavedNamespaces) -> Vec<&'static str> {
        ALL.into_iter().filter(|name| saved.contains(name)).collect()
    }

    #[test]
    fn a_namespace_is_listed_if_it_has_no_policy_or_is_not_enforced() {
        let selected = names(&["shop", "trial"]);
        let cases: [(_, &[&str], _, &[&str]); 6] = [
            (Mode::Enforce, &[], Npm::Absent, &["open"]),
            (Mode::Enforce, &["trial"], Npm::Starting, &["open"]),
            (Mode::Audit, &["trial"], Npm::Absent, &["open", "trial"]),
            (Mode::Audit, &[], Npm::Absent, &ALL),
            (Mode::Off, &[], Npm::Absent, &ALL),
            (Mode::Enforce, &[], Npm::Enforcing, &ALL),
        ];
        for (flag, audited, npm, expected) in cases {
            let modes = Modes {
                source_check_exempt: Default::default(),
                flag,
                label: None,
                audit_namespaces: audited.iter().map(ToString::to_string).collect(),
                npm,
            };
            let saved = SavedNamespaces::new(&names(&ALL[..3]), &selected, &modes);
            assert_eq!(listed(&saved), expected, "{modes:?}");
            assert_eq!(saved.restricted(&selected, &modes), saved);
            // Before the policies are listed, none is known. That must add no namespace.
            assert_eq!(
                listed(&saved.restricted(&Names::new(), &Modes::default())),
                ["open"]
            );
            assert_eq!(
                listed(&saved.restricted(&names(&["open"]), &Modes::default())),
                [""; 0]
            );
        }
    }
}
