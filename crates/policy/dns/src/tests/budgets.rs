//! What is evicted or left unread, and whose it is.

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

#[test]
fn a_flood_of_large_answers_passes_unread_for_that_pod_alone_and_only_while_it_lasts() {
    // The first flood costs writes, and the second only parsing.
    for (name, read) in [(API, 5), ("other.test", 41)] {
        let mut cache = cache(&[API]);
        let large = udp(POD, &message_with_addresses(name, 5, 0..4000));
        for _ in 0..50 {
            cache.observe(&large, at(0));
        }
        let stats = cache.stats();
        assert_eq!((stats.answers, stats.throttled), (read, 50 - read));
        let mut learns = |pod, now| {
            !cache
                .observe(&answer(pod, API, 5, "203.0.113.1"), now)
                .add
                .is_empty()
        };
        assert!(learns(OTHER_POD, at(0)));
        assert!(!learns(POD, at(0)));
        assert!(learns(POD, at(1)));
    }
}

#[test]
fn five_thousand_new_addresses_a_second_are_all_learned() {
    let mut cache = limited(100, 100);
    for n in 0..15_000 {
        let now = at(0) + Duration::from_micros(200 * n as u64);
        assert_eq!(cache.observe(&answer(POD, API, 5, &nth(n)), now).add.len(), 1);
    }
}
