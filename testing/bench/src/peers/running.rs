//! A peer's process on a node, and bounded waits for it to enforce.

use std::cell::{Cell, RefCell};
use std::os::unix::process::CommandExt;
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fairlead_testkit::Process;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::Peer;
use super::program::Program;
use crate::fixture::{Edit, Fixture, Hosts};
use crate::load::OPEN_PORT;
use crate::prober::is_answered;
use crate::rows::api_load::{Meter, Reading};
use crate::usage;

/// Each poll also samples the memory of the peer's children.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A peer is suspended this long before its startup delay would end.
const MARGIN: Duration = Duration::from_secs(30);
/// In characters, of the peer's log.
const MAX_QUOTE: usize = 300;

/// It is killed on drop, with its children.
pub struct Running {
    program: Program,
    process: Process,
    fixture: Rc<Fixture>,
    timeout: Duration,
    startup_ends: Instant,
    /// Keeps a peer that was started early suspended until the sender is dropped.
    suspender: RefCell<Option<(Sender<()>, JoinHandle<()>)>>,
    peak_with_children: Cell<f64>,
    server_use_at_start: Cell<Option<Reading>>,
}

impl Running {
    /// A peer with a startup delay may be started long before [`enforce`](Self::enforce), on a fixture that is in use.
    pub fn start(peer: &Peer, fixture: Rc<Fixture>, timeout: Duration) -> anyhow::Result<Self> {
        let Peer { program, binary } = peer;
        let mut command = program.command(binary, fixture.hosts.node(), &fixture.api.kubeconfig())?;
        let process = Process::try_spawn(program.name(), command.process_group(0))
            .map_err(|error| anyhow::anyhow!("it cannot be started: {error}"))?;
        let pid = Pid::from_raw(process.pid().cast_signed());
        let suspender = program.startup_delay().checked_sub(MARGIN).map(|delay| {
            let (sender, turn) = mpsc::channel();
            let suspend = move || {
                if turn.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                    let _ = kill(pid, Signal::SIGSTOP);
                    let _ = turn.recv();
                    let _ = kill(pid, Signal::SIGCONT);
                }
            };
            (sender, thread::spawn(suspend))
        });
        let startup_ends = Instant::now() + program.startup_delay();
        let suspender = RefCell::new(suspender);
        Ok(Self {
            program: *program,
            process,
            fixture,
            timeout,
            startup_ends,
            suspender,
            peak_with_children: Cell::new(0.0),
            server_use_at_start: Cell::new(None),
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn fixture(&self) -> &Fixture {
        &self.fixture
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn decides_in_the_kernel(&self) -> bool {
        self.program != Program::KubeNetworkPolicies
    }

    /// In MiB: the most that any wait has seen.
    pub fn peak_with_children(&self) -> f64 {
        self.peak_with_children.get()
    }

    /// What the API server used until the verdicts were first right.
    pub fn server_use_at_start(&self) -> Option<Reading> {
        self.server_use_at_start.get()
    }

    /// Returns once it gives the right verdicts, and has no more of the load to work through.
    pub fn enforce(&self) -> anyhow::Result<()> {
        let meter = Meter::start(&self.fixture);
        self.resume();
        while Instant::now() < self.startup_ends {
            self.ensure_running()?;
            sleep(POLL_INTERVAL);
        }
        self.wait_for_verdicts()?;
        self.server_use_at_start.set(Some(meter.read()));
        self.wait_until_idle()?;
        self.check_verdicts()
    }

    /// Returns once it has applied an edit that came after all earlier changes of its kind.
    pub fn catch_up(&self, edit: Edit) -> anyhow::Result<()> {
        let Hosts { stranger, server, .. } = &self.fixture.hosts;
        for opens in [true, false] {
            self.fixture.api.update(edit.object(self.fixture.load(), opens));
            self.wait("no changed verdict", || {
                ensure!(
                    is_answered(stranger, server, OPEN_PORT) == opens,
                    "an edit is not in force"
                );
                Ok(())
            })?;
        }
        self.wait_until_idle()
    }

    pub fn wait_for_verdicts(&self) -> anyhow::Result<()> {
        self.wait("verdicts not right", || self.check_verdicts())
    }

    /// Waits until it has no child and uses almost no CPU, for several polls in a row.
    pub fn wait_until_idle(&self) -> anyhow::Result<()> {
        let mut used = usage::cpu_time(self.pid());
        let mut quiet_polls = 0;
        self.wait("not idle", || {
            let before = std::mem::replace(&mut used, usage::cpu_time(self.pid()));
            let is_quiet = used - before < POLL_INTERVAL / 10 && usage::children(self.pid()).is_empty();
            quiet_polls = if is_quiet { quiet_polls + 1 } else { 0 };
            ensure!(quiet_polls > 3, "it is still at work");
            Ok(())
        })
    }

    fn check_verdicts(&self) -> anyhow::Result<()> {
        for (from, to, port, is_allowed) in self.fixture.hosts.verdicts() {
            let source = from.addresses()[0];
            let destination = to.addresses()[0];
            let wrong = if is_allowed { "dropped" } else { "allowed" };
            ensure!(
                is_answered(from, to, port) == is_allowed,
                "{source} → {destination} {port}/udp is {wrong}"
            );
        }
        Ok(())
    }

    fn wait(&self, failure: &str, mut check: impl FnMut() -> anyhow::Result<()>) -> anyhow::Result<()> {
        let start = Instant::now();
        loop {
            self.ensure_running()?;
            self.peak_with_children
                .update(|peak| peak.max(usage::resident_with_children(self.pid())));
            match check() {
                Ok(()) => return Ok(()),
                Err(_) if start.elapsed() < self.timeout => sleep(POLL_INTERVAL),
                Err(error) => {
                    let peak = usage::peak_resident(self.pid()).unwrap_or_default();
                    bail!(
                        "{failure} within {:?}: {error}; peak so far {peak:.0} MiB{}",
                        self.timeout,
                        self.log_excerpt()
                    )
                }
            }
        }
    }

    /// It is not reaped, so its id stays its own until the drop.
    fn ensure_running(&self) -> anyhow::Result<()> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(Pid::from_raw(self.pid().cast_signed())), flags)? {
            WaitStatus::Exited(_, code) => {
                bail!(
                    "it exited with code {code}: no more verdicts{}",
                    self.log_excerpt()
                )
            }
            WaitStatus::Signaled(_, signal, _) => {
                bail!("it was ended by {signal}: no more verdicts{}", self.log_excerpt())
            }
            _ => Ok(()),
        }
    }

    /// Quotes its last klog error, or else its last line.
    fn log_excerpt(&self) -> String {
        let output = self.process.output();
        let is_error = |line: &&str| matches!(line.as_bytes(), [b'E' | b'F', b'0' | b'1', ..]);
        let line = output
            .lines()
            .rfind(is_error)
            .or_else(|| output.lines().next_back());
        let quote = |line: &str| {
            format!(
                "; it logged: {}",
                line.chars().take(MAX_QUOTE).collect::<String>()
            )
        };
        line.map(quote).unwrap_or_default()
    }

    fn resume(&self) {
        if let Some((sender, suspender)) = self.suspender.take() {
            drop(sender);
            let _ = suspender.join();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A child that outlived it could write rules into the next agent's node.
        let _ = killpg(Pid::from_raw(self.pid().cast_signed()), Signal::SIGKILL);
        self.resume();
    }
}
