//! Resolves tiers of ordered rules into a verdict for every address and port.
//!
//! One sweep over the addresses finds the rules that have each. Addresses with the same rules are evaluated once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fairlead_dataplane::ServiceSet;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::Action;
use rangemap::RangeInclusiveMap;

/// A rule whose peers are all addresses.
pub(super) struct Entry {
    pub action: Action,
    pub services: ServiceSet,
    pub peers: AddressSet,
}

/// What has been decided for one IP address. The sets are disjoint, and the rest has no opinion.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Verdicts {
    pub allowed: ServiceSet,
    pub denied: ServiceSet,
}

/// All IP addresses, grouped by their verdicts. No group is empty.
#[derive(Default)]
pub(super) struct Partition(pub BTreeMap<Verdicts, AddressSet>);

/// A rule's tier, and its position there.
type Position = (usize, usize);

impl Partition {
    pub fn of(tiers: &[Vec<Entry>]) -> Self {
        // A rule starts or stops to match at each of these addresses.
        let mut boundaries = BTreeMap::<IpAddr, Vec<Position>>::new();
        for range in AddressSet::all().ranges() {
            boundaries.entry(*range.start()).or_default();
        }
        for (tier, entries) in tiers.iter().enumerate() {
            for (rule, entry) in entries.iter().enumerate() {
                for range in entry.peers.ranges() {
                    for address in [Some(*range.start()), next(*range.end())].into_iter().flatten() {
                        boundaries.entry(address).or_default().push((tier, rule));
                    }
                }
            }
        }
        let mut by_rules = BTreeMap::<Vec<Position>, AddressSet>::new();
        let mut matching = BTreeSet::new();
        let mut boundaries = boundaries.into_iter().peekable();
        while let Some((first, toggled)) = boundaries.next() {
            for position in toggled {
                if !matching.remove(&position) {
                    matching.insert(position);
                }
            }
            let last = boundaries.peek().map_or(LAST, |(next, _)| previous(*next));
            let addresses = by_rules.entry(reachable(&matching, tiers)).or_default();
            addresses.insert_range(first..=last);
        }
        let mut partition = Self::default();
        for (rules, addresses) in by_rules {
            partition.insert(evaluate(&rules, tiers), &addresses);
        }
        partition
    }

    pub fn denying_the_rest(self) -> Self {
        let mut partition = Self::default();
        for (Verdicts { allowed, .. }, addresses) in self.0 {
            let denied = ServiceSet::all().difference(&allowed);
            partition.insert(Verdicts { allowed, denied }, &addresses);
        }
        partition
    }

    /// Returns the addresses that are denied anything, by what that is.
    pub fn denials(&self) -> BTreeMap<ServiceSet, AddressSet> {
        let mut denials = BTreeMap::<_, AddressSet>::new();
        for (verdicts, addresses) in self.0.iter().filter(|(verdicts, _)| !verdicts.denied.is_empty()) {
            denials
                .entry(verdicts.denied.clone())
                .or_default()
                .insert_all(addresses);
        }
        denials
    }

    pub fn addresses_where(&self, is_chosen: impl Fn(&Verdicts) -> bool) -> AddressSet {
        let mut chosen = AddressSet::default();
        for (_, addresses) in self.0.iter().filter(|(verdicts, _)| is_chosen(verdicts)) {
            chosen.insert_all(addresses);
        }
        chosen
    }

    fn insert(&mut self, verdicts: Verdicts, addresses: &AddressSet) {
        self.0.entry(verdicts).or_default().insert_all(addresses);
    }
}

/// Leaves out the rules that follow one for all traffic in their tier.
fn reachable(matching: &BTreeSet<Position>, tiers: &[Vec<Entry>]) -> Vec<Position> {
    let everything = ServiceSet::all();
    let mut rules = Vec::new();
    for (tier, entries) in tiers.iter().enumerate() {
        for position in matching.range((tier, 0)..(tier + 1, 0)) {
            rules.push(*position);
            if entries[position.1].services == everything {
                break;
            }
        }
    }
    rules
}

/// Each rule overwrites the later ones of its tier, and then each tier the later tiers, except where it passes.
fn evaluate(rules: &[Position], tiers: &[Vec<Entry>]) -> Verdicts {
    let mut decided = Actions::default();
    for rules in rules.chunk_by(|one, other| one.0 == other.0).rev() {
        let mut of_tier = Actions::default();
        for (tier, rule) in rules.iter().rev() {
            of_tier.overwrite(&tiers[*tier][*rule]);
        }
        for (decided, ports) in decided.ports.iter_mut().zip(of_tier.ports) {
            decided.extend(ports.into_iter().filter(|(_, action)| *action != Action::Pass));
        }
        let other_protocols = of_tier.other_protocols.filter(|action| *action != Action::Pass);
        decided.other_protocols = other_protocols.or(decided.other_protocols);
    }
    Verdicts {
        allowed: decided.services(Action::Accept),
        denied: decided.services(Action::Deny),
    }
}

#[derive(Default)]
struct Actions {
    /// These are in the order of [`ServiceSet::ports`].
    ports: [RangeInclusiveMap<u16, Action>; 3],
    other_protocols: Option<Action>,
}

impl Actions {
    fn overwrite(&mut self, entry: &Entry) {
        for (actions, ports) in self.ports.iter_mut().zip(&entry.services.ports) {
            actions.extend(ports.ranges().map(|range| (range, entry.action)));
        }
        if entry.services.other_protocols {
            self.other_protocols = Some(entry.action);
        }
    }

    fn services(&self, wanted: Action) -> ServiceSet {
        let ports = self.ports.each_ref().map(|actions| {
            let ranges = actions.iter().filter(|(_, action)| **action == wanted);
            ranges.map(|(range, _)| range.clone()).collect()
        });
        ServiceSet {
            ports,
            other_protocols: self.other_protocols == Some(wanted),
        }
    }
}

const LAST_V4: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);
const FIRST_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
const LAST: IpAddr = IpAddr::V6(Ipv6Addr::from_bits(u128::MAX));

/// In this order, IPv6 follows IPv4.
fn next(address: IpAddr) -> Option<IpAddr> {
    match address {
        LAST => None,
        LAST_V4 => Some(FIRST_V6),
        IpAddr::V4(address) => Some(Ipv4Addr::from_bits(address.to_bits() + 1).into()),
        IpAddr::V6(address) => Some(Ipv6Addr::from_bits(address.to_bits() + 1).into()),
    }
}

fn previous(address: IpAddr) -> IpAddr {
    match address {
        FIRST_V6 => LAST_V4,
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().saturating_sub(1)).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() - 1).into(),
    }
}
