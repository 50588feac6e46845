//! Applies the annotations that suppress a warning on its object.

use fairlead_manifests::{IGNORE_ANNOTATION, Origin, Snapshot};

use super::finding::{Finding, Severity};
use super::rules;

/// Returns the reason for which the finding's object suppresses it.
pub fn reason(snapshot: &Snapshot, finding: &Finding) -> Option<String> {
    let origin = snapshot.origins.get(finding.object.as_ref()?)?;
    let key = format!("{IGNORE_ANNOTATION}-{}", finding.code);
    let reason = origin.suppressions.get(&key)?;
    (finding.severity == Severity::Warning && problem(&key, reason).is_none()).then(|| reason.clone())
}

/// Reports the object's annotations that suppress nothing, though their author believes so.
pub fn malformed(object: &str, origin: &Origin) -> impl Iterator<Item = Finding> {
    origin.suppressions.iter().filter_map(move |(key, reason)| {
        Some(Finding::new(
            origin.location.clone(),
            Severity::Error,
            rules::BAD_SUPPRESSION,
            Some(object.into()),
            format!("the annotation {key} {}", problem(key, reason)?),
        ))
    })
}

fn problem(key: &str, reason: &str) -> Option<String> {
    let code = key
        .strip_prefix(IGNORE_ANNOTATION)
        .and_then(|rest| rest.strip_prefix('-'))
        .unwrap_or_default();
    if rules::is_error(code) {
        Some("names an error, and only warnings can be suppressed".into())
    } else if !rules::is_warning(code) {
        Some(format!(
            "names no known code; write it as in {IGNORE_ANNOTATION}-no-dns: REASON"
        ))
    } else {
        reason.is_empty().then(|| "needs a reason as its value".into())
    }
}
