//! A node with an enforcer, and a DNS Service whose one pod answers as the test tells it to.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fairlead_dataplane::RestoredPlan;
use fairlead_model::ObjectName;
use fairlead_model::plan::{Action, DefaultAction, Endpoint, Filter, Peers, Profile, Rule, Tier, TierKind};
use fairlead_model::policy::Origin;
use fairlead_model::ports::Protocol;
use fairlead_runtime::metrics::Metrics;
use fairlead_runtime::state::StateDir;
use fairlead_runtime::status::Status;
use fairlead_runtime::{Role, RoleContext};
use fairlead_testkit::pods::{Host, PodNetwork, Topology};
use fairlead_testkit::{MissingPrerequisite, TIMEOUT, sum_samples};

use super::super::packets::open_enforcer;
use super::super::*;
use crate::Enforcer;
use crate::dns::{DomainNames, Learned, STATE_FILE};
use crate::state::octets;

pub const BACKEND_PORT: u16 = 5353;
const SERVICE: [&str; 2] = ["192.0.2.53", "2001:db8:5::53"];

pub struct Node {
    pub enforcer: Enforcer,
    pub learned: Learned,
    pub plan: NodePlan,
    pub grace: Duration,
    pub resolver: Host,
    pub network: PodNetwork,
    applied: BTreeSet<Uid>,
    backends: Vec<UdpSocket>,
    metrics: Arc<Metrics>,
}

impl Node {
    pub fn new(topology: Topology) -> Result<Self, MissingPrerequisite> {
        tool("nft")?;
        let network = PodNetwork::new(topology)?;
        let resolver = network.pod(53);
        let [v4, v6] = [0, 1].map(|family| SocketAddr::new(resolver.addresses()[family], BACKEND_PORT));
        let grace = Duration::ZERO;
        let (enforcer, learned, metrics) = start(network.node.netns(), grace, None);
        let node = Self {
            enforcer,
            learned,
            plan: NodePlan {
                resolvers: SERVICE.map(arbitrary::address).into(),
                ..NodePlan::default()
            },
            grace,
            backends: resolver.netns().enter(|| [v4, v6].map(bind).into()),
            resolver,
            network,
            applied: BTreeSet::new(),
            metrics,
        };
        node.nft(&format!(
            "add table inet proxy; add chain inet proxy nat {{ type nat hook prerouting priority -100; }}
             add rule inet proxy nat ip daddr {} udp dport 53 dnat ip to {v4}
             add rule inet proxy nat ip6 daddr {} udp dport 53 dnat ip6 to {v6}",
            SERVICE[0], SERVICE[1]
        ));
        Ok(node)
    }

    pub fn netns(&self) -> &Netns {
        self.network.node.netns()
    }

    pub fn nft(&self, commands: &str) -> String {
        self.netns().run(&format!("nft '{commands}'"))
    }

    pub fn state_file(&self) -> PathBuf {
        self.netns().dir().join(STATE_FILE)
    }

    pub fn metric(&self, selector: &str) -> u64 {
        sum_samples(&self.metrics.encode().unwrap(), selector).unwrap() as u64
    }

    pub fn has_queue_or_table(&self) -> bool {
        // The file comes with the kernel's module.
        let queues = self
            .netns()
            .run("f=/proc/net/netfilter/nfnetlink_queue; [ ! -e $f ] || cat $f");
        !queues.trim().is_empty() || self.nft("list tables").contains("fairlead-dns")
    }

    pub fn set_pod(&mut self, uid: &str, pod: &Host, patterns: &[&str]) {
        self.plan
            .endpoints
            .insert(Uid::new(uid), endpoint(uid, pod, patterns));
        self.apply();
    }

    pub fn apply(&mut self) {
        let mut update = self.plan.as_update();
        for uid in std::mem::replace(&mut self.applied, self.plan.endpoints.keys().cloned().collect()) {
            update.endpoints.entry(uid).or_default();
        }
        self.enforcer.apply(&update);
        self.converge_at(Instant::now());
    }

    pub fn repair(&mut self) {
        self.enforcer.schedule_table_read();
        self.converge_at(Instant::now());
    }

    pub fn converge_at(&mut self, now: Instant) {
        let netns = self.network.node.netns();
        netns.enter(|| self.enforcer.converge(now)).unwrap();
    }

    /// The saved plan is marked as behind, and no live one follows. `meanwhile` runs while there is no agent.
    pub fn restart(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        let saved = self.plan.clone();
        self.enforcer = open_enforcer(self.netns());
        meanwhile(self);
        (self.enforcer, self.learned, self.metrics) = start(self.netns(), self.grace, Some(saved));
        self.converge_at(Instant::now());
    }

    /// Sends a query to the Service. Returns the client's socket, and its address as the resolver saw it.
    pub fn ask(&self, client: &Host, family: usize) -> (UdpSocket, SocketAddr) {
        let socket = client
            .netns()
            .enter(|| bind((client.addresses()[family], 0).into()));
        socket.connect((SERVICE[family], 53)).unwrap();
        socket.send(b"query").unwrap();
        (socket, self.backends[family].recv_from(&mut [0; 16]).unwrap().1)
    }

    /// Looks up the server's address of each family, over that family. Where it has none, the answer is empty.
    pub fn look_up(&self, client: &Host, name: &str, server: &Host, ttl: u32) {
        for family in 0..2 {
            let (socket, asker) = self.ask(client, family);
            let message = match server.addresses().get(family) {
                Some(address) => answer(name, *address, ttl),
                None => header_and_question(name, 1, 0),
            };
            self.backends[family].send_to(&message, asker).unwrap();
            let mut received = [0; 512];
            let length = socket.recv(&mut received).unwrap();
            assert_eq!(received[..length], message);
        }
    }

    /// Returns what `explain --live` says of port 443, in each family.
    pub fn explain(&self, client: &Host, server: &Host) -> [Option<bool>; 2] {
        [0, 1].map(|family| {
            let [from, to] = [client, server].map(|host| host.addresses()[family]);
            let sides = self
                .netns()
                .enter(|| crate::evaluate(from, to, Protocol::Tcp, 443));
            sides.unwrap().egress?.allowed
        })
    }
}

fn start(netns: &Netns, grace: Duration, saved: Option<NodePlan>) -> (Enforcer, Learned, Arc<Metrics>) {
    let metrics = Arc::new(Metrics::default());
    let status = Status::new(&[Role::Policy].into(), &metrics);
    let socket = netns.dir().join("cni.sock");
    let role = RoleContext {
        node: "node".into(),
        state: StateDir::new(netns.dir(), "node", &socket, status.clone(), &metrics),
        status: status.role(Role::Policy),
        metrics: metrics.clone(),
    };
    let names = DomainNames::new(grace, &role, saved.as_ref());
    let learned = names.learned();
    let saved = saved.map(|plan| RestoredPlan {
        plan,
        is_latest: false,
        is_written_alike: true,
    });
    let opened = netns.enter(|| Enforcer::open(Ports::NONE, saved, Instant::now()));
    (opened.unwrap().0.with_domain_names(names), learned, metrics)
}

fn bind(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

/// The pod may reach the resolver, and these names on port 443. Its namespace is its name.
pub fn endpoint(name: &str, pod: &Host, patterns: &[&str]) -> Endpoint {
    let policy = Arc::new(ObjectName::cluster_scoped("names"));
    let accept = |peers, ports| {
        let policy = policy.clone();
        Arc::new(Rule {
            action: Action::Accept,
            peers,
            ports,
            origin: Origin { policy, rule: 0 },
        })
    };
    let patterns = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
    let tier = Tier {
        kind: TierKind::Admin,
        policies: vec![policy.clone()],
        rules: vec![
            accept(Peers::Any, Ports::one(Protocol::Udp, BACKEND_PORT..=BACKEND_PORT)),
            accept(Peers::Domains(patterns), Ports::one(Protocol::Tcp, 443..=443)),
        ],
    };
    let egress = Filter {
        tiers: vec![tier],
        otherwise: DefaultAction::Deny,
    };
    // A veth is listed as `eth0@ifN`, where N is the index of its other end.
    let link = pod.netns().run("ip -o link show eth0 | sed 's/.*@if//; s/:.*//'");
    Endpoint {
        pod: ObjectName::new(name, name),
        addresses: pod.addresses().iter().copied().collect(),
        links: [link.trim().parse().unwrap()].into(),
        node_local_dns: Default::default(),
        profile: Arc::new(Profile {
            egress,
            ..Profile::default()
        }),
    }
}

pub fn answer(name: &str, address: IpAddr, ttl: u32) -> Vec<u8> {
    let kind = if address.is_ipv4() { 1 } else { 28 };
    let mut message = header_and_question(name, kind, 1);
    let data = octets(address);
    // The record's name points at the question's.
    message.extend([0xc0, 12, 0, kind, 0, 1]);
    message.extend(ttl.to_be_bytes());
    message.extend([0, data.len() as u8]);
    message.extend(data);
    message
}

fn header_and_question(name: &str, kind: u8, answers: u8) -> Vec<u8> {
    let mut message = vec![0, 1, 0x81, 0x80, 0, 1, 0, answers, 0, 0, 0, 0];
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, kind, 0, 1]);
    message
}
