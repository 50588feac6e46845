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

#[test]
fn a_discovered_sandbox_outlives_its_pod_and_passes_to_a_newer_one() {
    let mut record = Record::default();
    let scan = [(ip(5), [7].into())].into();
    let pods = [running("old", 5, 1), running("no-link", 6, 1)];
    record.discover(&pods, &scan);
    assert_eq!(
        record
            .addresses_without_link(&pods)
            .into_keys()
            .collect::<Vec<_>>(),
        [ip(6)]
    );
    record.discover(&[], &scan);
    assert_eq!(discovered_links(&record), ["old {7}"]);
    assert!(record.bound_addresses().is_empty());

    record.discover(&[running("new", 5, 2), running("old", 5, 1)], &scan);
    assert_eq!(discovered_links(&record), ["new {7}"]);
}

#[test]
fn discovery_takes_neither_the_address_nor_the_link_of_another_pod() {
    let mut record = Record::default();
    attach(&mut record, "c1", pod("bound", "a"), &[5]);
    record.discover(&[running("forger", 9, 1)], &[(ip(9), [9].into())].into());
    let scan = [(ip(5), [7].into()), (ip(6), [8, 9].into())].into();
    record.discover(&[running("stale", 5, 1), running("web", 6, 1)], &scan);
    assert_eq!(discovered_links(&record), ["forger {9}", "web {8}"]);
}

#[test]
fn an_allocation_does_not_take_the_link_of_another_pod() {
    let mut record = Record::default();
    record.discover(&[running("forger", 9, 1)], &[(ip(9), [9].into())].into());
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
