//! The rules that log flows, in a flood and on a kernel that refuses them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use fairlead_dataplane::Event;
use fairlead_model::ObjectName;
use fairlead_model::plan::{DefaultAction, Endpoint, Profile};
use fairlead_netlink::{NETFILTER_HEADER, NetlinkFamily, Socket};
use fairlead_testkit::pods::{Host, PodNetwork, Topology};
use fairlead_testkit::{TIMEOUT, wait_for};

use super::*;
use crate::denials::{DenialCounter, bind_request};
use crate::dns::Learned;
use crate::flows::FlowCapture;
use crate::kernel::TableId;
use crate::ruleset::flow_chains::{LOG_CHAIN, LOG_GROUP};
use crate::ruleset::flow_log::{BUDGET_BURST, FloodSet};
use crate::uapi::{NFULA_CFG_QTHRESH, NFULA_PAYLOAD};

fn closed_pods(addresses: impl IntoIterator<Item = IpAddr>) -> NodePlan {
    let mut profile = Profile::default();
    profile.ingress.otherwise = DefaultAction::Deny;
    profile.egress.otherwise = DefaultAction::Deny;
    let mut plan = NodePlan::default();
    for address in addresses {
        let endpoint = Endpoint {
            pod: ObjectName::new("shop", &address.to_string()),
            addresses: [address].into(),
            links: BTreeSet::new(),
            profile: Arc::new(profile.clone()),
            node_local_dns: Default::default(),
        };
        plan.endpoints.insert(Uid::new(&address.to_string()), endpoint);
    }
    plan
}

fn send(host: &Host, source: impl Into<IpAddr>, to: &Host, ports: impl IntoIterator<Item = u16>) {
    let source = source.into();
    let socket = host.netns().enter(|| UdpSocket::bind((source, 0)).unwrap());
    for port in ports {
        socket
            .send_to(b"x", SocketAddr::new(to.addresses()[0], port))
            .unwrap();
    }
}

/// The rule for flows below the limit is left out, so that the test holds however slowly it runs.
#[test]
fn a_flood_that_fills_the_sets_hides_no_other_flow_and_what_is_over_budget_is_counted() {
    let network = require!(tool("nft").and_then(|_| PodNetwork::new(Topology::Routed)));
    let node = network.node.netns();
    let [quiet, web, db] = [1, 2, 3].map(|number| network.pod(number));
    let job = network.remote_pod(1);
    let internet = network.outside(1);
    (internet.netns())
        .run("ip route add local 203.0.113.0/24 dev lo; ip route add local 198.19.0.0/16 dev lo");
    node.run("for to in 203.0.113.0/24 198.19.0.0/16; do ip route add $to via 198.51.100.1; done");
    let local = [&quiet, &web, &db].map(|pod| pod.addresses()[0]);
    let passed = Ruleset::of_recorded_pods(&local.into());
    let denied = Ruleset::of(&closed_pods(local), &Ports::NONE);
    for (table, mut ruleset) in [(TableId::FLOWS, passed), (TableId::MAIN, denied)] {
        ruleset.chains.get_mut(LOG_CHAIN).unwrap().rules.remove(0);
        let mut wanted = TableState::from(&ruleset);
        let recent = FloodSet::Recent.name(fairlead_model::address::Family::V4);
        wanted.sets.get_mut(&recent).unwrap().definition.size = 16;
        let mut kernel = kernel(node);
        kernel.with_table(table, |kernel| {
            assert!(kernel.commit(&diff::replacement(&wanted)).is_ok());
            assert_eq!(kernel.read(), Ok(wanted));
        });

        // More clients than the kernel tells apart call one pod, and the internet scans the other.
        for number in 0..1100 {
            send(&internet, Ipv4Addr::from(0xc613_0001 + number), &web, [443]);
        }
        for host in 1..=100 {
            send(&internet, [203, 0, 113, host], &db, 2000..2020);
        }
        let mut log = node.enter(|| Socket::open(NetlinkFamily::Netfilter)).unwrap();
        let bind = bind_request(LOG_GROUP, 128, |settings| _ = settings.be32(NFULA_CFG_QTHRESH, 1));
        assert!(log.request(bind, |_| {}).is_ok());
        let lost =
            |kernel: &mut Kernel| kernel.with_table(table, |kernel| kernel.packets(LOG_CHAIN).unwrap());
        let before = lost(&mut kernel);
        for client in [&quiet, &job] {
            send(client, client.addresses()[0], &db, 1..=10);
        }
        assert_eq!(lost(&mut kernel), before);
        for (client, port) in [&quiet, &job]
            .into_iter()
            .flat_map(|client| (1..=10).map(move |port| (client, port)))
        {
            let message = log.receive().unwrap().next().unwrap();
            let packet = message.attributes(NETFILTER_HEADER).get(NFULA_PAYLOAD).unwrap();
            let source = IpAddr::from(<[u8; 4]>::try_from(&packet[12..16]).unwrap());
            assert_eq!((source, packet[23]), (client.addresses()[0], port));
        }
        drop(log);

        // A pod's repeats cost it nothing, and its scan does.
        for _ in 0..2 * BUDGET_BURST {
            send(&quiet, local[0], &db, [80]);
        }
        assert_eq!(lost(&mut kernel), before);
        send(&quiet, local[0], &db, 2000..6000);
        assert!(lost(&mut kernel) > before);
    }
}

#[test]
fn a_refused_flow_log_leaves_the_counters_and_is_reported_until_the_kernel_takes_it() {
    let netns = require!(Netns::new("unlogged"));
    let plan = closed_pods([IpAddr::from([198, 18, 0, 1])]);
    let mut refusing = table(NoMemoryFor(LOG_CHAIN, kernel(&netns)), &plan);
    refusing.replace(&mut Stats::default()).unwrap();
    let installed = kernel(&netns).read().unwrap();
    assert!(!installed.has(LOG_CHAIN) && refusing.degraded.is_none() && refusing.is_worth_a_retry());
    let counters = installed.names().filter_map(DenialCounter::of_chain);
    assert_eq!(counters.count(), 2);
    let refusal = refusing.unlogged.clone().unwrap();

    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    let mut capture = netns.enter(|| FlowCapture::start(Learned::default(), sender));
    capture.set_labelled(BTreeSet::new());
    let mut real = table(kernel(&netns), &plan);
    for refusal in [Some(&refusal), None] {
        capture.set_refusal(refusal);
        capture.converge(&mut real, &mut Stats::default(), Instant::now());
        let status = wait_for("the capture's status", TIMEOUT, || match events.try_recv() {
            Ok(Event::Capture(status)) => Some(status),
            _ => None,
        });
        assert_eq!(status.err(), refusal.map(ToString::to_string));
    }

    refusing.kernel.0 = "nothing";
    refusing.retry_refused();
    commits(&mut refusing);
    assert!(kernel(&netns).read().unwrap().has(LOG_CHAIN) && refusing.unlogged.is_none());
}
