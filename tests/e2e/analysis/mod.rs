//! `explain`, `matrix`, `diff` and `check`, as a user runs them. After a deliberate change of wording,
//! `INSTA_UPDATE=always` rewrites the snapshots.

mod assertions;
mod cluster;
mod commands;
mod edge_cases;
mod exposure;
mod files;
mod guardrails;
mod html;
mod kubectl;
mod plugin;
mod reports;
mod repositories;
mod services;
mod tiers;
mod traffic;
pub mod unsupported;
mod views;

use std::io::Write;
use std::process::{Command, Stdio};

use fairlead_testkit::repo_root;
use serde_json::Value;

const FAIRLEAD: &str = env!("CARGO_BIN_EXE_fairlead");

#[derive(Debug, PartialEq)]
struct Outcome {
    code: i32,
    out: String,
    err: String,
}

impl Outcome {
    fn of(mut command: Command, arguments: &str, input: &[u8]) -> Self {
        command
            .args(arguments.split(' '))
            .current_dir(repo_root().join("tests/e2e/analysis"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

fn run(arguments: &str) -> Outcome {
    run_on(arguments, "")
}

fn run_on(arguments: &str, input: impl AsRef<[u8]>) -> Outcome {
    Outcome::of(Command::new(FAIRLEAD), arguments, input.as_ref())
}

/// The commands with their output and exit codes, as in a terminal.
fn transcript(commands: &[&str], input: &str) -> String {
    let show = |arguments: &&str| {
        let Outcome { code, out, err } = run_on(arguments, input);
        format!("$ fairlead {arguments}\n{err}{out}[exit {code}]\n")
    };
    commands.iter().map(show).collect::<Vec<_>>().join("\n")
}

fn fixture(name: &str) -> String {
    std::fs::read_to_string(repo_root().join("tests/e2e/analysis").join(name)).unwrap()
}
