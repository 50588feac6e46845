//! Finding the endpoints that belong to a pod, and leaving all others alone.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use fairlead_testkit::hns::node::{ATTACHED, ATTACHED_SHARING, CREATED, DETACHED};
use fairlead_testkit::hns::{
    Behaviour, Effect, Endpoint, Fault, Mark, Network, Quirk, Verb, new_guid, pod_endpoint, presets,
};
use fairlead_testkit::{TIMEOUT, holds_for, wait_until};

use super::fixture::Fixture;
use super::objects::*;

super::on_manifests!(
    a_reused_address_gets_the_live_pods_rules,
    remote_endpoints_that_the_filter_hides_are_never_opened,
    remote_endpoints_that_are_listed_are_opened_only_once,
    attached_and_late_endpoints_get_their_rules,
    every_nic_of_a_pod_is_policed_on_any_network,
    endpoints_that_no_live_pod_claims_are_left_alone,
);

pub fn a_reused_address_gets_the_live_pods_rules(mut fixture: Fixture) {
    let mut old = pod("old", &[WEB]);
    let mut new = pod("new", &[WEB]);
    old["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z".into();
    old["metadata"]["deletionTimestamp"] = "2026-01-02T00:00:00Z".into();
    new["metadata"]["creationTimestamp"] = "2026-01-02T00:00:01Z".into();
    let rules_of_new = ["allow in 192.0.2.1 80/tcp", "block in 192.0.2.1 22/tcp"];

    for order in [
        ["+old", "+new", "-old"],
        ["+old", "-old", "+new"],
        ["+new", "+old", "-old"],
    ] {
        fixture = fixture.renew();
        let stale = fixture.hns.add(Endpoint {
            state: DETACHED,
            ..pod_endpoint(&[WEB], presets::aks())
        });
        let live = fixture.hns.attach(&[WEB], presets::aks());
        let control = fixture.hns.attach(&[DB], presets::aks());
        fixture.apply([allow("old", "old", cidr("192.0.2.0/24"), 22), allow_http("new")]);
        fixture.apply((0..3).map(|step| {
            allow(
                &format!("w{step}"),
                &format!("w{step}"),
                cidr("192.0.2.0/24"),
                9000 + step,
            )
        }));
        fixture.start();

        let mut since_new = None;
        for (step, event) in order.into_iter().enumerate() {
            match event {
                "+old" => fixture.apply([old.clone()]),
                "+new" => fixture.apply([new.clone()]),
                _ => fixture.delete(&old),
            }
            // Pod events keep their order, so once the control pod's ACLs change, this one has been seen.
            let mut relabelled = pod("control", &[DB]);
            relabelled["metadata"]["labels"]["app"] = format!("w{step}").into();
            fixture.apply([relabelled]);
            control.wait_for(&[
                &format!("allow in 192.0.2.1 {}/tcp", 9000 + step),
                "block in 192.0.2.1 1/tcp",
            ]);
            if event == "+new" {
                since_new = Some(live.wait_for(&rules_of_new));
            }
        }
        live.wait_for_reads(3);
        live.assert_ever_since(since_new.unwrap(), &rules_of_new);
        assert_eq!(stale.writes(), [], "{order:?}");
    }
}

fn remote_endpoints_that_the_filter_hides_are_never_opened(fixture: Fixture) {
    converge_among_remote_endpoints(fixture, CREATED, 0);
}

fn remote_endpoints_that_are_listed_are_opened_only_once(fixture: Fixture) {
    converge_among_remote_endpoints(fixture, ATTACHED_SHARING, 4000);
}

/// Spreads 16 pods, one of whose endpoints vanishes, among 4,000 remote endpoints in `state`.
fn converge_among_remote_endpoints(mut fixture: Fixture, state: u32, expected_opens: usize) {
    let mut local = Vec::new();
    let mut remote = BTreeSet::new();
    for n in 1..=16 {
        let own = format!("198.18.1.{n}");
        local.push(fixture.run_pod(&format!("p{n}"), &[&own]));
        // One has the local pod's address, as a stale one can.
        let addresses = (1..250).map(|index| lone_address(n * 250 + index)).chain([own]);
        let endpoints = addresses.map(|address| Endpoint {
            remote: true,
            state,
            namespace: None,
            ..pod_endpoint(&[&address], vec![])
        });
        fixture
            .hns
            .add_all(endpoints.inspect(|endpoint| _ = remote.insert(endpoint.id.clone())));
    }
    let vanishing = local.swap_remove(7);
    fixture
        .hns
        .set_faults([Fault::on(Verb::Open, &vanishing.id, Effect::Vanish)]);
    fixture.apply([for_all(allow_http("any"))]);
    fixture.flag("--resync", "1s");
    fixture.start();

    let calls = |verb| {
        fixture
            .hns
            .calls_since(Mark::START, |finished| finished.call.verb == verb)
    };
    let remote_opens = || {
        calls(Verb::Open)
            .iter()
            .flat_map(|open| &open.call.id)
            .filter(|id| remote.contains(*id))
            .count()
    };
    // A slow machine gets its time, for as long as the agent makes progress.
    for step in (0..=expected_opens).step_by(500) {
        wait_until(&format!("{step} remote endpoints to be opened"), TIMEOUT, || {
            sleep(Duration::from_millis(300));
            remote_opens() >= step
        });
    }
    fixture.agent().wait_ready();
    for nic in &local {
        nic.assert(&HTTP_ONLY);
    }
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    local[0].wait_for_reads(3);
    assert_eq!((calls(Verb::Modify).len(), remote_opens()), (15, expected_opens));
}

pub fn attached_and_late_endpoints_get_their_rules(mut fixture: Fixture) {
    let attached = fixture.hns.add(Endpoint {
        state: ATTACHED,
        ..pod_endpoint(&[WEB], presets::aks())
    });
    fixture.apply([
        pod("web", &[WEB]),
        pod("db", &[DB]),
        allow_http("web"),
        allow_http("db"),
    ]);
    fixture.start();
    attached.wait_for(&HTTP_ONLY);

    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    holds_for(
        "the pod with no endpoint is reported",
        Duration::from_secs(5),
        || fixture.agent().metric("fairlead_pods_unenforced") == Some(1.0),
    );
    fixture.hns.attach(&[DB], presets::aks()).wait_for(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
}

fn every_nic_of_a_pod_is_policed_on_any_network(mut fixture: Fixture) {
    let network = new_guid();
    fixture.hns.put_network(Network {
        id: network.clone(),
        name: "azure-000d3a000001".into(),
        policies: vec![],
    });
    let elsewhere = |addresses: &[&str]| Endpoint {
        network: network.clone(),
        ..pod_endpoint(addresses, presets::aks())
    };
    let first = fixture.run_pod("web", &[WEB]);
    let second = fixture.hns.add(Endpoint {
        namespace: first.endpoint().namespace,
        ..elsewhere(&["198.18.9.6"])
    });
    // The pod's address need not be the first on its endpoint.
    let db = fixture.hns.add(elsewhere(&["2001:db8:1::7", DB]));
    fixture.apply([pod("db", &[DB]), allow_http("web"), allow_http("db")]);
    fixture.start();
    for nic in [first, second, db] {
        nic.wait_for(&HTTP_ONLY);
    }
}

fn endpoints_that_no_live_pod_claims_are_left_alone(mut fixture: Fixture) {
    fixture.hns.set_behaviour(Behaviour {
        replies: vec![Quirk::FlagsByName, Quirk::NoState],
        ..Behaviour::default()
    });
    // Two endpoints with no sandbox are not thereby NICs of one pod.
    let no_sandbox = |address| Endpoint {
        namespace: Some("00000000-0000-0000-0000-000000000000".into()),
        ..pod_endpoint(&[address], presets::aks())
    };
    let web = fixture.hns.add(no_sandbox(WEB));
    let others = [
        no_sandbox(NODE_IP),
        pod_endpoint(&[DB], presets::aks()),
        pod_endpoint(&["198.18.1.8"], presets::aks()),
        Endpoint {
            remote: true,
            ..pod_endpoint(&[WEB], vec![])
        },
    ]
    .map(|endpoint| fixture.hns.add(endpoint));
    let mut on_host = pod("on-host", &[NODE_IP]);
    let mut finished = pod("finished", &[DB]);
    on_host["spec"]["hostNetwork"] = true.into();
    finished["status"]["phase"] = "Succeeded".into();
    fixture.apply([pod("web", &[WEB]), on_host, finished, deny_all()]);
    fixture.start();

    web.wait_for(&[NODE_IS_ALLOWED, "block in 192.0.2.1 80/tcp"]);
    web.wait_for_reads(3);
    for nic in others {
        assert_eq!(nic.writes(), [], "{:?}", nic.endpoint());
    }
}
