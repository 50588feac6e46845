//! What the `ipam` role reads and writes, against a real API server with Azure's own definitions.

use std::fs;

use fairlead_k8s::Report;
use fairlead_k8s::cluster::{Cluster, Connection, Permission};
use fairlead_model::network::SubnetState;
use fairlead_model::pool_config::Spec;
use fairlead_model::{Change, Delta};
use fairlead_testkit::{ApiServer, Netns, TIMEOUT, require, upstream_data};
use serde_json::{Value, json};
use tokio::sync::mpsc;

#[test]
fn the_ipam_roles_rbac_rules_suffice_to_write_the_nnc_spec_and_to_watch() {
    let definitions = require!(upstream_data("cns/crd"));
    let node = require!(Netns::new("node"));
    let api = require!(ApiServer::start(&node));
    for plural in ["nodenetworkconfigs", "clustersubnetstates"] {
        api.apply_yaml(
            &fs::read_to_string(definitions.join(format!("acn.azure.com_{plural}.yaml"))).unwrap(),
        );
    }
    let rights = Permission::of_ipam_role(true, true);
    let rule = |right: &Permission| json!({"apiGroups": [right.group], "resources": [right.resource], "verbs": [right.verb]});
    let least = api.kubeconfig_for("fairlead", rights.iter().map(rule).collect());
    let connect = async |path| {
        Cluster::connect(&Connection {
            kubeconfig: Some(path),
            ..Default::default()
        })
        .await
        .unwrap()
    };
    node.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let (cluster, admin) =
            runtime.block_on(async { (connect(least).await, connect(api.kubeconfig()).await) });
        fairlead_testkit::wait_until("the rights to take effect", TIMEOUT, || {
            runtime
                .block_on(cluster.missing_permissions(&rights, Some("n1")))
                .unwrap()
                .is_empty()
        });
        let apply = |cluster: &Cluster, requested, names: &[&str], uid: Option<&str>| {
            let spec = Spec {
                requested,
                not_in_use: names.iter().map(ToString::to_string).collect(),
            };
            runtime.block_on(cluster.apply_spec("n1", &spec, uid))
        };
        let config = json!({"apiVersion": "acn.azure.com/v1alpha", "kind": "NodeNetworkConfig",
            "metadata": {"name": "n1", "namespace": "kube-system"},
            "spec": {"requestedIPCount": 1, "availabilityZone": 2}});
        let stored = api.apply(&config);
        let uid = stored["metadata"]["uid"].as_str();
        let spec = || api.get(&config).unwrap()["spec"].take();

        apply(&cluster, 16, &["b", "a"], uid).unwrap();
        assert_eq!(
            spec(),
            json!({"requestedIPCount": 16, "ipsNotInUse": ["a", "b"], "availabilityZone": 2})
        );
        let managers = api.get(&config).unwrap()["metadata"]["managedFields"].take();
        let is_ours = |entry: &Value| entry["manager"] == "azure-cns" && entry["operation"] == "Apply";
        assert!(managers.as_array().unwrap().iter().any(is_ours), "{managers}");
        apply(&cluster, 32, &[], None).unwrap();
        assert_eq!(spec(), json!({"requestedIPCount": 32, "availabilityZone": 2}));
        api.patch(&config, &json!({"spec": {"ipsNotInUse": ["another manager's"]}}));
        apply(&cluster, 32, &[], uid).unwrap();
        assert_eq!(spec()["ipsNotInUse"], json!([]));

        // The administrator has the right to create one.
        api.delete(&config);
        assert!(apply(&admin, 48, &[], uid).is_err() && apply(&admin, 48, &[], None).is_err());
        assert_eq!(api.get(&config), None);
        api.apply(&config);
        assert!(apply(&admin, 48, &[], uid).is_err());
        assert_eq!(spec(), config["spec"]);

        let state = api.apply(
            &json!({"apiVersion": "acn.azure.com/v1alpha1", "kind": "ClusterSubnetState",
            "metadata": {"name": "pods", "namespace": "kube-system"}}),
        );
        let (reports, mut received) = mpsc::channel(8);
        let watcher = cluster.clone();
        let sender = reports.clone();
        runtime.spawn(async move { watcher.watch_subnet_states(&sender).await });
        let mut next = || loop {
            match runtime.block_on(async { tokio::time::timeout(TIMEOUT, received.recv()).await }) {
                Ok(Some(Report::Changes { mut changes, .. })) => break changes.remove(0),
                Ok(Some(Report::Stale { .. })) => {}
                other => panic!("{other:?}"),
            }
        };
        let pods = |exhausted| SubnetState {
            name: "pods".into(),
            exhausted,
        };
        assert_eq!(next(), Change::SubnetStates(Delta::Replace(vec![pods(false)])));
        api.patch_status(
            &state,
            &json!({"exhausted": true, "timestamp": "2026-01-01T00:00:00Z"}),
        );
        assert_eq!(next(), Change::SubnetStates(Delta::Put(pods(true))));
        api.delete(&state);
        assert_eq!(next(), Change::SubnetStates(Delta::Delete("pods".into())));

        api.create_pod("default/here", "n1", &[], &[]);
        api.create_pod("default/there", "n2", &[], &[]);
        runtime.spawn(async move { cluster.watch_local_pods("n1", &reports).await });
        let Change::LocalPods(Delta::Replace(local)) = next() else {
            panic!("no list of pods")
        };
        assert_eq!(
            local.iter().map(|pod| &*pod.name.name).collect::<Vec<_>>(),
            ["here"]
        );
    });
}
