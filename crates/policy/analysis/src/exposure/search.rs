//! Finds the ports that a change opens between a subject and a peer, of which at least one is unknown.

use std::collections::BTreeSet;

use fairlead_model::address::AddressSet;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, PodQuery};
use fairlead_model::ports::PortName;

use crate::symbolic::{ANY_NAMESPACE, End, Formula, Namespaces, Rules, Scenario, Solver, Test, Variable};
use crate::tiers::{Rule, Traffic, opposite, oriented};
use crate::{Example, PortTable, TooComplex};

/// A named port that opens more numbers than this is reported by its name.
const MANY_PORTS: usize = 1 << 15;

/// Pods of the input that are alike, and were alike before.
pub(super) struct Known<'a> {
    pub pod: &'a Pod,
    /// What they are compared with. It is empty for a new workload.
    pub before: Vec<&'a Pod>,
    pub workloads: BTreeSet<&'a WorkloadName>,
    /// An unknown pod is the same on both sides, so it can stand for a known one only if that has not changed.
    pub is_changed: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Candidate<'s, 'a> {
    Known(&'s Known<'a>),
    Pods(&'s PodQuery),
    /// Unknown pods that an `ipBlock` matches.
    PodsAt(&'s AddressSet),
    Outside(&'s AddressSet),
}

/// Connections that the subject's end allows by `rule` or, with none, because it is not isolated.
#[derive(Clone, Copy)]
pub(super) struct Question<'s, 'a> {
    pub direction: Direction,
    pub rule: Option<&'s Rule<'a>>,
    pub subject: Candidate<'s, 'a>,
    pub peer: Candidate<'s, 'a>,
    pub ports: &'s PortTable,
    pub with_named_ports: bool,
}

pub(super) struct Found {
    pub ports: PortTable,
    pub named_ports: BTreeSet<PortName>,
    pub example: Example,
}

/// The ports of a question that have not been found open yet.
struct Rest {
    ports: PortTable,
    found_names: BTreeSet<PortName>,
}

impl Rest {
    fn of(ports: &PortTable, found: Option<&Found>) -> Self {
        Self {
            ports: found.map_or_else(|| ports.clone(), |found| ports.difference(&found.ports)),
            found_names: found.map(|found| found.named_ports.clone()).unwrap_or_default(),
        }
    }

    fn formula(&self) -> Formula<'_> {
        let named = self
            .found_names
            .iter()
            .map(|name| Formula::Atom(Variable::Names(name), Test::IsSet));
        Formula::Atom(Variable::Port, Test::Ports(&self.ports)).minus(Formula::any(named))
    }
}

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
    pub fn opened(&self, question: Question<'_, 'a>) -> Result<Option<Found>, TooComplex> {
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
        let peers = self.ends(peer, &self.after);
        let subjects = self.ends(subject, self.subject_side(question));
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

    /// Without a rule, the subject is that of a policy that denied the connection before.
    fn subject_side(&self, question: Question<'_, 'a>) -> &Rules<'_, 'a> {
        if question.rule.is_some() {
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
            Candidate::Outside(_) => vec![End::Outside],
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
        let is = |scenario: &Scenario<'s, 'a>, candidate, end| match candidate {
            Candidate::Known(_) => Formula::TRUE,
            Candidate::Pods(query) => scenario.has_labels(query, end),
            Candidate::PodsAt(addresses) | Candidate::Outside(addresses) => {
                scenario.has_address(addresses, end)
            }
        };
        let of_subject = Scenario {
            rules: self.subject_side(question),
            ..scenario.clone()
        };
        let ends = is(&of_subject, subject, direction).and(|| is(scenario, peer, opposite(direction)));
        let granted = ends.and(|| match rule {
            Some(rule) => scenario.matches(rule, direction),
            None => scenario.is_isolated(direction).negated(),
        });
        granted.and(|| self.was_allowed(question, scenario).negated())
    }

    /// Whether the subject's end gains more than `found`. The peer's own policies are not asked.
    fn may_gain<'s>(
        &'s self,
        question: Question<'s, 'a>,
        scenario: &Scenario<'s, 'a>,
        found: Option<&Found>,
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
        found: &mut Option<Found>,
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
            let found = found.get_or_insert_with(|| Found {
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
        let direction = question.direction;
        let earlier = |candidate, end| match candidate {
            Candidate::Known(known) => known.before.iter().map(|pod| End::Known(pod)).collect(),
            _ => vec![scenario.ends[end]],
        };
        let subjects = earlier(question.subject, direction);
        let peers = earlier(question.peer, opposite(direction));
        let mut ways = Vec::new();
        for subject in &subjects {
            for peer in &peers {
                let (egress, ingress) = oriented(direction, *subject, *peer);
                let before = Scenario {
                    rules: &self.before,
                    ends: ByDirection { ingress, egress },
                    ..scenario.clone()
                };
                // Of a workload's several pods, one may have been denied at this end and another at the other.
                let allowed = if subjects.len() * peers.len() > 1 {
                    before.is_allowed()
                } else {
                    before.passes(direction)
                };
                ways.push(before.in_one_family(Formula::TRUE).and(|| allowed));
            }
        }
        Formula::any(ways)
    }
}
