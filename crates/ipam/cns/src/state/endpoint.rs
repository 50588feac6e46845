//! One sandbox's endpoint record. The state file and the endpoint routes share this format.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use fairlead_model::{FieldError, ObjectName};
use ipnet::IpNet;
use serde::Serialize;

use super::is_infra;
use crate::go::{self, Fields, JsonError, Networks, Struct};

/// `azure-vnet` asks for addresses under an empty name, and later calls the interface this.
pub(super) const FIRST_INTERFACE: &str = "eth0";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Endpoint {
    #[serde(rename = "PodName")]
    pub pod_name: String,
    #[serde(rename = "PodNamespace")]
    pub pod_namespace: String,
    #[serde(rename = "IfnameToIPMap")]
    pub interfaces: BTreeMap<String, Interface>,
    #[serde(flatten)]
    unknown: Fields,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Interface {
    #[serde(rename = "IPv4")]
    ipv4: Networks,
    #[serde(rename = "IPv6", skip_serializing_if = "Networks::is_empty")]
    ipv6: Networks,
    #[serde(rename = "HnsEndpointID", skip_serializing_if = "String::is_empty")]
    pub hns_endpoint_id: String,
    #[serde(rename = "HnsNetworkID", skip_serializing_if = "String::is_empty")]
    pub hns_network_id: String,
    #[serde(rename = "HostVethName", skip_serializing_if = "String::is_empty")]
    pub host_veth_name: String,
    #[serde(rename = "MacAddress", skip_serializing_if = "String::is_empty")]
    pub mac_address: String,
    #[serde(rename = "NetworkContainerID", skip_serializing_if = "String::is_empty")]
    pub network_container_id: String,
    #[serde(rename = "NICType")]
    pub nic_type: String,
    #[serde(flatten)]
    unknown: Fields,
}

/// What the stateless plugin reports about a sandbox's interfaces once it has created them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update(BTreeMap<String, Interface>);

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error("an interface has no name")]
    NoName,
    #[error("{0:?} needs a NICType, HostVethName, HnsEndpointID or MacAddress")]
    NoDetails(String),
}

impl Update {
    /// Parses the body of a PATCH.
    pub fn parse(body: &[u8]) -> Result<Self, UpdateError> {
        let interfaces: BTreeMap<String, Interface> = go::parse(body)?;
        for (name, it) in &interfaces {
            if name.is_empty() {
                return Err(UpdateError::NoName);
            }
            if [
                &it.nic_type,
                &it.host_veth_name,
                &it.hns_endpoint_id,
                &it.mac_address,
            ] == [""; 4]
            {
                return Err(UpdateError::NoDetails(name.clone()));
            }
        }
        Ok(Self(interfaces))
    }

    pub fn interfaces(&self) -> &BTreeMap<String, Interface> {
        &self.0
    }
}

impl Endpoint {
    pub fn pod(&self) -> Option<ObjectName> {
        crate::pod(&self.pod_namespace, &self.pod_name)
    }

    /// Returns the addresses that come from the node's pool.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let infra = self.interfaces.values().filter(|interface| interface.is_infra());
        infra
            .flat_map(Interface::networks)
            .map(|network| network.addr())
            .collect()
    }

    pub(super) fn set_pod_if_unknown(&mut self, pod: Option<&ObjectName>) {
        if self.pod_name.is_empty() {
            let (namespace, name) = crate::namespace_and_name(pod);
            self.pod_namespace = namespace.into();
            self.pod_name = name.into();
        }
    }

    /// The empty name and `eth0` mean the same interface.
    pub(super) fn add(&mut self, name: &str, network: IpNet) {
        let other_name = match name {
            "" => FIRST_INTERFACE,
            FIRST_INTERFACE => "",
            _ => name,
        };
        let known = [name, other_name]
            .into_iter()
            .find(|name| self.interfaces.contains_key(*name));
        let interface = self.interfaces.entry(known.unwrap_or(name).into()).or_default();
        if !interface.is_infra() {
            // Otherwise the address would have no owner after a restart.
            *interface = Interface::default();
        }
        interface.family(network).push(network);
    }

    pub(super) fn remove(&mut self, unwanted: impl Fn(IpAddr) -> bool) {
        for interface in self
            .interfaces
            .values_mut()
            .filter(|interface| interface.is_infra())
        {
            for list in [&mut interface.ipv4.0, &mut interface.ipv6.0] {
                list.retain(|network| !unwanted(network.addr()));
            }
        }
    }

    /// Fields that are not empty overwrite the old ones. An update never takes an address from its owner: an
    /// assigned address stays, and one that is `taken` by another record is not added.
    pub(super) fn apply(&mut self, update: Update, taken: &BTreeSet<IpAddr>) {
        for (name, mut new) in update.0 {
            // CNS does not start from a record with two addresses of a family, or with one twice.
            let mut families: BTreeSet<_> = self.addresses().iter().map(IpAddr::is_ipv4).collect();
            let mut interface = self.take_interface(&name, &new);
            if is_infra(&new.nic_type) != interface.is_infra() && interface.networks().next().is_some() {
                // That would move its addresses into or out of the pool.
                new.nic_type.clear();
            }
            interface.merge_details(&mut new);
            if interface.is_infra() {
                for network in new.networks() {
                    if !taken.contains(&network.addr()) && families.insert(network.addr().is_ipv4()) {
                        interface.family(network).push(network);
                    }
                }
            } else {
                for (old, new) in [(&mut interface.ipv4, new.ipv4), (&mut interface.ipv6, new.ipv6)] {
                    if !new.is_empty() {
                        *old = new;
                    }
                }
            }
            self.interfaces.insert(name, interface);
        }
    }

    /// The interface with the empty name is renamed by an update for `eth0`, or by any update that lists its
    /// address.
    fn take_interface(&mut self, name: &str, new: &Interface) -> Interface {
        let is_meant = |unnamed: &Interface| {
            name == FIRST_INTERFACE
                || unnamed
                    .networks()
                    .any(|old| new.networks().any(|it| it.addr() == old.addr()))
        };
        let renamed = !self.interfaces.contains_key(name) && self.interfaces.get("").is_some_and(is_meant);
        self.interfaces
            .remove(if renamed { "" } else { name })
            .unwrap_or_default()
    }
}

impl Interface {
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.ipv4.0.iter().chain(&self.ipv6.0).copied()
    }

    fn is_infra(&self) -> bool {
        is_infra(&self.nic_type)
    }

    fn family(&mut self, of: IpNet) -> &mut Vec<IpNet> {
        if of.addr().is_ipv4() {
            &mut self.ipv4.0
        } else {
            &mut self.ipv6.0
        }
    }

    fn merge_details(&mut self, new: &mut Self) {
        for (old, new) in [
            (&mut self.hns_endpoint_id, &mut new.hns_endpoint_id),
            (&mut self.hns_network_id, &mut new.hns_network_id),
            (&mut self.host_veth_name, &mut new.host_veth_name),
            (&mut self.mac_address, &mut new.mac_address),
            (&mut self.network_container_id, &mut new.network_container_id),
            (&mut self.nic_type, &mut new.nic_type),
        ] {
            if !new.is_empty() {
                *old = mem::take(new);
            }
        }
    }
}

impl Struct for Endpoint {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        Ok(Self {
            pod_name: fields.take("PodName")?,
            pod_namespace: fields.take("PodNamespace")?,
            interfaces: fields.take("IfnameToIPMap")?,
            unknown: fields,
        })
    }
}

impl Struct for Interface {
    fn read(mut fields: Fields) -> Result<Self, FieldError> {
        Ok(Self {
            ipv4: fields.take("IPv4")?,
            ipv6: fields.take("IPv6")?,
            hns_endpoint_id: fields.take("HnsEndpointID")?,
            hns_network_id: fields.take("HnsNetworkID")?,
            host_veth_name: fields.take("HostVethName")?,
            mac_address: fields.take("MacAddress")?,
            network_container_id: fields.take("NetworkContainerID")?,
            nic_type: fields.take("NICType")?,
            unknown: fields,
        })
    }
}
