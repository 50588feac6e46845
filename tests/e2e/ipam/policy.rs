//! With the policy role on, on Linux.

use std::{fs, thread};

use fairlead_testkit::cns::dynamic_container;
use fairlead_testkit::pods::{Outcome, Topology, Traffic, assert_answered, assert_dropped};
use fairlead_testkit::{MissingPrerequisite, TIMEOUT, require, wait_until};

use super::fixture::*;
use crate::cni::fixture::{Call, policy, serving};
use crate::linux::fixture::{COMMITS, wait_for_all};

/// The pod `web` admits only the pod `client`.
fn with_policy(hosts: impl IntoIterator<Item = u8>) -> Result<Fixture, MissingPrerequisite> {
    let fixture = Fixture::with_topology(Topology::Routed, &[dynamic_container(1, hosts)])?
        .flag("--roles", "policy,ipam");
    fixture.write_manifests([policy(), pod("web", &[]), pod("client", &[]), pod("other", &[])]);
    Ok(fixture)
}

#[test]
fn a_pods_rules_are_in_force_when_its_address_comes_and_pass_to_no_later_owner() {
    let fixture = require!(with_policy(5..=6));
    let agent = fixture.start();
    let stranger = fixture.network.outside(1);
    let [web, client] = ["web", "client"].map(|name| fixture.request(name, name));
    // Nothing that the agent does after its replies counts.
    agent.kill();
    let [web, client] = [web, client].map(|address| fixture.network.pod_at(&[&address]));
    assert_dropped(&stranger.probes(&web, Traffic::Tcp(80)));
    assert_answered(&client.probes(&web, Traffic::Tcp(80)));

    // No Pod shows an address, so only the saved owners keep these rules.
    let agent = fixture.start();
    assert_eq!(agent.metric(COMMITS), Some(0.0));
    fixture.network.unplug(&client);
    fixture.release("client");
    let other = fixture.network.pod_at(&[&fixture.request("other", "other")]);
    assert_eq!(other.addresses(), client.addresses());
    assert_dropped(&other.probes(&web, Traffic::Tcp(80)));
}

#[test]
fn a_pod_that_cannot_be_protected_gets_no_address_and_a_release_cancels_its_wait() {
    let fixture = require!(with_policy([5]));
    let agent = fixture.start();
    assert!(
        fixture
            .request_error("c1", "unknown")
            .contains("knows no pod shop/unknown")
    );
    thread::scope(|scope| {
        let waiting = scope.spawn(|| fixture.request_error("c2", "unknown"));
        wait_until("the wait to end", TIMEOUT, || {
            (fixture.release("c2"), waiting.is_finished()).1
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
    assert_eq!(fixture.request("c3", "web"), ip(5));
}

#[test]
fn while_the_kernel_takes_no_rules_only_exempt_pods_get_addresses() {
    let fixture = require!(with_policy([5]));
    // A table that a live process owns cannot be changed by any other.
    let mut table_owner = fixture.netns().command("sh");
    table_owner.args([
        "-c",
        "(echo 'add table inet fairlead { flags owner; }'; sleep 600) | nft -i",
    ]);
    let _table_owner = fairlead_testkit::Process::spawn("nft", &mut table_owner);
    wait_until("the other program's table", TIMEOUT, || {
        fixture.netns().run("nft list tables").contains("fairlead")
    });
    let ipam_is_ready = |agent: &fairlead_testkit::Agent| agent.get("/readyz").body.contains("ipam: ready");

    let agent = fixture.launch();
    wait_until("the ipam role", TIMEOUT, || ipam_is_ready(&agent));
    let refusal = fixture.request_error("c1", "web");
    assert!(
        refusal.contains("rules are not in force") && refusal.contains("a working datapath"),
        "{refusal}"
    );
    wait_metric(&agent, &addresses("available"), 1);
    agent.kill();

    let fixture = fixture.flag("--cni-exempt-namespaces", "shop");
    let agent = fixture.launch();
    wait_until("the ipam role", TIMEOUT, || ipam_is_ready(&agent));
    assert_eq!(fixture.request("c1", "web"), ip(5));
}

#[test]
fn a_binding_that_cannot_be_saved_is_undone_and_fails_no_other_request() {
    let fixture = require!(with_policy(5..=6)).flag("--roles", "ipam");
    let agent = fixture.start();
    // Without the policy role, the owner is saved without its pod.
    fixture.request("web", "web");
    agent.kill();

    let fixture = fixture.flag("--roles", "policy,ipam");
    let _agent = fixture.start();
    let client = fixture.request("client", "client");
    let checkpoint = fixture.spec.state_dir().join("ipam.json");
    wait_until("a directory in the checkpoint's place", TIMEOUT, || {
        _ = fs::remove_file(&checkpoint);
        fs::create_dir(&checkpoint).is_ok()
    });
    let refusal = fixture.request_error("web", "web");
    assert!(refusal.contains("cannot be saved"), "{refusal}");
    assert_eq!(fixture.request("client", "client"), client);
}

#[test]
fn a_pod_stays_protected_when_cns_returns_until_its_address_is_anothers() {
    let fixture = require!(with_policy([5]));
    let agent = fixture.start();
    let stranger = fixture.network.outside(1);
    let web = fixture.network.pod_at(&[&fixture.request("web", "web")]);
    fixture.write_manifests([policy(), pod("web", &[]), cns_pod()]);
    wait_until("the role to stand by", TIMEOUT, || {
        agent.get("/readyz").body.contains("ipam: standing by")
    });
    let intrusion = stranger.probes(&web, Traffic::Tcp(80));
    assert_dropped(&intrusion);
    fixture.write_manifests([policy(), pod("other", &[&ip(5)]), cns_pod()]);
    wait_for_all(&intrusion, Outcome::Answered);
}

#[test]
fn where_policy_is_not_enforced_no_pod_fails_for_lack_of_its_rules() {
    let fixture = require!(with_policy([5])).flag("--mode", "off");
    let _agent = serving(fixture.start());
    assert_eq!(fixture.request("c1", "unknown"), ip(5));
    Call::new(&fixture.spec.cni_socket(), "c1", "unknown").add();
}
