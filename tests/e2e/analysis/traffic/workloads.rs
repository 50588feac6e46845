//! Workloads whose next pods differ from the recorded ones, or that the input lacks.

use serde_json::{Value, json};

use super::peers::assert_allows;
use super::suggest::{assert_warns, files};
use super::{Files, flow, manifest, pod, shop, with, yaml};

/// A flow to the database.
fn query(kind: &str, name: &str, labels: Value) -> Value {
    let from = json!({"workload": name, "kind": kind, "labels": labels});
    with(flow("", "shop/db", "5432/tcp"), "", "from", from)
}

/// Whether a later pod of `shop` with these labels may query the database.
fn admits_later(files: &Files, labels: Value) -> bool {
    let printed = files.suggest("");
    assert_eq!(printed.code, 0, "{printed:?}");
    let later = Files::new(&[], &Value::Null);
    later.write(
        "cluster.yaml",
        yaml(&[shop(), vec![pod("shop/later", "a", labels)]].concat()),
    );
    later
        .applying(&printed.out)
        .allows("shop/later-a", "shop/db-a", "5432/tcp")
}

#[test]
fn a_selector_outlasts_a_release_and_a_failover() {
    let labels = |release: &str, commit: &str, role: &str| json!({"svc": "cart", "appVersion": release[..1], "release": release, "git": commit, "role": role});
    let now = labels("1.4.2", "9fceb02", "primary");
    let mut recorded = now.clone();
    recorded.as_object_mut().unwrap().remove("role");
    let files = files(
        &[pod("shop/cart", "a", now)],
        &[query("Deployment", "shop/cart", recorded)],
    );
    assert!(admits_later(&files, labels("2.0.0", "e83c516", "replica")));
    assert!(!admits_later(&files, json!({"svc": "other"})));
}

#[test]
fn a_label_that_a_webhook_injects_does_not_keep_a_job_out() {
    let meshed = json!({"app": "mail", "mesh": "on"});
    let objects = [
        manifest("CronJob", "shop/digest", json!({"app": "mail"})),
        manifest("Deployment", "shop/mail", json!({"app": "mail", "tier": "smtp"})),
        pod("shop/mail", "a", with(meshed.clone(), "", "tier", "smtp".into())),
    ];
    let files = files(&objects, &[query("CronJob", "shop/digest", json!({}))]);
    assert!(admits_later(&files, meshed));
    assert!(!admits_later(&files, json!({"app": "mail", "tier": "smtp"})));
}

#[test]
fn a_deleted_job_counts_for_its_cron_job() {
    let report = [manifest("CronJob", "shop/report", json!({}))];
    for run in [
        query("Job", "shop/report-now", json!({"job-name": "report-now"})),
        query("Job", "shop/report-29979360", json!({})),
    ] {
        let files = files(&report, &[run]);
        assert!(admits_later(&files, json!({"job-name": "report-29989440"})));
        assert!(!files.suggest("").err.contains("has not run"));
    }
    let other = query("Job", "shop/report-setup", json!({"app": "setup"}));
    assert_warns(&files(&report, &[other]), "cronjob-not-seen", "shop/report");
}

#[test]
fn a_renamed_workload_keeps_its_access_and_one_that_is_gone_opens_nothing_to_all() {
    let files = files(
        &[pod(
            "shop/cart-v2",
            "a",
            json!({"app": "cart", "track": "stable"}),
        )],
        &[
            query("Deployment", "shop/cart", json!({"app": "cart"})),
            query("Pod", "shop/debug", json!({"version": "1"})),
        ],
    );
    assert!(admits_later(&files, json!({"app": "cart", "track": "stable"})));
    assert!(!admits_later(&files, json!({})));
    assert_warns(&files, "shared-labels", "shop/cart-v2 -> shop/db");
    assert_warns(
        &files,
        "left-out",
        "shop/debug is not in the input, and had no stable label",
    );
}

#[test]
fn a_peer_with_no_manifest_and_no_labels_is_admitted_by_its_namespace() {
    let files = files(&[], &[flow("edge/proxy", "shop/web", "8080/tcp")]);
    assert_warns(&files, "whole-namespace", "edge/proxy");
    let policies = files.suggest("").out;
    let peers = ["edge/proxy", "bank/proxy"].map(|name| pod(name, "a", json!({"app": "proxy"})));
    let applied = files.applying(&(policies + &yaml(&peers)));
    assert!(applied.allows("edge/proxy-a", "shop/web-a", "8080/tcp"));
    assert!(!applied.allows("bank/proxy-a", "shop/web-a", "8080/tcp"));

    // The input shows this namespace, so the workload is gone.
    let known = self::files(&peers, &[flow("edge/old", "shop/web", "8080/tcp")]);
    assert_allows(&known, &[("edge/proxy-a", "shop/web-a", "8080/tcp", false)]);
}

#[test]
fn a_deployment_is_found_in_a_list_of_pods_alone() {
    let owner = json!([{"kind": "ReplicaSet", "name": "cart-ha", "controller": true}]);
    let cart = with(
        pod("shop/cart", "a", json!({"app": "cart"})),
        "/metadata",
        "ownerReferences",
        owner,
    );
    let files = files(&[cart], &[flow("shop/cart", "shop/db", "5432/tcp")]);
    assert!(admits_later(&files, json!({"app": "cart"})));
}

#[test]
fn a_deployment_and_its_pods_are_one_workload_without_their_replica_set() {
    let labels = json!({"app": "cart"});
    let owner = json!([{"kind": "ReplicaSet", "name": "cart-ha", "controller": true}]);
    let objects = [
        manifest("Deployment", "shop/cart", labels.clone()),
        with(
            pod("shop/cart", "a", labels.clone()),
            "/metadata",
            "ownerReferences",
            owner,
        ),
    ];
    let files = files(&objects, &[query("Deployment", "shop/cart", labels)]);
    assert_allows(&files, &[("shop/cart-a", "shop/db-a", "5432/tcp", true)]);
    let warnings = files.suggest("").err;
    assert!(!warnings.contains("cart"), "{warnings}");
}
