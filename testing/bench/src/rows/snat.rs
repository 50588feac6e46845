//! `fairlead snat apply` beside a replay of the iptables calls that Azure CNS makes, with stand-in addresses.
//! CNS itself does not run.

use std::process::Command;
use std::time::Instant;

use fairlead_testkit::iptables::{Iptables, NODE_IP, POD_SUBNET, snat_rules};
use fairlead_testkit::{DNS_IP, IMDS_IP, MissingPrerequisite, Netns, repo_root, run};

use super::Figures;
use crate::Context;
use crate::report::{Figure, Target, median, millis};

const CHAIN: &str = "SWIFT-POSTROUTING";
/// In one transaction; more do not fit an ordinary user's netlink buffer.
const CHAINS_AT_ONCE: usize = 100;
const RULES_PER_CHAIN: usize = 4;

/// Each agent has its own, since the replay would leave an nft node with a legacy table.
struct Node {
    netns: Netns,
    iptables: Iptables,
}

pub fn measure(context: &Context<'_>) -> Figures {
    let apply = format!(
        "'{}' snat apply -f '{}' --dns-ip {DNS_IP} --imds-ip {IMDS_IP}",
        context.options.fairlead.display(),
        repo_root().join("examples/node-network-config.yaml").display()
    );
    let mut figures = Vec::new();
    for backend in Iptables::BACKENDS {
        let node = || Node::new(backend, context.size(20_000, 400), &apply);
        let ours = node()?;
        let theirs = node()?;
        for (name, drifts) in [("check", false), ("repair", true)] {
            let round = |_| {
                (
                    ours.time(&apply, drifts),
                    theirs.time(&replay(backend, drifts), drifts),
                )
            };
            let (applied, replayed): (Vec<_>, Vec<_>) = (0..context.size(21, 1)).map(round).unzip();
            let figure = Figure::new(format!("iptables-{backend}: {name}"), median(&applied), "ms");
            figures.push(
                figure
                    .with_baseline("CNS's calls, replayed", median(&replayed))
                    .target(Target::TimesBaseline(1.0)),
            );
        }
    }
    Ok(figures)
}

impl Node {
    fn new(backend: &'static str, other_rules: usize, apply: &str) -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("snat")?;
        let iptables = Iptables::new(&netns, backend)?;
        iptables.add_kubelet_hint();
        add_other_rules(&iptables, other_rules);
        netns.run(apply);
        Ok(Self { netns, iptables })
    }

    /// Milliseconds for a script that must leave the chain right. The drift is one surplus rule.
    fn time(&self, script: &str, drifts: bool) -> f64 {
        if drifts {
            self.iptables.nat(&format!("-A {CHAIN} -d 192.0.2.99 -j RETURN"));
        }
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .env("XTABLES_LOCKFILE", self.netns.xtables_lock());
        // `Netns::run` forks the harness, which takes longer than either script once earlier rows have grown it.
        let took = self.netns.enter(|| {
            let start = Instant::now();
            run(&mut shell);
            millis(start.elapsed())
        });
        let listing = self.iptables.nat(&format!("-S {CHAIN}"));
        let prefix = format!("-A {CHAIN} ");
        let rules: Vec<_> = listing
            .lines()
            .filter_map(|line| line.strip_prefix(&prefix))
            .collect();
        assert_eq!(rules, snat_rules(POD_SUBNET, NODE_IP), "after {script}");
        took
    }
}

/// Small chains, as kube-proxy makes them.
pub(super) fn add_other_rules(iptables: &Iptables, count: usize) {
    let chain = |number| {
        let rule = move |port| {
            format!("-A OTHER-{number} -p tcp --dport {port} -j DNAT --to-destination 198.18.1.1")
        };
        std::iter::once(format!(":OTHER-{number} - [0:0]")).chain((1..=RULES_PER_CHAIN).map(rule))
    };
    for first in (0..count / RULES_PER_CHAIN).step_by(CHAINS_AT_ONCE) {
        iptables.commit(
            "nat",
            &(first..first + CHAINS_AT_ONCE)
                .flat_map(chain)
                .collect::<Vec<_>>(),
        );
    }
}

/// One process for each call. Where iptables is legacy, the first deletes the live jump, and it is put back.
fn replay(backend: &str, repairs: bool) -> String {
    let jump = format!("POSTROUTING -j {CHAIN}");
    let wanted = snat_rules(POD_SUBNET, NODE_IP);
    let each_rule = |verb: &'static str| wanted.iter().map(move |rule| format!("{verb} {CHAIN} {rule}"));
    let mut calls = vec![
        "--version".into(),
        format!("-S {CHAIN} 1"),
        "-S POSTROUTING".into(),
    ];
    if backend == "legacy" {
        calls.push(format!("-A {jump}"));
    }
    calls.push(format!("-S {CHAIN}"));
    calls.extend(each_rule("-C"));
    if repairs {
        // Its library empties a chain by first trying to create it.
        calls.extend([format!("-N {CHAIN} || true"), format!("-F {CHAIN}")]);
        calls.extend(each_rule("-A"));
    }
    let calls: Vec<_> = calls
        .iter()
        .map(|call| format!("iptables-{backend} --wait -t nat {call}"))
        .collect();
    format!("iptables-legacy -t nat -D {jump} || true\n{}", calls.join("\n"))
}
