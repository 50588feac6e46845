//! The flow record, as `fairlead flows` shows it.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use fairlead_policy_flows::{Coverage, Flow, FlowPort, Record, SeenAt, Timestamp, Verdict};
use fairlead_testkit::pods::{self, Datagram, Host, Topology, assert_answered, assert_dropped, assert_lost};
use fairlead_testkit::{ApiServer, TIMEOUT, require, wait_for, wait_until};
use serde_json::{Value, json};

use super::fixture::{COMMITS, FAIRLEAD, Fixture, REPAIRS, tcp, udp};
use super::neighbours::add_node_local_dns;
use super::objects::*;
use super::ruleset::nft;

const TABLE: &str = "inet fairlead-flows";

fn recorded(name: &str) -> Value {
    namespace(name, json!({"fairlead/record": "true"}))
}

fn owned(pod: Value, kind: &str, name: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
    with(pod, "metadata/ownerReferences", json!([owner]))
}

/// Returns what `fairlead flows` prints as its result and as warnings.
fn flows(fixture: &Fixture, flags: &str) -> [String; 2] {
    let mut command = fixture.netns().command(FAIRLEAD);
    command
        .args(["flows", "--state-dir"])
        .arg(fixture.spec.state_dir());
    let output = command.args(flags.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

fn ask(fixture: &Fixture) -> Record {
    serde_json::from_str(&flows(fixture, "-o json")[0]).unwrap()
}

fn coverage(fixture: &Fixture, namespace: &str) -> Coverage {
    ask(fixture)
        .recorded
        .unwrap()
        .remove(namespace)
        .unwrap_or_default()
}

fn line(flow: &Flow) -> String {
    format!(
        "{} > {} {} {}",
        flow.from,
        flow.to,
        flow.port,
        flow.verdict.name()
    )
}

#[track_caller]
fn wait_for_flow(fixture: &Fixture, wanted: &str) -> Flow {
    let mut shown = BTreeSet::new();
    wait_for(wanted, TIMEOUT, || {
        let flows = ask(fixture).flows;
        for new in flows
            .iter()
            .map(line)
            .filter(|line| shown.insert(line.clone()))
            .take(20)
        {
            println!("recorded: {new}");
        }
        flows.into_iter().find(|flow| line(flow) == wanted)
    })
}

#[track_caller]
fn wait_until_recording(fixture: &Fixture, namespace: &str, pod: &Host) {
    wait_until("the pod to be recorded", TIMEOUT, || {
        let table = fixture
            .netns()
            .run(&format!("nft list table {TABLE} 2>&1 || true"));
        table.contains(&pod.addresses()[0].to_string()) && coverage(fixture, namespace).ongoing
    });
}

#[track_caller]
fn wait_until_denials_are_recorded(fixture: &Fixture) {
    wait_until("the log to be read", TIMEOUT, || {
        ask(fixture).nodes[0].not_recording.is_none()
    });
}

/// A test that outran the agent, as it may on a busy machine, would lose flows at random.
fn wait_until_the_log_is_read(fixture: &Fixture) {
    const NETLINK_NETFILTER: &str = "12";
    let path = format!("/proc/{}/net/netlink", fixture.netns().pid());
    let is_behind = |line: &str| {
        let columns = Vec::from_iter(line.split_whitespace());
        columns[1] == NETLINK_NETFILTER && columns[4] != "0"
    };
    let deadline = Instant::now() + TIMEOUT;
    while std::fs::read_to_string(&path).unwrap().lines().any(is_behind) {
        assert!(Instant::now() < deadline, "the agent does not read its log");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn socket(host: &Host) -> UdpSocket {
    let bind = || UdpSocket::bind((host.addresses()[0], 0)).unwrap();
    host.netns().enter(bind)
}

#[test]
fn the_label_records_open_and_new_flows_by_workload_and_denials_are_recorded_without_it() {
    let mut fixture = require!(Fixture::routed());
    let cache = add_node_local_dns(&fixture);
    let [api, db, other] = [1, 2, 3].map(|number| fixture.pod(number));
    let far = fixture.outside(9);
    let job = fixture.remote_pod(1);
    let api_pod = owned(local("shop/api-5d4-x", &api), "ReplicaSet", "api-5d4");
    let only_5432 = json!([{"ports": [{"port": 5432}]}]);
    fixture.apply([
        namespace("shop", json!({})),
        with(
            labelled(api_pod, "api"),
            "metadata/labels/pod-template-hash",
            "5d4",
        ),
        local("shop/db", &db),
        local("lab/other", &other),
        ingress("shop/db", "db", only_5432),
    ]);

    // With no label there are no rules for it, and only denials are recorded.
    wait_until_denials_are_recorded(&fixture);
    let pooled = pods::Flow::open(&tcp(&api, &db, 5432)[0]);
    assert_dropped(&tcp(&other, &db, 22));
    let denied = wait_for_flow(&fixture, "lab/other > shop/db 22/tcp denied");
    assert_eq!(denied.denied_by.unwrap().policies, ["shop/db"]);
    assert!(
        ask(&fixture)
            .flows
            .iter()
            .all(|flow| flow.verdict == Verdict::Denied)
    );
    assert!(!fixture.netns().run("nft list tables").contains(TABLE));

    fixture.apply([recorded("shop")]);
    wait_until_recording(&fixture, "shop", &api);
    let open = wait_for_flow(&fixture, "shop/api > shop/db 5432/tcp allowed");
    assert_eq!(
        serde_json::to_value(open.from).unwrap(),
        json!({"workload": "shop/api", "kind": "Deployment", "labels": {"app": "api"}})
    );
    drop(pooled);

    // A Service's address and port give way to its pod's.
    let service = "nft 'add table ip service; add chain ip service pre { type nat hook prerouting priority -100; }; \
                   add rule ip service pre ip daddr 192.0.2.80 udp dport 80 dnat to 198.18.0.3:8080'";
    fixture.netns().run(service);
    let commits = fixture.count(COMMITS);
    assert_answered(&udp(&other, &far, 7));
    assert_dropped(&tcp(&other, &db, 23));
    let client = socket(&api);
    for _ in 0..3 {
        client.send_to(b"one flow", "192.0.2.80:80").unwrap();
    }
    let node = fixture.node.clone();
    let probes = [
        tcp(&api, &far, 443),
        udp(&api, &cache, 53),
        tcp(&api, &node, 9100),
        tcp(&node, &db, 81),
    ];
    assert_answered(&probes.concat());
    assert_eq!(
        wait_for_flow(&fixture, "shop/api > lab/other 8080/udp allowed").count,
        1
    );
    for address in far.addresses() {
        let flow = wait_for_flow(&fixture, &format!("shop/api > {address} 443/tcp allowed"));
        assert_eq!(flow.seen_at, SeenAt::Source);
    }
    wait_for_flow(&fixture, "shop/api > node n1 53/udp allowed");
    assert!(!wait_for_flow(&fixture, "shop/api > node n1 9100/tcp allowed").exempt);
    assert!(wait_for_flow(&fixture, "node n1 > shop/db 81/tcp allowed").exempt);
    assert_eq!(fixture.count(COMMITS), commits, "traffic makes no commit");
    assert!(
        ask(&fixture)
            .flows
            .iter()
            .all(|flow| flow.port != FlowPort::new(17, 7))
    );

    // The address of a Job's pod reaches the API after its flow.
    assert_answered(&tcp(&job, &api, 80));
    wait_for_flow(&fixture, "198.18.1.1 > shop/api 80/tcp allowed");
    fixture.apply([owned(
        remote("batch/report-29979360-x", &job),
        "Job",
        "report-29979360",
    )]);
    wait_for_flow(&fixture, "batch/report > shop/api 80/tcp allowed");

    nft(fixture.netns(), &format!("delete table {TABLE}"));
    wait_until_recording(&fixture, "shop", &api);

    // A restart keeps the record, writes no rule, and finds what was opened meanwhile.
    fixture.stop();
    let saved = ask(&fixture);
    assert!(saved.nodes[0].not_recording.is_some() && !saved.flows.is_empty());
    let _meanwhile = pods::Flow::open(&tcp(&api, &far, 8443)[0]);
    fixture.launch();
    fixture.agent().wait_ready();
    wait_for_flow(&fixture, "shop/api > 203.0.113.9 8443/tcp allowed");
    assert_eq!((fixture.count(COMMITS), fixture.count(REPAIRS)), (0, 0));
    wait_until_recording(&fixture, "shop", &api);
    let live = ask(&fixture);
    assert_eq!((coverage(&fixture, "shop").periods.len(), live.lost), (2, 0));
    assert_eq!(flows(&fixture, "")[1], "");
    let lines = |answer: &Record| answer.flows.iter().map(line).collect::<BTreeSet<_>>();
    assert!(lines(&live).is_superset(&lines(&saved)));
    assert_eq!(
        wait_for_flow(&fixture, "shop/api > lab/other 8080/udp allowed").count,
        1
    );

    fixture.apply([namespace("shop", json!({}))]);
    wait_until("the recording to end", TIMEOUT, || {
        !fixture.netns().run("nft list tables").contains(TABLE) && !coverage(&fixture, "shop").ongoing
    });
}

#[test]
fn an_audit_records_what_policy_would_deny_with_open_connections_and_the_names_looked_up() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let far = fixture.outside(9);
    let resolver = fixture.outside(53);
    // kube-proxy keeps conntrack on, as this rule does.
    fixture.netns().run(
        "nft 'add table inet proxy; add chain inet proxy forward { type filter hook forward priority 0; }; \
         add rule inet proxy forward ct state new accept'",
    );
    let _pooled = pods::Flow::open(&tcp(&web, &far, 5432)[0]);
    fixture.spec = fixture.spec.clone().flag("--mode", "audit");
    let only_dns = json!([{"ports": in_every_protocol(53)}]);
    fixture.apply([local("web", &web), egress("only-dns", "web", only_dns)]);
    wait_until_recording(&fixture, "default", &web);
    let open = wait_for_flow(&fixture, "default/web > 203.0.113.9 5432/tcp would-deny");
    assert_eq!(open.denied_by.unwrap().policies, ["default/only-dns"]);

    let server = resolver.udp_server(53);
    let client = socket(&web);
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    client.send_to(b"query", (resolver.addresses()[0], 53)).unwrap();
    let (_, asker) = wait_for("the query", TIMEOUT, || server.recv_from(&mut [0; 8]).ok());
    let header = b"\0\x01\x81\x80\0\x01\0\x01\0\0\0\0";
    let question = b"\x03api\x07example\x03com\0\0\x01\0\x01";
    let record = b"\xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\xcb\x00\x71\x09";
    server
        .send_to(&[&header[..], question, record].concat(), asker)
        .unwrap();
    client.recv(&mut [0; 64]).unwrap();
    assert_answered(&tcp(&web, &far, 443)[..1]);
    wait_for_flow(
        &fixture,
        "default/web > api.example.com (203.0.113.9) 443/tcp would-deny",
    );
    wait_for_flow(&fixture, "default/web > 203.0.113.53 53/udp allowed");

    let [table, _] = flows(&fixture, "--denied -n default --since 1h");
    let rows: Vec<_> = table.lines().skip(1).collect();
    let names_its_cause =
        |row: &&str| row.contains("would-deny") && row.ends_with("default/only-dns (egress)");
    assert!(rows.len() >= 2 && rows.iter().all(names_its_cause), "{table}");
    assert_eq!(
        flows(&fixture, "-n other")[0],
        "This node has recorded no such flow.\n"
    );
}

#[test]
fn what_a_former_pod_left_in_conntrack_is_not_the_new_pods() {
    let mut fixture = require!(Fixture::routed());
    let [api, db] = [1, 2].map(|number| fixture.pod(number));
    let [listed, late] = [1, 2].map(|number| fixture.remote_pod(number));
    let created = Timestamp::from(SystemTime::now()).saturating_sub(Duration::from_secs(600));
    let new = |pod| with(pod, "metadata/creationTimestamp", created.to_string());
    fixture.apply([
        new(local("shop/api", &api)),
        local("shop/db", &db),
        new(remote("lab/listed", &listed)),
    ]);
    fixture.netns().run(
        "cd /proc/sys/net/netfilter
         for name in tcp_timeout_established tcp_timeout_time_wait udp_timeout; do echo 2000 >nf_conntrack_$name; done",
    );
    // The entries on port 1 have been silent for 1,000 s, and those on port 2 for 100 s.
    for (port, left) in [(1, 1000), (2, 1900)] {
        for (client, protocol) in [
            (&api, "tcp --state TIME_WAIT"),
            (&api, "udp"),
            (&listed, "tcp --state ESTABLISHED"),
            (&late, "udp"),
        ] {
            let client = client.addresses()[0];
            fixture.netns().run(&format!(
                "conntrack -I -s {client} -d 198.18.0.2 -t {left} -p {protocol} --sport 999 --dport {port}"
            ));
        }
    }
    fixture.apply([recorded("shop")]);
    wait_for_flow(&fixture, "198.18.1.2 > shop/db 1/udp allowed");
    fixture.apply([new(remote("lab/late", &late))]);
    for flow in [
        "shop/api > shop/db 2/tcp",
        "shop/api > shop/db 2/udp",
        "lab/listed > shop/db 2/tcp",
        "lab/late > shop/db 2/udp",
    ] {
        wait_for_flow(&fixture, &format!("{flow} allowed"));
    }
    let stale = Vec::from_iter(
        ask(&fixture)
            .flows
            .iter()
            .map(line)
            .filter(|line| line.contains(" 1/")),
    );
    assert_eq!(stale, [""; 0]);
}

#[test]
fn a_job_on_another_node_is_named_though_it_was_never_reported_to_run() {
    let fixture = require!(Fixture::routed());
    let api = require!(ApiServer::start(fixture.netns()));
    let db = fixture.pod(1);
    let [job, witness] = [1, 2].map(|number| fixture.remote_pod(number));
    api.apply(&with(node(), "status", json!({})));
    api.apply(&recorded("shop"));
    api.apply(&local("shop/db", &db));
    let pending = api.create_pod("shop/report", "n2", &[], &[]);
    api.apply(&remote("shop/witness", &witness));
    let agent = fixture.spec.clone().kubeconfig(api.kubeconfig()).start();
    agent.wait_ready();
    wait_until_recording(&fixture, "shop", &db);
    assert_answered(&tcp(&witness, &db, 5432));
    wait_for_flow(&fixture, "shop/witness > shop/db 5432/tcp allowed");

    assert_answered(&tcp(&job, &db, 5432)[..1]);
    wait_for_flow(&fixture, "198.18.1.1 > shop/db 5432/tcp allowed");
    api.patch_status(&pending, &json!({"phase": "Succeeded", "podIP": "198.18.1.1"}));
    wait_for_flow(&fixture, "shop/report > shop/db 5432/tcp allowed");
}

#[test]
fn a_multicast_that_a_bridge_port_denies_is_recorded_for_the_pod_that_it_did_not_reach() {
    let mut fixture = require!(Fixture::new(Topology::Bridged));
    let [sender, db] = [1, 2].map(|number| fixture.pod(number));
    fixture.apply([
        local("lab/sender", &sender),
        local("shop/db", &db),
        ingress("shop/db", "db", json!([])),
    ]);
    wait_until_denials_are_recorded(&fixture);
    let multicast = [Datagram::new(&sender, "2001:db8::1", &db, "ff02::1")];
    wait_until("the port to be closed", TIMEOUT, || !multicast[0].arrives());
    assert_lost(&multicast);
    let denied = wait_for_flow(&fixture, "lab/sender > shop/db 80/udp denied");
    assert_eq!(denied.denied_by.unwrap().policies, ["shop/db"]);
    assert_eq!(fixture.count(REPAIRS), 0);
}

#[test]
fn a_flood_hides_no_rare_flow_and_what_is_lost_is_counted() {
    const RARE_PORTS: std::ops::Range<u16> = 1000..1040;
    /// This many packets outlast the kernel's burst, and a scan of them overfills the record.
    const FLOOD: u16 = 36_000;
    for (mode, verdict) in [("audit", Verdict::WouldDeny), ("enforce", Verdict::Denied)] {
        let mut fixture = require!(Fixture::routed());
        let [quiet, busy, scanner, db] = [1, 2, 3, 4].map(|number| fixture.pod(number));
        fixture.spec = fixture.spec.clone().flag("--mode", mode);
        fixture.apply([
            recorded("default"),
            local("quiet", &quiet),
            local("busy", &busy),
            local("lab/scanner", &scanner),
            local("db", &db),
            ingress("db", "db", json!([])),
        ]);
        wait_until_recording(&fixture, "default", &db);
        let to = |port| SocketAddr::new(db.addresses()[0], port);
        let mut rare_ports = RARE_PORTS;
        let rare = socket(&quiet);
        let [sibling, stranger] = [&busy, &scanner].map(socket);
        // One pod repeats a flow and scans, and a pod of another namespace scans faster.
        for number in 0..FLOOD {
            _ = sibling.send_to(b"x", to(80));
            if number % 4 == 0 {
                _ = sibling.send_to(b"x", to(2000 + number));
            }
            _ = stranger.send_to(b"x", to(2000 + number));
            if number % 100 == 0 {
                wait_until_the_log_is_read(&fixture);
            }
            if number >= FLOOD / 2
                && number % 400 == 0
                && let Some(port) = rare_ports.next()
            {
                rare.send_to(b"x", to(port)).unwrap();
            }
        }
        let is_rare = |flow: &&Flow| flow.from.to_string() == "default/quiet" && flow.verdict == verdict;
        wait_until("all the rare flows, and the loss", TIMEOUT, || {
            let answer = ask(&fixture);
            let ports = BTreeSet::from_iter(answer.flows.iter().filter(is_rare).map(|flow| flow.port));
            ports
                .into_iter()
                .eq(RARE_PORTS.map(|port| FlowPort::new(17, port)))
                && answer.lost > 0
                && fixture.count("fairlead_flows_lost_total") > 0
        });
        assert!(flows(&fixture, "-n lab")[1].contains("the record lacks"));
        assert_eq!(fixture.count(REPAIRS), 0);
    }
}
