//! Which addresses exist, and which of them Azure's host has programmed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::Family;
use fairlead_model::pool_config::{Block, Container, Kind, PoolConfig};

/// What is known of one container's versions. It is saved, so that a restart needs no wireserver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Programming {
    pub host_version: Option<i64>,
    /// For each block, by its name or else its first address: the version in which it was first seen.
    pub appeared: BTreeMap<String, i64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Stock {
    pub supply: Option<PoolConfig>,
    /// By container ID in lower case, as the wireserver gives it.
    pub programming: BTreeMap<String, Programming>,
    is_gated: bool,
    /// By first address.
    shelves: BTreeMap<IpAddr, Shelf>,
}

#[derive(Clone, Debug)]
pub(crate) struct Shelf {
    pub block: Block,
    pub container: Arc<Container>,
    pub is_programmed: bool,
}

impl Stock {
    pub fn new(programming: BTreeMap<String, Programming>, is_gated: bool) -> Self {
        Self {
            supply: None,
            programming,
            is_gated,
            shelves: BTreeMap::new(),
        }
    }

    pub fn set_pool_config(&mut self, supply: PoolConfig) {
        let mut earlier = std::mem::take(&mut self.programming);
        for container in supply
            .containers
            .iter()
            .filter(|container| container.kind != Kind::PodCidr)
        {
            let id = container.id.to_lowercase();
            let Programming {
                host_version,
                appeared,
            } = earlier.remove(&id).unwrap_or_default();
            let dated = |key: String| {
                let version = appeared.get(&key).copied().unwrap_or(container.version);
                (key, version)
            };
            let appeared = container.blocks.iter().map(key).map(dated).collect();
            self.programming.insert(
                id,
                Programming {
                    host_version,
                    appeared,
                },
            );
        }
        self.supply = Some(supply);
        self.shelve();
    }

    /// A version never goes down: what was programmed is in use.
    pub fn set_host_versions(&mut self, versions: &BTreeMap<String, i64>) {
        for (id, programming) in &mut self.programming {
            programming.host_version = programming.host_version.max(versions.get(id).copied());
        }
        self.shelve();
    }

    fn shelve(&mut self) {
        let shelf = |container: &Arc<Container>, block: &Block| {
            let gate = self
                .programming
                .get(&container.id.to_lowercase())
                .filter(|_| self.is_gated);
            let is_programmed =
                gate.is_none_or(|gate| gate.host_version >= gate.appeared.get(&key(block)).copied());
            (
                *block.addresses.start(),
                Shelf {
                    block: block.clone(),
                    container: container.clone(),
                    is_programmed,
                },
            )
        };
        let shelves = self
            .containers()
            .flat_map(|container| container.blocks.iter().map(move |block| shelf(container, block)));
        self.shelves = shelves.collect();
    }

    pub fn containers(&self) -> impl Iterator<Item = &Arc<Container>> {
        self.supply.iter().flat_map(|supply| &supply.containers)
    }

    /// A container with no addresses yet counts, or a pod would start with one family of two.
    pub fn families(&self) -> Vec<Family> {
        let primaries = self
            .containers()
            .map(|container| container.primary.address.addr());
        let mut families: Vec<_> = primaries
            .chain(self.shelves.keys().copied())
            .map(Family::of)
            .collect();
        families.sort();
        families.dedup();
        families
    }

    pub fn shelves(&self) -> impl Iterator<Item = &Shelf> {
        self.shelves.values()
    }

    pub fn shelf_of(&self, address: IpAddr) -> Option<&Shelf> {
        let (_, shelf) = self.shelves.range(..=address).next_back()?;
        shelf.block.addresses.contains(&address).then_some(shelf)
    }
}

impl Shelf {
    pub fn family(&self) -> Family {
        Family::of(*self.block.addresses.start())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        let last = *self.block.addresses.end();
        let next = move |address: &IpAddr| match *address {
            address if address >= last => None,
            IpAddr::V4(address) => Some(IpAddr::V4((address.to_bits() + 1).into())),
            IpAddr::V6(address) => Some(IpAddr::V6((address.to_bits() + 1).into())),
        };
        std::iter::successors(Some(*self.block.addresses.start()), next)
    }

    /// At most `u32::MAX`, which is as good as endless and can be added up.
    pub fn size(&self) -> u64 {
        let number = |address: &IpAddr| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits(),
        };
        let span = number(self.block.addresses.end()) - number(self.block.addresses.start());
        u64::from(u32::try_from(span).unwrap_or(u32::MAX).saturating_add(1))
    }
}

fn key(block: &Block) -> String {
    block
        .name
        .clone()
        .unwrap_or_else(|| block.addresses.start().to_string())
}
