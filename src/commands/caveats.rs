//! Prints why a result may differ from what happens in the cluster: what was not read, and the agents' settings.

use std::collections::BTreeSet;
use std::fmt;

use fairlead_manifests::{Location, Snapshot};
use fairlead_policy_analysis::{Enforcement, text};
use serde::Serialize;

use super::unsupported::{first_lines, section};
use crate::output;
use crate::report::{Finding, Level, Rule};

const NOT_READ: &str = "Not read, so this answer may be incomplete";
const ENFORCEMENT: &str = "Enforcement";
const CAVEAT: Rule = Rule {
    code: "caveat",
    summary: "The answer may differ from what happens in the cluster.",
    help: "Give the rendered manifests of what was not read, and check the agents' settings.",
};

/// As text, it is empty or starts with a blank line.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Caveats<'a> {
    not_read: BTreeSet<&'a str>,
    enforcement_notes: BTreeSet<String>,
}

/// A command's result, followed by its caveats.
#[derive(Serialize)]
pub struct WithCaveats<'a, T> {
    #[serde(flatten)]
    result: T,
    #[serde(flatten)]
    caveats: &'a Caveats<'a>,
}

impl<'a> Caveats<'a> {
    pub fn of(snapshots: &[&'a Snapshot]) -> Self {
        let mut caveats = Self::default();
        for Snapshot {
            nodes,
            pods,
            inventory,
            cluster_policies,
            ..
        } in snapshots
        {
            caveats.not_read.extend(inventory.gaps.keys().map(String::as_str));
            let enforcement = Enforcement::new(nodes, pods, inventory);
            caveats.enforcement_notes.extend(enforcement.notes());
            let left_to_npm = enforcement.without_guardrails();
            if !cluster_policies.is_empty() && !left_to_npm.is_empty() {
                caveats.enforcement_notes.insert(format!(
                    "on {}: policy is left to Azure NPM, which ignores ClusterNetworkPolicy",
                    text::some_of(left_to_npm)
                ));
            }
        }
        caveats
    }

    pub fn after<T>(&'a self, result: T) -> WithCaveats<'a, T> {
        WithCaveats {
            result,
            caveats: self,
        }
    }

    /// For a command whose standard output is another program's input. What was not read has its warning already.
    pub fn warn(&self) {
        self.enforcement_notes.iter().for_each(output::warning);
    }

    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        self.sections().map(|(heading, lines)| Finding {
            rule: &CAVEAT,
            level: Level::Warning,
            message: format!("{heading}:\n{}", lines.join("\n")),
            location: Location::default(),
            identity: heading.into(),
            suppression: None,
        })
    }

    /// Returns each heading that has lines, with those lines. They are not yet escaped.
    pub fn sections(&self) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        let sections = [
            (NOT_READ, first_lines(self.not_read.iter())),
            (ENFORCEMENT, first_lines(self.enforcement_notes.iter())),
        ];
        sections.into_iter().filter(|(_, lines)| !lines.is_empty())
    }
}

impl fmt::Display for Caveats<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sections()
            .try_for_each(|(heading, lines)| f.write_str(&section(heading, &lines)))
    }
}

impl<T: fmt::Display> fmt::Display for WithCaveats<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.result, self.caveats)
    }
}
