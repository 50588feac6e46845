//! The lint `overridden`: a NetworkPolicy allows a peer or a port, and the Admin tier denies all of it.
//!
//! Cutting a part out of a wide allow is what guardrails are for, so that is not reported. A selector stands for
//! the input's pods that it matches or, with none, for every pod that it could match.

use std::collections::BTreeSet;

use fairlead_model::cluster_policy::ClusterTier;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, NetworkPolicy, Peer, PolicyRule};
use fairlead_model::ports::PortSet;

use super::formulas::{End, Flow, Match, Rule, Search};
use super::{GuardrailLint, RuleName, finding};
use crate::symbolic::{Formula, named_namespaces};
use crate::{ClusterView, Finding, PortTable, text};

struct Check<'s, 'a> {
    view: &'s ClusterView<'a>,
    search: &'s Search<'a>,
    pods: &'s [&'a Pod],
    direction: Direction,
    admin: &'s [Rule<'a>],
    policy: &'a NetworkPolicy,
    subjects: Vec<End<'s>>,
}

pub(super) fn findings<'a>(
    view: &ClusterView<'a>,
    search: &Search<'a>,
    pods: &[&'a Pod],
    direction: Direction,
    rules: &[Rule<'a>],
) -> Vec<Finding> {
    let is_admin_deny =
        |rule: &Rule<'_>| rule.policy.tier == ClusterTier::Admin && rule.source.action == Action::Deny;
    let Some(last_deny) = rules.iter().rposition(is_admin_deny) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for policy in view.policies {
        if view.cluster.refused().contains_key(&policy.name) {
            continue;
        }
        let selected = pods.iter().filter(|pod| policy.selects(pod));
        let mut subjects: Vec<_> = selected.map(|pod| End::Pod(pod)).collect();
        if subjects.is_empty() {
            subjects.push(End::InNamespace(&policy.name.namespace));
        }
        let check = Check {
            view,
            search,
            pods,
            direction,
            admin: &rules[..=last_deny],
            policy,
            subjects,
        };
        for rule in policy.rules[direction].iter().flatten() {
            let at = Some((direction, rule.index));
            findings.extend(check.rule(rule).map(|lint| finding(&policy.name, at, lint)));
        }
    }
    findings
}

impl Check<'_, '_> {
    fn rule(&self, rule: &PolicyRule) -> Option<GuardrailLint> {
        let peers: Vec<_> = match &rule.peers {
            Some(peers) => peers.iter().map(Some).collect(),
            None => vec![None],
        };
        let ports = PortTable::from(&rule.ports);
        let names: Vec<_> = rule.named_ports.iter().map(|port| &*port.name).collect();
        let mut parts = Vec::new();
        let mut by = BTreeSet::new();
        let mut note = |denying: Option<BTreeSet<RuleName>>, part: String| {
            parts.extend(denying.is_some().then_some(part));
            by.extend(denying.into_iter().flatten());
        };
        if let Some(by) = self.denying(&peers, &ports, &names) {
            return Some(GuardrailLint::Overridden {
                parts: Vec::new(),
                by,
            });
        }
        for peer in peers.iter().flatten().filter(|_| peers.len() > 1) {
            let words = match peer {
                Peer::Pods(query) => text::pods(query),
                Peer::Block(block) => text::addresses(block),
            };
            note(self.denying(&[Some(peer)], &ports, &names), words);
        }
        for (protocol, listed) in ports.iter().filter(|_| !ports.has_other_protocols()) {
            for range in listed.ranges() {
                let part = PortTable::from_iter([(protocol, PortSet::from_iter([range]))]);
                if part != ports || !names.is_empty() {
                    note(self.denying(&peers, &part, &[]), part.to_string());
                }
            }
        }
        for name in &names {
            note(
                self.denying(&peers, &PortTable::default(), &[name]),
                format!("the port {name}"),
            );
        }
        (!parts.is_empty()).then_some(GuardrailLint::Overridden { parts, by })
    }

    /// Returns the rules that deny these peers on these ports, if nothing is left. A peer of `None` is everything.
    fn denying(
        &self,
        peers: &[Option<&Peer>],
        ports: &PortTable,
        names: &[&str],
    ) -> Option<BTreeSet<RuleName>> {
        let mut denying = BTreeSet::new();
        for peer in peers {
            for end in self.ends(*peer) {
                for subject in &self.subjects {
                    let flow = Flow {
                        view: self.view,
                        direction: self.direction,
                        subject: *subject,
                        peer: end,
                    };
                    let by_name = names.iter().map(|name| flow.has_port_name(name));
                    let allowed = Formula::all([
                        flow.has_subject_labels(&self.policy.pod_selector),
                        peer.map_or(Formula::TRUE, |peer| match peer {
                            Peer::Pods(query) => flow.has_peer_pod(query),
                            Peer::Block(block) => flow.has_peer_address(block),
                        }),
                        Formula::any([flow.has_port(ports)].into_iter().chain(by_name)),
                    ]);
                    let admin: Vec<Match<'_>> =
                        self.admin.iter().map(|rule| (rule, flow.matches(rule))).collect();
                    let rules = (self.search).deciding(
                        &self.policy.name,
                        allowed,
                        &[(&admin[..], &[Action::Deny][..])],
                    )?;
                    denying.extend(rules.iter().map(|rule| rule.name(self.direction)));
                }
            }
        }
        (!denying.is_empty()).then_some(denying)
    }

    fn ends<'p>(&'p self, peer: Option<&'p Peer>) -> Vec<End<'p>> {
        let matching = |test: &dyn Fn(&Pod) -> bool| {
            let pods = self.pods.iter().filter(|pod| test(pod));
            Vec::from_iter(pods.map(|pod| End::Pod(pod)))
        };
        match peer {
            None => vec![End::Unknown],
            Some(Peer::Block(block)) => {
                let inside = matching(&|pod| pod.addresses.iter().any(|address| block.contains(*address)));
                [vec![End::Host], inside].concat()
            }
            Some(Peer::Pods(query)) => {
                let known = matching(&|pod| self.view.cluster.is_selected(query, pod));
                match named_namespaces(query) {
                    _ if !known.is_empty() => known,
                    Some(names) => names.iter().map(|name| End::InNamespace(name)).collect(),
                    None => vec![End::Unknown],
                }
            }
        }
    }
}
