//! IPVS Services. kube-proxy is a stand-in: its link, sysctls, virtual servers and NAT rules, made by hand.

use std::net::{IpAddr, SocketAddr};

use fairlead_testkit::pods::{
    Flow, Host, NODE_V4, NODE_V6, Outcome, Probe, assert_answered, assert_dropped, send,
};
use fairlead_testkit::sctp::Servers;
use fairlead_testkit::{Netns, run_with_input};
use serde_json::json;

use super::{routed_node, sctp, tcp_and_udp};
use crate::linux::fixture::{tcp, udp};
use crate::linux::objects::*;

const SERVICE_PORT: u16 = 8000;
pub const TARGET_PORT: u16 = 80;

/// A dual-stack Service with one endpoint.
pub struct Service {
    addresses: [IpAddr; 2],
}

impl Service {
    /// Prepares the node. As with kube-proxy, the link stays down.
    pub fn start_proxy(node: &Netns) {
        node.run(
            "modprobe ip_vs
             ip link add kube-ipvs0 type dummy
             echo 1 >/proc/sys/net/ipv4/vs/conntrack
             echo 1 >/proc/sys/net/ipv4/vs/expire_nodest_conn",
        );
        for family in 0..2 {
            add_nat_rules(
                node,
                family,
                "-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE\n",
            );
        }
    }

    /// Its addresses are `192.0.2.N` and `2001:db8:5::N`.
    pub fn cluster_ip(node: &Netns, number: u8, endpoint: &Host) -> Self {
        let addresses = [format!("192.0.2.{number}"), format!("2001:db8:5::{number}")];
        node.run(
            &addresses
                .each_ref()
                .map(|ip| format!("ip addr add {ip} dev kube-ipvs0"))
                .join("\n"),
        );
        Self::add(node, addresses.map(|ip| ip.parse().unwrap()), endpoint)
    }

    fn node_port(node: &Netns, endpoint: &Host) -> Self {
        Self::add(node, [NODE_V4.into(), NODE_V6.into()], endpoint)
    }

    fn add(node: &Netns, addresses: [IpAddr; 2], endpoint: &Host) -> Self {
        let mut rules = String::new();
        for (address, target) in addresses.iter().zip(endpoint.addresses()) {
            let service = SocketAddr::new(*address, SERVICE_PORT);
            let target = SocketAddr::new(*target, TARGET_PORT);
            for protocol in ["tcp", "udp", "sctp"] {
                rules += &format!("-A --{protocol}-service {service} -s rr\n");
                rules += &format!("-a --{protocol}-service {service} -r {target} -m\n");
            }
        }
        run_with_input(node.command("ipvsadm").arg("--restore"), &rules);
        Self { addresses }
    }

    /// Masquerades every client, as `--masquerade-all` does, and as for a node port.
    fn masqueraded(self, node: &Netns) -> Self {
        for (family, address) in self.addresses.iter().enumerate() {
            let rule = |chain| format!("-A {chain} -d {address} -j MARK --or-mark 0x4000\n");
            add_nat_rules(node, family, &["PREROUTING", "OUTPUT"].map(rule).concat());
        }
        self
    }

    /// Sends probes of the endpoint through this Service.
    pub fn route(&self, mut probes: Vec<Probe>) -> Vec<Probe> {
        for probe in &mut probes {
            let address = self.addresses[usize::from(probe.source.is_ipv6())];
            probe.via = Some(SocketAddr::new(address, SERVICE_PORT));
        }
        probes
    }
}

fn add_nat_rules(node: &Netns, family: usize, rules: &str) {
    let program = ["iptables-nft-restore", "ip6tables-nft-restore"][family];
    run_with_input(
        node.command(program).arg("--noflush"),
        &format!("*nat\n{rules}COMMIT\n"),
    );
}

#[test]
#[ignore = "runs in the virtual machine"]
fn policy_applies_to_the_real_client_and_the_endpoint() {
    let mut fixture = routed_node();
    let netns = fixture.netns().clone();
    let [web, client, unwanted, confined] = [1, 2, 3, 4].map(|number| fixture.pod(number));
    let friend = fixture.outside(1);
    let stranger = fixture.outside(2);
    Service::start_proxy(&netns);
    let services = [
        Service::cluster_ip(&netns, 80, &web),
        Service::cluster_ip(&netns, 81, &web).masqueraded(&netns),
        Service::node_port(&netns, &web).masqueraded(&netns),
    ];
    let calls = |clients: &[&Host], probes: fn(&Host, &Host, u16) -> Vec<Probe>| {
        let direct: Vec<_> = clients
            .iter()
            .flat_map(|client| probes(client, &web, TARGET_PORT))
            .collect();
        services
            .iter()
            .flat_map(|service| service.route(direct.clone()))
            .collect::<Vec<_>>()
    };
    let allowed = [&client, &friend];
    let denied = [&unwanted, &confined, &stranger];
    let mut servers = Servers::default();
    assert_answered(&calls(&denied, tcp_and_udp));
    servers.assert_verdicts(&calls(&denied, sctp), &[]);

    // IPVS sends what it forwards through the output hook, and masquerade gives it the node's address.
    // Neither may make it the node's own traffic. Nor is a Service the node, for `--allow-to-node`.
    fixture.spec = fixture.spec.clone().flag("--allow-to-node", "all");
    let peers = json!([
        cidr("203.0.113.1/32"),
        cidr("2001:db8:e::1/128"),
        pods("confined")
    ]);
    fixture.stage([
        local("web", &web),
        local("client", &client),
        local("confined", &confined),
    ]);
    fixture.stage(link("client", "web", TARGET_PORT));
    fixture.apply([
        local("unwanted", &unwanted),
        ingress(
            "peers",
            "web",
            json!([{"from": peers, "ports": in_every_protocol(TARGET_PORT)}]),
        ),
        // A policy does not see the Service's own port.
        egress(
            "service",
            "confined",
            json!([{"ports": in_every_protocol(SERVICE_PORT)}]),
        ),
    ]);
    assert_answered(&calls(&allowed, tcp_and_udp));
    assert_dropped(&calls(&denied, tcp_and_udp));
    servers.assert_verdicts(&calls(&allowed, sctp), &calls(&denied, sctp));
    for (service, is_masqueraded) in services.iter().zip([false, true, true]) {
        for probe in service.route(tcp(&client, &web, TARGET_PORT)) {
            assert_eq!(
                Flow::open(&probe).client_address().ip() != probe.source,
                is_masqueraded,
                "{probe}"
            );
        }
    }
}

#[test]
#[ignore = "runs in the virtual machine"]
fn a_service_address_is_admitted_from_the_node_and_not_when_forged() {
    let mut fixture = routed_node();
    let netns = fixture.netns().clone();
    let web = fixture.pod(1);
    let stranger = fixture.outside(1);
    // IPv4 refuses a packet that arrives from one of the node's own addresses, but IPv6 does not.
    let forged = |service: &Service| {
        let address = service.addresses[1];
        stranger
            .netns()
            .run(&format!("ip addr add {address} dev lo nodad"));
        udp(&Host::new(stranger.netns(), [address]), &web, 81)
    };
    Service::start_proxy(&netns);
    let early = Service::cluster_ip(&netns, 80, &web).masqueraded(&netns);
    let from_early = forged(&early);
    assert_eq!(send(&from_early), [Outcome::Unanswered]);

    fixture.apply([local("web", &web), deny_all()]);
    let late = Service::cluster_ip(&netns, 81, &web).masqueraded(&netns);
    let from_late = forged(&late);
    // By the end of a reload, the agent has been notified of the new addresses.
    fixture.apply([]);
    assert_dropped(&[from_early, from_late].concat());

    for service in [early, late] {
        assert_answered(&service.route(tcp_and_udp(&fixture.node, &web, TARGET_PORT)));
        // A node process that binds no address takes the Service's as its source.
        assert_answered(&service.route(tcp_and_udp(
            &Host::new(&netns, service.addresses),
            &web,
            TARGET_PORT,
        )));
    }
}
