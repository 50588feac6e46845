//! `--install-cni`: keeps the plugin's binary and our conflist in place, on a thread of its own.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::conflist::{self, Settings};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::Value;
use tokio::sync::watch;

use super::files::{self, Binary, Changes};
use crate::CniInstall;
use fairlead_runtime::failed;
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::PartStatus;
use fairlead_sandbox::PolicyClient;

const RESYNC: Duration = Duration::from_secs(1);
const UNTIL_INSTALLED: Duration = Duration::from_millis(200);
/// Between a removal and a rewrite of the real file, ours must stay, or a pod could start without it.
const GRACE: Duration = Duration::from_secs(5);
/// Between two passes. It doubles while write follows write, so that a fight over a file stays cheap.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Preconditions {
    /// Nothing is written without it: the files are the business of the agent that has the socket.
    pub serving: watch::Receiver<bool>,
    /// Without it, only the binary is installed, for conflists that name it as their IPAM plugin.
    pub policy: Option<PolicyClient>,
}

pub(super) struct Installer {
    binary: Binary,
    conf_dir: PathBuf,
    settings: Settings,
    preconditions: Preconditions,
    source_vanished: Option<Instant>,
    last_write: Option<Instant>,
    pause: Duration,
    status: PartStatus,
    installed: Gauge,
    writes: Labelled<Counter>,
}

impl Installer {
    pub fn new(
        config: &CniInstall,
        socket: &Path,
        preconditions: Preconditions,
        status: PartStatus,
        metrics: &Metrics,
    ) -> Self {
        let writes: Labelled<_> = metrics.register("cni_install_writes", "Files of ours written or removed");
        _ = ["binary", "conflist"].map(|file| drop(writes.get_or_create(&[("file", file)])));
        Self {
            binary: Binary::new(&config.bin_dir),
            conf_dir: config.conf_dir.clone(),
            settings: Settings {
                socket: socket.to_string_lossy().into(),
                exempt_namespaces: config.exempt_namespaces.clone(),
            },
            preconditions,
            source_vanished: None,
            last_write: None,
            pause: SHORTEST_PAUSE,
            status,
            installed: metrics.register("cni_installed", "Whether new pods go through the plugin"),
            writes,
        }
    }

    /// Ends only if the thread does. The exit need not wait for it, since each write is atomic.
    pub async fn run(self) {
        fairlead_runtime::on_own_thread("cni-install", move || self.keep_installed()).await;
    }

    fn keep_installed(mut self) {
        let changes = Changes::new();
        loop {
            changes.watch(&self.conf_dir);
            let problem = self.reconcile().err();
            self.installed.set(i64::from(problem.is_none()));
            if self.status.set(problem.clone()) && problem.is_some() && self.can_answer() {
                tracing::warn!(
                    reason = problem,
                    "the CNI plugin is not installed as it should be"
                );
            }
            let just_wrote = self.last_write.is_some_and(|time| time.elapsed() < self.pause);
            thread::sleep(if just_wrote { self.pause } else { SHORTEST_PAUSE });
            changes.wait(if problem.is_none() {
                RESYNC
            } else {
                UNTIL_INSTALLED
            });
        }
    }

    fn reconcile(&mut self) -> Result<(), String> {
        if !*self.preconditions.serving.borrow() {
            return Err("waiting for the socket".into());
        }
        let binary = self.binary.path.clone();
        let binary = match self.binary.install() {
            Ok(written) => Ok(written.then(|| self.wrote("binary", &binary, "wrote"))),
            Err(error) => Err(failed("install", &binary, error)),
        };
        let Some(policy) = self.preconditions.policy.clone() else {
            return binary.map(drop);
        };
        let files =
            files::read_configs(&self.conf_dir).map_err(|error| failed("read", &self.conf_dir, error))?;
        // A conflist that is already there follows the real one, whatever else is wrong.
        let is_first = !files.keys().any(|name| conflist::is_ours(name));
        if is_first {
            binary.clone()?;
            // On a node where we cannot enforce, no pod could start.
            if !policy.state.borrow().is_in_force {
                return Err("waiting for the rules to be in force".into());
            }
        }
        let mut settings = self.settings.clone();
        // We protect no pod meanwhile, so none may depend on us.
        if policy.state.borrow().is_standing_by {
            settings.exempt_namespaces = ["*".into()].into();
        }
        let plan = conflist::plan(&files, &settings);
        self.source_vanished = plan
            .source_vanished
            .then(|| self.source_vanished.unwrap_or_else(Instant::now));
        if self.source_vanished.is_some_and(|since| since.elapsed() < GRACE) {
            return binary.map(drop);
        }
        self.source_vanished = None;
        if let Some((name, content)) = &plan.write {
            if is_first {
                self.check_bin_dir(content)?;
            }
            let path = self.conf_dir.join(name);
            files::write_config(&path, content).map_err(|error| failed("write", &path, error))?;
            self.wrote("conflist", &path, "wrote");
        }
        for name in &plan.remove {
            let path = self.conf_dir.join(name);
            fs::remove_file(&path).map_err(|error| failed("remove", &path, error))?;
            self.wrote("conflist", &path, "removed");
        }
        binary?;
        plan.problem.map_or(Ok(()), |problem| {
            Err(format!("in {}, {problem}", self.conf_dir.display()))
        })
    }

    /// If the runtime could not find our binary, our conflist would stop every pod from starting.
    fn check_bin_dir(&self, conflist: &Value) -> Result<(), String> {
        let main = self
            .binary
            .path
            .with_file_name(conflist["plugins"][0]["type"].as_str().unwrap_or_default());
        // Not followed: in a container, a link may lead to a directory that only the node sees.
        main.symlink_metadata().is_ok().then_some(()).ok_or_else(|| {
            format!(
                "waiting for {}: --cni-bin-dir must be the directory that holds the node's own plugin",
                main.display()
            )
        })
    }

    fn can_answer(&self) -> bool {
        *self.preconditions.serving.borrow()
            && self
                .preconditions
                .policy
                .as_ref()
                .is_none_or(|policy| policy.state.borrow().is_in_force)
    }

    fn wrote(&mut self, file: &'static str, path: &Path, verb: &str) {
        let again = self
            .last_write
            .replace(Instant::now())
            .is_some_and(|last| last.elapsed() < RESYNC * 2);
        self.pause = if again {
            (self.pause * 2).min(RESYNC)
        } else {
            SHORTEST_PAUSE
        };
        self.writes.get_or_create(&[("file", file)]).inc();
        tracing::info!(path = %path.display(), "{verb} the CNI plugin's {file}");
    }
}
