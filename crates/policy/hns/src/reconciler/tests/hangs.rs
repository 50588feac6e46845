//! Calls that do not return.

use fairlead_model::report::PodFault;

use super::node::*;
use crate::Job;

type Choice = fn(&Job) -> bool;

fn hang_once(node: &mut Node, is_chosen: Choice) {
    let mut is_first = true;
    node.hangs = Box::new(move |job| is_chosen(job) && std::mem::take(&mut is_first));
}

#[test]
fn a_hung_listing_is_replaced_and_its_late_answer_ignored() {
    let mut node = Node::new();
    hang_once(&mut node, |job| matches!(job, Job::List));
    node.run(1.0);
    node.pod("web", WEB, Some(&[]));
    let web = node.attach(WEB, 0);
    node.run(10.0);
    assert!(node.is_isolated(web));
    assert_eq!(node.reconciler.report(node.now).waiting_for, None);

    node.release();
    assert_eq!(node.fault("web"), None);
}

#[test]
fn a_hung_read_is_replaced_and_its_late_answer_leads_to_no_write() {
    for another_is_awaited in [false, true] {
        let (mut node, web) = Node::with_web(&[]);
        hang_once(&mut node, |job| matches!(job, Job::Read(_)));
        node.run(11.0);
        assert!(node.is_isolated(web));

        if another_is_awaited {
            hang_once(&mut node, |job| matches!(job, Job::Read(_)));
            node.run(6.0);
        }
        node.release();
        node.run(20.0);
        assert_eq!((node.writes.len(), node.fault("web")), (1, None));
    }
}

#[test]
fn replacements_are_few_and_a_write_has_none() {
    let kinds: [(Choice, usize); 3] = [
        (|job| matches!(job, Job::List), 4),
        (|job| matches!(job, Job::Read(_)), 4),
        (|job| matches!(job, Job::Write(..)), 1),
    ];
    for (is_chosen, max_calls) in kinds {
        let (mut node, web) = Node::with_web(&[]);
        node.hangs = Box::new(move |job| is_chosen(job));
        node.run(600.0);
        assert_eq!(node.hung.len(), max_calls);
        assert_eq!(node.fault("web").unwrap().0, PodFault::Unenforced);

        node.hangs = Box::new(|_| false);
        node.release();
        node.run(1.0);
        assert!(node.is_isolated(web));
        assert_eq!((node.writes.len(), node.fault("web")), (1, None));
    }
}
