//! Checks what the ipam role would find at its start. The wireserver is not asked.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use fairlead_cns::config::Problem;
use fairlead_cns::state::{self, Endpoints, StateError};
use fairlead_ipam_controller::preflight;
use fairlead_model::pool_config::{Block, PoolConfig};
use fairlead_policy_analysis::text::count;
use fairlead_runtime::overview::{Overview, OverviewError};

use super::{skip_or, with_timeout};
use crate::{ClusterState, Finding, IpamOptions, Report, TIMEOUT};

/// Windows takes two seconds to refuse a connection, even on loopback.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub fn check(report: &mut Report, options: &IpamOptions, cluster: &ClusterState, state_dir: &Path) {
    let not_azure = (!options.is_from_azure()).then_some("only for --ipam-pool azure");
    report.add("cns-config", [skip_or(not_azure, || cns_config(options))]);
    report.add("pool", [pool(options, cluster)]);
    // The check's name is released.
    report.add("survey", [addresses_in_use()]);
    match not_azure {
        Some(reason) => report.add("azure-state", [Finding::skipped(reason)]),
        None => report.add("azure-state", state_files(options)),
    }
    let listener = match options.listen {
        Some(address) => listener(address, state_dir),
        None => Finding::skipped("CNS's API is not served"),
    };
    report.add("ipam-listen", [listener]);
}

fn cns_config(options: &IpamOptions) -> Finding {
    match (&options.cns_config, &options.cns_config_path) {
        (Err(error), _) if matches!(error.problem, Problem::Unsupported { .. }) => {
            Finding::failure(error, "leave ipam out of --roles")
        }
        (Err(error), _) => Finding::failure(error, "give --cns-config the file that Azure CNS runs with"),
        (Ok(_), Some(path)) => Finding::ok(format!(
            "fairlead has every mode that {} asks for",
            path.display()
        )),
        (Ok(_), None) => Finding::skipped("no --cns-config was given"),
    }
}

fn pool(options: &IpamOptions, cluster: &ClusterState) -> Finding {
    let node_state = match cluster.node() {
        Ok(node_state) => node_state,
        Err(reason) => return Finding::skipped(reason),
    };
    let Ok(Some(node)) = &node_state.found else {
        return Finding::skipped("the Node is not known");
    };
    let (source, fix) = if options.is_from_azure() {
        (
            "the NodeNetworkConfig has",
            "see `kubectl -n kube-system describe nodenetworkconfig`; outside Azure, pass --ipam-pool pod-cidrs",
        )
    } else {
        (
            "the Node's podCIDRs have",
            "run kube-controller-manager with --allocate-node-cidrs and a --cluster-cidr with room for pods",
        )
    };
    let network_config = match &node_state.network_config {
        Ok(config) => config.clone(),
        Err(error) => return Finding::failure(error, fix),
    };
    let config = preflight::first_pool_config(options.pool, &options.cns(), node.clone(), network_config);
    match config.as_ref().map(describe) {
        Ok(Some(sizes)) => Finding::ok(format!("{source} {sizes} for pods")),
        Ok(None) => Finding::warning(format!("{source} no address for pods yet"), fix),
        Err(awaited) => Finding::failure(format!("the role would wait for {awaited}"), fix),
    }
}

fn state_files(options: &IpamOptions) -> [Finding; 2] {
    let cns_owners =
        Endpoints::read(&options.endpoints_file).map(|found| found.unwrap_or_default().owners().len());
    let vnet_owners = state::vnet_owners(&options.vnet_file).map(|owners| owners.len());
    [
        state_file(&options.endpoints_file, cns_owners),
        state_file(&options.vnet_file, vnet_owners),
    ]
}

fn state_file(path: &Path, owners: Result<usize, StateError>) -> Finding {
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

fn addresses_in_use() -> Finding {
    let fix = match cfg!(windows) {
        true => {
            "run as an administrator or in a HostProcess pod, and check the service with `Get-Service hns`"
        }
        false => "run in the node's network with CAP_NET_ADMIN, on Linux 4.20 or later",
    };
    match with_timeout(preflight::scan) {
        Some(Ok(number)) => Finding::ok(format!("addresses that this node's sandboxes hold: {number}")),
        Some(Err(error)) => Finding::failure(error, fix),
        None => Finding::failure(
            format!(
                "the scan for IP addresses in use did not end within {} s",
                TIMEOUT.as_secs()
            ),
            fix,
        ),
    }
}

/// It connects to the port, because binding it even briefly could keep CNS or the agent from starting.
fn listener(address: SocketAddr, state_dir: &Path) -> Finding {
    if TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_err() {
        return Finding::ok(format!("nothing listens on {address}"));
    }
    match Overview::read(state_dir) {
        Ok(agent) if agent.ipam.is_some() => Finding::ok(format!(
            "{address} is served, and the running agent hands out the addresses"
        )),
        Ok(_) | Err(OverviewError::NotRunning(_)) => Finding::warning(
            format!("another program listens on {address}, and the ipam role stands by while it does"),
            "if that is Azure CNS, remove it once the agent is ready",
        ),
        // The kernel accepts connections for a frozen agent too. The `agent` check reports the failure.
        Err(_) => Finding::warning(
            format!("{address} is in use, possibly by the agent, whose status cannot be read"),
            "see the agent check below",
        ),
    }
}

/// Returns text such as "253 IPv4 and over 4294967295 IPv6 addresses", or `None` for an empty pool.
fn describe(config: &PoolConfig) -> Option<String> {
    let of_family = |(name, is_v4)| {
        let blocks = config.containers.iter().flat_map(|container| &container.blocks);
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
