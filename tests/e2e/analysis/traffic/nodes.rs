//! The records of several nodes, merged.

use serde_json::{Value, json};

use super::{Files, flow, policy, shop, with, yaml};

fn seen(end: &str, port: &str, verdict: &str) -> Value {
    let flow = with(flow("shop/api", "shop/db", port), "", "seenAt", end.into());
    with(flow, "", "verdict", verdict.into())
}

fn of_node(name: &str, [from, until]: [u8; 2], flows: &[Value]) -> Value {
    let time = |day: u8| format!("2026-01-0{day}T00:00:00Z");
    let coverage = json!({"periods": [{"from": time(from), "until": time(until)}], "ongoing": true});
    json!({"flows": flows, "lost": 0, "recorded": {"shop": coverage}, "nodes": [{"name": name, "os": "linux"}]})
}

#[test]
fn both_ends_of_a_flow_count_once_and_a_missing_node_is_named() {
    let mut cluster = shop();
    cluster.extend(
        ["n1", "n2"].map(|name| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})),
    );
    let sent = ["5432/tcp", "22/tcp"].map(|port| seen("source", port, "allowed"));
    let files = Files::new(&cluster, &of_node("n1", [1, 5], &sent));
    assert!(files.suggest("").err.contains("nothing from some nodes (n2)"));

    let received = [
        seen("destination", "5432/tcp", "allowed"),
        seen("destination", "22/tcp", "denied"),
    ];
    files.write("n2.json", of_node("n2", [3, 8], &received).to_string());
    let printed = files.suggest("--flows DIR/n2.json");
    assert!(!printed.err.contains("nodes"), "{printed:?}");
    assert!(
        printed
            .out
            .contains("allow 1 recorded flow. The record covers 7 days"),
        "{printed:?}"
    );
    let applied = files.applying(&printed.out);
    assert!(applied.allows("shop/api-a", "shop/db-a", "5432/tcp"));
    assert!(!applied.allows("shop/api-a", "shop/db-a", "22/tcp"));

    cluster.push(policy("shop/closed", json!({"podSelector": {}})));
    files.write("new.yaml", yaml(&cluster));
    let diff = "diff DIR/cluster.yaml DIR/new.yaml --flows DIR -o json";
    let replay = files.run(diff).json()["replay"].take();
    assert_eq!(replay["broken"].as_array().unwrap().len(), 1, "{replay:#}");
    assert_eq!(
        (&replay["broken"][0]["count"], &replay["complete"]),
        (&json!(3), &json!(true))
    );

    let lossy = with(of_node("n2", [3, 8], &[]), "", "lost", 2.into());
    files.write("n2.json", with(lossy, "", "recorded", json!({})).to_string());
    let gaps = files.run(diff).json()["replay"]["gaps"].to_string();
    assert!(
        gaps.contains("lost 2 connections") && gaps.contains("not recording (n2)"),
        "{gaps}"
    );
}

#[test]
fn a_time_that_one_node_missed_is_not_covered() {
    let flows = [seen("both", "5432/tcp", "allowed")];
    let files = Files::new(&shop(), &of_node("n1", [1, 8], &flows));
    let closing = policy(
        "shop/closed",
        json!({"podSelector": {"matchLabels": {"app": "web"}}}),
    );
    files.write("new.yaml", yaml(&[shop(), vec![closing]].concat()));
    for (back, covered, warning, code) in [
        ("02T00:00:05", "6 days", None, 0),
        ("02T00:05:00", "6 days", Some("n2 for 5 minutes"), 0),
        ("05T00:00:00", "4 days", Some("n2 for 3 days"), 1),
    ] {
        let periods = json!([{"from": "2026-01-01T00:00:00Z", "until": "2026-01-02T00:00:00Z"},
            {"from": format!("2026-01-{back}Z"), "until": "2026-01-08T00:00:00Z"}]);
        let record = with(of_node("n2", [1, 8], &[]), "/recorded/shop", "periods", periods);
        files.write("n2.json", record.to_string());
        let printed = files.suggest("--flows DIR/n2.json");
        assert!(printed.out.contains(&format!("covers {covered}")), "{printed:?}");
        let is_warned = printed.err.contains(warning.unwrap_or("n2"));
        assert_eq!(is_warned, warning.is_some(), "{printed:?}");
        let replay = files.run("diff DIR/cluster.yaml DIR/new.yaml --flows DIR --fail-on broken");
        assert!(replay.code == code && replay.out.contains(covered), "{replay:?}");
    }
}
