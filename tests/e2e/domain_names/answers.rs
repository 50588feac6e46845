//! An answer opens its addresses before the pod can read it, however it travels.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fairlead_testkit::dns::{Query, Record, Reply, Sink, Transport};
use fairlead_testkit::pods::{Topology, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, require, wait_until};
use serde_json::json;

use super::fixture::*;
use crate::guardrails::objects::{networks, on_udp, to};
use crate::linux::fixture::{COMMITS, tcp, udp};
use crate::linux::neighbours::add_node_local_dns;
use crate::linux::objects::{ingress, with};
use crate::linux::ruleset::nft;

/// Gives out addresses that no answer has had, and connects to them straight after the answer.
struct Client {
    sink: Sink,
    used: usize,
}

impl Client {
    fn new(node: &Node) -> Self {
        Self {
            sink: Sink::new(&node.fixture),
            used: 0,
        }
    }

    fn publish(&mut self, node: &Node, count: usize, is_ipv6: bool) -> Vec<IpAddr> {
        let numbers = self.used..self.used + count;
        self.used += count;
        let addresses: Vec<_> = numbers.map(|number| Sink::address(number, is_ipv6)).collect();
        let records = addresses
            .iter()
            .map(|address| Record::address(API, LONG_TTL, *address));
        node.zone.set(API, records.collect());
        addresses
    }

    #[track_caller]
    fn look_up_and_connect(&mut self, node: &Node, query: Query, count: usize) {
        let addresses = self.publish(node, count, query.wants_ipv6);
        let reply = node.web.netns().enter(|| {
            let reply = query.send().unwrap_or_else(|error| panic!("{query:?}: {error}"));
            // The last address is the last that the agent writes.
            for address in addresses.iter().rev().step_by(count.div_ceil(50)) {
                self.sink.send(*address);
            }
            reply
        });
        assert!(
            reply == Reply::new(API, query.wants_ipv6, &node.zone.get(API)),
            "{query:?}"
        );
        wait_until(&format!("the first packets after {query:?}"), TIMEOUT, || {
            self.sink.missing() == 0
        });
    }
}

fn over(transport: Transport, resolver: IpAddr) -> Query<'static> {
    Query {
        transport,
        ..Query::new(resolver, API)
    }
}

#[test]
fn the_first_packet_passes_after_an_answer_from_a_service_or_a_node_local_cache() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        let remote = node.fixture.remote_pod(53);
        add_service(&node.fixture, 1, &remote);
        let cache = add_node_local_dns(&node.fixture);
        let others = [
            node.zone.serve(&remote, BACKEND_PORT),
            node.zone.serve(&cache, 53),
        ];
        let mut client = Client::new(&node);
        let only_web =
            json!([{"from": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "web"}}}]}]);
        node.apply([ingress("kube-system/only-web", "coredns", only_web)]);

        let commits = node.fixture.count(COMMITS);
        for resolver in [&service(0)[..], &service(1), cache.addresses()].concat() {
            for (transport, lookups) in [(Transport::Udp, 25), (Transport::Tcp, 5)] {
                for wants_ipv6 in [false, true].repeat(lookups) {
                    let query = Query {
                        wants_ipv6,
                        ..over(transport, resolver)
                    };
                    client.look_up_and_connect(&node, query, 1);
                }
            }
        }
        // The agent may still be recording the pods' links, but a commit for each answer would make hundreds.
        assert!(node.fixture.count(COMMITS) < commits + 20);
        let own: BTreeSet<_> = node.web.addresses().iter().copied().collect();
        for resolver in others.iter().chain([&node.resolver]) {
            assert_eq!(resolver.clients(), own, "queries are untouched");
        }

        let never_given = [false, true].map(|is_ipv6| Sink::address(client.used, is_ipv6).to_string());
        assert_dropped(&node.calls(&node.fixture.remote_at(&[&never_given[0], &never_given[1]])));
    }
}

#[test]
fn a_large_answer_is_learned_from_fragments_or_over_tcp_after_truncation() {
    for topology in TOPOLOGIES {
        let node = require!(Node::started(topology));
        let mut client = Client::new(&node);
        // These fill a message of 65,000 bytes.
        for (resolver, largest) in service(0).into_iter().zip([4060, 2320]) {
            client.publish(&node, 200, resolver.is_ipv6());
            let too_small = node.web.netns().enter(|| over(Transport::Udp, resolver).send());
            assert!(too_small.unwrap().is_truncated());
            for (transport, count) in [
                (Transport::Tcp, 200),
                (Transport::Tcp, largest),
                (Transport::Edns, 200),
                (Transport::Edns, largest),
            ] {
                node.wait_until_learning(node.fixture.agent(), &node.web);
                client.look_up_and_connect(&node, over(transport, resolver), count);
            }
        }
        assert_eq!(node.fixture.count("fairlead_dns_parse_failures_total"), 0);
    }
}

#[test]
fn an_answer_over_tcp_is_learned_though_its_first_segment_is_lost_and_sent_again() {
    for topology in TOPOLOGIES {
        let node = require!(Node::started(topology));
        let mut client = Client::new(&node);
        for resolver in service(0) {
            let lose_one = format!(
                "add table inet loss; flush table inet loss
                 add chain inet loss out {{ type filter hook prerouting priority -350; }}
                 add rule inet loss out tcp sport {BACKEND_PORT} tcp flags & psh != 0 limit rate 1/day burst 1 packets counter drop"
            );
            nft(node.fixture.netns(), &lose_one);
            client.look_up_and_connect(&node, over(Transport::Tcp, resolver), 3);
            let counted = node.fixture.netns().run("nft list table inet loss");
            assert!(counted.contains("counter packets 1 "), "{counted}");
        }
    }
}

#[test]
fn every_name_in_the_chain_counts_and_the_denial_of_any_other_shows_the_name() {
    for topology in TOPOLOGIES {
        let node = require!(Node::started(topology));
        let [by_alias, by_target, deep, unrelated, apex, lookalike] =
            [1, 2, 3, 4, 5, 6].map(|number| node.fixture.outside(number));
        assert_dropped(
            &[&by_alias, &by_target, &deep]
                .map(|server| node.calls(server))
                .concat(),
        );

        // A search domain misses, and then CoreDNS's autopath answers the next with a CNAME.
        node.ask(&node.web, &service(0), "api.example.com.svc.cluster.local");
        let suffixed = "api.example.com.default.svc.cluster.local";
        let chain = vec![
            Record::cname(suffixed, LONG_TTL, "Api.Example.COM"),
            Record::cname(API, LONG_TTL, "host.provider.test"),
        ];
        let addresses = records("host.provider.test", LONG_TTL, &by_alias);
        node.zone.set(
            suffixed,
            [chain, addresses, records("a.cdn.test", LONG_TTL, &unrelated)].concat(),
        );
        node.ask(&node.web, &service(0), suffixed);

        let chain = vec![Record::cname("shop.test", LONG_TTL, "edge.cdn.test")];
        node.zone.set(
            "shop.test",
            [chain, records("edge.cdn.test", LONG_TTL, &by_target)].concat(),
        );
        node.ask(&node.web, &service(0), "shop.test");
        for (name, server) in [
            ("a.B.Cdn.test", &deep),
            ("cdn.test", &apex),
            ("my-api.example.com", &lookalike),
        ] {
            node.look_up(&node.web, name, LONG_TTL, server);
        }

        assert_answered(
            &[&by_alias, &by_target, &deep]
                .map(|server| node.calls(server))
                .concat(),
        );
        // Denial logs are rate limited, so one may need another packet.
        for probe in udp(&node.web, &lookalike, 443) {
            wait_until("a denial with the name", TIMEOUT, || {
                assert_dropped(std::slice::from_ref(&probe));
                node.fixture.agent().logs().iter().any(|line| {
                    line["destination_name"] == "my-api.example.com"
                        && line.to_string().contains(&probe.destination.to_string())
                })
            });
        }
        assert_dropped(
            &[&unrelated, &apex, &lookalike]
                .map(|server| node.calls(server))
                .concat(),
        );
    }
}

#[test]
fn a_name_allows_only_its_rules_ports_at_its_place_in_either_tier() {
    let mut node = require!(Node::new(Topology::Routed));
    let [server, forbidden] = [1, 2].map(|number| node.fixture.outside(number));
    let rules = [
        allow_dns(),
        to("Deny", networks(&forbidden)),
        on_udp(allow_names(&[API]), 443),
    ];
    for tier in ["Admin", "Baseline"] {
        node.apply([with(allow_only(rules.clone()), "spec/tier", tier)]);
        node.look_up(&node.web, API, LONG_TTL, &server);
        node.look_up(&node.web, API, LONG_TTL, &forbidden);
        assert_answered(&udp(&node.web, &server, 443));
        assert_dropped(
            &[
                tcp(&node.web, &server, 443),
                udp(&node.web, &server, 80),
                node.calls(&forbidden),
            ]
            .concat(),
        );
    }
}
