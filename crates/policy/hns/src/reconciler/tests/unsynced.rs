//! Peer sets between a restart and the first list of other nodes' pods.

use fairlead_model::Uid;
use fairlead_model::plan::{MemberChange, NodePlan, PeerPort, PeerSetName, Peers, PlanUpdate, Rule};
use uuid::Uuid;

use super::node::*;

const REMOTE: &str = "198.18.2.7";
const NEWCOMER: &str = "198.18.1.8";

/// How the ACLs from before the restart hold the set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    WithIds,
    /// Azure CNI strips the `Id`s of the ACLs that an endpoint is created with.
    WithoutIds,
    NamedPort,
}

const FORMS: [Form; 3] = [Form::WithIds, Form::WithoutIds, Form::NamedPort];

impl Form {
    fn set(self) -> PeerSetName {
        clients(if self == Self::NamedPort {
            PeerPort::Number(80)
        } else {
            PeerPort::Irrelevant
        })
    }

    /// The unsynced sets with these known members, and web's rules for them, as the index gives them.
    fn unsynced(self, known: &[&str]) -> (PlanUpdate, Vec<Rule>) {
        let mut update = PlanUpdate::default();
        let mut rules = Vec::new();
        if self == Self::NamedPort {
            update
                .peer_sets
                .insert(clients(PeerPort::Unknown), change(false, &[], &[]));
            rules.push(from_set(clients(PeerPort::Unknown), "1-65535"));
        }
        if self != Self::NamedPort || !known.is_empty() {
            update.peer_sets.insert(self.set(), change(false, known, &[]));
            rules.push(from_set(self.set(), "80"));
        }
        (update, rules)
    }
}

fn clients(port: PeerPort) -> PeerSetName {
    PeerSetName {
        selector: "clients".into(),
        port,
    }
}

fn from_set(set: PeerSetName, ports: &str) -> Rule {
    Rule {
        peers: Peers::Only {
            cidrs: Default::default(),
            sets: [set].into(),
        },
        ..from_pods("", ports)
    }
}

fn change(synced: bool, added: &[&str], removed: &[&str]) -> Option<MemberChange> {
    let parse = |addresses: &[&str]| addresses.iter().map(|address| address.parse().unwrap()).collect();
    Some(MemberChange {
        synced,
        added: parse(added),
        removed: parse(removed),
    })
}

fn of_set(set: PeerSetName, change: Option<MemberChange>) -> PlanUpdate {
    PlanUpdate {
        peer_sets: [(set, change)].into(),
        ..PlanUpdate::default()
    }
}

/// Web admits the local pod db and a remote pod. The agent then restarts, and its first plan has
/// `known` as members, with whatever `meanwhile` changes.
fn restart(form: Form, known: &[&str], meanwhile: impl FnOnce(&mut Node)) -> (Node, Uuid) {
    let (mut before, web) = Node::with_web(&[from_set(form.set(), "80")]);
    before.pod("db", DB, None);
    before.apply(&of_set(form.set(), change(true, &[DB, REMOTE], &[])));
    before.run(2.0);
    if form == Form::WithoutIds {
        for policy in before.policies(web) {
            policy["Settings"].as_object_mut().unwrap().remove("Id");
        }
    }
    let saved = before.reconciler.plan().clone();
    let (sets, rules) = form.unsynced(known);
    before.pod("web", WEB, Some(&rules));
    meanwhile(&mut before);
    let mut live = NodePlan {
        peer_sets: Default::default(),
        ..before.reconciler.plan().clone()
    };
    live.apply(&sets);

    let mut node = Node::restarted(Some(saved));
    node.endpoints = before.endpoints;
    node.apply(&live.as_update());
    node.run(2.0);
    (node, web)
}

fn delete_db(node: &mut Node) {
    node.apply(&PlanUpdate {
        endpoints: [(Uid::new("db"), None)].into(),
        ..PlanUpdate::default()
    });
}

#[track_caller]
fn assert_admitted(node: &mut Node, web: Uuid, form: Form, expected: &[&str]) {
    node.run(2.0);
    let admitted = [DB, NEWCOMER, REMOTE]
        .into_iter()
        .filter(|peer| node.admits(web, peer, 80));
    assert_eq!(admitted.collect::<Vec<_>>(), expected, "{form:?}");
    let writes = node.writes.len();
    node.run(60.0);
    assert_eq!(node.writes.len(), writes, "{form:?}: the writes must stop");
}

#[test]
fn installed_members_stay_with_no_write_until_the_set_is_synced() {
    for form in FORMS {
        for known in [&[DB][..], &[]] {
            let (mut node, web) = restart(form, known, |_| ());
            assert_admitted(&mut node, web, form, &[DB, REMOTE]);
            assert_eq!(node.writes.len(), 0, "{form:?}");

            node.pod("web", WEB, Some(&[from_set(form.set(), "80")]));
            node.apply(&of_set(form.set(), change(true, &[DB], &[])));
            assert_admitted(&mut node, web, form, &[DB]);
        }
    }
}

/// It is no known member while its namespace is not yet listed.
#[test]
fn a_deleted_local_peer_is_blocked_even_if_it_was_no_known_member() {
    for form in FORMS {
        let (mut node, web) = restart(form, &[], |_| ());
        delete_db(&mut node);
        assert_admitted(&mut node, web, form, &[REMOTE]);
    }
}

#[test]
fn a_local_peer_that_leaves_the_set_is_blocked() {
    for form in FORMS {
        let (mut node, web) = restart(form, &[DB], |_| ());
        // A port number's set goes with its last known member.
        let left = change(false, &[], &[DB]).filter(|_| form != Form::NamedPort);
        node.apply(&of_set(form.set(), left));
        node.pod("web", WEB, Some(&form.unsynced(&[]).1));
        assert_admitted(&mut node, web, form, &[REMOTE]);
    }
}

#[test]
fn an_address_that_passed_to_another_pod_while_the_agent_was_down_is_blocked() {
    for form in FORMS {
        let (mut node, web) = restart(form, &[], |node| {
            delete_db(node);
            node.pod("stranger", DB, None);
        });
        assert_admitted(&mut node, web, form, &[REMOTE]);
    }
}

#[test]
fn a_new_local_peer_is_admitted_beside_the_installed_members() {
    for form in FORMS {
        let (mut node, web) = restart(form, &[DB], |_| ());
        node.pod("newcomer", NEWCOMER, None);
        node.apply(&of_set(form.set(), change(false, &[NEWCOMER], &[])));
        assert_admitted(&mut node, web, form, &[DB, NEWCOMER, REMOTE]);
    }
}

#[test]
fn a_port_that_the_policy_withdraws_is_closed_to_the_installed_members() {
    for form in [Form::WithIds, Form::WithoutIds] {
        let (mut node, web) = restart(form, &[DB], |_| ());
        node.pod("web", WEB, Some(&[from_set(form.set(), "81")]));
        assert_admitted(&mut node, web, form, &[]);
        assert!(node.admits(web, DB, 81), "{form:?}");
    }
}

#[test]
fn an_endpoint_with_none_of_our_acls_gets_the_saved_members() {
    for form in FORMS {
        let (mut node, _) = restart(form, &[], |_| ());
        delete_db(&mut node);
        node.pod("replica", "198.18.1.9", Some(&form.unsynced(&[]).1));
        let replica = node.attach("198.18.1.9", 0);
        assert_admitted(&mut node, replica, form, &[REMOTE]);
    }
}

#[test]
fn saved_members_are_not_added_to_an_endpoint_whose_acls_are_newer() {
    let (mut node, web) = restart(Form::WithIds, &[], |node| {
        node.members("clients", &[]);
        node.run(2.0);
    });
    assert_admitted(&mut node, web, Form::WithIds, &[]);
}

#[test]
fn the_members_of_a_withdrawn_selector_go_and_those_of_another_on_its_port_stay() {
    let backups = PeerSetName {
        selector: "backups".into(),
        port: PeerPort::Irrelevant,
    };
    let both = [from_pods("clients", "80"), from_pods("backups", "80")];
    for is_withdrawn_while_down in [true, false] {
        let (mut before, web) = Node::with_web(&both);
        before.members("clients", &[REMOTE]);
        before.members("backups", &["198.18.2.9"]);
        before.run(2.0);
        let mut node = Node::restarted(Some(before.reconciler.plan().clone()));
        if is_withdrawn_while_down {
            before.pod("web", WEB, Some(&both[..1]));
        }
        let mut live = before.reconciler.plan().clone();
        for set in live.peer_sets.values_mut() {
            *set = Default::default();
        }
        node.endpoints = before.endpoints;
        node.apply(&live.as_update());
        node.run(2.0);
        assert_eq!(node.admits(web, "198.18.2.9", 80), !is_withdrawn_while_down);

        node.pod("web", WEB, Some(&both[..1]));
        node.apply(&of_set(backups.clone(), None));
        assert_admitted(&mut node, web, Form::WithIds, &[REMOTE]);
        assert!(!node.admits(web, "198.18.2.9", 80));
        assert_eq!(node.writes.len(), 1);
    }
}
