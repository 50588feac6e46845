//! A refused ADD gives its reason, and one that is let through is not logged as refused.

use fairlead_testkit::cns::dynamic_container;
use fairlead_testkit::pods::Topology;
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::{Call, EXEMPT, Fixture, TRY_AGAIN, serving, wait_metric};
use crate::ipam::fixture as ipam;

#[test]
fn the_message_names_the_awaited_list_and_its_last_error() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let agent = fixture.without_source().start();
    wait_metric(&agent, "serving", 1);
    let answer = fixture.sandbox("c1", "web-0", 1).1.run("ADD");
    answer.assert_error(TRY_AGAIN, "the network policies");
    answer.assert_error(TRY_AGAIN, "No such file");
}

#[test]
fn the_message_gives_the_kernels_refusal() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let mut unprivileged = std::process::Command::new(require!(fairlead_testkit::tool("setpriv")));
    unprivileged.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin"]);
    let agent = fixture
        .spec
        .clone()
        .wrapped_in(&unprivileged)
        .manifests(fixture.write_manifests(&[("web-0", "web")]))
        .start();
    wait_metric(&agent, "serving", 1);
    wait_until("the fault to be known", TIMEOUT, || {
        agent.get("/readyz").body.contains("CAP_NET_ADMIN")
    });
    fixture
        .sandbox("c1", "web-0", 1)
        .1
        .run("ADD")
        .assert_error(TRY_AGAIN, "CAP_NET_ADMIN");
}

#[test]
fn the_ipam_plugins_message_gives_the_sources_error() {
    let fixture = require!(ipam::Fixture::with_topology(
        Topology::Routed,
        &[dynamic_container(1, [5])]
    ));
    let agent = fixture.spec.clone().manifests(fixture.path("absent")).start();
    wait_metric(&agent, "serving", 1);
    let config = json!({"cniVersion": "1.1.0", "name": "pods", "type": "ptp",
        "ipam": {"type": "fairlead", "socket": fixture.spec.cni_socket()}});
    let answer = Call {
        config,
        ..Call::new(&fixture.spec.cni_socket(), "c1", "web")
    }
    .run("ADD");
    answer.assert_error(TRY_AGAIN, "this node's pods");
    answer.assert_error(TRY_AGAIN, "No such file");
}

#[test]
fn only_an_add_that_fails_is_logged_as_refused() {
    let fixture = require!(Fixture::new(Topology::Routed));
    let spec = fixture
        .spec
        .clone()
        .flag("--mode", "audit")
        .flag("--audit-namespaces", "trial");
    let agent = serving(spec.manifests(fixture.write_manifests(&[])).start());
    let cases = [("trial", true), (EXEMPT, true), ("shop", false)];
    std::thread::scope(|scope| {
        for (namespace, starts) in cases {
            let call =
                Call::new(&fixture.spec.cni_socket(), namespace, "unknown").pod(namespace, "unknown", "u1");
            scope.spawn(move || assert_eq!(call.run("ADD").success, starts));
        }
    });
    for (namespace, starts) in cases {
        let record = agent.wait_for_log(&[&format!("{namespace}/unknown"), "knows no pod"]);
        assert_eq!(
            record["message"].as_str().unwrap().contains("refused"),
            !starts,
            "{record}"
        );
    }
}
