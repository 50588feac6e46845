//! Decides which recorded flows the policies admit, and adds the DNS queries that those need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fairlead_model::dns;
use fairlead_model::pod::Pod;
use fairlead_model::ports::Protocol;
use fairlead_policy_flows::{End, Flow, FlowPort, Verdict};

use super::Context;
use super::selectors::Selectors;
use crate::traffic::services::Frontend;
use crate::traffic::{Host, Link, Place};

/// An outside client that tried more of a workload's undeclared ports than this was scanning it.
const MAX_UNDECLARED_PORTS: usize = 8;

#[derive(Default)]
pub(super) struct Admission<'a> {
    pub links: BTreeSet<Link>,
    pub admitted: Vec<&'a Flow>,
    /// Each has its reason. Those that a policy denied come last, since they are expected.
    pub left_out: Vec<(&'a Flow, String)>,
}

impl<'a> Admission<'a> {
    pub fn new(context: &Context<'_>, selectors: &Selectors<'_>, flows: &'a [Flow]) -> Self {
        let mut admission = Self::default();
        let mut resolved = Vec::new();
        for flow in flows {
            match links_of(context, selectors, flow) {
                Ok(links) if links.is_empty() => {}
                Ok(links) => resolved.push((flow, links)),
                Err(reason) => admission.left_out.push((flow, reason)),
            }
        }
        let scanners = scanners(context, resolved.iter().flat_map(|(_, links)| links));
        let is_scan = |link: &Link| {
            (link.from.outside_address()).is_some_and(|client| scanners.contains(&client))
                && !context.frontends_of(link).iter().any(Frontend::is_external)
        };
        let mut denied = Vec::new();
        for (flow, links) in resolved {
            if flow.verdict == Verdict::Denied && !context.request.with_denied {
                denied.push((flow, links));
            } else if links.iter().any(is_scan) {
                let reason = "the client tried so many ports that it seems to have been scanning";
                admission.left_out.push((flow, reason.into()));
            } else {
                admission.admitted.push(flow);
                admission.links.extend(links);
            }
        }
        admission.links.extend(dns_links(context, &admission.links));
        // The same connection may have been denied at one time and allowed at another.
        denied.retain(|(_, links)| !links.iter().all(|link| admission.links.contains(link)));
        let reason = "a policy denied it; --include-denied admits it";
        (admission.left_out).extend(denied.into_iter().map(|(flow, _)| (flow, reason.into())));
        admission
    }
}

/// Returns the links for which the namespace needs a rule, or why there can be none.
fn links_of(context: &Context<'_>, selectors: &Selectors<'_>, flow: &Flow) -> Result<Vec<Link>, String> {
    let mut links = match context.resolver.links(flow) {
        Ok(links) => links,
        Err(error) if context.resolver.touches(flow, context.request.namespace) => {
            return Err(error.to_string());
        }
        Err(_) => Vec::new(),
    };
    for link in &mut links {
        // The API server shared the node of this webhook's pod, but the next pod may run elsewhere.
        if let Host::Address(address, Place::OwnNode) = link.from
            && context
                .frontends_of(link)
                .iter()
                .any(|frontend| context.is_webhook(frontend))
        {
            let node = match &flow.from {
                End::Node { node, .. } => node.clone(),
                other => other.to_string(),
            };
            link.from = Host::Address(address, Place::Node(node));
        }
    }
    links.retain(|link| context.own(&link.from).or(context.own(&link.to)).is_some() && !is_exempt(link));
    if !links.is_empty() && flow.port.port().is_none_or(|(_, number)| number == 0) {
        return Err("NetworkPolicy can allow only TCP, UDP and SCTP ports".into());
    }
    let hosts = links.iter().flat_map(|link| [&link.from, &link.to]);
    if let Some(name) = hosts
        .filter_map(Host::workload)
        .find(|name| !selectors.can_select(name))
    {
        return Err(format!(
            "{} is not in the input, and had no stable label",
            name.name
        ));
    }
    Ok(links)
}

/// A pod's own node needs no rule. Its DNS cache does, since it answers only pods that may use DNS.
fn is_exempt(link: &Link) -> bool {
    let is_own_node = |host: &Host| matches!(host, Host::Address(_, Place::OwnNode));
    let is_dns = link.port.port().is_some_and(|(_, number)| number == dns::PORT);
    is_own_node(&link.from) || (is_own_node(&link.to) && !is_dns)
}

/// The record does not say whether a port answered, so a scan would open every port that it tried.
fn scanners<'l>(context: &Context<'_>, links: impl Iterator<Item = &'l Link>) -> BTreeSet<IpAddr> {
    let mut tried = BTreeMap::<_, BTreeSet<_>>::new();
    for link in links {
        let (Some(client), Some(server)) = (link.from.outside_address(), link.to.workload()) else {
            continue;
        };
        let named_ports = context
            .resolver
            .pods(server)
            .take(1)
            .flat_map(|pod| pod.named_ports.iter());
        let mut declared = named_ports.map(|(name, number)| FlowPort::Port(name.protocol, *number));
        if context.frontends_of(link).is_empty() && !declared.any(|port| port == link.port) {
            tried.entry((client, server)).or_default().insert(link.port);
        }
    }
    tried.retain(|_, ports| ports.len() > MAX_UNDECLARED_PORTS);
    tried.into_keys().map(|(client, _)| client).collect()
}

/// Every client may query the cluster's DNS, because its last lookup may be older than the record. A resolver is
/// allowed over TCP as well as UDP, because a long answer is asked for again over TCP.
fn dns_links(context: &Context<'_>, links: &BTreeSet<Link>) -> Vec<Link> {
    let resolver = context.resolver;
    let mut servers = BTreeSet::new();
    for name in resolver
        .workloads_in(dns::NAMESPACE)
        .chain(resolver.absent.keys())
    {
        for pod in resolver.pods(name).filter(|pod| dns::is_server(pod)) {
            let port = |protocol| FlowPort::Port(protocol, dns::port_of(pod, protocol));
            servers.extend(dns::PROTOCOLS.map(|protocol| (Host::Workload(name.clone()), port(protocol))));
        }
    }
    let clients = links.iter().map(|link| &link.from);
    let mut clients = Vec::from_iter(clients.filter(|host| context.own(host).is_some()).cloned());
    clients.dedup();
    let mut added = Link::between(&clients, &Vec::from_iter(servers));
    for link in links {
        let FlowPort::Port(Protocol::Udp, number) = link.port else {
            continue;
        };
        let serves_dns = |pod: &Pod| {
            let mut ports = pod.named_ports.iter();
            ports.any(|(port, declared)| *declared == number && port.name.starts_with("dns"))
                || (dns::is_server(pod) && dns::port_of(pod, Protocol::Udp) == number)
        };
        let server = link.to.workload().and_then(|name| resolver.pods(name).next());
        if number == dns::PORT || server.is_some_and(serves_dns) {
            added.push(Link {
                port: FlowPort::Port(Protocol::Tcp, number),
                ..link.clone()
            });
        }
    }
    added
}
