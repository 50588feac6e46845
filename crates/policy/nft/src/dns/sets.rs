//! The sets of learned addresses in the main table. Each pattern has one for each family, whose keys are a
//! pod's address and then an address that the pod has learned.

use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::domain::DomainPattern;

use crate::ruleset::ip_version;
use crate::state::{Element, octets};

const PREFIX: &str = "names";

/// One set may hold all of a node's addresses, and those deleted in the last second. The kernel allocates
/// buckets for a size's low 16 bits only, so an empty set of this size costs nothing.
pub(crate) const LEARNED_SET_SIZE: u32 = 1 << 18;
/// The agent deletes an element at its deadline. The kernel's timeout only bounds how long it outlives the agent.
pub(crate) const BACKSTOP_TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub(crate) fn learned_set_name(pattern: &DomainPattern, family: Family) -> String {
    format!("{PREFIX}{}_{}", ip_version(family), Digest::of(pattern.as_str()))
}

pub(crate) fn is_learned_set(name: &str) -> bool {
    name.starts_with(PREFIX)
}

pub(crate) fn learned_key(pod: IpAddr, address: IpAddr) -> Element {
    Element::new([octets(pod), octets(address)].concat())
}

/// Returns the pod's address and the learned one.
pub(super) fn addresses(element: &Element) -> Option<(IpAddr, IpAddr)> {
    let (pod, address) = element.key.split_at(element.key.len() / 2);
    Some((Element::new(pod).address()?, Element::new(address).address()?))
}
