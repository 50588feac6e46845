//! Writes a diff for people: as text, as Markdown, or as findings for code review.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use fairlead_manifests::Location;
use fairlead_model::plan::Action;
use fairlead_policy_analysis::text::some_of;
use fairlead_policy_analysis::{Cause, Difference};

use crate::commands::causes::Locator;
use crate::commands::connections::{self, Names, Peers, Row};
use crate::commands::unsupported::first_lines;
use crate::report::{Finding, Level, Rule};
use crate::text::{self, BAD, CAUTION, paint};

/// A comment on a pull request has room for 65,536 characters, and there are two sections.
const MARKDOWN_SECTION_BYTES: usize = 28_000;
const OPENED: Rule = Rule {
    code: "opened",
    summary: "The change opens connections.",
    help: "Check that each source should reach each destination on these ports.",
};
const CLOSED: Rule = Rule {
    code: "closed",
    summary: "The change closes connections.",
    help: "Check that nothing depends on them.",
};

/// What a change opens, or what it closes.
pub struct Section<'a> {
    pub is_opened: bool,
    pub difference: &'a Difference<'a>,
    pub locator: Locator<'a>,
}

impl<'a> Section<'a> {
    /// Returns the title, the number and the rows of each table that is not empty.
    fn tables(&self) -> Vec<(String, usize, Vec<Row<'a>>)> {
        let Difference {
            connections,
            exposure,
        } = self.difference;
        let title = if self.is_opened { "Opened" } else { "Closed" };
        let names = Names::of(connections);
        let mut tables = vec![(title.into(), connections.count(), names.rows(connections))];
        for (kind, words) in [
            (Peers::Hosts, "by domain name or node selector"),
            (Peers::Pods, "for pods that are not in the input"),
        ] {
            let rows = names.exposure_rows(exposure, kind);
            tables.push((format!("{title} {words}"), rows.len(), rows));
        }
        tables.retain(|(_, count, _)| *count > 0);
        tables
    }

    fn cause(&self, cause: &Cause<'_>) -> String {
        let direction = cause.direction.name();
        let what = match (cause.rule.map(|_| cause.action), self.is_on_new_side(cause)) {
            (Some(Action::Accept), true) => return cause.to_string(),
            (Some(Action::Accept), false) => "allowed it",
            (Some(Action::Pass), true) => "passes it on",
            (Some(Action::Pass), false) => "passed it on",
            (Some(Action::Deny), true) => "now denies it",
            (Some(Action::Deny), false) => "denied it",
            (None, true) => &format!("now isolates {direction}"),
            (None, false) => &format!("no longer isolates {direction}"),
        };
        format!("{cause} {what}")
    }

    fn is_on_new_side(&self, cause: &Cause<'_>) -> bool {
        cause.is_denial != self.is_opened
    }

    fn cells(&self, row: &Row<'_>) -> Vec<String> {
        let causes = row
            .causes
            .iter()
            .map(|cause| format!("{} ({})", self.cause(cause), self.locator.location(cause)));
        let mut cells = row.cells();
        cells.push(match row.causes {
            [] => "a workload that no policy isolates".into(),
            _ => some_of(causes),
        });
        cells
    }

    pub fn text(&self) -> Vec<String> {
        let style = if self.is_opened { CAUTION } else { BAD };
        let table = |(title, count, rows): (String, usize, Vec<Row<'_>>)| {
            let table = connections::table(&["CAUSE"], rows.iter().map(|row| self.cells(row)));
            let example = rows.iter().find_map(|row| row.example);
            let example = example.map(|example| format!(" For example: {}\n", text::plain(example)));
            format!(
                "{} ({count})\n{table}{}",
                paint(style, title),
                example.unwrap_or_default()
            )
        };
        self.tables().into_iter().map(table).collect()
    }

    pub fn markdown(&self, page: &mut String) -> fmt::Result {
        let tables = self.tables();
        let room = MARKDOWN_SECTION_BYTES / tables.len().max(2);
        for (title, _, rows) in tables {
            writeln!(
                page,
                "\n### {title}\n\n| From | To | Ports | Cause |\n|---|---|---|---|"
            )?;
            let end = page.len() + room;
            for (position, row) in rows.iter().enumerate() {
                let line = Vec::from_iter(self.cells(row).into_iter().map(text::markdown)).join(" | ");
                if page.len() + line.len() > end {
                    writeln!(
                        page,
                        "\nAnd {} more; `-o json` lists them all.",
                        rows.len() - position
                    )?;
                    break;
                }
                writeln!(page, "| {line} |")?;
            }
        }
        Ok(())
    }

    /// Returns one finding for each cause. `moved` maps a location on the old side to the new.
    pub fn findings(&self, level: Level, moved: &dyn Fn(&Location) -> Location) -> Vec<Finding> {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for row in self.tables().into_iter().flat_map(|(.., rows)| rows) {
            let line = format!("{} -> {}: {}", row.from, row.to, row.ports);
            let causes = row.causes.iter().map(Some);
            for cause in causes.chain(row.causes.is_empty().then_some(None)) {
                by_cause.entry(cause).or_default().push(line.clone());
            }
        }
        let (rule, verb) = if self.is_opened {
            (&OPENED, "Opened")
        } else {
            (&CLOSED, "Closed")
        };
        let finding = |(cause, lines): (Option<&Cause<'_>>, Vec<String>)| {
            let identity = cause.map_or_else(
                || "workloads that no policy isolates".into(),
                |cause| self.cause(cause),
            );
            let location = cause.map(|cause| {
                let location = self.locator.location(cause);
                if self.is_on_new_side(cause) {
                    location
                } else {
                    moved(&location)
                }
            });
            Finding {
                rule,
                level,
                message: format!("{verb} ({identity}):\n{}", first_lines(lines.iter()).join("\n")),
                location: location.unwrap_or_default(),
                identity,
                suppression: None,
            }
        };
        by_cause.into_iter().map(finding).collect()
    }
}

pub fn summary(opened: &Difference<'_>, closed: &Difference<'_>) -> String {
    let mut summary = format!(
        "This change opens {} and closes {}.",
        text::count(opened.connections.count(), "connection"),
        closed.connections.count()
    );
    for (kind, words) in [
        (Peers::Hosts, "By domain name or node selector"),
        (Peers::Pods, "For pods that are not in the input"),
    ] {
        let [opens, closes] = [opened, closed].map(|side| kind.entries(&side.exposure).count());
        if opens + closes > 0 {
            summary += &format!(" {words}, it opens {opens} and closes {closes}.");
        }
    }
    summary
}
