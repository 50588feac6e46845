//! An endpoint as HNS reports it, with its policies sorted by who wrote them.

use std::net::IpAddr;
use std::time::Duration;

use fairlead_model::address::{AddressSet, parse_address, parse_cidr};
use fairlead_model::policy::Direction;
use fairlead_model::ports::PortSet;
use serde_json::Value;
use uuid::Uuid;

use crate::acl::{Acl, Acls, BAND, ID_PREFIX, INITIAL_FALLBACK_PRIORITY, Purpose, Traffic, direction_name};
use crate::json;

/// `doctor --hns` gives its scratch objects this name.
pub const PROBE_ENDPOINT_NAME: &str = "fairlead-doctor-scratch";

const NPM_PREFIX: &str = "azure-acl";
const NPM_BASE_PREFIX: &str = "azure-acl-base";
const REMOTE_FLAG: u64 = 1;
pub const ANY_PROTOCOL: u64 = 256;
/// These states are "attached" and "attached with sharing".
pub const LIVE_STATES: [u64; 2] = [2, 3];
pub(crate) const DETACHED: u64 = 4;
/// A detached or degraded endpoint can come back, but a destroyed one cannot.
pub(crate) const DESTROYED: u64 = 6;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    pub identity: Identity,
    /// The endpoint belongs to another node, to the host's link to a network container, or to `doctor --hns`.
    pub never_a_local_pod: bool,
    pub live: bool,
    /// These are the policies other than ACLs, as read.
    pub other_policies: Vec<Value>,
    /// This is every ACL, as read. The fields below group them by their writer.
    pub acls: Vec<RawAcl>,
    pub foreign: Vec<RawAcl>,
    pub npm: Vec<RawAcl>,
    /// Our writes keep NPM's ACLs, because the pod is not enforced or NPM is running.
    pub keeps_npm: bool,
    /// A failed write of ours removed these ACLs of other programs, and the next must put them back.
    pub lost: Vec<RawAcl>,
    pub ours: Acls,
    /// The fallback among `ours` is an initial ACL, made before the endpoint's other ACLs were known.
    pub has_initial_fallback: bool,
    /// Some ACL is marked as ours, but is not one that we would write.
    pub has_malformed: bool,
    /// HNS took this long to answer the read.
    pub read_took: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub addresses: Vec<IpAddr>,
    /// All the NICs of one pod share this.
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
        for policy in json::list(reply, "Policies") {
            endpoint.add(policy);
        }
        endpoint.claim_initial_fallback();
        endpoint
    }

    /// Azure CNI strips the initial fallback's `Id`, so we know it by its priority and by our other initial
    /// ACLs. The `Host` rules that came with it have no such mark, and stay as another program's would.
    fn claim_initial_fallback(&mut self) {
        let is_initial_acl = |acl: &RawAcl| {
            acl.id().is_empty() && acl.is_on_switch() && acl.is_in_our_band() && acl.as_ours().is_some()
        };
        if !self.acls.iter().any(is_initial_acl) {
            return;
        }
        for direction in Direction::BOTH {
            let is_fallback = |acl: &RawAcl| {
                acl.id().is_empty()
                    && acl.priority() == Some(INITIAL_FALLBACK_PRIORITY)
                    && acl.allows_all(direction)
            };
            if let Some(index) = self.foreign.iter().position(is_fallback) {
                self.foreign.remove(index);
                self.ours
                    .insert(Acl::for_all_traffic(direction, Purpose::Fallback));
                self.has_initial_fallback = true;
            }
        }
    }

    fn add(&mut self, policy: &Value) {
        if !json::is(policy, "Type", "ACL") {
            self.other_policies.push(policy.clone());
            return;
        }
        let acl = RawAcl(policy.clone());
        self.acls.push(acl.clone());
        if acl.id().starts_with(ID_PREFIX) || (acl.id().is_empty() && acl.is_in_our_band()) {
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

    /// Returns the ACLs of other programs that our writes must keep.
    pub fn surviving_acls(&self) -> Vec<RawAcl> {
        self.foreign
            .iter()
            .chain(&self.lost)
            .chain(&self.npm)
            .filter_map(|acl| self.carried(acl))
            .collect()
    }

    /// NPM's base rules come from no policy. They do what the CNI configuration does on other networks, so
    /// they outlast a takeover, without NPM's `Id`.
    fn carried(&self, acl: &RawAcl) -> Option<RawAcl> {
        if self.keeps_npm || !acl.id().starts_with(NPM_PREFIX) {
            return Some(acl.clone());
        }
        acl.id().starts_with(NPM_BASE_PREFIX).then(|| acl.without_id())
    }

    /// Returns those of `acls`, which are other programs', that the endpoint no longer has.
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
        !self.keeps_npm && !self.npm.is_empty()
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
    json::has_flag(reply, REMOTE_FLAG, "RemoteEndpoint")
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

    fn is_in_our_band(&self) -> bool {
        self.priority().is_some_and(|priority| BAND.contains(&priority))
    }

    /// An ACL that is not on the switch is in the Windows firewall.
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
        for part in parts.filter_map(Value::as_object_mut) {
            part.retain(|key, _| !key.eq_ignore_ascii_case("Id"));
        }
        Self(policy)
    }

    fn as_ours(&self) -> Option<Acl> {
        let fits = |purpose: &Purpose| {
            json::is(self.settings(), "Action", purpose.action())
                && self.is_on_switch() == (*purpose != Purpose::HostFallback)
                && (!self.is_on_switch() || self.priority() == purpose.priority())
        };
        Some(Acl {
            direction: self.direction()?,
            purpose: Purpose::ALL.into_iter().find(fits)?,
            traffic: self.traffic()?,
        })
    }

    /// Returns `None` if the ACL matches on something that [`Traffic`] cannot express.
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
