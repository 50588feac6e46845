//! When an address goes, and what survives a restart.

use std::time::SystemTime;

use super::*;
use crate::answer::MAX_TTL;
use crate::{Changes, Saved};

const ADDRESS: &str = "203.0.113.1";
const VERSION_1: &str = r#"{"savedAt":1000,"pods":{"a":{"addresses":["192.0.2.10"],"patterns":{"*.idle.test":[],"api.example.com":[{"address":"203.0.113.1","secondsLeft":150,"name":"api.example.com"}]}}}}"#;

fn wall_clock(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

fn restored_at(seconds: u64) -> Cache {
    let saved: Saved = serde_json::from_str(VERSION_1).unwrap();
    Cache::restore(Config::default(), saved, at(0), wall_clock(seconds))
}

#[test]
fn an_address_lives_for_its_ttl_and_the_grace_period() {
    for (ttl, life) in [
        (0, 60),
        (300, 360),
        (1 << 31, 60),
        (1 << 30, MAX_TTL.as_secs() + 60),
    ] {
        let mut cache = cache(&[API]);
        cache.observe(&answer(POD, API, ttl, ADDRESS), at(0));
        assert_eq!(cache.next_deadline(), Some(at(life)));
        assert_eq!(cache.expire(at(life - 1)), []);
        assert_eq!(cache.expire(at(life)), [element(POD, API, ADDRESS)]);
        assert_eq!(cache.next_deadline(), None);
    }
}

#[test]
fn an_alias_lives_no_longer_than_its_cname() {
    let mut cache = cache(&[API, "cdn.test"]);
    let records = [(API, 10, "cdn.test"), ("cdn.test", 100, ADDRESS)];
    cache.observe(&udp(POD, &message(API, &records)), at(0));
    assert_eq!(cache.expire(at(70)), [element(POD, API, ADDRESS)]);
    assert_eq!(cache.next_deadline(), Some(at(160)));
}

#[test]
fn a_new_pattern_inherits_the_addresses_whose_names_it_matches() {
    let mut cache = cache(&[API]);
    cache.observe(&answer(POD, API, 5, ADDRESS), at(0));
    let changes = cache.set_pods(pods([("a", pod(&[POD], &["*.example.com", "*.other.test"]))]));
    assert_eq!(changes.delete, [element(POD, API, ADDRESS)]);
    assert_eq!(changes.add, [element(POD, "*.example.com", ADDRESS)]);
    assert_eq!(cache.next_deadline(), Some(at(65)));
}

#[test]
fn a_pod_inherits_nothing_with_a_reused_address() {
    let mut cache = cache(&[API]);
    cache.observe(&answer(POD, API, 5, ADDRESS), at(0));
    let expected = Changes {
        delete: vec![element(POD, API, ADDRESS)],
        add: vec![],
    };
    assert_eq!(cache.set_pods(pods([("new", pod(&[POD], &[API]))])), expected);
    assert_eq!(cache.name_of(address(POD), address(ADDRESS)), None);
}

#[test]
fn the_saved_form_is_stable() {
    let mut cache = Cache::new(Config::default());
    cache.set_pods(pods([("a", pod(&[POD], &[API, "*.idle.test"]))]));
    cache.observe(&answer(POD, API, 100, ADDRESS), at(0));
    let saved = cache.save(at(10), wall_clock(1000));
    assert_eq!(serde_json::to_string(&saved).unwrap(), VERSION_1);
}

#[test]
fn time_passes_while_the_agent_is_down_but_never_backwards() {
    assert_eq!(restored_at(1100).next_deadline(), Some(at(50)));
    assert_eq!(restored_at(0).next_deadline(), Some(at(150)));
    assert_eq!(restored_at(2000).expire(at(0)), [element(POD, API, ADDRESS)]);
}

#[test]
fn what_the_dataplane_still_holds_gets_a_grace_period_if_a_rule_wants_it() {
    let mut cache = restored_at(2000);
    let wanted = [element(POD, API, ADDRESS), element(POD, API, "203.0.113.2")];
    let unwanted = [
        element(POD, "gone.test", ADDRESS),
        element(OTHER_POD, API, ADDRESS),
    ];
    assert_eq!(
        cache.adopt([wanted.clone(), unwanted.clone()].concat(), at(0)),
        unwanted
    );
    assert_eq!(cache.name_of(address(POD), address(ADDRESS)), Some(API));
    assert_eq!(cache.expire(at(59)), []);
    assert_eq!(cache.expire(at(60)), wanted);

    let mut cache = restored_at(1000);
    cache.adopt([element(POD, API, ADDRESS)], at(0));
    assert_eq!(cache.next_deadline(), Some(at(150)));
}
