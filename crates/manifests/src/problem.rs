//! What is wrong with the input, and where.

use std::fmt;
use std::sync::Arc;

use super::Snapshot;

/// Where an object or one of its fields is written.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// `None` for an object from a cluster.
    pub file: Option<Arc<str>>,
    pub line: Option<u64>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.file.as_deref().unwrap_or("cluster"))?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    /// A file could not be opened at all.
    Inaccessible,
    Unreadable,
    /// The policy isolates its pods, but the faulty entry allows nothing.
    FaultyPolicy,
    /// It can be read, but the API server would not take it.
    Refused,
    LegacyCidr,
    UnknownField,
    IgnoredRules,
    Replaced,
    Skipped,
    /// A policy of a kind that we do not enforce, or such a kind that could not be listed.
    UnsupportedPolicy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub concern: Concern,
    pub place: Place,
    /// Its kind and name.
    pub object: Option<String>,
    pub namespace: Option<Arc<str>>,
    pub message: String,
}

impl Problem {
    pub(super) fn in_file(
        concern: Concern,
        file: impl fmt::Display,
        line: Option<u64>,
        message: impl fmt::Display,
    ) -> Self {
        let place = Place {
            file: Some(file.to_string().into()),
            line,
        };
        Self {
            concern,
            place,
            object: None,
            namespace: None,
            message: message.to_string(),
        }
    }

    /// A cluster enforces a faulty policy as far as it can be read, so there it is only news.
    pub(super) fn fails_the_load(&self) -> bool {
        self.concern < Concern::FaultyPolicy
            || (self.concern == Concern::FaultyPolicy && self.place.file.is_some())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.place)?;
        self.object
            .iter()
            .try_for_each(|object| write!(f, "{object}: "))?;
        f.write_str(&self.message)
    }
}

#[derive(Debug)]
pub struct LoadError {
    pub problems: Vec<Problem>,
    /// All that could be read.
    pub partial: Box<Snapshot>,
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        let mut lines: Vec<_> = self.problems.iter().take(SHOWN).map(Problem::to_string).collect();
        if self.problems.len() > SHOWN {
            lines.push(format!("and {} more", self.problems.len() - SHOWN));
        }
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for LoadError {}
