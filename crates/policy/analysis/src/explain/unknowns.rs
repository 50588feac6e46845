//! Finds where a guardrail's verdict depends on something that the input lacks.

use std::net::IpAddr;
use std::sync::LazyLock;

use fairlead_model::address::{AddressSet, Family, parse_cidr};
use fairlead_model::cluster_policy::ClusterPeer;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_engine::{Cluster, Connection, Reason, TrafficPeer, evaluate, networks_of};

use crate::ClusterView;

static USUAL_POD_RANGES: LazyLock<AddressSet> = LazyLock::new(|| {
    let ranges = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 198.18.0.0/15 fd00::/8";
    ranges
        .split(' ')
        .filter_map(|cidr| parse_cidr(cidr).ok())
        .collect()
});

/// An address that a server pod may get, and at which a `networks` peer would deny it.
pub(super) struct DeniedAddress {
    pub address: IpAddr,
    /// The rule denies every address of that family.
    pub is_certain: bool,
}

/// Returns `None` unless the server is a pod with no address yet, as in a manifest.
pub(super) fn denied_address(cluster: &Cluster<'_>, connection: &Connection<'_>) -> Option<DeniedAddress> {
    let TrafficPeer::Pod(server, None) = connection.to else {
        return None;
    };
    let mut found = Vec::new();
    for policy in cluster.cluster_policies() {
        for rule in policy
            .rules
            .egress
            .iter()
            .filter(|rule| rule.action == Action::Deny)
        {
            let networks = networks_of(rule);
            let usual = networks.intersection(&USUAL_POD_RANGES);
            // A single address is some host's, such as a metadata service.
            let Some(range) = usual.ranges().find(|range| range.start() != range.end()) else {
                continue;
            };
            let address = *range.start();
            let to = TrafficPeer::Pod(server, Some(address));
            if let Reason::Cluster(by) = evaluate(cluster, &Connection { to, ..*connection }).egress
                && *by.origin.policy == policy.name
                && by.origin.rule == rule.index
            {
                let family = AddressSet::all().of_family(Family::of(address));
                let is_certain = family.difference(&networks).is_empty();
                found.push(DeniedAddress { address, is_certain });
            }
        }
    }
    found.into_iter().max_by_key(|denied| denied.is_certain)
}

/// Workloads are often kept apart from their Namespace, by whose labels a guardrail may select them.
pub(super) fn unknown_labels(
    view: &ClusterView<'_>,
    pod: &Pod,
    peer: Option<&Pod>,
    direction: Direction,
) -> Option<String> {
    let is_unknown = |pod: &&Pod| view.undeclared_namespaces.contains(&pod.name.namespace);
    let cluster = &view.cluster;
    cluster.cluster_policies().iter().find_map(|policy| {
        let rules = &policy.rules[direction];
        let mut peers = rules.iter().flat_map(|rule| rule.listed_peers());
        let reads_peer = cluster.is_selected(&policy.subject, pod)
            && peers.any(|peer| matches!(peer, ClusterPeer::Pods(query) if query.reads_namespace_labels()));
        let subject = Some(pod).filter(|_| !rules.is_empty() && policy.subject.reads_namespace_labels());
        let unknown = subject
            .into_iter()
            .chain(peer.filter(|_| reads_peer))
            .find(is_unknown)?;
        Some(format!(
            "{} selects namespaces by label, but the input has no Namespace {}, so it is taken to have none.",
            policy.name, unknown.name.namespace
        ))
    })
}
