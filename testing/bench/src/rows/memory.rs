//! An agent's peak resident memory through a start and relists, and the kernel's memory for its rules.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Context as _;
use fairlead_testkit::{TIMEOUT, wait_until};

use super::Figures;
use crate::fixture::{Edit, Fixture};
use crate::load::Load;
use crate::peers::Running;
use crate::report::{Figure, Target};
use crate::{Context, usage};

const TARGET_MIB: f64 = 48.0;
/// The target at 150,000 pods.
const LARGEST_TARGET_MIB: f64 = 200.0;

pub struct Case {
    name: String,
    pub load: Load,
    target: f64,
}

impl Case {
    /// Returns the cases that the chosen server can hold.
    pub fn all(context: &Context<'_>) -> Vec<Self> {
        let standard = context.standard_load();
        let largest = context.largest_load();
        let mut cases = vec![
            Self {
                name: "standard".into(),
                load: standard,
                target: TARGET_MIB,
            },
            Self {
                name: "CIDR-only".into(),
                load: Load {
                    cidr_only: true,
                    ..standard
                },
                target: TARGET_MIB,
            },
        ];
        if !context.options.real_api_server {
            cases.push(Self {
                name: format!("{} pods", largest.pods),
                load: largest,
                target: LARGEST_TARGET_MIB,
            });
        }
        cases
    }

    pub fn peak_name(&self) -> String {
        format!("{}: peak, relists included", self.name)
    }

    fn figure(&self, what: &str, mebibytes: f64) -> Figure {
        Figure::new(format!("{}: {what}", self.name), mebibytes, "MiB")
    }

    /// `None` if the agent has ended.
    fn figures(&self, context: &Context<'_>, pid: u32, at_start: f64) -> Option<Vec<Figure>> {
        // A policy edit makes fairlead save its state, and that counts too.
        sleep(context.size(Duration::from_secs(3), Duration::ZERO));
        Some(vec![
            Figure::new(self.peak_name(), usage::peak_resident(pid)?, "MiB"),
            self.figure("peak before any relist", at_start),
            self.figure("resident afterwards", usage::resident(pid)?),
        ])
    }
}

pub fn measure(context: &Context<'_>) -> Figures {
    let mut figures = Vec::new();
    for case in Case::all(context) {
        figures.extend(of(context, &*context.fixture(case.load)?, &case));
    }
    Ok(figures)
}

fn of(context: &Context<'_>, fixture: &Fixture, case: &Case) -> Vec<Figure> {
    let agent = fixture.start();
    let at_start = usage::peak_resident(agent.pid()).expect("the agent is running");
    let pages = if case.load.cidr_only {
        1
    } else {
        case.load.remote_pod_pages()
    };
    let relists = if context.options.real_api_server {
        1
    } else {
        context.size(2, 1)
    };
    for _ in 0..relists {
        fixture.api.expire_watches();
        wait_until("the agent to list again", 2 * TIMEOUT, || {
            sleep(context.size(Duration::from_secs(1), Duration::ZERO));
            fixture.api.pod_pages_served() >= pages
        });
        fixture.catch_up(Edit::of_a_pod(case.load));
        fixture.catch_up(Edit::Policy);
    }
    fixture.check_verdicts();
    let mut figures = case
        .figures(context, agent.pid(), at_start)
        .expect("the agent is running");
    figures[0].target = Some(Target::AtMost(case.target));
    agent.kill();

    // The kernel frees memory after a grace period.
    let kernel_memory = || {
        sleep(context.size(Duration::from_millis(1500), Duration::ZERO));
        usage::kernel_memory()
    };
    let with_table = kernel_memory();
    fixture.clean();
    figures.push(case.figure("the table, in the kernel", with_table - kernel_memory()));
    figures
}

/// Measures through only one relist, since each can take a peer minutes.
pub fn of_peer(context: &Context<'_>, peer: &Running, case: &Case) -> anyhow::Result<Vec<Figure>> {
    let at_start = usage::peak_resident(peer.pid()).context("it ended")?;
    peer.fixture().api.expire_watches();
    // No watch can resume, so a peer learns of a pod's new label only by listing the pods again.
    peer.catch_up(Edit::of_a_pod(case.load))?;
    let mut figures = case.figures(context, peer.pid(), at_start).context("it ended")?;
    let with_children = peer.peak_with_children().max(figures[0].value);
    figures.push(case.figure("peak with child processes, sampled", with_children));
    Ok(figures)
}
