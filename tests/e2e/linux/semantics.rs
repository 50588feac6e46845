//! What a policy means, in the cases that other agents got wrong.

use fairlead_testkit::pods::{Host, Traffic, assert_answered, assert_dropped};
use fairlead_testkit::require;
use serde_json::{Value, json};

use super::fixture::{Fixture, on_port, tcp, udp};
use super::objects::*;

/// The last is in no `except`, the middle one in the first policy's, and the first in a second block too.
fn excepted_hosts(fixture: &Fixture) -> [Host; 3] {
    [2, 70, 200].map(|number| fixture.outside(number))
}

fn both_ways(name: &str, app: &str, peers: Value) -> [Value; 2] {
    [
        ingress(&format!("{name}-in"), app, json!([{"from": peers}])),
        egress(&format!("{name}-out"), app, json!([{"to": peers}])),
    ]
}

fn wide_blocks() -> Value {
    json!([
        except("203.0.113.0/24", &["203.0.113.0/25"]),
        except("2001:db8:e::/64", &["2001:db8:e::/120"])
    ])
}

fn probes_both_ways(pod: &Host, other: &Host) -> Vec<fairlead_testkit::pods::Probe> {
    [on_port(pod, other, 80), on_port(other, pod, 80)].concat()
}

#[test]
fn an_except_narrows_only_its_own_block_whichever_policy_came_first() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let db = fixture.pod(2);
    let [readmitted, excepted, _] = excepted_hosts(&fixture);
    let narrow = json!([cidr("203.0.113.0/28"), cidr("2001:db8:e::/124")]);
    fixture.stage([local("web", &web), local("db", &db)]);
    fixture.apply(
        [
            both_ways("a", "web", wide_blocks()),
            both_ways("b", "db", narrow.clone()),
        ]
        .concat(),
    );
    assert_dropped(&probes_both_ways(&web, &readmitted));

    fixture.apply([both_ways("c", "web", narrow), both_ways("d", "db", wide_blocks())].concat());
    for pod in [&web, &db] {
        assert_answered(&probes_both_ways(pod, &readmitted));
        assert_dropped(&probes_both_ways(pod, &excepted));
    }
}

#[test]
fn an_except_is_subtracted() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let [_, excepted, admitted] = excepted_hosts(&fixture);
    fixture.stage([local("web", &web)]);
    fixture.apply(both_ways("a", "web", wide_blocks()));
    assert_answered(&probes_both_ways(&web, &admitted));
    assert_dropped(&probes_both_ways(&web, &excepted));
}

#[test]
fn a_selector_that_matches_nothing_allows_nothing() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    fixture.stage([local("web", &web), remote("shop/client", &client)]);
    fixture.apply(both_ways(
        "a",
        "web",
        json!([{"namespaceSelector": {"matchLabels": {"team": "x"}}}]),
    ));
    assert_dropped(&[probes_both_ways(&web, &client), probes_both_ways(&web, &stranger)].concat());

    fixture.apply([namespace("shop", json!({"team": "x"}))]);
    assert_answered(&probes_both_ways(&web, &client));
    assert_dropped(&probes_both_ways(&web, &stranger));
}

#[test]
fn blocks_that_differ_in_host_bits_keep_both_their_ports() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.remote_at(&["203.0.113.1"]);
    fixture.apply([
        local("web", &web),
        allow("a", "web", cidr("203.0.113.0/24"), 80),
        allow("b", "web", cidr("203.0.113.161/24"), 443),
    ]);
    assert_answered(&[tcp(&client, &web, 80), tcp(&client, &web, 443)].concat());
    assert_dropped(&tcp(&client, &web, 81));
}

#[test]
fn any_prefix_of_length_zero_is_its_whole_family() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let v4 = fixture.remote_at(&["203.0.113.1"]);
    let v6 = fixture.remote_at(&["2001:db8:e::1"]);
    fixture.apply([
        local("web", &web),
        allow("a", "web", cidr("198.18.0.0/0"), 4),
        allow("b", "web", cidr("2001:db8::1/0"), 6),
    ]);
    assert_answered(&[tcp(&v4, &web, 4), tcp(&v6, &web, 6)].concat());
    assert_dropped(&[tcp(&v4, &web, 6), tcp(&v6, &web, 4)].concat());
}

#[test]
fn a_policy_that_cannot_be_read_isolates_and_holds_up_no_other() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let db = fixture.pod(2);
    fixture.stage([local("web", &web), local("db", &db)]);
    fixture.apply([
        allow("bad", "web", cidr("198.18.0.0/33"), 80),
        allow("good", "db", pods("web"), 80),
    ]);
    assert_dropped(&[tcp(&db, &web, 80), tcp(&web, &db, 81)].concat());
    assert_answered(&[tcp(&fixture.node, &web, 80), tcp(&web, &db, 80)].concat());
}

fn container(name: &str, port: u16) -> Value {
    json!({"name": "main", "image": "none", "ports": [{"name": name, "containerPort": port}]})
}

#[test]
fn an_egress_named_port_is_resolved_on_each_pod_of_any_namespace() {
    let mut fixture = require!(Fixture::routed());
    let client = fixture.pod(1);
    let near = fixture.pod(2);
    let far = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    fixture.apply([
        local("client", &client),
        with(local("near", &near), "spec/containers", [container("http", 80)]),
        with(
            remote("shop/far", &far),
            "spec/containers",
            [container("http", 8080)],
        ),
        egress("http", "client", json!([{"ports": [{"port": "http"}]}])),
    ]);
    assert_answered(&[tcp(&client, &near, 80), tcp(&client, &far, 8080)].concat());
    assert_dropped(
        &[
            tcp(&client, &near, 8080),
            tcp(&client, &far, 80),
            udp(&client, &near, 80),
        ]
        .concat(),
    );
    assert_dropped(&tcp(&client, &stranger, 80));
}

#[test]
fn a_sidecars_port_has_its_name_and_a_plain_init_containers_does_not() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.outside(1);
    let sidecar = with(container("proxy", 15001), "restartPolicy", "Always");
    fixture.apply([
        with(
            local("web", &web),
            "spec/initContainers",
            [sidecar, container("setup", 15002)],
        ),
        ingress(
            "named",
            "web",
            json!([{"ports": [{"port": "proxy"}, {"port": "setup"}]}]),
        ),
    ]);
    assert_answered(&tcp(&client, &web, 15001));
    assert_dropped(&tcp(&client, &web, 15002));
}

#[test]
fn end_port_is_inclusive() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.outside(1);
    let ports = ["TCP", "UDP", "SCTP"].map(|name| json!({"protocol": name, "port": 250, "endPort": 1030}));
    fixture.apply([
        local("web", &web),
        ingress("range", "web", json!([{"ports": ports}])),
    ]);
    assert_answered(
        &[250, 256, 1023, 1030]
            .map(|port| on_port(&client, &web, port))
            .concat(),
    );
    assert_dropped(
        &[249, 1031, 64000]
            .map(|port| on_port(&client, &web, port))
            .concat(),
    );
}

#[test]
fn an_empty_port_entry_is_all_of_tcp() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.outside(1);
    fixture.apply([
        local("web", &web),
        ingress("tcp", "web", json!([{"ports": [{}, {"port": 80}]}])),
    ]);
    assert_answered(&[1, 80, 81, 65535].map(|port| tcp(&client, &web, port)).concat());
    let others = [Traffic::Udp(80), Traffic::Sctp(80), Traffic::Ping];
    assert_dropped(&others.map(|traffic| client.probes(&web, traffic)).concat());
}

fn team_is_not(values: &[&str]) -> Value {
    let expression = json!({"key": "team", "operator": "NotIn", "values": values});
    json!([{"namespaceSelector": {"matchExpressions": [expression]}}])
}

#[test]
fn not_in_means_neither_value() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let clients = [("a", 1), ("b", 2), ("c", 3)].map(|(team, number)| {
        let client = fixture.remote_pod(number);
        fixture.stage([
            namespace(team, json!({"team": team})),
            remote(&format!("{team}/client"), &client),
        ]);
        client
    });
    fixture.stage([local("web", &web)]);
    fixture.apply(both_ways("a", "web", team_is_not(&["a", "b"])));
    let [a, b, c] = clients.map(|client| probes_both_ways(&web, &client));
    assert_dropped(&[a, b].concat());
    assert_answered(&c);
}

#[test]
fn not_in_matches_a_missing_label_but_only_on_pods() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let unlabelled = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    fixture.stage([local("web", &web), remote("shop/client", &unlabelled)]);
    fixture.apply(both_ways("a", "web", team_is_not(&["a"])));
    assert_answered(&probes_both_ways(&web, &unlabelled));
    assert_dropped(
        &[
            probes_both_ways(&web, &stranger),
            on_port(&web, &fixture.node, 80),
        ]
        .concat(),
    );
}

#[test]
fn rules_of_a_direction_that_is_not_listed_have_no_effect() {
    let mut fixture = require!(Fixture::routed());
    let ([out_only, in_only, defaulted], other) =
        ([1, 2, 3].map(|number| fixture.pod(number)), fixture.outside(1));
    let http = json!([{"ports": [{"port": 80}]}]);
    fixture.apply([
        local("out", &out_only),
        local("in", &in_only),
        local("default", &defaulted),
        with(egress("out", "out", http.clone()), "spec/ingress", http.clone()),
        with(ingress("in", "in", http.clone()), "spec/egress", http.clone()),
        with(
            egress("default", "default", http),
            "spec/policyTypes",
            Value::Null,
        ),
    ]);
    assert_answered(&[tcp(&other, &out_only, 81), tcp(&in_only, &other, 81)].concat());
    assert_dropped(&[tcp(&out_only, &other, 81), tcp(&other, &in_only, 81)].concat());
    assert_answered(&tcp(&defaulted, &other, 80));
    assert_dropped(&[tcp(&defaulted, &other, 81), tcp(&other, &defaulted, 80)].concat());
}

#[test]
fn a_host_network_pod_is_neither_subject_nor_peer() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let peer = fixture.remote_pod(1);
    let other_node = fixture.outside(1);
    let on_host = |pod| with(pod, "spec/hostNetwork", true);
    fixture.stage([
        on_host(local("proxy", &fixture.node)),
        on_host(remote("far-proxy", &other_node)),
    ]);
    fixture.stage([local("web", &web), remote("peer", &peer), deny_all()]);
    fixture.apply(both_ways("a", "web", json!([{"podSelector": {}}])));
    assert_answered(&probes_both_ways(&fixture.node, &other_node));
    assert_answered(&probes_both_ways(&web, &peer));
    assert_dropped(
        &[
            probes_both_ways(&web, &other_node),
            on_port(&web, &fixture.node, 80),
        ]
        .concat(),
    );
}
