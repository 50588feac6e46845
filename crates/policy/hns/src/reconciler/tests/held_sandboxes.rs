//! A CNI ADD waits until its endpoints have their ACLs.

use std::time::Duration;

use fairlead_dataplane::EndpointConfirmation;
use fairlead_model::Uid;
use fairlead_model::mode::{Mode, Modes, Npm};
use fairlead_model::plan::PlanUpdate;
use fairlead_model::pod::NewSandbox;
use fairlead_model::report::RulesUnavailable;
use tokio::sync::oneshot::{self, Receiver};
use uuid::Uuid;

use super::node::*;
use crate::job::Job;

const SANDBOX: u128 = 7;
const NOT_ATTACHED: u32 = 0x803B_0034;

fn create(node: &mut Node, address: &str) -> Uuid {
    let id = node.attach(address, SANDBOX);
    node.endpoints.get_mut(&id).unwrap()["State"] = CREATED.into();
    id
}

/// Makes the requests of an ADD for `web`, which is isolated if `is_isolated`.
fn add(node: &mut Node, is_isolated: bool) -> Receiver<Result<(), RulesUnavailable>> {
    let rules = [from_cidr("192.0.2.0/24", "80")];
    node.pod("web", WEB, is_isolated.then_some(&rules));
    let address = WEB.parse().unwrap();
    node.reconciler.expect_endpoints(&[address], node.now);
    let sandbox = NewSandbox {
        pod: Uid::new("web"),
        addresses: [address].into(),
        namespace: Some(Uuid::from_u128(SANDBOX).to_string()),
    };
    let (reply, answer) = oneshot::channel();
    node.reconciler
        .hold(EndpointConfirmation { sandbox, reply }, node.now);
    answer
}

#[test]
fn a_slow_hns_is_waited_for_until_every_nic_has_its_acls() {
    let mut node = Node::new();
    node.write_takes = Duration::from_secs(20);
    let nics = [WEB, "198.18.9.6"].map(|address| create(&mut node, address));
    let mut answer = add(&mut node, true);
    node.run(19.0);
    assert!(answer.is_empty());
    node.run(2.0);
    assert_eq!(answer.try_recv(), Ok(Ok(())));
    assert!(
        nics.iter()
            .all(|id| node.is_isolated(*id) && node.admits(*id, "192.0.2.1", 80))
    );

    node.run(60.0);
    assert_eq!((node.fault("web"), node.writes.len()), (None, 2));
}

#[test]
fn an_endpoint_with_the_same_address_in_another_sandbox_does_not_answer_for_it() {
    let (mut node, old) = Node::with_web(&[]);
    node.run(2.0);
    let mut answer = add(&mut node, true);
    node.run(2.0);
    assert!(node.is_isolated(old) && answer.is_empty());
    node.run(2.0);
    assert!(answer.try_recv().unwrap().unwrap_err().0.contains("no endpoint"));
}

#[test]
fn acls_that_an_earlier_plugin_has_removed_since_the_last_read_are_written_again() {
    let mut node = Node::new();
    let web = node.attach(WEB, SANDBOX);
    let mut answer = add(&mut node, true);
    node.run(0.5);
    assert_eq!(answer.try_recv(), Ok(Ok(())));

    node.policies(web).truncate(3);
    let mut answer = add(&mut node, true);
    while answer.try_recv().is_err() {
        node.run(0.001);
    }
    assert!(node.is_isolated(web));
}

#[test]
fn a_passing_failure_is_retried_and_a_lasting_one_refuses_the_add() {
    for (mut failures, is_refused) in [(1, false), (usize::MAX, true)] {
        let mut node = Node::new();
        node.rejection = Box::new(move |_| {
            failures = failures.checked_sub(1)?;
            Some(NOT_ATTACHED)
        });
        let web = create(&mut node, WEB);
        let mut answer = add(&mut node, true);
        node.run(4.0);
        let refusal = answer.try_recv().unwrap().err();
        assert_eq!(
            refusal.is_some_and(|reason| reason.0.contains("803B0034")),
            is_refused
        );
        assert_eq!(node.is_isolated(web), !is_refused);
    }
}

#[test]
fn a_pod_that_is_not_isolated_or_not_enforced_waits_for_no_call() {
    for (flag, npm, is_isolated) in [
        (Mode::Enforce, Npm::Absent, false),
        (Mode::Audit, Npm::Absent, true),
        (Mode::Off, Npm::Absent, true),
        (Mode::Enforce, Npm::Enforcing, true),
    ] {
        let mut node = Node::new();
        node.hangs = Box::new(|_| true);
        node.apply(&PlanUpdate {
            modes: Some(Modes {
                flag,
                npm,
                ..Modes::default()
            }),
            ..PlanUpdate::default()
        });
        let mut answer = add(&mut node, is_isolated);
        node.run(0.0);
        assert_eq!(answer.try_recv(), Ok(Ok(())), "{flag} {npm:?}");
    }
}

#[test]
fn an_unattached_endpoint_is_found_with_no_add_and_forgotten_once_it_is_gone() {
    let mut node = Node::new();
    let web = create(&mut node, WEB);
    let nobodys = node.attach(DB, 8);
    node.endpoints.get_mut(&nobodys).unwrap()["State"] = CREATED.into();
    node.pod("web", WEB, Some(&[]));
    node.run(1.0);
    assert!(node.is_isolated(web) && !node.is_isolated(nobodys));

    node.endpoints.remove(&web);
    node.pod("web", WEB, None);
    node.run(20.0);
    node.hangs = Box::new(|job| matches!(job, Job::Read(_) | Job::ListUnattached(_)));
    node.run(20.0);
    assert!(node.hung.is_empty(), "{:?}", node.hung);
}

#[test]
fn an_endpoint_that_takes_no_write_until_it_is_attached_is_written_at_once_then() {
    let mut node = Node::new();
    let web = create(&mut node, WEB);
    node.rejection = Box::new(|_| Some(NOT_ATTACHED));
    node.pod("web", WEB, Some(&[]));
    node.run(60.0);
    node.rejection = Box::new(|_| None);
    node.endpoints.get_mut(&web).unwrap()["State"] = 3.into();
    node.run(0.6);
    assert!(node.is_isolated(web));
}
