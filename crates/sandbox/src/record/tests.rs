use fairlead_model::ObjectName;

use super::*;

fn ip(host: u8) -> IpAddr {
    IpAddr::from([198, 18, 0, host])
}

fn pod(uid: &str, app: &str) -> Pod {
    Pod::planned(
        Uid::new(uid),
        ObjectName::new("shop", "web-0"),
        [("app", app)].into_iter().collect(),
    )
}

fn running(uid: &str, host: u8, created: i64) -> Pod {
    Pod {
        addresses: [ip(host)].into(),
        created,
        ..pod(uid, "a")
    }
}

fn sandbox(pod: Pod, hosts: &[u8]) -> Sandbox {
    Sandbox {
        pod: Some(Arc::new(pod)),
        addresses: hosts.iter().copied().map(ip).collect(),
        ..Sandbox::default()
    }
}

fn attach(record: &mut Record, container: &str, pod: Pod, hosts: &[u8]) -> usize {
    let attachment = Attachment {
        container: container.into(),
        interface: "eth0".into(),
    };
    record.attach(attachment, sandbox(pod, hosts))
}

fn summary(record: &Record) -> Vec<String> {
    let line = |binding: Binding| {
        let app = binding.pod.labels.get("app").unwrap();
        format!(
            "{} {} {app} {:?}",
            binding.sandbox, binding.pod.uid, binding.addresses
        )
    };
    record.bindings().into_iter().map(line).collect()
}

fn discovered_links(record: &Record) -> Vec<String> {
    let discovered = record
        .bindings()
        .into_iter()
        .filter(|binding| binding.is_discovered);
    discovered
        .map(|binding| format!("{} {:?}", binding.pod.uid, binding.links))
        .collect()
}

#[test]
fn an_address_passes_to_the_newest_sandbox_and_takes_no_other_with_it() {
    let mut record = Record::default();
    attach(&mut record, "c1", pod("u1", "a"), &[5, 6]);
    assert_eq!(attach(&mut record, "c2", pod("u2", "b"), &[5]), 0);
    assert_eq!(
        summary(&record),
        ["c1:eth0 u1 a [198.18.0.6]", "c2:eth0 u2 b [198.18.0.5]"]
    );
    assert_eq!(attach(&mut record, "c2", pod("u2", "b"), &[5, 6]), 1);
    assert_eq!(summary(&record), ["c2:eth0 u2 b [198.18.0.5, 198.18.0.6]"]);
}

#[test]
fn a_snapshot_follows_its_own_pod_and_not_another_of_the_same_name() {
    let mut record = Record::default();
    attach(&mut record, "c1", pod("u1", "a"), &[5]);
    record.refresh_pods(&[pod("u1", "b")]);
    record.refresh_pods(&[]);
    record.refresh_pods(&[pod("u2", "c")]);
    assert_eq!(summary(&record), ["c1:eth0 u1 b [198.18.0.5]"]);
}

#[test]
fn a_static_pod_follows_its_new_mirror() {
    let mirror = |uid, app| Pod {
        mirror_of: Some(Uid::new("static")),
        ..pod(uid, app)
    };
    let mut record = Record::default();
    attach(&mut record, "c1", mirror("m1", "a"), &[5]);
    record.refresh_pods(&[mirror("m2", "b")]);
    assert_eq!(summary(&record), ["c1:eth0 m2 b [198.18.0.5]"]);
}

#[test]
fn an_allocation_binds_once_it_is_reported_and_outranks_a_stale_attachment() {
    let mut record = Record::default();
    attach(&mut record, "c1", pod("old", "a"), &[5]);
    let id = lease::Sandbox {
        container: "c2".into(),
        interface: "eth0".into(),
    };
    record.allocated.insert(id.clone(), sandbox(pod("new", "b"), &[]));
    assert_eq!(summary(&record), ["c1:eth0 old a [198.18.0.5]"]);

    let owner = lease::Owner {
        sandbox: id,
        pod: None,
        addresses: [ip(5)].into(),
    };
    record.set_allocations([&owner].into_iter());
    assert_eq!(
        summary(&record),
        ["c1:eth0 old a []", "lease c2 eth0 new b [198.18.0.5]"]
    );
    record.set_allocations(std::iter::empty());
    assert_eq!(summary(&record), ["c1:eth0 old a [198.18.0.5]"]);
}

fn by_address(links: &[(u8, u32)]) -> LinksByAddress {
    let mut by_address = LinksByAddress::new();
    for (host, link) in links {
        by_address.entry(ip(*host)).or_default().insert(*link);
    }
    by_address
}

fn routed(links: &[(u8, u32)]) -> PodLinks {
    PodLinks {
        routed: by_address(links),
        ..PodLinks::default()
    }
}

fn held(links: &[(u8, u32)]) -> PodLinks {
    PodLinks {
        held: by_address(links),
        ..PodLinks::default()
    }
}

#[test]
fn a_discovered_sandbox_outlives_its_pod_and_passes_only_to_a_newer_one() {
    for scan in [routed(&[(5, 7)]), held(&[(5, 7)])] {
        let mut record = Record::default();
        let pods = [running("old", 5, 1), running("no-link", 6, 1)];
        record.discover(&pods, &scan);
        assert_eq!(
            Vec::from_iter(record.addresses_without_link(&pods).into_keys()),
            [ip(6)]
        );
        record.discover(&[running("older", 5, 0)], &scan);
        assert_eq!(summary(&record), ["discovered old old a [198.18.0.5]"]);
        assert!(record.bound_addresses().is_empty());

        record.discover(&[running("new", 5, 2), running("old", 5, 1)], &scan);
        assert_eq!(discovered_links(&record), ["new {7}"]);
    }
}

#[test]
fn discovery_takes_no_address_that_was_given_to_another_pod() {
    let mut record = Record::default();
    attach(&mut record, "c1", pod("bound", "a"), &[5]);
    record.discover(
        &[running("stale", 5, 1), running("web", 6, 1)],
        &routed(&[(5, 7), (6, 8)]),
    );
    assert_eq!(discovered_links(&record), ["web {8}"]);
}

#[test]
fn a_pod_that_gives_itself_anothers_address_does_not_become_that_pod() {
    let forged = [(6, 8), (6, 9), (9, 9)];
    for forger_created in [0, 2] {
        let mut record = Record::default();
        record.discover(
            &[running("web", 6, 1), running("forger", 9, forger_created)],
            &held(&forged),
        );
        assert_eq!(discovered_links(&record), ["forger {9}", "web {8}"]);
    }

    // Nothing tells the two links apart while the forger is unknown, unless the node has a route.
    let mut record = Record::default();
    record.discover(&[running("web", 6, 1)], &held(&forged));
    assert_eq!(discovered_links(&record), [""; 0]);
    let scan = PodLinks {
        routed: by_address(&[(6, 8)]),
        held: by_address(&forged),
    };
    record.discover(&[running("web", 6, 1)], &scan);
    assert_eq!(discovered_links(&record), ["web {8}"]);

    // A known link stays its pod's, even if it has only the address of a pod that has no link.
    record.discover(
        &[running("web", 6, 1), running("macvlan", 7, 2)],
        &held(&[(7, 8)]),
    );
    assert_eq!(discovered_links(&record), ["web {8}"]);
}

#[test]
fn a_pod_has_the_addresses_that_are_routed_to_its_link_unless_another_pod_is_there_too() {
    let mut record = Record::default();
    let web = running("web", 5, 1);
    let both = routed(&[(5, 7), (6, 7)]);
    record.discover(std::slice::from_ref(&web), &both);
    assert_eq!(
        summary(&record),
        ["discovered web web a [198.18.0.5, 198.18.0.6]"]
    );
    record.discover(std::slice::from_ref(&web), &routed(&[(5, 7)]));
    assert_eq!(summary(&record), ["discovered web web a [198.18.0.5]"]);
    record.discover(&[web, running("db", 6, 2)], &both);
    assert_eq!(summary(&record), [""; 0]);
}

#[test]
fn a_reused_interface_index_passes_to_the_new_pod() {
    for scan in [routed, held] {
        let mut record = Record::default();
        record.discover(&[running("old", 5, 1)], &scan(&[(5, 7)]));
        record.discover(&[running("new", 6, 2)], &scan(&[(6, 7)]));
        assert_eq!(summary(&record), ["discovered new new a [198.18.0.6]"]);

        for (container, host) in [("c1", 8), ("c2", 9)] {
            let mut added = sandbox(pod(container, "a"), &[host]);
            added.host.links.insert(7);
            let attachment = Attachment {
                container: container.into(),
                interface: "eth0".into(),
            };
            record.attach(attachment, added);
            assert_eq!(
                summary(&record),
                [format!("{container}:eth0 {container} a [198.18.0.{host}]")]
            );
        }
    }
}

#[test]
fn an_allocation_does_not_take_the_link_of_another_pod() {
    let mut record = Record::default();
    record.discover(&[running("forger", 9, 1)], &routed(&[(9, 9)]));
    let owner = lease::Owner {
        sandbox: lease::Sandbox {
            container: "c1".into(),
            interface: "eth0".into(),
        },
        pod: None,
        addresses: [ip(6)].into(),
    };
    record
        .allocated
        .insert(owner.sandbox.clone(), sandbox(pod("web", "a"), &[6]));
    record.record_links(&owner, &[(ip(6), [8, 9].into())].into());
    assert_eq!(record.allocated[&owner.sandbox].host.links, [8].into());
}
