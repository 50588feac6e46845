//! What policies mean once they are ACLs, including all that Azure NPM refuses on Windows.

use fairlead_testkit::hns::{AZURE_NETWORK, Policy, presets};
use serde_json::{Value, json};

use super::fixture::Fixture;
use super::invariants::{ours, priority};
use super::objects::*;

super::on_manifests!(
    an_ip_block_becomes_one_allow_with_a_literal_cidr,
    except_narrows_only_its_own_block,
    only_the_pods_own_node_passes_a_default_deny,
    an_empty_selection_allows_nobody,
    a_port_range_is_one_entry,
    negative_selectors_choose_the_right_pods,
    named_ports_resolve_on_the_destination,
    ipv6_and_sctp_are_enforced,
    five_hundred_cidr_policies_give_one_allow,
    a_list_too_long_for_one_rule_is_split,
    flags_name_the_node_and_open_the_way_to_it,
);

pub fn an_ip_block_becomes_one_allow_with_a_literal_cidr(mut fixture: Fixture) {
    fixture.apply([namespace("production", json!({}))]);
    let web = fixture.run_pod("production/web", &[WEB]);
    let unselected = fixture.run_pod("production/db", &[DB]);
    let rules = json!([{"from": [cidr("192.168.0.0/16")], "ports": [{"protocol": "TCP", "port": 80}]}]);
    fixture.apply([ingress("production/allow-cidr", "web", rules)]);
    fixture.start();

    fixture.agent().wait_ready();
    web.assert(&[
        "allow in 192.168.3.4 80/tcp",
        "block in 192.168.3.4 81/tcp",
        "block in 192.168.3.4 80/udp",
        "block in 192.169.0.0 80/tcp",
        "allow out 192.0.2.1 443/tcp",
        NODE_IS_ALLOWED,
    ]);
    let mut acls = ours(&web.policies());
    acls.sort_by_key(priority);
    let fields = [
        "Action",
        "Direction",
        "Protocols",
        "RemoteAddresses",
        "LocalPorts",
        "LocalAddresses",
    ];
    let acls: Vec<_> = acls
        .iter()
        .map(|acl| fields.map(|key| acl.text(key).trim_end_matches("/32")))
        .collect();
    assert_eq!(
        acls,
        [
            ["Allow", "In", "", NODE_IP, "", ""],
            ["Allow", "In", "6", "192.168.0.0/16", "80", ""],
            ["Block", "In", "", "", "", ""]
        ]
    );
    assert_eq!((web.writes().len(), unselected.writes().len()), (1, 0));
    assert_eq!(fixture.hns.network(AZURE_NETWORK).policies, []);
    fixture.wait_for_metric("fairlead_policies", 1);
    fixture.wait_for_metric("fairlead_pods_isolated", 1);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
}

pub fn except_narrows_only_its_own_block(mut fixture: Fixture) {
    let both_ways = |name: &str, peer: Value| {
        [
            ingress(&format!("{name}-in"), "web", json!([{"from": [peer]}])),
            egress(&format!("{name}-out"), "web", json!([{"to": [peer]}])),
        ]
    };
    let expect = |verdicts: &[(&str, &str)]| -> Vec<_> {
        let lines = |&(verdict, peer)| ["in", "out"].map(|way| format!("{verdict} {way} {peer} 80/tcp"));
        verdicts.iter().flat_map(lines).collect()
    };
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply(both_ways(
        "a",
        json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}),
    ));
    fixture.start();
    let edges = [
        ("allow", "10.0.255.255"),
        ("block", "10.1.0.0"),
        ("block", "10.1.255.255"),
        ("allow", "10.2.0.0"),
    ];
    web.wait_for(&expect(&[
        ("allow", "10.2.0.1"),
        ("block", "10.1.2.3"),
        ("block", "11.0.0.0"),
    ]));
    let mark = web.wait_for(&expect(&edges));

    fixture.apply(both_ways("b", cidr("10.1.2.0/24")));
    web.wait_for(&expect(&[("allow", "10.1.2.3"), ("block", "10.1.3.3")]));
    web.assert_ever_since(mark, &expect(&edges));
}

pub fn only_the_pods_own_node_passes_a_default_deny(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB, "2001:db8:1::6"]);
    fixture.apply([
        node("n1", &[NODE_IP, "198.18.0.9", "2001:db8::1"]),
        node("n2", &["198.18.0.2", "2001:db8::2"]),
        deny_all(),
    ]);
    fixture.start();
    let others = [
        "block in 198.18.0.2 80/tcp",
        "block in 2001:db8::2 80/tcp",
        "block out 198.18.0.1 80/tcp",
    ];
    let mark = web.wait_for(&[
        NODE_IS_ALLOWED,
        "allow in 198.18.0.9 icmp",
        "allow in 2001:db8::1 53/udp",
        others[0],
    ]);
    assert_eq!(allows(&web.policies()).len(), 2, "one rule for each family");

    fixture.apply([node("n1", &["198.18.0.5", "2001:db8::5"])]);
    web.wait_for(&[
        "allow in 198.18.0.5 80/tcp",
        "allow in 2001:db8::5 80/tcp",
        "block in 198.18.0.1 80/tcp",
        "block in 2001:db8::1 80/tcp",
    ]);
    assert_eq!(allows(&web.policies()).len(), 2);
    web.assert_ever_since(mark, &others);
}

pub fn an_empty_selection_allows_nobody(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let client = remote_pod("client", "client", &["198.18.2.7"]);
    let no_such_port = json!([{"port": "absent"}]);
    fixture.apply([
        allow("no-such-pod", "web", pods("nobody"), 80),
        allow(
            "no-such-namespace",
            "web",
            json!({"namespaceSelector": {"matchLabels": {"a": "b"}}}),
            80,
        ),
        allow("last-peer", "web", pods("client"), 81),
        ingress("no-such-port", "web", json!([{"ports": no_such_port}])),
        egress(
            "no-such-port-out",
            "web",
            json!([{"ports": no_such_port}, {"to": [pods("nobody")]}]),
        ),
        client.clone(),
    ]);
    fixture.start();
    web.wait_for(&[
        "allow in 198.18.2.7 81/tcp",
        "block in 198.18.2.7 80/tcp",
        "block out 198.18.2.7 80/tcp",
    ]);

    fixture.delete(&client);
    web.wait_for(&[
        NODE_IS_ALLOWED,
        "block in 198.18.2.7 81/tcp",
        "block in 192.0.2.1 81/tcp",
    ]);
    assert_eq!(allows(&web.policies()).len(), 1, "only the node's Allow is left");
    for write in web.writes() {
        let mut request: Value = serde_json::from_str(&write.call.input).unwrap();
        let sent: Vec<Policy> = serde_json::from_value(request["Settings"]["Policies"].take()).unwrap();
        for acl in allows(&sent) {
            let is_for_node = acl.text("RemoteAddresses").trim_end_matches("/32") == NODE_IP;
            let is_narrow = !acl.text("RemoteAddresses").is_empty() && acl.text("LocalPorts") == "81";
            assert!(is_for_node || is_narrow, "{acl:?}");
        }
    }
}

pub fn a_port_range_is_one_entry(mut fixture: Fixture) {
    let cases = [("web", WEB, 11000, 11999), ("db", DB, 1024, 65535)].map(|(app, address, first, last)| {
        fixture.apply([egress(
            app,
            app,
            json!([{"ports": [{"port": first, "endPort": last}]}]),
        )]);
        (fixture.run_pod(app, &[address]), first, last)
    });
    fixture.start();
    for (nic, first, last) in cases {
        let ports = [
            ("block", first - 1),
            ("allow", first),
            ("allow", last),
            ("block", last + 1),
        ];
        let ports = ports.iter().filter(|(_, port)| *port <= 65535);
        nic.wait_for(
            &ports
                .map(|(verdict, port)| format!("{verdict} out 192.0.2.1 {port}/tcp"))
                .collect::<Vec<_>>(),
        );
        nic.assert(&[
            format!("block out 192.0.2.1 {first}/udp"),
            "allow in 192.0.2.1 22/tcp".into(),
        ]);
        let ranges: Vec<_> = allows(&nic.policies())
            .iter()
            .map(|acl| acl.text("RemotePorts").to_owned())
            .collect();
        assert_eq!(ranges, [format!("{first}-{last}")]);
    }
}

pub fn negative_selectors_choose_the_right_pods(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let not_in = |key, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": "NotIn", "values": values}]});
    let teamless = json!({"matchExpressions": [{"key": "team", "operator": "DoesNotExist"}]});
    let neither_team = json!({"namespaceSelector": not_in("team", &["red", "blue"])});
    fixture.apply(["red", "blue", "green"].map(|team| namespace(team, json!({"team": team}))));
    fixture.apply([
        remote_pod("red/a", "a", &["198.18.2.1"]),
        remote_pod("blue/a", "a", &["198.18.2.2"]),
        remote_pod("green/a", "a", &["198.18.2.3"]),
        remote_pod("a", "a", &["198.18.2.4"]),
        remote_pod("b", "b", &["198.18.2.5"]),
        allow("namespace-not-in", "web", neither_team.clone(), 80),
        allow(
            "pod-not-in",
            "web",
            json!({"podSelector": not_in("app", &["a"])}),
            81,
        ),
        allow(
            "both",
            "web",
            json!({"namespaceSelector": teamless, "podSelector": teamless}),
            82,
        ),
        egress("out", "web", json!([{"to": [neither_team]}])),
    ]);
    fixture.start();
    web.wait_for(&[
        "block in 198.18.2.1 80/tcp",
        "block in 198.18.2.2 80/tcp",
        "allow in 198.18.2.3 80/tcp",
        "allow in 198.18.2.4 80/tcp",
        "block in 192.0.2.1 80/tcp",
        "block in 198.18.2.4 81/tcp",
        "allow in 198.18.2.5 81/tcp",
        "block in 198.18.2.3 82/tcp",
        "allow in 198.18.2.4 82/tcp",
        "block out 198.18.2.1 80/tcp",
        "allow out 198.18.2.3 80/tcp",
        "block out 192.0.2.1 80/tcp",
    ]);

    fixture.apply([namespace("green", json!({"team": "red"}))]);
    web.wait_for(&[
        "block in 198.18.2.3 80/tcp",
        "block out 198.18.2.3 80/tcp",
        "allow in 198.18.2.4 80/tcp",
    ]);
}

pub fn named_ports_resolve_on_the_destination(mut fixture: Fixture) {
    let serving = |mut pod: Value, port: u16| {
        pod["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": port}]);
        pod
    };
    let web = fixture.hns.attach(&[WEB], presets::aks());
    let rules = json!([{"ports": [{"port": "http"}]}]);
    fixture.apply([
        serving(pod("web", &[WEB]), 8080),
        serving(remote_pod("old", "api", &["198.18.2.1"]), 8001),
        serving(remote_pod("new", "api", &["198.18.2.2"]), 8002),
        ingress("in", "web", rules.clone()),
        egress("out", "web", rules),
    ]);
    fixture.start();
    web.wait_for(&[
        "allow in 192.0.2.1 8080/tcp",
        "block in 192.0.2.1 8080/udp",
        "block in 198.18.2.1 8001/tcp",
        "allow out 198.18.2.1 8001/tcp",
        "block out 198.18.2.1 8002/tcp",
        "allow out 198.18.2.2 8002/tcp",
        "block out 192.0.2.1 8001/tcp",
    ]);
}

pub fn ipv6_and_sctp_are_enforced(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB, "2001:db8:1::6"]);
    let with_except = json!({"ipBlock": {"cidr": "2001:db8:a::/48", "except": ["2001:db8:a:1::/64"]}});
    let sctp = json!([{"protocol": "SCTP", "port": 3868}]);
    fixture.apply([
        remote_pod("client", "client", &["198.18.2.7", "2001:db8:2::7"]),
        ingress(
            "sctp",
            "web",
            json!([{"from": [with_except, cidr("192.0.2.0/24")], "ports": sctp}]),
        ),
        allow("dual-stack-peer", "web", pods("client"), 80),
        allow("all-ipv4", "web", cidr("0.0.0.0/0"), 84),
        allow("all-ipv6", "web", cidr("::/0"), 86),
    ]);
    fixture.start();
    web.wait_for(&[
        "allow in 2001:db8:a::1 3868/sctp",
        "allow in 192.0.2.1 3868/sctp",
        "block in 2001:db8:a:1::1 3868/sctp",
        "block in 192.0.2.1 3868/tcp",
        "block in 192.0.2.1 3869/sctp",
        "allow in 198.18.2.7 80/tcp",
        "allow in 2001:db8:2::7 80/tcp",
        "block in 2001:db8:2::8 80/tcp",
        "allow in 192.0.2.1 84/tcp",
        "block in 2001:db8::9 84/tcp",
        "allow in 2001:db8::9 86/tcp",
        "block in 192.0.2.1 86/tcp",
    ]);
}

fn five_hundred_cidr_policies_give_one_allow(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply((0..500).map(|n| allow(&format!("p{n}"), "web", lone_peer(n), 80)));
    fixture.start();
    let ends = [0, 499].map(|n| format!("allow in {} 80/tcp", lone_address(n)));
    web.wait_for(&[&ends[0], &ends[1], "block in 198.19.0.1 80/tcp"]);

    let mut allows = allows(&web.policies());
    allows.retain(|acl| acl.text("LocalPorts") == "80");
    assert_eq!(
        allows
            .iter()
            .map(|acl| acl.list("RemoteAddresses").count())
            .collect::<Vec<_>>(),
        [500]
    );
    assert_eq!((ours(&web.policies()).len(), web.writes().len()), (3, 1));
}

fn a_list_too_long_for_one_rule_is_split(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let peers: Vec<_> = (0..4100).map(lone_peer).collect();
    let ports: Vec<_> = (0..4100).map(|n| json!({"port": 2000 + 2 * n})).collect();
    fixture.apply([ingress("wide", "web", json!([{"from": peers, "ports": ports}]))]);
    fixture.start();
    web.wait_for(&[
        "allow in 198.19.0.0 2000/tcp",
        "block in 198.19.0.1 2000/tcp",
        "block in 198.19.0.0 2001/tcp",
    ]);
    for (peer, port) in [
        (0, 10198),
        (3999, 10000),
        (4000, 9998),
        (4099, 2000),
        (4099, 10198),
    ] {
        web.assert(&[format!("allow in {} {port}/tcp", lone_address(peer))]);
    }
    assert_eq!(web.writes().len(), 1);
}

fn flags_name_the_node_and_open_the_way_to_it(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.delete(&node("n1", &[]));
    fixture.apply([deny_all()]);
    fixture.flag("--node-ip", "198.18.0.7");
    fixture.flag("--allow-to-node", "53/udp");
    fixture.start();
    web.wait_for(&[
        "allow in 198.18.0.7 80/tcp",
        "block in 198.18.0.1 80/tcp",
        "allow out 198.18.0.7 53/udp",
        "block out 198.18.0.7 53/tcp",
        "block out 198.18.0.8 53/udp",
    ]);
}

fn allows(policies: &[Policy]) -> Vec<Policy> {
    ours(policies)
        .into_iter()
        .filter(|acl| acl.text("Action") == "Allow")
        .collect()
}
