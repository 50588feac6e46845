//! Writes that fail.

use std::time::Duration;

use fairlead_model::plan::Rule;
use fairlead_model::report::PodFault;
use uuid::Uuid;

use super::node::*;
use crate::acl::{Acl, Purpose};

fn reject(node: &mut Node, code: u32, is_rejected: fn(&Acl) -> bool) {
    node.rejection = Box::new(move |acls| acls.iter().any(is_rejected).then_some(code));
}

fn is_sctp(acl: &Acl) -> bool {
    acl.traffic.protocol == Some(132)
}

fn is_ipv6(acl: &Acl) -> bool {
    acl.traffic
        .addresses
        .iter()
        .flat_map(|set| set.cidrs())
        .any(|cidr| cidr.addr().is_ipv6())
}

fn http_and_sctp() -> [Rule; 2] {
    [
        from_cidr("192.0.2.0/24", "80"),
        from_cidr("192.0.2.0/24", "3868/sctp"),
    ]
}

/// A pod that admits `count` selectors, each with an address of either family.
fn dual_stack(count: usize) -> (Node, Uuid) {
    let rules: Vec<_> = (0..count).map(|n| from_pods(&format!("s{n}"), "80")).collect();
    let (mut node, web) = Node::with_web(&rules);
    for n in 0..count {
        node.members(
            &format!("s{n}"),
            &[&format!("198.19.0.{n}"), &format!("2001:db8:2::{n}")],
        );
    }
    reject(&mut node, INVALID_POLICY, is_ipv6);
    (node, web)
}

#[test]
fn a_payload_that_fails_with_any_code_is_degraded_and_later_tried_whole() {
    let (mut node, web) = Node::with_web(&http_and_sctp());
    reject(&mut node, UNSPECIFIED, is_sctp);
    node.run(2.0);
    assert!(node.is_isolated(web) && node.admits(web, NODE, 1) && node.admits(web, "192.0.2.1", 80));
    let (fault, message) = node.fault("web").unwrap();
    assert!(
        fault == PodFault::Rejected && message.contains("0x80004005"),
        "{message}"
    );

    // The attempts grow rare, and none of them disturbs what is in force.
    let accepted = node.writes.len() - node.failed_writes();
    node.run(3600.0);
    assert!(node.failed_writes() < 40, "{} failures", node.failed_writes());
    assert_eq!(node.writes.len() - node.failed_writes(), accepted);

    reject(&mut node, UNSPECIFIED, |_| false);
    node.run(610.0);
    assert!(node.admits(web, "192.0.2.1", 3868));
    assert_eq!(node.fault("web"), None);
}

#[test]
fn failures_are_counted_across_changes_of_the_payload() {
    let (mut node, web) = Node::with_web(&[]);
    reject(&mut node, UNSPECIFIED, is_sctp);
    for port in 1..=10 {
        node.pod(
            "web",
            WEB,
            Some(&[from_cidr("192.0.2.0/24", &format!("{port}/sctp"))]),
        );
        node.run(0.15);
    }
    assert!(node.is_isolated(web));
}

#[test]
fn a_passing_failure_or_a_stopping_hns_is_no_reason_to_degrade_a_payload() {
    for (code, mut failures) in [(UNSPECIFIED, 0..2), (0x803B_0020, 0..9), (0x803B_0031, 0..9)] {
        let (mut node, web) = Node::with_web(&http_and_sctp());
        node.rejection = Box::new(move |_| failures.next().map(|_| code));
        node.run(60.0);
        assert!(node.admits(web, "192.0.2.1", 3868));
        assert!(
            node.writes.iter().all(|(acls, _)| *acls == node.writes[0].0),
            "{code:#X}"
        );
    }
}

#[test]
fn writes_that_all_fail_back_off_and_recover() {
    for code in [UNSPECIFIED, INVALID_POLICY, 0x8007_0490, 0x803B_0002] {
        let (mut node, web) = Node::with_web(&http_and_sctp());
        reject(&mut node, code, |_| true);
        node.run(120.0);
        assert!(
            node.writes.len() < 30,
            "{} writes with {code:#X}",
            node.writes.len()
        );
        let (fault, message) = node.fault("web").unwrap();
        assert!(
            fault == PodFault::Unenforced && message.contains(&format!("{code:X}")),
            "{message}"
        );

        reject(&mut node, code, |_| false);
        node.run(9.0);
        assert!(node.is_isolated(web) && node.admits(web, "192.0.2.1", 3868));
        assert_eq!(node.fault("web"), None);
    }
}

#[test]
fn changes_faster_than_a_rejection_hold_up_neither_the_block_nor_the_allows() {
    for edits_policy in [false, true] {
        let rules = [&http_and_sctp()[..], &[from_pods("clients", "443")]].concat();
        let (mut node, web) = Node::with_web(&rules);
        node.write_takes = Duration::from_secs(2);
        reject(&mut node, INVALID_POLICY, is_sctp);
        for n in 0..60 {
            node.members("clients", &["198.19.1.1", &format!("198.19.0.{n}")]);
            if edits_policy {
                let edited = [
                    &rules[..],
                    &[from_cidr("203.0.113.0/24", &format!("{}", 9000 + n))],
                ]
                .concat();
                node.pod("web", WEB, Some(&edited));
            }
            node.run(0.5);
        }
        assert!(node.writes[1].1, "the second write must close the pod");
        assert!(node.admits(web, NODE, 1) && node.admits(web, "192.0.2.1", 80));
        assert!(node.admits(web, "198.19.1.1", 443) && !node.admits(web, "198.19.0.0", 443));
    }
}

#[test]
fn where_a_rejection_clears_the_endpoint_the_very_next_write_closes_it() {
    let (mut node, web) = dual_stack(8);
    node.after_failure = Box::new(Vec::clear);
    node.run(5.0);
    assert!(node.failed_writes() == 1 && node.is_isolated(web));
    assert!(node.writes.windows(2).all(|pair| pair[0].1 || pair[1].1));
}

#[test]
fn without_ipv6_every_ipv4_allow_stays() {
    for count in [20, 63, 200] {
        let (mut node, web) = dual_stack(count);
        node.run(3.0);
        assert!(
            (0..count).all(|n| node.admits(web, &format!("198.19.0.{n}"), 80)),
            "of {count}"
        );
        assert!(node.admits(web, NODE, 1));
        assert_eq!(node.writes.len(), 2);
    }
}

#[test]
fn a_rejected_feature_is_not_tried_again_when_members_change() {
    let (mut node, web) = dual_stack(3);
    node.run(5.0);
    let before = node.writes.len();
    for n in 10..15 {
        node.members("s0", &[&format!("198.19.0.{n}"), &format!("2001:db8:2::{n}")]);
        node.run(2.0);
        assert!(node.admits(web, &format!("198.19.0.{n}"), 80));
    }
    assert_eq!(node.writes.len(), before + 5);
    assert_eq!(node.fault("web").unwrap().0, PodFault::Rejected);
}

#[test]
fn without_port_ranges_every_single_port_stays() {
    let rule = |n| from_cidr(&format!("198.19.{n}.0/24"), &format!("80,{}-9000", 8000 + n));
    let rules: Vec<_> = (0..70).map(rule).collect();
    let (mut node, web) = Node::with_web(&rules);
    reject(&mut node, INVALID_POLICY, |acl| acl.to_string().contains('-'));
    node.run(3.0);
    assert!((0..70).all(|n| node.admits(web, &format!("198.19.{n}.1"), 80)));
}

#[test]
fn a_cause_that_is_no_feature_leads_to_blocks_only_in_three_writes() {
    let (mut node, web) = Node::with_web(&[from_pods("clients", "80")]);
    node.members("clients", &["198.19.0.1", "198.19.0.66"]);
    reject(&mut node, INVALID_POLICY, |acl| acl.to_string().contains(".66"));
    node.run(5.0);
    let succeeded: Vec<_> = node.writes.iter().map(|(_, succeeded)| *succeeded).collect();
    assert_eq!(succeeded, [false, false, true]);
    assert!(node.is_isolated(web) && node.admits(web, NODE, 1) && !node.admits(web, "198.19.0.1", 80));
    assert_eq!(node.fault("web").unwrap().0, PodFault::Rejected);

    node.members("clients", &["198.19.0.1"]);
    node.run(15.0);
    assert!(node.admits(web, "198.19.0.1", 80));
    assert_eq!(node.fault("web"), None);
}

#[test]
fn blocks_only_keeps_the_installed_allows_that_are_still_wanted() {
    let (mut node, web) = Node::with_web(&[from_pods("clients", "80")]);
    node.members("clients", &["198.19.0.1", "198.19.0.3"]);
    node.run(2.0);
    reject(&mut node, INVALID_POLICY, |acl| acl.to_string().contains(".66"));
    node.members("clients", &["198.19.0.1", "198.19.0.66"]);
    node.run(600.0);
    assert!(node.admits(web, "198.19.0.1", 80) && !node.admits(web, "198.19.0.3", 80));
    assert_eq!(node.writes.len() - node.failed_writes(), 2);
}

#[test]
fn the_block_is_written_even_if_hns_rejects_every_allow() {
    let (mut node, web) = Node::with_web(&http_and_sctp());
    reject(&mut node, INVALID_POLICY, |acl| acl.purpose != Purpose::Block);
    node.run(0.1);
    assert!(node.is_isolated(web));
}

#[test]
fn a_feature_that_the_endpoint_already_holds_is_not_a_suspect() {
    let range = from_cidr("203.0.113.0/24", "8000-8080");
    let (mut node, web) = Node::with_web(std::slice::from_ref(&range));
    reject(&mut node, INVALID_POLICY, is_sctp);
    node.run(2.0);
    node.pod("web", WEB, Some(&[&http_and_sctp()[..], &[range]].concat()));
    node.run(2.0);
    assert!(node.admits(web, "203.0.113.1", 8040) && node.admits(web, "192.0.2.1", 80));
    assert!(!node.admits(web, "192.0.2.1", 3868));
}

#[test]
fn a_saved_plan_is_degraded_like_a_live_one() {
    let saved = Node::with_web(&http_and_sctp()).0.reconciler.plan().clone();
    let mut node = Node::restarted(Some(saved));
    let web = node.attach(WEB, 0);
    reject(&mut node, INVALID_POLICY, is_sctp);
    node.run(5.0);
    assert!(node.is_isolated(web) && node.admits(web, NODE, 1) && node.admits(web, "192.0.2.1", 80));
}

#[test]
fn whichever_foreign_acls_a_failed_write_took_are_put_back() {
    let (mut node, web) = Node::with_web(&http_and_sctp());
    let theirs = node.held(web).foreign;
    reject(&mut node, INVALID_POLICY, is_sctp);
    node.after_failure = Box::new(|policies| policies.retain(|policy| *policy != acl("Block", "Out", 200)));
    node.run(5.0);
    let kept = node.held(web).foreign;
    assert!(
        kept.len() == theirs.len() && theirs.iter().all(|acl| kept.contains(acl)),
        "{kept:?}"
    );
}
