use std::time::Duration;

use fairlead_model::pool_config::Spec;

use super::*;
use crate::{Limits, Scaler};

fn pods(count: usize) -> Vec<Pod> {
    (0..count)
        .map(|index| pod(&format!("web-{index}"), &[]))
        .collect()
}

/// The plan once any surplus has lasted.
fn settle(scaler: &mut Scaler, pool: &mut Pool, is_exhausted: bool) -> Spec {
    let now = Instant::now();
    scaler.plan(pool, is_exhausted, now);
    scaler
        .plan(pool, is_exhausted, scaler.deadline().unwrap_or(now))
        .unwrap()
}

#[test]
fn the_target_is_whole_batches_with_a_buffer_whatever_the_settings() {
    let limits = Limits::of(&dynamic(0, []).scaling.unwrap(), false);
    assert_eq!(
        [0, 8, 9, 24, 25, 40, 249].map(|demand| limits.target(demand)),
        [16, 16, 32, 32, 48, 48, 250]
    );
    assert_eq!(Limits::of(&Scaling::default(), false).target(5), 6);
    for value in [i64::MIN, -1, i64::MAX] {
        let wild = Scaling {
            batch_size: value,
            request_percent: value,
            release_percent: value,
            max_count: value,
            ..Scaling::default()
        };
        assert!((6..=250).contains(&Limits::of(&wild, false).target(5)));
    }
}

#[test]
fn nothing_is_planned_before_demand_is_known() {
    let mut pool = Pool::new(Allocations::default(), BTreeMap::new(), false);
    pool.set_pool_config(dynamic(0, 1..=48));
    assert_eq!(Scaler::default().plan(&mut pool, false, Instant::now()), None);
}

#[test]
fn one_pod_at_a_boundary_moves_no_batch() {
    let mut pool = ready(dynamic(0, []), false);
    let mut scaler = Scaler::default();
    let requests = [8, 9, 8, 9, 7, 8].map(|count| {
        pool.set_pods(&pods(count));
        settle(&mut scaler, &mut pool, false).requested
    });
    assert_eq!(requests, [16, 32, 32, 32, 16, 16]);
}

#[test]
fn a_brief_surplus_gives_nothing_back() {
    let mut pool = ready(dynamic(0, 1..=48), false);
    let mut scaler = Scaler::default();
    let now = Instant::now();
    for (seconds, count) in [(0, 40), (1, 0), (4, 0), (5, 40), (7, 0), (9, 0)] {
        pool.set_pods(&pods(count));
        let spec = scaler
            .plan(&mut pool, false, now + Duration::from_secs(seconds))
            .unwrap();
        assert_eq!(
            spec,
            Spec {
                requested: 48,
                ..Spec::default()
            }
        );
    }
}

#[test]
fn leaked_addresses_count_as_demand() {
    let mut pool = ready(dynamic(0, 1..=16), false);
    for index in 0..16 {
        take(&mut pool, &format!("c{index}"), "web-0").unwrap();
    }
    pool.set_pods(&pods(1));
    assert_eq!(settle(&mut Scaler::default(), &mut pool, false).requested, 32);
}

#[test]
fn addresses_stay_pending_release_until_azure_takes_them() {
    let mut pool = ready(dynamic(1, 1..=30), true);
    let mut scaler = Scaler::default();
    pool.set_host_versions(&[("nc".into(), 1)].into());
    pool.set_pool_config(dynamic(2, 1..=32));
    take(&mut pool, "c1", "web-0").unwrap();
    let first = settle(&mut scaler, &mut pool, false);
    assert_eq!((first.requested, first.not_in_use.len()), (16, 16));
    assert_eq!(
        ["1", "31", "32"].map(|name| first.not_in_use.contains(name)),
        [false, true, true]
    );
    assert_eq!(settle(&mut scaler, &mut pool, false), first);

    pool.set_pods(&pods(20));
    assert_eq!(
        settle(&mut scaler, &mut pool, false),
        Spec {
            requested: 32,
            ..first.clone()
        }
    );
    pool.set_pool_config(dynamic(
        3,
        (1..=32).filter(|host: &u8| !first.not_in_use.contains(&host.to_string())),
    ));
    assert_eq!(
        settle(&mut scaler, &mut pool, false),
        Spec {
            requested: 32,
            ..Spec::default()
        }
    );
}

#[test]
fn what_the_spec_lists_is_not_handed_out_and_what_is_in_use_is_not_listed() {
    let mut config = dynamic(0, 1..=3);
    config.scaling.as_mut().unwrap().spec.not_in_use = ["1".into(), "2".into()].into();
    let mut pool = ready(config, false);
    pool.set_pods(&[pod("db", &[ip(2)])]);
    assert_eq!(take(&mut pool, "c1", "web"), Ok(ip(3)));
    assert_eq!(
        settle(&mut Scaler::default(), &mut pool, false).not_in_use,
        ["1".into()].into()
    );
}

#[test]
fn an_exhausted_subnet_leaves_one_address_spare() {
    let mut pool = ready(dynamic(0, 1..=16), false);
    let mut scaler = Scaler::default();
    pool.set_pods(&pods(3));
    assert_eq!(settle(&mut scaler, &mut pool, false).requested, 16);
    let scarce = settle(&mut scaler, &mut pool, true);
    assert_eq!((scarce.requested, scarce.not_in_use.len()), (4, 12));
    assert_eq!(settle(&mut scaler, &mut pool, false).requested, 16);
}
