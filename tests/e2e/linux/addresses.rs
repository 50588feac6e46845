//! Pods that come and go, addresses that change hands, and the flows that are open meanwhile.

use fairlead_testkit::pods::{Flow, Host, Probe, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use super::bed::{Bed, FAILED_COMMITS, on_port, tcp, udp};
use super::neighbours::{add_service, via_service};
use super::objects::*;

pub const CUT: &str = r#"fairlead_conntrack_flows_total{action="cut"}"#;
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
        wait_until(&format!("{flow} to be judged anew"), TIMEOUT, || {
            !flow.reaches_server()
        });
    }
}

#[test]
fn p14_a_finished_pod_owns_no_address() {
    let mut bed = require!(Bed::routed());
    let (heir, db, stranger) = (bed.pod(1), bed.pod(2), bed.outside(1));
    let job = local("job", &heir);
    bed.stage([job.clone(), local("db", &db), ingress("job", "job", json!([]))]);
    bed.apply([allow("db", "db", pods("job"), 80)]);
    assert_dropped(&tcp(&stranger, &heir, 80));
    assert_answered(&tcp(&heir, &db, 80));

    for phase in ["Succeeded", "Failed"] {
        bed.apply([with(job.clone(), "status/phase", phase), local("heir", &heir)]);
        assert_answered(&tcp(&stranger, &heir, 80));
        assert_dropped(&tcp(&heir, &db, 80));
    }
}

#[test]
fn p15_of_two_pods_that_report_one_address_either_can_go() {
    let mut bed = require!(Bed::routed());
    let (web, client, stranger) = (bed.pod(1), bed.remote_pod(1), bed.outside(1));
    let twins = |suffix| {
        let (server, caller) = (format!("web-{suffix}"), format!("client-{suffix}"));
        [
            labelled(local(&server, &web), "web"),
            labelled(remote(&caller, &client), "client"),
        ]
    };
    bed.stage([allow("web", "web", pods("client"), 80)]);
    for leaver in ["a", "b"] {
        bed.apply([twins("a"), twins("b")].concat());
        twins(leaver).iter().for_each(|pod| bed.unstage(pod));
        bed.apply([]);
        assert_answered(&tcp(&client, &web, 80));
        assert_dropped(&tcp(&stranger, &web, 80));
    }
}

#[test]
fn p16_pods_with_no_address_freeze_no_set() {
    let mut bed = require!(Bed::routed());
    let (web, client) = (bed.pod(1), bed.remote_pod(1));
    let pending = |pod| with(pod, "status", json!({"phase": "Pending", "podIP": ""}));
    bed.apply([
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
    bed.apply([remote("client", &client)]);
    assert_answered(&tcp(&client, &web, 80));
    assert_eq!(
        (bed.count(FAILED_COMMITS), bed.count("fairlead_pods_unenforced")),
        (0, 0)
    );
}

#[test]
fn p19_replies_pass_on_flows_from_before_the_first_policy() {
    let mut bed = require!(Bed::routed());
    let (client, server) = (bed.pod(1), bed.outside(1));
    let untracked = open(&tcp(&client, &server, 443));
    bed.stage([local("client", &client)]);
    bed.launch();
    bed.agent().wait_ready();
    let flows = open(&[tcp(&client, &server, 80), udp(&client, &server, 80)].concat());

    bed.apply([ingress("closed", "client", json!([]))]);
    assert_dropped(&on_port(&server, &client, 80));
    assert_alive(&flows);
    assert_resume_with_the_client(&untracked);
}

#[test]
fn flows_from_before_a_pods_address_was_known_are_judged_once_it_is() {
    let mut bed = require!(Bed::routed());
    let (client, db, stranger) = (bed.pod(1), bed.remote_pod(1), bed.outside(1));
    bed.stage(link("client", "db", 80));
    bed.apply([remote("db", &db), deny_all()]);
    let calls = |from, to| open(&[tcp(from, to, 80), udp(from, to, 80)].concat());
    let (allowed, outbound, inbound) = (
        calls(&client, &db),
        calls(&client, &stranger),
        calls(&stranger, &client),
    );

    bed.apply([local("client", &client)]);
    for forbidden in [outbound, inbound] {
        wait_until_refused(&forbidden);
        assert!(forbidden.iter().all(|flow| !flow.reaches_client()));
    }
    assert_alive(&allowed);
}

#[test]
fn p21_a_recreated_pod_changes_both_families_together() {
    let mut bed = require!(Bed::routed());
    let (web, old, new) = (bed.pod(1), bed.pod(2), bed.pod(3));
    let client = |uid, host| with(local("client", host), "metadata/uid", uid);
    bed.stage(link("client", "web", 80));
    bed.apply([local("web", &web), client("old", &old)]);
    assert_answered(&on_port(&old, &web, 80));
    assert_dropped(&on_port(&new, &web, 80));

    bed.apply([client("new", &new)]);
    assert_answered(&on_port(&new, &web, 80));
    assert_dropped(&[on_port(&old, &web, 80), on_port(&new, &old, 80)].concat());
}

#[test]
fn open_connections_outlive_a_change_of_policy_or_labels() {
    let mut bed = require!(Bed::routed());
    let (web, near, far) = (bed.pod(1), bed.pod(2), bed.remote_pod(1));
    let [out, into] = link("client", "web", 80);
    bed.stage([
        local("web", &web),
        labelled(local("near", &near), "client"),
        deny_all(),
        out,
        into.clone(),
    ]);
    bed.apply([labelled(remote("far", &far), "client")]);
    let probes = [&near, &far]
        .map(|client| [tcp(client, &web, 80), udp(client, &web, 80)].concat())
        .concat();
    let flows = open(&probes);

    bed.apply([remote("far", &far)]);
    assert_dropped(&tcp(&far, &web, 80));
    assert_alive(&flows);
    bed.delete(&into);
    assert_dropped(&probes);
    assert_alive(&flows);
    bed.stop();
    bed.apply([]);
    assert_alive(&flows);
}

/// The sockets stay, and stand for the heir's: a leftover entry is all that would let their packets pass.
struct Handover {
    bed: Bed,
    leavers: [Value; 2],
    heirs: [Value; 2],
    inherited: Vec<Flow>,
    unrelated: Vec<Flow>,
}

impl Handover {
    fn new(mut bed: Bed) -> Self {
        let (web, db, far, stayer) = (bed.pod(1), bed.pod(2), bed.remote_pod(1), bed.remote_pod(2));
        let client = |name, host: &Host| labelled(remote(name, host), "client");
        let leavers = [local("web", &web), client("far", &far)];
        bed.stage(
            [
                link("client", "web", 53),
                link("client", "db", 53),
                link("web", "client", 53),
            ]
            .concat(),
        );
        bed.stage([deny_all(), local("db", &db), client("stayer", &stayer)]);
        bed.apply(leavers.clone());
        add_service(&bed, &web, 53);
        let to_web = udp(&stayer, &web, 53);
        let inherited = [
            via_service(to_web.clone()),
            to_web,
            udp(&web, &stayer, 53),
            udp(&far, &db, 53),
        ];
        Self {
            leavers,
            heirs: [local("heir", &web), remote("far-heir", &far)],
            inherited: open(&inherited.concat()),
            unrelated: open(&[tcp(&stayer, &db, 53), udp(&stayer, &db, 53)].concat()),
            bed,
        }
    }

    fn finish(self) {
        self.finish_by(DELETED);
    }

    fn finish_by(mut self, metric: &str) {
        self.bed.apply(self.heirs);
        wait_until_refused(&self.inherited);
        assert_alive(&self.unrelated);
        wait_until("the flows to be counted", TIMEOUT, || self.bed.count(metric) > 0);
    }

    fn remove_leavers(&mut self) {
        self.leavers.iter().for_each(|pod| self.bed.unstage(pod));
    }
}

#[test]
fn an_address_that_passes_straight_to_another_pod_loses_its_flows() {
    let mut handover = Handover::new(require!(Bed::routed()));
    handover.remove_leavers();
    handover.finish();
}

#[test]
fn an_address_that_lies_free_for_a_while_loses_its_flows() {
    let mut handover = Handover::new(require!(Bed::routed()));
    handover.remove_leavers();
    handover.bed.apply([]);
    // A peer that has not noticed keeps sending, which renews its entry or makes another.
    for flow in &handover.inherited {
        flow.reaches_server();
        flow.reaches_client();
    }
    handover.finish();
}

#[test]
fn an_address_that_changes_hands_after_a_crash_in_mid_save_has_its_flows_judged() {
    let mut handover = Handover::new(require!(Bed::routed()));
    handover.bed.stop();
    std::fs::write(handover.bed.spec.state_dir().join("policy.behind"), "").unwrap();
    handover.remove_leavers();
    handover.finish_by(CUT);
}

#[test]
fn an_address_that_changes_hands_while_no_agent_runs_loses_its_flows() {
    let mut handover = Handover::new(require!(Bed::routed()));
    handover.bed.stop();
    handover.remove_leavers();
    handover.finish();
}
