//! `explain` and `check` with ClusterNetworkPolicy. Every address is only text here: nothing is sent.

mod check;
mod examples;
mod explain;

use super::{Outcome, fixture, run_on};

const EVERYWHERE: &str = r#"{networks: [0.0.0.0/0, "::/0"]}"#;

/// `order` is a tier and a priority. The subject is every pod, unless `spec` has one.
fn guardrail(name: &str, order: &str, spec: &str) -> String {
    let (tier, priority) = order.split_once(' ').unwrap();
    let subject = if spec.contains("subject") {
        ""
    } else {
        "subject: {namespaces: {}}, "
    };
    format!(
        "---\n{{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {{name: {name}}}, \
         spec: {{tier: {tier}, priority: {priority}, {subject}{spec}}}}}\n"
    )
}

/// It selects every pod of `shop`.
fn policy(name: &str, direction: &str, rules: &str) -> String {
    format!(
        "---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: {name}, namespace: shop}}, \
         spec: {{podSelector: {{}}, policyTypes: [{direction}], {}: [{rules}]}}}}\n",
        direction.to_lowercase()
    )
}

fn example(name: &str) -> String {
    format!(
        "---\n{}",
        fixture(&format!("../../../examples/guardrails/{name}.yaml"))
    )
}

/// `query` is the client, the server, the port and any more arguments.
fn explain(objects: &str, query: &str) -> Outcome {
    let [from, to, rest] = query.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("{query}");
    };
    let arguments = format!("explain -f - -f tenants.yaml --from {from} --to {to} --port {rest}");
    run_on(&arguments, objects)
}

#[track_caller]
fn assert_answer(objects: &str, query: &str, code: i32, words: &str) {
    let answer = explain(objects, query);
    assert!(
        answer.code == code && format!("{}{}", answer.out, answer.err).contains(words),
        "{query}: {answer:?}"
    );
}
