//! Documents to a [`Snapshot`], noting every problem on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fairlead_model::labels::Labels;
use fairlead_model::network::NetworkConfig;
use fairlead_model::pod::{Namespace, Node, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use super::{LoadError, Problem, Snapshot, documents, files};
use crate::decode::{self, field::Field};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Namespace,
    NetworkPolicy,
    Node,
    NodeNetworkConfig,
    Pod,
}

const KINDS: [(Kind, &str, &str); 5] = [
    (Kind::Namespace, "Namespace", "v1"),
    (Kind::NetworkPolicy, "NetworkPolicy", "networking.k8s.io/v1"),
    (Kind::Node, "Node", "v1"),
    (Kind::NodeNetworkConfig, "NodeNetworkConfig", "acn.azure.com/v1alpha"),
    (Kind::Pod, "Pod", "v1"),
];

/// What the items of a typed list, such as a `PodList`, are when they do not say.
#[derive(Clone, Copy, Default)]
struct TypeMeta<'a> {
    api_version: Option<&'a str>,
    kind: Option<&'a str>,
}

/// Objects by name, each with the file that it came from.
type Found<T> = BTreeMap<ObjectName, (T, String)>;

#[derive(Default)]
pub struct Reader {
    namespaces: Found<Namespace>,
    policies: Found<NetworkPolicy>,
    nodes: Found<Node>,
    network_configs: Found<NetworkConfig>,
    pods: Found<Pod>,
    errors: Vec<Problem>,
    policy_faults: Vec<Problem>,
    warnings: Vec<Problem>,
}

impl Reader {
    pub fn read_paths(&mut self, paths: &[PathBuf]) {
        for path in paths {
            let found = files::find(path).map_err(|problem| self.errors.push(problem));
            for file in found.into_iter().flatten() {
                match files::read(&file) {
                    Ok(text) => self.read_text(&files::label(&file), &text),
                    Err(problem) => self.errors.push(problem),
                }
            }
        }
    }

    pub fn read_text(&mut self, file: &str, text: &str) {
        match documents::parse(file, text) {
            Err(problem) => self.errors.push(problem),
            // Most likely a file that is being written. Taken at its word, it would open pods.
            Ok(documents) if documents.is_empty() => {
                self.errors.push(Problem::in_file(file, "holds no objects"))
            }
            Ok(documents) => documents.iter().for_each(|document| {
                let place = Problem { line: document.line, ..Problem::in_file(file, "") };
                self.read_object(&document.value, TypeMeta::default(), place);
            }),
        }
    }

    pub fn finish(self) -> Result<Snapshot, LoadError> {
        let (mut pods, mut namespaces) = (objects(self.pods), objects(self.namespaces));
        let policies = objects(self.policies);
        // Manifests made by copying a dump repeat UIDs, and no pod may hide another.
        let mut uids = BTreeSet::new();
        for pod in pods.iter_mut().filter(|pod| !uids.insert(pod.uid.clone())) {
            pod.uid = decode::uid_or_name(None, &pod.name);
        }
        let mut undeclared: BTreeSet<_> = pods.iter().map(|pod| &*pod.name.namespace).collect();
        undeclared.extend(policies.iter().map(|policy| &*policy.name.namespace));
        namespaces.iter().for_each(|namespace| _ = undeclared.remove(&*namespace.name));
        namespaces.extend(undeclared.into_iter().map(|name| Namespace::new(name, &Labels::default())));

        let (nodes, network_configs) = (objects(self.nodes), objects(self.network_configs));
        let snapshot =
            Snapshot { namespaces, policies, pods, nodes, network_configs, warnings: self.warnings };
        if self.errors.is_empty() && self.policy_faults.is_empty() {
            return Ok(snapshot);
        }
        let usable = self.errors.is_empty().then(|| Box::new(snapshot));
        Err(LoadError { problems: [self.errors, self.policy_faults].concat(), usable })
    }

    fn read_object(&mut self, value: &Value, inherited: TypeMeta<'_>, mut place: Problem) {
        if !value.is_object() {
            return self
                .errors
                .push(at(&place, "is not a Kubernetes object: it must be a mapping with a kind"));
        }
        if let Err(error) = self.try_object(value, inherited, &mut place) {
            self.errors.push(at(&place, error));
        }
    }

    fn try_object(
        &mut self,
        value: &Value,
        inherited: TypeMeta<'_>,
        place: &mut Problem,
    ) -> Result<(), FieldError> {
        let object = Field::root(value);
        let api_version = object.get("apiVersion")?.text()?.or(inherited.api_version);
        let kind_name = object.get("kind")?.text()?.or(inherited.kind).filter(|kind| !kind.is_empty());
        let kind_name = kind_name.ok_or_else(|| FieldError::new("kind", "is missing"))?;
        let is_read = |name: &&str| name.is_empty() || KINDS.iter().any(|(_, spelling, _)| spelling == name);
        if let Some(item_kind) = kind_name.strip_suffix("List").filter(is_read) {
            value.get("items").ok_or_else(|| FieldError::new("items", "is missing"))?;
            let inherited = TypeMeta { api_version, kind: Some(item_kind) };
            let items = object.get("items")?.items()?;
            items.iter().for_each(|item| self.read_object(item.value(), inherited, place.clone()));
            return Ok(());
        }
        let Some((kind, spelling, served)) = KINDS.into_iter().find(|known| resembles(kind_name, known.1))
        else {
            return Ok(());
        };
        place.object = Some(spelling.into());
        if api_version.is_some_and(|found| is_another_api(found, served)) {
            self.warnings
                .push(at(place, format!("skipped: only {served} is read, and this is of another API")));
            return Ok(());
        }
        let mut name = decode::name_of(&object)?;
        match kind {
            Kind::Namespace => decode::check_namespace("metadata.name", &name.name)?,
            _ => decode::check_namespace("metadata.namespace", &name.namespace)?,
        }
        if matches!(kind, Kind::Namespace | Kind::Node) {
            name.namespace = "".into();
        }
        place.object =
            Some(format!("{spelling} {}", name.to_string().trim_start_matches('/').escape_debug()));
        if kind_name != spelling {
            return Err(FieldError::new("kind", format!("{kind_name:?} must be spelled {spelling}")));
        }
        match api_version {
            Some(found) if found == served => self.add(kind, name, value, place),
            Some(found) => {
                Err(FieldError::new("apiVersion", format!("{found:?} is not served; use {served}")))
            }
            None => Err(FieldError::new("apiVersion", format!("is missing; use {served}"))),
        }
    }

    fn add(
        &mut self,
        kind: Kind,
        name: ObjectName,
        value: &Value,
        place: &Problem,
    ) -> Result<(), FieldError> {
        let unknown = decode::unknown::fields(value, kind == Kind::NetworkPolicy);
        self.warnings.extend(unknown.iter().map(|field| at(place, field)));
        let replaced = match kind {
            Kind::Namespace => put(&mut self.namespaces, name, decode::node::decode_namespace(value)?, place),
            Kind::Node => put(&mut self.nodes, name, decode::node::decode(value)?, place),
            Kind::Pod => put(&mut self.pods, name, decode::pod::decode(value)?, place),
            Kind::NodeNetworkConfig => {
                put(&mut self.network_configs, name, decode::network_config::decode(value)?, place)
            }
            Kind::NetworkPolicy => {
                let policy = decode::policy::decode(value)?;
                self.policy_faults.extend(policy.faults.iter().map(|fault| at(place, fault)));

                put(&mut self.policies, name, policy, place)
            }
        };
        self.warnings
            .extend(replaced.map(|file| at(place, format!("replaces the one of that name in {file}"))));
        Ok(())
    }
}

/// A misspelt kind would otherwise be skipped as some other kind.
fn resembles(written: &str, kind: &str) -> bool {
    let plural = kind.strip_suffix('y').map_or_else(|| format!("{kind}s"), |stem| format!("{stem}ies"));
    [kind, &plural].iter().any(|form| form.eq_ignore_ascii_case(written.trim()))
}

/// Other projects have kinds of the same names. A Kubernetes group that is wrong is a mistake.
fn is_another_api(found: &str, served: &str) -> bool {
    let group = |api_version: &str| api_version.split('/').next().unwrap_or_default().to_owned();
    group(found) != group(served) && group(found).contains('.') && !group(found).ends_with(".k8s.io")
}

/// The later object wins, as with `kubectl apply`. Returns the file of an earlier one that differs.
fn put<T: PartialEq>(found: &mut Found<T>, name: ObjectName, object: T, place: &Problem) -> Option<String> {
    let differs = found.get(&name).is_some_and(|(earlier, _)| *earlier != object);
    found.insert(name, (object, place.file.clone())).filter(|_| differs).map(|(_, file)| file)
}

fn objects<T>(found: Found<T>) -> Vec<T> {
    found.into_values().map(|(object, _)| object).collect()
}

fn at(place: &Problem, message: impl ToString) -> Problem {
    Problem { message: message.to_string(), ..place.clone() }
}
