//! `--install-cni`: keeps the plugin's binary and our conflist in place, on a thread of its own.
//!
//! Both files are replaced atomically, only if they differ, and stay when the agent exits. The first conflist is
//! written only once the rules are in force, so a node that cannot enforce goes on starting pods. While the agent
//! stands by for Azure NPM, the conflist exempts every namespace.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::ReadinessCheck;
use fairlead_sandbox::PolicyClient;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::Value;
use tokio::sync::watch;

use super::files::{self, Binary, DirWatcher};
use crate::CniInstall;
use crate::conflist::{self, Settings};

const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Between a removal and a rewrite of the real file, ours must stay, or a pod could start without it.
const GRACE: Duration = Duration::from_secs(5);
/// The pause between passes doubles while write follows write, so that a conflict with another writer is cheap.
const MIN_PAUSE: Duration = Duration::from_millis(10);

/// Why new pods may not go through an up-to-date plugin.
#[derive(Debug, thiserror::Error)]
enum InstallError {
    #[error("waiting for the socket")]
    NoSocket,
    #[error("waiting for the rules to be in force")]
    NotEnforcing,
    #[error("waiting for {0}: --cni-bin-dir must be the directory that holds the node's own plugin")]
    WrongBinDir(PathBuf),
    #[error("in {dir}, {problem}")]
    Conflist {
        dir: PathBuf,
        problem: conflist::Problem,
    },
    #[error("cannot {verb} {path}: {error}")]
    File {
        verb: &'static str,
        path: PathBuf,
        error: io::Error,
    },
}

fn failed(verb: &'static str, path: &Path, error: io::Error) -> InstallError {
    InstallError::File {
        verb,
        path: path.into(),
        error,
    }
}

pub(super) struct Preconditions {
    /// Only the agent that has the socket writes the files.
    pub serving: watch::Receiver<bool>,
    /// Without the policy role, only the binary is installed, for conflists that name it as their IPAM plugin.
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
    backoff: Backoff,
    status: ReadinessCheck,
    installed: Gauge,
    writes: Labelled<Counter>,
}

impl Installer {
    pub fn new(
        config: &CniInstall,
        socket: &Path,
        preconditions: Preconditions,
        status: ReadinessCheck,
        metrics: &Metrics,
    ) -> Self {
        let writes: Labelled<_> = metrics.register("cni_install_writes", "Files of ours written or removed");
        for file in ["binary", "conflist"] {
            _ = writes.get_or_create(&[("file", file)]);
        }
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
            pause: MIN_PAUSE,
            backoff: Backoff::new(MIN_PAUSE, RESYNC_INTERVAL),
            status,
            installed: metrics.register("cni_installed", "Whether new pods go through the plugin"),
            writes,
        }
    }

    /// This ends only if the thread does. The exit need not wait for it, since each write is atomic.
    pub async fn run(self) {
        fairlead_runtime::run_on_thread("cni-install", move || self.keep_installed()).await;
    }

    fn keep_installed(mut self) {
        let watcher = DirWatcher::new();
        loop {
            watcher.watch(&self.conf_dir);
            let problem = self.reconcile().err().map(|error| error.to_string());
            self.installed.set(i64::from(problem.is_none()));
            if self.status.set(problem.clone()) && problem.is_some() && self.can_answer() {
                tracing::warn!(
                    reason = problem,
                    "the CNI plugin is not installed as it should be"
                );
            }
            let just_wrote = self.last_write.is_some_and(|time| time.elapsed() < self.pause);
            thread::sleep(if just_wrote { self.pause } else { MIN_PAUSE });
            watcher.wait(if problem.is_none() {
                RESYNC_INTERVAL
            } else {
                RETRY_INTERVAL
            });
        }
    }

    fn reconcile(&mut self) -> Result<(), InstallError> {
        if !*self.preconditions.serving.borrow() {
            return Err(InstallError::NoSocket);
        }
        let binary = self.install_binary();
        let Some(policy) = self.preconditions.policy.clone() else {
            return binary;
        };
        let configs =
            files::read_configs(&self.conf_dir).map_err(|error| failed("read", &self.conf_dir, error))?;
        // A conflist that is already there follows the real one, whatever else is wrong.
        let is_first = !configs.keys().any(|name| conflist::is_ours(name));
        let binary = match binary {
            Err(error) if is_first => return Err(error),
            other => other,
        };
        if is_first {
            // On a node where we cannot enforce, no pod could start.
            if !policy.state.borrow().is_in_force {
                return Err(InstallError::NotEnforcing);
            }
        }
        let mut settings = self.settings.clone();
        // We protect no pod meanwhile, so none may depend on us.
        if policy.state.borrow().is_standing_by {
            settings.exempt_namespaces = ["*".into()].into();
        }
        let plan = conflist::plan(&configs, &settings);
        self.source_vanished = plan
            .source_vanished
            .then(|| self.source_vanished.unwrap_or_else(Instant::now));
        if self.source_vanished.is_some_and(|since| since.elapsed() < GRACE) {
            return binary;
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
            Err(InstallError::Conflist {
                dir: self.conf_dir.clone(),
                problem,
            })
        })
    }

    /// If the runtime could not find our binary, our conflist would stop every pod from starting.
    fn check_bin_dir(&self, conflist: &Value) -> Result<(), InstallError> {
        let main = self
            .binary
            .path
            .with_file_name(conflist["plugins"][0]["type"].as_str().unwrap_or_default());
        // A symlink is not followed, because in a container it may lead to a directory that only the node sees.
        if main.symlink_metadata().is_err() {
            return Err(InstallError::WrongBinDir(main));
        }
        Ok(())
    }

    fn install_binary(&mut self) -> Result<(), InstallError> {
        let path = self.binary.path.clone();
        if self
            .binary
            .install()
            .map_err(|error| failed("install", &path, error))?
        {
            self.wrote("binary", &path, "wrote");
        }
        Ok(())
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
            .is_some_and(|last| last.elapsed() < RESYNC_INTERVAL * 2);
        if !again {
            self.backoff.reset();
        }
        self.pause = self.backoff.next_delay();
        self.writes.get_or_create(&[("file", file)]).inc();
        tracing::info!(path = %path.display(), "{verb} the CNI plugin's {file}");
    }
}
