//! What a node must enforce, in terms that suit any platform: `except`, selectors and named ports
//! are already resolved.
//!
//! A plan has an [`Endpoint`] for each local pod, whose [`Profile`] has a [`Filter`] for each direction. A
//! filter's rules name [`PeerSet`]s, so a change of peers changes no rule. [`Filter::evaluate`] defines what a
//! filter means.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::address::AddressSet;
use crate::domain::DomainPattern;
use crate::mode::{Mode, Modes};
use crate::policy::{ByDirection, Origin};
use crate::ports::{Ports, Protocol};
use crate::{ObjectName, Uid};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePlan {
    pub revision: u64,
    pub modes: Modes,
    pub node_addresses: BTreeSet<IpAddr>,
    /// The DNS servers whose answers give [`Peers::Domains`] their addresses.
    pub resolvers: BTreeSet<IpAddr>,
    /// Exactly the sets that the endpoints' rules name.
    pub peer_sets: BTreeMap<PeerSetName, PeerSet>,
    pub endpoints: BTreeMap<Uid, Endpoint>,
}

impl NodePlan {
    /// Returns the pod at each local address. No pod owns a node address, whatever its status says.
    pub fn owners(&self) -> BTreeMap<IpAddr, Uid> {
        (self.endpoints.iter())
            .flat_map(|(uid, pod)| {
                pod.addresses
                    .difference(&self.node_addresses)
                    .map(|address| (*address, uid.clone()))
            })
            .collect()
    }

    /// Evaluates one of the plan's filters with the members that the plan's peer sets have now. `port` is
    /// `None` for a protocol that has no ports.
    pub fn evaluate<'a>(
        &self,
        filter: &'a Filter,
        peer: IpAddr,
        port: Option<(Protocol, u16)>,
    ) -> Decision<'a> {
        self.evaluate_with(filter, peer, port, |_| false)
    }

    /// `is_learned` says whether the pod has looked the peer up under one of a rule's names.
    pub fn evaluate_with<'a>(
        &self,
        filter: &'a Filter,
        peer: IpAddr,
        port: Option<(Protocol, u16)>,
        is_learned: impl Fn(&BTreeSet<DomainPattern>) -> bool,
    ) -> Decision<'a> {
        let has_peer = |name: &PeerSetName| {
            self.peer_sets
                .get(name)
                .is_some_and(|set| set.members.contains(&peer))
        };
        filter.evaluate(|rule| {
            let port_matches = match port {
                Some((protocol, number)) => rule.ports.contains(protocol, number),
                None => rule.ports == Ports::Any,
            };
            let peer_matches = match &rule.peers {
                Peers::Any => true,
                Peers::Only { cidrs, sets } => cidrs.contains(peer) || sets.iter().any(has_peer),
                Peers::Domains(patterns) => is_learned(patterns),
            };
            port_matches && peer_matches
        })
    }

    pub fn mode_of(&self, endpoint: &Endpoint) -> Mode {
        self.modes.of_namespace(&endpoint.pod.namespace)
    }

    /// Returns the isolated pods whose mode is `enforce`.
    pub fn enforced(&self) -> impl Iterator<Item = (&Uid, &Endpoint)> {
        self.endpoints
            .iter()
            .filter(|(_, pod)| pod.profile.is_isolated() && self.mode_of(pod) == Mode::Enforce)
    }

    /// The update that makes this plan out of an empty one.
    pub fn as_update(&self) -> PlanUpdate {
        let whole = |set: &PeerSet| MemberChange {
            synced: set.synced,
            added: set.members.iter().copied().collect(),
            removed: Vec::new(),
        };
        PlanUpdate {
            revision: self.revision,
            modes: Some(self.modes.clone()),
            node_addresses: Some(self.node_addresses.clone()),
            resolvers: Some(self.resolvers.clone()),
            peer_sets: self
                .peer_sets
                .iter()
                .map(|(name, set)| (name.clone(), Some(whole(set))))
                .collect(),
            endpoints: self
                .endpoints
                .iter()
                .map(|(uid, pod)| (uid.clone(), Some(pod.clone())))
                .collect(),
            departed: BTreeSet::new(),
        }
    }

    pub fn apply(&mut self, update: &PlanUpdate) {
        self.revision = update.revision;
        if let Some(modes) = &update.modes {
            self.modes.clone_from(modes);
        }
        if let Some(addresses) = &update.node_addresses {
            self.node_addresses.clone_from(addresses);
        }
        if let Some(resolvers) = &update.resolvers {
            self.resolvers.clone_from(resolvers);
        }
        for (name, change) in &update.peer_sets {
            let Some(change) = change else {
                self.peer_sets.remove(name);
                continue;
            };
            let set = self.peer_sets.entry(name.clone()).or_default();
            set.synced = change.synced;
            if set.members.is_empty() {
                // A tree that is built in one step takes half the memory.
                set.members = change.added.iter().copied().collect();
            } else {
                set.members.extend(&change.added);
            }
            for address in &change.removed {
                set.members.remove(address);
            }
        }
        for (uid, endpoint) in &update.endpoints {
            match endpoint {
                Some(endpoint) => self.endpoints.insert(uid.clone(), endpoint.clone()),
                None => self.endpoints.remove(uid),
            };
        }
    }
}

/// The step from one revision of a plan to the next. In the maps, `None` is a removal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlanUpdate {
    pub revision: u64,
    pub modes: Option<Modes>,
    pub node_addresses: Option<BTreeSet<IpAddr>>,
    pub resolvers: Option<BTreeSet<IpAddr>>,
    pub peer_sets: BTreeMap<PeerSetName, Option<MemberChange>>,
    pub endpoints: BTreeMap<Uid, Option<Endpoint>>,
    /// Peer addresses that their pod has given up. The next owner must not inherit their connections.
    pub departed: BTreeSet<IpAddr>,
}

impl PlanUpdate {
    pub fn is_only_of_peers(&self) -> bool {
        self.endpoints.is_empty()
            && self.node_addresses.is_none()
            && self.resolvers.is_none()
            && self.modes.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberChange {
    pub synced: bool,
    pub added: Vec<IpAddr>,
    pub removed: Vec<IpAddr>,
}

/// Names a set by what it selects, never by its members or by the policy that uses it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerSetName {
    /// The canonical selector; for an egress named port, with the port's name and protocol. A rule with very
    /// many selectors or names has one set for them all.
    pub selector: Arc<str>,
    pub port: PeerPort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerPort {
    /// The set does not depend on ports.
    Irrelevant,
    /// The pods on which the named port has this number.
    Number(u16),
    /// An empty, unsynced set that stands for the numbers that a named port may have on pods not yet listed.
    /// Its rule has no other peer, and has every port of the named port's protocol.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerSet {
    /// While `false`, members are missing, and a back end keeps those that it has installed.
    pub synced: bool,
    pub members: BTreeSet<IpAddr>,
}

/// A pod of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub pod: ObjectName,
    /// The set is empty until the addresses are known. No two endpoints share an address.
    pub addresses: BTreeSet<IpAddr>,
    /// The interface indexes of the node's ends of the pod's veth or netkit pairs. Empty until known, and on Windows.
    pub links: BTreeSet<u32>,
    pub profile: Arc<Profile>,
    pub node_local_dns: NodeLocalDns,
}

/// A pod's access to a node-local DNS cache, which is at the node's local addresses, other than the plan's
/// `node_addresses`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeLocalDns {
    /// The ports that the pod may query, unless the Admin tier denies it.
    pub ports: Ports,
    /// The first Admin rule that accepts the cluster's DNS pods, for each protocol that has one. It accepts the
    /// cache too, so only an earlier rule can deny that.
    pub admin_accepts: BTreeMap<Protocol, Origin>,
}

impl Default for NodeLocalDns {
    fn default() -> Self {
        Self {
            ports: Ports::NONE,
            admin_accepts: BTreeMap::new(),
        }
    }
}

pub type Profile = ByDirection<Filter>;

impl Profile {
    /// Whether policy can deny some of the pod's traffic, in either direction.
    pub fn is_isolated(&self) -> bool {
        self.iter().any(|(_, filter)| filter.can_deny())
    }

    pub fn peer_sets(&self) -> impl Iterator<Item = &PeerSetName> {
        self.iter()
            .flat_map(|(_, filter)| filter.rules())
            .flat_map(|rule| rule.peers.sets())
    }

    /// The names to which the pod may connect. One may occur several times.
    pub fn domain_patterns(&self) -> impl Iterator<Item = &DomainPattern> {
        self.egress.rules().flat_map(|rule| rule.peers.domains())
    }
}

/// One direction of a profile: ordered tiers of ordered rules, and then a default.
///
/// NetworkPolicy is final for a pod that it isolates, so a filter with that tier has no Baseline tier, and
/// denies by default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub tiers: Vec<Tier>,
    pub otherwise: DefaultAction,
}

/// Many pods share a filter, and `Arc` takes this short cut only for equality.
impl Ord for Filter {
    fn cmp(&self, other: &Self) -> Ordering {
        if std::ptr::eq(self, other) {
            return Ordering::Equal;
        }
        (&self.tiers, self.otherwise).cmp(&(&other.tiers, other.otherwise))
    }
}

impl PartialOrd for Filter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Filter {
    /// The meaning of a plan, against which every back end is tested. In each tier the first matching rule
    /// counts. An Accept or a Deny decides; after a Pass or no match, the next tier is asked.
    pub fn evaluate(&self, matches: impl Fn(&Rule) -> bool) -> Decision<'_> {
        for tier in &self.tiers {
            let Some(rule) = tier.rules.iter().find(|rule| matches(rule)) else {
                continue;
            };
            match rule.action {
                Action::Accept => return Decision::Accept(rule),
                Action::Deny => return Decision::Deny(rule),
                Action::Pass => {}
            }
        }
        Decision::Default(self.otherwise)
    }

    /// Whether a back end must filter this direction. A Pass counts, because it denies while it is in doubt.
    pub fn can_deny(&self) -> bool {
        self.otherwise == DefaultAction::Deny || self.rules().any(|rule| rule.action != Action::Accept)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.tiers.iter().flat_map(|tier| &tier.rules).map(|rule| &**rule)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DefaultAction {
    /// The traffic passes, unless another program's rules block it.
    #[default]
    NoOpinion,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    pub kind: TierKind,
    /// The policies that make up the tier, those that only isolate included, and refused ones not.
    pub policies: Vec<Arc<ObjectName>>,
    pub rules: Vec<Arc<Rule>>,
}

/// The tiers, in order. Their kind places a back end's exemptions: traffic from the pod's node is ahead of all
/// tiers, `--allow-to-node` and node-local DNS are right behind the Admin tier, and the Service hairpin is exempt
/// from the NetworkPolicy tier alone. See also [`NodeLocalDns::admin_accepts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TierKind {
    Admin,
    NetworkPolicy,
    Baseline,
}

impl TierKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "Admin",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::Baseline => "Baseline",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub action: Action,
    pub peers: Peers,
    /// A rule always has at least one port.
    pub ports: Ports,
    pub origin: Origin,
}

/// Many filters share a rule, which can have thousands of CIDRs.
impl Ord for Rule {
    fn cmp(&self, other: &Self) -> Ordering {
        if std::ptr::eq(self, other) {
            return Ordering::Equal;
        }
        let ours = (self.action, &self.peers, &self.ports, &self.origin);
        ours.cmp(&(other.action, &other.peers, &other.ports, &other.origin))
    }
}

impl PartialOrd for Rule {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    Accept,
    Deny,
    /// A Pass skips the rest of its tier.
    Pass,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Accept => "Accept",
            Self::Deny => "Deny",
            Self::Pass => "Pass",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peers {
    Any,
    /// Pod addresses churn and CIDRs do not, so they are kept apart.
    Only {
        cidrs: AddressSet,
        sets: BTreeSet<PeerSetName>,
    },
    /// The addresses that the pod has looked up under these names. Only an egress Accept has them. A plan does
    /// not hold those addresses, so they match nothing in [`NodePlan::evaluate`], nor on Windows.
    Domains(BTreeSet<DomainPattern>),
}

impl Peers {
    pub fn sets(&self) -> impl Iterator<Item = &PeerSetName> {
        let sets = match self {
            Self::Any | Self::Domains(_) => None,
            Self::Only { sets, .. } => Some(sets),
        };
        sets.into_iter().flatten()
    }

    pub fn domains(&self) -> impl Iterator<Item = &DomainPattern> {
        let patterns = match self {
            Self::Any | Self::Only { .. } => None,
            Self::Domains(patterns) => Some(patterns),
        };
        patterns.into_iter().flatten()
    }
}

/// The outcome of [`Filter::evaluate`], with the rule that decided it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision<'a> {
    Accept(&'a Rule),
    Deny(&'a Rule),
    Default(DefaultAction),
}

impl Decision<'_> {
    pub fn is_denied(self) -> bool {
        matches!(self, Self::Deny(_) | Self::Default(DefaultAction::Deny))
    }
}
