//! Others delete conntrack entries and change their marks.

use fairlead_testkit::pods::{Flow, Host, Probe, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, tool, wait_until};
use serde_json::json;

use super::addresses::{TERMINATED, assert_alive, open};
use super::drift::assert_terminated;
use super::fixture::{Fixture, suspend, tcp, udp};
use super::neighbours::{add_service, via_service};
use super::objects::*;
use super::ruleset::{self, TABLE, nft};

fn fixture() -> Result<Fixture, fairlead_testkit::MissingPrerequisite> {
    tool("conntrack").and_then(|_| Fixture::routed())
}

/// The marks of the entries whose server has port 80.
fn marks(fixture: &Fixture) -> Vec<String> {
    let entries = fixture.netns().run("conntrack -L -f ipv4; conntrack -L -f ipv6");
    let entries = entries.lines().filter(|entry| entry.contains(" sport=80 "));
    let marks = entries.filter_map(|entry| entry.split(' ').find_map(|field| field.strip_prefix("mark=")));
    marks.map(Into::into).collect()
}

fn set_marks(fixture: &Fixture, statement: &str) {
    let chain = "chain c { type filter hook prerouting priority -150; }";
    let rule = format!("add rule inet other c {statement}");
    nft(
        fixture.netns(),
        &format!("table inet other {{ {chain}; }}\nflush table inet other\n{rule}"),
    );
}

/// Direct, and through a Service that masquerades the client.
fn calls(client: &Host, server: &Host) -> Vec<Probe> {
    let direct = [tcp(client, server, 80), udp(client, server, 80)].concat();
    [via_service(direct.clone()), direct].concat()
}

#[test]
fn a_connection_whose_entry_is_deleted_resumes_when_the_client_sends_whatever_the_ports() {
    let mut fixture = require!(fixture());
    let server = fixture.pod(1);
    let near = fixture.pod(2);
    let far = fixture.outside(1);
    fixture.stage([local("server", &server), local("near", &near), deny_all()]);
    fixture.apply([
        ingress("in", "server", json!([{}])),
        egress("out", "near", json!([{}])),
    ]);
    assert_dropped(&tcp(&server, &far, 80));

    let mut flows = Vec::new();
    for client in [&near, &far, &fixture.node] {
        for (from, to) in [(20_001, 50_051), (20_002, 80), (40_001, 50_051), (40_002, 80)] {
            flows.extend(
                tcp(client, &server, to)
                    .iter()
                    .map(|probe| Flow::open_from(probe, from)),
            );
        }
    }
    for _ in 0..2 {
        fixture.netns().run("conntrack -F");
        for flow in &flows {
            assert!(flow.reaches_server(), "the client is not heard on {flow}");
            assert!(flow.reaches_client(), "the server is not heard on {flow}");
        }
    }

    assert!(ruleset::text(fixture.netns()).contains("20001 . 50051"));
    drop(flows);
    wait_until("closed connections to leave the table", TIMEOUT, || {
        !ruleset::text(fixture.netns()).contains("20001 . 50051")
    });
}

#[test]
fn a_terminated_connection_stays_so_whatever_its_mark_and_keeps_that_mark() {
    // Entries made while the table is missing have no room for a label. Those under a dormant one have.
    for damage in [
        format!("delete table {TABLE}"),
        format!("add table {TABLE} {{ flags dormant; }}"),
    ] {
        let mut fixture = require!(fixture());
        let web = fixture.pod(1);
        let stranger = fixture.outside(1);
        add_service(&fixture, &web, 80);
        set_marks(&fixture, "ct state new ct mark set 7");
        fixture.apply([local("web", &web), ingress("closed", "web", json!([]))]);

        suspend(fixture.agent());
        nft(fixture.netns(), &damage);
        // The kernel frees deleted rules in the background, and makes room for labels until then.
        nft(
            fixture.netns(),
            "add table inet barrier; delete table inet barrier",
        );
        let flows = open(&calls(&stranger, &web));
        fixture.agent().signal(Signal::SIGCONT);
        wait_until("the flows to be terminated", TIMEOUT, || {
            fixture.count(TERMINATED) >= flows.len() as u64
        });
        assert_eq!(
            marks(&fixture).iter().filter(|mark| *mark == "7").count(),
            marks(&fixture).len()
        );
        assert!(marks(&fixture).len() >= flows.len());
        set_marks(&fixture, "ct mark set ct mark or 0x100");
        assert_terminated(&flows);

        fixture.stop();
        fixture.apply([]);
        assert_terminated(&flows);
        fixture.apply([ingress("closed", "web", json!([{}]))]);
        for flow in &flows {
            wait_until(&format!("{flow} to resume"), TIMEOUT, || flow.reaches_server());
            wait_until(&format!("the server on {flow}"), TIMEOUT, || {
                flow.reaches_client()
            });
        }
        assert!(
            marks(&fixture).iter().all(|mark| mark == "263"),
            "{:?}",
            marks(&fixture)
        );
    }
}

#[test]
fn a_connection_that_the_first_release_terminated_by_mark_stays_so_until_it_is_allowed() {
    let mut fixture = require!(fixture());
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    let friend = fixture.outside(2);
    add_service(&fixture, &web, 80);
    let forbidden = open(&calls(&stranger, &web));
    let allowed = open(&calls(&friend, &web));
    set_marks(&fixture, "meta l4proto { tcp, udp } ct mark set 0xfa1edead");
    assert_alive(&forbidden);
    assert_alive(&allowed);
    nft(fixture.netns(), "delete table inet other");

    let from = json!([{"from": [cidr("203.0.113.2/32"), cidr("2001:db8:e::2/128")]}]);
    fixture.apply([local("web", &web), ingress("friends", "web", from)]);
    wait_until("the old marks to go", TIMEOUT, || {
        marks(&fixture).iter().all(|mark| mark == "0")
    });
    set_marks(&fixture, "ct mark set 0x100");
    assert_terminated(&forbidden);
    assert_alive(&allowed);
}
