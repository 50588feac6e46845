//! `fairlead doctor`. This file asks the node; the others judge the answers, and `api` asks the cluster.

mod agent;
mod api;
mod cluster;
mod dns;
mod hns;
mod host;
mod ipam;
mod report;
mod rivals;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use fairlead_hns::{Hcn, HcnError, Job, JobResult};
use fairlead_iptables::Error as IptablesError;
use fairlead_k8s::cluster::{Connection, Right, TaintKey};
use fairlead_model::pod::Pod;
use fairlead_model::ports::Ports;
use fairlead_nft::probe::{self, ChainName};
use fairlead_snat::{Choice, Mode, Reconciler};

use self::ipam::Ipam;
use self::report::{Finding, Report};
use super::agent::{RoleName, STATE_DIR, node_name};
use super::input::ClusterArgs;
use super::ipam::PoolArgs;
use super::node::ToNodeArgs;
use crate::output::{Answer, OutputArgs};
use crate::progress;

/// How long the API server, and HNS, may take to answer.
const TIMEOUT: Duration = Duration::from_secs(8);
const IS_LINUX: bool = cfg!(target_os = "linux");

/// Check whether this node can run the agent, and say how to mend what is wrong
#[derive(clap::Args)]
#[command(
    after_help = "Run it on the node, with the agent's privileges, credentials and options. Without --hns, it changes nothing.\n\n\
    Examples:\n  fairlead doctor --node n1 --roles policy,snat\n  fairlead doctor --hns -o json"
)]
pub struct Args {
    /// This node's name in Kubernetes; without it, the Node and its pods are not checked
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node: Option<String>,

    /// The jobs that the agent is to do
    #[arg(long, value_enum, value_delimiter = ',', default_value = "policy")]
    roles: Vec<RoleName>,

    #[command(flatten)]
    to_node: ToNodeArgs,

    /// The taint that the agent is to remove, which takes one more right
    #[arg(long, value_name = "KEY")]
    remove_taint: Option<TaintKey>,

    #[command(flatten)]
    cluster: ClusterArgs,

    /// The API server's URL, in place of the one that the kubeconfig or the pod is given
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,

    #[command(flatten)]
    output: OutputArgs,

    /// The state directory of an agent that may be running, whose status is then checked too
    #[arg(long, value_name = "FOLDER", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    hns: hns::Args,

    #[command(flatten, next_help_heading = "IPAM role")]
    pool: PoolArgs,
}

#[derive(Clone, Copy)]
struct Roles {
    policy: bool,
    snat: bool,
    /// The ipam role, with a pool from Azure.
    replaces_cns: bool,
}

impl Args {
    fn rights(&self, roles: Roles, ipam: Option<&Ipam<'_>>) -> Vec<Right> {
        let wanted = [
            roles.policy.then(Right::of_policy_role),
            roles.snat.then(Right::of_snat_role),
            ipam.map(|ipam| Right::of_ipam_role(roles.replaces_cns, ipam.cns.subnet_scarcity)),
            self.remove_taint.as_ref().map(|_| vec![Right::PATCH_NODE]),
        ];
        let mut rights: Vec<_> = wanted.into_iter().flatten().flatten().collect();
        rights.sort();
        rights.dedup();
        rights
    }
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    if args.hns.is_asked_for() {
        return hns::run(&args.hns, &args.output);
    }
    let has = |role| args.roles.contains(&role);
    anyhow::ensure!(
        args.remove_taint.is_none() || has(RoleName::Policy),
        "--remove-taint needs the policy role"
    );
    args.pool.check(has(RoleName::Ipam))?;
    let ipam = has(RoleName::Ipam).then(|| Ipam::new(&args.pool));
    let roles = Roles {
        policy: has(RoleName::Policy),
        snat: has(RoleName::Snat) || (IS_LINUX && ipam.as_ref().is_some_and(|ipam| ipam.cns.program_snat)),
        replaces_cns: ipam.is_some() && args.pool.is_from_azure(),
    };
    let connection = Connection {
        server: args.api_server.clone(),
        ..args.cluster.connection()
    };
    let rights = args.rights(roles, ipam.as_ref());
    let answers = api::ask(&connection, &rights, args.node.as_deref(), roles)?;
    let report = progress::during("Examining the node".into(), || {
        let mut report = Report::default();
        let chains = examine_node(
            &mut report,
            roles,
            &args.to_node.ports(),
            answers.pods().unwrap_or_default(),
        );
        report.add("api-server", [cluster::server(&answers)]);
        report.add("rbac", [cluster::rights(&answers)]);
        report.add("node", [cluster::node(&answers, roles)]);
        if roles.policy {
            report.add("policy-kinds", cluster::policy_kinds(&answers));
            report.unsupported = answers.unsupported().and_then(|listed| listed.clone().ok());
        }
        ipam.iter()
            .for_each(|ipam| ipam.examine(&mut report, &answers, &args.state_dir));
        report.add("rivals", rivals::judge(roles, answers.pods(), chains.as_deref()));
        let names = [
            ("policy", roles.policy),
            ("snat", roles.snat),
            ("ipam", ipam.is_some()),
        ];
        let expected = agent::Expected {
            node: args.node.as_deref(),
            roles: names
                .into_iter()
                .filter(|(_, is_wanted)| *is_wanted)
                .map(|(name, _)| name)
                .collect(),
        };
        report.add(
            "agent",
            agent::examine(&args.state_dir, &expected, chains.as_deref()),
        );
        report
    });
    args.output.print(&report)?;
    Ok(Answer::from(report.failures == 0))
}

/// Returns the node's chains, if they can be read.
fn examine_node(
    report: &mut Report,
    roles: Roles,
    allow_to_node: &Ports,
    pods: &[Pod],
) -> Option<Vec<ChainName>> {
    let not_linux = (!IS_LINUX).then_some("only for Linux");
    let not_policy = (!roles.policy).then_some("only for the policy role");
    if let Some(hcn) = fairlead_hns::system() {
        report.add("hns", [unless(not_policy, || host::hns(count_endpoints(hcn)))]);
    }
    let chains = probe::chains();
    report.add(
        "capability",
        [unless(not_linux, || host::capability(chains.as_ref().err()))],
    );

    let unneeded = not_linux.or(not_policy);
    let is_refused = matches!(chains, Err(fairlead_nft::Error::Capability { .. }));
    let forbidden = is_refused.then_some("cannot be checked without CAP_NET_ADMIN");
    report.add(
        "kernel",
        [unless(unneeded.or(forbidden), || {
            host::kernel(probe::rules(allow_to_node))
        })],
    );
    report.add(
        "conntrack",
        [unless(unneeded.or(forbidden), || {
            host::conntrack(probe::conntrack())
        })],
    );
    let only_ipam = (!roles.policy).then_some("only for the policy and snat roles");
    let no_iptables = not_linux.or(only_ipam).filter(|_| !roles.snat).or(forbidden);
    report.add(
        "iptables",
        [unless(no_iptables, || host::iptables(choose_backend(), roles))],
    );

    let pods = pods.iter().filter(|pod| pod.is_on_pod_network());
    let addresses: Vec<IpAddr> = pods.flat_map(|pod| pod.addresses.iter().copied()).collect();
    let interfaces = unneeded.map_or_else(
        || probe::interfaces(&addresses).map_err(|error| error.to_string()),
        |why| Err(why.into()),
    );
    match &interfaces {
        Ok(interfaces) => {
            report.add("bridges", host::bridges(interfaces, !addresses.is_empty()));
            report.add("cilium", [host::cilium(interfaces)]);
            let judge = |listeners: Vec<_>| dns::judge(&listeners, &interfaces.names, allow_to_node);
            report.add("node-local-dns", [dns::listeners().map_or_else(unchecked, judge)]);
        }
        Err(why) => {
            for name in ["bridges", "cilium", "node-local-dns"] {
                report.add(
                    name,
                    [if unneeded.is_some() {
                        Finding::skipped(why)
                    } else {
                        unchecked(why)
                    }],
                );
            }
        }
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
                "rivals",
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

/// A check that the node needs, and that could not be made.
fn unchecked(why: impl std::fmt::Display) -> Finding {
    Finding::failure(
        format!("cannot be checked: {why}"),
        "run in the node's network, with /proc and netlink",
    )
}

fn unless(why_not: Option<&str>, check: impl FnOnce() -> Finding) -> Finding {
    why_not.map_or_else(check, Finding::skipped)
}

/// By a dry run, which also shows that the chosen back end can be read.
fn choose_backend() -> Result<Option<Choice>, fairlead_iptables::Error> {
    let report = Reconciler::new(None)?.converge(&[], None, Mode::DryRun);
    report.failure.map_or(Ok(report.choice), Err)
}

/// `None` if HNS does not answer.
fn count_endpoints(hcn: std::sync::Arc<dyn Hcn>) -> Option<Result<usize, HcnError>> {
    let JobResult::Listed(endpoints) = in_time(move || Job::List.run(&*hcn))? else {
        return None;
    };
    Some(endpoints.map(|endpoints| endpoints.len()))
}

/// Calls into HNS cannot be cancelled, so a thread that takes too long is left behind.
fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::spawn(move || _ = sender.send(work()));
    answer.recv_timeout(TIMEOUT).ok()
}
