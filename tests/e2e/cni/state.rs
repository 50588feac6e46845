//! State that cannot be saved.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use fairlead_testkit::pods::{Host, Outcome, Topology, assert_answered, assert_dropped, send};
use fairlead_testkit::{Agent, AgentSpec, TIMEOUT, holds_for, require, wait_until, write_then_rename};
use serde_json::{Value, json};

use super::fixture::{Fixture, TRY_AGAIN, metric, node, pending_pod, policy, serving, wait_metric};
use crate::ipam::fixture as ipam;
use crate::linux::fixture::wait_for_all;
use crate::linux::objects::with;

const READ_ONLY: &str = r#"mount --bind "$0" "$0" && mount -o remount,bind,ro "$0""#;
const FULL: &str = r#"mount -t tmpfs -o size=4k full "$0" && head -c 4096 /dev/zero >"$0/filler""#;
const NEWER: &str = r#"{"version":2,"state":{}}"#;

/// Only the agent sees the mount.
fn on_disk(spec: AgentSpec, mount: &str, directory: &Path) -> AgentSpec {
    fs::create_dir_all(directory).unwrap();
    let script = format!(r#"{mount} && exec "$@""#);
    spec.wrapped_in(
        Command::new("unshare")
            .args(["--mount", "sh", "-c", &script])
            .arg(directory),
    )
}

/// An agent for one pod that shows its address. A policy isolates it if `app` is `web`.
fn with_pod(fixture: &Fixture, host: &Host, app: &str) -> AgentSpec {
    let addresses: Vec<_> = host.addresses().iter().map(ToString::to_string).collect();
    let pod = ipam::pod("web-0", &addresses.iter().map(String::as_str).collect::<Vec<_>>());
    let items = [node(), policy(), with(pod, "metadata/labels/app", app)];
    let path = fixture.dir().join("cluster.json");
    write_then_rename(
        &path,
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    );
    fixture.spec.clone().manifests(path)
}

fn run_once(spec: &AgentSpec) {
    assert!(serving(spec.start()).terminate().success());
}

#[track_caller]
fn assert_stays_isolated_without_a_source(fixture: &Fixture, web: &Host) {
    let agent = serving_unready(&fixture.without_source());
    holds_for("the pod is isolated", Duration::from_secs(1), || {
        send(&fixture.intrusion(web))
            .iter()
            .all(|outcome| *outcome == Outcome::Dropped)
    });
    assert_eq!(agent.metric("fairlead_nft_commits_total").unwrap_or(0.0), 0.0);
}

fn serving_unready(spec: &AgentSpec) -> Agent {
    let agent = spec.start();
    wait_metric(&agent, "serving", 1);
    agent
}

#[test]
fn an_agent_that_cannot_save_enforces_and_says_so_and_runs_alone() {
    let cases = [
        (READ_ONLY, "disk", "Read-only"),
        (FULL, "disk", "No space"),
        (READ_ONLY, "disk/new", "Read-only"),
    ];
    for (mount, state_dir, error) in cases {
        let mut fixture = require!(Fixture::new(Topology::Routed));
        fixture.spec = fixture
            .spec
            .clone()
            .flag("--state-dir", fixture.dir().join(state_dir));
        let (web, call) = fixture.sandbox("c1", "web-0", 1);
        assert_answered(&fixture.intrusion(&web));
        let on_good_disk = with_pod(&fixture, &web, "web");
        let spec = on_disk(on_good_disk.clone(), mount, &fixture.dir().join("disk"));

        let agent = serving(spec.start());
        assert_dropped(&fixture.intrusion(&web));
        fixture.wait_for_status(1, &["in force", "cannot save", "policy.json", error]);
        assert!(agent.get("/readyz").body.contains("cannot save"));
        assert!(agent.metric(r#"fairlead_state_errors_total{file="policy.json"}"#) > Some(0.0));
        call.run("ADD").assert_error(TRY_AGAIN, error);
        for second in [spec, on_good_disk] {
            assert!(second.startup_error().contains("another fairlead agent"));
        }
    }
}

#[test]
fn a_state_directory_that_can_be_created_later_is_then_used() {
    let mut fixture = require!(Fixture::new(Topology::Routed));
    let obstacle = fixture.dir().join("disk");
    fs::write(&obstacle, "").unwrap();
    fixture.spec = fixture.spec.clone().flag("--state-dir", obstacle.join("state"));
    let _agent = fixture.start(&[("web-0", "web")]);
    let (_web, call) = fixture.sandbox("c1", "web-0", 1);
    call.run("ADD").assert_error(TRY_AGAIN, "Not a directory");

    fs::remove_file(obstacle).unwrap();
    wait_until("an ADD to succeed", TIMEOUT, || call.run("ADD").success);
    fixture.write_manifests(&[("web-0", "web"), ("web-1", "web")]);
    fixture.wait_for_status(0, &["in force"]);
}

#[test]
fn no_address_is_handed_out_from_a_read_only_disk() {
    let mut fixture = require!(ipam::Fixture::new([5]));
    fixture.spec = on_disk(fixture.spec.clone(), READ_ONLY, &fixture.spec.state_dir());
    let agent = fixture.launch();
    wait_until("a refusal that names the disk's error", TIMEOUT, || {
        let answer = fixture.try_request("c1", "web");
        answer.is_some_and(|answer| answer.unwrap_err().contains("Read-only"))
    });
    let readiness = agent.get("/readyz");
    assert!(
        readiness.status == 503 && readiness.body.contains("ipam.json"),
        "{readiness:?}"
    );
}

#[test]
fn a_plan_that_was_refused_and_is_readable_later_opens_no_pod() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let web = fixture.network.pod(1);
    run_once(&with_pod(&fixture, &web, "open"));
    assert_answered(&fixture.intrusion(&web));
    let file = fixture.spec.state_dir().join("policy.json");
    let stale = fs::read(&file).unwrap();

    fs::write(&file, NEWER).unwrap();
    run_once(&with_pod(&fixture, &web, "web"));
    fs::write(&file, stale).unwrap();
    assert_stays_isolated_without_a_source(&fixture, &web);
}

#[test]
fn a_plan_left_behind_on_a_read_only_disk_opens_no_pod() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let web = fixture.network.pod(1);
    run_once(&with_pod(&fixture, &web, "open"));
    let agent = on_disk(
        with_pod(&fixture, &web, "web"),
        READ_ONLY,
        &fixture.spec.state_dir(),
    )
    .start();
    wait_for_all(&fixture.intrusion(&web), Outcome::Dropped);
    agent.kill();
    assert_stays_isolated_without_a_source(&fixture, &web);
}

#[test]
fn a_list_of_namespaces_that_cannot_be_replaced_lets_no_pod_start() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let pod = with(pending_pod("web-0", "web"), "metadata/namespace", "open");
    let spec = fixture
        .spec
        .clone()
        .manifests(fixture.write_objects([pod.clone()]));
    let agent = spec.start();
    fixture.wait_until_listed("open");
    agent.kill();
    let call = fixture
        .sandbox("c1", "web-0", 1)
        .1
        .pod("open", "web-0", "uid-web-0");
    assert!(call.run("ADD").success);
    call.succeeds("DEL");

    fixture.write_objects([pod, with(policy(), "metadata/namespace", "open")]);
    serving(on_disk(spec, READ_ONLY, &fixture.spec.state_dir()).start()).kill();
    call.run("ADD").assert_error(TRY_AGAIN, "out of date");
}

#[test]
fn no_conflist_is_installed_while_the_plugin_would_refuse_every_pod() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let dirs = fixture.write_network("ptp");
    fs::write(dirs.bin.join("ptp"), "").unwrap();
    // The agent finds this fault as it starts, and so before its rules are in force.
    fs::create_dir(fixture.spec.state_dir())
        .and_then(|()| fs::write(fixture.spec.state_dir().join("bindings.json"), NEWER))
        .unwrap();
    let spec = fixture
        .spec
        .clone()
        .manifests(fixture.write_manifests(&[]))
        .switch("--install-cni");
    let agent = spec.start();
    agent.wait_for_log(&["would refuse every pod"]);
    assert!(!dirs.conf.join("00-policy.fairlead.conflist").exists());
}

#[test]
fn a_flow_record_that_cannot_be_saved_delays_neither_the_conflist_nor_a_pod() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let dirs = fixture.write_network("ptp");
    fs::write(dirs.bin.join("ptp"), "").unwrap();
    fs::create_dir(fixture.spec.state_dir())
        .and_then(|()| fs::write(fixture.spec.state_dir().join("flows.json"), NEWER))
        .unwrap();
    let manifests = fixture.write_manifests(&[("web-0", "web")]);
    let spec = fixture.spec.clone().manifests(manifests);
    let _agent = serving(spec.switch("--install-cni").start());
    fixture.wait_for_status(1, &["flows.json", "newer version"]);
    wait_until("the conflist", TIMEOUT, || {
        dirs.conf.join("00-policy.fairlead.conflist").exists()
    });
    fixture.sandbox("c1", "web-0", 1).1.add();
}

#[test]
fn add_fails_while_the_bindings_file_is_a_newer_versions() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let file = fixture.spec.state_dir().join("bindings.json");
    fs::create_dir(fixture.spec.state_dir())
        .and_then(|()| fs::write(&file, NEWER))
        .unwrap();
    let _agent = fixture.start(&[("web-0", "web")]);
    fixture.wait_for_status(1, &["bindings.json", "newer version"]);
    fixture
        .sandbox("c1", "web-0", 1)
        .1
        .run("ADD")
        .assert_error(TRY_AGAIN, "newer version");
    assert_eq!(fs::read_to_string(file).unwrap(), NEWER);
}

#[test]
fn a_del_counts_when_the_bindings_file_that_was_refused_is_readable_again() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let pods = [("client-0", "client")];
    let agent = fixture.start(&pods);
    let (_client, call) = fixture.sandbox("c1", "client-0", 1);
    call.add();
    agent.kill();
    let file = fixture.spec.state_dir().join("bindings.json");
    let stale = fs::read(&file).unwrap();

    fs::write(&file, NEWER).unwrap();
    let agent = fixture.start(&pods);
    call.succeeds("DEL");
    agent.kill();
    fs::write(&file, stale).unwrap();
    assert_eq!(metric(&fixture.start(&pods), "bindings"), 0);
}

#[test]
fn a_saved_stand_by_or_mode_excuses_a_failed_add_only_while_it_is_current() {
    for (key, value) in [("state/standingBy", json!(true)), ("state/mode", json!("off"))] {
        let fixture = require!(Fixture::new(Topology::Routed));
        let (web, call) = fixture.sandbox("c1", "web-0", 1);
        run_once(&with_pod(&fixture, &web, "web"));
        let file = fixture.spec.state_dir().join("policy.json");
        let saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        fs::write(&file, with(saved, key, value).to_string()).unwrap();
        let agent = serving_unready(&fixture.without_source());
        call.add();
        agent.kill();

        // The agent crashed between starting to enforce and saving that.
        fs::write(fixture.spec.state_dir().join("policy.behind"), "").unwrap();
        let _agent = serving_unready(&fixture.without_source());
        call.run("ADD").assert_error(TRY_AGAIN, "has not listed");
    }
}
