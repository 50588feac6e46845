use std::net::IpAddr;

use super::Verdict::{Blocking, Bypassed, Unknown};
use super::*;

/// A second, the pods by name with the last byte of their address, and the links with that of theirs.
type Step<'a> = (u64, &'a [(&'a str, Option<u8>)], &'a [(u32, u8)]);

fn address(number: u8) -> IpAddr {
    [198, 18, 0, number].into()
}

/// The conflist is written at the first step. Returns the verdict after each of the others.
fn verdicts(steps: &[Step<'_>]) -> Vec<Verdict> {
    let start = Instant::now();
    let mut steps = steps.iter().map(|(second, pods, links)| {
        let pod = |(name, number): &(&str, Option<u8>)| Pod {
            addresses: number.map(address).into_iter().collect(),
            ..Pod::planned(Uid::new(name), ObjectName::new("shop", name), Default::default())
        };
        let scan = links
            .iter()
            .map(|(link, number)| (address(*number), [*link].into()));
        let pods: Vec<_> = pods.iter().map(pod).collect();
        (
            start + Duration::from_secs(*second),
            pods,
            LinksByAddress::from_iter(scan),
        )
    });
    let (_, pods, scan) = steps.next().unwrap();
    let mut verification = Verification::new(&pods, &scan);
    let step = |(now, pods, scan): (_, Vec<_>, _)| {
        verification.step(&pods, || Some(scan), now);
        verification.verdict.clone()
    };
    steps.map(step).collect()
}

#[test]
fn a_sandbox_that_hangs_removes_our_conflist_even_once_its_pod_starts_in_another() {
    let found = verdicts(&[
        (0, &[], &[]),
        (1, &[("web", None)], &[(7, 1)]),
        (15, &[("web", None)], &[]),
        (16, &[("web", None)], &[(8, 2)]),
        (30, &[("web", Some(2))], &[(9, 2)]),
    ]);
    assert_eq!(found, [Unknown, Unknown, Blocking, Blocking]);
}

#[test]
fn neither_a_pod_that_waits_for_a_volume_nor_a_foreign_container_alone_removes_it() {
    let found = verdicts(&[
        (0, &[("old", Some(1))], &[(5, 1), (6, 200)]),
        (1, &[("old", Some(1)), ("web", None)], &[(5, 1), (6, 200)]),
        (900, &[("old", Some(1)), ("web", None)], &[(5, 1), (6, 200)]),
        (901, &[("old", Some(1))], &[(5, 1), (7, 201)]),
        (1800, &[("old", Some(1))], &[(5, 1), (7, 201)]),
    ]);
    assert_eq!(found, [const { Unknown }; 4]);
}

#[test]
fn a_pod_that_got_ahead_of_the_conflist_has_longer_and_clears_it_by_starting() {
    let found = verdicts(&[
        (0, &[("web", None)], &[]),
        (1, &[("web", None)], &[(7, 1)]),
        (120, &[("web", None)], &[(7, 1)]),
        (121, &[("web", None)], &[(7, 1)]),
        (300, &[("web", Some(1))], &[(7, 1)]),
    ]);
    assert_eq!(found, [Unknown, Unknown, Blocking, Unknown]);
}

#[test]
fn only_a_new_pod_on_a_new_link_has_bypassed_the_plugin() {
    let found = verdicts(&[
        (0, &[], &[(5, 1)]),
        (1, &[("seen-late", Some(1))], &[(5, 1)]),
        (2, &[("web", Some(2))], &[(6, 2)]),
    ]);
    assert_eq!(found, [Unknown, Bypassed(ObjectName::new("shop", "web"))]);
}

#[test]
fn our_conflist_returns_if_the_link_outlasts_its_removal() {
    // One pod waits for a volume, and the link is a foreign container's.
    let waiting = &[("web", None)];
    let found = verdicts(&[
        (0, &[], &[]),
        (1, waiting, &[(7, 200)]),
        (16, waiting, &[(7, 200)]),
        (75, waiting, &[(7, 200)]),
        (76, waiting, &[(7, 200)]),
        (900, waiting, &[(7, 200)]),
    ]);
    assert_eq!(found, [Unknown, Blocking, Blocking, Unknown, Unknown]);
}

#[test]
fn our_conflist_stays_away_only_if_a_waiting_pod_starts_and_the_link_goes() {
    let cases: [(Step<'_>, _); 6] = [
        ((30, &[("web", Some(2))], &[(9, 2)]), [Blocking, Blocking]),
        ((30, &[("web", Some(2))], &[(7, 1), (9, 2)]), [Blocking, Unknown]),
        (
            (30, &[("web", None), ("later", Some(2))], &[(9, 2)]),
            [Blocking, Unknown],
        ),
        ((615, &[("web", None)], &[]), [Blocking, Unknown]),
        // Its owner has deleted the pod.
        ((30, &[], &[]), [Unknown, Unknown]),
        ((30, &[], &[(7, 1)]), [Unknown, Unknown]),
    ];
    for (then @ (_, pods, links), expected) in cases {
        let found = verdicts(&[
            (0, &[], &[]),
            (1, &[("web", None)], &[(7, 1)]),
            (16, &[("web", None)], &[(7, 1)]),
            then,
            (616, pods, links),
        ]);
        assert_eq!(found[..2], [Unknown, Blocking]);
        assert_eq!(found[2..], expected, "{then:?}");
    }
}
