//! The lints about cluster policies that reach less far than they seem to.

use std::net::IpAddr;

use fairlead_model::cluster_policy::{ClusterNetworkPolicy, ClusterPeer, ClusterRule, ClusterTier};
use fairlead_model::labels::Selector;
use fairlead_model::plan::Action;
use fairlead_model::pod::Pod;
use fairlead_model::policy::{Direction, NetworkPolicy, PodQuery};
use fairlead_policy_engine::networks_of;

use super::formulas::{End, Flow, Rule, Search};
use super::{GuardrailLint, finding};
use crate::symbolic::{Formula, named_namespaces};
use crate::{ClusterView, Finding};

/// `is_on_windows` says whether the policy selects a Windows pod.
pub(super) fn findings(
    view: &ClusterView<'_>,
    policy: &ClusterNetworkPolicy,
    pods: &[&Pod],
    is_on_windows: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |rule, lint| findings.push(finding(&policy.name, rule, lint));
    if matches_no_pod(view, &policy.subject, pods) {
        add(None, GuardrailLint::SubjectMatchesNoPod(policy.subject.clone()));
    }
    let mut may_churn = is_on_windows;
    for (direction, rule) in policy.all_rules() {
        let at = Some((direction, rule.index));
        for peer in rule.listed_peers() {
            match peer {
                ClusterPeer::Pods(query) => {
                    if matches_no_pod(view, query, pods) {
                        add(at, GuardrailLint::PeerMatchesNoPod(query.clone()));
                    }
                    if std::mem::take(&mut may_churn) {
                        add(at, GuardrailLint::ChurnsAcls);
                    }
                }
                ClusterPeer::Nodes(selector) if matches_no_node(view, selector) => {
                    add(at, GuardrailLint::PeerMatchesNoNode(selector.clone()));
                }
                ClusterPeer::Domains(_) if is_on_windows => add(at, GuardrailLint::NamesOnWindows),
                _ => {}
            }
        }
        if names_a_port_of_no_pod(rule, pods) {
            add(at, GuardrailLint::NamedPortWithoutPods);
        }
        if direction == Direction::Ingress && denies_every_pod(rule) && may_be_open(view, policy, pods) {
            add(at, GuardrailLint::LeavesOutsideClients);
        }
    }
    findings
}

/// Files seldom hold every workload, so there only a selector within namespaces that they show can be judged.
fn matches_no_pod(view: &ClusterView<'_>, query: &PodQuery, pods: &[&Pod]) -> bool {
    let is_shown = |name: &String| {
        let has_pods = pods.iter().any(|pod| *pod.name.namespace == **name);
        has_pods && !(query.reads_namespace_labels() && view.undeclared_namespaces.contains(name.as_str()))
    };
    let is_meant = |name: &str| query.may_match_namespace(name, view.cluster.namespace_labels(name));
    let can_tell = view.inventory.is_whole_cluster
        || named_namespaces(query).is_some_and(|names| names.iter().all(is_shown));
    // A whole namespace that is still empty is guarded as it should be.
    let awaits_pods = query.pods == Selector::default()
        && (view.namespaces.iter()).any(|namespace| query.namespaces.matches(&namespace.labels));
    can_tell
        && !awaits_pods
        && !pods.is_empty()
        && !pods.iter().any(|pod| view.cluster.is_selected(query, pod))
        && !view.inventory.may_hide_pods(is_meant, true)
}

fn matches_no_node(view: &ClusterView<'_>, selector: &Selector) -> bool {
    let nodes = view.cluster.nodes();
    view.inventory.is_whole_cluster
        && !nodes.is_empty()
        && !nodes.iter().any(|node| selector.matches(&node.labels))
}

fn names_a_port_of_no_pod(rule: &ClusterRule, pods: &[&Pod]) -> bool {
    let networks = networks_of(rule);
    let has_it = |pod: &&Pod| {
        pod.addresses.iter().any(|address| networks.contains(*address))
            && (pod.named_ports.iter()).any(|(port, _)| rule.named_ports.contains(&port.name))
    };
    !rule.named_ports.is_empty()
        && !networks.is_empty()
        && !rule
            .listed_peers()
            .any(|peer| matches!(peer, ClusterPeer::Pods(_)))
        && !pods.iter().any(has_it)
}

fn denies_every_pod(rule: &ClusterRule) -> bool {
    let every_pod = ClusterPeer::Pods(PodQuery::default());
    rule.action == Action::Deny && rule.listed_peers().any(|peer| *peer == every_pod)
}

/// Whether some subject may have no NetworkPolicy to stop outside clients.
fn may_be_open(view: &ClusterView<'_>, policy: &ClusterNetworkPolicy, pods: &[&Pod]) -> bool {
    let cluster = &view.cluster;
    let mut subjects = (pods
        .iter()
        .filter(|pod| cluster.is_selected(&policy.subject, pod)))
    .peekable();
    subjects.peek().is_none()
        || subjects.any(|pod| cluster.isolating(pod, Direction::Ingress).next().is_none())
}

/// Finds the `domainNames` rules whose pods may reach every other name as well. `rules` are for egress.
pub(super) fn unrestricted_names<'a>(
    view: &ClusterView<'a>,
    search: &Search<'a>,
    rules: &[Rule<'a>],
) -> Vec<Finding> {
    let flow = Flow {
        view,
        direction: Direction::Egress,
        subject: End::Unknown,
        peer: End::Host,
    };
    let mut findings = Vec::new();
    for (position, rule) in rules.iter().enumerate() {
        let policy = rule.policy;
        if !(rule.source.listed_peers()).any(|peer| matches!(peer, ClusterPeer::Domains(_))) {
            continue;
        }
        let may_isolate = |other: &NetworkPolicy| {
            let name = &other.name.namespace;
            let labels = view.cluster.namespace_labels(name);
            let labels = labels.filter(|_| !view.undeclared_namespaces.contains(name));
            other.rules.egress.is_some() && policy.may_select_namespace(name, labels)
        };
        if policy.tier == ClusterTier::Admin && view.policies.iter().any(may_isolate) {
            continue;
        }
        let own = Formula::all([flow.has_subject(&policy.subject), flow.has_ports_of(rule)]);
        let mut later = rules[position..]
            .iter()
            .filter(|later| denies_a_network(later.source));
        if later.all(|deny| search.is_impossible(&policy.name, own.clone().and(|| flow.matches(deny)))) {
            let at = Some((Direction::Egress, rule.source.index));
            findings.push(finding(&policy.name, at, GuardrailLint::NamesRestrictNothing));
        }
    }
    findings
}

/// A Deny of the metadata address, or of some other single host, makes no allow-list.
fn denies_a_network(rule: &ClusterRule) -> bool {
    let is_link_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let networks = networks_of(rule);
    let mut ranges = networks.ranges();
    rule.action == Action::Deny
        && (rule.peers.is_none()
            || ranges.any(|range| range.start() != range.end() && !is_link_local(range.start())))
}
