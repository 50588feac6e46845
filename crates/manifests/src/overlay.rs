//! Works out what `kubectl apply` keeps of an object that the cluster already has.

use std::collections::BTreeMap;

use fairlead_model::inventory::Inventory;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use serde_json::Value;

use crate::parse::DepthLimited;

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
