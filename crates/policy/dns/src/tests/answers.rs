//! What one message teaches.

use simple_dns::{Label, OPCODE, PacketFlag, RCODE};

use super::*;
use crate::Changes;
use crate::lookups::MAX_LOOKUPS;

fn learned_from(patterns: &[&str], message: &[u8]) -> Vec<Element> {
    cache(patterns).observe(&udp(POD, message), at(0)).add
}

#[test]
fn an_address_is_learned_for_the_pod_that_asked_in_the_family_of_the_address() {
    let both = message(API, &[(API, 5, "203.0.113.1"), (API, 5, "2001:db8:1::1")]);
    let expected = [
        element(POD, API, "203.0.113.1"),
        element(POD_V6, API, "2001:db8:1::1"),
    ];
    for asker in [POD, POD_V6] {
        assert_eq!(cache(&[API]).observe(&udp(asker, &both), at(0)).add, expected);
    }
    let mut cache = cache(&[API]);
    assert_eq!(
        cache.observe(&udp("192.0.2.99", &both), at(0)),
        Changes::default()
    );
    let ipv4_only = cache.observe(&udp(OTHER_POD, &both), at(0));
    assert_eq!(ipv4_only.add, [element(OTHER_POD, API, "203.0.113.1")]);
    assert_eq!(cache.stats().addresses, 1);
}

#[test]
fn an_ipv4_mapped_address_is_learned_as_ipv4() {
    let mapped = message(API, &[(API, 5, "::ffff:203.0.113.1")]);
    assert_eq!(learned_from(&[API], &mapped), [element(POD, API, "203.0.113.1")]);
}

#[test]
fn every_name_in_the_chain_is_credited_and_no_other() {
    let records = [
        ("EDGE.cdn.test", 5, "203.0.113.1"),
        ("unrelated.test", 5, "203.0.113.2"),
        ("Api.Example.Com", 5, "edge.CDN.test"),
        ("alias.test", 5, "edge.cdn.test"),
        ("api.example.com.svc.test", 5, API),
    ];
    let patterns = [API, "*.cdn.test", "*.svc.test", "unrelated.test", "alias.test"];
    let mut expected = [API, "*.cdn.test", "*.svc.test"].map(|pattern| element(POD, pattern, "203.0.113.1"));
    expected.sort();
    assert_eq!(
        learned_from(&patterns, &message("API.example.com.svc.test", &records)),
        expected
    );
}

#[test]
fn a_cname_loop_teaches_nothing() {
    let records = [
        (API, 5, "b.test"),
        ("b.test", 5, API),
        ("b.test", 5, "203.0.113.1"),
    ];
    assert_eq!(learned_from(&[API], &message(API, &records)), []);
}

#[test]
fn only_the_answer_section_of_a_successful_response_counts() {
    let learned_after = |edit: fn(&mut Packet)| {
        let mut packet = reply(API, &[(API, 5, "203.0.113.1")]);
        edit(&mut packet);
        learned_from(&[API], &packet.build_bytes_vec().unwrap()).len()
    };
    assert_eq!(learned_after(|_| ()), 1);
    assert_eq!(
        learned_after(|packet| packet.set_flags(PacketFlag::TRUNCATION)),
        1
    );
    assert_eq!(
        learned_after(|packet| packet.remove_flags(PacketFlag::RESPONSE)),
        0
    );
    assert_eq!(learned_after(|packet| *packet.rcode_mut() = RCODE::NameError), 0);
    assert_eq!(learned_after(|packet| *packet.opcode_mut() = OPCODE::Update), 0);
    assert_eq!(learned_after(|packet| packet.questions.clear()), 0);
    assert_eq!(learned_after(|packet| packet.answers[0].class = CLASS::CH), 0);
    assert_eq!(
        learned_after(|packet| packet.additional_records = packet.answers.split_off(0)),
        0
    );
}

#[test]
fn a_damaged_additional_section_does_not_lose_the_answer() {
    let mut damaged = message(API, &[(API, 5, "203.0.113.1")]);
    damaged[11] = 1;
    damaged.extend([0xff; 5]);
    assert_eq!(learned_from(&[API], &damaged).len(), 1);
}

#[test]
fn a_message_that_is_cut_short_is_counted() {
    let whole = message(API, &[(API, 5, "203.0.113.1")]);
    let mut cache = cache(&[API]);
    for length in 0..whole.len() {
        assert_eq!(
            cache.observe(&udp(POD, &whole[..length]), at(0)),
            Changes::default()
        );
    }
    assert_eq!(cache.stats().malformed, whole.len() as u64);
}

#[test]
fn the_largest_datagram_is_read() {
    let largest = message_with_addresses(API, 5, 0..4092);
    assert!(largest.len() > 65_500);
    assert_eq!(learned_from(&[API], &largest).len(), 4092);
}

#[test]
fn a_long_run_of_compression_pointers_is_refused() {
    let pointer = |offset: usize| (0xc000 | offset as u16).to_be_bytes();
    for (pointers, is_read) in [(3, true), (8000, false)] {
        // A NULL record holds the run, which leads from the A record's owner to the question's name.
        let mut crafted = message(API, &[]);
        crafted[7] = 2;
        let mut target = 12;
        crafted.extend(pointer(target));
        crafted.extend([0, 10, 0, 1, 0, 0, 0, 5]);
        crafted.extend(u16::to_be_bytes(pointers * 2));
        for _ in 0..=pointers {
            crafted.extend(pointer(target));
            target = crafted.len() - 2;
        }
        crafted.extend([0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 203, 0, 113, 1]);
        let mut cache = cache(&[API]);
        let learned = cache.observe(&udp(POD, &crafted), at(0)).add;
        assert_eq!(learned.len(), usize::from(is_read));
        assert_eq!(cache.stats().malformed, u64::from(!is_read));
    }
}

#[test]
fn a_dot_within_a_label_does_not_end_it() {
    let name = Name::new_with_labels(&[&b"a\n.example"[..], b"com"].map(Label::new_unchecked));
    let mut packet = reply(API, &[(API, 5, "203.0.113.1")]);
    packet.questions[0].qname = name.clone();
    packet.answers[0].name = name;
    let mut cache = cache(&["*.example.com"]);
    assert_eq!(
        cache
            .observe(&udp(POD, &packet.build_bytes_vec().unwrap()), at(0))
            .add,
        []
    );
    let logged = cache.name_of(address(POD), address("203.0.113.1"));
    assert_eq!(logged, Some(r"a\010\046example.com"));
}

#[test]
fn the_last_name_asked_is_known_to_that_pod_alone() {
    let mut cache = cache(&[API]);
    cache.observe(&answer(POD, "first.test", 5, "2001:db8:1::1"), at(0));
    let records = [("Second.test", 5, "cdn.test"), ("cdn.test", 5, "2001:db8:1::1")];
    cache.observe(&udp(POD, &message("Second.test", &records)), at(0));
    let name_for = |pod| cache.name_of(address(pod), address("2001:db8:1::1"));
    assert_eq!(name_for(POD_V6), Some("second.test"));
    assert_eq!(name_for(OTHER_POD), None);
}

#[test]
fn lookups_of_other_names_displace_only_each_other() {
    let mut cache = cache(&[API]);
    cache.observe(&answer(POD, API, 5, "203.0.113.1"), at(0));
    let flood = message_with_addresses("other.test", 5, 0..=MAX_LOOKUPS);
    assert_eq!(cache.observe(&udp(POD, &flood), at(0)), Changes::default());
    let name_of = |learned: &str| cache.name_of(address(POD), address(learned));
    assert_eq!(name_of(&nth(0)), None);
    assert_eq!(name_of(&nth(1)), Some("other.test"));
    assert_eq!(name_of("203.0.113.1"), Some(API));
}
