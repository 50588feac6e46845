//! What the agent writes to the kernel, and when it writes nothing.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::{COMMITS, FAILED_COMMITS, Fixture, REPAIRS, on_port, suspend, tcp, wait_for_all};
use super::neighbours::add_service;
use super::objects::*;
use super::ruleset::{self, TABLE, nft, writes_during};

const NOTHING: [&str; 0] = [];

#[test]
fn others_writes_cause_no_rewrite_and_their_rules_stay() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.pod(2);
    // The same name in another family is another table.
    nft(
        fixture.netns(),
        "table ip fairlead { chain c { type filter hook forward priority 0; tcp dport 81 drop; }; }",
    );
    fixture.stage([link("client", "web", 80), link("client", "web", 81)].concat());
    fixture.apply([local("web", &web), local("client", &client)]);

    let netns = fixture.netns().clone();
    let writes = writes_during(&netns, || {
        for _ in 0..3 {
            add_service(&fixture, &web, 80);
            nft(
                &netns,
                "table inet proxy { set s { type ipv4_addr; elements = { 192.0.2.1 }; }; }",
            );
            nft(&netns, "delete table inet proxy");
        }
        // By the time it has made this change, the agent has heard of the others.
        fixture.apply([]);
    });
    assert!(
        writes
            .iter()
            .all(|line| line.contains(" element ") && line.contains("198.19.")),
        "{writes:#?}"
    );
    assert_eq!(fixture.count(REPAIRS), 0);

    let others = || netns.run("nft list table ip fairlead; iptables-nft -t nat -S; ip6tables-nft -t nat -S");
    let before = others();
    nft(&netns, &format!("delete table {TABLE}"));
    wait_until("a repair", TIMEOUT, || fixture.count(REPAIRS) > 0);
    fixture.stop();
    assert_eq!(others(), before);
    assert_answered(&tcp(&client, &web, 80));
    // Our accept does not overrule their drop.
    assert_dropped(&tcp(&client, &web, 81)[..1]);
}

#[test]
fn a_restart_writes_nothing_with_or_without_saved_state() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    let blocks = json!([except("203.0.113.0/24", &["203.0.113.8/29"]), cidr("::/0")]);
    let ports = json!([{"port": 1, "endPort": 9}, {"port": 80}, {"protocol": "SCTP"}]);
    fixture.stage(link("client", "web", 80));
    fixture.stage([egress("blocks", "web", json!([{"to": blocks, "ports": ports}]))]);
    fixture.apply([local("web", &web), remote("client", &client)]);

    let writes = writes_during(&fixture.netns().clone(), || {
        for forget in [false, true] {
            fixture.stop();
            if forget {
                fs::remove_dir_all(fixture.spec.state_dir()).unwrap();
            }
            fixture.launch();
            fixture.agent().wait_ready();
            assert_eq!((fixture.count(COMMITS), fixture.count(REPAIRS)), (0, 0));
        }
        fixture.stop();
    });
    assert_eq!(writes, NOTHING);
    assert_answered(&on_port(&client, &web, 80));
    assert_dropped(&on_port(&client, &web, 81));
}

#[test]
fn after_failed_updates_the_latest_policy_is_enforced() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let first = fixture.remote_at(&["203.0.113.1"]);
    let second = fixture.remote_at(&["203.0.113.2"]);
    let all_but = |address| allow("web", "web", except("203.0.113.0/24", &[address]), 80);
    fixture.apply([local("web", &web), all_but("203.0.113.1/32")]);
    assert_dropped(&tcp(&first, &web, 80));

    // The kernel refuses every write to a table that another process owns, until that one exits.
    suspend(fixture.agent());
    let mut nft = fixture.netns().command("nft");
    let mut owner = nft
        .arg("--interactive")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut commands = owner.stdin.take().unwrap();
    writeln!(
        commands,
        "delete table {TABLE}; add table {TABLE} {{ flags owner; }}"
    )
    .unwrap();
    wait_until("the table to be taken", TIMEOUT, || {
        ruleset::text(fixture.netns()).contains("owner")
    });
    fixture.agent().signal(Signal::SIGCONT);
    fixture.stage([
        all_but("203.0.113.2/32"),
        for_all(ingress("elsewhere/another", "", json!([]))),
    ]);
    let policies = fixture.count("fairlead_policies");
    fixture.write();
    wait_until("the edit to be read", TIMEOUT, || {
        fixture.count("fairlead_policies") > policies
    });
    wait_until("the failure to be reported", TIMEOUT, || {
        fixture.count(FAILED_COMMITS) > 0 && fixture.count("fairlead_pods_unenforced") > 0
    });

    drop(commands);
    owner.wait().unwrap();
    wait_for_all(&tcp(&second, &web, 80), Outcome::Dropped);
    assert_answered(&tcp(&first, &web, 80));
    wait_until("the alarm to end", TIMEOUT, || {
        fixture.count("fairlead_pods_unenforced") == 0
    });
}
