//! Prints the policies that fairlead does not enforce.

use std::fmt;

use fairlead_model::unsupported::{UnsupportedPolicies, UnsupportedPolicy};
use serde::Serialize;

use crate::output;
use crate::text::{CAUTION, paint, plain};

pub const HEADING: &str = "Not enforced by fairlead, and not taken into account";
const MAX_SHOWN: usize = 20;

/// A command's result, followed by the policies that it leaves out.
#[derive(Serialize)]
pub struct WithUnsupported<'a, T> {
    #[serde(flatten)]
    pub result: T,
    #[serde(flatten)]
    pub unsupported: Unsupported<'a>,
}

/// As text, it is empty or starts with a blank line.
#[derive(Clone, Copy)]
pub struct Unsupported<'a>(pub &'a UnsupportedPolicies);

#[derive(Serialize)]
pub struct PolicyJson<'a> {
    group: &'a str,
    kind: &'a str,
    namespace: Option<&'a str>,
    name: &'a str,
}

#[derive(Serialize)]
struct UnlistedJson<'a> {
    group: &'a str,
    kind: &'a str,
    reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    unsupported_policies: Vec<PolicyJson<'a>>,
    unlisted_policy_kinds: Vec<UnlistedJson<'a>>,
}

impl<'a> From<&'a UnsupportedPolicy> for PolicyJson<'a> {
    fn from(
        UnsupportedPolicy {
            kind,
            namespace,
            name,
        }: &'a UnsupportedPolicy,
    ) -> Self {
        Self {
            group: kind.group,
            kind: kind.name,
            namespace: namespace.as_deref(),
            name,
        }
    }
}

impl<'a> Unsupported<'a> {
    pub fn after<T>(self, result: T) -> WithUnsupported<'a, T> {
        WithUnsupported {
            result,
            unsupported: self,
        }
    }

    /// The lines to show under [`HEADING`], not yet escaped.
    pub fn lines(self) -> Vec<String> {
        let mut lines = first_lines(self.0.found.keys());
        lines.extend(self.0.unlisted_messages());
        lines
    }

    /// For a command whose standard output is another program's input.
    pub fn warn(self) {
        for line in self.lines() {
            output::warning(format_args!(
                "not enforced by fairlead, and not taken into account: {line}"
            ));
        }
    }
}

/// Lists the first few items, and says how many more there are.
pub fn first_lines(items: impl ExactSizeIterator<Item = impl fmt::Display>) -> Vec<String> {
    let more = items.len().saturating_sub(MAX_SHOWN);
    let mut lines: Vec<_> = items.take(MAX_SHOWN).map(|item| item.to_string()).collect();
    if more > 0 {
        lines.push(format!("and {more} more, which -o json lists"));
    }
    lines
}

/// A heading with indented lines, after a blank line. It is empty if there are no lines.
pub fn section(heading: &str, lines: &[String]) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let lines: Vec<_> = lines.iter().map(plain).collect();
    format!("\n{}:\n  {}\n", paint(CAUTION, heading), lines.join("\n  "))
}

impl Serialize for Unsupported<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unlisted = self.0.unlisted.iter().map(|(kind, reason)| UnlistedJson {
            group: kind.group,
            kind: kind.name,
            reason: reason.to_string(),
        });
        let json = Json {
            unsupported_policies: self.0.found.keys().map(PolicyJson::from).collect(),
            unlisted_policy_kinds: unlisted.collect(),
        };
        json.serialize(serializer)
    }
}

impl fmt::Display for Unsupported<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&section(HEADING, &self.lines()))
    }
}

impl<T: fmt::Display> fmt::Display for WithUnsupported<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.result, self.unsupported)
    }
}
