use fairlead_model::labels::{Requirement, Selector};
use serde_json::json;

use super::*;

const ACTIONS: [&str; 3] = ["Accept", "Deny", "Pass"];

fn object(egress: impl Into<Value>) -> Value {
    json!({"metadata": {"name": "guard"}, "spec": {
        "tier": "Baseline", "priority": 7, "subject": {"namespaces": {}}, "egress": egress.into(),
    }})
}

/// One rule for each action, with these other fields.
fn with_each_action(fields: &Value) -> Value {
    object(ACTIONS.map(|action| {
        let mut rule = fields.clone();
        rule["action"] = action.into();
        rule
    }))
}

fn tcp(port: Value) -> Value {
    json!({"tcp": {"destinationPort": port}})
}

fn red() -> Selector {
    Selector::from_iter([Requirement::equals("team", "red")])
}

fn red_and_unreadable() -> Value {
    json!({"matchLabels": {"team": "red"}, "matchExpressions": [{"key": "a", "operator": "Near"}]})
}

fn actions(policy: &ClusterNetworkPolicy) -> Vec<(usize, Action)> {
    Vec::from_iter(policy.rules.egress.iter().map(|rule| (rule.index, rule.action)))
}

fn fields(errors: &[FieldError]) -> Vec<&str> {
    errors.iter().map(|error| &*error.field).collect()
}

#[test]
fn reads_every_field() {
    let labels = json!({"matchLabels": {"team": "red"}});
    let policy = decode(&object([json!({
        "name": "out", "action": "Accept",
        "to": [
            {"namespaces": labels}, {"pods": {"podSelector": labels}}, {"nodes": labels},
            {"networks": ["192.0.2.7/24"]}, {"domainNames": ["*.Example.com."]},
        ],
        "protocols": [
            tcp(json!({"number": 443})), {"destinationNamedPort": ""}, {"destinationNamedPort": "web"},
            {"sctp": {"destinationPort": {"range": {"start": 8, "end": 9}}}},
        ],
    })]))
    .unwrap();
    assert_eq!(policy.faults, []);
    assert_eq!(policy.order(), (ClusterTier::Baseline, Some(7), "guard"));
    assert!(policy.name.is_cluster_scoped() && policy.rules.ingress.is_empty());
    let pods = |namespaces, pods| ClusterPeer::Pods(PodQuery { namespaces, pods });
    let expected = ClusterRule {
        index: 0,
        name: Some("out".into()),
        action: Action::Accept,
        peers: Some(vec![
            pods(red(), Selector::default()),
            pods(Selector::default(), red()),
            ClusterPeer::Nodes(red()),
            ClusterPeer::Networks("192.0.2.0/24".parse::<ipnet::IpNet>().into_iter().collect()),
            ClusterPeer::Domains(vec!["*.example.com".parse().unwrap()]),
        ]),
        ports: "443,8-9/sctp".parse().unwrap(),
        named_ports: vec!["web".into()],
    };
    assert_eq!(policy.rules.egress, [expected]);
}

#[test]
fn an_unknown_peer_or_protocol_voids_an_accept_and_makes_a_deny_or_pass_deny_all() {
    let everyone = json!({"namespaces": {}});
    let intact = decode(&with_each_action(&json!({"to": [everyone]}))).unwrap();
    assert_eq!(
        actions(&intact),
        [(0, Action::Accept), (1, Action::Deny), (2, Action::Pass)]
    );
    assert!(
        intact
            .all_rules()
            .all(|(_, rule)| rule.ports == Ports::Any && rule.peers.is_some())
    );

    let with_peer = |peer: Value| json!({"to": [everyone, peer]});
    let with_protocol =
        |entry: Value| json!({"to": [everyone], "protocols": [tcp(json!({"number": 1})), entry]});
    for (rule, field) in [
        (with_peer(json!({})), "to[1]"),
        (with_peer(json!({"services": {}})), "to[1].services"),
        (with_peer(json!({"namespaces": {}, "nodes": {}})), "to[1]"),
        (with_peer(json!({"networks": ["192.0.2.1"]})), "to[1].networks[0]"),
        (with_peer(json!({"networks": []})), "to[1].networks"),
        (
            with_peer(json!({"domainNames": ["*.com"]})),
            "to[1].domainNames[0]",
        ),
        (json!({}), "to"),
        (json!({"to": [everyone], "protocols": []}), "protocols"),
        (
            json!({"to": [everyone], "ports": [{"portNumber": {"port": 80}}]}),
            "ports",
        ),
        (with_protocol(json!({})), "protocols[1]"),
        (with_protocol(json!({"icmp": {}})), "protocols[1].icmp"),
        (with_protocol(json!({"tcp": {}})), "protocols[1].tcp"),
        (
            with_protocol(tcp(json!({"number": 0}))),
            "protocols[1].tcp.destinationPort.number",
        ),
        (
            with_protocol(tcp(json!({"range": {"start": 9, "end": 9}}))),
            "protocols[1].tcp.destinationPort.range",
        ),
    ] {
        let policy = decode(&with_each_action(&rule)).unwrap();
        assert_eq!(
            policy.rules.egress,
            [deny_all(1, None), deny_all(2, None)],
            "{rule}"
        );
        assert_eq!(policy.faults.len(), 3, "{rule}");
        assert_eq!(policy.faults[0].field, format!("spec.egress[0].{field}"));
    }
}

#[test]
fn domain_names_outside_an_accept_and_addresses_in_ingress_are_unknown_peers() {
    let policy = decode(&with_each_action(&json!({"to": [{"domainNames": ["a.test"]}]}))).unwrap();
    assert!(policy.has_domain_names());
    assert_eq!(policy.rules.egress[1..], [deny_all(1, None), deny_all(2, None)]);

    let mut object = object(Value::Null);
    object["spec"]["ingress"] = json!([{"action": "Pass", "from": [{"networks": ["192.0.2.0/24"]}]}]);
    assert_eq!(decode(&object).unwrap().rules.ingress, [deny_all(0, None)]);
}

#[test]
fn an_unreadable_action_or_list_of_rules_denies_all() {
    let rule = json!({"action": "Allow", "to": [{"namespaces": {}}]});
    for egress in [json!([rule]), json!([{}]), json!(["Deny"]), json!("Deny")] {
        let policy = decode(&object(egress)).unwrap();
        assert_eq!(policy.rules.egress, [deny_all(0, None)]);
        assert_eq!(policy.faults.len(), 1);
    }
}

#[test]
fn an_unreadable_term_of_a_peer_is_false_for_accept_and_true_for_a_rule_that_then_denies() {
    let v1alpha1 = json!({"matchLabels": {"team": "red"}, "namespaceSelector": {}});
    let no_values =
        json!({"matchLabels": {"team": "red"}, "matchExpressions": [{"key": "a", "operator": "In"}]});
    for selector in [red_and_unreadable(), v1alpha1, no_values] {
        let rule = json!({"to": [{"namespaces": selector}, {"nodes": {}}]});
        let policy = decode(&with_each_action(&rule)).unwrap();
        assert_eq!(
            actions(&policy),
            [(0, Action::Accept), (1, Action::Deny), (2, Action::Deny)]
        );
        let nodes = ClusterPeer::Nodes(Selector::default());
        let widened = ClusterPeer::Pods(PodQuery {
            namespaces: red(),
            pods: Selector::default(),
        });
        let peers = Vec::from_iter(
            policy
                .all_rules()
                .map(|(_, rule)| Vec::from_iter(rule.listed_peers())),
        );
        assert_eq!(
            peers,
            [vec![&nodes], vec![&widened, &nodes], vec![&widened, &nodes]]
        );
        assert_eq!(policy.faults.len(), 3);
    }
}

#[test]
fn a_policy_with_an_unreadable_subject_tier_or_priority_stays_and_only_denies() {
    let as_written = (ClusterTier::Baseline, Some(7), "guard");
    let first = (ClusterTier::Admin, None, "guard");
    let everywhere = Selector::default;
    for (key, value, namespaces, order) in [
        (
            "subject",
            json!({"namespaces": red_and_unreadable()}),
            red(),
            as_written,
        ),
        ("subject", json!({}), everywhere(), as_written),
        ("subject", json!({"nodes": {}}), everywhere(), as_written),
        ("subject", json!({"pods": {}}), everywhere(), as_written),
        ("tier", json!("Platform"), everywhere(), first),
        ("priority", json!(1001), everywhere(), first),
        ("priority", Value::Null, everywhere(), first),
    ] {
        let mut object = with_each_action(&json!({"to": [{"namespaces": {}}]}));
        object["spec"][key] = value;
        let policy = decode(&object).unwrap();
        assert_eq!(
            actions(&policy),
            [(1, Action::Deny), (2, Action::Deny)],
            "{object}"
        );
        assert_eq!((&policy.subject.namespaces, policy.order()), (&namespaces, order));
        assert_eq!(policy.faults.len(), 1, "{object}");
    }
    assert!(first < (ClusterTier::Admin, Some(0), "a"));
}

#[test]
fn what_only_the_api_server_refuses_is_reported_and_read_as_written() {
    let to = |peer: Value| json!({"action": "Accept", "to": [peer]});
    let networks = |cidrs: &[&str]| to(json!({"networks": cidrs}));
    let named = |peer: Value| json!({"action": "Accept", "to": [peer], "protocols": [{"destinationNamedPort": "web"}]});
    let with_name = |length| json!({"action": "Deny", "name": "é".repeat(length), "to": [{"nodes": {}}]});
    let cidr = json!({"networks": ["192.0.2.0/24"]});
    for (rules, expected) in [
        (vec![with_name(100); 25], vec![]),
        (vec![with_name(1); 26], vec!["spec.egress"]),
        (vec![with_name(101)], vec!["spec.egress[0].name"]),
        (
            vec![networks(&["192.0.2.7/24", "2001:DB8:0::/32", "0.0.0.0/0"])],
            vec![],
        ),
        (
            vec![networks(&["::/0", "::/0"])],
            vec!["spec.egress[0].to[0].networks[1]"],
        ),
        (
            vec![networks(&["192.0.02.0/24"])],
            vec!["spec.egress[0].to[0].networks[0]"],
        ),
        (
            vec![networks(&["192.0.2.0/024"])],
            vec!["spec.egress[0].to[0].networks[0]"],
        ),
        (
            vec![networks(&["::ffff:192.0.2.0/120"])],
            vec!["spec.egress[0].to[0].networks[0]"],
        ),
        (vec![named(cidr.clone())], vec![]),
        (
            vec![named(cidr), with_name(1)],
            vec!["spec.egress[0].protocols[0]"],
        ),
        (
            vec![named(json!({"nodes": {}}))],
            vec!["spec.egress[0].protocols[0]"],
        ),
    ] {
        let count = rules.len();
        let object = object(rules);
        assert_eq!(fields(&rejections(&object)), expected, "{object}");
        let policy = decode(&object).unwrap();
        assert_eq!((policy.faults, policy.rules.egress.len()), (Vec::new(), count));
    }
}
