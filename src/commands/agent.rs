//! `fairlead agent`

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{ArgMatches, ValueEnum};
use fairlead_agent::{Config, PolicyConfig, Role, Source};
use fairlead_k8s::cluster::{Connection, TaintKey};
use fairlead_model::mode::{Mode, Modes};

use super::cni::CniArgs;
use super::ipam::IpamArgs;
use super::node::NodeTrafficArgs;
use super::snat::SnatOptions;
use super::unused_flags;
use crate::logging::LogArgs;
use crate::output::Answer;

pub const STATE_DIR: &str = if cfg!(windows) {
    r"C:\ProgramData\fairlead"
} else {
    "/var/lib/fairlead"
};
/// Calls into HNS cannot be cancelled, so the exit waits only this long for them.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

/// Run on a node, and keep its rules as the cluster or the manifests want them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead agent --node n1 --roles snat --listen 127.0.0.1:9490")]
pub struct Args {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node: String,

    /// The jobs to do
    #[arg(long, value_enum, value_delimiter = ',', default_value = "policy")]
    roles: Vec<RoleName>,

    /// The kubeconfig of the node's cluster [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The API server's URL, in place of the one that the kubeconfig or the pod is given
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,

    /// Read this file or directory instead of a cluster, and again when it changes; may repeat
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "api_server"])]
    manifests: Vec<PathBuf>,

    /// Where to keep saved state and the lock against a second agent
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    /// Serve /healthz, /readyz and /metrics here, such as 127.0.0.1:9490
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,

    /// Serve the status and the flow record on this loopback address, such as 127.0.0.1:9590, for port forwarding
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = loopback_address)]
    query_address: Option<SocketAddr>,

    #[command(flatten, next_help_heading = "Policy role")]
    node_traffic: NodeTrafficArgs,

    /// enforce, audit (let everything pass, and report what would not) or off; the Node's label
    /// fairlead/mode overrides it
    #[arg(long, default_value = "enforce")]
    mode: Mode,

    /// In audit mode, audit only these namespaces and enforce the others; needs --mode
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace_name)]
    audit_namespaces: Vec<String>,

    /// Let the pods of these namespaces send from any address, as VPN gateways and virtual machines do.
    /// They can then pass for any peer (Linux)
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace_name)]
    source_check_exempt_namespaces: Vec<String>,

    /// IP addresses of resolvers whose answers count for domainNames rules, besides the Service
    /// kube-system/kube-dns and a node-local cache (Linux)
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    trusted_resolvers: Vec<IpAddr>,

    /// How long past its TTL an address stays allowed by a domainNames rule (Linux)
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    dns_grace: Duration,

    /// What to do while Azure NPM enforces on this node
    #[arg(long, value_enum, value_name = "ACTION", default_value = "stand-by")]
    beside_npm: BesideNpm,

    /// How long to go on standing by once NPM has stopped, unless a pod needs new rules
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    npm_grace: Duration,

    /// Remove this taint from the Node once the policy role and any CNI installer are ready
    #[arg(long, value_name = "KEY", conflicts_with = "manifests")]
    remove_taint: Option<TaintKey>,

    /// How long to gather changes of peer pods into one HNS write, which can reset connections
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    peer_coalesce: Duration,

    /// How long to go on watching other nodes' pods after the last policy that needed them
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    peer_watch_linger: Duration,

    /// How often to check HNS for drift, or on Linux NPM's rules and whether traffic bypasses nftables
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    resync: Duration,

    #[command(flatten, next_help_heading = "CNI plugin")]
    cni: CniArgs,

    #[command(flatten, next_help_heading = "SNAT role")]
    snat: SnatOptions,

    #[command(flatten, next_help_heading = "IPAM role")]
    ipam: IpamArgs,

    #[command(flatten)]
    logs: LogArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum RoleName {
    /// Enforce NetworkPolicy with nftables (Linux) or HNS ACLs (Windows)
    Policy,
    /// Keep the SWIFT-POSTROUTING chain and its jump (Linux)
    Snat,
    /// Hand out pod addresses, as Azure CNS does
    Ipam,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BesideNpm {
    /// Leave policy to it, and take over when it goes
    StandBy,
    /// Enforce too. On Windows, the two then overwrite each other's ACLs
    Enforce,
}

pub fn run(args: Args, matches: &ArgMatches) -> anyhow::Result<Answer> {
    ensure!(
        args.audit_namespaces.is_empty() || unused_flags::is_given(matches, "mode"),
        "--audit-namespaces needs --mode audit; to limit only an audit that a Node's label starts, give --mode enforce"
    );
    ensure!(!args.resync.is_zero(), "--resync must be above zero");
    ensure!(
        args.manifests.iter().all(|path| path.as_os_str() != "-"),
        "--manifests cannot be standard input, since the agent reads it again; give a file or a directory"
    );
    let has_policy_role = args.roles.contains(&RoleName::Policy);
    ensure!(
        args.remove_taint.is_none() || has_policy_role,
        "--remove-taint needs the policy role"
    );
    args.cni
        .check(has_policy_role, args.roles.contains(&RoleName::Ipam))?;
    args.logs.install()?;
    let config = args.into_config()?;
    unused_flags::warn(matches, &config);
    run_to_end(fairlead_agent::run(config))??;
    Ok(Answer::Yes)
}

pub(super) fn run_to_end<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_timeout(EXIT_GRACE);
    Ok(result)
}

impl Args {
    fn into_config(self) -> anyhow::Result<Config> {
        let role = |name| match name {
            RoleName::Policy => Role::Policy,
            RoleName::Snat => Role::Snat,
            RoleName::Ipam => Role::Ipam,
        };
        let mut roles: BTreeSet<_> = self.roles.into_iter().map(role).collect();
        let ipam = self.ipam.into_config(roles.contains(&Role::Ipam), &self.cni)?;
        // CNS on Windows ignores the setting too.
        if ipam.cns.program_snat && !cfg!(windows) {
            roles.insert(Role::Snat);
        }
        // Manifests may not list every pod of the node, and the plugin would hold the others for ever.
        let installs_by_default = roles.contains(&Role::Policy) && self.manifests.is_empty();
        let cni = self.cni.into_config(installs_by_default, &self.state_dir)?;
        Ok(Config {
            node: self.node,
            source: if self.manifests.is_empty() {
                Source::Cluster(Connection {
                    kubeconfig: self.kubeconfig,
                    context: None,
                    server: self.api_server,
                })
            } else {
                Source::Manifests(self.manifests)
            },
            roles,
            state_dir: self.state_dir,
            listen: self.listen.or(ipam.cns.metrics_address),
            query_address: self.query_address,
            policy: PolicyConfig {
                more_node_addresses: self.node_traffic.more_node_addresses(),
                allow_to_node: self.node_traffic.allow_to_node(),
                modes: Modes {
                    flag: self.mode,
                    audit_namespaces: self.audit_namespaces.into_iter().collect(),
                    source_check_exempt: self.source_check_exempt_namespaces.into_iter().collect(),
                    ..Modes::default()
                },
                peer_coalesce: self.peer_coalesce,
                peer_watch_linger: self.peer_watch_linger,
                resync: self.resync,
                more_resolvers: self.trusted_resolvers.into_iter().collect(),
                dns_grace: self.dns_grace,
                npm_grace: (self.beside_npm == BesideNpm::StandBy).then_some(self.npm_grace),
                remove_taint: self.remove_taint,
            },
            snat: self.snat.into_config(),
            ipam,
            cni,
        })
    }
}

/// A name that no Node can have would select no pods, and leave them all open without a word.
pub(super) fn node_name(text: &str) -> Result<String, &'static str> {
    let is_valid = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    (!text.is_empty() && text.bytes().all(is_valid))
        .then(|| text.into())
        .ok_or("a Node's name has only lower-case letters, digits, '-' and '.'")
}

/// A name that no namespace can have would leave the intended one enforced.
fn namespace_name(text: &str) -> Result<String, &'static str> {
    let is_valid = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (!text.is_empty() && text.bytes().all(is_valid))
        .then(|| text.into())
        .ok_or("a namespace's name has one or more lower-case letters, digits and '-'")
}

fn loopback_address(text: &str) -> anyhow::Result<SocketAddr> {
    let address: SocketAddr = text.parse()?;
    ensure!(
        address.ip().is_loopback(),
        "it must be a loopback address, since this port asks for no credentials"
    );
    Ok(address)
}

pub(super) fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= MAX_DURATION, "the most is 24h");
    Ok(duration)
}
