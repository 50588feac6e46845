//! The names of peer sets in the kernel, by which a restarted agent finds their members again.

use std::collections::BTreeMap;

use fairlead_dataplane::{MembersByPort, selector_digest};
use fairlead_model::address::Family;
use fairlead_model::plan::{PeerPort, PeerSetName};

use crate::ruleset::ip_version;
use crate::state::{Element, TableState};

const PREFIX: &str = "pods";

/// Returns `pods4_DIGEST` or `pods6_DIGEST`, followed by `_PORT` for a named port's number.
pub(crate) fn peer_set_name(name: &PeerSetName, family: Family) -> String {
    let stem = format!("{PREFIX}{}_{}", ip_version(family), selector_digest(name));
    match name.port {
        PeerPort::Number(number) => format!("{stem}_{number}"),
        PeerPort::Irrelevant | PeerPort::Unknown => stem,
    }
}

/// Returns the members of the table's peer sets, by the digest of their selector.
pub(crate) fn installed_members(table: &TableState) -> BTreeMap<String, MembersByPort> {
    let mut selectors = BTreeMap::<String, MembersByPort>::new();
    for (name, set) in table.sets.iter().filter(|(name, _)| name.starts_with(PREFIX)) {
        let mut fields = name.split('_').skip(1);
        let Some(digest) = fields.next() else { continue };
        let number = fields.next().and_then(|number| number.parse().ok());
        let port = number.map_or(PeerPort::Irrelevant, PeerPort::Number);
        let members = selectors
            .entry(digest.into())
            .or_default()
            .entry(port)
            .or_default();
        members.extend(set.elements.iter().filter_map(Element::address));
    }
    selectors
}
