//! What HNS says of addresses, and what happens while it says nothing.

use std::time::{Duration, Instant};

use fairlead_testkit::hns::{Effect, Fault, error, node, presets};
use fairlead_testkit::{TIMEOUT, holds_for, wait_until};

use super::*;
use crate::ipam::bed::{doubtful, ip, ips, released};
use crate::windows::objects::{HTTP_ONLY, allow, cidr, for_all};

const GRACE: Duration = Duration::from_secs(2);

on_manifests!(
    an_address_is_withheld_while_its_endpoint_exists_and_reclaimed_once_that_is_gone,
    an_outage_of_hns_reclaims_nothing_and_the_grace_starts_again,
    nothing_is_handed_out_before_the_first_survey,
    a_hung_hns_delays_no_request,
);

fn an_address_is_withheld_while_its_endpoint_exists_and_reclaimed_once_that_is_gone(mut bed: Bed) {
    let vnet = with_pool(&mut bed, "ipam", 5..=8);
    bed.flag("--ipam-grace", "2s");
    let stranger = bed.hns.attach(&[&ip(5)], presets::aks());
    stranger.edit(|endpoint| endpoint.state = node::DETACHED);
    let pods = ["live", "dead", "released"].map(waiting_pod);
    bed.apply(pods.clone());
    serve(&mut bed);
    let [live, dead, lingering] = ["live", "dead", "released"].map(|name| vnet.add(name, name));
    assert_eq!(
        [&live, &dead, &lingering].map(|nic| nic.address()),
        [6, 7, 8].map(ip)
    );
    wait_for_surveys(&bed, 2);
    vnet.api.release("released");
    pods.iter().for_each(|pod| bed.delete(pod));
    // More than a grace.
    wait_for_surveys(&bed, 6);
    assert_eq!((vnet.api.drain(), vnet.api.owners().len()), (ips([]), 2));
    bed.wait_for_metric(&doubtful("withheld"), 2);

    let since = Instant::now();
    dead.remove();
    bed.wait_for_metric(&released("abandoned"), 1);
    assert!(since.elapsed() >= GRACE);
    assert_eq!(vnet.api.owners(), [(ip(6), "live".into())].into());
    [stranger, lingering].iter().for_each(|nic| nic.remove());
    bed.wait_for_metric(&doubtful("withheld"), 0);
    assert_eq!(vnet.api.drain(), ips([5, 7, 8]));
}

fn an_outage_of_hns_reclaims_nothing_and_the_grace_starts_again(mut bed: Bed) {
    let vnet = with_pool(&mut bed, "ipam", 5..=6);
    bed.flag("--ipam-grace", "2s");
    bed.apply([waiting_pod("live")]);
    serve(&mut bed);
    vnet.add("live", "live");
    bed.delete(&waiting_pod("live"));
    for (round, effect) in [Effect::Fail(error::RPC_UNAVAILABLE), Effect::Hang]
        .into_iter()
        .enumerate()
    {
        bed.apply([waiting_pod("dead")]);
        bed.wait_for_metric(&released("abandoned"), round);
        vnet.api.request("dead", "dead");
        wait_for_surveys(&bed, 2);
        let before = bed.agent().metric(&errors("survey"));
        bed.hns.set_faults([Fault::everywhere(effect)]);
        wait_until("the outage to be reported", TIMEOUT, || {
            bed.agent().metric(&errors("survey")) > before
        });
        bed.delete(&waiting_pod("dead"));
        holds_for("both owners stay", GRACE + GRACE / 2, || {
            vnet.api.owners().len() == 2
        });

        let since = Instant::now();
        bed.hns.set_faults([]);
        bed.wait_for_metric(&released("abandoned"), round + 1);
        assert!(since.elapsed() >= GRACE, "{effect:?}");
        assert_eq!(vnet.api.owners(), [(ip(5), "live".into())].into());
    }
}

fn nothing_is_handed_out_before_the_first_survey(mut bed: Bed) {
    let vnet = with_pool(&mut bed, "ipam", 5..=6);
    bed.hns.attach(&[&ip(5)], presets::aks());
    bed.hns.set_faults([Fault::everywhere(Effect::Hang)]);
    bed.start();
    wait_until("the survey to hang", TIMEOUT, || stalled_surveys(&bed) > 0);
    assert!(vnet.api.refusal("c1", "web").contains("waiting for a survey"));
    assert!(!bed.agent().is_ready());
    bed.hns.set_faults([]);
    bed.agent().wait_ready();
    assert_eq!(vnet.api.drain(), ips([6]));
}

fn a_hung_hns_delays_no_request(mut bed: Bed) {
    /// Less than any of the agent's own waits. The best of several tries is held to it.
    const PROMPT: Duration = Duration::from_millis(900);
    let vnet = with_pool(&mut bed, "policy,ipam", 5..=10);
    bed.hns.attach(&[&ip(5)], presets::aks());
    let names = ["a", "b", "c", "d", "e"];
    bed.apply(names.map(waiting_pod));
    bed.apply([for_all(allow("shop/http", "any", cidr("192.0.2.0/24"), 80))]);
    serve(&mut bed);
    bed.hns.set_faults([Fault::everywhere(Effect::Hang)]);
    wait_until("the survey to hang", TIMEOUT, || stalled_surveys(&bed) > 0);

    let quickest = |work: &dyn Fn(&str)| {
        let time = |name| {
            Some(Instant::now())
                .inspect(|_| work(name))
                .map(|start| start.elapsed())
        };
        names.into_iter().filter_map(time).min().unwrap()
    };
    assert!(quickest(&|name| vnet.add(name, name).assert(&HTTP_ONLY)) < PROMPT);
    // The address that is withheld would be worth a new survey, if one could be had.
    assert!(quickest(&|name| assert!(vnet.api.refusal("late", name).contains("not enough IPs"))) < PROMPT);
    assert!(quickest(&|name| vnet.api.release(name)) < PROMPT);
    assert_eq!(stalled_surveys(&bed), 1, "hung calls must not pile up");
}
