//! Documents to a [`Snapshot`], noting every problem on the way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use fairlead_model::policy::ByDirection;
use fairlead_model::unsupported::{PolicyKind, UnsupportedPolicies};
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use super::kinds::{Category, Kind, Purpose};
use super::lines::{FieldPath, Lines};
use super::objects::Objects;
use super::packed::{Items, Packed};
use super::{
    Diagnostic, DiagnosticKind, LoadError, Location, PolicyLocations, Snapshot, documents, files, unsupported,
};
use fairlead_k8s::decode::{self, field::Field};

const NO_OBJECT: &str = "is not a Kubernetes object: it must be a mapping with a kind";

#[derive(Default)]
pub struct Reader {
    purpose: Purpose,
    namespace: Option<String>,
    objects: Objects,
    unsupported: UnsupportedPolicies,
    locations: BTreeMap<ObjectName, PolicyLocations>,
    diagnostics: Vec<Diagnostic>,
}

/// The object being read.
#[derive(Clone, Default)]
struct Cursor {
    location: Location,
    field_path: FieldPath,
    object: Option<String>,
    namespace: Option<Arc<str>>,
    /// What the items of a typed list, such as a `PodList`, are when they do not say.
    implied: Option<(Option<String>, String)>,
}

/// What one text has yielded, until the lines are looked up.
#[derive(Default)]
struct Pending {
    diagnostics: Vec<(Diagnostic, FieldPath)>,
    /// With its spot, and those of its rules.
    policies: Vec<(ObjectName, FieldPath, ByDirection<Vec<FieldPath>>)>,
    /// Of each document that is a mapping.
    item_spans: Vec<Vec<Range<usize>>>,
}

impl Pending {
    fn note(&mut self, cursor: &Cursor, kind: DiagnosticKind, field: &str, message: impl ToString) {
        let diagnostic = Diagnostic {
            kind,
            location: cursor.location.clone(),
            object: cursor.object.clone(),
            namespace: cursor.namespace.clone(),
            message: message.to_string(),
        };
        self.diagnostics.push((diagnostic, cursor.field_path.join(field)));
    }
}

impl Reader {
    /// An object that names no namespace goes in `namespace`, or else in `default`.
    pub fn new(purpose: Purpose, namespace: Option<String>) -> Self {
        Self {
            purpose,
            namespace,
            ..Self::default()
        }
    }

    pub fn read_paths(&mut self, paths: &[PathBuf]) {
        for path in paths {
            let found = files::find(path).map_err(|diagnostic| self.diagnostics.push(diagnostic));
            for file in found.into_iter().flatten() {
                let outcome = files::read(&file, |text| self.read_text(&files::label(&file), text));
                self.diagnostics.extend(outcome.err());
            }
        }
    }

    pub fn read_text(&mut self, file: &str, text: &str) {
        let documents = match documents::parse(file, text) {
            // Most likely a file that is being written. Taken at its word, it would open pods.
            Ok(documents) if documents.is_empty() => Err(Diagnostic::in_file(
                DiagnosticKind::Unreadable,
                file,
                None,
                "holds no objects",
            )),
            parsed => parsed,
        };
        let (mut pending, mut cursor) = (Pending::default(), Cursor::default());
        cursor.location.file = Some(file.into());
        for document in documents
            .map_err(|diagnostic| self.diagnostics.push(diagnostic))
            .into_iter()
            .flatten()
        {
            let Packed { mut value, items } = document.content;
            if !value.is_object() {
                self.diagnostics.push(Diagnostic::in_file(
                    DiagnosticKind::Unreadable,
                    file,
                    document.line,
                    NO_OBJECT,
                ));
                continue;
            }
            self.read_object(&mut value, items, cursor.clone(), &mut pending);
            pending.item_spans.push(document.item_spans);
            cursor.field_path.document += 1;
        }
        self.settle(pending, &cursor.location, text);
    }

    /// One item of a list from the API server.
    pub(crate) fn read_live(&mut self, kind: Kind, mut object: Value) {
        let cursor = Cursor {
            implied: Some((Some(kind.api_version.into()), kind.name.into())),
            ..Cursor::default()
        };
        let mut pending = Pending::default();
        self.read_object(&mut object, Items::default(), cursor, &mut pending);
        self.settle(pending, &Location::default(), "");
    }

    pub(crate) fn skip_live(&mut self, message: String) {
        self.diagnostics.push(Diagnostic {
            kind: DiagnosticKind::Skipped,
            location: Location::default(),
            object: None,
            namespace: None,
            message,
        });
    }

    /// Adds what a cluster has of the kinds that we do not enforce. Files that are read later replace them.
    pub fn add_live_unsupported(&mut self, live: UnsupportedPolicies) {
        let diagnostic = |object, namespace, message| Diagnostic {
            kind: DiagnosticKind::UnsupportedPolicy,
            location: Location::default(),
            object,
            namespace,
            message,
        };
        for policy in live.found.keys() {
            let namespace = policy.namespace.as_deref().map(Arc::from);
            self.diagnostics.push(diagnostic(
                Some(policy.to_string()),
                namespace,
                unsupported::NOT_ENFORCED.into(),
            ));
        }
        self.diagnostics.extend(
            live.unlisted_messages()
                .into_iter()
                .map(|message| diagnostic(None, None, message)),
        );
        self.unsupported.found.extend(live.found);
        self.unsupported.unlisted.extend(live.unlisted);
    }

    pub fn finish(self) -> Result<Snapshot, LoadError> {
        let (diagnostics, warnings): (Vec<_>, _) =
            self.diagnostics.into_iter().partition(Diagnostic::is_fatal);
        let snapshot = Snapshot {
            warnings,
            locations: self.locations,
            unsupported: self.unsupported,
            ..self.objects.into_snapshot()
        };
        if diagnostics.is_empty() {
            Ok(snapshot)
        } else {
            Err(LoadError {
                diagnostics,
                partial: Box::new(snapshot),
            })
        }
    }

    fn settle(&mut self, pending: Pending, file: &Location, text: &str) {
        let of_policies = pending
            .policies
            .iter()
            .flat_map(|(_, field_path, rules)| rules.ingress.iter().chain(&rules.egress).chain([field_path]));
        let field_paths = pending
            .diagnostics
            .iter()
            .map(|(_, field_path)| field_path)
            .chain(of_policies);
        let lines = Lines::find(text, &pending.item_spans, field_paths);
        let location = |field_path: &FieldPath| Location {
            line: lines.of(field_path),
            ..file.clone()
        };
        let placed = pending
            .diagnostics
            .into_iter()
            .map(|(diagnostic, field_path)| Diagnostic {
                location: location(&field_path),
                ..diagnostic
            });
        self.diagnostics
            .extend(documents::with_likely_causes(placed.collect(), text));
        for (name, field_path, rules) in pending.policies {
            let rules = ByDirection::from_fn(|direction| rules[direction].iter().map(location).collect());
            self.locations.insert(
                name,
                PolicyLocations {
                    policy: location(&field_path),
                    rules,
                },
            );
        }
    }

    fn read_object(&mut self, value: &mut Value, packed: Items, mut cursor: Cursor, pending: &mut Pending) {
        if !value.is_object() {
            return pending.note(&cursor, DiagnosticKind::Unreadable, "", NO_OBJECT);
        }
        if let Err(error) = self.try_object(value, packed, &mut cursor, pending) {
            pending.note(&cursor, DiagnosticKind::Unreadable, &error.field, &error);
        }
    }

    fn try_object(
        &mut self,
        value: &mut Value,
        packed: Items,
        cursor: &mut Cursor,
        pending: &mut Pending,
    ) -> Result<(), FieldError> {
        let (implied_version, implied_kind) = cursor.implied.take().unzip();
        let api_version = Field::root(value)
            .get("apiVersion")?
            .text()?
            .map(String::from)
            .or(implied_version.flatten());
        let written = Field::root(value)
            .get("kind")?
            .text()?
            .map(String::from)
            .or(implied_kind)
            .filter(|kind| !kind.is_empty());
        let hint = if api_version.is_none() {
            "; if this is no manifest, leave it out"
        } else {
            ""
        };
        let written = written.ok_or_else(|| FieldError::new("kind", format!("is missing{hint}")))?;

        let unsupported_kind = |name: &str| PolicyKind::find(api_version.as_deref()?, name);
        let is_read = |name: &&str| {
            name.is_empty()
                || Kind::resembling(name, self.purpose).is_some()
                || unsupported_kind(name).is_some()
        };
        if let Some(item_kind) = written.strip_suffix("List").filter(is_read) {
            value
                .get("items")
                .ok_or_else(|| FieldError::new("items", "is missing"))?;
            Field::root(value).get("items")?.items()?;
            // Only the outermost list is packed.
            let inline = value["items"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .map(Value::take);
            for (index, mut item) in inline.chain(packed.unpack()).enumerate() {
                let (field_path, implied) = (
                    cursor.field_path.join(&format!("items[{index}]")),
                    Some((api_version.clone(), item_kind.into())),
                );
                let cursor = Cursor {
                    field_path,
                    implied,
                    ..cursor.clone()
                };
                self.read_object(&mut item, Items::default(), cursor, pending);
            }
            return Ok(());
        }
        if let Some(kind) = unsupported_kind(&written) {
            let policy = unsupported::identify(kind, value, self.namespace.as_deref().unwrap_or("default"));
            cursor.object = Some(policy.to_string());
            cursor.namespace = policy.namespace.as_deref().map(Arc::from);
            pending.note(
                cursor,
                DiagnosticKind::UnsupportedPolicy,
                "",
                unsupported::NOT_ENFORCED,
            );
            self.unsupported.found.insert(policy, unsupported::digest(value));
            return Ok(());
        }
        let Some(kind) = Kind::resembling(&written, self.purpose) else {
            // No API has such a kind, and it may be a garbled policy, which must not be skipped.
            if api_version.is_some() && !written.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
                let cause =
                    format!("{written:?} is not a kind: it may have only ASCII letters, digits and '-'");
                return Err(FieldError::new("kind", cause));
            }
            return Ok(());
        };
        cursor.object = Some(kind.name.into());
        let served = kind.api_version;
        if api_version
            .as_ref()
            .is_some_and(|found| kind.is_namesake_in(found))
        {
            let message = format!("skipped: only {served} is read, and this is of another API");
            pending.note(cursor, DiagnosticKind::Skipped, "apiVersion", message);
            return Ok(());
        }

        let name = self.name(kind, value)?;
        cursor.object = Some(format!(
            "{} {}",
            kind.name,
            name.to_string().trim_start_matches('/')
        ));
        cursor.namespace = kind.is_namespaced().then(|| name.namespace.clone());
        if written != kind.name {
            return Err(FieldError::new(
                "kind",
                format!("{written:?} must be spelled {}", kind.name),
            ));
        }
        if api_version.as_deref() != Some(served) {
            let found = api_version.map_or("is missing".into(), |found| format!("{found:?} is not served"));
            let error = FieldError::new("apiVersion", format!("{found}; use {served}"));
            // Old workloads have the same shape, and change no policy's meaning.
            if kind.serves(Purpose::Enforcement) {
                return Err(error);
            }
            pending.note(cursor, DiagnosticKind::Rejected, &error.field, &error);
        }
        for (diagnostic_kind, warning) in self.objects.add(kind, &name, value, &cursor.location)? {
            pending.note(cursor, diagnostic_kind, &warning.field, &warning);
        }
        if kind.category == Category::Policy {
            let rules = |key| {
                let count = value["spec"][key].as_array().map_or(0, Vec::len);
                (0..count)
                    .map(|index| cursor.field_path.join(&format!("spec.{key}[{index}]")))
                    .collect()
            };
            pending.policies.push((
                name,
                cursor.field_path.clone(),
                ByDirection {
                    ingress: rules("ingress"),
                    egress: rules("egress"),
                },
            ));
        }
        Ok(())
    }

    fn name(&self, kind: Kind, value: &mut Value) -> Result<ObjectName, FieldError> {
        // Hooks are often Jobs whose name the API server completes.
        if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut)
            && let Some(prefix) = metadata.get("generateName").and_then(Value::as_str)
            && kind.category == Category::Workload
            && !metadata.contains_key("name")
        {
            metadata.insert("name".into(), prefix.trim_end_matches('-').into());
        }
        let metadata = value
            .get_mut("metadata")
            .and_then(Value::as_object_mut)
            .filter(|_| kind.is_namespaced());
        if let (Some(metadata), Some(namespace)) = (metadata, &self.namespace)
            && metadata
                .get("namespace")
                .is_none_or(|given| given.is_null() || given == "")
        {
            metadata.insert("namespace".into(), namespace.as_str().into());
        }
        let name = decode::name_of(&Field::root(value))?;
        if kind.is_namespaced() {
            return decode::check_namespace("metadata.namespace", &name.namespace).map(|()| name);
        }
        if kind.category == Category::Namespace {
            decode::check_namespace("metadata.name", &name.name)?;
        }
        Ok(ObjectName::new("", &name.name))
    }
}
