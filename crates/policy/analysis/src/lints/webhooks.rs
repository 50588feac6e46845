//! The lint `webhook-cut-off`.

use fairlead_model::inventory::Webhook;
use fairlead_model::labels::Labels;
use fairlead_model::plan::Action;
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{Direction, Peer, PolicyRule};
use fairlead_model::ports::Protocol;
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::{Cluster, Connection, Reason, TrafficPeer, evaluate, has_port};

use super::{Finding, Lint, SYSTEM_NAMESPACE};
use crate::ClusterView;

/// AKS uses the first label; GKE and the upstream manifests use the second.
const KONNECTIVITY_LABELS: [(&str, &str); 2] =
    [("app", "konnectivity-agent"), ("k8s-app", "konnectivity-agent")];

/// On AKS and GKE, the API server reaches a webhook through konnectivity's pods.
pub(super) fn blocked(view: &ClusterView<'_>, webhook: &Webhook) -> Option<Finding> {
    let service = view
        .inventory
        .services
        .iter()
        .find(|service| service.name == webhook.service)?;
    let port = service
        .ports
        .iter()
        .find(|port| port.number == webhook.port && port.protocol == Protocol::Tcp)?;
    let is_agent = |pod: &&Pod| {
        &*pod.name.namespace == SYSTEM_NAMESPACE
            && KONNECTIVITY_LABELS
                .iter()
                .any(|(k, v)| pod.labels.get(k) == Some(v))
    };
    let assumed = Pod::planned(
        Uid::new("konnectivity"),
        ObjectName::new(SYSTEM_NAMESPACE, "konnectivity-agent"),
        Labels::from_iter(KONNECTIVITY_LABELS),
    );
    let mut agents = view.distinct(view.pods().filter(is_agent));
    if agents.is_empty() {
        agents.push(&assumed);
    }

    // A guardrail's Deny would take in an unseen namespace, whatever labels it asks for.
    let system = Namespace::new(SYSTEM_NAMESPACE, &Labels::default());
    let cluster = Cluster::new([&system].into_iter().chain(view.namespaces), view.policies)
        .with_cluster_policies(view.cluster.cluster_policies().iter().copied())
        .refusing(view.cluster.refused().clone());
    let backends = view.backends(service, port);
    let mut pairs = backends
        .iter()
        .flat_map(|backend| agents.iter().map(move |agent| (agent, backend)));
    pairs.find_map(|(agent, (pod, port))| {
        let from = TrafficPeer::Pod(agent, agent.addresses.first().copied());
        let connection = Connection {
            from,
            to: TrafficPeer::Pod(pod, pod.addresses.first().copied()),
            protocol: Protocol::Tcp,
            port: *port,
        };
        let lint = Lint::WebhookCutOff {
            webhook: webhook.name.clone(),
            service: service.name.clone(),
            port: *port,
        };
        let verdict = evaluate(&cluster, &connection);
        for (direction, reason) in [
            (Direction::Egress, &verdict.egress),
            (Direction::Ingress, &verdict.ingress),
        ] {
            if let Reason::Cluster(rule) = reason
                && rule.action == Action::Deny
            {
                return Some(Finding {
                    policy: (*rule.origin.policy).clone(),
                    rule: Some((direction, rule.origin.rule)),
                    lint,
                });
            }
        }
        let Reason::Denied(policies) = verdict.ingress else {
            return None;
        };
        // An agent whose address is unknown may well lie in a block.
        let has_block = |rule: &PolicyRule| {
            rule.peers
                .iter()
                .flatten()
                .any(|peer| matches!(peer, Peer::Block(_)))
        };
        let mut rules = view
            .cluster
            .isolating(pod, Direction::Ingress)
            .flat_map(|(_, rules)| rules);
        if agent.addresses.is_empty() && rules.any(|rule| has_block(rule) && has_port(rule, &connection)) {
            return None;
        }
        Some(Finding {
            policy: policies.into_iter().next()?,
            rule: None,
            lint,
        })
    })
}
