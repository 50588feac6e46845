//! Names the manifests beside and below a kustomization that it leaves out.

use std::path::Path;

use fairlead_model::inventory::Hidden;

use super::Reader;
use super::tree::{exclusive_identity, mentions_policy};
use crate::parse::Source;
use crate::{Purpose, files};

impl Reader {
    /// Such a file was forgotten, is switched off, or is applied in another way. `policies_hide` says whether
    /// an edit to one that has a policy counts as a change.
    pub(super) fn note_unlisted(&mut self, root: &Path, file: &Path, policies_hide: Hidden) {
        if self.purpose != Purpose::Analysis || !files::is_manifest(file) {
            return;
        }
        let Ok(text) = files::read(file, str::to_owned) else {
            return;
        };
        let documents = Source::new("", &text).documents().unwrap_or_default();
        let mut objects = documents.iter().map(|document| &document.value);
        let mut kinds = objects.clone().filter_map(|object| object["kind"].as_str());
        let hides = if kinds.any(|kind| mentions_policy(kind) || kind == "List" && mentions_policy(&text)) {
            policies_hide
        } else if objects.any(|object| exclusive_identity(object).is_some()) {
            Hidden::Nothing
        } else {
            return;
        };
        let name = file.strip_prefix(root).unwrap_or(file).display().to_string();
        let message = "is not read, since no kustomization that was rendered lists it".into();
        self.add_gap(name, hides, &text, Some(file), message);
    }
}
