//! From what the user typed to pods, a Service or an address.

use std::net::IpAddr;

use anyhow::{Context, anyhow, bail};
use fairlead_manifests::Snapshot;
use fairlead_model::ObjectName;
use fairlead_model::address::parse_address;
use fairlead_model::inventory::{Service, WorkloadName};
use fairlead_model::pod::{Lifecycle, Pod};
use fairlead_policy_analysis::Scene;

use crate::commands::input::has_namespace;
use crate::text;

const SERVICE: &str = "Service";
/// As kubectl names them; the first short form is the one that we suggest.
const KINDS: [(&str, &str); 9] = [
    (WorkloadName::POD, "po"),
    (SERVICE, "svc"),
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("Job", "job"),
    ("CronJob", "cj"),
    ("ReplicationController", "rc"),
];
const LEAST_LIKENESS: f64 = 0.6;
const SUGGESTIONS: usize = 3;

pub enum Target<'a> {
    /// With the address by which they were named, if they were.
    Pods(Vec<&'a Pod>, Option<IpAddr>),
    Service(&'a Service, Option<IpAddr>),
    Node(&'a str, IpAddr),
    Outside(IpAddr),
}

impl Target<'_> {
    /// Whether a connection in this address's family can be meant. A Service keeps the family.
    pub fn serves(&self, address: IpAddr) -> bool {
        let Self::Service(service, named) = self else {
            return true;
        };
        let addresses = if named.is_some() {
            named.as_slice()
        } else {
            &service.addresses
        };
        addresses.is_empty() || addresses.iter().any(|own| own.is_ipv4() == address.is_ipv4())
    }
}

pub struct Names<'a> {
    pub snapshot: &'a Snapshot,
    pub scene: &'a Scene<'a>,
    pub namespace: &'a str,
}

impl<'a> Names<'a> {
    /// An address, or `[NAMESPACE/][KIND/]NAME`.
    pub fn resolve(&self, text: &str) -> anyhow::Result<Target<'a>> {
        if let Ok(address) = parse_address(text) {
            return Ok(self.holder_of(address));
        }
        let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [address, _] if parse_address(address).is_ok() => {
                bail!("{text} is a range; give one address in it")
            }
            [name] => (self.namespace, None, name),
            [kind, name] if known_kind(kind).is_some() && !has_namespace(self.snapshot, kind) => {
                (self.namespace, Some(kind), name)
            }
            [namespace, name] => (namespace, None, name),
            [namespace, kind, name] => (namespace, Some(kind), name),
            _ => bail!("{text:?} is not an address, NAMESPACE/POD or NAMESPACE/KIND/NAME"),
        };
        let kind = kind.map(|kind| known_kind(kind).unwrap_or(kind));
        self.named(&ObjectName::new(namespace, name), kind)
            .with_context(|| self.not_found(text, name))?
    }

    fn holder_of(&self, address: IpAddr) -> Target<'a> {
        let Snapshot {
            pods,
            nodes,
            inventory,
            ..
        } = self.snapshot;
        let holders = pods
            .iter()
            .filter(|pod| pod.is_on_pod_network() && pod.addresses.contains(&address));
        let hosted = || {
            pods.iter()
                .find(|pod| pod.host_addresses.contains(&address))?
                .node
                .as_deref()
        };
        if let Some(pod) = holders.max_by_key(|pod| (pod.lifecycle, pod.created)) {
            Target::Pods(vec![pod], Some(address))
        } else if let Some(node) = nodes
            .iter()
            .find(|node| node.addresses.contains(&address))
            .map(|node| &*node.name)
            .or_else(hosted)
        {
            Target::Node(node, address)
        } else {
            let service = inventory
                .services
                .iter()
                .find(|service| service.addresses.contains(&address));
            service.map_or(Target::Outside(address), |service| {
                Target::Service(service, Some(address))
            })
        }
    }

    /// With no kind: a pod, else a workload, else a Service.
    fn named(&self, name: &ObjectName, kind: Option<&str>) -> Option<anyhow::Result<Target<'a>>> {
        let may_be = |candidate: &str| kind.is_none_or(|kind| kind.eq_ignore_ascii_case(candidate));
        let pod = self
            .snapshot
            .pods
            .iter()
            .find(|pod| pod.name == *name)
            .filter(|_| may_be(WorkloadName::POD));
        if pod.is_some_and(|pod| pod.lifecycle == Lifecycle::Finished) {
            return Some(Err(anyhow!("the pod {name} has finished, and has no network")));
        }
        let is_it = |workload: &WorkloadName| workload.name == *name && may_be(&workload.kind);
        let groups: Vec<_> = self
            .scene
            .groups
            .iter()
            .filter(|(workload, _)| is_it(workload))
            .collect();
        let pods: Vec<_> = match (pod, &groups[..]) {
            (Some(pod), _) => vec![pod],
            (None, [(_, group)]) => group.pods.clone(),
            // A lower controller's pods, or one that a StatefulSet would make.
            (None, []) => {
                let controllers = &self.snapshot.inventory.controllers;
                let is_planned = |pod: &Pod| pod.name == *name && may_be(WorkloadName::POD);
                self.scene
                    .pods()
                    .filter(|pod| is_planned(pod) || controllers.get(&pod.name).is_some_and(is_it))
                    .collect()
            }
            (None, several) => {
                let choices = text::some_of(
                    several
                        .iter()
                        .map(|(workload, _)| spelled(&workload.name, &workload.kind)),
                );
                return Some(Err(anyhow!("{name} could be any of {choices}")));
            }
        };
        let service = || {
            self.snapshot
                .inventory
                .services
                .iter()
                .find(|service| service.name == *name && may_be(SERVICE))
        };
        if pods.is_empty() {
            service().map(|service| Target::Service(service, None))
        } else {
            Some(Target::Pods(pods, None))
        }
        .map(Ok)
    }

    fn not_found(&self, text: &str, name: &str) -> String {
        let pods = self
            .snapshot
            .pods
            .iter()
            .map(|pod| (&pod.name, WorkloadName::POD));
        let workloads = self
            .scene
            .groups
            .keys()
            .map(|workload| (&workload.name, &*workload.kind));
        let services = self
            .snapshot
            .inventory
            .services
            .iter()
            .map(|service| (&service.name, SERVICE));
        let mut likely: Vec<_> = (pods.chain(workloads).chain(services))
            .map(|(candidate, kind)| {
                (
                    strsim::normalized_damerau_levenshtein(name, &candidate.name),
                    candidate,
                    kind,
                )
            })
            .filter(|(likeness, candidate, _)| {
                *likeness >= LEAST_LIKENESS || candidate.name.starts_with(name)
            })
            .map(|(likeness, candidate, kind)| (likeness, spelled(candidate, kind)))
            .map(|(likeness, spelling)| {
                (
                    likeness + strsim::normalized_damerau_levenshtein(text, &spelling),
                    spelling,
                )
            })
            .collect();
        likely.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
        likely.dedup();
        let hint = match Vec::from_iter(likely.into_iter().take(SUGGESTIONS).map(|(_, spelling)| spelling))
            .join(" or ")
        {
            none if none.is_empty() => "`fairlead matrix` lists the workloads".into(),
            some => format!("did you mean {some}?"),
        };
        format!("there is no pod, workload or Service {text}; {hint}")
    }
}

fn known_kind(word: &str) -> Option<&'static str> {
    let is = |form: &str| form.eq_ignore_ascii_case(word) || format!("{form}s").eq_ignore_ascii_case(word);
    KINDS
        .into_iter()
        .find(|(kind, short)| is(kind) || *short == word)
        .map(|(kind, _)| kind)
}

fn spelled(name: &ObjectName, kind: &str) -> String {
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
