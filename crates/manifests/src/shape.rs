//! Tells from the shape of an object of an unknown kind whether it leads to pods or policies.

use fairlead_k8s::decode::field::Field;
use serde_json::Value;

/// Pod templates lie at most this far below `spec`. An OLM ClusterServiceVersion's are among the deepest.
const MAX_DEPTH: usize = 8;
/// The templates in these groups' objects are patterns, from which no pod is made.
const PATTERN_GROUPS: [&str; 3] = ["kyverno.io", "gatekeeper.sh", "apiextensions.k8s.io"];
/// Their controllers apply other manifests. Each has the end of its API group.
const DEPLOYERS: [(&str, &str); 14] = [
    ("fluxcd.io", "HelmRelease"),
    ("fluxcd.io", "Kustomization"),
    ("fluxcd.controlplane.io", "ResourceSet"),
    ("argoproj.io", "Application"),
    ("argoproj.io", "ApplicationSet"),
    ("helm.cattle.io", "HelmChart"),
    ("helm.cattle.io", "HelmChartConfig"),
    ("fleet.cattle.io", "GitRepo"),
    ("helm.crossplane.io", "Release"),
    ("kappctrl.k14s.io", "App"),
    ("packaging.carvel.dev", "PackageInstall"),
    ("configsync.gke.io", "RootSync"),
    ("configsync.gke.io", "RepoSync"),
    ("operators.coreos.com", "Subscription"),
];
/// A `spec` with one of these describes something that runs.
const POD_FIELDS: [&str; 15] = [
    "replicas",
    "instances",
    "numberOfInstances",
    "members",
    "nodeSets",
    "image",
    "imageName",
    "containers",
    "podMetadata",
    "podLabels",
    "podTemplate",
    "entrypoint",
    "workflowSpec",
    "predictor",
    "kafka",
];
/// These run pods even with none of those fields.
const OPERATED_KINDS: [&str; 8] = [
    "Prometheus",
    "PrometheusAgent",
    "Alertmanager",
    "ThanosRuler",
    "Grafana",
    "RabbitmqCluster",
    "Canary",
    "ArgoCD",
];

pub(crate) struct Template<'a> {
    pub field: Field<'a>,
    /// A selector stands beside it, as in a Deployment, so its labels are those that the pods are known by.
    pub has_selector: bool,
}

pub(crate) fn pod_templates<'a>(object: &'a Value, group: &str) -> Vec<Template<'a>> {
    let root = Field::root(object);
    let mut found = Vec::new();
    if object["spec"]["domain"].is_object() && group == "kubevirt.io" {
        found.push(Template {
            field: root,
            has_selector: false,
        });
    } else if !PATTERN_GROUPS.iter().any(|end| group.ends_with(end))
        && let Ok(spec) = root.get("spec")
    {
        find_templates(&spec, MAX_DEPTH, &mut found);
    }
    found
}

fn find_templates<'a>(parent: &Field<'a>, depth: usize, found: &mut Vec<Template<'a>>) {
    let fields = parent.entries().unwrap_or_default();
    let items = parent
        .items()
        .unwrap_or_default()
        .into_iter()
        .map(|item| ("", item));
    for (key, field) in fields.into_iter().chain(items) {
        if is_template(key, field.value()) {
            let has_selector = parent.value()["selector"].is_object();
            found.push(Template { field, has_selector });
        } else if depth > 0 && (field.value().is_object() || field.value().is_array()) {
            find_templates(&field, depth - 1, found);
        }
    }
}

fn is_template(key: &str, value: &Value) -> bool {
    let key = key.to_ascii_lowercase();
    // KubeVirt's templates describe a virtual machine, which runs in a pod with the same labels.
    let has_content = value["spec"]["containers"].is_array() || value["spec"]["domain"].is_object();
    (key.contains("template") && has_content)
        || (key.contains("podtemplate") && value["metadata"]["labels"].is_object())
}

pub(crate) fn is_deployer(group: &str, kind: &str) -> bool {
    DEPLOYERS
        .iter()
        .any(|(end, name)| *name == kind && group.ends_with(end))
}

pub(crate) fn has_operated_pods(object: &Value, group: &str, kind: &str) -> bool {
    // Cluster API's replicas are machines.
    let is_custom =
        group.contains('.') && !group.ends_with(".k8s.io") && !group.ends_with("cluster.x-k8s.io");
    is_custom
        && (OPERATED_KINDS.contains(&kind) || POD_FIELDS.iter().any(|key| !object["spec"][key].is_null()))
}

/// Whether it carries a NetworkPolicy for its controller to create, as a Kyverno `generate` rule does.
pub(crate) fn embeds_policy(object: &Value) -> bool {
    descendants(&object["spec"]).any(|inner| {
        inner["kind"] == "NetworkPolicy" && ["spec", "data", "clone"].iter().any(|key| inner[key].is_object())
    })
}

/// Returns the kind and name of each object that it refers to, such as a ConfigMap of Helm values.
pub(crate) fn references(object: &Value) -> Vec<String> {
    descendants(&object["spec"])
        .filter_map(|inner| reference(&inner["kind"], &inner["name"]))
        .collect()
}

pub(crate) fn reference(kind: &Value, name: &Value) -> Option<String> {
    Some(format!("{} {}", kind.as_str()?, name.as_str()?))
}

/// Returns the fields that may decide the labels, the network or the policies of an operator's pods.
pub(crate) fn network_fields(object: &Value) -> Value {
    let matters = |key: &str| {
        let key = key.to_ascii_lowercase();
        ["label", "network", "port"].iter().any(|word| key.contains(word))
    };
    let fields = descendants(&object["spec"])
        .filter_map(Value::as_object)
        .flatten();
    let fields = fields
        .filter(|(key, _)| matters(key))
        .map(|(key, value)| serde_json::json!([key, value]));
    fields.chain([object["metadata"]["labels"].clone()]).collect()
}

pub(crate) fn descendants(root: &Value) -> impl Iterator<Item = &Value> {
    let mut stack = vec![root];
    std::iter::from_fn(move || {
        let value = stack.pop()?;
        stack.extend(value.as_array().into_iter().flatten());
        stack.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
        Some(value)
    })
}
