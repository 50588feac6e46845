use super::*;
use crate::{Answer, Query};

const DAY: u64 = 24 * 60 * 60;
/// The label was set at this time, and the times below count from it.
const START: u64 = 100 * DAY;

/// The record of a node that is older than the label.
fn node(name: &str, periods: &[(u64, u64)]) -> Record {
    let period = |&(from, until): &(u64, u64)| Period {
        from: Timestamp(START + from),
        until: Timestamp(START + until),
    };
    let coverage = Coverage {
        periods: periods.iter().map(period).collect(),
        ongoing: true,
    };
    let answer = Answer {
        node: name.into(),
        recorded: Recorded::from_iter((!periods.is_empty()).then(|| ("shop".into(), coverage))),
        ..Answer::default()
    };
    created(Record::of_node(answer, Query::default()), 0)
}

fn created(mut record: Record, time: u64) -> Record {
    record.nodes[0].created = Some(Timestamp(time));
    record
}

/// Returns the covered seconds, and each node's downtime with whether it is serious.
fn judge(records: Vec<Record>) -> (u64, Vec<(u64, bool)>) {
    let merged = Record::merge(records).unwrap();
    let saved = serde_json::from_str(&serde_json::to_string(&merged).unwrap()).unwrap();
    assert_eq!(Record::merge(vec![saved]).unwrap(), merged);
    assert!(merged.downtimes(Some("other")).is_empty());
    let downtimes = merged.downtimes(None).into_iter();
    let downtimes = downtimes.map(|each| (each.seconds, each.is_serious));
    (merged.covered_seconds("shop"), downtimes.collect())
}

fn beside_a_steady_node(other: Record) -> (u64, Vec<(u64, bool)>) {
    judge(vec![node("steady", &[(0, WEEK)]), other])
}

#[test]
fn a_time_that_one_node_missed_is_not_covered() {
    let down = node("n", &[(0, DAY), (4 * DAY, WEEK)]);
    assert_eq!(beside_a_steady_node(down), (4 * DAY, vec![(3 * DAY, true)]));
    let crashed = node("n", &[(0, DAY), (DAY + 300, WEEK)]);
    assert_eq!(beside_a_steady_node(crashed), (WEEK - 300, vec![(300, false)]));
    for late_or_early in [(3 * DAY, WEEK), (0, 4 * DAY)] {
        assert_eq!(
            beside_a_steady_node(node("n", &[late_or_early])),
            (4 * DAY + BRIEF, vec![(3 * DAY - BRIEF, true)])
        );
    }
    assert_eq!(beside_a_steady_node(node("n", &[])), (0, vec![(WEEK, true)]));
}

#[test]
fn an_outage_weighs_by_the_length_of_the_record_and_by_its_age() {
    let short = vec![node("a", &[(0, 600)]), node("b", &[(0, 100), (400, 600)])];
    assert_eq!(judge(short), (300, vec![(300, true)]));
    let old = vec![
        node("a", &[(0, 2 * WEEK)]),
        node("b", &[(0, DAY), (2 * DAY, 2 * WEEK)]),
    ];
    assert_eq!(judge(old), (13 * DAY, vec![(DAY, false)]));
}

#[test]
fn a_rolling_restart_costs_only_its_seconds() {
    let restarted = |index: u64| {
        let stop = DAY + 20 * index;
        node(
            &index.to_string(),
            &[(index % 3, stop), (stop + 5, WEEK - index % 10)],
        )
    };
    assert_eq!(judge((0..500).map(restarted).collect()), (WEEK - 500 * 5, vec![]));
}

#[test]
fn a_node_that_joined_later_shortens_nothing() {
    let joined = created(node("n", &[(3 * DAY + 90, WEEK)]), START + 3 * DAY);
    assert_eq!(beside_a_steady_node(joined), (WEEK, vec![]));

    let mut unlabelled = node("old", &[(0, WEEK)]);
    (unlabelled.recorded.iter_mut().flatten()).for_each(|(_, coverage)| coverage.ongoing = false);
    let merged = Record::merge(vec![unlabelled, created(node("n", &[]), START + 8 * DAY)]).unwrap();
    assert_eq!(merged.covered_seconds("shop"), WEEK);
    assert_eq!(merged.nodes[1].not_recording, None);
}

#[test]
fn records_that_were_saved_at_different_times_add_up() {
    let whole = |records| Record {
        partial: false,
        ..Record::merge(records).unwrap()
    };
    let earlier = whole(vec![node("a", &[(0, DAY)]), node("removed", &[(0, DAY)])]);
    let later = whole(vec![node("a", &[(DAY, WEEK)])]);
    assert_eq!(judge(vec![earlier, later]), (WEEK, vec![]));
}
