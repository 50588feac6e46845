//! Keeps the plugin's binary and our conflist in place, on a thread of its own.
//!
//! Both files are replaced atomically, only if they differ, and stay when the agent exits. The first conflist is
//! written only once the rules are in force, so a node that cannot enforce goes on starting pods. While the agent
//! stands by for Azure NPM, the conflist exempts every namespace.
//!
//! Unless `--install-cni` asks for the plugin, a node on which it cannot be installed gets a warning and is ready.

mod error;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use fairlead_runtime::backoff::Backoff;
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::{ReadinessCheck, RoleStatus};
use fairlead_runtime::ticker;
use fairlead_sandbox::{PolicyClient, Sandboxes};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::Value;
use tokio::sync::watch;

use self::error::{InstallError, failed};
use super::files::{self, Binary, DirWatcher};
use super::verification::{Verdict, Verification};
use crate::CniInstall;
use crate::conflist::{self, ConfigDir, Plan, Settings};

const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Between a removal and a rewrite of the real file, ours must stay, or a pod could start without it.
const GRACE: Duration = Duration::from_secs(5);
/// A socket that takes longer than this is not just on its way.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between passes doubles while write follows write, so that a conflict with another writer is cheap.
const MIN_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Preconditions {
    /// Only the agent that has the socket writes the files.
    pub serving: watch::Receiver<bool>,
    /// Without the policy role, only the binary is installed, for conflists that name it as their IPAM plugin.
    pub policy: Option<PolicyClient>,
    pub role: RoleStatus,
}

pub(super) struct Installer {
    is_required: bool,
    binary: Binary,
    conf_dir: PathBuf,
    settings: Settings,
    preconditions: Preconditions,
    sandboxes: Sandboxes,
    started: Instant,
    /// Our conflist, as of the last pass.
    conflist: Option<PathBuf>,
    /// It exists from when our conflist is in place until the runtime first calls the plugin.
    verification: Option<Verification>,
    /// When a fault may last have let a pod past the plugin.
    last_fault: Option<SystemTime>,
    logged_fault: Option<String>,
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
        sandboxes: Sandboxes,
        status: ReadinessCheck,
        metrics: &Metrics,
    ) -> Self {
        let writes: Labelled<_> = metrics.register("cni_install_writes", "Files of ours written or removed");
        for file in ["binary", "conflist"] {
            _ = writes.get_or_create(&[("file", file)]);
        }
        Self {
            is_required: config.is_required,
            binary: Binary::new(&config.bin_dir),
            conf_dir: config.conf_dir.clone(),
            settings: Settings {
                socket: socket.to_string_lossy().into(),
                state_dir: config.state_dir.to_string_lossy().into(),
                exempt_namespaces: config.exempt_namespaces.clone(),
            },
            preconditions,
            sandboxes,
            started: Instant::now(),
            conflist: None,
            verification: None,
            last_fault: None,
            logged_fault: None,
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
            let result = self.reconcile();
            self.report(result.as_ref().err());
            let just_wrote = self.last_write.is_some_and(|time| time.elapsed() < self.pause);
            thread::sleep(if just_wrote { self.pause } else { MIN_PAUSE });
            watcher.wait(
                if result.is_ok() && watcher.is_watching() && !self.expects_change() {
                    ticker::IDLE_PERIOD
                } else if self.status.passes() {
                    RESYNC_INTERVAL
                } else {
                    RETRY_INTERVAL
                },
            );
        }
    }

    /// Whether our conflist may have to change with no change in its directory.
    fn expects_change(&self) -> bool {
        let policy = self.preconditions.policy.as_ref();
        self.source_vanished.is_some() || policy.is_some_and(|policy| policy.state.borrow().is_standing_by)
    }

    fn report(&mut self, error: Option<&InstallError>) {
        self.installed.set(i64::from(error.is_none()));
        let Some(error) = error else {
            self.status.set(None);
            let written = self
                .conflist
                .as_ref()
                .and_then(|path| path.metadata().ok()?.modified().ok());
            self.logged_fault = None;
            self.sandboxes
                .set_plugin_installed(written.and(written.max(self.last_fault)));
            return;
        };
        let reason = error.to_string();
        let is_waiting = match error {
            InstallError::NotEnforcing => true,
            // While our conflist is in place, the plugin holds new pods for the socket.
            InstallError::NoSocket => self.conflist.is_some() || self.started.elapsed() < SOCKET_TIMEOUT,
            _ => false,
        };
        // A sandbox that began before the runtime had read our conflist looks the same as a wrong directory.
        let is_in_doubt = matches!(error, InstallError::NotUsedByRuntime { .. });
        if is_waiting || (self.is_required && !is_in_doubt) {
            self.status.set(Some(reason.clone()));
        } else {
            self.status.warn(format!(
                "new pods start before their rules are in force: {reason}"
            ));
        }
        if is_waiting {
            return;
        }
        self.sandboxes.set_plugin_installed(None);
        self.last_fault = Some(SystemTime::now());
        if self.logged_fault.replace(reason.clone()).as_ref() != Some(&reason) {
            tracing::warn!(reason, "the CNI plugin is not installed as it should be");
        }
    }

    fn reconcile(&mut self) -> Result<(), InstallError> {
        let Some(policy) = self.preconditions.policy.clone() else {
            self.require_socket()?;
            return self.install_binary();
        };
        let configs =
            files::read_configs(&self.conf_dir).map_err(|error| failed("read", &self.conf_dir, error))?;
        let ours = configs.keys().find(|name| conflist::is_ours(name));
        self.conflist = ours.map(|name| self.conf_dir.join(name));
        if configs.is_empty() && !self.is_required {
            return Err(InstallError::NoNetwork(self.conf_dir.clone()));
        }
        self.require_socket()?;
        let verified = self.verify(&configs);
        if let Err(InstallError::NotFoundByRuntime(_)) = verified {
            return verified;
        }

        let state = policy.state.borrow().clone();
        let mut settings = self.settings.clone();
        // We protect no pod meanwhile, so none may depend on us.
        if state.is_standing_by {
            settings.exempt_namespaces = ["*".into()].into();
        }
        let plan = conflist::plan(&configs, &settings);
        if ours.is_none() {
            self.prepare(&plan, state.is_in_force)?;
        }
        // A conflist that is already there follows the real one, whatever else is wrong.
        let binary = self.install_binary();
        self.source_vanished = plan
            .source_vanished
            .then(|| self.source_vanished.unwrap_or_else(Instant::now));
        if self.source_vanished.is_some_and(|since| since.elapsed() < GRACE) {
            return binary;
        }
        self.source_vanished = None;
        let has_conflist = plan.write.is_some() || ours.is_some_and(|name| !plan.remove.contains(name));
        if plan.problem.is_some() || !has_conflist {
            self.verification = None;
        } else if self.verification.is_none() {
            self.verification = Verification::begin(&self.sandboxes);
        }
        if let Some((name, content)) = &plan.write {
            let path = self.conf_dir.join(name);
            files::write_config(&path, content).map_err(|error| failed("write", &path, error))?;
            self.wrote("conflist", &path, "wrote");
            self.conflist = Some(path);
        }
        plan.remove
            .iter()
            .try_for_each(|name| self.remove_conflist(name))?;
        binary?;
        match plan.problem {
            None => verified,
            Some(conflist::Problem::NoNetwork) => Err(InstallError::NoNetwork(self.conf_dir.clone())),
            Some(problem) => Err(InstallError::Conflist {
                dir: self.conf_dir.clone(),
                problem,
            }),
        }
    }

    fn require_socket(&self) -> Result<(), InstallError> {
        if !*self.preconditions.serving.borrow() {
            return Err(InstallError::NoSocket);
        }
        Ok(())
    }

    /// Fails unless pods could start through a first conflist of ours.
    fn prepare(&mut self, plan: &Plan, is_in_force: bool) -> Result<(), InstallError> {
        let bin_dir = (plan.write.as_ref()).map_or(Ok(()), |(_, content)| self.check_bin_dir(content));
        // Unless we are asked to, we leave nothing in a directory that is most likely not the runtime's.
        let is_unusable = plan.write.is_none() && plan.problem.is_some();
        if self.is_required || (bin_dir.is_ok() && !is_unusable) {
            self.install_binary()?;
        }
        if !is_in_force {
            return Err(InstallError::NotEnforcing);
        }
        if plan.write.is_some() && self.preconditions.role.has_state_errors() {
            return Err(InstallError::CannotSave);
        }
        bin_dir
    }

    /// Removes our conflist if it keeps pods from starting.
    fn verify(&mut self, configs: &ConfigDir) -> Result<(), InstallError> {
        self.verification.take_if(|_| self.sandboxes.was_plugin_called());
        let verdict = (self.verification.as_mut()).map(|verification| verification.check(&self.sandboxes));
        match verdict {
            None | Some(Verdict::Unknown) => Ok(()),
            Some(Verdict::Bypassed(pod)) => Err(InstallError::NotUsedByRuntime {
                pod,
                dir: self.conf_dir.clone(),
            }),
            Some(Verdict::Blocking) => {
                let mut ours = configs.keys().filter(|name| conflist::is_ours(name));
                ours.try_for_each(|name| self.remove_conflist(name))?;
                Err(InstallError::NotFoundByRuntime(self.binary.path.clone()))
            }
        }
    }

    fn remove_conflist(&mut self, name: &str) -> Result<(), InstallError> {
        let path = self.conf_dir.join(name);
        fs::remove_file(&path).map_err(|error| failed("remove", &path, error))?;
        self.wrote("conflist", &path, "removed");
        Ok(())
    }

    /// If the runtime could not find our binary, our conflist would stop every pod from starting.
    fn check_bin_dir(&self, conflist: &Value) -> Result<(), InstallError> {
        let main = self.binary.path.with_file_name(files::program_name(
            conflist["plugins"][0]["type"].as_str().unwrap_or_default(),
        ));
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
