//! The checks of the ipam role. None asks the wireserver.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use fairlead_agent::ipam_preflight as preflight;
use fairlead_cns::config::{Config, ConfigError, Problem};
use fairlead_cns::state::{self, Endpoints, StateError};
use fairlead_model::pool_config::{Block, PoolConfig};
use fairlead_runtime::overview::Overview;

use super::api::Answers;
use super::report::{Finding, Report};
use super::{TIMEOUT, in_time, unless};
use crate::commands::ipam::PoolArgs;
use crate::text::count;

/// Windows takes two seconds to refuse a connection, even on loopback.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Ipam<'a> {
    args: &'a PoolArgs,
    /// The defaults, if the file is at fault.
    pub cns: Config,
    fault: Option<ConfigError>,
}

impl<'a> Ipam<'a> {
    pub fn new(args: &'a PoolArgs) -> Self {
        match args.read_cns_config() {
            Ok(cns) => Self {
                args,
                cns,
                fault: None,
            },
            Err(fault) => Self {
                args,
                cns: Config::default(),
                fault: Some(fault),
            },
        }
    }

    pub fn examine(&self, report: &mut Report, answers: &Answers, state_dir: &Path) {
        let not_azure = (!self.args.is_from_azure()).then_some("only for --ipam-pool azure");
        report.add("cns-config", [unless(not_azure, || self.config())]);
        report.add("pool", [self.pool(answers)]);
        report.add("survey", [survey()]);
        report.add(
            "azure-state",
            not_azure.map_or_else(|| self.files(), |why| vec![Finding::skipped(why)]),
        );
        let port = self.args.listen().map(|address| port(address, state_dir));
        report.add(
            "ipam-listen",
            [port.unwrap_or_else(|| Finding::skipped("CNS's API is not served"))],
        );
    }

    fn config(&self) -> Finding {
        match (&self.fault, &self.args.cns_config) {
            (Some(fault), _) if matches!(fault.problem, Problem::Unsupported { .. }) => {
                Finding::failure(fault, "leave ipam out of --roles")
            }
            (Some(fault), _) => {
                Finding::failure(fault, "give --cns-config the file that Azure CNS runs with")
            }
            (None, Some(path)) => Finding::ok(format!(
                "fairlead has every mode that {} asks for",
                path.display()
            )),
            (None, None) => Finding::skipped("no --cns-config was given"),
        }
    }

    fn pool(&self, answers: &Answers) -> Finding {
        let asked = match answers.node() {
            Ok(asked) => asked,
            Err(why) => return Finding::skipped(why),
        };
        let Ok(Some(node)) = &asked.found else {
            return Finding::skipped("the Node is not known");
        };
        let (source, mend) = match self.args.is_from_azure() {
            true => (
                "the NodeNetworkConfig has",
                "see `kubectl -n kube-system describe nodenetworkconfig`; outside Azure, pass --ipam-pool pod-cidrs",
            ),
            false => (
                "the Node's podCIDRs have",
                "run kube-controller-manager with --allocate-node-cidrs and a --cluster-cidr with room for pods",
            ),
        };
        let supply = asked.network_config.clone().and_then(|config| {
            preflight::first_pool_config(self.args.pool(), &self.cns, node.clone(), config)
                .map_err(|awaited| format!("the role would wait for {awaited}"))
        });
        match supply.as_ref().map(describe) {
            Ok(Some(sizes)) => Finding::ok(format!("{source} {sizes} for pods")),
            Ok(None) => Finding::warning(format!("{source} no address for pods yet"), mend),
            Err(cause) => Finding::failure(cause, mend),
        }
    }

    fn files(&self) -> Vec<Finding> {
        let (endpoints, vnet) = (self.args.endpoints_file(), self.args.vnet_file());
        let of_cns = Endpoints::read(&endpoints).map(|found| found.unwrap_or_default().owners().len());
        let of_vnet = state::vnet_owners(&vnet).map(|owners| owners.len());
        vec![file(&endpoints, of_cns), file(&vnet, of_vnet)]
    }
}

fn file(path: &Path, owners: Result<usize, StateError>) -> Finding {
    match owners {
        Ok(_) if !path.exists() => Finding::skipped(format!("there is no {}", path.display())),
        Ok(owners) => Finding::ok(format!("{} names {}", path.display(), count(owners, "owner"))),
        Err(error) if error.is_damage() => Finding::warning(
            error,
            "none is needed: the agent holds back each address that a Pod or the node shows to be in use",
        ),
        Err(error) => Finding::failure(error, "make it a file that the agent may read"),
    }
}

fn survey() -> Finding {
    let mend = match cfg!(windows) {
        true => {
            "run as an administrator or in a HostProcess pod, and check the service with `Get-Service hns`"
        }
        false => "run in the node's network with CAP_NET_ADMIN, on Linux 4.20 or later",
    };
    match in_time(preflight::survey) {
        Some(Ok(number)) => Finding::ok(format!("addresses that this node's sandboxes hold: {number}")),
        Some(Err(error)) => Finding::failure(error, mend),
        None => Finding::failure(
            format!("the survey did not end within {} s", TIMEOUT.as_secs()),
            mend,
        ),
    }
}

/// By connecting: to bind it, even for a moment, could keep CNS or the agent from starting.
fn port(address: SocketAddr, state_dir: &Path) -> Finding {
    if TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_err() {
        Finding::ok(format!("nothing listens on {address}"))
    } else if Overview::read(state_dir).is_ok_and(|agent| agent.ipam.is_some()) {
        Finding::ok(format!(
            "{address} is served, and the running agent hands out the addresses"
        ))
    } else {
        Finding::warning(
            format!("another program listens on {address}, and the ipam role stands by while it does"),
            "if that is Azure CNS, remove it once the agent is ready",
        )
    }
}

/// Such as "253 IPv4 and over 4294967295 IPv6 addresses". `None` if there are none.
fn describe(supply: &PoolConfig) -> Option<String> {
    let of_family = |(name, is_v4)| {
        let blocks = supply.containers.iter().flat_map(|container| &container.blocks);
        let sizes = blocks
            .filter(|block| block.addresses.start().is_ipv4() == is_v4)
            .map(size);
        match u32::try_from(sizes.fold(0, u128::saturating_add)) {
            Ok(0) => None,
            Ok(total) => Some(format!("{total} {name}")),
            Err(_) => Some(format!("over {} {name}", u32::MAX)),
        }
    };
    let sizes: Vec<_> = [("IPv4", true), ("IPv6", false)]
        .into_iter()
        .filter_map(of_family)
        .collect();
    (!sizes.is_empty()).then(|| format!("{} addresses", sizes.join(" and ")))
}

fn size(block: &Block) -> u128 {
    let number = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    (number(block.addresses.end()) - number(block.addresses.start())).saturating_add(1)
}
