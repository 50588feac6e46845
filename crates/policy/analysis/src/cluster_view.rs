//! Groups a cluster's pods by workload, and into classes that no policy can tell apart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::ObjectName;
use fairlead_model::address::{AddressSet, Family};
use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer};
use fairlead_model::inventory::{Inventory, PortRef, Service, ServicePort, WorkloadName};
use fairlead_model::pod::{Lifecycle, Namespace, PeerNode, Pod};
use fairlead_model::policy::{NetworkPolicy, Peer};
use fairlead_model::ports::{PortName, Ports};
use fairlead_policy_engine::{Cluster, refused_policies};

/// A real chain of owners has two controllers, but one in the input could be a loop.
const MAX_CONTROLLERS: usize = 8;

pub struct ClusterView<'a> {
    pub cluster: Cluster<'a>,
    pub namespaces: &'a [Namespace],
    /// The input has no object for these, so their labels are not known.
    pub undeclared_namespaces: BTreeSet<Arc<str>>,
    pub policies: &'a [NetworkPolicy],
    /// Every Pod in the input, including those that have finished.
    pub input_pods: &'a [Pod],
    pub inventory: &'a Inventory,
    /// Pods are grouped by their top-level controller.
    pub groups: BTreeMap<WorkloadName, WorkloadPods<'a>>,
    /// This maps an owned controller, such as a ReplicaSet, to its owner.
    controllers: BTreeMap<&'a WorkloadName, &'a WorkloadName>,
    label_keys: BTreeSet<&'a str>,
    pub(crate) blocks: BTreeSet<&'a AddressSet>,
}

#[derive(Debug, Default)]
pub struct WorkloadPods<'a> {
    /// These are its live pods or, if the input has none, those that it would create.
    pub pods: Vec<&'a Pod>,
    pub on_windows: bool,
}

impl<'a> ClusterView<'a> {
    pub fn new(
        namespaces: &'a [Namespace],
        policies: &'a [NetworkPolicy],
        pods: &'a [Pod],
        inventory: &'a Inventory,
        allow_to_node: Ports,
    ) -> Self {
        let controllers = inventory
            .workloads
            .iter()
            .filter_map(|workload| Some((&workload.name, workload.controller.as_ref()?)));
        let mut view = Self {
            cluster: Cluster::new(namespaces, policies).allowing_to_node(allow_to_node),
            namespaces,
            undeclared_namespaces: BTreeSet::new(),
            policies,
            input_pods: pods,
            inventory,
            groups: BTreeMap::new(),
            controllers: (deployments_by_name(pods, inventory).chain(controllers)).collect(),
            label_keys: BTreeSet::new(),
            blocks: BTreeSet::new(),
        };
        for pod in pods.iter().filter(|pod| pod.lifecycle != Lifecycle::Finished) {
            let alone = || WorkloadName {
                name: pod.name.clone(),
                kind: WorkloadName::POD.into(),
            };
            let name = inventory
                .controllers
                .get(&pod.name)
                .map_or_else(alone, |name| view.top_level_controller(name).clone());
            let group = view.groups.entry(name).or_default();
            group.pods.push(pod);
            group.on_windows |= inventory.windows_pods.contains(&pod.name)
                || pod
                    .node
                    .as_deref()
                    .is_some_and(|node| inventory.windows_nodes.contains(node));
        }
        let declared: BTreeSet<_> = inventory
            .workloads
            .iter()
            .map(|workload| &workload.name)
            .collect();
        for workload in &inventory.workloads {
            if workload.replaces_its_pods {
                view.groups.remove(&workload.name);
            }
            // The template of an old ReplicaSet says nothing that its Deployment's does not.
            if workload
                .controller
                .as_ref()
                .is_none_or(|controller| !declared.contains(controller))
            {
                let planned = || WorkloadPods {
                    pods: workload.templates.iter().collect(),
                    on_windows: workload.on_windows,
                };
                view.groups
                    .entry(view.top_level_controller(&workload.name).clone())
                    .or_insert_with(planned);
            }
        }
        let live: Vec<_> = view.pods().collect();
        let refused = refused_policies(namespaces, policies, live.iter().copied());
        view.cluster = view.cluster.with_dns_pods(live).refusing(refused);
        for policy in policies {
            view.index_policy(policy);
        }
        view
    }

    /// `nodes` are those that a `nodes` peer can select.
    pub fn with_cluster_policies(
        mut self,
        policies: &'a [ClusterNetworkPolicy],
        nodes: &'a [PeerNode],
    ) -> Self {
        self.cluster = self.cluster.with_cluster_policies(policies).with_nodes(nodes);
        for policy in policies {
            let mut queries = vec![&policy.subject];
            for peer in policy.all_rules().flat_map(|(_, rule)| rule.listed_peers()) {
                match peer {
                    ClusterPeer::Pods(query) => queries.push(query),
                    ClusterPeer::Networks(networks) => _ = self.blocks.insert(networks),
                    ClusterPeer::Nodes(_) | ClusterPeer::Domains(_) => {}
                }
            }
            let requirements = queries.into_iter().flat_map(|query| query.pods.requirements());
            self.label_keys
                .extend(requirements.map(|required| &*required.key));
        }
        self
    }

    /// Whether the pod's workload runs on Windows.
    pub fn is_on_windows(&self, pod: &Pod) -> bool {
        let mut on_windows = self.groups.values().filter(|group| group.on_windows);
        on_windows.any(|group| group.pods.iter().any(|other| other.uid == pod.uid))
    }

    pub fn top_level_controller<'b>(&'b self, name: &'b WorkloadName) -> &'b WorkloadName {
        let chain = std::iter::successors(Some(name), |name| self.controllers.get(name).copied());
        chain.take(MAX_CONTROLLERS).last().unwrap_or(name)
    }

    pub fn pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.groups.values().flat_map(|group| group.pods.iter().copied())
    }

    /// Returns one pod of each equivalence class.
    pub fn distinct(&self, pods: impl IntoIterator<Item = &'a Pod>) -> Vec<&'a Pod> {
        self.classes(pods).iter().map(|class| class[0]).collect()
    }

    /// Splits pods into equivalence classes, whose members no policy can tell apart. No class is empty.
    pub(super) fn classes(&self, pods: impl IntoIterator<Item = &'a Pod>) -> Vec<Vec<&'a Pod>> {
        self.classes_by_blocks(pods, &self.blocks)
    }

    /// `blocks` must have each of the policies' blocks that holds one of these pods.
    pub(super) fn classes_by_blocks(
        &self,
        pods: impl IntoIterator<Item = &'a Pod>,
        blocks: &BTreeSet<&AddressSet>,
    ) -> Vec<Vec<&'a Pod>> {
        let mut positions = BTreeMap::new();
        let mut classes = Vec::<Vec<_>>::new();
        for pod in pods {
            let labels: Vec<_> = pod
                .labels
                .iter()
                .filter(|(key, _)| self.label_keys.contains(key))
                .collect();
            let within = |ip: &IpAddr| {
                (
                    Family::of(*ip),
                    Vec::from_iter(blocks.iter().map(|block| block.contains(*ip))),
                )
            };
            let addresses: Vec<_> = pod.addresses.iter().map(within).collect();
            let traits = (
                &pod.name.namespace,
                labels,
                &pod.named_ports,
                pod.host_network,
                addresses,
            );
            let position = *positions.entry(traits).or_insert(classes.len());
            classes.resize_with(positions.len(), Vec::new);
            classes[position].push(pod);
        }
        classes
    }

    /// Returns the pods behind a port of a Service, each with the port that it is reached on.
    pub fn backends(&self, service: &Service, port: &ServicePort) -> Vec<(&'a Pod, u16)> {
        let is_selected = |pod: &&Pod| {
            pod.name.namespace == service.name.namespace
                && service.selector.as_ref().is_some_and(|s| s.matches(&pod.labels))
        };
        self.pods()
            .filter(is_selected)
            .filter_map(|pod| Some((pod, target_port(port, pod)?)))
            .collect()
    }

    /// Records the label keys and IP blocks by which a policy can tell pods apart.
    fn index_policy(&mut self, policy: &'a NetworkPolicy) {
        let is_refused = self.cluster.refused().contains_key(&policy.name);
        let mut selectors = vec![&policy.pod_selector];
        for peer in policy
            .all_rules()
            .filter(|_| !is_refused)
            .flat_map(|(_, rule)| rule.peers.iter().flatten())
        {
            match peer {
                Peer::Pods(query) => selectors.push(&query.pods),
                Peer::Block(block) => _ = self.blocks.insert(block),
            }
        }
        self.label_keys.extend(
            selectors
                .into_iter()
                .flat_map(|selector| selector.requirements())
                .map(|r| &*r.key),
        );
    }
}

/// Returns the port of a pod to which a port of a Service leads.
pub(crate) fn target_port(port: &ServicePort, pod: &Pod) -> Option<u16> {
    match &port.target {
        PortRef::Number(number) => Some(*number),
        PortRef::Name(name) => pod
            .port_numbers(&PortName {
                name: (**name).into(),
                protocol: port.protocol,
            })
            .next(),
    }
}

/// Pairs two peers' IP addresses in each family that they share. A peer with no address suits any family.
pub(crate) fn address_pairs(from: &[IpAddr], to: &[IpAddr]) -> Vec<(Option<IpAddr>, Option<IpAddr>)> {
    let of_family =
        |addresses: &[IpAddr], family| match addresses.iter().find(|ip| Family::of(**ip) == family) {
            None if !addresses.is_empty() => None,
            found => Some(found.copied()),
        };
    let mut pairs: Vec<_> = Family::ALL
        .into_iter()
        .filter_map(|family| of_family(from, family).zip(of_family(to, family)))
        .collect();
    pairs.dedup();
    pairs
}

/// Pairs the ReplicaSets that the input lacks, as `kubectl get deploy,pods` does, with the Deployments that they are
/// named after.
fn deployments_by_name<'a>(
    pods: &'a [Pod],
    inventory: &'a Inventory,
) -> impl Iterator<Item = (&'a WorkloadName, &'a WorkloadName)> {
    let declared = BTreeSet::from_iter(inventory.workloads.iter().map(|workload| &workload.name));
    pods.iter().filter_map(move |pod| {
        let replica_set = (inventory.controllers.get(&pod.name))
            .filter(|name| name.kind == "ReplicaSet" && !declared.contains(name))?;
        let (stem, hash) = replica_set.name.name.rsplit_once('-')?;
        let deployment = declared.get(&WorkloadName {
            name: ObjectName::new(&pod.name.namespace, stem),
            kind: "Deployment".into(),
        })?;
        (pod.labels.get("pod-template-hash") == Some(hash)).then_some((replica_set, *deployment))
    })
}
