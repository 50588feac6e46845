//! An Admin Accept of the cluster's DNS pods, on a node with a stand-in for a DNS cache.

use fairlead_testkit::pods::{assert_answered, assert_dropped};
use fairlead_testkit::require;
use serde_json::json;

use super::objects::*;
use crate::linux::fixture::{FAIRLEAD, Fixture, tcp, udp};
use crate::linux::neighbours::add_node_local_dns;
use crate::linux::objects::{local, remote, with};

#[test]
fn it_admits_the_cache_at_its_own_position_and_explain_live_agrees() {
    let mut fixture = require!(Fixture::routed());
    let cache = add_node_local_dns(&fixture);
    let coredns = remote("kube-system/coredns", &fixture.remote_pod(1));
    let system = namespaces("kubernetes.io/metadata.name", "kube-system");
    let to_dns = || on_udp(to("Accept", system.clone()), 53);
    let deny_all = || to("Deny", json!({"networks": ["0.0.0.0/0", "::/0"]}));
    let to_cache = |action| to(action, networks(&cache));
    let outside = fixture.outside(1);
    let elsewhere = || to("Deny", networks(&outside));
    let clients = [
        ("usual", vec![to_dns(), deny_all()], true),
        ("other-deny", vec![elsewhere(), to_dns(), deny_all()], true),
        (
            "passed",
            vec![on_udp(to_cache("Pass"), 53), to_dns(), deny_all()],
            true,
        ),
        (
            "earlier-deny",
            vec![to_cache("Deny"), to_dns(), deny_all()],
            false,
        ),
        ("no-accept", vec![deny_all()], false),
    ];
    let hosts = Vec::from_iter((1..).take(clients.len()).map(|number| fixture.pod(number)));
    for ((name, rules, _), host) in clients.iter().zip(&hosts) {
        let subject = json!({"pods": {"podSelector": {"matchLabels": {"app": name}}}});
        let policy = guardrail(name, "Admin", 1, json!({"egress": rules}));
        fixture.stage([local(name, host), with(policy, "spec/subject", subject)]);
    }
    fixture.apply([with(coredns, "metadata/labels/k8s-app", "kube-dns")]);

    let mut allowed = Vec::new();
    let mut denied = Vec::new();
    for ((name, _, is_allowed), host) in clients.iter().zip(&hosts) {
        if *is_allowed { &mut allowed } else { &mut denied }.extend(udp(host, &cache, 53));
        denied.extend([tcp(host, &cache, 53), udp(host, &cache, 54)].concat());
        denied.extend([udp(host, &fixture.node, 53), udp(host, &outside, 53)].concat());

        let [from, to] = [host, &cache].map(|host| host.addresses()[0]);
        let arguments = format!("explain --live --from {from} --to {to} --port 53/udp");
        let output = fixture
            .netns()
            .command(FAIRLEAD)
            .args(arguments.split(' '))
            .output()
            .unwrap();
        assert_eq!(
            output.status.code(),
            Some(i32::from(!is_allowed)),
            "{name}: {output:?}"
        );
    }
    assert_answered(&allowed);
    assert_dropped(&denied);
}
