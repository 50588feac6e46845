//! The source check and the rules of bridge ports without Azure Linux's missing modules, and ipvlan.

use std::process::Command;

use fairlead_testkit::pods::{Topology, assert_answered, assert_arrive, assert_lost};
use fairlead_testkit::vm::assert_in_guest;
use fairlead_testkit::{TIMEOUT, run, wait_until};

use super::routed_node;
use crate::linux::fixture::{Fixture, udp};
use crate::linux::link_scope::Pod;
use crate::linux::objects::*;
use crate::linux::sandboxes::{UNENFORCED, pod_on_uplink};
use crate::linux::source_check::Spoofing;

#[test]
#[ignore = "runs in the virtual machine"]
fn routed_pods_cannot_spoof_and_one_on_ipvlan_is_reported() {
    let mut node = Spoofing::new(routed_node());
    assert_arrive(&node.packets());
    node.fixture.apply([]);
    node.assert_checked();
    assert_eq!(node.fixture.count(UNENFORCED), 0);

    let pod = pod_on_uplink(&node.fixture, "ipvlan mode l2", 50);
    node.fixture.apply([local("ipvlan", &pod)]);
    wait_until("the pod to be counted", TIMEOUT, || {
        node.fixture.count(UNENFORCED) == 1
    });
    assert_answered(&udp(&pod, &node.fixture.outside(2), 80));
}

/// This kernel deletes a port's chains with its link, which newer ones do not.
#[test]
#[ignore = "runs in the virtual machine"]
fn bridged_pods_can_neither_spoof_nor_broadcast_past_isolation() {
    assert_in_guest();
    run(Command::new("modprobe").arg("br_netfilter"));
    let mut node = Spoofing::new(Fixture::new(Topology::Bridged).unwrap());
    let [sender, isolated] = [5, 6].map(|number| Pod::new(&node.fixture, Topology::Bridged, number));
    let forbidden = [sender.to_pod(&isolated), isolated.to_pod(&sender)].concat();
    assert_arrive(&[node.packets(), forbidden.clone()].concat());
    node.fixture.apply([
        local("lab/sender", &sender.host),
        local("isolated", &isolated.host),
    ]);
    node.assert_checked();
    assert_lost(&forbidden);
    assert_arrive(&sender.to_node(&node.fixture));

    node.fixture.unplug(&isolated.host);
    node.fixture.delete(&local("isolated", &isolated.host));
    node.assert_checked();
}
