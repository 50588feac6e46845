//! Endpoints that are created with their ACLs, and those that should have been.

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{MemberChange, PlanUpdate, Rule};
use fairlead_model::report::PodFault;
use serde_json::{Value, json};
use uuid::Uuid;

use super::node::*;
use crate::birth::{MAX_ACLS, MAX_ENTRIES};

const CLIENT: &str = "198.18.2.7";

/// One that has made its first pass.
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
    node.reconciler.acls_at_birth(&Uid::new(pod), node.now).unwrap()
}

/// What Azure CNI does with the reply. With no `conflist`, the endpoint has AKS's ACLs.
fn create(node: &mut Node, address: &str, conflist: Option<&[Value]>, handed: &[Value]) -> Uuid {
    let id = node.attach(address, 0);
    conflist
        .into_iter()
        .for_each(|acls| *node.policies(id) = acls.into());
    node.policies(id).extend(
        handed
            .iter()
            .map(|settings| json!({"Type": "ACL", "Settings": settings})),
    );
    id
}

fn unprotected(node: &mut Node) -> Vec<Uuid> {
    node.reconciler
        .take_born_unprotected()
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

fn mentions(handed: &[Value], text: &str) -> bool {
    json!(handed).to_string().contains(text)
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
fn a_pod_that_is_not_enforced_is_promised_nothing() {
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
            .acls_at_birth(&Uid::new("db"), node.now)
            .unwrap_err()
            .contains("knows no pod")
    );
    let mut node = Node::restarted(Some(node.reconciler.plan().clone()));
    assert!(
        node.reconciler
            .acls_at_birth(&Uid::new("web"), node.now)
            .unwrap_err()
            .contains("not listed")
    );
}

#[test]
fn an_endpoint_born_right_is_written_only_when_its_rules_change() {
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
        let handed = request(&mut node, "web", WEB, Some(&rules));
        let web = create(&mut node, WEB, conflist, &handed);
        node.run(30.0);
        assert_eq!(
            (node.writes.len(), node.fault("web"), unprotected(&mut node)),
            (0, None, vec![])
        );

        // After a restart: the saved plan, then a live one that lacks its peers, then the whole.
        let (plan, endpoints) = (node.reconciler.plan().clone(), node.endpoints);
        let mut node = Node::restarted(Some(plan.clone()));
        node.endpoints = endpoints;
        let mut partial = plan.as_update();
        partial
            .peer_sets
            .values_mut()
            .for_each(|set| *set = Some(MemberChange::default()));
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
        let handed = request(&mut node, "web", WEB, Some(&[]));
        let web = create(&mut node, WEB, Some(conflist), &handed);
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
fn an_endpoint_without_its_acls_is_mended_at_once_and_reported_once() {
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
fn rules_that_change_before_the_first_look_are_no_fault() {
    let http = http();
    for (before, after) in [
        (None, Some(&http[..])),
        (Some(&[][..]), Some(&http[..])),
        (Some(&http[..]), None),
    ] {
        let mut node = running_node();
        let handed = request(&mut node, "web", WEB, before);
        node.pod("web", WEB, after);
        let web = create(&mut node, WEB, None, &handed);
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
        node.refusal = Box::new(|_| Some(0x803B_0031));
        request(&mut node, "web", WEB, Some(&[]));
        node.run(3.0);
        assert_eq!((node.fault("web"), unprotected(&mut node)), (None, vec![]));

        node.refusal = Box::new(|_| None);
        let web = create(&mut node, WEB, None, &[]);
        node.run(0.25);
        assert!(node.is_isolated(web));
        assert_eq!(unprotected(&mut node), [web]);
    }
}

#[test]
fn what_hns_refused_on_an_endpoint_that_has_gone_is_left_out_for_an_hour() {
    let rules = [
        from_cidr("192.0.2.0/24", "80"),
        from_cidr("198.51.100.0/24", "81"),
    ];
    let (mut node, web) = Node::with_web(&rules);
    node.refusal = Box::new(|acls| {
        let mut texts = acls.iter().map(ToString::to_string);
        texts
            .any(|text| text.contains("::") || text.contains("198.51.100."))
            .then_some(INVALID_POLICY)
    });
    node.run(10.0);
    node.endpoints.remove(&web);
    let rules = [&rules[..], &[from_cidr("2001:db8:7::/48", "82")]].concat();
    for (wait, is_left_out) in [(10.0, true), (3600.0, false)] {
        node.run(wait);
        let handed = request(&mut node, "db", DB, Some(&rules));
        assert!(
            ["Block", NODE, "192.0.2.0/24"]
                .iter()
                .all(|text| mentions(&handed, text))
        );
        assert!(
            ["2001:db8:7::", "198.51.100."]
                .iter()
                .all(|text| mentions(&handed, text) != is_left_out)
        );
    }
}

#[test]
fn a_pod_whose_sandboxes_get_no_endpoint_is_born_with_only_its_block() {
    let mut node = running_node();
    let whole = request(&mut node, "web", WEB, Some(&http()));
    for _ in 0..3 {
        assert_eq!(
            node.reconciler.acls_at_birth(&Uid::new("web"), node.now).unwrap(),
            whole,
            "a repeat"
        );
    }
    node.pod("web", "198.18.1.8", Some(&http()));
    node.run(1.0);
    assert_eq!(request(&mut node, "web", DB, Some(&http())), whole);
    let handed = request(&mut node, "web", WEB, Some(&http()));
    assert_eq!((handed.len(), priorities(&handed)), (3, vec![2999, 65498, 65498]));

    let web = create(&mut node, WEB, None, &handed);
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
        let handed = request(&mut node, "web", WEB, Some(&rules));
        let entries = json!(handed).to_string().matches('/').count();
        assert!(handed.len() <= MAX_ACLS && entries <= MAX_ENTRIES && mentions(&handed, NODE));
        let web = create(&mut node, WEB, None, &handed);
        assert!(node.is_isolated(web));
        node.run(6.0);
        assert!(node.admits(web, last_peer, port));
        assert_eq!((node.writes.len(), unprotected(&mut node)), (1, vec![]));
    }
}
