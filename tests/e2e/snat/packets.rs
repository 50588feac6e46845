//! Packets from a pod, through the node's rules, to stand-ins for DNS and IMDS.

use fairlead_testkit::iptables::{Flows, Iptables, NODE_IP, POD_IP, Service, SnatNetwork};
use fairlead_testkit::require;

use super::fixture::{CHAIN, JUMP, Node, OLD_SOURCE, appended, chain_of, seed, wanted};

const SERVICES: [Service; 3] = [Service::DnsUdp, Service::DnsTcp, Service::Imds];
const REPAIRS: usize = 10;

#[test]
fn dns_and_imds_see_the_node_and_other_services_see_the_pod() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let network = require!(SnatNetwork::around(&node.netns));
        assert_eq!(
            SERVICES.map(|service| network.source_seen_by(service)),
            [POD_IP; 3]
        );
        seed(&node.active, &["-j SWIFT"]);
        assert_eq!(network.source_seen_by(Service::DnsUdp), OLD_SOURCE);

        node.apply();
        assert_eq!(
            SERVICES.map(|service| network.source_seen_by(service)),
            [NODE_IP; 3]
        );
        assert_eq!(network.source_seen_by(Service::Unrelated), POD_IP);
    }
}

#[test]
fn the_wanted_rules_in_any_order_are_left_counting() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let network = require!(SnatNetwork::around(&node.netns));
        let reversed: Vec<String> = wanted().into_iter().rev().collect();
        node.active.commit(
            "nat",
            &[chain_of(CHAIN, &reversed), appended("POSTROUTING", &[JUMP])].concat(),
        );
        network.source_seen_by(Service::DnsUdp);

        node.apply();
        assert_eq!(node.writes(), [""; 0]);
        network.source_seen_by(Service::Imds);
        assert_eq!(
            (node.active.packets(CHAIN), node.active.packets("POSTROUTING")),
            (2, 2)
        );

        // Nor does a repair of the jump touch the chain.
        node.active.nat(&format!("-A POSTROUTING {JUMP}"));
        node.apply();
        assert_eq!(
            (node.active.rules(CHAIN), node.active.packets(CHAIN)),
            (reversed, 2)
        );
    }
}

/// `drift` is harmless in itself, so any flow that escapes does so through the repair. The control
/// makes the same repair in separate steps, and shows that this test would see the gap.
fn check_no_escape(drift: &str, stepwise_repair: &[String]) {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let network = require!(SnatNetwork::around(&node.netns));
        node.apply();
        let flows_during_repairs = |repair: &(dyn Fn() + Sync)| -> Flows {
            network.flows_during(|| {
                for _ in 0..REPAIRS {
                    node.active.nat(drift);
                    repair();
                }
            })
        };

        let ours = flows_during_repairs(&|| drop(node.apply()));
        assert_eq!(node.writes().len(), 1 + REPAIRS);
        assert!(
            ours.escaped == 0 && ours.translated > REPAIRS,
            "{backend}: {ours:?}"
        );

        let control = flows_during_repairs(&|| {
            for step in stepwise_repair {
                node.active.nat(step);
            }
        });
        assert!(
            control.escaped > 0,
            "{backend}: the control let nothing through: {control:?}"
        );
        println!("{backend}: {ours:?}; control: {control:?}");
    }
}

#[test]
fn no_flow_escapes_while_the_chain_is_rewritten() {
    let flush_and_refill = [vec![format!("-F {CHAIN}")], appended(CHAIN, &wanted())].concat();
    check_no_escape(&format!("-A {CHAIN} -p icmp -j RETURN"), &flush_and_refill);
}

#[test]
fn no_flow_escapes_while_the_jump_is_replaced() {
    let delete_and_insert = ["-D", "-D", "-I"].map(|verb| format!("{verb} POSTROUTING {JUMP}"));
    check_no_escape(&format!("-A POSTROUTING {JUMP}"), &delete_and_insert);
}

#[test]
fn no_flow_escapes_while_the_rules_move_between_back_ends() {
    let node = require!(Node::new("nft"));
    let network = require!(SnatNetwork::around(&node.netns));
    node.apply();
    let flows = network.flows_during(|| {
        for backend in Iptables::BACKENDS.into_iter().rev().cycle().take(REPAIRS) {
            node.snat(&format!("apply --iptables {backend}")).expect(0);
        }
    });
    assert_eq!(node.writes().len(), 1 + 2 * REPAIRS);
    assert!(flows.escaped == 0 && flows.translated > REPAIRS, "{flows:?}");
}
