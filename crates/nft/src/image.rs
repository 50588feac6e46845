//! The table as the kernel holds it. What is read and what is wanted both take this form, so that
//! they are compared expression by expression, and no tampering hides behind a name or a comment.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Image {
    /// `None` if there is no table.
    pub flags: Option<u32>,
    pub sets: BTreeMap<String, SetImage>,
    pub chains: BTreeMap<String, ChainImage>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetImage {
    pub shape: SetShape,
    pub elements: BTreeSet<Element>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SetShape {
    pub flags: u32,
    pub key_type: u32,
    pub key_length: u32,
}

impl SetShape {
    pub const ANONYMOUS: u32 = 0x1;
    pub const INTERVAL: u32 = 0x4;
    pub const MAP: u32 = 0x8;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Element {
    pub key: Box<[u8]>,
    pub flags: u32,
    pub verdict: Option<Box<Verdict>>,
}

impl Element {
    /// The key is the first that lies past an interval.
    pub const INTERVAL_END: u32 = 0x1;

    pub fn new(key: impl Into<Box<[u8]>>) -> Self {
        Self { key: key.into(), flags: 0, verdict: None }
    }

    pub fn address(&self) -> Option<IpAddr> {
        let v4 = <[u8; 4]>::try_from(&*self.key).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(&*self.key).map(IpAddr::from)).ok()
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
pub(crate) struct ChainImage {
    pub base: Option<Base>,
    pub rules: Vec<Vec<Expression>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Base {
    pub kind: String,
    pub hook: u32,
    pub priority: i32,
    pub policy: u32,
}

#[derive(Clone, Debug, Eq)]
pub(crate) struct Expression {
    pub name: String,
    pub attributes: BTreeMap<u16, Value>,
}

impl PartialEq for Expression {
    /// Kernels differ in which zero defaults they report.
    fn eq(&self, other: &Self) -> bool {
        let is_set = |(_, value): &(&u16, &Value)| **value != Value::number(0);
        self.name == other.name
            && self.attributes.iter().filter(is_set).eq(other.attributes.iter().filter(is_set))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Plain(Vec<u8>),
    /// Register contents, which netlink wraps in a nest.
    Data(Vec<u8>),
    Verdict(Verdict),
}

impl Value {
    pub fn number(number: u32) -> Self {
        Self::Plain(number.to_be_bytes().into())
    }
}
