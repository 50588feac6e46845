//! Child processes: run to their end, or kept behind a guard.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::wait_for;

const LINES_SHOWN_ON_PANIC: usize = 80;

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?} ended with {}\n{stdout}{stderr}",
        output.status
    );
    stdout.into_owned()
}

/// Like [`run`], with `input` on standard input.
#[track_caller]
pub fn run_with_input(command: &mut Command, input: &str) -> String {
    // A file, unlike a pipe, cannot fill up and block us.
    let mut file = tempfile::tempfile().expect("create a temporary file");
    file.write_all(input.as_bytes())
        .and_then(|()| file.rewind())
        .expect("write a temporary file");
    run(command.stdin(file))
}

/// A running child. It is killed on drop, and its output is printed if the test is panicking.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    /// The file has no name, so that a killed test leaves nothing behind.
    output: File,
}

impl Process {
    /// Starts `command`, with standard output and standard error going to one file.
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        Self::try_spawn(name, command).unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"))
    }

    pub fn try_spawn(name: &str, command: &mut Command) -> io::Result<Self> {
        let output = tempfile::tempfile().expect("create a temporary file");
        let sink = || output.try_clone().expect("duplicate a file descriptor");
        let child = command
            .stdin(Stdio::null())
            .stdout(sink())
            .stderr(sink())
            .spawn()?;
        Ok(Self {
            name: name.to_owned(),
            child,
            output,
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns all that the child has printed so far.
    pub fn output(&self) -> String {
        // Opening it afresh leaves the child's position in it alone.
        let path = format!("/proc/self/fd/{}", self.output.as_raw_fd());
        String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
    }

    /// Returns `None` while the child runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("poll a child process")
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be another process's.
        if let Some(status) = self.exit_status() {
            panic!(
                "cannot send {signal} to {}: it already ended with {status}",
                self.name
            );
        }
        kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("signal a child process");
    }

    #[track_caller]
    pub fn wait(&mut self, deadline: Duration) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), deadline, || self.exit_status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            print_tail(&self.name, &self.output());
        }
    }
}

pub(crate) fn print_tail(name: &str, output: &str) {
    let lines: Vec<_> = output.lines().collect();
    let tail = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_PANIC)..];
    eprintln!(
        "--- {name}, last {} of {} lines\n{}",
        tail.len(),
        lines.len(),
        tail.join("\n")
    );
}
