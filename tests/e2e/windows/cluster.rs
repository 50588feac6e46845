//! These tests use a real API server, and an account with the least rights. A server is slow to start, so
//! each test runs several scenarios on one.

use std::fs;
use std::time::{Duration, Instant};

use fairlead_testkit::hns::{Feature, presets};
use fairlead_testkit::{Signal, TIMEOUT, require, run_with_input, wait_for, wait_until};
use serde_json::{Value, json};

use super::fixture::{Fixture, SharedSetup, minimal_rbac_rules};
use super::objects::*;
use super::{endpoints, faults, foreign, rejection, rules, writes};

const PEER_WATCH: &str = "fairlead_peer_watch_active";

/// Runs the scenarios in turn, and names each in the output that a failure shows.
macro_rules! on_one_server {
    ($($scenario:path),+ $(,)?) => {{
        let setup = require!(SharedSetup::with_api_server());
        $(
            eprintln!("--- {}", stringify!($scenario));
            $scenario(Fixture::on(&setup));
        )+
    }};
}

#[test]
fn policies_become_acls() {
    on_one_server!(
        rules::an_ip_block_becomes_one_allow_with_a_literal_cidr,
        rules::except_narrows_only_its_own_block,
        rules::only_the_pods_own_node_passes_a_default_deny,
        rules::an_empty_selection_allows_nobody,
        rules::a_port_range_is_one_entry,
        rules::negative_selectors_choose_the_right_pods,
        rules::named_ports_resolve_on_the_destination,
        rules::ipv6_and_sctp_are_enforced,
        foreign::isolating_one_direction_leaves_the_other_as_it_was,
        foreign::npm_is_replaced_in_one_write_and_its_sets_go_last,
        services_without_direct_server_return_are_an_event_on_isolated_pods,
    );
}

#[test]
fn endpoints_are_followed_and_trouble_is_reported() {
    on_one_server!(
        writes::nothing_is_written_when_nothing_has_changed,
        endpoints::a_reused_address_gets_the_live_pods_rules,
        endpoints::attached_and_late_endpoints_get_their_rules,
        faults::rules_return_after_hns_restarts,
        writes::peer_churn_is_coalesced_and_writes_are_counted,
        trouble_with_a_pod_is_an_event_on_it,
        an_unreadable_policy_isolates_and_is_an_event_on_it,
    );
}

#[test]
fn watches_start_stop_and_recover() {
    on_one_server!(
        other_nodes_pods_are_watched_only_while_needed,
        the_api_server_flag_replaces_the_url_in_a_kubeconfig,
        a_pods_credentials_are_found_under_its_sandbox_mount_point,
        isolation_does_not_wait_for_peers_that_cannot_be_listed,
        an_outage_changes_nothing_and_missed_deletions_are_caught_up,
    );
}

fn trouble_with_a_pod_is_an_event_on_it(mut fixture: Fixture) {
    rejection::degrade(&mut fixture, Feature::Sctp, rejection::sctp_policy());
    let event = wait_for_event(&fixture, "RulesRejected", &pod("web", &[WEB]));
    assert!(
        event["message"]
            .as_str()
            .unwrap()
            .to_lowercase()
            .contains("803b000d"),
        "{event}"
    );

    fixture.apply([pod("no-endpoint", &[DB]), allow_http("no-endpoint")]);
    wait_for_event(&fixture, "NotEnforced", &pod("no-endpoint", &[DB]));
}

fn an_unreadable_policy_isolates_and_is_an_event_on_it(mut fixture: Fixture) {
    // The API server would refuse this, as one of another version might not have.
    let mut broken = allow("broken", "web", cidr("192.0.2.0/33"), 80);
    broken["metadata"]["uid"] = "5d0c3f0e-7a43-4c0b-9a55-000000000001".into();
    let put = r#"printf '{"key":"%s","value":"%s"}' "$(printf %s "$1" | base64 -w0)" "$(base64 -w0)" |
        curl -fsS --noproxy '*' -d @- http://127.0.0.1:2379/v3/kv/put"#;
    let key = "/registry/networkpolicies/default/broken";
    run_with_input(
        fixture.netns().command("sh").args(["-ec", put, "put", key]),
        &broken.to_string(),
    );
    let web = fixture.run_pod("web", &[WEB]);
    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([
        allow("sound", "web", cidr("203.0.113.0/24"), 443),
        allow_http("db"),
    ]);
    fixture.start();

    fixture.agent().wait_ready();
    web.assert(&["allow in 203.0.113.1 443/tcp", "block in 192.0.2.1 80/tcp"]);
    db.assert(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_policies_invalid", 1);
    fixture.agent().wait_for_log(&["broken", "cidr", "192.0.2.0/33"]);
    let event = wait_for_event(&fixture, "InvalidPolicy", &broken);
    assert!(
        event["message"].as_str().unwrap().contains("192.0.2.0/33"),
        "{event}"
    );

    // It isolates by itself too, and for only as long as it exists.
    fixture.delete(&allow("sound", "web", json!({}), 443));
    web.wait_for(&[NODE_IS_ALLOWED, "block in 203.0.113.1 443/tcp"]);
    fixture.api().delete(&broken);
    web.wait_for(&["allow in 192.0.2.1 80/tcp"]);
    fixture.wait_for_metric("fairlead_policies_invalid", 0);
}

fn the_api_server_flag_replaces_the_url_in_a_kubeconfig(mut fixture: Fixture) {
    let kubeconfig = fixture.kubeconfig();
    let server = value_in(&kubeconfig, "server");
    fixture.spec = fixture.spec_with_kubeconfig(&kubeconfig.replace(server, "https://127.0.0.1:1"));
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    fixture.wait_for_some("fairlead_source_errors_total");
    assert_eq!(web.writes(), []);

    fixture.flag("--api-server", server);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
}

/// containerd 1.6 puts the volumes of a HostProcess pod under that mount point.
fn a_pods_credentials_are_found_under_its_sandbox_mount_point(mut fixture: Fixture) {
    let kubeconfig = fixture.kubeconfig();
    let root = fixture.netns().dir().join("sandbox");
    let dir = root.join("var/run/secrets/kubernetes.io/serviceaccount");
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("token"), value_in(&kubeconfig, "token")).unwrap();
    fs::copy(
        fixture.api().kubeconfig().with_file_name("ca.crt"),
        dir.join("ca.crt"),
    )
    .unwrap();
    let server = value_in(&kubeconfig, "server");
    let (host, port) = server.trim_start_matches("https://").split_once(':').unwrap();
    fixture.spec = (fixture.spec_with_no_source())
        .env(
            "CONTAINER_SANDBOX_MOUNT_POINT",
            format!("Z:{}/", root.display()).replace('/', "\\"),
        )
        .env("KUBERNETES_SERVICE_HOST", host)
        .env("KUBERNETES_SERVICE_PORT", port);
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);

    // This simulates a node on which Services do not work yet.
    fixture.stop();
    fixture.spec = fixture
        .spec
        .clone()
        .env("KUBERNETES_SERVICE_PORT", "1")
        .flag("--api-server", server);
    fixture.apply([allow("more", "web", cidr("192.0.2.0/24"), 81)]);
    fixture.start();
    web.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
}

fn other_nodes_pods_are_watched_only_while_needed(mut fixture: Fixture) {
    const LINGER: Duration = Duration::from_secs(3);
    fixture.flag("--peer-watch-linger", "3s");
    let web = fixture.run_pod("web", &[WEB]);
    let on_another_node = allow("elsewhere", "client", pods("web"), 80);
    fixture.apply([
        remote_pod("client", "client", &["198.18.2.7"]),
        allow_http("web"),
        on_another_node,
    ]);
    let idle = pod_watches(&fixture);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    wait_until("the watches of local and DNS pods", TIMEOUT, || {
        pod_watches(&fixture) == idle + 2
    });
    web.wait_for_reads(3);
    assert_eq!(
        (fixture.agent().metric(PEER_WATCH), pod_watches(&fixture)),
        (Some(0.0), idle + 2)
    );

    let clients = allow("clients", "web", pods("client"), 443);
    fixture.apply([clients.clone()]);
    web.wait_for(&["allow in 198.18.2.7 443/tcp", "block in 198.18.2.8 443/tcp"]);
    fixture.wait_for_metric(PEER_WATCH, 1);
    wait_until("the watch of other pods", TIMEOUT, || {
        pod_watches(&fixture) == idle + 3
    });

    let unneeded = Instant::now();
    fixture.delete(&clients);
    fixture.wait_for_metric(PEER_WATCH, 0);
    assert!(unneeded.elapsed() >= LINGER);
    wait_until("the watch of other pods to end", TIMEOUT, || {
        pod_watches(&fixture) == idle + 2
    });

    // What was known before the pause must not be trusted after it.
    let mark = web.wait_for(&[HTTP_ONLY[0], "block in 198.18.2.7 443/tcp"]);
    fixture.delete(&remote_pod("client", "client", &["198.18.2.7"]));
    fixture.apply([remote_pod("successor", "client", &["198.18.2.8"]), clients]);
    web.wait_for(&["allow in 198.18.2.8 443/tcp"]);
    web.assert_ever_since(mark, &["block in 198.18.2.7 443/tcp"]);
}

fn isolation_does_not_wait_for_peers_that_cannot_be_listed(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([
        remote_pod("client", "client", &["198.18.2.7"]),
        allow("clients", "web", pods("client"), 443),
    ]);
    fixture.apply([remote_pod("backup", "backup", &["198.18.2.9"])]);
    fixture.start();
    let installed = ["allow in 198.18.2.7 443/tcp", "block in 198.18.2.8 443/tcp"];
    let mark = web.wait_for(&installed);
    fixture.stop();

    // RBAC cannot tell one node's pods from the rest, but a node's own identity may list only its own.
    grant_to_node(&mut fixture, &["namespaces", "nodes"]);
    let admin = fs::read_to_string(fixture.api().kubeconfig()).unwrap();
    let as_node = admin.replace(
        "  user:\n",
        "  user:\n    as: system:node:n1\n    as-groups: [system:nodes]\n",
    );
    fixture.spec = fixture.spec_with_kubeconfig(&as_node);
    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([allow("backups", "db", pods("backup"), 5432)]);
    let writes = web.writes().len();
    fixture.start();
    db.wait_for(&[NODE_IS_ALLOWED, "block in 198.18.2.9 5432/tcp"]);
    fixture.wait_for_some("fairlead_source_errors_total");
    web.wait_for_reads(3);
    assert_eq!(web.writes().len(), writes);

    // The members outlast a rewrite, even with no saved state to recall them from.
    fixture.stop();
    fs::remove_dir_all(fixture.spec.state_dir()).unwrap();
    fixture.apply([allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);

    grant_to_node(&mut fixture, &["namespaces", "nodes", "pods"]);
    db.wait_for(&["allow in 198.18.2.9 5432/tcp", "block in 198.18.2.7 5432/tcp"]);
    web.assert_ever_since(mark, &installed);
}

fn an_outage_changes_nothing_and_missed_deletions_are_caught_up(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let leaver = remote_pod("leaver", "client", &["198.18.2.7"]);
    let ssh = allow("ssh", "web", cidr("0.0.0.0/0"), 22);
    fixture.apply([
        leaver.clone(),
        ssh.clone(),
        remote_pod("stayer", "client", &["198.18.2.9"]),
    ]);
    fixture.apply([allow("clients", "web", pods("client"), 443)]);
    fixture.start();
    let lasting = ["allow in 198.18.2.9 443/tcp", "block in 192.0.2.1 443/tcp"];
    let before = [
        &lasting[..],
        &["allow in 198.18.2.7 443/tcp", "allow in 192.0.2.1 22/tcp"],
    ]
    .concat();
    web.wait_for(&before);

    // This revision is later than any that the agent has seen, so that it cannot resume its watches.
    fixture.apply([json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "later"}})]);
    let writes = web.writes().len();
    fixture.api().stop();
    fixture.wait_for_some("fairlead_source_errors_total");
    web.wait_for_reads(3);
    assert_eq!(
        (web.writes().len(), fixture.agent().get("/healthz").status),
        (writes, 200)
    );
    web.edit(|endpoint| endpoint.policies = presets::aks());
    let mark = web.wait_for(&before);

    // The agent may be holding the stand-in's lock, so HNS is not touched until it runs again.
    fixture.agent().signal(Signal::SIGSTOP);
    fixture.api().restart();
    fixture.delete(&leaver);
    fixture.delete(&ssh);
    fixture.agent().signal(Signal::SIGCONT);
    web.wait_for(&[
        lasting[0],
        "block in 198.18.2.7 443/tcp",
        "block in 192.0.2.1 22/tcp",
    ]);
    web.assert_ever_since(mark, &lasting);
}

fn value_in<'a>(kubeconfig: &'a str, key: &str) -> &'a str {
    let value = kubeconfig
        .lines()
        .find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(": "));
    value.unwrap().trim_matches('"')
}

fn grant_to_node(fixture: &mut Fixture, core_resources: &[&str]) {
    let group = "rbac.authorization.k8s.io";
    let metadata = json!({"name": "as-node"});
    let version = format!("{group}/v1");
    fixture.apply([
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": minimal_rbac_rules(core_resources)}),
        json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "as-node"},
            "subjects": [{"apiGroup": group, "kind": "User", "name": "system:node:n1"}],
        }),
    ]);
}

/// The count comes from the API server's own metrics.
fn pod_watches(fixture: &Fixture) -> usize {
    let metrics = fixture
        .api()
        .request("GET", "/metrics", "text/plain", &Value::Null)
        .body;
    let words = [
        "apiserver_longrunning_requests{",
        r#"resource="pods""#,
        r#"verb="WATCH""#,
    ];
    let samples = metrics
        .lines()
        .filter(|line| words.iter().all(|word| line.contains(word)));
    samples
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<usize>().unwrap())
        .sum()
}

/// `kubectl describe` finds an object's events by its UID.
pub fn wait_for_event(fixture: &Fixture, reason: &str, object: &Value) -> Value {
    let uid = fixture.api().get(object).unwrap()["metadata"]["uid"].clone();
    let event = wait_for(&format!("an event for {reason}"), TIMEOUT, || {
        let mut events = fixture.api().list("/api/v1/events").into_iter();
        events.find(|event| event["reason"] == reason && event["involvedObject"]["uid"] == uid)
    });
    assert_eq!(
        (&event["type"], &event["involvedObject"]["kind"]),
        (&json!("Warning"), &object["kind"])
    );
    event
}

fn services_without_direct_server_return_are_an_event_on_isolated_pods(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.run_pod("db", &[DB]);
    fixture.apply([allow_http("web")]);
    fixture.hns.run_kube_proxy(false);
    fixture.start();
    fixture.agent().wait_ready();
    web.assert(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    let status = || {
        let mut status = fixture.fairlead();
        status
            .args(["status", "--state-dir"])
            .arg(fixture.spec.state_dir());
        status.output().unwrap()
    };
    wait_until("the status to show the cause", TIMEOUT, || {
        let output = status();
        output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains("--enable-dsr")
    });
    let event = wait_for_event(&fixture, "NotEnforced", &pod("web", &[WEB]));
    assert!(
        event["message"]
            .as_str()
            .unwrap()
            .contains("direct server return"),
        "{event}"
    );

    fixture.hns.run_kube_proxy(true);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
}
