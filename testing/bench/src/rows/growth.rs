//! The agent's CPU time and memory at ten times one tenant's policies, selectors, named ports, excepts or pods.

use fairlead_testkit::pods::{Outcome, Traffic, assert_dropped, send};
use fairlead_testkit::{MissingPrerequisite, TIMEOUT, wait_until};

use super::Figures;
use crate::Context;
use crate::load::Load;
use crate::report::{Figure, Target, millis};
use crate::tenant::{MARKER, MARKER_PORT, Shape, WEB};
use crate::usage::{cpu_time, peak_resident};

/// The larger of each pair of sizes is within a namespace's limits.
pub(super) const CASES: [(Shape, usize); 6] = [
    (Shape::Policies, 400),
    (Shape::Selectors, 1000),
    (Shape::NamedPorts, 1000),
    (Shape::Excepts, 600),
    (Shape::DistinctPods, 25),
    (Shape::SharedRules, 19),
];

pub fn measure(context: &Context<'_>) -> Figures {
    let mut figures = Vec::new();
    for (shape, count) in context.size(&CASES[..], &[(Shape::NamedPorts, 2)]) {
        let [small, large] = [cost(context, *shape, *count)?, cost(context, *shape, 10 * count)?];
        for (index, (what, unit)) in [("CPU", "ms"), ("peak memory", "MiB")].into_iter().enumerate() {
            let figure = Figure::new(
                format!("{} {}: {what}", 10 * count, shape.name()),
                large[index],
                unit,
            );
            let figure = figure.with_baseline(count.to_string(), small[index]);
            figures.push(figure.target(Target::TimesBaseline(12.0)));
        }
    }
    Ok(figures)
}

/// Returns the milliseconds and mebibytes from an agent's start until its plan is enforced and saved.
fn cost(context: &Context<'_>, shape: Shape, count: usize) -> Result<[f64; 2], MissingPrerequisite> {
    let fixture = context.generated(Load {
        pods: 0,
        local_pods: 0,
        namespaces: 0,
        policies: 0,
        cidr_only: false,
    })?;
    fixture
        .generator()
        .fill(shape.pods(count).into_iter().chain(shape.policies(count)));
    let web = fixture.hosts.network.pod_at(&[&WEB.to_string()]);
    let marker = fixture.hosts.network.remote_at(&[&MARKER.to_string()]);
    let allowed = web.probes(&marker, Traffic::Udp(MARKER_PORT));
    let agent = fixture.start();
    wait_until("the tenant's policies to be in force", TIMEOUT, || {
        send(&allowed) == [Outcome::Answered]
    });
    let state = fixture.spec.state_dir();
    wait_until("the plan to be saved", TIMEOUT, || {
        state.join("policy.json").exists() && !state.join("policy.behind").exists()
    });
    let peak = peak_resident(agent.pid()).expect("a running agent");
    let cost = [millis(cpu_time(agent.pid())), peak];
    assert_dropped(&web.probes(&marker, Traffic::Udp(MARKER_PORT + 1)));
    Ok(cost)
}
