//! Pods that come and go, addresses that are reassigned, and the flows that are open meanwhile.

use fairlead_testkit::pods::{Flow, Host, Outcome, Probe, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAILED_COMMITS, Fixture, on_port, tcp, udp, wait_for_all};
use super::neighbours::{add_service, via_service};
use super::objects::*;

pub const TERMINATED: &str = r#"fairlead_conntrack_flows_total{action="cut"}"#;
const DELETED: &str = r#"fairlead_conntrack_flows_total{action="deleted"}"#;

pub fn open(probes: &[Probe]) -> Vec<Flow> {
    probes.iter().map(Flow::open).collect()
}

/// The server speaks first, which is the harder order for a flow that conntrack has to pick up.
#[track_caller]
pub fn assert_alive(flows: &[Flow]) {
    for flow in flows {
        assert!(flow.reaches_client(), "the server is not heard on {flow}");
        assert!(flow.reaches_server(), "the client is not heard on {flow}");
    }
}

/// For connections that conntrack has never seen. Until the client speaks, nothing tells the server's
/// packets from a stranger's, so they wait for their retransmission.
#[track_caller]
pub fn assert_resume_with_the_client(flows: &[Flow]) {
    for flow in flows {
        assert!(
            !flow.reaches_client(),
            "an unsolicited segment entered an isolated pod on {flow}"
        );
        assert!(flow.reaches_server(), "the client is not heard on {flow}");
        wait_until(&format!("the server to be heard on {flow}"), TIMEOUT, || {
            flow.reaches_client()
        });
    }
}

#[track_caller]
fn wait_until_refused(flows: &[Flow]) {
    for flow in flows {
        wait_until(&format!("{flow} to be evaluated anew"), TIMEOUT, || {
            !flow.reaches_server()
        });
    }
}

#[test]
fn a_finished_pod_owns_no_address() {
    let mut fixture = require!(Fixture::routed());
    let successor = fixture.pod(1);
    let db = fixture.pod(2);
    let stranger = fixture.outside(1);
    let job = local("job", &successor);
    fixture.stage([job.clone(), local("db", &db), ingress("job", "job", json!([]))]);
    fixture.apply([allow("db", "db", pods("job"), 80)]);
    assert_dropped(&tcp(&stranger, &successor, 80));
    assert_answered(&tcp(&successor, &db, 80));

    for phase in ["Succeeded", "Failed"] {
        fixture.apply([
            with(job.clone(), "status/phase", phase),
            local("successor", &successor),
        ]);
        assert_answered(&tcp(&stranger, &successor, 80));
        assert_dropped(&tcp(&successor, &db, 80));
    }
}

#[test]
fn of_two_pods_that_report_one_address_either_can_go() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    let twins = |suffix| {
        let server = format!("web-{suffix}");
        let caller = format!("client-{suffix}");
        [
            labelled(local(&server, &web), "web"),
            labelled(remote(&caller, &client), "client"),
        ]
    };
    fixture.stage([allow("web", "web", pods("client"), 80)]);
    for old_pod in ["a", "b"] {
        fixture.apply([twins("a"), twins("b")].concat());
        for pod in twins(old_pod).iter() {
            fixture.unstage(pod);
        }
        fixture.apply([]);
        assert_answered(&tcp(&client, &web, 80));
        assert_dropped(&tcp(&stranger, &web, 80));
    }
}

#[test]
fn pods_with_no_address_freeze_no_set() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let client = fixture.remote_pod(1);
    let pending = |pod| with(pod, "status", json!({"phase": "Pending", "podIP": ""}));
    fixture.apply([
        local("web", &web),
        labelled(pending(local("web-1", &web)), "web"),
        labelled(
            with(
                pending(remote("unscheduled", &client)),
                "spec/nodeName",
                Value::Null,
            ),
            "client",
        ),
        pending(remote("client", &client)),
        allow("web", "web", pods("client"), 80),
    ]);
    assert_dropped(&tcp(&client, &web, 80));
    fixture.apply([remote("client", &client)]);
    assert_answered(&tcp(&client, &web, 80));
    assert_eq!(
        (
            fixture.count(FAILED_COMMITS),
            fixture.count("fairlead_pods_unenforced")
        ),
        (0, 0)
    );
}

#[test]
fn replies_pass_on_flows_from_before_the_first_policy() {
    let mut fixture = require!(Fixture::routed());
    let client = fixture.pod(1);
    let server = fixture.outside(1);
    let untracked = open(&tcp(&client, &server, 443));
    fixture.stage([local("client", &client)]);
    fixture.launch();
    fixture.agent().wait_ready();
    let flows = open(&[tcp(&client, &server, 80), udp(&client, &server, 80)].concat());

    fixture.apply([ingress("closed", "client", json!([]))]);
    assert_dropped(&on_port(&server, &client, 80));
    assert_alive(&flows);
    assert_resume_with_the_client(&untracked);
}

#[test]
fn flows_from_before_a_pods_address_was_known_are_evaluated_once_it_is() {
    let mut fixture = require!(Fixture::routed());
    let client = fixture.pod(1);
    let db = fixture.remote_pod(1);
    let stranger = fixture.outside(1);
    fixture.stage(link("client", "db", 80));
    fixture.apply([remote("db", &db), deny_all()]);
    let calls = |from, to| open(&[tcp(from, to, 80), udp(from, to, 80)].concat());
    let allowed = calls(&client, &db);
    let outbound = calls(&client, &stranger);
    let inbound = calls(&stranger, &client);

    fixture.apply([local("client", &client)]);
    for forbidden in [outbound, inbound] {
        wait_until_refused(&forbidden);
        assert!(forbidden.iter().all(|flow| !flow.reaches_client()));
    }
    assert_alive(&allowed);
}

#[test]
fn a_recreated_pod_changes_both_families_together() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let old = fixture.pod(2);
    let new = fixture.pod(3);
    let client = |uid, host| with(local("client", host), "metadata/uid", uid);
    fixture.stage(link("client", "web", 80));
    fixture.apply([local("web", &web), client("old", &old)]);
    assert_answered(&on_port(&old, &web, 80));
    assert_dropped(&on_port(&new, &web, 80));

    fixture.apply([client("new", &new)]);
    assert_answered(&on_port(&new, &web, 80));
    // The old pod is a peer until its sandbox is gone. A stranger then takes its addresses.
    fixture.unplug(&old);
    let old = fixture.pod(2);
    wait_for_all(
        &[on_port(&old, &web, 80), on_port(&new, &old, 80)].concat(),
        Outcome::Dropped,
    );
}

#[test]
fn open_connections_outlive_a_change_of_policy_or_labels() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let near = fixture.pod(2);
    let far = fixture.remote_pod(1);
    let [out, into] = link("client", "web", 80);
    fixture.stage([
        local("web", &web),
        labelled(local("near", &near), "client"),
        deny_all(),
        out,
        into.clone(),
    ]);
    fixture.apply([labelled(remote("far", &far), "client")]);
    let probes = [&near, &far]
        .map(|client| [tcp(client, &web, 80), udp(client, &web, 80)].concat())
        .concat();
    let flows = open(&probes);

    fixture.apply([remote("far", &far)]);
    assert_dropped(&tcp(&far, &web, 80));
    assert_alive(&flows);
    fixture.delete(&into);
    assert_dropped(&probes);
    assert_alive(&flows);
    fixture.stop();
    fixture.apply([]);
    assert_alive(&flows);
}

/// The sockets stay, and stand for the successor's: a leftover entry is all that would let their packets pass.
struct AddressReuse {
    fixture: Fixture,
    old_pods: [Value; 2],
    successors: [Value; 2],
    inherited: Vec<Flow>,
    unrelated: Vec<Flow>,
}

impl AddressReuse {
    fn new(mut fixture: Fixture) -> Self {
        let web = fixture.pod(1);
        let db = fixture.pod(2);
        let far = fixture.remote_pod(1);
        let unchanged_pod = fixture.remote_pod(2);
        let client = |name, host: &Host| labelled(remote(name, host), "client");
        let old_pods = [local("web", &web), client("far", &far)];
        fixture.stage(
            [
                link("client", "web", 53),
                link("client", "db", 53),
                link("web", "client", 53),
            ]
            .concat(),
        );
        fixture.stage([
            deny_all(),
            local("db", &db),
            client("unchanged-pod", &unchanged_pod),
        ]);
        fixture.apply(old_pods.clone());
        add_service(&fixture, &web, 53);
        let to_web = udp(&unchanged_pod, &web, 53);
        let inherited = [
            via_service(to_web.clone()),
            to_web,
            udp(&web, &unchanged_pod, 53),
            udp(&far, &db, 53),
        ];
        Self {
            old_pods,
            successors: [local("successor", &web), remote("far-successor", &far)],
            inherited: open(&inherited.concat()),
            unrelated: open(&[tcp(&unchanged_pod, &db, 53), udp(&unchanged_pod, &db, 53)].concat()),
            fixture,
        }
    }

    fn finish(self) {
        self.finish_by(DELETED);
    }

    fn finish_by(mut self, metric: &str) {
        self.fixture.apply(self.successors);
        wait_until_refused(&self.inherited);
        assert_alive(&self.unrelated);
        wait_until("the flows to be counted", TIMEOUT, || {
            self.fixture.count(metric) > 0
        });
    }

    fn remove_old_pods(&mut self) {
        for pod in &self.old_pods {
            self.fixture.unstage(pod);
        }
    }
}

#[test]
fn an_address_that_passes_straight_to_another_pod_loses_its_flows() {
    let mut reuse = AddressReuse::new(require!(Fixture::routed()));
    reuse.remove_old_pods();
    reuse.finish();
}

#[test]
fn an_address_that_is_unused_for_a_while_loses_its_flows() {
    let mut reuse = AddressReuse::new(require!(Fixture::routed()));
    reuse.remove_old_pods();
    reuse.fixture.apply([]);
    // A peer that has not noticed keeps sending, which renews its entry or makes another.
    for flow in &reuse.inherited {
        flow.reaches_server();
        flow.reaches_client();
    }
    reuse.finish();
}

#[test]
fn an_address_that_is_reassigned_after_a_crash_in_mid_save_has_its_flows_evaluated() {
    let mut reuse = AddressReuse::new(require!(Fixture::routed()));
    reuse.fixture.stop();
    std::fs::write(reuse.fixture.spec.state_dir().join("policy.behind"), "").unwrap();
    reuse.remove_old_pods();
    reuse.finish_by(TERMINATED);
}

#[test]
fn an_address_that_is_reassigned_while_no_agent_runs_loses_its_flows() {
    let mut reuse = AddressReuse::new(require!(Fixture::routed()));
    reuse.fixture.stop();
    reuse.remove_old_pods();
    reuse.finish();
}
