//! A ClusterNetworkPolicy from the examples, which overrides a namespace's policy and allows a domain name.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fairlead_testkit::dns::{Query, Record, Resolver};
use fairlead_testkit::pods::{Host, Outcome, PodNetwork, Topology, Traffic, send};
use fairlead_testkit::{AgentSpec, TIMEOUT, wait_until, write_then_rename};
use serde_json::json;

use crate::page::Page;

const LISTED: &str = "api.example.com";
const UNLISTED: &str = "www.example.org";
const TTL: u32 = 300;

pub(crate) fn show(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> Result<()> {
    let guardrail = examples.join("guardrails/saas-allow-list.yaml");
    let network = PodNetwork::new(Topology::Routed)?;
    let node = network.node.netns();
    let live = node.dir().join("live");
    let [web, coredns] = [1, 53].map(|number| network.pod(number));
    let [listed, unlisted] = [1, 2].map(|number| network.outside(number));
    let zone = [
        (LISTED, listed.addresses()[0]),
        (UNLISTED, unlisted.addresses()[0]),
    ];
    let _resolver = Resolver::start(&coredns, 53, move |name| {
        let known = zone.iter().filter(|(owner, _)| *owner == name);
        known
            .map(|(owner, address)| Record::address(owner, TTL, *address))
            .collect()
    });
    let resolver = coredns.addresses()[0];
    let look_up = |name| {
        let query = Query {
            timeout: Duration::from_secs(1),
            ..Query::new(resolver, name)
        };
        web.netns().enter(|| query.send()).is_ok()
    };

    page.step("A guardrail overrides a namespace's policy, and allows a name")?;
    page.text("Here the shop's owner allows all egress. A scripted DNS server stands in for CoreDNS.")?;
    fs::create_dir(&live)?;
    fs::write(live.join("shop.yaml"), manifests(&web, &coredns))?;
    let agent = AgentSpec::new(node, fairlead)
        .manifests(&live)
        .flag("--trusted-resolvers", resolver.to_string())
        .start();
    page.command(
        &format!("fairlead agent --node n1 --manifests live --trusted-resolvers {resolver} &"),
        "",
    )?;
    agent.wait_ready();
    let before = [connects(&web, &listed)?, connects(&web, &unlisted)?];

    write_then_rename(live.join("guardrail.yaml"), fs::read(&guardrail)?);
    page.command(&format!("cp {} live/guardrail.yaml", guardrail.display()), "")?;
    wait_until("the guardrail to take effect", TIMEOUT, || {
        connects(&web, &unlisted).is_ok_and(|passed| !passed)
    });
    let by_address = [connects(&web, &listed)?, connects(&web, &unlisted)?];
    wait_until("the agent to read DNS answers", TIMEOUT, || {
        look_up(UNLISTED) && agent.metric("fairlead_dns_answers_held_total") > Some(0.0)
    });
    wait_until("an answer for the listed name", TIMEOUT, || look_up(LISTED));
    let by_name = [connects(&web, &listed)?, connects(&web, &unlisted)?];

    page.text(format!(
        "The guardrail lists {LISTED}. Real TCP connections from shop/web to port 443:"
    ))?;
    let row = |cells: [&str; 4]| format!("{:<18}{:<11}{:<20}{}", cells[0], cells[1], cells[2], cells[3]);
    let word = |passed| if passed { "connects" } else { "dropped" };
    let rows = [LISTED, UNLISTED].into_iter().enumerate();
    let rows = rows.map(|(at, name)| row([name, word(before[at]), word(by_address[at]), word(by_name[at])]));
    page.block(
        [row(["To", "Before", "After, no lookup", "After a lookup"])]
            .into_iter()
            .chain(rows),
    )?;
    ensure!(
        [before, by_address, by_name] == [[true, true], [false, false], [true, false]],
        "the guardrail did not do what it says"
    );

    let arguments = [
        "explain", "-f", "live", "--from", "shop/web", "--to", UNLISTED, "--port", "443",
    ];
    let explained = node
        .command(fairlead)
        .current_dir(node.dir())
        .args(arguments)
        .output()?;
    ensure!(
        explained.status.code() == Some(1),
        "explain disagrees: {explained:?}"
    );
    let command = format!("fairlead {}", arguments.join(" "));
    Ok(page.command(&command, &String::from_utf8_lossy(&explained.stdout))?)
}

fn manifests(web: &Host, coredns: &Host) -> String {
    let pod = |metadata, host: &Host| {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": "n1"},
            "status": {"phase": "Running", "podIP": host.addresses()[0]}})
    };
    let objects = [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system"}}),
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": {"egress": "restricted"}}}),
        pod(json!({"name": "web", "namespace": "shop"}), web),
        pod(
            json!({"name": "coredns", "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}}),
            coredns,
        ),
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"name": "allow-all", "namespace": "shop"},
            "spec": {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}}),
    ];
    objects.map(|object| format!("---\n{object}\n")).concat()
}

/// The pods have reported only their IPv4 addresses, which come first.
fn connects(client: &Host, server: &Host) -> Result<bool> {
    match send(&client.probes(server, Traffic::Tcp(443))[..1])[..] {
        [Outcome::Answered] => Ok(true),
        [Outcome::Dropped] => Ok(false),
        ref other => bail!("a connection ended with {other:?}"),
    }
}
