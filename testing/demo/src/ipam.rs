//! The ipam role beside the policy role, asked as `azure-vnet` asks Azure CNS.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fairlead_testkit::cns::Plugin;
use fairlead_testkit::pods::{Outcome, PodNetwork, Topology, Traffic, send};
use fairlead_testkit::{AgentSpec, TIMEOUT, wait_until};
use serde_json::{Value, json};

use crate::page::Page;

const FILES: [&str; 4] = [
    "cluster.yaml",
    "allow-cidr.yaml",
    "node-network-config.yaml",
    "ipam/new-pod.yaml",
];
const ISOLATED: &str = "nft list map inet fairlead in4";

pub(crate) fn show(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> Result<()> {
    let network = PodNetwork::new(Topology::Routed)?;
    let node = network.node.netns();
    let live = network.node.netns().dir().join("live");
    fs::create_dir(&live)?;
    for file in FILES {
        fs::copy(examples.join(file), live.join(file.replace('/', "-")))?;
    }

    page.step("A new pod's rules are in force before it has its address")?;
    page.text("The ipam role, on a fresh node. Azure has given it two addresses, and web-0 has one.")?;
    let agent = AgentSpec::new(node, fairlead)
        .roles("policy,ipam")
        .manifests(&live)
        .start();
    page.command(
        &format!(
            "mkdir live; cp {}/{{{}}} live",
            examples.display(),
            FILES.join(",")
        ),
        "",
    )?;
    page.command(
        "fairlead agent --node n1 --roles policy,ipam --manifests live --wireserver off &",
        "",
    )?;
    agent.wait_ready();

    let plugin = Plugin::new(node);
    let request = json!({"infraContainerID": "3f813b02", "podInterfaceID": "3f813b02-eth0",
        "orchestratorContext": {"podName": "web-1", "podNamespace": "production"}});
    let call = |route: &str| -> Result<Value> {
        let reply = plugin
            .call("POST", route, &request)
            .context("the agent does not answer")?;
        ensure!(reply["response"]["ReturnCode"] == 0, "{route} failed: {reply}");
        Ok(reply)
    };
    let curl = |route, part| format!("curl -d @request.json localhost:10090{route} | jq -c '{part}'");
    page.text("We ask for web-1, as Azure's CNI plugin asks CNS:")?;
    page.command("cat request.json", &format!("{request:#}"))?;
    let route = "/network/requestipconfigs";
    let leased = call(route)?["podIPInfo"][0]["PodIPConfig"].take();
    let isolated = node.run(ISOLATED);
    page.command(&curl(route, ".podIPInfo[0].PodIPConfig"), &leased.to_string())?;

    let address = leased["IPAddress"].as_str().context("the reply has no address")?;
    ensure!(isolated.contains(address), "the reply came before the rules");
    page.text("No Pod shows that address yet, but the reply waited for its rules:")?;
    page.command(ISOLATED, &isolated.replace('\t', "    "))?;
    let pod = network.pod_at(&[address]);
    let outcomes = send(&network.outside(9).probes(&pod, Traffic::Tcp(80)));
    ensure!(
        outcomes == [Outcome::Dropped],
        "a visitor's call to web-1: {outcomes:?}"
    );
    page.text(format!(
        "So a visitor's first call to {address}, on TCP 80, is dropped."
    ))?;

    network.unplug(&pod);
    let route = "/network/releaseipconfigs";
    page.text("When the sandbox goes, a release frees the address and removes its rules:")?;
    page.command(
        &curl(route, ".ReturnCode"),
        &call(route)?["ReturnCode"].to_string(),
    )?;
    wait_until("the rules of web-1 to go", TIMEOUT, || {
        !node.run(ISOLATED).contains(address)
    });
    Ok(page.command(ISOLATED, &node.run(ISOLATED).replace('\t', "    "))?)
}
