//! `fairlead snat`

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;

use anyhow::{Context, bail};
use clap::{Subcommand, ValueEnum};
use fairlead_agent::SnatConfig;
use fairlead_iptables::Backend;
use fairlead_manifests::Snapshot;
use fairlead_model::Uid;
use fairlead_model::network::PodSubnet;
use fairlead_snat::{BackendChoice, Mode, Reconciler, Report, Services, ShadowingRule, TABLE, Transaction};
use serde::Serialize;

use super::input::InputArgs;
use crate::output::{self, Answer, OutputArgs};

/// Reconcile the node's SNAT rules once
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead snat plan -f nodenetworkconfig.yaml")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show what apply would commit, and exit with 1 if there is anything
    Plan(ActionArgs),
    /// Make the rules what the NodeNetworkConfig wants
    Apply(ActionArgs),
    /// Remove SWIFT-POSTROUTING and its jumps from both back ends; needs no input, and ignores any
    Remove(ActionArgs),
}

#[derive(clap::Args)]
struct ActionArgs {
    #[command(flatten)]
    input: InputArgs,

    /// Whose NodeNetworkConfig to use, if the input has several
    #[arg(long, value_name = "NAME")]
    node: Option<String>,

    #[command(flatten)]
    options: SnatOptions,

    #[command(flatten)]
    output: OutputArgs,
}

/// Shared with `fairlead agent`.
#[derive(clap::Args)]
pub struct SnatOptions {
    /// The iptables back end to program
    #[arg(long, value_enum, default_value = "auto", value_name = "BACKEND")]
    iptables: BackendName,

    /// The address of Azure's DNS service
    #[arg(long, value_name = "ADDRESS", default_value_t = Services::AZURE.dns)]
    dns_ip: Ipv4Addr,

    /// The address of Azure's instance metadata service
    #[arg(long, value_name = "ADDRESS", default_value_t = Services::AZURE.imds)]
    imds_ip: Ipv4Addr,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    /// The one that the node's kubelet and kube-proxy use
    Auto,
    Nft,
    Legacy,
}

impl SnatOptions {
    pub fn into_config(self) -> SnatConfig {
        let backend = match self.iptables {
            BackendName::Auto => None,
            BackendName::Nft => Some(Backend::Nft),
            BackendName::Legacy => Some(Backend::Legacy),
        };
        SnatConfig {
            backend,
            services: Services {
                dns: self.dns_ip,
                imds: self.imds_ip,
            },
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<Answer> {
    match args.action {
        Action::Plan(args) => converge(args, Mode::DryRun),
        Action::Apply(args) => converge(args, Mode::Write),
        Action::Remove(args) => finish(Reconciler::new(None)?.remove(), Mode::Write, &args.output),
    }
}

fn converge(args: ActionArgs, mode: Mode) -> anyhow::Result<Answer> {
    let config = args.options.into_config();
    let node = args.node.as_deref();
    let reconciler = Reconciler::new(config.backend)?;
    let snapshot = args.input.network_objects(node)?;
    let rules = config.services.rules(&pod_subnets(&snapshot, node)?);
    finish(reconciler.converge(&rules, None, mode), mode, &args.output)
}

fn pod_subnets(snapshot: &Snapshot, node: Option<&str>) -> anyhow::Result<BTreeSet<PodSubnet>> {
    let configs = snapshot
        .network_configs
        .iter()
        .filter(|config| node.is_none_or(|node| config.name == node));
    let names: BTreeSet<&str> = configs.clone().map(|config| config.name.as_str()).collect();
    if let [first, second, ..] = Vec::from_iter(&names)[..] {
        let count = names.len();
        bail!(
            "the input has NodeNetworkConfigs for {count} nodes, such as {first} and {second}; choose with --node"
        );
    }
    // As in the agent, the one in kube-system wins over one of the same name elsewhere.
    let Some(config) = configs.max_by_key(|config| config.namespace == "kube-system") else {
        bail!(
            "the input has no NodeNetworkConfig{}",
            node.map(|node| format!(" named {node}")).unwrap_or_default()
        );
    };
    let node = snapshot.nodes.iter().find(|node| node.name == config.name);
    config
        .pod_subnets(node.and_then(|node| node.uid.as_ref()).map(Uid::as_str))
        .with_context(|| format!("NodeNetworkConfig {}/{}", config.namespace, config.name))
}

fn finish(report: Report, mode: Mode, output: &OutputArgs) -> anyhow::Result<Answer> {
    let Report {
        choice,
        transactions,
        shadows,
        failure,
        cleanup_failure,
    } = report;
    for shadow in &shadows {
        output::warning(shadow);
    }
    let errors: Vec<String> = [failure, cleanup_failure]
        .iter()
        .flatten()
        .map(ToString::to_string)
        .collect();
    let changed = !transactions.is_empty();
    // What was committed before a failure stands, and so is shown.
    if changed || errors.is_empty() {
        output.print(&Outcome {
            choice,
            changed,
            transactions,
            shadows,
            mode,
        })?;
    }
    if !errors.is_empty() {
        bail!(errors.join("\n"));
    }
    Ok(if changed && mode == Mode::DryRun {
        Answer::No
    } else {
        Answer::Yes
    })
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    choice: Option<BackendChoice>,
    changed: bool,
    transactions: Vec<Transaction>,
    shadows: Vec<ShadowingRule>,
    #[serde(skip)]
    mode: Mode,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(BackendChoice { backend, reason }) = self.choice {
            writeln!(f, "Back end: {backend} ({reason})")?;
        }
        let verb = if self.mode == Mode::DryRun {
            "Would commit"
        } else {
            "Committed"
        };
        for Transaction { backend, plan } in &self.transactions {
            writeln!(f, "{verb} to the {backend} {TABLE} table:")?;
            for line in plan.lines() {
                writeln!(f, "  {line}")?;
            }
        }
        if self.changed {
            Ok(())
        } else {
            writeln!(f, "Nothing to change.")
        }
    }
}
