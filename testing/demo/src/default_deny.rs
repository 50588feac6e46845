//! From no policy to default deny, on the shop in the examples.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use fairlead_testkit::pods::{PodNetwork, Topology};
use fairlead_testkit::{AgentSpec, TIMEOUT, run, wait_for, wait_until, write_then_rename};

use crate::page::Page;
use crate::policy::{call, hosts};

const USED: [(&str, &str, u16); 3] = [
    ("visitor", "frontend", 80),
    ("frontend", "api", 8080),
    ("api", "db", 5432),
];
const NEW: (&str, &str, u16) = ("frontend", "db", 5432);
const NAMESPACE: &str = "  name: shop\n";
const LABEL: &str = "  labels: {fairlead/record: 'true'}\n";

pub(crate) fn show(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> Result<()> {
    let app = examples.join("shop/app.yaml");
    let network = PodNetwork::new(Topology::Routed)?;
    let node = network.node.netns();
    let hosts = hosts(&network, &app)?;
    let live = node.dir().join("live");
    fs::create_dir(&live)?;
    let labelled = fs::read_to_string(&app)?.replacen(NAMESPACE, &format!("{NAMESPACE}{LABEL}"), 1);
    fs::write(live.join("app.yaml"), labelled)?;
    let spec = AgentSpec::new(node, fairlead).manifests(&live);
    let agent = spec.start();
    agent.wait_ready();
    let command = |arguments: &str| {
        let mut command = node.command(fairlead);
        command.args(arguments.split(' ')).current_dir(node.dir());
        command
    };

    page.step("Policies from traffic")?;
    page.text("The shop again, with no policy. Its namespace has the label fairlead/record=true, and a visitor uses it.")?;
    let record = wait_for("the calls to be recorded", TIMEOUT, || {
        let all_work = USED.iter().all(|used| call(&hosts, *used).unwrap_or(false));
        let record = run(command("flows -o json --state-dir").arg(spec.state_dir()));
        // The visitor comes over IPv4 and IPv6, which makes two flows.
        (all_work && record.matches("\"verdict\"").count() > USED.len()).then_some(record)
    });
    fs::write(node.dir().join("flows.json"), record)?;
    page.command(
        "fairlead flows --state-dir state",
        &run(command("flows --state-dir").arg(spec.state_dir())),
    )?;
    page.text("On a cluster, `fairlead suggest -n shop` is enough. With none here, we pass it files:")?;
    page.command("fairlead flows --state-dir state -o json > flows.json", "")?;
    let suggest = "suggest -n shop -f live --flows flows.json";
    let policies = run(&mut command(suggest));
    let shown = policies
        .split("---\n")
        .filter(|part| part.contains("name: allow-db") || !part.contains("name: allow-"));
    page.command(&format!("fairlead {suggest} > policies.yaml"), "")?;
    page.text(
        "It has a policy for each pod. Here are its header, the database's policy and the default deny:",
    )?;
    page.block(Vec::from_iter(shown).join("---\n").lines())?;

    ensure!(call(&hosts, NEW)?, "a new call failed with no policy");
    write_then_rename(live.join("policies.yaml"), &policies);
    page.command("mv policies.yaml live", "")?;
    wait_until("a new call to be dropped", TIMEOUT, || {
        call(&hosts, NEW).is_ok_and(|connects| !connects)
    });
    page.text("Real TCP connections, now that the policies are in force:")?;
    let mut table = vec![format!(
        "{:<10}{:<10}{:<7}{:<11}Result",
        "From", "To", "Port", "Flow"
    )];
    for (client, server, port) in USED {
        ensure!(
            call(&hosts, (client, server, port))?,
            "{client} → {server} was dropped"
        );
        table.push(format!("{client:<10}{server:<10}{port:<7}recorded   connects"));
    }
    let (client, server, port) = NEW;
    table.push(format!("{client:<10}{server:<10}{port:<7}new        dropped"));
    page.block(table)?;

    page.text("The record names the policies responsible:")?;
    let denied = wait_for("the denial to be recorded", TIMEOUT, || {
        let denied = run(command("flows --denied --state-dir").arg(spec.state_dir()));
        denied.contains("shop/default-deny").then_some(denied)
    });
    Ok(page.command("fairlead flows --denied --state-dir state", &denied)?)
}
