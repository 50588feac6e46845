use std::time::Duration;

use fairlead_model::lease::Owner;

use super::*;

const GRACE: Duration = Duration::from_secs(120);

fn small() -> Pool {
    ready(fixed([overlay("a", ip(1)..=ip(3))]), false)
}

#[test]
fn nothing_is_handed_out_before_all_three_records_are_known() {
    let mut pool = Pool::new(Allocations::default(), BTreeMap::new(), false);
    let waiting_for = |pool: &mut Pool| take(pool, "c1", "web").unwrap_err().to_string();
    assert!(waiting_for(&mut pool).ends_with("this node's pods"));
    pool.set_pods(&[pod("db", &[ip(1)])]);
    assert!(waiting_for(&mut pool).contains("scan"));
    FakeRecord::default().scan(&mut pool, [(ip(2), [7].into())].into(), &[7], Instant::now());
    assert!(waiting_for(&mut pool).contains("addresses for pods"));
    pool.set_pool_config(fixed([overlay("a", ip(1)..=ip(3))]));
    assert_eq!(take(&mut pool, "c1", "web"), Ok(ip(3)));
    assert_eq!(pool.stats().unowned, 2);
}

#[test]
fn a_released_address_is_reused_last_even_if_its_owner_was_unknown() {
    let mut pool = ready(fixed([overlay("a", ip(1)..=ip(4))]), false);
    pool.set_pods(&[pod("db", &[ip(1)])]);
    assert_eq!(take(&mut pool, "c1", "web"), Ok(ip(2)));
    pool.release(&sandbox("c1"));
    pool.set_pods([]);
    assert_eq!(
        ["c2", "c3", "c4", "c5"].map(|id| take(&mut pool, id, id).unwrap()),
        [3, 4, 2, 1].map(ip)
    );
}

#[test]
fn a_pods_next_sandbox_can_start_in_a_full_pool_while_its_status_is_behind() {
    let mut pool = ready(fixed([overlay("a", ip(1)..=ip(1))]), false);
    take(&mut pool, "c1", "web").unwrap();
    pool.set_pods(&[pod("web", &[ip(1)])]);
    pool.release(&sandbox("c1"));
    assert_eq!(take(&mut pool, "c2", "web"), Ok(ip(1)));
}

#[test]
fn a_pod_gets_both_families_or_neither_and_a_huge_block_is_never_listed() {
    let first = "2001:db8::2".parse().unwrap();
    let last = "2001:db8::ffff:ffff:ffff:ffff".parse().unwrap();
    let containers = [
        overlay("a", ip(1)..=ip(1)),
        overlay("b", ip(9)..=ip(9)),
        overlay("c", first..=last),
    ];
    let mut pool = ready(fixed(containers), false);
    let leases = pool.request(&ip_request("c1", "web")).unwrap();
    assert_eq!(
        leases.iter().map(|lease| lease.address).collect::<Vec<_>>(),
        [ip(1), first]
    );
    take(&mut pool, "c2", "db").unwrap();
    assert!(
        take(&mut pool, "c3", "api")
            .unwrap_err()
            .to_string()
            .contains("all 2 IPv4 addresses")
    );
    assert_eq!((pool.stats().assigned, pool.address_statuses().len()), (4, 1026));
}

#[test]
fn an_address_waits_for_the_version_in_which_it_appeared() {
    let mut pool = ready(dynamic(1, [1]), true);
    assert_eq!(
        take(&mut pool, "c1", "web").unwrap_err().reason(),
        "not-programmed"
    );
    pool.set_pool_config(dynamic(2, [1, 2]));
    pool.set_host_versions(&[("nc".into(), 1)].into());
    pool.set_host_versions(&[("nc".into(), 0)].into());
    assert_eq!(take(&mut pool, "c1", "web"), Ok(ip(1)));
    assert!(
        take(&mut pool, "c2", "db")
            .unwrap_err()
            .to_string()
            .contains("version 2 of the network container NC")
    );
    pool.set_host_versions(&[("nc".into(), 2)].into());
    assert_eq!(
        (take(&mut pool, "c2", "db"), pool.has_pending_programming()),
        (Ok(ip(2)), false)
    );
    assert_eq!(
        take(&mut pool, "c3", "api").unwrap_err().reason(),
        "waiting-for-azure"
    );
}

#[test]
fn an_address_with_two_owners_is_free_once_both_are_gone() {
    let mut pool = ready(fixed([overlay("a", ip(1)..=ip(1))]), false);
    for id in ["c1", "c2"] {
        assert_eq!(
            pool.adopt(vec![Owner {
                sandbox: sandbox(id),
                pod: None,
                addresses: [ip(1)].into()
            }]),
            1
        );
    }
    assert_eq!(
        (
            take(&mut pool, "c1", "web").unwrap_err().reason(),
            pool.stats().conflicting
        ),
        ("address-unavailable", 1)
    );
    pool.release(&sandbox("c1"));
    assert_eq!(take(&mut pool, "c3", "db").unwrap_err().reason(), "pool-full");
    pool.release(&sandbox("c2"));
    assert_eq!(take(&mut pool, "c3", "db"), Ok(ip(1)));
}

#[test]
fn a_short_name_that_collides_shares_no_address() {
    let mut pool = small();
    let old = Sandbox {
        container: String::new(),
        interface: "3f813b02-eth0".into(),
    };
    pool.adopt(vec![Owner {
        sandbox: old,
        pod: Some(ObjectName::new("shop", "db")),
        addresses: [ip(1)].into(),
    }]);
    assert_eq!(take(&mut pool, "3f813b02bb", "web"), Ok(ip(2)));
    assert_eq!(take(&mut pool, "3f813b02aa", "db"), Ok(ip(1)));
    assert_eq!(pool.release(&sandbox("3f813b02bb"))[0].addresses, [ip(2)].into());
    assert_eq!(pool.stats().assigned, 1);
}

#[test]
fn a_named_address_is_given_only_if_it_is_free() {
    let mut pool = small();
    take(&mut pool, "c1", "web").unwrap();
    let mut ask = |desired: &[u8]| {
        let desired = desired.iter().copied().map(ip).collect();
        pool.request(&IpRequest {
            desired,
            ..ip_request("c2", "db")
        })
        .map(|leases| leases[0].address)
        .map_err(|error| error.to_string())
    };
    assert_eq!(ask(&[1]).unwrap_err(), "the address 198.18.0.1 is in use");
    assert!(ask(&[9]).unwrap_err().contains("not in this node's pool"));
    assert!(ask(&[2, 3]).unwrap_err().contains("second of its family"));
    assert_eq!(ask(&[3]), Ok(ip(3)));
}

#[test]
fn a_vanished_link_is_proof_and_a_vanished_address_is_not() {
    let mut record = FakeRecord::default();
    let mut pool = small();
    let now = Instant::now();
    take(&mut pool, "c1", "web").unwrap();
    record.scan(&mut pool, [(ip(1), [7].into())].into(), &[7], now);
    for later in [now, now + GRACE] {
        assert_eq!(record.scan(&mut pool, IpsInUse::new(), &[7], later), []);
    }
    assert_eq!(pool.reclaim_abandoned(&[], GRACE, now + GRACE), []);
    assert_eq!(record.scan(&mut pool, IpsInUse::new(), &[], now + GRACE), []);
    assert_eq!(record.scan(&mut pool, IpsInUse::new(), &[], now + GRACE).len(), 1);
}

#[test]
fn a_sandbox_never_seen_is_reclaimed_after_the_grace_period_unless_it_belongs_to_a_pod() {
    let mut pool = small();
    let now = Instant::now();
    for id in ["c1", "c2", "c3"] {
        take(&mut pool, id, "web").unwrap();
    }
    let pods = [pod("web", &[ip(1)])];
    pool.set_pods(&pods);
    FakeRecord::default().scan(&mut pool, IpsInUse::new(), &[], now);
    assert!(
        take(&mut pool, "c4", "db")
            .unwrap_err()
            .to_string()
            .contains("are in use; 1 look leaked")
    );
    assert!(!pool.has_abandoned(GRACE, now + GRACE / 2));
    let mut reclaim = |pods: &[Pod]| -> Vec<_> {
        pool.reclaim_abandoned(pods, GRACE, now + GRACE)
            .into_iter()
            .map(|owner| owner.sandbox.container)
            .collect()
    };
    assert_eq!(reclaim(&pods), ["c2"]);
    assert_eq!(reclaim(&[]), ["c1", "c3"]);
}

#[test]
fn an_import_restores_no_reclaimed_owner_and_never_counts_as_a_pods_newest_sandbox() {
    let mut pool = small();
    let now = Instant::now();
    let owner = |id, host| Owner {
        sandbox: sandbox(id),
        pod: ip_request(id, "web").pod,
        addresses: [ip(host)].into(),
    };
    let pods = [pod("web", &[])];
    take(&mut pool, "starting", "web").unwrap();
    assert_eq!(pool.adopt(vec![owner("dead", 2)]), 1);
    FakeRecord::default().scan(&mut pool, IpsInUse::new(), &[], now);
    assert_eq!(
        pool.reclaim_abandoned(&pods, GRACE, now + GRACE),
        [owner("dead", 2)]
    );
    assert_eq!(
        (pool.adopt(vec![owner("dead", 2)]), pool.stats().assigned),
        (0, 1)
    );
    pool.adopt(Vec::new());
    assert_eq!(pool.allocations().reclaimed, []);
}

#[test]
fn a_pod_cannot_empty_the_pool_by_giving_itself_addresses() {
    let mut pool = small();
    take(&mut pool, "c1", "web").unwrap();
    let ips_in_use = [(1, 7), (2, 7), (3, 8)].map(|(host, link)| (ip(host), [link].into()));
    FakeRecord::default().scan(&mut pool, ips_in_use.into(), &[7, 8], Instant::now());
    assert_eq!(take(&mut pool, "c2", "db"), Ok(ip(2)));
    assert!(
        take(&mut pool, "c3", "api")
            .unwrap_err()
            .to_string()
            .contains("1 have no known owner")
    );
}
