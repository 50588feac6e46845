//! An endpoint as HNS reports it, with its policies sorted by who wrote them.

use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::address::{AddressSet, parse_address, parse_cidr};
use fairlead_model::policy::Direction;
use fairlead_model::ports::PortSet;
use serde_json::Value;
use uuid::Uuid;

use crate::acl::{Acl, Acls, BAND, BIRTH_FALLBACK_PRIORITY, ID_PREFIX, Purpose, Traffic, direction_name};
use crate::json;

/// The name of the scratch objects that `doctor --hns` creates.
pub const PROBE_ENDPOINT_NAME: &str = "fairlead-doctor-scratch";

const NPM_PREFIX: &str = "azure-acl";
const NPM_BASE_PREFIX: &str = "azure-acl-base";
const REMOTE_FLAG: u64 = 1;
pub const ANY_PROTOCOL: u64 = 256;
/// Attached, and attached with sharing.
pub const LIVE_STATES: [u64; 2] = [2, 3];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    pub identity: Identity,
    /// Another node's, the host's link to a network container, or that of `doctor --hns`.
    pub never_a_local_pod: bool,
    pub live: bool,
    /// Policies that are no ACLs, as read.
    pub other_policies: Vec<Value>,
    /// Every ACL, as read. The fields below sort them.
    pub acls: Vec<RawAcl>,
    pub foreign: Vec<RawAcl>,
    pub npm: Vec<RawAcl>,
    /// NPM's ACLs count as anyone else's, since the pod is not enforced or NPM is running.
    pub spares_npm: bool,
    /// Others' ACLs that a failed write of ours took away, and that the next must put back.
    pub lost: Vec<RawAcl>,
    pub ours: Acls,
    /// The fallback among `ours` was handed out before the endpoint's other ACLs could be known.
    pub has_birth_fallback: bool,
    /// Some ACL is marked as ours, yet is nothing that we would write.
    pub has_malformed: bool,
    /// How long HNS took to report this.
    pub read_took: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub addresses: Vec<IpAddr>,
    /// Shared by all the NICs of one pod.
    pub sandbox: Option<Uuid>,
}

impl Endpoint {
    pub fn parse(reply: &Value) -> Self {
        let configurations = json::list(reply, "IpConfigurations").iter();
        let identity = Identity {
            addresses: configurations
                .filter_map(|entry| parse_address(json::text(entry, "IpAddress")).ok())
                .collect(),
            sandbox: json::text(reply, "HostComputeNamespace")
                .parse()
                .ok()
                .filter(|id: &Uuid| !id.is_nil()),
        };
        let mut endpoint = Self {
            identity,
            never_a_local_pod: is_remote(reply)
                || json::text(reply, "Name").starts_with("HostNCApipaEndpoint-")
                || json::text(reply, "Name") == PROBE_ENDPOINT_NAME,
            // The listing has filtered on the state, which a reply need not repeat.
            live: json::number(reply, "State").is_none_or(|state| state == 0 || LIVE_STATES.contains(&state)),
            ..Self::default()
        };
        json::list(reply, "Policies")
            .iter()
            .for_each(|policy| endpoint.add(policy));
        endpoint.claim_birth_fallback();
        endpoint
    }

    /// Azure CNI strips its `Id`, so it is known by its priority and by our Block beside it. The
    /// `Host` rules that came with it have no such mark, and stay as anyone else's would.
    fn claim_birth_fallback(&mut self) {
        let is_unnamed_block = |acl: &RawAcl| {
            acl.id().is_empty() && acl.as_ours().is_some_and(|ours| ours.purpose == Purpose::Block)
        };
        if !self.acls.iter().any(is_unnamed_block) {
            return;
        }
        for direction in Direction::BOTH {
            let is_fallback = |acl: &RawAcl| {
                acl.id().is_empty()
                    && acl.priority() == Some(BIRTH_FALLBACK_PRIORITY)
                    && acl.allows_all(direction)
            };
            if let Some(index) = self.foreign.iter().position(is_fallback) {
                self.foreign.remove(index);
                self.ours
                    .insert(Acl::for_all_traffic(direction, Purpose::Fallback));
                self.has_birth_fallback = true;
            }
        }
    }

    fn add(&mut self, policy: &Value) {
        if !json::is(policy, "Type", "ACL") {
            return self.other_policies.push(policy.clone());
        }
        let acl = RawAcl(policy.clone());
        self.acls.push(acl.clone());
        let in_our_band = acl.priority().is_some_and(|priority| BAND.contains(&priority));
        if acl.id().starts_with(ID_PREFIX) || (acl.id().is_empty() && in_our_band) {
            match acl.as_ours() {
                Some(ours) => _ = self.ours.insert(ours),
                None => self.has_malformed = true,
            }
        } else if acl.id().starts_with(NPM_PREFIX) {
            self.npm.push(acl);
        } else {
            self.foreign.push(acl);
        }
    }

    /// The ACLs of others that our writes must carry.
    pub fn surviving_acls(&self) -> Vec<RawAcl> {
        self.foreign
            .iter()
            .chain(&self.lost)
            .chain(&self.npm)
            .filter_map(|acl| self.carried(acl))
            .collect()
    }

    /// NPM's base rules are no policy: they are what the CNI configuration gives other networks, so
    /// they outlast a take-over, without NPM's `Id`.
    fn carried(&self, acl: &RawAcl) -> Option<RawAcl> {
        if self.spares_npm || !acl.id().starts_with(NPM_PREFIX) {
            return Some(acl.clone());
        }
        acl.id().starts_with(NPM_BASE_PREFIX).then(|| acl.without_id())
    }

    /// Those of others' ACLs that the endpoint no longer has.
    pub fn missing(&self, acls: &[RawAcl]) -> Vec<RawAcl> {
        let mut acls: Vec<_> = acls.iter().filter_map(|acl| self.carried(acl)).collect();
        for held in self.surviving_acls().iter().map(RawAcl::without_id) {
            if let Some(index) = acls.iter().position(|acl| acl.without_id() == held) {
                acls.remove(index);
            }
        }
        acls
    }

    pub fn has_npm_to_remove(&self) -> bool {
        !self.spares_npm && !self.npm.is_empty()
    }

    pub fn has_ours(&self) -> bool {
        !self.ours.is_empty() || self.has_malformed
    }

    pub fn is_blocked_by_us(&self, direction: Direction) -> bool {
        self.ours
            .contains(&Acl::for_all_traffic(direction, Purpose::Block))
    }

    pub fn is_isolated_by_npm(&self) -> bool {
        Direction::BOTH
            .into_iter()
            .any(|direction| self.is_blocked_by_npm(direction))
    }

    pub fn is_blocked_by_npm(&self, direction: Direction) -> bool {
        self.npm.iter().any(|acl| acl.blocks_all(direction))
    }
}

pub fn is_remote(reply: &Value) -> bool {
    match json::number(reply, "Flags") {
        Some(flags) => flags & REMOTE_FLAG != 0,
        None => json::get(reply, "Flags")
            .to_string()
            .to_lowercase()
            .contains("remoteendpoint"),
    }
}

/// An ACL policy exactly as read, unknown fields included.
#[derive(Clone, Debug, PartialEq)]
pub struct RawAcl(pub Value);

impl RawAcl {
    pub fn priority(&self) -> Option<u64> {
        json::number(self.settings(), "Priority").filter(|priority| *priority != 0)
    }

    pub fn allows(&self) -> bool {
        json::is(self.settings(), "Action", "Allow")
    }

    /// Otherwise it is for the Windows firewall.
    pub fn is_on_switch(&self) -> bool {
        !json::is(self.settings(), "RuleType", "Host")
    }

    pub fn direction(&self) -> Option<Direction> {
        Direction::BOTH
            .into_iter()
            .find(|direction| json::is(self.settings(), "Direction", direction_name(*direction)))
    }

    pub fn blocks_all(&self, direction: Direction) -> bool {
        json::is(self.settings(), "Action", "Block") && self.matches_all(direction)
    }

    pub fn allows_all(&self, direction: Direction) -> bool {
        self.allows() && self.matches_all(direction)
    }

    fn matches_all(&self, direction: Direction) -> bool {
        self.is_on_switch()
            && self.direction() == Some(direction)
            && self.traffic() == Some(Traffic::default())
    }

    pub fn settings(&self) -> &Value {
        json::get(&self.0, "Settings")
    }

    pub fn id(&self) -> &str {
        json::text(self.settings(), "Id")
    }

    fn without_id(&self) -> Self {
        let mut policy = self.0.clone();
        let parts = policy
            .as_object_mut()
            .into_iter()
            .flat_map(|policy| policy.values_mut());
        parts
            .filter_map(Value::as_object_mut)
            .for_each(|part| part.retain(|key, _| !key.eq_ignore_ascii_case("Id")));
        Self(policy)
    }

    fn as_ours(&self) -> Option<Acl> {
        let fits = |purpose: &Purpose| {
            json::is(self.settings(), "Action", purpose.action())
                && self.is_on_switch() == (*purpose != Purpose::HostFallback)
                && (!self.is_on_switch() || self.priority() == purpose.priority())
        };
        let purpose = match Purpose::ALL.into_iter().find(fits)? {
            Purpose::Pods(_) => Purpose::Pods(Purpose::tag_in(self.id())),
            other => other,
        };
        Some(Acl {
            direction: self.direction()?,
            purpose,
            traffic: self.traffic()?,
        })
    }

    /// `None` if it matches on something that [`Traffic`] cannot express.
    fn traffic(&self) -> Option<Traffic> {
        let field =
            |key| Some(json::text(self.settings(), key).replace(' ', "")).filter(|text| !text.is_empty());
        let (destination_ports, source_ports) = match self.direction()? {
            Direction::Ingress => ("LocalPorts", "RemotePorts"),
            Direction::Egress => ("RemotePorts", "LocalPorts"),
        };
        if field("LocalAddresses").or(field(source_ports)).is_some() {
            return None;
        }
        let protocol = match json::number(self.settings(), "Protocols") {
            Some(ANY_PROTOCOL) => None,
            Some(number) => Some(number.try_into().ok()?),
            None if field("Protocols").is_none() => None,
            None => return None,
        };
        let ports: Option<PortSet> = field(destination_ports)
            .map(|list| list.parse())
            .transpose()
            .ok()?;
        let entry = |entry: &str| {
            parse_address(entry)
                .map(Into::into)
                .or_else(|_| parse_cidr(entry))
        };
        let addresses = field("RemoteAddresses")
            .map(|list| list.split(',').map(entry).collect::<Result<AddressSet, _>>());
        Some(Traffic {
            protocol,
            ports: ports.filter(|ports| !ports.is_all()),
            addresses: addresses.transpose().ok()?,
        })
    }
}
