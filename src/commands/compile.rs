//! `fairlead compile`

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, bail};
use clap::ValueEnum;
use comfy_table::{Table, presets};
use fairlead_hns::Policy;
use fairlead_model::plan::NodePlan;
use fairlead_model::policy::{NetworkPolicy, Peer};
use fairlead_model::ports::Ports;
use fairlead_source::manifests::Snapshot;
use serde::Serialize;

use super::input::InputArgs;
use super::node::NodeTrafficArgs;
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
}

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let Target::Hns = args.target;
    let snapshot = args.input.read(async |cluster| cluster.policy_snapshot().await)?;
    for policy in &snapshot.policies {
        policy
            .faults
            .iter()
            .for_each(|fault| output::warning(format!("NetworkPolicy {}: {fault}", policy.name)));
    }
    let node = choose_node(&snapshot, args.node.as_deref())?;
    let more_addresses = args.node_traffic.more_node_addresses();
    let previews = snapshot.pods.is_empty();
    let plans: Option<Vec<_>> = if previews {
        snapshot.policies.iter().filter(|policy| needs_pods(policy)).for_each(|policy| {
            output::warning(format!(
                "{}: with no pods in the input, selectors and named ports match nothing",
                policy.name
            ));
        });
        let node = snapshot.nodes.iter().find(|found| Some(&found.name) == node.as_ref());
        snapshot
            .policies
            .iter()
            .map(|policy| fairlead_policy::preview(policy, node, &more_addresses))
            .collect()
    } else {
        let name = node.as_deref().unwrap_or_default();
        fairlead_policy::compile(snapshot.into_changes(name), &more_addresses).map(|plan| vec![plan])
    };
    let plans = plans.context("the input is incomplete")?;

    let isolates_ingress =
        |plan: &NodePlan| plan.endpoints.values().any(|pod| !pod.profile.ingress.tiers.is_empty());
    if plans.iter().any(|plan| plan.node_addresses.is_empty() && isolates_ingress(plan)) {
        output::warning(
            "the node's Allow is left out, as its address is unknown; add its Node, or pass --node-ip",
        );
    }
    let allow_to_node = args.node_traffic.allow_to_node();
    let mut endpoints: Vec<_> =
        plans.iter().flat_map(|plan| endpoints(plan, previews, &allow_to_node)).collect();
    endpoints.sort_by(|a, b| a.subject.cmp(&b.subject));
    args.output.print(&Compiled { node, endpoints })?;
    Ok(Answer::Yes)
}

/// `None` if neither the caller nor the input names a node.
fn choose_node(snapshot: &Snapshot, asked: Option<&str>) -> anyhow::Result<Option<String>> {
    let mut known: BTreeSet<_> = snapshot.nodes.iter().map(|node| node.name.as_str()).collect();
    let with_pods: BTreeSet<_> = snapshot.pods.iter().filter_map(|pod| pod.node.as_deref()).collect();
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

fn needs_pods(policy: &NetworkPolicy) -> bool {
    let mut rules = policy.rules.iter().flat_map(|(_, rules)| rules.iter().flatten());
    rules.any(|rule| {
        !rule.named_ports.is_empty() || rule.peers.iter().flatten().any(|p| matches!(p, Peer::Pods(_)))
    })
}

fn endpoints(plan: &NodePlan, is_preview: bool, allow_to_node: &Ports) -> Vec<CompiledEndpoint> {
    let subject = if is_preview { Subject::SelectedBy } else { Subject::Pod };
    (plan.endpoints.values())
        .map(|endpoint| CompiledEndpoint {
            subject: subject(endpoint.pod.to_string()),
            addresses: endpoint.addresses.clone(),
            policies: fairlead_hns::policies(&fairlead_hns::compile(plan, &endpoint.profile, allow_to_node)),
        })
        .collect()
}

#[derive(Serialize)]
struct Compiled {
    node: Option<String>,
    endpoints: Vec<CompiledEndpoint>,
}

#[derive(Serialize)]
struct CompiledEndpoint {
    #[serde(flatten)]
    subject: Subject,
    addresses: BTreeSet<IpAddr>,
    policies: Vec<Policy>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
enum Subject {
    Pod(String),
    SelectedBy(String),
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.endpoints.is_empty() {
            return writeln!(f, "No pod would get rules.");
        }
        writeln!(f, "{}", self.endpoints.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl fmt::Display for CompiledEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = self.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        match &self.subject {
            Subject::Pod(pod) if addresses.is_empty() => write!(f, "{} (no address)", pod.escape_debug())?,
            Subject::Pod(pod) => write!(f, "{} ({addresses})", pod.escape_debug())?,
            Subject::SelectedBy(policy) => write!(f, "A pod that only {} selects", policy.escape_debug())?,
        }
        if self.policies.is_empty() {
            return write!(f, "\n not isolated: no ACLs");
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header([
            "Priority",
            "Action",
            "Direction",
            "Protocols",
            "LocalPorts",
            "RemotePorts",
            "RemoteAddresses",
        ]);
        for Policy { settings: acl, .. } in &self.policies {
            let priority = acl.priority.map(|priority| priority.to_string());
            let any = |field: &Option<String>| field.clone().unwrap_or_else(|| "any".into());
            let (action, direction) = (acl.action.to_owned(), acl.direction.to_owned());
            let matches =
                [&acl.protocols, &acl.local_ports, &acl.remote_ports, &acl.remote_addresses].map(any);
            table.add_row([any(&priority), action, direction].into_iter().chain(matches));
        }
        write!(f, "\n{}", table.trim_fmt())
    }
}
