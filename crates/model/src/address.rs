//! IP addresses and CIDRs as Kubernetes stores them, and sets of IP addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use rangemap::RangeInclusiveSet;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("{0:?} is not an IP address")]
    Address(String),
    #[error("{0:?} is not a CIDR such as 192.0.2.0/24")]
    Cidr(String),
    #[error("{0:?} has no prefix length; for one address, write {0}/{1}")]
    NoPrefixLength(String, u8),
    #[error("{0:?} needs a prefix length from 0 to {1}")]
    PrefixLength(String, u8),
}

/// Reads an address as any API server would have: leading zeros mean nothing, and an IPv4-mapped
/// IPv6 address is IPv4.
pub fn parse_address(text: &str) -> Result<IpAddr, AddressError> {
    parse_as_written(text)
        .map(|ip| ip.to_canonical())
        .ok_or_else(|| AddressError::Address(text.into()))
}

/// Reads a CIDR with the leniency of [`parse_address`], and masks off its host bits.
pub fn parse_cidr(text: &str) -> Result<IpNet, AddressError> {
    let (address, length) = text.split_once('/').map_or((text, None), |(a, l)| (a, Some(l)));
    let address = parse_as_written(address).ok_or_else(|| AddressError::Cidr(text.into()))?;
    let bits = IpNet::from(address).max_prefix_len();
    let length = length.ok_or_else(|| AddressError::NoPrefixLength(text.into(), bits))?;
    let net = decimal(length).and_then(|length| match address.to_canonical() {
        IpAddr::V4(mapped) if address.is_ipv6() && length >= 96 => {
            IpNet::new(mapped.into(), length - 96).ok()
        }
        _ => IpNet::new(address, length).ok(),
    });
    net.map(|net| net.trunc())
        .ok_or_else(|| AddressError::PrefixLength(text.into(), bits))
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    text.parse()
        .ok()
        .or_else(|| without_leading_zeros(text).parse().ok())
}

/// The API server accepts any number of leading zeros, in the groups of either family.
fn without_leading_zeros(text: &str) -> String {
    let trim = |mut group| {
        while let Some(rest) = str::strip_prefix(group, '0')
            && rest.starts_with(|next: char| next.is_ascii_hexdigit())
        {
            group = rest;
        }
        group
    };
    text.split_inclusive([':', '.']).map(trim).collect()
}

/// Unlike `str::parse`, this refuses a leading `+`.
fn decimal(text: &str) -> Option<u8> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// A set of addresses of both families. Equal sets have one form, however they were built.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AddressSet {
    v4: RangeInclusiveSet<u32>,
    v6: RangeInclusiveSet<u128>,
}

impl AddressSet {
    pub fn all() -> Self {
        Self {
            v4: [0..=u32::MAX].into(),
            v6: [0..=u128::MAX].into(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.v4.contains(&address.into()),
            IpAddr::V6(address) => self.v6.contains(&address.into()),
        }
    }

    pub fn insert(&mut self, net: IpNet) {
        match net {
            IpNet::V4(net) => self.v4.insert(net.network().into()..=net.broadcast().into()),
            IpNet::V6(net) => self.v6.insert(net.network().into()..=net.broadcast().into()),
        }
    }

    pub fn remove(&mut self, net: IpNet) {
        match net {
            IpNet::V4(net) => self.v4.remove(net.network().into()..=net.broadcast().into()),
            IpNet::V6(net) => self.v6.remove(net.network().into()..=net.broadcast().into()),
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        self.v4.extend(other.v4.iter().cloned());
        self.v6.extend(other.v6.iter().cloned());
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        for range in other.v4.iter() {
            rest.v4.remove(range.clone());
        }
        for range in other.v6.iter() {
            rest.v6.remove(range.clone());
        }
        rest
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self {
            v4: self.v4.intersection(&other.v4).collect(),
            v6: self.v6.intersection(&other.v6).collect(),
        }
    }

    pub fn of_family(&self, family: Family) -> Self {
        let mut part = Self::default();
        match family {
            Family::V4 => part.v4.clone_from(&self.v4),
            Family::V6 => part.v6.clone_from(&self.v6),
        }
        part
    }

    /// The fewest ranges that make up the set, in order, IPv4 first. One range can take over 200 CIDRs.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> + '_ {
        let v4 = self.v4.iter();
        let v6 = self.v6.iter();
        v4.map(|r| IpAddr::V4((*r.start()).into())..=IpAddr::V4((*r.end()).into()))
            .chain(v6.map(|r| IpAddr::V6((*r.start()).into())..=IpAddr::V6((*r.end()).into())))
    }

    /// A range that is empty, or whose ends differ in family, adds nothing.
    pub fn insert_range(&mut self, range: RangeInclusive<IpAddr>) {
        match range.into_inner() {
            (IpAddr::V4(first), IpAddr::V4(last)) if first <= last => {
                self.v4.insert(first.into()..=last.into())
            }
            (IpAddr::V6(first), IpAddr::V6(last)) if first <= last => {
                self.v6.insert(first.into()..=last.into())
            }
            _ => {}
        }
    }

    /// The number of [`Self::cidrs`], which can be a hundred times that of the ranges.
    pub fn cidr_count(&self) -> usize {
        let count = |(first, last): (u128, u128)| {
            let Some(bit) = (first ^ last).checked_ilog2() else {
                return 1;
            };
            // Each side of the roundest address in the range takes one CIDR for each bit of its size.
            let middle = last >> bit << bit;
            match [middle - first, last - middle + 1] {
                sizes if sizes == [1 << bit; 2] => 1,
                [below, above] => (below.count_ones() + above.count_ones()) as usize,
            }
        };
        let v4 = self
            .v4
            .iter()
            .map(|range| ((*range.start()).into(), (*range.end()).into()));
        let v6 = self.v6.iter().map(|range| (*range.start(), *range.end()));
        v4.chain(v6).map(count).sum()
    }

    /// The fewest CIDRs that make up the set, in order, IPv4 first.
    pub fn cidrs(&self) -> impl Iterator<Item = IpNet> + '_ {
        let v4 = self
            .v4
            .iter()
            .flat_map(|r| Ipv4Subnets::new((*r.start()).into(), (*r.end()).into(), 0));
        let v6 = self
            .v6
            .iter()
            .flat_map(|r| Ipv6Subnets::new(Ipv6Addr::from(*r.start()), Ipv6Addr::from(*r.end()), 0));
        v4.map(IpNet::V4).chain(v6.map(IpNet::V6))
    }
}

impl<T: Into<IpNet>> FromIterator<T> for AddressSet {
    fn from_iter<I: IntoIterator<Item = T>>(nets: I) -> Self {
        let mut set = Self::default();
        for net in nets {
            set.insert(net.into());
        }
        set
    }
}

impl fmt::Display for AddressSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::write_list(f, self.cidrs())
    }
}

impl fmt::Debug for AddressSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(cidrs: &[&str], except: &[&str]) -> AddressSet {
        let mut set: AddressSet = cidrs.iter().map(|cidr| parse_cidr(cidr).unwrap()).collect();
        for cidr in except {
            set.remove(parse_cidr(cidr).unwrap());
        }
        set
    }

    #[test]
    fn reads_what_older_api_servers_stored() {
        for (written, meant) in [
            ("10.161.0.0/8", "10.0.0.0/8"),
            ("10.0.0.0/0", "0.0.0.0/0"),
            ("010.001.000.000/016", "10.1.0.0/16"),
            ("::ffff:192.0.2.9/120", "192.0.2.0/24"),
            ("::ffff:192.0.002.9/128", "192.0.2.9/32"),
            ("2001:DB8::1/32", "2001:db8::/32"),
            ("2001:00db8::/32", "2001:db8::/32"),
            ("2001:0000000db8:00000::/0032", "2001:db8::/32"),
            ("00000::0ffff:192.0.2.0000009/128", "192.0.2.9/32"),
        ] {
            assert_eq!(parse_cidr(written).unwrap().to_string(), meant);
        }
        assert_eq!(
            parse_address("::ffff:192.0.2.1").unwrap().to_string(),
            "192.0.2.1"
        );
    }

    #[test]
    fn refuses_malformed_cidrs_and_says_why() {
        for (written, cause) in [
            ("192.0.2.1", "write 192.0.2.1/32"),
            ("192.0.2.0/33", "from 0 to 32"),
            ("192.0.2.0/+8", "from 0 to 32"),
            ("::ffff:192.0.2.0/129", "from 0 to 128"),
            ("192.0.2/24", "is not a CIDR"),
            ("192.0.2.256/32", "is not a CIDR"),
            ("2001:10db8::/32", "is not a CIDR"),
            ("0x0c0.0.2.0/24", "is not a CIDR"),
            ("${NETWORK}", "is not a CIDR"),
            ("", "is not a CIDR"),
        ] {
            let error = parse_cidr(written).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn counts_the_cidrs_of_any_range() {
        assert_eq!(AddressSet::all().cidr_count(), 2);
        for (first, last) in (0..34).flat_map(|first| (0..34).map(move |last| (first, last))) {
            let range = IpAddr::from([192, 0, 2, first])..=IpAddr::from([192, 0, 2, last]);
            let mut set = AddressSet::default();
            set.insert_range(range.clone());
            assert!(set.ranges().eq((first <= last).then_some(range)));
            assert_eq!(set.cidr_count(), set.cidrs().count(), "{set}");
        }
    }

    #[test]
    fn prints_the_fewest_cidrs_up_to_the_edges_of_each_family() {
        assert_eq!(
            set(&["0.0.0.0/1", "128.0.0.0/1", "::/0"], &[]).to_string(),
            "0.0.0.0/0,::/0"
        );
        assert_eq!(
            set(&["0.0.0.0/0"], &["0.0.0.0/2"]).to_string(),
            "64.0.0.0/2,128.0.0.0/1"
        );
        assert_eq!(set(&["::/0"], &["::/2"]).to_string(), "4000::/2,8000::/1");
        for (all, edge, count) in [
            ("0.0.0.0/0", "0.0.0.0/32", 32),
            ("0.0.0.0/0", "255.255.255.255/32", 32),
            ("::/0", "::/128", 128),
            ("::/0", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128", 128),
        ] {
            for part in [set(&[all], &[edge]), set(&[edge], &[])] {
                assert_eq!(part.cidrs().collect::<AddressSet>(), part);
                assert_eq!(part.cidr_count(), part.cidrs().count());
            }
            assert_eq!(set(&[all], &[edge]).cidrs().count(), count);
        }
    }
}
