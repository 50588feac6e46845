//! `fairlead status`

use std::fmt;
use std::path::PathBuf;

use comfy_table::{Table, presets};
use fairlead_agent::overview::{LastError, Overview, PodOverview, PodState};
use fairlead_model::mode::MODE_LABEL;
use serde::Serialize;

use super::agent::STATE_DIR;
use crate::output::{Answer, OutputArgs};
use crate::text::{BAD, GOOD, paint, plain};

/// Show how the agent on this node is doing: each role, and each pod
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kubectl exec -n kube-system fairlead-x7k2p -- fairlead status")]
pub struct Args {
    /// The agent's state folder
    #[arg(long, value_name = "FOLDER", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report(Overview);

pub fn run(args: &Args) -> anyhow::Result<Answer> {
    let report = Report(Overview::read(&args.state_dir)?);
    args.output.print(&report)?;
    let mut pods = report.0.policy.iter().flat_map(|policy| &policy.pods);
    Ok(Answer::from(report.0.ready && pods.all(|pod| pod.error.is_none())))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Overview { node, version, roles, source_errors, policy, .. } = &self.0;
        writeln!(f, "fairlead {version} on {node}\n")?;
        for role in roles {
            let state = role
                .problem
                .as_ref()
                .map_or_else(|| paint(GOOD, "ready"), |problem| paint(BAD, plain(problem)));
            writeln!(f, "{}: {state}", role.role)?;
            if let Some(LastError { time, message }) = &role.last_error {
                writeln!(f, "  last error, at {time}: {}", plain(message))?;
            }
        }
        source_errors
            .iter()
            .try_for_each(|error| writeln!(f, "{} {}", paint(BAD, "cannot read"), plain(error)))?;
        let Some(policy) = policy else { return Ok(()) };
        let origin = if policy.mode_is_from_label {
            format!(", from the Node's label {MODE_LABEL}")
        } else {
            String::new()
        };
        writeln!(f, "mode: {}{origin}", policy.mode)?;
        if policy.pods.is_empty() {
            return writeln!(f, "\nThis node has no pods on the pod network.");
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(["POD", "ADDRESSES", "ISOLATED", "RULES"]);
        writeln!(f, "\n{}", table.add_rows(policy.pods.iter().map(|pod| row(pod).map(plain))).trim_fmt())
    }
}

fn row(pod: &PodOverview) -> [String; 4] {
    let list = |items: Vec<String>| if items.is_empty() { "-".into() } else { items.join(", ") };
    let state = match pod.state {
        PodState::InForce => "in force",
        PodState::NotIsolated => "none needed",
        PodState::Pending => "pending",
        PodState::Audited => "audit only",
        PodState::Off => "off",
        PodState::Degraded => "degraded",
        PodState::Unenforced => "NOT IN FORCE",
    };
    let rules = pod.error.as_ref().map_or_else(|| state.into(), |error| format!("{state}: {error}"));
    [
        pod.pod.clone(),
        list(pod.addresses.iter().map(ToString::to_string).collect()),
        list(pod.isolated.clone()),
        rules,
    ]
}
