//! `fairlead diff --flows`: the recorded flows that a change would break.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use fairlead_manifests::{Location, Snapshot};
use fairlead_policy_analysis::traffic::{BrokenFlow, Denial, Replay, Resolver, unrecorded_namespaces};
use fairlead_policy_analysis::{ClusterView, Difference, text::some_of};
use fairlead_policy_flows::Flow;
use serde::Serialize;

use crate::commands::connections;
use crate::commands::flow_record::{self, Span};
use crate::commands::unsupported::{first_lines, section};
use crate::report::{Finding, Level, Rule};
use crate::text::{self, BAD, count, paint};

const BROKEN_TITLE: &str = "Recorded flows that the change breaks";
const ALREADY_DENIED: &str = "Recorded flows that both sides deny";
const UNCHECKED: &str = "Recorded flows that could not be replayed";
const GAPS: &str = "The record is incomplete, so other flows may break too";
const BROKEN: Rule = Rule {
    code: "broken-flow",
    summary: "The change denies connections that were recorded.",
    help: "Allow each connection, or check that it is no longer needed.",
};
const NOT_REPLAYED: Rule = Rule {
    code: "not-replayed",
    summary: "The replay does not cover all traffic.",
    help: "Review the connections that the change closes by hand.",
};
const DENIED: Rule = Rule {
    code: "denied-flow",
    summary: "Recorded connections are denied with or without the change.",
    help: "Allow them before the policies are enforced.",
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    replayed: usize,
    coverage: Option<Span>,
    /// Every flow got a verdict, and the record has no known gap.
    complete: bool,
    broken: Vec<Denied>,
    already_denied: Vec<Denied>,
    unchecked: Vec<Unchecked>,
    gaps: Vec<String>,
    /// A change that closes nothing breaks nothing, whatever the record lacks.
    #[serde(skip)]
    may_hide_breakage: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Denied {
    #[serde(flatten)]
    flow: Flow,
    causes: Vec<Cause>,
    /// Where a changed Service leads the flow now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    moved_to: Vec<String>,
}

#[derive(Serialize)]
struct Unchecked {
    #[serde(flatten)]
    flow: Flow,
    reason: String,
}

#[derive(Serialize)]
struct Cause {
    policy: String,
    direction: &'static str,
    rule: Option<String>,
    file: Option<String>,
    line: Option<u64>,
}

impl Report {
    pub fn new(
        source: &flow_record::Source<'_>,
        [old, new]: [(&Snapshot, &ClusterView<'_>); 2],
        closed: &Difference<'_>,
        namespace: Option<&str>,
    ) -> anyhow::Result<Self> {
        let record = flow_record::read(source, old.0)?;
        let flows = &record.flows;
        let before = Resolver::new(old.1, &old.0.nodes, flows);
        let after = Resolver::new(new.1, &new.0.nodes, flows);
        let is_asked_for = |flow: &&Flow| namespace.is_none_or(|name| before.touches(flow, name));
        let replay = Replay::new(&before, &after, flows.iter().filter(is_asked_for));
        let mut gaps = Vec::from_iter(
            flow_record::gaps(&record, namespace)
                .into_iter()
                .map(|gap| gap.message),
        );
        let recorded = flow_record::recorded_namespaces(&record);
        let unrecorded = unrecorded_namespaces(closed, |name| recorded.contains(name));
        if replay.replayed == 0 {
            gaps.push("it has no flow to replay".into());
        }
        if !unrecorded.is_empty() {
            let names = some_of(unrecorded);
            gaps.push(format!(
                "the change closes connections in {names}, where allowed flows are not in the record"
            ));
        }
        let denied = |BrokenFlow {
                          flow,
                          denials,
                          moved_to,
                      }: BrokenFlow<'_>| Denied {
            flow: flow.clone(),
            causes: denials.iter().map(|denial| Cause::new(denial, new.0)).collect(),
            moved_to: (moved_to.iter())
                .map(|(host, port)| format!("{host} on {port}"))
                .collect(),
        };
        let unchecked = |(flow, reason): (&Flow, String)| Unchecked {
            flow: flow.clone(),
            reason,
        };
        let complete = replay.unchecked.is_empty() && gaps.is_empty();
        Ok(Self {
            replayed: replay.replayed,
            complete,
            broken: replay.broken.into_iter().map(denied).collect(),
            already_denied: replay.already_denied.into_iter().map(denied).collect(),
            unchecked: replay.unchecked.into_iter().map(unchecked).collect(),
            gaps,
            may_hide_breakage: !complete && (!closed.is_empty() || replay.enforces_more),
            coverage: Span::of(&record, namespace),
        })
    }

    pub fn may_break(&self) -> bool {
        !self.broken.is_empty() || self.may_hide_breakage
    }

    pub fn summary(&self) -> String {
        let doubt = if self.complete {
            ""
        } else {
            " The replay is incomplete."
        };
        let span = self
            .coverage
            .as_ref()
            .map(|span| format!(" The record covers {span}."));
        let span = span.unwrap_or_default();
        let replayed = count(self.replayed, "replayed flow");
        format!(
            "The change breaks {} of {replayed}.{span}{doubt}",
            self.broken.len()
        )
    }

    pub fn text(&self) -> String {
        let mut page = String::new();
        if !self.broken.is_empty() {
            let rows = self.broken.iter().map(Denied::cells);
            let table = connections::table(&["COUNT", "LAST SEEN", "CAUSE"], rows);
            page += &format!("\n{} ({})\n{table}", paint(BAD, BROKEN_TITLE), self.broken.len());
        }
        page.extend(
            self.sections()
                .map(|(heading, lines, _)| section(heading, &lines)),
        );
        page + &format!("\n{}\n", self.summary())
    }

    pub fn markdown(&self, page: &mut String) -> fmt::Result {
        writeln!(page, "\n**{}**", self.summary())?;
        let broken =
            (!self.broken.is_empty()).then(|| (BROKEN_TITLE, first_lines(self.broken.iter()), &BROKEN));
        for (heading, lines, _) in broken.into_iter().chain(self.sections()) {
            writeln!(page, "\n### {heading}\n")?;
            for line in lines {
                writeln!(page, "- {}", text::markdown(line))?;
            }
        }
        Ok(())
    }

    /// Returns one finding for each policy or rule that breaks flows, and one for each kind of doubt.
    pub fn findings(&self, fails: bool) -> Vec<Finding> {
        let level = |is_fault| {
            if fails && is_fault {
                Level::Error
            } else {
                Level::Warning
            }
        };
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for denied in &self.broken {
            for cause in &denied.causes {
                by_cause
                    .entry((cause.name(), cause.location()))
                    .or_default()
                    .push(describe(&denied.flow) + &denied.new_route());
            }
        }
        let broken = by_cause.into_iter().map(|((identity, location), lines)| Finding {
            rule: &BROKEN,
            level: level(true),
            message: format!(
                "Breaks recorded flows ({identity}):\n{}",
                first_lines(lines.iter()).join("\n")
            ),
            location,
            identity,
            suppression: None,
        });
        let others = self.sections().map(|(heading, lines, rule)| Finding {
            rule,
            level: level(self.may_hide_breakage && rule.code == NOT_REPLAYED.code),
            message: format!("{heading}:\n{}", lines.join("\n")),
            location: Location::default(),
            identity: heading.into(),
            suppression: None,
        });
        broken.chain(others).collect()
    }

    fn sections(&self) -> impl Iterator<Item = (&'static str, Vec<String>, &'static Rule)> {
        let unchecked =
            (self.unchecked.iter()).map(|entry| format!("{}: {}", describe(&entry.flow), entry.reason));
        let sections = [
            (ALREADY_DENIED, first_lines(self.already_denied.iter()), &DENIED),
            (UNCHECKED, first_lines(unchecked), &NOT_REPLAYED),
            (GAPS, self.gaps.clone(), &NOT_REPLAYED),
        ];
        sections.into_iter().filter(|(_, lines, _)| !lines.is_empty())
    }
}

fn describe(flow: &Flow) -> String {
    format!("{} -> {} on {}", flow.from, flow.to, flow.port)
}

impl Denied {
    fn causes(&self) -> String {
        let causes = self.causes.iter();
        some_of(causes.map(|cause| format!("{} ({})", cause.name(), cause.location()))) + &self.new_route()
    }

    fn new_route(&self) -> String {
        if self.moved_to.is_empty() {
            return String::new();
        }
        format!("; its Service now leads to {}", some_of(&self.moved_to))
    }

    fn cells(&self) -> Vec<String> {
        let flow = &self.flow;
        let cells: [&dyn fmt::Display; 6] = [
            &flow.from,
            &flow.to,
            &flow.port,
            &flow.count,
            &flow.last_seen,
            &self.causes(),
        ];
        cells.map(ToString::to_string).into()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, last seen {}: {}",
            describe(&self.flow),
            self.flow.last_seen,
            self.causes()
        )
    }
}

impl Cause {
    fn new(denial: &Denial, side: &Snapshot) -> Self {
        let direction = denial.direction.name();
        let Location { file, line } =
            side.location(&denial.policy, denial.rule.map(|rule| (denial.direction, rule)));
        Self {
            policy: denial.policy.to_string(),
            direction,
            rule: denial.rule.map(|rule| format!("spec.{direction}[{rule}]")),
            file: file.as_deref().map(Into::into),
            line,
        }
    }

    fn name(&self) -> String {
        match &self.rule {
            Some(rule) => format!("{} {rule} denies it", self.policy),
            None => format!("{} isolates {}", self.policy, self.direction),
        }
    }

    fn location(&self) -> Location {
        Location {
            file: self.file.as_deref().map(Into::into),
            line: self.line,
        }
    }
}
