use serde_json::json;

use super::*;

const DAY: u64 = 24 * 60 * 60;
const START: u64 = 20_000 * DAY;

fn workload(name: &str, version: &str) -> End {
    let labels = json!({"app": name, "version": version});
    serde_json::from_value(json!({"workload": name, "kind": "Deployment", "labels": labels})).unwrap()
}

fn address(number: u32) -> End {
    let address = IpAddr::V4((0xc612_0000 + number).into());
    End::Address { address, name: None }
}

fn flow(from: End, to: End, port: u16, second: u64) -> Flow {
    Flow {
        from,
        to,
        port: FlowPort::new(6, port),
        verdict: Verdict::Allowed,
        count: 1,
        first_seen: Timestamp(START + second),
        last_seen: Timestamp(START + second),
        seen_at: SeenAt::Source,
        denied_by: None,
        exempt: false,
    }
}

fn all(record: &mut NodeRecord, second: u64) -> Answer {
    record.answer(&Query::default(), Timestamp(START + second))
}

#[test]
fn connections_add_up_with_the_labels_that_they_share_and_a_list_counts_none_twice() {
    let mut record = NodeRecord::default();
    for (version, second, is_listed) in [("1", 0, false), ("2", 100, false), ("2", 200, true)] {
        record.add(
            flow(workload("shop/api", version), address(9), 443, second),
            is_listed.then_some(Timestamp(START + second)),
        );
        record.advance(Timestamp(START + second + 90));
    }
    assert_eq!(
        serde_json::to_value(all(&mut record, 300).flows).unwrap(),
        json!([{
            "from": {"workload": "shop/api", "kind": "Deployment", "labels": {"app": "shop/api"}},
            "to": {"address": "198.18.0.9"},
            "port": "443/tcp", "verdict": "allowed", "count": 2, "seenAt": "source",
            "firstSeen": "2024-10-04T00:00:00Z", "lastSeen": "2024-10-04T00:03:20Z",
        }])
    );
}

#[test]
fn a_query_for_recent_flows_gets_their_whole_counts() {
    let mut record = NodeRecord::default();
    for (port, second) in [(1, 0), (2, 0), (1, 200)] {
        record.add(flow(workload("shop/api", "1"), address(9), port, second), None);
        record.advance(Timestamp(START + 100));
    }
    let query = Query {
        since: Some(Timestamp(START + 150)),
        ..Query::default()
    };
    let flows = record.answer(&query, Timestamp(START + 200)).flows;
    let counts = Vec::from_iter(flows.iter().map(|flow| (flow.port, flow.count)));
    assert_eq!(counts, [(FlowPort::new(6, 1), 2)]);
}

#[test]
fn no_kind_of_scan_evicts_a_rare_flow_and_each_loss_is_counted() {
    let pod = |name: &str| workload(name, "1");
    let scans: [&dyn Fn(u16) -> Flow; 3] = [
        &|port| flow(pod("shop/api"), pod("shop/web"), port, 1),
        &|host| flow(pod("shop/api"), address(host.into()), 80, 1),
        &|name| flow(pod(&format!("lab/job{name}")), address(1), 80, 1),
    ];
    for scan in scans {
        let mut record = NodeRecord::default();
        let rare: Vec<_> = (1..=40)
            .map(|port| flow(pod("shop/api"), pod("shop/db"), port, 0))
            .collect();
        let flows = rare[..20].iter().cloned().chain((0..10_000).map(scan));
        for flow in flows.chain(rare[20..].iter().cloned()) {
            record.add(flow, None);
        }
        let answer = all(&mut record, 2);
        assert!(rare.iter().all(|flow| answer.flows.contains(flow)));
        assert!(answer.flows.len() <= MAX_FLOWS);
        assert_eq!(answer.flows.len() as u64 + answer.lost(), 10_040);
        assert_eq!(
            Vec::from_iter(answer.losses.keys().map(String::as_str)),
            Vec::from_iter(scan(0).from.namespace())
        );
    }
}

#[test]
fn one_namespaces_many_workloads_evict_no_other_namespaces_flows_to_the_same_pod() {
    let to_db = |client: &str, port, second| Flow {
        seen_at: SeenAt::Destination,
        ..flow(workload(client, "1"), workload("shop/db", "1"), port, second)
    };
    let mut record = NodeRecord::default();
    let rare = Vec::from_iter((1..=3).map(|port| to_db("batch/report", port, 0)));
    let scan = (0..10_000).map(|name| to_db(&format!("lab/job{name}"), 80, 1));
    rare.iter()
        .cloned()
        .chain(scan)
        .for_each(|flow| record.add(flow, None));
    let answer = all(&mut record, 2);
    assert!(rare.iter().all(|flow| answer.flows.contains(flow)));

    // A loss shows in the namespace of each end, and counts once.
    let lost = 10_003 - answer.flows.len() as u64;
    for (namespace, expected) in [
        (None, lost),
        (Some("shop"), lost),
        (Some("lab"), lost),
        (Some("batch"), 0),
    ] {
        let query = Query {
            namespace: namespace.map(Into::into),
            ..Default::default()
        };
        assert_eq!(crate::Record::of_node(answer.clone(), query).lost, expected);
    }
}

#[test]
fn an_address_is_named_only_in_recent_flows_from_its_pods_lifetime() {
    let mut record = NodeRecord::default();
    for (port, second) in [(1, 0), (2, 100), (3, 120)] {
        record.add(flow(address(7), workload("shop/db", "1"), port, second), None);
    }
    record.add(flow(address(7), workload("shop/db", "1"), 4, 124), None);
    // Two connections are found open, and one has been silent since before the pod.
    for (port, last_packet) in [(5, 90), (6, 115)] {
        let listed = flow(address(7), workload("shop/db", "1"), port, 120);
        record.add(listed, Some(Timestamp(START + last_packet)));
    }
    record.advance(Timestamp(START + 125));
    record.name(
        [198, 18, 0, 7].into(),
        workload("shop/job", "1"),
        Period {
            from: Timestamp(START + 110),
            until: Timestamp(START + 122),
        },
    );
    let flows = all(&mut record, 130).flows;
    let flows: Vec<_> = flows
        .iter()
        .map(|flow| format!("{} {}", flow.from, flow.port))
        .collect();
    assert_eq!(
        flows,
        [
            "shop/job 3/tcp",
            "shop/job 6/tcp",
            "198.18.0.7 1/tcp",
            "198.18.0.7 2/tcp",
            "198.18.0.7 4/tcp"
        ]
    );
}

#[test]
fn a_restart_keeps_the_flows_and_shows_as_a_gap_until_the_retention_ends() {
    let shop = BTreeSet::from(["shop".into()]);
    let mut record = NodeRecord::default();
    record.cover(&shop, Timestamp(START));
    record.add(flow(workload("shop/api", "1"), address(9), 443, 5), None);
    let saved = all(&mut record, 10);
    let text = serde_json::to_string(&saved).unwrap();
    let mut record = NodeRecord::restore(serde_json::from_str(&text).unwrap());
    record.cover(&shop, Timestamp(START + 20));
    let periods = |answer: &Answer| -> Vec<_> {
        let periods = answer.recorded["shop"].periods.iter();
        periods
            .map(|period| (period.from.0 - START, period.until.0 - START))
            .collect()
    };
    let later = all(&mut record, 8 * DAY);
    assert_eq!(periods(&later), [(0, 10), (20, 8 * DAY)]);
    assert_eq!(later.flows, saved.flows);
    let last = all(&mut record, 15 * DAY);
    assert_eq!((periods(&last), last.flows), (vec![(DAY, 15 * DAY)], Vec::new()));
}

#[test]
fn a_port_reads_back_as_it_was_written() {
    for protocol in 0..=u8::MAX {
        let port = FlowPort::new(protocol, 53);
        assert_eq!(port.to_string().parse(), Ok(port));
    }
}
