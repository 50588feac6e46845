//! A node whose pods may reach only DNS and the names in [`PATTERNS`], and resolvers that share one zone.
//!
//! The DNAT rules stand in for kube-proxy, and the NOTRACK rules for a node-local cache.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use fairlead_testkit::dns::{Query, Record, Reply, Resolver};
use fairlead_testkit::pods::{Host, Outcome, Probe, Topology, send};
use fairlead_testkit::{Agent, MissingPrerequisite, TIMEOUT, wait_until};
use serde_json::{Value, json};

use crate::guardrails::objects::{guardrail, to};
use crate::linux::fixture::{Fixture, tcp, udp};
use crate::linux::objects::{local, namespace};
use crate::linux::ruleset::nft;

pub const TOPOLOGIES: [Topology; 2] = [Topology::Routed, Topology::Bridged];
pub const API: &str = "api.example.com";
pub const PATTERNS: [&str; 2] = [API, "*.cdn.test"];
/// No test lasts as long.
pub const LONG_TTL: u32 = 3600;
pub const BACKEND_PORT: u16 = 5353;
pub const HELD: &str = "fairlead_dns_answers_held_total";
/// It has an address, and no rule allows it.
const CANARY: &str = "canary.test";

#[derive(Clone, Default)]
pub struct Zone(Arc<Mutex<BTreeMap<String, Vec<Record>>>>);

impl Zone {
    pub fn set(&self, name: &str, records: Vec<Record>) {
        self.0.lock().unwrap().insert(name.into(), records);
    }

    pub fn get(&self, name: &str) -> Vec<Record> {
        self.0.lock().unwrap().get(name).cloned().unwrap_or_default()
    }

    pub fn serve(&self, host: &Host, port: u16) -> Resolver {
        let zone = self.clone();
        Resolver::start(host, port, move |name| zone.get(name))
    }
}

pub struct Node {
    pub fixture: Fixture,
    pub zone: Zone,
    pub web: Host,
    /// The pod of this node that is behind [`service`]`(0)`.
    pub coredns: Host,
    pub resolver: Resolver,
}

impl Node {
    /// Starts no agent. One that starts trusts the Services 0 and 1.
    pub fn new(topology: Topology) -> Result<Self, MissingPrerequisite> {
        let mut fixture = Fixture::new(topology)?;
        let [web, coredns] = [1, 53].map(|number| fixture.pod(number));
        let trusted: Vec<_> = [0, 1]
            .into_iter()
            .flat_map(service)
            .map(|ip| ip.to_string())
            .collect();
        fixture.spec = fixture
            .spec
            .clone()
            .flag("--trusted-resolvers", trusted.join(","));
        fixture.stage(["default", "kube-system"].map(|name| namespace(name, json!({}))));
        fixture.stage([
            local("web", &web),
            local("kube-system/coredns", &coredns),
            allow_list(&PATTERNS),
        ]);
        add_service(&fixture, 0, &coredns);
        let zone = Zone::default();
        zone.set(CANARY, records(CANARY, 0, &fixture.node));
        Ok(Self {
            resolver: zone.serve(&coredns, BACKEND_PORT),
            fixture,
            zone,
            web,
            coredns,
        })
    }

    pub fn started(topology: Topology) -> Result<Self, MissingPrerequisite> {
        let mut node = Self::new(topology)?;
        node.apply([]);
        Ok(node)
    }

    /// Returns once the objects are in force and `web` is learning. It starts an agent if none runs.
    #[track_caller]
    pub fn apply(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.fixture.apply(objects);
        self.wait_until_learning(self.fixture.agent(), &self.web);
    }

    #[track_caller]
    pub fn wait_until_learning(&self, agent: &Agent, pod: &Host) {
        let before = agent.metric(HELD).unwrap_or(0.0);
        wait_until("the agent to read a pod's answers", TIMEOUT, || {
            // A held answer is lost if a base chain is deleted, as in a repair.
            let query = impatient(Query::new(service(0)[0], CANARY));
            pod.netns().enter(|| query.send()).is_ok() && agent.metric(HELD) > Some(before)
        });
    }

    /// Gives `name` the addresses of `server`, and has `pod` ask the cluster's DNS for them.
    #[track_caller]
    pub fn look_up(&self, pod: &Host, name: &str, ttl: u32, server: &Host) {
        self.zone.set(name, records(name, ttl, server));
        self.ask(pod, &service(0), name);
    }

    /// Asks each resolver for the addresses of its own family, and checks that the answer arrives unaltered.
    #[track_caller]
    pub fn ask(&self, pod: &Host, resolvers: &[IpAddr], name: &str) {
        for &resolver in resolvers {
            let reply = pod.netns().enter(|| Query::new(resolver, name).send());
            let sent = Reply::new(name, resolver.is_ipv6(), &self.zone.get(name));
            assert_eq!(reply.ok(), Some(sent), "{name} from {resolver}");
        }
    }

    #[track_caller]
    pub fn ask_until_allowed(&self, name: &str, server: &Host) {
        wait_until("a lookup to allow the name", TIMEOUT, || {
            self.ask(&self.web, &service(0), name);
            send(&self.calls(server))
                .iter()
                .all(|outcome| *outcome == Outcome::Answered)
        });
    }

    /// Returns a new connection to `server` in each protocol and family.
    pub fn calls(&self, server: &Host) -> Vec<Probe> {
        calls(&self.web, server)
    }
}

pub fn calls(pod: &Host, server: &Host) -> Vec<Probe> {
    [tcp(pod, server, 443), udp(pod, server, 443)].concat()
}

/// Shortens the timeout, for a query that is tried again.
pub fn impatient(query: Query) -> Query {
    Query {
        timeout: std::time::Duration::from_millis(500),
        ..query
    }
}

pub fn records(name: &str, ttl: u32, server: &Host) -> Vec<Record> {
    let addresses = server.addresses().iter();
    addresses
        .map(|address| Record::address(name, ttl, *address))
        .collect()
}

/// Returns the ClusterIPs of a DNS Service.
pub fn service(number: u8) -> [IpAddr; 2] {
    [format!("192.0.2.1{number}"), format!("2001:db8:5::1{number}")].map(|text| text.parse().unwrap())
}

pub fn add_service(fixture: &Fixture, number: u8, backend: &Host) {
    for ((family, cluster_ip), backend) in ["ip", "ip6"].iter().zip(service(number)).zip(backend.addresses())
    {
        let backend = SocketAddr::new(*backend, BACKEND_PORT);
        let script = format!(
            "add table {family} services
             add chain {family} services dns {{ type nat hook prerouting priority -100; }}
             add rule {family} services dns {family} daddr {cluster_ip} udp dport 53 dnat to {backend}
             add rule {family} services dns {family} daddr {cluster_ip} tcp dport 53 dnat to {backend}"
        );
        nft(fixture.netns(), &script);
    }
}

pub fn everywhere() -> Value {
    json!({"networks": ["0.0.0.0/0", "::/0"]})
}

/// Allows DNS to any server, so that trust is all that tells resolvers apart.
pub fn allow_dns() -> Value {
    let mut rule = to("Accept", everywhere());
    let protocols = ["udp", "tcp"].into_iter().flat_map(|protocol| {
        [53, BACKEND_PORT].map(|port| json!({protocol: {"destinationPort": {"number": port}}}))
    });
    rule["protocols"] = protocols.collect();
    rule
}

pub fn allow_names(patterns: &[&str]) -> Value {
    to("Accept", json!({"domainNames": patterns}))
}

/// Returns the Admin policy `allow-list`, which denies what `rules` do not decide.
pub fn allow_only(rules: impl IntoIterator<Item = Value>) -> Value {
    let rules: Vec<_> = rules.into_iter().chain([to("Deny", everywhere())]).collect();
    guardrail("allow-list", "Admin", 10, json!({"egress": rules}))
}

pub fn allow_list(patterns: &[&str]) -> Value {
    allow_only([allow_dns(), allow_names(patterns)])
}
