//! The table as the kernel holds it.
//!
//! Both the installed and the wanted table take this form. They are compared expression by expression, so
//! that no change can hide behind a name or a comment.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use std::sync::Arc;

use fairlead_model::address::AddressSet;
use ipnet::{IpSub, Ipv4Subnets, Ipv6Subnets};

use crate::packed::PackedRule;
use crate::uapi::*;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TableState {
    /// The flags are `None` if there is no table.
    pub flags: Option<u32>,
    pub sets: BTreeMap<String, SetState>,
    pub chains: BTreeMap<String, ChainState>,
}

impl TableState {
    /// The chains of a table with this flag see no packets.
    pub const DORMANT: u32 = NFT_TABLE_F_DORMANT;

    /// Returns the names of the sets and chains. No chain is named like a set.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.sets.keys().chain(self.chains.keys()).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.sets.contains_key(name) || self.chains.contains_key(name)
    }

    /// Copies a set or chain from `other`, unless there is one of that name already.
    pub fn copy_from(&mut self, other: &Self, name: &str) {
        if let Some(set) = other.sets.get(name) {
            self.sets.entry(name.into()).or_insert_with(|| set.clone());
        }
        if let Some(chain) = other.chains.get(name) {
            self.chains.entry(name.into()).or_insert_with(|| chain.clone());
        }
    }

    pub fn is_base_chain(&self, name: &str) -> bool {
        self.chains.get(name).is_some_and(|chain| chain.base.is_some())
    }

    /// Changes a part of the table from what it `had` to what is `wanted`. A set in that part may list only
    /// some of its elements, and the rest stay.
    pub fn apply_edit(&mut self, had: Self, mut wanted: Self) {
        for name in had.chains.keys() {
            self.chains.remove(name);
        }
        self.chains.extend(wanted.chains);
        for (name, old) in had.sets {
            let (Some(new), Some(whole)) = (wanted.sets.remove(&name), self.sets.get_mut(&name)) else {
                self.sets.remove(&name);
                continue;
            };
            if old.elements != new.elements {
                let elements = Arc::make_mut(&mut whole.elements);
                for element in old.elements.iter() {
                    elements.remove(element);
                }
                elements.extend(new.elements.iter().cloned());
            }
        }
        self.sets.extend(wanted.sets);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetState {
    pub definition: SetDefinition,
    pub elements: Arc<BTreeSet<Element>>,
}

impl SetState {
    pub fn is_map(&self) -> bool {
        self.definition.flags & SetDefinition::MAP != 0
    }

    /// Returns the IP addresses that the set matches, whether it holds them singly or as intervals.
    pub fn addresses(&self) -> AddressSet {
        if self.definition.flags & SetDefinition::INTERVAL == 0 {
            return self.elements.iter().filter_map(Element::address).collect();
        }
        let (ends, starts): (Vec<_>, Vec<_>) = self
            .elements
            .iter()
            .partition(|element| element.flags == Element::INTERVAL_END);
        let mut addresses = AddressSet::default();
        for start in starts {
            // An interval that reaches the highest address has no end.
            let end = ends
                .iter()
                .find(|end| end.key > start.key)
                .and_then(|end| end.address());
            addresses.insert_all(&match (start.address(), end) {
                (Some(IpAddr::V4(first)), end) => {
                    let last = match end {
                        Some(IpAddr::V4(end)) => end.saturating_sub(1),
                        _ => u32::MAX.into(),
                    };
                    Ipv4Subnets::new(first, last, 0).collect()
                }
                (Some(IpAddr::V6(first)), end) => {
                    let last = match end {
                        Some(IpAddr::V6(end)) => end.saturating_sub(1),
                        _ => u128::MAX.into(),
                    };
                    Ipv6Subnets::new(first, last, 0).collect()
                }
                (None, _) => AddressSet::default(),
            });
        }
        addresses
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetDefinition {
    pub flags: u32,
    pub key_type: u32,
    pub key_length: u32,
    /// The set holds at most this many elements. With zero, no size is declared.
    pub size: u32,
}

impl SetDefinition {
    pub const ANONYMOUS: u32 = NFT_SET_ANONYMOUS;
    pub const INTERVAL: u32 = NFT_SET_INTERVAL;
    pub const MAP: u32 = NFT_SET_MAP;
    pub const TIMEOUT: u32 = NFT_SET_TIMEOUT;
    pub const DYNAMIC: u32 = NFT_SET_EVAL;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Element {
    pub key: Box<[u8]>,
    pub flags: u32,
    pub verdict: Option<Box<Verdict>>,
}

impl Element {
    /// With this flag, the key is the first that lies past an interval.
    pub const INTERVAL_END: u32 = NFT_SET_ELEM_INTERVAL_END;

    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            key: key.as_ref().into(),
            flags: 0,
            verdict: None,
        }
    }

    pub fn jump(key: impl AsRef<[u8]>, chain: String) -> Self {
        let verdict = Verdict {
            code: NFT_JUMP,
            chain: Some(chain),
        };
        Self {
            verdict: Some(Box::new(verdict)),
            ..Self::new(key)
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        let v4 = <[u8; 4]>::try_from(&*self.key).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(&*self.key).map(IpAddr::from))
            .ok()
    }
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Verdict {
    pub code: i32,
    pub chain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ChainState {
    pub base: Option<BaseChain>,
    pub rules: Arc<Vec<PackedRule>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BaseChain {
    pub kind: String,
    pub hook: u32,
    pub priority: i32,
    pub policy: u32,
    /// Only a chain of the `netdev` family has one.
    pub device: Option<String>,
}

#[derive(Clone, Debug, Eq)]
pub(crate) struct Expression {
    pub name: String,
    pub attributes: BTreeMap<u16, Value>,
}

impl PartialEq for Expression {
    /// Kernels differ in which zero defaults they report.
    fn eq(&self, other: &Self) -> bool {
        let is_set = |(_, value): &(&u16, &Value)| !matches!(value, Value::Plain(bytes) if bytes.iter().all(|byte| *byte == 0));
        self.name == other.name
            && self
                .attributes
                .iter()
                .filter(is_set)
                .eq(other.attributes.iter().filter(is_set))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Plain(Vec<u8>),
    /// This is a register's content, which netlink wraps in a nested attribute.
    Data(Vec<u8>),
    Verdict(Verdict),
}

impl Value {
    pub fn number(number: u32) -> Self {
        Self::Plain(number.to_be_bytes().into())
    }
}
