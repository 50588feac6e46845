//! The real kube-proxy on iptables-nft, while other nodes' pods keep changing a local pod's peers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::json;

use super::Fixture;
use super::services::{create_service, wait_for_service_rules};
use crate::linux::churn::MEMBER_WRITES;
use crate::linux::fixture::COMMITS;

const PEERS: usize = 20;
const INTERVAL: Duration = Duration::from_millis(20);
/// The longer iptables takes to read its rules, the more surely another program's commit restarts it.
const OTHER_RULES: usize = 20_000;

/// Follows the scenario of Services, in which `shop/web` admits the app `client`.
pub fn services_keep_updating_while_peers_change(fixture: &mut Fixture) {
    let api = fixture.node.api();
    let far_node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "far"},
        "spec": {"unschedulable": true}});
    api.apply(&far_node);
    let create = |n| api.create_pod(&format!("shop/far-{n}"), "far", &[], &[&format!("203.0.113.{n}")]);
    let pods: Vec<_> = (1..=PEERS).map(create).collect();
    let iptables = Iptables::new(fixture.node.netns(), "nft").unwrap();
    let rules = (1..=OTHER_RULES).map(|port| format!("-A OTHER -p tcp --dport {port} -j RETURN"));
    let chain = std::iter::once(":OTHER - [0:0]".to_owned());
    iptables.commit("nat", &chain.chain(rules).collect::<Vec<_>>());

    let count = |metric| fixture.agent.metric(metric).unwrap_or(0.0);
    let [commits, writes] = [COMMITS, MEMBER_WRITES].map(count);
    let is_done = AtomicBool::new(false);
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            let goes_on = |_: &usize| !is_done.load(Ordering::Relaxed) && start.elapsed() < 5 * TIMEOUT;
            for change in (0..).take_while(goes_on) {
                let app = ["client", "other"][change / PEERS % 2];
                api.patch(
                    &pods[change % PEERS],
                    &json!({"metadata": {"labels": {"app": app}}}),
                );
                thread::sleep(INTERVAL);
            }
        });
        for round in 1..=3 {
            wait_until("peers to change", TIMEOUT, || {
                count(MEMBER_WRITES) >= writes + (round * PEERS) as f64
            });
            wait_for_service_rules(fixture, create_service(fixture, &format!("churn-{round}")));
        }
        iptables.nat("-S OTHER");
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!(count(COMMITS), commits);

    iptables.commit("nat", &[":OTHER - [0:0]", "-X OTHER"]);
    for object in pods.iter().chain([&far_node]) {
        api.delete(object);
    }
}
