//! The DNS servers of the input, and whether a rule means them. If the input lacks them, a rule that allows counts
//! unless it cannot mean them.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use fairlead_model::address::{AddressSet, Family};
use fairlead_model::dns;
use fairlead_model::labels::{Labels, Operator, Selector};
use fairlead_model::plan::Action;
use fairlead_model::pod::{Namespace, Pod};
use fairlead_model::policy::{Direction, Peer, PolicyRule};
use fairlead_model::ports::Protocol;
use fairlead_policy_engine::{Connection, Reason, TrafficPeer, blocks_of, evaluate, has_peer, has_port};

use super::Culprit;
use crate::ClusterView;
use crate::cluster_view::address_pairs;

const CACHE_APP: &str = "node-local-dns";
/// The namespace, label and port of the DNS pods that clusters usually have.
const USUAL_SERVERS: [(&str, (&str, &str), u16); 4] = [
    (dns::NAMESPACE, ("k8s-app", "kube-dns"), dns::PORT),
    (dns::NAMESPACE, ("k8s-app", "coredns"), dns::PORT),
    (dns::NAMESPACE, ("k8s-app", CACHE_APP), dns::PORT),
    (
        "openshift-dns",
        ("dns.operator.openshift.io/daemonset-dns", "default"),
        5353,
    ),
];
/// NodeLocal DNSCache and AKS's LocalDNS listen here.
const CACHE_ADDRESSES: [Ipv4Addr; 3] = [
    Ipv4Addr::new(169, 254, 20, 10),
    Ipv4Addr::new(169, 254, 10, 10),
    Ipv4Addr::new(169, 254, 10, 11),
];

pub(super) struct Servers<'a> {
    view: &'a ClusterView<'a>,
    /// Each has the UDP port on which it answers.
    pods: Vec<(&'a Pod, u16)>,
    /// The port of the cluster's own DNS pods, if they are among `pods`.
    pub cluster_port: Option<u16>,
    has_cache: bool,
}

impl<'a> Servers<'a> {
    pub fn of(view: &'a ClusterView<'a>) -> Self {
        let mut pods = Vec::new();
        for service in &view.inventory.services {
            let ports = service
                .ports
                .iter()
                .filter(|port| (port.protocol, port.number) == (Protocol::Udp, dns::PORT));
            pods.extend(ports.flat_map(|port| view.backends(service, port)));
        }
        let behind_service: BTreeSet<_> = pods.iter().map(|(pod, _)| &pod.uid).collect();
        let others: Vec<_> = view
            .pods()
            .filter(|pod| dns::is_server(pod) && !behind_service.contains(&pod.uid))
            .collect();
        pods.extend(
            others
                .into_iter()
                .map(|pod| (pod, dns::port_of(pod, Protocol::Udp))),
        );
        Self {
            view,
            cluster_port: pods
                .iter()
                .find(|(pod, _)| is_of_cluster(pod))
                .map(|(_, port)| *port),
            has_cache: view
                .pods()
                .any(|pod| is_of_cluster(pod) && pod.labels.get("k8s-app") == Some(CACHE_APP)),
            pods,
        }
    }

    pub fn are_allowed_by(&self, rule: &PolicyRule) -> bool {
        let blocks = blocks_of(rule);
        let reaches = |&(pod, port): &(&Pod, u16)| {
            // An egress rule does not look at the client.
            let mut queries = queries_to(pod, pod, port);
            queries.any(|query| {
                let may_be_in_block = query.to.address().is_none() && self.may_hold_a_server(&blocks);
                has_port(rule, &query) && (may_be_in_block || has_peer(&self.view.cluster, rule, query.to))
            })
        };
        let has_cache = CACHE_ADDRESSES
            .iter()
            .any(|address| blocks.contains(IpAddr::V4(*address)))
            || (self.has_cache && !blocks.is_empty());
        self.pods.iter().any(reaches)
            || (has_cache && rule.ports.contains(Protocol::Udp, dns::PORT))
            || (self.cluster_port.is_none() && self.may_mean_unseen_servers(rule))
    }

    /// Whether a rule surely matches the queries to every server, and to a node's cache if there is one.
    pub fn are_all_matched_by(&self, rule: &PolicyRule, has_cache: bool) -> bool {
        let blocks = blocks_of(rule);
        let has_all_ipv4 =
            rule.peers.is_none() || (AddressSet::all().of_family(Family::V4).difference(&blocks)).is_empty();
        let standard = dns::standard_server();
        let unseen = self.cluster_port.is_none().then_some((&standard, dns::PORT));
        let mut servers = self.pods.iter().copied().chain(unseen);
        (has_all_ipv4 || !(has_cache || self.has_cache))
            && servers.all(|(pod, port)| {
                queries_to(pod, pod, port).all(|query| {
                    let is_in_block = query.to.address().is_none() && has_all_ipv4;
                    has_port(rule, &query) && (is_in_block || has_peer(&self.view.cluster, rule, query.to))
                })
            })
    }

    fn may_mean_unseen_servers(&self, rule: &PolicyRule) -> bool {
        USUAL_SERVERS.iter().any(|&(namespace, label, port)| {
            let may_be_it = |peer: &Peer| match peer {
                Peer::Block(block) => port == dns::PORT && self.may_hold_a_server(block),
                Peer::Pods(query) => {
                    let undeclared = Namespace::new(namespace, &Labels::default());
                    let labels = self
                        .view
                        .cluster
                        .namespace_labels(namespace)
                        .unwrap_or(&undeclared.labels);
                    // The input may lack a label that the cluster's namespace or pods have.
                    (query.namespaces.matches(labels) || mentions(&query.namespaces, namespace))
                        && (query.pods.matches(&Labels::from_iter([label])) || mentions(&query.pods, "dns"))
                }
            };
            let has_port = rule.ports.contains(Protocol::Udp, port)
                || rule
                    .named_ports
                    .iter()
                    .any(|port| port.protocol == Protocol::Udp && port.name.starts_with("dns"));
            has_port
                && rule
                    .peers
                    .as_ref()
                    .map_or(port == dns::PORT, |peers| peers.iter().any(may_be_it))
        })
    }

    /// Policy sees a Service's pods, and never its cluster IP.
    fn may_hold_a_server(&self, block: &AddressSet) -> bool {
        let services = &self.view.inventory.services;
        let is_cluster_ip = |address| {
            services
                .iter()
                .any(|service| service.addresses.contains(&address))
        };
        block
            .ranges()
            .any(|range| range.start() != range.end() || !is_cluster_ip(*range.start()))
    }

    /// Returns what keeps `client` from the cluster's DNS pods, if none of them admits it.
    pub fn refusing(&self, client: &Pod) -> Option<Culprit> {
        let cluster = &self.view.cluster;
        let mut policy = None;
        for &(server, port) in self
            .pods
            .iter()
            .filter(|(pod, _)| !self.has_cache && is_of_cluster(pod))
        {
            for query in queries_to(client, server, port) {
                let policies = match evaluate(cluster, &query).ingress {
                    Reason::Denied(policies) => policies,
                    Reason::Cluster(rule) if rule.action == Action::Deny => {
                        let at = Some((Direction::Ingress, rule.origin.rule));
                        policy = Some(((*rule.origin.policy).clone(), at));
                        continue;
                    }
                    _ => return None,
                };
                let mut rules = cluster
                    .isolating(server, Direction::Ingress)
                    .flat_map(|(_, rules)| rules);
                // A client whose address is unknown may well lie in a block.
                if client.addresses.is_empty()
                    && rules.any(|rule| has_port(rule, &query) && !blocks_of(rule).is_empty())
                {
                    return None;
                }
                policy = policies.into_iter().next().map(|name| (name, None));
            }
        }
        policy
    }
}

fn is_of_cluster(pod: &Pod) -> bool {
    USUAL_SERVERS
        .iter()
        .any(|(namespace, ..)| *pod.name.namespace == **namespace)
}

fn queries_to<'a>(client: &'a Pod, server: &'a Pod, port: u16) -> impl Iterator<Item = Connection<'a>> {
    address_pairs(&client.addresses, &server.addresses)
        .into_iter()
        .map(move |(from, to)| Connection {
            from: TrafficPeer::Pod(client, from),
            to: TrafficPeer::Pod(server, to),
            protocol: Protocol::Udp,
            port,
        })
}

/// Whether the selector asks for a value that contains `word`.
fn mentions(selector: &Selector, word: &str) -> bool {
    selector.requirements().any(|requirement| {
        matches!(&requirement.operator, Operator::In(values) if values.iter().any(|value| value.contains(word)))
    })
}
