//! Which back end gets the rules, and what happens to the other.

use std::fs::File;

use fairlead_testkit::iptables::Iptables;
use fairlead_testkit::{TIMEOUT, require, wait_until};

use super::fixture::{CHAIN, JUMP, Node, is_programmed, seed};

const COMMENTED: &str = "-m comment --comment old -j SWIFT-POSTROUTING";

#[test]
fn auto_follows_the_chains_of_kubelet_and_kube_proxy() {
    for backend in Iptables::BACKENDS {
        for (table, chain) in [
            ("mangle", "KUBE-IPTABLES-HINT"),
            ("mangle", "KUBE-KUBELET-CANARY"),
            ("mangle", "KUBE-PROXY-CANARY"),
            ("nat", "KUBE-SERVICES"),
        ] {
            let node = require!(Node::before_kubelet(backend));
            node.active.commit(table, &[format!(":{chain} - [0:0]")]);
            seed(&node.other, &["-j SWIFT"]);
            let result = node.snat("apply -o json").expect(0).json();
            assert!(result["reason"].as_str().unwrap().contains(chain), "{result}");
            assert_eq!(node.writes(), [backend]);
            assert!(node.is_programmed());
        }
    }
}

#[test]
fn an_nft_host_gains_no_legacy_table() {
    let node = require!(Node::before_kubelet("nft"));
    node.apply();
    node.active.add_kubelet_hint();
    node.apply();
    node.snat("remove").expect(0);
    assert_eq!(node.calls().iter().find(|call| call.contains("legacy")), None);
    assert_eq!(node.netns.run("cat /proc/net/ip_tables_names || true"), "");
}

#[test]
fn a_legacy_host_keeps_its_live_jump_and_gains_no_nft_table() {
    require!(fairlead_testkit::tool("nft"));
    let node = require!(Node::new("legacy"));
    node.apply();
    node.apply();
    assert!(node.is_programmed());
    assert_eq!(node.writes(), ["legacy"]);
    assert_eq!(node.netns.run("nft list tables"), "");
}

#[test]
fn stale_jumps_leave_the_other_back_end_once_the_active_one_is_programmed() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::new(backend));
        let stale = [JUMP, "-j SWIFT", COMMENTED, JUMP];
        seed(&node.other, &stale);

        node.interfere(&format!("[ $program != iptables-{backend}-restore ] || exit 2"));
        node.snat("apply").expect(2);
        assert_eq!(node.other.rules("POSTROUTING"), stale);

        node.interfere("");
        node.apply();
        assert_eq!(node.writes(), [backend, backend, node.other.backend()]);
        assert_eq!(node.other.rules("POSTROUTING"), ["-j SWIFT"]);
        assert!(node.is_programmed());
    }
}

#[test]
fn a_locked_legacy_table_does_not_keep_the_rules_out_of_nft() {
    let node = require!(Node::new("nft"));
    seed(&node.other, &[JUMP]);
    let lock = File::open(node.netns.xtables_lock()).unwrap();
    lock.lock().unwrap();
    node.snat("apply")
        .expect_error(&["iptables-legacy", "xtables lock"]);
    let agent = node.ready_agent();
    assert!(node.is_programmed());
    assert!(agent.metric(r#"fairlead_snat_failures_total{stage="other"}"#) > Some(0.0));

    lock.unlock().unwrap();
    wait_until("the stale jump to go", TIMEOUT, || {
        node.other.rules("POSTROUTING").is_empty()
    });
}

#[test]
fn a_host_with_one_back_ends_programs_uses_those() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::before_kubelet(backend));
        seed(&node.active, &[JUMP, JUMP]);
        node.install(&[&format!("iptables-{backend}")]);
        node.apply();
        assert_eq!(node.active.rules("POSTROUTING"), [JUMP]);
        assert!(node.is_programmed());
        let other = node.other.backend();
        node.snat(&format!("apply --iptables {other}"))
            .expect_error(&[&format!("iptables-{other}-restore")]);
    }
}

#[test]
fn a_plain_iptables_is_asked_which_back_end_it_is() {
    for backend in Iptables::BACKENDS {
        let node = require!(Node::before_kubelet(backend));
        node.install(&["iptables"]);
        node.interfere(&format!("program=iptables-{backend}${{program#iptables}}"));
        assert_eq!(node.snat("apply -o json").expect(0).json()["backend"], backend);
        assert!(node.is_programmed());
        node.install(&[]);
        node.snat("apply").expect_error(&["iptables is not installed"]);
    }
}

#[test]
fn a_back_end_chosen_before_kubelet_starts_is_corrected() {
    let node = require!(Node::before_kubelet("legacy"));
    let agent = node.ready_agent();
    assert!(is_programmed(&node.other));

    node.active.add_kubelet_hint();
    wait_until("the jump to leave nft", TIMEOUT, || {
        node.other.rules("POSTROUTING").is_empty()
    });
    assert!(node.is_programmed());
    wait_until("the metric to follow", TIMEOUT, || {
        agent.metric(r#"fairlead_snat_backend{backend="legacy"}"#) == Some(1.0)
    });
    assert_eq!(agent.metric("fairlead_snat_backend"), Some(1.0));

    // At the next boot there is again no hint, but the choice was saved.
    agent.terminate();
    let rebooted = require!(Node::before_kubelet("legacy"));
    let agent = rebooted
        .agent()
        .flag("--state-dir", node.agent().state_dir())
        .manifests(node.manifest())
        .start();
    agent.wait_ready();
    assert!(rebooted.is_programmed() && !rebooted.other.has_chain(CHAIN));
}

#[test]
fn a_check_lists_single_chains_and_never_the_whole_table() {
    let node = require!(Node::new("nft"));
    node.apply();
    let earlier = node.calls().len();
    node.apply();
    assert_eq!(
        node.calls()[earlier..],
        [
            "iptables-nft -t mangle -S KUBE-IPTABLES-HINT",
            "iptables-nft -t nat -S POSTROUTING",
            "iptables-nft -t nat -S SWIFT-POSTROUTING"
        ]
    );
}
