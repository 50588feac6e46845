//! Follows the Node, its NodeNetworkConfig and its Pods, and derives the pool config from them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_cns::config::Config;
use fairlead_model::network::{NetworkConfig, PoolConfigRules, SubnetState};
use fairlead_model::pod::{Node, Pod, SWIFT_V2_LABEL};
use fairlead_model::pool_config::PoolConfig;
use fairlead_model::{Change, Delta, FieldError, ObjectName, Uid};
use fairlead_sandbox::LocalPods;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::metrics::{IpamMetrics, Operation};
use super::store::Store;
use super::{IpamConfig, PoolSource};

const MAX_BATCH: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeView {
    /// When this becomes true, the pods are already queued for the store.
    pub knows_pods: bool,
    pub cns_pod: Option<ObjectName>,
    /// This is the text of a [`PoolConfigError`]. It completes the words "waiting for".
    pub waiting_for: Option<String>,
    /// The NodeNetworkConfig from which the pool config came, while that is in effect. A manifest's may have no UID.
    pub config_uid: Option<String>,
    pub node_addresses: Vec<IpAddr>,
}

pub(super) fn spawn(
    config: &IpamConfig,
    mut changes: mpsc::UnboundedReceiver<Vec<Change>>,
    mut local_pods: LocalPods,
    store: Store,
    metrics: IpamMetrics,
    tasks: &mut JoinSet<()>,
) -> watch::Receiver<NodeView> {
    let (published, view) = watch::channel(NodeView::default());
    let mut objects = Objects::new(rules(config.pool, &config.cns), config.cns.subnet_scarcity);
    tasks.spawn(async move {
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = changes.recv_many(&mut batch, MAX_BATCH) => if count == 0 { return },
                Ok(()) = local_pods.changed() => {}
            }
            for change in batch.drain(..).flatten() {
                objects.apply(change);
            }
            let latest = local_pods.borrow_and_update().clone();
            let pods = latest.clone().filter(|latest| {
                objects
                    .pods
                    .as_ref()
                    .is_none_or(|known| !Arc::ptr_eq(known, latest))
            });
            objects.pods = latest;
            let before = objects.pool_config.clone();
            let refreshed = objects.refresh_pool_config();
            let failure = refreshed.as_ref().err().and_then(PoolConfigError::failure);
            metrics.outcome(Operation::PoolConfig, failure.map_or(Ok(()), Err));

            let pool_config = objects
                .pool_config
                .clone()
                .filter(|pool_config| Some(pool_config) != before.as_ref());
            let is_exhausted = objects.is_exhausted();
            store.submit(move |state| {
                if let Some(pods) = pods {
                    state.set_pods(pods);
                }
                state.set_exhausted(is_exhausted);
                if let Some(pool_config) = pool_config {
                    state.pool.set_pool_config(pool_config);
                    state.record_endpoints(|_| true);
                }
            });
            let view = objects.view(refreshed.err());
            published.send_if_modified(|last| std::mem::replace(last, view) != *last);
        }
    });
    view
}

/// Returns the pool config with which the role would start.
pub fn first_pool_config(
    pool: PoolSource,
    cns: &Config,
    node: Node,
    config: Option<NetworkConfig>,
) -> Result<PoolConfig, PoolConfigError> {
    let mut objects = Objects {
        node: Some(node),
        config: config.map(Ok),
        ..Objects::new(rules(pool, cns), false)
    };
    objects.refresh_pool_config()?;
    Ok(objects.pool_config.unwrap_or_default())
}

fn rules(pool: PoolSource, cns: &Config) -> Option<PoolConfigRules> {
    let rules = PoolConfigRules {
        windows: cfg!(windows),
        ipv6_prefix_clamp: cns.ipv6_prefix_clamp,
    };
    (pool == PoolSource::NetworkConfig).then_some(rules)
}

/// Why there is no pool config, or no newer one. The text completes the words "waiting for".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PoolConfigError {
    #[error("{0}")]
    Missing(&'static str),
    #[error("a usable {0}: {1}")]
    Unusable(&'static str, String),
}

impl PoolConfigError {
    /// A missing object is no failure, because it may be yet to come.
    fn failure(&self) -> Option<String> {
        match self {
            Self::Missing(_) => None,
            Self::Unusable(object, cause) => Some(format!("the {object} cannot be used: {cause}")),
        }
    }
}

/// The objects from which the pool config is derived.
struct Objects {
    /// This is `None` if the pool comes from pod CIDRs.
    rules: Option<PoolConfigRules>,
    subnet_scarcity: bool,
    node: Option<Node>,
    config: Option<Result<NetworkConfig, FieldError>>,
    pods: Option<Arc<[Pod]>>,
    subnets: BTreeMap<String, SubnetState>,
    /// These are the last usable pool config and the Node that it belongs to.
    pool_config: Option<PoolConfig>,
    node_uid: Option<Uid>,
}

impl Objects {
    fn new(rules: Option<PoolConfigRules>, subnet_scarcity: bool) -> Self {
        let subnets = BTreeMap::new();
        Self {
            rules,
            subnet_scarcity,
            node: None,
            config: None,
            pods: None,
            subnets,
            pool_config: None,
            node_uid: None,
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Node(node) => self.node = node,
            Change::NetworkConfig(config) => self.config = config,
            Change::SubnetStates(delta) => apply_delta(&mut self.subnets, delta, |state| state.name.clone()),
            _ => {}
        }
    }

    /// As with CNS, the last pool config stays in use. Only a new Node ends it, because its addresses may be another node's by now.
    fn refresh_pool_config(&mut self) -> Result<(), PoolConfigError> {
        let node = self
            .node
            .as_ref()
            .ok_or(PoolConfigError::Missing("the Node named by --node"))?;
        if std::mem::replace(&mut self.node_uid, node.uid.clone()) != node.uid {
            self.pool_config = self.pool_config.take().map(|_| PoolConfig::default());
        }
        self.pool_config = Some(match (self.rules, &self.config) {
            (None, _) if node.pod_cidrs.is_empty() => {
                return Err(PoolConfigError::Missing("the Node's spec.podCIDRs"));
            }
            (None, _) => PoolConfig::of_pod_cidrs(&node.pod_cidrs)
                .map_err(|error| PoolConfigError::Unusable("Node", error.to_string()))?,
            (Some(_), _) if node.swift_v2 => {
                let cause =
                    format!("its label {SWIFT_V2_LABEL} turns on SwiftV2, which fairlead does not have");
                return Err(PoolConfigError::Unusable("Node", cause));
            }
            (Some(_), None) => return Err(PoolConfigError::Missing("this node's NodeNetworkConfig")),
            (Some(rules), Some(config)) => (config.as_ref().map_err(ToString::to_string))
                .and_then(|config| {
                    config
                        .pool_config(node.uid.as_ref().map(Uid::as_str), rules)
                        .map_err(|error| error.to_string())
                })
                .map_err(|cause| PoolConfigError::Unusable("NodeNetworkConfig", cause))?,
        });
        Ok(())
    }

    fn is_exhausted(&self) -> bool {
        let containers = || {
            self.pool_config
                .iter()
                .flat_map(|pool_config| &pool_config.containers)
        };
        let is_ours = |state: &SubnetState| {
            containers().any(|container| is_state_of(&state.name, &container.subnet_name))
        };
        self.subnet_scarcity
            && self
                .subnets
                .values()
                .any(|state| state.exhausted && is_ours(state))
    }

    fn view(&self, error: Option<PoolConfigError>) -> NodeView {
        let mut pods = self.pods.iter().flat_map(|pods| pods.iter());
        let config = self
            .config
            .as_ref()
            .and_then(|config| config.as_ref().ok())
            .filter(|_| error.is_none());
        NodeView {
            knows_pods: self.pods.is_some(),
            cns_pod: pods
                .find(|pod| self.rules.is_some() && pod.is_azure_cns())
                .map(|pod| pod.name.clone()),
            config_uid: config.and_then(|config| config.uid.clone()),
            waiting_for: error.map(|error| error.to_string()),
            node_addresses: self
                .node
                .iter()
                .flat_map(|node| &node.addresses)
                .copied()
                .collect(),
        }
    }
}

/// A state names its subnet only through its own name, which may have more before it. An object's name can
/// hold neither capitals nor `_`. A container that names no subnet matches every state.
fn is_state_of(state: &str, subnet: &str) -> bool {
    let subnet = subnet.to_lowercase().replace('_', "-");
    subnet.is_empty()
        || state
            .strip_suffix(&subnet)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.']))
}

fn apply_delta<K: Ord, T>(all: &mut BTreeMap<K, T>, delta: Delta<K, T>, key: impl Fn(&T) -> K) {
    match delta {
        Delta::Put(object) => _ = all.insert(key(&object), object),
        Delta::Delete(key) => _ = all.remove(&key),
        Delta::Replace(objects) => *all = objects.into_iter().map(|object| (key(&object), object)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_config_outlives_its_node_but_does_not_pass_to_the_next() {
        let node = |uid, cidrs: &[&str]| {
            let pod_cidrs = cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
            Some(Node {
                uid: Some(Uid::new(uid)),
                pod_cidrs,
                ..Node::default()
            })
        };
        let mut objects = Objects::new(None, false);
        let containers = [node("a", &["198.18.0.0/24"]), None, node("b", &[])].map(|node| {
            objects.apply(Change::Node(node));
            _ = objects.refresh_pool_config();
            objects.pool_config.as_ref().unwrap().containers.len()
        });
        assert_eq!(containers, [1, 1, 0]);
    }

    #[test]
    fn only_our_own_subnets_state_counts() {
        let states = ["pod-net", "vnet1-pod-net", "mypod-net", "pod-net2"];
        assert_eq!(
            states.map(|state| is_state_of(state, "Pod_Net")),
            [true, true, false, false]
        );
        assert!(is_state_of("other", ""));
    }
}
