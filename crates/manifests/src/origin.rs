//! Where each object is written, and which of `check`'s findings its annotations suppress.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Location;

/// An annotation's key is this, a hyphen and a finding's code. Its value is the reason.
pub const IGNORE_ANNOTATION: &str = "fairlead/ignore";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// An item of a List has the line of the List.
    pub location: Location,
    /// The annotations whose keys start with [`IGNORE_ANNOTATION`], not yet validated.
    pub suppressions: BTreeMap<String, String>,
}

impl Origin {
    /// Returns `None` if there is nothing to keep, as for most of a cluster's objects.
    pub(crate) fn of(object: &Value, location: &Location) -> Option<Self> {
        let annotations = object["metadata"]["annotations"]
            .as_object()
            .into_iter()
            .flatten();
        let suppressions: BTreeMap<_, _> = annotations
            .filter(|(key, _)| key.starts_with(IGNORE_ANNOTATION))
            .map(|(key, reason)| (key.clone(), reason.as_str().unwrap_or_default().trim().to_owned()))
            .collect();
        (location.file.is_some() || !suppressions.is_empty()).then(|| Self {
            location: location.clone(),
            suppressions,
        })
    }
}
