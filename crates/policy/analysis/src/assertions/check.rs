//! Searches for a counter-example between two candidates.

use fairlead_model::plan::Action;
use fairlead_model::policy::{ByDirection, Direction};

use super::{Assertion, Candidate, Checker, Failure, Selection, Selections};
use crate::TooComplex;
use crate::symbolic::{End, Formula, IS_NEW_NODE, Namespaces, Rules, Scenario, Solver, Test, Variable};
use crate::tiers::{Traffic, responsible};

pub(super) struct Check<'s, 'a> {
    pub checker: &'s Checker<'a>,
    pub assertion: &'s Assertion,
    pub rules: &'s Rules<'s, 'a>,
    pub namespaces: &'s Namespaces,
    pub solver: Solver,
    /// Whether the assertion has covered any connection so far.
    pub has_connections: bool,
}

impl<'s, 'a> Check<'s, 'a> {
    pub fn failure(
        &mut self,
        from: Candidate<'s>,
        to: Candidate<'s>,
    ) -> Result<Option<Failure<'a>>, TooComplex> {
        match (from, to) {
            (Candidate::Outside(_), Candidate::Outside(_) | Candidate::Domains(_)) => return Ok(None),
            (Candidate::Known(from), Candidate::Known(to))
                if from.uid == to.uid && self.checker.lone_pods.contains(&to.uid) =>
            {
                return Ok(None);
            }
            _ => {}
        }
        let must_reach = self.assertion.must_reach;
        let destinations = self.ends(to);
        for egress in self.ends(from) {
            for &ingress in &destinations {
                let scenario = Scenario {
                    rules: self.rules,
                    namespaces: (!must_reach).then_some(self.namespaces),
                    ends: ByDirection { ingress, egress },
                    has_named_ports: true,
                    has_domain_names: !must_reach
                        || egress
                            .pod()
                            .is_none_or(|pod| !self.checker.windows_pods.contains(&pod.uid)),
                };
                let covered = Formula::all([
                    self.is(&scenario, from, &self.assertion.from, Direction::Egress),
                    self.is(&scenario, to, &self.assertion.to, Direction::Ingress),
                    Formula::Atom(Variable::Port, Test::Ports(&self.assertion.ports)),
                ]);
                let Some(any) = self.solver.solve(&covered)? else {
                    continue;
                };
                self.has_connections = true;
                let model = if !must_reach {
                    self.solver
                        .solve(&scenario.in_one_family(covered.and(|| scenario.is_allowed())))?
                } else if self
                    .solver
                    .solve(&scenario.in_one_family(covered.clone()))?
                    .is_none()
                {
                    // The ends have no IP family in common, which is no policy's doing.
                    return Ok(Some(Failure {
                        example: scenario.example(&any),
                        causes: Vec::new(),
                        not_isolated: Vec::new(),
                    }));
                } else {
                    self.solver
                        .solve(&scenario.in_one_family(covered.minus(scenario.is_allowed())))?
                };
                let Some(model) = model else { continue };
                let mut failure = Failure {
                    example: scenario.example(&model),
                    causes: Vec::new(),
                    not_isolated: Vec::new(),
                };
                for end in [Direction::Egress, Direction::Ingress] {
                    let path = scenario.path(end, &model);
                    if !must_reach {
                        if scenario.ends[end].namespace().is_some()
                            && path.iter().all(|cause| cause.action == Action::Pass)
                        {
                            failure.not_isolated.push(end);
                        }
                        failure.causes.extend(path);
                    } else if path.iter().any(|cause| cause.is_denial) {
                        failure.causes.extend(responsible(&[], &path));
                    }
                }
                return Ok(Some(failure));
            }
        }
        Ok(None)
    }

    fn ends(&self, candidate: Candidate<'s>) -> Vec<End<'s>> {
        match candidate {
            Candidate::Known(pod)
                if pod.addresses.is_empty()
                    && (!self.assertion.must_reach || self.checker.depends_on_placement) =>
            {
                vec![End::Planned(pod)]
            }
            Candidate::Known(pod) => vec![End::Known(pod)],
            Candidate::Unknown(query) => self.namespaces.ends(query, self.rules.side),
            Candidate::Outside(_) | Candidate::Domains(_) => vec![End::Outside],
        }
    }

    /// The end is `candidate`, and none of the exceptions.
    fn is(
        &self,
        scenario: &Scenario<'s, 'a>,
        candidate: Candidate<'s>,
        selections: &'s Selections,
        end: Direction,
    ) -> Formula<'s> {
        let checker = self.checker;
        let is_outside = matches!(candidate, Candidate::Outside(_) | Candidate::Domains(_));
        let must_reach = self.assertion.must_reach;
        let has_name = |pattern| Formula::Atom(Variable::DomainName, Test::Domain(pattern));
        let has_pod_address = || scenario.has_address(&checker.pod_addresses, end);
        let is_candidate = match (candidate, scenario.ends[end]) {
            (Candidate::Known(_), End::Known(_)) => Formula::TRUE,
            (Candidate::Known(_), _) => has_pod_address(),
            (Candidate::Unknown(query), _) => scenario.has_labels(query, end).and(has_pod_address),
            (Candidate::Outside(addresses), _) => scenario.has_address(addresses, end),
            (Candidate::Domains(pattern), _) => {
                let internet = if must_reach {
                    &checker.internet_v4
                } else {
                    &checker.internet
                };
                has_name(pattern).and(|| scenario.has_address(internet, end))
            }
        };
        let is_candidate = match end {
            Direction::Ingress if is_outside && must_reach => is_candidate.minus(IS_NEW_NODE),
            Direction::Ingress if is_outside => {
                is_candidate.minus(IS_NEW_NODE.minus(scenario.has_address(&checker.private, end)))
            }
            _ => is_candidate,
        };
        is_candidate.minus(Formula::any(selections.excluded.iter().map(
            |excluded| match excluded {
                Selection::Anyone => Formula::TRUE,
                Selection::Internet if is_outside => scenario.has_address(&checker.internet, end),
                Selection::Addresses(addresses) => scenario.has_address(addresses, end),
                Selection::Pods(query) => scenario.has_labels(query, end),
                // Only what the name itself opens is excepted, since any address could be given that name.
                Selection::Domains(pattern) => has_name(pattern),
                Selection::Internet | Selection::Named(_) => Formula::FALSE,
            },
        )))
    }
}
