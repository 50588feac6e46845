//! What the chart makes of the ipam role's values.

use fairlead_testkit::require;
use serde_json::{Value, json};

use super::helm::Helm;

#[test]
fn each_pool_mounts_only_what_it_needs() {
    let helm = require!(Helm::offline());
    let [state, deletes] = ["/var/run/azure-cns", "/var/run/azure-vnet/deleteIDs"];
    let generating = json!({"channelMode": "CRD", "enableCNIConflistGeneration": true,
        "CNIConflistScenario": "overlay", "CNIConflistFilepath": "/etc/cni/net.d/15-azure.conflist"});
    let cidrs = |roles| json!({"linux": {"roles": roles}, "ipam": {"pool": "pod-cidrs"}});
    let azure = |key: &str, value: Value| json!({"linux": {"roles": ["ipam"], key: value}});
    for (values, expected) in [
        (azure("cnsConfig", generating), vec![state, deletes]),
        (azure("cnsConfigMap", "cns-config".into()), vec![state, deletes]),
        (
            json!({"linux": {"roles": ["ipam"]}, "ipam": {"mountVarRun": true}}),
            vec![state, deletes, "/var/run"],
        ),
        (cidrs(json!(["ipam"])), vec![]),
        (cidrs(json!(["policy", "ipam"])), vec![]),
    ] {
        let chart = helm.render("", &values);
        // Every agent has the first five.
        assert_eq!(chart.host_paths()[5..], expected, "{values}");
        assert!(chart.args("linux").contains(&"--install-cni"), "{values}");
    }
}

#[test]
fn a_change_to_the_inline_configuration_replaces_the_pods() {
    let helm = require!(Helm::offline());
    let [before, after] = [false, true].map(|is_on| {
        let config = json!({"ChannelMode": "CRD", "ManageEndpointState": is_on});
        let chart = helm.render("", &json!({"windows": {"roles": ["ipam"], "cnsConfig": config}}));
        chart.get("DaemonSet", "fairlead-windows")["spec"]["template"].clone()
    });
    assert_ne!(before, after);
}

#[test]
fn values_with_which_no_pod_would_get_an_address_are_refused() {
    let helm = require!(Helm::offline());
    let crd = json!({"ChannelMode": "CRD"});
    let cidrs = json!({"pool": "pod-cidrs"});
    let inline = |config| json!({"linux": {"roles": ["ipam"], "cnsConfig": config}});
    let elsewhere = json!({"ChannelMode": "CRD", "EnableCNIConflistGeneration": true, "CNIConflistFilepath": "/a/b.conflist"});
    for (values, words) in [
        (
            json!({"linux": {"roles": ["ipam"]}, "ipam": cidrs, "cni": {"enabled": false}}),
            "needs cni.enabled",
        ),
        (
            json!({"windows": {"roles": ["ipam"]}, "ipam": cidrs}),
            "is for Linux",
        ),
        (
            json!({"linux": {"cnsConfigMap": "cns-config"}}),
            "needs ipam in linux.roles",
        ),
        (
            json!({"windows": {"roles": ["ipam"], "cnsConfigMap": "a", "cnsConfig": crd}}),
            "not both",
        ),
        (
            inline(json!({"ManageEndpointState": true})),
            "needs ChannelMode: CRD",
        ),
        (inline(elsewhere), "in cni.confDir"),
        (json!({"ipam": {"wireserver": false}}), "wireserver"),
        (json!({"ipam": {"grace": "0s"}}), "grace"),
    ] {
        helm.assert_refuses(&values, words);
    }
}
