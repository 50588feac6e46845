//! The chart with every option on, against a real API server. No pod runs here: the test starts each
//! system's binary with the container's arguments and a token of the pod's account.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fairlead_testkit::hns::{DIR_VARIABLE, Effect, Fault, Hns, Verb, error};
use fairlead_testkit::{
    Agent, AgentSpec, ApiServer, DNS_IP, IMDS_IP, Netns, Process, TIMEOUT, Wine, require, wait_until,
};
use serde_json::{Value, json};

use super::helm::{CHART, Helm, Rendered};
use super::{FAIRLEAD, TAINT, define, items, monitoring, publish_network_config, read};

const OTHER_TAINT: &str = "example.com/reserved";

struct Fixture {
    api: ApiServer,
    netns: Netns,
}

#[test]
fn the_api_server_and_both_binaries_take_what_the_chart_renders() {
    let netns = require!(Netns::new("chart"));
    let wine = require!(Wine::new(&netns));
    let fixture = Fixture {
        api: require!(ApiServer::start(&netns)),
        netns,
    };
    let helm = require!(Helm::on(&fixture.netns, &fixture.api.kubeconfig()));
    let mut values = fixture.prepare();
    let aks = format!("--values {CHART}/values-aks.yaml");
    // Helm applies on the server, which refuses unknown fields.
    let notes = helm.apply(&aks, &values);
    assert!(
        notes.contains("It refuses while fairlead") && notes.contains("keepSnat"),
        "{notes}"
    );
    let chart = helm.render(&aks, &values);

    fs::create_dir(fixture.netns.dir().join("azure")).unwrap();
    let hns = Hns::new(&fixture.netns.dir().join("hns"));
    let mut exe = wine.fairlead();
    exe.env(DIR_VARIABLE, hns.dir());
    let linux = fixture.as_in_pod(AgentSpec::new(&fixture.netns, FAIRLEAD), &chart, "linux", "n1");
    let windows = fixture.as_in_pod(
        AgentSpec::from_command(&fixture.netns, &exe),
        &chart,
        "windows",
        "w1",
    );
    an_agent_may_change_only_the_taint_of_its_own_node(&fixture, &fixture.kubeconfig("linux", "n1"));

    // Damaged state and a failing HNS bring out the metrics that count them.
    fs::create_dir(linux.state_dir()).unwrap();
    fs::write(linux.state_dir().join("policy.json"), "{").unwrap();
    let on_linux = fixture.serve(&linux, "n1", |agent| {
        agent.metric("fairlead_denied_packets_total").is_some()
    });
    let on_windows = fixture.serve(&windows, "w1", |agent| {
        hns.set_faults([Fault::on_all(
            Verb::Enumerate,
            Effect::Fail(error::PORT_NOT_FOUND),
        )]);
        agent.metric("fairlead_hns_errors_total").is_some()
    });
    hns.set_faults([]);
    let served = on_linux + &on_windows;
    monitoring::assert_queries_fit(&served);
    crate::manual::metrics::assert_page_fits(&served);

    values["uninstall"] = json!({"enabled": true, "keepSnat": true, "removePlugin": true});
    assert!(
        helm.apply(&aks, &values)
            .contains("rollout status daemonset/fairlead-windows")
    );
    let chart = helm.render(&aks, &values);
    fixture.uninstall(fixture.netns.command(FAIRLEAD), &chart.args("linux"), &linux);
    fixture.uninstall(exe, &chart.args("windows"), &windows);
    assert!(
        fixture
            .netns
            .run("iptables-nft -t nat -S")
            .contains("-j SWIFT-POSTROUTING")
    );
}

fn an_agent_may_change_only_the_taint_of_its_own_node(fixture: &Fixture, kubeconfig: &Path) {
    let agent = Helm::on(&fixture.netns, kubeconfig).unwrap();
    let token = agent.run("kubectl config view --raw --output jsonpath={.users[0].user.token}");
    let ca = fixture
        .api
        .kubeconfig()
        .with_file_name("ca.crt")
        .display()
        .to_string();
    // `kubectl patch` would first need the right to get the Node.
    let try_patch = |name: &str, patch: Value| {
        fixture.netns.run(&format!(
            "curl -s --cacert '{ca}' --noproxy '*' -X PATCH -H 'Authorization: Bearer {token}' -d '{patch}' \
             -H 'Content-Type: application/merge-patch+json' https://127.0.0.1:6443/api/v1/nodes/{name}?dryRun=All"
        ))
    };
    let keeping = |keys: &[&str]| json!({"spec": {"taints": taints(keys)}});
    wait_until("the admission policy to be in force", TIMEOUT, || {
        try_patch("w1", keeping(&[OTHER_TAINT])).contains("only its own Node")
    });
    let rest = taints(&[OTHER_TAINT]);
    for (patch, words) in [
        (keeping(&[OTHER_TAINT]), r#""kind": "Node""#),
        (keeping(&[]), "only remove the taint"),
        (
            keeping(&[OTHER_TAINT, "example.com/new"]),
            "only remove the taint",
        ),
        (
            json!({"spec": {"taints": rest, "unschedulable": true}}),
            "but its taints",
        ),
        (
            json!({"spec": {"taints": rest}, "metadata": {"labels": {"fairlead/mode": "off"}}}),
            "but its taints",
        ),
        (
            json!({"spec": {"taints": rest}, "metadata": {"labels": null}}),
            "but its taints",
        ),
    ] {
        let answer = try_patch("n1", patch.clone());
        assert!(answer.contains(words), "{patch}: {answer}");
    }
}

impl Fixture {
    /// Prepares the cluster, and returns the chart's values.
    fn prepare(&self) -> Value {
        for kind in ["PodMonitor", "PrometheusRule"] {
            define(&self.api, "monitoring.coreos.com", "v1", kind);
        }
        publish_network_config(&self.api, "192.0.2.1");
        self.api
            .apply_yaml(&read("examples/node-network-config.yaml").replace("name: n1", "name: w1"));
        for name in ["n1", "w1"] {
            self.api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": "a"}}}));
            self.api.patch(
                &node(name),
                &json!({"spec": {"taints": taints(&[TAINT, OTHER_TAINT])}}),
            );
        }
        self.api.create_namespace("production", &[]);
        self.api
            .create_pod("production/web", "n1", &[("app", "web")], &["198.18.0.5"]);
        self.api.apply_yaml(&read("examples/allow-cidr.yaml"));

        let cni = self.netns.dir().join("cni");
        let conflist = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]});
        fs::create_dir(&cni).unwrap();
        fs::write(cni.join("10-pods.conflist"), conflist.to_string()).unwrap();
        // As on a node whose plugins are links to a directory that the pod does not mount.
        std::os::unix::fs::symlink("/nonexistent/ptp", cni.join("ptp")).unwrap();
        let system = |roles| {
            json!({
                "roles": roles, "allowToNode": ["53/udp", "8000-8080/tcp"], "extraArgs": ["--resync=200ms"],
                "extraEnv": [{"name": "NO_COLOR", "value": "1"}], "nodeSelector": {"pool": "a"},
                "podLabels": {"team": "net"}, "podAnnotations": {"example.com/note": "a: b"},
                "resources": {"limits": {"memory": "1Gi"}},
                "cnsConfig": {"ChannelMode": "CRD", "ManageEndpointState": true, "IPv6PrefixClamp": 124},
            })
        };
        let on = json!({"enabled": true, "labels": {"release": "prometheus"}});
        json!({
            "image": {"pullSecrets": ["registry"]},
            "apiServer": {"url": "https://127.0.0.1:6443"},
            "policy": {"mode": "audit", "auditNamespaces": ["staging", "test"], "sourceCheckExemptNamespaces": ["vpn"],
                "trustedResolvers": ["192.0.2.53", "2001:db8::53"], "dnsGrace": "5m"},
            "cni": {"enabled": true, "binDir": cni, "confDir": format!("{}/.", cni.display()), "exemptNamespaces": ["a", "*"]},
            "snat": {"iptables": "nft", "dnsIP": DNS_IP, "imdsIP": IMDS_IP},
            "startupTaint": {"key": TAINT},
            "ipam": {"wireserver": "off", "grace": "90s"},
            "linux": system(json!(["policy", "snat", "ipam"])), "windows": system(json!(["policy", "ipam"])),
            "rollout": {"maxUnavailable": 2}, "log": {"level": "debug", "format": "text"},
            "monitoring": {"podMonitor": on, "prometheusRule": on, "dashboard": on},
        })
    }

    /// Its token is bound to a pod on that node, as kubelet's would be.
    fn kubeconfig(&self, os: &str, node: &str) -> PathBuf {
        let name = format!("fairlead-{os}");
        self.api.apply(&json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "kube-system", "name": name},
            "spec": {"nodeName": node, "serviceAccountName": name, "containers": [{"name": "main", "image": "none"}]},
        }));
        let path = self.netns.dir().join(&name);
        fs::copy(self.api.kubeconfig(), &path).unwrap();
        let admin = Helm::on(&self.netns, &path).unwrap();
        let token = admin.run(&format!(
            "kubectl create token {name} --bound-object-kind Pod --bound-object-name {name}"
        ));
        admin.run(&format!("kubectl config set-credentials admin --token {token}"));
        path
    }

    fn as_in_pod(&self, spec: AgentSpec, chart: &Rendered, os: &str, node: &str) -> AgentSpec {
        let args = chart.args(os);
        assert_eq!(args[0], "agent");
        let spec = spec
            .flag("--node", node)
            .flag("--state-dir", self.netns.dir().join(os));
        args[1..]
            .iter()
            .fold(
                spec.kubeconfig(self.kubeconfig(os, node)),
                |spec, arg| match arg.split_once('=') {
                    Some((name @ "--cns-config", path)) => spec.flag(name, self.mounted(chart, os, path)),
                    Some((name, value)) => spec.flag(name, value),
                    None => spec.switch(arg),
                },
            )
    }

    /// A copy of the file that a ConfigMap's volume puts at `path` in the container.
    fn mounted(&self, chart: &Rendered, os: &str, path: &str) -> PathBuf {
        let (dir, key) = path
            .trim_start_matches("%CONTAINER_SANDBOX_MOUNT_POINT%")
            .rsplit_once('/')
            .unwrap();
        let mount = items(&chart.container(os)["volumeMounts"])
            .iter()
            .find(|it| it["mountPath"] == dir);
        let volume = items(&chart.pod(os)["volumes"])
            .iter()
            .find(|it| it["name"] == mount.unwrap()["name"]);
        let map = chart.get(
            "ConfigMap",
            volume.unwrap()["configMap"]["name"].as_str().unwrap(),
        );
        let copy = self.netns.dir().join(format!("{os}-{key}"));
        fs::write(&copy, map["data"][key].as_str().unwrap()).unwrap();
        copy
    }

    /// Runs an agent until it has done its work and `is_done`, and returns its metrics.
    fn serve(&self, spec: &AgentSpec, name: &str, is_done: impl Fn(&Agent) -> bool) -> String {
        let agent = spec.start();
        agent.wait_ready();
        wait_until("the taint to go", TIMEOUT, || {
            self.api.get(&node(name)).unwrap()["spec"]["taints"] == taints(&[OTHER_TAINT])
        });
        wait_until("the last of the metrics", TIMEOUT, || is_done(&agent));
        let metrics = agent.get("/metrics").body;
        wait_until("the query port", TIMEOUT, || {
            agent.output().contains("serving queries")
        });
        let ask = |route| {
            self.netns.run(&format!(
                "curl -sf --noproxy '*' http://127.0.0.1:9590/v1/{route}"
            ))
        };
        assert!(ask("status").contains(&format!(r#""node":"{name}""#)));
        assert_eq!(
            ask("flows").contains("Windows nodes record nothing"),
            name == "w1"
        );
        agent.kill();
        wait_until("its port to close", TIMEOUT, || {
            self.netns
                .run("ss -Hltn sport = :9490 or sport = :9590")
                .is_empty()
        });
        metrics
    }

    fn uninstall(&self, mut program: Command, args: &[&str], agent: &AgentSpec) {
        // Each path that the chart leaves at its default would be this machine's own.
        let paths = agent.uninstall_arguments();
        let is_set = |flag: &str| args.iter().any(|arg| arg.starts_with(flag));
        let unset = paths[1..]
            .chunks(2)
            .filter(|pair| !is_set(pair[0].to_str().unwrap()));
        let mut process = Process::spawn("uninstall", program.args(args).args(unset.flatten()));
        wait_until("the node to be clean", TIMEOUT, || {
            assert_eq!(process.exit_status(), None);
            !self
                .netns
                .run("curl -sf --noproxy '*' http://127.0.0.1:9490/readyz || true")
                .is_empty()
        });
        assert!(!agent.state_dir().exists());
    }
}

fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
}

fn taints(keys: &[&str]) -> Value {
    keys.iter()
        .map(|key| json!({"key": key, "effect": "NoSchedule"}))
        .collect()
}
