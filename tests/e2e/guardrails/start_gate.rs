//! Which pods a guardrail keeps from starting while the agent is down.

use fairlead_testkit::pods::{Outcome, Topology, assert_answered};
use fairlead_testkit::require;
use serde_json::json;

use super::objects::*;
use crate::cni::fixture::{Fixture, TRY_AGAIN, pending_pod, serving};
use crate::linux::fixture::{udp, wait_for_all};
use crate::linux::objects::{namespace, with};

#[test]
fn a_pod_waits_for_the_agent_if_a_guardrail_can_select_its_namespace() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let for_label = |action, key| {
        let policy = admin_egress(key, action, networks(&fixture.stranger));
        with(policy, "spec/subject", namespaces(key, "true"))
    };
    let write = |late_labels| {
        fixture.write_objects([
            namespace("open", json!({})),
            namespace("tenant", json!({"guarded": "true"})),
            namespace("trusted", json!({"accepted": "true"})),
            namespace("late", late_labels),
            for_label("Deny", "guarded"),
            for_label("Accept", "accepted"),
            with(pending_pod("web-0", "web"), "metadata/namespace", "late"),
        ])
    };
    let agent = serving(fixture.spec.clone().manifests(write(json!({}))).start());
    let (web, call) = fixture.sandbox("c1", "web-0", 1);
    call.pod("late", "web-0", "uid-web-0").add();
    fixture.wait_until_listed("late");
    let probes = udp(&web, &fixture.stranger, 80);
    assert_answered(&probes);

    // The namespace is off the list by the time that its new label is in force.
    write(json!({"guarded": "true"}));
    wait_for_all(&probes, Outcome::Dropped);
    agent.kill();
    let (_new, call) = fixture.sandbox("c2", "new", 2);
    let in_namespace = |namespace| call.clone().pod(namespace, "new", "uid-new");
    for namespace in ["tenant", "late", "created-meanwhile"] {
        let answer = in_namespace(namespace).run("ADD");
        answer.assert_error(
            TRY_AGAIN,
            &format!("the namespace {namespace} has a policy or is new"),
        );
    }
    for namespace in ["open", "trusted"] {
        in_namespace(namespace).starts_without_the_agent();
    }
}
