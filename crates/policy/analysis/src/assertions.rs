//! Checks statements that one thing must, or must never, reach another.
//!
//! "Reaches" is about the pods in the input. "Never reaches" also covers every pod and namespace that could be added.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family, parse_cidr};
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, PodQuery};

use crate::classes::Side;
use crate::symbolic::{End, Formula, Namespaces, Rules, Scenario, Solver, Test, Variable};
use crate::tiers::Traffic;
use crate::{Cause, ClusterView, Example, PortTable, TooComplex};

/// Clusters take their pods' addresses from these.
const PRIVATE: [&str; 6] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "fc00::/7",
];
const GLOBAL: [&str; 2] = ["0.0.0.0/0", "2000::/3"];
const NOT_ROUTED: [&str; 4] = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"];
/// This many pods of the input are tried in place of an unknown one in a counter-example.
const MAX_REPLACEMENTS: usize = 1_000;

pub struct Assertion {
    pub must_reach: bool,
    pub from: Selections,
    pub to: Selections,
    pub ports: PortTable,
}

#[derive(Default)]
pub struct Selections {
    pub included: Vec<Selection>,
    pub excluded: Vec<Selection>,
}

pub enum Selection {
    /// Every pod and every address.
    Anyone,
    /// Hosts at public addresses.
    Internet,
    /// Hosts and the input's pods at these addresses.
    Addresses(AddressSet),
    Pods(PodQuery),
    /// These pods of the input. As an exclusion, it leaves in any new pod with their labels.
    Named(BTreeSet<Uid>),
}

/// A counter-example.
pub struct Failure<'a> {
    pub example: Example,
    /// The rules that allow it or, for "reaches", the policies that deny it.
    pub causes: Vec<Cause<'a>>,
    /// The ends that allow it because no policy isolates them.
    pub not_isolated: Vec<Direction>,
}

#[derive(Debug, thiserror::Error)]
pub enum AssertionError {
    #[error("the input has no pod or workload to stand for \"{0}\"")]
    NoPods(String),
    #[error(
        "it is about no connection, since its exceptions leave nothing, or its ends are one pod or both outside"
    )]
    NoConnections,
    #[error(transparent)]
    TooComplex(#[from] TooComplex),
}

/// What may stand at one end of a connection.
#[derive(Clone, Copy)]
enum Candidate<'s> {
    Known(&'s Pod),
    Unknown(&'s PodQuery),
    Outside(&'s AddressSet),
}

pub struct Checker<'a> {
    side: Side<'a>,
    /// The addresses that a pod can have, if the input gives it none.
    pod_addresses: AddressSet,
    internet: AddressSet,
    internet_v4: AddressSet,
    every_address: AddressSet,
    any_pod: PodQuery,
    lone_pods: BTreeSet<&'a Uid>,
}

impl<'a> Checker<'a> {
    /// `pod_cidrs` default to the private ranges.
    pub fn new(view: &'a ClusterView<'a>, pod_cidrs: Option<AddressSet>) -> Self {
        let set = |cidrs: &[&str]| AddressSet::from_iter(cidrs.iter().flat_map(|cidr| parse_cidr(cidr)));
        let mut pod_addresses = pod_cidrs.unwrap_or_else(|| set(&PRIVATE));
        let internet = set(&GLOBAL)
            .difference(&set(&PRIVATE))
            .difference(&set(&NOT_ROUTED));
        let internet = internet.difference(&pod_addresses);
        let on_pod_network = view.pods().filter(|pod| pod.is_on_pod_network());
        pod_addresses.insert_all(
            &on_pod_network
                .flat_map(|pod| pod.addresses.iter().copied())
                .collect(),
        );
        let lone = view
            .groups
            .iter()
            .filter(|(name, _)| name.kind == WorkloadName::POD);
        let [side] = Side::all([view]);
        Self {
            side,
            pod_addresses,
            internet_v4: internet.of_family(Family::V4),
            internet,
            every_address: AddressSet::all(),
            any_pod: PodQuery::default(),
            lone_pods: lone
                .flat_map(|(_, group)| &group.pods)
                .map(|pod| &pod.uid)
                .collect(),
        }
    }

    pub fn check(&self, assertion: &Assertion) -> Result<Option<Failure<'a>>, AssertionError> {
        let selections = [&assertion.from, &assertion.to]
            .into_iter()
            .flat_map(|end| end.included.iter().chain(&end.excluded));
        let selectors = selections.filter_map(|selection| match selection {
            Selection::Pods(query) => Some(&query.namespaces),
            _ => None,
        });
        let mut check = Check {
            checker: self,
            assertion,
            rules: &Rules::of(&self.side),
            namespaces: &Namespaces::of(&[&self.side], selectors),
            solver: Solver::default(),
            has_connections: false,
        };
        let (sources, known_sources) = self.candidates(&assertion.from, assertion.must_reach)?;
        let (destinations, known_destinations) = self.candidates(&assertion.to, assertion.must_reach)?;
        for &(mut from) in &sources {
            for &to in &destinations {
                let Some(mut failure) = check.failure(from, to)? else {
                    continue;
                };
                // A pod that the reader knows makes a better counter-example.
                let replacements = |candidate| {
                    if matches!(candidate, Candidate::Unknown(_)) {
                        MAX_REPLACEMENTS
                    } else {
                        0
                    }
                };
                for &known in known_sources.iter().take(replacements(from)) {
                    if let Some(better) = check.failure(known, to)? {
                        failure = better;
                        from = known;
                        break;
                    }
                }
                for &known in known_destinations.iter().take(replacements(to)) {
                    if let Some(better) = check.failure(from, known)? {
                        return Ok(Some(better));
                    }
                }
                return Ok(Some(failure));
            }
        }
        if check.has_connections {
            Ok(None)
        } else {
            Err(AssertionError::NoConnections)
        }
    }

    /// Returns the candidates that decide an assertion, and the known pods that an unknown one among them covers.
    fn candidates<'s>(
        &'s self,
        selections: &'s Selections,
        must_reach: bool,
    ) -> Result<(Vec<Candidate<'s>>, Vec<Candidate<'s>>), AssertionError> {
        let mut deciding = Vec::new();
        let mut covered = Vec::new();
        for selection in &selections.included {
            let (query, addresses) = match selection {
                Selection::Anyone | Selection::Internet if must_reach => (None, Some(&self.internet_v4)),
                Selection::Anyone => (Some(&self.any_pod), Some(&self.every_address)),
                Selection::Internet => (None, Some(&self.internet)),
                Selection::Addresses(addresses) => (None, Some(addresses)),
                Selection::Pods(query) => (Some(query).filter(|_| !must_reach), None),
                Selection::Named(_) => (None, None),
            };
            let pods = self.pods(selection, &selections.excluded);
            if let Selection::Pods(query) = selection
                && self.pods(selection, &[]).is_empty()
            {
                return Err(AssertionError::NoPods(crate::text::pods(query)));
            }
            deciding.extend(addresses.map(Candidate::Outside));
            for pod in pods {
                let is_covered = query.is_some() && pod.is_on_pod_network() && !pod.is_unreadable;
                if is_covered { &mut covered } else { &mut deciding }.push(Candidate::Known(pod));
            }
            deciding.extend(query.map(Candidate::Unknown));
        }
        Ok((deciding, covered))
    }

    /// Of pods that are alike, two are kept, so that a lone pod still has another to connect to.
    fn pods(&self, selection: &Selection, excluded: &[Selection]) -> Vec<&'a Pod> {
        let has = |selection: &Selection, pod: &Pod| match selection {
            Selection::Anyone => true,
            Selection::Internet => false,
            Selection::Addresses(addresses) => {
                pod.addresses.iter().any(|address| addresses.contains(*address))
            }
            Selection::Pods(query) => self.side.view.cluster.is_selected(query, pod),
            Selection::Named(uids) => uids.contains(&pod.uid),
        };
        let is_excluded = |selection: &Selection, pod: &Pod| match selection {
            // A pod with another address still counts with that one.
            Selection::Addresses(addresses) => {
                has(selection, pod) && pod.addresses.iter().all(|address| addresses.contains(*address))
            }
            _ => has(selection, pod),
        };
        let mut counts = BTreeMap::<_, usize>::new();
        let mut pods = Vec::new();
        for member in self.side.workloads.values().flat_map(|members| &members.pods) {
            if has(selection, member.pod)
                && !excluded.iter().any(|excluded| is_excluded(excluded, member.pod))
            {
                let count = counts.entry(member.traits).or_default();
                *count += 1;
                pods.extend((*count <= 2).then_some(member.pod));
            }
        }
        pods
    }
}

struct Check<'s, 'a> {
    checker: &'s Checker<'a>,
    assertion: &'s Assertion,
    rules: &'s Rules<'s, 'a>,
    namespaces: &'s Namespaces,
    solver: Solver,
    /// Whether the assertion has covered any connection so far.
    has_connections: bool,
}

impl<'s, 'a> Check<'s, 'a> {
    fn failure(&mut self, from: Candidate<'s>, to: Candidate<'s>) -> Result<Option<Failure<'a>>, TooComplex> {
        match (from, to) {
            (Candidate::Outside(_), Candidate::Outside(_)) => return Ok(None),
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
                    let causes = scenario.causes(end, &model);
                    if !must_reach && causes.is_empty() && scenario.ends[end].namespace().is_some() {
                        failure.not_isolated.push(end);
                    }
                    failure.causes.extend(
                        causes
                            .into_iter()
                            .filter(|cause| cause.rule.is_none() == must_reach),
                    );
                }
                return Ok(Some(failure));
            }
        }
        Ok(None)
    }

    fn ends(&self, candidate: Candidate<'s>) -> Vec<End<'s>> {
        match candidate {
            Candidate::Known(pod) if pod.addresses.is_empty() && !self.assertion.must_reach => {
                vec![End::Planned(pod)]
            }
            Candidate::Known(pod) => vec![End::Known(pod)],
            Candidate::Unknown(query) => self.namespaces.ends(query, self.rules.side),
            Candidate::Outside(_) => vec![End::Outside],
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
        let is_outside = matches!(candidate, Candidate::Outside(_));
        let has_pod_address = || scenario.has_address(&checker.pod_addresses, end);
        let is_candidate = match (candidate, scenario.ends[end]) {
            (Candidate::Known(_), End::Known(_)) => Formula::TRUE,
            (Candidate::Known(_), _) => has_pod_address(),
            (Candidate::Unknown(query), _) => scenario.has_labels(query, end).and(has_pod_address),
            (Candidate::Outside(addresses), _) => scenario.has_address(addresses, end),
        };
        is_candidate.minus(Formula::any(selections.excluded.iter().map(
            |excluded| match excluded {
                Selection::Anyone => Formula::TRUE,
                Selection::Internet if is_outside => scenario.has_address(&checker.internet, end),
                Selection::Addresses(addresses) => scenario.has_address(addresses, end),
                Selection::Pods(query) => scenario.has_labels(query, end),
                Selection::Internet | Selection::Named(_) => Formula::FALSE,
            },
        )))
    }
}
