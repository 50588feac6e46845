//! Decides which local pods may query a node-local DNS cache.

use std::collections::BTreeMap;

use fairlead_model::plan::{NodeLocalDns, NodePlan, Profile};
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_model::{Delta, Uid, dns};

use super::compile::PodPolicies;
use super::namespaces::Namespaces;
use super::store::Store;
use crate::DnsServers;
use crate::certainty::Certainty;
use crate::evaluate::PodRules;

#[derive(Debug, Default)]
pub(super) struct LocalDns {
    pods: Store<Uid, Pod>,
    servers: DnsServers,
    /// What each pod had before a restart. It holds until the lists that decide it have arrived.
    saved: BTreeMap<Uid, NodeLocalDns>,
    /// Any pod's answer may have changed.
    pub is_dirty: bool,
}

impl LocalDns {
    pub fn restore(&mut self, plan: &NodePlan) {
        let pods = plan.endpoints.iter();
        self.saved = pods
            .map(|(uid, pod)| (uid.clone(), pod.node_local_dns.clone()))
            .collect();
    }

    pub fn is_synced(&self) -> bool {
        self.pods.synced
    }

    pub fn apply(&mut self, delta: Delta<Uid, Pod>) {
        let was_synced = self.pods.synced;
        let changed = self.pods.apply(delta, |pod| pod.uid.clone());
        if !changed.is_empty() || was_synced != self.pods.synced {
            self.servers.update(self.pods.objects.values());
            self.is_dirty = true;
        }
    }

    /// Returns the access to the cache that a pod's egress rules give it.
    pub fn opened_by(&self, policies: &PodPolicies, namespaces: &Namespaces) -> NodeLocalDns {
        let isolating = policies.namespaced.admitted.iter().filter_map(|policy| {
            let rules = policy.source.rules.egress.as_deref()?;
            Some((&policy.source.name, rules))
        });
        let cluster_policies = policies.cluster.iter();
        let rules = PodRules {
            direction: Direction::Egress,
            cluster_policies: cluster_policies
                .map(|policy| (&policy.source, Certainty::Yes))
                .collect(),
            isolating: policies
                .namespaced
                .is_isolated
                .egress
                .then(|| isolating.collect()),
        };
        let namespace = namespaces.objects.get(dns::NAMESPACE);
        let mut access = NodeLocalDns::default();
        for protocol in dns::PROTOCOLS {
            let accepting = self.servers.accepted_by(&rules, protocol, namespace);
            if !accepting.is_empty() {
                access.ports.insert(protocol, dns::PORT..=dns::PORT);
            }
            if let Some(accept) = rules.first_in_admin(accepting) {
                access.admin_accepts.insert(protocol, accept);
            }
        }
        access
    }

    /// Returns what a pod had before a restart, if the answer is not known yet and it still has egress rules.
    pub fn retained(&self, pod: &Uid, profile: &Profile, namespaces: &Namespaces) -> Option<&NodeLocalDns> {
        let is_known = self.is_synced() && namespaces.synced;
        let has_rules = profile.egress.rules().next().is_some();
        self.saved.get(pod).filter(|_| !is_known && has_rules)
    }
}
