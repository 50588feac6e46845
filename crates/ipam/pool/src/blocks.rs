//! The pool's address blocks, and which of them Azure's host has programmed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::Family;
use fairlead_model::pool_config::{Block, Container, Kind, PoolConfig};

/// The versions of one network container (NC). They are saved, so that a restart needs no wireserver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NcVersions {
    pub host_version: Option<i64>,
    /// The version in which each block first appeared. The key is its name, or else its first address.
    pub block_versions: BTreeMap<String, i64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub config: Option<PoolConfig>,
    /// The key is the container ID in lower case, as the wireserver gives it.
    pub nc_versions: BTreeMap<String, NcVersions>,
    waits_for_programming: bool,
    /// The key is the block's first address.
    entries: BTreeMap<IpAddr, PoolBlock>,
}

#[derive(Clone, Debug)]
pub(crate) struct PoolBlock {
    pub block: Block,
    pub container: Arc<Container>,
    pub is_programmed: bool,
}

impl Blocks {
    pub fn new(nc_versions: BTreeMap<String, NcVersions>, waits_for_programming: bool) -> Self {
        Self {
            config: None,
            nc_versions,
            waits_for_programming,
            entries: BTreeMap::new(),
        }
    }

    pub fn set_pool_config(&mut self, config: PoolConfig) {
        let mut earlier = std::mem::take(&mut self.nc_versions);
        for container in config
            .containers
            .iter()
            .filter(|container| container.kind != Kind::PodCidr)
        {
            let id = container.id.to_lowercase();
            let NcVersions {
                host_version,
                block_versions,
            } = earlier.remove(&id).unwrap_or_default();
            let dated = |key: String| {
                let version = block_versions.get(&key).copied().unwrap_or(container.version);
                (key, version)
            };
            let block_versions = container.blocks.iter().map(key).map(dated).collect();
            self.nc_versions.insert(
                id,
                NcVersions {
                    host_version,
                    block_versions,
                },
            );
        }
        self.config = Some(config);
        self.reindex();
    }

    /// A version never goes down: what was programmed is in use.
    pub fn set_host_versions(&mut self, versions: &BTreeMap<String, i64>) {
        for (id, nc_versions) in &mut self.nc_versions {
            nc_versions.host_version = nc_versions.host_version.max(versions.get(id).copied());
        }
        self.reindex();
    }

    fn reindex(&mut self) {
        let index_entry = |container: &Arc<Container>, block: &Block| {
            let gate = self
                .nc_versions
                .get(&container.id.to_lowercase())
                .filter(|_| self.waits_for_programming);
            let is_programmed =
                gate.is_none_or(|gate| gate.host_version >= gate.block_versions.get(&key(block)).copied());
            (
                *block.addresses.start(),
                PoolBlock {
                    block: block.clone(),
                    container: container.clone(),
                    is_programmed,
                },
            )
        };
        let entries = self.containers().flat_map(|container| {
            container
                .blocks
                .iter()
                .map(move |block| index_entry(container, block))
        });
        self.entries = entries.collect();
    }

    pub fn containers(&self) -> impl Iterator<Item = &Arc<Container>> {
        self.config.iter().flat_map(|config| &config.containers)
    }

    /// A container with no addresses yet counts, or a pod would start with one family of two.
    pub fn families(&self) -> Vec<Family> {
        let primaries = self
            .containers()
            .map(|container| container.primary.address.addr());
        let mut families: Vec<_> = primaries
            .chain(self.entries.keys().copied())
            .map(Family::of)
            .collect();
        families.sort();
        families.dedup();
        families
    }

    pub fn entries(&self) -> impl Iterator<Item = &PoolBlock> {
        self.entries.values()
    }

    pub fn containing(&self, address: IpAddr) -> Option<&PoolBlock> {
        let (_, entry) = self.entries.range(..=address).next_back()?;
        entry.block.addresses.contains(&address).then_some(entry)
    }
}

impl PoolBlock {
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

    /// The size is capped at `u32::MAX`, which no node exhausts, so that sizes can be added up.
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
