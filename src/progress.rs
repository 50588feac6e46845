//! Shows a spinner during slow work.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const SHOW_AFTER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(120);

/// Shows `message` on standard error while `work` runs, if that is a terminal and the work is slow.
pub fn during<T>(message: String, work: impl FnOnce() -> T) -> T {
    updating(move || message.clone(), work)
}

/// The same, with a message that changes.
pub fn updating<T>(message: impl Fn() -> String + Send, work: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            if ended.recv_timeout(SHOW_AFTER) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})")
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let line = ProgressBar::new_spinner()
                .with_style(style)
                .with_elapsed(SHOW_AFTER);
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                line.set_message(message());
                line.tick();
            }
            line.finish_and_clear();
        });
        let _running = running;
        work()
    })
}
