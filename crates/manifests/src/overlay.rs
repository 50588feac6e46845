//! Works out what `kubectl apply` keeps of an object that the cluster already has, and what pruning deletes.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::ObjectName;
use fairlead_model::inventory::Inventory;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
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

/// A NetworkPolicy that the cluster has, and the files laid over it do not.
pub struct OmittedPolicy {
    pub name: ObjectName,
    /// Pruning would delete it.
    pub is_prunable: bool,
}

/// The policies that pruning may delete.
pub struct PruneScope<'a> {
    /// `None` is the whole cluster.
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
        self.covers("NetworkPolicy", Some(&name.namespace), &name.name)
    }
}

impl Snapshot {
    /// Returns the namespaces that the files declare or have an object in.
    pub fn namespaces_in_files(&self) -> BTreeSet<String> {
        let objects = self
            .origins
            .iter()
            .filter(|(_, origin)| origin.location.file.is_some());
        let namespaces = objects.filter_map(|(object, _)| match object.split_once(' ')? {
            ("Namespace", name) => Some(name),
            (_, name) => Some(name.split_once('/')?.0),
        });
        namespaces.map(String::from).collect()
    }

    pub fn omitted_policies(&self, scope: &PruneScope<'_>) -> Vec<OmittedPolicy> {
        let names = self.policies.iter().map(|policy| &policy.name);
        let omitted = names
            .filter(|name| self.location(name, None).file.is_none())
            .map(|name| OmittedPolicy {
                name: name.clone(),
                is_prunable: scope.covers_policy(name),
            });
        omitted.collect()
    }

    /// Deletes the cluster's policies in `scope` that the files omit, those of unsupported kinds included.
    pub fn prune(&mut self, scope: &PruneScope<'_>) {
        self.policies.retain(|policy| {
            let is_in_file = self
                .locations
                .get(&policy.name)
                .is_some_and(|found| found.policy.file.is_some());
            is_in_file || !scope.covers_policy(&policy.name)
        });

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
