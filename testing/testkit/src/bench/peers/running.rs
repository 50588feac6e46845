//! A peer's process on a node, and bounded waits for it to enforce.

use std::cell::{Cell, RefCell};
use std::os::unix::process::CommandExt;
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::Peer;
use super::program::Program;
use crate::Process;
use crate::bench::fixture::{Edit, Fixture, Hosts};
use crate::bench::load::OPEN_PORT;
use crate::bench::prober::is_answered;
use crate::bench::usage;

/// How often a wait looks at the peer, and so how often its children's memory is sampled.
const LOOK: Duration = Duration::from_millis(50);
/// A slumbering peer is stopped this long before it would wake.
const MARGIN: Duration = Duration::from_secs(30);
/// In characters, of the peer's log.
const MAX_QUOTE: usize = 300;

/// It is killed on drop, with its children.
pub struct Running {
    program: Program,
    process: Process,
    fixture: Rc<Fixture>,
    patience: Duration,
    wakes: Instant,
    /// Keeps a slumbering peer from waking before its turn, until the sender is dropped.
    holder: RefCell<Option<(Sender<()>, JoinHandle<()>)>>,
    peak_with_children: Cell<f64>,
}

impl Running {
    /// One that slumbers may be started long before [`enforce`](Self::enforce), on a fixture that is in use.
    pub fn start(peer: &Peer, fixture: Rc<Fixture>, patience: Duration) -> anyhow::Result<Self> {
        let Peer { program, binary } = peer;
        let mut command = program.command(binary, fixture.hosts.node(), &fixture.api.kubeconfig())?;
        let process = Process::try_spawn(program.name(), command.process_group(0))
            .map_err(|error| anyhow::anyhow!("it cannot be started: {error}"))?;
        let pid = Pid::from_raw(process.pid().cast_signed());
        let holder = program.slumber().checked_sub(MARGIN).map(|delay| {
            let (sender, turn) = mpsc::channel();
            let hold = move || {
                if turn.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                    let _ = (
                        kill(pid, Signal::SIGSTOP),
                        turn.recv(),
                        kill(pid, Signal::SIGCONT),
                    );
                }
            };
            (sender, thread::spawn(hold))
        });
        let (wakes, holder) = (Instant::now() + program.slumber(), RefCell::new(holder));
        Ok(Self {
            program: *program,
            process,
            fixture,
            patience,
            wakes,
            holder,
            peak_with_children: Cell::new(0.0),
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn fixture(&self) -> &Fixture {
        &self.fixture
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    pub fn decides_in_the_kernel(&self) -> bool {
        self.program != Program::KubeNetworkPolicies
    }

    /// In MiB: the most that any wait has seen.
    pub fn peak_with_children(&self) -> f64 {
        self.peak_with_children.get()
    }

    /// Returns once it gives the right verdicts, and has no more of the load to work through.
    pub fn enforce(&self) -> anyhow::Result<()> {
        self.release();
        while Instant::now() < self.wakes {
            self.ensure_running()?;
            sleep(LOOK);
        }
        self.wait_for_verdicts()?;
        self.wait_for_rest()?;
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
        self.wait_for_rest()
    }

    pub fn wait_for_verdicts(&self) -> anyhow::Result<()> {
        self.wait("verdicts not right", || self.check_verdicts())
    }

    /// Until it has run no child and next to nothing itself, for several looks in a row.
    pub fn wait_for_rest(&self) -> anyhow::Result<()> {
        let (mut used, mut quiet_looks) = (usage::processor_time(self.pid()), 0);
        self.wait("no rest", || {
            let before = std::mem::replace(&mut used, usage::processor_time(self.pid()));
            let is_quiet = used - before < LOOK / 10 && usage::children(self.pid()).is_empty();
            quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
            ensure!(quiet_looks > 3, "it is still at work");
            Ok(())
        })
    }

    fn check_verdicts(&self) -> anyhow::Result<()> {
        for (from, to, port, is_allowed) in self.fixture.hosts.verdicts() {
            let (source, destination) = (from.addresses()[0], to.addresses()[0]);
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
                Err(_) if start.elapsed() < self.patience => sleep(LOOK),
                Err(error) => {
                    let peak = usage::peak_resident(self.pid()).unwrap_or_default();
                    bail!(
                        "{failure} within {:?}: {error}; peak so far {peak:.0} MiB{}",
                        self.patience,
                        self.last_words()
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
                    self.last_words()
                )
            }
            WaitStatus::Signaled(_, signal, _) => {
                bail!("it was ended by {signal}: no more verdicts{}", self.last_words())
            }
            _ => Ok(()),
        }
    }

    /// Its last error as klog marks one, or else its last line.
    fn last_words(&self) -> String {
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

    fn release(&self) {
        if let Some((sender, holder)) = self.holder.take() {
            drop(sender);
            let _ = holder.join();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A child that outlived it could write rules into the next contender's node.
        let _ = killpg(Pid::from_raw(self.pid().cast_signed()), Signal::SIGKILL);
        self.release();
    }
}
