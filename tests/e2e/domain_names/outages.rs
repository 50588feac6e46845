//! DNS never depends on the agent, and what was learned outlasts it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fairlead_testkit::dns::{Query, Transport};
use fairlead_testkit::pods::{Host, assert_answered, assert_dropped, probe_during};
use fairlead_testkit::{Signal, TIMEOUT, require, wait_until};

use super::fixture::*;
use crate::linux::fixture::suspend;

/// Looks a name up again and again during `work`. No query is retried, so one lost answer fails the test.
fn resolve_during(pod: &Host, work: impl FnOnce()) {
    let is_done = AtomicBool::new(false);
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            pod.netns().enter(|| {
                // The deadline ends the loop if the work panics.
                while !is_done.load(Ordering::Relaxed) && start.elapsed() < 2 * TIMEOUT {
                    for resolver in service(0) {
                        Query::new(resolver, API).send().expect("an answer");
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
        });
        work();
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn a_restart_loses_no_answer_and_no_address_and_needs_no_api_server() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::started(topology));
        let [known, new] = [1, 2].map(|number| node.fixture.outside(number));
        node.look_up(&node.web, "known.cdn.test", LONG_TTL, &known);
        node.look_up(&node.web, API, LONG_TTL, &node.fixture.outside(3));
        let web = node.web.clone();
        let traffic = probe_during(&calls(&web, &known), &calls(&web, &new), || {
            resolve_during(&web, || {
                for _ in 0..3 {
                    node.fixture.stop();
                    node.apply([]);
                }
            });
        });
        traffic.assert_clean();

        node.fixture.stop();
        let no_cluster = node.fixture.netns().dir().join("missing");
        let agent = node.fixture.spec.clone().kubeconfig(no_cluster).start();
        node.wait_until_learning(&agent, &web);
        node.look_up(&web, API, LONG_TTL, &new);
        assert_answered(&[node.calls(&known), node.calls(&new)].concat());
    }
}

#[test]
fn names_resolve_and_known_addresses_work_while_the_agent_is_dead() {
    for topology in TOPOLOGIES {
        let mut node = require!(Node::started(topology));
        let [known, new] = [1, 2].map(|number| node.fixture.outside(number));
        node.look_up(&node.web, API, LONG_TTL, &known);
        // The next agent keeps the kernel's addresses only for a pod that it knows to be the same.
        let checkpoint = node.fixture.spec.state_dir().join("policy.json");
        wait_until("the pod's rules to be saved", TIMEOUT, || {
            fs::read_to_string(&checkpoint).is_ok_and(|saved| saved.contains(API))
        });
        node.fixture.agent().kill();

        node.look_up(&node.web, API, LONG_TTL, &new);
        for resolver in service(0) {
            let query = Query {
                transport: Transport::Tcp,
                ..Query::new(resolver, API)
            };
            node.web.netns().enter(|| query.send()).unwrap();
        }
        assert_answered(&node.calls(&known));
        assert_dropped(&node.calls(&new));

        node.fixture.launch();
        node.apply([]);
        assert_answered(&node.calls(&known));
        assert_dropped(&node.calls(&new));
        node.ask(&node.web, &service(0), API);
        assert_answered(&node.calls(&new));
    }
}

#[test]
fn names_resolve_and_known_addresses_work_while_the_agent_is_frozen() {
    for topology in TOPOLOGIES {
        let node = require!(Node::started(topology));
        let [known, new] = [1, 2].map(|number| node.fixture.outside(number));
        node.look_up(&node.web, API, LONG_TTL, &known);
        suspend(node.fixture.agent());

        for transport in [Transport::Udp, Transport::Tcp] {
            let query = impatient(Query {
                transport,
                ..Query::new(service(0)[0], API)
            });
            wait_until("answers to skip the queue", TIMEOUT, || {
                node.web.netns().enter(|| query.send()).is_ok()
            });
        }
        node.look_up(&node.web, API, LONG_TTL, &new);
        assert_answered(&node.calls(&known));
        assert_dropped(&node.calls(&new));

        node.fixture.agent().signal(Signal::SIGCONT);
        node.ask_until_allowed(API, &new);
    }
}
