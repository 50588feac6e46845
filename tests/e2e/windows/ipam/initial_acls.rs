//! When the policy role runs too, each endpoint is created with its initial ACLs.

use std::fs;

use fairlead_testkit::cns::{network_config, overlay_container};
use fairlead_testkit::hns::{AZURE_NETWORK, Mark, Network, Nic, acls_in, presets};
use fairlead_testkit::{TIMEOUT, require, upstream_data, wait_until};
use serde_json::{Value, json};

use super::*;
use crate::npm::stand_in::{crashed_npm, running_npm, wait_standing_by};
use crate::windows::cluster::wait_for_event;
use crate::windows::fixture::{SharedSetup, minimal_rbac_rules};
use crate::windows::objects::*;

const ROLES: &str = "policy,ipam";
const UNPROTECTED_STARTS: &str = "fairlead_hns_born_unprotected_total";
const A_DAY: u64 = 86400;

on_manifests!(
    an_endpoint_is_created_with_its_acls_and_not_written_until_a_policy_changes,
    a_pod_that_is_not_isolated_gets_no_acl,
    beside_npm_no_acl_is_handed_out_until_it_stops,
    initial_acls_go_when_npm_takes_the_node,
);

fn http_only(app: &str) -> Value {
    allow(&format!("shop/{app}-http"), app, cidr("192.0.2.0/24"), 80)
}

fn an_endpoint_is_created_with_its_acls_and_not_written_until_a_policy_changes(mut fixture: Fixture) {
    let containers = [
        overlay_container("a", "198.18.1.0/24"),
        overlay_container("b", "2001:db8:0:1::/120"),
    ];
    let mut vnet = with_containers(&mut fixture, ROLES, &containers);
    let wireserver = format!("block out {} 80/tcp", presets::WIRESERVER);
    // No policy limits what these send, so that is for the CNI's own ACLs to decide.
    let cases = [
        ("aks", presets::aks(), ["allow out 192.0.2.1 53/udp", &wireserver]),
        (
            "bare",
            presets::bare(),
            ["allow out 192.0.2.1 53/udp", "allow out 2001:db8:9::1 80/tcp"],
        ),
        (
            "denied",
            presets::default_deny(),
            ["block out 192.0.2.1 53/udp", &wireserver],
        ),
    ];
    let from_clients = ["allow in 198.18.2.7 443/tcp", "allow in 2001:db8:0:2::7 443/tcp"];
    let from_others = [
        "block in 198.18.2.8 443/tcp",
        "block in 2001:db8:0:2::8 443/tcp",
        NODE_IS_ALLOWED,
    ];
    fixture.apply(cases.iter().map(|(name, ..)| waiting_pod(name)));
    fixture.apply([
        remote_pod("shop/client", "client", &["198.18.2.7", "2001:db8:0:2::7"]),
        for_all(http_only("any")),
        for_all(allow("shop/clients", "any", pods("client"), 443)),
    ]);
    serve(&mut fixture);

    let created = cases.map(|(name, configured, outbound)| {
        let reply = vnet.api.raw_request(name, name).unwrap();
        let lists: Vec<_> = reply["podIPInfo"]
            .as_array()
            .unwrap()
            .iter()
            .map(acls_in)
            .collect();
        assert!(
            matches!(&lists[..], [v4, v6] if v4 == v6 && !v4.is_empty()),
            "{reply}"
        );
        vnet.configured = configured;
        (
            vnet.add(name, name),
            [&HTTP_ONLY[..], &from_clients, &from_others, &outbound].concat(),
        )
    });
    let assert_writes = |count| {
        for (nic, verdicts) in &created {
            nic.wait_for_reads(3);
            nic.assert_ever_since(Mark::START, verdicts);
            assert_eq!(nic.writes().len(), count, "{verdicts:?}");
        }
    };
    assert_writes(0);
    assert_eq!(fixture.agent().metric(UNPROTECTED_STARTS), Some(0.0));
    // No Pod shows an address yet, so only the saved owners say whose these endpoints are.
    serve(&mut fixture);
    assert_writes(0);
    for ((nic, _), name) in created.iter().zip(["shop/aks", "shop/bare", "shop/denied"]) {
        fixture.apply([pod(
            name,
            &[&nic.address(), &nic.endpoint().addresses[1].to_string()],
        )]);
    }
    serve(&mut fixture);
    assert_writes(0);

    fixture.apply([for_all(allow("shop/ssh", "any", cidr("203.0.113.0/24"), 22))]);
    for (nic, _) in &created {
        nic.wait_for(&["allow in 203.0.113.1 22/tcp"]);
    }
    assert_writes(1);
}

fn a_pod_that_is_not_isolated_gets_no_acl(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, ROLES, 5..=6);
    fixture.apply([waiting_pod("web"), waiting_pod("db"), http_only("web")]);
    serve(&mut fixture);
    let [web, db] = ["web", "db"].map(|name| vnet.add(name, name));
    web.assert_ever_since(Mark::START, &HTTP_ONLY);
    assert_untouched(&db);
    fixture.apply([http_only("db")]);
    db.wait_for(&HTTP_ONLY);
    assert_eq!(fixture.agent().metric(UNPROTECTED_STARTS), Some(0.0));
}

fn beside_npm_no_acl_is_handed_out_until_it_stops(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, ROLES, 5..=7);
    fixture.apply([
        waiting_pod("web"),
        waiting_pod("db"),
        for_all(http_only("any")),
        running_npm(A_DAY),
    ]);
    serve(&mut fixture);
    wait_standing_by(fixture.agent(), true);
    let web = vnet.add("web", "web");
    assert_untouched(&web);
    // NPM is responsible for protection, so even an unknown pod gets its address.
    assert_untouched(&vnet.add("unknown", "unknown"));

    npm_isolates(&fixture, &web);
    web.wait_for_reads(2);
    fixture.apply([crashed_npm()]);
    wait_until("the doubt", TIMEOUT, || {
        fixture.agent().get("/readyz").body.contains("NPM has stopped")
    });
    // Nobody else would protect this one, so the grace ends before the reply.
    vnet.add("db", "db").assert_ever_since(Mark::START, &HTTP_ONLY);
    web.wait_for(&HTTP_ONLY);
    assert_eq!(fixture.agent().metric(UNPROTECTED_STARTS), Some(0.0));
}

fn initial_acls_go_when_npm_takes_the_node(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, ROLES, [5]);
    fixture.apply([waiting_pod("web"), http_only("web"), running_npm(0)]);
    serve(&mut fixture);
    let web = vnet.add("web", "web");
    web.assert_ever_since(Mark::START, &HTTP_ONLY);

    npm_isolates(&fixture, &web);
    fixture.apply([running_npm(A_DAY)]);
    wait_standing_by(fixture.agent(), true);
    web.wait_for(&[
        "allow in 203.0.113.1 8080/tcp",
        "block in 192.0.2.1 80/tcp",
        "allow out 192.0.2.1 53/udp",
    ]);
    web.wait_for_reads(3);
    assert_eq!(web.writes().len(), 1);
}

#[test]
fn an_endpoint_that_comes_without_its_acls_is_fixed_and_reported() {
    let definition = require!(upstream_data("cns/crd/acn.azure.com_nodenetworkconfigs.yaml"));
    let mut fixture = Fixture::on(&require!(SharedSetup::with_api_server()));
    let api = fixture.api();
    let mut rights = minimal_rbac_rules(&["pods", "namespaces", "nodes"]);
    rights.as_array_mut().unwrap().push(
        json!({"apiGroups": ["acn.azure.com"], "resources": ["nodenetworkconfigs"], "verbs": ["list", "watch"]}),
    );
    api.apply_yaml(&fs::read_to_string(definition).unwrap());
    api.create_namespace("shop", &[]);
    let mut config = network_config(&[overlay_container("a", "198.18.1.0/24")]);
    let uid = &api.get(&node("n1", &[])).unwrap()["metadata"]["uid"];
    config["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": uid, "controller": true}]);
    api.apply(&config);
    fixture.spec = fixture
        .spec
        .clone()
        .kubeconfig(api.kubeconfig_for("both-roles", rights))
        .roles(ROLES);
    fixture.apply([for_all(http_only("any"))]);
    serve(&mut fixture);

    let mut vnet = AzureVnet::new(fixture.netns(), &fixture.hns);
    fixture.apply([waiting_pod("sound"), waiting_pod("web")]);
    let sound = vnet.add("sound", "sound");
    vnet.ignores_acls = true;
    let web = vnet.add("web", "web");
    web.wait_for(&HTTP_ONLY);
    fixture
        .agent()
        .wait_for_log(&["BornUnprotected", "shop/web", &web.id]);
    let event = wait_for_event(&fixture, "BornUnprotected", &waiting_pod("web"));
    assert!(event["message"].as_str().unwrap().contains("v1.6.20"), "{event}");
    sound.wait_for_reads(3);
    sound.assert_ever_since(Mark::START, &HTTP_ONLY);
    assert_eq!((sound.writes().len(), web.writes().len()), (0, 1));
    assert_eq!(fixture.agent().metric(UNPROTECTED_STARTS), Some(1.0));
}

fn npm_isolates(fixture: &Fixture, nic: &Nic) {
    fixture.hns.put_network(Network {
        policies: presets::npm_sets(),
        ..fixture.hns.network(AZURE_NETWORK)
    });
    nic.edit(|endpoint| endpoint.policies.extend(presets::npm_rules(NODE_IP)));
}

#[track_caller]
fn assert_untouched(nic: &Nic) {
    nic.wait_for_reads(3);
    assert_eq!((nic.policies(), nic.writes().len()), (presets::aks(), 0));
}
