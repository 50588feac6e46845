//! Matches recorded workloads to those of the input, and stands in for the ones that it lacks.

use std::collections::BTreeMap;

use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use fairlead_model::{ObjectName, Uid, dns};
use fairlead_policy_flows::{End, Flow};

use super::Resolver;
use crate::ClusterView;

/// Each run of a CronJob has its own values for these.
pub(super) const JOB_NAME_LABELS: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];

/// The workloads by the namespace, the key and the value of their pods' labels.
pub(super) type LabelIndex<'a> =
    BTreeMap<&'a str, BTreeMap<&'a str, BTreeMap<&'a str, Vec<&'a WorkloadName>>>>;

impl<'a> Resolver<'a> {
    /// Returns the input's name for a recorded workload.
    pub fn find(&self, end: &End) -> Option<&'a WorkloadName> {
        let End::Workload {
            workload,
            kind,
            labels,
        } = end
        else {
            return None;
        };
        self.known(&recorded_name(workload, kind))
            .or_else(|| match &**kind {
                WorkloadName::POD => self.known(self.view.inventory.controllers.get(workload)?),
                "Job" => self.cron_job_of(workload, labels),
                "Deployment" if labels.is_empty() => self.replica_set_of(workload),
                _ => None,
            })
            .or_else(|| {
                self.namesake(workload, labels)
                    .filter(|_| kind != WorkloadName::POD)
            })
    }

    /// Stands in, with no labels, for the workloads of other namespaces that neither the input nor the record
    /// describes. An application's manifests seldom include its ingress controller or its monitoring.
    #[must_use]
    pub fn with_unknown_peers(mut self, flows: &[Flow], own_namespace: &str) -> Self {
        for end in flows.iter().flat_map(|flow| [&flow.from, &flow.to]) {
            if let End::Workload { workload, kind, .. } = end
                && &*workload.namespace != own_namespace
                && self.is_unknown(&workload.namespace)
            {
                let name = recorded_name(workload, kind);
                (self.absent.entry(name)).or_insert_with_key(|name| stand_in(name, Labels::default()));
            }
        }
        self
    }

    /// Whether the namespace may have workloads, though the input shows none.
    pub(super) fn is_unknown(&self, namespace: &str) -> bool {
        !self.view.inventory.is_whole_cluster && self.workloads_in(namespace).next().is_none()
    }

    /// Returns the input's workloads in a namespace, without those on the host's network.
    pub(super) fn workloads_in(&self, namespace: &str) -> impl Iterator<Item = &'a WorkloadName> {
        let first = recorded_name(&ObjectName::new(namespace, ""), "");
        (self.view.groups.range(first..))
            .take_while(move |(name, _)| &*name.name.namespace == namespace)
            .filter(|(_, group)| group.pods.iter().any(|pod| !pod.host_network))
            .map(|(name, _)| name)
    }

    /// Narrows [`Self::workloads_in`] by the rarest of these labels. The caller has to test the others.
    pub(super) fn workloads_with<'l>(
        &self,
        namespace: &str,
        labels: impl Iterator<Item = (&'l str, &'l str)>,
    ) -> Vec<&'a WorkloadName> {
        let index = self.by_label.get(namespace);
        let having = labels.map(|(key, value)| index?.get(key)?.get(value));
        match having.min_by_key(|names| names.map(Vec::len)) {
            Some(rarest) => rarest.cloned().unwrap_or_default(),
            None => self.workloads_in(namespace).collect(),
        }
    }

    pub(super) fn pods(&self, name: &WorkloadName) -> impl Iterator<Item = &Pod> + use<'_, 'a> {
        let known = self.view.groups.get(name).into_iter();
        (known.flat_map(|group| group.pods.iter().copied())).chain(self.absent.get(name))
    }

    pub(super) fn add_absent_workloads(&mut self, flows: &[Flow]) {
        for end in flows.iter().flat_map(|flow| [&flow.from, &flow.to]) {
            let End::Workload {
                workload,
                kind,
                labels,
            } = end
            else {
                continue;
            };
            if labels.is_empty() || self.find(end).is_some() {
                continue;
            }
            let labels = labels.iter().map(|(key, value)| (&**key, &**value));
            let entry = self.absent.entry(recorded_name(workload, kind));
            let pod = entry.or_insert_with_key(|name| stand_in(name, labels.clone().collect()));
            let common = labels.filter(|(key, value)| pod.labels.get(key) == Some(value));
            pod.labels = common.collect();
        }
        // An application's manifests seldom include the cluster's DNS.
        let has_dns = self.view.pods().chain(self.absent.values()).any(dns::is_server);
        if !has_dns && !self.view.inventory.is_whole_cluster {
            let server = dns::standard_server();
            let name = recorded_name(&server.name, "Deployment");
            if self.known(&name).is_none() {
                self.absent.insert(name, server);
            }
        }
    }

    fn known(&self, name: &WorkloadName) -> Option<&'a WorkloadName> {
        let top = self.view.top_level_controller(name);
        self.view.groups.get_key_value(top).map(|(name, _)| name)
    }

    /// An agent infers the kind from the pod alone, and so may take an Argo Rollout for a Deployment.
    fn namesake(&self, workload: &ObjectName, labels: &BTreeMap<String, String>) -> Option<&'a WorkloadName> {
        let (name, group) = self.view.groups.range(recorded_name(workload, "")..).next()?;
        let has_labels = |pod: &&Pod| {
            labels
                .iter()
                .all(|(key, value)| pod.labels.get(key) == Some(value))
        };
        (name.name == *workload && group.pods.iter().any(has_labels)).then_some(name)
    }

    /// A list of pods alone shows no Deployment, but only the ReplicaSets that are named after it.
    fn replica_set_of(&self, deployment: &ObjectName) -> Option<&'a WorkloadName> {
        let prefix = format!("{}-", deployment.name);
        let first = recorded_name(&ObjectName::new(&deployment.namespace, &prefix), "");
        let groups = self.view.groups.range(first..);
        let mut named = groups.map_while(|(name, group)| {
            let hash = name.name.name.strip_prefix(&prefix)?;
            (name.name.namespace == deployment.namespace).then_some((name, group, hash))
        });
        let found = named.find(|(_, group, hash)| {
            let mut pods = group.pods.iter();
            pods.any(|pod| pod.labels.get("pod-template-hash") == Some(hash))
        });
        found.map(|(name, ..)| name)
    }

    /// A Job that was started by hand is recorded under its own name, and may be deleted since. It counts as a run
    /// of the CronJob whose name it extends and whose labels it has.
    fn cron_job_of(&self, job: &ObjectName, labels: &BTreeMap<String, String>) -> Option<&'a WorkloadName> {
        job.name.rmatch_indices('-').find_map(|(dash, _)| {
            let stem = ObjectName::new(&job.namespace, &job.name[..dash]);
            let name = self.known(&recorded_name(&stem, "CronJob"))?;
            let is_run = if labels.is_empty() {
                job.name[dash + 1..].parse::<u32>().is_ok()
            } else {
                let declared = self.view.groups[name].pods.first()?.labels.iter();
                let is_added = |key: &str| JOB_NAME_LABELS.contains(&key) || key.ends_with("controller-uid");
                let recorded = labels.iter().map(|(key, value)| (&**key, &**value));
                (declared.filter(|(key, _)| !is_added(key))).eq(recorded.filter(|(key, _)| !is_added(key)))
            };
            is_run.then_some(name)
        })
    }
}

pub(super) fn index_labels<'a>(view: &'a ClusterView<'a>) -> LabelIndex<'a> {
    let mut index = LabelIndex::new();
    for (name, group) in &view.groups {
        let keys = index.entry(&name.name.namespace).or_default();
        let pods = group.pods.iter().filter(|pod| !pod.host_network);
        for (key, value) in pods.flat_map(|pod| pod.labels.iter()) {
            let names = keys.entry(key).or_default().entry(value).or_default();
            if names.last() != Some(&name) {
                names.push(name);
            }
        }
    }
    index
}

pub(super) fn recorded_name(workload: &ObjectName, kind: &str) -> WorkloadName {
    WorkloadName {
        name: workload.clone(),
        kind: kind.into(),
    }
}

fn stand_in(name: &WorkloadName, labels: Labels) -> Pod {
    Pod::planned(Uid::new(&format!("recorded {name}")), name.name.clone(), labels)
}
