//! YAML or JSON text to documents.

use serde_json::Value;
use serde_saphyr::{Budget, NonFiniteFloatPolicy, Options, Spanned};

use super::Problem;

pub(super) struct Document {
    pub line: Option<u64>,
    pub value: Value,
}

/// The documents that hold something.
pub(super) fn parse(file: &str, text: &str) -> Result<Vec<Document>, Problem> {
    let mut documents = json(text).map_or_else(|| yaml(file, text), Ok)?;
    documents.retain(|document| !document.value.is_null());
    Ok(documents)
}

/// Far faster than the YAML parser on a cluster dump, and reads objects that follow each other.
fn json(text: &str) -> Option<Vec<Document>> {
    let values = serde_json::Deserializer::from_str(text).into_iter();
    values.map(|value| Some(Document { line: None, value: value.ok()? })).collect()
}

fn yaml(file: &str, text: &str) -> Result<Vec<Document>, Problem> {
    // The defaults suit a configuration file, not a cluster dump. Limits on aliases and depth stay.
    let mut budget = Budget::default();
    budget.max_documents = usize::MAX;
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_total_scalar_bytes = budget.max_total_scalar_bytes.saturating_add(text.len());
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    options.budget = Some(budget);
    // As kubectl reads them.
    options.legacy_octal_numbers = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.with_snippet = false;

    let documents: Vec<Spanned<Value>> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| {
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Problem { line: error.location().map(|at| at.line()), ..Problem::in_file(file, message) }
        })?;
    Ok(documents
        .into_iter()
        .map(|doc| Document { line: Some(doc.referenced.line()), value: doc.value })
        .collect())
}
