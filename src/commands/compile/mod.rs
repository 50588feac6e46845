//! `fairlead compile`

mod hns;
mod nftables;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, bail};
use clap::ValueEnum;
use fairlead_manifests::{Purpose, Snapshot};
use fairlead_model::cluster_policy::ClusterPeer;
use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_model::policy::Peer;
use fairlead_model::unsupported::UnsupportedPolicies;
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::refused_policies;
use serde::Serialize;

use super::input::{self, InputArgs};
use super::node::NodeTrafficArgs;
use super::unsupported::Unsupported;
use crate::output::{self, Answer, OutputArgs};

const NODES_SHOWN: usize = 10;

/// Print the rules that a node would get; with no pods in the input, those of each policy alone
#[derive(clap::Args)]
#[command(after_help = "Example:\n  fairlead compile -f examples --target hns")]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// The form of the rules
    #[arg(long, value_enum)]
    target: Target,

    /// The node to compile for [default: the only one in the input]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,

    #[command(flatten)]
    node_traffic: NodeTrafficArgs,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// Windows HNS endpoint ACLs
    Hns,
    /// The Linux table, as text that `nft -f` loads
    Nftables,
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let snapshot = input::finish(args.input.read(Purpose::Enforcement, None)?.reader)?;
    let unsupported = snapshot.unsupported.clone();
    input::warn_of_refusals(&refused_policies(
        &snapshot.namespaces,
        &snapshot.policies,
        snapshot.pods.iter(),
    ));
    warn_of_cluster_peers(&snapshot, args.target);
    let planned = Planned::from(
        snapshot,
        args.node.as_deref(),
        &args.node_traffic.more_node_addresses(),
    )?;
    let allow_to_node = args.node_traffic.allow_to_node();
    match args.target {
        Target::Hns => args.print(hns::compile(&planned, &allow_to_node), &unsupported)?,
        Target::Nftables => args.print(nftables::compile(&planned, &allow_to_node), &unsupported)?,
    }
    Ok(Answer::Yes)
}

impl Args {
    /// As text, standard output has only the rules, so that `nft -f` can load it.
    fn print(
        &self,
        rules: impl Serialize + fmt::Display,
        left_out: &UnsupportedPolicies,
    ) -> anyhow::Result<()> {
        let unsupported = Unsupported(left_out);
        unsupported.warn();
        if self.output.is_json() && !left_out.is_empty() {
            output::print_json(&unsupported.after(rules))
        } else {
            self.output.print(&rules)
        }
    }
}

struct Planned {
    node: Option<String>,
    plan: NodePlan,
    /// The plan's pods are made up, one for each policy.
    is_preview: bool,
}

impl Planned {
    fn from(
        snapshot: Snapshot,
        node: Option<&str>,
        more_addresses: &BTreeSet<IpAddr>,
    ) -> anyhow::Result<Self> {
        let node = choose_node(&snapshot, node)?;
        let is_preview = snapshot.pods.is_empty();
        let plan = if is_preview {
            for name in policies_that_need_pods(&snapshot) {
                output::warning(format!(
                    "{name}: with no pods in the input, selectors and named ports match nothing"
                ));
            }
            let node = snapshot
                .nodes
                .iter()
                .find(|found| Some(&found.name) == node.as_ref());
            fairlead_policy_engine::preview(
                &snapshot.policies,
                &snapshot.cluster_policies,
                node,
                &snapshot.peer_nodes,
                more_addresses,
            )
        } else {
            fairlead_policy_engine::compile(
                snapshot.into_changes(node.as_deref().unwrap_or_default()),
                more_addresses,
            )
        };
        Ok(Self {
            node,
            plan: plan.context("the input is incomplete")?,
            is_preview,
        })
    }

    /// In order of name.
    fn subjects(&self) -> impl Iterator<Item = (Subject, &Uid, &Endpoint)> {
        let name = if self.is_preview {
            Name::SelectedBy
        } else {
            Name::Pod
        };
        let mut pods: Vec<_> = self.plan.endpoints.iter().collect();
        pods.sort_by_key(|(_, pod)| &pod.pod);
        (pods.into_iter()).map(move |(uid, pod)| {
            (
                Subject {
                    name: name(pod.pod.to_string()),
                    addresses: pod.addresses.clone(),
                },
                uid,
                pod,
            )
        })
    }
}

/// `None` if neither the caller nor the input names a node.
fn choose_node(snapshot: &Snapshot, asked: Option<&str>) -> anyhow::Result<Option<String>> {
    let mut known: BTreeSet<_> = snapshot.nodes.iter().map(|node| node.name.as_str()).collect();
    let with_pods: BTreeSet<_> = snapshot
        .pods
        .iter()
        .filter_map(|pod| pod.node.as_deref())
        .collect();
    known.extend(&with_pods);
    let more = if known.len() > NODES_SHOWN { ", …" } else { "" };
    let listed = known
        .iter()
        .take(NODES_SHOWN)
        .map(|name| name.escape_debug().to_string())
        .collect::<Vec<_>>()
        .join(", ");
    let candidates = if with_pods.is_empty() { &known } else { &with_pods };
    match asked {
        Some(name) if known.is_empty() || known.contains(name) => Ok(Some(name.into())),
        Some(name) => bail!("--node: there is no node {name:?} in the input, which has {listed}{more}"),
        None if candidates.len() <= 1 => Ok(candidates.first().map(|name| (*name).into())),
        None => bail!("the input has several nodes ({listed}{more}); choose one with --node"),
    }
}

fn policies_that_need_pods(snapshot: &Snapshot) -> impl Iterator<Item = &ObjectName> {
    let namespaced = snapshot.policies.iter().filter(|policy| {
        policy.all_rules().any(|(_, rule)| {
            !rule.named_ports.is_empty() || rule.peers.iter().flatten().any(|p| matches!(p, Peer::Pods(_)))
        })
    });
    let cluster = snapshot.cluster_policies.iter().filter(|policy| {
        policy.all_rules().any(|(_, rule)| {
            !rule.named_ports.is_empty() || rule.listed_peers().any(|p| matches!(p, ClusterPeer::Pods(_)))
        })
    });
    (namespaced.map(|policy| &policy.name)).chain(cluster.map(|policy| &policy.name))
}

/// Warns of the peers that match less in these rules than in the policy.
fn warn_of_cluster_peers(snapshot: &Snapshot, target: Target) {
    for policy in &snapshot.cluster_policies {
        let name = policy.name.name.escape_debug();
        let mut peers = policy.all_rules().flat_map(|(_, rule)| rule.listed_peers());
        if snapshot.nodes.is_empty() && peers.any(|peer| matches!(peer, ClusterPeer::Nodes(_))) {
            output::warning(format!(
                "{name}: with no Nodes in the input, its nodes peers match nothing"
            ));
        }
        if matches!(target, Target::Hns) && policy.has_domain_names() {
            output::warning(format!("{name}: on Windows, domainNames allow nothing"));
        }
    }
}

#[derive(Serialize)]
struct Subject {
    #[serde(flatten)]
    name: Name,
    addresses: BTreeSet<IpAddr>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Name {
    Pod(String),
    SelectedBy(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = self
            .addresses
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ");
        match &self.name {
            Name::Pod(pod) if addresses.is_empty() => write!(f, "{} (no address)", pod.escape_debug()),
            Name::Pod(pod) => write!(f, "{} ({addresses})", pod.escape_debug()),
            Name::SelectedBy(policy) => write!(f, "A pod that only {} selects", policy.escape_debug()),
        }
    }
}
