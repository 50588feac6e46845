//! The node can reach its pods from each of its IP addresses, and only while it has that address.

use fairlead_testkit::pods::{Flow, Host, Outcome, assert_answered, assert_dropped};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};

use super::addresses::{assert_alive, open};
use super::fixture::{Fixture, REPAIRS, suspend, tcp, udp, wait_for_all};
use super::objects::*;
use super::ruleset::{self, TABLE, nft};

const EXTRA: [&str; 2] = ["192.0.2.7", "2001:db8:7::7"];

fn on_node(fixture: &Fixture, addresses: &[&str]) -> Host {
    Host::new(
        fixture.netns(),
        addresses.iter().map(|address| address.parse().unwrap()),
    )
}

fn change_extra(fixture: &Fixture, verb: &str, link: &str) {
    let [v4, v6] = EXTRA;
    fixture.netns().run(&format!(
        "ip addr {verb} {v4}/32 dev {link}; ip addr {verb} {v6}/128 dev {link} nodad"
    ));
}

#[track_caller]
fn wait_until_listed(fixture: &Fixture, addresses: &[&str], is_listed: bool) {
    wait_until(
        &format!("the table to have {addresses:?}: {is_listed}"),
        TIMEOUT,
        || {
            let table = ruleset::text(fixture.netns());
            addresses
                .iter()
                .all(|address| table.contains(address) == is_listed)
        },
    );
}

#[test]
fn an_address_is_exempt_from_when_the_node_gains_it_until_it_passes_to_another_host() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    fixture.apply([local("web", &web), deny_all()]);
    change_extra(&fixture, "add", "eth0");
    wait_for_all(&tcp(&on_node(&fixture, &EXTRA), &web, 80), Outcome::Answered);

    // The new owner connects before the agent has heard of the change.
    suspend(fixture.agent());
    change_extra(&fixture, "del", "eth0");
    let probes = tcp(&fixture.remote_at(&EXTRA), &web, 80);
    let early = open(&probes);
    fixture.agent().signal(Signal::SIGCONT);
    wait_for_all(&probes, Outcome::Dropped);
    wait_until("the early connections to end", TIMEOUT, || {
        !early.iter().any(Flow::reaches_server)
    });
    assert_eq!(fixture.count(REPAIRS), 0);
}

#[test]
fn a_prefix_that_is_local_as_a_whole_is_exempt() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    fixture
        .netns()
        .run("ip addr add 192.0.2.1/28 dev lo; ip route add local 192.0.2.64/28 dev lo");
    fixture.apply([local("web", &web), deny_all()]);
    assert_answered(&udp(&on_node(&fixture, &["192.0.2.9", "192.0.2.70"]), &web, 80));
    assert_dropped(&udp(&fixture.remote_at(&["192.0.2.16"]), &web, 80));
}

/// A bridge stands in for kube-proxy's dummy link.
#[test]
fn ipvs_service_addresses_cannot_be_forged_whether_the_link_or_the_address_comes_first() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    fixture.apply([local("web", &web), deny_all()]);
    let from_node = udp(&on_node(&fixture, &EXTRA), &web, 80);
    // IPv4 refuses a packet that arrives from one of the node's own addresses, but IPv6 does not.
    stranger
        .netns()
        .run(&format!("ip addr add {} dev lo nodad", EXTRA[1]));
    let forged = udp(
        &Host::new(stranger.netns(), [EXTRA[1].parse().unwrap()]),
        &web,
        81,
    );
    fixture.netns().run("ip link add early up type bridge");
    change_extra(&fixture, "add", "early");
    wait_for_all(&forged, Outcome::Unanswered);
    assert_answered(&from_node);
    fixture.netns().run(
        "echo 1 >/proc/sys/net/ipv6/conf/early/keep_addr_on_down
         ip link set early down; ip link set early name kube-ipvs0; ip link set kube-ipvs0 up",
    );
    wait_for_all(&forged, Outcome::Dropped);
    wait_for_all(&from_node, Outcome::Answered);

    fixture
        .netns()
        .run("ip link del kube-ipvs0; ip link add kube-ipvs0 up type bridge");
    change_extra(&fixture, "add", "kube-ipvs0");
    // An external IP can be the node's own address too.
    fixture
        .netns()
        .run("ip addr add 198.51.100.4/32 dev kube-ipvs0; ip addr add 192.0.2.99/32 dev eth0");
    wait_until_listed(&fixture, &["192.0.2.99"], true);
    assert_dropped(&forged);
    assert_answered(&from_node);
    assert_answered(&udp(&fixture.node, &web, 80));
}

#[test]
fn a_change_of_address_while_no_agent_runs_is_followed_from_saved_state_and_is_no_drift() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.outside(1);
    fixture.apply([local("web", &web)]);
    let older = open(&tcp(&client, &web, 80));
    fixture.apply([deny_all()]);
    fixture.stop();
    change_extra(&fixture, "add", "eth0");

    let agent = fixture
        .spec
        .clone()
        .kubeconfig(fixture.netns().dir().join("missing"))
        .start();
    let probes = tcp(&on_node(&fixture, &EXTRA), &web, 80);
    wait_for_all(&probes, Outcome::Answered);
    assert_alive(&older);
    assert_eq!(agent.metric(REPAIRS), Some(0.0));

    nft(
        fixture.netns(),
        &format!("flush set {TABLE} node4; add element {TABLE} node6 {{ 2001:db8:e::1 }}"),
    );
    wait_until("a repair", TIMEOUT, || agent.metric(REPAIRS) == Some(1.0));
    assert_answered(&probes);
    assert_dropped(&tcp(&client, &web, 80));
}

#[test]
fn an_address_whose_notification_was_lost_is_found() {
    let mut fixture = require!(Fixture::routed());
    fixture.apply([local("web", &fixture.pod(1)), deny_all()]);
    suspend(fixture.agent());
    // These notifications are of no interest, and overflow the agent's socket.
    fixture.netns().run(
        "seq 0 9999 | while read -r n; do
           echo route add blackhole 198.19.$((n / 250 + 100)).$((n % 250))
         done | ip -batch -",
    );
    change_extra(&fixture, "add", "eth0");
    fixture.agent().signal(Signal::SIGCONT);
    wait_until_listed(&fixture, &EXTRA, true);
}
