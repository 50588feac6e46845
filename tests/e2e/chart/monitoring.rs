//! The alert rules and the dashboard.

use std::collections::BTreeSet;
use std::process::Command;

use fairlead_testkit::{repo_root, require, run, run_with_input, tool};
use serde_json::{Value, json};

use super::helm::{CHART, Helm};
use super::{items, read};

const CASES: &str = "tests/e2e/chart/alerts.test.yaml";
/// What Prometheus adds to each sample, under the chart's PodMonitor.
const TARGET_LABELS: [&str; 4] = ["job", "instance", "node", "pod"];

fn alerts() -> Vec<Value> {
    let file: Value = serde_saphyr::from_str(&read(&format!("{CHART}/files/alerts.yaml"))).unwrap();
    items(&file["groups"])
        .iter()
        .flat_map(|group| items(&group["rules"]))
        .cloned()
        .collect()
}

fn dashboard() -> Value {
    serde_json::from_str(&read(&format!("{CHART}/files/dashboard.json"))).unwrap()
}

fn dashboard_queries() -> Vec<Value> {
    items(&dashboard()["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]))
        .cloned()
        .collect()
}

#[test]
fn each_alert_fires_when_it_should_and_is_in_the_manual() {
    run(Command::new(require!(tool("promtool")))
        .args(["test", "rules"])
        .arg(repo_root().join(CASES)));
    let cases = read(CASES);
    let manual = read("docs/reference/chart.md");
    for alert in alerts() {
        let name = alert["alert"].as_str().unwrap();
        assert!(
            cases.contains(&format!("alertname=\"{name}\"")),
            "{name} has no case"
        );
        let row = format!("| `{name}` | {} |", alert["labels"]["severity"].as_str().unwrap());
        assert!(manual.contains(&row), "the manual lacks {row}");
    }
}

#[test]
fn prometheus_can_parse_the_dashboards_queries() {
    let as_rule = |(index, query): (usize, Value)| {
        let expr = query["expr"].as_str().unwrap().replace("$__rate_interval", "5m");
        json!({"record": format!("query{index}"), "expr": expr})
    };
    let rules: Vec<_> = dashboard_queries().into_iter().enumerate().map(as_rule).collect();
    let mut promtool = Command::new(require!(tool("promtool")));
    let file = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    let said = run_with_input(promtool.args(["check", "rules", "/dev/stdin"]), &file.to_string());
    assert!(
        !rules.is_empty() && said.contains(&format!("{} rules found", rules.len())),
        "{said}"
    );
}

#[test]
fn the_chart_carries_both_files_less_the_alerts_left_out() {
    let rule = json!({"enabled": true, "without": [alerts()[0]["alert"]]});
    let values = json!({"monitoring": {"prometheusRule": rule, "dashboard": {"enabled": true}}});
    let chart = require!(Helm::offline()).render("", &values);
    assert_eq!(
        items(&chart.get("PrometheusRule", "fairlead")["spec"]["groups"][0]["rules"]),
        &alerts()[1..]
    );
    let carried = chart.get("ConfigMap", "fairlead-dashboard")["data"]["fairlead.json"]
        .as_str()
        .unwrap();
    assert_eq!(serde_json::from_str::<Value>(carried).unwrap(), dashboard());
}

/// Each metric, label and label value that an alert or a panel names must be in what real agents served.
pub fn assert_queries_fit(served: &str) {
    for query in alerts().into_iter().chain(dashboard_queries()) {
        let expr = query["expr"].as_str().unwrap();
        let metrics: BTreeSet<_> = words(expr).filter(|word| word.starts_with("fairlead_")).collect();
        assert!(
            !metrics.is_empty() || expr.contains("up{job=\"fairlead\""),
            "{expr}"
        );
        let mut samples = String::new();
        for metric in metrics {
            let of_metric = served
                .lines()
                .filter(|line| !line.starts_with('#') && words(line).next() == Some(metric));
            let found: String = of_metric.collect();
            assert!(!found.is_empty(), "no agent serves {metric}");
            samples += &found;
        }

        let text = [&query["annotations"]["summary"], &query["legendFormat"]]
            .map(Value::to_string)
            .concat();
        let shown = between(&text, "{{", "}}")
            .flat_map(words)
            .filter(|word| *word != "labels");
        for label in between(expr, "by (", ")").flat_map(words).chain(shown) {
            let is_known = TARGET_LABELS.contains(&label) || samples.contains(&format!("{label}=\""));
            assert!(is_known, "{expr} has no label {label}");
        }
        for matcher in between(expr, "{", "}").flat_map(|matchers| matchers.split(", ")) {
            let is_of_target = words(matcher)
                .next()
                .is_some_and(|label| TARGET_LABELS.contains(&label));
            assert!(
                is_of_target || samples.contains(&matcher.replace("!=", "=")),
                "{expr}: no {matcher}"
            );
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

fn between<'a>(text: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(open)
        .skip(1)
        .filter_map(move |rest| Some(rest.split_once(close)?.0))
}
