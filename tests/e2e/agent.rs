//! The agent as a process: logs, endpoints, signals, the lock, flags and manifest reloads.
//!
//! None of this depends on the role, so it uses the one that runs on Linux.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use fairlead_testkit::iptables::{Iptables, NODE_IP, POD_SUBNET, snat_rules};
use fairlead_testkit::{
    Agent, AgentSpec, MissingPrerequisite, Netns, Signal, TIMEOUT, holds_for, repo_root, require, wait_until,
    write_then_rename,
};
use serde_json::Value;

const CHAIN: &str = "SWIFT-POSTROUTING";
const CONFIG: &str = "node-network-config.yaml";
const OTHER_IP: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 9);
/// This is long enough for a wrongly accepted snapshot to have reached the rules.
const SETTLE_TIME: Duration = Duration::from_millis(500);

/// A namespace, and a directory of manifests that starts with the example NodeNetworkConfig.
struct Node {
    netns: Netns,
    iptables: Iptables,
    manifests: PathBuf,
}

impl Node {
    fn new() -> Result<Self, MissingPrerequisite> {
        let netns = Netns::new("node")?;
        let node = Self {
            iptables: Iptables::new(&netns, "nft")?,
            manifests: netns.dir().join("manifests"),
            netns,
        };
        node.iptables.add_kubelet_hint();
        fs::create_dir(&node.manifests).unwrap();
        node.write(CONFIG, &config(NODE_IP));
        Ok(node)
    }

    fn write(&self, file: &str, text: &str) {
        write_then_rename(self.manifests.join(file), text);
    }

    fn agent_without_source(&self) -> AgentSpec {
        AgentSpec::new(&self.netns, env!("CARGO_BIN_EXE_fairlead")).roles("snat")
    }

    fn agent(&self) -> AgentSpec {
        self.agent_without_source().manifests(&self.manifests)
    }

    fn ready_agent(&self) -> Agent {
        let agent = self.agent().start();
        agent.wait_ready();
        agent
    }

    fn translates_to(&self, source: Ipv4Addr) -> bool {
        self.iptables.rules(CHAIN) == snat_rules(POD_SUBNET, source)
    }

    #[track_caller]
    fn wait_for_rules(&self, source: Ipv4Addr) {
        wait_until(&format!("rules that translate to {source}"), TIMEOUT, || {
            self.translates_to(source)
        });
    }
}

fn example(file: &str) -> String {
    fs::read_to_string(repo_root().join("examples").join(file)).unwrap()
}

fn config(node_ip: impl ToString) -> String {
    example(CONFIG).replace(&NODE_IP.to_string(), &node_ip.to_string())
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| text.contains(word)),
        "expected all of {words:?} in:\n{text}"
    );
}

#[track_caller]
fn wait_until_unready_for(agent: &Agent, words: &[&str]) {
    wait_until(&format!("/readyz to be a 503 with {words:?}"), TIMEOUT, || {
        let answer = agent.get("/readyz");
        answer.status == 503 && words.iter().all(|word| answer.body.contains(word))
    });
}

#[test]
fn off_a_terminal_every_line_is_a_json_record() {
    let node = require!(Node::new());
    let agent = node.ready_agent();
    node.write(CONFIG, &config("\"two\\nlines\""));
    assert_eq!(agent.wait_for_log(&["nodeIP"])["level"], "ERROR");
    agent.terminate();

    for line in agent.output().lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        assert!(
            ["timestamp", "level", "message"]
                .iter()
                .all(|key| record[key].is_string()),
            "{line}"
        );
    }
    let started = agent.wait_for_log(&["started"]);
    assert_eq!(
        [&started["node"], &started["roles"], &started["version"]],
        ["n1", "snat", env!("CARGO_PKG_VERSION")]
    );
}

#[test]
fn text_logs_are_plain_lines() {
    let node = require!(Node::new());
    let agent = node.agent().flag("--log-format", "text").start();
    agent.wait_ready();
    assert_mentions(&agent.output(), &["INFO", "started", "node=\"n1\""]);
    assert!(agent.logs().is_empty() && !agent.output().contains('\x1b'));
}

#[test]
fn readiness_says_what_it_waits_for_while_health_is_good() {
    let node = require!(Node::new());
    node.write(CONFIG, "");
    let agent = node.agent().start();
    wait_until_unready_for(&agent, &["snat: waiting for", CONFIG, "holds no objects"]);
    assert_eq!(agent.get("/healthz").status, 200);

    node.write(CONFIG, &example("cluster.yaml"));
    wait_until_unready_for(&agent, &["NodeNetworkConfig kube-system/n1", "there is none"]);
    assert_eq!(agent.metric(r#"fairlead_ready{role="snat"}"#), Some(0.0));
    assert!(!node.iptables.has_chain(CHAIN));

    node.write(CONFIG, &config(NODE_IP));
    agent.wait_ready();
    assert!(node.translates_to(NODE_IP), "ready before the rules are in force");
    assert_eq!(agent.get("/readyz").body, "snat: ready\n");
    assert_eq!(agent.metric(r#"fairlead_ready{role="snat"}"#), Some(1.0));
}

#[test]
fn an_api_server_that_is_down_leaves_the_agent_healthy_and_able_to_stop() {
    let node = require!(Node::new());
    let kubeconfig = node.netns.dir().join("kubeconfig");
    write_then_rename(
        &kubeconfig,
        "current-context: c\n\
         clusters: [{name: c, cluster: {server: 'http://127.0.0.1:6443'}}]\n\
         users: [{name: c, user: {}}]\n\
         contexts: [{name: c, context: {cluster: c, user: c}}]\n",
    );
    let agent = node.agent_without_source().kubeconfig(kubeconfig).start();
    wait_until_unready_for(&agent, &["NodeNetworkConfig", "refused"]);
    assert_eq!(agent.get("/healthz").status, 200);
    assert!(agent.metric("fairlead_source_errors_total") > Some(0.0));
    assert_eq!(agent.terminate().code(), Some(0));
}

#[test]
fn metrics_are_openmetrics_under_one_prefix() {
    let node = require!(Node::new());
    let agent = node.ready_agent();
    let scrape = agent.get("/metrics");
    assert_eq!(
        (scrape.status, scrape.content_type.as_str()),
        (200, "application/openmetrics-text")
    );
    assert!(scrape.body.ends_with("# EOF\n"));
    assert!(
        scrape
            .body
            .lines()
            .all(|line| line.starts_with('#') || line.starts_with("fairlead_"))
    );

    let build = format!(
        r#"fairlead_build_info{{version="{}"}}"#,
        env!("CARGO_PKG_VERSION")
    );
    assert_eq!(agent.metric(&build), Some(1.0));
    assert_eq!(agent.metric("fairlead_snat_writes_total"), Some(1.0));
    assert_eq!(agent.metric("fairlead_source_errors_total"), Some(0.0));
    assert_eq!(agent.get("/no-such-page").status, 404);
}

#[test]
fn a_signal_ends_the_agent_cleanly_and_leaves_the_rules() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let node = require!(Node::new());
        let agent = node.ready_agent();
        // A client that never finishes its request must hold up neither others nor the exit.
        let mut stalled = node.netns.enter(|| TcpStream::connect(agent.listen())).unwrap();
        stalled.write_all(b"GET /metrics HTTP/1.1\r\n").unwrap();
        assert_eq!(agent.get("/healthz").status, 200);

        agent.signal(signal);
        assert_eq!(agent.wait_exit().code(), Some(0), "after {signal}");
        agent.wait_for_log(&["stopping", signal.as_str()]);
        assert!(node.translates_to(NODE_IP));
    }
}

#[test]
fn a_second_copy_is_refused_until_the_first_is_killed() {
    let node = require!(Node::new());
    let first = node.ready_agent();
    let other_config = node.netns.dir().join("other.yaml");
    write_then_rename(&other_config, config(OTHER_IP));
    // Both use one port, as in a DaemonSet. The error must name the lock, and the port must come free too.
    let second = node
        .agent()
        .manifests(other_config)
        .flag("--listen", first.listen().to_string());

    assert_mentions(
        &second.startup_error(),
        &["another fairlead agent", second.state_dir().to_str().unwrap()],
    );
    assert!(first.is_ready() && node.translates_to(NODE_IP));

    first.kill();
    let _second = second.start();
    node.wait_for_rules(OTHER_IP);
}

#[test]
fn a_port_in_use_is_named_before_any_rule_is_written() {
    let node = require!(Node::new());
    let taken = node.netns.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_mentions(
        &node.agent().flag("--listen", &address).startup_error(),
        &[&address, "in use"],
    );
    assert!(!node.iptables.has_chain(CHAIN));
}

#[test]
fn saved_rules_do_not_wait_for_a_port_in_use() {
    let node = require!(Node::new());
    let first = node.agent().start();
    first.wait_ready();
    first.kill();
    node.iptables.nat("-F");
    let taken = node.netns.enter(|| TcpListener::bind(first.listen())).unwrap();
    let agent = node.agent().flag("--listen", first.listen().to_string()).start();
    agent.wait_for_log(&["cannot listen", "in use"]);
    wait_until("the rules", TIMEOUT, || !node.iptables.rules(CHAIN).is_empty());
    drop(taken);
    agent.wait_for_log(&["listening"]);
}

#[test]
fn saved_subnets_that_a_refused_save_left_behind_do_not_replace_later_rules() {
    let node = require!(Node::new());
    node.ready_agent().terminate();
    let file = node.agent().state_dir().join("snat.json");
    let stale = fs::read(&file).unwrap();
    fs::write(&file, r#"{"version":2,"state":{}}"#).unwrap();
    node.write(CONFIG, &config(OTHER_IP));
    node.ready_agent().terminate();

    fs::write(&file, stale).unwrap();
    node.write(CONFIG, "");
    let agent = node.agent().start();
    wait_until_unready_for(&agent, &["holds no objects"]);
    // Saved rules return after 2 s.
    holds_for("the later rules stay", Duration::from_secs(4), || {
        node.translates_to(OTHER_IP)
    });
}

#[test]
fn a_bad_flag_is_named_before_any_rule_is_written() {
    let node = require!(Node::new());
    let file = node.manifests.join(CONFIG);
    let file = file.to_str().unwrap();
    let cases: [(&str, &str, &[&str]); 12] = [
        ("--no-such-flag", "1", &["--no-such-flag"]),
        ("--node", "", &["--node"]),
        ("--node", "Node_1", &["--node", "Node_1", "lower-case"]),
        ("--roles", "snat,nat", &["--roles", "'nat'", "policy"]),
        ("--allow-to-node", "53/icmp", &["--allow-to-node", "ICMP"]),
        ("--listen", "9490", &["--listen", "9490"]),
        ("--iptables", "ebpf", &["--iptables", "ebpf", "legacy"]),
        ("--dns-ip", "2001:db8::53", &["--dns-ip", "2001:db8::53"]),
        ("--log-format", "xml", &["--log-format", "xml", "json"]),
        ("--kubeconfig", file, &["--kubeconfig", "--manifests"]),
        ("--manifests", "-", &["--manifests", "standard input"]),
        ("--state-dir", file, &["state directory", file]),
    ];
    for (flag, value, words) in cases {
        assert_mentions(&node.agent().flag(flag, value).startup_error(), words);
    }
    let absent = node.netns.dir().join("absent");
    let refusal = node.agent_without_source().kubeconfig(&absent).startup_error();
    assert_mentions(&refusal, &[absent.to_str().unwrap(), "No such file"]);
    assert!(!node.iptables.has_chain(CHAIN));
}

#[test]
fn a_bad_manifest_is_named_and_the_last_good_one_stays_in_force() {
    let node = require!(Node::new());
    let agent = node.ready_agent();
    let next = config(OTHER_IP);
    let cut_after = |text: &str| next[..next.find(text).unwrap() + text.len()].to_owned();
    let cases: [(String, &[&str]); 6] = [
        (
            config("198.51.100.400"),
            &[
                "kube-system/n1",
                "status.networkContainers[0].nodeIP",
                "198.51.100.400",
            ],
        ),
        (String::new(), &["holds no objects"]),
        (
            cut_after("subnetAddressSpace: 198.18."),
            &["status.networkContainers[0].subnetAddressSpace", "198.18."],
        ),
        (cut_after("v1alpha\n"), &["kind", "is missing"]),
        (cut_after("spec:") + "\0\0\0\0", &["NUL bytes"]),
        (
            "kind: Pod\nmetadata: {name: [\n".into(),
            &["yaml:2:", "unclosed bracket"],
        ),
    ];
    for (text, words) in cases {
        // The file is rewritten in place, as by an editor or an interrupted copy.
        fs::write(node.manifests.join(CONFIG), &text).unwrap();
        assert_eq!(agent.wait_for_log(&[&[CONFIG], words].concat())["level"], "ERROR");
        holds_for(&format!("the rules stay after {text:?}"), SETTLE_TIME, || {
            node.translates_to(NODE_IP)
        });
        assert!(agent.is_ready());
    }
    assert!(agent.metric(r#"fairlead_source_errors_total{resource="manifests"}"#) >= Some(6.0));
    assert_eq!(agent.metric("fairlead_snat_writes_total"), Some(1.0));

    node.write(CONFIG, &next);
    node.wait_for_rules(OTHER_IP);
    assert_eq!(agent.get("/readyz").body, "snat: ready\n");
}

#[test]
fn one_bad_file_holds_back_the_whole_snapshot() {
    let node = require!(Node::new());
    let agent = node.ready_agent();
    let errors = || agent.metric("fairlead_source_errors_total");
    node.write(
        "policy.yaml",
        &example("allow-cidr.yaml").replace("0.0/16", "0.0/33"),
    );
    agent.wait_for_log(&[
        "policy.yaml",
        "production/allow-cidr",
        "spec.ingress[0].from[0].ipBlock.cidr",
        "/33",
    ]);

    let before = errors();
    node.write(CONFIG, &config(OTHER_IP));
    wait_until("another reload to fail", TIMEOUT, || errors() > before);
    holds_for("the good file is not applied alone", SETTLE_TIME, || {
        node.translates_to(NODE_IP)
    });

    fs::remove_file(node.manifests.join("policy.yaml")).unwrap();
    node.wait_for_rules(OTHER_IP);
}

#[test]
fn a_directory_that_vanishes_is_read_again_when_it_returns() {
    let node = require!(Node::new());
    let agent = node.ready_agent();
    fs::remove_dir_all(&node.manifests).unwrap();
    agent.wait_for_log(&[node.manifests.to_str().unwrap(), "No such file"]);
    holds_for("the rules stay", SETTLE_TIME, || node.translates_to(NODE_IP));

    fs::create_dir(&node.manifests).unwrap();
    node.write(CONFIG, &config(OTHER_IP));
    node.wait_for_rules(OTHER_IP);
}

#[test]
fn a_mounted_config_map_is_followed_through_its_swapped_link() {
    let node = require!(Node::new());
    let path = |name: &str| node.manifests.join(name);
    let publish = |version: &str, node_ip| {
        fs::create_dir(path(version)).unwrap();
        fs::write(path(version).join(CONFIG), config(node_ip)).unwrap();
        symlink(version, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish("..1", NODE_IP);
    fs::remove_file(path(CONFIG)).unwrap();
    symlink(format!("..data/{CONFIG}"), path(CONFIG)).unwrap();
    let _agent = node.ready_agent();
    assert!(node.translates_to(NODE_IP));

    publish("..2", OTHER_IP);
    node.wait_for_rules(OTHER_IP);
}
