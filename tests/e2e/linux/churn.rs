//! Peers that come and go, which must cause no commit, and changes that take several.

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{Netns, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAILED_COMMITS, Fixture, REPAIRS, tcp, wait_for_all};
use super::objects::*;
use super::ruleset::{self, TABLE, nft};

pub const MEMBER_WRITES: &str = r#"fairlead_nft_member_writes_total{result="ok"}"#;

#[test]
fn peers_come_and_go_with_no_commit() {
    assert_churn_needs_no_commit(&mut require!(Fixture::routed()));
}

#[test]
fn a_large_block_is_loaded_and_repaired() {
    assert_a_large_block_is_repaired(&mut require!(Fixture::routed()));
}

/// The virtual machine runs this too.
pub fn assert_churn_needs_no_commit(fixture: &mut Fixture) {
    let web = fixture.pod(1);
    let far = fixture.remote_pod(1);
    let steady = fixture.remote_pod(2);
    let serving = |pod: Value| {
        let container =
            json!({"name": "main", "image": "none", "ports": [{"name": "http", "containerPort": 81}]});
        with(labelled(pod, "peer"), "spec/containers", json!([container]))
    };
    let to_named_port = json!([{"to": [pods("peer")], "ports": [{"port": "http"}]}]);
    fixture.apply([
        local("web", &web),
        serving(remote("steady", &steady)),
        allow("in", "web", pods("peer"), 80),
        egress("out", "web", to_named_port),
    ]);
    let netns = fixture.netns().clone();
    let peer = serving(remote("far", &far));
    let probes = [tcp(&far, &web, 80), tcp(&web, &far, 81)].concat();
    let is_listed = || ruleset::text(&netns).contains(&far.addresses()[1].to_string());
    let come_and_go = |fixture: &mut Fixture| {
        let commits = commits_during(&netns, || {
            let writes = fixture.count(MEMBER_WRITES);
            fixture.stage([peer.clone()]);
            fixture.write();
            wait_for_all(&probes, Outcome::Answered);
            assert!(is_listed());
            fixture.unstage(&peer);
            fixture.write();
            // Each of two addresses joins and leaves two sets.
            wait_until("the writes to be counted", TIMEOUT, || {
                fixture.count(MEMBER_WRITES) == writes + 8
            });
            assert!(!is_listed());
            assert_dropped(&probes);
        });
        assert_eq!(commits, 0);
    };
    come_and_go(fixture);

    // The repair must bring back both the members and the rules that write them.
    let sets = ruleset::all(&netns, "set");
    let names = sets.iter().filter_map(|set| set["name"].as_str());
    let flushes = names.filter(|name| name.starts_with("pods"));
    let flushes: String = flushes
        .map(|name| format!("flush set {TABLE} {name}\n"))
        .collect();
    assert_eq!(fixture.count(REPAIRS), 0);
    nft(&netns, &format!("{flushes}flush map {TABLE} writable"));
    wait_until("a repair", TIMEOUT, || fixture.count(REPAIRS) > 0);
    assert_answered(&[tcp(&steady, &web, 80), tcp(&web, &steady, 81)].concat());
    come_and_go(fixture);

    // Administrators save and restore the ruleset this way. `nft` lists a pod's link by name, and needs it to exist.
    let restored = Netns::new("restored").unwrap();
    restored.run("ip link add veth0 type veth peer name veth1");
    nft(&restored, &netns.run("nft list ruleset"));
}

/// The virtual machine runs this too. The block has more elements than one batch may.
pub fn assert_a_large_block_is_repaired(fixture: &mut Fixture) {
    let db = fixture.pod(3);
    let admitted = fixture.remote_at(&["2001:db8:9::2"]);
    let excepted = fixture.remote_at(&["2001:db8:9:7::1"]);
    let holes: Vec<_> = (0..2100).map(|n| format!("2001:db8:9:{n:x}::1/128")).collect();
    let holes: Vec<_> = holes.iter().map(String::as_str).collect();
    let block = allow("block", "db", except("2001:db8:9::/48", &holes), 80);
    fixture.apply([local("db", &db), block]);
    let assert_enforced = || {
        assert_answered(&tcp(&admitted, &db, 80));
        assert_dropped(&tcp(&excepted, &db, 80));
    };
    assert_enforced();

    let netns = fixture.netns();
    let intact = ruleset::contents(netns);
    let name = intact.keys().find_map(|key| key.strip_prefix("set \"cidrs6"));
    let name = name.unwrap().trim_end_matches('"');
    let repairs = fixture.count(REPAIRS);
    nft(netns, &format!("flush set {TABLE} cidrs6{name}"));
    wait_until("a repair", TIMEOUT, || fixture.count(REPAIRS) > repairs);
    assert!(ruleset::contents(netns) == intact);
    assert_eq!(fixture.count(FAILED_COMMITS), 0);
    assert_enforced();
}

/// Counts every program's commits, by the ruleset's generation. `nft` shows that only after a commit.
fn commits_during(netns: &Netns, work: impl FnOnce()) -> u64 {
    let generation = || {
        let echo = netns.run("nft --echo 'add table ip marker; delete table ip marker'");
        let number = echo
            .split_once("new generation ")
            .and_then(|(_, rest)| rest.split(' ').next());
        number.expect(&echo).parse::<u64>().unwrap()
    };
    let before = generation();
    work();
    generation() - before - 1
}
