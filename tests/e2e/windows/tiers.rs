//! ClusterNetworkPolicy as ACLs.

use serde_json::{Value, json};

use super::fixture::Fixture;
use super::objects::*;
use crate::guardrails::objects::{guardrail, on_udp, to};

super::on_manifests!(tiers_are_resolved_into_our_band_and_survive_a_restart);

fn tiers_are_resolved_into_our_band_and_survive_a_restart(mut fixture: Fixture) {
    let app = |name| json!({"pods": pods(name)});
    let networks = |cidr: &str| json!({"networks": [cidr]});
    let admin = [
        on_udp(to("Deny", networks("198.18.0.0/24")), 53),
        on_udp(to("Pass", app("peer")), 80),
        to("Accept", app("peer")),
        to("Deny", app("secret")),
    ];
    let baseline = [
        to("Pass", networks("203.0.113.0/24")),
        to("Deny", networks("0.0.0.0/0")),
    ];
    let from_pods = json!([{"action": "Deny", "from": [{"namespaces": {}}]}]);
    fixture.flag("--allow-to-node", "53/udp,53/tcp");
    let web = fixture.run_pod("web", &[WEB]);
    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([
        remote_pod("peer", "peer", &["198.18.2.7"]),
        remote_pod("secret", "secret", &["198.18.2.9"]),
        guardrail("admin", "Admin", 1, json!({"egress": admin})),
        guardrail(
            "baseline",
            "Baseline",
            1,
            json!({"egress": baseline, "ingress": from_pods}),
        ),
        egress("db", "db", json!([{}])),
    ]);
    fixture.start();
    fixture.agent().wait_ready();
    web.wait_for(&[
        "allow out 198.18.2.7 81/udp",
        "block out 198.18.2.7 80/udp",
        "block out 198.18.2.9 icmp",
        "allow out 203.0.113.9 443/tcp",
        "block out 192.0.2.9 443/tcp",
        "block out 198.18.0.1 53/udp",
        "allow out 198.18.0.1 53/tcp",
        "block in 198.18.2.7 80/tcp",
        "allow in 192.0.2.9 80/tcp",
        NODE_IS_ALLOWED,
    ]);
    db.wait_for(&["allow out 198.18.2.7 80/udp", "block out 198.18.2.9 80/udp"]);

    let before = [web.policies(), db.policies()];
    fixture.start();
    fixture.agent().wait_ready();
    assert_eq!([web.policies(), db.policies()], before);

    let arguments = format!("explain --live --from {WEB} --to 198.18.2.7 --port 80/udp -o json");
    let output = fixture.fairlead().args(arguments.split(' ')).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let explained: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        explained.to_string().contains("azure-acl.fairlead-out-deny-"),
        "{explained}"
    );

    fixture.apply([remote_pod("late", "secret", &["198.18.2.11"])]);
    db.wait_for(&["block out 198.18.2.11 80/tcp", "allow out 198.18.2.10 80/tcp"]);
}
