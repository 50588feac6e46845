//! A cluster of hand-made objects, and a node that follows it.

use std::net::Ipv4Addr;

use fairlead_model::labels::{Labels, Requirement, Selector};
use fairlead_model::plan::{Endpoint, NodePlan};
use fairlead_model::pod::Pod;
use fairlead_model::policy::{ByDirection, NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{Change, Delta, ObjectName, Uid};

use crate::Index;

/// A pod of `shop` with the `number`th address, labelled `app` with its name.
pub fn pod(name: &str, number: u32) -> Pod {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
    Pod {
        addresses: [address.into()].into(),
        ..Pod::planned(
            Uid::new(&format!("{name}-{number}")),
            ObjectName::new("shop", name),
            Labels::from_iter([("app", name)]),
        )
    }
}

pub fn label(key: &str, value: &str) -> Selector {
    Selector::from_iter([Requirement::equals(key, value)])
}

pub fn app(name: &str) -> Peer {
    Peer::Pods(PodQuery::in_namespace("shop", label("app", name)))
}

pub fn named(name: &str, protocol: Protocol) -> PortName {
    PortName {
        name: name.into(),
        protocol,
    }
}

/// With no `peers` it is for every peer, and with empty `ports` it has no numbered port.
pub fn rule(peers: impl IntoIterator<Item = Peer>, ports: &str) -> PolicyRule {
    PolicyRule {
        index: 0,
        peers: Some(Vec::from_iter(peers)).filter(|peers| !peers.is_empty()),
        ports: ports.parse().unwrap_or(fairlead_model::ports::Ports::NONE),
        named_ports: Vec::new(),
    }
}

/// A policy for every pod of `shop`.
pub fn egress(name: &str, rules: impl IntoIterator<Item = PolicyRule>) -> NetworkPolicy {
    NetworkPolicy {
        name: ObjectName::new("shop", name),
        uid: Uid::new(name),
        pod_selector: Selector::default(),
        rules: ByDirection {
            ingress: None,
            egress: Some(rules.into_iter().collect()),
        },
        faults: Vec::new(),
        is_oversized: false,
    }
}

#[derive(Default)]
pub struct TestNode {
    pub index: Index,
    pub plan: NodePlan,
}

impl TestNode {
    /// It knows nothing yet of namespaces or other nodes' pods.
    pub fn new(index: Index, policies: &[NetworkPolicy], local_pods: &[Pod]) -> Self {
        let mut node = Self {
            index,
            ..Self::default()
        };
        node.step(Change::Node(None));
        node.step(Change::Policies(Delta::Replace(policies.into())));
        node.step(Change::ClusterPolicies(Delta::Replace(Vec::new())));
        node.step(Change::LocalPods(Delta::Replace(local_pods.into())));
        node
    }

    pub fn step(&mut self, change: Change) {
        self.index.apply(change);
        if let Some(update) = self.index.flush() {
            self.plan.apply(&update);
        }
    }

    pub fn endpoint(&self, pod: &Pod) -> &Endpoint {
        &self.plan.endpoints[&pod.uid]
    }

    pub fn allows(&self, from: &Pod, to: &Pod, port: u16) -> bool {
        let filter = &self.endpoint(from).profile.egress;
        let decision = self
            .plan
            .evaluate(filter, to.addresses[0], Some((Protocol::Tcp, port)));
        !decision.is_denied()
    }
}
