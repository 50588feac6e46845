//! Finds the ports that a change opens between a subject and a peer, of which at least one is unknown.

use std::collections::BTreeSet;

use fairlead_model::plan::{Action, TierKind};
use fairlead_model::policy::{ByDirection, PodQuery};

use super::question::{Candidate, Found, Question, Rest};
use crate::outside::EVERY_ADDRESS;
use crate::symbolic::{
    ANY_NAMESPACE, End, Formula, IS_NEW_NODE, Namespaces, Rules, Scenario, Solver, Test, Variable,
};
use crate::tiers::{Rule, Traffic, is_internal, opposite, oriented, responsible};
use crate::{PortTable, TooComplex};

/// A named port that opens more numbers than this is reported by its name.
const MANY_PORTS: usize = 1 << 15;

pub(super) struct Search<'s, 'a> {
    pub after: Rules<'s, 'a>,
    pub before: Rules<'s, 'a>,
    pub namespaces: Namespaces,
    /// The namespaces whose labels differ between the sides.
    pub relabelled: Vec<String>,
    pub scope: Option<&'s str>,
    pub any_pod: PodQuery,
    pub solver: Solver,
}

impl<'a> Search<'_, 'a> {
    /// Returns what the subject's end newly allows, and the other end allows too.
    pub fn opened(&self, question: Question<'_, 'a>) -> Result<Option<Found<'a>>, TooComplex> {
        let Question {
            direction,
            subject,
            peer,
            ..
        } = question;
        let mut found = None;
        if question.ports.is_empty() {
            return Ok(None);
        }
        let peers = self.ends(peer, self.side_of(question));
        let subjects = self.ends(subject, self.side_of(question));
        // Numbered ports come first, so that a name is reported only where it opens more.
        for has_named_ports in [false, true] {
            for subject in &subjects {
                let scenario = |peer| {
                    let (egress, ingress) = oriented(direction, *subject, peer);
                    Scenario {
                        rules: &self.after,
                        namespaces: Some(&self.namespaces),
                        ends: ByDirection { ingress, egress },
                        has_named_ports,
                        has_domain_names: true,
                    }
                };
                // One search over every namespace at once usually spares those in each. It is repeated after a find.
                let mut may_gain = None;
                for peer in &peers {
                    let scenario_of_peer = scenario(*peer);
                    let ByDirection { ingress, egress } = scenario_of_peer.ends;
                    let is_in_scope = self.scope.is_none()
                        || [egress.namespace(), ingress.namespace()].contains(&self.scope);
                    let can_have_names = question.with_named_ports && matches!(ingress, End::Unknown(_));
                    if !is_in_scope || has_named_ports && !can_have_names {
                        continue;
                    }
                    if let End::Unknown(namespace) = peer
                        && peers.len() > 1
                        && !self.relabelled.iter().any(|name| name == namespace)
                    {
                        if may_gain.is_none() {
                            let anywhere = scenario(End::Unknown(ANY_NAMESPACE));
                            may_gain = Some(self.may_gain(question, &anywhere, found.as_ref())?);
                        }
                        if may_gain == Some(false) {
                            continue;
                        }
                    }
                    if self.add_openings(question, &scenario_of_peer, &mut found)? {
                        may_gain = None;
                    }
                    if found.as_ref().is_some_and(|found| found.ports == *question.ports) {
                        return Ok(found);
                    }
                }
            }
        }
        Ok(found)
    }

    /// Returns whether `query` matches the namespace before and after.
    pub fn matches_namespace(&self, query: &PodQuery, name: &str) -> [bool; 2] {
        [&self.before, &self.after].map(|rules| query.namespaces.matches(&rules.side.namespace_labels(name)))
    }

    pub fn is_relabelled(&self, query: &PodQuery) -> bool {
        let mut matches = self
            .relabelled
            .iter()
            .map(|name| self.matches_namespace(query, name));
        query.reads_namespace_labels() && matches.any(|[before, after]| before != after)
    }

    /// Returns the side that the question's selectors are from.
    fn side_of(&self, question: Question<'_, 'a>) -> &Rules<'_, 'a> {
        if question.rule.is_some_and(Rule::is_accept) {
            &self.after
        } else {
            &self.before
        }
    }

    fn ends<'s>(&'s self, candidate: Candidate<'s, 'a>, rules: &Rules<'_, '_>) -> Vec<End<'s>> {
        match candidate {
            Candidate::Known(known) => vec![End::Known(known.pod)],
            Candidate::Pods(query) => self.namespaces.ends(query, rules.side),
            Candidate::PodsAt(_) => self.namespaces.ends(&self.any_pod, rules.side),
            Candidate::Domains(pattern) if is_internal(pattern) => [
                vec![End::Outside],
                self.namespaces.ends(&self.any_pod, rules.side),
            ]
            .concat(),
            Candidate::Outside(_) | Candidate::Nodes(..) | Candidate::Domains(_) => vec![End::Outside],
        }
    }

    /// Returns what the subject's end grants, and did not allow before.
    fn gained<'s>(&'s self, question: Question<'s, 'a>, scenario: &Scenario<'s, 'a>) -> Formula<'s> {
        let Question {
            direction,
            subject,
            peer,
            rule,
            ..
        } = question;
        let own = Scenario {
            rules: self.side_of(question),
            ..scenario.clone()
        };
        let is = |candidate, end| match candidate {
            Candidate::Known(_) => Formula::TRUE,
            Candidate::Pods(query) => own.has_labels(query, end),
            Candidate::PodsAt(addresses) => own.has_address(addresses, end),
            Candidate::Outside(addresses) => own.has_address(addresses, end).minus(IS_NEW_NODE),
            Candidate::Nodes(selector, addresses) => {
                own.is_new_node(selector).and(|| own.has_address(addresses, end))
            }
            Candidate::Domains(pattern) => Formula::all([
                Formula::Atom(Variable::DomainName, Test::Domain(pattern)),
                own.has_address(&EVERY_ADDRESS, end),
            ]),
        };
        let ends = is(subject, direction).and(|| is(peer, opposite(direction)));
        let granted = ends.and(|| match rule {
            _ if self.has_cluster_policies() => self.granted_among_tiers(question, scenario),
            Some(rule) => scenario.matches(rule, direction),
            None => scenario.is_isolated(direction).negated(),
        });
        granted.and(|| self.was_allowed(question, scenario).negated())
    }

    fn has_cluster_policies(&self) -> bool {
        self.after.has_cluster_policies() || self.before.has_cluster_policies()
    }

    /// What an Accept of a cluster policy decides belongs to that rule alone, so that it is reported once.
    fn granted_among_tiers<'s>(
        &'s self,
        question: Question<'s, 'a>,
        scenario: &Scenario<'s, 'a>,
    ) -> Formula<'s> {
        let direction = question.direction;
        let is_namespaced = |rule: &Rule<'a>| rule.tier == TierKind::NetworkPolicy;
        let was_decided_by = |is_wanted: &dyn Fn(&Rule<'a>) -> bool| {
            let earlier = self.earlier(question, scenario).into_iter();
            Formula::any(
                earlier.map(|before| before.is_decided_by(direction, |rule| rule.is_some_and(is_wanted))),
            )
        };
        let Some(rule) = question.rule else {
            let by_default = scenario.is_decided_by(direction, |rule| rule.is_none());
            return by_default.and(|| was_decided_by(&|rule| rule.action == Action::Deny).negated());
        };
        let is_it = |other: &Rule<'a>| std::ptr::eq(other, rule);
        if rule.is_accept() {
            let is_wanted = |other: &Rule<'a>| is_it(other) || is_namespaced(rule) && is_namespaced(other);
            return scenario
                .matches(rule, direction)
                .and(|| scenario.is_decided_by(direction, |other| other.is_some_and(is_wanted)));
        }
        // A NetworkPolicy that overrides a Baseline Deny is new to the pod, and so has its own grant.
        was_decided_by(&is_it).and(|| {
            scenario.is_decided_by(direction, |other| {
                other.is_none_or(|other| is_namespaced(other) && rule.tier == TierKind::Admin)
            })
        })
    }

    /// Whether the subject's end gains more than `found`. The peer's own policies are not asked.
    fn may_gain<'s>(
        &'s self,
        question: Question<'s, 'a>,
        scenario: &Scenario<'s, 'a>,
        found: Option<&Found<'_>>,
    ) -> Result<bool, TooComplex> {
        let rest = Rest::of(question.ports, found);
        let gained = Formula::all([self.gained(question, scenario), rest.formula()]);
        Ok(self.solver.solve(&gained)?.is_some())
    }

    /// Returns whether it added any.
    fn add_openings<'s>(
        &'s self,
        question: Question<'s, 'a>,
        scenario: &Scenario<'s, 'a>,
        found: &mut Option<Found<'a>>,
    ) -> Result<bool, TooComplex> {
        let gained = self.gained(question, scenario);
        let mut is_allowed = None;
        let mut has_added = false;
        loop {
            let rest = Rest::of(question.ports, found.as_ref());
            // Most questions end here, without a look at the policies of the peer's namespace.
            let gained = Formula::all([gained.clone(), rest.formula()]);
            if self.solver.solve(&gained)?.is_none() {
                return Ok(has_added);
            }
            let is_allowed = is_allowed.get_or_insert_with(|| scenario.is_allowed()).clone();
            let opened = scenario.in_one_family(Formula::all([gained, is_allowed]));
            let Some(model) = self.solver.solve(&opened)? else {
                return Ok(has_added);
            };
            has_added = true;
            let causes = || {
                let earlier = self.earlier(question, scenario);
                let denying = earlier
                    .iter()
                    .flat_map(|before| before.path(question.direction, &model));
                responsible(
                    &scenario.path(question.direction, &model),
                    &Vec::from_iter(denying),
                )
            };
            let found = found.get_or_insert_with(|| Found {
                causes: if self.has_cluster_policies() {
                    causes()
                } else {
                    Vec::new()
                },
                ports: PortTable::default(),
                named_ports: BTreeSet::new(),
                example: scenario.example(&model),
            });
            let numbers = opened.ports(&model);
            let count: usize = numbers
                .iter()
                .flat_map(|(_, ports)| ports.ranges())
                .map(|range| range.len())
                .sum();
            let names = model.port_names();
            if count > MANY_PORTS && !names.is_empty() {
                found.named_ports.extend(names.into_iter().cloned());
            } else {
                found.ports.add(&numbers);
            }
        }
    }

    fn was_allowed<'s>(&'s self, question: Question<'s, 'a>, scenario: &Scenario<'s, 'a>) -> Formula<'s> {
        let earlier = self.earlier(question, scenario);
        Formula::any(earlier.iter().map(|before| {
            // Of a workload's several pods, one may have been denied at this end and another at the other.
            let allowed = if earlier.len() > 1 {
                before.is_allowed()
            } else {
                before.passes(question.direction)
            };
            before.in_one_family(Formula::TRUE).and(|| allowed)
        }))
    }

    /// Returns the connections of the other side that one is compared with.
    fn earlier<'s>(
        &'s self,
        question: Question<'s, 'a>,
        scenario: &Scenario<'s, 'a>,
    ) -> Vec<Scenario<'s, 'a>> {
        let direction = question.direction;
        let earlier = |candidate, end| match candidate {
            Candidate::Known(known) => known.before.iter().map(|pod| End::Known(pod)).collect(),
            _ => vec![scenario.ends[end]],
        };
        let subjects = earlier(question.subject, direction);
        let peers = earlier(question.peer, opposite(direction));
        let mut scenarios = Vec::new();
        for subject in &subjects {
            for peer in &peers {
                let (egress, ingress) = oriented(direction, *subject, *peer);
                scenarios.push(Scenario {
                    rules: &self.before,
                    ends: ByDirection { ingress, egress },
                    ..scenario.clone()
                });
            }
        }
        scenarios
    }
}
