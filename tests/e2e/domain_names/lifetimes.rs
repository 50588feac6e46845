//! When a learned address goes, and what becomes of its connections.

use std::fs;
use std::time::{Duration, Instant};

use fairlead_testkit::dns::{Query, Record, Sink, Transport};
use fairlead_testkit::pods::{Flow, Outcome, Topology, assert_answered, assert_dropped, send};
use fairlead_testkit::{TIMEOUT, require, wait_for, wait_until};
use serde_json::Value;

use super::fixture::*;
use crate::linux::fixture::{REPAIRS, wait_for_all};
use crate::linux::objects::local;
use crate::linux::ruleset::{TABLE, nft};

const BUDGET: usize = 10_000;

#[test]
fn a_ttl_of_zero_lasts_for_a_minute_by_default() {
    let mut node = require!(Node::started(Topology::Routed));
    let server = node.fixture.outside(1);
    let asked = Instant::now();
    node.look_up(&node.web, API, 0, &server);
    assert_answered(&node.calls(&server));

    node.fixture.stop();
    let saved = fs::read_to_string(node.fixture.spec.state_dir().join("dns.json")).unwrap();
    let (_, rest) = saved.split_once(r#""secondsLeft":"#).unwrap();
    let left: Value = rest.split(',').next().unwrap().parse().unwrap();
    let least = 59_u64.saturating_sub(asked.elapsed().as_secs());
    assert!((least..=60).contains(&left.as_u64().unwrap()), "{saved}");
}

#[test]
fn each_address_lasts_for_its_longest_ttl_and_the_grace_period() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        node.fixture.spec = node.fixture.spec.clone().flag("--dns-grace", "2s");
        node.apply([]);
        let [stable, brief] = [1, 2].map(|number| node.fixture.outside(number));
        node.look_up(&node.web, API, LONG_TTL, &stable);
        node.look_up(&node.web, API, 0, &stable);

        // A busy machine can only make the address seem to last longer.
        let asked = Instant::now();
        node.look_up(&node.web, API, 1, &brief);
        let first_denial = wait_for("the address to expire", TIMEOUT, || {
            (send(&node.calls(&brief)).contains(&Outcome::Dropped)).then(|| asked.elapsed())
        });
        assert!(
            first_denial >= Duration::from_secs(3),
            "denied after {first_denial:?}"
        );
        wait_for_all(&node.calls(&brief), Outcome::Dropped);
        assert_answered(&node.calls(&stable));
    }
}

#[test]
fn a_pod_over_its_budget_loses_its_earliest_address_but_not_its_connections_even_in_a_repair() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        let neighbour = node.fixture.pod(2);
        let [earliest, kept] = [1, 2].map(|number| node.fixture.outside(number));
        node.apply([local("neighbour", &neighbour)]);
        node.look_up(&neighbour, API, 600, &earliest);
        node.look_up(&node.web, API, 900, &earliest);
        node.look_up(&node.web, API, LONG_TTL, &kept);
        let flows: Vec<_> = node.calls(&earliest).iter().map(Flow::open).collect();

        let bucket = "bucket.cdn.test";
        let numbers: Vec<_> = (0..BUDGET - 2).collect();
        for numbers in numbers.chunks(500) {
            assert_answered(&node.calls(&earliest));
            let record = |number: &usize| Record::address(bucket, LONG_TTL, Sink::address(*number, false));
            node.zone.set(bucket, numbers.iter().map(record).collect());
            let query = Query {
                transport: Transport::Edns,
                ..Query::new(service(0)[0], bucket)
            };
            node.web.netns().enter(|| query.send()).unwrap();
        }
        assert_eq!(node.fixture.count("fairlead_dns_evictions_total"), 2);
        assert_eq!(node.fixture.count("fairlead_dns_addresses"), BUDGET as u64 + 2);

        let allowed = [node.calls(&kept), calls(&neighbour, &earliest)].concat();
        let check = || {
            assert_dropped(&node.calls(&earliest));
            for flow in &flows {
                assert!(flow.reaches_client() && flow.reaches_server(), "{flow} was cut");
            }
        };
        assert_answered(&allowed);
        check();

        nft(node.fixture.netns(), &format!("delete table {TABLE}"));
        wait_until("a repair", TIMEOUT, || node.fixture.count(REPAIRS) > 0);
        wait_for_all(&allowed, Outcome::Answered);
        check();
    }
}

#[test]
fn addresses_go_with_their_rule_and_with_their_pod() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::new(topology));
        // It keeps the sets in use when the first pod goes.
        let neighbour = node.fixture.pod(2);
        node.apply([local("neighbour", &neighbour)]);
        let [api, edge] = [1, 2].map(|number| node.fixture.outside(number));
        node.look_up(&node.web, API, LONG_TTL, &api);
        node.look_up(&node.web, "edge.cdn.test", LONG_TTL, &edge);
        assert_answered(&[node.calls(&api), node.calls(&edge)].concat());

        for patterns in [&["*.example.com"][..], &PATTERNS] {
            node.apply([allow_list(patterns)]);
            wait_for_all(&node.calls(&api), Outcome::Answered);
            assert_dropped(&node.calls(&edge));
        }

        node.fixture.unplug(&node.web);
        node.fixture.unstage(&local("web", &node.web));
        node.web = node.fixture.pod(1);
        node.apply([local("successor", &node.web)]);
        wait_for_all(&node.calls(&api), Outcome::Dropped);
        node.ask_until_allowed(API, &api);
    }
}
