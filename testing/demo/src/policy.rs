//! The policy role, on the shop in the examples.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fairlead_testkit::pods::{Host, Outcome, PodNetwork, Topology, Traffic, send};
use fairlead_testkit::{AgentSpec, TIMEOUT, wait_until, write_then_rename};
use serde_json::Value;

use crate::page::Page;

/// Client, server, TCP port, and whether the shop's policies allow the call.
const CALLS: [(&str, &str, u16, bool); 8] = [
    ("visitor", "frontend", 80, true),
    ("frontend", "api", 8080, true),
    ("api", "db", 5432, true),
    ("node", "db", 5432, true),
    ("visitor", "db", 5432, false),
    ("frontend", "db", 5432, false),
    ("api", "db", 22, false),
    ("db", "visitor", 443, false),
];

pub(crate) fn show(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> Result<()> {
    let app = examples.join("shop/app.yaml");
    let policies = examples.join("shop/policies.yaml");
    let network = PodNetwork::new(Topology::Routed)?;
    let node = network.node.netns();
    let live = network.node.netns().dir().join("live");

    page.step("A shop with no policy")?;
    page.text(format!(
        "The pods of {}, each in a namespace, and a visitor from outside:",
        app.display()
    ))?;
    let hosts = hosts(&network, &app)?;
    page.block(hosts.iter().map(|(name, host)| {
        let addresses: String = host
            .addresses()
            .iter()
            .map(|ip| format!("{:<15}", ip.to_string()))
            .collect();
        format!("{name:<10}{}", addresses.trim_end())
    }))?;
    fs::create_dir(&live)?;
    fs::copy(&app, live.join("app.yaml"))?;
    let agent = AgentSpec::new(node, fairlead).manifests(&live).start();
    page.command(&format!("mkdir live; cp {} live", app.display()), "")?;
    page.command("fairlead agent --node n1 --manifests live &", "")?;
    agent.wait_ready();
    let before = call_all(&hosts)?;
    ensure!(
        before.iter().all(|passed| *passed),
        "a call failed with no policy"
    );

    page.step("Policies become nftables rules")?;
    page.text("They deny everything but visitor → frontend → api → db, each on its named port.")?;
    write_then_rename(live.join("policies.yaml"), fs::read(&policies)?);
    page.command(&format!("cp {} live", policies.display()), "")?;
    let list = "nft list map inet fairlead in4";
    wait_until("the agent to isolate the pods", TIMEOUT, || {
        node.run(list).contains("jump")
    });
    page.command(list, &node.run(list).replace('\t', "    "))?;

    let after = call_all(&hosts)?;
    page.text("Real TCP connections, each tried over both IPv4 and IPv6:")?;
    let row = |cells: [&str; 5]| {
        format!(
            "{:<10}{:<10}{:<7}{:<11}{}",
            cells[0], cells[1], cells[2], cells[3], cells[4]
        )
    };
    let word = |passed| if passed { "connects" } else { "dropped" };
    let mut table = vec![row(["From", "To", "Port", "Before", "After"])];
    for ((client, server, port, allowed), (before, after)) in
        CALLS.into_iter().zip(before.into_iter().zip(after))
    {
        ensure!(after == allowed, "{client} → {server} on {port}: {}", word(after));
        table.push(row([
            client,
            server,
            &port.to_string(),
            word(before),
            word(after),
        ]));
    }
    page.block(table)?;
    Ok(page.text("A pod's own node can always reach it, so the kubelet's probes keep working.")?)
}

pub(crate) fn hosts(network: &PodNetwork, app: &Path) -> Result<BTreeMap<String, Host>> {
    let mut hosts = BTreeMap::from([
        ("node".into(), network.node.clone()),
        ("visitor".into(), network.outside(9)),
    ]);
    let objects: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(app)?)?;
    for pod in objects.iter().filter(|object| object["kind"] == "Pod") {
        let entries = pod["status"]["podIPs"]
            .as_array()
            .context("a pod has no addresses")?;
        let addresses: Vec<_> = entries.iter().filter_map(|entry| entry["ip"].as_str()).collect();
        let name = pod["metadata"]["name"].as_str().context("a pod has no name")?;
        hosts.insert(name.to_owned(), network.pod_at(&addresses));
    }
    Ok(hosts)
}

fn call_all(hosts: &BTreeMap<String, Host>) -> Result<Vec<bool>> {
    let connects = |(client, server, port, _)| call(hosts, (client, server, port));
    CALLS.into_iter().map(connects).collect()
}

/// Whether a call connects. The two families must agree.
pub(crate) fn call(
    hosts: &BTreeMap<String, Host>,
    (client, server, port): (&str, &str, u16),
) -> Result<bool> {
    let host = |name: &str| {
        hosts
            .get(name)
            .with_context(|| format!("the shop has no pod {name}"))
    };
    match send(&host(client)?.probes(host(server)?, Traffic::Tcp(port)))[..] {
        [Outcome::Answered, Outcome::Answered] => Ok(true),
        [Outcome::Dropped, Outcome::Dropped] => Ok(false),
        ref mixed => bail!("{client} → {server} on {port}: {mixed:?}"),
    }
}
