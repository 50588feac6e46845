//! Runs the checks in the order of the report, and skips those that the roles or the platform do not need.

mod agent;
mod cluster;
mod cluster_policy;
mod conflicting_agents;
mod dns;
mod host;
mod ipam;

use std::net::IpAddr;
use std::sync::mpsc;

use fairlead_hns::{DirectServerReturn, Hcn, HcnError, Job, JobResult};
use fairlead_iptables::Error as IptablesError;
use fairlead_model::ports::Ports;
use fairlead_nft::probe::{self, ChainName};
use fairlead_snat::{BackendChoice, Mode, Reconciler};

use crate::options::Roles;
use crate::{ClusterState, Finding, IS_LINUX, Options, Report, TIMEOUT};

/// The released name of the check for conflicting agents.
const CONFLICTING_AGENTS: &str = "rivals";
const INTERFACE_CHECKS: [&str; 3] = ["bridges", "cilium", "node-local-dns"];

pub fn run_checks(options: &Options, state: &ClusterState) -> Report {
    let roles = options.roles();
    let mut report = Report::default();
    let chains = check_host(&mut report, roles, &options.allow_to_node, state);
    report.add("api-server", [cluster::server(state)]);
    report.add("rbac", [cluster::rights(state)]);
    report.add("node", [cluster::node(state, roles)]);
    if roles.policy {
        report.add("cluster-policy", cluster_policy::check(state));
        report.add("policy-kinds", cluster::policy_kinds(state));
        report.unsupported = state
            .unsupported()
            .and_then(|listed| listed.as_ref().ok().cloned());
    }
    if let Some(ipam) = &options.ipam {
        ipam::check(&mut report, ipam, state, &options.state_dir);
    }
    report.add(
        CONFLICTING_AGENTS,
        conflicting_agents::check(roles, state.pods(), chains.as_deref()),
    );
    let expected = agent::Expected {
        node: options.node.as_deref(),
        roles: roles.names(),
    };
    report.add(
        "agent",
        agent::check(&options.state_dir, &expected, chains.as_deref()),
    );
    report
}

/// Checks the kernel, iptables and HNS. Returns the node's chains, if they can be read.
fn check_host(
    report: &mut Report,
    roles: Roles,
    allow_to_node: &Ports,
    state: &ClusterState,
) -> Option<Vec<ChainName>> {
    let not_linux = (!IS_LINUX).then_some("only for Linux");
    let not_policy = (!roles.policy).then_some("only for the policy role");
    if let Some(hcn) = fairlead_hns::system() {
        report.add(
            "hns",
            [skip_or(not_policy, || host::hns(count_endpoints(hcn.clone())))],
        );
        let detect = move || with_timeout(move || DirectServerReturn::detect(&*hcn));
        report.add(
            "direct-server-return",
            [skip_or(not_policy, || host::direct_server_return(detect()))],
        );
    }
    let chains = probe::chains();
    report.add(
        "capability",
        [skip_or(not_linux, || host::capability(chains.as_ref().err()))],
    );

    let unneeded = not_linux.or(not_policy);
    let is_refused = matches!(chains, Err(fairlead_nft::Error::Capability { .. }));
    let forbidden = is_refused.then_some("cannot be checked without CAP_NET_ADMIN");
    report.add(
        "kernel",
        [skip_or(unneeded.or(forbidden), || {
            host::kernel(probe::rules(allow_to_node))
        })],
    );
    report.add(
        "conntrack",
        [skip_or(unneeded.or(forbidden), || {
            host::conntrack(probe::conntrack())
        })],
    );
    let only_ipam = (!roles.policy).then_some("only for the policy and snat roles");
    let no_iptables = not_linux.or(only_ipam).filter(|_| !roles.snat).or(forbidden);
    report.add(
        "iptables",
        [skip_or(no_iptables, || host::iptables(choose_backend(), roles))],
    );

    match unneeded {
        Some(reason) => {
            for name in INTERFACE_CHECKS {
                report.add(name, [Finding::skipped(reason)]);
            }
        }
        None => check_interfaces(report, allow_to_node, state),
    }

    let in_filter = |chain| ChainName {
        table: "filter".into(),
        chain,
    };
    let chains = chains.ok().filter(|_| roles.policy)?;
    let legacy = fairlead_iptables::legacy_chains("filter").unwrap_or_else(|error| {
        // The `iptables` check reports missing programs.
        if !matches!(
            error,
            IptablesError::NotInstalled | IptablesError::BackendNotInstalled(_)
        ) {
            report.add(
                CONFLICTING_AGENTS,
                [Finding::skipped(format!(
                    "the legacy filter table was not read: {error}"
                ))],
            );
        }
        Vec::new()
    });
    Some(
        chains
            .into_iter()
            .chain(legacy.into_iter().map(in_filter))
            .collect(),
    )
}

fn check_interfaces(report: &mut Report, allow_to_node: &Ports, state: &ClusterState) {
    let addresses: Vec<IpAddr> = state
        .pods()
        .unwrap_or_default()
        .iter()
        .filter(|pod| pod.is_on_pod_network())
        .flat_map(|pod| pod.addresses.iter().copied())
        .collect();
    let interfaces = match probe::interfaces(&addresses) {
        Ok(interfaces) => interfaces,
        Err(error) => {
            for name in INTERFACE_CHECKS {
                report.add(name, [unchecked(&error)]);
            }
            return;
        }
    };
    report.add("bridges", host::bridges(&interfaces, !addresses.is_empty()));
    report.add("cilium", [host::cilium(&interfaces)]);
    let dns = match dns::listeners() {
        Ok(listeners) => dns::check(
            &listeners,
            &interfaces.names,
            &state.node_addresses(),
            allow_to_node,
        ),
        Err(error) => unchecked(error),
    };
    report.add("node-local-dns", [dns]);
}

/// A check that the node needs counts as failed if it cannot be made.
fn unchecked(reason: impl std::fmt::Display) -> Finding {
    Finding::failure(
        format!("cannot be checked: {reason}"),
        "run in the node's network, with /proc and netlink",
    )
}

fn skip_or(skip_reason: Option<&str>, check: impl FnOnce() -> Finding) -> Finding {
    skip_reason.map_or_else(check, Finding::skipped)
}

/// A dry run makes the choice, and also shows that the chosen back end can be read.
fn choose_backend() -> Result<Option<BackendChoice>, fairlead_iptables::Error> {
    let report = Reconciler::new(None)?.converge(&[], None, Mode::DryRun);
    report.failure.map_or(Ok(report.choice), Err)
}

/// Returns `None` if HNS does not answer.
fn count_endpoints(hcn: std::sync::Arc<dyn Hcn>) -> Option<Result<usize, HcnError>> {
    let JobResult::Listed(endpoints) = with_timeout(move || Job::List.run(&*hcn))? else {
        return None;
    };
    Some(endpoints.map(|endpoints| endpoints.len()))
}

/// Calls into HNS cannot be cancelled, so a thread that takes too long is left behind.
fn with_timeout<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::spawn(move || _ = sender.send(work()));
    answer.recv_timeout(TIMEOUT).ok()
}
