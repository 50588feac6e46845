//! The objects read so far, by name. The later of two wins, as with `kubectl apply`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use fairlead_k8s::decode;
use fairlead_k8s::decode::field::Field;
use fairlead_model::cluster_policy::ClusterNetworkPolicy;
use fairlead_model::digest::Digest;
use fairlead_model::inventory::{
    AgentSettings, EndpointSlice, Gap, Hidden, HostPort, Inventory, Service, Webhook, Workload, WorkloadName,
};
use fairlead_model::labels::Labels;
use fairlead_model::network::{NetworkConfig, SubnetState};
use fairlead_model::pod::{Lifecycle, Namespace, Node, PeerNode, Pod};
use fairlead_model::policy::NetworkPolicy;
use fairlead_model::{FieldError, ObjectName};
use serde_json::Value;

use super::kinds::{Category, KINDS, Kind};
use super::{DiagnosticKind, Location, Snapshot, overlay};
use crate::gaps::Gaps;
use crate::warnings::{self, Warning};
use crate::{agents, cluster_policy, inventory, services};

/// Objects are keyed by name and kind, and stored with their location.
type ByName<T> = BTreeMap<(ObjectName, &'static str), (T, Location)>;

#[derive(Default)]
pub(super) struct Objects {
    pub gaps: Gaps,
    namespaces: ByName<Namespace>,
    /// The flag says whether the policy has an `except`.
    policies: ByName<(NetworkPolicy, bool)>,
    cluster_policies: ByName<ClusterNetworkPolicy>,
    /// The flag says whether the node runs Windows.
    nodes: ByName<(Node, PeerNode, bool)>,
    network_configs: ByName<NetworkConfig>,
    subnet_states: ByName<SubnetState>,
    /// Each pod has its controller, and a flag for whether it asks for Windows.
    pods: ByName<(Pod, Option<WorkloadName>, bool)>,
    workloads: ByName<Workload>,
    custom_workloads: BTreeMap<WorkloadName, Workload>,
    services: ByName<Service>,
    endpoint_slices: ByName<Vec<EndpointSlice>>,
    host_ports: BTreeMap<ObjectName, Vec<HostPort>>,
    /// The key is the agent's pod.
    agents: BTreeMap<ObjectName, AgentSettings>,
    webhooks: ByName<Vec<Webhook>>,
    /// These labels of the cluster's namespaces and pods stay when a file is applied over them.
    retained_labels: BTreeMap<(ObjectName, &'static str), Labels>,
}

impl Objects {
    pub fn add(
        &mut self,
        kind: Kind,
        name: &ObjectName,
        value: &Value,
        location: &Location,
    ) -> Result<Vec<Warning>, FieldError> {
        let key = (name.clone(), kind.name);
        let mut warnings = warnings::on_metadata(&Field::root(value));
        let replaced = match kind.category {
            Category::Namespace => {
                let mut namespace = decode::node::decode_namespace(value)?;
                self.merge_labels(&key, &mut namespace.labels, value, location);
                put(&mut self.namespaces, key, namespace, location)
            }
            Category::Node => put(
                &mut self.nodes,
                key,
                (
                    decode::node::decode(value)?,
                    decode::node::decode_peer(value)?,
                    inventory::is_windows_node(value),
                ),
                location,
            ),
            Category::NetworkConfig => put(
                &mut self.network_configs,
                key,
                decode::network_config::decode(value)?,
                location,
            ),
            Category::SubnetState => {
                // The agent knows them by name alone.
                let key = (ObjectName::new("", &name.name), kind.name);
                put(
                    &mut self.subnet_states,
                    key,
                    decode::nnc_status::decode_subnet_state(value)?,
                    location,
                )
            }
            Category::Workload => {
                let template = inventory::template(value, kind.name)?;
                warnings.extend(warnings::on_metadata(&template));
                let mut workload = inventory::workload(value, kind.name, &[template])?;
                let live = self
                    .workloads
                    .get(&key)
                    .filter(|(_, location)| location.file.is_none());
                workload.replaces_its_pods =
                    live.is_some_and(|(live, _)| live.templates.first() != workload.templates.first());
                put(&mut self.workloads, key, workload, location)
            }
            Category::Service => {
                warnings.extend(warnings::null_labels(
                    &Field::root(value).get("spec")?.get("selector")?,
                ));
                put(&mut self.services, key, services::service(value)?, location)
            }
            Category::EndpointSlice => put(
                &mut self.endpoint_slices,
                key,
                services::endpoint_slice(value)?,
                location,
            ),
            Category::Endpoints => put(
                &mut self.endpoint_slices,
                key,
                services::endpoints(value)?,
                location,
            ),
            Category::Webhooks => put(&mut self.webhooks, key, inventory::webhooks(value)?, location),
            Category::Pod => {
                let mut pod = decode::pod::decode(value)?;
                let is_over_live = self.merge_labels(&key, &mut pod.labels, value, location);
                if !is_over_live {
                    let host_ports = Some(services::host_ports(value)).filter(|ports| !ports.is_empty());
                    set(&mut self.host_ports, name, host_ports);
                    set(&mut self.agents, name, agents::settings(value));
                }
                let pod = match self.pods.get(&key).filter(|_| is_over_live) {
                    // Of what policy reads, only a running pod's labels can change.
                    Some(((live, controller, on_windows), _)) => (
                        Pod {
                            labels: pod.labels,
                            ..live.clone()
                        },
                        controller.clone(),
                        *on_windows,
                    ),
                    None => (
                        pod,
                        inventory::controller(value, name),
                        inventory::asks_for_windows(value),
                    ),
                };
                put(&mut self.pods, key, pod, location)
            }
            Category::ClusterPolicy => {
                let policy = decode::cluster_policy::decode(value)?;
                warnings.extend(cluster_policy::warnings(value, &policy));
                put(&mut self.cluster_policies, key, policy, location)
            }
            Category::Policy => {
                let policy = decode::policy::decode(value)?;
                warnings = warnings::on_policy(value, &policy);
                warnings.extend(
                    policy
                        .faults
                        .iter()
                        .map(|fault| (DiagnosticKind::InvalidPolicy, fault.clone())),
                );
                put(
                    &mut self.policies,
                    key,
                    (policy, warnings::has_except(value)),
                    location,
                )
            }
        };
        // A file is meant to replace the cluster's object, so only replacing another file's gets a warning.
        if let Some((Location { file: Some(file), .. }, digest)) = replaced {
            if kind.affects_verdicts()
                || matches!(kind.category, Category::Workload | Category::ClusterPolicy)
            {
                self.note_replaced(kind.name, name, digest);
            }
            warnings.push((
                DiagnosticKind::Replaced,
                FieldError::new(
                    "metadata.name",
                    format!("replaces the one of that name in {file}"),
                ),
            ));
        }
        Ok(warnings)
    }

    /// Returns whether it replaces one that differs.
    pub fn add_custom_workload(&mut self, workload: Workload) -> bool {
        let earlier = self
            .custom_workloads
            .insert(workload.name.clone(), workload.clone());
        let Some(earlier) = earlier.filter(|earlier| *earlier != workload) else {
            return false;
        };
        self.note_replaced(&workload.name.kind, &workload.name.name, digest_of(&earlier));
        true
    }

    /// The two may be meant for different clusters, so a change to the earlier one must not pass unseen.
    fn note_replaced(&mut self, kind: &str, name: &ObjectName, digest: Digest) {
        let namespace = if kind == "Namespace" {
            &name.name
        } else {
            &name.namespace
        };
        let hides = if namespace.is_empty() {
            Hidden::Anywhere
        } else {
            Hidden::In(namespace.clone())
        };
        let name = format!("the earlier {kind} {}", name.to_string().trim_start_matches('/'));
        self.gaps.insert(name, Gap { digest, hides });
    }

    pub fn workload(&self, name: &WorkloadName) -> Option<&Workload> {
        let kind = KINDS.iter().find(|kind| kind.name == name.kind)?;
        let (workload, _) = self.workloads.get(&(name.name.clone(), kind.name))?;
        Some(workload)
    }

    /// Returns whether this is a file's object, applied over one of the cluster's.
    fn merge_labels(
        &mut self,
        key: &(ObjectName, &'static str),
        labels: &mut Labels,
        value: &Value,
        location: &Location,
    ) -> bool {
        if location.file.is_none() {
            self.retained_labels
                .insert(key.clone(), overlay::unapplied_labels(value, labels));
            return false;
        }
        let Some(retained) = self.retained_labels.get(key) else {
            return false;
        };
        *labels = retained.iter().chain(labels.iter()).collect();
        true
    }

    pub fn into_snapshot(self) -> Snapshot {
        let mut inventory = Inventory {
            workloads: all(self.workloads)
                .chain(self.custom_workloads.into_values())
                .collect(),
            services: all(self.services).collect(),
            endpoint_slices: all(self.endpoint_slices).flatten().collect(),
            host_ports: self.host_ports,
            gaps: self.gaps.0,
            webhooks: all(self.webhooks).flatten().collect(),
            ..Inventory::default()
        };
        let mut snapshot = Snapshot {
            cluster_policies: all(self.cluster_policies).collect(),
            network_configs: all(self.network_configs).collect(),
            subnet_states: all(self.subnet_states).collect(),
            ..Snapshot::default()
        };
        for (node, peer, runs_windows) in all(self.nodes) {
            if runs_windows {
                inventory.windows_nodes.insert(node.name.clone());
            }
            snapshot.nodes.push(node);
            snapshot.peer_nodes.push(peer);
        }
        for (policy, has_except) in all(self.policies) {
            if has_except {
                inventory.policies_with_except.insert(policy.name.clone());
            }
            snapshot.policies.push(policy);
        }
        let mut uids = BTreeSet::new();
        for (mut pod, controller, asks_for_windows) in all(self.pods) {
            // Manifests made by copying a dump repeat UIDs, and no pod may hide another.
            if !uids.insert(pod.uid.clone()) {
                pod.uid = decode::uid_or_name(None, &pod.name);
            }
            if let Some(controller) = controller {
                inventory.controllers.insert(pod.name.clone(), controller);
            }
            if asks_for_windows {
                inventory.windows_pods.insert(pod.name.clone());
            }
            snapshot.pods.push(pod);
        }

        // During a rollout, a node's newest agent is the one whose settings will hold.
        let mut agent_pods: Vec<_> = (snapshot.pods.iter())
            .filter(|pod| pod.lifecycle != Lifecycle::Finished)
            .filter_map(|pod| Some((pod, self.agents.get(&pod.name)?)))
            .collect();
        agent_pods.sort_by_key(|(pod, _)| (pod.lifecycle, pod.created));
        inventory.agents = (agent_pods.into_iter())
            .filter_map(|(pod, settings)| Some((pod.node.clone()?, settings.clone())))
            .collect();

        overlay::copy_addresses_to_templates(&mut inventory, &snapshot.pods);

        snapshot.namespaces = all(self.namespaces).collect();
        let names = snapshot
            .pods
            .iter()
            .map(|pod| &pod.name)
            .chain(snapshot.policies.iter().map(|policy| &policy.name));
        let names = names.chain(inventory.workloads.iter().map(|workload| &workload.name.name));
        let mut undeclared: BTreeSet<_> = names.map(|name| name.namespace.clone()).collect();
        for namespace in &snapshot.namespaces {
            undeclared.remove(&namespace.name);
        }
        snapshot.namespaces.extend(
            undeclared
                .iter()
                .map(|name| Namespace::new(name, &Labels::default())),
        );
        Snapshot {
            inventory,
            undeclared_namespaces: undeclared,
            ..snapshot
        }
    }
}

/// Returns the location and a digest of an earlier object that differs.
fn put<T: PartialEq + Debug>(
    found: &mut ByName<T>,
    key: (ObjectName, &'static str),
    object: T,
    location: &Location,
) -> Option<(Location, Digest)> {
    let differs = found.get(&key).is_some_and(|(earlier, _)| *earlier != object);
    found
        .insert(key, (object, location.clone()))
        .filter(|_| differs)
        .map(|(earlier, location)| (location, digest_of(&earlier)))
}

/// It is compared only within one run, so the format need not be stable.
fn digest_of(object: &impl Debug) -> Digest {
    Digest::of(&format!("{object:?}"))
}

fn set<T>(of_pods: &mut BTreeMap<ObjectName, T>, pod: &ObjectName, value: Option<T>) {
    match value {
        Some(value) => of_pods.insert(pod.clone(), value),
        None => of_pods.remove(pod),
    };
}

fn all<T>(found: ByName<T>) -> impl Iterator<Item = T> {
    found.into_values().map(|(object, _)| object)
}
