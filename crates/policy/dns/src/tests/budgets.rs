//! What is evicted, and from whom.

use super::*;

fn limited(max_per_pod: usize, max_per_node: usize) -> Cache {
    let config = Config {
        max_per_pod,
        max_per_node,
        ..Config::default()
    };
    cache_with(config, &[API])
}

#[test]
fn a_pod_over_its_budget_loses_its_own_earliest_deadline() {
    let mut cache = limited(2, 100);
    cache.observe(&answer(OTHER_POD, API, 1, &nth(0)), at(0));
    cache.observe(&answer(POD, API, 300, &nth(1)), at(0));
    cache.observe(&answer(POD, API, 200, &nth(2)), at(0));
    // The new address has the earliest deadline of the three, but the pod is about to use it.
    let changes = cache.observe(&answer(POD, API, 5, &nth(3)), at(0));
    assert_eq!(changes.delete, [element(POD, API, &nth(2))]);
    assert_eq!(changes.add, [element(POD, API, &nth(3))]);
    assert_eq!(cache.observe(&answer(POD, API, 5, &nth(3)), at(1)).delete, []);
    assert_eq!((cache.stats().addresses, cache.stats().evicted), (3, 1));
}

#[test]
fn an_answer_larger_than_the_budget_is_cut_and_counted() {
    let mut cache = limited(10, 100);
    let changes = cache.observe(&udp(POD, &message_with_addresses(API, 5, 0..25)), at(0));
    assert_eq!((changes.add.len(), changes.delete.len()), (10, 0));
    assert_eq!(cache.stats().evicted, 15);
}

#[test]
fn on_a_full_node_the_pod_with_the_most_pays() {
    let mut cache = limited(10, 10);
    cache.observe(&answer(OTHER_POD, API, 1, &nth(0)), at(0));
    for n in 0..50 {
        let changes = cache.observe(&answer(POD, API, 300, &nth(n)), at(n as u64));
        assert!(changes.delete.iter().all(|element| element.pod == address(POD)));
    }
    let changes = cache.observe(&answer(OTHER_POD, API, 1, &nth(1)), at(50));
    assert_eq!(changes.delete, [element(POD, API, &nth(41))]);
    assert_eq!(cache.stats().addresses, 10);
}
