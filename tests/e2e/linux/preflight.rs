//! A node on which our rules cannot be written, or would be bypassed, is named and not ready.

use std::process::Command;

use fairlead_testkit::pods::{Wiring, assert_answered, assert_dropped};
use fairlead_testkit::{AgentSpec, TIMEOUT, require, tool, wait_until};

use super::bed::{Bed, FAIRLEAD, tcp};
use super::objects::*;

#[track_caller]
pub fn wait_until_blamed(bed: &Bed, cause: &str) {
    wait_until(&format!("/readyz to name {cause}"), TIMEOUT, || {
        let response = bed.agent().get("/readyz");
        response.status == 503 && response.body.contains(cause)
    });
    bed.agent().wait_for_log(&[cause]);
    assert_eq!(bed.agent().get("/healthz").status, 200);
}

/// Nothing announces a change of sysctl, so these need the timer.
fn with_resync(mut bed: Bed) -> Bed {
    bed.spec = bed.spec.clone().flag("--resync", "200ms");
    bed
}

#[test]
fn a_missing_capability_is_named() {
    let mut bed = require!(Bed::routed());
    let mut unprivileged = Command::new(require!(tool("setpriv")));
    unprivileged.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin", FAIRLEAD]);
    bed.spec =
        AgentSpec::from_command(bed.netns(), &unprivileged).flag("--cni-socket", bed.spec.cni_socket());
    bed.stage([local("web", &bed.pod(1)), deny_all()]);
    bed.launch();
    wait_until_blamed(&bed, "CAP_NET_ADMIN");
    wait_until("the open pod to be counted", TIMEOUT, || {
        bed.count("fairlead_pods_unenforced") == 1
    });
}

#[test]
fn a_bridge_without_bridge_nf_is_named_until_it_is_turned_on() {
    let mut bed = with_resync(require!(Bed::new(Wiring::Bridged)));
    let (web, client) = (bed.pod(1), bed.pod(2));
    bed.apply([local("web", &web), deny_all()]);
    let probes = tcp(&client, &web, 80);

    for (family, sysctl) in ["bridge-nf-call-iptables", "bridge-nf-call-ip6tables"]
        .into_iter()
        .enumerate()
    {
        bed.netns().run(&format!("echo 0 >/proc/sys/net/bridge/{sysctl}"));
        assert_answered(&probes[family..=family]);
        wait_until_blamed(&bed, sysctl);
        bed.netns().run(&format!("echo 1 >/proc/sys/net/bridge/{sysctl}"));
        bed.agent().wait_ready();
        assert_dropped(&probes);
    }
}

#[test]
fn a_bridge_that_holds_no_pod_needs_no_bridge_nf() {
    let mut bed = require!(Bed::routed());
    let (web, client) = (bed.pod(1), bed.pod(2));
    bed.netns().run(
        "ip link add docker0 up type bridge; ip addr add 192.0.2.1/24 dev docker0
         for sysctl in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $sysctl ] || echo 0 >$sysctl; done",
    );
    assert_answered(&tcp(&client, &web, 80));
    bed.apply([local("web", &web), deny_all()]);
    assert_dropped(&tcp(&client, &web, 80));
    assert!(bed.agent().is_ready());
}

/// A stand-in for Cilium: only the link by which it is known.
#[test]
fn ciliums_datapath_is_named_until_it_is_gone() {
    let mut bed = with_resync(require!(Bed::routed()));
    bed.netns()
        .run("ip link add cilium_host type veth peer name cilium_net");
    bed.stage([local("web", &bed.pod(1)), deny_all()]);
    bed.launch();
    wait_until_blamed(&bed, "Cilium");
    bed.netns().run("ip link del cilium_host");
    bed.agent().wait_ready();
}
