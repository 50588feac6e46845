//! With the policy role on, on Linux.

use std::thread;

use fairlead_testkit::cns::dynamic_container;
use fairlead_testkit::pods::{Outcome, Traffic, Wiring, assert_answered, assert_dropped};
use fairlead_testkit::{Missing, TIMEOUT, require, wait_until};

use super::bed::*;
use crate::cni::fixture::{Call, policy, serving};
use crate::linux::fixture::{COMMITS, wait_for_all};

/// The pod `web` admits only the pod `client`.
fn guarded(hosts: impl IntoIterator<Item = u8>) -> Result<Bed, Missing> {
    let bed = Bed::wired(Wiring::Routed, &[dynamic_container(1, hosts)])?.flag("--roles", "policy,ipam");
    bed.declare([policy(), pod("web", &[]), pod("client", &[]), pod("other", &[])]);
    Ok(bed)
}

#[test]
fn a_pods_rules_are_in_force_when_its_address_comes_and_pass_to_no_later_owner() {
    let bed = require!(guarded(5..=6));
    let (agent, stranger) = (bed.start(), bed.network.outside(1));
    let [web, client] = ["web", "client"].map(|name| bed.request(name, name));
    // Nothing that the agent does after its replies counts.
    agent.kill();
    let [web, client] = [web, client].map(|address| bed.network.pod_at(&[&address]));
    assert_dropped(&stranger.probes(&web, Traffic::Tcp(80)));
    assert_answered(&client.probes(&web, Traffic::Tcp(80)));

    // No Pod shows an address, so only the saved owners keep these rules.
    let agent = bed.start();
    assert_eq!(agent.metric(COMMITS), Some(0.0));
    bed.network.unplug(&client);
    bed.release("client");
    let other = bed.network.pod_at(&[&bed.request("other", "other")]);
    assert_eq!(other.addresses(), client.addresses());
    assert_dropped(&other.probes(&web, Traffic::Tcp(80)));
}

#[test]
fn a_pod_that_cannot_be_protected_gets_no_address_and_a_release_cancels_its_wait() {
    let bed = require!(guarded([5]));
    let agent = bed.start();
    assert!(bed.refusal("c1", "unknown").contains("knows no pod shop/unknown"));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| bed.refusal("c2", "unknown"));
        wait_until("the wait to end", TIMEOUT, || {
            (bed.release("c2"), waiting.is_finished()).1
        });
        assert!(
            waiting
                .join()
                .unwrap()
                .contains("released while its request waited")
        );
    });
    assert_eq!(
        [requests("not-protected"), requests("released")].map(|name| agent.metric(&name)),
        [Some(1.0); 2]
    );
    assert_eq!(bed.request("c3", "web"), ip(5));
}

#[test]
fn while_the_kernel_takes_no_rules_only_exempt_pods_get_addresses() {
    let bed = require!(guarded([5]));
    // A table that a live process owns cannot be changed by any other.
    let mut rival = bed.netns().command("sh");
    rival.args([
        "-c",
        "(echo 'add table inet fairlead { flags owner; }'; sleep 600) | nft -i",
    ]);
    let _rival = fairlead_testkit::Process::spawn("nft", &mut rival);
    wait_until("the rival's table", TIMEOUT, || {
        bed.netns().run("nft list tables").contains("fairlead")
    });
    let ipam_is_ready = |agent: &fairlead_testkit::Agent| agent.get("/readyz").body.contains("ipam: ready");

    let agent = bed.launch();
    wait_until("the ipam role", TIMEOUT, || ipam_is_ready(&agent));
    let refusal = bed.refusal("c1", "web");
    assert!(
        refusal.contains("rules are not in force") && refusal.contains("a working datapath"),
        "{refusal}"
    );
    wait_metric(&agent, &addresses("available"), 1);
    agent.kill();

    let bed = bed.flag("--cni-exempt-namespaces", "shop");
    let agent = bed.launch();
    wait_until("the ipam role", TIMEOUT, || ipam_is_ready(&agent));
    assert_eq!(bed.request("c1", "web"), ip(5));
}

#[test]
fn a_pod_stays_protected_when_cns_returns_until_its_address_is_anothers() {
    let bed = require!(guarded([5]));
    let (agent, stranger) = (bed.start(), bed.network.outside(1));
    let web = bed.network.pod_at(&[&bed.request("web", "web")]);
    bed.declare([policy(), pod("web", &[]), cns_pod()]);
    wait_until("the role to stand by", TIMEOUT, || {
        agent.get("/readyz").body.contains("ipam: standing by")
    });
    let intrusion = stranger.probes(&web, Traffic::Tcp(80));
    assert_dropped(&intrusion);
    bed.declare([policy(), pod("other", &[&ip(5)]), cns_pod()]);
    wait_for_all(&intrusion, Outcome::Answered);
}

#[test]
fn where_policy_is_not_enforced_no_pod_fails_for_want_of_its_rules() {
    let bed = require!(guarded([5])).flag("--mode", "off");
    let _agent = serving(bed.start());
    assert_eq!(bed.request("c1", "unknown"), ip(5));
    Call::new(&bed.spec.cni_socket(), "c1", "unknown").add();
}
