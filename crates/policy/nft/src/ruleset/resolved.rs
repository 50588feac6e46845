//! Resolves the order of a long tier's rules, so that a packet takes a few lookups however many there are.
//!
//! The rules fall into [`PortClass`]es: those for one port, those whose ranges cover it, and those for every
//! protocol. A packet asks these three in that order. Each class has a set of pods and a set of CIDRs for
//! each action. They hold only the addresses for which no earlier rule of a wider class decides, so the first
//! set that has the peer gives the verdict of the first matching rule.
//!
//! The classes and their sets follow from the rules alone, so a change of peers changes only members.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, PeerSetName, Peers, Rule, Tier};
use fairlead_model::ports::{Ports, Protocol};
use rangemap::RangeInclusiveMap;

use crate::peer_sets::resolved_set_name;

/// A pod can be in a set of every class. A tier that would take more elements than this stays a list, whose
/// rules share their sets.
pub(crate) const MAX_ELEMENTS: usize = 250_000;
/// Overlapping port ranges put a rule in many classes. Past this many such entries, the tier stays a list.
const MAX_CLASS_ENTRIES: usize = 1_000_000;

/// The members of a resolved tier's sets of pods, by the set's name. An empty set is left out.
pub(crate) type Members = BTreeMap<String, BTreeSet<IpAddr>>;

#[derive(Debug)]
pub(crate) struct ResolvedTier {
    /// A rule is known by its position here.
    rules: Vec<Arc<Rule>>,
    /// The first is for every protocol, and each comes after its wider class.
    pub(super) classes: Vec<PortClass>,
    /// These are disjoint and sorted. Each has its narrowest class.
    pub(super) ports: Vec<(Protocol, RangeInclusive<u16>, usize)>,
}

#[derive(Debug)]
pub(super) struct PortClass {
    pub wider: Option<usize>,
    /// It covers all that decides the content of the class's sets.
    pub digest: Digest,
    /// The class has a set of pods for each of these.
    pub pod_actions: BTreeSet<Action>,
    rules: Vec<usize>,
    /// This leaves out the addresses that an earlier rule of a wider class has among its CIDRs.
    cidrs: FirstRule,
    /// This is the first rule that has pods, for each action, here or in a wider class.
    first_with_pods: BTreeMap<Action, usize>,
}

impl ResolvedTier {
    /// Returns `None` past a limit. Rules for domain names are left out.
    pub fn of(tier: &Tier) -> Option<Self> {
        let rules = tier.rules.iter();
        let rules = rules.filter(|rule| !matches!(rule.peers, Peers::Domains(_)));
        let mut resolved = Self {
            rules: rules.cloned().collect(),
            classes: Vec::new(),
            ports: Vec::new(),
        };
        let text = |rule: &Arc<Rule>| format!("{:?} {:?}", rule.action, rule.peers);
        let mut classifier = Classifier {
            digests: resolved
                .rules
                .iter()
                .map(|rule| Digest::of(&text(rule)))
                .collect(),
            tier: &mut resolved,
            known: BTreeMap::new(),
            entries: 0,
            cidrs: 0,
        };
        let positions = 0..classifier.tier.rules.len();
        let for_every_protocol = positions.filter(|rule| classifier.tier.rules[*rule].ports == Ports::Any);
        classifier.class(None, for_every_protocol.collect())?;
        for protocol in Protocol::ALL {
            classifier.divide_ports(protocol)?;
        }
        Some(resolved)
    }

    /// Returns the name of each set of pods that the tier has in a family.
    pub fn set_names(&self, family: Family) -> impl Iterator<Item = String> {
        self.classes.iter().flat_map(move |class| {
            let actions = class.pod_actions.iter();
            actions.map(move |action| resolved_set_name(class.digest, family, *action))
        })
    }

    /// Sorts the pods into the tier's sets. A pod's place depends on no other pod, so `members_of` may give
    /// only some of them. Returns `None` past [`MAX_ELEMENTS`].
    pub fn members(&self, members_of: impl Fn(&PeerSetName) -> Vec<IpAddr>) -> Option<Members> {
        let wider_classes: BTreeSet<_> = self.classes.iter().filter_map(|class| class.wider).collect();
        let mut pods_of_wider = BTreeMap::<usize, BTreeMap<IpAddr, usize>>::new();
        let mut members = Members::new();
        let mut elements = 0;
        for (index, class) in self.classes.iter().enumerate() {
            let mut pods = BTreeMap::new();
            for &rule in &class.rules {
                for pod in self.rules[rule].peers.sets().flat_map(&members_of) {
                    pods.entry(pod).or_insert(rule);
                }
            }
            let wider = || {
                self.path(class.wider)
                    .map(|at| (&self.classes[at], &pods_of_wider[&at]))
            };
            // A wider class's rule for a pod can come before this class's rule for a CIDR that holds it.
            let mut candidates: BTreeSet<_> = pods.keys().copied().collect();
            for (_, their_pods) in wider().filter(|(_, pods)| !pods.is_empty()) {
                for (range, _) in class.cidrs.iter() {
                    candidates.extend(their_pods.range(range).map(|(pod, _)| *pod));
                }
            }
            let mut sets = BTreeMap::<_, BTreeSet<_>>::new();
            for pod in candidates {
                let by_wider =
                    wider().flat_map(|(class, pods)| [pods.get(&pod).copied(), class.cidrs.get(pod)]);
                let by_wider = by_wider.flatten().min();
                let by_cidr = class.cidrs.get(pod);
                let first = [pods.get(&pod).copied(), by_cidr, by_wider]
                    .into_iter()
                    .flatten()
                    .min();
                let action = |rule: Option<usize>| rule.map(|rule| self.rules[rule].action);
                // The lookups that follow may give the same verdict anyway.
                if let Some(wanted) =
                    action(first).filter(|first| Some(*first) != action(by_cidr.or(by_wider)))
                {
                    for action in class.sets_for(wanted) {
                        sets.entry((Family::of(pod), action)).or_default().insert(pod);
                        elements += 1;
                    }
                }
            }
            if elements > MAX_ELEMENTS {
                return None;
            }
            for ((family, action), pods) in sets {
                members.insert(resolved_set_name(class.digest, family, action), pods);
            }
            if wider_classes.contains(&index) {
                pods_of_wider.insert(index, pods);
            }
        }
        Some(members)
    }

    /// Returns the addresses that the class decides by CIDR. They are disjoint.
    pub(super) fn cidrs(&self, class: &PortClass) -> BTreeMap<Action, AddressSet> {
        let mut cidrs = BTreeMap::<_, AddressSet>::new();
        for (range, rule) in class.cidrs.iter() {
            let addresses = cidrs.entry(self.rules[rule].action).or_default();
            addresses.insert_range(range);
        }
        cidrs
    }

    /// Returns a class and those wider than it.
    fn path(&self, class: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(class, |class| self.classes[*class].wider)
    }
}

impl PortClass {
    /// Returns the actions in whose sets a pod must be to get this one. The Deny set has the others' members too,
    /// so one lookup rules a pod out, and members can change one at a time; see [`crate::peer_sets`].
    fn sets_for(&self, action: Action) -> impl Iterator<Item = Action> {
        let sets = self.pod_actions.iter().copied();
        sets.filter(move |set| [action, Action::Deny].contains(set))
    }
}

struct Classifier<'a> {
    tier: &'a mut ResolvedTier,
    /// Each rule has a digest of its action and peers.
    digests: Vec<Digest>,
    known: BTreeMap<(Option<usize>, Vec<usize>), usize>,
    entries: usize,
    cidrs: usize,
}

/// What changes at a port number.
#[derive(Default)]
struct Boundary {
    starting: Vec<usize>,
    ended: Vec<usize>,
    for_this_port: Vec<usize>,
}

impl Classifier<'_> {
    fn divide_ports(&mut self, protocol: Protocol) -> Option<()> {
        let mut boundaries = BTreeMap::<u32, Boundary>::new();
        for (position, rule) in self.tier.rules.iter().enumerate() {
            let Ports::Only(protocols) = &rule.ports else {
                continue;
            };
            let Some(ports) = protocols.get(protocol) else {
                continue;
            };
            for range in ports.ranges() {
                // A listed rule for every port tests only the protocol, so it matches port 0 too.
                let first = if ports.is_all() { 0 } else { *range.start() };
                let start = boundaries.entry(first.into()).or_default();
                if range.len() == 1 {
                    start.for_this_port.push(position);
                } else {
                    start.starting.push(position);
                }
                let end = boundaries.entry(u32::from(*range.end()) + 1).or_default();
                end.ended.push(position);
            }
        }
        let mut covering = BTreeSet::new();
        for ((first, boundary), next) in boundaries.iter().zip(boundaries.keys().skip(1)) {
            for rule in &boundary.ended {
                covering.remove(rule);
            }
            covering.extend(&boundary.starting);
            let mut class = 0;
            for rules in [covering.iter().copied().collect(), boundary.for_this_port.clone()] {
                if !rules.is_empty() {
                    class = self.class(Some(class), rules)?;
                }
            }
            if class != 0 {
                let ports = u16::try_from(*first).ok()?..=u16::try_from(next - 1).ok()?;
                self.tier.ports.push((protocol, ports, class));
            }
        }
        Some(())
    }

    /// Returns the class with these rules, which is added if it is new. Returns `None` past a limit.
    fn class(&mut self, wider: Option<usize>, rules: Vec<usize>) -> Option<usize> {
        self.entries += rules.len();
        let key = (wider, rules);
        if !self.known.contains_key(&key) {
            let class = self.new_class(wider, key.1.clone());
            self.cidrs += class.cidrs.iter().count();
            self.tier.classes.push(class);
        }
        let class = *self.known.entry(key).or_insert(self.tier.classes.len() - 1);
        (self.entries <= MAX_CLASS_ENTRIES && self.cidrs <= MAX_ELEMENTS).then_some(class)
    }

    fn new_class(&self, wider: Option<usize>, rules: Vec<usize>) -> PortClass {
        let tier = &*self.tier;
        let wider_class = wider.map(|wider| &tier.classes[wider]);
        let mut first_with_pods =
            wider_class.map_or_else(BTreeMap::new, |class| class.first_with_pods.clone());
        let mut cidrs = FirstRule::default();
        let mut actions = BTreeSet::new();
        for &position in rules.iter().rev() {
            let rule = &tier.rules[position];
            match &rule.peers {
                Peers::Any => cidrs.insert(&AddressSet::all(), position),
                Peers::Only { cidrs: own, .. } => cidrs.insert(own, position),
                Peers::Domains(_) => {}
            }
            if rule.peers.sets().next().is_some() {
                actions.insert(rule.action);
                let first = first_with_pods.entry(rule.action).or_insert(position);
                *first = position.min(*first);
            }
        }
        for class in tier.path(wider) {
            cidrs.remove_earlier(&tier.classes[class].cidrs);
        }
        if let Some(last) = cidrs.iter().map(|(_, rule)| rule).max() {
            let earlier = first_with_pods.iter().filter(|(_, rule)| **rule < last);
            actions.extend(earlier.map(|(action, _)| *action));
        }
        if actions.contains(&Action::Pass) {
            actions.insert(Action::Deny);
        }
        let mut text = wider_class.map_or_else(String::new, |class| class.digest.to_string());
        text.extend(
            rules
                .iter()
                .map(|rule| format!(" {rule}:{}", self.digests[*rule])),
        );
        PortClass {
            wider,
            digest: Digest::of(&text),
            pod_actions: actions,
            rules,
            cidrs,
            first_with_pods,
        }
    }
}

/// Maps IP addresses to the first rule that has them. There is one map for each family.
#[derive(Debug, Default)]
struct FirstRule([RangeInclusiveMap<u128, usize>; 2]);

impl FirstRule {
    /// This replaces what is there, so the last rule must go in first.
    fn insert(&mut self, addresses: &AddressSet, rule: usize) {
        for range in addresses.ranges() {
            let (family, first) = Self::key(*range.start());
            self.0[family].insert(first..=Self::key(*range.end()).1, rule);
        }
    }

    fn remove_earlier(&mut self, other: &Self) {
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            for (range, rule) in ours.clone() {
                for (earlier, _) in theirs.overlapping(&range).filter(|(_, other)| **other < rule) {
                    ours.remove(*range.start().max(earlier.start())..=*range.end().min(earlier.end()));
                }
            }
        }
    }

    fn get(&self, address: IpAddr) -> Option<usize> {
        let (family, key) = Self::key(address);
        self.0[family].get(&key).copied()
    }

    fn iter(&self) -> impl Iterator<Item = (RangeInclusive<IpAddr>, usize)> {
        let addresses: [fn(u128) -> IpAddr; 2] = [
            |key| Ipv4Addr::from_bits(key as u32).into(),
            |key| Ipv6Addr::from_bits(key).into(),
        ];
        self.0.iter().zip(addresses).flat_map(|(map, address)| {
            let ranges = map.iter();
            ranges.map(move |(keys, rule)| (address(*keys.start())..=address(*keys.end()), *rule))
        })
    }

    fn key(address: IpAddr) -> (usize, u128) {
        match address {
            IpAddr::V4(address) => (0, address.to_bits().into()),
            IpAddr::V6(address) => (1, address.to_bits()),
        }
    }
}
