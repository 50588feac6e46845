//! Groups outside addresses by the ports that are open for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::LazyLock;

use fairlead_model::address::{AddressSet, Family};

use crate::PortTable;
use crate::tiers::Traffic;

pub(crate) static EVERY_ADDRESS: LazyLock<AddressSet> = LazyLock::new(AddressSet::all);

/// No address is in two groups.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outside(BTreeMap<PortTable, AddressSet>);

impl Outside {
    /// Returns the union of entries that may overlap.
    pub fn of(entries: impl IntoIterator<Item = (PortTable, AddressSet)>) -> Self {
        // Entries that agree in one half are merged first, which leaves few that overlap.
        let mut by_addresses = BTreeMap::<_, PortTable>::new();
        for (ports, addresses) in entries {
            by_addresses.entry(addresses).or_default().add(&ports);
        }
        let mut merged = Self::default();
        for (addresses, ports) in by_addresses {
            merged.insert(ports, &addresses);
        }
        let (ports, addresses): (Vec<_>, Vec<_>) = merged.groups().unzip();
        let mut union = Self::default();
        for (entries, part) in partition(&addresses) {
            let mut open = PortTable::default();
            for entry in entries {
                open.add(ports[entry]);
            }
            union.insert(open, &part);
        }
        union
    }

    pub fn single(ports: PortTable, addresses: &AddressSet) -> Self {
        let mut single = Self::default();
        single.insert(ports, addresses);
        single
    }

    pub fn groups(&self) -> impl Iterator<Item = (&PortTable, &AddressSet)> {
        self.0.iter()
    }

    fn without(&self, other: &Self) -> Vec<(PortTable, AddressSet)> {
        let (ports, addresses): (Vec<_>, Vec<_>) = self.groups().chain(other.groups()).unzip();
        let rest = |(entries, part): (Vec<usize>, _)| match entries[..] {
            [ours] if ours < self.0.len() => Some((ports[ours].clone(), part)),
            [ours, theirs] => Some((ports[ours].difference(ports[theirs]), part)),
            _ => None,
        };
        partition(&addresses).into_iter().filter_map(rest).collect()
    }

    fn insert(&mut self, ports: PortTable, addresses: &AddressSet) {
        if !ports.is_empty() && !addresses.is_empty() {
            self.0.entry(ports).or_default().insert_all(addresses);
        }
    }
}

impl Traffic for Outside {
    fn everything() -> Self {
        Self::single(PortTable::all(), &AddressSet::all())
    }

    fn union(parts: impl Iterator<Item = Self>) -> Self {
        Self::of(parts.flat_map(|part| part.0))
    }

    fn is_nothing(&self) -> bool {
        self.0.is_empty()
    }

    fn minus(self, other: Self) -> Self {
        Self::of(self.without(&other))
    }
}

/// Returns the address after this one, if its family has any.
pub(crate) fn successor(address: IpAddr) -> Option<IpAddr> {
    let next = address_of(number_of(address).checked_add(1)?, Family::of(address));
    (next > address).then_some(next)
}

/// Splits the addresses of `sets` by the positions of the sets that hold them, in one sweep over each family.
pub(crate) fn partition(sets: &[&AddressSet]) -> BTreeMap<Vec<usize>, AddressSet> {
    let mut parts = BTreeMap::<_, AddressSet>::new();
    for family in Family::ALL {
        // At each edge, these sets begin or end.
        let mut edges = BTreeMap::<u128, Vec<usize>>::new();
        for (position, set) in sets.iter().enumerate() {
            for range in set.ranges().filter(|range| Family::of(*range.start()) == family) {
                let after = number_of(*range.end()).checked_add(1);
                for edge in [number_of(*range.start())].into_iter().chain(after) {
                    edges.entry(edge).or_default().push(position);
                }
            }
        }
        let mut inside = BTreeSet::new();
        let mut edges = edges.into_iter().peekable();
        while let Some((first, positions)) = edges.next() {
            for position in positions {
                if !inside.remove(&position) {
                    inside.insert(position);
                }
            }
            if !inside.is_empty() {
                let last = edges.peek().map_or(u128::MAX, |(next, _)| next - 1);
                let part = parts.entry(inside.iter().copied().collect()).or_default();
                part.insert_range(address_of(first, family)..=address_of(last, family));
            }
        }
    }
    parts
}

fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address_of(number: u128, family: Family) -> IpAddr {
    match family {
        Family::V4 => IpAddr::V4((number as u32).into()),
        Family::V6 => IpAddr::V6(number.into()),
    }
}
