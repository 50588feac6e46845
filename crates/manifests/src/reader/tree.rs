//! Reads a directory as a repository has it: plain manifests, kustomizations, charts and other files.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use fairlead_model::inventory::Hidden;
use serde_json::Value;

use super::{Cursor, NO_OBJECTS, Pending, Reader};
use crate::kustomize::{self, Sources};
use crate::parse::{Document, Source, without_inner_boms};
use crate::{Diagnostic, DiagnosticKind, Purpose, files, shape};

const CHART_FILE: &str = "Chart.yaml";
const CHART_ADVICE: &str = "render it with `helm template`, and give the result";
/// Programs turn these files into manifests.
const TEMPLATE_EXTENSIONS: [&str; 9] = [
    "jsonnet",
    "libsonnet",
    "cue",
    "tf",
    "tpl",
    "tmpl",
    "gotmpl",
    "j2",
    "jinja",
];
/// These hold Kubernetes's own schemas, which mention every kind.
const LIBRARY_DIRECTORIES: [&str; 2] = ["cue.mod", "node_modules"];
/// A file with one of these in its name configures a chart.
const SETTINGS_NAMES: [&str; 3] = ["values", "helmfile", "fleet"];
/// A document with any of these was meant as a manifest.
const MANIFEST_KEYS: [&str; 4] = ["apiVersion", "kind", "metadata", "spec"];
const MAX_NAMED_FILES: usize = 5;

impl Reader {
    pub fn read_paths(&mut self, paths: &[PathBuf]) {
        for path in paths {
            let result = if let Some(file) = kustomize::file_in(path) {
                self.read_kustomization(&file, paths)
            } else if path.is_dir() {
                self.read_directory(path)
            } else if kustomize::is_kustomization(path) && path.is_file() {
                self.read_kustomization(path, paths)
            } else {
                self.read_file(path);
                Ok(())
            };
            self.diagnostics.extend(result.err());
        }
    }

    fn read_directory(&mut self, root: &Path) -> Result<(), Diagnostic> {
        let all = match self.purpose {
            Purpose::Analysis => files::find_in_repository(root)?,
            _ => files::find(root, |_| true)?,
        };
        let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).display().to_string();
        let is_in = |file: &Path, markers: &[&Path]| {
            markers
                .iter()
                .any(|marker| file.starts_with(kustomize::directory_of(marker)))
        };
        let mut charts = Vec::new();
        for file in all.iter().filter(|file| file.ends_with(CHART_FILE)) {
            // Names are in order, so a chart comes before those in its `charts` directory.
            if !is_in(file, &charts) {
                charts.push(file.as_path());
            }
        }
        let outside_charts = all
            .iter()
            .map(PathBuf::as_path)
            .filter(|file| !is_in(file, &charts));
        let (kustomizations, others): (Vec<_>, Vec<_>) =
            outside_charts.partition(|file| kustomize::is_kustomization(file));
        let (overlays, unused) = kustomize::overlays_and_unused(&kustomizations);

        let mut has_manifests = false;
        let mut unrelated = Vec::new();
        // A kustomization decides which of the files beside and below it count.
        let (kustomized, plain): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|file| is_in(file, &kustomizations));
        let chart_keys = value_keys(&charts);
        for file in plain {
            if !files::is_manifest(file) {
                self.note_if_template(file, &relative(file));
            } else if self.purpose != Purpose::Analysis {
                has_manifests = true;
                self.read_file(file);
            } else {
                match files::read(file, |text| {
                    self.read_if_manifest(file, &relative(file), text, &chart_keys)
                }) {
                    Ok(Content::Manifest) => has_manifests = true,
                    Ok(Content::Unrelated) => unrelated.push(relative(file)),
                    Ok(Content::Empty | Content::Settings) => {}
                    Err(diagnostic) => {
                        has_manifests = true;
                        self.diagnostics.push(diagnostic);
                    }
                }
            }
        }
        has_manifests |= self.read_overlays(&overlays)?;
        for file in kustomize::unlisted(&kustomizations, kustomized) {
            self.note_unlisted(root, file, Hidden::Anywhere);
        }

        let charts = charts.iter().map(|file| (file, "Helm chart", CHART_ADVICE));
        let unused = unused
            .iter()
            .map(|file| (file, "kustomization", "give an overlay that includes it"));
        for (file, what, advice) in charts.chain(unused) {
            let message = format!("this {what} is not read; {advice}");
            if !has_manifests || self.purpose != Purpose::Analysis {
                return Err(refusal(file, message));
            }
            let directory = kustomize::directory_of(file);
            let inside = all.iter().filter(|other| other.starts_with(directory));
            let content: String = inside
                .map(|other| format!("{}\0{}\0", relative(other), content_of(other)))
                .collect();
            self.add_gap(
                format!("{what} {}", relative(directory)),
                Hidden::Anywhere,
                &content,
                Some(file),
                message,
            );
        }
        if !has_manifests {
            return Err(refusal(
                root,
                "holds no .yaml, .yml or .json file with a Kubernetes object",
            ));
        }
        if !unrelated.is_empty() {
            let count = unrelated.len();
            unrelated.truncate(MAX_NAMED_FILES);
            let more = if count > MAX_NAMED_FILES {
                format!(" and {} more", count - MAX_NAMED_FILES)
            } else {
                String::new()
            };
            let message = format!("no Kubernetes object is in {}{more}", unrelated.join(", "));
            self.warn_skipped(Some(root), message);
        }
        Ok(())
    }

    fn read_if_manifest(
        &mut self,
        file: &Path,
        name: &str,
        text: &str,
        chart_keys: &BTreeSet<String>,
    ) -> Content {
        let label = files::label(file);
        let text = without_inner_boms(text);
        let source = Source::new(&label, &text);
        let documents = source.documents();
        let is_settings = SETTINGS_NAMES.iter().any(|word| name.contains(word))
            || (files::has_extension(file, &["yaml", "yml"])
                && documents
                    .iter()
                    .flatten()
                    .flat_map(keys)
                    .any(|key| chart_keys.contains(key)));
        // Other programs' files have an `apiVersion` too, but a number. A chart's values may have a `kind`.
        let is_manifest = |document: &Document<'_>| {
            let has = |key| document.value.get(key).is_some_and(|value| !value.is_number());
            has("apiVersion") || (!is_settings && MANIFEST_KEYS.into_iter().any(has))
        };
        match documents {
            Ok(documents) if documents.is_empty() => return Content::Empty,
            Ok(documents) if documents.iter().any(is_manifest) => {
                self.read_documents(&label, &source, documents)
            }
            Err(diagnostic) if ["apiVersion", "podSelector"].iter().any(|key| text.contains(key)) => {
                self.diagnostics.push(diagnostic);
            }
            _ if is_settings || mentions_policy(&text) => {
                let message = "is no manifest, and what is made from it is not read".into();
                self.add_gap(name.into(), Hidden::Anywhere, &text, Some(file), message);
                return Content::Settings;
            }
            _ => return Content::Unrelated,
        }
        Content::Manifest
    }

    fn note_if_template(&mut self, file: &Path, name: &str) {
        let is_library = Path::new(name)
            .iter()
            .any(|part| LIBRARY_DIRECTORIES.iter().any(|library| part == *library));
        if self.purpose == Purpose::Analysis
            && !is_library
            && files::has_extension(file, &TEMPLATE_EXTENSIONS)
        {
            let content = content_of(file);
            if mentions_policy(&content) {
                let message =
                    "mentions NetworkPolicy, and is not read; render it, and give the result".into();
                self.add_gap(name.into(), Hidden::Anywhere, &content, Some(file), message);
            }
        }
    }

    fn read_kustomization(&mut self, file: &Path, given: &[PathBuf]) -> Result<(), Diagnostic> {
        if !self.read_overlays(&[file])? {
            return Err(refusal(file, NO_OBJECTS));
        }
        // The user asked for what it renders, so other files are only named, and cannot fail the command.
        let root = kustomize::directory_of(file);
        let all = files::find_in_repository(root).unwrap_or_default();
        let is_given = |other: &Path| {
            given
                .iter()
                .any(|path| other.starts_with(path) && !root.starts_with(path))
        };
        let others = all.iter().map(PathBuf::as_path).filter(|other| !is_given(other));
        for other in kustomize::unlisted(&[file], others.collect()) {
            self.note_unlisted(root, other, Hidden::Nothing);
        }
        Ok(())
    }

    /// Returns whether they render any object.
    fn read_overlays(&mut self, overlays: &[&Path]) -> Result<bool, Diagnostic> {
        if let Some(file) = overlays.first().filter(|_| !self.may_render) {
            let message = "the agent renders no kustomization; give it the output of `kubectl kustomize`";
            return Err(refusal(file, message));
        }
        let mut has_objects = false;
        for (&file, text) in overlays.iter().zip(kustomize::render_all(overlays)) {
            let text = text.map_err(|error| refusal(file, error))?;
            let documents = Source::new("", &text).documents();
            let documents =
                documents.map_err(|error| refusal(file, format!("as rendered: {}", error.message)))?;
            has_objects |= !documents.is_empty();
            // One overlay could otherwise hide what another opens.
            for (object, labels) in documents
                .iter()
                .filter_map(|document| exclusive_identity(&document.value))
            {
                if let Some((other, earlier)) = self
                    .rendered_by
                    .insert(object.clone(), (file.into(), labels.clone()))
                    && other != file
                    && (labels.is_none() || labels != earlier)
                {
                    let other = kustomize::directory_of(&other).display();
                    let message = format!(
                        "this overlay and {other} both render {object}, so they cannot be in one cluster; \
                         run the command once for each overlay, with a path such as {other}"
                    );
                    return Err(refusal(file, message));
                }
            }
            self.read_rendered(file, documents);
        }
        Ok(has_objects)
    }

    fn read_rendered(&mut self, kustomization: &Path, documents: Vec<Document<'_>>) {
        let sources = Sources::of(kustomization);
        let mut pending = Pending::default();
        let mut rendered = Vec::new();
        for document in documents {
            let mut cursor = Cursor {
                location: sources.of_object(&document.value),
                ..Cursor::default()
            };
            cursor.field_path.document = rendered.len();
            rendered.push(document.value.clone());
            self.read_object(document.value, document.items, cursor, &mut pending);
        }
        let locations = sources.of_fields(&rendered, pending.field_paths());
        self.record(pending, |field| locations.get(field).cloned().unwrap_or_default());
    }
}

/// What a YAML or JSON file in a directory turns out to hold.
enum Content {
    Manifest,
    Empty,
    /// Settings from which manifests may be made, such as a chart's values.
    Settings,
    Unrelated,
}

fn refusal(path: &Path, message: impl Display) -> Diagnostic {
    Diagnostic::in_file(DiagnosticKind::Inaccessible, path.display(), None, message)
}

/// Returns the top-level keys of the charts' default values. A file that sets one may be values, whatever its name.
fn value_keys(charts: &[&Path]) -> BTreeSet<String> {
    let of_text = |text: &str| {
        let documents = Source::new("", text).documents().unwrap_or_default();
        Vec::from_iter(documents.iter().flat_map(keys).cloned())
    };
    let of_chart = |chart: &&Path| files::read(&chart.with_file_name("values.yaml"), of_text).ok();
    charts.iter().filter_map(of_chart).flatten().collect()
}

fn keys<'a>(document: &'a Document<'_>) -> Vec<&'a String> {
    document
        .value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys())
        .collect()
}

/// Only compares and searches use it, so any bytes will do.
fn content_of(file: &Path) -> String {
    fs::read(file).map_or_else(
        |error| error.to_string(),
        |bytes| bytes.escape_ascii().to_string(),
    )
}

pub(super) fn mentions_policy(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    text.contains("networkpolic") || text.contains("network_polic")
}

/// Names an object that two overlays of one cluster would not both have. They may share a Namespace or a
/// cluster policy, so those come with their labels or spec, which must agree.
pub(super) fn exclusive_identity(object: &Value) -> Option<(String, Option<Value>)> {
    let kind = object["kind"].as_str()?;
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str()?;
    if kind == "Namespace" {
        return Some((format!("{kind} {name}"), Some(metadata["labels"].clone())));
    }
    if kind == "ClusterNetworkPolicy" {
        return Some((format!("{kind} {name}"), Some(object["spec"].clone())));
    }
    let group = object["apiVersion"].as_str()?.split('/').next()?;
    let matters = ["NetworkPolicy", "Pod"].contains(&kind)
        || shape::is_deployer(group, kind)
        || !shape::pod_templates(object, group).is_empty();
    let namespace = metadata["namespace"].as_str().unwrap_or("default");
    matters.then(|| (format!("{kind} {namespace}/{name}"), None))
}
