//! The SNAT role, on the NodeNetworkConfig in the examples.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Result, ensure};
use fairlead_testkit::iptables::{Iptables, NODE_IP, POD_IP, POD_SUBNET, Service, SnatNetwork, snat_rules};
use fairlead_testkit::{Agent, AgentSpec, DNS_IP, IMDS_IP, TIMEOUT, wait_until};

use crate::page::Page;

const CHAIN: &str = "SWIFT-POSTROUTING";
/// The network container's `primaryIP` in the examples, to which Azure CNI's rules translate DNS.
const OLD_SOURCE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 4);

pub(crate) fn show(fairlead: &Path, examples: &Path, page: &mut Page<'_>) -> Result<()> {
    let network = SnatNetwork::new()?;
    let iptables = Iptables::new(&network.node, "nft")?;
    let mut tour = Tour {
        fairlead,
        examples,
        network,
        iptables,
        page,
    };
    tour.old_node()?;
    let agent = tour.migrate()?;
    tour.translate()?;
    tour.repair(&agent)?;
    tour.stop(&agent)
}

struct Tour<'a, 'out> {
    fairlead: &'a Path,
    examples: &'a Path,
    network: SnatNetwork,
    iptables: Iptables,
    page: &'a mut Page<'out>,
}

impl Tour<'_, '_> {
    fn introduce(&mut self) -> io::Result<()> {
        self.page.text("Now the SNAT role, on a fresh node:")?;
        self.page.block([format!(
            "pod {POD_IP} ── node {NODE_IP} ── stand-ins for Azure's DNS ({DNS_IP}) and IMDS ({IMDS_IP})"
        )])?;
        self.page
            .text("A pod's DNS and IMDS traffic should reach Azure from the node's address.")
    }

    fn old_node(&mut self) -> Result<()> {
        self.page.step("A node as Azure CNI leaves it")?;
        self.introduce()?;
        let old = snat_rules(POD_SUBNET, OLD_SOURCE);
        let current = snat_rules(POD_SUBNET, NODE_IP);
        let mut lines = vec![":SWIFT - [0:0]".to_owned(), "-A POSTROUTING -j SWIFT".to_owned()];
        lines.extend([&current[2], &old[1], &old[0]].map(|rule| format!("-A SWIFT {rule}")));
        self.iptables.add_kubelet_hint();
        self.iptables.commit("nat", &lines);

        self.list_chain("POSTROUTING")?;
        self.page
            .text("The old SWIFT chain translates DNS to the wrong address:")?;
        self.probe(&[(Service::DnsUdp, OLD_SOURCE)])
    }

    fn migrate(&mut self) -> Result<Agent> {
        self.page.step("The agent migrates the SNAT chain")?;
        let agent = AgentSpec::new(&self.network.node, self.fairlead)
            .roles("snat")
            .manifests(self.examples)
            .start();
        let command = format!(
            "fairlead agent --node n1 --roles snat --manifests {} --listen {} \\\n    \
             --dns-ip {DNS_IP} --imds-ip {IMDS_IP} &",
            self.examples.display(),
            agent.listen()
        );
        self.page.command(&command, "")?;
        agent.wait_ready();
        self.page.command(
            &format!("curl {}/readyz", agent.listen()),
            &agent.get("/readyz").body,
        )?;

        self.page
            .text("In one transaction it filled its own chain and put the jump ahead of SWIFT's:")?;
        self.list_chain("POSTROUTING")?;
        self.list_chain(CHAIN)?;
        let jumps = self.iptables.rules("POSTROUTING");
        ensure!(
            jumps == ["-j SWIFT-POSTROUTING", "-j SWIFT"],
            "the jumps are in the wrong order"
        );
        ensure!(
            agent.metric("fairlead_snat_writes_total") == Some(1.0),
            "it was not one transaction"
        );
        Ok(agent)
    }

    fn translate(&mut self) -> Result<()> {
        self.page.step("Packets are translated")?;
        self.page
            .text("DNS and IMDS now see the node. Other traffic keeps the pod's address:")?;
        self.probe(&[
            (Service::DnsUdp, NODE_IP),
            (Service::DnsTcp, NODE_IP),
            (Service::Imds, NODE_IP),
            (Service::Unrelated, POD_IP),
        ])
    }

    fn repair(&mut self, agent: &Agent) -> Result<()> {
        const REPAIRS: &str = "fairlead_snat_drift_repairs_total";
        self.page.step("A flush is repaired")?;
        let before = self.iptables.rules(CHAIN);
        let flush = format!("-F {CHAIN}");
        self.page
            .command(&format!("iptables -t nat {flush}"), &self.iptables.nat(&flush))?;
        wait_until("the agent to repair the flush", TIMEOUT, || {
            agent.metric(REPAIRS) > Some(0.0)
        });
        ensure!(
            self.iptables.rules(CHAIN) == before,
            "the rules did not come back as they were"
        );

        self.page.text(format!(
            "The kernel tells the agent, which puts all {} rules back:",
            before.len()
        ))?;
        let metrics = agent.get("/metrics").body;
        let sample = metrics
            .lines()
            .find(|line| line.starts_with(REPAIRS))
            .unwrap_or_default();
        self.page.command(
            &format!("curl {}/metrics | grep ^fairlead_snat_drift", agent.listen()),
            sample,
        )?;
        self.probe(&[(Service::DnsUdp, NODE_IP)])
    }

    fn stop(&mut self, agent: &Agent) -> Result<()> {
        self.page.step("The rules outlive the agent")?;
        let status = agent.terminate();
        ensure!(status.success(), "the agent ended with {status}");
        self.page.text("After SIGTERM and a clean exit:")?;
        self.probe(&[(Service::DnsUdp, NODE_IP)])
    }

    fn list_chain(&mut self, chain: &str) -> io::Result<()> {
        self.page.command(
            &format!("iptables -t nat -S {chain}"),
            &self.iptables.nat(&format!("-S {chain}")),
        )
    }

    /// Opens a flow from the pod to each service, which must see the source given with it.
    fn probe(&mut self, expected: &[(Service, Ipv4Addr)]) -> Result<()> {
        let mut lines = Vec::new();
        for &(service, source) in expected {
            let name = service_name(service);
            let seen = self.network.source_seen_by(service);
            ensure!(seen == source, "{name} saw the source {seen} instead of {source}");
            lines.push(format!(
                "pod → {name:<12} arrives from {:<14}({})",
                seen.to_string(),
                owner(seen)
            ));
        }
        Ok(self.page.block(lines)?)
    }
}

fn service_name(service: Service) -> &'static str {
    match service {
        Service::DnsUdp => "DNS, udp/53",
        Service::DnsTcp => "DNS, tcp/53",
        Service::Imds => "IMDS, tcp/80",
        Service::Unrelated => "tcp/443",
    }
}

fn owner(address: IpAddr) -> &'static str {
    match address {
        IpAddr::V4(NODE_IP) => "the node",
        IpAddr::V4(POD_IP) => "the pod",
        _ => "the network container",
    }
}
