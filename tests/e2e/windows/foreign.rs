//! Sharing an endpoint with the CNI plugin's rules, and taking it over from Azure NPM.

use std::fs;

use fairlead_testkit::hns::presets::{self, WIRESERVER, acl};
use fairlead_testkit::hns::{
    AZURE_NETWORK, Behaviour, Effect, Fault, Mark, Network, Object, Policy, Quirk, Verb, error,
};
use fairlead_testkit::{TIMEOUT, require, upstream_data, wait_until};
use serde_json::json;

use super::fixture::Fixture;
use super::invariants::{foreign, ours};
use super::objects::*;

super::on_manifests!(
    isolating_one_direction_leaves_the_other_as_it_was,
    others_policies_survive_under_either_reading_of_update,
    a_policy_that_allows_everything_opens_a_default_deny,
    a_foreign_allow_that_defeats_isolation_is_reported,
    our_acls_are_known_without_their_ids,
    real_conflists_keep_their_effect,
    npm_is_replaced_in_one_write_and_its_sets_go_last,
    npm_base_rules_keep_their_effect,
);

pub fn isolating_one_direction_leaves_the_other_as_it_was(mut fixture: Fixture) {
    // These are the verdicts without our ACLs for ingress, egress, and egress to the wireserver.
    let cases = [
        (presets::bare(), ["allow", "allow", "allow"]),
        (presets::aks(), ["allow", "allow", "block"]),
        (presets::default_deny(), ["block", "block", "block"]),
    ];
    let mut nics = Vec::new();
    for (n, (policies, [inward, outward, wireserver])) in cases.into_iter().enumerate() {
        let address = format!("198.18.1.{}", n + 1);
        fixture.apply([pod(&format!("p{n}"), &[&address])]);
        let inward = ["192.0.2.1 80/tcp", "192.0.2.1 81/tcp", "198.18.0.1 80/tcp"]
            .map(|from| format!("{inward} in {from}"));
        let outward = [
            format!("{outward} out 192.0.2.1 443/tcp"),
            format!("{wireserver} out {WIRESERVER} 80/tcp"),
        ];
        let nic = fixture.hns.attach(&[&address], policies.clone());
        nic.assert(&inward);
        nics.push((nic, policies, inward, outward));
    }
    let policy = for_all(allow_http("any"));
    fixture.apply([policy.clone()]);
    fixture.start();
    for (nic, ..) in &nics {
        nic.wait_for(&HTTP_ONLY);
    }

    fixture.delete(&policy);
    for (nic, policies, inward, outward) in &nics {
        wait_until("the second write", TIMEOUT, || nic.writes().len() >= 2);
        nic.wait_for_reads(3);
        nic.assert(inward);
        nic.assert_ever_since(Mark::START, outward);
        assert_eq!(
            (foreign(&nic.policies()), nic.writes().len()),
            (foreign(policies), 2)
        );
    }
}

fn others_policies_survive_under_either_reading_of_update(mut fixture: Fixture) {
    let odd = [
        acl(
            "Block",
            "Out",
            300,
            json!({"Id": "theirs", "RemoteAddresses": "203.0.113.9/32", "Novel": {"a": [1]}}),
        ),
        acl(
            "Block",
            "Out",
            301,
            json!({"RemoteAddresses": "203.0.113.8", "Protocol": 256, "Scope": 0}),
        ),
        // This ACL is in our band, but has another program's `Id`.
        acl(
            "Block",
            "Out",
            2950,
            json!({"Id": "policy-theirs", "RemoteAddresses": "203.0.113.7"}),
        ),
        Policy::new(
            "ACL",
            json!({"Action": "Allow", "Direction": "In", "RuleType": "Host"}),
        ),
        Policy::new(
            "PortMapping",
            json!({"Protocol": 6, "InternalPort": 80, "ExternalPort": 8080}),
        ),
        Policy::new(
            "NotYetInvented",
            json!({"Big": u64::MAX, "Text": "é \"quoted\" 😀"}),
        ),
    ];
    let policies = [presets::aks(), odd.into()].concat();
    let quirky = vec![
        Quirk::OtherCase,
        Quirk::DefaultsFilled,
        Quirk::Reordered,
        Quirk::HostPrefixDropped,
    ];
    for (update_replaces_all_types, replies) in [(false, vec![]), (true, vec![]), (true, quirky)] {
        fixture = fixture.renew();
        fixture.hns.set_behaviour(Behaviour {
            update_replaces_all_types,
            replies,
            ..Behaviour::default()
        });
        let web = fixture.hns.attach(&[WEB], policies.clone());
        fixture.apply([
            pod("web", &[WEB]),
            allow_http("web"),
            egress("out", "web", json!([{"to": [cidr("0.0.0.0/0")]}])),
        ]);
        fixture.start();
        web.wait_for(&HTTP_ONLY);
        web.assert(&["allow out 192.0.2.1 80/tcp", "block out 203.0.113.9 80/tcp"]);
        web.assert(&[
            format!("block out {WIRESERVER} 80/tcp"),
            format!("allow out {WIRESERVER} 81/tcp"),
        ]);
        assert_eq!(foreign(&web.policies()), foreign(&policies));
    }
}

fn a_policy_that_allows_everything_opens_a_default_deny(mut fixture: Fixture) {
    let web = fixture.hns.attach(&[WEB], presets::default_deny());
    let unselected = fixture.hns.attach(&[DB], presets::default_deny());
    let over_calico = fixture.hns.attach(&["198.18.1.8"], presets::calico());
    fixture.apply([pod("web", &[WEB]), pod("db", &[DB]), pod("api", &["198.18.1.8"])]);
    fixture.apply([ingress("all", "web", json!([{}])), allow_http("api")]);
    fixture.start();
    web.wait_for(&[
        "allow in 192.0.2.1 icmp",
        "allow in 198.51.100.1 53/udp",
        "block out 192.0.2.1 80/tcp",
    ]);
    over_calico.wait_for(&[&HTTP_ONLY[..], &["allow out 192.0.2.1 80/tcp"]].concat());
    unselected.wait_for_reads(3);
    assert_eq!(unselected.writes(), []);
}

fn a_foreign_allow_that_defeats_isolation_is_reported(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_hns_foreign_allows", 0);

    let mapped_port = acl("Allow", "In", 1000, json!({"Protocols": "6", "LocalPorts": "22"}));
    web.edit(|endpoint| endpoint.policies.push(mapped_port));
    fixture.wait_for_metric("fairlead_hns_foreign_allows", 1);
    web.wait_for_reads(3);
    web.assert(&["allow in 198.51.100.1 22/tcp"]);
    assert_eq!(web.writes().len(), 1);
}

fn our_acls_are_known_without_their_ids(mut fixture: Fixture) {
    let stripped = [
        acl("Allow", "In", 2910, json!({"Protocols": "6", "LocalPorts": "81"})),
        acl("Block", "In", 2999, json!({})),
    ];
    let web = fixture
        .hns
        .attach(&[WEB], [presets::aks(), stripped.into()].concat());
    web.assert(&["allow in 192.0.2.1 81/tcp"]);
    fixture.apply([pod("web", &[WEB]), allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    assert_eq!(
        web.policies().len(),
        presets::aks().len() + ours(&web.policies()).len()
    );
}

/// Azure's own addresses are only looked up in the stored rules here. Nothing is sent to them.
fn real_conflists_keep_their_effect(mut fixture: Fixture) {
    let dir = require!(upstream_data("hns"));
    let cases = [
        ("aks-swift", ["block", "block", "allow"]),
        ("aks-no-dsr", ["block", "block", "allow"]),
        ("aks-overlay-dualstack", ["block", "block", "allow"]),
        ("aks-imds-restriction", ["block", "block", "block"]),
        ("azure-windows-multitenancy", ["block", "allow", "allow"]),
        ("azure-windows-swift-overlay", ["allow", "allow", "allow"]),
        ("azure-windows-swiftv2-stateless", ["allow", "allow", "allow"]),
    ];
    let targets = [
        "168.63.129.16 80/tcp",
        "168.63.129.16 32526/tcp",
        "169.254.169.254 80/tcp",
    ];
    let mut nics = Vec::new();
    for (n, (name, verdicts)) in cases.into_iter().enumerate() {
        let conflist = fs::read(dir.join(format!("{name}.conflist"))).unwrap();
        let policies = presets::from_conflist(&serde_json::from_slice(&conflist).unwrap());
        let address = format!("198.18.1.{}", n + 1);
        fixture.apply([pod(name, &[&address]), allow_http(name)]);
        let outward: Vec<_> = verdicts
            .iter()
            .zip(targets)
            .map(|(verdict, to)| format!("{verdict} out {to}"))
            .collect();
        nics.push((
            fixture.hns.attach(&[&address], policies.clone()),
            policies,
            outward,
        ));
    }
    fixture.start();
    for (nic, ..) in &nics {
        nic.wait_for(&HTTP_ONLY);
    }

    fixture.apply(
        cases.map(|(name, _)| egress(name, name, json!([{"to": [cidr("0.0.0.0/0")], "ports": [{}]}]))),
    );
    for (nic, policies, outward) in &nics {
        nic.wait_for(&["allow out 192.0.2.1 443/tcp", "block out 192.0.2.1 443/udp"]);
        nic.assert_ever_since(Mark::START, outward);
        assert_eq!(foreign(&nic.policies()), foreign(policies));
    }
}

pub fn npm_is_replaced_in_one_write_and_its_sets_go_last(mut fixture: Fixture) {
    let not_npms = presets::set_policy("another-owner-1", "IPSET", "198.18.2.1");
    let policies = [presets::npm_sets(), vec![not_npms.clone()]].concat();
    fixture.hns.put_network(Network {
        policies: policies.clone(),
        ..fixture.hns.network(AZURE_NETWORK)
    });
    let leftovers = [presets::aks(), presets::npm_rules(NODE_IP)].concat();
    let web = fixture.hns.attach(&[WEB], leftovers.clone());
    let unselected = fixture.hns.attach(&[DB], leftovers);
    web.assert(&["allow in 203.0.113.1 8080/tcp", "block in 192.0.2.1 80/tcp"]);
    fixture.apply([pod("web", &[WEB]), pod("db", &[DB]), allow_http("web")]);
    fixture
        .hns
        .set_faults([Fault::on(Verb::Modify, &unselected.id, Effect::Hang)]);
    fixture.start();

    web.wait_for(&[
        "allow in 192.0.2.1 80/tcp",
        "block in 203.0.113.1 8080/tcp",
        "block in 198.18.2.7 9090/tcp",
    ]);
    web.assert_ever_since(Mark::START, &[NODE_IS_ALLOWED, "block in 198.51.100.1 22/tcp"]);
    web.wait_for_reads(3);
    let network_writes = || {
        fixture.hns.calls_since(Mark::START, |done| {
            (done.call.verb, done.call.object) == (Verb::Modify, Object::Network)
        })
    };
    assert_eq!(network_writes(), [], "an ACL still names a set");

    // A failure to remove the sets is harmless, and is tried again.
    fixture.hns.set_faults([Fault::on(
        Verb::Modify,
        AZURE_NETWORK,
        Effect::Fail(error::DEGRADED),
    )]);
    unselected.wait_for(&["allow in 198.51.100.1 22/tcp"]);
    wait_until("an attempt on the sets", TIMEOUT, || !network_writes().is_empty());
    fixture.agent().wait_ready();
    fixture.hns.set_faults([]);
    wait_until("NPM's sets to go", TIMEOUT, || {
        fixture.hns.network(AZURE_NETWORK).policies == [not_npms.clone()]
    });

    let mut failures = network_writes().into_iter().filter_map(|write| write.failure);
    assert_eq!(
        failures.find(|failure| failure.code != error::DEGRADED),
        None,
        "the nested set goes first"
    );
    assert_eq!((web.writes().len(), unselected.writes().len()), (1, 1));
    assert_eq!(unselected.policies().len(), presets::aks().len());
    assert_eq!(web.policies().len(), presets::aks().len() + 3);
}

fn npm_base_rules_keep_their_effect(mut fixture: Fixture) {
    let leftovers = [presets::calico(), presets::npm_base_rules()].concat();
    let web = fixture.hns.attach(&[WEB], leftovers.clone());
    let unselected = fixture.hns.attach(&[DB], leftovers);
    let policies = [
        allow_http("web"),
        egress("out", "web", json!([{"to": [cidr("0.0.0.0/0")]}])),
    ];
    fixture.apply([pod("web", &[WEB]), pod("db", &[DB])]);
    fixture.apply(policies.clone());
    fixture.start();
    web.wait_for(&HTTP_ONLY);

    // By now only the agent's own ACLs can tell it that the block is wanted.
    fixture.start();
    for policy in &policies {
        fixture.delete(policy);
    }
    web.wait_for(&["allow in 198.51.100.1 22/tcp"]);
    web.wait_for_reads(3);
    unselected.assert_ever_since(Mark::START, &["allow in 198.51.100.1 22/tcp"]);
    for nic in [web, unselected] {
        nic.assert_ever_since(
            Mark::START,
            &[
                "allow out 192.0.2.1 80/tcp",
                &format!("block out {WIRESERVER} 80/tcp"),
            ],
        );
        let policies = nic.policies();
        assert!(
            !policies
                .iter()
                .any(|policy| policy.text("Id").starts_with("azure-acl-")),
            "{policies:?}"
        );
        assert_eq!(
            policies
                .iter()
                .filter(|policy| policy.text("RuleType") == "Host")
                .count(),
            2
        );
    }
}
