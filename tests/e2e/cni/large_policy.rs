//! A policy that the back end loads in several steps.

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::require;
use serde_json::json;

use super::fixture::{Fixture, http, pending_pod, policy, serving};

/// The node has no IPv6 address, so the pod's IPv6 sets are loaded only once it has one.
#[test]
fn an_add_waits_for_the_last_step_of_its_own_namespaces_change() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let rule = |port: u16| {
        let peer = json!({"podSelector": {"matchLabels": {"app": port.to_string()}}});
        json!({"from": [peer], "ports": [{"port": port}]})
    };
    let mut large = policy();
    large["metadata"]["name"] = "large".into();
    large["spec"]["ingress"] = (1000..1800).map(rule).collect();
    let objects = [
        large,
        pending_pod("web-0", "web"),
        pending_pod("client-0", "client"),
    ];
    let manifests = fixture.write_objects(objects);
    let _agent = serving(fixture.spec.clone().manifests(manifests).start());
    let (client, client_call) = fixture.sandbox("c1", "client-0", 1);
    let (web, web_call) = fixture.sandbox("c2", "web-0", 2);
    client_call.add();
    assert_answered(&fixture.intrusion(&web));

    web_call.add();
    assert_dropped(&fixture.intrusion(&web));
    assert_answered(&http(&client, &web));
}
