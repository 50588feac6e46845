//! Turns the status of a NodeNetworkConfig (NNC), or the pod CIDRs of a Node, into a [`PoolConfig`].

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;

use crate::FieldError;
use crate::network::PoolConfigRules;
use crate::pool_config::{Block, Container, Kind, PoolConfig, Scaling, Subnet};

/// Each field is valid, and so is each container. Whether they fit together is not yet known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NncStatus {
    pub containers: Vec<NncContainer>,
    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NncContainer {
    /// Its blocks are still empty, because they depend on the operating system and on the other containers.
    pub container: Container,
    /// A static container's `primaryIP`.
    pub primary_block: Option<AssignedCidr>,
    pub assignments: Vec<AssignedCidr>,
    /// Its node's and gateways' addresses, and a dynamic container's own.
    pub reserved: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignedCidr {
    /// The field path, for error messages.
    pub field: String,
    pub name: Option<String>,
    pub cidr: IpNet,
}

impl NncStatus {
    pub(crate) fn pool_config(&self, rules: PoolConfigRules) -> Result<PoolConfig, FieldError> {
        let mut nnc_containers = self.containers.clone();
        for nnc in &mut nnc_containers {
            nnc.apply_rules(rules);
        }
        let is_dynamic = nnc_containers
            .iter()
            .any(|nnc| nnc.container.kind == Kind::Dynamic);
        Ok(PoolConfig {
            containers: lay_out(nnc_containers)?,
            scaling: is_dynamic.then(|| self.scaling.clone()),
        })
    }
}

impl PoolConfig {
    /// As `host-local` lays out a subnet: the first address after the network's is the gateway.
    pub fn of_pod_cidrs(cidrs: &[IpNet]) -> Result<Self, FieldError> {
        if cidrs.is_empty() {
            return Err(FieldError::new("spec.podCIDRs", "the Node has none"));
        }
        let nnc_containers = cidrs
            .iter()
            .enumerate()
            .map(|(index, cidr)| of_pod_cidr(index, cidr.trunc()));
        Ok(Self {
            containers: lay_out(nnc_containers.collect::<Result<_, _>>()?)?,
            scaling: None,
        })
    }
}

fn of_pod_cidr(index: usize, cidr: IpNet) -> Result<NncContainer, FieldError> {
    let field = format!("spec.podCIDRs[{index}]");
    let gateway = first_host(cidr)
        .filter(|_| cidr.prefix_len() + 2 <= cidr.max_prefix_len())
        .ok_or_else(|| FieldError::new(&field, format!("{cidr} has no room for a gateway and a pod")))?;
    let broadcast = Some(cidr.broadcast()).filter(IpAddr::is_ipv4);
    Ok(NncContainer {
        container: Container {
            id: cidr.to_string(),
            kind: Kind::PodCidr,
            version: 0,
            blocks: Vec::new(),
            primary: Subnet {
                address: cidr,
                gateway: Some(gateway),
            },
            primary_v6: None,
            node_ip: None,
            mac_address: String::new(),
            status: String::new(),
            subnet_name: String::new(),
            subnet_arm_id: String::new(),
        },
        primary_block: Some(AssignedCidr {
            field,
            name: None,
            cidr,
        }),
        assignments: Vec::new(),
        reserved: [cidr.network(), gateway].into_iter().chain(broadcast).collect(),
    })
}

impl NncContainer {
    fn apply_rules(&mut self, rules: PoolConfigRules) {
        for assigned in self
            .assignments
            .iter_mut()
            .filter(|assigned| assigned.cidr.addr().is_ipv6())
        {
            let length = assigned.cidr.prefix_len().max(rules.ipv6_prefix_clamp.min(128));
            assigned.cidr = IpNet::new(assigned.cidr.addr(), length).unwrap_or(assigned.cidr);
        }
        let Some(primary) = self.primary_block.as_ref().filter(|_| rules.windows) else {
            return;
        };
        let last = self.assignments.last().unwrap_or(primary);
        self.reserved
            .extend([primary.cidr.network(), last.cidr.broadcast()]);
        self.container.mac_address.clear();
        let gateway = &mut self.container.primary.gateway;
        if self.container.kind == Kind::Overlay && gateway.is_none() {
            *gateway = first_host(primary.cidr);
            self.reserved.extend(*gateway);
        }
    }
}

fn lay_out(nnc_containers: Vec<NncContainer>) -> Result<Vec<Arc<Container>>, FieldError> {
    let reserved: BTreeSet<_> = nnc_containers
        .iter()
        .flat_map(|nnc| &nnc.reserved)
        .copied()
        .collect();
    let mut containers: Vec<_> = nnc_containers.iter().map(|nnc| nnc.container.clone()).collect();
    for (index, assigned) in disjoint_cidrs(&nnc_containers)? {
        let blocks = without(assigned.cidr, &reserved).into_iter();
        containers[index].blocks.extend(blocks.map(|addresses| Block {
            name: assigned.name.clone(),
            addresses,
        }));
    }
    Ok(containers.into_iter().map(Arc::new).collect())
}

/// Returns the CIDRs in the order of their addresses, each with the index of its container.
fn disjoint_cidrs(nnc_containers: &[NncContainer]) -> Result<Vec<(usize, &AssignedCidr)>, FieldError> {
    let mut by_cidr: BTreeMap<IpNet, Vec<_>> = BTreeMap::new();
    for (index, nnc) in nnc_containers.iter().enumerate() {
        for assigned in nnc.primary_block.iter().chain(&nnc.assignments) {
            by_cidr.entry(assigned.cidr).or_default().push((index, assigned));
        }
    }
    // CIDRs overlap only by nesting, and an outer one sorts first.
    let mut disjoint: Vec<(usize, &AssignedCidr)> = Vec::new();
    for (index, assigned) in by_cidr.into_values().flatten() {
        let cidr = assigned.cidr;
        let refuse = |cause| Err(FieldError::new(&assigned.field, cause));
        let first = cidr.network();
        if first.is_unspecified() || first.is_loopback() || first.is_multicast() {
            return refuse(format!("{cidr} has addresses that no pod can use"));
        }
        match disjoint.last().filter(|(_, outer)| outer.cidr.contains(&cidr)) {
            None => disjoint.push((index, assigned)),
            // A repeat within one container is harmless, unless it gives the address a second name.
            Some((owner, _)) if *owner == index && assigned.name.is_none() => {}
            Some((_, outer)) => return refuse(format!("{cidr} overlaps {} in {}", outer.cidr, outer.field)),
        }
    }
    Ok(disjoint)
}

fn without(cidr: IpNet, reserved: &BTreeSet<IpAddr>) -> Vec<RangeInclusive<IpAddr>> {
    let mut ranges = Vec::new();
    let mut start = Some(cidr.network());
    let end = cidr.broadcast();
    for &hole in reserved.range(cidr.network()..=end) {
        ranges.extend(start.zip(step(hole, -1)));
        start = step(hole, 1);
    }
    ranges.extend(start.zip(Some(end)));
    ranges
        .into_iter()
        .filter(|(first, last)| first <= last)
        .map(|(first, last)| first..=last)
        .collect()
}

fn first_host(cidr: IpNet) -> Option<IpAddr> {
    step(cidr.network(), 1).filter(|address| cidr.contains(address))
}

fn step(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => Ipv4Addr::from(address.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(address) => Ipv6Addr::from(address.to_bits().checked_add_signed(by.into())?).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool_config(cidrs: &[&str]) -> Result<PoolConfig, String> {
        let cidrs: Vec<_> = cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
        PoolConfig::of_pod_cidrs(&cidrs).map_err(|error| error.to_string())
    }

    #[test]
    fn pod_cidrs_are_laid_out_as_by_host_local() {
        let config = pool_config(&["2001:db8:0:1::/64", "198.18.1.7/24", "192.0.2.4/30"]).unwrap();
        let describe = |container: &Arc<Container>| {
            assert_eq!(container.kind, Kind::PodCidr);
            let [
                Block {
                    name: None,
                    addresses,
                },
            ] = &container.blocks[..]
            else {
                panic!("{container:?}")
            };
            let Subnet { address, gateway } = container.primary;
            format!(
                "{} {addresses:?}/{} via {}",
                container.id,
                address.prefix_len(),
                gateway.unwrap()
            )
        };
        assert_eq!(
            config.containers.iter().map(describe).collect::<Vec<_>>(),
            [
                "2001:db8:0:1::/64 2001:db8:0:1::2..=2001:db8:0:1:ffff:ffff:ffff:ffff/64 via 2001:db8:0:1::1",
                "198.18.1.0/24 198.18.1.2..=198.18.1.254/24 via 198.18.1.1",
                "192.0.2.4/30 192.0.2.6..=192.0.2.6/30 via 192.0.2.5",
            ]
        );
        assert_eq!(config.scaling, None);
    }

    #[test]
    fn a_pod_cidr_that_cannot_serve_is_named() {
        for (cidrs, message) in [
            (&[][..], "spec.podCIDRs: the Node has none"),
            (&["192.0.2.0/31"], "spec.podCIDRs[0]: 192.0.2.0/31 has no room"),
            (
                &["192.0.2.0/24", "2001:db8::/128"],
                "spec.podCIDRs[1]: 2001:db8::/128 has no room",
            ),
            (
                &["0.0.0.0/0"],
                "spec.podCIDRs[0]: 0.0.0.0/0 has addresses that no pod can use",
            ),
            (
                &["192.0.2.0/24", "192.0.2.0/24"],
                "spec.podCIDRs[1]: 192.0.2.0/24 overlaps",
            ),
            (
                &["192.0.2.0/25", "192.0.2.0/24"],
                "spec.podCIDRs[0]: 192.0.2.0/25 overlaps 192.0.2.0/24 in",
            ),
        ] {
            let error = pool_config(cidrs).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
