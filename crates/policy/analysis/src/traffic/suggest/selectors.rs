//! Chooses the labels by which a policy selects a workload. They must still hold after its next rollout.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::dns;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use fairlead_policy_flows::{End, Flow};

use crate::traffic::Resolver;

/// By convention these say what a pod is.
const IDENTITY_KEYS: [&str; 7] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app",
    "k8s-app",
    "component",
    "name",
];
/// A key whose name has one of these words changes with each pod or release, as `pod-template-hash` does.
const UNSTABLE_WORDS: [&str; 15] = [
    "build",
    "chart",
    "checksum",
    "commit",
    "date",
    "digest",
    "generation",
    "hash",
    "index",
    "revision",
    "sha",
    "tag",
    "timestamp",
    "uid",
    "version",
];
const UNSTABLE_KEYS: [&str; 6] = [
    "statefulset.kubernetes.io/pod-name",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "kubernetes.io/hostname",
    "batch.kubernetes.io/job-name",
    JOB_NAME,
];
/// It is stable for a Job, but changes with each run of a CronJob.
const JOB_NAME: &str = "job-name";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSelector {
    pub labels: BTreeMap<String, String>,
    /// Keys that a pod must not have. They keep out a workload that has all of `labels` and more.
    pub absent: BTreeSet<String>,
}

impl PodSelector {
    fn matches(&self, labels: &Labels) -> bool {
        (self.labels.iter()).all(|(key, value)| labels.get(key) == Some(value))
            && self.absent.iter().all(|key| labels.get(key).is_none())
    }
}

pub(super) struct Selection {
    pub selector: PodSelector,
    /// The other workloads that it matches.
    pub others: Vec<WorkloadName>,
}

pub(super) struct Selectors<'a, 'v> {
    resolver: &'a Resolver<'v>,
    templates: BTreeMap<&'a WorkloadName, &'a [Pod]>,
    recorded: BTreeMap<&'a WorkloadName, BTreeSet<&'a BTreeMap<String, String>>>,
}

impl<'a, 'v> Selectors<'a, 'v> {
    pub fn new(resolver: &'a Resolver<'v>, flows: &'a [Flow]) -> Self {
        let mut recorded = BTreeMap::<_, BTreeSet<_>>::new();
        for end in flows.iter().flat_map(|flow| [&flow.from, &flow.to]) {
            if let (Some(name), End::Workload { labels, .. }) = (resolver.find(end), end)
                && !labels.is_empty()
            {
                recorded.entry(name).or_default().insert(labels);
            }
        }
        let workloads = resolver.view.inventory.workloads.iter();
        Self {
            resolver,
            templates: workloads
                .map(|found| (&found.name, &found.templates[..]))
                .collect(),
            recorded,
        }
    }

    pub fn of(&self, name: &WorkloadName) -> Selection {
        let pods = self.pods(name);
        let stable = self.stable_labels(name, &pods);
        let is_dns = pods.iter().all(|pod| dns::is_server(pod));
        let is_identity = |key: &str| IDENTITY_KEYS.contains(&key) && (!is_dns || key == "k8s-app");
        let has_identity = stable.iter().any(|(key, _)| is_identity(key));
        let chosen = stable.iter().filter(|(key, _)| !has_identity || is_identity(key));
        let mut selector = PodSelector {
            labels: chosen
                .map(|(key, value)| ((*key).into(), (*value).into()))
                .collect(),
            absent: BTreeSet::new(),
        };

        let mut neighbours = self.resolver.workloads_in(&name.name.namespace);
        // The DNS Service sends queries to every pod with that label.
        neighbours.retain(|other| *other != name && !is_dns);
        let pods_of = |other: &WorkloadName| self.resolver.view.groups[other].pods.iter();
        for pod in neighbours.iter().flat_map(|other| pods_of(other)) {
            if !selector.matches(&pod.labels) {
                continue;
            }
            let is_theirs_alone =
                |key: &&str| is_stable(key) && pods.iter().all(|own| own.labels.get(key).is_none());
            let theirs = pod.labels.iter().map(|(key, _)| key).filter(is_theirs_alone);
            if let Some((key, value)) = stable
                .iter()
                .find(|(key, value)| pod.labels.get(key) != Some(value))
            {
                selector.labels.insert((*key).into(), (*value).into());
            } else if let Some(key) = theirs.min_by_key(|key| !IDENTITY_KEYS.contains(key)) {
                selector.absent.insert(key.into());
            }
        }
        neighbours.retain(|other| pods_of(other).any(|pod| selector.matches(&pod.labels)));
        Selection {
            selector,
            others: neighbours.into_iter().cloned().collect(),
        }
    }

    /// The templates count too, since a label that an operator adds to a running pod is missing at its start.
    fn pods(&self, name: &WorkloadName) -> Vec<&Pod> {
        let mut pods = self.resolver.pods(name);
        pods.extend(self.templates.get(name).copied().unwrap_or_default());
        pods
    }

    fn stable_labels<'p>(&self, name: &WorkloadName, pods: &[&'p Pod]) -> Vec<(&'p str, &'p str)> {
        let of_first = pods.first().into_iter().flat_map(|pod| pod.labels.iter());
        let common =
            of_first.filter(|(key, value)| pods.iter().all(|pod| pod.labels.get(key) == Some(value)));
        let (stable, unstable): (Vec<_>, Vec<_>) = common.partition(|(key, _)| is_stable(key));
        if stable.is_empty() && name.kind == "Job" {
            return unstable.into_iter().filter(|(key, _)| *key == JOB_NAME).collect();
        }
        let has_held = |(key, value): &(&str, &str)| {
            let mut recorded = self.recorded.get(name).into_iter().flatten();
            recorded.all(|labels| labels.get(*key).is_none_or(|then| then == value))
        };
        let held: Vec<_> = stable.iter().copied().filter(has_held).collect();
        // A workload that was relabelled has only its new labels to go by.
        let is_identity = |(key, _): &(&str, &str)| IDENTITY_KEYS.contains(key);
        if held.is_empty() || (stable.iter().any(is_identity) && !held.iter().any(is_identity)) {
            return stable;
        }
        held
    }
}

fn is_stable(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
    !UNSTABLE_KEYS.contains(&key)
        && !name
            .split(['-', '_', '.'])
            .any(|word| UNSTABLE_WORDS.contains(&word))
}
