//! Version 1 of `policy.json`.
//!
//! No type of the model is serialised here, so no change to the model can alter the format. Nodes hold files
//! in this format and may be rolled back, so it can only gain optional keys.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::address::AddressSet;
use fairlead_model::domain::DomainPattern;
use fairlead_model::mode::{Mode, Modes, Npm};
use fairlead_model::plan::{
    Action, DefaultAction, Endpoint, Filter, NodeLocalDns, NodePlan, PeerPort, PeerSet, PeerSetName, Peers,
    Profile, Rule, Tier, TierKind,
};
use fairlead_model::policy::Origin;
use fairlead_model::ports::{PortSet, Ports, Protocol};
use fairlead_model::{ObjectName, Uid};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub(super) const VERSION: u64 = 1;
/// A rule with more CIDRs than this is saved as ranges, if those are far fewer.
const MAX_CIDRS: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SavedPlan {
    /// The Node's mode label is saved, so that a reboot does not undo the emergency switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mode: Option<SavedMode>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub standing_by: bool,
    /// A digest of the agent's version and of the settings that shape the rules.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound: Option<SandboxAddresses>,
    /// The writer keeps `namespaces.json` up to date. Version 0.1 does not, and drops this key as it saves.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lists_namespaces: bool,
    node_addresses: BTreeSet<IpAddr>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    resolvers: BTreeSet<IpAddr>,
    peer_sets: Vec<(SavedSetName, SavedSet)>,
    groups: Vec<SavedGroup>,
}

/// The IP addresses of the sandboxes that the agent was told of. No sandbox outlives its boot.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SandboxAddresses {
    pub boot_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub netns_cookie: Option<u64>,
    pub addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedMode {
    Enforce,
    Audit,
    Off,
}

#[derive(Serialize, Deserialize)]
struct SavedSetName {
    selector: Arc<str>,
    port: SavedSetPort,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedSetPort {
    Irrelevant,
    Number(u16),
    Unknown,
}

#[derive(Serialize, Deserialize)]
struct SavedSet {
    synced: bool,
    members: BTreeSet<IpAddr>,
}

/// The pods that share a profile.
#[derive(Serialize, Deserialize)]
struct SavedGroup {
    pods: Vec<SavedPod>,
    profile: SavedProfile,
}

#[derive(Serialize, Deserialize)]
struct SavedPod {
    uid: String,
    pod: SavedName,
    addresses: BTreeSet<IpAddr>,
    #[serde(rename = "nodeLocalDns", default, skip_serializing_if = "Option::is_none")]
    node_local_dns: Option<SavedPorts>,
    #[serde(
        rename = "dnsAdminAccepts",
        default,
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    dns_admin_accepts: BTreeMap<SavedProtocol, SavedOrigin>,
    /// Interface indexes hold only in the boot that [`SavedPlan::bound`] names.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    links: BTreeSet<u32>,
}

#[derive(Serialize, Deserialize)]
struct SavedName {
    namespace: Arc<str>,
    name: Arc<str>,
}

#[derive(Serialize, Deserialize)]
struct SavedProfile {
    ingress: SavedFilter,
    egress: SavedFilter,
}

#[derive(Serialize, Deserialize)]
struct SavedFilter {
    tiers: Vec<SavedTier>,
    otherwise: SavedDefault,
    /// Version 0.1 would discard the whole file, and so every pod's isolation, if it met a Deny or a domain name.
    /// It ignores this key, and is left with NetworkPolicy alone, as it would be once it reached the API server.
    /// Denying all until then would cut off every pod that a guardrail selects, which is often the whole node.
    #[serde(rename = "otherTiers", default, skip_serializing_if = "Vec::is_empty")]
    other_tiers: Vec<OtherTier>,
}

#[derive(Serialize, Deserialize)]
struct OtherTier {
    /// Its place among all the filter's tiers.
    position: usize,
    kind: SavedTierKind,
    tier: SavedTier,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedTierKind {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedDefault {
    NoOpinion,
    Deny,
}

#[derive(Serialize, Deserialize)]
struct SavedTier {
    policies: Vec<SavedName>,
    rules: Vec<SavedRule>,
}

#[derive(Serialize, Deserialize)]
struct SavedRule {
    action: SavedAction,
    peers: SavedPeers,
    ports: SavedPorts,
    origin: SavedOrigin,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedAction {
    Allow,
    Deny,
    Pass,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedPeers {
    Any,
    Only {
        cidrs: Vec<IpNet>,
        /// The first and last address of each. Version 0.1 ignores them, and so allows less.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ranges: Vec<(IpAddr, IpAddr)>,
        sets: Vec<SavedSetName>,
    },
    /// Each is saved as the text that a policy gives.
    Domains(BTreeSet<DomainPattern>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedPorts {
    Any,
    Only(BTreeMap<SavedProtocol, SavedPortList>),
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum SavedProtocol {
    Tcp,
    Udp,
    Sctp,
}

/// The first and last port of each range, written as `80,8000-8080`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct SavedPortList(Vec<(u16, u16)>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a port or a range of ports")]
struct InvalidPortRange(String);

#[derive(Serialize, Deserialize)]
struct SavedOrigin {
    policy: SavedName,
    rule: usize,
}

impl SavedPlan {
    pub fn new(plan: NodePlan) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (uid, endpoint) in plan.endpoints {
            let NodeLocalDns { ports, admin_accepts } = &endpoint.node_local_dns;
            groups.entry(endpoint.profile).or_default().push(SavedPod {
                uid: uid.as_str().into(),
                pod: SavedName::new(&endpoint.pod),
                addresses: endpoint.addresses,
                node_local_dns: (!ports.is_empty()).then(|| SavedPorts::new(ports)),
                dns_admin_accepts: (admin_accepts.iter())
                    .map(|(protocol, origin)| (SavedProtocol::new(*protocol), SavedOrigin::new(origin)))
                    .collect(),
                links: endpoint.links,
            });
        }
        let groups = groups.into_iter().map(|(profile, pods)| SavedGroup {
            pods,
            profile: SavedProfile {
                ingress: SavedFilter::new(&profile.ingress),
                egress: SavedFilter::new(&profile.egress),
            },
        });
        let peer_sets = plan
            .peer_sets
            .into_iter()
            .map(|(name, PeerSet { synced, members })| {
                (SavedSetName::new(&name), SavedSet { synced, members })
            });
        Self {
            mode: plan.modes.label.map(|mode| match mode {
                Mode::Enforce => SavedMode::Enforce,
                Mode::Audit => SavedMode::Audit,
                Mode::Off => SavedMode::Off,
            }),
            standing_by: plan.modes.stands_by(),
            writer: None,
            bound: None,
            lists_namespaces: false,
            node_addresses: plan.node_addresses,
            resolvers: plan.resolvers,
            peer_sets: peer_sets.collect(),
            groups: groups.collect(),
        }
    }

    /// The modes that are not saved come from `flags`.
    pub fn into_plan(self, flags: &Modes) -> NodePlan {
        let mut endpoints = BTreeMap::new();
        for group in self.groups {
            let profile = Arc::new(Profile {
                ingress: group.profile.ingress.into_model(),
                egress: group.profile.egress.into_model(),
            });
            for pod in group.pods {
                let endpoint = Endpoint {
                    pod: pod.pod.into_model(),
                    addresses: pod.addresses,
                    links: pod.links,
                    profile: profile.clone(),
                    node_local_dns: NodeLocalDns {
                        ports: pod.node_local_dns.map_or(Ports::NONE, SavedPorts::into_model),
                        admin_accepts: (pod.dns_admin_accepts.into_iter())
                            .map(|(protocol, origin)| (protocol.into_model(), origin.into_model()))
                            .collect(),
                    },
                };
                endpoints.insert(Uid::new(&pod.uid), endpoint);
            }
        }
        let peer_sets = self
            .peer_sets
            .into_iter()
            .map(|(name, SavedSet { synced, members })| (name.into_model(), PeerSet { synced, members }));
        NodePlan {
            revision: 0,
            resolvers: self.resolvers,
            modes: Modes {
                label: self.mode.map(|mode| match mode {
                    SavedMode::Enforce => Mode::Enforce,
                    SavedMode::Audit => Mode::Audit,
                    SavedMode::Off => Mode::Off,
                }),
                npm: if self.standing_by {
                    Npm::Enforcing
                } else {
                    Npm::Absent
                },
                ..flags.clone()
            },
            node_addresses: self.node_addresses,
            peer_sets: peer_sets.collect(),
            endpoints,
        }
    }

    pub fn remove_links(&mut self) {
        for pod in self.groups.iter_mut().flat_map(|group| &mut group.pods) {
            pod.links.clear();
        }
    }

    /// Removes these addresses from every pod and every peer set.
    pub fn remove_addresses(&mut self, removed: &BTreeSet<IpAddr>) {
        for pod in self.groups.iter_mut().flat_map(|group| &mut group.pods) {
            pod.addresses.retain(|address| !removed.contains(address));
        }
        for (_, set) in &mut self.peer_sets {
            set.members.retain(|address| !removed.contains(address));
        }
    }
}

impl SavedName {
    fn new(name: &ObjectName) -> Self {
        Self {
            namespace: name.namespace.clone(),
            name: name.name.clone(),
        }
    }

    fn into_model(self) -> ObjectName {
        ObjectName {
            namespace: self.namespace,
            name: self.name,
        }
    }
}

impl SavedSetName {
    fn new(name: &PeerSetName) -> Self {
        Self {
            selector: name.selector.clone(),
            port: match name.port {
                PeerPort::Irrelevant => SavedSetPort::Irrelevant,
                PeerPort::Number(number) => SavedSetPort::Number(number),
                PeerPort::Unknown => SavedSetPort::Unknown,
            },
        }
    }

    fn into_model(self) -> PeerSetName {
        PeerSetName {
            selector: self.selector,
            port: match self.port {
                SavedSetPort::Irrelevant => PeerPort::Irrelevant,
                SavedSetPort::Number(number) => PeerPort::Number(number),
                SavedSetPort::Unknown => PeerPort::Unknown,
            },
        }
    }
}

impl SavedFilter {
    fn new(filter: &Filter) -> Self {
        let mut saved = Self {
            tiers: Vec::new(),
            otherwise: match filter.otherwise {
                DefaultAction::NoOpinion => SavedDefault::NoOpinion,
                DefaultAction::Deny => SavedDefault::Deny,
            },
            other_tiers: Vec::new(),
        };
        let is_released =
            |rule: &Arc<Rule>| rule.action == Action::Accept && !matches!(rule.peers, Peers::Domains(_));
        for (position, tier) in filter.tiers.iter().enumerate() {
            let kind = match tier.kind {
                TierKind::NetworkPolicy if tier.rules.iter().all(is_released) => {
                    saved.tiers.push(SavedTier::new(tier));
                    continue;
                }
                TierKind::Admin => SavedTierKind::Admin,
                TierKind::NetworkPolicy => SavedTierKind::NetworkPolicy,
                TierKind::Baseline => SavedTierKind::Baseline,
            };
            let tier = SavedTier::new(tier);
            saved.other_tiers.push(OtherTier { position, kind, tier });
        }
        saved
    }

    fn into_model(self) -> Filter {
        let tiers = self.tiers.into_iter();
        let mut tiers: Vec<_> = tiers
            .map(|tier| tier.into_model(TierKind::NetworkPolicy))
            .collect();
        for OtherTier { position, kind, tier } in self.other_tiers {
            let kind = match kind {
                SavedTierKind::Admin => TierKind::Admin,
                SavedTierKind::NetworkPolicy => TierKind::NetworkPolicy,
                SavedTierKind::Baseline => TierKind::Baseline,
            };
            tiers.insert(position.min(tiers.len()), tier.into_model(kind));
        }
        Filter {
            tiers,
            otherwise: match self.otherwise {
                SavedDefault::NoOpinion => DefaultAction::NoOpinion,
                SavedDefault::Deny => DefaultAction::Deny,
            },
        }
    }
}

impl SavedTier {
    fn new(tier: &Tier) -> Self {
        Self {
            policies: tier.policies.iter().map(|name| SavedName::new(name)).collect(),
            rules: tier.rules.iter().map(|rule| SavedRule::new(rule)).collect(),
        }
    }

    fn into_model(self, kind: TierKind) -> Tier {
        Tier {
            kind,
            policies: self
                .policies
                .into_iter()
                .map(|name| Arc::new(name.into_model()))
                .collect(),
            rules: self
                .rules
                .into_iter()
                .map(|rule| Arc::new(rule.into_model()))
                .collect(),
        }
    }
}

impl SavedRule {
    fn new(rule: &Rule) -> Self {
        Self {
            action: match rule.action {
                Action::Accept => SavedAction::Allow,
                Action::Deny => SavedAction::Deny,
                Action::Pass => SavedAction::Pass,
            },
            peers: SavedPeers::new(&rule.peers),
            ports: SavedPorts::new(&rule.ports),
            origin: SavedOrigin::new(&rule.origin),
        }
    }

    fn into_model(self) -> Rule {
        Rule {
            action: match self.action {
                SavedAction::Allow => Action::Accept,
                SavedAction::Deny => Action::Deny,
                SavedAction::Pass => Action::Pass,
            },
            peers: self.peers.into_model(),
            ports: self.ports.into_model(),
            origin: self.origin.into_model(),
        }
    }
}

impl SavedOrigin {
    fn new(origin: &Origin) -> Self {
        Self {
            policy: SavedName::new(&origin.policy),
            rule: origin.rule,
        }
    }

    fn into_model(self) -> Origin {
        Origin {
            policy: Arc::new(self.policy.into_model()),
            rule: self.rule,
        }
    }
}

impl SavedProtocol {
    fn new(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
            Protocol::Sctp => Self::Sctp,
        }
    }

    fn into_model(self) -> Protocol {
        match self {
            Self::Tcp => Protocol::Tcp,
            Self::Udp => Protocol::Udp,
            Self::Sctp => Protocol::Sctp,
        }
    }
}

impl SavedPeers {
    fn new(peers: &Peers) -> Self {
        let (cidrs, sets) = match peers {
            Peers::Any => return Self::Any,
            Peers::Only { cidrs, sets } => (cidrs, sets),
            Peers::Domains(patterns) => return Self::Domains(patterns.clone()),
        };
        // Each IPv6 `except` leaves one range, but about a hundred CIDRs.
        let (cidrs, ranges) = if cidrs.cidr_count() > MAX_CIDRS.max(2 * cidrs.ranges().count()) {
            (
                Vec::new(),
                cidrs.ranges().map(|range| range.into_inner()).collect(),
            )
        } else {
            (cidrs.cidrs().collect(), Vec::new())
        };
        Self::Only {
            cidrs,
            ranges,
            sets: sets.iter().map(SavedSetName::new).collect(),
        }
    }

    fn into_model(self) -> Peers {
        let (cidrs, ranges, sets) = match self {
            Self::Any => return Peers::Any,
            Self::Only { cidrs, ranges, sets } => (cidrs, ranges, sets),
            Self::Domains(patterns) => return Peers::Domains(patterns),
        };
        let mut cidrs = AddressSet::from_iter(cidrs);
        for (first, last) in ranges {
            cidrs.insert_range(first..=last);
        }
        Peers::Only {
            cidrs,
            sets: sets.into_iter().map(SavedSetName::into_model).collect(),
        }
    }
}

impl SavedPorts {
    fn new(ports: &Ports) -> Self {
        let Ports::Only(protocols) = ports else {
            return Self::Any;
        };
        let entry = |(protocol, ports): (&Protocol, &PortSet)| {
            (
                SavedProtocol::new(*protocol),
                SavedPortList(ports.ranges().map(|range| range.into_inner()).collect()),
            )
        };
        Self::Only(protocols.iter().map(entry).collect())
    }

    fn into_model(self) -> Ports {
        let Self::Only(protocols) = self else {
            return Ports::Any;
        };
        let mut ports = Ports::NONE;
        for (protocol, SavedPortList(ranges)) in protocols {
            let protocol = protocol.into_model();
            for (first, last) in ranges {
                ports.insert(protocol, first..=last);
            }
        }
        ports
    }
}

impl From<SavedPortList> for String {
    fn from(list: SavedPortList) -> Self {
        let items = list.0.into_iter().map(|(first, last)| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        });
        items.collect::<Vec<_>>().join(",")
    }
}

impl TryFrom<String> for SavedPortList {
    type Error = InvalidPortRange;

    fn try_from(text: String) -> Result<Self, InvalidPortRange> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) if 0 < first && first <= last => Ok((first, last)),
                _ => Err(InvalidPortRange(item.into())),
            }
        };
        text.split(',').map(range).collect::<Result<_, _>>().map(Self)
    }
}
