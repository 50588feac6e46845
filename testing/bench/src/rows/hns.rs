//! Counts the writes of `fairlead.exe`, under Wine, to the stand-in for HNS. It times none of them.

mod compiler;

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fairlead_testkit::hns::{DIR_VARIABLE, Hns, Nic, presets};
use fairlead_testkit::{AgentSpec, Netns, Wine};

use super::Figures;
use crate::Context;
use crate::generator::Generator;
use crate::load::{self, CLIENT, Load, NODE, OPEN_PORT, PEER, SERVER, STRANGER};
use crate::report::{Figure, Target};

const PEERS: u8 = 100;
const ROLL: Duration = Duration::from_millis(990);

pub fn measure(context: &Context<'_>) -> Figures {
    let netns = Netns::new("windows")?;
    let wine = Wine::new(&netns)?;
    let hns = Hns::new(&netns.dir().join("hns"));
    let load = Load {
        pods: 0,
        ..Load::SMALL
    };
    let generator = Generator::start(&netns, load.objects());
    let run_pod = |app: &str, address: Ipv4Addr| {
        generator.put(load::probe_pod(
            &format!("{app}-{}", address.octets()[3]),
            app,
            NODE,
            address,
        ));
        hns.attach(&[&address.to_string()], presets::aks())
    };
    let run_pods = |app, first: u8| -> Vec<_> {
        (first..first + context.size(25, 2))
            .map(|host| run_pod(app, Ipv4Addr::new(198, 18, 0, host)))
            .collect()
    };
    let servers = run_pods("server", 1);
    let others = run_pods("client", 101);
    for address in [SERVER, CLIENT] {
        hns.attach(&[&address.to_string()], presets::aks());
    }
    // Adjacent addresses could be merged into one CIDR.
    let peer_address = |generation: u8, number: u8| Ipv4Addr::new(198, 19, generation, 2 * number);
    let peer = |generation, number| {
        load::probe_pod(
            &format!("peer-{generation}-{number}"),
            "client",
            "node-0",
            peer_address(generation, number),
        )
    };
    for number in 0..PEERS {
        generator.put(peer(0, number));
    }

    let spec = AgentSpec::from_command(&netns, &wine.fairlead()).env(DIR_VARIABLE, hns.dir());
    let agent = spec.kubeconfig(generator.kubeconfig()).start();
    agent.wait_ready();
    let verdicts = |allowed: Ipv4Addr, blocked: Ipv4Addr| {
        let lines = [
            format!("allow in {allowed} {OPEN_PORT}/udp"),
            format!("block in {blocked} {OPEN_PORT}/udp"),
        ];
        for nic in &servers {
            nic.wait_for(&lines);
        }
        // This is longer than the agent coalesces changes of peers.
        sleep(context.size(Duration::from_millis(2500), Duration::ZERO));
    };
    let writes = |nics: &[Nic]| nics.iter().map(|nic| nic.writes().len()).collect::<Vec<_>>();
    let max_since = |nics: &[Nic], before: &[usize]| {
        writes(nics)
            .iter()
            .zip(before)
            .map(|(now, before)| now - before)
            .max()
            .unwrap_or(0) as f64
    };
    verdicts(PEER, STRANGER);

    let before = writes(&servers);
    let others_before = writes(&others);
    generator.put(load.server_policy(true));
    verdicts(STRANGER, peer_address(1, 0));
    let for_an_edit = max_since(&servers, &before);

    let before = writes(&servers);
    let start = Instant::now();
    for number in 0..PEERS {
        sleep((ROLL * number.into() / PEERS.into()).saturating_sub(start.elapsed()));
        generator.put(peer(1, number));
        generator.delete(peer(0, number));
    }
    verdicts(peer_address(1, PEERS - 1), peer_address(0, PEERS - 1));
    let mut figures = vec![
        Figure::new(
            "a policy edit: most for a changed endpoint",
            for_an_edit,
            "writes",
        )
        .target(Target::AtMost(1.0)),
        Figure::new(
            format!("{PEERS} peers rolling in 1 s: most for an endpoint"),
            max_since(&servers, &before),
            "writes",
        )
        .target(Target::AtMost(3.0)),
        Figure::new(
            "both: most for an unchanged endpoint",
            max_since(&others, &others_before),
            "writes",
        ),
    ];
    drop(agent);
    figures.extend(compiler::measure(context));
    Ok(figures)
}
