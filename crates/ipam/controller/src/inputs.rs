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
pub(super) struct View {
    /// The store has been told of them by then.
    pub knows_pods: bool,
    pub cns_pod: Option<ObjectName>,
    /// Why there is no supply, or no newer one. It completes the words "waiting for".
    pub waiting_for: Option<String>,
    /// The NodeNetworkConfig from which the supply came, while that is in effect. A manifest's may have no UID.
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
) -> watch::Receiver<View> {
    let (published, view) = watch::channel(View::default());
    let mut facts = Facts::new(rules(config.pool, &config.cns), config.cns.subnet_scarcity);
    tasks.spawn(async move {
        let mut batch = Vec::new();
        loop {
            tokio::select! {
            count = changes.recv_many(&mut batch, MAX_BATCH) => if count == 0 { return },
            Ok(()) = local_pods.changed() => {}
            }
            for change in batch.drain(..).flatten() {
                facts.apply(change);
            }
            let latest = local_pods.borrow_and_update().clone();
            let pods = latest.clone().filter(|latest| {
                facts
                    .pods
                    .as_ref()
                    .is_none_or(|known| !Arc::ptr_eq(known, latest))
            });
            facts.pods = latest;
            let before = facts.supply.clone();
            let refreshed = facts.refresh_pool_config();
            metrics.outcome(Operation::PoolConfig, refreshed.clone().or_else(Lack::into_fault));

            let supply = facts
                .supply
                .clone()
                .filter(|supply| Some(supply) != before.as_ref());
            let is_exhausted = facts.is_exhausted();
            store.submit(move |state| {
                if let Some(pods) = pods {
                    state.set_pods(pods);
                }
                state.set_exhausted(is_exhausted);
                if let Some(supply) = supply {
                    state.pool.set_pool_config(supply);
                    state.record_endpoints(|_| true);
                }
            });
            let view = facts.view(refreshed.err());
            published.send_if_modified(|last| std::mem::replace(last, view) != *last);
        }
    });
    view
}

/// The one with which a role would start. An error completes the words "waiting for".
pub fn first_pool_config(
    pool: PoolSource,
    cns: &Config,
    node: Node,
    config: Option<NetworkConfig>,
) -> Result<PoolConfig, String> {
    let mut facts = Facts {
        node: Some(node),
        config: config.map(Ok),
        ..Facts::new(rules(pool, cns), false)
    };
    let lack = facts.refresh_pool_config().err();
    facts
        .view(lack)
        .waiting_for
        .map_or(Ok(facts.supply.unwrap_or_default()), Err)
}

fn rules(pool: PoolSource, cns: &Config) -> Option<PoolConfigRules> {
    let rules = PoolConfigRules {
        windows: cfg!(windows),
        ipv6_prefix_clamp: cns.ipv6_prefix_clamp,
    };
    (pool == PoolSource::NetworkConfig).then_some(rules)
}

#[derive(Clone, Debug, PartialEq)]
enum Lack {
    Missing(&'static str),
    Unusable(&'static str, String),
}

impl Lack {
    fn into_fault(self) -> Result<(), String> {
        match self {
            Self::Missing(_) => Ok(()),
            Self::Unusable(object, cause) => Err(format!("the {object} cannot be used: {cause}")),
        }
    }
}

struct Facts {
    /// `None` for pod CIDRs.
    rules: Option<PoolConfigRules>,
    heeds_scarcity: bool,
    node: Option<Node>,
    config: Option<Result<NetworkConfig, FieldError>>,
    pods: Option<Arc<[Pod]>>,
    subnets: BTreeMap<String, SubnetState>,
    /// The last good one, and the Node whose it is.
    supply: Option<PoolConfig>,
    supplied_to: Option<Uid>,
}

impl Facts {
    fn new(rules: Option<PoolConfigRules>, heeds_scarcity: bool) -> Self {
        let subnets = BTreeMap::new();
        Self {
            rules,
            heeds_scarcity,
            node: None,
            config: None,
            pods: None,
            subnets,
            supply: None,
            supplied_to: None,
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Node(node) => self.node = node,
            Change::NetworkConfig(config) => self.config = config,
            Change::SubnetStates(delta) => fold(&mut self.subnets, delta, |state| state.name.clone()),
            _ => {}
        }
    }

    /// As with CNS, the last supply serves on. Only a new Node ends it: its addresses may be another node's by now.
    fn refresh_pool_config(&mut self) -> Result<(), Lack> {
        let node = self
            .node
            .as_ref()
            .ok_or(Lack::Missing("the Node named by --node"))?;
        if std::mem::replace(&mut self.supplied_to, node.uid.clone()) != node.uid {
            self.supply = self.supply.take().map(|_| PoolConfig::default());
        }
        self.supply = Some(match (self.rules, &self.config) {
            (None, _) if node.pod_cidrs.is_empty() => return Err(Lack::Missing("the Node's spec.podCIDRs")),
            (None, _) => PoolConfig::of_pod_cidrs(&node.pod_cidrs)
                .map_err(|error| Lack::Unusable("Node", error.to_string()))?,
            (Some(_), _) if node.swift_v2 => {
                let cause =
                    format!("its label {SWIFT_V2_LABEL} turns on SwiftV2, which fairlead does not have");
                return Err(Lack::Unusable("Node", cause));
            }
            (Some(_), None) => return Err(Lack::Missing("this node's NodeNetworkConfig")),
            (Some(rules), Some(config)) => (config.as_ref().map_err(ToString::to_string))
                .and_then(|config| {
                    config
                        .pool_config(node.uid.as_ref().map(Uid::as_str), rules)
                        .map_err(|error| error.to_string())
                })
                .map_err(|cause| Lack::Unusable("NodeNetworkConfig", cause))?,
        });
        Ok(())
    }

    fn is_exhausted(&self) -> bool {
        let containers = || self.supply.iter().flat_map(|supply| &supply.containers);
        let is_ours =
            |state: &SubnetState| containers().any(|container| is_about(&state.name, &container.subnet_name));
        self.heeds_scarcity
            && self
                .subnets
                .values()
                .any(|state| state.exhausted && is_ours(state))
    }

    fn view(&self, lack: Option<Lack>) -> View {
        let mut pods = self.pods.iter().flat_map(|pods| pods.iter());
        let config = self
            .config
            .as_ref()
            .and_then(|config| config.as_ref().ok())
            .filter(|_| lack.is_none());
        View {
            knows_pods: self.pods.is_some(),
            cns_pod: pods
                .find(|pod| self.rules.is_some() && pod.is_azure_cns())
                .map(|pod| pod.name.clone()),
            config_uid: config.and_then(|config| config.uid.clone()),
            waiting_for: lack.map(|lack| match lack {
                Lack::Missing(what) => what.into(),
                Lack::Unusable(object, cause) => format!("a usable {object}: {cause}"),
            }),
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
/// hold neither capitals nor `_`. A container that names no subnet heeds every state.
fn is_about(state: &str, subnet: &str) -> bool {
    let subnet = subnet.to_lowercase().replace('_', "-");
    subnet.is_empty()
        || state
            .strip_suffix(&subnet)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.']))
}

fn fold<K: Ord, T>(all: &mut BTreeMap<K, T>, delta: Delta<K, T>, key: impl Fn(&T) -> K) {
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
    fn a_supply_outlives_its_node_but_does_not_pass_to_the_next() {
        let node = |uid, cidrs: &[&str]| {
            let pod_cidrs = cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
            Some(Node {
                uid: Some(Uid::new(uid)),
                pod_cidrs,
                ..Node::default()
            })
        };
        let mut facts = Facts::new(None, false);
        let containers = [node("a", &["198.18.0.0/24"]), None, node("b", &[])].map(|node| {
            facts.apply(Change::Node(node));
            _ = facts.refresh_pool_config();
            facts.supply.as_ref().unwrap().containers.len()
        });
        assert_eq!(containers, [1, 1, 0]);
    }

    #[test]
    fn only_our_own_subnets_state_counts() {
        let states = ["pod-net", "vnet1-pod-net", "mypod-net", "pod-net2"];
        assert_eq!(
            states.map(|state| is_about(state, "Pod_Net")),
            [true, true, false, false]
        );
        assert!(is_about("other", ""));
    }
}
