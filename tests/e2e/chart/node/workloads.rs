//! Pods that send from their first moment, and a host outside the node that records all their traffic.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_testkit::kubelet::{NODE_IP, POD_CIDR, pod};
use fairlead_testkit::{MissingPrerequisite, Netns, TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::Fixture;

/// The outside host also stands in for Azure's DNS.
pub const OUTSIDE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 53);
/// A second address of the outside host, from which the pods accept datagrams.
pub const TRUSTED: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 54);
pub const NAMESPACE: &str = "shop";
pub const REPLICAS: usize = 3;
/// A pod serves both over TCP, and sends to both over UDP.
pub const ALLOWED: u16 = 8080;
pub const DENIED: u16 = 8081;
const DNS: u16 = 53;
const MAX_DURATION: Duration = Duration::from_secs(600);

pub struct Workloads {
    pub outside: Netns,
    pub expects_snat: bool,
}

/// A source address, `in` for a connection that it accepted or `out` for a datagram that it sent, and the port.
type Received = BTreeSet<(Ipv4Addr, &'static str, u16)>;

impl Workloads {
    pub fn start(fixture: &Fixture) -> Result<Self, MissingPrerequisite> {
        let outside = Netns::new("outside")?;
        fixture.node.netns().link(
            ("uplink", "198.51.100.4/24"),
            &outside,
            ("eth0", &format!("{OUTSIDE}/24")),
        );
        // A new namespace may inherit this filter, which would stop forged packets in the agent's place.
        let no_filter = "for link in all default; do echo 0 >/proc/sys/net/ipv4/conf/$link/rp_filter; done";
        fixture.node.netns().run(no_filter);
        outside.run(&format!(
            "ip address add {TRUSTED}/24 dev eth0; ip route add {POD_CIDR} via 198.51.100.4
             nft 'table ip marker {{
                 set in {{ type ipv4_addr . inet_service; flags dynamic; }}
                 set out {{ type ipv4_addr . inet_service; flags dynamic; }}
                 chain listen {{
                     type filter hook prerouting priority raw;
                     tcp flags & (syn | ack) == syn | ack add @in {{ ip saddr . tcp sport }};
                     meta l4proto udp add @out {{ ip saddr . udp dport }};
                 }}
             }}'"
        ));

        fixture.node.create_namespace(NAMESPACE);
        let peer = json!([{"ipBlock": {"cidr": format!("{OUTSIDE}/32")}}]);
        let trusted = json!({
            "from": [{"ipBlock": {"cidr": format!("{TRUSTED}/32")}}], "ports": [{"protocol": "UDP", "port": ALLOWED}],
        });
        let sent = [ALLOWED, DNS].map(|port| json!({"protocol": "UDP", "port": port}));
        fixture.node.api().apply(&json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": NAMESPACE, "name": "web"},
            "spec": {
                "podSelector": {},
                "ingress": [{"from": peer, "ports": [{"port": ALLOWED}]}, trusted],
                "egress": [{"to": peer, "ports": sent}],
            },
        }));
        let mut spec = web_pod("web")["spec"].take();
        spec["restartPolicy"] = "Always".into();
        let labels = json!({"app": "web"});
        fixture.node.api().apply(&json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"namespace": NAMESPACE, "name": "web"},
            "spec": {
                "replicas": REPLICAS, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": spec},
            },
        }));
        Ok(Self {
            outside,
            expects_snat: false,
        })
    }

    /// This also shows that the outside host would notice a leak.
    pub fn expect_open(&self, fixture: &Fixture) {
        self.reset_received();
        wait_until(
            "every pod to be open, and its DNS untranslated",
            2 * TIMEOUT,
            || {
                self.probe_sandboxes(fixture);
                let received = self.received();
                let all = [
                    ("in", ALLOWED),
                    ("in", DENIED),
                    ("out", ALLOWED),
                    ("out", DENIED),
                    ("out", DNS),
                ];
                all.into_iter()
                    .all(|(direction, port)| count(&received, direction, port) >= REPLICAS)
            },
        );
    }

    pub fn expect_enforced(&self, fixture: &Fixture) {
        self.reset_received();
        self.expect_no_leak_during(fixture, || {});
    }

    /// Checks the time from the last [`Self::reset_received`], through `work`, until every pod has sent and
    /// any SNAT works.
    pub fn expect_no_leak_during(&self, fixture: &Fixture, work: impl FnOnce() + Send) {
        let start = Instant::now();
        thread::scope(|scope| {
            let work = scope.spawn(|| {
                work();
                wait_until(
                    "every pod's allowed traffic, and DNS from the node's address",
                    3 * TIMEOUT,
                    || {
                        let received = self.received();
                        ["in", "out"]
                            .into_iter()
                            .all(|direction| count(&received, direction, ALLOWED) >= REPLICAS)
                            && (!self.expects_snat || received.contains(&(NODE_IP, "out", DNS)))
                    },
                );
            });
            while !work.is_finished() && start.elapsed() < MAX_DURATION {
                self.probe_sandboxes(fixture);
                thread::sleep(Duration::from_millis(10));
            }
        });
        let leaks: Received = self
            .received()
            .into_iter()
            .filter(|(_, _, port)| *port == DENIED)
            .collect();
        assert_eq!(leaks, Received::new());
    }

    /// Only [`Self::expect_no_leak_during`] probes the pod, so call this from its work.
    #[track_caller]
    pub fn wait_for_allowed_traffic_of(&self, address: Ipv4Addr) {
        wait_until("the pod's allowed traffic, both ways", TIMEOUT, || {
            let received = self.received();
            ["in", "out"]
                .iter()
                .all(|direction| received.contains(&(address, direction, ALLOWED)))
        });
    }

    pub fn forget_allowed_traffic_of(&self, address: Ipv4Addr) {
        for set in ["in", "out"] {
            self.outside.run(&format!(
                "nft 'delete element ip marker {set} {{ {address} . {ALLOWED} }}'"
            ));
        }
    }

    pub fn reset_received(&self) {
        self.outside
            .run("nft 'flush set ip marker in; flush set ip marker out'");
    }

    /// Sends a SYN to both ports of every sandbox, from the moment that the node has a route to it.
    fn probe_sandboxes(&self, fixture: &Fixture) {
        let addresses = sandboxes(fixture);
        self.outside.enter(|| {
            for target in addresses
                .into_iter()
                .flat_map(|address| [(address, DENIED), (address, ALLOWED)])
            {
                _ = TcpStream::connect_timeout(&target.into(), Duration::from_millis(1));
            }
        });
    }

    pub fn received(&self) -> Received {
        let mut received = Received::new();
        for direction in ["in", "out"] {
            let listing = self
                .outside
                .run(&format!("nft -n list set ip marker {direction}"))
                .replace(" . ", ":");
            let pairs = listing
                .split([' ', ',', '\t', '\n'])
                .filter_map(|word| word.split_once(':'));
            received.extend(
                pairs.filter_map(|(ip, port)| Some((ip.parse().ok()?, direction, port.parse().ok()?))),
            );
        }
        received
    }
}

/// A pod that the policy selects.
pub fn web_pod(name: &str) -> Value {
    // nslookup is busybox's way to send a single datagram. As process 1, its shell would hang in `wait`.
    let script = format!(
        "httpd -p {DENIED}; httpd -p {ALLOWED}
         for round in $(seq 1800); do
             for port in {DENIED} {ALLOWED} {DNS}; do nslookup -type=a -retry=1 -timeout=1 a.test. {OUTSIDE}:$port & done
             sleep 1
         done >/dev/null 2>&1"
    );
    pod(&format!("{NAMESPACE}/{name}"), name, &script)
}

/// The addresses to which the node has a route over a pod's link.
pub fn sandboxes(fixture: &Fixture) -> Vec<Ipv4Addr> {
    let routes = fixture
        .node
        .netns()
        .enter(|| fs::read_to_string("/proc/thread-self/net/route"))
        .unwrap();
    let destinations = routes
        .lines()
        .filter(|route| route.starts_with("veth"))
        .map(|route| {
            u32::from_str_radix(route.split('\t').nth(1).unwrap(), 16)
                .unwrap()
                .to_ne_bytes()
                .into()
        });
    destinations.collect()
}

fn count(received: &Received, direction: &str, port: u16) -> usize {
    received
        .iter()
        .filter(|entry| (entry.1, entry.2) == (direction, port))
        .count()
}
