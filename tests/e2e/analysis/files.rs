//! Files as people have them.

use std::collections::BTreeSet;
use std::fs;

use fairlead_testkit::{require, upstream_data};
use insta::assert_snapshot;
use serde_json::{Value, json};

use super::{fixture, run, run_on};

const MATRIX: &str = "matrix -f - -o json";

fn shop() -> String {
    format!(
        "{}---\n{}",
        fixture("shop/app.yaml"),
        fixture("shop/policies.yaml")
    )
}

#[test]
fn every_form_gives_the_clean_files_result() {
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&shop()).unwrap();
    let list =
        json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": ""}, "items": objects});
    let indented = shop()
        .replace("\n---\n", "\n@")
        .replace('\n', "\n  ")
        .replace("\n  @", "\n- ");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", shop().replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    let anchors = shop().replace(
        "podSelector: {matchLabels: {app: db}}\n",
        "podSelector: &db {matchLabels: {app: db}}\n",
    );
    let forms: [(&str, Vec<u8>); 9] = [
        ("a JSON list", serde_json::to_vec_pretty(&list).unwrap()),
        (
            "JSON objects in a row",
            objects.iter().map(Value::to_string).collect::<String>().into(),
        ),
        (
            "a YAML list",
            format!("apiVersion: v1\nitems:\n- {indented}\nkind: List\n").into(),
        ),
        (
            "Helm's output",
            format!(
                "---\n# Source: a.yaml\n{}",
                shop().replace("---\n", "---\n# Source: {{ b }}\n\n---\n")
            )
            .into(),
        ),
        (
            "CRLF and a BOM",
            format!("\u{feff}{}", shop().replace('\n', "\r\n")).into(),
        ),
        ("PowerShell's UTF-16", utf16(u16::to_le_bytes)),
        ("big-endian UTF-16", utf16(u16::to_be_bytes)),
        (
            "an alias",
            anchors
                .replace(
                    "[{podSelector: {matchLabels: {app: db}}}]",
                    "[{podSelector: *db}]",
                )
                .into(),
        ),
        (
            "a merge key",
            anchors
                .replace(
                    "[{podSelector: {matchLabels: {app: db}}}]",
                    "[{podSelector: {<<: *db}}]",
                )
                .into(),
        ),
    ];
    let clean = run("matrix -f shop -o json");
    for (form, bytes) in forms {
        assert_eq!(run_on(MATRIX, bytes), clean, "{form}");
    }
}

#[test]
fn deeply_nested_managed_fields_change_no_answer() {
    let clean = run("matrix -f shop -o json");
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&shop()).unwrap();
    let namespace =
        r#""apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "deep", "managedFields": "#;
    let others = objects.iter().map(Value::to_string).collect::<Vec<_>>();
    let faulty = r#"{"apiVersion": "v1", "kind": "Pod"}"#;
    for depth in [140, 9_990] {
        let deep = format!(
            "{{{namespace}[{}1{}]}}}}",
            r#"{"f:a": "#.repeat(depth),
            "}".repeat(depth)
        );
        let list = format!(
            "{{\"kind\": \"List\", \"items\": [{deep},\n{}]}}",
            others.join(",")
        );
        // Block style grows with the square of the depth.
        let levels = (0..depth.min(1_000)).map(|level| format!("{}f:a:\n", " ".repeat(level + 4)));
        let block = format!(
            "apiVersion: v1\nkind: Namespace\nmetadata:\n name: deep\n managedFields:\n - fieldsV1:\n{}---\n{}",
            levels.collect::<String>(),
            shop()
        );
        for (form, text) in [
            ("JSON objects", format!("{deep}{}\n", others.concat())),
            ("a JSON list", format!("{list}\n")),
            ("a YAML list", format!("# YAML\n{list}\n")),
            ("YAML documents", block),
        ] {
            assert_eq!(run_on(MATRIX, &text), clean, "{form}, {depth} deep");
            if form.contains("YAML") {
                let error = run_on(MATRIX, format!("{text}---\n{faulty}")).err;
                assert!(
                    error.contains(&format!(":{}: Pod", text.lines().count() + 2)),
                    "{form}: {error}"
                );
            }
        }
    }
}

#[test]
fn a_garbled_kind_is_an_error_and_not_a_skipped_policy() {
    for kind in [
        "ＮｅｔｗｏｒｋＰｏｌｉｃｙ",
        "CiliumNetworkPolicy.",
        "${POLICY_KIND}",
    ] {
        let outcome = run_on(
            MATRIX,
            shop().replace("kind: NetworkPolicy", &format!("kind: {kind}")),
        );
        assert!(
            outcome.code == 2 && outcome.err.contains("is not a kind"),
            "{outcome:?}"
        );
    }
}

#[test]
fn lines_are_right_in_lists_and_in_json() {
    let policy =
        json!({"metadata": {"name": "p"}, "spec": {"ingress": [{}, {"ports": [{"port": 80}, {"port": 0}]}]}});
    let list = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [{"metadata": {"name": "q"}}, policy]});
    let text = serde_json::to_string_pretty(&list).unwrap();
    for text in [
        text.clone(),
        format!("# a comment\n---\n---\nkind: ConfigMap\n---\n{text}"),
    ] {
        let line = text
            .lines()
            .position(|line| line.contains("\"port\": 0"))
            .unwrap()
            + 1;
        assert_eq!(
            run_on("check -f - -o json", &text).json()["findings"][0]["line"],
            line
        );
    }
}

#[test]
fn what_cannot_be_read_gets_its_cause_and_line() {
    let bomb: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1))
        .collect();
    let inputs = [
        shop().replace("{name: db, namespace: shop}", "\n  name: {{ .Release.Name }}-db"),
        shop().replace(
            "  replicas: 2\n",
            "  {{- if .Values.ha }}\n  replicas: 2\n  {{- end }}\n",
        ),
        shop().replace("203.0.113.53/32", "'${DNS}/32'"),
        shop().replace("  replicas: 2", "\treplicas: 2"),
        shop().replace("kind: CronJob", "kind:\u{a0}CronJob"),
        format!("a0: &a0 [x]\n{bomb}"),
        "[".repeat(100_000),
    ];
    let messages = inputs.map(|input| {
        let outcome = run_on(MATRIX, input);
        assert_eq!((outcome.code, &*outcome.out), (2, ""));
        outcome.err
    });
    assert_snapshot!(messages.concat());

    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(5 << 30).unwrap();
    assert!(
        run(&format!("matrix -f {}", huge.path().display()))
            .err
            .contains("larger than the limit of 4 GiB")
    );
}

/// The other cases differ by `hostNetwork` or a finished pod, which the analyser ignores.
#[test]
fn matrix_finds_the_published_connections_between_workloads() {
    let mut compared = 0;
    for case in fs::read_dir(require!(upstream_data("policy/connectivity")))
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let texts: String = fs::read_dir(case.join("manifests"))
            .unwrap()
            .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
            .collect();
        if texts.contains("hostNetwork") || texts.contains("Succeeded") {
            continue;
        }
        let name = |end: &Value| {
            Some(format!(
                "{}[{}]",
                end["workload"].as_str()?,
                end["kind"].as_str()?
            ))
        };
        let line = |connection: &Value| {
            let ports = connection["ports"].as_object()?.iter().map(|(protocol, ranges)| {
                format!(
                    "{protocol} {}",
                    ranges
                        .as_array()
                        .unwrap()
                        .iter()
                        .flat_map(Value::as_str)
                        .collect::<Vec<_>>()
                        .join(",")
                )
            });
            let ports = ports
                .collect::<Vec<_>>()
                .join(",")
                .replace("SCTP 1-65535,TCP 1-65535,UDP 1-65535", "All Connections");
            Some(format!(
                "{} => {} : {ports}",
                name(&connection["from"])?,
                name(&connection["to"])?
            ))
        };
        let matrix = run(&format!("matrix -o json -f {}", case.join("manifests").display())).json();
        let found: BTreeSet<_> = matrix["connections"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(line)
            .collect();
        let published = fs::read_to_string(case.join("expected.txt")).unwrap();
        let published = published
            .lines()
            .take_while(|line| !line.is_empty())
            .filter(|line| !line.contains("[External]"));
        assert_eq!(found, published.map(String::from).collect(), "{}", case.display());
        compared += 1;
    }
    assert!(compared >= 20, "{compared}");
}
