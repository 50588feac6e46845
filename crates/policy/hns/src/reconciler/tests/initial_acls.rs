//! Endpoints that are created with their ACLs, and those that should have been.

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{MemberChange, PlanUpdate, Rule};
use fairlead_model::report::PodFault;
use serde_json::{Value, json};
use uuid::Uuid;

use super::node::*;
use crate::initial_acls::{MAX_ACLS, MAX_ENTRIES};

const CLIENT: &str = "198.18.2.7";

/// Returns a node that has made its first pass.
fn running_node() -> Node {
    let mut node = Node::new();
    node.run(1.0);
    node
}

/// What the agent does for a request for an address.
fn request(node: &mut Node, pod: &str, address: &str, rules: Option<&[Rule]>) -> Vec<Value> {
    node.pod(pod, address, rules);
    node.reconciler
        .expect_endpoints(&[address.parse().unwrap()], node.now);
    node.reconciler.initial_acls(&Uid::new(pod), node.now).unwrap()
}

/// What Azure CNI does with the reply. With no `conflist`, the endpoint has AKS's ACLs.
fn create(node: &mut Node, address: &str, conflist: Option<&[Value]>, initial: &[Value]) -> Uuid {
    let id = node.attach(address, 0);
    if let Some(acls) = conflist {
        *node.policies(id) = acls.into();
    }
    node.policies(id).extend(
        initial
            .iter()
            .map(|settings| json!({"Type": "ACL", "Settings": settings})),
    );
    id
}

fn unprotected(node: &mut Node) -> Vec<Uuid> {
    node.reconciler
        .take_unprotected_starts()
        .iter()
        .map(|pod| pod.endpoint)
        .collect()
}

fn priorities<'a>(settings: impl IntoIterator<Item = &'a Value>) -> Vec<u64> {
    let mut all: Vec<_> = settings
        .into_iter()
        .filter_map(|acl| acl["Priority"].as_u64())
        .collect();
    all.sort_unstable();
    all
}

fn held_priorities(node: &mut Node, id: Uuid) -> Vec<u64> {
    priorities(node.policies(id).iter().map(|policy| &policy["Settings"]))
}

fn mentions(initial: &[Value], text: &str) -> bool {
    json!(initial).to_string().contains(text)
}

fn http() -> [Rule; 1] {
    [from_cidr("192.0.2.0/24", "80")]
}

#[test]
fn the_reply_has_only_the_fields_that_azure_cni_keeps() {
    let node_allow = |address| json!({"Action": "Allow", "Direction": "In", "RemoteAddresses": address, "RuleType": "Switch", "Priority": 2900});
    let expected = [
        node_allow("2001:db8::1/128"),
        node_allow("198.18.0.1/32"),
        json!({"Action": "Allow", "Direction": "In", "Protocols": "6", "RemoteAddresses": "192.0.2.0/24",
            "LocalPorts": "80", "RuleType": "Switch", "Priority": 2910}),
        json!({"Action": "Block", "Direction": "In", "RuleType": "Switch", "Priority": 2999}),
        json!({"Action": "Allow", "Direction": "In", "RuleType": "Switch", "Priority": 65498}),
        json!({"Action": "Allow", "Direction": "In", "RuleType": "Host"}),
        json!({"Action": "Allow", "Direction": "Out", "RuleType": "Switch", "Priority": 65498}),
        json!({"Action": "Allow", "Direction": "Out", "RuleType": "Host"}),
    ];
    assert_eq!(request(&mut running_node(), "web", WEB, Some(&http())), expected);
}

#[test]
fn a_pod_that_is_not_enforced_gets_no_initial_acls() {
    for (mode, rules) in [
        (Mode::Enforce, None),
        (Mode::Audit, Some(&[][..])),
        (Mode::Off, Some(&[][..])),
    ] {
        let mut node = running_node();
        let modes = Modes {
            label: Some(mode),
            ..Modes::default()
        };
        node.apply(&PlanUpdate {
            modes: Some(modes),
            ..PlanUpdate::default()
        });
        assert!(request(&mut node, "web", WEB, rules).is_empty());
        create(&mut node, WEB, None, &[]);
        node.run(10.0);
        assert_eq!((node.writes.len(), unprotected(&mut node)), (0, vec![]));
    }
}

#[test]
fn neither_a_saved_plan_nor_an_unknown_pod_gets_an_answer() {
    let (mut node, _) = Node::with_web(&[]);
    assert!(
        node.reconciler
            .initial_acls(&Uid::new("db"), node.now)
            .unwrap_err()
            .to_string()
            .contains("knows no pod")
    );
    let mut node = Node::restarted(Some(node.reconciler.plan().clone()));
    assert!(
        node.reconciler
            .initial_acls(&Uid::new("web"), node.now)
            .unwrap_err()
            .to_string()
            .contains("not listed")
    );
}

#[test]
fn an_endpoint_with_its_initial_acls_is_written_only_when_its_rules_change() {
    let default_deny = [acl("Block", "In", 10000), acl("Block", "Out", 10000)];
    for (conflist, others) in [
        (None, &[200, 65500, 65500][..]),
        (Some(&[][..]), &[65499, 65499]),
        (Some(&default_deny[..]), &[10000, 10000]),
    ] {
        let mut node = running_node();
        node.members("clients", &[CLIENT]);
        node.members("twins", &[CLIENT]);
        let rules = [
            from_cidr("192.0.2.0/24", "80"),
            from_pods("clients", "443"),
            from_pods("twins", "443"),
        ];
        let initial = request(&mut node, "web", WEB, Some(&rules));
        let web = create(&mut node, WEB, conflist, &initial);
        node.run(30.0);
        assert_eq!(
            (node.writes.len(), node.fault("web"), unprotected(&mut node)),
            (0, None, vec![])
        );

        // After a restart: the saved plan, then a live one that lacks its peers, then the whole.
        let plan = node.reconciler.plan().clone();
        let endpoints = node.endpoints;
        let mut node = Node::restarted(Some(plan.clone()));
        node.endpoints = endpoints;
        let mut partial = plan.as_update();
        for set in partial.peer_sets.values_mut() {
            *set = Some(MemberChange::default());
        }
        for update in [partial, plan.as_update()] {
            node.run(10.0);
            node.apply(&update);
        }
        node.run(10.0);
        assert_eq!((node.writes.len(), node.fault("web")), (0, None));

        node.members("clients", &["198.18.2.9"]);
        node.run(30.0);
        assert!(node.writes.len() == 1 && node.admits(web, "198.18.2.9", 443));
        node.pod("web", WEB, None);
        node.run(30.0);
        assert_eq!(
            (node.writes.len(), held_priorities(&mut node, web)),
            (2, others.to_vec())
        );
    }
}

#[test]
fn a_fallback_that_opens_what_the_conflist_closes_is_removed() {
    let behind_it = [acl("Block", "Out", 65499), acl("Allow", "Out", 65500)];
    for conflist in [&[acl("Allow", "In", 65500)][..], &behind_it] {
        let mut node = running_node();
        let initial = request(&mut node, "web", WEB, Some(&[]));
        let web = create(&mut node, WEB, Some(conflist), &initial);
        node.run(0.1);
        assert!(node.is_isolated(web) && !held_priorities(&mut node, web).contains(&65498));
        node.run(30.0);
        assert_eq!((node.writes.len(), unprotected(&mut node)), (1, vec![]));
    }
}

#[test]
fn anothers_allow_at_the_fallbacks_priority_stays() {
    let (mut node, web) = Node::with_web(&[]);
    *node.policies(web) = vec![acl("Block", "Out", 200), acl("Allow", "Out", 65498)];
    node.run(30.0);
    assert_eq!(held_priorities(&mut node, web), [200, 2900, 2900, 2999, 65498]);
}

#[test]
fn a_pod_is_not_reported_until_its_endpoint_is_overdue() {
    let mut node = running_node();
    request(&mut node, "web", WEB, Some(&[]));
    node.run(119.0);
    assert_eq!(node.fault("web"), None);
    node.run(2.0);
    assert_eq!(node.fault("web").unwrap().0, PodFault::Unenforced);
}

#[test]
fn an_endpoint_without_its_acls_is_fixed_at_once_and_reported_once() {
    let mut node = running_node();
    request(&mut node, "web", WEB, Some(&http()));
    node.run(1.05);
    let web = create(&mut node, WEB, None, &[]);
    node.run(0.25);
    assert!(node.is_isolated(web) && node.admits(web, "192.0.2.1", 80));
    node.run(30.0);
    assert_eq!((node.writes.len(), unprotected(&mut node)), (1, vec![web]));
}

#[test]
fn rules_that_change_before_the_first_read_are_no_fault() {
    let http = http();
    for (before, after) in [
        (None, Some(&http[..])),
        (Some(&[][..]), Some(&http[..])),
        (Some(&http[..]), None),
    ] {
        let mut node = running_node();
        let initial = request(&mut node, "web", WEB, before);
        node.pod("web", WEB, after);
        let web = create(&mut node, WEB, None, &initial);
        node.run(30.0);
        assert_eq!(
            (node.is_isolated(web), node.admits(web, "192.0.2.1", 80)),
            (after.is_some(), after.is_some())
        );
        assert_eq!((node.writes.len(), unprotected(&mut node)), (1, vec![]));
    }
}

#[test]
fn an_old_endpoint_with_the_address_is_not_taken_for_the_new_one() {
    for was_listed in [true, false] {
        let mut node = Node::new();
        node.attach(WEB, 0);
        if was_listed {
            node.run(1.0);
        }
        node.rejection = Box::new(|_| Some(0x803B_0031));
        request(&mut node, "web", WEB, Some(&[]));
        node.run(3.0);
        assert_eq!((node.fault("web"), unprotected(&mut node)), (None, vec![]));

        node.rejection = Box::new(|_| None);
        let web = create(&mut node, WEB, None, &[]);
        node.run(0.25);
        assert!(node.is_isolated(web));
        assert_eq!(unprotected(&mut node), [web]);
    }
}

#[test]
fn what_hns_rejected_on_an_endpoint_that_has_gone_is_left_out_for_an_hour() {
    // A rejected feature is left out whatever its addresses. Any other cause leaves out the same ACLs.
    for (rejected, cidr, later_cidr) in [
        ("::", "2001:db8:6::/48", "2001:db8:7::/48"),
        ("198.51.100.", "198.51.100.0/24", "198.51.100.0/24"),
    ] {
        let (mut node, web) = Node::with_web(&[from_cidr(cidr, "81")]);
        node.rejection = Box::new(move |acls| {
            acls.iter()
                .any(|acl| acl.to_string().contains(rejected))
                .then_some(INVALID_POLICY)
        });
        node.run(5.0);
        node.endpoints.remove(&web);
        let rules = [from_cidr("192.0.2.0/24", "80"), from_cidr(later_cidr, "81")];
        for (wait, is_left_out) in [(10.0, true), (3600.0, false)] {
            node.run(wait);
            let initial = request(&mut node, "db", DB, Some(&rules));
            assert!(
                ["Block", NODE, "192.0.2.0/24"]
                    .iter()
                    .all(|text| mentions(&initial, text))
            );
            assert_eq!(mentions(&initial, later_cidr), !is_left_out);
        }
    }
}

#[test]
fn a_pod_whose_sandboxes_get_no_endpoint_starts_with_only_its_block() {
    let mut node = running_node();
    let whole = request(&mut node, "web", WEB, Some(&http()));
    for _ in 0..3 {
        assert_eq!(
            node.reconciler.initial_acls(&Uid::new("web"), node.now).unwrap(),
            whole,
            "a repeat"
        );
    }
    node.pod("web", "198.18.1.8", Some(&http()));
    node.run(1.0);
    assert_eq!(request(&mut node, "web", DB, Some(&http())), whole);
    let initial = request(&mut node, "web", WEB, Some(&http()));
    assert_eq!(
        (initial.len(), priorities(&initial)),
        (3, vec![2999, 65498, 65498])
    );

    let web = create(&mut node, WEB, None, &initial);
    node.run(0.25);
    assert!(node.admits(web, "192.0.2.1", 80) && unprotected(&mut node).is_empty());
    assert_eq!(request(&mut node, "web", DB, Some(&http())), whole);
}

#[test]
fn a_large_payload_is_cut_to_size_and_completed_by_one_write() {
    let many_acls = (0..100).map(|n| from_cidr(&format!("198.19.{n}.0/24"), &format!("{}", 1000 + n)));
    let members: Vec<_> = (0..9000)
        .map(|n| format!("198.19.{}.{}", n / 100, n % 100 * 2))
        .collect();
    for (rules, last_peer, port) in [
        (many_acls.collect(), "198.19.99.1", 1099),
        (vec![from_pods("clients", "80")], "198.19.50.0", 80),
    ] {
        let mut node = running_node();
        node.members("clients", &members.iter().map(String::as_str).collect::<Vec<_>>());
        let initial = request(&mut node, "web", WEB, Some(&rules));
        let entries = json!(initial).to_string().matches('/').count();
        assert!(initial.len() <= MAX_ACLS && entries <= MAX_ENTRIES && mentions(&initial, NODE));
        let web = create(&mut node, WEB, None, &initial);
        assert!(node.is_isolated(web));
        node.run(6.0);
        assert!(node.admits(web, last_peer, port));
        assert_eq!((node.writes.len(), unprotected(&mut node)), (1, vec![]));
    }
}
