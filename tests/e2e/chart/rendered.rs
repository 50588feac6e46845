//! What the chart makes of its values, with no cluster.

use std::collections::BTreeSet;

use fairlead_k8s::cluster::Permission;
use fairlead_testkit::require;
use serde_json::{Value, json};

use super::helm::{CHART, Helm, Rendered};
use super::{TAINT, items, read, texts};

#[test]
fn by_default_both_systems_get_an_agent_with_few_privileges() {
    let helm = require!(Helm::offline());
    helm.run(&format!("helm lint --strict {CHART}"));
    let chart = helm.render("", &json!({}));
    let version = env!("CARGO_PKG_VERSION");
    for (os, tag) in [
        ("linux", version.into()),
        ("windows", format!("{version}-windows")),
    ] {
        let pod = chart.pod(os);
        let container = chart.container(os);
        assert_eq!(container["image"], format!("localhost/fairlead:{tag}"));
        assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/os": os}));
        assert_eq!(pod["tolerations"], json!([{"operator": "Exists"}]));
        assert_eq!(pod["priorityClassName"], "system-node-critical");
        assert_eq!(pod["dnsPolicy"], "Default");
        assert!(container["resources"]["requests"].is_object() && container["resources"]["limits"].is_null());
        assert!(chart.args(os).contains(&"--listen=127.0.0.1:9490"));
    }
    for set in chart.all("DaemonSet") {
        assert_eq!(set["spec"]["updateStrategy"]["rollingUpdate"]["maxSurge"], 0);
    }
    assert_eq!(
        chart.container("linux")["securityContext"],
        json!({
            "runAsUser": 0, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "seccompProfile": {"type": "RuntimeDefault"}, "seLinuxOptions": {"type": "spc_t", "level": "s0"},
            "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN", "NET_RAW"]},
        })
    );
    assert_eq!(
        chart.host_paths(),
        [
            "/var/lib/fairlead",
            "/run/fairlead",
            "/run/xtables.lock",
            "/etc/cni/net.d",
            "/opt"
        ]
    );
    assert_eq!(
        chart.pod("windows")["securityContext"]["windowsOptions"]["hostProcess"],
        true
    );
}

#[test]
fn every_linux_container_may_write_host_paths_under_selinux() {
    let helm = require!(Helm::offline());
    for (options, expected) in [
        ("", json!("spc_t")),
        ("--set uninstall.enabled=true", json!("spc_t")),
        (
            "--set linux.securityContext.seLinuxOptions.type=super_t",
            json!("super_t"),
        ),
        ("--set linux.securityContext.seLinuxOptions=null", Value::Null),
    ] {
        let chart = helm.render(options, &json!({}));
        let pod = chart.pod("linux");
        for container in items(&pod["containers"])
            .iter()
            .chain(items(&pod["initContainers"]))
        {
            assert_eq!(
                container["securityContext"]["seLinuxOptions"]["type"], expected,
                "{options}"
            );
        }
        assert!(!chart.pod("windows").to_string().contains("seLinux"));
    }
}

#[test]
fn the_values_for_aks_leave_the_node_closed() {
    let helm = require!(Helm::offline());
    let aks = format!("--values {CHART}/values-aks.yaml");
    let opens = |values| {
        let chart = helm.render(&aks, &values);
        ["linux", "windows"].map(|os| chart.args(os).concat().contains("--allow-to-node"))
    };
    assert_eq!(opens(json!({})), [false, false]);
    assert_eq!(opens(json!({"linux": {"allowToNode": ["all"]}})), [true, false]);
}

#[test]
fn each_system_can_have_a_mode_of_its_own() {
    let helm = require!(Helm::offline());
    for (values, linux, windows) in [
        (json!({"windows": {"mode": "off"}}), "enforce", "off"),
        (
            json!({"policy": {"mode": "audit"}, "linux": {"mode": "enforce"}}),
            "enforce",
            "audit",
        ),
        (
            json!({"policy": {"auditNamespaces": ["shop"]}, "linux": {"mode": "audit"}}),
            "audit",
            "enforce",
        ),
    ] {
        let chart = helm.render("", &values);
        for (os, mode) in [("linux", linux), ("windows", windows)] {
            assert!(
                chart.args(os).contains(&format!("--mode={mode}").as_str()),
                "{os}: {values}"
            );
        }
    }
}

#[test]
fn namespaces_are_exempted_from_the_source_check_on_linux() {
    let values = json!({"policy": {"sourceCheckExemptNamespaces": ["vpn", "vms"]}});
    let chart = require!(Helm::offline()).render("", &values);
    let is_exempt = |os| {
        chart
            .args(os)
            .contains(&"--source-check-exempt-namespaces=vpn,vms")
    };
    assert_eq!(["linux", "windows"].map(is_exempt), [true, false]);
}

#[test]
fn the_settings_of_domain_names_reach_linux_agents() {
    let values = json!({"policy": {"trustedResolvers": ["192.0.2.53", "2001:db8::53"], "dnsGrace": "5m"}});
    let chart = require!(Helm::offline()).render("", &values);
    for flag in ["--trusted-resolvers=192.0.2.53,2001:db8::53", "--dns-grace=5m"] {
        assert_eq!(
            ["linux", "windows"].map(|os| chart.args(os).contains(&flag)),
            [true, false]
        );
    }
}

#[test]
fn the_query_port_follows_the_metrics_port_and_never_keeps_an_agent_off_a_node() {
    let helm = require!(Helm::offline());
    for (values, port) in [
        (json!({"queryPort": null}), 9590),
        (json!({"listen": {"address": "0.0.0.0", "port": 9590}}), 9690),
        (json!({"listen": {"port": 65535}}), 65435),
        (json!({"queryPort": 7000}), 7000),
    ] {
        let chart = helm.render("", &values);
        for os in ["linux", "windows"] {
            let flag = format!("--query-address=127.0.0.1:{port}");
            assert!(chart.args(os).contains(&flag.as_str()), "{values}");
            // The scheduler takes each declared port for a hostPort.
            assert_eq!(items(&chart.container(os)["ports"]).len(), 1);
        }
    }
    helm.assert_refuses(&json!({"queryPort": 9490}), "queryPort");
}

#[test]
fn probes_follow_the_address_that_the_agent_listens_on() {
    let helm = require!(Helm::offline());
    for (values, listen, host) in [
        (
            json!({"monitoring": {"podMonitor": {"enabled": true}}}),
            "0.0.0.0:9490",
            json!("127.0.0.1"),
        ),
        (
            json!({"listen": {"address": "::1", "port": 9000}}),
            "[::1]:9000",
            json!("::1"),
        ),
        (json!({"listen": {"address": "::"}}), "[::]:9490", Value::Null),
    ] {
        let chart = helm.render("", &values);
        let container = chart.container("linux");
        assert!(
            chart
                .args("linux")
                .contains(&format!("--listen={listen}").as_str()),
            "{values}"
        );
        assert!(listen.ends_with(&format!(":{}", container["ports"][0]["containerPort"])));
        for probe in ["readinessProbe", "livenessProbe"] {
            assert_eq!(container[probe]["httpGet"]["host"], host, "{values}");
        }
    }
}

#[test]
fn a_mistake_in_the_values_is_refused_by_name() {
    let helm = require!(Helm::offline());
    let digest = format!("1.0@sha256:{}", "0".repeat(64));
    for (values, words) in [
        (json!({"role": ["policy"]}), "role"),
        (json!({"cni": {"enable": true}}), "enable"),
        (json!({"linux": {"resources": {"request": {}}}}), "request"),
        (json!({"linux": {"roles": []}}), "roles"),
        (json!({"windows": {"roles": ["snat"]}}), "roles"),
        (json!({"policy": {"mode": false}}), "mode"),
        (json!({"linux": {"allowToNode": ["dns"]}}), "allowToNode"),
        (
            json!({"linux": {"securityContext": {"privileged": true}}}),
            "privileged",
        ),
        (json!({"apiServer": {"url": "192.0.2.1:6443"}}), "url"),
        (json!({"snat": {"dnsIP": "192.0.2.300"}}), "dnsIP"),
        (json!({"cni": {"binDir": "opt/cni"}}), "binDir"),
        (json!({"rollout": {"maxUnavailable": 0}}), "maxUnavailable"),
        (
            json!({"startupTaint": {"key": "fairlead/not-ready:NoSchedule"}}),
            "key",
        ),
        (
            json!({"startupTaint": {"key": "node.kubernetes.io/not-ready"}}),
            "Kubernetes' own",
        ),
        (
            json!({"startupTaint": {"key": TAINT}, "linux": {"roles": ["snat"]}}),
            "startupTaint.key needs",
        ),
        (json!({"cni": {"platform": "k8s"}}), "platform"),
        (json!({"windows": {"mode": false}}), "mode"),
        (
            json!({"linux": {"enabled": false}, "windows": {"enabled": false}}),
            "both false",
        ),
        (json!({"image": {"tag": digest}}), "windowsTag"),
        (
            json!({"listen": {"address": "::1"}, "monitoring": {"podMonitor": {"enabled": true}}}),
            "loopback",
        ),
        (
            json!({"monitoring": {"prometheusRule": {"enabled": true, "without": ["Typo"]}}}),
            "no alert Typo",
        ),
    ] {
        helm.assert_refuses(&values, words);
    }
}

#[test]
fn each_account_has_just_the_permissions_that_doctor_asks_for() {
    let helm = require!(Helm::offline());
    let policy = [
        Permission::of_policy_role(),
        Permission::of_cluster_policies(),
        Permission::of_unsupported_policies(),
    ]
    .concat();
    let names = Permission::of_domain_names();
    let snat = Permission::of_snat_role();
    let taint = vec![Permission::PATCH_NODE];
    let [cidrs, azure, scarce] = [(false, false), (true, false), (true, true)]
        .map(|(azure, scarce)| Permission::of_ipam_role(azure, scarce));
    let inline = |scarce| json!({"roles": ["ipam"], "cnsConfig": {"ChannelMode": "CRD", "EnableSubnetScarcity": scarce}});
    for (values, linux, windows) in [
        (
            json!({"linux": inline(false), "windows": inline(true)}),
            vec![&azure],
            vec![&scarce],
        ),
        (
            json!({"linux": {"roles": ["ipam"], "cnsConfigMap": "a"}, "windows": {"roles": ["policy", "ipam"]}}),
            vec![&scarce, &snat],
            vec![&policy, &azure],
        ),
        (
            json!({"linux": {"roles": ["ipam"]}, "ipam": {"pool": "pod-cidrs"}, "cni": {"enabled": true}}),
            vec![&cidrs],
            vec![&policy],
        ),
        (json!({}), vec![&policy, &names], vec![&policy]),
        (json!({"linux": {"roles": ["snat"]}}), vec![&snat], vec![&policy]),
        (
            json!({"linux": {"roles": ["policy", "snat"]}, "startupTaint": {"key": TAINT}}),
            vec![&policy, &names, &snat, &taint],
            vec![&policy, &taint],
        ),
    ] {
        let chart = helm.render("", &values);
        for (os, needs) in [("linux", linux), ("windows", windows)] {
            let needed = needs
                .into_iter()
                .flatten()
                .map(|it| (it.namespace, it.group, it.resource, it.name, it.verb));
            assert_eq!(granted(&chart, os), needed.collect(), "{os} with {values}");
        }
    }
}

/// The namespace, group, resource, name and verb of a permission.
type Right<'a> = (Option<&'a str>, &'a str, &'a str, Option<&'a str>, &'a str);

fn granted<'a>(chart: &'a Rendered, os: &str) -> BTreeSet<Right<'a>> {
    let account = &chart.pod(os)["serviceAccountName"];
    let bindings = chart.all("ClusterRoleBinding").chain(chart.all("RoleBinding"));
    let mut rights = BTreeSet::new();
    for binding in bindings.filter(|it| items(&it["subjects"]).iter().any(|who| who["name"] == *account)) {
        let [kind, name] = ["kind", "name"].map(|key| binding["roleRef"][key].as_str().unwrap());
        let namespace = binding["metadata"]["namespace"].as_str();
        for rule in items(&chart.get(kind, name)["rules"]) {
            for group in texts(&rule["apiGroups"]) {
                for resource in texts(&rule["resources"]) {
                    rights.extend(texts(&rule["verbs"]).into_iter().map(|verb| {
                        (
                            namespace,
                            group,
                            resource,
                            rule["resourceNames"][0].as_str(),
                            verb,
                        )
                    }));
                }
            }
        }
    }
    rights
}

#[test]
fn the_schema_the_defaults_and_the_manual_have_the_same_values() {
    let schema: Value = serde_json::from_str(&read(&format!("{CHART}/values.schema.json"))).unwrap();
    let defaults: Value = serde_saphyr::from_str(&read(&format!("{CHART}/values.yaml"))).unwrap();
    let mut known = BTreeSet::new();
    collect_values(&schema, "", &mut known);
    // Helm passes it to every subchart.
    known.remove("global");
    for name in &known {
        assert!(
            defaults
                .pointer(&format!("/{}", name.replace('.', "/")))
                .is_some(),
            "{name} has no default"
        );
    }

    let manual = read("docs/reference/chart.md");
    let section = manual
        .split("\n## ")
        .find(|section| section.starts_with("Values"))
        .unwrap();
    let cells = section
        .lines()
        .filter_map(|row| row.strip_prefix("| `")?.split(" | ").next());
    let names = cells
        .flat_map(|cell| cell.split('`').step_by(2))
        .filter(|name| !name.is_empty());
    let described = names.flat_map(|name| ["linux.", "windows."].map(|os| name.replace("OS.", os)));
    assert_eq!(described.collect::<BTreeSet<_>>(), known);
}

/// A group of values refuses unknown keys. Anything else is a value.
fn collect_values(group: &Value, prefix: &str, names: &mut BTreeSet<String>) {
    for (key, schema) in group["properties"].as_object().unwrap() {
        if schema["additionalProperties"] == false {
            collect_values(schema, &format!("{prefix}{key}."), names);
        } else {
            names.insert(format!("{prefix}{key}"));
        }
    }
}
