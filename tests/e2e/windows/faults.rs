//! An HNS that is slow, hung, failing or restarting.

use std::time::{Duration, Instant};

use fairlead_testkit::hns::{Effect, Fault, Mark, Verb, error, presets};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::fixture::Fixture;
use super::objects::*;

super::on_manifests!(
    slow_and_failing_writes_delay_nothing_else,
    rules_return_after_hns_restarts,
    hung_calls_delay_no_other_endpoint,
    an_error_record_beside_success_is_a_failure,
    a_write_that_took_effect_despite_its_error_is_not_repeated,
    a_failed_read_never_leads_to_a_write,
);

fn slow_and_failing_writes_delay_nothing_else(mut fixture: Fixture) {
    let failing = fixture.run_pod("db", &[DB]);
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply((0..500).map(unmergeable).chain([allow_http("db")]));
    fixture.hns.set_faults([
        Fault::on(Verb::Modify, &web.id, Effect::Delay(Duration::from_secs(2))),
        Fault::on(Verb::Modify, &failing.id, Effect::Fail(error::PORT_NOT_FOUND)),
    ]);
    fixture.start();
    let first = [
        "allow in 198.19.0.0 2000/tcp",
        "allow in 198.19.3.230 2499/tcp",
        "block in 198.19.0.0 2001/tcp",
    ];
    let mark = web.wait_for(&first);
    fixture.agent().wait_ready();
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    fixture.wait_for_some(r#"fairlead_hns_writes_total{result="error"}"#);

    let attempts = failing.writes().len();
    web.wait_for_reads(20);
    let attempts = failing.writes().len() - attempts;
    assert!(
        attempts < 10,
        "{attempts} attempts in 20 passes is no backing off"
    );
    assert_eq!(web.writes().len(), 1);

    fixture.apply((500..600).map(unmergeable));
    wait_until("the second write to begin", TIMEOUT, || {
        web.stalled(Verb::Modify) == 2
    });
    fixture.start();
    web.wait_for(&["allow in 198.19.4.174 2599/tcp"]);
    web.wait_for_reads(3);
    web.assert_ever_since(mark, &first);
    assert_eq!(web.writes().len(), 2);

    fixture.hns.set_faults([]);
    failing.wait_for(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
}

pub fn rules_return_after_hns_restarts(mut fixture: Fixture) {
    let [stripped, renamed, missing, intact] = [("a", 1), ("b", 2), ("c", 3), ("d", 4)].map(|(name, n)| {
        fixture.apply([allow_http(name)]);
        fixture.run_pod(name, &[&format!("198.18.1.{n}")])
    });
    fixture.start();
    for nic in [&stripped, &renamed, &missing, &intact] {
        nic.wait_for(&HTTP_ONLY);
    }

    fixture
        .hns
        .set_faults([Fault::everywhere(Effect::Fail(error::SERVICE_STOPPING))]);
    fixture.wait_for_some("fairlead_hns_errors_total");
    assert_eq!(fixture.agent().get("/healthz").status, 200);
    stripped.edit(|endpoint| endpoint.policies = presets::aks());
    renamed.remove();
    let renamed = fixture.hns.attach(&["198.18.1.2"], presets::aks());
    missing.remove();
    let mark = fixture.hns.mark();
    fixture
        .hns
        .set_faults([Fault::everywhere(Effect::Fail(error::RPC_UNAVAILABLE))]);
    wait_until("another failed call", TIMEOUT, || {
        !fixture
            .hns
            .calls_since(mark, |call| call.failure.is_some())
            .is_empty()
    });
    fixture.hns.set_faults([]);

    stripped.wait_for(&HTTP_ONLY);
    renamed.wait_for(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    fixture.agent().wait_ready();
    assert_eq!(
        [&stripped, &renamed, &intact].map(|nic| nic.writes().len()),
        [2, 1, 1]
    );
    fixture.apply([allow("more", "d", cidr("192.0.2.0/24"), 81)]);
    intact.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
}

/// Enough calls hang to use up a small pool of threads.
fn hung_calls_delay_no_other_endpoint(mut fixture: Fixture) {
    let verbs = [Verb::Open, Verb::Query, Verb::Modify].into_iter().cycle();
    let hung: Vec<_> = verbs
        .zip(1..=24)
        .map(|(verb, n)| {
            (
                verb,
                fixture.run_pod(&format!("p{n}"), &[&format!("198.18.3.{n}")]),
            )
        })
        .collect();
    fixture.hns.set_faults(
        hung.iter()
            .map(|(verb, nic)| Fault::on(*verb, &nic.id, Effect::Hang))
            .collect::<Vec<_>>(),
    );
    let on_port = |port| for_all(allow("all", "any", cidr("192.0.2.0/24"), port));
    fixture.apply([on_port(79)]);
    let start = Instant::now();
    fixture.start();
    wait_until("every call to hang", TIMEOUT, || {
        hung.iter().all(|(verb, nic)| nic.stalled(*verb) > 0)
    });

    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([on_port(80)]);
    web.wait_for(&HTTP_ONLY);
    web.wait_for_reads(5);
    assert_eq!(fixture.agent().get("/healthz").status, 200);
    for (verb, nic) in &hung {
        let stalled = nic.stalled(*verb);
        // A hung read is replaced every ten seconds, and a write never.
        let most = if *verb == Verb::Modify {
            1
        } else {
            1 + (start.elapsed().as_secs() as usize / 10).min(3)
        };
        assert!(stalled <= most, "{stalled} calls to {verb:?} one endpoint");
    }

    fixture.hns.set_faults([]);
    for (_, nic) in &hung {
        nic.wait_for(&[HTTP_ONLY[0], "block in 192.0.2.1 79/tcp"]);
    }
}

fn an_error_record_beside_success_is_a_failure(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.hns.set_faults([Fault::on_all(
        Verb::Modify,
        Effect::FailInRecordOnly(error::DEGRADED),
    )]);
    fixture.start();
    fixture.wait_for_some(r#"fairlead_hns_writes_total{result="error"}"#);
    fixture.wait_for_metric("fairlead_pods_unenforced", 1);
    assert!(
        fixture
            .agent()
            .metric(r#"fairlead_hns_writes_total{result="ok"}"#)
            <= Some(0.0)
    );

    fixture.hns.set_faults([]);
    web.wait_for(&HTTP_ONLY);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
}

fn a_write_that_took_effect_despite_its_error_is_not_repeated(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    fixture.apply([allow_http("web")]);
    fixture.hns.set_faults([Fault::on_all(
        Verb::Modify,
        Effect::FailAfterActing(error::RPC_UNAVAILABLE),
    )]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);
    web.wait_for_reads(5);
    fixture.wait_for_metric("fairlead_pods_unenforced", 0);
    assert_eq!(web.writes().len(), 1);
}

/// A write with no read before it would drop the CNI plugin's ACLs.
fn a_failed_read_never_leads_to_a_write(mut fixture: Fixture) {
    let web = fixture.run_pod("web", &[WEB]);
    let db = fixture.run_pod("db", &[DB]);
    fixture.apply([allow_http("web")]);
    fixture.start();
    web.wait_for(&HTTP_ONLY);

    fixture.hns.set_faults([Fault::on(
        Verb::Query,
        &web.id,
        Effect::FailInRecordOnly(error::DEGRADED),
    )]);
    fixture.wait_for_some("fairlead_hns_errors_total");
    fixture.apply([allow("more", "web", cidr("192.0.2.0/24"), 81), allow_http("db")]);
    db.wait_for(&HTTP_ONLY);
    db.wait_for_reads(3);
    assert_eq!(web.writes().len(), 1);

    fixture.hns.set_faults([]);
    web.wait_for(&["allow in 192.0.2.1 81/tcp", "block in 192.0.2.1 82/tcp"]);
    web.assert_ever_since(
        Mark::START,
        &[format!("block out {} 80/tcp", presets::WIRESERVER)],
    );
}
