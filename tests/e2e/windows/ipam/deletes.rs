//! The CNI plugin leaves a file for each release that it could not deliver. The stateless plugin also leaves
//! the endpoint.

use std::fs;

use fairlead_testkit::hns::{Effect, Fault, Mark, error, presets};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::*;
use crate::ipam::fixture::{doubtful, ip, ips};

on_manifests!(
    only_the_endpoint_that_is_recorded_and_has_the_sandboxs_address_is_deleted,
    a_deletion_that_fails_or_hangs_keeps_its_file_and_holds_up_no_other,
);

fn stateless(fixture: &mut Fixture, hosts: impl IntoIterator<Item = u8>) -> AzureVnet {
    let mut vnet = with_pool(fixture, "ipam", hosts);
    go_stateless(fixture, &mut vnet);
    serve(fixture);
    vnet
}

fn write_release_files(fixture: &Fixture, containers: &[&str]) {
    for container in containers {
        fs::write(
            azure_file(fixture, "deleteIDs").join(container),
            format!("{container:.8}-eth0"),
        )
        .unwrap();
    }
}

#[track_caller]
fn wait_for_release_files(fixture: &Fixture, left: &[&str]) {
    wait_until(&format!("only {left:?} to be left"), TIMEOUT, || {
        let files = fs::read_dir(azure_file(fixture, "deleteIDs")).unwrap();
        let mut names: Vec<_> = files.map(|file| file.unwrap().file_name()).collect();
        names.sort();
        names == left
    });
}

fn only_the_endpoint_that_is_recorded_and_has_the_sandboxs_address_is_deleted(mut fixture: Fixture) {
    let vnet = stateless(&mut fixture, 5..=12);
    let ended = ["orphan", "gone", "mistaken", "garbled", "remote", "shared"];
    let [orphan, gone, mistaken, garbled, remote, shared] = ended.map(|name| vnet.add(name, name));
    let live = vnet.add("live", "live");
    let unrecorded = fixture
        .hns
        .attach(&[&vnet.api.request("unrecorded", "unrecorded")], presets::aks());
    gone.remove();
    vnet.record("mistaken", &live.id);
    vnet.record("garbled", "no GUID");
    remote.edit(|endpoint| endpoint.remote = true);
    shared.edit(|endpoint| endpoint.addresses.push([198, 18, 9, 9].into()));

    fixture.stop();
    write_release_files(&fixture, &[&ended[..], &["unrecorded", "unknown"]].concat());
    serve(&mut fixture);
    wait_for_release_files(&fixture, &[]);
    let deletions = fixture
        .hns
        .calls_since(Mark::START, |finished| finished.call.verb == Verb::Delete);
    assert!(
        matches!(&deletions[..], [only] if only.call.is(Verb::Delete, &orphan.id)),
        "{deletions:?}"
    );
    assert!(!orphan.exists());
    assert!(
        [mistaken, garbled, remote, shared, unrecorded]
            .iter()
            .all(|nic| nic.exists())
    );
    fixture.agent().wait_for_log(&["mistaken", &live.id, "it stays"]);
    assert_eq!(vnet.api.owners(), [(live.address(), "live".into())].into());
    assert_eq!(fixture.agent().metric(&errors("async-delete")), Some(0.0));
    fixture.wait_for_metric(&doubtful("withheld"), 4);
    assert_eq!(vnet.api.drain(), ips([5, 6, 9]));
}

fn a_deletion_that_fails_or_hangs_keeps_its_file_and_holds_up_no_other(mut fixture: Fixture) {
    let vnet = stateless(&mut fixture, 5..=9);
    let names = ["a-fails", "b-hangs", "c-vanishes", "d-works"];
    let nics = names.map(|name| vnet.add(name, name));
    let effects = [
        Effect::Fail(error::SERVICE_STOPPING),
        Effect::Hang,
        Effect::Vanish,
    ];
    let faults = nics
        .iter()
        .zip(effects)
        .map(|(nic, effect)| Fault::on(Verb::Delete, &nic.id, effect));
    fixture.hns.set_faults(faults.collect::<Vec<_>>());
    write_release_files(&fixture, &names);

    wait_for_release_files(&fixture, &names[..2]);
    wait_until("a retry", TIMEOUT, || {
        fixture.agent().metric(&errors("async-delete")) >= Some(2.0)
    });
    fixture
        .agent()
        .wait_for_log(&["cannot delete", &nics[0].id, "0x803B0020"]);
    assert_eq!(vnet.api.owners().into_values().collect::<Vec<_>>(), names[..2]);
    assert_eq!(
        (nics[1].stalled(Verb::Delete), vnet.api.request("new", "new")),
        (1, ip(9))
    );

    fixture.hns.set_faults([]);
    wait_for_release_files(&fixture, &[]);
    assert!(nics.iter().all(|nic| !nic.exists()));
    fixture.wait_for_metric(&doubtful("withheld"), 0);
    assert_eq!(vnet.api.drain(), ips(5..=8));
}
