//! `iptables-save` and `iptables-restore` on as many iptables-nft rules as kube-proxy keeps, while peers
//! change and while they do not. Any nftables commit makes both start their work again.

use std::fs;
use std::process::Command;
use std::time::Instant;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{MissingPrerequisite, Netns};

use super::Figures;
use super::churn::{CHANGES_PER_SECOND, while_peers_change};
use super::snat::add_other_rules;
use crate::Context;
use crate::report::{Figure, Target, median, millis};

/// A program that has not finished is stopped, and counts as having taken this long.
const MAX_SECONDS: &str = "15";
const TIMED_OUT: i32 = 124;

pub fn measure(context: &Context<'_>) -> Figures {
    let fixture = context.generated(context.standard_load())?;
    let node = fixture.hosts.node();
    let iptables = Iptables::new(node, "nft")?;
    let _agent = fixture.start();
    add_other_rules(&iptables, context.size(20_000, 400));
    let saved = node.dir().join("rules");
    fs::write(&saved, node.run("iptables-nft-save")).expect("save the rules");
    let saved = saved.display().to_string();

    let mut figures = Vec::new();
    for (name, command, rounds) in [
        ("iptables-save", &["iptables-nft-save"][..], 7),
        ("iptables-restore", &["iptables-nft-restore", &saved], 3),
    ] {
        let mut quiet = Vec::new();
        let mut busy = Vec::new();
        for _ in 0..context.size(rounds, 1) {
            quiet.push(time(node, command)?);
            busy.push(while_peers_change(&fixture, || time(node, command))?);
        }
        let name = format!("{name}, at {CHANGES_PER_SECOND} peer changes a second");
        figures.push(
            Figure::new(name, median(&busy), "ms")
                .samples(busy.len())
                .with_baseline("with none", median(&quiet))
                .target(Target::TimesBaseline(2.0)),
        );
    }
    fixture.check_verdicts();
    Ok(figures)
}

/// Returns milliseconds. A full restore needs a larger netlink buffer than a user namespace allows.
pub(super) fn time(node: &Netns, command: &[&str]) -> Result<f64, MissingPrerequisite> {
    node.enter(|| {
        let start = Instant::now();
        let output = Command::new("timeout").arg(MAX_SECONDS).args(command).output();
        let output = output.expect("start timeout");
        match output.status.code() {
            Some(0 | TIMED_OUT) => Ok(millis(start.elapsed())),
            _ => Err(MissingPrerequisite(format!(
                "{} failed: {}",
                command[0],
                String::from_utf8_lossy(&output.stderr).trim()
            ))),
        }
    })
}
