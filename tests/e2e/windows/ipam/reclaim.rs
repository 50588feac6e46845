//! IPAM reclaims an IP address only when HNS shows that no endpoint has it.

use std::time::{Duration, Instant};

use fairlead_testkit::hns::{Effect, Fault, error, node, presets};
use fairlead_testkit::{TIMEOUT, holds_for, wait_until};

use super::*;
use crate::ipam::fixture::{doubtful, ip, ips, released};
use crate::windows::objects::{HTTP_ONLY, allow, cidr, for_all};

const GRACE: Duration = Duration::from_secs(2);

on_manifests!(
    an_address_is_withheld_while_its_endpoint_exists_and_reclaimed_once_that_is_gone,
    an_outage_of_hns_reclaims_nothing_and_the_grace_period_starts_again,
    nothing_is_handed_out_before_the_first_scan,
    a_hung_hns_delays_no_request,
);

fn an_address_is_withheld_while_its_endpoint_exists_and_reclaimed_once_that_is_gone(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, "ipam", 5..=8);
    fixture.flag("--ipam-grace", "2s");
    let unowned = fixture.hns.attach(&[&ip(5)], presets::aks());
    unowned.edit(|endpoint| endpoint.state = node::DETACHED);
    let pods = ["live", "dead", "released"].map(waiting_pod);
    fixture.apply(pods.clone());
    serve(&mut fixture);
    let [live, dead, lingering] = ["live", "dead", "released"].map(|name| vnet.add(name, name));
    assert_eq!(
        [&live, &dead, &lingering].map(|nic| nic.address()),
        [6, 7, 8].map(ip)
    );
    wait_for_scans(&fixture, 2);
    vnet.api.release("released");
    for pod in &pods {
        fixture.delete(pod);
    }
    // These scans take longer than the grace period.
    wait_for_scans(&fixture, 6);
    assert_eq!((vnet.api.drain(), vnet.api.owners().len()), (ips([]), 2));
    fixture.wait_for_metric(&doubtful("withheld"), 2);

    let since = Instant::now();
    dead.remove();
    fixture.wait_for_metric(&released("abandoned"), 1);
    assert!(since.elapsed() >= GRACE);
    assert_eq!(vnet.api.owners(), [(ip(6), "live".into())].into());
    unowned.remove();
    lingering.remove();
    fixture.wait_for_metric(&doubtful("withheld"), 0);
    assert_eq!(vnet.api.drain(), ips([5, 7, 8]));
}

fn an_outage_of_hns_reclaims_nothing_and_the_grace_period_starts_again(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, "ipam", 5..=6);
    fixture.flag("--ipam-grace", "2s");
    fixture.apply([waiting_pod("live")]);
    serve(&mut fixture);
    vnet.add("live", "live");
    fixture.delete(&waiting_pod("live"));
    for (round, effect) in [Effect::Fail(error::RPC_UNAVAILABLE), Effect::Hang]
        .into_iter()
        .enumerate()
    {
        fixture.apply([waiting_pod("dead")]);
        fixture.wait_for_metric(&released("abandoned"), round);
        vnet.api.request("dead", "dead");
        wait_for_scans(&fixture, 2);
        let before = fixture.agent().metric(&errors("survey"));
        fixture.hns.set_faults([Fault::everywhere(effect)]);
        wait_until("the outage to be reported", TIMEOUT, || {
            fixture.agent().metric(&errors("survey")) > before
        });
        fixture.delete(&waiting_pod("dead"));
        holds_for("both owners stay", GRACE + GRACE / 2, || {
            vnet.api.owners().len() == 2
        });

        let since = Instant::now();
        fixture.hns.set_faults([]);
        fixture.wait_for_metric(&released("abandoned"), round + 1);
        assert!(since.elapsed() >= GRACE, "{effect:?}");
        assert_eq!(vnet.api.owners(), [(ip(5), "live".into())].into());
    }
}

fn nothing_is_handed_out_before_the_first_scan(mut fixture: Fixture) {
    let vnet = with_pool(&mut fixture, "ipam", 5..=6);
    fixture.hns.attach(&[&ip(5)], presets::aks());
    fixture.hns.set_faults([Fault::everywhere(Effect::Hang)]);
    fixture.start();
    wait_until("the scan to hang", TIMEOUT, || stalled_scans(&fixture) > 0);
    assert!(vnet.api.request_error("c1", "web").contains("waiting for a scan"));
    assert!(!fixture.agent().is_ready());
    fixture.hns.set_faults([]);
    fixture.agent().wait_ready();
    assert_eq!(vnet.api.drain(), ips([6]));
}

fn a_hung_hns_delays_no_request(mut fixture: Fixture) {
    /// This is shorter than any of the agent's timeouts. The fastest of several requests must beat it.
    const PROMPT: Duration = Duration::from_millis(900);
    let vnet = with_pool(&mut fixture, "policy,ipam", 5..=10);
    fixture.hns.attach(&[&ip(5)], presets::aks());
    let names = ["a", "b", "c", "d", "e"];
    fixture.apply(names.map(waiting_pod));
    fixture.apply([for_all(allow("shop/http", "any", cidr("192.0.2.0/24"), 80))]);
    serve(&mut fixture);
    fixture.hns.set_faults([Fault::everywhere(Effect::Hang)]);
    wait_until("the scan to hang", TIMEOUT, || stalled_scans(&fixture) > 0);

    let quickest = |work: &dyn Fn(&str)| {
        let time = |name| {
            Some(Instant::now())
                .inspect(|_| work(name))
                .map(|start| start.elapsed())
        };
        names.into_iter().filter_map(time).min().unwrap()
    };
    assert!(quickest(&|name| vnet.add(name, name).assert(&HTTP_ONLY)) < PROMPT);
    // The address that is withheld would be worth a new scan, if one could be had.
    assert!(
        quickest(&|name| assert!(vnet.api.request_error("late", name).contains("not enough IPs"))) < PROMPT
    );
    assert!(quickest(&|name| vnet.api.release(name)) < PROMPT);
    assert_eq!(stalled_scans(&fixture), 1, "hung calls must not pile up");
}
