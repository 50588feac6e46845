//! Checks the suggested policies with the reference evaluator, as they were read back from their YAML.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::plan::Action;
use fairlead_model::policy::{NetworkPolicy, Peer, PolicyRule};
use fairlead_model::ports::Ports;
use fairlead_model::{ObjectName, dns};
use fairlead_policy_engine::{Limit, blocks_of};

use super::{Note, Suggestion};
use crate::text;
use crate::traffic::verdicts::{Verdicts, with_merged_blocks};
use crate::traffic::{Denial, Host, Link, Resolver};

/// Workloads that share their labels get a connection for each pair of them.
const MAX_ALSO_ALLOWED: usize = 10_000;

#[derive(Default)]
pub struct Checked {
    /// These connections were not recorded, and are allowed because workloads share their labels.
    pub also_allowed: Vec<Link>,
    /// The suggested policies allow these, and others deny them.
    pub still_denied: Vec<(Link, Vec<Denial>)>,
    pub notes: Vec<Note>,
}

#[derive(Debug, thiserror::Error)]
pub enum NotAllowed {
    #[error("nodes would refuse NetworkPolicy {0}, since the record needs too many rules: {1}")]
    OverLimit(ObjectName, String),
    #[error("the suggested policies do not allow {0}")]
    Link(Box<Link>),
}

impl Suggestion<'_> {
    /// The three have the same pods. `now` has the existing policies, `alone` the suggested ones, and `applied` both.
    pub fn check(
        &self,
        now: &Resolver<'_>,
        alone: &Resolver<'_>,
        applied: &Resolver<'_>,
    ) -> Result<Checked, NotAllowed> {
        let suggested: BTreeMap<_, _> = (alone.view.policies.iter())
            .map(|policy| (&policy.name, policy))
            .collect();
        let is_suggested = |(name, _): &(&ObjectName, &Limit)| suggested.contains_key(name);
        if let Some((name, limit)) = applied.view.cluster.refused().iter().find(is_suggested) {
            return Err(NotAllowed::OverLimit(
                name.clone(),
                crate::Lint::OverLimit(*limit).to_string(),
            ));
        }
        let policies = [with_merged_blocks(alone), with_merged_blocks(applied)];
        let alone = Verdicts::new(alone, &policies[0]);
        let applied = Verdicts::new(applied, &policies[1]);
        if let Some(link) = self.links.iter().find(|link| !alone.denials(link).is_empty()) {
            return Err(NotAllowed::Link(link.clone().into()));
        }
        let mut checked = Checked::default();
        for link in &self.links {
            let denials = applied.denials(link);
            // The suggested policies allow it alone, so an earlier rule keeps it from their Accept.
            if denials
                .iter()
                .any(|denial| suggested.contains_key(&denial.policy))
            {
                let message = format!(
                    "{link} meets a guardrail's Pass, which skips the rule for its name; suggest without --domain-names"
                );
                checked.notes.push(Note::new("name-skipped", message));
            }
            if !denials.is_empty() {
                checked.still_denied.push((link.clone(), denials));
            }
        }
        let namespace = suggested.keys().next().map_or("", |name| &name.namespace);
        let existing = (now.view.policies.iter()).filter(|policy| &*policy.name.namespace == namespace);
        (checked.notes)
            .extend(existing.filter_map(|policy| on_existing(policy, suggested.get(&policy.name).copied())));
        checked
            .notes
            .extend(on_guardrails(now, alone.resolver, namespace));
        checked.also_allowed = self.also_allowed(&alone);
        if checked.also_allowed.len() == MAX_ALSO_ALLOWED {
            let message = format!(
                "so many workloads share their labels that only {MAX_ALSO_ALLOWED} of the connections that this \
                 allows are listed"
            );
            checked.notes.push(Note::new("shared-labels", message));
        }
        Ok(checked)
    }

    /// Only a selector that matches more than its workload can allow more, so those give the candidates.
    fn also_allowed(&self, alone: &Verdicts<'_>) -> Vec<Link> {
        let resolver = alone.resolver;
        let key = |name: &WorkloadName| (name.name.namespace.clone(), &self.selectors[name]);
        let mut by_selector = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, selector) in &self.selectors {
            let matched = || {
                selector
                    .workloads(resolver, &name.name.namespace)
                    .into_iter()
                    .collect()
            };
            by_selector.entry(key(name)).or_insert_with(matched).insert(name);
        }
        let matched = |host: &Host| match host {
            // Any of the DNS pods may get a query.
            Host::Workload(name) if !resolver.pods(name).all(dns::is_server) => {
                let names = by_selector[&key(name)].iter();
                Vec::from_iter(names.map(|name| Host::Workload((*name).clone())))
            }
            _ => vec![host.clone()],
        };
        let is_to_itself = |link: &Link| {
            link.from == link.to
                && link
                    .to
                    .workload()
                    .is_some_and(|name| name.kind == WorkloadName::POD)
        };
        let is_allowed = |link: &Link| {
            alone
                .outcomes(link)
                .iter()
                .any(|outcome| outcome.denials.is_empty())
        };
        let mut seen = BTreeSet::new();
        let mut found = BTreeSet::new();
        for link in &self.links {
            let class = |host: &Host| host.workload().map(key).ok_or_else(|| host.clone());
            if !seen.insert((class(&link.from), class(&link.to), link.port)) {
                continue;
            }
            let destinations = Vec::from_iter(matched(&link.to).into_iter().map(|to| (to, link.port)));
            let sources = matched(&link.from).into_iter();
            for candidate in sources.flat_map(|from| Link::between(&[from], &destinations)) {
                if !self.links.contains(&candidate) && !is_to_itself(&candidate) && is_allowed(&candidate) {
                    found.insert(candidate);
                }
                if found.len() == MAX_ALSO_ALLOWED {
                    return Vec::from_iter(found);
                }
            }
        }
        Vec::from_iter(found)
    }
}

/// The suggested Accepts have the last priority, and only their names order them among others that have it.
fn on_guardrails(now: &Resolver<'_>, alone: &Resolver<'_>, namespace: &str) -> Vec<Note> {
    let suggested = alone.view.cluster.cluster_policies();
    let labels = now.view.cluster.namespace_labels(namespace);
    let mut notes = Vec::new();
    for policy in now.view.cluster.cluster_policies() {
        let name = &policy.name;
        if suggested.iter().any(|own| own.name == *name) {
            continue;
        }
        let is_later = suggested.first().is_some_and(|own| own.order() < policy.order());
        if name.name.starts_with(&format!("{namespace}.allow-")) {
            let message =
                format!("what the ClusterNetworkPolicy {name} allows stays allowed until you delete it");
            notes.push(Note::new("existing-policy", message));
        } else if is_later
            && policy.may_select_namespace(namespace, labels)
            && policy.rules.egress.iter().any(|rule| rule.action == Action::Deny)
        {
            let message = format!(
                "the domain names are accepted before the guardrail {name} can deny them, whatever they resolve to"
            );
            notes.push(Note::new("overrides-guardrail", message));
        }
    }
    notes
}

/// Policies add up, so the default deny takes nothing away from one that exists.
fn on_existing(policy: &NetworkPolicy, replacement: Option<&NetworkPolicy>) -> Option<Note> {
    let name = &policy.name;
    if let Some(new) = replacement {
        let differs = (&new.pod_selector, &new.rules) != (&policy.pod_selector, &policy.rules);
        let message = format!("applying this replaces the NetworkPolicy {name}, which has other rules");
        return differs.then(|| Note::new("replaces-policy", message));
    }
    let open = policy.all_rules().filter(|(_, rule)| allows_all(rule));
    let open: BTreeSet<_> = open.map(|(direction, _)| direction.name()).collect();
    if !open.is_empty() {
        let pods = match text::requirements(policy.pod_selector.requirements()) {
            labels if labels.is_empty() => "every pod".into(),
            labels => format!("the pods labelled {labels}"),
        };
        let message = format!(
            "the NetworkPolicy {name} allows all {} of {pods}, which defeats the default deny; delete it",
            Vec::from_iter(open).join(" and ")
        );
        return Some(Note::new("allow-all", message));
    }
    let message = format!("what the NetworkPolicy {name} allows stays allowed until you delete it");
    policy
        .all_rules()
        .next()
        .map(|_| Note::new("existing-policy", message))
}

fn allows_all(rule: &PolicyRule) -> bool {
    let is_every_pod = |peer: &Peer| matches!(peer, Peer::Pods(query) if *query == Default::default());
    let has_everyone = rule.peers.as_ref().is_none_or(|peers| {
        peers.iter().any(is_every_pod) || blocks_of(rule).cidrs().any(|cidr| cidr.prefix_len() == 0)
    });
    has_everyone && !matches!(rule.ports, Ports::Only(_))
}
