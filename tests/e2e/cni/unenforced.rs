//! A pod whose status has no address yet is counted as unenforced if it may be running without its rules.

use std::fs;
use std::time::Duration;

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{Agent, TIMEOUT, holds_for, require, wait_until};
use serde_json::json;

use super::fixture::{Fixture, pending_pod, serving};
use crate::linux::objects::with;

/// The agent looks for such pods every second.
const SETTLE_TIME: Duration = Duration::from_millis(2500);

fn unenforced(agent: &Agent) -> f64 {
    agent.metric("fairlead_pods_unenforced").unwrap()
}

#[test]
fn without_the_plugin_a_pod_counts_from_when_it_may_have_a_sandbox() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::new(topology));
        let agent = fixture.start(&[("web-0", "web"), ("unselected", "other")]);
        holds_for("no sandbox, so no alarm", SETTLE_TIME, || {
            unenforced(&agent) == 0.0
        });

        let (web, _) = fixture.sandbox("c1", "web-0", 1);
        assert_answered(&fixture.intrusion(&web));
        fixture.wait_for_status(1, &["NOT IN FORCE: it may be running"]);
        assert_eq!(unenforced(&agent), 1.0);

        let addresses: Vec<_> = web.addresses().iter().map(|ip| json!({"ip": ip})).collect();
        fixture.write_objects([with(pending_pod("web-0", "web"), "status/podIPs", addresses)]);
        fixture.wait_for_status(0, &["in force"]);
        assert_eq!(unenforced(&agent), 0.0);
        assert_dropped(&fixture.intrusion(&web));
    }
}

#[test]
fn with_the_plugin_only_a_pod_that_is_older_than_the_conflist_counts() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let dir = fixture.write_network("ptp");
    fs::write(dir.bin.join("ptp"), "").unwrap();
    let created = |name, year| {
        with(
            pending_pod(name, "web"),
            "metadata/creationTimestamp",
            format!("{year}-01-01T00:00:00Z"),
        )
    };
    let later = [created("held", 2200), created("started", 2200)];
    let manifests = fixture.write_objects(later.iter().cloned().chain([created("early", 2020)]));
    let _early = fixture.sandbox("c1", "early", 1);
    let spec = fixture.spec.clone().manifests(manifests);
    let agent = serving(spec.switch("--install-cni").start());
    wait_until(
        "all to count while nothing shows that the plugin is used",
        TIMEOUT,
        || unenforced(&agent) == 3.0,
    );

    // A call that the agent missed shows that as well as any other.
    let missed = fixture.spec.cni_socket().with_added_extension("missed");
    fs::create_dir_all(&missed).unwrap();
    fs::write(missed.join("c0:eth0"), "").unwrap();
    wait_until("one pod to count", TIMEOUT, || unenforced(&agent) == 1.0);

    let (_started, call) = fixture.sandbox("c2", "started", 2);
    call.with("mirrorOf", json!("10-real.conflist")).add();
    fixture.wait_for_status(1, &["NOT IN FORCE", "pending"]);
    assert_eq!(unenforced(&agent), 1.0);

    // The sandbox that nobody knows is still there.
    fixture.write_objects(later);
    fixture.wait_for_status(0, &["pending"]);
    holds_for("no alarm", SETTLE_TIME, || unenforced(&agent) == 0.0);
}
