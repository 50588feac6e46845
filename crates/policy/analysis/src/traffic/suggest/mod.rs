//! Drafts the policies that admit a namespace's recorded flows and nothing else.

mod addresses;
mod check;
mod drafts;
mod selectors;

use std::collections::{BTreeMap, BTreeSet};

use fairlead_model::dns;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_policy_flows::{Flow, FlowPort, Verdict};

pub use self::check::{Checked, NotAllowed};
pub use self::drafts::{Draft, Peer, PortList, Rule};
pub use self::selectors::PodSelector;
use self::selectors::{Selection, Selectors};
use super::{Host, Link, Place, Resolver};
use crate::text;

pub struct Request<'a> {
    pub namespace: &'a str,
    /// Admits the flows that an enforced policy denied too.
    pub with_denied: bool,
    pub by_domain_name: bool,
}

/// Something that the reviewer of the policies should know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub code: &'static str,
    pub message: String,
}

pub struct Suggestion<'a> {
    pub drafts: Vec<Draft>,
    /// The number of recorded flows that the drafts admit.
    pub admitted: usize,
    /// Each has the reason for which it is not admitted.
    pub left_out: Vec<(&'a Flow, String)>,
    pub notes: Vec<Note>,
    /// The admitted flows, and the DNS queries that they need.
    links: BTreeSet<Link>,
    selections: BTreeMap<WorkloadName, Selection>,
}

impl Note {
    pub fn new(code: &'static str, message: String) -> Self {
        Self { code, message }
    }
}

impl Request<'_> {
    fn own<'h>(&self, host: &'h Host) -> Option<&'h WorkloadName> {
        host.workload()
            .filter(|name| &*name.name.namespace == self.namespace)
    }
}

impl<'a> Suggestion<'a> {
    pub fn new(resolver: &Resolver<'_>, flows: &'a [Flow], request: &Request<'_>) -> Self {
        let mut links = BTreeSet::new();
        let mut left_out = Vec::new();
        let mut admitted = 0;
        for flow in flows {
            let is_own = |link: &Link| request.own(&link.from).or(request.own(&link.to)).is_some();
            let is_named = [&flow.from, &flow.to]
                .iter()
                .any(|end| end.namespace() == Some(request.namespace));
            let mut found = match resolver.links(flow) {
                Ok(found) => found,
                Err(error) => {
                    left_out.extend(is_named.then(|| (flow, error.to_string())));
                    continue;
                }
            };
            found.retain(|link| is_own(link) && !is_exempt(link));
            if found.is_empty() {
                continue;
            }
            if flow.verdict == Verdict::Denied && !request.with_denied {
                left_out.push((flow, "a policy denied it; --include-denied admits it".into()));
            } else if flow.port.port().is_none_or(|(_, number)| number == 0) {
                left_out.push((
                    flow,
                    "NetworkPolicy can allow only TCP, UDP and SCTP ports".into(),
                ));
            } else {
                admitted += 1;
                links.extend(found);
            }
        }
        links.extend(dns_links(resolver, request, &links));

        let selectors = Selectors::new(resolver, flows);
        let hosts = links.iter().flat_map(|link| [&link.from, &link.to]);
        let workloads: BTreeSet<_> = hosts.filter_map(Host::workload).collect();
        let selections = (workloads.into_iter())
            .map(|name| (name.clone(), selectors.of(name)))
            .collect();
        let mut notes = Vec::new();
        let mut suggestion = Self {
            drafts: drafts::from_links(resolver, request, &links, &selections, &mut notes),
            admitted,
            left_out,
            notes,
            links,
            selections,
        };
        suggestion.add_notes(resolver, request);
        suggestion
    }

    fn add_notes(&mut self, resolver: &Resolver<'_>, request: &Request<'_>) {
        for (name, selection) in &self.selections {
            if selection.selector.labels.is_empty() {
                let message = format!(
                    "{name} has no stable label, so future pods may match its selector; give it a label of its own"
                );
                self.notes.push(Note::new("no-labels", message));
            }
            if resolver.absent.get(name).is_some_and(|pod| !dns::is_server(pod)) {
                let message = format!(
                    "{name} is not in the input, and is admitted by its recorded labels; if it is gone for good, \
                     delete its rules"
                );
                self.notes.push(Note::new("absent-workload", message));
            }
        }
        let idle = resolver.workloads_in(request.namespace).into_iter();
        for name in idle.filter(|name| !self.selections.contains_key(*name)) {
            self.notes.push(match &*name.kind {
                "CronJob" => Note::new(
                    "cronjob-not-seen",
                    format!(
                        "{name} has not run while flows were recorded, or made no allowed connection, so its next \
                         run may be cut off; run it once, and suggest again"
                    ),
                ),
                _ => Note::new("idle-workload", format!("{name} has no flow to admit, so it gets no policy")),
            });
        }
        let named = self.links.iter().filter_map(|link| match &link.to {
            Host::Address(_, place) => drafts::domain(place),
            Host::Workload(_) => None,
        });
        let named: BTreeSet<_> = named.collect();
        if !named.is_empty() && !request.by_domain_name {
            let message = format!(
                "the addresses of {} may change; --domain-names allows the names instead",
                text::some_of(named)
            );
            self.notes.push(Note::new("addresses-may-change", message));
        }
    }
}

/// A pod's own node needs no rule. Its DNS cache does, since it answers only pods that may use DNS.
fn is_exempt(link: &Link) -> bool {
    let is_own_node = |host: &Host| matches!(host, Host::Address(_, Place::OwnNode));
    let is_dns = link.port.port().is_some_and(|(_, number)| number == dns::PORT);
    is_own_node(&link.from) || (is_own_node(&link.to) && !is_dns)
}

/// Every client may query the cluster's DNS, because its last lookup may be older than the record. A resolver is
/// allowed over TCP as well as UDP, because a long answer is asked for again over TCP.
fn dns_links(resolver: &Resolver<'_>, request: &Request<'_>, links: &BTreeSet<Link>) -> Vec<Link> {
    let mut servers = BTreeSet::new();
    for name in (resolver.workloads_in(dns::NAMESPACE).into_iter()).chain(resolver.absent.keys()) {
        for pod in resolver.pods(name).into_iter().filter(|pod| dns::is_server(pod)) {
            let port = |protocol| FlowPort::Port(protocol, dns::port_of(pod, protocol));
            servers.extend(dns::PROTOCOLS.map(|protocol| (name, port(protocol))));
        }
    }
    let mut added = Vec::new();
    let clients: BTreeSet<_> = links.iter().filter_map(|link| request.own(&link.from)).collect();
    for client in clients {
        added.extend(servers.iter().map(|(server, port)| Link {
            from: Host::Workload(client.clone()),
            to: Host::Workload((*server).clone()),
            port: *port,
        }));
    }
    for link in links {
        let FlowPort::Port(Protocol::Udp, number) = link.port else {
            continue;
        };
        let serves_dns = |pod: &Pod| {
            let mut ports = pod.named_ports.iter();
            dns::is_server(pod)
                || ports.any(|(port, declared)| *declared == number && port.name.starts_with("dns"))
        };
        let pods = link
            .to
            .workload()
            .map(|name| resolver.pods(name))
            .unwrap_or_default();
        if number == dns::PORT || pods.into_iter().any(serves_dns) {
            added.push(Link {
                port: FlowPort::Port(Protocol::Tcp, number),
                ..link.clone()
            });
        }
    }
    added
}
