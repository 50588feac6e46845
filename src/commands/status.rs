//! `fairlead status`

use std::fmt;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use comfy_table::{Table, presets};
use fairlead_model::mode::MODE_LABEL;
use fairlead_runtime::overview::{IpamOverview, LastError, Overview, OverviewError, PodOverview, PodState};
use serde::Serialize;

use super::agent::STATE_DIR;
use super::agents::AgentsArgs;
use super::cluster_status;
use super::input::ClusterArgs;
use crate::output::{Answer, OutputArgs};
use crate::text::{BAD, GOOD, paint, plain};

/// As `crictl pods` shows it.
const SHORT_ID: usize = 13;

/// Show how the agent on this node is doing, or with --cluster every agent
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fairlead status --cluster\n  kubectl exec -n kube-system fairlead-x7k2p -- fairlead status"
)]
pub struct Args {
    /// The agent's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    /// Ask every node's agent, through the API server
    #[arg(long, conflicts_with = "state_dir")]
    cluster: bool,

    #[command(flatten)]
    connection: ClusterArgs,

    #[command(flatten)]
    agents: AgentsArgs,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report(Overview);

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    if args.cluster {
        return cluster_status::run(&args.agents.connect(&args.connection)?, &args.output);
    }
    ensure!(
        !args.connection.is_given() && !args.agents.is_given(),
        "these options need --cluster; without it, status shows the agent on this machine"
    );
    let report = match Overview::read(&args.state_dir) {
        Err(error @ OverviewError::NotRunning(_)) if !args.state_dir.exists() => {
            bail!("{error}; to ask a cluster's agents, pass --cluster")
        }
        overview => Report(overview?),
    };
    args.output.print(&report)?;
    Ok(Answer::from(report.0.is_healthy()))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Overview {
            node,
            version,
            roles,
            source_errors,
            state_errors,
            policy,
            ipam,
            ..
        } = &self.0;
        writeln!(f, "fairlead {version} on {node}\n")?;
        for role in roles {
            let is_well = role.problem.is_none() && role.warning.is_none();
            let state = paint(if is_well { GOOD } else { BAD }, plain(role.summary()));
            writeln!(f, "{}: {state}", role.role)?;
            if let Some(LastError { time, message }) = &role.last_error {
                writeln!(f, "  last error, at {time}: {}", plain(message))?;
            }
        }
        source_errors
            .iter()
            .try_for_each(|error| writeln!(f, "{} {}", paint(BAD, "cannot read"), plain(error)))?;
        write_source(f, &self.0)?;
        for error in state_errors {
            writeln!(f, "{}", paint(BAD, plain(error)))?;
        }
        ipam.iter()
            .try_for_each(|ipam| writeln!(f, "addresses: {}", counts(ipam)))?;
        let Some(policy) = policy else {
            return ipam.iter().try_for_each(|ipam| write_owners(f, ipam));
        };
        let origin = if policy.mode_is_from_label {
            format!(", from the Node's label {MODE_LABEL}")
        } else {
            String::new()
        };
        writeln!(f, "mode: {}{origin}", policy.mode)?;
        if policy.cluster_policies > 0 {
            writeln!(f, "cluster policies: {}", policy.cluster_policies)?;
        }
        for error in &policy.cluster_policy_errors {
            writeln!(f, "  {}", paint(BAD, plain(error)))?;
        }
        if policy.pods.is_empty() {
            return writeln!(f, "\nThis node has no pods on the pod network.");
        }
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(["POD", "ADDRESSES", "ISOLATED", "RULES"]);
        writeln!(
            f,
            "\n{}",
            table
                .add_rows(policy.pods.iter().map(|pod| row(pod).map(plain)))
                .trim_fmt()
        )
    }
}

fn counts(ipam: &IpamOverview) -> String {
    let rare = [
        (ipam.pending_programming, "not yet programmed"),
        (ipam.pending_release, "being given back"),
        (ipam.withheld, "in use with no known owner"),
        (ipam.leaked, "probably leaked"),
        (ipam.contested, "WITH TWO OWNERS"),
    ];
    let counts = [(ipam.assigned, "assigned"), (ipam.available, "available")].into_iter();
    let counts = counts.chain(rare.into_iter().filter(|(count, _)| *count > 0));
    let requested = ipam
        .requested
        .map(|count| format!("{count} requested from Azure"));
    counts
        .map(|(count, what)| format!("{count} {what}"))
        .chain(requested)
        .collect::<Vec<_>>()
        .join(", ")
}

/// With the policy role, its own table has each pod's addresses.
fn write_owners(f: &mut fmt::Formatter<'_>, ipam: &IpamOverview) -> fmt::Result {
    if ipam.owners.is_empty() {
        return Ok(());
    }
    let rows = ipam.owners.iter().map(|owner| {
        let addresses = owner
            .addresses
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ");
        let sandbox = owner.sandbox.chars().take(SHORT_ID).collect();
        [
            owner.pod.clone().unwrap_or_else(|| "-".into()),
            addresses,
            sandbox,
        ]
        .map(plain)
    });
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["POD", "ADDRESSES", "SANDBOX"]);
    writeln!(f, "\n{}", table.add_rows(rows).trim_fmt())
}

fn write_source(f: &mut fmt::Formatter<'_>, overview: &Overview) -> fmt::Result {
    let age = match overview.source_age_seconds {
        0 => paint(GOOD, "current").to_string(),
        seconds => paint(BAD, format!("up to {seconds} s old")).to_string(),
    };
    writeln!(f, "view of the cluster: {age}")?;
    for policy in &overview.unsupported_policies {
        writeln!(f, "{} {}", paint(BAD, "not enforced:"), plain(policy))?;
    }
    for message in &overview.unlisted_policy_kinds {
        writeln!(f, "{}", plain(message))?;
    }
    Ok(())
}

fn row(pod: &PodOverview) -> [String; 4] {
    let list = |items: Vec<String>| {
        if items.is_empty() {
            "-".into()
        } else {
            items.join(", ")
        }
    };
    let state = state_name(pod.state);
    let rules = pod
        .error
        .as_ref()
        .map_or_else(|| state.into(), |error| format!("{state}: {error}"));
    [
        pod.pod.clone(),
        list(pod.addresses.iter().map(ToString::to_string).collect()),
        list(pod.isolated.clone()),
        rules,
    ]
}

pub(super) fn state_name(state: PodState) -> &'static str {
    match state {
        PodState::InForce => "in force",
        PodState::NotIsolated => "none needed",
        PodState::Pending => "pending",
        PodState::Audited => "audit only",
        PodState::Off => "off",
        PodState::StandingBy => "left to Azure NPM",
        PodState::Degraded => "degraded",
        PodState::Unenforced => "NOT IN FORCE",
        PodState::Unknown => "UNKNOWN",
    }
}
