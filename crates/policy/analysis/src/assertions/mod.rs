//! Checks statements that one thing must, or must never, reach another.
//!
//! "Reaches" is about the pods in the input. "Never reaches" also covers every pod and namespace that could be added.

mod check;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::Uid;
use fairlead_model::address::{AddressSet, Family, parse_cidr};
use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};

use self::check::Check;
use crate::classes::Side;
use crate::symbolic::{Namespaces, Rules, Solver};
use crate::tiers::is_internal;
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
    /// Hosts at public addresses, when the source looks up such a name.
    Domains(DomainPattern),
    Pods(PodQuery),
    /// These pods of the input. As an exclusion, it leaves in any new pod with their labels.
    Named(BTreeSet<Uid>),
}

/// A counter-example.
pub struct Failure<'a> {
    pub example: Example,
    /// The rules that allow it or, for "reaches", what denies it.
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
    #[error("{0} is a domain name, which can only be a destination")]
    NameAsSource(DomainPattern),
    #[error("{0} is a name within the cluster; name the workload behind it")]
    InternalName(DomainPattern),
    #[error(transparent)]
    TooComplex(#[from] TooComplex),
}

/// What may stand at one end of a connection.
#[derive(Clone, Copy)]
enum Candidate<'s> {
    Known(&'s Pod),
    Unknown(&'s PodQuery),
    Outside(&'s AddressSet),
    Domains(&'s DomainPattern),
}

pub struct Checker<'a> {
    side: Side<'a>,
    /// The addresses that a pod can have, if the input gives it none.
    pod_addresses: AddressSet,
    /// The addresses that a node can have, if the input lacks it.
    private: AddressSet,
    internet: AddressSet,
    internet_v4: AddressSet,
    every_address: AddressSet,
    any_pod: PodQuery,
    lone_pods: BTreeSet<&'a Uid>,
    /// `domainNames` allow these nothing.
    windows_pods: BTreeSet<&'a Uid>,
    /// Whether a pod's address or node can get it denied by a cluster policy, or accepted as a node.
    depends_on_placement: bool,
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
        let on_windows = view.groups.values().filter(|group| group.on_windows);
        let mut rules = side
            .policies
            .iter()
            .flat_map(|policy| policy.rules(Direction::Egress));
        let depends_on_placement =
            rules.any(|rule| !rule.nodes.is_empty() || !rule.is_accept() && !rule.networks.is_empty());
        Self {
            windows_pods: on_windows
                .flat_map(|group| &group.pods)
                .map(|pod| &pod.uid)
                .collect(),
            depends_on_placement,
            private: set(&PRIVATE),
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
        for source in assertion.from.included.iter().chain(&assertion.from.excluded) {
            if let Selection::Domains(pattern) = source {
                return Err(AssertionError::NameAsSource(pattern.clone()));
            }
        }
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
                Selection::Domains(pattern) if is_internal(pattern) => {
                    return Err(AssertionError::InternalName(pattern.clone()));
                }
                Selection::Domains(pattern) => {
                    deciding.push(Candidate::Domains(pattern));
                    continue;
                }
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
            Selection::Internet | Selection::Domains(_) => false,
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
                let count = counts
                    .entry((member.traits, self.windows_pods.contains(&member.pod.uid)))
                    .or_default();
                *count += 1;
                pods.extend((*count <= 2).then_some(member.pod));
            }
        }
        pods
    }
}
