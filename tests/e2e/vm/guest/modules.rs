//! What the guest's kernel lacks, and what an agent that stands by for Azure NPM says about a missing module.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::pods::{Outcome, assert_answered};
use fairlead_testkit::vm::assert_in_guest;
use fairlead_testkit::{Netns, TIMEOUT, holds_for, run, wait_until};

use super::{routed_node, tcp_and_udp};
use crate::linux::fixture::wait_for_all;
use crate::linux::objects::*;
use crate::npm::stand_in::{running_npm, wait_standing_by};

const DAY_SECONDS: u64 = 86400;

#[test]
#[ignore = "runs in the virtual machine"]
fn the_kernel_lacks_what_azure_linux_lacks() {
    assert_in_guest();
    let netns = Netns::new("modules").unwrap();
    let load = |family: &str, rule: &str| {
        let table =
            format!("table {family} t {{ chain c {{ type filter hook prerouting priority 0; {rule}; }}; }}");
        netns.command("nft").arg(table).output().unwrap()
    };
    // Azure Linux has this one, and nothing has loaded its module yet.
    let control = load("ip", "fib saddr type local");
    assert!(control.status.success(), "{control:?}");

    for (family, rule) in [
        ("inet", "fib saddr type local"),
        ("ip6", "fib saddr type local"),
        ("inet", "socket transparent 1"),
        ("bridge", "meta ibrname cni0"),
        ("bridge", "ether type ip reject"),
        ("bridge", "ct state established"),
    ] {
        let output = load(family, rule);
        let refused = String::from_utf8_lossy(&output.stderr).contains("Could not process rule");
        assert!(refused, "{rule} in the {family} family: {output:?}");
    }
}

/// A module that is unloaded, and that the kernel cannot load until this is dropped.
struct HiddenModule(PathBuf);

impl HiddenModule {
    fn new(name: &str) -> Self {
        let found = run(Command::new("find").args(["/lib/modules", "-name", &format!("{name}.ko*")]));
        let file = PathBuf::from(found.trim());
        fs::rename(&file, file.with_added_extension("hidden")).unwrap();
        // The kernel frees an earlier test's namespace, and so its rules, in the background.
        wait_until(&format!("{name} to unload"), TIMEOUT, || {
            Command::new("rmmod").arg(name).output().unwrap();
            !fs::exists(format!("/sys/module/{name}")).unwrap()
        });
        Self(file)
    }
}

impl Drop for HiddenModule {
    fn drop(&mut self) {
        fs::rename(self.0.with_added_extension("hidden"), &self.0).unwrap();
    }
}

/// NPM is a stand-in: a pod's status, and a chain of its name.
#[test]
#[ignore = "runs in the virtual machine"]
fn an_agent_that_stands_by_is_ready_only_if_it_could_take_over() {
    let mut fixture = routed_node();
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    let probes = tcp_and_udp(&stranger, &web, 80);
    let npm_rules = [
        ":AZURE-NPM - [0:0]",
        "-A FORWARD -m conntrack --ctstate NEW -j AZURE-NPM",
        "-A AZURE-NPM -p udp --dport 81 -j DROP",
    ];
    Iptables::new(fixture.netns(), "nft")
        .unwrap()
        .commit("filter", &npm_rules);
    fixture.spec = fixture.spec.clone().flag("--resync", "2s").env("PATH", "/bin");
    fixture.stage([local("web", &web), deny_all(), running_npm(DAY_SECONDS)]);

    // Our table needs this module, and NPM's rules do not.
    let nft_ct = HiddenModule::new("nft_ct");
    fixture.launch();
    wait_until("/readyz to name the module", TIMEOUT, || {
        fixture.agent().get("/readyz").body.contains("nft_ct")
    });
    holds_for("the agent is not ready", Duration::from_secs(3), || {
        !fixture.agent().is_ready()
    });

    drop(nft_ct);
    wait_standing_by(fixture.agent(), true);
    assert_answered(&probes);

    fixture.unstage(&running_npm(DAY_SECONDS));
    fixture.stage([local("new", &fixture.pod(2))]);
    fixture.write();
    wait_standing_by(fixture.agent(), false);
    wait_for_all(&probes, Outcome::Dropped);
}
