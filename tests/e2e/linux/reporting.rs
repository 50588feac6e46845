//! The agent never reports rules as in force while a pod may be open.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use fairlead_testkit::pods::{Outcome, assert_answered};
use fairlead_testkit::{AgentSpec, TIMEOUT, require, tool, wait_until, write_then_rename};
use serde_json::json;

use super::fixture::{FAILED_COMMITS, FAIRLEAD, Fixture, tcp, wait_for_all};
use super::objects::*;
use super::preflight::wait_until_reported;
use super::ruleset::{self, TABLE, nft};

const UNENFORCED: &str = "fairlead_pods_unenforced";
const DEGRADED: &str = "fairlead_pods_degraded";

#[test]
fn a_table_that_only_lists_a_pod_as_isolated_does_not_count_while_commits_fail() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    // The kernel refuses every write to a table that another process owns, until that one exits.
    let mut nft = fixture.netns().command("nft");
    let mut owner = nft
        .arg("--interactive")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut commands = owner.stdin.take().unwrap();
    writeln!(commands, "add table {TABLE} {{ flags owner; }}").unwrap();
    for (digit, address) in [4, 6].into_iter().zip(web.addresses()) {
        let set = format!("type ipv{digit}_addr; elements = {{ {address} }};");
        writeln!(commands, "add set {TABLE} isolated_in{digit} {{ {set} }}").unwrap();
    }
    wait_until("the table to be taken", TIMEOUT, || {
        ruleset::text(fixture.netns()).contains("2001:db8::1")
    });

    fixture.stage([local("web", &web), ingress("closed", "web", json!([]))]);
    fixture.launch();
    wait_until("the open pod to be counted", TIMEOUT, || {
        fixture.count(FAILED_COMMITS) > 0 && fixture.count(UNENFORCED) == 1
    });
    assert_answered(&tcp(&stranger, &web, 80));

    drop(commands);
    owner.wait().unwrap();
    wait_for_all(&tcp(&stranger, &web, 80), Outcome::Dropped);
    wait_until("the alarm to end", TIMEOUT, || fixture.count(UNENFORCED) == 0);
}

#[test]
fn a_dormant_table_is_woken_even_without_a_current_plan() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    fixture.apply([local("web", &web), deny_all()]);
    fixture.stop();
    fs::write(fixture.spec.state_dir().join("policy.behind"), "").unwrap();
    nft(
        fixture.netns(),
        &format!("add table {TABLE} {{ flags dormant; }}"),
    );
    assert_answered(&tcp(&stranger, &web, 80));

    let _agent = fixture
        .spec
        .clone()
        .kubeconfig(fixture.netns().dir().join("missing"))
        .start();
    wait_for_all(&tcp(&stranger, &web, 80), Outcome::Dropped);
}

#[test]
fn saved_pods_are_counted_as_unenforced_while_neither_the_kernel_nor_the_cluster_answers() {
    let mut fixture = require!(Fixture::routed());
    fixture.apply([local("web", &fixture.pod(1)), deny_all()]);
    let isolated = fixture.count("fairlead_pods_isolated") as f64;
    fixture.stop();
    nft(fixture.netns(), &format!("delete table {TABLE}"));

    let mut unprivileged = Command::new(require!(tool("setpriv")));
    unprivileged.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin", FAIRLEAD]);
    let agent = AgentSpec::from_command(fixture.netns(), &unprivileged)
        .flag("--cni-socket", fixture.spec.cni_socket())
        .flag("--state-dir", fixture.spec.state_dir())
        .kubeconfig(fixture.netns().dir().join("missing"))
        .start();
    wait_until("the open pods to be counted", TIMEOUT, || {
        agent.metric(UNENFORCED) == Some(isolated)
    });
}

/// A stand-in for Cilium: only the link by which it is known. The resync is an hour away.
#[test]
fn a_link_that_bypasses_the_table_is_reported_as_it_appears() {
    let mut fixture = require!(Fixture::routed());
    fixture.apply([local("web", &fixture.pod(1)), deny_all()]);
    fixture
        .netns()
        .run("ip link add cilium_host type veth peer name cilium_net");
    wait_until_reported(&fixture, "Cilium");
    assert!(fixture.count(UNENFORCED) > 0);
}

/// A pipe in place of a sysctl stands in for a kernel that does not answer. Only the agent sees it.
#[test]
fn a_back_end_that_is_stuck_is_not_ready() {
    let mut fixture = require!(Fixture::routed());
    let sysctls = fixture.netns().dir().join("sysctls");
    let sysctl = sysctls.join("bridge/bridge-nf-call-iptables");
    let pipe = sysctls.join("pipe");
    fs::create_dir_all(sysctls.join("bridge")).unwrap();
    let mut command = Command::new(require!(tool("unshare")));
    command.args([
        "--mount",
        "sh",
        "-ec",
        r#"mount --bind "$0" /proc/sys/net; exec "$@""#,
    ]);
    command.arg(&sysctls).arg(FAIRLEAD);
    fixture.spec = AgentSpec::from_command(fixture.netns(), &command)
        .flag("--cni-socket", fixture.spec.cni_socket())
        .flag("--resync", "200ms");
    fixture.apply([local("web", &fixture.pod(1)), deny_all()]);

    fixture.netns().run(&format!(
        "mkfifo '{0}'; ln '{0}' '{1}'",
        pipe.display(),
        sysctl.display()
    ));
    wait_until_reported(&fixture, "a call to the kernel has taken over");
    assert_eq!(fixture.count(DEGRADED), fixture.count("fairlead_pods_isolated"));

    write_then_rename(&sysctl, "1");
    fs::write(&pipe, "1").unwrap();
    fixture.agent().wait_ready();
    assert_eq!(fixture.count(DEGRADED), 0);
}
