//! Works out what `kubectl apply` keeps of an object that the cluster already has, and what pruning deletes.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::Inventory;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, cluster_policy};
use serde_json::Value;

use crate::parse::DepthLimited;
use crate::{DiagnosticKind, Snapshot};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Returns the labels that no earlier `kubectl apply` set, and that the next one therefore leaves alone.
pub(super) fn unapplied_labels(live: &Value, labels: &Labels) -> Labels {
    let applied = live["metadata"]["annotations"][LAST_APPLIED].as_str();
    let Some(DepthLimited(applied)) = applied.and_then(|text| serde_json::from_str(text).ok()) else {
        return labels.clone();
    };
    labels
        .iter()
        .filter(|(key, _)| applied["metadata"]["labels"].get(key).is_none())
        .collect()
}

/// A workload's next pods will get addresses much like those of its present ones.
pub(super) fn copy_addresses_to_templates(inventory: &mut Inventory, pods: &[Pod]) {
    let Inventory {
        workloads,
        controllers,
        ..
    } = inventory;
    if !workloads.iter().any(|workload| workload.replaces_its_pods) {
        return;
    }
    let parents: BTreeMap<_, _> = workloads
        .iter()
        .filter_map(|workload| Some((workload.name.clone(), workload.controller.clone()?)))
        .collect();
    let mut addresses = BTreeMap::new();
    for pod in pods
        .iter()
        .filter(|pod| pod.is_on_pod_network() && !pod.addresses.is_empty())
    {
        if let Some(controller) = controllers.get(&pod.name) {
            addresses.insert(parents.get(controller).unwrap_or(controller), &pod.addresses);
        }
    }
    for workload in workloads.iter_mut().filter(|workload| workload.replaces_its_pods) {
        let Some(addresses) = addresses.get(&workload.name) else {
            continue;
        };
        for template in &mut workload.templates {
            template.addresses.clone_from(addresses);
        }
    }
}

/// A policy that the cluster has, and the files laid over it do not.
pub struct OmittedPolicy {
    /// As [`PruneScope::kept`] takes it.
    pub name: String,
    /// Pruning would delete it.
    pub is_prunable: bool,
}

/// The policies that pruning may delete.
pub struct PruneScope<'a> {
    /// `None` is the whole cluster. A kind with no namespace is listed by its name.
    pub namespaces: Option<BTreeSet<String>>,
    /// Namespaces, and policies as `NAMESPACE/NAME` or, with no namespace, `KIND/NAME`.
    pub kept: &'a [String],
}

impl PruneScope<'_> {
    fn covers(&self, kind: &str, namespace: Option<&str>, name: &str) -> bool {
        let parent = namespace.unwrap_or(kind);
        let is_kept = |kept: &String| kept == parent || kept.split_once('/') == Some((parent, name));
        !self.kept.iter().any(is_kept)
            && self
                .namespaces
                .as_ref()
                .is_none_or(|listed| listed.contains(parent))
    }

    fn covers_policy(&self, name: &ObjectName) -> bool {
        if name.is_cluster_scoped() {
            self.covers(cluster_policy::KIND, None, &name.name)
        } else {
            self.covers("NetworkPolicy", Some(&name.namespace), &name.name)
        }
    }
}

impl Snapshot {
    /// Returns the namespaces that the files declare or have an object in, and the kind of their cluster policies.
    pub fn namespaces_in_files(&self) -> BTreeSet<String> {
        let objects = self
            .origins
            .iter()
            .filter(|(_, origin)| origin.location.file.is_some());
        let namespaces = objects.filter_map(|(object, _)| match object.split_once(' ')? {
            ("Namespace", name) => Some(name),
            (cluster_policy::KIND, _) => Some(cluster_policy::KIND),
            (_, name) => Some(name.split_once('/')?.0),
        });
        namespaces.map(String::from).collect()
    }

    pub fn omitted_policies(&self, scope: &PruneScope<'_>) -> Vec<OmittedPolicy> {
        let names = self.policies.iter().map(|policy| &policy.name);
        let omitted = names
            .chain(self.cluster_policies.iter().map(|policy| &policy.name))
            .filter(|name| self.location(name, None).file.is_none())
            .map(|name| OmittedPolicy {
                name: if name.is_cluster_scoped() {
                    format!("{}/{name}", cluster_policy::KIND)
                } else {
                    name.to_string()
                },
                is_prunable: scope.covers_policy(name),
            });
        omitted.collect()
    }

    /// Deletes the cluster's policies in `scope` that the files omit, those of unsupported kinds included.
    pub fn prune(&mut self, scope: &PruneScope<'_>) {
        let stays = |name: &ObjectName| {
            let found = self.locations.get(name);
            found.is_some_and(|found| found.policy.file.is_some()) || !scope.covers_policy(name)
        };
        self.policies.retain(|policy| stays(&policy.name));
        self.cluster_policies.retain(|policy| stays(&policy.name));

        let unsupported = self
            .warnings
            .iter()
            .filter(|warning| warning.kind == DiagnosticKind::UnsupportedPolicy);
        let in_files = unsupported.filter(|warning| warning.location.file.is_some());
        let in_files: BTreeSet<_> = in_files.filter_map(|warning| warning.object.as_ref()).collect();
        self.unsupported.found.retain(|policy, _| {
            in_files.contains(&policy.to_string())
                || !scope.covers(policy.kind.name, policy.namespace.as_deref(), &policy.name)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::Kind;
    use crate::{Purpose, Reader};

    fn guardrail(name: &str) -> Value {
        serde_json::json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": cluster_policy::KIND, "metadata": {"name": name},
            "spec": {"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}},
        })
    }

    #[test]
    fn cluster_policies_that_the_files_omit_are_pruned_unless_kept() {
        let mut reader = Reader::new(Purpose::Analysis, None);
        for name in ["applied", "kept", "omitted"] {
            reader.read_live(Kind::CLUSTER_POLICY, guardrail(name));
        }
        reader.read_text("deploy.yaml", &guardrail("applied").to_string());
        let whole = reader.finish().unwrap();
        for namespaces in [None, Some(whole.namespaces_in_files())] {
            let scope = PruneScope {
                namespaces,
                kept: &["ClusterNetworkPolicy/kept".into()],
            };
            let omitted = whole.omitted_policies(&scope);
            let omitted = Vec::from_iter(omitted.iter().map(|policy| (&*policy.name, policy.is_prunable)));
            assert_eq!(
                omitted,
                [
                    ("ClusterNetworkPolicy/kept", false),
                    ("ClusterNetworkPolicy/omitted", true)
                ]
            );
            let mut pruned = whole.clone();
            pruned.prune(&scope);
            let names = Vec::from_iter(pruned.cluster_policies.iter().map(|policy| &*policy.name.name));
            assert_eq!(names, ["applied", "kept"]);
        }
    }
}
