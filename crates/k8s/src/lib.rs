//! The Kubernetes API server, as a stream of [`Change`]s, and the decoding of its objects. The only user of `kube`.

pub mod cluster;
pub mod decode;

use std::time::Instant;

use fairlead_model::Change;
use fairlead_model::unsupported::UnsupportedPolicies;

/// What a source sends to the agent.
#[derive(Debug)]
pub enum Report {
    /// `changes` belong together: no plan may be computed from only some of them.
    Changes {
        resource: &'static str,
        changes: Vec<Change>,
    },
    /// A list as it was last read, in place of one that is refused now. The source's failure stands.
    LastKnown(Box<Change>),
    /// The source keeps trying, and what it last sent stays in force.
    Failure { resource: &'static str, message: String },
    /// What the source last sent may be out of date from `since` on, until it next sends changes.
    Stale { resource: &'static str, since: Instant },
    /// All objects that cannot be read now, each with its name and the cause. They fail closed.
    Unreadable {
        resource: &'static str,
        objects: Vec<String>,
    },
    /// All policies of kinds that are not enforced.
    Unsupported(UnsupportedPolicies),
}

/// An error with all its causes, on one line.
fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| {
        if text.contains(&cause) {
            text
        } else {
            format!("{text}: {cause}")
        }
    })
}
