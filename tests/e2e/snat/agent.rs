//! The `snat` role of a running agent, fed from manifests.

use std::fs::{self, File};
use std::time::Duration;

use fairlead_testkit::iptables::{Iptables, NODE_IP, Service, SnatNetwork, snat_rules};
use fairlead_testkit::{Agent, Signal, TIMEOUT, holds_for, require, wait_until, write_then_rename};
use serde_json::Value;

use super::fixture::{CHAIN, JUMP, Node, chain_of, container, container_in, network_config, wanted};

const SECOND_SUBNET: &str = "198.19.0.0/24";
/// This is shorter than the poll interval, so only a notification from the kernel can meet it.
const BEFORE_A_POLL: Duration = Duration::from_secs(3);
/// This is long enough for a pending check to begin.
const QUIET: Duration = Duration::from_millis(700);
const LONGER_THAN_A_POLL: Duration = Duration::from_secs(6);

fn second_container() -> Value {
    container_in(SECOND_SUBNET, "198.19.0.7")
}

fn both_subnets() -> Vec<String> {
    [wanted(), snat_rules(SECOND_SUBNET, NODE_IP)].concat()
}

#[track_caller]
fn wait_for_metric(agent: &Agent, selector: &str, value: f64) {
    wait_until(&format!("{selector} to be {value}"), TIMEOUT, || {
        agent.metric(selector) == Some(value)
    });
}

#[track_caller]
fn wait_for_rules(node: &Node, rules: &[String]) {
    wait_until(&format!("the rules {rules:?}"), TIMEOUT, || {
        node.active.rules(CHAIN) == rules
    });
}

/// The agent's first write is announced to it too, and causes a second check.
#[track_caller]
fn idle_agent(node: &Node) -> Agent {
    let agent = node.ready_agent();
    wait_until("the echo of the first write", TIMEOUT, || {
        agent.metric("fairlead_snat_checks_total") >= Some(2.0)
    });
    agent
}

#[test]
fn drift_on_nft_is_repaired_as_the_kernel_announces_it() {
    require!(fairlead_testkit::tool("nft"));
    let node = require!(Node::new("nft"));
    let agent = node.ready_agent();
    let drifts = [
        format!("iptables-nft -t nat -F {CHAIN}"),
        format!("iptables-nft -t nat -A {CHAIN} -j RETURN"),
        format!("iptables-nft -t nat -R {CHAIN} 1 -j RETURN"),
        "iptables-nft -t nat -F POSTROUTING".into(),
        "printf '*nat\n:SWIFT - [0:0]\n-I POSTROUTING -j SWIFT\nCOMMIT\n' | iptables-nft-restore -n".into(),
        "nft flush ruleset".into(),
    ];
    for (done, drift) in drifts.iter().enumerate() {
        node.netns.run(drift);
        wait_until(&format!("the repair of `{drift}`"), BEFORE_A_POLL, || {
            node.is_programmed() && node.active.rules("POSTROUTING")[0] == JUMP
        });
        wait_for_metric(&agent, "fairlead_snat_drift_repairs_total", done as f64 + 1.0);
    }
    // A drift that falls between the two reads of a check is repaired in two writes.
    let writes = node.writes().len() as f64;
    assert!((7.0..=13.0).contains(&writes), "{:?}", node.calls());
    let committed = agent
        .metric(r#"fairlead_snat_writes_total{backend="nft"}"#)
        .unwrap();
    assert!((7.0..=writes).contains(&committed), "{committed} of {writes}");
}

#[test]
fn drift_on_legacy_is_repaired_by_polling() {
    let node = require!(Node::new("legacy"));
    let _agent = node.ready_agent();
    node.active.nat("-F");
    wait_until("the repair", Duration::from_secs(10), || node.is_programmed());
}

#[test]
fn an_nft_node_whose_rules_do_not_change_starts_no_process() {
    let node = require!(Node::new("nft"));
    let network = require!(SnatNetwork::around(&node.netns));
    let _agent = idle_agent(&node);
    let calls = node.calls();
    assert_eq!(network.source_seen_by(Service::DnsUdp), NODE_IP);
    holds_for("no further call", LONGER_THAN_A_POLL, || node.calls() == calls);

    node.active
        .commit("nat", &chain_of("KUBE-SERVICES", &["-j RETURN"; 50]));
    wait_until("a check at the next poll", TIMEOUT, || node.calls() != calls);
}

#[test]
fn a_jump_that_exists_only_during_a_listing_is_still_repaired() {
    let node = require!(Node::new("nft"));
    let _agent = idle_agent(&node);
    node.interfere(&format!(
        r#"case $* in *'-S POSTROUTING') rm "$dir/hook"
           $program -t nat -A POSTROUTING {JUMP}; $program "$@"; $program -t nat -D POSTROUTING {JUMP}; exit;; esac"#
    ));
    node.active.nat("-F POSTROUTING");
    wait_until("the second write", TIMEOUT, || {
        node.writes().len() == 2 && node.is_programmed()
    });
}

#[test]
fn drift_is_repaired_when_its_notification_is_lost_in_a_flood() {
    let node = require!(Node::new("nft"));
    let agent = idle_agent(&node);
    let dropped = || -> u64 {
        let sockets = node.netns.run("cat /proc/net/netlink");
        sockets
            .lines()
            .filter_map(|socket| socket.split_whitespace().nth(8)?.parse::<u64>().ok())
            .sum()
    };
    agent.signal(Signal::SIGSTOP);
    wait_until("the agent's queue to overflow", TIMEOUT, || {
        for _ in 0..10 {
            node.active
                .commit("filter", &chain_of("NOISE", &["-j RETURN"; 400]));
        }
        dropped() > 0
    });
    node.active.nat("-F");
    agent.signal(Signal::SIGCONT);
    wait_until("the repair", BEFORE_A_POLL, || node.is_programmed());

    holds_for("the rules stay", QUIET, || node.is_programmed());
    node.active.nat("-F");
    wait_until("the next repair", BEFORE_A_POLL, || node.is_programmed());
    assert!(!agent.output().contains("polling"));
}

#[test]
fn a_restart_writes_nothing_and_an_exit_leaves_the_rules() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let network = require!(SnatNetwork::around(&node.netns));
        let agent = node.ready_agent();
        network.source_seen_by(Service::DnsUdp);
        assert!(agent.terminate().success());
        node.ready_agent().kill();
        assert_eq!(network.source_seen_by(Service::DnsUdp), NODE_IP);
        assert_eq!(
            (node.writes(), node.active.packets(CHAIN)),
            (vec![backend.into()], 2)
        );
    }
}

#[test]
fn rules_newer_than_the_saved_state_are_not_rolled_back_at_start() {
    let node = require!(Node::new("nft"));
    node.ready_agent().terminate();
    node.describe(&[container(), second_container()]);
    node.apply();
    let _agent = node.ready_agent();
    assert_eq!(
        (node.active.rules(CHAIN), node.writes().len()),
        (both_subnets(), 2)
    );
}

#[test]
fn a_container_that_goes_loses_its_rules() {
    let node = require!(Node::new("nft"));
    node.describe(&[container(), second_container()]);
    let agent = node.ready_agent();
    assert_eq!(node.active.rules(CHAIN), both_subnets());
    assert_eq!(agent.metric("fairlead_snat_rules"), Some(6.0));

    node.describe(&[container()]);
    wait_for_rules(&node, &wanted());
    node.describe(&[container_in("2001:db8::/64", "2001:db8::5")]);
    wait_for_rules(&node, &[]);
    wait_for_metric(&agent, "fairlead_snat_rules", 0.0);
    assert_eq!(agent.metric("fairlead_snat_drift_repairs_total"), Some(0.0));
}

#[test]
fn with_no_saved_state_and_no_status_the_rules_of_others_are_left() {
    let node = require!(Node::new("nft"));
    node.apply();
    let mut config = network_config(&[]);
    config["status"] = Value::Null;
    write_then_rename(node.manifest(), config.to_string());
    fs::create_dir(node.agent().state_dir()).unwrap();
    fs::write(
        node.agent().state_dir().join("snat.json"),
        r#"{"version":1,"state":{"subn"#,
    )
    .unwrap();

    let agent = node.agent().manifests(node.manifest()).start();
    agent.wait_for_log(&["snat.json", "damaged"]);
    wait_until("/readyz to say why", TIMEOUT, || {
        agent.get("/readyz").body.contains("not filled in yet")
    });
    holds_for("nothing is written", QUIET, || {
        node.writes().len() == 1 && !agent.is_ready()
    });
}

#[test]
fn a_held_xtables_lock_stalls_only_the_rules() {
    let node = require!(Node::new("legacy"));
    let lock = File::open(node.netns.xtables_lock()).unwrap();
    lock.lock().unwrap();
    let agent = node.agent().manifests(node.manifest()).start();
    wait_until("/readyz to blame the lock", TIMEOUT, || {
        assert_eq!(agent.get("/healthz").status, 200);
        agent.get("/readyz").body.contains("xtables lock")
    });
    assert_eq!(
        node.writes(),
        [""; 0],
        "the rules went to the back end that could be read"
    );

    lock.unlock().unwrap();
    agent.wait_ready();
    assert!(node.is_programmed());
}

#[test]
fn a_hung_iptables_delays_neither_health_nor_the_exit() {
    let node = require!(Node::new("nft"));
    node.interfere("exec sleep 60");
    let agent = node.agent().manifests(node.manifest()).start();
    wait_until("a call to hang", TIMEOUT, || !node.calls().is_empty());
    assert_eq!((agent.get("/healthz").status, agent.is_ready()), (200, false));
    assert!(agent.terminate().success());
    assert_eq!(
        node.calls().len(),
        1,
        "the agent waited for that call to time out"
    );
}

#[test]
fn a_failed_write_is_reported_and_retried_and_the_update_is_kept() {
    let node = require!(Node::new("nft"));
    let agent = node.ready_agent();
    node.interfere("case $program in *-restore) echo 'out of memory' >&2; exit 2;; esac");
    node.describe(&[container(), second_container()]);
    wait_until("/readyz to say why", TIMEOUT, || {
        agent.get("/readyz").body.contains("out of memory")
    });
    assert!(agent.metric(r#"fairlead_snat_failures_total{stage="active"}"#) > Some(0.0));
    assert_eq!(agent.metric("fairlead_snat_config_usable"), Some(1.0));
    assert!(
        fs::read_to_string(node.agent().state_dir().join("snat.json"))
            .unwrap()
            .contains(SECOND_SUBNET)
    );
    assert_eq!(node.active.rules(CHAIN), wanted());

    node.interfere("");
    agent.wait_ready();
    assert_eq!(node.active.rules(CHAIN), both_subnets());
}

#[test]
fn the_agent_reports_a_shadowing_rule_while_it_is_there() {
    let node = require!(Node::new("nft"));
    let agent = node.ready_agent();
    node.active.nat("-I POSTROUTING -j MASQUERADE");
    agent.wait_for_log(&["WARN", "-A POSTROUTING -j MASQUERADE"]);
    wait_for_metric(&agent, "fairlead_snat_shadowing_rules", 1.0);
    assert_eq!(node.active.rules("POSTROUTING"), ["-j MASQUERADE", JUMP]);
    node.active.nat("-D POSTROUTING 1");
    wait_for_metric(&agent, "fairlead_snat_shadowing_rules", 0.0);
}

#[test]
fn a_shadowing_rule_in_a_called_chain_is_found_by_polling() {
    let node = require!(Node::new("nft"));
    node.active.commit(
        "nat",
        &[":IP-MASQ-AGENT - [0:0]", "-A POSTROUTING -j IP-MASQ-AGENT"],
    );
    let agent = idle_agent(&node);
    node.active.nat("-A IP-MASQ-AGENT -j MASQUERADE");
    wait_until("the report", Duration::from_secs(10), || {
        agent.metric("fairlead_snat_shadowing_rules") == Some(1.0)
    });
}
