//! `fairlead pre-delete`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use fairlead_k8s::cluster::{Cluster, Connection, Release, Rollout};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::agent::{duration, run_to_end};
use crate::output::{self, Answer};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The chart's hook: during `helm uninstall`, have its DaemonSets clean the nodes, and wait for them
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    /// The Helm release; nothing is changed unless Helm is uninstalling it
    #[arg(long, value_name = "NAME")]
    release: String,

    /// The release's namespace
    #[arg(long, value_name = "NAME")]
    namespace: String,

    /// The manifest of a DaemonSet that runs `fairlead uninstall`; may repeat
    #[arg(long, value_name = "JSON", required = true, value_parser = daemon_set)]
    daemon_set: Vec<DaemonSet>,

    /// The agents allocate IP addresses, so refuse, and say what to do first
    #[arg(long)]
    has_ipam: bool,

    /// How long to wait for the nodes
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = duration)]
    timeout: Duration,

    /// The kubeconfig of the release's cluster [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The API server's URL, if not the one that the pod is given
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
}

#[derive(Clone)]
struct DaemonSet {
    name: String,
    manifest: Value,
}

fn daemon_set(text: &str) -> anyhow::Result<DaemonSet> {
    let manifest: Value = serde_json::from_str(text)?;
    let name = manifest["metadata"]["name"].as_str().context("it has no name")?;
    Ok(DaemonSet {
        name: name.into(),
        manifest,
    })
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    run_to_end(clean_nodes(args))??;
    output::print(&"Every node is clean.\n")?;
    Ok(Answer::Yes)
}

async fn clean_nodes(args: &Args) -> anyhow::Result<()> {
    let Args {
        release: name,
        namespace,
        ..
    } = args;
    let helm = format!("helm -n {namespace}");
    let connection = Connection {
        kubeconfig: args.kubeconfig.clone(),
        context: None,
        server: args.api_server.clone(),
    };
    let release = Cluster::connect(&connection).await?.release(namespace, name);
    let clean_by_upgrade = format!("{helm} upgrade {name} CHART --reuse-values --set uninstall.enabled=true");
    // Whoever applies the rendered chart by other means may have started this Job too.
    let Some(revision) = release.revision_being_uninstalled().await? else {
        bail!(
            "no Secret in {namespace} shows that Helm is uninstalling {name}, so nothing was changed\n\
             to remove it: {clean_by_upgrade}\n\
             and once that has rolled out: {helm} uninstall {name} --no-hooks"
        );
    };
    // Helm upgrades no release that it has begun to uninstall.
    let keep = format!("{helm} rollback {name} {revision}");
    if args.has_ipam {
        bail!(
            "fairlead allocates the pods' IP addresses, and no new pod could start without it, so nothing was changed\n\
             first run: {keep}\n\
             and then, to remove it all the same: {clean_by_upgrade}"
        );
    }

    for set in &args.daemon_set {
        release.apply_daemon_set(&set.name, &set.manifest).await?;
    }
    let deadline = Instant::now() + args.timeout;
    loop {
        let unfinished = unfinished(&release, &args.daemon_set).await;
        if unfinished.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            bail!(
                "{}\n\
                 the other nodes' pods are now open, and these nodes are cleaned as soon as they can be\n\
                 to see which they are: kubectl -n {namespace} get pods -o wide -l app.kubernetes.io/instance={name}\n\
                 to wait again: {helm} uninstall {name}\n\
                 to leave them as they are: {helm} uninstall {name} --no-hooks\n\
                 to enforce policy again: {keep}",
                unfinished.join("\n")
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns a line for each DaemonSet that is not known to have cleaned all its nodes.
async fn unfinished(release: &Release, sets: &[DaemonSet]) -> Vec<String> {
    let mut lines = Vec::new();
    for DaemonSet { name, .. } in sets {
        match release.rollout(name).await {
            Ok(Rollout::Observed { done, nodes }) if done >= nodes => {}
            Ok(Rollout::Observed { done, nodes }) => {
                lines.push(format!("{name} has cleaned {done} of {nodes} nodes"))
            }
            Ok(Rollout::Unobserved) => lines.push(format!("{name} has not begun to clean its nodes")),
            Err(error) => lines.push(error.to_string()),
        }
    }
    lines
}
