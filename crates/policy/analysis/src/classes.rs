//! Sorts a cluster's pods into classes that its policies cannot tell apart, and finds the classes that may connect.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use fairlead_model::address::Family;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{Labels, NAMESPACE_NAME_LABEL};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, PodQuery};
use fairlead_model::ports::PortName;
use fairlead_policy_engine::QueryIndex;

use crate::ClusterView;
use crate::tiers::{self, Policy, Rule};

/// One state of a cluster. The two sides of a diff number their traits and peer selectors alike.
pub(crate) struct Side<'a> {
    pub view: &'a ClusterView<'a>,
    pub policies: Vec<Policy<'a>>,
    pub classes: Vec<Class<'a>>,
    pub workloads: BTreeMap<&'a WorkloadName, Members<'a>>,
    /// The peer selectors, sorted.
    queries: Rc<[&'a PodQuery]>,
    /// For each peer selector, the classes that it matches.
    matched: Vec<Vec<usize>>,
}

/// A class may span namespaces.
pub(crate) struct Class<'a> {
    /// Any member stands for all.
    pub pod: &'a Pod,
    /// The positions of the policies that select it, in order.
    pub policies: Vec<usize>,
    /// The positions of the peer selectors that match it.
    pub queries: Vec<usize>,
    pub network: Network<'a>,
}

pub(crate) struct Members<'a> {
    /// Sorted by name.
    pub pods: Vec<Member<'a>>,
    /// One pod for each value of `traits`.
    pub distinct: Vec<Member<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub pod: &'a Pod,
    pub class: usize,
    /// Pods with the same number are alike whatever labels their namespace has.
    pub traits: usize,
}

/// What rules read of a pod besides its labels.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Network<'a> {
    is_on_pod_network: bool,
    is_on_host_network: bool,
    /// For each IP family, how many edges of IP blocks lie below its address.
    addresses: [Option<usize>; 2],
    named_ports: Vec<&'a (PortName, u16)>,
}

#[derive(PartialEq, Eq, Hash)]
struct Traits<'a> {
    namespace: &'a str,
    labels: Vec<(&'a str, &'a str)>,
    is_unreadable: bool,
    network: Network<'a>,
}

/// All that the policies of either side can ask about a pod.
struct Criteria<'a> {
    queries: Rc<[&'a PodQuery]>,
    query_index: QueryIndex<usize>,
    label_keys: BTreeSet<String>,
    port_names: BTreeSet<PortName>,
    /// The first and, with `true`, the last address of each range, sorted.
    edges: Vec<(IpAddr, bool)>,
    traits: HashMap<Traits<'a>, usize>,
}

impl<'a> Criteria<'a> {
    fn of(sides: &[Vec<Policy<'a>>]) -> Self {
        let mut queries = BTreeSet::new();
        let mut port_names = BTreeSet::new();
        let mut edges = BTreeSet::new();
        for policy in sides.iter().flatten() {
            for rule in Direction::BOTH
                .into_iter()
                .flat_map(|direction| policy.rules(direction))
            {
                queries.extend(rule.queries());
                port_names.extend(rule.named_ports.iter().cloned());
                for range in rule.addresses.ranges().chain(rule.networks.ranges()) {
                    edges.extend([(*range.start(), false), (*range.end(), true)]);
                }
            }
        }
        let subjects = sides.iter().flatten().map(|policy| &policy.subject);
        let selectors = subjects.chain(queries.iter().copied()).map(|query| &query.pods);
        let requirements = selectors.flat_map(|selector| selector.requirements());
        Self {
            label_keys: requirements.map(|required| required.key.clone()).collect(),
            query_index: index(queries.iter().copied()),
            queries: queries.into_iter().collect(),
            port_names,
            edges: edges.into_iter().collect(),
            traits: HashMap::new(),
        }
    }

    fn network(&self, pod: &'a Pod) -> Network<'a> {
        let position = |family| {
            let address = address_in(pod, family)?;
            Some(self.edges.partition_point(|edge| *edge <= (address, false)))
        };
        let named_ports = pod.named_ports.iter();
        Network {
            is_on_pod_network: pod.is_on_pod_network(),
            is_on_host_network: pod.host_network,
            addresses: Family::ALL.map(position),
            named_ports: named_ports
                .filter(|(name, _)| self.port_names.contains(name))
                .collect(),
        }
    }

    fn traits(&mut self, pod: &'a Pod) -> usize {
        let traits = Traits {
            namespace: &pod.name.namespace,
            labels: pod
                .labels
                .iter()
                .filter(|(key, _)| self.label_keys.contains(*key))
                .collect(),
            is_unreadable: pod.is_unreadable,
            network: self.network(pod),
        };
        let next = self.traits.len();
        *self.traits.entry(traits).or_insert(next)
    }
}

fn index<'q>(queries: impl Iterator<Item = &'q PodQuery>) -> QueryIndex<usize> {
    QueryIndex::new(&Vec::from_iter(queries.cloned().zip(0..)))
}

pub(crate) fn address_in(pod: &Pod, family: Family) -> Option<IpAddr> {
    pod.addresses.iter().copied().find(|ip| Family::of(*ip) == family)
}

impl<'a> Side<'a> {
    pub fn all<const N: usize>(views: [&'a ClusterView<'a>; N]) -> [Self; N] {
        let mut policies = views.map(tiers::policies);
        let mut criteria = Criteria::of(&policies);
        std::array::from_fn(|side| Self::new(views[side], std::mem::take(&mut policies[side]), &mut criteria))
    }

    fn new(view: &'a ClusterView<'a>, policies: Vec<Policy<'a>>, criteria: &mut Criteria<'a>) -> Self {
        let subjects = index(policies.iter().map(|policy| &policy.subject));
        let mut side = Self {
            view,
            policies,
            classes: Vec::new(),
            workloads: BTreeMap::new(),
            queries: criteria.queries.clone(),
            matched: vec![Vec::new(); criteria.queries.len()],
        };
        let mut by_traits = HashMap::new();
        let mut by_verdicts = HashMap::new();
        let mut workloads = Vec::new();
        for (name, group) in &view.groups {
            let mut pods = Vec::new();
            for &pod in &group.pods {
                let traits = criteria.traits(pod);
                let class = *by_traits.entry(traits).or_insert_with(|| {
                    let (policies, queries) = side.selectors_of(pod, &subjects, &criteria.query_index);
                    let key = (policies, queries, criteria.network(pod));
                    *by_verdicts
                        .entry(key)
                        .or_insert_with_key(|key| side.add_class(pod, key.clone()))
                });
                pods.push(Member { pod, class, traits });
            }
            pods.sort_by_key(|member| &member.pod.name);
            let mut distinct = pods.clone();
            distinct.sort_by_key(|member| member.traits);
            distinct.dedup_by_key(|member| member.traits);
            workloads.push((name, Members { pods, distinct }));
        }
        side.workloads = workloads.into_iter().collect();
        side
    }

    /// Returns the policies that select the pod, and the peer selectors that match it.
    fn selectors_of(
        &self,
        pod: &Pod,
        subjects: &QueryIndex<usize>,
        peers: &QueryIndex<usize>,
    ) -> (Vec<usize>, Vec<usize>) {
        if !pod.is_on_pod_network() {
            return Default::default();
        }
        let namespace = self.namespace_labels(&pod.name.namespace);
        let matches =
            |query: &PodQuery| query.namespaces.matches(&namespace) && query.pods.matches(&pod.labels);
        let candidates = |index: &QueryIndex<usize>| {
            let mut found: Vec<_> = index
                .candidates(&namespace, &pod.labels)
                .flatten()
                .copied()
                .collect();
            found.sort_unstable();
            found
        };
        let mut queries = candidates(peers);
        queries.retain(|query| matches(self.queries[*query]));
        let subject = |policy: &usize| &self.policies[*policy].subject;
        let policies = if pod.is_unreadable {
            let all = 0..self.policies.len();
            all.filter(|policy| subject(policy).namespaces.matches(&namespace))
                .collect()
        } else {
            candidates(subjects)
                .into_iter()
                .filter(|policy| matches(subject(policy)))
                .collect()
        };
        (policies, queries)
    }

    fn add_class(
        &mut self,
        pod: &'a Pod,
        (policies, queries, network): (Vec<usize>, Vec<usize>, Network<'a>),
    ) -> usize {
        let class = self.classes.len();
        for query in &queries {
            self.matched[*query].push(class);
        }
        self.classes.push(Class {
            pod,
            policies,
            queries,
            network,
        });
        class
    }

    /// A namespace that the input lacks has only the label of its name.
    pub fn namespace_labels(&self, name: &str) -> Labels {
        let known = self.view.cluster.namespace_labels(name).cloned();
        known.unwrap_or_else(|| Labels::from_iter([(NAMESPACE_NAME_LABEL, name)]))
    }

    pub fn policies_of(&self, class: usize) -> Vec<&Policy<'a>> {
        let positions = self.classes[class].policies.iter();
        positions.map(|policy| &self.policies[*policy]).collect()
    }

    /// Returns the classes that a rule's peer selector matches, in order.
    pub fn matched_by(&self, query: &PodQuery) -> &[usize] {
        let position = self.queries.binary_search(&query);
        position.map_or(&[], |position| &self.matched[position])
    }

    pub fn query_count(&self) -> usize {
        self.queries.len()
    }

    /// Returns the positions of a rule's peer selectors.
    pub fn positions(&self, rule: &Rule<'a>) -> impl Iterator<Item = usize> {
        rule.queries()
            .flat_map(|query| self.queries.binary_search(&query))
    }

    /// Returns the positions of the peer selectors in the rules of a class.
    pub fn queries_of(&self, class: usize, direction: Direction) -> impl Iterator<Item = usize> {
        let policies = self.classes[class].policies.iter();
        let rules = policies.flat_map(move |policy| self.policies[*policy].rules(direction));
        rules.flat_map(|rule| self.positions(rule))
    }

    /// Returns what a pod of the other side is compared with: itself if this side has it, and else its workload.
    pub fn counterparts(&self, workload: &WorkloadName, pod: &Pod) -> &[Member<'a>] {
        let Some(members) = self.workloads.get(workload) else {
            return &[];
        };
        match members
            .pods
            .binary_search_by_key(&&pod.name, |member| &member.pod.name)
        {
            Ok(position) => &members.pods[position..=position],
            Err(_) => &members.distinct,
        }
    }

    /// Whether a class has the same rules as one of the other side, and the same rules match it.
    pub fn is_unchanged(&self, class: usize, other: &Self, other_class: usize) -> bool {
        let ours = &self.classes[class];
        let theirs = &other.classes[other_class];
        let mut policies = ours.policies.iter().zip(&theirs.policies);
        ours.queries == theirs.queries
            && ours.network == theirs.network
            && ours.policies.len() == theirs.policies.len()
            && policies.all(|(ours, theirs)| self.policies[*ours].acts_as(&other.policies[*theirs]))
    }
}
