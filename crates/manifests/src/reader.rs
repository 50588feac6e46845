//! Turns documents into a [`Snapshot`], and collects a diagnostic for everything that is wrong.

mod custom;
mod tree;
mod unlisted;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fairlead_k8s::decode::{self, field::Field};
use fairlead_model::digest::Digest;
use fairlead_model::inventory::{Gap, Hidden};
use fairlead_model::policy::ByDirection;
use fairlead_model::unsupported::{PolicyKind, UnsupportedPolicies};
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use crate::kinds::{Category, Kind, Purpose};
use crate::objects::Objects;
use crate::parse::{Document, FieldPath, Item, Source, without_inner_boms};
use crate::{
    Diagnostic, DiagnosticKind, LoadError, Location, Origin, PolicyLocations, Snapshot, files, unsupported,
};

const NO_OBJECTS: &str = "holds no objects";
const NOT_AN_OBJECT: &str = "is not a Kubernetes object: it must be a mapping with a kind";

#[derive(Default)]
pub struct Reader {
    purpose: Purpose,
    namespace: Option<String>,
    /// The agent runs no other program and fetches nothing, so it refuses a kustomization.
    may_render: bool,
    /// Each rendered object has its kustomization and, for a Namespace, its labels.
    rendered_by: BTreeMap<String, (PathBuf, Option<Value>)>,
    live: Option<LiveScope>,
    references: custom::References,
    objects: Objects,
    unsupported: UnsupportedPolicies,
    locations: BTreeMap<ObjectName, PolicyLocations>,
    origins: BTreeMap<String, Origin>,
    diagnostics: Vec<Diagnostic>,
}

/// How much of a cluster has been read.
pub(crate) enum LiveScope {
    Cluster,
    Namespace(Arc<str>),
}

/// The object being read.
#[derive(Clone, Default)]
struct Cursor {
    location: Location,
    field_path: FieldPath,
    object: Option<String>,
    namespace: Option<Arc<str>>,
    /// The items of a typed list, such as a `PodList`, may omit this `apiVersion` and `kind`.
    implied: Option<(Option<String>, String)>,
}

/// Holds what one file has produced, until the line numbers are looked up.
#[derive(Default)]
struct Pending {
    diagnostics: Vec<(Diagnostic, FieldPath)>,
    /// Each policy has its own path and those of its rules.
    policies: Vec<(ObjectName, FieldPath, ByDirection<Vec<FieldPath>>)>,
}

impl Pending {
    fn field_paths(&self) -> impl Iterator<Item = &FieldPath> {
        let policies = self
            .policies
            .iter()
            .flat_map(|(_, policy, rules)| rules.ingress.iter().chain(&rules.egress).chain([policy]));
        self.diagnostics.iter().map(|(_, path)| path).chain(policies)
    }

    fn note_repeated_keys(&mut self, cursor: &Cursor, document: &Document<'_>) {
        for path in document
            .repeated_keys
            .iter()
            .filter_map(|path| path.strip_prefix('.'))
        {
            let hint = if path == "metadata" {
                "; is a line of --- missing?"
            } else {
                ""
            };
            let message = format!("{path}: is repeated with another value, and only the last counts{hint}");
            self.note(cursor, DiagnosticKind::Replaced, path, message);
        }
    }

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
            may_render: true,
            ..Self::default()
        }
    }

    pub fn default_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    fn read_file(&mut self, path: &Path) {
        if let Err(diagnostic) = files::read(path, |text| self.read_text(&files::label(path), text)) {
            self.diagnostics.push(diagnostic);
        }
    }

    pub fn read_text(&mut self, file: &str, text: &str) {
        let text = without_inner_boms(text);
        let source = Source::new(file, &text);
        match source.documents() {
            // An empty file is most likely still being written. Loading it would open pods.
            Ok(documents) if documents.is_empty() => {
                self.diagnostics.push(source.unreadable(None, NO_OBJECTS))
            }
            Ok(documents) => self.read_documents(file, &source, documents),
            Err(diagnostic) => self.diagnostics.push(diagnostic),
        }
    }

    fn read_documents(&mut self, file: &str, source: &Source<'_>, documents: Vec<Document<'_>>) {
        let mut pending = Pending::default();
        let mut cursor = Cursor::default();
        cursor.location.file = Some(file.into());
        for document in documents {
            pending.note_repeated_keys(&cursor, &document);
            if !document.value.is_object() {
                self.diagnostics
                    .push(source.unreadable(document.line, NOT_AN_OBJECT));
                continue;
            }
            cursor.location.line = document.line;
            self.read_object(document.value, document.items, cursor.clone(), &mut pending);
            cursor.field_path.document += 1;
        }
        let lines = source.lines(pending.field_paths());
        let first_new = self.diagnostics.len();
        self.record(pending, |field_path| Location {
            line: lines.of(field_path),
            ..cursor.location.clone()
        });
        source.add_template_hints(&mut self.diagnostics[first_new..]);
    }

    /// Reads one item of a list from the API server.
    pub(crate) fn read_live(&mut self, kind: Kind, object: Value) {
        let cursor = Cursor {
            implied: Some((Some(kind.api_version.into()), kind.name.into())),
            ..Cursor::default()
        };
        let mut pending = Pending::default();
        self.read_object(object, Vec::new(), cursor, &mut pending);
        self.record(pending, |_| Location::default());
    }

    /// Forgets what was read before.
    pub(crate) fn start_live(&mut self, scope: LiveScope) {
        *self = Self::new(self.purpose, self.namespace.take());
        self.live = Some(scope);
    }

    /// Names something that is not an object and was not read. `content` tells whether it has changed.
    pub(crate) fn add_gap(
        &mut self,
        name: String,
        hides: Hidden,
        content: &str,
        file: Option<&Path>,
        message: String,
    ) {
        let digest = Digest::of(content);
        self.objects.gaps.insert(name, Gap { digest, hides });
        self.warn_skipped(file, message);
    }

    fn warn_skipped(&mut self, file: Option<&Path>, message: String) {
        self.diagnostics.push(Diagnostic {
            kind: DiagnosticKind::Skipped,
            location: Location {
                file: file.map(|file| files::label(file).into()),
                line: None,
            },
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

    pub fn finish(mut self) -> Result<Snapshot, LoadError> {
        self.resolve_references();
        let (diagnostics, warnings): (Vec<_>, _) =
            self.diagnostics.into_iter().partition(Diagnostic::is_fatal);
        let mut snapshot = Snapshot {
            warnings,
            locations: self.locations,
            origins: self.origins,
            unsupported: self.unsupported,
            ..self.objects.into_snapshot()
        };
        snapshot.inventory.is_whole_cluster = matches!(self.live, Some(LiveScope::Cluster));
        if diagnostics.is_empty() {
            Ok(snapshot)
        } else {
            Err(LoadError {
                diagnostics,
                partial: Box::new(snapshot),
            })
        }
    }

    fn record(&mut self, pending: Pending, location: impl Fn(&FieldPath) -> Location) {
        for (mut diagnostic, field_path) in pending.diagnostics {
            diagnostic.location = location(&field_path);
            self.diagnostics.push(diagnostic);
        }
        for (name, field_path, rules) in pending.policies {
            let rules = ByDirection::from_fn(|direction| rules[direction].iter().map(&location).collect());
            self.locations.insert(
                name,
                PolicyLocations {
                    policy: location(&field_path),
                    rules,
                },
            );
        }
    }

    /// `items` are those of a document, which the parser keeps apart from `value`.
    fn read_object(&mut self, mut value: Value, items: Vec<Item>, mut cursor: Cursor, pending: &mut Pending) {
        if !value.is_object() {
            return pending.note(&cursor, DiagnosticKind::Unreadable, "", NOT_AN_OBJECT);
        }
        if let Err(error) = self.try_object(&mut value, items, &mut cursor, pending) {
            pending.note(&cursor, DiagnosticKind::Unreadable, &error.field, &error);
        }
        // An object that was skipped before its name was read has only its kind here.
        if self.purpose == Purpose::Analysis
            && let Some(object) = cursor.object.filter(|object| object.contains(' '))
            && let Some(origin) = Origin::of(&value, &cursor.location)
        {
            self.origins.insert(object, origin);
        }
    }

    fn try_object(
        &mut self,
        value: &mut Value,
        items: Vec<Item>,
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
        // A list of any kind may hold workloads. An object whose kind only ends in "List" has a name.
        let may_list_workloads = self.purpose == Purpose::Analysis
            && api_version.is_some()
            && value["items"].is_array()
            && value["metadata"]["name"].is_null();
        let is_read = |name: &&str| {
            name.is_empty()
                || may_list_workloads
                || Kind::find_similar(name, self.purpose).is_some()
                || unsupported_kind(name).is_some()
        };
        if let Some(item_kind) = written.strip_suffix("List").filter(is_read) {
            value
                .get("items")
                .ok_or_else(|| FieldError::new("items", "is missing"))?;
            Field::root(value).get("items")?.items()?;
            // A List inside a List still has its items in `value`.
            let nested = value["items"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .map(|item| Ok(item.take()));
            for (index, item) in nested.chain(items.into_iter().map(Item::parse)).enumerate() {
                let cursor = Cursor {
                    field_path: cursor.field_path.join(&format!("items[{index}]")),
                    implied: Some((api_version.clone(), item_kind.into())),
                    ..cursor.clone()
                };
                match item {
                    Ok(item) => self.read_object(item, Vec::new(), cursor, pending),
                    Err(error) => pending.note(&cursor, DiagnosticKind::Unreadable, "", error),
                }
            }
            return Ok(());
        }
        if let Some(kind) = unsupported_kind(&written) {
            let policy = unsupported::identify(kind, value, self.default_namespace());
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
        let kind = Kind::find_similar(&written, self.purpose);
        if let Some(api_version) = &api_version
            && kind.is_none_or(|kind| kind.is_other_api_group(api_version))
            && self.try_custom(api_version, &written, value, cursor, pending)?
        {
            return Ok(());
        }
        let Some(kind) = kind else {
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
            .is_some_and(|found| kind.is_other_api_group(found))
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
            if kind.is_needed_for(Purpose::Enforcement) {
                return Err(error);
            }
            pending.note(cursor, DiagnosticKind::Rejected, &error.field, &error);
        }
        for (diagnostic_kind, warning) in self.objects.add(kind, &name, value, &cursor.location)? {
            pending.note(cursor, diagnostic_kind, &warning.field, &warning);
        }
        if kind.affects_verdicts() || kind.category == Category::Workload {
            self.note_if_out_of_view(kind, &name, value, cursor, pending);
        }
        if kind.is_policy() {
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
