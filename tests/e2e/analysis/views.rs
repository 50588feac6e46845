//! What the commands learn from a real API server: the agents' settings, and how much they may see.
//! No agent runs here; Pods with the chart's arguments stand in for them.

use std::fs;
use std::path::Path;

use fairlead_testkit::{ApiServer, Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::{FAIRLEAD, Outcome};

const TO_DB: &str = "explain -n shop --from web --to db --port 80";
const DENY: &str =
    "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny, namespace: shop},
    spec: {podSelector: {}, policyTypes: [Ingress, Egress]}}";

struct Cluster<'a> {
    netns: &'a Netns,
    api: &'a ApiServer,
}

impl Cluster<'_> {
    fn run_as(&self, kubeconfig: &Path, arguments: &str, input: &str) -> Outcome {
        let mut command = self.netns.command(FAIRLEAD);
        command.env("KUBECONFIG", kubeconfig);
        Outcome::of(command, arguments, input.as_bytes())
    }

    #[track_caller]
    fn assert_answer(&self, arguments: &str, code: i32, words: &str) {
        let answer = self.run_as(&self.api.kubeconfig(), arguments, "");
        assert!(
            answer.code == code && answer.out.contains(words),
            "{arguments}: {answer:?}"
        );
    }

    fn set_agent(&self, node: &str, arguments: &str) {
        let arguments: Vec<_> = arguments.split(' ').collect();
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node, "namespace": "kube-system"},
            "spec": {"nodeName": node, "hostNetwork": true, "containers": [{"name": "fairlead", "image": "none", "args": arguments}]}});
        if self.api.get(&pod).is_some() {
            self.api.delete(&pod);
        }
        self.api.apply(&pod);
    }

    fn set_mode(&self, node: &str, mode: &Value) {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}});
        self.api
            .patch(&node, &json!({"metadata": {"labels": {"fairlead/mode": mode}}}));
    }
}

#[test]
fn answers_follow_the_agents_settings_and_say_what_is_out_of_view() {
    let netns = require!(Netns::new("views"));
    let api = require!(ApiServer::start(&netns));
    for (name, address) in [("n1", "198.18.0.1"), ("n2", "198.18.0.2")] {
        api.apply(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
            "status": {"addresses": [{"type": "InternalIP", "address": address}]}}),
        );
    }
    api.create_namespace("shop", &[("team", "a")]);
    api.create_namespace("bank", &[]);
    api.create_pod("shop/web", "n1", &[], &["198.18.1.5"]);
    api.create_pod("shop/db", "n2", &[("app", "db")], &["198.18.2.5"]);
    api.create_pod("bank/vault", "n2", &[], &["198.18.2.6"]);
    api.apply_yaml(DENY);
    let cluster = Cluster {
        netns: &netns,
        api: &api,
    };
    agents_settings_count(&cluster);
    a_namespaces_admin_gets_a_partial_answer(&cluster);
}

fn agents_settings_count(cluster: &Cluster<'_>) {
    cluster.assert_answer(TO_DB, 1, "no fairlead agent pod");
    cluster.set_agent("n1", "agent --roles=policy --mode=enforce --allow-to-node=53/udp");
    cluster.set_agent("n2", "agent --roles snat");
    cluster.assert_answer(TO_DB, 1, "on n2: no agent pod");

    cluster.set_agent("n2", "agent --mode audit --audit-namespaces bank");
    cluster.assert_answer(
        "explain --from shop/web --to 198.18.0.1 --port 53/udp",
        0,
        "--allow-to-node covers",
    );
    cluster.assert_answer(
        "explain --from shop/db --to 198.18.0.2 --port 53/udp",
        1,
        "isolated",
    );
    let from_outside = "explain --from 192.0.2.1 --to shop/db --port 80";
    cluster.assert_answer(from_outside, 1, "audit for bank");
    let assertions = cluster.netns.dir().join("assertions.yaml");
    fs::write(
        &assertions,
        "assertions: [{from: internet, neverReaches: shop/db}]",
    )
    .unwrap();
    let test = format!("test {}", assertions.display());
    cluster.assert_answer(&test, 0, "1 passed");
    cluster.set_agent("n2", "agent --mode=audit --audit-namespaces=bank,shop");
    cluster.assert_answer(&test, 1, "not every node enforces them");
    cluster.assert_answer(from_outside, 0, "only audits");
    // The client's node still enforces.
    cluster.assert_answer(TO_DB, 1, "Denied");
    cluster.set_mode("n1", &json!("off"));
    cluster.assert_answer(TO_DB, 0, "mode is off");
    for command in ["check", "matrix", "diff cluster cluster -o markdown"] {
        cluster.assert_answer(command, 0, "the mode is off");
    }
    cluster.set_mode("n1", &Value::Null);
}

fn a_namespaces_admin_gets_a_partial_answer(cluster: &Cluster<'_>) {
    let api = cluster.api;
    let kubeconfig = api.kubeconfig_for("tenant", json!([]));
    // No controller runs to fill the built-in role `admin`, so these are the roles that it would be made of.
    for role in [
        "system:aggregate-to-view",
        "system:aggregate-to-edit",
        "system:aggregate-to-admin",
    ] {
        api.apply(
            &json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding",
            "metadata": {"name": role.replace(':', "-"), "namespace": "shop"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "tenant", "namespace": "kube-system"}]}),
        );
    }
    let run = |arguments: &str, input: &str| cluster.run_as(&kubeconfig, arguments, input);
    wait_until("the bindings to take effect", TIMEOUT, || {
        run(TO_DB, "").code == 1
    });
    assert!(run(TO_DB, "").out.contains("every namespace but shop"));

    // This needs the namespace's labels, and the Service's EndpointSlice.
    api.apply_yaml(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: team, namespace: shop},
          spec: {podSelector: {}, egress: [{}], ingress: [{from: [{namespaceSelector: {matchLabels: {team: a}}}], ports: [{port: 81}]}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: manual, namespace: shop}, spec: {ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: [{addresses: [198.18.2.5]}], ports: [{port: 81}],
 metadata: {name: manual, namespace: shop, labels: {kubernetes.io/service-name: manual}}}",
    );
    let allowed = run("explain -n shop --from web --to svc/manual -o json", "").json();
    assert_eq!(
        (&allowed["allowed"], &allowed["to"]),
        (&json!(true), &json!("shop/db (198.18.2.5)"))
    );
    assert_eq!(allowed["notRead"][0], "every namespace but shop");

    for (arguments, words) in [
        (
            "explain -n shop --from bank/vault --to db --port 80",
            "only the namespace shop",
        ),
        ("matrix -n bank", "cannot list"),
        ("compile --target hns", "cannot list namespaces"),
    ] {
        let refused = run(arguments, "");
        assert!(refused.code == 2 && refused.err.contains(words), "{refused:?}");
    }
    assert_eq!(run("check -n shop --strict", "").code, 1);
    assert!(run("matrix -n shop", "").out.contains("every namespace but shop"));
    // Only a change within the namespace can be judged.
    let diff = |input: &str| run("diff cluster cluster+- -n shop --fail-on opened -o json", input);
    assert_eq!(diff(DENY).code, 0);
    let advises = |printed: Outcome| printed.err.contains("write cluster+PATH");
    assert!(advises(run("diff cluster - -n shop", DENY)) && !advises(diff(DENY)));
    assert_eq!(
        diff(&DENY.replace("podSelector: {},", "podSelector: {}, ingress: [{}],")).code,
        1
    );
    let elsewhere = diff(&DENY.replace("shop", "bank"));
    assert_eq!(
        (elsewhere.code, &elsewhere.json()["changedNotRead"]),
        (1, &json!(["NetworkPolicy bank/deny"]))
    );
}
