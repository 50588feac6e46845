//! Traces rendered objects back to the files that they came from, since rendered text has no line to point at.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::{Kustomization, real_path};
use crate::parse::{FieldPath, Source};
use crate::{Location, files};

/// The objects in a kustomization's resource files, followed by those in its patch files.
pub(crate) struct Sources {
    kustomization: Location,
    /// Each file has its name and its text.
    files: Vec<(Arc<str>, String)>,
    objects: Vec<SourceObject>,
}

struct SourceObject {
    file: usize,
    is_patch: bool,
    line: Option<u64>,
    path: FieldPath,
    value: Value,
}

impl Sources {
    pub fn of(kustomization: &Path) -> Self {
        let mut sources = Self {
            kustomization: Location {
                file: Some(files::label(kustomization).into()),
                line: Some(1),
            },
            files: Vec::new(),
            objects: Vec::new(),
        };
        let all = Kustomization::with_all_included(kustomization);
        for (fields, is_patch) in [
            (["resources", "bases"], false),
            (["patches", "patchesStrategicMerge"], true),
        ] {
            for path in all
                .iter()
                .flat_map(|each| each.paths(&fields))
                .filter(|path| path.is_file())
            {
                if let Ok(text) = files::read(&path, str::to_owned) {
                    sources.add(&path, text, is_patch);
                }
            }
        }
        sources
    }

    fn add(&mut self, path: &Path, text: String, is_patch: bool) {
        let documents = Source::new("", &text).documents().unwrap_or_default();
        let mappings = documents
            .into_iter()
            .filter(|document| document.value.is_object());
        for (index, document) in mappings.enumerate() {
            let items = document.items.into_iter().enumerate();
            let items =
                items.filter_map(|(index, item)| Some((format!("items[{index}]"), item.parse().ok()?)));
            for (path, value) in items.chain([(String::new(), document.value)]) {
                self.objects.push(SourceObject {
                    file: self.files.len(),
                    is_patch,
                    line: document.line,
                    path: FieldPath {
                        document: index,
                        path,
                    },
                    value,
                });
            }
        }
        self.files
            .push((files::label(&without_parent_steps(path)).into(), text));
    }

    /// Returns where a rendered object starts, or the kustomization if that cannot be told.
    pub fn of_object(&self, rendered: &Value) -> Location {
        match self.candidates(rendered).first() {
            Some(object) => self.location(object.file, object.line),
            None => self.kustomization.clone(),
        }
    }

    /// Locates fields of the `rendered` documents. One that no file has as rendered is the kustomization's doing.
    pub fn of_fields<'p>(
        &self,
        rendered: &[Value],
        fields: impl Iterator<Item = &'p FieldPath>,
    ) -> BTreeMap<FieldPath, Location> {
        let mut locations = BTreeMap::new();
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for field in fields {
            let object = &rendered[field.document];
            let pointer = format!("/{}", field.path.replace(['.', '['], "/").replace(']', ""));
            let has_it = |source: &&SourceObject| source.value.pointer(&pointer) == object.pointer(&pointer);
            match self.candidates(object).into_iter().find(has_it) {
                Some(source) => by_file
                    .entry(source.file)
                    .or_default()
                    .push((field, source.path.join(&field.path))),
                None => _ = locations.insert(field.clone(), self.kustomization.clone()),
            }
        }
        for (file, fields) in by_file {
            let lines = Source::new("", &self.files[file].1).lines(fields.iter().map(|(_, in_file)| in_file));
            for (field, in_file) in &fields {
                locations.insert((*field).clone(), self.location(file, lines.of(in_file)));
            }
        }
        locations
    }

    /// Returns the resource that was most likely rendered so, and then its patches. A kustomization may add a
    /// prefix or a suffix to a name, and replace a namespace.
    fn candidates(&self, rendered: &Value) -> Vec<&SourceObject> {
        let name = rendered["metadata"]["name"].as_str().unwrap_or_default();
        let likeness = |source: &SourceObject| {
            let metadata = &source.value["metadata"];
            let written = metadata["name"].as_str()?;
            (source.value["kind"] == rendered["kind"] && name.contains(written)).then(|| {
                let is_same_namespace = metadata["namespace"] == rendered["metadata"]["namespace"];
                (
                    written.len(),
                    is_same_namespace,
                    source.value["spec"] == rendered["spec"],
                )
            })
        };
        let similar = || {
            self.objects
                .iter()
                .filter_map(|source| Some((likeness(source)?, source)))
        };
        let resources = || similar().filter(|(_, source)| !source.is_patch);
        let best = resources().map(|(likeness, _)| likeness).max();
        let mut found: Vec<_> = resources()
            .filter(|(likeness, _)| Some(*likeness) == best)
            .collect();
        // The kustomization is a better place to point at than a file that may be the wrong one.
        if found
            .windows(2)
            .any(|pair| self.files[pair[0].1.file].0 != self.files[pair[1].1.file].0)
        {
            found.clear();
        }
        let shortest = best.map_or(0, |(length, ..)| length);
        found.extend(similar().filter(|((length, ..), source)| source.is_patch && *length >= shortest));
        found.into_iter().map(|(_, source)| source).collect()
    }

    fn location(&self, file: usize, line: Option<u64>) -> Location {
        Location {
            file: Some(self.files[file].0.clone()),
            line,
        }
    }
}

/// Turns `overlays/prod/../../base/a.yaml` into `base/a.yaml`, unless a link makes those differ.
fn without_parent_steps(path: &Path) -> PathBuf {
    let mut short = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir && short.file_name().is_some() {
            short.pop();
        } else {
            short.push(component);
        }
    }
    if real_path(&short) == real_path(path) {
        short
    } else {
        path.into()
    }
}
