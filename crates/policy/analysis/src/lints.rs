//! Finds policies that are valid, but probably not what was meant.

mod dns;
mod guardrails;
mod selectors;
mod webhooks;

use std::fmt;

use fairlead_model::ObjectName;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::labels::{Operator, Selector};
use fairlead_model::policy::{Direction, NetworkPolicy, Peer, PodQuery, PolicyRule};
use fairlead_model::ports::{Ports, Protocol};
use fairlead_policy_engine::Limit;

pub(crate) use self::dns::DnsAccess;
use self::guardrails::GuardrailLint;
use crate::{ClusterView, text};

const SYSTEM_NAMESPACE: &str = "kube-system";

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
    /// The policy leaves these workloads without DNS, whose pods have this port. The list is empty if the
    /// namespace has no workload.
    NoDns(Vec<WorkloadName>, u16),
    /// As [`Self::NoDns`], by a Deny of a cluster policy.
    DnsDenied(Vec<WorkloadName>, u16),
    /// The policy keeps these workloads from the DNS pods that it selects.
    DnsRefuses(Vec<WorkloadName>),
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
    Guardrail(GuardrailLint),
}

impl Lint {
    /// The name that `check` prints. Scripts filter by it, so it must not change.
    pub fn code(&self) -> &'static str {
        match self {
            Self::SelectsNoPod(_) | Self::PeerMatchesNoPod(_) => "selects-nothing",
            Self::NoDns(..) | Self::DnsDenied(..) | Self::DnsRefuses(_) => "no-dns",
            Self::WebhookCutOff { .. } => "webhook-cut-off",
            Self::IgnoredByNpm(_) => "ignored-by-npm",
            Self::ChurnsAcls => "acl-churn",
            Self::OverLimit(_) => "over-limit",
            Self::Guardrail(lint) => lint.code(),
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
            Self::NoDns(workloads, port) | Self::DnsDenied(workloads, port) => {
                let clients = if workloads.is_empty() {
                    "its pods".into()
                } else {
                    text::some_of(workloads)
                };
                if matches!(self, Self::DnsDenied(..)) {
                    return write!(
                        f,
                        "the rule keeps {clients} from DNS; accept UDP and TCP port {port} before it"
                    );
                }
                write!(
                    f,
                    "it isolates egress, and no policy lets {clients} reach DNS; allow UDP and TCP port {port}"
                )
            }
            Self::DnsRefuses(workloads) => write!(
                f,
                "it isolates the DNS pods, and no policy lets {} reach them",
                text::some_of(workloads)
            ),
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
            Self::Guardrail(lint) => lint.fmt(f),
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
    let mut findings = dns::findings(view);
    findings.extend(guardrails::findings(view, &pods, |policy| {
        all_windows
            || windows_pods
                .iter()
                .any(|pod| view.cluster.is_selected(&policy.subject, pod))
    }));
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
            selectors::unmatched(view, policy, &pods)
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
            .filter_map(|webhook| webhooks::blocked(view, webhook)),
    );
    findings.sort();
    findings.dedup();
    findings
}

type PolicyLints = Vec<(Option<(Direction, usize)>, Lint)>;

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
