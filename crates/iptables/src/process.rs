//! Runs a program with a timeout.

use std::io::{self, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_runtime::backoff::Backoff;

use crate::Error;

const MIN_EXIT_POLL: Duration = Duration::from_micros(20);
const MAX_EXIT_POLL: Duration = Duration::from_millis(1);

/// Returns the standard output of a successful run.
pub fn run(command: &mut Command, input: String, timeout: Duration) -> Result<String, Error> {
    let spawned = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = spawned.map_err(|cause| Error::Spawn {
        command: describe(command),
        cause,
    })?;
    match wait_with_output(&mut child, input, Instant::now() + timeout) {
        Ok((status, stdout, _)) if status.success() => Ok(stdout),
        Ok((status, _, stderr)) => Err(Error::Failed {
            command: describe(command),
            code: status.code(),
            message: error_message(&stderr).unwrap_or_else(|| status.to_string()),
        }),
        Err(cause) => {
            kill_and_reap(child);
            Err(match cause.kind() {
                io::ErrorKind::TimedOut => Error::Hung {
                    command: describe(command),
                    timeout,
                },
                _ => Error::Spawn {
                    command: describe(command),
                    cause,
                },
            })
        }
    }
}

pub fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Each pipe has its own thread, so that none can hold us past the deadline.
fn wait_with_output(
    child: &mut Child,
    input: String,
    deadline: Instant,
) -> io::Result<(ExitStatus, String, String)> {
    if let Some(mut stdin) = child.stdin.take().filter(|_| !input.is_empty()) {
        // A child that stops reading explains itself through its exit status.
        thread::Builder::new().spawn(move || stdin.write_all(input.as_bytes()))?;
    }
    let stdout = read_in_background(child.stdout.take())?;
    let stderr = read_in_background(child.stderr.take())?;
    let collect = |pipe: Receiver<io::Result<String>>| {
        pipe.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .map_err(|_| io::ErrorKind::TimedOut)?
    };
    let stdout = collect(stdout)?;
    let stderr = collect(stderr)?;
    // The pipes close as the child exits, so this wait is nearly always over within microseconds.
    let mut backoff = Backoff::new(MIN_EXIT_POLL, MAX_EXIT_POLL);
    while Instant::now() < deadline {
        match child.try_wait()? {
            Some(status) => return Ok((status, stdout, stderr)),
            None => thread::sleep(backoff.next_delay()),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn read_in_background(pipe: Option<impl Read + Send + 'static>) -> io::Result<Receiver<io::Result<String>>> {
    let mut pipe = pipe.ok_or(io::ErrorKind::BrokenPipe)?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        sender.send(
            pipe.read_to_end(&mut bytes)
                .map(|_| String::from_utf8_lossy(&bytes).into_owned()),
        )
    })?;
    Ok(receiver)
}

/// A child stuck in the kernel outlives SIGKILL, so it is reaped in the background.
fn kill_and_reap(mut child: Child) {
    if let Err(error) = child
        .kill()
        .and_then(|()| thread::Builder::new().spawn(move || child.wait()))
    {
        tracing::warn!(%error, "cannot end a stuck iptables process");
    }
}

/// Joins standard error into one line, without the advice that iptables prints as `#` comments.
fn error_message(stderr: &str) -> Option<String> {
    let lines = stderr
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    Some(lines.collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn shell(script: &str, input: &str, timeout: Duration) -> Result<String, Error> {
        run(Command::new("sh").args(["-c", script]), input.into(), timeout)
    }

    #[test]
    fn carries_more_than_a_pipe_holds_in_both_directions() {
        let text = "rule\n".repeat(100_000);
        assert_eq!(shell("cat", &text, TIMEOUT).unwrap(), text);
    }

    #[test]
    fn a_failure_carries_the_exit_code_and_the_message() {
        let error = shell(
            "echo '# Warning: other tables' >&2; echo locked >&2; exit 4",
            "",
            TIMEOUT,
        )
        .unwrap_err();
        assert!(
            matches!(&error, Error::Failed { code: Some(4), message, .. } if message == "locked"),
            "{error}"
        );
    }

    #[test]
    fn a_hung_child_times_out_with_its_pipes_open_or_closed() {
        for script in ["exec sleep 20", "exec sleep 20 >&- 2>&-"] {
            let error = shell(script, "", Duration::from_millis(100)).unwrap_err();
            assert!(matches!(error, Error::Hung { .. }), "{error}");
        }
    }
}
