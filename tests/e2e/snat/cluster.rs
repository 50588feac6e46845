//! The `snat` role against a real API server that serves Azure's own definition of the resource.

use std::fs;

use fairlead_testkit::iptables::{NODE_IP, Service, SnatNetwork, snat_rules};
use fairlead_testkit::{ApiServer, MissingPrerequisite, TIMEOUT, require, upstream_data, wait_until};
use serde_json::{Value, json};

use super::fixture::{CHAIN, Node, Outcome, container, container_in, network_config, wanted};

/// A server with the definition and the Node `n1`, which is returned too.
fn start_cluster(node: &Node) -> Result<(ApiServer, Value), MissingPrerequisite> {
    let definition = upstream_data("cns/crd/acn.azure.com_nodenetworkconfigs.yaml")?;
    let api = ApiServer::start(&node.netns)?;
    api.apply_yaml(&fs::read_to_string(definition).unwrap());
    let object = api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}));
    Ok((api, object))
}

fn owned_by(uid: &Value, containers: &[Value]) -> Value {
    let mut config = network_config(containers);
    config["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": uid, "controller": true}]);
    config
}

#[test]
fn the_agent_follows_only_a_valid_live_config_of_its_own_node() {
    let node = require!(Node::new("nft"));
    let (api, this_node) = require!(start_cluster(&node));
    let elsewhere = container_in("198.19.1.0/24", "198.19.1.7");
    let foreign = api.apply(&owned_by(&"predecessor".into(), std::slice::from_ref(&elsewhere)));
    let read = json!(["list", "watch"]);
    let kubeconfig = api.kubeconfig_for(
        "fairlead",
        json!([
            {"apiGroups": [""], "resources": ["nodes"], "verbs": read},
            {"apiGroups": ["acn.azure.com"], "resources": ["nodenetworkconfigs"], "verbs": read},
        ]),
    );
    let agent = node.agent().kubeconfig(&kubeconfig).start();
    agent.wait_for_log(&["kube-system/n1", "predecessor"]);
    assert!(!agent.is_ready());
    assert_eq!(node.writes(), [""; 0]);

    api.delete(&foreign);
    let config = api.apply(&owned_by(&this_node["metadata"]["uid"], &[container()]));
    agent.wait_ready();
    assert!(node.is_programmed());
    Outcome::of(
        node.snat_without_file("plan --node n1")
            .arg("--kubeconfig")
            .arg(&kubeconfig),
    )
    .expect(0);

    let set_containers =
        |containers: &[Value]| api.patch_status(&config, &json!({"networkContainers": containers}));
    let mut invalid = elsewhere.clone();
    invalid["nodeIP"] = "".into();
    set_containers(&[invalid]);
    agent.wait_for_log(&[
        "kube-system/n1",
        "status.networkContainers[0].nodeIP",
        "not an IP address",
    ]);
    assert_eq!(agent.metric("fairlead_snat_config_usable"), Some(0.0));

    // Neither a new id nor further addresses change a rule.
    set_containers(&[container_in("198.18.0.0/16", "198.18.4.4")]);
    wait_until("the config to be usable", TIMEOUT, || {
        agent.metric("fairlead_snat_config_usable") == Some(1.0)
    });
    set_containers(&[container(), elsewhere.clone()]);
    let both = [wanted(), snat_rules("198.19.1.0/24", NODE_IP)].concat();
    wait_until("the second subnet's rules", TIMEOUT, || {
        node.active.rules(CHAIN) == both
    });
    assert_eq!(node.writes().len(), 2);

    api.patch(
        &config,
        &json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    api.delete(&config);
    set_containers(&[elsewhere]);
    agent.wait_for_log(&["being deleted"]);
    api.patch(&config, &json!({"metadata": {"finalizers": null}}));
    wait_until("the agent to see the deletion", TIMEOUT, || {
        agent
            .output()
            .split_once("being deleted")
            .unwrap()
            .1
            .contains("there is none")
    });
    node.active.nat("-F");
    wait_until("the last state to be restored", TIMEOUT, || {
        node.active.rules(CHAIN) == both
    });
    assert_eq!(node.writes().len(), 3);
}

#[test]
fn rules_return_at_boot_without_the_api_server() {
    let node = require!(Node::new("legacy"));
    let network = require!(SnatNetwork::around(&node.netns));
    let (api, this_node) = require!(start_cluster(&node));
    let config = api.apply(&owned_by(&this_node["metadata"]["uid"], &[container()]));
    let spec = node.agent().kubeconfig(api.kubeconfig());
    let agent = spec.start();
    agent.wait_ready();

    // A reboot takes the agent and every rule, kubelet's hint included.
    agent.kill();
    api.stop();
    node.netns
        .run("for table in nat mangle; do iptables-legacy -t $table -F; iptables-legacy -t $table -X; done");
    let agent = spec.start();
    wait_until("the saved rules", TIMEOUT, || {
        agent.get("/readyz").body.contains("the saved rules are in force")
    });
    assert!(node.is_programmed() && !agent.is_ready());
    assert_eq!(network.source_seen_by(Service::DnsUdp), NODE_IP);

    api.restart();
    agent.wait_ready();
    assert_eq!(node.writes(), ["legacy"; 2]);
    api.patch_status(&config, &json!({"status": "Updated", "networkContainers": null}));
    wait_until("the last container's rules to go", TIMEOUT, || {
        node.active.rules(CHAIN).is_empty()
    });
}

#[test]
fn rules_return_at_boot_before_there_is_a_kubeconfig() {
    let node = require!(Node::new("nft"));
    let (api, this_node) = require!(start_cluster(&node));
    api.apply(&owned_by(&this_node["metadata"]["uid"], &[container()]));
    let kubeconfig = api.kubeconfig();
    let contents = fs::read(api.kubeconfig()).unwrap();
    let spec = node.agent().kubeconfig(&kubeconfig);
    let agent = spec.start();
    agent.wait_ready();
    agent.kill();
    node.active.nat("-F");

    fs::remove_file(&kubeconfig).unwrap();
    let agent = spec.start();
    wait_until("the saved rules", TIMEOUT, || node.is_programmed());
    agent.wait_for_log(&["cannot use kubeconfig"]);
    fairlead_testkit::write_then_rename(&kubeconfig, contents);
    agent.wait_ready();
}
