//! The analysis works on classes, sets and formulas. These tests compare it with the evaluator, one connection at a time.

mod exposure;
mod matrix;
mod tiers;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::inventory::Inventory;
use fairlead_model::labels::Labels;
use fairlead_model::pod::{Lifecycle, Namespace, PeerNode, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::unsupported::UnsupportedPolicies;
use fairlead_policy_engine::{Cluster, Connection, Lookup, TrafficPeer, evaluate_after};
use fairlead_testkit::arbitrary::{self, World};
use proptest::prelude::*;

use crate::cluster_view::address_pairs;
use crate::{ClusterView, DiffSide};

/// Half of them have cluster policies.
fn world() -> impl Strategy<Value = World> {
    prop_oneof![arbitrary::world(), arbitrary::tiers::world()]
}

/// One side's objects, as the manifest reader would give them.
#[derive(Clone, Debug, Default)]
struct Input {
    namespaces: Vec<Namespace>,
    undeclared: BTreeSet<Arc<str>>,
    policies: Vec<NetworkPolicy>,
    cluster_policies: Vec<ClusterNetworkPolicy>,
    nodes: Vec<PeerNode>,
    pods: Vec<Pod>,
    inventory: Inventory,
    unsupported: UnsupportedPolicies,
}

impl Input {
    /// Pods are named by UID. They have no node, since the analysis knows nothing of where a pod runs.
    fn of(world: &World) -> Self {
        let named = |pod: Pod| Pod {
            name: ObjectName::new(&pod.name.namespace, pod.uid.as_str()),
            node: None,
            ..pod
        };
        let pods = world
            .pods()
            .into_iter()
            .filter(|pod| pod.lifecycle != Lifecycle::Finished);
        let mut input = Self {
            namespaces: world.namespaces.values().cloned().collect(),
            policies: world.policies.values().cloned().collect(),
            cluster_policies: world.cluster_policies.values().cloned().collect(),
            nodes: world.nodes.values().cloned().collect(),
            pods: pods.map(named).collect(),
            ..Self::default()
        };
        for name in ["a", "b"]
            .into_iter()
            .filter(|name| !world.namespaces.contains_key(*name))
        {
            input.namespaces.push(Namespace::new(name, &Labels::default()));
            input.undeclared.insert(name.into());
        }
        input
    }

    fn view(&self) -> ClusterView<'_> {
        let mut view = ClusterView::new(
            &self.namespaces,
            &self.policies,
            &self.pods,
            &self.inventory,
            Ports::NONE,
        )
        .with_cluster_policies(&self.cluster_policies, &self.nodes);
        view.undeclared_namespaces.clone_from(&self.undeclared);
        view
    }

    fn side(&self) -> DiffSide<'_> {
        DiffSide {
            view: self.view(),
            unsupported: &self.unsupported,
        }
    }

    fn cluster(&self) -> Cluster<'_> {
        Cluster::new(&self.namespaces, &self.policies)
            .with_cluster_policies(&self.cluster_policies)
            .with_nodes(&self.nodes)
    }
}

#[derive(Clone, Copy, Debug)]
enum Peer<'a> {
    Pod(&'a Pod),
    Outside(IpAddr),
    /// An outside address that the source got for a name.
    Named(IpAddr, &'a str),
}

/// Whether the evaluator allows it in any IP family.
fn is_allowed(
    cluster: &Cluster<'_>,
    from: Peer<'_>,
    to: Peer<'_>,
    (protocol, port): (Protocol, u16),
) -> bool {
    let peer = |peer, ip| match peer {
        Peer::Pod(pod) => TrafficPeer::Pod(pod, ip),
        Peer::Outside(address) | Peer::Named(address, _) => TrafficPeer::Outside(address),
    };
    let pairs = match (from, to) {
        (Peer::Pod(from), Peer::Pod(to)) => address_pairs(&from.addresses, &to.addresses),
        _ => vec![(None, None)],
    };
    let domain_name = match to {
        Peer::Named(_, name) => Some(name),
        _ => None,
    };
    pairs.into_iter().any(|(a, b)| {
        evaluate_after(
            cluster,
            &Connection {
                from: peer(from, a),
                to: peer(to, b),
                protocol,
                port,
            },
            Lookup {
                domain_name,
                ..Lookup::default()
            },
        )
        .allowed()
    })
}
