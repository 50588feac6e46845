//! A pod that only a Deny rule restricts. Its endpoint has no Block for all traffic.

use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Modes};
use fairlead_model::plan::{Action, DefaultAction, PlanUpdate, Rule};
use fairlead_model::report::PodFault;
use serde_json::json;
use uuid::Uuid;

use super::node::*;

const SERVICE_UNAVAILABLE: u32 = 0x8007_06BA;
const BLOCK: &str = "Block In protocol 6 ports 22 peers 198.18.2.7/32";

fn deny_ssh_from_clients() -> (Node, Uuid) {
    let mut node = Node::new();
    let deny = Rule {
        action: Action::Deny,
        ..from_pods("clients", "22")
    };
    node.members("clients", &["198.18.2.7"]);
    node.pod_with_filter("web", WEB, filter(&[deny], DefaultAction::NoOpinion));
    let web = node.attach(WEB, 0);
    (node, web)
}

fn blocks(node: &Node, id: Uuid) -> Vec<String> {
    let ours = node.held(id).ours;
    ours.iter()
        .filter(|acl| acl.purpose.blocks())
        .map(ToString::to_string)
        .collect()
}

#[test]
fn the_pod_is_unenforced_until_its_block_is_written_and_needs_none_without_peers() {
    let (mut node, web) = deny_ssh_from_clients();
    node.rejection = Box::new(|_| Some(SERVICE_UNAVAILABLE));
    node.run(2.0);
    assert_eq!(node.fault("web").unwrap().0, PodFault::Unenforced);

    node.rejection = Box::new(|_| None);
    node.run(10.0);
    assert_eq!(blocks(&node, web), [BLOCK]);
    assert_eq!(node.fault("web"), None);

    node.members("clients", &[]);
    node.run(10.0);
    assert!(blocks(&node, web).is_empty());
    assert_eq!(node.fault("web"), None);
}

#[test]
fn a_saved_plan_restores_a_lost_block_and_a_restart_writes_nothing() {
    let saved = deny_ssh_from_clients().0.reconciler.plan().clone();
    let mut node = Node::restarted(Some(saved.clone()));
    let web = node.attach(WEB, 0);
    node.run(5.0);
    assert_eq!(blocks(&node, web), [BLOCK]);

    let mut unsynced = saved.as_update();
    for change in unsynced.peer_sets.values_mut() {
        *change = Some(Default::default());
    }
    for update in [unsynced, saved.as_update()] {
        node.apply(&update);
        node.run(10.0);
    }
    assert_eq!(node.writes.len(), 1);
}

#[test]
fn a_rejected_block_is_replaced_with_one_for_all_traffic() {
    let (mut node, web) = deny_ssh_from_clients();
    node.rejection = Box::new(|acls| {
        acls.iter()
            .any(|acl| acl.to_string() == BLOCK)
            .then_some(INVALID_POLICY)
    });
    node.run(2.0);
    assert_eq!(blocks(&node, web), ["Block In"]);
    assert!(node.admits(web, NODE, 1));
    assert_eq!(node.fault("web").unwrap().0, PodFault::Rejected);
}

#[test]
fn the_initial_acls_have_the_block_and_need_no_write() {
    let (mut node, web) = deny_ssh_from_clients();
    let initial = node.reconciler.initial_acls(&Uid::new("web"), node.now).unwrap();
    node.policies(web).extend(
        initial
            .iter()
            .map(|settings| json!({"Type": "ACL", "Settings": settings})),
    );
    node.run(10.0);
    assert_eq!(blocks(&node, web), [BLOCK]);
    assert_eq!((node.writes.len(), node.fault("web")), (0, None));
}

#[test]
fn an_audit_logs_the_block_and_writes_nothing() {
    let (mut node, _) = deny_ssh_from_clients();
    let modes = Modes {
        label: Some(Mode::Audit),
        ..Modes::default()
    };
    node.apply(&PlanUpdate {
        modes: Some(modes),
        ..PlanUpdate::default()
    });
    node.run(10.0);
    assert!(node.audited[0].acls.ends_with(BLOCK), "{:?}", node.audited);
    assert_eq!(node.writes.len(), 0);
}
