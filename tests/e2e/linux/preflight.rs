//! A node on which our rules cannot be written, or would be bypassed, is reported and not ready.

use std::process::Command;

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{AgentSpec, TIMEOUT, require, tool, wait_until};

use super::fixture::{FAIRLEAD, Fixture, tcp};
use super::objects::*;

#[track_caller]
pub fn wait_until_reported(fixture: &Fixture, cause: &str) {
    wait_until(&format!("/readyz to name {cause}"), TIMEOUT, || {
        let response = fixture.agent().get("/readyz");
        response.status == 503 && response.body.contains(cause)
    });
    fixture.agent().wait_for_log(&[cause]);
    assert_eq!(fixture.agent().get("/healthz").status, 200);
}

/// Nothing announces a change of sysctl, so these need the timer.
fn with_resync(mut fixture: Fixture) -> Fixture {
    fixture.spec = fixture.spec.clone().flag("--resync", "200ms");
    fixture
}

#[test]
fn a_missing_capability_is_reported() {
    let mut fixture = require!(Fixture::routed());
    let mut unprivileged = Command::new(require!(tool("setpriv")));
    unprivileged.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin", FAIRLEAD]);
    fixture.spec = AgentSpec::from_command(fixture.netns(), &unprivileged)
        .flag("--cni-socket", fixture.spec.cni_socket());
    fixture.stage([local("web", &fixture.pod(1)), deny_all()]);
    fixture.launch();
    wait_until_reported(&fixture, "CAP_NET_ADMIN");
    wait_until("the open pod to be counted", TIMEOUT, || {
        fixture.count("fairlead_pods_unenforced") == 1
    });
}

#[test]
fn a_bridge_without_bridge_nf_is_reported_until_it_is_turned_on() {
    let mut fixture = with_resync(require!(Fixture::new(Topology::Bridged)));
    let web = fixture.pod(1);
    let client = fixture.pod(2);
    fixture.apply([local("web", &web), deny_all()]);
    let probes = tcp(&client, &web, 80);

    for (family, sysctl) in ["bridge-nf-call-iptables", "bridge-nf-call-ip6tables"]
        .into_iter()
        .enumerate()
    {
        fixture
            .netns()
            .run(&format!("echo 0 >/proc/sys/net/bridge/{sysctl}"));
        assert_answered(&probes[family..=family]);
        wait_until_reported(&fixture, sysctl);
        fixture
            .netns()
            .run(&format!("echo 1 >/proc/sys/net/bridge/{sysctl}"));
        fixture.agent().wait_ready();
        assert_dropped(&probes);
    }
}

#[test]
fn a_bridge_that_holds_no_pod_needs_no_bridge_nf() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.pod(2);
    fixture.netns().run(
        "ip link add docker0 up type bridge; ip addr add 192.0.2.1/24 dev docker0
         for sysctl in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $sysctl ] || echo 0 >$sysctl; done",
    );
    assert_answered(&tcp(&client, &web, 80));
    fixture.apply([local("web", &web), deny_all()]);
    assert_dropped(&tcp(&client, &web, 80));
    assert!(fixture.agent().is_ready());
}

/// A stand-in for Cilium: only the link by which it is known.
#[test]
fn ciliums_datapath_is_reported_until_it_is_gone() {
    let mut fixture = with_resync(require!(Fixture::routed()));
    fixture
        .netns()
        .run("ip link add cilium_host type veth peer name cilium_net");
    fixture.stage([local("web", &fixture.pod(1)), deny_all()]);
    fixture.launch();
    wait_until_reported(&fixture, "Cilium");
    fixture.netns().run("ip link del cilium_host");
    fixture.agent().wait_ready();
}
