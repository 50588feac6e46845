use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped, send};
use fairlead_testkit::{Signal, TIMEOUT, require, run, wait_for, wait_until};
use serde_json::{Value, json};

use super::relay::{Protocol, Relay};
use super::{Cluster, deny_web};
use crate::linux::fixture::{suspend, tcp, wait_for_all};
use crate::linux::objects::{ingress, pods, remote, with};

const VIEW_AGE: &str = "fairlead_source_age_seconds";
const POLICIES_AGE: &str = r#"fairlead_source_age_seconds{resource="networkpolicies"}"#;

impl Cluster {
    fn wait_dropped_within(&self, limit: Duration) {
        wait_until("the new policy to be enforced", limit, || {
            send(&self.probes)
                .iter()
                .all(|outcome| *outcome == Outcome::Dropped)
        });
    }

    /// How many lists of pods the API server has read from etcd.
    fn pod_lists_from_etcd(&self) -> f64 {
        let metrics = self
            .api
            .request("GET", "/metrics", "text/plain", &Value::Null)
            .body;
        let name = r#"apiserver_storage_list_total{group="",resource="pods"} "#;
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .parse()
            .unwrap()
    }
}

#[test]
fn a_restore_of_etcd_is_followed_within_30_seconds() {
    let cluster = require!(Cluster::start());
    let api = &cluster.api;
    let etcd = api.kubeconfig().with_file_name("etcd");
    let backup = etcd.with_extension("backup");
    api.stop();
    run(Command::new("cp").arg("-a").args([&etcd, &backup]));
    api.restart();

    // The restored server must stay behind the agent's version, or it would itself call for a relist.
    let allow_all = ingress("allow-all", "web", json!([{}]));
    for count in 0..300 {
        api.apply(&with(
            allow_all.clone(),
            "metadata/labels/count",
            count.to_string(),
        ));
    }
    let agent = cluster.agent().start();
    agent.wait_ready();
    assert_answered(&cluster.probes);

    suspend(&agent);
    api.stop();
    std::fs::remove_dir_all(&etcd).unwrap();
    std::fs::rename(&backup, &etcd).unwrap();
    api.restart();
    api.apply(&deny_web());
    agent.signal(Signal::SIGCONT);
    cluster.wait_dropped_within(Duration::from_secs(30));
    agent.wait_for_log(&["etcd restore", "networkpolicies"]);

    // The new watch works too.
    api.delete(&deny_web());
    wait_for_all(&cluster.probes, Outcome::Answered);
}

#[test]
fn a_dead_connection_is_replaced_within_45_seconds_and_the_age_of_the_view_shows() {
    let cluster = require!(Cluster::start());
    let relay = Relay::start(cluster.fixture.netns(), Protocol::Tcp);
    let agent = cluster
        .agent()
        .kubeconfig(cluster.kubeconfig_via(relay.port, None))
        .start();
    agent.wait_ready();
    wait_until("every list to be current", TIMEOUT, || {
        agent.metric(VIEW_AGE) == Some(0.0)
    });
    wait_until("`status` to show it", TIMEOUT, || {
        cluster.status().1["sourceAgeSeconds"] == 0
    });

    for connection in relay.connections() {
        connection.is_black_holed.store(true, Ordering::Relaxed);
    }
    cluster.api.apply(&deny_web());
    assert_answered(&cluster.probes);
    cluster.wait_dropped_within(Duration::from_secs(45));
    assert!(agent.metric("fairlead_source_errors_total") > Some(0.0));

    cluster.api.stop();
    let age = wait_for("the view to age", TIMEOUT, || {
        agent.metric(POLICIES_AGE).filter(|age| *age > 0.0)
    });
    wait_until("the view to age further", TIMEOUT, || {
        agent.metric(POLICIES_AGE) > Some(age + 1.0)
    });
    wait_until("`status` to show it", TIMEOUT, || {
        cluster.status().1["sourceAgeSeconds"].as_f64() > Some(age)
    });
    assert_eq!(cluster.status().0, Some(1));
    assert!(agent.is_ready());
    assert_dropped(&cluster.probes);

    cluster.api.restart();
    wait_until("the view to be current again", TIMEOUT, || {
        agent.metric(VIEW_AGE) == Some(0.0)
    });
    wait_until("`status` to be content", TIMEOUT, || {
        cluster.status().0 == Some(0)
    });
}

#[test]
fn a_dead_connection_is_replaced_within_45_seconds_over_http_1_too() {
    let cluster = require!(Cluster::start());
    let mut kubectl = cluster
        .fixture
        .netns()
        .command(require!(fairlead_testkit::tool("kubectl")));
    kubectl
        .args(["proxy", "--address=127.0.0.1", "--port=8001", "--kubeconfig"])
        .arg(cluster.api.kubeconfig());
    let _proxy = fairlead_testkit::Process::spawn("kubectl proxy", &mut kubectl);
    let relay = Relay::start(cluster.fixture.netns(), Protocol::TcpTo(8001));
    let agent = cluster
        .agent()
        .flag("--api-server", format!("http://127.0.0.1:{}", relay.port))
        .start();
    agent.wait_ready();
    // A relayed event shows that the watch is open, so that no request is in flight.
    cluster.api.apply(&deny_web());
    wait_for_all(&cluster.probes, Outcome::Dropped);
    cluster.api.delete(&deny_web());
    wait_for_all(&cluster.probes, Outcome::Answered);

    for connection in relay.connections() {
        connection.is_black_holed.store(true, Ordering::Relaxed);
    }
    cluster.api.apply(&deny_web());
    assert_answered(&cluster.probes);
    cluster.wait_dropped_within(Duration::from_secs(45));
}

#[test]
fn other_nodes_pods_are_listed_from_the_watch_cache_once_it_is_known_to_be_current() {
    let cluster = require!(Cluster::start());
    let client = cluster.fixture.remote_pod(1);
    let agent = cluster.agent().start();
    agent.wait_ready();
    wait_until("the first lists to end", TIMEOUT, || {
        agent.metric(VIEW_AGE) == Some(0.0)
    });
    cluster.api.apply(&remote("client", &client));

    let before = cluster.pod_lists_from_etcd();
    cluster.api.apply(&ingress(
        "from-client",
        "web",
        json!([{"from": [pods("client")]}]),
    ));
    wait_for_all(&cluster.probes, Outcome::Dropped);
    wait_for_all(&tcp(&client, &cluster.web, 80), Outcome::Answered);
    assert_eq!(cluster.pod_lists_from_etcd(), before);
}
