//! The profiles of the local pods. Pods that the same policies select share one, which is built once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairlead_model::Uid;
use fairlead_model::plan::{NodeLocalDns, Profile};
use fairlead_model::pod::Pod;
use fairlead_model::policy::ByDirection;
use fairlead_model::ports::PortName;

use super::compile::PodPolicies;
use super::local_dns::LocalDns;
use super::namespaces::Namespaces;
use super::peers::PeerSets;
use super::set_query::SetQuery;

/// All that a profile is built from, apart from the numbers of its peers' named ports.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ProfileKey {
    /// The policies' places in memory. [`SharedProfile`] holds the policies, so no other can take a place.
    policies: Vec<usize>,
    is_isolated: ByDirection<bool>,
    named_ports: Option<Arc<[(PortName, u16)]>>,
    is_unreadable: bool,
}

#[derive(Debug)]
pub(super) struct SharedProfile {
    pub profile: Arc<Profile>,
    pub node_local_dns: NodeLocalDns,
    is_built: bool,
    policies: PodPolicies,
    /// Any of the users, as it was when it came.
    pod: Arc<Pod>,
    queries: Vec<Arc<SetQuery>>,
    users: BTreeSet<Uid>,
}

#[derive(Debug, Default)]
pub(super) struct Profiles {
    shared: BTreeMap<Arc<ProfileKey>, SharedProfile>,
    keys: BTreeMap<Uid, Arc<ProfileKey>>,
    has_unbuilt: bool,
}

impl Profiles {
    pub fn of(&self, pod: &Uid) -> Option<&SharedProfile> {
        self.shared.get(self.keys.get(pod)?)
    }

    /// Gives a pod the profile of these policies. It is complete after the next [`Self::build`].
    pub fn assign(&mut self, pod: &Arc<Pod>, policies: PodPolicies, sets: &mut PeerSets) {
        let namespaced = (policies.namespaced.admitted.iter()).map(|policy| Arc::as_ptr(policy).addr());
        let cluster = policies.cluster.iter().map(|policy| Arc::as_ptr(policy).addr());
        let key = Arc::new(ProfileKey {
            policies: namespaced.chain(cluster).collect(),
            is_isolated: policies.namespaced.is_isolated.clone(),
            named_ports: policies
                .has_ingress_named_ports()
                .then(|| pod.named_ports.clone()),
            is_unreadable: pod.is_unreadable,
        });
        if self.keys.get(&pod.uid) == Some(&key) {
            return;
        }
        self.remove(&pod.uid, sets);
        let shared = self.shared.entry(key.clone()).or_insert_with(|| {
            let queries = policies.queries(pod);
            for query in &queries {
                sets.acquire(query);
            }
            self.has_unbuilt = true;
            SharedProfile {
                profile: Arc::default(),
                node_local_dns: NodeLocalDns::default(),
                is_built: false,
                policies,
                pod: pod.clone(),
                queries,
                users: BTreeSet::new(),
            }
        });
        shared.users.insert(pod.uid.clone());
        self.keys.insert(pod.uid.clone(), key);
    }

    pub fn remove(&mut self, pod: &Uid, sets: &mut PeerSets) {
        let Some(key) = self.keys.remove(pod) else { return };
        let Some(shared) = self.shared.get_mut(&key) else {
            return;
        };
        shared.users.remove(pod);
        if shared.users.is_empty() {
            for query in &shared.queries {
                sets.release(query);
            }
            self.shared.remove(&key);
        }
    }

    /// Builds the profiles that are new or out of date, and returns their pods. `ports_changed` are the
    /// selectors that gained or lost a set.
    pub fn build(
        &mut self,
        ports_changed: &BTreeSet<Arc<str>>,
        sets: &PeerSets,
        dns: &mut LocalDns,
        namespaces: &Namespaces,
    ) -> Vec<Uid> {
        let mut changed = Vec::new();
        let dns_changed = std::mem::take(&mut dns.is_dirty);
        if !std::mem::take(&mut self.has_unbuilt) && !dns_changed && ports_changed.is_empty() {
            return changed;
        }
        for shared in self.shared.values_mut() {
            let is_new = !std::mem::replace(&mut shared.is_built, true);
            let has_new_rules =
                is_new || (shared.queries.iter()).any(|query| ports_changed.contains(&query.selector));
            if has_new_rules {
                shared.profile = Arc::new(shared.policies.build(&shared.pod, sets));
            }
            if (is_new || dns_changed) && !shared.pod.is_unreadable {
                shared.node_local_dns = dns.opened_by(&shared.policies, namespaces);
            }
            if has_new_rules || dns_changed {
                changed.extend(shared.users.iter().cloned());
            }
        }
        changed
    }
}
