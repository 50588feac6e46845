//! Chooses the labels by which a policy selects a workload. They must still hold after its next rollout.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::dns;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::Labels;
use fairlead_model::pod::Pod;
use fairlead_policy_flows::{End, Flow};

use super::labels::{is_identity, is_stable, looks_generated};
use crate::traffic::Resolver;
use crate::traffic::workloads::JOB_NAME_LABELS;

type Label<'a> = (&'a str, &'a str);

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSelector {
    pub labels: BTreeMap<String, String>,
    /// Keys that a pod must not have. They keep out a workload that has all of `labels` and more.
    pub absent: BTreeSet<String>,
}

impl PodSelector {
    fn of_labels(labels: &[Label<'_>]) -> Self {
        Self {
            labels: labels
                .iter()
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
            absent: BTreeSet::new(),
        }
    }

    fn matches(&self, labels: &Labels) -> bool {
        (self.labels.iter()).all(|(key, value)| labels.get(key) == Some(value))
            && self.absent.iter().all(|key| labels.get(key).is_none())
    }

    /// Returns the input's workloads of which it matches a pod.
    pub(super) fn workloads<'a>(&self, resolver: &Resolver<'a>, namespace: &str) -> Vec<&'a WorkloadName> {
        let labels = self.labels.iter().map(|(key, value)| (&**key, &**value));
        let mut names = resolver.workloads_with(namespace, labels);
        names.retain(|name| resolver.pods(name).any(|pod| self.matches(&pod.labels)));
        names
    }
}

/// All that a selector depends on. Bare pods come by the thousand, and share one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Profile<'a> {
    namespace: &'a str,
    chosen: Vec<Label<'a>>,
    /// These are added if they keep another workload out.
    spare: Vec<Label<'a>>,
    /// Every key that its pods have or had. With `None`, they may have any other key too.
    keys: Option<BTreeSet<&'a str>>,
}

pub(super) struct Selectors<'a> {
    resolver: &'a Resolver<'a>,
    templates: BTreeMap<&'a WorkloadName, &'a [Pod]>,
    recorded: BTreeMap<&'a WorkloadName, BTreeSet<&'a BTreeMap<String, String>>>,
    by_profile: BTreeMap<Profile<'a>, PodSelector>,
}

impl<'a> Selectors<'a> {
    pub fn new(resolver: &'a Resolver<'a>, flows: &'a [Flow]) -> Self {
        let mut recorded = BTreeMap::<_, BTreeSet<_>>::new();
        for end in flows.iter().flat_map(|flow| [&flow.from, &flow.to]) {
            if let End::Workload { labels, .. } = end
                && !labels.is_empty()
                && let Some(name) = resolver.find(end)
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
            by_profile: BTreeMap::new(),
        }
    }

    /// A selector with no label matches every future pod, which is too much for a workload that is gone.
    pub fn can_select(&self, name: &WorkloadName) -> bool {
        !self.resolver.absent.contains_key(name)
            || !self.stable_labels(name).is_empty()
            || self.resolver.is_unknown(&name.name.namespace)
    }

    pub fn of(&mut self, name: &WorkloadName) -> PodSelector {
        let Some(first) = self.pods(name).next() else {
            return PodSelector::default();
        };
        let stable = self.stable_labels(name);
        // The DNS Service sends queries to every pod with this label.
        if self.pods(name).all(dns::is_server)
            && let Some(label) = stable.iter().find(|(key, _)| *key == "k8s-app")
        {
            return PodSelector::of_labels(&[*label]);
        }
        let recorded = || self.recorded.get(name).into_iter().flatten().copied();
        let having = |test: &dyn Fn(Option<&String>, &str) -> bool| {
            let has_passed =
                |(key, value): &Label<'_>| recorded().all(|labels| test(labels.get(*key), value));
            Vec::from_iter(stable.iter().copied().filter(has_passed))
        };
        let unchanged = having(&|then, value| then.is_none_or(|then| then == value));
        // A recorded flow lacks a label whose value changed meanwhile, as a database's role does.
        let constant = having(&|then, value| then.is_some_and(|then| then == value));
        // A workload that was relabelled has only its new labels to go by.
        let choices = [
            identity(&unchanged),
            identity(&stable),
            constant,
            unchanged.clone(),
            stable,
        ];
        let keys = self
            .pods(name)
            .flat_map(|pod| pod.labels.iter().map(|(key, _)| key));
        let keys = keys.chain(recorded().flat_map(|labels| labels.keys().map(String::as_str)));
        let profile = Profile {
            namespace: &first.name.namespace,
            chosen: choices
                .into_iter()
                .find(|labels| !labels.is_empty())
                .unwrap_or_default(),
            spare: unchanged,
            // What replaced a workload that is gone may have more labels, and needs the same access.
            keys: (!self.resolver.absent.contains_key(name)).then(|| keys.collect()),
        };
        if let Some(selector) = self.by_profile.get(&profile) {
            return selector.clone();
        }
        let selector = self.narrowed(&profile);
        self.by_profile.insert(profile, selector.clone());
        selector
    }

    /// Adds to the chosen labels what it takes to keep other workloads out.
    fn narrowed(&self, profile: &Profile<'_>) -> PodSelector {
        let mut selector = PodSelector::of_labels(&profile.chosen);
        for other in selector.workloads(self.resolver, profile.namespace) {
            for pod in self.resolver.pods(other) {
                if !selector.matches(&pod.labels) {
                    continue;
                }
                let mut spare = profile.spare.iter();
                if let Some(&(key, value)) = spare.find(|(key, value)| pod.labels.get(key) != Some(value)) {
                    selector.labels.insert(key.into(), value.into());
                } else if let Some(own_keys) = &profile.keys {
                    // A webhook that added a label to their pods may add it to our next one.
                    let template = self.templates.get(other).and_then(|templates| templates.first());
                    let is_declared = |key: &str| template.is_none_or(|pod| pod.labels.get(key).is_some());
                    let keys = pod.labels.iter().map(|(key, _)| key);
                    let theirs =
                        keys.filter(|key| is_stable(key) && is_declared(key) && !own_keys.contains(key));
                    (selector.absent).extend(theirs.min_by_key(|key| !is_identity(key)).map(String::from));
                }
            }
        }
        selector
    }

    /// The templates count too, since a label that an operator adds to a running pod is missing at its start.
    fn pods(&self, name: &WorkloadName) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let templates = self.templates.get(name).copied().unwrap_or_default();
        self.resolver.pods(name).chain(templates)
    }

    fn stable_labels(&self, name: &WorkloadName) -> Vec<Label<'a>> {
        let of_first = self.pods(name).take(1).flat_map(|pod| pod.labels.iter());
        let is_common =
            |(key, value): &Label<'_>| self.pods(name).all(|pod| pod.labels.get(key) == Some(value));
        let common = Vec::from_iter(of_first.filter(is_common));
        // The later tests are last resorts, and each is still better than no label.
        let tests: [&dyn Fn(&Label<'_>) -> bool; 3] = [
            &|(key, value)| is_stable(key) && (is_identity(key) || !looks_generated(value)),
            &|(key, _)| is_stable(key),
            &|(key, _)| name.kind == "Job" && *key == JOB_NAME_LABELS[0],
        ];
        let mut passing = tests
            .iter()
            .map(|test| Vec::from_iter(common.iter().copied().filter(test)));
        passing.find(|labels| !labels.is_empty()).unwrap_or_default()
    }
}

fn identity<'a>(labels: &[Label<'a>]) -> Vec<Label<'a>> {
    labels
        .iter()
        .copied()
        .filter(|(key, _)| is_identity(key))
        .collect()
}
