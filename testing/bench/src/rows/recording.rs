//! What the flow record adds to a new flow, and the agent's CPU time at 10,000 new flows a second.

use std::fs;
use std::time::{Duration, Instant};

use fairlead_testkit::{Agent, AgentSpec, MissingPrerequisite, TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::Figures;
use super::flows::{Path, conntrack_alone, time};
use crate::Context;
use crate::fixture::Hosts;
use crate::load::{Load, OPEN_PORT};
use crate::prober::{drain, sender};
use crate::report::{Figure, Target, median};
use crate::usage::cpu_time;

const FLOWS_PER_SECOND: u32 = 10_000;
/// The flows are sent in batches of this many, which fit in a socket's buffer.
const BATCH: u32 = 100;
/// These source ports are above those of [`time`].
const FIRST_PORT: u32 = 10_000;
/// A difference of this share of conntrack's cost cannot be told from none.
const NOISE: f64 = 0.05;
const RECORDED: &str = r#"fairlead_flows_recorded_total{verdict="allowed"}"#;

pub fn measure(context: &Context<'_>) -> Figures {
    let bare = conntrack_alone()?;
    let (unlabelled, _idle) = start(context, |_| false)?;
    let (beside, _also_idle) = start(context, |namespace| namespace != "probe")?;
    let (labelled, agent) = start(context, |_| true)?;
    let mut bare = Path::new(&bare, OPEN_PORT, true);
    let mut paths = [&unlabelled, &beside, &labelled].map(|hosts| vec![Path::new(hosts, OPEN_PORT, true)]);
    let (share, lost) = under_load(context, &labelled, &agent);
    time(context, &mut bare, &mut paths, TIMEOUT).expect("the right verdict on every flow");
    let [without, beside, with] = paths.each_ref().map(|paths| &paths[0].costs);
    // The machine's speed drifts, so each round is compared with its own.
    let added = |name, costs: &[f64], limit| {
        let added = Vec::from_iter(costs.iter().zip(without).map(|(cost, without)| cost - without));
        Figure::new(name, median(&added).max(0.0), "µs")
            .with_baseline("conntrack alone", median(&bare.costs))
            .samples(added.len())
            .target(Target::TimesBaseline(limit))
    };
    Ok(vec![
        added("added to a new flow", with, 0.3),
        added("added in a namespace that does not ask", beside, NOISE),
        Figure::new("CPU at 10,000 new flows a second", 100.0 * share, "% of a core")
            .target(Target::AtMost(10.0)),
        Figure::new("missing from the record", lost, "flows").target(Target::AtMost(0.0)),
    ])
}

fn start(
    context: &Context<'_>,
    is_labelled: fn(&str) -> bool,
) -> Result<(Hosts, Agent), MissingPrerequisite> {
    let hosts = Hosts::new()?;
    let load = Load {
        pods: context.size(5_000, 20),
        ..context.standard_load()
    };
    let items = load.objects().map(|object| {
        let mut object: Value = serde_json::from_str(&object.json).expect("the load is JSON");
        if object["kind"] == "Namespace" {
            let asks = is_labelled(object["metadata"]["name"].as_str().expect("a name"));
            object["metadata"]["labels"]["fairlead/record"] = asks.to_string().into();
        }
        object
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)});
    let manifests = hosts.node().dir().join("cluster.json");
    fs::write(&manifests, list.to_string()).expect("write the manifests");
    let spec = AgentSpec::new(hosts.node(), &context.options.fairlead);
    let agent = spec.manifests(manifests).start();
    agent.wait_ready();
    wait_until("the rules to follow the label", TIMEOUT, || {
        hosts.node().run("nft list tables").contains("fairlead-flows") == is_labelled("ns-0")
    });
    Ok((hosts, agent))
}

/// Returns the agent's share of a core, and the number of flows that it did not record.
fn under_load(context: &Context<'_>, hosts: &Hosts, agent: &Agent) -> (f64, f64) {
    let flows = context.size(5 * FLOWS_PER_SECOND, 2 * BATCH);
    let receiver = hosts.server.udp_server(OPEN_PORT);
    let recorded = || agent.metric(RECORDED).unwrap_or_default();
    let before = recorded();
    let cpu_before = cpu_time(agent.pid());
    let start = Instant::now();
    hosts.client.netns().enter(|| {
        for number in 0..flows {
            let source_port = u16::try_from(FIRST_PORT + number).expect("a port for each flow");
            sender(&hosts.client, source_port, OPEN_PORT)
                .send(&[0])
                .expect("send a datagram");
            if (number + 1) % BATCH == 0 {
                drain(&receiver);
                let due = Duration::from_secs(1) * (number + 1) / FLOWS_PER_SECOND;
                std::thread::sleep(due.saturating_sub(start.elapsed()));
            }
        }
    });
    // A slow sender must not flatter the agent, so the time is that of the nominal rate.
    let seconds = f64::from(flows) / f64::from(FLOWS_PER_SECOND);
    let missing = || f64::from(flows) - (recorded() - before);
    let deadline = Instant::now() + TIMEOUT;
    while missing() > 0.0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(300));
    }
    let cpu = cpu_time(agent.pid()) - cpu_before;
    (cpu.as_secs_f64() / seconds, missing().max(0.0))
}
