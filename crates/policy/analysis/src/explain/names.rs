//! Evaluates connections to a host that is known only by its domain name, with no lookup.
//!
//! Such a host is taken to have a public address. There is an answer only if all of those get the same one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use fairlead_model::address::{AddressSet, Family, parse_cidr};
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::{
    Cluster, Connection, Lookup, TrafficPeer, Verdict, blocks_of, evaluate_after, has_port, networks_of,
};

use super::QueryError;
use crate::outside::partition;
use crate::text;

/// The documentation ranges count as public, since they stand in for public hosts.
static NOT_PUBLIC: LazyLock<AddressSet> = LazyLock::new(|| {
    let special = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 \
                   172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 ::/3 4000::/2 8000::/1";
    let cidrs = special.split(' ').filter_map(|cidr| parse_cidr(cidr).ok());
    cidrs.collect()
});

/// Returns an arbitrary public address in a family that the clients have.
pub(super) fn stand_in_address(clients: impl Iterator<Item = IpAddr>) -> IpAddr {
    let mut clients = clients.peekable();
    if clients.peek().is_some() && clients.all(|address| address.is_ipv6()) {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into()
    } else {
        Ipv4Addr::new(203, 0, 113, 1).into()
    }
}

/// An answer's addresses count for every name in its chain of aliases, so any of `names` may allow them.
pub(super) fn evaluate_names(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    names: &[String],
    is_through_service: bool,
) -> Verdict {
    let after = |domain_name| {
        let lookup = Lookup {
            domain_name,
            is_through_service,
        };
        evaluate_after(cluster, connection, lookup)
    };
    let mut verdicts = names.iter().map(|name| after(Some(name)));
    verdicts
        .find(|verdict| verdict.egress.allows())
        .unwrap_or_else(|| after(None))
}

/// Returns the addresses of the client's families that get the opposite answer from the destination of
/// `connection`, which is the stand-in for `host`.
pub(super) fn exceptions(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    host: &str,
    names: &[String],
) -> Result<AddressSet, QueryError> {
    let (Some(client), Some(stand_in)) = (connection.from.selectable_pod(), connection.to.address()) else {
        return Ok(AddressSet::default());
    };
    let mut reachable = AddressSet::default();
    for address in client.addresses.iter().chain([&stand_in]) {
        reachable.insert_all(&AddressSet::all().of_family(Family::of(*address)));
    }
    let allowed = allowed_addresses(cluster, connection, client, names).intersection(&reachable);
    let exceptions = if allowed.contains(stand_in) {
        reachable.difference(&allowed)
    } else {
        allowed.clone()
    };
    let public = exceptions.of_family(Family::of(stand_in)).difference(&NOT_PUBLIC);
    if public.is_empty() {
        return Ok(exceptions);
    }
    Err(QueryError::DependsOnAddress {
        name: host.into(),
        allowed: text::addresses(&allowed),
    })
}

fn allowed_addresses(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    client: &Pod,
    names: &[String],
) -> AddressSet {
    let namespaced = (cluster.isolating(client, Direction::Egress)).flat_map(|(_, rules)| rules);
    let mut sets = vec![AddressSet::all()];
    sets.extend(
        namespaced
            .filter(|rule| has_port(rule, connection))
            .map(blocks_of),
    );
    let guardrails = (cluster.cluster_policies().iter())
        .filter(|policy| cluster.is_selected(&policy.subject, client))
        .flat_map(|policy| &policy.rules.egress)
        .filter(|rule| rule.ports.contains(connection.protocol, connection.port));
    sets.extend(guardrails.map(networks_of));

    let mut allowed = AddressSet::default();
    for part in partition(&Vec::from_iter(&sets)).into_values() {
        let is_allowed = part.ranges().next().is_some_and(|range| {
            let to = TrafficPeer::Outside(*range.start());
            let verdict = evaluate_names(cluster, &Connection { to, ..*connection }, names, false);
            verdict.egress.allows()
        });
        if is_allowed {
            allowed.insert_all(&part);
        }
    }
    allowed
}
