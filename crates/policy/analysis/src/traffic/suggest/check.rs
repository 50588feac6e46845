//! Checks the suggested policies with the reference evaluator, as they were read back from their YAML.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::inventory::WorkloadName;
use fairlead_model::policy::{NetworkPolicy, Peer, PolicyRule};
use fairlead_model::ports::Ports;
use fairlead_model::{ObjectName, dns};
use fairlead_policy_engine::{Limit, blocks_of};

use super::{Note, Suggestion};
use crate::text;
use crate::traffic::{Denial, Host, Link, Resolver};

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
        if let Some(link) = self.links.iter().find(|link| !alone.denials(link).is_empty()) {
            return Err(NotAllowed::Link(link.clone().into()));
        }
        let with_denials = self
            .links
            .iter()
            .map(|link| (link.clone(), applied.denials(link)));
        let namespace = suggested.keys().next().map(|name| &name.namespace);
        let existing = (now.view.policies.iter()).filter(|policy| Some(&policy.name.namespace) == namespace);
        Ok(Checked {
            also_allowed: self.also_allowed(alone),
            still_denied: with_denials.filter(|(_, denials)| !denials.is_empty()).collect(),
            notes: existing
                .filter_map(|policy| on_existing(policy, suggested.get(&policy.name).copied()))
                .collect(),
        })
    }

    /// Only a selector that matches more than its workload can allow more, so those give the candidates.
    fn also_allowed(&self, alone: &Resolver<'_>) -> Vec<Link> {
        let mut by_selector = BTreeMap::<_, BTreeSet<&WorkloadName>>::new();
        let key = |name: &WorkloadName| (name.name.namespace.clone(), &self.selections[name].selector);
        for (name, selection) in &self.selections {
            let matched = selection.others.iter().chain([name]);
            by_selector.entry(key(name)).or_default().extend(matched);
        }
        let matched = |host: &Host| match host {
            Host::Workload(name) => Vec::from_iter(
                by_selector[&key(name)]
                    .iter()
                    .map(|name| Host::Workload((*name).clone())),
            ),
            address => vec![address.clone()],
        };
        let is_dns = |host: &Host| {
            let pods = host.workload().map(|name| alone.pods(name));
            pods.is_some_and(|pods| pods.into_iter().all(dns::is_server))
        };
        let mut seen = BTreeSet::new();
        let mut candidates = BTreeSet::new();
        for link in &self.links {
            let class = |host: &Host| host.workload().map(key).ok_or_else(|| host.clone());
            if !seen.insert((class(&link.from), class(&link.to), link.port)) {
                continue;
            }
            let destinations = if is_dns(&link.to) {
                vec![link.to.clone()]
            } else {
                matched(&link.to)
            };
            for from in matched(&link.from) {
                candidates.extend(destinations.iter().map(|to| Link {
                    from: from.clone(),
                    to: to.clone(),
                    port: link.port,
                }));
            }
        }
        let is_allowed = |link: &Link| {
            alone
                .outcomes(link)
                .iter()
                .any(|outcome| outcome.denials.is_empty())
        };
        let is_to_itself = |link: &Link| {
            link.from == link.to
                && link
                    .to
                    .workload()
                    .is_some_and(|name| name.kind == WorkloadName::POD)
        };
        (candidates.into_iter())
            .filter(|link| !self.links.contains(link) && !is_to_itself(link) && is_allowed(link))
            .collect()
    }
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
