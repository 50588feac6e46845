//! A pod can send only from its own addresses, whether it is routed or bridged.

use std::fs;

use fairlead_testkit::pods::{
    Datagram, Host, Topology, assert_answered, assert_arrive, assert_dropped, assert_lost,
};
use fairlead_testkit::{TIMEOUT, require, run, wait_until};
use serde_json::{Value, json};

use super::fixture::{FAIRLEAD, Fixture, REPAIRS, udp};
use super::objects::*;
use super::ruleset::{TABLE, nft};
use super::sandboxes::UNENFORCED;

const TOPOLOGIES: [Topology; 2] = [Topology::Routed, Topology::Bridged];

/// `web` admits `client`. `open` is in a namespace without policies, and `closed` is under default deny.
pub struct Spoofing {
    pub fixture: Fixture,
    web: Host,
    client: Host,
    open: Host,
    closed: Host,
    outside: Host,
}

impl Spoofing {
    pub fn new(mut fixture: Fixture) -> Self {
        // Reverse path filtering would hide a missing check, as it does not in IPv6.
        let no_filter = "for each in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$each; done";
        let [web, client, open, closed] = [1, 2, 3, 4].map(|number| fixture.pod(number));
        fixture.netns().run(no_filter);
        fixture.stage([
            local("web", &web),
            local("client", &client),
            local("lab/open", &open),
        ]);
        fixture.stage([local("closed", &closed), deny_all()]);
        fixture.stage(link("client", "web", 80));
        Self {
            outside: fixture.outside(1),
            fixture,
            web,
            client,
            open,
            closed,
        }
    }

    /// Packets that policy would allow if their source were true.
    pub fn packets_of(&self, pod: &Host) -> Vec<Datagram> {
        let to_web = [
            ("198.18.0.2", "198.18.0.1"),
            ("2001:db8::2", "2001:db8::1"),
            ("2001:db8:f::4", "2001:db8::1"),
            ("2001:db8::1", "2001:db8::1"),
        ];
        let to_outside = [("198.18.0.99", "203.0.113.1"), ("2001:db8::99", "2001:db8:e::1")];
        let to_web = to_web.map(|(source, to)| Datagram::new(pod, source, &self.web, to));
        let to_outside = to_outside.map(|(source, to)| Datagram::new(pod, source, &self.outside, to));
        let to_node = Datagram::new(pod, "2001:db8::99", &self.fixture.node, "2001:db8:f::4");
        [&to_web[..], &to_outside, &[to_node]].concat()
    }

    pub fn packets(&self) -> Vec<Datagram> {
        [self.packets_of(&self.open), self.packets_of(&self.closed)].concat()
    }

    #[track_caller]
    pub fn assert_checked(&self) {
        assert_lost(&self.packets());
        assert_answered(
            &[
                udp(&self.client, &self.web, 80),
                udp(&self.open, &self.outside, 80),
            ]
            .concat(),
        );
    }

    fn restart_with(&mut self, flag: &str, value: &str) {
        self.fixture.stop();
        self.fixture.spec = self.fixture.spec.clone().flag(flag, value);
        self.fixture.apply([]);
    }

    fn wait_for_count(&self, namespace: &str, mode: &str) {
        let metric = format!(r#"fairlead_spoofed_packets_total{{namespace="{namespace}",mode="{mode}"}}"#);
        wait_until(&metric, TIMEOUT, || self.fixture.count(&metric) > 0);
    }

    fn tables(&self) -> String {
        self.fixture.netns().run("nft list tables")
    }
}

fn in_mode(mode: &str) -> Value {
    with(node(), "metadata/labels", json!({"fairlead/mode": mode}))
}

#[test]
fn spoofed_packets_are_dropped_and_reported_unless_audited_exempt_or_switched_off() {
    for topology in TOPOLOGIES {
        let mut node = Spoofing::new(require!(Fixture::new(topology)));
        assert_arrive(&node.packets());
        node.fixture.spec = node.fixture.spec.clone().flag("--resync", "200ms");
        node.fixture.apply([]);
        node.assert_checked();
        node.wait_for_count("lab", "enforce");
        let logged = (node.fixture.agent()).wait_for_log(&[
            "dropped a packet with a spoofed",
            "lab/open",
            "2001:db8::2",
        ]);
        assert!(!logged.to_string().contains("default/client"), "{logged}");

        node.fixture.apply([in_mode("audit")]);
        wait_until("the audit", TIMEOUT, || {
            node.packets().iter().all(Datagram::arrives)
        });
        node.wait_for_count("lab", "audit");

        node.fixture.stage([in_mode("off")]);
        node.fixture.write();
        wait_until("the last hook to go", TIMEOUT, || {
            !node.fixture.netns().run("nft list ruleset").contains("hook")
        });
        assert_arrive(&node.packets());

        node.fixture.stage([in_mode("enforce")]);
        node.restart_with("--source-check-exempt-namespaces", "lab,default");
        assert_arrive(&node.packets_of(&node.open));
        // An address that is no pod's is still held to the sender's egress rules.
        assert_lost(&[Datagram::new(
            &node.closed,
            "2001:db8::99",
            &node.outside,
            "2001:db8:e::1",
        )]);
        node.restart_with("--source-check-exempt-namespaces", "default");
        assert_lost(&node.packets_of(&node.open));
    }
}

#[test]
fn the_check_outlasts_drift_and_restarts_but_not_a_reboot_a_rollback_or_an_uninstall() {
    for topology in TOPOLOGIES {
        let mut node = Spoofing::new(require!(Fixture::new(topology)));
        let netns = node.fixture.netns().clone();
        node.fixture.apply([]);
        let is_bridged = topology == Topology::Bridged;
        assert_eq!(node.tables().contains("netdev fairlead"), is_bridged);
        let tampering = if is_bridged {
            "flush table netdev fairlead"
        } else {
            "flush ruleset"
        };
        nft(&netns, tampering);
        wait_until("a repair", TIMEOUT, || node.fixture.count(REPAIRS) > 0);
        node.assert_checked();

        // The saved plan alone brings the check back.
        node.fixture.stop();
        let without_source = node.fixture.spec.clone().kubeconfig(netns.dir().join("missing"));
        nft(&netns, "flush ruleset");
        let agent = without_source.start();
        wait_until("the saved plan", TIMEOUT, || {
            !node.packets().iter().any(Datagram::arrives)
        });
        node.assert_checked();
        assert!(agent.terminate().success());

        // The first release replaces the main table, and knows of no other.
        nft(&netns, &format!("delete table {TABLE}"));
        assert_arrive(&node.packets());
        assert_arrive(&[Datagram::new(
            &node.open,
            "2001:db8::3",
            &node.closed,
            "2001:db8::4",
        )]);

        // After a reboot, the saved interface indexes are others'.
        let saved = node.fixture.spec.state_dir().join("policy.json");
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        fs::write(
            &saved,
            fs::read_to_string(&saved)
                .unwrap()
                .replace(boot_id.trim(), "earlier"),
        )
        .unwrap();
        let agent = without_source.start();
        wait_until("the saved plan", TIMEOUT, || node.tables().contains(TABLE));
        assert_dropped(&udp(&node.outside, &node.web, 80));
        assert_arrive(&node.packets_of(&node.open));
        assert!(agent.terminate().success());

        node.fixture.apply([]);
        node.assert_checked();
        node.fixture.stop();
        run(netns
            .command(FAIRLEAD)
            .args(node.fixture.spec.uninstall_arguments()));
        assert_eq!(node.tables(), "");
    }
}

/// A node that is a container keeps its boot ID and its files when it restarts.
#[test]
fn saved_links_are_not_trusted_in_a_new_network_namespace() {
    let mut old = require!(Fixture::routed());
    let web = old.pod(1);
    old.apply([local("web", &web), deny_all()]);
    assert_lost(&[Datagram::new(&web, "2001:db8::99", &old.node, "2001:db8:f::4")]);
    wait_until("the sandbox to be saved", TIMEOUT, || {
        old.spec.state_dir().join("bindings.json").exists()
    });
    old.stop();
    let index = old.netns().run("ip -o link show veth0 | cut -d: -f1");

    let mut new = require!(Fixture::routed());
    let stranger = new.pod(2);
    assert_eq!(new.netns().run("ip -o link show veth0 | cut -d: -f1"), index);
    fs::create_dir_all(new.spec.state_dir()).unwrap();
    for file in ["policy.json", "bindings.json"] {
        fs::copy(old.spec.state_dir().join(file), new.spec.state_dir().join(file)).unwrap();
    }
    let probes = udp(&stranger, &new.outside(1), 80);
    let agent = new
        .spec
        .clone()
        .kubeconfig(new.netns().dir().join("missing"))
        .start();
    wait_until("the saved plan", TIMEOUT, || {
        super::ruleset::text(new.netns()).contains("198.18.0.1")
    });
    assert_answered(&probes);
    assert!(agent.terminate().success());

    // The old sandbox must not outlive its Pod on the stranger's link.
    new.apply([deny_all()]);
    assert_answered(&probes);
}

#[test]
fn a_pod_keeps_the_addresses_that_its_status_omits_if_the_node_routes_them_to_it() {
    let mut fixture = require!(Fixture::routed());
    let web = fixture.pod(1);
    let outside = fixture.outside(1);
    let reported = Host::new(web.netns(), [web.addresses()[0]]);
    // This pod's status is stale, and its address is now behind the uplink.
    fixture.apply([local("web", &reported), local("lab/stale", &outside)]);
    assert_answered(&[udp(&web, &outside, 80), udp(&fixture.outside(2), &web, 80)].concat());

    let later = [Datagram::new(&web, "2001:db8::77", &outside, "2001:db8:e::1")];
    assert_lost(&later);
    fixture.netns().run("ip route add 2001:db8::77 dev veth0");
    wait_until("the new route to count", TIMEOUT, || later[0].arrives());

    fixture.apply([deny_all()]);
    assert_dropped(&[udp(&web, &outside, 80), udp(&outside, &web, 80)].concat());
    assert_lost(&later);
}

/// This kernel may have no VLAN devices, so the pod's own rule rewrites the type of its frames.
#[test]
fn a_vlan_header_takes_no_frame_past_the_rules_of_a_bridge() {
    let mut node = Spoofing::new(require!(Fixture::new(Topology::Bridged)));
    let frame = [Datagram::new(&node.closed, "198.18.0.4", &node.web, "198.18.0.1").sniffed()];
    nft(
        node.closed.netns(),
        "table netdev tagging { chain c { type filter hook egress device eth0 priority 0; udp dport 80 @ll,96,16 set 0x8100; }; }",
    );
    assert_arrive(&frame);
    node.fixture.apply([]);
    assert_lost(&frame);
}

/// The filter is a stand-in for that of the CNI `bandwidth` plugin.
#[test]
fn a_pod_whose_packets_are_redirected_is_checked_and_also_reported_if_bridged() {
    for topology in TOPOLOGIES {
        let mut node = Spoofing::new(require!(Fixture::new(topology)));
        node.fixture.netns().run(
            "ip link add bwp0 up type ifb; tc qdisc add dev veth2 ingress; tc qdisc add dev veth3 ingress
             tc filter add dev veth2 parent ffff: protocol all u32 match u32 0 0 action mirred egress redirect dev bwp0",
        );
        let wait_for_delivery =
            |packet: &Datagram| wait_until("the filter to pass packets", TIMEOUT, || packet.arrives());
        let forged = node.packets_of(&node.open);
        forged.iter().for_each(wait_for_delivery);
        node.fixture.apply([]);
        assert_lost(&node.packets_of(&node.closed));
        assert_lost(&forged);
        let honest = [("198.18.0.3", "203.0.113.1"), ("2001:db8::3", "2001:db8:e::1")];
        assert_arrive(&honest.map(|(source, to)| Datagram::new(&node.open, source, &node.outside, to)));
        if matches!(topology, Topology::Routed) {
            continue;
        }

        let netns = node.fixture.netns();
        let tables = || {
            let listed = node.tables();
            ["ip fairlead-tags", "ip6 fairlead-tags"].map(|table| listed.contains(table))
        };
        assert_eq!(node.fixture.count(REPAIRS), 0);
        nft(netns, "delete table ip6 fairlead-tags");
        wait_until("the repair", TIMEOUT, || tables() == [true; 2]);
        assert_lost(&forged);

        // Its VLAN 0 frames are not checked.
        wait_until("the isolated pods to be reported", TIMEOUT, || {
            node.fixture.count(UNENFORCED) == 3
        });
        netns.run("tc qdisc del dev veth2 ingress; ip link del bwp0");
        wait_until("the reports and the tables to go", TIMEOUT, || {
            node.fixture.count(UNENFORCED) == 0 && tables() == [false; 2]
        });
        node.fixture
            .agent()
            .wait_for_log(&["RulesOutranked", "lab/open", "egress-bandwidth"]);
    }
}
