//! `fairlead agent`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::ValueEnum;
use fairlead_agent::{Config, PolicyConfig, Role, Source};
use fairlead_model::mode::{Mode, Modes};
use fairlead_source::cluster::Connection;

use super::cni::CniArgs;
use super::node::NodeTrafficArgs;
use super::snat::SnatOptions;
use crate::logging::LogArgs;
use crate::output::Answer;

pub const STATE_DIR: &str = if cfg!(windows) { r"C:\ProgramData\fairlead" } else { "/var/lib/fairlead" };
/// Calls into HNS cannot be cancelled, so the exit waits only this long for them.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const LONGEST_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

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

    /// [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The API server's URL, in place of the one that the kubeconfig or the pod is given
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,

    /// Read this file or folder instead of a cluster, and again when it changes; may repeat
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "api_server"])]
    manifests: Vec<PathBuf>,

    /// Where to keep saved state and the lock against a second agent
    #[arg(long, value_name = "FOLDER", default_value = STATE_DIR)]
    state_dir: PathBuf,

    /// Serve /healthz, /readyz and /metrics here, such as 127.0.0.1:9490
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,

    #[command(flatten, next_help_heading = "Policy role")]
    node_traffic: NodeTrafficArgs,

    /// enforce, audit (let everything pass, and report what would not) or off; the Node's label
    /// fairlead/mode overrides it
    #[arg(long, default_value = "enforce")]
    mode: Mode,

    /// In audit mode, audit only these namespaces and enforce the others
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    audit_namespaces: Vec<String>,

    /// How long to gather changes of peer pods into one HNS write, which can reset connections
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    peer_coalesce: Duration,

    /// How long to go on watching other nodes' pods after the last policy that needed them
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    peer_watch_linger: Duration,

    /// How often to check HNS for drift, or on Linux for a datapath that bypasses nftables
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    resync: Duration,

    #[command(flatten, next_help_heading = "CNI plugin (policy role, Linux)")]
    cni: CniArgs,

    #[command(flatten, next_help_heading = "SNAT role")]
    snat: SnatOptions,

    #[command(flatten)]
    logs: LogArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum RoleName {
    /// Enforce NetworkPolicy with nftables (Linux) or HNS ACLs (Windows)
    Policy,
    /// Keep the SWIFT-POSTROUTING chain and its jump (Linux)
    Snat,
}

pub fn run(args: Args) -> anyhow::Result<Answer> {
    ensure!(!args.resync.is_zero(), "--resync must be above zero");
    ensure!(
        args.manifests.iter().all(|path| path.as_os_str() != "-"),
        "--manifests cannot be standard input, since the agent reads it again; give a file or a folder"
    );
    args.cni.check(args.roles.iter().any(|role| matches!(role, RoleName::Policy)))?;
    args.logs.install()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(fairlead_agent::run(args.into_config()));
    runtime.shutdown_timeout(EXIT_GRACE);
    result?;
    Ok(Answer::Yes)
}

impl Args {
    fn into_config(self) -> Config {
        let role = |name| match name {
            RoleName::Policy => Role::Policy,
            RoleName::Snat => Role::Snat,
        };
        Config {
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
            roles: self.roles.into_iter().map(role).collect(),
            state_dir: self.state_dir,
            listen: self.listen,
            policy: PolicyConfig {
                more_node_addresses: self.node_traffic.more_node_addresses(),
                allow_to_node: self.node_traffic.allow_to_node(),
                modes: Modes {
                    flag: self.mode,
                    label: None,
                    audit_namespaces: self.audit_namespaces.into_iter().collect(),
                },
                peer_coalesce: self.peer_coalesce,
                peer_watch_linger: self.peer_watch_linger,
                resync: self.resync,
            },
            snat: self.snat.into_config(),
            cni: self.cni.into_config(),
        }
    }
}

/// A name that no Node can have would select no pods, and leave them all open without a word.
pub(super) fn node_name(text: &str) -> Result<String, &'static str> {
    let is_valid = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    (!text.is_empty() && text.bytes().all(is_valid))
        .then(|| text.into())
        .ok_or("a Node's name has only lower-case letters, digits, '-' and '.'")
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= LONGEST_DURATION, "the most is 24h");
    Ok(duration)
}
