//! Finding a sandbox's pod in a real API server.

use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{ApiServer, require};
use serde_json::json;

use super::fixture::{Fixture, TRY_AGAIN, node, policy, serving};

#[test]
fn a_pod_is_found_by_its_uid_by_its_mirror_or_by_asking() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let api = require!(ApiServer::start(fixture.network.node.netns()));
    api.create_namespace("shop", &[]);
    api.apply(&node());
    api.apply(&policy());
    let rights = json!([{"apiGroups": ["", "networking.k8s.io"], "verbs": ["list", "watch"],
        "resources": ["nodes", "namespaces", "pods", "networkpolicies"]}]);
    let _agent = serving(
        fixture
            .spec
            .clone()
            .kubeconfig(api.kubeconfig_for("fairlead", rights))
            .start(),
    );

    let (first, call) = fixture.sandbox("c1", "web-0", 1);
    let old = api.create_pod("shop/web-0", "n1", &[("app", "other")], &[]);
    call.pod("shop", "web-0", old["metadata"]["uid"].as_str().unwrap())
        .add();

    let (second, call) = fixture.sandbox("c2", "web-0", 2);
    let nameless = call.pod("shop", "web-0", "");
    api.delete(&old);
    nameless
        .run("ADD")
        .assert_error(TRY_AGAIN, "the API server has no pod shop/web-0");
    api.create_pod("shop/web-0", "n1", &[("app", "web")], &[]);
    nameless.add();
    assert_dropped(&fixture.intrusion(&second));
    assert_answered(&fixture.intrusion(&first));

    let (fixed, call) = fixture.sandbox("c3", "static-n1", 3);
    assert_answered(&fixture.intrusion(&fixed));
    api.apply(&json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "shop", "name": "static-n1", "labels": {"app": "web"},
            "annotations": {"kubernetes.io/config.mirror": "uid-static-n1"}},
        "spec": {"nodeName": "n1", "containers": [{"name": "main", "image": "none"}]}}));
    call.add();
    assert_dropped(&fixture.intrusion(&fixed));

    // The watch still shows a web-0, but nobody can say that it is this sandbox's.
    api.stop();
    nameless.run("ADD").assert_error(TRY_AGAIN, "shop/web-0");
    call.add();
}
