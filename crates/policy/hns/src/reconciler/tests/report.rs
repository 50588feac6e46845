//! A pod is reported as in force only while its ACLs are known to be.

use fairlead_model::Uid;
use fairlead_model::plan::{MemberChange, PeerPort, PeerSetName, PlanUpdate};
use fairlead_model::report::PodFault;

use super::node::*;
use crate::Job;
use crate::load_balancers::DirectServerReturn;

const ENDPOINT_NOT_FOUND: u32 = 0x803B_0002;
const SERVICE_UNAVAILABLE: u32 = 0x8007_06BA;

fn fault(node: &Node) -> Option<PodFault> {
    node.fault("web").map(|(fault, _)| fault)
}

fn is_up_to_date(node: &Node) -> bool {
    node.reconciler.report(node.now).revision == node.reconciler.plan().revision
}

#[test]
fn a_revision_is_not_reported_until_the_allows_that_it_withdraws_are_gone() {
    let (mut node, web) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
    node.write_takes = std::time::Duration::from_secs(3);
    node.run(0.0);
    assert!(!is_up_to_date(&node), "before the first pass");
    node.run(10.0);
    assert!(is_up_to_date(&node));

    node.pod("web", WEB, Some(&[]));
    for _ in 0..100 {
        node.run(0.05);
        assert!(!(is_up_to_date(&node) && node.admits(web, "192.0.2.1", 80)));
    }
    assert!(is_up_to_date(&node) && node.is_isolated(web));
}

#[test]
fn a_set_that_becomes_synced_holds_the_revision_back_and_a_change_of_peers_does_not() {
    let (mut node, web) = Node::with_web(&[from_pods("clients", "80")]);
    let set = PeerSetName {
        selector: "clients".into(),
        port: PeerPort::Irrelevant,
    };
    let unsynced = MemberChange {
        added: vec![DB.parse().unwrap()],
        ..MemberChange::default()
    };
    node.apply(&PlanUpdate {
        peer_sets: [(set, Some(unsynced))].into(),
        ..PlanUpdate::default()
    });
    node.run(2.0);

    node.members("clients", &[]);
    node.run(0.0);
    assert!(node.admits(web, DB, 80) && !is_up_to_date(&node));
    node.run(0.5);
    assert!(!node.admits(web, DB, 80) && is_up_to_date(&node));

    node.members("clients", &[DB]);
    node.run(0.0);
    assert!(is_up_to_date(&node));
}

#[test]
fn an_endpoint_that_is_reported_as_stale_does_not_hold_the_revision_back() {
    for hangs in [false, true] {
        let (mut node, _) = Node::with_web(&[from_cidr("192.0.2.0/24", "80")]);
        node.run(2.0);
        node.rejection = Box::new(|_| Some(SERVICE_UNAVAILABLE));
        node.hangs = Box::new(move |job| hangs && matches!(job, Job::Write(..)));
        node.pod("web", WEB, Some(&[]));
        node.run(12.0);
        assert_eq!(
            (is_up_to_date(&node), fault(&node)),
            (true, Some(PodFault::Stale))
        );
    }
}

#[test]
fn a_pod_is_unenforced_once_its_endpoint_may_have_been_replaced() {
    for (code, expected) in [
        (ENDPOINT_NOT_FOUND, PodFault::Unenforced),
        (SERVICE_UNAVAILABLE, PodFault::Unenforced),
        (UNSPECIFIED, PodFault::Stale),
    ] {
        let (mut node, _) = Node::with_web(&[]);
        node.run(2.0);
        node.failure = Box::new(move |_| Some(code));
        node.run(6.0);
        assert_eq!(fault(&node), Some(expected), "{code:#X}");
        node.failure = Box::new(|_| None);
        node.run(10.0);
        assert_eq!(fault(&node), None);
    }
}

#[test]
fn a_pod_is_unenforced_while_what_a_failed_write_left_cannot_be_read() {
    for hangs in [false, true] {
        let (mut node, web) = Node::with_web(&[]);
        node.run(2.0);
        node.rejection = Box::new(|_| Some(UNSPECIFIED));
        node.after_failure = Box::new(Vec::clear);
        node.pod("web", WEB, Some(&[from_cidr("192.0.2.0/24", "80")]));
        node.run(0.2);
        assert!(!node.is_isolated(web));
        node.hangs = Box::new(move |job| hangs && matches!(job, Job::Read(_)));
        node.failure = Box::new(|job| matches!(job, Job::Read(_)).then_some(UNSPECIFIED));
        node.run(12.0);
        assert_eq!(fault(&node), Some(PodFault::Unenforced));
    }
}

#[test]
fn a_pod_is_stale_while_a_secondary_nic_could_go_unseen() {
    for (is_listing, hangs) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut node = Node::new();
        node.pod("web", WEB, Some(&[]));
        node.pod("db", DB, None);
        node.attach(WEB, 1);
        node.attach(DB, 2);
        node.run(2.0);
        let nic = node.attach("198.18.9.6", 1);
        let is_faulty = move |job: &Job| match job {
            Job::Read(id) => !is_listing && *id == nic,
            job => is_listing && matches!(job, Job::List),
        };
        node.hangs = Box::new(move |job| hangs && is_faulty(job));
        node.failure = Box::new(move |job| (!hangs && is_faulty(job)).then_some(UNSPECIFIED));
        node.run(16.0);
        assert_eq!(
            (node.is_isolated(nic), fault(&node)),
            (false, Some(PodFault::Stale))
        );
        assert_eq!(node.fault("db"), None, "no policy isolates it");

        node.hangs = Box::new(|_| false);
        node.failure = Box::new(|_| None);
        node.run(11.0);
        assert_eq!((node.is_isolated(nic), fault(&node)), (true, None));
    }
}

#[test]
fn a_starting_pod_is_unenforced_while_its_endpoint_cannot_be_looked_for() {
    let mut node = Node::new();
    node.run(1.0);
    node.pod("web", WEB, Some(&[]));
    node.reconciler.initial_acls(&Uid::new("web"), node.now).unwrap();
    node.run(1.0);
    assert_eq!(fault(&node), None);

    node.failure = Box::new(|_| Some(UNSPECIFIED));
    node.attach(WEB, 0);
    node.run(1.0);
    assert_eq!(fault(&node), Some(PodFault::Unenforced));
}

#[test]
fn anothers_block_does_not_count_behind_an_allow_for_all() {
    for (priority, expected) in [(5000, PodFault::Unenforced), (20000, PodFault::Stale)] {
        let (mut node, web) = Node::with_web(&[]);
        node.policies(web)
            .extend([acl("Block", "In", 10000), acl("Allow", "In", priority)]);
        node.rejection = Box::new(|_| Some(SERVICE_UNAVAILABLE));
        node.run(2.0);
        assert_eq!(fault(&node), Some(expected));
    }
}

#[test]
fn without_direct_server_return_every_isolated_pod_is_unenforced() {
    let (mut node, web) = Node::with_web(&[]);
    node.pod("db", DB, None);
    node.attach(DB, 0);
    node.dsr = DirectServerReturn::NoServices;
    node.run(2.0);
    assert_eq!(node.fault("web"), None);

    node.dsr = DirectServerReturn::Disabled;
    node.run(6.0);
    let (fault, message) = node.fault("web").unwrap();
    assert!(
        fault == PodFault::Unenforced && message.contains("--enable-dsr"),
        "{message}"
    );
    assert!(node.is_isolated(web) && node.fault("db").is_none());

    node.dsr = DirectServerReturn::Enabled;
    node.run(61.0);
    assert_eq!(node.fault("web"), None);
}

#[test]
fn a_pod_is_not_in_force_until_the_load_balancers_have_been_read() {
    let (mut node, _) = Node::with_web(&[]);
    node.failure = Box::new(|job| matches!(job, Job::CheckDsr).then_some(UNSPECIFIED));
    node.run(2.0);
    assert_eq!(node.fault("web").unwrap().0, PodFault::Stale);
    assert_eq!(node.reconciler.report(node.now).waiting_for, None);
    node.failure = Box::new(|_| None);
    node.run(6.0);
    assert_eq!(node.fault("web"), None);
}
