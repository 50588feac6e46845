//! The size of a pod's ACLs, and how the cost of `compile --target hns` grows with each part of a policy.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::TIMEOUT;
use serde_json::{Value, json};

use crate::guardrails;
use crate::load::{self, Kind, Load, NODE, OPEN_PORT, Object, SERVER};
use crate::report::{Figure, Target, median, millis};
use crate::rows::growth::CASES as GROWTH;
use crate::tenant::Shape;
use crate::{Context, usage};

const POLL: Duration = Duration::from_millis(1);
const OVERLAPPING_SELECTORS: usize = 100;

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

    let policies = context.size(100, 5);
    let [with, without] = [policies, 0].map(|count| {
        compile(
            fairlead,
            &write_input(dir.path(), count, with_guardrails(peers, count)),
        )
    });
    let name = format!("{peers} peers and {policies} cluster policies of 25 rules");
    figures.extend([
        Figure::new(format!("compile, {name}: CPU"), with.cpu_millis, "ms")
            .with_baseline("none", without.cpu_millis),
        Figure::new(format!("ACLs for {name}"), with.acl_bytes as f64 / 1000.0, "kB"),
    ]);

    for (shape, small) in context.size(&GROWTH[..], &[(Shape::Policies, 2)]) {
        let inputs = [*small, 10 * small].map(|count| {
            write_input(
                dir.path(),
                count,
                [shape.pods(count), shape.policies(count)].concat(),
            )
        });
        let rounds: Vec<_> = (0..context.size(5, 1))
            .map(|_| inputs.each_ref().map(|input| compile(fairlead, input)))
            .collect();
        let figure = |cost: &str, unit, of: fn(&Run) -> f64| {
            let at = |size: usize| median(&rounds.iter().map(|round| of(&round[size])).collect::<Vec<_>>());
            Figure::new(
                format!("compile, {} {}: {cost}", 10 * small, shape.name()),
                at(1),
                unit,
            )
            .with_baseline(small.to_string(), at(0))
            .target(Target::TimesBaseline(12.0))
        };
        figures.push(figure("CPU", "ms", |run| run.cpu_millis));
        figures.push(figure("memory", "MiB", |run| run.peak_mebibytes));
    }
    figures
}

/// No two of the peers' addresses are adjacent, and the probe `server` is the node's only pod.
fn with_guardrails(peers: u32, policies: usize) -> Vec<Object> {
    let load = Load {
        pods: 0,
        local_pods: 0,
        ..Load::STANDARD
    };
    let peer = |index: u32| {
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 0).to_bits() + 2 * index);
        load.pod_at(index as usize, address.into())
    };
    let policies = guardrails::policies(policies, load).into_iter();
    load.objects()
        .filter(|object| object.name != "client")
        .chain((0..peers).map(peer))
        .chain(policies.map(|policy| Object::new(Kind::Policy, policy)))
        .collect()
}

/// Each policy's selector differs, and matches every peer.
fn overlapping(peers: u32, selectors: usize) -> Vec<Object> {
    // No two addresses are adjacent, so none merge into a CIDR.
    let peer = |index| {
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 0).to_bits() + 2 * index);
        load::probe_pod(&format!("peer-{index}"), "client", "node-0", address)
    };
    let policy = |index| {
        let from = json!([load::apps(&["client", &format!("absent-{index}")])]);
        load::ingress_policy(&format!("policy-{index}"), from, OPEN_PORT)
    };
    let server = load::probe_pod("server", "server", NODE, SERVER);
    (0..peers)
        .map(peer)
        .chain((0..selectors).map(policy))
        .chain([server])
        .collect()
}

fn write_input(dir: &Path, count: usize, objects: Vec<Object>) -> PathBuf {
    let path = dir.join(format!("{count}.json"));
    let items: Vec<_> = objects.into_iter().map(|object| object.json).collect();
    let list = format!(
        r#"{{"apiVersion":"v1","kind":"List","items":[{}]}}"#,
        items.join(",\n")
    );
    fs::write(&path, list).expect("write the input");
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
