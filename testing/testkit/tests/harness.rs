//! The harness's own guarantees, on which every black-box test relies.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use fairlead_testkit::{ApiServer, Netns, Process, Signal, TIMEOUT, require, tool, wait_for, wait_until};
use serde_json::json;

#[test]
fn linked_namespaces_reach_each_other_and_nothing_else() {
    let left = require!(Netns::new("left"));
    let right = require!(Netns::new("right"));
    left.link(("eth0", "192.0.2.1/24"), &right, ("eth0", "192.0.2.2/24"));
    let sender = left.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    let receiver = right.enter(|| UdpSocket::bind("192.0.2.2:7").unwrap());
    receiver.set_read_timeout(Some(TIMEOUT)).unwrap();

    sender.send_to(b"ping", "192.0.2.2:7").unwrap();
    assert_eq!(
        receiver.recv_from(&mut [0; 4]).unwrap().1.ip().to_string(),
        "192.0.2.1"
    );
    assert_eq!(
        sender.send_to(b"ping", "203.0.113.1:7").unwrap_err().kind(),
        ErrorKind::NetworkUnreachable
    );
}

#[test]
fn dropping_a_namespace_ends_its_daemons_and_spares_other_processes() {
    let netns = require!(Netns::new("dropped"));
    let other = require!(Netns::new("kept"));
    let mut bystander = Process::spawn("sleep", other.command("sleep").arg("600"));
    let daemon = start_daemon(&netns);
    let dir = netns.dir().to_owned();
    assert!(is_running(&daemon));

    drop(netns);
    wait_until("the daemon to end", TIMEOUT, || !is_running(&daemon));
    assert!(!dir.exists());
    assert_eq!(bystander.exit_status(), None);
}

#[test]
fn a_killed_test_leaves_nothing_behind() {
    let netns = require!(Netns::new("killed"));
    if is_rerun() {
        println!("\nleft {} {}", start_daemon(&netns), netns.dir().display());
        return thread::sleep(TIMEOUT);
    }
    let mut victim = Process::spawn("the test to kill", &mut rerun());
    let line = wait_for("the daemon to start", TIMEOUT, || {
        victim
            .output()
            .lines()
            .find_map(|line| line.strip_prefix("left ").map(str::to_owned))
    });
    let (daemon, dir) = line.split_once(' ').unwrap();
    assert!(is_running(daemon) && Path::new(dir).exists());

    victim.signal(Signal::SIGKILL);
    wait_until("the daemon and directory to go", TIMEOUT, || {
        !is_running(daemon) && !Path::new(dir).exists()
    });
}

#[test]
fn a_skip_is_reported_or_else_is_a_failure() {
    if is_rerun() {
        require!(tool("no-such-tool"));
        unreachable!("a skip returns from the test");
    }
    let skipped = rerun().env_remove("FAIRLEAD_NO_SKIP").output().unwrap();
    assert!(skipped.status.success());
    let report = String::from_utf8(skipped.stderr).unwrap();
    assert!(
        report.starts_with("SKIPPED a_skip_is_reported_or_else_is_a_failure: no-such-tool"),
        "{report}"
    );

    assert!(
        !rerun()
            .env("FAIRLEAD_NO_SKIP", "1")
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn the_api_server_keeps_objects_through_an_outage_and_enforces_rbac() {
    let netns = require!(Netns::new("api"));
    let api = require!(ApiServer::start(&netns));
    api.create_namespace("shop", &[]);
    let pod = api.create_pod(
        "shop/web-0",
        "n1",
        &[("app", "web")],
        &["198.18.0.5", "2001:db8::5"],
    );

    api.stop();
    api.restart();
    assert_eq!(api.get(&pod).unwrap()["status"]["podIPs"][1]["ip"], "2001:db8::5");

    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]);
    let kubeconfig = fs::read_to_string(api.kubeconfig_for("reader", rules)).unwrap();
    let token = kubeconfig.split('"').nth(1).unwrap();
    let status_of = |resource: &str| {
        netns.run(&format!(
            "curl -sk --noproxy '*' -o /dev/null -w '%{{http_code}}' -H 'Authorization: Bearer {token}' \
             https://127.0.0.1:6443/api/v1/{resource}"
        ))
    };
    wait_until("the role to take effect", TIMEOUT, || status_of("pods") == "200");
    assert_eq!(status_of("secrets"), "403");

    api.delete(&pod);
    assert_eq!(api.get(&pod), None);
}

/// Returns a command that runs the calling test in a process of its own.
fn rerun() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env("LAB_RERUN", "1");
    command
}

fn is_rerun() -> bool {
    env::var_os("LAB_RERUN").is_some()
}

fn start_daemon(netns: &Netns) -> String {
    netns
        .run("setsid sleep 600 >/dev/null 2>&1 & echo $!")
        .trim()
        .to_owned()
}

/// A zombie has no namespace, and so does not count as running.
fn is_running(pid: &str) -> bool {
    fs::read_link(format!("/proc/{pid}/ns/net")).is_ok()
}
