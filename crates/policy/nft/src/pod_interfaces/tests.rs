use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::plan::{DefaultAction, Profile};
use fairlead_testkit::pods::{self, Topology};
use fairlead_testkit::{Netns, require};

use super::*;

fn isolated(address: &str, links: &[u32]) -> Endpoint {
    let mut profile = Profile::default();
    profile.ingress.otherwise = DefaultAction::Deny;
    Endpoint {
        pod: ObjectName::new("shop", "web"),
        addresses: [address.parse().unwrap()].into(),
        links: links.iter().copied().collect(),
        profile: Arc::new(profile),
        node_local_dns: Default::default(),
    }
}

/// Returns what is reported of the pod at first, and once its link has had time to be found.
fn reports(netns: &Netns, pod: Endpoint, is_live: bool) -> [String; 2] {
    let mut plan = NodePlan::default();
    plan.endpoints.insert(Uid::new("web"), pod);
    netns.enter(|| {
        let mut interfaces = PodInterfaces::default();
        let mut network = PodNetwork::open().unwrap();
        let start = Instant::now();
        [start, start + LINK_GRACE].map(|now| {
            interfaces.check(&plan, is_live, &mut network, now).unwrap();
            interfaces
                .bypass(&Uid::new("web"))
                .map(Error::to_string)
                .unwrap_or_default()
        })
    })
}

/// The links are stand-ins, since a kernel may lack these kinds.
#[test]
fn a_port_of_open_vswitch_is_a_bypass() {
    let link = |index, kind: &str, master| Link {
        index,
        name: format!("link{index}"),
        kind: Some(kind.into()),
        master,
        peer: None,
        peer_namespace: None,
    };
    let is_bypass = |kind| {
        let links = [(2, link(2, kind, None)), (3, link(3, "veth", Some(2)))].into();
        ports::foreign_master(&isolated("198.18.0.1", &[3]), &links).is_some()
    };
    assert_eq!(
        ["openvswitch", "bridge", "vrf"].map(is_bypass),
        [true, false, false]
    );
}

#[test]
fn a_bridged_pod_that_stays_without_a_link_is_reported_if_a_port_may_be_its_own() {
    let network = require!(pods::PodNetwork::new(Topology::Bridged));
    let pod = network.pod_at(&["198.18.0.1"]);
    let of = |address| reports(network.node.netns(), isolated(address, &[]), true);
    let is_reported = |address| of(address).map(|report| report.contains("cannot be identified"));
    assert_eq!(is_reported("198.18.0.1"), [false, true]);
    assert_eq!(of("198.18.0.2"), ["", ""]);
    // gVisor takes the addresses off the interface.
    pod.netns().run("ip addr flush dev eth0");
    assert_eq!(is_reported("198.18.0.1"), [false, true]);
}

#[test]
fn an_ipv4_pod_is_reported_while_its_link_local_ipv6_bypasses_the_hooks() {
    let network = require!(pods::PodNetwork::new(Topology::Bridged));
    let netns = network.node.netns();
    let pod = network.pod_at(&["198.18.0.1"]);
    pod.netns().run("ip addr add fe80::a:1/64 dev eth0 nodad");
    let link = netns.enter(|| route::link_index(&mut Socket::open(NetlinkFamily::Route)?, "veth0"));
    let link = link.unwrap().unwrap();
    let report = || reports(netns, isolated("198.18.0.1", &[link]), true);
    assert_eq!(report(), ["", ""]);
    netns.run("echo 0 >/proc/sys/net/bridge/bridge-nf-call-ip6tables");
    assert!(report()[0].contains("bridge-nf-call-ip6tables=1"));
    pod.netns()
        .run("echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6");
    assert_eq!(report(), ["", ""]);
}

#[test]
fn a_saved_pod_without_a_link_is_not_taken_for_one_on_ipvlan() {
    let network = require!(pods::PodNetwork::new(Topology::Routed));
    let netns = network.node.netns();
    netns.run("ip route replace default via 198.51.100.1");
    let report = |is_live| reports(netns, isolated("198.18.0.1", &[]), is_live);
    assert!(report(true)[0].contains("ipvlan"));
    assert_eq!(report(false), ["", ""]);
}
