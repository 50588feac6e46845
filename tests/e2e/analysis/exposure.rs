//! `matrix` and `diff` on pods that the input lacks, and on inputs too large to list by pair.

use std::fs;

use serde_json::{Value, json};

use super::{Outcome, run_on};

pub fn deployment(namespace: &str, app: &str) -> String {
    let pod = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "c"}]}});
    let metadata = json!({"name": app, "namespace": namespace});
    let object = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": pod}});
    format!("---\n{object}\n")
}

/// Its first rule is on its line 8.
pub fn db_policy(rules: &[&str]) -> String {
    let rules: String = rules.iter().map(|rule| format!("  - {rule}\n")).collect();
    format!(
        "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {{name: db, namespace: shop}}\n\
         spec:\n  podSelector: {{matchLabels: {{app: db}}}}\n  ingress:\n{rules}"
    )
}

pub const FROM_API: &str = "{from: [{podSelector: {matchLabels: {app: api}}}], ports: [{port: 5432}]}";
const FROM_OTHERS: &str = "{from: [{namespaceSelector: {matchExpressions: \
    [{key: kubernetes.io/metadata.name, operator: NotIn, values: [shop]}]}}], ports: [{port: 5432}]}";

pub fn shop(rules: &[&str]) -> String {
    db_policy(rules) + &deployment("shop", "api") + &deployment("shop", "db")
}

pub fn diff(old: &str, new: &str, options: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, old).unwrap();
    run_on(
        &format!("diff {} - --fail-on opened{options}", file.path().display()),
        new,
    )
}

#[track_caller]
pub fn assert_says(outcome: &Outcome, code: i32, words: &[&str]) {
    let text = Vec::from_iter(outcome.out.split_whitespace()).join(" ");
    assert!(
        outcome.code == code && words.iter().all(|words| text.contains(words)),
        "{outcome:?}"
    );
}

#[test]
fn opening_a_database_to_other_namespaces_fails_the_gate() {
    let old = shop(&[FROM_API]);
    let new = shop(&[FROM_API, FROM_OTHERS]);
    let row = "any pod in a namespace other than shop shop/db (Deployment) TCP 5432";
    assert_says(
        &diff(&old, &new, ""),
        1,
        &[&format!("{row} shop/db spec.ingress[1] (standard input:9)")],
    );
    assert_says(
        &diff(&new, &old, ""),
        0,
        &["Closed for pods that are not in the input (1)"],
    );
    assert_says(
        &diff(&old, &new, " -o markdown"),
        1,
        &["| any pod in a namespace other than shop |"],
    );
    assert_says(
        &diff(&old, &new, " -o github"),
        1,
        &["::error", "other than shop -> shop/db"],
    );
    assert_eq!(
        diff(&old, &new, " -o sarif").json()["runs"][0]["results"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    let json = diff(&old, &new, " -o json").json();
    let entry = json!({
        "direction": "ingress",
        "from": [{"namespaceSelector": "kubernetes.io/metadata.name!=shop", "podSelector": ""}],
        "to": [{"workload": "shop/db", "kind": "Deployment"}],
        "ports": {"TCP": ["5432"]},
        "causes": [{"policy": "shop/db", "direction": "ingress", "rule": "spec.ingress[1]", "file": "standard input", "line": 9}],
        "example": json["exposure"]["opened"][0]["example"],
    });
    assert_eq!(json["exposure"], json!({"opened": [entry], "closed": []}));
    assert_eq!(entry["example"]["port"], "5432/tcp");

    let matrix = run_on("matrix -f -", &new);
    assert_says(&matrix, 0, &[row]);
    assert!(!matrix.out.contains("Everything else is denied"));
}

#[test]
fn a_policy_with_no_known_pods_counts() {
    let old = db_policy(&[FROM_API]);
    let db = "any pod labelled app=db in shop";
    assert_says(
        &run_on("matrix -f -", &old),
        0,
        &[&format!("any pod labelled app=api in shop {db} TCP 5432")],
    );
    assert_says(&diff(&old, &old, ""), 0, &["No connection is opened or closed."]);
    let cases = [
        (
            db_policy(&["{}"]),
            format!("any pod in the cluster; any address {db} all ports"),
        ),
        (
            db_policy(&["{from: [{ipBlock: {cidr: 192.0.2.0/24}}]}"]),
            format!("192.0.2.0/24 {db} all ports"),
        ),
        (old.replace("5432", "sql"), format!("{db} TCP sql")),
        (
            deployment("other", "web"),
            "shop/db no longer isolates ingress".into(),
        ),
    ];
    for (new, words) in cases {
        assert_says(&diff(&old, &new, ""), 1, &[db, &words]);
    }
}

#[test]
fn a_rule_is_reported_once_however_many_workloads_it_selects() {
    let workloads: String = (0..30)
        .map(|number| deployment("shop", &format!("w{number}")))
        .collect();
    let side = |rules| db_policy(rules).replace("{matchLabels: {app: db}}", "{}") + &workloads;
    let outcome = diff(&side(&[FROM_API]), &side(&[FROM_API, FROM_OTHERS]), "");
    assert_says(&outcome, 1, &["all 30 workloads"]);
    assert_eq!(outcome.out.matches("spec.ingress[1]").count(), 1);
    // The connection says it all where a selector names a workload of the input.
    let outcome = diff(&shop(&[FROM_OTHERS]), &shop(&[FROM_OTHERS, FROM_API]), "");
    assert_says(
        &outcome,
        1,
        &["shop/api (Deployment) shop/db (Deployment) TCP 5432 shop/db spec.ingress[1]"],
    );
    assert_eq!(outcome.out.matches("spec.ingress[1]").count(), 1);
}

#[test]
fn a_namespace_without_an_object_may_have_any_labels() {
    let team = "{from: [{namespaceSelector: {matchLabels: {team: x, kubernetes.io/metadata.name: shop}}}]}";
    let namespace = |labels| {
        format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: shop, labels: {labels}}}}}\n")
    };
    let [old, new] = [shop(&[FROM_API]), shop(&[FROM_API, team])];
    assert_says(&diff(&old, &new, ""), 1, &["namespace labelled team=x"]);
    let [of_z, of_x] = ["{team: z}", "{team: x}"].map(namespace);
    assert_eq!(diff(&(old + &of_z), &(new + &of_z), "").code, 0);
    let policy = db_policy(&[team]);
    assert_eq!(diff(&(of_z + &policy), &(of_x + &policy), "").code, 1);
}

#[test]
fn protocols_without_ports_count() {
    let old = shop(&["{ports: [{protocol: TCP}, {protocol: UDP}, {protocol: SCTP}]}"]);
    assert_says(&diff(&old, &shop(&["{}"]), ""), 1, &["ICMP"]);
    assert_eq!(
        diff(&old, &shop(&["{}"]), " -o json").json()["opened"][0]["otherProtocols"],
        true
    );
}

#[test]
fn an_open_cluster_takes_a_few_lines() {
    let open: String = (0..300)
        .map(|number| deployment(&format!("ns-{}", number % 30), &format!("w{number}")))
        .collect();
    for command in [
        "matrix -f -",
        "matrix -f - -o mermaid",
        "matrix -f - --by namespace",
    ] {
        let outcome = run_on(command, &open);
        assert!(
            outcome.code == 0 && outcome.out.lines().count() < 20,
            "{outcome:?}"
        );
    }
    assert_says(
        &run_on("matrix -f -", &open),
        0,
        &["all 300 workloads all 300 workloads all ports"],
    );
    let removed = diff(
        &(shop(&[FROM_API]) + &open),
        &(deployment("shop", "db") + &open),
        "",
    );
    assert_says(&removed, 1, &["Opened (302)", "no longer isolates ingress"]);
    assert!(removed.out.lines().count() < 25, "{removed:?}");
}

#[test]
fn what_is_open_to_all_is_not_repeated_for_each_isolated_namespace() {
    let own = db_policy(&["{from: [{podSelector: {}}]}"]).replace("{matchLabels: {app: db}}", "{}");
    let mut input = String::new();
    for namespace in ["one", "two", "three", "open"] {
        input.extend((0..10).map(|number| deployment(namespace, &format!("w{number}"))));
        input.extend((namespace != "open").then(|| own.replace("shop", namespace)));
    }
    let rows = [
        "all 40 workloads all 10 workloads in open",
        "all 10 workloads in two all 10 workloads in two",
    ];
    assert_says(&run_on("matrix -f -", input), 0, &rows);
}

#[test]
fn namespaces_add_up_their_workloads() {
    let input = db_policy(&[FROM_OTHERS]) + &deployment("shop", "db") + &deployment("tools", "cli");
    let json = run_on("matrix -f - --by namespace -o json", input).json();
    let to_shop = json["connections"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["to"]["namespace"] == "shop");
    let expected =
        json!({"from": {"namespace": "tools"}, "to": {"namespace": "shop"}, "ports": {"TCP": ["5432"]}});
    assert_eq!(to_shop.collect::<Vec<&Value>>(), [&expected]);
}

#[test]
fn switching_a_node_off_fails_the_gate() {
    let with_node = |mode: &str| {
        let metadata = json!({"name": "n1", "labels": {"fairlead/mode": mode}});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
        format!("{}---\n{node}\n", shop(&[FROM_API]))
    };
    let [on, off] = ["enforce", "off"].map(with_node);
    assert_says(
        &diff(&on, &off, ""),
        1,
        &["enforce less than before, which may open any connection: n1"],
    );
    assert_eq!([diff(&off, &on, "").code, diff(&off, &off, "").code], [0, 0]);
}

#[test]
fn a_first_rollout_has_a_row_for_each_policy_and_not_for_each_pair() {
    let mut workloads = String::new();
    let mut policies = String::new();
    for number in 0..200 {
        let namespace = format!("team-{}", number / 10);
        let app = format!("app-{number}");
        workloads += &deployment(&namespace, &app);
        let spec =
            json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": ["Ingress", "Egress"]});
        let metadata = json!({"name": app, "namespace": namespace});
        let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
        policies += &format!("---\n{policy}\n");
    }
    let outcome = diff(&workloads, &(policies + &workloads), "");
    let row = "all 200 workloads team-0/app-7 (Deployment) all ports team-0/app-7 now isolates ingress";
    assert_says(&outcome, 0, &["Closed (40400)", row, "And 100 more"]);
}
