//! What one reconciliation leaves in the nat table, on each back end.

use fairlead_testkit::iptables::{Iptables, NODE_IP, snat_rules};
use fairlead_testkit::require;
use serde_json::json;

use super::fixture::{CHAIN, JUMP, Node, appended, chain_of, container, container_in, seed, wanted};

const SWIFT: &str = "-j SWIFT";
const FOREIGN: &str = "-s 203.0.113.0/24 -j MASQUERADE";
const COMMENTED: &str = r#"-m comment --comment "it\'s \"-j SWIFT\" \\" -j SWIFT-POSTROUTING"#;

/// Each case is POSTROUTING before and after.
fn check_jumps(cases: &[(&[&str], &[&str])]) {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        for (done, (before, after)) in cases.iter().enumerate() {
            seed(&node.active, before);
            let swift = node.active.rules("SWIFT");
            node.apply();
            assert_eq!(node.active.rules("POSTROUTING"), *after, "{backend}: {before:?}");
            assert_eq!(
                (node.active.rules(CHAIN), node.active.rules("SWIFT")),
                (wanted(), swift)
            );
            assert_eq!(
                node.writes().len(),
                done + 1,
                "{backend}: one transaction for {before:?}"
            );
        }
    }
}

#[test]
fn the_jump_takes_the_place_of_swift_or_stays_or_is_appended() {
    check_jumps(&[
        (&[], &[JUMP]),
        (&[FOREIGN], &[FOREIGN, JUMP]),
        (&[FOREIGN, SWIFT], &[FOREIGN, JUMP, SWIFT]),
        (&[SWIFT, FOREIGN, JUMP], &[JUMP, SWIFT, FOREIGN]),
        (&[JUMP, FOREIGN, SWIFT], &[JUMP, FOREIGN, SWIFT]),
        (&[FOREIGN, JUMP, FOREIGN], &[FOREIGN, JUMP, FOREIGN]),
    ]);
}

#[test]
fn jumps_with_comments_conditions_or_goto_are_understood() {
    let labelled = "-m comment --comment -j -j SWIFT";
    let conditional = "-p udp -g SWIFT";
    let lookalike = r#"-m comment --comment "-j SWIFT" -j MARK --set-xmark 0x1/0x1"#;
    check_jumps(&[
        (&[labelled, JUMP], &[JUMP, labelled]),
        (&[FOREIGN, conditional], &[FOREIGN, JUMP, conditional]),
        (&[COMMENTED, SWIFT], &[COMMENTED, SWIFT]),
        (&[SWIFT, COMMENTED], &[JUMP, SWIFT]),
        (&[lookalike, JUMP], &[lookalike, JUMP]),
        (&["-g SWIFT-POSTROUTING", FOREIGN], &[JUMP, FOREIGN]),
        (&["-o eth9 -j SWIFT-POSTROUTING", FOREIGN], &[JUMP, FOREIGN]),
    ]);
}

#[test]
fn every_further_copy_of_the_jump_goes() {
    check_jumps(&[
        (&[JUMP, JUMP], &[JUMP]),
        (&[FOREIGN, JUMP, JUMP], &[FOREIGN, JUMP]),
        (
            &[FOREIGN, JUMP, FOREIGN, JUMP, SWIFT, JUMP],
            &[FOREIGN, JUMP, FOREIGN, SWIFT],
        ),
        (&[COMMENTED, FOREIGN, JUMP, COMMENTED], &[COMMENTED, FOREIGN]),
        (&[SWIFT, JUMP, COMMENTED, JUMP], &[JUMP, SWIFT]),
    ]);
}

#[test]
fn a_writer_between_the_read_and_the_commit_loses_nothing() {
    for backend in Iptables::BACKENDS {
        for (interference, after) in [
            // Our position now falls behind SWIFT.
            ("-D POSTROUTING 1", &[JUMP, SWIFT, FOREIGN][..]),
            // The old index of our jump now belongs to another rule.
            (
                "-I POSTROUTING 3 -j LOG",
                &[FOREIGN, JUMP, SWIFT, "-j LOG", FOREIGN],
            ),
            // The transaction is refused.
            ("-F POSTROUTING", &[JUMP]),
        ] {
            let node = require!(Node::new(backend));
            seed(&node.active, &[FOREIGN, SWIFT, JUMP, FOREIGN]);
            node.interfere(&format!(
                r#"case $program in *-restore) rm "$dir/hook"; iptables-{backend} -t nat {interference};; esac"#
            ));
            node.apply();
            assert_eq!(
                node.active.rules("POSTROUTING"),
                after,
                "{backend}: {interference}"
            );
            assert!(node.is_programmed());
        }
    }
}

#[test]
fn a_writer_that_undoes_every_commit_is_reported() {
    let node = require!(Node::new("nft"));
    node.interfere(r#"case $program in *-restore) "$program" "$@"; iptables-nft -t nat -F; exit;; esac"#);
    node.snat("apply").expect_error(&["still differs after 3 writes"]);
}

#[test]
fn every_container_keeps_its_rules() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let same_subnet = container_in("198.18.0.0/16", "198.18.9.9");
        node.describe(&[
            container_in("198.19.0.0/24", "198.19.0.7"),
            container(),
            same_subnet,
        ]);
        node.apply();
        node.apply();
        assert_eq!(
            node.active.rules(CHAIN),
            [wanted(), snat_rules("198.19.0.0/24", NODE_IP)].concat()
        );
        assert_eq!(node.writes(), [backend]);
    }
}

#[test]
fn vnetblock_subnets_go_to_the_node_address_and_ipv6_is_skipped() {
    let block = json!({
        "assignmentMode": "static", "type": "vnetblock", "nodeIP": NODE_IP, "primaryIP": "198.18.0.16/28",
        "subnetAddressSpace": "198.18.0.0/16", "ipAssignments": [{"name": "more", "ip": "198.18.0.32/28"}],
    });
    let ipv6 = container_in("2001:db8::/64", "2001:db8::5");
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        node.describe(std::slice::from_ref(&block));
        node.apply();
        assert_eq!(node.active.rules(CHAIN), wanted());
        node.describe(&[
            block.clone(),
            container_in("203.0.113.0/24", "203.0.113.5"),
            ipv6.clone(),
        ]);
        node.apply();
        assert_eq!(
            node.active.rules(CHAIN),
            [wanted(), snat_rules("203.0.113.0/24", NODE_IP)].concat()
        );
    }
}

#[test]
fn a_rule_from_a_later_version_is_rolled_back() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        node.apply();
        node.active
            .nat(&format!("-A {CHAIN} -p icmp -j SNAT --to-source {NODE_IP}"));
        node.apply();
        assert_eq!(node.active.rules(CHAIN), wanted());
    }
}

#[test]
fn a_rule_that_iptables_cannot_print_is_rolled_back_too() {
    require!(fairlead_testkit::tool("nft"));
    let node = require!(Node::new("nft"));
    node.apply();
    node.netns.run(&format!(
        "nft add rule ip nat {CHAIN} numgen inc mod 2 == 0 accept"
    ));
    node.apply();
    assert_eq!(node.active.rules(CHAIN), wanted());
}

#[test]
fn a_failed_read_is_not_an_empty_chain() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        node.apply();
        for (chain, failure, message) in [
            ("POSTROUTING", "echo broken >&2; exit 1", "broken"),
            ("POSTROUTING", "exit 0", "not a listing"),
            (CHAIN, "echo busy >&2; exit 4", "busy"),
            (CHAIN, "kill -KILL $$", "SIGKILL"),
        ] {
            node.interfere(&format!("case $* in *'-S {chain}') {failure};; esac"));
            node.snat("apply").expect_error(&[chain, message]);
        }
        node.interfere(&format!(
            r#"case $* in *'-S {CHAIN}') rm "$dir/hook"; exit 1;; esac"#
        ));
        node.apply();
        assert_eq!(node.writes(), [backend], "only the first apply wrote");
    }
}

#[test]
fn an_earlier_masquerade_is_reported_but_kube_proxys_is_not() {
    let kube_proxy = [
        "-m mark ! --mark 0x4000/0x4000 -j RETURN",
        "-j MARK --xor-mark 0x4000",
        "-m comment --comment \"service traffic\" -j MASQUERADE --random-fully",
    ];
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let lines = [
            chain_of("KUBE-POSTROUTING", &kube_proxy),
            chain_of("IP-MASQ-AGENT", &["-d 198.18.0.0/15 -j RETURN", "-j MASQUERADE"]),
            appended(
                "POSTROUTING",
                &["-j KUBE-POSTROUTING", FOREIGN, JUMP, "-j IP-MASQ-AGENT"],
            ),
        ];
        node.active.commit(
            "nat",
            &[vec![format!(":{CHAIN} - [0:0]")], lines.concat()].concat(),
        );
        assert_eq!(node.apply().stderr, "");

        node.active.nat("-I POSTROUTING -j IP-MASQ-AGENT");
        let plan = node.snat("plan -o json").expect(0);
        assert_eq!(
            plan.json()["shadows"],
            json!([{"chain": "IP-MASQ-AGENT", "rule": "-j MASQUERADE"}])
        );
        assert!(
            plan.stderr.contains("-A IP-MASQ-AGENT -j MASQUERADE"),
            "{}",
            plan.stderr
        );
    }
}
