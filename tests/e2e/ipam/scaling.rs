//! The pool against a real API server that serves Azure's own definitions. The test plays the control plane.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use fairlead_testkit::cns::{Wireserver, dynamic_container, network_config, overlay_container};
use fairlead_testkit::{
    Agent, ApiServer, MissingPrerequisite, TIMEOUT, holds_for, require, upstream_data, wait_for, wait_until,
};
use serde_json::{Value, json};

use super::fixture::*;
use crate::linux::objects::with;

struct Cluster {
    fixture: Fixture,
    api: ApiServer,
    node: Value,
}

impl Cluster {
    fn new(fixture: Fixture) -> Result<Self, MissingPrerequisite> {
        let definition = |plural| upstream_data(&format!("cns/crd/acn.azure.com_{plural}.yaml"));
        let definitions = [
            definition("nodenetworkconfigs")?,
            definition("clustersubnetstates")?,
        ];
        let api = ApiServer::start(fixture.netns())?;
        for path in &definitions {
            api.apply_yaml(&fs::read_to_string(path).unwrap());
        }
        api.create_namespace("shop", &[]);
        let kubeconfig = api.kubeconfig_for("fairlead", json!([
            {"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list", "watch"]},
            {"apiGroups": ["acn.azure.com"], "resources": ["nodenetworkconfigs"], "verbs": ["list", "watch", "patch"]},
            {"apiGroups": ["acn.azure.com"], "resources": ["clustersubnetstates"], "verbs": ["list", "watch"]},
        ]));
        let node = api.apply(&bare_node());
        Ok(Self {
            fixture: fixture.flag("--kubeconfig", kubeconfig.to_str().unwrap()),
            api,
            node,
        })
    }

    fn publish(&self, owner: &Value, container: Value) -> Value {
        let owners =
            json!([{"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": owner, "controller": true}]);
        self.api.apply(&with(
            network_config(&[container]),
            "metadata/ownerReferences",
            owners,
        ))
    }

    fn give(&self, version: u32, hosts: impl IntoIterator<Item = u8>) {
        self.publish(&self.node["metadata"]["uid"], dynamic_container(version, hosts));
    }

    fn start(&self) -> Agent {
        let agent = self.fixture.spec.start();
        agent.wait_ready();
        agent
    }

    /// Returns the requested count, and the hosts that are listed as not in use.
    fn spec(&self) -> (u64, BTreeSet<u8>) {
        let spec = &self.api.get(&self.fixture.config).unwrap()["spec"];
        let host = |name: &Value| name.as_str().unwrap()["ip-".len()..].parse().unwrap();
        (
            spec["requestedIPCount"].as_u64().unwrap_or(0),
            spec["ipsNotInUse"]
                .as_array()
                .into_iter()
                .flatten()
                .map(host)
                .collect(),
        )
    }

    #[track_caller]
    fn wait_spec(&self, count: u64, listed: usize) -> BTreeSet<u8> {
        wait_for(
            &format!("a request for {count}, with {listed} listed"),
            TIMEOUT,
            || {
                Some(self.spec())
                    .filter(|spec| (spec.0, spec.1.len()) == (count, listed))
                    .map(|spec| spec.1)
            },
        )
    }

    fn create_pods(&self, prefix: &str, count: u32) -> Vec<Value> {
        (0..count)
            .map(|index| {
                self.api
                    .create_pod(&format!("shop/{prefix}-{index}"), "n1", &[], &[])
            })
            .collect()
    }
}

fn bare_node() -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}})
}

#[test]
fn the_pool_follows_demand_and_never_hands_out_what_it_gave_back() {
    let cluster = require!(Cluster::new(
        require!(Fixture::new([])).with_cns_config(json!({"EnableSubnetScarcity": true}))
    ));
    let api = &cluster.api;
    let fixture = &cluster.fixture;
    cluster.give(0, []);
    let agent = fixture.spec.start();
    cluster.wait_spec(16, 0);
    wait_until("the reason", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("Azure to give the node addresses")
    });
    let managers = api.get(&fixture.config).unwrap()["metadata"]["managedFields"].clone();
    let is_ours = |entry: &&Value| entry["fieldsV1"]["f:spec"].get("f:requestedIPCount").is_some();
    let manager = managers.as_array().unwrap().iter().find(is_ours).unwrap();
    assert_eq!(
        (&manager["manager"], &manager["operation"]),
        (&json!("azure-cns"), &json!("Apply"))
    );

    // The pool grows before any of the pods requests an address.
    let jobs = cluster.create_pods("drain", 40);
    cluster.wait_spec(48, 0);
    cluster.give(1, 1..=48);
    wait_metric(&agent, &addresses("available"), 48);
    for index in 0..40 {
        fixture.request(&format!("c{index}"), &format!("drain-{index}"));
    }
    for index in 1..40 {
        fixture.release(&format!("c{index}"));
    }
    holds_for("the request stays", Duration::from_secs(1), || {
        cluster.spec() == (48, [].into())
    });
    for job in &jobs[1..] {
        api.patch_status(job, &json!({"phase": "Succeeded"}));
    }
    let listed = cluster.wait_spec(16, 32);
    assert!(!listed.contains(&1));

    // The control plane is slow, and the node comes back with no state and much demand.
    agent.kill();
    fs::remove_dir_all(fixture.spec.state_dir()).unwrap();
    api.delete(&jobs[0]);
    let pods = cluster.create_pods("web", 20);
    let agent = cluster.start();
    assert_eq!(cluster.wait_spec(32, 32), listed);
    let kept: Vec<_> = (1..=48).filter(|host| !listed.contains(host)).collect();
    assert_eq!(fixture.drain(), ips(kept.clone()));
    for index in 0..16 {
        fixture.release(&format!("drain{index}"));
    }
    cluster.give(2, kept.into_iter().chain(49..=64));
    cluster.wait_spec(32, 0);

    // Only the node's own subnet counts, and only while its state says so.
    let state = |name| {
        api.apply(&json!({"apiVersion": "acn.azure.com/v1alpha1", "kind": "ClusterSubnetState",
            "metadata": {"namespace": "kube-system", "name": name}, "status": {"exhausted": true, "timestamp": "now"}}))
    };
    state("elsewhere");
    holds_for("another subnet is no concern", Duration::from_secs(1), || {
        agent.metric("cx_ipam_subnet_exhaustion_state") == Some(0.0)
    });
    let ours = state("podnet");
    cluster.wait_spec(pods.len() as u64 + 1, 11);
    api.delete(&ours);
    cluster.wait_spec(32, 11);
    wait_metric(&agent, "cx_ipam_subnet_exhaustion_state_count_total", 2);
}

#[test]
fn addresses_follow_the_nodes_own_config_and_an_outage_stops_none() {
    let fixture = require!(Fixture::new([]));
    let wireserver = Wireserver::start(fixture.netns());
    let cluster = require!(Cluster::new(fixture.flag("--wireserver", &wireserver.address())));
    let api = &cluster.api;
    let fixture = &cluster.fixture;
    let block = "198.18.0.8/30";
    _ = ["first", "second", "third"].map(|id| wireserver.program(id, 0));
    let foreign = cluster.publish(&"predecessor".into(), overlay_container("first", block));
    let agent = fixture.spec.start();
    wait_until("the reason", TIMEOUT, || {
        agent.get("/readyz").body.contains("predecessor")
    });
    fixture.request_error("c1", "web");

    api.delete(&foreign);
    cluster.publish(
        &cluster.node["metadata"]["uid"],
        overlay_container("second", block),
    );
    agent.wait_ready();
    assert_eq!(fixture.request("c1", "web"), ip(8));
    cluster.publish(
        &cluster.node["metadata"]["uid"],
        overlay_container("third", block),
    );
    wait_until("the new container", TIMEOUT, || {
        let state = &fixture.call("GET", "/debug/restdata", &Value::Null).unwrap()["HTTPRestServiceData"]["PodIPConfigState"];
        (&state[ip(9)]["NCID"], &state[ip(9)]["state"]) == (&json!("third"), &json!("Available"))
    });
    assert_eq!(
        cluster.spec(),
        (0, [].into()),
        "a static container causes no write"
    );

    api.stop();
    assert_eq!(fixture.drain(), ips(9..=11));
}
