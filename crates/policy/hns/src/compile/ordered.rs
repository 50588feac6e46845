//! Compiles a filter that has Deny or Pass rules, by resolving their order before HNS sees them.
//!
//! HNS has no Pass, and our band has too few priorities to give each rule its own. So the rules become a
//! [`Partition`], in which every address and port is allowed, denied or has no opinion. Protocols other than
//! TCP, UDP and SCTP form one class, the *other protocols*.
//!
//! | ACL | Written for |
//! |---|---|
//! | [`Purpose::Deny`] | The denied ports of addresses whose other protocols are not denied |
//! | [`Purpose::Cidrs`] | Any protocol where other protocols are allowed, and elsewhere the allowed ports |
//! | [`Purpose::Block`] | The addresses whose other protocols are denied |
//!
//! No opinion gets no ACL, so that CNS's default deny still holds. Where an any-protocol ACL of ours would
//! match such traffic, we write what the endpoint's lower ACLs would have done with it.
//!
//! These ACLs mix pods with CIDRs, and name no peer set. After a restart an unsynced set therefore has its saved
//! members. Those may be out of date, so whatever the installed ACLs deny stays denied until it is synced.

use std::cell::LazyCell;

use fairlead_dataplane::{Service, ServiceSet};
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Filter, Peers, Tier, TierKind};
use fairlead_model::policy::Direction;
use fairlead_model::ports::Ports;

use super::layout::PeersByService;
use super::partition::{Entry, Partition, Verdicts};
use super::unsynced::service_of;
use super::{Compiler, Installed, acls_for, traffic};
use crate::acl::{Acl, Purpose};

/// Returns the installed ACLs if they already give the same verdicts, since a write can reset connections.
/// The caller adds the Block for all traffic where the filter denies by default.
pub(super) fn compile(
    compiler: &Compiler<'_>,
    direction: Direction,
    filter: &Filter,
    installed: Installed<'_>,
    allows_by_default: bool,
) -> Vec<Acl> {
    let degraded = compiler.retained.degrade(compiler.plan, filter, |_| false);
    let mut tiers: Vec<_> = degraded
        .tiers
        .iter()
        .map(|tier| entries(compiler, tier))
        .collect();
    let mut acls = Vec::new();
    let admin_tiers = filter
        .tiers
        .iter()
        .take_while(|tier| tier.kind == TierKind::Admin)
        .count();
    let to_node = Entry {
        action: Action::Accept,
        services: compiler.allow_to_node.into(),
        peers: compiler.plan.node_addresses.iter().copied().collect(),
    };
    // The node's Allow outlasts a rejected payload, but it would come ahead of an Admin Deny.
    if direction == Direction::Egress && denies_some_of(&tiers[..admin_tiers], &to_node) {
        tiers.insert(admin_tiers, vec![to_node]);
    } else if filter.can_deny() {
        acls = compiler.node_acls(direction);
    }

    let is_policy = |acl: &&Acl| acl.purpose.is_policy_allow() || acl.purpose.is_policy_block();
    let held = installed.acls.iter().filter(|acl| acl.direction == direction);
    let held: Vec<_> = held.filter(is_policy).collect();
    let held_denials = LazyCell::new(|| Some(Partition::of(&[entries_of_acls(&held)?]).denials()));
    if let Some(known) = known_peers(compiler, filter) {
        let kept = held_denials.iter().flatten().map(|(services, peers)| Entry {
            action: Action::Deny,
            services: services.clone(),
            peers: peers.difference(&known),
        });
        tiers.insert(0, kept.collect());
    }

    let mut partition = Partition::of(&tiers);
    let wholly_denied = partition.addresses_where(|verdicts| verdicts.denied == ServiceSet::all());
    let denies_by_default = filter.otherwise == DefaultAction::Deny;
    if denies_by_default {
        partition = partition.denying_the_rest();
    }
    let wanted = layout(
        &partition,
        wholly_denied,
        direction,
        denies_by_default,
        allows_by_default,
    );
    // Where the endpoint allows by default, an Accept and no opinion come to the same.
    let has_last_block =
        !denies_by_default || held.contains(&&Acl::for_all_traffic(direction, Purpose::Block));
    if allows_by_default && has_last_block && held_denials.as_ref() == Some(&partition.denials()) {
        acls.extend(held.iter().copied().cloned());
    } else {
        acls.extend(wanted);
    }
    acls
}

fn entries(compiler: &Compiler<'_>, tier: &Tier) -> Vec<Entry> {
    let entries = tier.rules.iter().map(|rule| {
        let peers = match &rule.peers {
            Peers::Any => AddressSet::all(),
            Peers::Only { cidrs, sets } => {
                let members = sets
                    .iter()
                    .flat_map(|name| compiler.retained.members(compiler.plan, name));
                let mut peers: AddressSet = members.collect();
                peers.insert_all(cidrs);
                peers
            }
            // Nothing learns a name's addresses on Windows, and only an Accept has such peers.
            Peers::Domains(_) => AddressSet::default(),
        };
        Entry {
            action: rule.action,
            services: (&rule.ports).into(),
            peers,
        }
    });
    entries.collect()
}

/// Returns the ACLs in the order of their priorities, or `None` if one is such as no policy can give.
fn entries_of_acls(acls: &[&Acl]) -> Option<Vec<Entry>> {
    let entries = acls.iter().map(|acl| {
        let mut ports = Ports::Any;
        if let Some((protocol, numbers)) = service_of(&acl.traffic)? {
            ports = Ports::NONE;
            for range in numbers.ranges() {
                ports.insert(protocol, range);
            }
        }
        let entry = Entry {
            action: if acl.purpose.blocks() {
                Action::Deny
            } else {
                Action::Accept
            },
            services: (&ports).into(),
            peers: acl.traffic.addresses.clone().unwrap_or_else(AddressSet::all),
        };
        Some((acl.purpose.priority(), entry))
    });
    let mut entries = entries.collect::<Option<Vec<_>>>()?;
    entries.sort_by_key(|(priority, _)| *priority);
    Some(entries.into_iter().map(|(_, entry)| entry).collect())
}

fn denies_some_of(tiers: &[Vec<Entry>], traffic: &Entry) -> bool {
    let for_its_peers = |entry: &Entry| Entry {
        action: entry.action,
        services: entry.services.intersection(&traffic.services),
        peers: entry.peers.intersection(&traffic.peers),
    };
    let tiers = tiers.iter().map(|tier| tier.iter().map(for_its_peers).collect());
    !traffic.services.is_empty() && !Partition::of(&Vec::from_iter(tiers)).denials().is_empty()
}

/// Returns the addresses of which this run knows, if one of the filter's sets still has its saved members.
fn known_peers(compiler: &Compiler<'_>, filter: &Filter) -> Option<AddressSet> {
    let names = || filter.rules().flat_map(|rule| rule.peers.sets());
    names().find_map(|name| compiler.retained.members_by_port(name))?;
    let sets = names().filter_map(|name| compiler.plan.peer_sets.get(name));
    let mut known: AddressSet = sets.flat_map(|set| set.members.iter().copied()).collect();
    known.insert_all(&compiler.retained.revoked());
    Some(known)
}

fn layout(
    partition: &Partition,
    wholly_denied: AddressSet,
    direction: Direction,
    denies_by_default: bool,
    allows_by_default: bool,
) -> Vec<Acl> {
    let mut blocks = PeersByService::new();
    let mut allows = PeersByService::new();
    for (verdicts, addresses) in &partition.0 {
        let (blocked, allowed) = services_to_write(verdicts, allows_by_default);
        for service in blocked {
            blocks.entry(service).or_default().insert_all(addresses);
        }
        for service in allowed {
            allows.entry(service).or_default().insert_all(addresses);
        }
    }
    if let Some(widened) = widen_allows(&allows, &wholly_denied) {
        allows = widened;
        blocks.insert(None, wholly_denied);
    }

    let mut lists = vec![(Purpose::Deny, blocks), (Purpose::Cidrs, allows)];
    if !denies_by_default {
        lists.push((
            Purpose::Block,
            [(None, blocked_for_any_protocol(partition))].into(),
        ));
    }
    let mut acls = Vec::new();
    for (purpose, list) in lists {
        for (service, peers) in &list {
            let peers = Some(peers).filter(|peers| **peers != AddressSet::all());
            acls.extend(acls_for(direction, &purpose, &traffic(service, peers)));
        }
    }
    acls
}

/// Subtracting scattered addresses from a CIDR gives many more entries than there are addresses. This
/// returns Allows that include the `denied` addresses, if that is shorter even with a Block for them.
fn widen_allows(allows: &PeersByService, denied: &AddressSet) -> Option<PeersByService> {
    let length = |peers: &AddressSet| peers.cidr_count();
    let mut widened = allows.clone();
    let mut saved = 0;
    // A much shorter list is unlikely to gain from so many more addresses.
    let fewest_ranges = denied.ranges().count() / 2;
    for peers in widened
        .values_mut()
        .filter(|peers| peers.ranges().count() > fewest_ranges)
    {
        let mut wide = peers.clone();
        wide.insert_all(denied);
        if let Some(saving @ 1..) = length(peers).checked_sub(length(&wide)) {
            saved += saving;
            *peers = wide;
        }
    }
    (saved > length(denied)).then_some(widened)
}

/// The last Block may also match addresses that an any-protocol Allow admits. If there are no others, it needs
/// no list.
fn blocked_for_any_protocol(partition: &Partition) -> AddressSet {
    let denied = partition.addresses_where(|verdicts| verdicts.denied.other_protocols);
    let is_decided =
        |verdicts: &Verdicts| verdicts.denied.other_protocols || verdicts.allowed.other_protocols;
    if !denied.is_empty() && partition.0.keys().all(is_decided) {
        AddressSet::all()
    } else {
        denied
    }
}

/// Returns the services that need a Block ahead of the Allows, and those that need an Allow.
fn services_to_write(verdicts: &Verdicts, allows_by_default: bool) -> (Vec<Service>, Vec<Service>) {
    let Verdicts { allowed, denied } = verdicts;
    let all_but = |services| ServiceSet::all().difference(services).with_ports();
    match (allowed.other_protocols, denied.other_protocols, allows_by_default) {
        (true, _, true) => (denied.with_ports(), vec![None]),
        (true, _, false) => (all_but(allowed), vec![None]),
        (false, true, true) => (Vec::new(), all_but(denied)),
        (false, true, false) => (Vec::new(), allowed.with_ports()),
        // No Block of ours would match the allowed ports, so they need an Allow only against a default deny.
        (false, false, true) => (denied.with_ports(), Vec::new()),
        (false, false, false) => (denied.with_ports(), allowed.with_ports()),
    }
}
