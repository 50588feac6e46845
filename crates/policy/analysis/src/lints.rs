//! Finds policies that are valid, but probably not what was meant.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fairlead_model::inventory::{Webhook, WorkloadName};
use fairlead_model::labels::{Labels, Operator, Selector};
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{Direction, NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_model::{ObjectName, Uid};
use fairlead_policy_engine::has_port;
use fairlead_policy_engine::{Connection, Limit, Reason, TrafficPeer, evaluate};

use crate::{ClusterView, text};

const SYSTEM_NAMESPACE: &str = "kube-system";
const DNS_PORT: u16 = 53;
const DNS_APPS: [&str; 3] = ["kube-dns", "coredns", "node-local-dns"];
/// AKS uses the first label; GKE and the upstream manifests use the second.
const KONNECTIVITY_LABELS: [(&str, &str); 2] =
    [("app", "konnectivity-agent"), ("k8s-app", "konnectivity-agent")];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub policy: ObjectName,
    /// The rule's direction and its index in that list.
    pub rule: Option<(Direction, usize)>,
    pub lint: Lint,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lint {
    SelectsNoPod(Selector),
    PeerMatchesNoPod(PodQuery),
    /// The policy leaves these workloads without DNS. The list is empty if the namespace has none.
    NoDns(Vec<WorkloadName>),
    WebhookCutOff {
        webhook: String,
        service: ObjectName,
        port: u16,
    },
    /// Azure NPM on Windows ignored the policy, or part of it, because of these features.
    IgnoredByNpm(Vec<&'static str>),
    ChurnsAcls,
    /// Every node refuses the policy.
    OverLimit(Limit),
}

impl Lint {
    /// The name that `check` prints. Scripts filter by it, so it must not change.
    pub fn code(&self) -> &'static str {
        match self {
            Self::SelectsNoPod(_) | Self::PeerMatchesNoPod(_) => "selects-nothing",
            Self::NoDns(_) => "no-dns",
            Self::WebhookCutOff { .. } => "webhook-cut-off",
            Self::IgnoredByNpm(_) => "ignored-by-npm",
            Self::ChurnsAcls => "acl-churn",
            Self::OverLimit(_) => "over-limit",
        }
    }

    /// Whether `check` counts it as an error and not as a warning.
    pub fn is_error(&self) -> bool {
        matches!(self, Self::OverLimit(_))
    }
}

impl fmt::Display for Lint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SelectsNoPod(selector) => {
                let selector = text::requirements(selector.requirements());
                write!(
                    f,
                    "its podSelector ({selector}) matches no pod, so it protects nothing"
                )
            }
            Self::PeerMatchesNoPod(query) => {
                let pods = describe_selector(&query.pods);
                let namespaces = describe_selector(&query.namespaces);
                write!(
                    f,
                    "a peer (pods: {pods}; namespaces: {namespaces}) matches no pod, so it allows nothing"
                )
            }
            Self::NoDns(workloads) => {
                let clients = if workloads.is_empty() {
                    "its pods".into()
                } else {
                    text::some_of(workloads)
                };
                write!(
                    f,
                    "it isolates egress, and no policy lets {clients} reach DNS; allow UDP and TCP port 53"
                )
            }
            Self::WebhookCutOff {
                webhook,
                service,
                port,
            } => write!(
                f,
                "the API server may not reach the admission webhook {webhook} (Service {service}); \
                 allow the pods konnectivity-agent of kube-system on TCP port {port}"
            ),
            Self::IgnoredByNpm(features) => write!(
                f,
                "Azure NPM on Windows ignored it, or part of it, for its use of {}; \
                 it will now apply in full",
                features.join(" and ")
            ),
            Self::OverLimit(limit) => write!(f, "{limit}, so it isolates its pods and allows nothing"),
            Self::ChurnsAcls => f.write_str(
                "on Windows, each selected peer that comes or goes rewrites the pod's ACLs, \
                 which can reset its connections; an ipBlock does not",
            ),
        }
    }
}

fn describe_selector(selector: &Selector) -> String {
    let requirements = text::requirements(selector.requirements());
    if requirements.is_empty() {
        "any".into()
    } else {
        requirements
    }
}

/// Runs every lint. With `all_windows`, every pod is taken to run on Windows.
pub fn lint(view: &ClusterView<'_>, all_windows: bool) -> Vec<Finding> {
    let pods = view.distinct(view.pods().filter(|pod| pod.is_on_pod_network()));
    let windows_groups = view.groups.values().filter(|group| group.on_windows);
    let windows_pods = view.distinct(
        windows_groups
            .flat_map(|group| group.pods.iter().copied())
            .filter(|pod| pod.is_on_pod_network()),
    );
    let mut findings = without_dns(view);
    for policy in view.policies {
        if let Some(limit) = view.cluster.refused().get(&policy.name) {
            findings.push(Finding {
                policy: policy.name.clone(),
                rule: None,
                lint: Lint::OverLimit(*limit),
            });
            continue;
        }
        let mut found = if pods.is_empty() {
            Vec::new()
        } else {
            unmatched_selectors(view, policy, &pods)
        };
        if all_windows || windows_pods.iter().any(|pod| policy.selects(pod)) {
            found.extend(on_windows(view, policy));
        }
        findings.extend(found.into_iter().map(|(rule, lint)| Finding {
            policy: policy.name.clone(),
            rule,
            lint,
        }));
    }
    findings.extend(
        view.inventory
            .webhooks
            .iter()
            .filter_map(|webhook| blocked_webhook(view, webhook)),
    );
    findings.sort();
    findings.dedup();
    findings
}

type PolicyLints = Vec<(Option<(Direction, usize)>, Lint)>;

fn unmatched_selectors(view: &ClusterView<'_>, policy: &NetworkPolicy, pods: &[&Pod]) -> PolicyLints {
    let mut found = PolicyLints::new();
    // A default deny in a namespace that is still empty is as it should be.
    if policy.pod_selector != Selector::default() && !pods.iter().any(|pod| policy.selects(pod)) {
        found.push((None, Lint::SelectsNoPod(policy.pod_selector.clone())));
    }
    // An application's manifests refer to the cluster's DNS without holding it.
    let system_is_unseen = !pods.iter().any(|pod| &*pod.name.namespace == SYSTEM_NAMESPACE);
    let may_mean_system = |query: &PodQuery| {
        let names_it =
            query.namespaces != Selector::default() && query.matches_namespace(SYSTEM_NAMESPACE, None);
        system_is_unseen
            && (names_it
                || query
                    .pods
                    .requirements()
                    .any(|requirement| requirement.key == "k8s-app"))
    };
    for (direction, rule) in policy.all_rules() {
        for query in queries(rule).filter(|query| !may_mean_system(query)) {
            if !pods.iter().any(|pod| view.cluster.is_selected(query, pod)) {
                found.push((
                    Some((direction, rule.index)),
                    Lint::PeerMatchesNoPod(query.clone()),
                ));
            }
        }
    }
    found
}

/// Where DNS runs is the cluster's business, so a rule that names its port is enough. A rule for all
/// ports is usually about something else, and counts only if its peers could be the usual DNS pods.
fn allows_dns(view: &ClusterView<'_>, rule: &PolicyRule) -> bool {
    if rule.ports != Ports::Any {
        return rule.ports.contains(Protocol::Udp, DNS_PORT)
            || rule.named_ports.iter().any(|port| &*port.name == "dns");
    }
    let may_be_dns = |peer: &Peer| {
        let Peer::Pods(query) = peer else { return true };
        // The input may lack a label that the cluster's namespace has.
        let names_system = query.namespaces.requirements().any(|requirement| {
            matches!(&requirement.operator, Operator::In(values) if values.contains(SYSTEM_NAMESPACE))
        });
        let system = Namespace::new(SYSTEM_NAMESPACE, &Labels::default());
        let labels = view
            .cluster
            .namespace_labels(SYSTEM_NAMESPACE)
            .unwrap_or(&system.labels);
        (names_system || query.namespaces.matches(labels))
            && DNS_APPS
                .iter()
                .any(|app| query.pods.matches(&Labels::from_iter([("k8s-app", *app)])))
    };
    rule.peers
        .as_ref()
        .is_none_or(|peers| peers.iter().any(may_be_dns))
}

fn without_dns(view: &ClusterView<'_>) -> Vec<Finding> {
    if view.cluster.allow_to_node().contains(Protocol::Udp, DNS_PORT) {
        return Vec::new();
    }
    let has_dns = |rules: &[PolicyRule]| rules.iter().any(|rule| allows_dns(view, rule));
    let mut blocked = BTreeMap::<&ObjectName, BTreeSet<&WorkloadName>>::new();
    for (name, group) in &view.groups {
        for pod in view.distinct(group.pods.iter().copied()) {
            let isolating: Vec<_> = view.cluster.isolating(pod, Direction::Egress).collect();
            if let Some((first, _)) = isolating
                .first()
                .filter(|_| !isolating.iter().any(|(_, rules)| has_dns(rules)))
            {
                blocked.entry(&first.name).or_default().insert(name);
            }
        }
    }
    // With no pods to go by, any policy of the namespace may be the one that allows it.
    let mut provided: BTreeSet<_> = view.groups.keys().map(|name| &name.name.namespace).collect();
    let with_dns = view
        .policies
        .iter()
        .filter(|policy| policy.rules.egress.as_deref().is_some_and(has_dns));
    provided.extend(with_dns.map(|policy| &policy.name.namespace));
    for policy in view
        .policies
        .iter()
        .filter(|policy| policy.rules.egress.is_some())
    {
        if provided.insert(&policy.name.namespace) {
            blocked.entry(&policy.name).or_default();
        }
    }
    let finding = |(policy, workloads): (&ObjectName, BTreeSet<&WorkloadName>)| Finding {
        policy: policy.clone(),
        rule: None,
        lint: Lint::NoDns(workloads.into_iter().cloned().collect()),
    };
    blocked.into_iter().map(finding).collect()
}

/// On AKS and GKE, the API server reaches a webhook through konnectivity's pods.
fn blocked_webhook(view: &ClusterView<'_>, webhook: &Webhook) -> Option<Finding> {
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

    let backends = view.backends(service, port);
    let mut pairs = backends
        .iter()
        .flat_map(|backend| agents.iter().map(move |agent| (agent, backend)));
    pairs.find_map(|(agent, (pod, port))| {
        let from = TrafficPeer::Pod(agent, agent.addresses.first().copied());
        let connection = Connection {
            from,
            to: TrafficPeer::Pod(pod, None),
            protocol: Protocol::Tcp,
            port: *port,
        };
        let Reason::Denied(policies) = evaluate(&view.cluster, &connection).ingress else {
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
        let lint = Lint::WebhookCutOff {
            webhook: webhook.name.clone(),
            service: service.name.clone(),
            port: *port,
        };
        Some(Finding {
            policy: policies.into_iter().next()?,
            rule: None,
            lint,
        })
    })
}

fn on_windows(view: &ClusterView<'_>, policy: &NetworkPolicy) -> PolicyLints {
    let any_rule = |test: &dyn Fn(&PolicyRule) -> bool| policy.all_rules().any(|(_, rule)| test(rule));
    let is_negative = |selector: &Selector| {
        selector
            .requirements()
            .any(|r| matches!(r.operator, Operator::NotIn(_) | Operator::DoesNotExist))
    };
    let has_ipv6 =
        |peer: &Peer| matches!(peer, Peer::Block(block) if block.cidrs().any(|cidr| cidr.addr().is_ipv6()));
    let features = [
        (
            "ipBlock.except",
            view.inventory.policies_with_except.contains(&policy.name),
        ),
        ("a named port", any_rule(&|rule| !rule.named_ports.is_empty())),
        (
            "SCTP",
            any_rule(
                &|rule| matches!(&rule.ports, Ports::Only(listed) if listed.get(Protocol::Sctp).is_some()),
            ),
        ),
        (
            "IPv6",
            any_rule(&|rule| rule.peers.iter().flatten().any(has_ipv6)),
        ),
        (
            "NotIn or DoesNotExist",
            is_negative(&policy.pod_selector)
                || any_rule(&|rule| {
                    queries(rule).any(|q| is_negative(&q.pods) || is_negative(&q.namespaces))
                }),
        ),
    ];
    let used: Vec<_> = features
        .into_iter()
        .filter_map(|(feature, is_used)| is_used.then_some(feature))
        .collect();
    let mut found = PolicyLints::new();
    if !used.is_empty() {
        found.push((None, Lint::IgnoredByNpm(used)));
    }
    if let Some((direction, rule)) = policy
        .all_rules()
        .find(|(_, rule)| queries(rule).next().is_some())
    {
        found.push((Some((direction, rule.index)), Lint::ChurnsAcls));
    }
    found
}

fn queries(rule: &PolicyRule) -> impl Iterator<Item = &PodQuery> {
    rule.peers.iter().flatten().filter_map(|peer| match peer {
        Peer::Pods(query) => Some(query),
        Peer::Block(_) => None,
    })
}
