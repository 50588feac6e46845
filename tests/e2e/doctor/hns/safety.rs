//! The node is left as it was found, whatever goes wrong.

use std::time::Duration;

use fairlead_testkit::hns::{Effect, Fault, Filters, Object, Policy, error};
use fairlead_testkit::{AgentSpec, Process, Signal, TIMEOUT, require, wait_until, write_then_rename};
use serde_json::json;

use super::*;
use crate::windows::objects;

const ON_AZURE: &str = "--hns-network azure --hns-address 198.18.9.9";

impl Node<'_> {
    /// A run that has got as far as a call that `effect` holds up.
    fn stalled(&self, verb: Verb, effect: Effect, arguments: &str) -> Process {
        self.hns.set_faults([Fault::on_all(verb, effect)]);
        let process = Process::spawn(
            "doctor",
            &mut self.command(&format!("--hns-timeout 5m {arguments}")),
        );
        wait_until("a call to be held up", TIMEOUT, || self.is_stalled(verb));
        process
    }

    /// Makes the next run end at its first write.
    fn fail_writes(&self) {
        self.hns
            .set_faults([Fault::on_all(Verb::Modify, Effect::Fail(error::SERVICE_STOPPING))]);
    }
}

#[test]
fn failed_and_hung_calls_leave_nothing() {
    let fixture = require!(Fixture::new());
    for (fault, words) in [
        (
            Fault::on_all(Verb::Create, Effect::Fail(error::DEGRADED)),
            "cannot create the scratch network",
        ),
        (
            Fault::on_all(Verb::Create, Effect::FailAfterActing(error::DEGRADED)),
            "cannot create the scratch network",
        ),
        (
            Fault::on_all(Verb::Modify, Effect::FailInRecordOnly(error::RPC_UNAVAILABLE)),
            "0x800706BA",
        ),
        (Fault::on_all(Verb::Modify, Effect::Vanish), "has vanished"),
        (
            Fault::on_all(Verb::Modify, Effect::Hang),
            "did not answer within 4s",
        ),
    ] {
        let node = fixture.node(Behaviour::default());
        node.hns.set_faults([fault]);
        let run = Run::of(node.command("--hns-timeout 4s"));
        run.exits(2, words);
        assert_eq!(run.report["scratch"]["notRemoved"], Value::Null);
        node.assert_as_found();
    }

    let node = fixture.node(Behaviour::default());
    node.hns.set_faults([Fault::on(
        Verb::Create,
        AZURE_NETWORK,
        Effect::FailAfterActing(error::DEGRADED),
    )]);
    node.run(ON_AZURE).exits(2, "cannot create the scratch endpoint");
}

#[test]
fn ctrl_c_leaves_nothing_even_in_the_middle_of_a_creation() {
    let fixture = require!(Fixture::new());
    for (verb, effect, arguments, deletions) in [
        (Verb::Modify, Effect::Hang, "", 2),
        (Verb::Create, Effect::Delay(Duration::from_secs(3)), ON_AZURE, 1),
    ] {
        let node = fixture.node(Behaviour::default());
        let mut doctor = node.stalled(verb, effect, arguments);
        doctor.signal(Signal::SIGINT);
        assert_eq!(doctor.wait(TIMEOUT).code(), Some(2));
        assert!(doctor.output().contains("stopped early: interrupted"));
        assert_eq!(node.count(Verb::Delete), deletions);
        node.assert_as_found();
    }
}

#[test]
fn the_agent_and_a_second_run_leave_the_scratch_alone_and_a_later_run_removes_it() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour::default());
    let mut doctor = node.stalled(Verb::Modify, Effect::Hang, "");
    Run::of(node.command("")).exits(2, "is running on this node");
    let (endpoints, networks) = node.scratch();
    assert_eq!((endpoints.len(), networks), (1, 1));

    // In this mode the agent takes its ACLs off every endpoint that it sees, a pod's or not.
    let block: Policy = presets::acl(
        "Block",
        "In",
        2999,
        json!({"Id": "azure-acl.fairlead-in-block-1"}),
    );
    let scratch = node.hns.add(Endpoint {
        policies: vec![block],
        ..endpoints[0].clone()
    });
    let manifests = fixture.netns.dir().join("node.json");
    write_then_rename(&manifests, objects::node("n1", &[objects::NODE_IP]).to_string());
    let mark = node.hns.mark();
    let spec = AgentSpec::from_command(&fixture.netns, &node.fairlead());
    let agent = spec
        .manifests(manifests)
        .flag("--mode", "off")
        .flag("--resync", "200ms")
        .start();
    node.pod.wait_for_reads(3);
    assert_eq!(
        node.hns
            .calls_since(mark, |finished| finished.call.id.as_ref() == Some(&scratch.id)),
        []
    );
    drop(agent);

    doctor.signal(Signal::SIGKILL);
    doctor.wait(TIMEOUT);
    assert_eq!(node.scratch().1, 1);
    node.fail_writes();
    assert_eq!(node.run("").report["scratch"]["leftoversRemoved"], 2);
}

#[test]
fn what_cannot_be_deleted_is_reported_and_goes_with_the_next_run() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour {
        unattached_takes_no_write: true,
        ..Behaviour::default()
    });
    node.hns
        .set_faults([Fault::on_all(Verb::Delete, Effect::Fail(error::DEGRADED))]);
    let run = Run::of(node.command(""));
    run.exits(2, "fairlead-doctor-scratch may be left");
    assert!(
        run.report["scratch"]["notRemoved"]
            .as_str()
            .unwrap()
            .contains("0x803B0017")
    );

    node.hns.set_faults([Fault::on_all(Verb::Delete, Effect::Hang)]);
    Run::of(node.command("--hns-timeout 4s"))
        .exits(2, "cannot delete the scratch endpoint: HNS did not answer");
    assert_eq!(
        node.count(Verb::Create),
        2,
        "it made more while the last was still there"
    );

    // Deleting the network would delete the container's endpoint.
    node.hns.set_faults([]);
    let network = node.scratch().0[0].network.clone();
    let container = node.hns.add(Endpoint {
        network,
        ..pod_endpoint(&["192.0.2.20"], vec![])
    });
    Run::of(node.command("")).exits(2, "a container uses it");
    assert_eq!(node.scratch().1, 1);
    container.remove();
    assert_eq!(node.run("").report["scratch"]["leftoversRemoved"], 2);
}

#[test]
fn an_hns_that_ignores_filters_loses_no_pod() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour {
        filters: Filters::Ignored,
        ..Behaviour::default()
    });
    node.fail_writes();
    node.run("")
        .has(13, "differs", "lists the unattached scratch endpoint")
        .has(13, "noted", "filter is ignored");
}

#[test]
fn on_the_nodes_network_it_takes_only_a_free_address_that_it_was_given() {
    let fixture = require!(Fixture::new());
    let node = fixture.node(Behaviour::default());
    for (network, address, words) in [
        ("azure", WEB, "already has the address"),
        ("azure", REMOTE, "already has the address"),
        ("azure", "198.18.0.1", "itself uses"),
        ("azure", "198.18.255.255", "no host address"),
        ("azure", "192.0.2.9", "no host address"),
        ("calico", "198.18.9.9", "no network \"calico\", only [\"azure\"]"),
    ] {
        node.run(&format!("--hns-network {network} --hns-address {address}"))
            .exits(2, words);
    }
    assert_eq!(node.count(Verb::Create), 0);

    let run = node.run(ON_AZURE);
    run.exits(0, "");
    assert_eq!(run.report["scratch"]["networkType"], "L2Bridge");
    assert!(!run.report.to_string().contains("198.18.9.9"));
    let creations = node
        .hns
        .calls_since(Mark::START, |finished| finished.call.verb == Verb::Create);
    assert!(
        matches!(&creations[..], [only] if only.call.object == Object::Endpoint && only.call.input.contains("198.18.9.9"))
    );

    let node = fixture.node(Behaviour {
        picks_addresses: true,
        ..Behaviour::default()
    });
    node.run(ON_AZURE).exits(2, "the address that it asked for");
    assert_eq!(node.count(Verb::Modify), 0);
}
