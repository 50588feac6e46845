//! When HNS rejects a payload, the pod stays isolated. If a feature is the cause, it keeps its other Allows.

use fairlead_testkit::hns::presets::WIRESERVER;
use fairlead_testkit::hns::{Behaviour, Feature, Nic};
use serde_json::{Value, json};

use super::fixture::Fixture;
use super::objects::*;

const DEGRADED: &str = "fairlead_pods_degraded";

super::on_manifests!(
    without_sctp_the_other_protocols_stay_allowed,
    without_ipv6_the_pod_keeps_its_ipv4_rules,
    without_port_ranges_single_ports_stay_allowed,
    a_rejected_address_leaves_the_pod_isolated_and_its_node_allowed,
    over_a_limit_on_rules_the_pod_stays_isolated,
    a_working_allow_has_no_gap_while_a_new_one_is_rejected,
    a_removed_allow_goes_even_though_its_replacement_is_rejected,
    a_rejection_that_wipes_the_endpoint_loses_no_foreign_acl,
);

fn without_sctp_the_other_protocols_stay_allowed(mut fixture: Fixture) {
    let web = degrade(&mut fixture, Feature::Sctp, sctp_policy());
    web.assert(&["block in 192.0.2.1 3868/sctp"]);

    fixture.delete(&sctp_policy());
    fixture.wait_for_metric(DEGRADED, 0);
    web.assert(&HTTP_ONLY);
}

fn without_ipv6_the_pod_keeps_its_ipv4_rules(mut fixture: Fixture) {
    fixture.apply([node("n1", &[NODE_IP, "2001:db8::1"])]);
    let web = degrade(
        &mut fixture,
        Feature::Ipv6,
        allow("six", "web", cidr("2001:db8:a::/48"), 80),
    );
    web.assert(&["block in 2001:db8:b::1 80/tcp"]);
}

fn without_port_ranges_single_ports_stay_allowed(mut fixture: Fixture) {
    let rules = json!([{"from": [cidr("192.0.2.0/24")], "ports": [{"port": 8000, "endPort": 8080}]}]);
    let web = degrade(&mut fixture, Feature::PortRanges, ingress("range", "web", rules));
    web.assert(&["block in 192.0.2.1 8081/tcp"]);
}

fn a_rejected_address_leaves_the_pod_isolated_and_its_node_allowed(mut fixture: Fixture) {
    let peers: Vec<_> = (0..8).map(lone_peer).collect();
    let policy = ingress("many", "web", json!([{"from": peers, "ports": [{"port": 80}]}]));
    reject(&fixture, Feature::Address([198, 19, 0, 6].into()));
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web"), policy]);
    fixture.start();
    let mark = web.wait_for(&[NODE_IS_ALLOWED, HTTP_ONLY[2]]);
    settle(&fixture, &web);
    web.assert_ever_since(
        mark,
        &[
            NODE_IS_ALLOWED,
            HTTP_ONLY[1],
            HTTP_ONLY[2],
            "block in 198.19.0.6 80/tcp",
            "allow out 192.0.2.1 80/tcp",
        ],
    );
}

fn over_a_limit_on_rules_the_pod_stays_isolated(mut fixture: Fixture) {
    reject(&fixture, Feature::MoreAclsThan(10));
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply((0..12).map(unmergeable));
    fixture.start();
    settle(&fixture, &web);
    web.assert(&[NODE_IS_ALLOWED, "block in 198.19.0.0 2001/tcp"]);
}

fn a_working_allow_has_no_gap_while_a_new_one_is_rejected(mut fixture: Fixture) {
    reject(&fixture, Feature::Sctp);
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    let mark = web.wait_for(&HTTP_ONLY);

    fixture.apply([sctp_policy(), allow("more", "web", cidr("203.0.113.0/24"), 443)]);
    web.wait_for(&["allow in 203.0.113.1 443/tcp"]);
    settle(&fixture, &web);

    let accepted = || {
        web.writes()
            .iter()
            .filter(|write| write.failure.is_none())
            .count()
    };
    let before_restart = accepted();
    fixture.start();
    settle(&fixture, &web);
    assert_eq!(accepted(), before_restart, "a restart changes nothing");
    web.assert_ever_since(mark, &HTTP_ONLY);
}

fn a_removed_allow_goes_even_though_its_replacement_is_rejected(mut fixture: Fixture) {
    reject(&fixture, Feature::Sctp);
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow("sctp", "web", cidr("192.0.2.0/24"), 80)]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    fixture.apply([sctp_policy()]);
    web.wait_for(&[NODE_IS_ALLOWED, "block in 192.0.2.1 80/tcp"]);
}

fn a_rejection_that_wipes_the_endpoint_loses_no_foreign_acl(mut fixture: Fixture) {
    fixture.hns.set_behaviour(Behaviour {
        rejects: vec![Feature::Sctp],
        rejection_clears_acls: true,
        ..Behaviour::default()
    });
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web"), sctp_policy()]);
    fixture.start();
    settle(&fixture, &web);
    web.assert(&HTTP_ONLY);
    web.assert(&[
        &format!("block out {WIRESERVER} 80/tcp"),
        "allow out 192.0.2.1 80/tcp",
    ]);
}

pub fn sctp_policy() -> Value {
    ingress(
        "sctp",
        "web",
        json!([{"from": [cidr("192.0.2.0/24")], "ports": [{"protocol": "SCTP", "port": 3868}]}]),
    )
}

/// Starts a pod under [`allow_http`] and `policy`, which needs a feature that HNS rejects.
pub fn degrade(fixture: &mut Fixture, feature: Feature, policy: Value) -> Nic {
    reject(fixture, feature);
    let web = fixture.run_pod("web", &[WEB, "2001:db8:1::6"]);
    fixture.apply([allow_http("web"), policy]);
    fixture.start();
    let mark = web.wait_for(&[NODE_IS_ALLOWED, HTTP_ONLY[2]]);
    settle(fixture, &web);
    web.assert(&HTTP_ONLY);
    web.assert_ever_since(
        mark,
        &[
            NODE_IS_ALLOWED,
            HTTP_ONLY[1],
            HTTP_ONLY[2],
            "allow out 192.0.2.1 80/tcp",
        ],
    );
    web
}

fn reject(fixture: &Fixture, feature: Feature) {
    fixture.hns.set_behaviour(Behaviour {
        rejects: vec![feature],
        ..Behaviour::default()
    });
}

/// Waits for the pod to be reported, and then for five passes in a row with no write.
fn settle(fixture: &Fixture, nic: &Nic) {
    fixture.wait_for_metric(DEGRADED, 1);
    fixture.wait_for_some(r#"fairlead_hns_writes_total{result="rejected"}"#);
    fixture.agent().wait_ready();
    let is_quiet = || {
        let writes = nic.writes().len();
        nic.wait_for_reads(5);
        nic.writes().len() == writes
    };
    assert!((0..10).any(|_| is_quiet()), "the writes never end");
    assert_eq!(fixture.agent().metric("fairlead_pods_unenforced"), Some(0.0));
}
