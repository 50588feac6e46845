//! Guardrails outlast a restart, the loss of the right to list them, and a reboot with no API server.

use std::fs;

use fairlead_testkit::pods::{Outcome, assert_answered, assert_dropped, probe_during};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::Cluster;
use super::objects::*;
use crate::linux::first_packet::cni_add;
use crate::linux::fixture::{udp, wait_for_all};
use crate::linux::objects::{egress, in_every_protocol, local, remote, with};
use crate::linux::ruleset::{nft, writes_during};

#[test]
fn every_tier_stays_in_force_without_the_list_and_without_the_server() {
    let cluster = require!(Cluster::new());
    let Cluster {
        api, fixture, spec, ..
    } = &cluster;
    cluster.install("experimental");
    cluster.set_guardrail_rights(true);
    let [web, job] = [1, 2].map(|number| fixture.pod(number));
    let vault = fixture.remote_pod(1);
    let site = fixture.outside(1);
    api.create_namespace("tenant", &[("guarded", "true")]);
    api.create_namespace("vault", &[("secret", "true")]);
    let admin = json!({"egress": [
        to("Deny", namespaces("secret", "true")),
        on_udp(to("Accept", networks(&site)), 81),
        on_udp(to("Pass", networks(&site)), 80),
        on_udp(to("Pass", networks(&site)), 82),
        to("Deny", networks(&site)),
    ]});
    let baseline = json!({"egress": [on_udp(to("Deny", networks(&site)), 80)]});
    for policy in [
        guardrail("admin", "Admin", 1, admin),
        guardrail("baseline", "Baseline", 1, baseline),
    ] {
        api.apply(&with(policy, "spec/subject", namespaces("guarded", "true")));
    }
    let ports = [80, 83].map(|port| json!({"ports": in_every_protocol(port)}));
    for object in [
        local("tenant/web", &web),
        local("tenant/job", &job),
        remote("vault/vault", &vault),
        egress("tenant/web", "web", json!(ports)),
    ] {
        api.apply(&object);
    }
    let allowed = [(&web, 80), (&web, 81), (&job, 82)].map(|(pod, port)| udp(pod, &site, port));
    let allowed = allowed.concat();
    let denied = [
        udp(&web, &vault, 80),
        udp(&web, &site, 82),
        udp(&web, &site, 83),
        udp(&job, &site, 80),
    ]
    .concat();
    assert_answered(&denied);
    let saved_policies = spec.state_dir().join("cluster-policies.json");
    let start = || {
        let agent = spec.start();
        agent.wait_ready();
        agent
    };
    let agent = start();
    wait_for_all(&allowed, Outcome::Answered);
    wait_until("the policies to be saved", TIMEOUT, || saved_policies.exists());
    assert!(agent.terminate().success());

    let writes = writes_during(fixture.netns(), || {
        let stats = probe_during(&allowed, &denied, || {
            assert!(start().terminate().success());
            cluster.set_guardrail_rights(false);
            cluster.wait_for_doctor("failure", "may not list");
            assert!(start().terminate().success());
        });
        stats.assert_clean();
    });
    assert_eq!(writes, [""; 0]);

    // The list is still forbidden, yet a new pod starts, and has its guardrails.
    let agent = start();
    let newcomer = fixture.pod(3);
    let pod = api.create_pod("tenant/new", "n1", &[], &[]);
    assert_answered(&udp(&newcomer, &site, 83));
    cni_add(spec, &agent, &pod, &newcomer);
    assert_dropped(&udp(&newcomer, &site, 83));
    assert_answered(&udp(&newcomer, &site, 81));
    cluster.wait_for_status(1, "403");
    assert!(agent.terminate().success());

    // The saved plan shows that there were guardrails, so their loss is not taken for an empty list.
    fs::remove_file(&saved_policies).unwrap();
    let agent = spec.start();
    cluster.wait_for_status(1, "403");
    wait_until("only the cluster policies to be missing", TIMEOUT, || {
        agent
            .get("/readyz")
            .body
            .contains("waiting for the cluster network policies")
    });
    assert_dropped(&denied);
    assert!(agent.terminate().success());

    api.stop();
    nft(fixture.netns(), "flush ruleset");
    assert_answered(&denied);
    let _agent = spec.start();
    wait_for_all(&denied, Outcome::Dropped);
    assert_answered(&allowed);
}
