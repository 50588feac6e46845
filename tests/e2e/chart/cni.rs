//! What the chart makes of the CNI plugin's values, on each platform.

use fairlead_testkit::require;
use serde_json::{Value, json};

use super::helm::{Helm, Rendered};

fn flags<'a>(chart: &'a Rendered, os: &str) -> Vec<&'a str> {
    let mut args = chart.args(os);
    args.retain(|arg| arg.contains("cni"));
    args
}

#[test]
fn the_plugin_is_on_unless_turned_off_and_then_the_agent_can_remove_its_conflist() {
    let helm = require!(Helm::offline());
    let is_off =
        |chart: &Rendered| ["linux", "windows"].map(|os| flags(chart, os).contains(&"--install-cni=false"));
    for (values, expected) in [
        (json!({}), [false, false]),
        (json!({"cni": {"enabled": false}}), [true, true]),
        (json!({"windows": {"cni": {"enabled": false}}}), [false, true]),
        (json!({"linux": {"roles": ["snat"]}}), [true, false]),
    ] {
        let chart = helm.render("", &values);
        assert_eq!(is_off(&chart), expected, "{values}");
        assert!(flags(&chart, "linux").contains(&"--cni-conf-dir=/etc/cni/net.d"));
        assert_eq!(chart.host_paths()[3], "/etc/cni/net.d");
        // Turning it off must help where the binary's directory cannot be mounted.
        assert_eq!(chart.host_paths().len() == 4, expected[0], "{values}");
        // That flag would make a wrong directory keep the start-up taint on.
        assert!(!flags(&chart, "linux").contains(&"--install-cni"));
    }
    let chart = helm.render(
        "",
        &json!({"cni": {"exemptNamespaces": []}, "linux": {"stateDir": "/data/f"}}),
    );
    for arg in ["--cni-exempt-namespaces=", "--host-state-dir=/data/f"] {
        assert!(chart.args("linux").contains(&arg), "{arg}");
    }
}

#[test]
fn each_platform_gets_its_own_directories() {
    let helm = require!(Helm::offline());
    let [bin, conf] = ["/opt/cni/bin", "/etc/cni/net.d"];
    let gke = "/home/kubernetes/bin";
    let [k3s_bin, k3s_conf] = [
        "/var/lib/rancher/k3s/data/cni",
        "/var/lib/rancher/k3s/agent/etc/cni/net.d",
    ];
    // Each row ends with the two directories, and with what is mounted for the first.
    for (version, cni, [bin, conf, mount]) in [
        ("v1.34.1", json!({}), [bin, conf, "/opt"]),
        ("v1.34.1", json!({"binDir": bin}), [bin, conf, bin]),
        ("v1.34.1+k3s1", json!({}), [k3s_bin, k3s_conf, k3s_bin]),
        (
            "v1.34.1+k3s1",
            json!({"platform": "standard"}),
            [bin, conf, "/opt"],
        ),
        ("v1.34.1+k3s1", json!({"confDir": "/a"}), [k3s_bin, "/a", k3s_bin]),
        ("v1.34.1+rke2r1", json!({}), [bin, conf, "/opt"]),
        ("v1.34.1-gke.100", json!({}), [gke, conf, gke]),
        ("v1.34.1-gke.100", json!({"binDir": bin}), [gke, conf, gke]),
        ("v1.34.1", json!({"platform": "gke"}), [gke, conf, gke]),
    ] {
        let chart = helm.render(&format!("--kube-version {version}"), &json!({"cni": cni}));
        let expected = [format!("--cni-bin-dir={bin}"), format!("--cni-conf-dir={conf}")];
        assert_eq!(flags(&chart, "linux")[1..], expected, "{version} {cni}");
        assert_eq!(chart.host_paths()[3..], [conf, mount], "{version} {cni}");
    }

    let on_windows = |values: Value| flags(&helm.render("", &values), "windows")[1..].join(" ");
    assert_eq!(on_windows(json!({"cni": {"binDir": "/a", "confDir": "/b"}})), "");
    assert_eq!(
        on_windows(json!({"cni": {"platform": "rke2"}, "windows": {"cni": {"confDir": r"D:\cni"}}})),
        r"--cni-bin-dir=C:\var\lib\rancher\rke2\bin --cni-conf-dir=D:\cni"
    );
    helm.assert_refuses(&json!({"windows": {"cni": {"binDir": bin}}}), "binDir");
}

/// `--reuse-values` replaces the defaults with those of the installed chart.
#[test]
fn the_values_of_the_first_release_still_render() {
    let absent = json!({
        "cni": {"enabled": false, "platform": null, "binDir": "/opt/cni/bin", "confDir": "/etc/cni/net.d"},
        "policy": {"sourceCheckExemptNamespaces": null, "trustedResolvers": null, "dnsGrace": null},
        "linux": {"mode": null},
        "windows": {"mode": null, "cni": null},
    });
    let chart = require!(Helm::offline()).render("", &absent);
    for os in ["linux", "windows"] {
        for arg in ["--mode=enforce", "--install-cni=false"] {
            assert!(chart.args(os).contains(&arg), "{os} {arg}");
        }
    }
}
