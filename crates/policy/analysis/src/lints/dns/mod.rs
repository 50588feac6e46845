//! The lint `no-dns`, which follows a pod's queries through the tiers.

mod servers;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, Peer, PolicyRule};
use fairlead_model::ports::{PortName, Protocol};
use fairlead_model::{ObjectName, dns};

use self::servers::Servers;
use super::{Finding, Lint};
use crate::ClusterView;

/// A policy, with its rule if that is a Deny.
type Culprit = (ObjectName, Option<(Direction, usize)>);

pub(crate) struct DnsAccess<'a> {
    view: &'a ClusterView<'a>,
    servers: Servers<'a>,
    /// `--allow-to-node` covers DNS, so there is a cache on the node.
    is_exempt: bool,
    /// For each cluster policy in order, the first egress rule that matches queries.
    guardrails: Vec<(&'a ClusterNetworkPolicy, &'a ClusterRule)>,
}

pub(super) fn findings(view: &ClusterView<'_>) -> Vec<Finding> {
    let access = DnsAccess::of(view);
    let mut cut_off = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, group) in &view.groups {
        // A DNS server asks others than the cluster's.
        let clients = group.pods.iter().copied();
        for pod in view.distinct(clients.filter(|pod| pod.is_on_pod_network() && !dns::is_server(pod))) {
            let at_client = access.denied_at_client(pod).map(|culprit| (culprit, true));
            if let Some(key) = at_client.or_else(|| Some((access.denied_at_server(pod)?, false))) {
                cut_off.entry(key).or_default().insert(name.clone());
            }
        }
    }
    for culprit in access.in_empty_namespaces().chain(access.with_no_subjects()) {
        cut_off.entry((culprit, true)).or_default();
    }
    let port = access.servers.cluster_port.unwrap_or(dns::PORT);
    let findings = cut_off
        .into_iter()
        .map(|(((policy, rule), is_at_client), names)| {
            let names = Vec::from_iter(names);
            let lint = match (is_at_client, rule) {
                (true, None) => Lint::NoDns(names, port),
                (true, Some(_)) => Lint::DnsDenied(names, port),
                (false, _) => Lint::DnsRefuses(names),
            };
            Finding { policy, rule, lint }
        });
    findings.collect()
}

impl<'a> DnsAccess<'a> {
    pub fn of(view: &'a ClusterView<'a>) -> Self {
        let servers = Servers::of(view);
        let is_exempt = view.cluster.allow_to_node().contains(Protocol::Udp, dns::PORT);
        let matches = |rule: &&ClusterRule| match (rule.action, as_policy_rule(rule)) {
            (Action::Deny, rule) => servers.are_all_matched_by(&rule, is_exempt),
            (Action::Accept | Action::Pass, rule) => servers.are_allowed_by(&rule),
        };
        let policies = view.cluster.cluster_policies().iter();
        let guardrails =
            policies.filter_map(|policy| Some((*policy, policy.rules.egress.iter().find(matches)?)));
        Self {
            view,
            guardrails: guardrails.collect(),
            servers,
            is_exempt,
        }
    }

    /// Returns the policy that keeps a pod from DNS.
    pub fn denied_by(&self, pod: &Pod) -> Option<ObjectName> {
        let culprit = self.denied_at_client(pod).or_else(|| self.denied_at_server(pod));
        culprit.map(|(policy, _)| policy)
    }

    fn denied_at_client(&self, pod: &Pod) -> Option<Culprit> {
        let cluster = &self.view.cluster;
        let isolating: Vec<_> = cluster.isolating(pod, Direction::Egress).collect();
        let by_namespace = isolating.first().map(|(first, _)| {
            let has_dns = isolating.iter().any(|(_, rules)| self.allow_it(rules));
            (!has_dns).then(|| (first.name.clone(), None))
        });
        self.through_tiers(
            |policy, _| cluster.is_selected(&policy.subject, pod),
            by_namespace,
        )
    }

    fn denied_at_server(&self, pod: &Pod) -> Option<Culprit> {
        self.servers.refusing(pod).filter(|_| !self.is_exempt)
    }

    /// `by_namespace` is the verdict of NetworkPolicy, if that isolates the pod.
    fn through_tiers(
        &self,
        applies: impl Fn(&ClusterNetworkPolicy, Action) -> bool,
        by_namespace: Option<Option<Culprit>>,
    ) -> Option<Culprit> {
        let verdict_of = |tier| {
            let mut rules = self.guardrails.iter();
            let (policy, rule) =
                rules.find(|(policy, rule)| policy.tier == tier && applies(policy, rule.action))?;
            match rule.action {
                Action::Accept => Some(None),
                Action::Deny => Some(Some((policy.name.clone(), Some((Direction::Egress, rule.index))))),
                Action::Pass => None,
            }
        };
        verdict_of(ClusterTier::Admin)
            .or(self.is_exempt.then_some(None))
            .or(by_namespace)
            .or_else(|| verdict_of(ClusterTier::Baseline))
            .flatten()
    }

    fn allow_it(&self, rules: &[PolicyRule]) -> bool {
        rules.iter().any(|rule| self.servers.are_allowed_by(rule))
    }

    /// With no pods to go by, any policy of the namespace may be the one that allows DNS, or a guardrail may.
    fn in_empty_namespaces(&self) -> impl Iterator<Item = Culprit> {
        let view = self.view;
        let mut provided: BTreeSet<_> = view.groups.keys().map(|name| &name.name.namespace).collect();
        let isolating = view
            .policies
            .iter()
            .filter_map(|policy| Some((&policy.name, policy.rules.egress.as_deref()?)));
        let with_dns = isolating.clone().filter(|(_, rules)| self.allow_it(rules));
        provided.extend(with_dns.map(|(name, _)| &name.namespace));
        let unprovided = isolating.filter(move |(name, _)| provided.insert(&name.namespace));
        unprovided.filter_map(move |(name, _)| {
            let labels = view.cluster.namespace_labels(&name.namespace);
            let labels = labels.filter(|_| !view.undeclared_namespaces.contains(&name.namespace));
            let may_accept = |policy: &ClusterNetworkPolicy, action: Action| {
                action == Action::Accept && policy.may_select_namespace(&name.namespace, labels)
            };
            self.through_tiers(may_accept, Some(Some((name.clone(), None))))
        })
    }

    /// With no pods to go by, a Deny counts unless some earlier rule may be for the same pods.
    fn with_no_subjects(&self) -> impl Iterator<Item = Culprit> {
        let view = self.view;
        let denying = self.guardrails.iter().filter(|(policy, rule)| {
            rule.action == Action::Deny
                && !view
                    .pods()
                    .any(|pod| view.cluster.is_selected(&policy.subject, pod))
        });
        denying.filter_map(|(own, _)| {
            self.through_tiers(
                |policy, action| action != Action::Deny || policy.name == own.name,
                None,
            )
        })
    }
}

/// Returns a NetworkPolicy rule that matches the same UDP traffic to pods and networks.
fn as_policy_rule(rule: &ClusterRule) -> PolicyRule {
    let peer = |peer: &ClusterPeer| match peer {
        ClusterPeer::Pods(query) => Some(Peer::Pods(query.clone())),
        ClusterPeer::Networks(networks) => Some(Peer::Block(networks.clone())),
        ClusterPeer::Nodes(_) | ClusterPeer::Domains(_) => None,
    };
    let names = rule.named_ports.iter().map(|name| PortName {
        name: name.clone(),
        protocol: Protocol::Udp,
    });
    PolicyRule {
        index: rule.index,
        peers: (rule.peers.as_ref()).map(|peers| peers.iter().filter_map(peer).collect()),
        ports: rule.ports.clone(),
        named_ports: names.collect(),
    }
}
