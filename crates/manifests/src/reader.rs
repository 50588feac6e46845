//! Documents to a [`Snapshot`], noting every problem on the way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use fairlead_model::policy::ByDirection;
use fairlead_model::unsupported::{PolicyKind, UnsupportedPolicies};
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use super::kinds::{Kind, Purpose, Shape};
use super::lines::{Lines, Spot};
use super::objects::Objects;
use super::packed::{Items, Packed};
use super::{Concern, LoadError, Place, PolicyPlaces, Problem, Snapshot, documents, files, unsupported};
use fairlead_k8s::decode::{self, field::Field};

const NO_OBJECT: &str = "is not a Kubernetes object: it must be a mapping with a kind";

#[derive(Default)]
pub struct Reader {
    purpose: Purpose,
    namespace: Option<String>,
    objects: Objects,
    unsupported: UnsupportedPolicies,
    places: BTreeMap<ObjectName, PolicyPlaces>,
    problems: Vec<Problem>,
}

/// The object being read.
#[derive(Clone, Default)]
struct Cursor {
    place: Place,
    spot: Spot,
    object: Option<String>,
    namespace: Option<Arc<str>>,
    /// What the items of a typed list, such as a `PodList`, are when they do not say.
    implied: Option<(Option<String>, String)>,
}

/// What one text has yielded, until the lines are looked up.
#[derive(Default)]
struct Unplaced {
    problems: Vec<(Problem, Spot)>,
    /// With its spot, and those of its rules.
    policies: Vec<(ObjectName, Spot, ByDirection<Vec<Spot>>)>,
    /// Of each document that is a mapping.
    item_spans: Vec<Vec<Range<usize>>>,
}

impl Unplaced {
    fn note(&mut self, cursor: &Cursor, concern: Concern, field: &str, message: impl ToString) {
        let problem = Problem {
            concern,
            place: cursor.place.clone(),
            object: cursor.object.clone(),
            namespace: cursor.namespace.clone(),
            message: message.to_string(),
        };
        self.problems.push((problem, cursor.spot.join(field)));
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
            let found = files::find(path).map_err(|problem| self.problems.push(problem));
            for file in found.into_iter().flatten() {
                let outcome = files::read(&file, |text| self.read_text(&files::label(&file), text));
                self.problems.extend(outcome.err());
            }
        }
    }

    pub fn read_text(&mut self, file: &str, text: &str) {
        let documents = match documents::parse(file, text) {
            // Most likely a file that is being written. Taken at its word, it would open pods.
            Ok(documents) if documents.is_empty() => Err(Problem::in_file(
                Concern::Unreadable,
                file,
                None,
                "holds no objects",
            )),
            parsed => parsed,
        };
        let (mut unplaced, mut cursor) = (Unplaced::default(), Cursor::default());
        cursor.place.file = Some(file.into());
        for document in documents
            .map_err(|problem| self.problems.push(problem))
            .into_iter()
            .flatten()
        {
            let Packed { mut value, items } = document.content;
            if !value.is_object() {
                self.problems.push(Problem::in_file(
                    Concern::Unreadable,
                    file,
                    document.line,
                    NO_OBJECT,
                ));
                continue;
            }
            self.read_object(&mut value, items, cursor.clone(), &mut unplaced);
            unplaced.item_spans.push(document.item_spans);
            cursor.spot.document += 1;
        }
        self.settle(unplaced, &cursor.place, text);
    }

    /// One item of a list from the API server.
    pub(crate) fn read_live(&mut self, kind: Kind, mut object: Value) {
        let cursor = Cursor {
            implied: Some((Some(kind.api_version.into()), kind.name.into())),
            ..Cursor::default()
        };
        let mut unplaced = Unplaced::default();
        self.read_object(&mut object, Items::default(), cursor, &mut unplaced);
        self.settle(unplaced, &Place::default(), "");
    }

    pub(crate) fn skip_live(&mut self, message: String) {
        self.problems.push(Problem {
            concern: Concern::Skipped,
            place: Place::default(),
            object: None,
            namespace: None,
            message,
        });
    }

    /// Adds what a cluster has of the kinds that we do not enforce. Files that are read later replace them.
    pub fn add_live_unsupported(&mut self, live: UnsupportedPolicies) {
        let problem = |object, namespace, message| Problem {
            concern: Concern::UnsupportedPolicy,
            place: Place::default(),
            object,
            namespace,
            message,
        };
        for policy in live.found.keys() {
            let namespace = policy.namespace.as_deref().map(Arc::from);
            self.problems.push(problem(
                Some(policy.to_string()),
                namespace,
                unsupported::NOT_ENFORCED.into(),
            ));
        }
        self.problems.extend(
            live.unlisted_messages()
                .into_iter()
                .map(|message| problem(None, None, message)),
        );
        self.unsupported.found.extend(live.found);
        self.unsupported.unlisted.extend(live.unlisted);
    }

    pub fn finish(self) -> Result<Snapshot, LoadError> {
        let (problems, warnings): (Vec<_>, _) = self.problems.into_iter().partition(Problem::fails_the_load);
        let snapshot = Snapshot {
            warnings,
            places: self.places,
            unsupported: self.unsupported,
            ..self.objects.into_snapshot()
        };
        if problems.is_empty() {
            Ok(snapshot)
        } else {
            Err(LoadError {
                problems,
                partial: Box::new(snapshot),
            })
        }
    }

    fn settle(&mut self, unplaced: Unplaced, file: &Place, text: &str) {
        let of_policies = unplaced
            .policies
            .iter()
            .flat_map(|(_, spot, rules)| rules.ingress.iter().chain(&rules.egress).chain([spot]));
        let spots = unplaced.problems.iter().map(|(_, spot)| spot).chain(of_policies);
        let lines = Lines::find(text, &unplaced.item_spans, spots);
        let place = |spot: &Spot| Place {
            line: lines.of(spot),
            ..file.clone()
        };
        let placed = unplaced.problems.into_iter().map(|(problem, spot)| Problem {
            place: place(&spot),
            ..problem
        });
        self.problems
            .extend(documents::with_likely_causes(placed.collect(), text));
        for (name, spot, rules) in unplaced.policies {
            let rules = ByDirection::from_fn(|direction| rules[direction].iter().map(place).collect());
            self.places.insert(
                name,
                PolicyPlaces {
                    policy: place(&spot),
                    rules,
                },
            );
        }
    }

    fn read_object(&mut self, value: &mut Value, packed: Items, mut cursor: Cursor, unplaced: &mut Unplaced) {
        if !value.is_object() {
            return unplaced.note(&cursor, Concern::Unreadable, "", NO_OBJECT);
        }
        if let Err(error) = self.try_object(value, packed, &mut cursor, unplaced) {
            unplaced.note(&cursor, Concern::Unreadable, &error.field, &error);
        }
    }

    fn try_object(
        &mut self,
        value: &mut Value,
        packed: Items,
        cursor: &mut Cursor,
        unplaced: &mut Unplaced,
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
                let (spot, implied) = (
                    cursor.spot.join(&format!("items[{index}]")),
                    Some((api_version.clone(), item_kind.into())),
                );
                let cursor = Cursor {
                    spot,
                    implied,
                    ..cursor.clone()
                };
                self.read_object(&mut item, Items::default(), cursor, unplaced);
            }
            return Ok(());
        }
        if let Some(kind) = unsupported_kind(&written) {
            let policy = unsupported::identify(kind, value, self.namespace.as_deref().unwrap_or("default"));
            cursor.object = Some(policy.to_string());
            cursor.namespace = policy.namespace.as_deref().map(Arc::from);
            unplaced.note(cursor, Concern::UnsupportedPolicy, "", unsupported::NOT_ENFORCED);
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
            unplaced.note(cursor, Concern::Skipped, "apiVersion", message);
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
            unplaced.note(cursor, Concern::Refused, &error.field, &error);
        }
        for (concern, remark) in self.objects.add(kind, &name, value, &cursor.place)? {
            unplaced.note(cursor, concern, &remark.field, &remark);
        }
        if kind.shape == Shape::Policy {
            let rules = |key| {
                let count = value["spec"][key].as_array().map_or(0, Vec::len);
                (0..count)
                    .map(|index| cursor.spot.join(&format!("spec.{key}[{index}]")))
                    .collect()
            };
            unplaced.policies.push((
                name,
                cursor.spot.clone(),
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
            && kind.shape == Shape::Workload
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
        if kind.shape == Shape::Namespace {
            decode::check_namespace("metadata.name", &name.name)?;
        }
        Ok(ObjectName::new("", &name.name))
    }
}
