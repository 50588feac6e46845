//! Link-local, broadcast and multicast traffic obeys isolation, and what keeps a link working still passes.

use fairlead_testkit::pods::{
    Datagram, Host, Payload, Topology, assert_answered, assert_arrive, assert_dropped, assert_lost,
};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::{Fixture, tcp, udp};
use super::objects::*;
use super::ruleset::nft;

const BROADCAST: &str = "198.18.0.255";
const ALL_NODES: &str = "ff02::1";
const NODE_LINK_LOCAL: &str = "fe80::1";
const MLD_TYPES: [u8; 4] = [130, 131, 132, 143];
const ECHO_REQUEST: u8 = 128;

/// A pod with the link-local address `fe80::a:N`.
pub struct Pod {
    pub host: Host,
    link_local: String,
    /// The node's interface towards it.
    gateway: String,
}

impl Pod {
    /// The pods must be numbered from 1, in the order in which they are made.
    pub fn new(fixture: &Fixture, topology: Topology, number: u8) -> Self {
        let host = fixture.pod(number);
        let link_local = format!("fe80::a:{number}");
        let gateway = match topology {
            Topology::Routed => format!("veth{}", number - 1),
            Topology::Bridged => "cni0".into(),
        };
        let hear_broadcasts =
            |link: &str| format!("ip route append broadcast {BROADCAST} dev {link} table local");
        (host.netns()).run(&format!(
            "ip addr add {link_local}/64 dev eth0 nodad; {}",
            hear_broadcasts("eth0")
        ));
        if topology == Topology::Routed {
            fixture.netns().run(&hear_broadcasts(&gateway));
        }
        Self {
            host,
            link_local,
            gateway,
        }
    }

    fn own(&self, family: usize) -> String {
        self.host.addresses()[family].to_string()
    }

    /// Every way to reach a neighbour without its own address.
    fn on_link_to(&self, receiver: &Host, link_local: &str) -> Vec<Datagram> {
        let datagram = |source: &str, destination| Datagram::new(&self.host, source, receiver, destination);
        vec![
            datagram(&self.link_local, link_local),
            datagram(&self.own(1), link_local),
            datagram(&self.link_local, ALL_NODES),
            datagram(&self.own(1), ALL_NODES),
            datagram(&self.link_local, ALL_NODES).carrying(Payload::Icmpv6(ECHO_REQUEST)),
            datagram(&self.own(0), BROADCAST),
        ]
    }

    pub fn to_pod(&self, other: &Self) -> Vec<Datagram> {
        self.on_link_to(&other.host, &other.link_local)
    }

    pub fn to_node(&self, fixture: &Fixture) -> Vec<Datagram> {
        self.on_link_to(&fixture.node, NODE_LINK_LOCAL)
    }

    fn sent_by_node(&self, fixture: &Fixture, source: &str, destination: &str) -> Datagram {
        Datagram {
            interface: self.gateway.clone(),
            ..Datagram::new(&fixture.node, source, &self.host, destination)
        }
    }

    /// MLD, and the requests of DHCP and DHCPv6.
    fn control_to(&self, receiver: &Host) -> Vec<Datagram> {
        let multicast =
            |payload| Datagram::new(&self.host, &self.link_local, receiver, ALL_NODES).carrying(payload);
        let mut datagrams = MLD_TYPES.map(Payload::Icmpv6).map(multicast).to_vec();
        datagrams.push(multicast(Payload::UdpBetween(546, 547)));
        datagrams.push(
            Datagram::new(&self.host, &self.own(0), receiver, BROADCAST)
                .carrying(Payload::UdpBetween(68, 67)),
        );
        datagrams
    }
}

#[test]
fn an_isolated_pod_reaches_its_node_only_as_policy_and_the_link_need() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut fixture = require!(Fixture::new(topology));
        let [closed, permitted] = [1, 2].map(|number| Pod::new(&fixture, topology, number));
        assert_arrive(&closed.to_node(&fixture));
        fixture.stage([
            local("closed", &closed.host),
            local("permitted", &permitted.host),
            deny_all(),
        ]);
        fixture.apply([egress("all", "permitted", json!([{}]))]);
        assert_lost(&closed.to_node(&fixture));
        assert_arrive(&permitted.to_node(&fixture));
        fixture
            .agent()
            .wait_for_log(&["denied", &closed.link_local, "default/closed"]);

        assert_arrive(&closed.control_to(&fixture.node));
        assert_arrive(&[
            closed.sent_by_node(&fixture, NODE_LINK_LOCAL, &closed.link_local),
            closed.sent_by_node(&fixture, NODE_LINK_LOCAL, ALL_NODES),
            closed
                .sent_by_node(&fixture, "198.18.0.254", BROADCAST)
                .carrying(Payload::UdpBetween(67, 68)),
        ]);

        // The node defends its address against duplicate detection, whose probe comes from no address at all.
        (closed.host.netns()).run(&format!(
            "echo 1 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip addr add {NODE_LINK_LOCAL}/64 dev eth0"
        ));
        wait_until("the duplicate to be detected", TIMEOUT, || {
            closed.host.netns().run("ip -6 addr").contains("dadfailed")
        });

        // A mesh gives the kubelet's probes a link-local source, to which the pod must be able to reply.
        nft(
            fixture.netns(),
            "table ip6 mesh { chain c { type nat hook postrouting priority 100; tcp dport 81 snat to fe80::1; }; }",
        );
        let mut probe = tcp(&fixture.node, &closed.host, 81).remove(1);
        probe.via = Some((probe.destination, 81).into());
        assert_answered(&[probe]);
    }
}

#[test]
fn on_a_bridge_each_direction_of_each_pod_decides() {
    let mut fixture = require!(Fixture::new(Topology::Bridged));
    let pods = [1, 2, 3, 4, 5].map(|number| Pod::new(&fixture, Topology::Bridged, number));
    let [open, other, no_ingress, no_egress, admits_all] = &pods;
    let names = ["open", "other", "no-ingress", "no-egress", "admits-all"];
    fixture.stage(names.iter().zip(&pods).map(|(name, pod)| local(name, &pod.host)));
    let forbidden = [open.to_pod(no_ingress), no_egress.to_pod(open)].concat();
    assert_arrive(&forbidden);

    fixture.spec = fixture.spec.clone().flag("--resync", "200ms");
    fixture.apply([
        ingress("none-in", "no-ingress", json!([])),
        egress("none-out", "no-egress", json!([])),
        ingress("all-in", "admits-all", json!([{}])),
    ]);
    assert_lost(&forbidden);
    for (sender, receiver) in [
        (open, other),
        (no_ingress, open),
        (open, no_egress),
        (open, admits_all),
    ] {
        assert_arrive(&sender.to_pod(receiver));
    }
    fixture
        .agent()
        .wait_for_log(&["denied", "ingress", "default/no-ingress", ALL_NODES]);
    wait_until("the denials to be counted", TIMEOUT, || {
        fixture
            .count(r#"fairlead_denied_packets_total{namespace="default",direction="ingress",mode="enforce"}"#)
            >= 6
    });

    // Replies pass between link-local addresses, whichever end is isolated.
    for (client, server, port) in [(no_ingress, open, 2001), (open, no_egress, 2002)] {
        let datagram = |from: &Pod, to: &Pod, ports| {
            Datagram::new(&from.host, &from.link_local, &to.host, &to.link_local).carrying(ports)
        };
        let reply = [datagram(server, client, Payload::UdpBetween(80, port))];
        assert_lost(&reply);
        assert_arrive(&[datagram(client, server, Payload::UdpBetween(port, 80))]);
        assert_arrive(&reply);
    }

    // A client that has no address yet reaches a DHCP server on the bridge, and nothing else.
    assert_arrive(&no_egress.control_to(&open.host));
    nft(
        no_egress.host.netns(),
        "table ip dhcp { chain c { type filter hook postrouting priority 0; oifname eth0 meta l4proto udp ip saddr set 0.0.0.0; }; }",
    );
    let discover = Datagram::new(&no_egress.host, "198.18.0.4", &open.host, BROADCAST).sniffed();
    assert_arrive(&[discover.clone().carrying(Payload::UdpBetween(68, 67))]);
    assert_lost(&[discover]);
    let offer = |receiver: &Pod| {
        Datagram::new(&open.host, "198.18.0.1", &receiver.host, BROADCAST)
            .carrying(Payload::UdpBetween(67, 68))
    };
    assert_arrive(&[offer(other)]);
    assert_lost(&[offer(no_ingress)]);
}

/// The rules are a stand-in for the portmap plugin's: DNAT, and masquerading for the pod's own calls.
#[test]
fn a_host_port_is_filtered_by_its_pods_rules_and_the_pod_reaches_its_own() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut fixture = require!(Fixture::new(topology));
        let [web, client, unwanted] = [1, 2, 3].map(|number| fixture.pod(number));
        let [friend, stranger] = [1, 2].map(|number| fixture.outside(number));
        nft(
            fixture.netns(),
            "table inet portmap {
                chain in { type nat hook prerouting priority -100; th dport 8080 meta l4proto { tcp, udp } jump to_web; }
                chain to_web { meta l4proto { tcp, udp } dnat ip to 198.18.0.1:80; meta l4proto { tcp, udp } dnat ip6 to [2001:db8::1]:80; }
                chain out { type nat hook postrouting priority 100; ip saddr 198.18.0.1 masquerade; ip6 saddr 2001:db8::1 masquerade; }
            }",
        );
        if topology == Topology::Bridged {
            fixture.netns().run("bridge link set dev veth0 hairpin on");
        }
        let node = fixture.node.clone();
        let call = |client| {
            let mut probes = [tcp(client, &web, 80), udp(client, &web, 80)].concat();
            for probe in &mut probes {
                probe.via = Some((node.addresses()[usize::from(probe.source.is_ipv6())], 8080).into());
            }
            probes
        };
        assert_answered(&[&web, &client, &unwanted, &friend, &stranger].map(call).concat());

        fixture.stage([
            local("web", &web),
            local("client", &client),
            local("lab/unwanted", &unwanted),
            deny_all(),
        ]);
        fixture.stage(link("client", "web", 80));
        let friends = json!([{"from": [cidr("203.0.113.1/32"), cidr("2001:db8:e::1/128")]}]);
        fixture.apply([ingress("friends", "web", friends)]);
        assert_answered(&[&web, &client, &friend].map(call).concat());
        assert_dropped(&[&unwanted, &stranger].map(call).concat());
    }
}
