//! Against a real API server: restarts, outages and relists, under traffic that never stops.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use fairlead_testkit::pods::{Host, Outcome, Probe, assert_answered, assert_dropped, probe_during};
use fairlead_testkit::{Agent, AgentSpec, ApiServer, Signal, TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::addresses::{assert_alive, open};
use super::first_packet::cni_add;
use super::fixture::{COMMITS, Fixture, on_port, suspend, tcp, udp, wait_for_all};
use super::objects::*;
use super::ruleset::{nft, writes_during};

const SOURCE_ERRORS: &str = "fairlead_source_errors_total";

struct Cluster {
    fixture: Fixture,
    api: ApiServer,
    spec: AgentSpec,
    web: Host,
    allowed: Vec<Probe>,
    denied: Vec<Probe>,
}

impl Cluster {
    fn new(fixture: Fixture, api: ApiServer) -> Self {
        let web = fixture.pod(1);
        let near = fixture.pod(2);
        let far = fixture.remote_pod(1);
        let stranger = fixture.remote_pod(2);
        let clients = [local("near", &near), remote("far", &far)].map(|pod| labelled(pod, "client"));
        // Server-side apply cannot take two addresses of one type.
        api.patch_status(&api.apply(&with(node(), "status", json!({}))), &node()["status"]);
        let rest = [local("web", &web), remote("stranger", &stranger), deny_all()];
        for object in [&rest[..], &clients, &link("client", "web", 80)].concat() {
            api.apply(&object);
        }
        let allowed = [tcp(&near, &web, 80), on_port(&far, &web, 80)].concat();
        let denied = [on_port(&stranger, &web, 80), udp(&near, &stranger, 80)].concat();
        assert_answered(&denied);
        let spec = fixture.spec.clone().kubeconfig(api.kubeconfig());
        let mut cluster = Self {
            spec,
            fixture,
            api,
            web,
            allowed,
            denied,
        };
        cluster.add_unreported_pod(&stranger);
        cluster
    }

    /// A client whose address only the CNI plugin has told of. It leaves no agent running.
    fn add_unreported_pod(&mut self, stranger: &Host) {
        let host = self.fixture.pod(9);
        let pod = self
            .api
            .create_pod("default/unreported", "n1", &[("app", "client")], &[]);
        let agent = self.start();
        cni_add(&self.spec, &agent, &pod, &host);
        agent.kill();
        self.allowed.extend(udp(&host, &self.web, 80));
        self.denied
            .extend([udp(&host, stranger, 80), udp(stranger, &host, 80)].concat());
    }

    fn start(&self) -> Agent {
        let agent = self.spec.start();
        agent.wait_ready();
        wait_for_all(&self.allowed, Outcome::Answered);
        agent
    }

    /// New flows all the while, and connections that are open from start to end.
    #[track_caller]
    fn assert_undisturbed_by(&self, what: &str, work: impl FnOnce() + Send) {
        // On a slow machine, the work outlasts the 30 s for which a silent UDP flow is tracked.
        self.fixture
            .netns()
            .run("echo 600 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout");
        let flows = open(&self.allowed[..6]);
        let stats = probe_during(&self.allowed, &self.denied, work);
        println!("{what}: {stats}");
        stats.assert_clean();
        assert_alive(&flows);
    }
}

#[test]
fn fifty_kills_and_a_partial_view_neither_leak_nor_lose_a_packet() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let cluster = Cluster::new(fixture, api);

    cluster.assert_undisturbed_by("50 kills", || kill_fifty_times(&cluster));
    cluster.assert_undisturbed_by("a partial view", || restart_without_remote_pods(&cluster));
}

/// Each agent finds the policy changed, and dies at another point of catching up. The last gets there.
fn kill_fifty_times(cluster: &Cluster) {
    let visitor = cluster.fixture.outside(1);
    for round in 1..=50 {
        let port = 1000 + round;
        cluster
            .api
            .apply(&ingress("changing", "web", json!([{"ports": [{"port": port}]}])));
        let agent = cluster.spec.start();
        match round % 3 {
            0 => {}
            1 => drop(agent.get("/healthz")),
            _ => wait_for_all(&tcp(&visitor, &cluster.web, port), Outcome::Answered),
        }
        sleep(Duration::from_millis(round.into()));
        agent.kill();
    }
}

fn restart_without_remote_pods(cluster: &Cluster) {
    let blind = cluster
        .spec
        .clone()
        .kubeconfig(kubeconfig_of_the_node(&cluster.api));
    let start_without_remote_pods = || {
        let agent = blind.start();
        wait_until("remote pods alone to be missing", TIMEOUT, || {
            agent.metric(SOURCE_ERRORS) > Some(0.0) && agent.metric("fairlead_pods_isolated") == Some(3.0)
        });
        agent
    };
    let writes = writes_during(cluster.fixture.netns(), || {
        assert!(start_without_remote_pods().terminate().success());
        fs::remove_file(cluster.spec.state_dir().join("policy.json")).unwrap();
        assert!(start_without_remote_pods().terminate().success());
    });
    assert_eq!(writes, [""; 0]);

    // Isolation does not wait for them, and the peers already installed outlast the change.
    let agent = start_without_remote_pods();
    let newcomer = cluster.fixture.pod(3);
    let probes = tcp(&cluster.fixture.outside(1), &newcomer, 80);
    assert_answered(&probes);
    cluster.api.apply(&labelled(local("newcomer", &newcomer), "web"));
    wait_for_all(&probes, Outcome::Dropped);
    assert_answered(&tcp(&cluster.allowed[2].client, &newcomer, 80));
    assert_eq!(
        agent.metric(r#"fairlead_pods_watched{scope="remote"}"#),
        Some(0.0)
    );
}

/// RBAC cannot tell one node's pods from the rest, but a node's own identity may list only its own.
fn kubeconfig_of_the_node(api: &ApiServer) -> std::path::PathBuf {
    let resources = ["nodes", "namespaces", "networkpolicies"];
    let groups = ["", "networking.k8s.io"];
    let rules = json!([{"apiGroups": groups, "resources": resources, "verbs": ["list", "watch"]}]);
    let path = api.kubeconfig_for("no-pods", rules);
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "no-pods"},
    });
    api.patch(
        &binding,
        &json!({"subjects": [{"kind": "User", "name": "system:node:n1"}]}),
    );
    let as_node = "  user:\n    as: system:node:n1\n    as-groups: [system:nodes]\n";
    fs::write(
        &path,
        fs::read_to_string(api.kubeconfig())
            .unwrap()
            .replace("  user:\n", as_node),
    )
    .unwrap();
    path
}

#[test]
fn an_outage_changes_nothing_and_the_relist_makes_up_for_missed_deletions() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let cluster = Cluster::new(fixture, api);
    let api = &cluster.api;
    let old_pod = cluster.fixture.remote_pod(3);
    let to_delete: [Value; 2] = [
        labelled(remote("old-pod", &old_pod), "client"),
        ingress("ssh", "web", json!([{"ports": [{"port": 22}]}])),
    ];
    for object in &to_delete {
        api.apply(object);
    }
    let by_doomed = [tcp(&old_pod, &cluster.web, 80), tcp(&old_pod, &cluster.web, 22)].concat();
    let agent = cluster.start();

    cluster.assert_undisturbed_by("an outage and a relist", || {
        let commits = agent.metric(COMMITS);
        api.stop();
        wait_until("the outage to be noticed", TIMEOUT, || {
            agent.metric(SOURCE_ERRORS) > Some(0.0)
        });
        assert_answered(&by_doomed);
        assert_eq!((agent.metric(COMMITS), agent.is_ready()), (commits, true));

        suspend(&agent);
        api.restart();
        for object in &to_delete {
            api.delete(object);
        }
        agent.signal(Signal::SIGCONT);
        wait_for_all(&by_doomed, Outcome::Dropped);
    });

    // A reboot, as far as the agent can tell, with the API server still away.
    assert!(agent.terminate().success());
    api.stop();
    nft(cluster.fixture.netns(), "flush ruleset");
    assert_answered(&cluster.denied);
    let agent = cluster.spec.start();
    wait_for_all(&cluster.denied, Outcome::Dropped);
    assert_answered(&cluster.allowed);
    assert_dropped(&by_doomed);
    assert!(!agent.is_ready());
}
