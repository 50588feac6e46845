//! The enforcer with real packets, for plans and timings that the black-box tests cannot bring about.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use fairlead_model::ObjectName;
use fairlead_model::plan::{DefaultAction, Endpoint, Filter, Profile};
use fairlead_model::ports::Protocol;
use fairlead_testkit::pods::{
    Flow, Host, Outcome, PodNetwork, Topology, Traffic, assert_answered, assert_dropped, send,
};
use fairlead_testkit::{TIMEOUT, wait_until};

use super::*;
use crate::Enforcer;

pub(super) fn open_enforcer(netns: &Netns) -> Enforcer {
    let opened = netns.enter(|| Enforcer::open(Ports::NONE, None, Instant::now()));
    opened.unwrap().0
}

/// Converges at a time when every delayed sweep of flows is due.
pub(super) fn converge(enforcer: &mut Enforcer) {
    enforcer
        .converge(Instant::now() + Duration::from_secs(5))
        .unwrap();
}

pub(super) fn enforce(network: &PodNetwork, plan: &NodePlan) -> Enforcer {
    let mut enforcer = open_enforcer(network.node.netns());
    enforcer.apply(&plan.as_update());
    converge(&mut enforcer);
    enforcer
}

/// A plan with one pod, `shop/web`.
pub(super) fn plan_with_ingress(pod: &Host, ingress: Filter) -> NodePlan {
    let endpoint = Endpoint {
        pod: ObjectName::new("shop", "web"),
        addresses: pod.addresses().iter().copied().collect(),
        links: Default::default(),
        node_local_dns: Default::default(),
        profile: Arc::new(Profile {
            ingress,
            ..Profile::default()
        }),
    };
    NodePlan {
        endpoints: [(Uid::new("web"), endpoint)].into(),
        ..NodePlan::default()
    }
}

pub(super) fn open_flows(client: &Host, server: &Host, port: u16) -> Vec<Flow> {
    client
        .probes(server, Traffic::Tcp(port))
        .iter()
        .map(Flow::open)
        .collect()
}

fn deny_all() -> Filter {
    Filter {
        tiers: Vec::new(),
        otherwise: DefaultAction::Deny,
    }
}

/// A bridge stands in for kube-proxy's dummy link, and a non-local bind for a transparent proxy.
#[test]
fn an_ipvs_service_address_is_exempt_only_from_the_nodes_own_sockets() {
    let network = require!(tool("nft").and_then(|_| PodNetwork::new(Topology::Routed)));
    let node = network.node.netns();
    let web = network.pod(1);
    let stranger = network.outside(1);
    let service = ["192.0.2.80", "2001:db8:5::80"].map(arbitrary::address);
    node.run(
        "ip link add kube-ipvs0 up type bridge
         ip addr add 192.0.2.80/32 dev kube-ipvs0; ip addr add 2001:db8:5::80/128 dev kube-ipvs0 nodad
         echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind",
    );
    stranger
        .netns()
        .run("ip addr add 2001:db8:5::80/128 dev lo nodad");
    let caller = Host::new(node, service);
    let forged = Host::new(stranger.netns(), [service[1]]).probes(&web, Traffic::Udp(81));
    let proxied = Host::new(node, [stranger.addresses()[1]]).probes(&web, Traffic::Udp(82));
    let impostors = [forged, proxied].concat();
    assert_eq!(send(&impostors), [Outcome::Unanswered; 2]);

    let mut enforcer = enforce(&network, &plan_with_ingress(&web, deny_all()));
    assert_dropped(&impostors);
    assert_answered(&caller.probes(&web, Traffic::Udp(80)));
    let live = node.enter(|| crate::evaluate(service[0], web.addresses()[0], Protocol::Tcp, 80));
    assert_eq!(live.unwrap().ingress.unwrap().allowed, Some(true));

    // A repair revalidates every flow.
    let flows = open_flows(&caller, &web, 80);
    node.run("nft flush chain inet fairlead to_pod");
    enforcer.schedule_table_read();
    converge(&mut enforcer);
    assert_eq!(enforcer.take_stats().repairs, 1);
    assert!(flows.iter().all(Flow::reaches_server));
}

#[test]
fn no_deadline_is_left_in_the_past_when_a_node_address_changes_before_the_first_plan() {
    let netns = require!(Netns::new("no-plan"));
    let mut enforcer = open_enforcer(&netns);
    converge(&mut enforcer);
    netns.run("ip addr add 192.0.2.7/32 dev lo");
    enforcer.schedule_address_read();
    converge(&mut enforcer);
    assert_eq!(enforcer.deadline(), None);

    enforcer.apply(&NodePlan::default().as_update());
    assert!(enforcer.deadline().is_some(), "the sweep is still owed");
}

#[test]
fn a_connection_is_remembered_for_days_only_once_its_handshake_ends() {
    let network = require!(tool("nft").and_then(|_| PodNetwork::new(Topology::Routed)));
    let web = network.pod(1);
    let client = network.pod(2);
    let _enforcer = enforce(&network, &NodePlan::default());
    let server = SocketAddr::new(web.addresses()[0], 50_051);
    let _listener = web.netns().enter(|| TcpListener::bind(server)).unwrap();
    let connect_from = |port: u16, timeout| {
        client.netns().run(&format!(
            "echo {port} {port} >/proc/sys/net/ipv4/ip_local_port_range"
        ));
        client
            .netns()
            .enter(|| TcpStream::connect_timeout(&server, timeout))
    };
    // The kernel lists the time that is left as, for example, `59s996ms` or `4d23h59m59s`.
    let lasts_for_days = |port: u16| {
        let set = network
            .node
            .netns()
            .run("nft list set inet fairlead connections4");
        let (_, element) = set.split_once(&format!("{port} . 50051")).expect(&set);
        let (_, expiry) = element.split_once("expires ").expect(&set);
        expiry.starts_with("4d") || expiry.starts_with("5d")
    };

    let _idle = connect_from(20_001, TIMEOUT).unwrap();
    wait_until("the idle connection to be renewed", TIMEOUT, || {
        lasts_for_days(20_001)
    });

    // The client never sees the SYN-ACK, and repeats its SYN after a second.
    client.netns().run(
        "nft 'table ip lossy { chain c { type filter hook input priority 0; tcp dport 20002 drop; }; }'",
    );
    assert!(connect_from(20_002, Duration::from_millis(1500)).is_err());
    assert!(!lasts_for_days(20_002));
}

#[test]
fn flows_from_a_prefix_that_the_node_has_lost_are_terminated() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let node = network.node.netns();
    let web = network.pod(1);
    let next_owner = network.remote_at(&["192.0.2.70", "2001:db8:7::70"]);
    let bystander = network.outside(1);
    let change_prefixes = |verb: &str| {
        node.run(&format!(
            "ip route {verb} local 192.0.2.64/28 dev lo; ip route {verb} local 2001:db8:7::/64 dev lo"
        ))
    };
    change_prefixes("add");
    let mut enforcer = enforce(&network, &plan_with_ingress(&web, Filter::default()));
    let older = open_flows(&bystander, &web, 80);
    enforcer.apply(&plan_with_ingress(&web, deny_all()).as_update());
    converge(&mut enforcer);

    change_prefixes("del");
    let early = open_flows(&next_owner, &web, 81);
    enforcer.schedule_address_read();
    converge(&mut enforcer);
    assert!(!early.iter().any(Flow::reaches_server));
    assert!(older.iter().all(Flow::reaches_server));
}
