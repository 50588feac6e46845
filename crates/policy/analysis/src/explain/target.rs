//! Resolves a name or an IP address that the user typed to pods, a Service, a node or an outside host.

use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::address::parse_address;
use fairlead_model::domain::DomainPattern;
use fairlead_model::inventory::{Hidden, Service, WorkloadName};
use fairlead_model::pod::{Lifecycle, Node, Pod};

use crate::{ClusterView, text};

const SERVICE: &str = "Service";
/// Each kind is paired with kubectl's short name for it.
const KINDS: [(&str, &str); 13] = [
    (WorkloadName::POD, "po"),
    (SERVICE, "svc"),
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("Job", "job"),
    ("CronJob", "cj"),
    ("ReplicationController", "rc"),
    ("Rollout", "ro"),
    ("DeploymentConfig", "dc"),
    ("VirtualMachine", "vm"),
    ("Service.serving.knative.dev", "ksvc"),
];
const MIN_SIMILARITY: f64 = 0.6;
const MAX_SUGGESTIONS: usize = 3;

pub enum Target<'a> {
    /// The IP address is given if the user named the pod by it.
    Pods(Vec<&'a Pod>, Option<IpAddr>),
    Service(&'a Service, Option<IpAddr>),
    Node(&'a str, IpAddr),
    /// A local address of the other end's node, such as that of its DNS cache.
    NodeLocal(IpAddr),
    Outside(IpAddr),
    /// The IP address is given if the user said what the name resolves to.
    Domain(&'a str, Option<IpAddr>),
}

#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    #[error("{0} is a range; give one address in it")]
    Cidr(String),
    #[error("{0:?} is not an address, NAMESPACE/POD or NAMESPACE/KIND/NAME")]
    Malformed(String),
    #[error("{0} is a pattern; give one name that it matches")]
    Wildcard(String),
    #[error("the pod {0} has finished, and has no network")]
    Finished(ObjectName),
    #[error("{name} could be any of {}", text::some_of(.choices))]
    Ambiguous { name: ObjectName, choices: Vec<String> },
    #[error(
        "you may read only the namespace {visible}, so {text} cannot be looked up; give its address, or another -n"
    )]
    OutOfView { text: String, visible: String },
    #[error("there is no pod, workload or Service {text}; {}", hint(.suggestions))]
    NotFound { text: String, suggestions: Vec<String> },
}

fn hint(suggestions: &[String]) -> String {
    if suggestions.is_empty() {
        "`fairlead matrix` lists the workloads".into()
    } else {
        format!("did you mean {}?", suggestions.join(" or "))
    }
}

pub struct Resolver<'a> {
    pub view: &'a ClusterView<'a>,
    pub nodes: &'a [Node],
    pub default_namespace: &'a str,
    /// The addresses that every node has, and that no Node object reports.
    pub node_local_addresses: &'a [IpAddr],
}

impl<'a> Resolver<'a> {
    /// `text` is an IP address or `[NAMESPACE/][KIND/]NAME`.
    pub fn resolve(&self, text: &str) -> Result<Target<'a>, ResolveError> {
        if let Ok(address) = parse_address(text) {
            return Ok(self.by_address(address));
        }
        let is_namespace = |name: &str| {
            self.view
                .namespaces
                .iter()
                .any(|namespace| *namespace.name == *name)
        };
        let is_kind = |word: &str| {
            known_kind(word).is_some()
                || self
                    .view
                    .groups
                    .keys()
                    .any(|workload| workload.kind.eq_ignore_ascii_case(word))
        };
        let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [address, _] if parse_address(address).is_ok() => return Err(ResolveError::Cidr(text.into())),
            [name] => (self.default_namespace, None, name),
            [kind, name] if is_kind(kind) && !is_namespace(kind) => {
                (self.default_namespace, Some(kind), name)
            }
            [namespace, name] => (namespace, None, name),
            [namespace, kind, name] => (namespace, Some(kind), name),
            _ => return Err(ResolveError::Malformed(text.into())),
        };
        for gap in self.view.inventory.gaps.values() {
            if let Hidden::Outside(visible) = &gap.hides
                && **visible != *namespace
            {
                return Err(ResolveError::OutOfView {
                    text: text.into(),
                    visible: visible.to_string(),
                });
            }
        }
        let kind = kind.map(|kind| known_kind(kind).unwrap_or(kind));
        self.by_name(&ObjectName::new(namespace, name), kind)?
            .ok_or_else(|| ResolveError::NotFound {
                text: text.into(),
                suggestions: self.suggestions(text, name),
            })
    }

    /// As [`Self::resolve`], but `text` may also be a domain name. A pod's name may have dots too, and comes
    /// first unless `text` ends in one.
    pub fn resolve_server(&self, text: &'a str) -> Result<Target<'a>, ResolveError> {
        let error = match self.resolve(text) {
            Ok(target) => return Ok(target),
            Err(error @ (ResolveError::NotFound { .. } | ResolveError::OutOfView { .. })) => error,
            Err(error) => return Err(error),
        };
        let name = text.strip_suffix('.').unwrap_or(text);
        let lower_case = name.to_ascii_lowercase();
        let labels: Vec<_> = lower_case.split('.').collect();
        let service = |name, namespace| self.resolve(&format!("{namespace}/svc/{name}"));
        match labels[..] {
            ["*", ..] => Err(ResolveError::Wildcard(text.into())),
            [name, namespace, "svc"] | [name, namespace, "svc", "cluster", "local"] => {
                service(name, namespace)
            }
            // These are a mistyped IP address, and names that only the cluster's DNS knows.
            [.., last] if last.bytes().all(|byte| byte.is_ascii_digit()) => Err(error),
            [.., "svc"] | [.., "cluster", "local"] => Err(error),
            _ if text.parse::<DomainPattern>().is_err() => Err(error),
            // A pod's search path tries this as a Service first.
            [first, namespace] if name == text => {
                service(first, namespace).or(Ok(Target::Domain(name, None)))
            }
            _ => Ok(Target::Domain(name, None)),
        }
    }

    pub(super) fn by_address(&self, address: IpAddr) -> Target<'a> {
        let pods = self.view.input_pods;
        let owner = pods
            .iter()
            .filter(|pod| pod.is_on_pod_network() && pod.addresses.contains(&address))
            .max_by_key(|pod| (pod.lifecycle, pod.created));
        if let Some(pod) = owner {
            return Target::Pods(vec![pod], Some(address));
        }
        if let Some(node) = self.nodes.iter().find(|node| node.addresses.contains(&address)) {
            return Target::Node(&node.name, address);
        }
        // The input may have no Node objects, but a pod's status also lists its node's addresses.
        if let Some(pod) = pods.iter().find(|pod| pod.host_addresses.contains(&address))
            && let Some(node) = pod.node.as_deref()
        {
            return Target::Node(node, address);
        }
        // A DNS cache may have taken the address of the DNS Service.
        if self.node_local_addresses.contains(&address) || is_usual_cache_address(address) {
            return Target::NodeLocal(address);
        }
        let services = &self.view.inventory.services;
        match services
            .iter()
            .find(|service| service.addresses.contains(&address))
        {
            Some(service) => Target::Service(service, Some(address)),
            None => Target::Outside(address),
        }
    }

    /// With no `kind`, a pod is preferred to a workload, and a workload to a Service.
    fn by_name(&self, name: &ObjectName, kind: Option<&str>) -> Result<Option<Target<'a>>, ResolveError> {
        let may_be = |candidate: &str| kind.is_none_or(|kind| kind.eq_ignore_ascii_case(candidate));
        let is_pod = |pod: &Pod| pod.name == *name && may_be(WorkloadName::POD);
        if let Some(pod) = self.view.input_pods.iter().find(|pod| is_pod(pod)) {
            if pod.lifecycle == Lifecycle::Finished {
                return Err(ResolveError::Finished(name.clone()));
            }
            return Ok(Some(Target::Pods(vec![pod], None)));
        }

        let is_workload = |workload: &WorkloadName| workload.name == *name && may_be(&workload.kind);
        let groups: Vec<_> = self
            .view
            .groups
            .iter()
            .filter(|(workload, _)| is_workload(workload))
            .collect();
        let pods: Vec<_> = match &groups[..] {
            [(_, group)] => group.pods.clone(),
            // The name may be that of a Deployment's ReplicaSet, or of a pod that a StatefulSet would create.
            [] => {
                let controllers = &self.view.inventory.controllers;
                self.view
                    .pods()
                    .filter(|pod| is_pod(pod) || controllers.get(&pod.name).is_some_and(is_workload))
                    .collect()
            }
            several => {
                let choices = several
                    .iter()
                    .map(|(workload, _)| argument_for(&workload.name, &workload.kind))
                    .collect();
                return Err(ResolveError::Ambiguous {
                    name: name.clone(),
                    choices,
                });
            }
        };
        if !pods.is_empty() {
            return Ok(Some(Target::Pods(pods, None)));
        }

        let services = &self.view.inventory.services;
        let service = services
            .iter()
            .find(|service| service.name == *name && may_be(SERVICE));
        Ok(service.map(|service| Target::Service(service, None)))
    }

    /// Returns the arguments that are most similar to `text`, whose last part is `name`.
    fn suggestions(&self, text: &str, name: &str) -> Vec<String> {
        let pods = self
            .view
            .input_pods
            .iter()
            .map(|pod| (&pod.name, WorkloadName::POD));
        let workloads = self
            .view
            .groups
            .keys()
            .map(|workload| (&workload.name, &*workload.kind));
        let services = self
            .view
            .inventory
            .services
            .iter()
            .map(|service| (&service.name, SERVICE));
        let mut scored = Vec::new();
        for (candidate, kind) in pods.chain(workloads).chain(services) {
            let similarity = strsim::normalized_damerau_levenshtein(name, &candidate.name);
            if similarity >= MIN_SIMILARITY || candidate.name.starts_with(name) {
                let argument = argument_for(candidate, kind);
                let score = similarity + strsim::normalized_damerau_levenshtein(text, &argument);
                scored.push((score, argument));
            }
        }
        scored.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
        scored.dedup();
        scored
            .into_iter()
            .take(MAX_SUGGESTIONS)
            .map(|(_, argument)| argument)
            .collect()
    }
}

/// NodeLocal DNSCache and AKS's LocalDNS have link-local addresses, which no other host can answer for a pod.
/// The exception is 169.254.169.0/24, where clouds put their own metadata and DNS servers.
pub(crate) fn is_usual_cache_address(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(v4) if v4.is_link_local() && v4.octets()[2] != 169)
}

fn known_kind(word: &str) -> Option<&'static str> {
    let is = |form: &str| form.eq_ignore_ascii_case(word) || format!("{form}s").eq_ignore_ascii_case(word);
    KINDS
        .into_iter()
        .find(|(kind, short)| is(kind) || *short == word)
        .map(|(kind, _)| kind)
}

fn argument_for(name: &ObjectName, kind: &str) -> String {
    match KINDS.into_iter().find(|(known, _)| *known == kind) {
        Some((WorkloadName::POD, _)) => name.to_string(),
        found => format!(
            "{}/{}/{}",
            name.namespace,
            found.map_or(kind, |(_, short)| short),
            name.name
        ),
    }
}
