//! Ways to take an ACL apart.

use std::collections::BTreeSet;

use fairlead_model::address::AddressSet;
use fairlead_model::ports::{PortSet, Protocol};

use crate::acl::{Acl, Traffic};

/// Something that an HNS may lack altogether.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Feature {
    PortRange,
    Ipv6,
    Sctp,
}

pub(crate) type Features = BTreeSet<Feature>;

pub(crate) fn features(acl: &Acl) -> Features {
    let Traffic {
        protocol,
        ports,
        addresses,
    } = &acl.traffic;
    let uses = [
        (
            Feature::PortRange,
            ports
                .iter()
                .flat_map(PortSet::ranges)
                .any(|range| range.len() > 1),
        ),
        (
            Feature::Ipv6,
            addresses
                .iter()
                .flat_map(AddressSet::cidrs)
                .any(|cidr| cidr.addr().is_ipv6()),
        ),
        (Feature::Sctp, *protocol == Some(Protocol::Sctp.number())),
    ];
    uses.into_iter()
        .filter_map(|(feature, is_used)| is_used.then_some(feature))
        .collect()
}

/// Parts its single ports from its ranges. It has one protocol and one family already.
pub(crate) fn by_features(acl: &Acl) -> Vec<Acl> {
    let Some(ports) = &acl.traffic.ports else {
        return vec![acl.clone()];
    };
    let lists: (PortSet, PortSet) = ports.ranges().partition(|range| range.len() == 1);
    let lists = <[_; 2]>::from(lists)
        .into_iter()
        .filter(|ports| !ports.is_empty());
    lists
        .map(|ports| {
            acl.with(Traffic {
                ports: Some(ports),
                ..acl.traffic.clone()
            })
        })
        .collect()
}

/// Splits the longer list, or else a lone port range.
pub(super) fn halves(traffic: &Traffic) -> Option<[Traffic; 2]> {
    let cidrs: Vec<_> = traffic
        .addresses
        .iter()
        .flat_map(|addresses| addresses.cidrs())
        .collect();
    let mut ranges: Vec<_> = traffic.ports.iter().flat_map(PortSet::ranges).collect();
    if cidrs.len() > ranges.len().max(1) {
        let halves: [&[_]; 2] = cidrs.split_at(cidrs.len() / 2).into();
        return Some(halves.map(|half| Traffic {
            addresses: Some(half.iter().copied().collect()),
            ..traffic.clone()
        }));
    }
    if let [range] = &ranges[..]
        && range.start() < range.end()
    {
        let middle = range.start().midpoint(*range.end());
        ranges = vec![*range.start()..=middle, middle + 1..=*range.end()];
    }
    let halves: [&[_]; 2] = ranges.split_at(ranges.len() / 2).into();
    (ranges.len() > 1).then(|| {
        halves.map(|half| Traffic {
            ports: Some(half.iter().cloned().collect()),
            ..traffic.clone()
        })
    })
}
