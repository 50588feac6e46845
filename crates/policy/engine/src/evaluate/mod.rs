//! The reference evaluator: it decides one connection straight from the policies, without the index.
//!
//! Each direction is judged alone: by the Admin tier, then by NetworkPolicy if that isolates the pod, and else by
//! the Baseline tier. What none of them decides is allowed.
//!
//! Where Kubernetes leaves the choice, `hostNetwork` pods are neither subjects nor selector peers, an `ipBlock`
//! matches pods by their address, and a pod's own node can always reach it. Named ports are looked up on the
//! destination pod.

mod cluster;
mod matching;
mod pod_rules;

use std::net::IpAddr;

use fairlead_model::cluster_policy::ClusterTier;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, Direction, Origin};
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, dns};

pub use self::cluster::Cluster;
pub use self::matching::{blocks_of, has_peer, has_port, networks_of};
pub(crate) use self::pod_rules::PodRules;

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum TrafficPeer<'a> {
    /// A pod without an address, as in a manifest, lies only in blocks that leave no address out.
    Pod(&'a Pod, Option<IpAddr>),
    Node(&'a str, IpAddr),
    /// A local address of the other end's node, which its Node object does not report.
    NodeLocal(IpAddr),
    Outside(IpAddr),
}

impl<'a> TrafficPeer<'a> {
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Pod(_, address) => address,
            Self::Node(_, address) | Self::NodeLocal(address) | Self::Outside(address) => Some(address),
        }
    }

    pub fn selectable_pod(self) -> Option<&'a Pod> {
        match self {
            Self::Pod(pod, _) => pod.is_on_pod_network().then_some(pod),
            Self::Node(..) | Self::NodeLocal(_) | Self::Outside(_) => None,
        }
    }

    fn is_node_of(self, pod: &Pod) -> bool {
        let node = match self {
            Self::Pod(other, _) if other.host_network => other.node.as_deref(),
            Self::Node(name, _) => Some(name),
            Self::NodeLocal(_) => return true,
            Self::Pod(..) | Self::Outside(_) => None,
        };
        node.is_some() && node == pod.node.as_deref()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub from: TrafficPeer<'a>,
    pub to: TrafficPeer<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

impl<'a> Connection<'a> {
    /// Returns the end whose rules are asked in `direction`, and then its peer.
    fn ends(&self, direction: Direction) -> (TrafficPeer<'a>, TrafficPeer<'a>) {
        match direction {
            Direction::Ingress => (self.to, self.from),
            Direction::Egress => (self.from, self.to),
        }
    }
}

/// How the client came by the destination. By default it uses the destination's own address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookup<'a> {
    /// The name for which a trusted resolver gave the client this address.
    pub domain_name: Option<&'a str>,
    /// The destination is the backend of a Service. That matters only for a pod's connection to itself.
    pub is_through_service: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub egress: Reason,
    pub ingress: Reason,
    /// The Pass rules that the connection met on its way to each reason, at most one for each tier.
    pub passes: ByDirection<Vec<ClusterMatch>>,
}

impl Verdict {
    pub fn allowed(&self) -> bool {
        self.egress.allows() && self.ingress.allows()
    }
}

/// Why one end lets a connection pass, or does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A node, an outside address, or a pod that is finished or on the host's network.
    NotSubject,
    /// No NetworkPolicy isolates the pod, and no cluster policy decides.
    NotIsolated,
    SamePod,
    OwnNode,
    /// An Accept or a Deny of a ClusterNetworkPolicy.
    Cluster(ClusterMatch),
    /// Every NetworkPolicy rule that matches.
    Allowed(Vec<Origin>),
    /// This query to a node-local DNS cache would be denied, but these rules allow it to the cluster's DNS pods.
    NodeLocalDns(Vec<Origin>),
    /// The policies that isolate the pod. None of their rules matches.
    Denied(Vec<ObjectName>),
}

impl Reason {
    pub fn allows(&self) -> bool {
        match self {
            Self::Cluster(rule) => rule.action == Action::Accept,
            reason => !matches!(reason, Self::Denied(_)),
        }
    }
}

/// The first rule of a tier that matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterMatch {
    pub tier: ClusterTier,
    pub origin: Origin,
    pub rule_name: Option<Box<str>>,
    /// A Pass that only may match, for lack of a pod's or a namespace's labels, is a Deny here.
    pub action: Action,
}

pub fn evaluate(cluster: &Cluster<'_>, connection: &Connection<'_>) -> Verdict {
    evaluate_after(cluster, connection, Lookup::default())
}

/// Evaluates a connection to a domain name, or through a Service.
pub fn evaluate_after(cluster: &Cluster<'_>, connection: &Connection<'_>, lookup: Lookup<'_>) -> Verdict {
    let mut passes = ByDirection::<Vec<_>>::default();
    let ByDirection { ingress, egress } = ByDirection::from_fn(|direction| {
        evaluate_direction(cluster, connection, lookup, direction, &mut passes[direction])
    });
    Verdict {
        egress,
        ingress,
        passes,
    }
}

fn evaluate_direction(
    cluster: &Cluster<'_>,
    connection: &Connection<'_>,
    lookup: Lookup<'_>,
    direction: Direction,
    passes: &mut Vec<ClusterMatch>,
) -> Reason {
    let (subject, peer) = connection.ends(direction);
    let Some(pod) = subject.selectable_pod() else {
        return Reason::NotSubject;
    };
    let rules = PodRules::of(cluster, pod, direction);
    if rules.isolating.is_none() && rules.cluster_policies.is_empty() {
        return Reason::NotIsolated;
    }
    let is_same_pod = peer.selectable_pod().is_some_and(|other| other.uid == pod.uid);
    if is_same_pod && !lookup.is_through_service {
        return Reason::SamePod;
    }
    if direction == Direction::Ingress && peer.is_node_of(pod) {
        return Reason::OwnNode;
    }
    if let Some(reason) = rules.in_tier(ClusterTier::Admin, cluster, connection, lookup, passes) {
        if let Reason::Cluster(rule) = &reason
            && rule.action == Action::Deny
        {
            let contenders = node_local_dns_rules(cluster, &rules, connection)
                .into_iter()
                .chain([rule.origin.clone()]);
            if let Some(accept) = rules
                .first_in_admin(contenders)
                .filter(|first| *first != rule.origin)
            {
                return Reason::NodeLocalDns(vec![accept]);
            }
        }
        return reason;
    }
    if peer.is_node_of(pod) && (cluster.allow_to_node()).contains(connection.protocol, connection.port) {
        return Reason::OwnNode;
    }
    if is_same_pod && rules.isolating.is_some() {
        return Reason::SamePod;
    }
    let reason = rules.after_admin(cluster, connection, lookup, passes);
    if !reason.allows() {
        let to_dns = node_local_dns_rules(cluster, &rules, connection);
        if !to_dns.is_empty() {
            return Reason::NodeLocalDns(to_dns);
        }
    }
    reason
}

/// For a query to a node-local DNS cache, returns the rules that would accept it to the cluster's DNS pods.
fn node_local_dns_rules(
    cluster: &Cluster<'_>,
    rules: &PodRules<'_>,
    connection: &Connection<'_>,
) -> Vec<Origin> {
    if !matches!(connection.to, TrafficPeer::NodeLocal(_)) || connection.port != dns::PORT {
        return Vec::new();
    }
    let namespace = cluster.namespace(dns::NAMESPACE);
    (cluster.dns_servers).accepted_by(rules, connection.protocol, namespace)
}
