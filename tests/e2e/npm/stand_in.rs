//! A stand-in for Azure NPM: chains and ipsets of its shape, among other programs' own.

use std::time::{Duration, SystemTime};

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{Agent, MissingPrerequisite, Netns, TIMEOUT, tool, wait_until};
use serde_json::{Value, json};

pub const JUMPS: usize = 3;
pub const CHAINS: [&str; 7] = [
    "AZURE-NPM",
    "AZURE-NPM-ACCEPT",
    "AZURE-NPM-EGRESS",
    "AZURE-NPM-INGRESS",
    "AZURE-NPM-INGRESS-2863311530",
    "AZURE-NPM-INGRESS-ALLOW-MARK",
    "AZURE-NPM-INRGESS-DROPS",
];
/// The kernel lists sets in this order, so a member comes ahead of its list.
pub const SETS: [&str; 4] = [PODS, CIDRS, "azure-npm-77", NAMESPACES];
pub const PODS: &str = "azure-npm-2173871756";
const CIDRS: &str = "azure-npm-0k3x9w1qz8m4n7b2v5c6";
const NAMESPACES: &str = "azure-npm-530439631";

pub struct Node {
    pub netns: Netns,
    backends: Vec<Iptables>,
}

impl Node {
    /// A node that has others' rules in these back ends, and others' sets, some with names much like NPM's.
    pub fn new(backends: &[&'static str]) -> Result<Self, MissingPrerequisite> {
        tool("ipset")?;
        let netns = Netns::new("npm")?;
        let backends = backends
            .iter()
            .map(|backend| Iptables::new(&netns, backend))
            .collect::<Result<_, _>>()?;
        let node = Self { netns, backends };
        node.netns.run(
            "for set in site azure-npm-keep-me azure-npm-UPPER; do
                 ipset create $set hash:net; ipset add $set 203.0.113.0/24
             done",
        );
        node.commit(&[
            ":KUBE-SERVICES - [0:0]",
            ":NOT-AZURE-NPM - [0:0]",
            "-A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES",
            "-A FORWARD -m comment --comment \"in place of -j AZURE-NPM\" -j NOT-AZURE-NPM",
            "-A NOT-AZURE-NPM -m set --match-set site src -j DROP",
        ]);
        for iptables in &node.backends {
            iptables.commit("nat", &[":AZURE-NPM-ELSEWHERE - [0:0]"]);
        }
        Ok(node)
    }

    pub fn write_npm_rules(&self) {
        self.netns.run(&format!(
            "ipset create {PODS} hash:net; ipset add {PODS} 198.18.0.5
             ipset create {CIDRS} hash:net; ipset add {CIDRS} 192.0.2.0/24; ipset add {CIDRS} 192.0.2.8/29 nomatch
             ipset create azure-npm-77 hash:ip,port; ipset add azure-npm-77 198.18.0.5,tcp:80
             ipset create {NAMESPACES} list:set; ipset add {NAMESPACES} {PODS}"
        ));
        let rules = format!(
            "-I FORWARD 2 -m conntrack --ctstate NEW -j AZURE-NPM
             -A FORWARD -j AZURE-NPM
             -A NOT-AZURE-NPM -m comment --comment \"a site's own \\\"shortcut\\\"\" -g AZURE-NPM-ACCEPT
             -A AZURE-NPM -j AZURE-NPM-INGRESS
             -A AZURE-NPM -j AZURE-NPM-EGRESS
             -A AZURE-NPM -j AZURE-NPM-ACCEPT
             -A AZURE-NPM-ACCEPT -j ACCEPT
             -A AZURE-NPM-EGRESS -m mark --mark 0x800/0x800 -j DROP
             -A AZURE-NPM-INGRESS -m set --match-set {PODS} dst -j AZURE-NPM-INGRESS-2863311530
             -A AZURE-NPM-INGRESS -m mark --mark 0x400/0x400 -j DROP
             -A AZURE-NPM-INGRESS-2863311530 -m set --match-set {NAMESPACES} src -j AZURE-NPM-INGRESS-ALLOW-MARK
             -A AZURE-NPM-INGRESS-2863311530 -m set --match-set {CIDRS} src -j AZURE-NPM-INGRESS-ALLOW-MARK
             -A AZURE-NPM-INGRESS-2863311530 -j MARK --set-mark 0x400/0x400
             -A AZURE-NPM-INGRESS-ALLOW-MARK -j MARK --set-mark 0x200/0x200
             -A AZURE-NPM-INGRESS-ALLOW-MARK -j AZURE-NPM-EGRESS"
        );
        let declared = CHAINS.map(|chain| format!(":{chain} - [0:0]"));
        self.commit(
            &declared
                .iter()
                .map(String::as_str)
                .chain(rules.lines().map(str::trim))
                .collect::<Vec<_>>(),
        );
    }

    pub fn commit(&self, lines: &[&str]) {
        for iptables in &self.backends {
            iptables.commit("filter", lines);
        }
    }

    /// Every rule of the filter and nat tables, and every set with its members.
    pub fn snapshot(&self) -> String {
        let rules = |iptables: &Iptables| {
            self.netns
                .run(&format!("iptables-{} --wait 30 -S", iptables.backend()))
                + &iptables.nat("-S")
        };
        self.backends.iter().map(rules).collect::<String>() + &self.netns.run("ipset save")
    }
}

pub fn npm_pod(name: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "kube-system", "name": name, "labels": {"k8s-app": "azure-npm"}},
        "spec": {"nodeName": node, "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]},
    })
}

/// NPM's pod on the agent's node, whose container started `age` seconds ago.
pub fn running_npm(age: u64) -> Value {
    let start = humantime::format_rfc3339_seconds(SystemTime::now() - Duration::from_secs(age)).to_string();
    npm_in_state(json!({"running": {"startedAt": start}, "waiting": null}))
}

pub fn crashed_npm() -> Value {
    npm_in_state(json!({"running": null, "waiting": {"reason": "CrashLoopBackOff"}}))
}

fn npm_in_state(state: Value) -> Value {
    let container = json!({"name": "main", "image": "none", "imageID": "", "ready": true, "restartCount": 0, "state": state});
    let mut pod = npm_pod("azure-npm", "n1");
    pod["status"] = json!({"phase": "Running", "containerStatuses": [container]});
    pod
}

#[track_caller]
pub fn wait_standing_by(agent: &Agent, expected: bool) {
    let line = if expected {
        "policy: standing by: Azure NPM enforces"
    } else {
        "policy: ready"
    };
    wait_until(line, TIMEOUT, || {
        agent.get("/readyz").body.contains(line) && agent.is_ready()
    });
    assert_eq!(
        agent.metric(r#"fairlead_standing_by{role="policy"}"#),
        Some(u8::from(expected).into())
    );
}
