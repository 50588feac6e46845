//! `status`, `/readyz` and the metrics never report stale state as current.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, SystemTime};

use fairlead_testkit::pods::{Topology, assert_answered};
use fairlead_testkit::{Signal, TIMEOUT, require, run, wait_until, write_then_rename};
use serde_json::json;

use super::fixture::{BINARY, Fixture, node, policy};
use crate::ipam::fixture::pod;
use crate::linux::fixture::suspend;
use crate::linux::objects::labelled;

const A_DAY: Duration = Duration::from_secs(86400);

#[test]
fn the_status_of_a_frozen_agent_is_stale() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&[("web-0", "web")]);
    let (web, call) = fixture.sandbox("c1", "web-0", 1);
    call.add();
    fixture.wait_for_status(0, &["in force"]);

    suspend(&agent);
    fixture.network.node.netns().run("nft delete table inet fairlead");
    assert_answered(&fixture.intrusion(&web));
    let (code, text) = fixture.status();
    assert!(code == 2 && text.contains("is stale"), "{text}");
    agent.signal(Signal::SIGCONT);
    fixture.wait_for_status(0, &["in force"]);
}

/// From another network namespace only the file can be read, as on Windows.
#[test]
fn the_status_file_is_stale_by_its_heartbeat_whichever_way_the_clock_steps() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&[("web-0", "web")]);
    let status = || fixture.status_by(Command::new(BINARY));
    let step_clock = |time| {
        File::open(fixture.spec.state_dir().join("agent.status"))
            .unwrap()
            .set_modified(time)
            .unwrap();
    };
    wait_until("a healthy status", TIMEOUT, || status().0 == 0);
    step_clock(SystemTime::now() - A_DAY);
    let (code, text) = status();
    assert_eq!(code, 0, "{text}");

    suspend(&agent);
    step_clock(SystemTime::now() + A_DAY);
    let (code, text) = status();
    assert!(code == 2 && text.contains("is stale"), "{text}");
}

#[test]
fn a_stuck_policy_loop_is_unready_and_its_pods_are_not_shown_in_force() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.start(&[("web-0", "web")]);
    let (_web, call) = fixture.sandbox("c1", "web-0", 1);
    call.add();
    fixture.wait_for_status(0, &["in force"]);

    // A FIFO stands in for a hung disk: the loop blocks as it opens the marker.
    let marker = fixture.spec.state_dir().join("policy.behind");
    wait_until("the plan to be saved", TIMEOUT, || !marker.exists());
    run(Command::new("mkfifo").arg(&marker));
    fixture.write_manifests(&[("web-0", "web"), ("web-1", "web")]);
    wait_until("the agent to be unready", TIMEOUT, || !agent.is_ready());
    assert!(agent.get("/readyz").body.contains("policy: stalled"));
    assert_eq!(agent.metric(r#"fairlead_ready{role="policy"}"#), Some(0.0));
    let (code, text) = fixture.status();
    assert!(
        code == 1 && text.contains("is stale") && !text.contains("in force"),
        "{text}"
    );

    let _reader = File::open(&marker).unwrap();
    fixture.wait_for_status(0, &["in force", "web-1"]);
}

#[test]
fn an_unenforced_pod_is_counted_in_readyz_and_leaves_the_node_ready() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let [first, second] = ["first", "second"].map(|name| labelled(pod(name, &["198.18.0.1"]), "web"));
    let path = fixture.dir().join("cluster.json");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [node(), policy(), first, second]});
    write_then_rename(&path, list.to_string());
    let agent = fixture.spec.clone().manifests(path).start();
    agent.wait_ready();
    fixture.wait_for_status(1, &["policy: ready", "NOT IN FORCE"]);
    assert_eq!(agent.get("/readyz").body, "policy: ready\nunenforced pods: 1\n");
}

#[test]
fn with_no_plan_the_metrics_claim_neither_enforcement_nor_that_no_pod_is_open() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.without_source().flag("--mode", "off").start();
    let mode = |name: &str| agent.metric(&format!(r#"fairlead_policy_mode{{mode="{name}"}}"#));
    wait_until("the mode to be reported", TIMEOUT, || mode("off").is_some());
    assert_eq!([mode("off"), mode("enforce")], [Some(1.0), Some(0.0)]);
    assert_eq!(agent.metric("fairlead_pods_unenforced"), None);
    agent.kill();

    let agent = fixture.start(&[("web-0", "web")]);
    assert_eq!(agent.metric("fairlead_pods_unenforced"), Some(0.0));
}
