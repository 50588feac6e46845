//! Whether policy is enforced: the canary, and the emergency switch.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// On a Node, it overrides the agent's flag.
pub const MODE_LABEL: &str = "fairlead/mode";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// All traffic passes, and what policy would deny is reported.
    Audit,
    Off,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Enforce, Self::Audit, Self::Off];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Off => "off",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not enforce, audit or off")]
pub struct UnknownMode(String);

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        Self::ALL
            .into_iter()
            .find(|mode| mode.name() == text)
            .ok_or_else(|| UnknownMode(text.into()))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How much of the node is left to Azure NPM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Npm {
    #[default]
    Absent,
    /// NPM runs, but is not known to enforce. We enforce, and leave its rules alone.
    Starting,
    /// NPM enforces, and we stand by.
    Enforcing,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Modes {
    pub flag: Mode,
    pub label: Option<Mode>,
    /// If there are any, an audit covers only these, and the others are enforced.
    pub audit_namespaces: BTreeSet<String>,
    /// The pods of these namespaces may send from any address.
    pub source_check_exempt: BTreeSet<String>,
    pub npm: Npm,
}

/// What the policy role tells the rest of the agent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyState {
    /// They decide whether a pod may start without its rules.
    pub modes: Modes,
    /// A complete, live plan is in the dataplane, and nothing bypasses it.
    pub is_in_force: bool,
    /// It is in force, and the mode is `enforce`.
    pub is_enforcing: bool,
    /// The node is left to Azure NPM.
    pub is_standing_by: bool,
}

impl Modes {
    /// What the operator asks for.
    pub fn chosen(&self) -> Mode {
        self.label.unwrap_or(self.flag)
    }

    pub fn stands_by(&self) -> bool {
        self.npm == Npm::Enforcing
    }

    /// An audit goes on beside NPM, since it blocks nothing and shows what a switch would.
    pub fn of_node(&self) -> Mode {
        match self.chosen() {
            Mode::Enforce if self.stands_by() => Mode::Off,
            mode => mode,
        }
    }

    pub fn checks_sources(&self, namespace: &str) -> bool {
        !self.source_check_exempt.contains(namespace)
    }

    pub fn of_namespace(&self, namespace: &str) -> Mode {
        let is_audited = self.audit_namespaces.is_empty() || self.audit_namespaces.contains(namespace);
        match self.of_node() {
            Mode::Audit if !is_audited && !self.stands_by() => Mode::Enforce,
            mode => mode,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standing_by_enforces_in_no_namespace_whatever_the_mode() {
        for (label, expected) in Mode::ALL.into_iter().zip([Mode::Off, Mode::Audit, Mode::Off]) {
            let audit_namespaces = ["audited".into()].into();
            let modes = Modes {
                label: Some(label),
                audit_namespaces,
                npm: Npm::Enforcing,
                ..Modes::default()
            };
            assert_eq!(
                ["audited", "other"].map(|name| modes.of_namespace(name)),
                [expected; 2]
            );
        }
    }
}
