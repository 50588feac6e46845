//! Changes the elements of dynamic sets with no nftables commit.
//!
//! Every commit, in any table, makes iptables-nft start its work again, so frequent commits starve
//! kube-proxy. Instead, the agent sends a UDP message to a loopback address that stands for the set. Rules on
//! the output hook add or delete the message's key, and drop the message:
//!
//! ```text
//! chain from_agent { udp dport 9 @th,64,128 SECRET ip daddr vmap @writable; udp dport 9 @th,64,128 SECRET drop }
//! chain write_SET  { @th,192,8 1 update @SET { @th,224,32 }; @th,192,8 2 delete @SET { @th,224,32 } }
//! ```
//!
//! Pods' packets never meet that hook. The node's other processes lack the secret, since reading it from the
//! table takes `CAP_NET_ADMIN`, and no packet capture sees a message that is dropped there.
//!
//! A deleted element stops matching at once, but counts against the set's size until the kernel collects it,
//! which it does each second.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use crate::Error;
use crate::dns::is_learned_set;
use crate::encode::loopback as encode;
use crate::peer_sets::is_peer_set;
use crate::state::{Element, SetState, TableState, Value};
use crate::uapi::NFTA_CMP_DATA;

pub(crate) const BASE_CHAIN: &str = "from_agent";
pub(crate) const DISPATCH_MAP: &str = "writable";
pub(crate) const CHAIN_PREFIX: &str = "write_";
/// This is the discard service's port.
pub(crate) const PORT: u16 = 9;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 70, 0, 1);

/// A message is the secret, its [`operation`] padded to four bytes, and the key.
pub(crate) const OPERATION_OFFSET: usize = size_of::<Secret>();
pub(crate) const KEY_OFFSET: usize = OPERATION_OFFSET + 4;

/// The kernel gives this size to a set that has none, once a rule adds to it. Declaring a size allocates
/// buckets for all of it, so only a larger set has one.
pub(crate) const DEFAULT_SIZE: u32 = 65_535;

pub(crate) type Secret = [u8; 16];

pub(crate) struct Message<'a> {
    pub destination: SocketAddrV4,
    pub payload: Vec<u8>,
    pub set: &'a str,
    pub element: &'a Element,
    pub adds: bool,
}

/// Keeps the secret and each set's address, and makes the rules and the messages that use them.
pub(crate) struct SetWriter {
    secret: Secret,
    addresses: BTreeMap<String, Ipv4Addr>,
}

impl SetWriter {
    /// Takes over the secret of the installed table, so that a restart changes nothing.
    pub fn new(installed: &TableState) -> Result<Self, Error> {
        Ok(Self {
            secret: installed_secret(installed).map_or_else(random_secret, Ok)?,
            addresses: installed_addresses(installed),
        })
    }

    /// The table takes the new secret when it is next rebuilt.
    pub fn replace_secret(&mut self) -> Result<(), Error> {
        self.secret = random_secret()?;
        Ok(())
    }

    pub fn has_new_secret(&self, installed: &TableState) -> bool {
        installed_secret(installed).is_some_and(|secret| secret != self.secret)
    }

    pub fn has_secret_of(&self, other: &Self) -> bool {
        self.secret == other.secret
    }

    pub fn add_base_chain(&self, state: &mut TableState) {
        state
            .chains
            .insert(BASE_CHAIN.into(), encode::base_chain(&self.secret));
    }

    /// Adds the chain and the map element for each of the chosen sets of `state`, which is a table or a part
    /// of one. A set keeps the address that it has in the `installed` table.
    pub fn add_set_rules(
        &mut self,
        state: &mut TableState,
        installed: &TableState,
        is_chosen: impl Fn(&str) -> bool,
    ) {
        self.addresses = installed_addresses(installed);
        let taken: BTreeSet<_> = self.addresses.values().copied().collect();
        let mut free = (FIRST_ADDRESS.to_bits()..)
            .map(Ipv4Addr::from_bits)
            .filter(|address| !taken.contains(address));
        let mut jumps = BTreeSet::new();
        for (name, set) in state.sets.iter().filter(|(name, _)| is_chosen(name)) {
            let address = self.addresses.entry(name.clone());
            let address = address.or_insert_with(|| free.next().unwrap_or(FIRST_ADDRESS));
            jumps.insert(Element::jump(address.octets(), chain_of(name)));
            let chain = encode::set_chain(name, set.definition.key_length);
            state.chains.insert(chain_of(name), chain);
        }
        let map = SetState {
            definition: encode::dispatch_map(),
            elements: Arc::new(jumps),
        };
        state.sets.insert(DISPATCH_MAP.into(), map);
    }

    /// Returns `None` if the set has no rules to write it.
    pub fn message<'a>(&self, set: &'a str, element: &'a Element, adds: bool) -> Option<Message<'a>> {
        let mut payload = self.secret.to_vec();
        payload.extend(operation(set, adds));
        payload.resize(KEY_OFFSET, 0);
        payload.extend(&element.key);
        Some(Message {
            destination: SocketAddrV4::new(*self.addresses.get(set)?, PORT),
            payload,
            set,
            element,
            adds,
        })
    }
}

/// Returns whether messages change this set of the main table.
pub(crate) fn is_writable(set: &str) -> bool {
    is_peer_set(set) || is_learned_set(set)
}

/// Other threads write the learned sets, and can use an address that has just passed to another set. So their
/// operations are their own, and carry the end of the set's name.
pub(crate) fn operation(set: &str, adds: bool) -> Vec<u8> {
    match set.as_bytes().last_chunk::<3>().filter(|_| is_learned_set(set)) {
        Some(tag) => [&[if adds { 3 } else { 4 }][..], tag].concat(),
        None => vec![if adds { 1 } else { 2 }],
    }
}

/// A new set gets its rules after its elements, so one that has them was filled to the end.
pub(crate) fn has_rules(state: &TableState, set: &str) -> bool {
    let chain = state.chains.get(&chain_of(set));
    chain.is_some_and(|chain| !chain.rules.is_empty())
}

/// Returns the size to declare for a set with this many elements, or zero for none. A new size replaces the
/// set, so the installed one is kept while a quarter of it is free, for deleted elements among others.
pub(crate) fn size_for(elements: usize, installed_size: u32) -> u32 {
    let size = if installed_size > DEFAULT_SIZE {
        installed_size
    } else {
        0
    };
    let elements = u32::try_from(elements).unwrap_or(u32::MAX);
    if elements <= size.max(DEFAULT_SIZE) / 4 * 3 {
        size
    } else {
        elements.saturating_mul(2)
    }
}

fn chain_of(set: &str) -> String {
    format!("{CHAIN_PREFIX}{set}")
}

fn installed_secret(installed: &TableState) -> Option<Secret> {
    let rules = installed.chains.get(BASE_CHAIN)?.rules.iter();
    let mut comparisons = rules
        .flat_map(|rule| rule.expressions())
        .filter(|expression| expression.name == "cmp");
    comparisons.find_map(|comparison| match comparison.attributes.get(&NFTA_CMP_DATA)? {
        Value::Data(bytes) => bytes[..].try_into().ok(),
        _ => None,
    })
}

fn installed_addresses(installed: &TableState) -> BTreeMap<String, Ipv4Addr> {
    let map = installed.sets.get(DISPATCH_MAP);
    let entry = |element: &Element| {
        let chain = element.verdict.as_ref()?.chain.as_ref()?;
        match element.address()? {
            // A message must never leave the node, whatever another program has put in the map.
            IpAddr::V4(address) if address.is_loopback() => {
                Some((chain.strip_prefix(CHAIN_PREFIX)?.to_owned(), address))
            }
            _ => None,
        }
    };
    let elements = map.into_iter().flat_map(|map| map.elements.iter());
    elements.filter_map(entry).collect()
}

fn random_secret() -> Result<Secret, Error> {
    let mut secret = Secret::default();
    getrandom::getrandom(&mut secret)
        .map_err(|cause| Error::new("get random bytes", &io::Error::other(cause.to_string()), None))?;
    Ok(secret)
}
