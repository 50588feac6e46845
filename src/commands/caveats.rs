//! Prints why a result may differ from what happens in the cluster: what was not read, and the agents' settings.

use std::collections::BTreeSet;
use std::fmt;

use fairlead_manifests::Snapshot;
use fairlead_policy_analysis::Enforcement;
use serde::Serialize;

use super::unsupported::{first_lines, section};

const NOT_READ: &str = "Not read, so this answer may be incomplete";
const ENFORCEMENT: &str = "Enforcement";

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
            ..
        } in snapshots
        {
            caveats.not_read.extend(inventory.gaps.keys().map(String::as_str));
            caveats
                .enforcement_notes
                .extend(Enforcement::new(nodes, pods, inventory).notes());
        }
        caveats
    }

    pub fn after<T>(&'a self, result: T) -> WithCaveats<'a, T> {
        WithCaveats {
            result,
            caveats: self,
        }
    }

    /// Each heading has its lines, which are not yet escaped.
    pub fn sections(&self) -> [(&'static str, Vec<String>); 2] {
        [
            (NOT_READ, first_lines(self.not_read.iter())),
            (ENFORCEMENT, first_lines(self.enforcement_notes.iter())),
        ]
    }
}

impl fmt::Display for Caveats<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sections()
            .iter()
            .try_for_each(|(heading, lines)| f.write_str(&section(heading, lines)))
    }
}

impl<T: fmt::Display> fmt::Display for WithCaveats<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.result, self.caveats)
    }
}
