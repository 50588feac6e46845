//! The two threads that run while some pod has a `domainNames` rule. Neither waits for the back end's loop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use fairlead_netlink::{Queue, QueueCloser};
use fairlead_policy_dns::Saved;
use fairlead_runtime::state::StateFile;

use super::learned::Learned;
use super::sets::BACKSTOP_TIMEOUT;
use crate::Error;

/// Bypass helps only while nothing is bound to the queue. If the agent freezes, answers skip it after this long.
pub(crate) const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(3);
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(500);
/// Other programs use low numbers. The first of these that is free is taken.
const QUEUE_NUMBERS: std::ops::Range<u16> = 0xfa1e..0xfa2e;
const QUEUE_FEATURE: &str = "nfnetlink_queue (CONFIG_NETFILTER_NETLINK_QUEUE)";
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
/// After a crash, what was learned since the last save is read back from the kernel.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// Holds each answer until its addresses are in the kernel. Dropping it releases those that are still held.
pub(super) struct QueueThread {
    pub number: u16,
    closer: QueueCloser,
    is_closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl QueueThread {
    pub fn start(learned: Learned) -> Result<Self, Error> {
        let (queue, number) = bind()?;
        let closer = queue.closer();
        let is_closing = Arc::new(AtomicBool::new(false));
        let flag = is_closing.clone();
        let thread = spawn("dns-queue", move || {
            if let Err(error) = hold_answers(queue, &learned, &flag) {
                tracing::error!(%error, "cannot read the queue of DNS answers; will retry");
            }
        })?;
        Ok(Self {
            number,
            closer,
            is_closing,
            thread: Some(thread),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for QueueThread {
    fn drop(&mut self) {
        let is_closed = self.closer.close().is_ok();
        self.is_closing.store(true, Ordering::Relaxed);
        // An open queue might never fall idle.
        if let Some(thread) = self.thread.take().filter(|_| is_closed) {
            _ = thread.join();
        }
    }
}

fn bind() -> Result<(Queue, u16), Error> {
    for number in QUEUE_NUMBERS {
        match Queue::bind(number, WATCHDOG_INTERVAL) {
            Ok(queue) => return Ok((queue, number)),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::PermissionDenied | io::ErrorKind::ResourceBusy
                ) => {}
            Err(error) => return Err(Error::new("open a netfilter queue", &error, Some(QUEUE_FEATURE))),
        }
    }
    Err(Error::Other {
        attempt: "open a netfilter queue".into(),
        cause: format!(
            "other programs have the numbers {} to {}",
            QUEUE_NUMBERS.start,
            QUEUE_NUMBERS.end - 1
        ),
    })
}

fn hold_answers(mut queue: Queue, learned: &Learned, is_closing: &AtomicBool) -> io::Result<()> {
    let drops = learned.lock().metrics.queue_drops.clone();
    let mut next_renewal = Instant::now();
    loop {
        // Only this thread renews the watchdog, so that it lapses whenever answers are not being released.
        if next_renewal <= Instant::now() {
            next_renewal = Instant::now() + WATCHDOG_INTERVAL;
            learned.lock().renew_watchdog();
        }
        let received = queue.receive(|packet| learned.observe(&packet))?;
        drops.inc_by(received.missed.into());
        // A full socket loses the kernel's word that the queue is drained.
        if received.is_drained || (received.timed_out && is_closing.load(Ordering::Relaxed)) {
            return Ok(());
        }
    }
}

/// Deletes addresses at their deadlines, renews the kernel's timeouts and saves the cache, last when dropped.
pub(super) struct ExpiryThread {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl ExpiryThread {
    pub fn start(learned: Learned, file: Arc<StateFile<Saved>>) -> Result<Self, Error> {
        let (stop, stopped) = mpsc::channel();
        let thread = spawn("dns-expiry", move || expire(&learned, &file, &stopped))?;
        let thread = Some(thread);
        Ok(Self { stop, thread })
    }
}

impl Drop for ExpiryThread {
    fn drop(&mut self) {
        _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

fn expire(learned: &Learned, file: &StateFile<Saved>, stopped: &mpsc::Receiver<()>) {
    // The kernel's timeouts may have nearly run out while no agent ran.
    let mut next_renewal = Instant::now();
    let mut next_save = Instant::now();
    let mut saved_revision = None;
    loop {
        let is_last = stopped.recv_timeout(EXPIRY_INTERVAL) != Err(RecvTimeoutError::Timeout);
        let now = Instant::now();
        let expired = learned.lock().cache.expire(now);
        learned.write(expired);
        learned.lock().show_metrics();

        let revision = Some(learned.lock().cache.revision());
        if is_last || (next_save <= now && revision != saved_revision) {
            next_save = now + SAVE_INTERVAL;
            let saved = learned.lock().cache.save(now, SystemTime::now());
            if file.save(&saved) {
                saved_revision = revision;
            }
        }
        if is_last {
            return;
        }
        if next_renewal <= now {
            next_renewal = now + BACKSTOP_TIMEOUT / 4;
            let elements: Vec<_> = learned.lock().cache.elements().collect();
            learned.write(elements);
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| Error::new("start a thread", &cause, None))
}
