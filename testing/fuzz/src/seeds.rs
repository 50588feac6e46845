//! One input for each mode of the target, so that the search starts from valid answers.

use std::net::{Ipv4Addr, Ipv6Addr};

use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, Question, ResourceRecord, TYPE};

use crate::target::{FIN, SYN, udp};

pub fn all() -> [Vec<u8>; 4] {
    let message = message();
    let framed = [&[0, message.len() as u8], &message[..]].concat();
    let segment = [0, 0, SYN | FIN, 0, 0, 0, 0, 0, framed.len() as u8];
    let out_of_order = [0xff, 0xff, 0xff, 0xf0, 2, 0, 40, 90, 0, 10, 50];
    [
        [&[0], &udp(&message)[..]].concat(),
        [&[1], &message[..]].concat(),
        [&[2], &segment[..], &framed].concat(),
        [&[3], &out_of_order[..], &framed, &framed].concat(),
    ]
}

fn message() -> Vec<u8> {
    let [question, target] = ["api.example.com", "edge.cdn.test"].map(Name::new_unchecked);
    let record = |name: &Name<'static>, data| ResourceRecord::new(name.clone(), CLASS::IN, 30, data);
    let mut packet = Packet::new_reply(1);
    packet.answers = vec![
        record(&question, RData::CNAME(CNAME(target.clone()))),
        record(&target, RData::A(Ipv4Addr::new(203, 0, 113, 1).into())),
        record(
            &target,
            RData::AAAA(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1).into()),
        ),
    ];
    packet.questions = vec![Question::new(question, TYPE::A.into(), CLASS::IN.into(), false)];
    packet.build_bytes_vec_compressed().expect("a valid message")
}

#[cfg(test)]
mod tests {
    use fairlead_testkit::arbitrary::seeded;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::all;
    use crate::target::run;

    #[test]
    fn every_seed_reaches_the_cache() {
        assert_eq!(all().map(|seed| run(&seed)), [4; 4]);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn the_checks_of_the_target_hold_for_damaged_seeds(
            mut input in select(all().to_vec()),
            damage in prop::collection::vec(any::<(Index, u8)>(), 1..4),
        ) {
            for (index, byte) in damage {
                *index.get_mut(&mut input) = byte;
            }
            run(&input);
        }
    }
}
