//! Kubernetes or manifest files, as one stream of [`Change`]s. The only user of `kube`.

pub mod cluster;
mod decode;
pub mod manifests;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use fairlead_model::Change;

/// What a source sends to the agent.
#[derive(Debug)]
pub enum Report {
    /// `changes` belong together: no plan may be drawn from a part of them.
    Changes { resource: &'static str, changes: Vec<Change> },
    /// The source keeps trying, and what it last sent stands.
    Failure { resource: &'static str, message: String },
}

/// An error with all its causes, on one line.
fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
}
