//! Decoding and reading, from text to model.

use std::fs;

use fairlead_k8s::decode;
use fairlead_model::labels::Selector;
use fairlead_model::network::SubnetState;
use fairlead_model::pod::{Lifecycle, SWIFT_V2_LABEL};
use fairlead_model::policy::{NetworkPolicy, Peer, PodQuery};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{Change, Delta};
use serde_json::{Value, json};

use crate::{LoadError, Reader, Snapshot, load};

const DENY: &str =
    "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata:\n  name: deny\nspec: {}\n";

fn policy(spec: &str) -> NetworkPolicy {
    let spec: Value = serde_saphyr::from_str(spec).unwrap();
    decode::policy::decode(&json!({"metadata": {"name": "p", "namespace": "shop"}, "spec": spec})).unwrap()
}

fn read(text: &str) -> Result<Snapshot, LoadError> {
    let mut reader = Reader::default();
    reader.read_text("f.yaml", text);
    reader.finish()
}

#[test]
fn policy_types_default_as_in_the_api_server() {
    for (spec, ingress, egress) in [
        ("{}", Some(0), None),
        ("{egress: [], policyTypes: []}", Some(0), None),
        ("{egress: [{}]}", Some(0), Some(1)),
        ("{ingress: [{}], policyTypes: [Egress]}", None, Some(0)),
        (
            "{ingress: null, egress: [{}], policyTypes: [Ingress]}",
            Some(0),
            None,
        ),
    ] {
        let rules = policy(spec).rules;
        assert_eq!(
            (rules.ingress.map(|r| r.len()), rules.egress.map(|r| r.len())),
            (ingress, egress),
            "{spec}"
        );
    }
}

#[test]
fn empty_null_and_absent_differ_only_inside_a_peer() {
    let rules = policy(
        "ingress: [{from: [], ports: null},
                   {from: [{podSelector: {}, namespaceSelector: null}, {namespaceSelector: {}}], ports: [{}, {port: 80}]}]",
    );
    let [anyone, pods] = &rules.rules.ingress.unwrap()[..] else {
        panic!("two rules expected")
    };
    assert_eq!((&anyone.peers, &anyone.ports), (&None, &Ports::Any));
    let queries = [
        PodQuery::in_namespace("shop", Selector::default()),
        PodQuery::default(),
    ];
    assert_eq!(pods.peers, Some(queries.map(Peer::Pods).into()));
    assert_eq!(pods.ports, Ports::one(Protocol::Tcp, 1..=65535));
}

#[test]
fn a_faulty_entry_is_named_and_allows_nothing() {
    let ports = [
        ("{protocol: tcp}", ".protocol: \"tcp\" is not"),
        ("{port: 0}", ".port: 0 is not a port"),
        ("{port: 65536}", ".port: 65536 is not a port"),
        (
            "{port: '80'}",
            ".port: \"80\" is not a port name; write the number without quotes",
        ),
        ("{port: a--b}", ".port: \"a--b\" is not a port name"),
        (
            "{port: sixteen-letters-x}",
            ".port: \"sixteen-letters-x\" is not a port name",
        ),
        ("{port: 80, endPort: 79}", ".endPort: 79 is below port 80"),
        ("{endPort: 79}", ".endPort: needs a port"),
        (
            "{port: http, endPort: 90}",
            ".endPort: cannot follow a named port",
        ),
        ("80", ": must be a mapping, not 80"),
    ];
    for (entry, cause) in ports {
        let policy = policy(&format!("ingress: [{{ports: [{entry}]}}]"));
        assert!(
            policy.faults[0]
                .to_string()
                .starts_with(&format!("spec.ingress[0].ports[0]{cause}")),
            "{policy:?}"
        );
        assert!(
            policy
                .rules
                .ingress
                .unwrap()
                .iter()
                .all(|rule| rule.ports.is_empty() && rule.named_ports.is_empty())
        );
    }
    let peers = [
        ("{}", ": needs a podSelector"),
        (
            "{ipBlock: {cidr: '::/0'}, podSelector: {}}",
            ": may not have both",
        ),
        ("{ipBlock: {}}", ".ipBlock.cidr: is missing"),
        (
            "{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/24]}}",
            ".ipBlock.except[0]: 192.0.2.0/24 must lie inside",
        ),
        (
            "{ipBlock: {cidr: 0.0.0.0/0, except: ['::/1']}}",
            ".ipBlock.except[0]: ::/1 must lie inside",
        ),
        (
            "{podSelector: {matchLabels: {v: 1}}}",
            ".podSelector.matchLabels.v: must be a string, but reads as 1",
        ),
        (
            "{podSelector: {matchLabels: {v: a b}}}",
            ".podSelector.matchLabels.v: \"a b\" is not a valid label value",
        ),
        (
            "{podSelector: {matchLabels: {A/b: c}}}",
            ".podSelector.matchLabels.A/b: \"A/b\" is not a valid label key",
        ),
        (
            "{podSelector: {matchExpressions: [{key: k, operator: NotIn}]}}",
            ".podSelector.matchExpressions[0].values: ",
        ),
        (
            "{podSelector: {matchExpressions: [{key: k, operator: Gt}]}}",
            ".podSelector.matchExpressions[0].operator: ",
        ),
    ];
    for (entry, cause) in peers {
        let policy = policy(&format!("egress: [{{to: [{entry}]}}, {{}}]"));
        assert!(
            policy.faults[0]
                .to_string()
                .starts_with(&format!("spec.egress[0].to[0]{cause}")),
            "{policy:?}"
        );
        let peers: Vec<_> = policy
            .rules
            .egress
            .unwrap()
            .into_iter()
            .map(|rule| rule.peers)
            .collect();
        assert_eq!(peers, [Some(Vec::new()), None], "the sound rule must stay");
    }
}

#[test]
fn a_policy_whose_scope_cannot_be_read_isolates_all_that_it_might() {
    let unknown_pods = policy("{podSelector: {matchLabels: [app]}, ingress: [{}]}");
    assert_eq!(
        (unknown_pods.pod_selector, unknown_pods.rules.ingress),
        (Selector::default(), Some(Vec::new()))
    );
    for spec in ["{policyTypes: [ingress]}", "[]", "{egress: {}}"] {
        let policy = policy(spec);
        assert!(
            !policy.faults.is_empty() && policy.rules.iter().all(|(_, rules)| *rules == Some(Vec::new())),
            "{spec}"
        );
    }
}

#[test]
fn a_pod_has_both_families_and_its_sidecars_ports() {
    let snapshot = read(
        "{apiVersion: v1, kind: Pod, metadata: {name: p, deletionTimestamp: '2026-01-01T00:00:00Z'},
          spec: {containers: [{ports: [{name: http, containerPort: 80}, {containerPort: 81}]}],
                 initContainers: [{ports: [{name: setup, containerPort: 1}]},
                                  {restartPolicy: Always, ports: [{name: dns, containerPort: 53, protocol: UDP}]}]},
          status: {podIP: 198.18.0.1, podIPs: [{ip: 198.18.0.1}, {ip: '2001:db8::1'}]}}",
    );
    let Snapshot { pods, namespaces, .. } = snapshot.unwrap();
    let ports: Vec<_> = pods[0]
        .named_ports
        .iter()
        .map(|(name, port)| (&*name.name, name.protocol, *port))
        .collect();
    assert_eq!(ports, [("http", Protocol::Tcp, 80), ("dns", Protocol::Udp, 53)]);
    assert_eq!(
        (pods[0].addresses.len(), pods[0].lifecycle),
        (2, Lifecycle::Terminating)
    );
    assert_eq!(
        namespaces[0].labels.get("kubernetes.io/metadata.name"),
        Some("default")
    );
}

#[test]
fn a_node_has_all_its_pod_cidrs_or_none() {
    let node = |labels, spec| {
        decode::node::decode(&json!({"metadata": {"name": "n1", "labels": labels}, "spec": spec})).unwrap()
    };
    let v4 = "198.18.1.0/24";
    let v6 = "2001:db8::/64";
    for (spec, cidrs) in [
        (json!({"podCIDR": v4, "podCIDRs": [v4, v6]}), vec![v4, v6]),
        (json!({"podCIDR": v4}), vec![v4]),
        (json!({"podCIDRs": [v4, "2001:db8::"]}), vec![]),
        (json!(null), vec![]),
    ] {
        let node = node(json!({}), spec);
        assert_eq!(
            node.pod_cidrs.iter().map(ToString::to_string).collect::<Vec<_>>(),
            cidrs
        );
        assert!(!node.swift_v2);
    }
    assert!(node(json!({SWIFT_V2_LABEL: ""}), json!({})).swift_v2);
}

#[test]
fn manifests_give_subnet_states_even_if_there_are_none() {
    let text = "{apiVersion: acn.azure.com/v1alpha1, kind: ClusterSubnetState,
                 metadata: {name: pods, namespace: kube-system}, status: {exhausted: true}}";
    let has = |text, states| {
        read(text)
            .unwrap()
            .into_changes("n1")
            .contains(&Change::SubnetStates(Delta::Replace(states)))
    };
    assert!(has(
        text,
        vec![SubnetState {
            name: "pods".into(),
            exhausted: true
        }]
    ));
    assert!(has(DENY, vec![]));
    let error = read(&text.replace("true", "1")).unwrap_err().to_string();
    assert!(
        error.contains("status.exhausted: must be true or false"),
        "{error}"
    );
}

#[test]
fn what_could_hide_a_policy_is_an_error() {
    for (text, message) in [
        ("", "f.yaml: holds no objects"),
        ("# a header\n---\n", "f.yaml: holds no objects"),
        ("apiVersion: networking.k8s.io/v1\n", "f.yaml:1: kind: is missing"),
        ("{kind: List, Items: []}", "f.yaml:1: items: is missing"),
        (
            &DENY.replace("Policy", "Policies"),
            "kind: \"NetworkPolicies\" must be spelled NetworkPolicy",
        ),
        (
            &DENY.replace("name: deny", "{name: deny, namespace: Shop}"),
            "metadata.namespace: \"Shop\" is not",
        ),
        (
            &format!("```yaml\n{DENY}```\n"),
            "f.yaml:1: this line is a Markdown code fence",
        ),
        (
            "{\n  // ours\n  \"kind\": \"List\"\n}",
            "f.yaml:2: this line has a comment",
        ),
        (
            "{\"é\": \"//\",\r\n\"ingress\": [{ /* ours */ \"from\": []}]}",
            "f.yaml:2: this line has a comment",
        ),
        ("apiVers", "f.yaml:1: is not a Kubernetes object"),
        (
            &DENY.replace("NetworkPolicy", "Networkpolicy"),
            "kind: \"Networkpolicy\" must be spelled NetworkPolicy",
        ),
        (
            &DENY.replace("networking.", "network."),
            "NetworkPolicy default/deny: apiVersion: \"network.k8s.io/v1\"",
        ),
        (
            &DENY.replace("  name: deny", ""),
            "NetworkPolicy: metadata.name: is missing",
        ),
        (
            &DENY.replace("{}", "{podSelector: {matchLabels: {tier: null}}}"),
            "f.yaml:5: NetworkPolicy default/deny: spec.podSelector.matchLabels.tier: has no value",
        ),
        (
            "{apiVersion: kustomize.config.k8s.io/v1beta1, kind: Kustomization}",
            "give its directory",
        ),
        (
            "{apiVersion: v1, kind: Pod, metadata: {name: p}, status: {podIPs: [{ip: x}]}}",
            "status.podIPs[0].ip: \"x\"",
        ),
        (
            "{apiVersion: v1, kind: Pod, metadata: {name: p, labels: {v: 1}}}",
            "Pod default/p: metadata.labels.v: ",
        ),
    ] {
        let error = read(text).unwrap_err().to_string();
        assert!(error.contains(message), "{text:?}: {error}");
    }
}

#[test]
fn a_misspelt_field_gets_a_warning() {
    for (text, field) in [
        (
            DENY.replace("name: deny", "{name: deny, namspace: shop}"),
            "metadata.namspace",
        ),
        (
            DENY.replace("{}", "{ingress: [{form: []}]}"),
            "spec.ingress[0].form",
        ),
        (
            "{apiVersion: v1, kind: Pod, metadata: {name: p, label: {}}, spec: {x: 1}}".into(),
            "metadata.label",
        ),
    ] {
        let warnings = read(&text).unwrap().warnings;
        assert!(
            warnings.len() == 1 && warnings[0].message.starts_with(&format!("{field}: unknown")),
            "{warnings:?}"
        );
    }
}

#[test]
fn copied_uids_hide_no_pod_and_a_repeated_name_is_reported() {
    let pod = |name, app| {
        format!(
            "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, uid: u, labels: {{app: {app}}}}}}}\n"
        )
    };
    let snapshot = read(&[pod("a", "old"), pod("b", "db"), pod("a", "new")].concat()).unwrap();
    assert_ne!(snapshot.pods[0].uid, snapshot.pods[1].uid);
    assert_eq!(
        (snapshot.pods[0].labels.get("app"), snapshot.warnings.len()),
        (Some("new"), 1)
    );
}

#[test]
fn encodings_and_containers_give_the_plain_files_result() {
    let utf16 = |text: &str| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    let item = json!({"metadata": {"name": "deny"}, "spec": {}});
    let list = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [item]});
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("inner")).unwrap();
    fs::write(dir.path().join(".half-written.yaml"), "{").unwrap();
    fs::write(dir.path().join("README.md"), "{").unwrap();
    for bytes in [
        format!("\u{feff}{}", DENY.replace('\n', "\r\n")).into_bytes(),
        utf16(DENY),
        utf16(&list.to_string()),
        format!("---\n---\n{{kind: AllowList, items: [a]}}\n---\n{DENY}...\n").into_bytes(),
    ] {
        fs::write(dir.path().join("inner/policy.YML"), bytes).unwrap();
        assert_eq!(
            load(&[dir.path().into()]).unwrap().policies,
            read(DENY).unwrap().policies
        );
    }
    fs::write(dir.path().join("inner/policy.YML"), format!("{DENY}\0\0\0")).unwrap();
    assert!(
        load(&[dir.path().into()])
            .unwrap_err()
            .to_string()
            .contains("NUL")
    );
}

#[test]
fn a_json_list_gives_what_the_yaml_parser_makes_of_it_lines_included() {
    let pod = |name, ip| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "status": {"podIP": ip}});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"},
                        "spec": {"ingress": [{}, {"form": []}]}});
    let items = [
        pod("é", "198.18.0.1"),
        policy,
        pod("b", "198.18.0.2"),
        pod("c", "bad"),
        json!(7),
    ];
    let list = serde_json::to_string_pretty(&json!({"items": items, "kind": "List"})).unwrap();
    let bad_line = list.lines().position(|line| line.contains("bad")).unwrap() + 1;
    let error = read(&list).unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("f.yaml:{bad_line}: Pod default/c: status.podIP")),
        "{error}"
    );

    let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
    let deep = list.replace(r#""198.18.0.2""#, &deep);
    let key_on_its_own_line = list.replace(": ", ":\n");
    for text in [
        deep,
        key_on_its_own_line,
        list.replace('\n', "\r\n"),
        list.replace('\n', "\r"),
        list.replace('\n', ""),
        list,
    ] {
        // A document separator makes it YAML.
        let [json, yaml] = [text.clone(), text + "\n---\n"].map(|text| read(&text).unwrap_err());
        assert_eq!((json.diagnostics, json.partial), (yaml.diagnostics, yaml.partial));
    }
}

#[test]
fn broken_json_is_refused_with_its_line_and_is_not_read_as_yaml() {
    for (value, message) in [
        ("[1,]", "f.yaml:3: this line has a trailing comma"),
        ("[],\n\n", "f.yaml:3: this line has a trailing comma"),
        ("text", "if this is YAML, start it with a line of ---"),
        ("{{ .Values.x }}", "f.yaml:3: this is a template"),
        ("1e999", "f.yaml:3: is not valid JSON: number out of range"),
        ("[\n1e999]", "f.yaml:4: number out of range"),
    ] {
        let text = format!("{{\n\t\"kind\": \"List\",\n\t\"items\": {value}}}");
        let error = read(&text).unwrap_err().to_string();
        assert!(error.contains(message), "{value}: {error}");
    }
}

#[test]
fn json_documents_may_be_separated_as_yaml_ones_are_but_may_have_no_comment() {
    let policy = |name: &str, comment: &str| {
        let start = r#"{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy""#;
        format!(
            r#"{start}, "metadata": {{"name": "{name}"}}, "spec": {{"ingress": [{{{comment} "from": []}}]}}}}"#
        )
    };
    let both = |comment| read(&format!("{}\n---\n{}", policy("a", ""), policy("b", comment)));
    assert_eq!(both("").unwrap().policies.len(), 2);
    for comment in ["/* ours */", "// ours\n"] {
        let error = both(comment).unwrap_err().to_string();
        assert!(
            error.starts_with("f.yaml:3: ") && error.contains("has a comment"),
            "{error}"
        );
    }
}

#[test]
fn the_agent_refuses_a_kustomization_at_any_depth() {
    let dir = tempfile::tempdir().unwrap();
    let inner = dir.path().join("inner");
    fs::create_dir(&inner).unwrap();
    fs::write(inner.join("deny.yaml"), DENY).unwrap();
    assert_eq!(load(&[dir.path().into()]).unwrap().policies.len(), 1);
    fs::write(inner.join("kustomization.yaml"), "resources: [deny.yaml]").unwrap();
    for path in [dir.path().into(), inner.join("kustomization.yaml"), inner] {
        let error = load(&[path]).unwrap_err();
        assert!(error.to_string().contains("renders no kustomization"), "{error}");
        assert_eq!(error.partial.policies, []);
    }
}

#[test]
fn a_repeated_key_is_reported_on_its_last_line_if_its_values_differ() {
    assert_eq!(read(&format!("{DENY}spec: {{}}\n")).unwrap().warnings, []);
    let text = DENY.replace(
        " {}",
        "\n  ingress:\n  - ports: [{port: 1}]\n    ports: [{port: 2}]",
    );
    let warnings = read(&text).unwrap().warnings;
    assert!(
        matches!(&warnings[..], [one] if one.to_string().starts_with("f.yaml:8: spec.ingress[0].ports: is repeated")),
        "{warnings:?}"
    );
    let joined = read(&format!("{DENY}{}", DENY.replace("deny", "other"))).unwrap();
    assert_eq!(&*joined.policies[0].name.name, "other");
    assert!(joined.warnings[0].message.contains("--- missing"));
}
