//! Against the real kernel.

use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::plan::{DefaultAction, Endpoint, Profile};
use fairlead_model::ports::Ports;
use fairlead_testkit::pods::{Datagram, PodNetwork, Topology, assert_arrive, assert_lost};
use fairlead_testkit::{Netns, require};

use super::*;

fn add_pod(plan: &mut NodePlan, netns: &Netns, link: &str, address: &str, ingress: DefaultAction) {
    let index = netns.enter(|| route::link_index(&mut Socket::open(NetlinkFamily::Route)?, link));
    let mut profile = Profile::default();
    profile.ingress.otherwise = ingress;
    let endpoint = Endpoint {
        pod: ObjectName::new("shop", link),
        addresses: [address.parse().unwrap()].into(),
        links: [index.unwrap().unwrap()].into(),
        profile: Arc::new(profile),
        node_local_dns: Default::default(),
    };
    plan.endpoints.insert(Uid::new(link), endpoint);
}

/// Returns the names of the chains that `netdev fairlead` then has.
fn converge(netns: &Netns, ports: &mut BridgePorts, plan: &NodePlan) -> BTreeSet<String> {
    netns.enter(|| {
        let mut kernel = Kernel::open().unwrap();
        let mut stats = Stats::default();
        ports.is_outdated = true;
        ports
            .converge(&mut kernel, plan, &Default::default(), &mut stats)
            .unwrap();
        // The tables read back as they were written.
        ports.may_have_drifted = true;
        ports
            .converge(&mut kernel, plan, &Default::default(), &mut stats)
            .unwrap();
        assert_eq!(
            (ports.check(), stats.failed_commits, stats.repairs),
            (Ok(()), 0, 0)
        );
        let table = kernel.with_table(TableId::PORTS, Kernel::read).unwrap();
        table
            .chains
            .into_keys()
            .filter(|name| BridgePort::is_its_chain(name))
            .collect()
    })
}

#[test]
fn the_base_chains_of_pods_that_have_gone_are_deleted_only_many_at_a_time() {
    const PODS: usize = MAX_UNUSED_CHAINS / 2 + 2;
    let netns = require!(Netns::new("ports"));
    netns.run(&format!(
        "ip link add cni0 type bridge
         for n in $(seq {PODS}); do echo link add port$n master cni0 type veth peer name peer$n; done | ip -batch -"
    ));
    let mut plan = NodePlan::default();
    for number in 1..=PODS {
        add_pod(
            &mut plan,
            &netns,
            &format!("port{number}"),
            &format!("2001:db8::{number}"),
            DefaultAction::Deny,
        );
    }
    let mut ports = BridgePorts::default();
    let all = converge(&netns, &mut ports, &plan);
    assert_eq!(all.len(), 2 * PODS);

    plan.endpoints.pop_first();
    assert_eq!(converge(&netns, &mut ports, &plan), all);
    while plan.endpoints.len() > 1 {
        plan.endpoints.pop_first();
    }
    assert_eq!(converge(&netns, &mut ports, &plan).len(), 2);
}

/// The kernel is real, and the agent is told that it is one from before Linux 5.16.
#[test]
fn without_an_egress_hook_a_bridge_is_closed_while_it_has_an_isolated_pod() {
    let network = require!(PodNetwork::new(Topology::Bridged));
    let netns = network.node.netns();
    let [sender, isolated, other] = [1, 2, 3].map(|number| network.pod_at(&[&format!("2001:db8::{number}")]));
    isolated.netns().run("ip addr add fe80::a:2/64 dev eth0 nodad");
    let on_link = ["ff02::1", "fe80::a:2"].map(|to| Datagram::new(&sender, "2001:db8::1", &isolated, to));
    let unicast = [Datagram::new(&sender, "2001:db8::1", &other, "2001:db8::3")];
    let mut ports = BridgePorts {
        has_egress_hook: Some(false),
        ..BridgePorts::default()
    };
    for ingress in [DefaultAction::Deny, DefaultAction::NoOpinion] {
        let mut plan = NodePlan::default();
        add_pod(&mut plan, netns, "veth0", "2001:db8::1", DefaultAction::NoOpinion);
        add_pod(&mut plan, netns, "veth1", "2001:db8::2", ingress);
        let main = TableState::from(&Ruleset::of(&plan, &Ports::NONE));
        assert!(netns.enter(|| Kernel::open().unwrap().commit(&diff::replacement(&main)).is_ok()));
        assert!(
            converge(netns, &mut ports, &plan)
                .iter()
                .all(|name| name.starts_with("from_"))
        );
        match ingress {
            DefaultAction::Deny => assert_lost(&on_link),
            DefaultAction::NoOpinion => assert_arrive(&on_link),
        }
        assert_arrive(&unicast);
    }
}
