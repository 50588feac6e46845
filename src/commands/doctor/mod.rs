//! `fairlead doctor`

mod hns;
mod report;

use std::path::PathBuf;

use anyhow::ensure;
use fairlead_doctor::{ClusterState, IpamOptions, Options};
use fairlead_k8s::cluster::{Connection, TaintKey};

use self::report::Printable;
use super::agent::{RoleName, STATE_DIR, node_name};
use super::input::ClusterArgs;
use super::ipam::PoolArgs;
use super::node::ToNodeArgs;
use crate::output::{Answer, OutputArgs};
use crate::progress;

/// Check whether this node can run the agent, and say how to fix what is wrong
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
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    hns: hns::Args,

    #[command(flatten, next_help_heading = "IPAM role")]
    pool: PoolArgs,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    if args.hns.is_requested() {
        return hns::run(&args.hns, &args.output);
    }
    let options = args.options()?;
    let connection = Connection {
        server: args.api_server.clone(),
        ..args.cluster.connection()
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    // A credential plugin may prompt the user, so the progress line waits until it has run.
    let client = runtime.block_on(fairlead_doctor::connect(&connection))?;
    let cluster = progress::during("Asking the API server".into(), || {
        runtime.block_on(ClusterState::fetch(client, &options))
    });
    // Dropping the runtime would wait for a DNS lookup that hangs.
    runtime.shutdown_background();

    let report = progress::during("Examining the node".into(), || {
        fairlead_doctor::run_checks(&options, &cluster)
    });
    args.output.print(&Printable::new(&report))?;
    Ok(Answer::from(report.failures == 0))
}

impl Args {
    fn options(&self) -> anyhow::Result<Options> {
        let has = |role| self.roles.contains(&role);
        ensure!(
            self.remove_taint.is_none() || has(RoleName::Policy),
            "--remove-taint needs the policy role"
        );
        self.pool.check(has(RoleName::Ipam))?;
        Ok(Options {
            node: self.node.clone(),
            policy: has(RoleName::Policy),
            snat: has(RoleName::Snat),
            ipam: has(RoleName::Ipam).then(|| self.ipam_options()),
            removes_taint: self.remove_taint.is_some(),
            allow_to_node: self.to_node.ports(),
            state_dir: self.state_dir.clone(),
        })
    }

    fn ipam_options(&self) -> IpamOptions {
        IpamOptions {
            pool: self.pool.pool(),
            cns_config_path: self.pool.cns_config.clone(),
            cns_config: self.pool.read_cns_config(),
            listen: self.pool.listen(),
            endpoints_file: self.pool.endpoints_file(),
            vnet_file: self.pool.vnet_file(),
        }
    }
}
