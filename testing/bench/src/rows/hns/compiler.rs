//! The size of a pod's ACLs, and how the cost of `compile --target hns` grows with each part of a policy.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::TIMEOUT;
use serde_json::{Value, json};

use crate::load::NODE;
use crate::report::{Figure, Target, median, millis};
use crate::{Context, usage};

const POLL: Duration = Duration::from_millis(1);
const OVERLAPPING_SELECTORS: usize = 100;
const SHARED_POLICIES: usize = 100;

/// Makes the objects for a count.
type Shape = fn(usize) -> Vec<Value>;

struct Run {
    cpu_millis: f64,
    peak_mebibytes: f64,
    acl_bytes: usize,
}

pub fn measure(context: &Context<'_>) -> Vec<Figure> {
    let dir = tempfile::tempdir().expect("create a temporary directory");
    let fairlead = &context.options.fairlead;
    let peers = context.size(5000, 200);
    let kilobytes = |selectors| {
        let input = write_input(dir.path(), selectors, overlapping(peers, selectors));
        compile(fairlead, &input).acl_bytes as f64 / 1000.0
    };
    let name = format!("ACLs for {peers} peers by {OVERLAPPING_SELECTORS} overlapping selectors");
    let mut figures = vec![
        Figure::new(name, kilobytes(OVERLAPPING_SELECTORS), "kB")
            .with_baseline("one selector", kilobytes(1))
            .target(Target::TimesBaseline(3.0)),
    ];

    let shapes: [(&str, Shape, usize); 5] = [
        ("policies", policies, 4000),
        ("selectors", selectors, 4000),
        ("named ports", named_ports, 2000),
        ("excepts", excepts, 5000),
        ("distinct pods", distinct_pods, 250),
    ];
    for (part, shape, large) in shapes {
        let large = context.size(large, 10);
        let small = large / 10;
        let inputs = [small, large].map(|count| write_input(dir.path(), count, shape(count)));
        let rounds: Vec<_> = (0..context.size(5, 1))
            .map(|_| inputs.each_ref().map(|input| compile(fairlead, input)))
            .collect();
        let figure = |cost: &str, unit, of: fn(&Run) -> f64| {
            let at = |size: usize| median(&rounds.iter().map(|round| of(&round[size])).collect::<Vec<_>>());
            Figure::new(format!("compile, {large} {part}: {cost}"), at(1), unit)
                .with_baseline(format!("{small} {part}"), at(0))
                .target(Target::TimesBaseline(12.0))
        };
        figures.push(figure("CPU", "ms", |run| run.cpu_millis));
        figures.push(figure("memory", "MiB", |run| run.peak_mebibytes));
    }
    figures
}

/// Each policy's selector differs, and matches every peer.
fn overlapping(peers: usize, selectors: usize) -> Vec<Value> {
    let policy_for = |index| {
        let others =
            json!([{"key": "app", "operator": "NotIn", "values": ["server", format!("absent-{index}")]}]);
        ingress(index, json!([{"podSelector": {"matchExpressions": others}}]), 80)
    };
    (0..peers)
        .map(peer)
        .chain((0..selectors).map(policy_for))
        .chain([server(0)])
        .collect()
}

/// No two have a peer or a port in common, so each needs an ACL.
fn policies(count: usize) -> Vec<Value> {
    let policy_for = |index| {
        ingress(
            index,
            json!([{"ipBlock": {"cidr": format!("{}/32", address(index))}}]),
            port(index),
        )
    };
    (0..count).map(policy_for).chain([server(0)]).collect()
}

/// Each has a peer and a port of its own.
fn selectors(count: usize) -> Vec<Value> {
    let with_peer = |index| {
        [
            peer(index),
            ingress(index, json!([selector_of_peer(index)]), port(index)),
        ]
    };
    (0..count).flat_map(with_peer).chain([server(0)]).collect()
}

fn named_ports(count: usize) -> Vec<Value> {
    let ports: Vec<_> = (0..count)
        .map(|index| json!({"port": format!("p{index}")}))
        .collect();
    let egress =
        json!({"policyTypes": ["Egress"], "egress": [{"to": [{"podSelector": {}}], "ports": ports}]});
    (0..count)
        .map(peer)
        .chain([policy(0, egress), server(0)])
        .collect()
}

fn excepts(count: usize) -> Vec<Value> {
    let except: Vec<_> = (0..count)
        .map(|index| format!("2001:db8::{:x}/128", 4 * index))
        .collect();
    vec![
        ingress(
            0,
            json!([{"ipBlock": {"cidr": "2001:db8::/32", "except": except}}]),
            80,
        ),
        server(0),
    ]
}

/// They share some policies, and each has one of its own.
fn distinct_pods(count: usize) -> Vec<Value> {
    let mut objects = selectors(SHARED_POLICIES);
    for index in 1..count {
        let mut own = ingress(
            SHARED_POLICIES + index,
            json!([selector_of_peer(0)]),
            20_000 + index,
        );
        own["spec"]["podSelector"]["matchLabels"] = json!({"name": format!("server-{index}")});
        objects.extend([own, server(index)]);
    }
    objects
}

/// No two are adjacent, so none merge into a CIDR.
fn address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 0).to_bits() + 2 * index as u32)
}

fn port(index: usize) -> usize {
    1000 + 2 * index
}

fn pod(app: &str, index: usize, node: &str, address: Ipv4Addr) -> Value {
    let name = format!("{app}-{index}");
    let ports = json!([{"name": format!("p{index}"), "containerPort": port(index)}]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "shop", "name": name, "labels": {"app": app, "name": name}},
        "spec": {"nodeName": node, "containers": [{"name": "main", "ports": ports}]},
        "status": {"phase": "Running", "podIP": address},
    })
}

fn peer(index: usize) -> Value {
    pod("peer", index, "elsewhere", address(index))
}

fn server(index: usize) -> Value {
    pod("server", index, NODE, Ipv4Addr::new(198, 18, 0, 1 + index as u8))
}

fn selector_of_peer(index: usize) -> Value {
    json!({"podSelector": {"matchLabels": {"name": format!("peer-{index}")}}})
}

fn ingress(index: usize, from: Value, port: usize) -> Value {
    policy(
        index,
        json!({"ingress": [{"from": from, "ports": [{"port": port}]}]}),
    )
}

fn policy(index: usize, mut spec: Value) -> Value {
    spec["podSelector"] = json!({"matchLabels": {"app": "server"}});
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": format!("policy-{index}")}, "spec": spec,
    })
}

fn write_input(dir: &Path, count: usize, items: Vec<Value>) -> PathBuf {
    let path = dir.join(format!("{count}.json"));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    fs::write(&path, list.to_string()).expect("write the input");
    path
}

fn compile(fairlead: &Path, input: &Path) -> Run {
    let output = input.with_extension("out");
    let mut child = Command::new(fairlead)
        .args([
            "compile",
            "--target",
            "hns",
            "--output",
            "json",
            "--node-ip",
            "192.0.2.1",
            "--node",
            NODE,
            "-f",
        ])
        .arg(input)
        .stdout(File::create(&output).expect("create the output"))
        .spawn()
        .expect("start fairlead");
    let start = Instant::now();
    let mut peak_mebibytes = 0.0;
    // Until it is waited for, an ended process has a CPU time but no memory.
    while let Some(peak) = usage::peak_resident(child.id()) {
        peak_mebibytes = peak;
        if start.elapsed() > 5 * TIMEOUT {
            _ = child.kill();
        }
        sleep(POLL);
    }
    let cpu_millis = millis(usage::cpu_time(child.id()));
    assert!(
        child.wait().is_ok_and(|status| status.success()),
        "compile failed, or did not end"
    );

    let compiled: Value = serde_json::from_slice(&fs::read(output).expect("read the output")).expect("JSON");
    let acls = compiled["endpoints"][0]["policies"].to_string();
    // A policy that is past a limit allows nothing, and would cost nothing.
    assert!(
        acls.contains("-pods-") || acls.contains("-cidrs-"),
        "no peer is allowed: {acls}"
    );
    Run {
        cpu_millis,
        peak_mebibytes,
        acl_bytes: acls.len(),
    }
}
