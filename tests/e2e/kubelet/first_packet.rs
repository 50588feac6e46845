//! Pods whose first act is to send one forbidden datagram and one allowed, neither of them twice.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};

use fairlead_testkit::kubelet::pod;
use fairlead_testkit::{TIMEOUT, wait_for};
use serde_json::{Value, json};

use super::{Fixture, peers};

const SENDERS: usize = 50;
/// The sink takes anyone's datagrams here, so only a sender's own rules can stop them.
const FORBIDDEN: u16 = 7001;
/// The sink takes only senders' datagrams here, so its peer set must already hold the address.
const ALLOWED: u16 = 7002;

pub fn no_forbidden_first_packet_arrives(fixture: &mut Fixture) {
    let target = Sink::new(fixture, "burst");
    let senders: Vec<_> = (0..SENDERS)
        .map(|index| {
            fixture
                .node
                .api()
                .apply(&target.sender(&format!("sender-{index}"), "sender"))
        })
        .collect();
    target.expect_only_allowed_datagrams_of(&senders);
}

pub fn a_static_pod_is_isolated_from_its_first_packet(fixture: &mut Fixture) {
    let target = Sink::new(fixture, "static");
    let mirror = fixture.node.add_static_pod(&target.sender("sender", "sender"));
    target.expect_only_allowed_datagrams_of(&[mirror]);
}

/// A namespace with a sink, and with policies for pods that are yet to come.
struct Sink<'a> {
    fixture: &'a Fixture,
    namespace: &'a str,
    sink: IpAddr,
    forbidden: UdpSocket,
    allowed: UdpSocket,
}

impl<'a> Sink<'a> {
    fn new(fixture: &'a Fixture, namespace: &'a str) -> Self {
        fixture.node.create_namespace(namespace);
        let udp = |port| json!([{"protocol": "UDP", "port": port}]);
        let to_sink = |port| json!({"egress": [{"to": peers("sink"), "ports": udp(port)}]});
        let ingress = json!([{"ports": udp(FORBIDDEN)}, {"from": peers("sender"), "ports": udp(ALLOWED)}]);
        for (app, rules) in [
            ("sender", to_sink(ALLOWED)),
            ("sink", json!({"ingress": ingress})),
            ("control", to_sink(FORBIDDEN)),
        ] {
            fixture.apply_policy(&format!("{namespace}/{app}"), Some(app), rules);
        }
        // A rule on the node, ahead of any filter, records who sent the forbidden datagram.
        fixture.node.netns().run(&format!(
            "nft 'table ip marker_{namespace} {{
                set sent {{ type ipv4_addr; flags dynamic; }}
                chain watch {{ type filter hook prerouting priority raw; udp dport {FORBIDDEN} add @sent {{ ip saddr }}; }}
            }}'"
        ));
        let sink = pod(&format!("{namespace}/sink"), "sink", "sleep 3600");
        let sink = fixture.node.wait_ready(&fixture.node.api().apply(&sink));
        let [forbidden, allowed] = [FORBIDDEN, ALLOWED].map(|port| {
            let socket = sink.enter(|| UdpSocket::bind((sink.address, port))).unwrap();
            socket.set_nonblocking(true).unwrap();
            socket
        });
        let target = Self {
            fixture,
            namespace,
            sink: sink.address,
            forbidden,
            allowed,
        };

        // The same script, under a policy that allows the other port. Its outcome also shows that the
        // agent has the last of the policies above, and so all of them.
        let control =
            target.addresses_once_finished(&[fixture.node.api().apply(&target.sender("control", "control"))]);
        assert_eq!(
            arrivals(&target.forbidden),
            control,
            "the datagram must arrive where it is allowed"
        );
        assert_eq!(arrivals(&target.allowed), BTreeSet::new());
        target
    }

    /// nslookup is busybox's way to send a single datagram. Nothing answers it.
    fn sender(&self, name: &str, app: &str) -> Value {
        let send = |port| {
            format!(
                "nslookup -type=a -retry=1 -timeout=1 first.test. {}:{port}",
                self.sink
            )
        };
        pod(
            &format!("{}/{name}", self.namespace),
            app,
            &format!("{} & {} & wait", send(FORBIDDEN), send(ALLOWED)),
        )
    }

    fn expect_only_allowed_datagrams_of(&self, senders: &[Value]) {
        let addresses = self.addresses_once_finished(senders);
        assert_eq!(addresses.len(), senders.len());
        let silent: Vec<_> = addresses.difference(&self.recorded_senders()).copied().collect();
        assert!(
            silent.is_empty(),
            "these pods never sent the forbidden datagram: {silent:?}"
        );
        assert_eq!(
            arrivals(&self.forbidden),
            BTreeSet::new(),
            "forbidden datagrams arrived"
        );
        assert_eq!(arrivals(&self.allowed), addresses, "allowed datagrams were lost");
    }

    /// kubelet starts them all at once, so even the first may take as long as the lot.
    fn addresses_once_finished(&self, pods: &[Value]) -> BTreeSet<IpAddr> {
        let address = |pod: &Value| {
            wait_for(
                &format!("the pod {} to finish", pod["metadata"]["name"]),
                3 * TIMEOUT,
                || {
                    let status = self.fixture.node.api().get(pod)?["status"].take();
                    status["podIP"]
                        .as_str()
                        .filter(|_| status["phase"] == "Succeeded")?
                        .parse()
                        .ok()
                },
            )
        };
        pods.iter().map(address).collect()
    }

    fn recorded_senders(&self) -> BTreeSet<IpAddr> {
        let listing = self
            .fixture
            .node
            .netns()
            .run(&format!("nft list set ip marker_{} sent", self.namespace));
        listing
            .split([' ', ',', '\t', '\n'])
            .filter_map(|word| word.parse().ok())
            .collect()
    }
}

/// The sources of the datagrams that have come since the last call.
fn arrivals(socket: &UdpSocket) -> BTreeSet<IpAddr> {
    let next = || match socket.recv_from(&mut [0; 512]) {
        Ok((_, source)) => Some(source.ip()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        Err(error) => panic!("cannot receive: {error}"),
    };
    std::iter::from_fn(next).collect()
}
