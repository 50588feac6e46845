//! `fairlead doctor --hns`: its options, and its report as text.

use std::fmt::{self, Display};
use std::net::Ipv4Addr;
use std::time::Duration;

use anstyle::Style;
use anyhow::bail;
use fairlead_doctor::hns_probe::{self, Options, PROBE_ENDPOINT_NAME, Placement, Report, Settled, Verdict};
use serde::Serialize;

use crate::output::{Answer, OutputArgs};
use crate::progress;
use crate::text::{BAD, CAUTION, GOOD, count, paint, plain};

#[derive(clap::Args)]
#[group(id = "hns_probe")]
#[command(next_help_heading = "HNS probe (Windows)")]
pub struct Args {
    /// In place of the checks, try out this node's HNS on a scratch endpoint, and print a report
    /// to attach to a bug. No pod's endpoint is written
    #[arg(long)]
    hns: bool,

    /// Put the scratch endpoint on this HNS network, and not on a private one of its own
    #[arg(long, value_name = "NAME", requires_all = ["hns", "hns_address"])]
    hns_network: Option<String>,

    /// Its address there: one that nothing has, and that no IPAM can hand out
    #[arg(long, value_name = "IPV4", requires = "hns_network")]
    hns_address: Option<Ipv4Addr>,

    /// How long to wait for each call to HNS
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = timeout, requires = "hns")]
    hns_timeout: Duration,
}

impl Args {
    pub fn is_requested(&self) -> bool {
        self.hns
    }
}

fn timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    anyhow::ensure!(
        (Duration::from_secs(1)..=Duration::from_secs(300)).contains(&timeout),
        "it must be from 1s to 5m"
    );
    Ok(timeout)
}

pub fn run(args: &Args, output: &OutputArgs) -> anyhow::Result<Answer> {
    let placement = args.hns_network.clone().zip(args.hns_address);
    let options = Options {
        placement: placement.map(|(network, address)| Placement { network, address }),
        timeout: args.hns_timeout,
    };
    let printable = Printable(progress::during("Trying out HNS".into(), || {
        hns_probe::run(&options)
    })?);
    output.print(&printable)?;
    let Printable(report) = printable;
    if let Some(reason) = report.scratch.not_removed {
        bail!(
            "the endpoint or network {PROBE_ENDPOINT_NAME} may be left in HNS: {reason}\nthe next `fairlead doctor --hns` removes it"
        );
    }
    match report.stopped {
        Some(reason) if report.contradictions == 0 => bail!("the experiments stopped early: {reason}"),
        _ => Ok(Answer::from(report.contradictions == 0)),
    }
}

#[derive(Serialize)]
struct Printable(Report);

impl Display for Printable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(report) = self;
        heading(f, report)?;
        for answer in &report.questions {
            question(f, answer)?;
        }
        writeln!(f)?;
        if let Some(reason) = &report.stopped {
            writeln!(f, "The experiments stopped early: {}", plain(reason))?;
        }
        let [yes, partly, no] = [Settled::Yes, Settled::Partly, Settled::No].map(|settled| {
            report
                .questions
                .iter()
                .filter(|answer| answer.settled == settled)
                .count()
        });
        writeln!(
            f,
            "{yes} settled, {partly} partly, {no} not; {}.",
            count(report.contradictions, "contradiction")
        )
    }
}

fn heading(
    f: &mut fmt::Formatter<'_>,
    Report {
        fairlead,
        system,
        scratch,
        ..
    }: &Report,
) -> fmt::Result {
    let mut line = |label: &str, text: Option<&str>| {
        writeln!(f, "{label:8}  {}", plain(text.unwrap_or("cannot be read")))
    };
    line("fairlead", Some(fairlead))?;
    line("Windows", system.windows.as_deref())?;
    line("HNS", system.hns.as_deref())?;
    for (key, values) in &system.registry {
        let values: Vec<_> = values
            .iter()
            .flatten()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let values = if values.is_empty() {
            "none read".into()
        } else {
            values.join(" ")
        };
        line("registry", Some(&format!("{key}: {values}")))?;
    }
    let network = if scratch.own_network {
        "a network of its own"
    } else {
        "one of the node's networks"
    };
    let summary = format!(
        "unattached, on {network}: the answers about writes hold for the type {}",
        scratch.network_type
    );
    line("scratch", Some(&summary))?;
    if scratch.leftovers_removed > 0 {
        line(
            "",
            Some(&format!(
                "removed {} of an earlier run",
                count(scratch.leftovers_removed, "leftover")
            )),
        )?;
    }
    let cleanup = scratch
        .not_removed
        .as_ref()
        .map(|reason| format!("may be left: {reason}"));
    line("", Some(cleanup.as_deref().unwrap_or("nothing is left of it")))
}

fn question(f: &mut fmt::Formatter<'_>, answer: &hns_probe::Answer) -> fmt::Result {
    let settled = match answer.settled {
        Settled::Yes => "settled",
        Settled::Partly => "partly settled",
        Settled::No => "not settled",
    };
    writeln!(f, "\n{:2}. {} [{settled}]", answer.number, answer.question)?;
    let mut line = |style, label: &str, text: &str| {
        writeln!(
            f,
            "    {}  {}",
            paint(style, format_args!("{label:11}")),
            plain(text)
        )
    };
    for observation in &answer.evidence {
        let (style, verdict) = match observation.verdict {
            Verdict::Noted => (Style::new(), "noted"),
            Verdict::Agrees => (GOOD, "agrees"),
            Verdict::Differs => (CAUTION, "differs"),
            Verdict::Contradicts => (BAD, "contradicts"),
        };
        line(style, verdict, &observation.found)?;
        if let Some(assumed) = observation
            .assumed
            .filter(|_| observation.verdict > Verdict::Agrees)
        {
            line(Style::new(), "", &format!("fairlead assumes: {assumed}"))?;
        }
    }
    if let Some(open) = &answer.open {
        line(Style::new(), "open", open.why)?;
        line(Style::new(), "by hand", open.by_hand)?;
    }
    Ok(())
}
