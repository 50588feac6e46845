//! `domainNames` with real packets, for what the black-box tests cannot see or bring about.

mod node;
mod queue;

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use fairlead_model::address::Family;
use fairlead_model::mode::Mode;
use fairlead_model::ports::Protocol;
use fairlead_model::report::PodFault;
use fairlead_netlink::Queue;
use fairlead_testkit::pods::{Host, Topology, Traffic, assert_answered, assert_dropped};
use fairlead_testkit::{TIMEOUT, wait_until};

use self::node::{Node, answer, endpoint};
use super::packets::open_flows;
use super::*;
use crate::dns::{learned_key, learned_set_name};

const NAME: &str = "api.example.com";
const HELD: &str = "fairlead_dns_answers_held_total";
const LEARNED: &str = "fairlead_dns_addresses_learned_total";
const WRITE_FAILURES: &str = "fairlead_dns_write_failures_total";

#[test]
fn an_answer_opens_its_addresses_to_one_pod_with_no_commit() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut node = require!(Node::new(topology));
        let [client, neighbour, other] = [1, 2, 3].map(|number| node.network.pod(number));
        let server = node.network.outside(1);
        node.set_pod("client", &client, &["*.example.com"]);
        node.set_pod("neighbour", &neighbour, &["*.example.com"]);
        node.set_pod("other", &other, &[]);
        node.enforcer.take_stats();
        let to_server = |pod: &Host| pod.probes(&server, Traffic::Tcp(443));

        node.look_up(&other, NAME, &server, 30);
        node.look_up(&client, NAME, &Host::new(server.netns(), []), 30);
        assert_eq!(
            node.metric(HELD),
            0,
            "another pod's answer, or an empty one, was held"
        );
        node.look_up(&client, "example.org", &server, 30);
        assert_dropped(&to_server(&client));
        assert_eq!(node.explain(&client, &server), [Some(false); 2]);
        let [from, to] = [&client, &server].map(|host| host.addresses()[0]);
        assert_eq!(node.learned.name_of(from, to).as_deref(), Some("example.org"));

        node.look_up(&client, NAME, &server, 30);
        assert_answered(&to_server(&client));
        assert_eq!(node.explain(&client, &server), [Some(true); 2]);
        assert_dropped(&[to_server(&neighbour), client.probes(&server, Traffic::Tcp(80))].concat());
        node.repair();
        let stats = node.enforcer.take_stats();
        assert_eq!(
            (stats.commits, stats.repairs),
            (0, 0),
            "learning passed for drift"
        );
        assert_eq!(node.metric(WRITE_FAILURES), 0);
        assert!(
            node.nft("list ruleset")
                .contains(&format!("{from} . {to} timeout 1h"))
        );
    }
}

#[test]
fn a_repair_refills_the_sets_and_spares_the_flows_that_a_name_admitted() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    let [lasting, expired, never] = [1, 2, 3].map(|number| node.network.outside(number));
    node.set_pod("client", &client, &[NAME]);
    node.nft("add table inet other; add chain inet other c { type filter hook prerouting priority 0; }; add rule inet other c ct label set 100");
    node.look_up(&client, NAME, &lasting, 300);
    node.look_up(&client, NAME, &expired, 300);
    let mut spared = open_flows(&client, &expired, 443);
    // The rule goes and returns, which makes the pod forget at once.
    node.set_pod("client", &client, &["example.org"]);
    node.set_pod("client", &client, &[NAME]);
    node.look_up(&client, NAME, &lasting, 300);
    let probes = |server| client.probes(server, Traffic::Tcp(443));
    assert_dropped(&probes(&expired));

    node.nft("delete table inet fairlead; delete table inet fairlead-dns");
    spared.extend(open_flows(&client, &lasting, 443));
    let mut forbidden = open_flows(&client, &never, 443);
    node.repair();
    assert_answered(&probes(&lasting));
    assert!(spared.iter_mut().all(|flow| flow.reaches_server()));
    assert!(!forbidden.iter_mut().any(|flow| flow.reaches_server()));

    let set = learned_set_name(&NAME.parse().unwrap(), Family::V4);
    let stray = format!("{} . {}", client.addresses()[0], never.addresses()[0]);
    node.nft(&format!(
        "flush set inet fairlead {set}; add element inet fairlead {set} {{ {stray} }}"
    ));
    node.repair();
    assert_answered(&probes(&lasting));
    assert_dropped(&probes(&never));
    node.nft("add rule inet other c tcp dport 443 ct label 29 ct label 100 counter");
    node.look_up(&client, NAME, &never, 300);
    assert_answered(&probes(&never));
    assert!(
        !node.nft("list table inet other").contains("packets 0 "),
        "a label was lost"
    );
}

#[test]
fn an_address_expires_and_is_not_inherited_and_nothing_is_left_without_a_rule() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    let [server, brief] = [1, 2].map(|number| node.network.outside(number));
    let probes = client.probes(&server, Traffic::Tcp(443));
    node.set_pod("first", &client, &[]);
    assert!(!node.has_queue_or_table());
    node.set_pod("first", &client, &[NAME]);
    node.look_up(&client, NAME, &server, 300);
    node.look_up(&client, NAME, &brief, 0);
    assert_eq!(node.metric(LEARNED), 4);
    wait_until("the address to expire", TIMEOUT, || {
        node.explain(&client, &brief) == [Some(false); 2]
    });
    assert_answered(&probes);

    node.plan.endpoints.clear();
    node.set_pod("second", &client, &[NAME]);
    assert_dropped(&probes);
    node.look_up(&client, NAME, &server, 300);
    assert_answered(&probes);

    node.plan.modes.label = Some(Mode::Off);
    node.apply();
    wait_until("the queue to go", TIMEOUT, || !node.has_queue_or_table());
    node.plan.modes.label = None;
    node.apply();
    assert!(node.has_queue_or_table());
    node.set_pod("second", &client, &[]);
    wait_until("the queue to go", TIMEOUT, || !node.has_queue_or_table());
    assert!(!node.state_file().exists());
}

#[test]
fn after_a_crash_learning_resumes_and_the_kernels_addresses_stay_with_the_same_pod() {
    let mut node = require!(Node::new(Topology::Routed));
    let [kept, replaced] = [1, 2].map(|number| node.network.pod(number));
    let server = node.network.outside(1);
    node.grace = Duration::from_secs(300);
    for (uid, pod) in [("kept", &kept), ("old", &replaced)] {
        node.set_pod(uid, pod, &[NAME]);
        node.look_up(pod, NAME, &server, 300);
    }
    assert_answered(&replaced.probes(&server, Traffic::Tcp(443)));
    node.restart(|node| {
        std::fs::remove_file(node.state_file()).unwrap();
        let pod = node.plan.endpoints.remove(&Uid::new("old")).unwrap();
        node.plan.endpoints.insert(Uid::new("new"), pod);
    });
    let other = node.network.outside(2);
    node.look_up(&kept, NAME, &other, 300);
    assert_answered(&kept.probes(&other, Traffic::Tcp(443)));
    node.apply();
    assert_answered(&kept.probes(&server, Traffic::Tcp(443)));
    assert_dropped(&replaced.probes(&server, Traffic::Tcp(443)));
}

#[test]
fn the_queues_table_outlives_the_agent_until_it_is_uninstalled() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    node.set_pod("client", &client, &[NAME]);
    node.restart(|node| {
        assert!(node.has_queue_or_table());
        let mut outcome = Default::default();
        assert!(
            node.netns()
                .enter(|| crate::uninstall(true, &mut outcome).is_ok())
        );
        assert_eq!(node.nft("list tables").trim(), "table inet proxy");
    });
}

/// In an audit, the source check lets the forged answer through.
#[test]
fn an_answer_that_an_audited_neighbour_forges_teaches_nothing() {
    for topology in [Topology::Routed, Topology::Bridged] {
        let mut node = require!(Node::new(topology));
        let [client, forger] = [1, 2].map(|number| node.network.pod(number));
        let server = node.network.outside(1);
        node.plan.modes.flag = Mode::Audit;
        node.plan.modes.audit_namespaces.insert("forger".into());
        node.set_pod("forger", &forger, &[]);
        node.set_pod("client", &client, &[NAME]);
        let (socket, _) = node.ask(&client, 0);
        let resolver = node.resolver.addresses()[0];
        forger.netns().run(&format!(
            "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce
             ip addr add {resolver}/32 dev lo"
        ));
        let forged = forger
            .netns()
            .enter(|| UdpSocket::bind((resolver, node::BACKEND_PORT)).unwrap());
        let message = answer(NAME, server.addresses()[0], 300);
        forged.send_to(&message, socket.local_addr().unwrap()).unwrap();
        socket.recv(&mut [0; 512]).unwrap();
        assert_eq!(node.metric(HELD), 1);
        assert_eq!(node.explain(&client, &server), [Some(false); 2]);
        node.look_up(&client, NAME, &server, 300);
        assert_eq!(node.explain(&client, &server), [Some(true); 2]);
    }
}

#[test]
fn a_node_that_cannot_learn_says_so_and_still_isolates() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    let server = node.network.outside(1);
    let probes = client.probes(&server, Traffic::Tcp(443));
    let bind = |number| Queue::bind(number, TIMEOUT).unwrap();
    let mut others: Vec<_> = node.netns().enter(|| (0xfa1e..0xfa2e).map(bind).collect());
    let resolvers = std::mem::take(&mut node.plan.resolvers);
    node.set_pod("client", &client, &[NAME]);
    assert_eq!(node.enforcer.pod_reports(), []);
    let mut now = Instant::now();
    for reason in ["other programs have the numbers", "no resolver is trusted"] {
        // A child that another test has just forked can keep a closed queue open for a moment.
        wait_until(&format!("the report that {reason}"), TIMEOUT, || {
            now += Duration::from_secs(60);
            node.converge_at(now);
            let reports = node.enforcer.pod_reports();
            matches!(&reports[..], [report] if report.fault == PodFault::Rejected && report.message.contains(reason))
        });
        assert_eq!(node.metric(r#"fairlead_dns_pods{state="failed"}"#), 1);
        node.look_up(&client, NAME, &server, 300);
        assert_dropped(&probes);
        others.pop();
    }
    node.plan.resolvers = resolvers;
    node.apply();
    assert_eq!(node.enforcer.pod_reports(), []);
    node.look_up(&client, NAME, &server, 300);
    assert_answered(&probes);

    node.plan.resolvers.clear();
    node.apply();
    node.converge_at(now + Duration::from_secs(60));
    let reports = node.enforcer.pod_reports();
    assert!(
        matches!(&reports[..], [report] if report.message.contains("no resolver is trusted")),
        "earlier answers hid the loss of the resolver: {reports:?}"
    );
}

#[test]
fn the_sets_of_a_change_that_is_loaded_in_steps_can_be_written() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    let server = node.network.outside(1);
    node.set_pod("client", &client, &[]);
    let names: Vec<_> = (0..200)
        .map(|number| format!("host{number}.example.com"))
        .collect();
    let pod = endpoint(
        "client",
        &client,
        &Vec::from_iter(names.iter().map(String::as_str)),
    );
    node.enforcer.apply(&PlanUpdate {
        endpoints: [(Uid::new("client"), Some(pod))].into(),
        ..PlanUpdate::default()
    });
    node.converge_at(Instant::now());
    assert!(node.enforcer.is_staging());
    while node.enforcer.is_staging() {
        node.converge_at(Instant::now());
    }
    node.look_up(&client, &names[199], &server, 300);
    assert_answered(&client.probes(&server, Traffic::Tcp(443)));
}

#[test]
fn a_message_for_a_set_whose_address_has_passed_on_changes_nothing() {
    let mut node = require!(Node::new(Topology::Routed));
    let client = node.network.pod(1);
    let server = node.network.outside(1);
    node.set_pod("client", &client, &[NAME]);
    let mut kernel = node.netns().enter(Kernel::open).unwrap();
    let stale = loopback::SetWriter::new(&kernel.read().unwrap()).unwrap();
    let set = learned_set_name(&NAME.parse().unwrap(), Family::V4);
    let key = learned_key(client.addresses()[0], server.addresses()[0]);
    let message = stale.message(&set, &key, true).unwrap();
    assert!(kernel.send_message(&message).is_ok());

    node.set_pod("client", &client, &[]);
    node.set_pod("client", &client, &["example.org"]);
    assert!(
        node.nft("list map inet fairlead writable")
            .contains(&format!("{} :", message.destination.ip()))
    );
    assert!(matches!(
        kernel.send_message(&message),
        Err(MessageError::NoEffect)
    ));
    assert_eq!(node.explain(&client, &server), [Some(false); 2]);
}

#[test]
fn the_text_of_a_rule_with_names_loads_as_it_is_encoded() {
    let node = require!(Node::new(Topology::Routed));
    let pod = endpoint("client", &node.resolver, &[NAME]);
    let plan = NodePlan {
        endpoints: [(Uid::new("client"), pod)].into(),
        ..NodePlan::default()
    };
    let ruleset = Ruleset::of(&plan, &Ports::one(Protocol::Udp, 53..=53));
    let netns = require!(Netns::new("text"));
    let path = netns.dir().join("rules.nft");
    std::fs::write(&path, ruleset.to_string()).unwrap();
    netns.run(&format!("nft -f {}", path.display()));
    let loaded = netns.enter(Kernel::open).unwrap().read().unwrap();
    assert_eq!(diff::difference(&loaded, &TableState::from(&ruleset)), []);
}
