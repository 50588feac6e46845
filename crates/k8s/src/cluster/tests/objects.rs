use std::net::IpAddr;

use fairlead_model::labels::Selector;
use fairlead_model::{Change, Delta, Uid};
use serde_json::{Value, json};

use super::server::*;
use crate::cluster::resources;

fn serving(items: Vec<Value>, events: String) -> Server {
    Server::start(move |request, _| match request.is_watch() {
        true => Answer::Watch(events.clone()),
        false => page(7, items.clone(), ""),
    })
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

fn unreadable_pod(name: &str) -> Value {
    let pod = with(
        pod(name, 8),
        "spec",
        json!({"containers": [{"ports": [{"containerPort": 70_000}]}]}),
    );
    with(
        pod,
        "status",
        json!({"podIPs": [{"ip": "198.18.0.5"}, {"ip": "garbage"}]}),
    )
}

#[test]
fn an_unreadable_local_pod_is_named_and_keeps_its_address_until_it_is_deleted() {
    let server = serving(
        vec![unreadable_pod("bad"), pod("good", 1)],
        event("DELETED", &unreadable_pod("bad")),
    );
    let collected = server.follow(&resources::local_pods(&server.client, "n1"), 2);
    let Some(Change::LocalPods(Delta::Replace(pods))) = &collected.changes[0] else {
        panic!("no list")
    };
    assert_eq!(
        pods.iter().map(|pod| pod.is_unreadable).collect::<Vec<_>>(),
        [true, false]
    );
    assert_eq!(*pods[0].addresses, [IpAddr::from([198, 18, 0, 5])]);
    assert_eq!(
        collected.changes[1],
        Some(Change::LocalPods(Delta::Delete(Uid::new("bad"))))
    );
    let [named, cleared] = &collected.unreadable[..] else {
        panic!("{:?}", collected.unreadable)
    };
    assert!(
        named[0].starts_with("shop/bad: spec.containers[0].ports[0].containerPort: "),
        "{named:?}"
    );
    assert_eq!((named.len(), cleared.len()), (1, 0));
}

#[test]
fn an_unreadable_pod_on_the_host_network_stays_there() {
    let pod = with(
        pod("bad", 1),
        "spec",
        json!({"hostNetwork": true, "containers": 5}),
    );
    let server = serving(vec![pod], String::new());
    let collected = server.follow(&resources::local_pods(&server.client, "n1"), 1);
    let Some(Change::LocalPods(Delta::Replace(pods))) = &collected.changes[0] else {
        panic!("no list")
    };
    assert!(pods[0].is_unreadable && !pods[0].is_on_pod_network());
}

#[test]
fn a_peer_that_turns_unreadable_keeps_its_address_for_deny_rules_and_a_namespace_is_forgotten() {
    let server = serving(vec![pod("bad", 1)], event("MODIFIED", &unreadable_pod("bad")));
    let collected = server.follow(&resources::remote_pods(&server.client, "n1"), 2);
    let Some(Change::RemotePods(Delta::Put(peer))) = &collected.changes[1] else {
        panic!("{:?}", collected.changes)
    };
    assert!(peer.is_unreadable);
    assert_eq!(*peer.addresses, [IpAddr::from([198, 18, 0, 5])]);

    let namespace = json!({"metadata": {"name": "shop", "resourceVersion": "8", "labels": ["team"]}});
    let server = serving(Vec::new(), event("MODIFIED", &namespace));
    let collected = server.follow(&resources::namespaces(&server.client), 2);
    assert_eq!(
        collected.changes[1],
        Some(Change::Namespaces(Delta::Delete("shop".into())))
    );
    assert_eq!(
        collected.unreadable,
        [["shop: metadata.labels: must be a mapping, not a list"]]
    );
}

#[test]
fn an_unreadable_policy_isolates_its_namespace() {
    let deep = (0..200).fold(json!({}), |inner, _| json!({"x": inner}));
    let server = serving(
        vec![with(pod("bad", 1), "spec", deep), pod("good", 1)],
        String::new(),
    );
    let collected = server.follow(&resources::policies(&server.client), 1);
    let Some(Change::Policies(Delta::Replace(policies))) = &collected.changes[0] else {
        panic!("no list")
    };
    let [bad, good] = &policies[..] else {
        panic!("{policies:?}")
    };
    assert_eq!((bad.faults.len(), good.faults.len()), (1, 0));
    assert_eq!(bad.pod_selector, Selector::default());
    assert!(
        bad.rules
            .iter()
            .all(|(_, rules)| rules.as_ref().is_some_and(Vec::is_empty))
    );
    assert!(collected.unreadable[0][0].starts_with("shop/bad: spec."));
}
