//! The plugin on its own, with no agent.

use std::os::unix::net::UnixListener;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture::{BINARY, Call, EXEMPT, TRY_AGAIN};

fn call_without_agent() -> (TempDir, Call) {
    let dir = tempfile::tempdir().unwrap();
    let call = Call::new(&dir.path().join("agent.sock"), "c1", "web-0");
    (dir, call)
}

#[test]
fn version_lists_the_versions_that_add_takes() {
    let (_dir, call) = call_without_agent();
    let versions = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    for version in versions {
        let call = call.clone().with("cniVersion", json!(version));
        assert_eq!(
            call.run("VERSION").output,
            json!({"cniVersion": version, "supportedVersions": versions})
        );
        let refused = call.run("ADD");
        refused.assert_error(TRY_AGAIN, "cannot reach the fairlead agent");
        assert_eq!(refused.output["cniVersion"], version);
    }
}

#[test]
fn bad_input_gets_the_specifications_code_and_names_its_cause() {
    let (_dir, call) = call_without_agent();
    let with = |key, value| call.clone().with(key, value);
    let env = |name, value| call.clone().env(name, value);
    let cases = [
        (with("cniVersion", json!("0.2.0")), "ADD", 1, "0.2.0"),
        (with("cniVersion", json!("0.3.1")), "CHECK", 1, "0.4.0"),
        (with("cniVersion", json!("1.0.0")), "GC", 1, "1.1.0"),
        (call.clone(), "UP", 4, "CNI_COMMAND"),
        (env("CNI_CONTAINERID", "a/b"), "ADD", 4, "CNI_CONTAINERID"),
        (env("CNI_IFNAME", ""), "ADD", 4, "CNI_IFNAME"),
        (env("CNI_NETNS", ""), "ADD", 4, "CNI_NETNS"),
        (env("CNI_ARGS", ""), "ADD", 4, "K8S_POD_NAMESPACE"),
        (
            with("prevResult", json!({"ips": [{"address": "x"}]})),
            "ADD",
            6,
            "prevResult",
        ),
        (with("prevResult", Value::Null), "ADD", 7, "no prevResult"),
        (with("prevResult", json!({"ips": []})), "ADD", 7, "no address"),
        (
            with("exemptNamespaces", json!("shop")),
            "ADD",
            7,
            "exemptNamespaces",
        ),
        (
            with("cni.dev/valid-attachments", json!([7])),
            "GC",
            7,
            "valid-attachments",
        ),
    ];
    for (call, command, code, words) in cases {
        call.run(command).assert_error(code, words);
    }
    call.run_on(Path::new(BINARY), "ADD", "[")
        .assert_error(6, "not a JSON object");
}

#[test]
fn del_always_succeeds() {
    let (_dir, call) = call_without_agent();
    call.succeeds("DEL");
    call.clone().env("CNI_CONTAINERID", "").succeeds("DEL");
    call.clone()
        .with("cniVersion", json!(9))
        .with("prevResult", json!("x"))
        .succeeds("DEL");
    for garbage in ["", "{", "[]", "\0", r#"{"socket": 1}"#] {
        let answer = call.run_on(Path::new(BINARY), "DEL", garbage);
        assert!(answer.success && answer.output.is_null(), "{answer:?}");
    }
}

#[test]
fn an_exempt_pod_starts_without_the_agent() {
    let (_dir, call) = call_without_agent();
    for call in [
        call.clone().pod(EXEMPT, "dns", "u1"),
        call.with("exemptNamespaces", json!(["*"])),
    ] {
        call.starts_without_the_agent();
    }
}

#[test]
fn status_fails_only_if_no_pod_can_start_and_no_agent_has_run() {
    let (dir, call) = call_without_agent();
    call.succeeds("STATUS");
    let call = call.with("exemptNamespaces", json!([]));
    call.run("STATUS").assert_error(50, "has not started");
    drop(UnixListener::bind(dir.path().join("agent.sock")).unwrap());
    call.succeeds("STATUS");
}
