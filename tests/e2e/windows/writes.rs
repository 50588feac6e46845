//! A write can reset a pod's connections, so there must be few, and none that changes nothing.

use std::time::{Duration, Instant};

use fairlead_testkit::hns::{Behaviour, Quirk, presets};
use serde_json::json;

use super::fixture::Fixture;
use super::invariants::{foreign, priority};
use super::objects::*;

const GOOD_WRITES: &str = r#"fairlead_hns_writes_total{result="ok"}"#;

super::on_manifests!(
    nothing_is_written_when_nothing_has_changed,
    rewrites_that_never_compare_equal_are_capped,
    drift_is_repaired_with_no_event,
    a_long_coalescing_period_delays_no_isolation,
);

pub fn nothing_is_written_when_nothing_has_changed(mut fixture: Fixture) {
    let replies = vec![
        Quirk::Reordered,
        Quirk::DefaultsFilled,
        Quirk::OtherCase,
        Quirk::HostPrefixDropped,
    ];
    fixture.hns.set_behaviour(Behaviour {
        replies,
        ..Behaviour::default()
    });
    // With no ACL of the CNI's, the fallback and the Host rules are compared too.
    let web = fixture.hns.attach(&[WEB, "2001:db8:1::6"], presets::bare());
    let control = fixture.hns.attach(&[DB], presets::aks());
    let mut pods_of_test = [
        pod("web", &[WEB, "2001:db8:1::6"]),
        remote_pod("c", "client", &["198.18.2.7", "2001:db8:2::7"]),
    ];
    let ports = json!([{"port": 80}, {"port": 443}, {"port": 8000, "endPort": 8080}, {"protocol": "UDP"}]);
    let peers = [cidr("192.0.2.0/24"), cidr("203.0.113.9/32"), pods("client")];
    fixture.apply(pods_of_test.clone());
    fixture.apply([
        ingress("mixed", "web", json!([{"from": peers, "ports": ports}])),
        allow_http("db"),
    ]);
    fixture.start();
    web.wait_for(&[&HTTP_ONLY[..], &["allow in 2001:db8:2::7 443/tcp"]].concat());
    web.wait_for_reads(3);
    // An API server's peers may come a moment after the isolation.
    let converged = web.writes().len();
    assert!(converged <= 2, "{converged} writes to converge");

    for pod in &mut pods_of_test {
        pod["metadata"]["labels"]["irrelevant"] = "yes".into();
    }
    fixture.apply(pods_of_test);
    let repeated = json!([{"from": [cidr("192.0.2.0/25"), pods("client")], "ports": ports}]);
    fixture.apply([ingress("adds-nothing", "web", repeated), pod("db", &[DB])]);
    control.wait_for(&HTTP_ONLY);
    web.wait_for_reads(5);
    assert_eq!(
        web.writes().len(),
        converged,
        "after changes that do not matter, and resyncs"
    );
    fixture.wait_for_metric(GOOD_WRITES, converged + 1);

    for keeps_state in [true, false] {
        fixture.stop();
        if !keeps_state {
            std::fs::remove_dir_all(fixture.spec.state_dir()).unwrap();
        }
        fixture.start();
        fixture.agent().wait_ready();
        web.wait_for_reads(5);
        assert_eq!(
            (web.writes().len(), control.writes().len()),
            (converged, 1),
            "state kept: {keeps_state}"
        );
        fixture.wait_for_metric("fairlead_hns_rewrites_capped", 0);
    }
}

fn rewrites_that_never_compare_equal_are_capped(mut fixture: Fixture) {
    fixture.hns.set_behaviour(Behaviour {
        replies: vec![Quirk::Netmasks],
        ..Behaviour::default()
    });
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    fixture.wait_for_metric("fairlead_hns_rewrites_capped", 1);
    let capped_at = web.writes().len();
    web.wait_for_reads(10);
    assert!((1..=5).contains(&capped_at), "{capped_at} writes");
    assert_eq!(web.writes().len(), capped_at);
    web.assert(&HTTP_ONLY);

    // The cap must not leave a pod open, nor hold up a real change.
    web.edit(|endpoint| endpoint.policies = presets::aks());
    web.wait_for(&HTTP_ONLY);
    fixture.apply([allow("more", "web", cidr("192.0.2.0/24"), 81)]);
    web.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
}

/// The test runs six rounds, so that repairs cannot be mistaken for rewrites and capped.
fn drift_is_repaired_with_no_event(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    for round in 0..6 {
        web.wait_for_reads(2);
        web.edit(|endpoint| {
            let policies = &mut endpoint.policies;
            let at = |wanted| {
                policies
                    .iter()
                    .position(|acl| priority(acl) == Some(wanted))
                    .unwrap()
            };
            let allow = at(2910);
            let block = at(2999);
            match round {
                0 => drop(policies.remove(block)),
                1 => drop(policies.remove(allow)),
                2 => drop(policies[allow].settings.remove("RemoteAddresses")),
                3 => policies[block].settings["Action"] = "Allow".into(),
                4 => policies.push(presets::acl(
                    "Allow",
                    "In",
                    201,
                    json!({"Id": "azure-acl-default-old"}),
                )),
                _ => *policies = foreign(policies),
            }
        });
        web.wait_for(&HTTP_ONLY);
        assert_eq!(web.writes().len(), round + 2);
    }
}

fn a_long_coalescing_period_delays_no_isolation(mut fixture: Fixture) {
    fixture.flag("--peer-coalesce", "1h");
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([
        remote_pod("c0", "client", &["198.18.2.1"]),
        allow("clients", "web", pods("client"), 443),
    ]);
    fixture.start();
    web.wait_for(&["allow in 198.18.2.1 443/tcp", "block in 192.0.2.1 80/tcp"]);

    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([remote_pod("c1", "client", &["198.18.2.3"]), allow_http("db")]);
    db.wait_for(&HTTP_ONLY);
    fixture.apply([allow_http("web")]);
    web.wait_for(&[&HTTP_ONLY[..], &["allow in 198.18.2.3 443/tcp"]].concat());
}

/// This needs an API server, which delivers each pod as an event of its own.
pub fn peer_churn_is_coalesced_and_writes_are_counted(mut fixture: Fixture) {
    const PERIOD: Duration = Duration::from_secs(2);
    fixture.flag("--peer-coalesce", "2s");
    let web = fixture.run_pod("web", &[WEB]);
    let client = |n: usize| remote_pod(&format!("c{n}"), "client", &[&lone_address(n)]);
    fixture.apply([client(0), allow("clients", "web", pods("client"), 80)]);
    fixture.start();
    web.wait_for(&["allow in 198.19.0.0 80/tcp", "block in 198.19.0.2 80/tcp"]);

    let before = web.writes().len();
    let start = Instant::now();
    for n in 1..=30 {
        fixture.apply([client(n)]);
        fixture.delete(&client(n - 1));
        std::thread::sleep(Duration::from_millis(100));
    }
    web.wait_for(&[
        "allow in 198.19.0.60 80/tcp",
        "block in 198.19.0.58 80/tcp",
        "block in 198.19.0.0 80/tcp",
    ]);
    let writes = web.writes().len() - before;
    let periods = start.elapsed().div_duration_f64(PERIOD);
    assert!(
        writes as f64 <= periods + 1.0,
        "{writes} writes in {periods:.1} periods"
    );
    fixture.wait_for_metric(GOOD_WRITES, web.writes().len());
}
