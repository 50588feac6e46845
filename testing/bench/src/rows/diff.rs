//! The time and memory of `diff` for one edited policy, beside those of a tenth of the workloads and of reading the input.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::commands::run;
use crate::Context;
use crate::report::{Figure, Target, median};

const WORKLOADS_PER_NAMESPACE: usize = 20;

pub fn measure(context: &Context<'_>) -> Vec<Figure> {
    let large = context.size(20_000, 400);
    let small = large / 10;
    let dir = tempfile::tempdir().expect("create a temporary directory");
    let [small_sides, large_sides] = [small, large]
        .map(|workloads| [false, true].map(|is_edited| write(dir.path(), workloads, is_edited)));
    let diff = |[old, new]: &[PathBuf; 2], more: &[&str], code, mentions| {
        let sides = [old, new].map(|side| side.to_str().expect("a UTF-8 path"));
        run(
            &context.options.fairlead,
            &[&["diff"], &sides[..], more].concat(),
            code,
            mentions,
        )
    };
    // An unknown namespace is refused once both sides are read, and before anything is compared.
    let round = |_| {
        [
            diff(&large_sides, &[], 1, "TCP 22"),
            diff(&small_sides, &[], 1, "TCP 22"),
            diff(&large_sides, &["-n", "absent"], 2, ""),
        ]
    };
    let rounds: Vec<_> = (0..context.size(5, 1)).map(round).collect();
    let time = |run: usize| median(&Vec::from_iter(rounds.iter().map(|round| round[run].0)));
    let memory = |run: usize| median(&Vec::from_iter(rounds.iter().map(|round| round[run].1)));
    let figure = |name, value, unit| Figure::new(format!("diff, {large} workloads: {name}"), value, unit);
    let tenth = format!("{small} workloads");
    vec![
        figure("time", time(0), "ms")
            .with_baseline(&tenth, time(1))
            .target(Target::TimesBaseline(12.0)),
        figure("memory", memory(0), "MiB")
            .with_baseline(&tenth, memory(1))
            .target(Target::TimesBaseline(12.0)),
        figure("time beside reading", time(0), "ms")
            .with_baseline("reading both sides", time(2))
            .target(Target::TimesBaseline(2.0)),
    ]
}

/// Every other namespace is open. In the rest, each workload has a policy that admits the next one.
/// The edit opens one of them to all namespaces on another port.
fn write(dir: &Path, workloads: usize, is_edited: bool) -> PathBuf {
    let mut items = Vec::new();
    for number in 0..workloads {
        let namespace = number / WORKLOADS_PER_NAMESPACE;
        let labels = |number: usize| json!({"app": format!("w{}", number % WORKLOADS_PER_NAMESPACE)});
        let metadata = json!({"name": format!("w{number}"), "namespace": format!("ns-{namespace}")});
        let template = json!({"metadata": {"labels": labels(number)}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
        items.push(
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
            "spec": {"selector": {"matchLabels": labels(number)}, "template": template}}),
        );
        if namespace.is_multiple_of(2) {
            let mut rules = vec![
                json!({"from": [{"podSelector": {"matchLabels": labels(number + 1)}}], "ports": [{"port": 8080}]}),
            ];
            if is_edited && number == 0 {
                rules.push(json!({"from": [{"namespaceSelector": {}}], "ports": [{"port": 22}]}));
            }
            items.push(
                json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata,
                "spec": {"podSelector": {"matchLabels": labels(number)}, "ingress": rules}}),
            );
        }
    }
    let items: Vec<_> = items.iter().map(Value::to_string).collect();
    let path = dir.join(format!("{workloads}-{is_edited}.json"));
    let list = format!(
        "{{\"apiVersion\":\"v1\",\"kind\":\"List\",\"items\":[\n{}\n]}}",
        items.join(",\n")
    );
    fs::write(&path, list).expect("write the input");
    path
}
