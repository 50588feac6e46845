//! Sandboxes that no plugin reported, which the agent finds by their links.

use std::fs;

use fairlead_testkit::pods::{Topology, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, wait_for, wait_until, write_then_rename};
use serde_json::{Value, json};

use super::fixture::{Fixture, metric, node, policy, serving};

const ADDRESS: &str = "198.18.0.77";

fn saved_state(fixture: &Fixture) -> Value {
    let file = fs::read(fixture.spec.state_dir().join("bindings.json")).unwrap_or_default();
    serde_json::from_slice::<Value>(&file).unwrap_or_default()["state"].clone()
}

#[test]
fn a_pods_own_link_is_found_and_is_forgotten_when_it_goes() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let fixture = require!(Fixture::new(topology));
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "n1"},
            "metadata": {"namespace": "shop", "name": "web-0", "uid": "u1", "labels": {"app": "web"}},
            "status": {"podIP": ADDRESS, "podIPs": [{"ip": ADDRESS}]}});
        let manifests = fixture.dir().join("cluster.json");
        let list = json!({"apiVersion": "v1", "kind": "List", "items": [node(), policy(), pod]});
        write_then_rename(&manifests, list.to_string());
        let agent = serving(fixture.spec.clone().manifests(manifests).start());
        let is_checked = || {
            let links = fixture
                .network
                .node
                .netns()
                .run("nft list map inet fairlead checked_links");
            links.contains("elements")
        };

        let web = fixture.network.pod_at(&[ADDRESS]);
        let links = wait_for("the link to be found", TIMEOUT, || {
            saved_state(&fixture)["discovered"][0]["links"]
                .as_array()
                .cloned()
        });
        let peer: Value = serde_json::from_str(&web.netns().run("ip -json link show eth0")).unwrap();
        assert_eq!(links, [peer[0]["link_index"].clone()]);
        assert_eq!(saved_state(&fixture)["bindings"], json!([]));
        assert_eq!(metric(&agent, "bindings"), 0);
        assert_dropped(&fixture.intrusion(&web));
        wait_until("the link to be checked", TIMEOUT, is_checked);

        fixture.network.unplug(&web);
        wait_until("the sandbox to end", TIMEOUT, || {
            saved_state(&fixture)["discovered"].is_null()
        });
        wait_until("the link to leave the table", TIMEOUT, || !is_checked());
    }
}
