//! The names of peer sets in the kernel, by which a restarted agent finds their members again.
//!
//! A Pass can skip an Accept as well as a Deny, so a change to its set could open traffic either way. Its
//! members are therefore also in a Deny set right behind it, which they join first and leave last. Joining the
//! Pass set then only grants access, and members can change one at a time.

use std::collections::BTreeMap;

use fairlead_dataplane::{MembersByPort, selector_digest};
use fairlead_model::address::Family;
use fairlead_model::digest::Digest;
use fairlead_model::plan::{Action, Endpoint, NodePlan, PeerPort, PeerSetName};

use crate::loopback;
use crate::ruleset::ip_version;
use crate::state::{Element, SetDefinition, TableState};

const PREFIX: &str = "pods";
const RESOLVED: &str = "_resolved";
const DENY: &str = "_deny";
const PASS: &str = "_pass";

/// Returns `pods4_DIGEST` or `pods6_DIGEST`, followed by `_PORT` for a named port's number.
///
/// Deny and Pass rules have sets of their own, which end in `_deny` and `_pass`. A set's name thus tells
/// whether a new member gains access or loses it.
pub(crate) fn peer_set_name(name: &PeerSetName, family: Family, action: Action) -> String {
    let stem = format!("{PREFIX}{}_{}", ip_version(family), selector_digest(name));
    let suffix = action_suffix(action);
    match name.port {
        PeerPort::Number(number) => format!("{stem}_{number}{suffix}"),
        PeerPort::Irrelevant | PeerPort::Unknown => stem + suffix,
    }
}

/// Returns the name of a set of pods in one class of a [resolved tier](crate::ruleset::ResolvedTier).
pub(crate) fn resolved_set_name(class: Digest, family: Family, action: Action) -> String {
    format!(
        "{PREFIX}{}_{class}{RESOLVED}{}",
        ip_version(family),
        action_suffix(action)
    )
}

fn action_suffix(action: Action) -> &'static str {
    match action {
        Action::Accept => "",
        Action::Deny => DENY,
        Action::Pass => PASS,
    }
}

/// Returns every name that a peer set can have in one family.
pub(crate) fn peer_set_names(name: &PeerSetName, family: Family) -> [String; 3] {
    let plain = peer_set_name(name, family, Action::Accept);
    [format!("{plain}{DENY}"), format!("{plain}{PASS}"), plain]
}

/// Returns the families in which a pod needs peer sets. The kernel searches all its sets for each rule that
/// it adds, so a single-stack node loads four times as fast without the other family's. The node's own
/// families count, so that a pod's chain stays the same when its address arrives.
pub(crate) fn peer_families(plan: &NodePlan, pod: &Endpoint) -> &'static [Family] {
    let addresses = || pod.addresses.iter().chain(&plan.node_addresses);
    match Family::ALL.map(|family| addresses().any(|address| Family::of(*address) == family)) {
        [true, false] => &[Family::V4],
        [false, true] => &[Family::V6],
        _ => &Family::ALL,
    }
}

pub(crate) fn is_peer_set(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Returns the action of the rules that use a set, or `None` if it is no peer set.
pub(crate) fn action_of(name: &str) -> Option<Action> {
    match name {
        _ if !is_peer_set(name) => None,
        _ if name.contains(DENY) => Some(Action::Deny),
        _ if name.contains(PASS) => Some(Action::Pass),
        _ => Some(Action::Accept),
    }
}

/// Returns the members of the table's peer sets, by the digest of their selector. A set that a crash has
/// left half filled does not count. The first release's sets are not dynamic, and were filled in one batch.
pub(crate) fn installed_members(table: &TableState) -> BTreeMap<String, MembersByPort> {
    let mut selectors = BTreeMap::<String, MembersByPort>::new();
    let is_of_selector = |name: &str| is_peer_set(name) && !name.contains(RESOLVED);
    for (name, set) in table.sets.iter().filter(|(name, _)| is_of_selector(name)) {
        if set.definition.flags & SetDefinition::DYNAMIC != 0 && !loopback::has_rules(table, name) {
            continue;
        }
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
