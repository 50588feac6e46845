//! How long another namespace waits for an ADD and for a new deny-all, just after one tenant's large policy.

use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::{Agent, TIMEOUT, wait_until};
use serde_json::json;

use super::Figures;
use super::cpu::wait_until_idle;
use crate::Context;
use crate::fixture::{Edit, Fixture};
use crate::load::{NODE, OPEN_PORT, Object};
use crate::pod::Pod;
use crate::prober::Prober;
use crate::report::{Figure, Target, millis};
use crate::tenant::{Shape, deny_all};

/// The first three are each about as large as the API server takes: 3 MiB as a request, or 1.5 MiB in etcd. The
/// flag says whether the policy is past its namespace's limits.
const CASES: [(Shape, usize, bool); 6] = [
    (Shape::NamedPorts, 37_000, true),
    (Shape::Excepts, 55_000, true),
    (Shape::WideSelectors, 18_000, true),
    (Shape::WideSelectors, 4_900, true),
    (Shape::NamedPorts, 16_000, false),
    (Shape::Excepts, 7_000, false),
];
const NAMESPACE: &str = "probe";
const STARTING: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 253);
const SERIAL: usize = 1 << 42;
const PROBE_INTERVAL: Duration = Duration::from_millis(1);

pub fn measure(context: &Context<'_>) -> Figures {
    let fixture = context.generated(context.standard_load())?;
    let server = fixture.generator();
    server.fill(Shape::Excepts.pods(0).into_iter().chain([starting_pod()]));
    let agent = fixture.start();
    // No policy selects the server then, until the deny-all does.
    server.put(Edit::ServerLabel.object(fixture.load(), true));
    let prober = Prober::new(&fixture.hosts.stranger, &fixture.hosts.server, OPEN_PORT);

    let quiet = waits(&fixture, &agent, &prober, &[], false);
    let mut figures = Vec::new();
    for (shape, count, is_refused) in context.size(&CASES[..], &[(Shape::WideSelectors, 2_000, true)]) {
        let policies = shape.policies(*count);
        let megabytes = policies.iter().map(|policy| policy.json.len()).sum::<usize>() as f64 / 1e6;
        let outcome = if *is_refused { "refused" } else { "enforced" };
        let waits = waits(&fixture, &agent, &prober, &policies, *is_refused);
        for (index, what) in ["ADD", "deny-all"].into_iter().enumerate() {
            let name = format!("{what}: {count} {}, {megabytes:.1} MB, {outcome}", shape.name());
            let figure = Figure::new(name, waits[index], "ms").with_baseline("no such policy", quiet[index]);
            figures.push(figure.target(Target::AtMost(1000.0)));
        }
    }
    Ok(figures)
}

/// Returns the milliseconds that the slowest ADD took, and those from the tenant's write to the first denied packet.
fn waits(
    fixture: &Fixture,
    agent: &Agent,
    prober: &Prober,
    policies: &[Object],
    is_refused: bool,
) -> [f64; 2] {
    let server = fixture.generator();
    prober.first_that(true, PROBE_INTERVAL);
    wait_until_idle(agent.pid());
    let start = Instant::now();
    for policy in policies.iter().cloned().chain([deny_all(NAMESPACE)]) {
        server.put(policy);
    }
    let (added, denied) = thread::scope(|scope| {
        // An ADD that overtook the tenant's policy would show nothing, so one follows another until the denial.
        let denied = scope.spawn(|| prober.first_within(2 * TIMEOUT, false, PROBE_INTERVAL));
        let mut slowest = Duration::ZERO;
        loop {
            let is_last = denied.is_finished();
            slowest = slowest.max(add_and_delete(fixture));
            if is_last {
                return (slowest, denied.join().expect("the prober can send"));
            }
        }
    });
    wait_until("the tenant's policy to be judged", TIMEOUT, || {
        agent.metric("fairlead_policies_over_limit") == Some(f64::from(is_refused))
    });
    for policy in policies.iter().cloned().chain([deny_all(NAMESPACE)]) {
        server.delete(policy);
    }
    [added, denied.expect("the deny-all takes effect") - start].map(millis)
}

/// Asks as the plugin does. Returns the time that the ADD took.
fn add_and_delete(fixture: &Fixture) -> Duration {
    let ask = |mut request: serde_json::Value| {
        request["version"] = 1.into();
        request["attachment"] = json!({"container": "starting", "interface": "eth0"});
        let mut socket = UnixStream::connect(fixture.spec.cni_socket()).expect("reach the agent");
        socket
            .write_all(format!("{request}\n").as_bytes())
            .expect("ask the agent");
        let mut reply = String::new();
        BufReader::new(socket)
            .read_line(&mut reply)
            .expect("read the reply");
        assert!(reply.contains(r#""done""#), "{request}: {reply}");
    };
    let start = Instant::now();
    ask(
        json!({"command": "add", "network": "pods", "addresses": [STARTING], "uid": Pod::uid(SERIAL),
        "pod": {"namespace": NAMESPACE, "name": "starting"}}),
    );
    let took = start.elapsed();
    ask(json!({"command": "del"}));
    took
}

fn starting_pod() -> Object {
    Pod {
        serial: SERIAL,
        namespace: NAMESPACE,
        name: "starting",
        app: "server",
        tier: "probe",
        node: NODE,
        address: None,
    }
    .object()
}
