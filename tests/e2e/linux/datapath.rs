//! What has to pass for a pod under default deny to work at all, with routed and with bridged pods.

use std::io::ErrorKind;
use std::net::UdpSocket;

use fairlead_testkit::pods::{Host, Probe, Topology, Traffic, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::{Fixture, on_port, udp};
use super::objects::*;

const WIRINGS: [Topology; 2] = [Topology::Routed, Topology::Bridged];

fn everything(client: &Host, server: &Host) -> Vec<Probe> {
    [on_port(client, server, 80), client.probes(server, Traffic::Ping)].concat()
}

#[test]
fn default_deny_stops_all_but_the_pods_own_node() {
    for topology in WIRINGS {
        let mut fixture = require!(Fixture::new(topology));
        let web = fixture.pod(1);
        let node = fixture.node.clone();
        let others = [fixture.pod(2), fixture.remote_pod(1), fixture.outside(1)];
        let mut probes = everything(&web, &node);
        probes.extend(
            others
                .iter()
                .flat_map(|other| [everything(&web, other), everything(other, &web)].concat()),
        );
        assert_answered(&probes);

        fixture.apply([local("web", &web), deny_all()]);
        assert_dropped(&probes);
        // The kubelet's probes leave from whichever address the route gives, listed in the Node or not.
        let gateway = Host::new(fixture.netns(), ["198.18.0.254".parse().unwrap()]);
        assert_answered(&[everything(&node, &web), everything(&gateway, &web)].concat());
        assert_answered(&everything(&others[0], &others[1]));

        fixture.delete(&deny_all());
        assert_answered(&probes);
    }
}

#[test]
fn isolated_pods_find_their_neighbours() {
    for topology in WIRINGS {
        let mut fixture = require!(Fixture::new(topology));
        let client = fixture.pod(1);
        let web = fixture.pod(2);
        fixture.stage(link("client", "web", 80));
        fixture.apply([local("client", &client), local("web", &web), deny_all()]);
        for probes in [on_port(&client, &web, 80), on_port(&fixture.node, &web, 80)] {
            for host in [&client, &web, &fixture.node] {
                host.netns().run("ip neigh flush all");
            }
            assert_answered(&probes);
        }
        assert_dropped(&client.probes(&web, Traffic::Ping));
    }
}

#[test]
fn icmp_errors_about_allowed_flows_pass() {
    const CLOSED_PORT: u16 = 81;
    for topology in WIRINGS {
        let mut fixture = require!(Fixture::new(topology));
        let client = fixture.pod(1);
        let web = fixture.pod(2);
        let far = fixture.outside(1);
        fixture.stage(link("client", "web", CLOSED_PORT));
        fixture.stage([egress("udp", "client", json!([{"ports": [{"protocol": "UDP"}]}]))]);
        fixture.apply([local("client", &client), local("web", &web), deny_all()]);
        assert_dropped(
            &[&web, &far]
                .map(|host| host.probes(&client, Traffic::Ping))
                .concat(),
        );

        for probe in [udp(&client, &web, CLOSED_PORT), udp(&client, &far, CLOSED_PORT)].concat() {
            let socket = client
                .netns()
                .enter(|| UdpSocket::bind((probe.source, 0)).unwrap());
            socket.connect((probe.destination, CLOSED_PORT)).unwrap();
            socket.send(&[0]).unwrap();
            wait_until(&format!("\"port unreachable\" for {probe}"), TIMEOUT, || {
                socket
                    .take_error()
                    .unwrap()
                    .is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            });
        }
    }
}

#[test]
fn a_fragmented_datagram_is_evaluated_whole() {
    for topology in WIRINGS {
        let mut fixture = require!(Fixture::new(topology));
        let client = fixture.pod(1);
        let web = fixture.pod(2);
        fixture.stage(link("client", "web", 80));
        fixture.apply([local("client", &client), local("web", &web)]);
        for probe in udp(&client, &web, 80) {
            let bind = |port| {
                web.netns()
                    .enter(|| UdpSocket::bind((probe.destination, port)).unwrap())
            };
            let forbidden = bind(81);
            let allowed = bind(80);
            let socket = client
                .netns()
                .enter(|| UdpSocket::bind((probe.source, 0)).unwrap());
            for port in [81, 80] {
                socket.send_to(&[0; 4000], (probe.destination, port)).unwrap();
            }
            allowed.set_read_timeout(Some(TIMEOUT)).unwrap();
            assert_eq!(allowed.recv(&mut [0; 5000]).unwrap(), 4000, "{probe}");
            forbidden.set_nonblocking(true).unwrap();
            assert_eq!(
                forbidden.recv(&mut [0]).unwrap_err().kind(),
                ErrorKind::WouldBlock,
                "{probe}"
            );
        }
    }
}
