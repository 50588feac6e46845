//! The same commands, run against a real API server.

use std::fs;

use fairlead_testkit::{ApiServer, Netns, require};
use serde_json::{Value, json};

use super::{FAIRLEAD, Outcome, fixture};

#[test]
fn a_cluster_is_read_with_kubectls_contexts_and_credential_plugins() {
    let netns = require!(Netns::new("questions"));
    let api = require!(ApiServer::start(&netns));
    api.create_namespace("shop", &[]);
    api.apply_yaml(&fixture("shop/policies.yaml"));
    api.create_pod("shop/web-0", "n1", &[("app", "web")], &["198.18.0.5"]);
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"name": "db", "image": "db"}]}});
    let mut deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "db", "namespace": "shop"},
        "spec": {"selector": {"matchLabels": {"app": "db"}}, "template": template}});
    let uid = api.apply(&deployment)["metadata"]["uid"].take();
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "db", "uid": uid, "controller": true});
    let pod = api.create_pod("shop/db-x", "n1", &[("app", "db")], &["198.18.0.6"]);
    api.patch(&pod, &json!({"metadata": {"ownerReferences": [owner]}}));

    let rules = json!([{"apiGroups": ["", "apps", "networking.k8s.io"], "verbs": ["list"],
        "resources": ["namespaces", "pods", "deployments", "networkpolicies"]}]);
    let mut config: Value =
        serde_saphyr::from_str(&fs::read_to_string(api.kubeconfig_for("reader", rules)).unwrap()).unwrap();
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": config["users"][0]["user"]["token"]}});
    config["users"][0]["user"] = json!({"exec": {"apiVersion": version, "command": "echo", "args": [credential.to_string()], "interactiveMode": "Never"}});
    (config["contexts"][0]["name"], config["current-context"]) = (json!("shop"), json!("absent"));
    config["contexts"][0]["context"]["namespace"] = json!("shop");
    let kubeconfig = netns.dir().join("reader.json");
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let run = |arguments: &str, input: &str| {
        let mut command = netns.command(FAIRLEAD);
        command.env("KUBECONFIG", &kubeconfig);
        Outcome::of(command, arguments, input.as_bytes())
    };

    let allowed = run(
        "explain --context shop --from web-0 --to deploy/db --port 5432",
        "",
    );
    assert!(
        allowed.code == 0 && allowed.out.contains("shop/db spec.ingress[0]\n"),
        "{allowed:?}"
    );
    let refusals: Vec<_> = allowed
        .err
        .lines()
        .filter(|line| line.contains("you may not list"))
        .collect();
    assert!(
        matches!(refusals[..], [one] if one.contains(" services,") && one.contains(" jobs,")),
        "{allowed:?}"
    );
    assert_eq!(
        run(
            "explain --context shop -n default --from web-0 --to deploy/db --port 5432",
            ""
        )
        .code,
        2
    );
    assert!(run("matrix --context other", "").err.contains("other"));

    let wider = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: db},
        spec: {podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 22}]}]}}";
    let change = run("diff cluster cluster+- --context shop -o json", wider).json();
    let ports = |list: &str| {
        change[list]
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["ports"]["TCP"][0].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (ports("opened"), ports("closed")),
        (vec![json!("22")], vec![json!("7000-7010"), json!("5432")])
    );

    // Files that omit the cluster's policies delete them only with --prune.
    let kept = run("diff cluster cluster+- --context shop", &deployment.to_string());
    assert!(
        kept.code == 0 && kept.out.contains("unless you pass --prune:\n  shop/db\n"),
        "{kept:?}"
    );
    let prune = "diff cluster cluster+- --context shop --prune --fail-on opened";
    let pruned = run(prune, &deployment.to_string());
    assert!(
        pruned.code == 1 && pruned.out.contains("shop/db no longer isolates ingress"),
        "{pruned:?}"
    );
    // Nothing is left in the files of a namespace whose directory was deleted.
    let elsewhere =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "tools"}}).to_string();
    for (options, expected) in [
        ("", (1, true)),
        (" --keep other,shop", (0, false)),
        (" --keep shop/db", (1, false)),
        (" -n tools", (0, false)),
    ] {
        let outcome = run(&format!("{prune}{options}"), &elsewhere);
        let is_pruned = outcome.out.contains("shop/db no longer isolates");
        assert_eq!((outcome.code, is_pruned), expected, "{options}: {outcome:?}");
    }
    assert_eq!(run("diff cluster cluster --context shop --prune", "").code, 2);

    // A template takes effect only if it differs from the cluster's, and then its pods are the new ones.
    assert_eq!(
        run("diff cluster cluster+- --context shop", &deployment.to_string()).code,
        0
    );
    deployment["spec"]["template"]["metadata"]["labels"]["app"] = json!("database");
    let relabelled = run(
        "diff cluster cluster+- --context shop --fail-on closed",
        &deployment.to_string(),
    );
    assert!(
        relabelled.code == 1 && relabelled.out.contains("TCP 5432"),
        "{relabelled:?}"
    );

    // Applying a file keeps the labels that no apply had set, and all else of a running pod.
    let applied = json!({"metadata": {"labels": {"tier": "gold"}}}).to_string();
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
    let metadata = json!({"labels": {"team": "x", "tier": "gold"}, "annotations": {"kubectl.kubernetes.io/last-applied-configuration": applied}});
    api.patch(&namespace, &json!({"metadata": metadata}));
    let web = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web-0"}});
    let opens = |peer: Value, beside: &Value| {
        let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "more"},
            "spec": {"ingress": [{"from": [peer], "ports": [{"port": 22}]}]}});
        let change = run(
            "diff cluster cluster+- --context shop -o json",
            &format!("{policy}{beside}"),
        )
        .json();
        change["opened"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["from"]["workload"].is_string())
            .count()
    };
    assert_eq!(
        opens(
            json!({"namespaceSelector": {"matchLabels": {"team": "x"}}}),
            &namespace
        ),
        3
    );
    assert_eq!(
        opens(
            json!({"namespaceSelector": {"matchLabels": {"tier": "gold"}}}),
            &namespace
        ),
        0
    );
    assert_eq!(
        opens(json!({"podSelector": {"matchLabels": {"app": "web"}}}), &web),
        1
    );
    assert_eq!(opens(json!({"ipBlock": {"cidr": "198.18.0.5/32"}}), &web), 1);
    assert_eq!(
        opens(json!({"ipBlock": {"cidr": "198.18.0.6/32"}}), &deployment),
        2
    );

    let findings = run("check --context shop -o json", "").json()["findings"].take();
    assert!(
        findings
            .as_array()
            .unwrap()
            .iter()
            .any(|found| found["object"] == "NetworkPolicy shop/standby"),
        "{findings}"
    );
}
