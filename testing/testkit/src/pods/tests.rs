//! The probes themselves, against rules written by hand.

use super::*;
use crate::require;

const EVERY_KIND: [Traffic; 4] = [
    Traffic::Tcp(80),
    Traffic::Udp(80),
    Traffic::Sctp(80),
    Traffic::Ping,
];

fn filter(network: &PodNetwork, rules: &str) {
    network.node.netns().run(&format!(
        "nft 'flush ruleset; table inet test {{ chain c {{ type filter hook postrouting priority 0; {rules}; }}; }}'"
    ));
}

#[test]
fn probes_tell_a_dropped_request_from_a_dropped_answer() {
    require!(crate::tool("nft"));
    for topology in [Topology::Routed, Topology::Bridged] {
        let network = require!(PodNetwork::new(topology));
        let a = network.pod(1);
        let b = network.pod(2);
        let far = network.outside(9);
        let pairs = [(&a, &b), (&b, &far), (&far, &a)];
        let probes: Vec<_> = pairs
            .iter()
            .flat_map(|(from, to)| EVERY_KIND.map(|kind| from.probes(to, kind)))
            .flatten()
            .collect();
        assert_eq!(probes.len(), 24);
        assert_answered(&probes);

        for (rule, outcome) in [
            ("ct state invalid drop", Outcome::Answered),
            ("ct state new drop", Outcome::Dropped),
            ("ct direction reply drop", Outcome::Unanswered),
        ] {
            filter(&network, rule);
            assert_eq!(send(&probes), [outcome; 24], "{topology:?}, {rule}");
        }
    }
}

#[test]
fn flows_and_continuous_probes_notice_a_change_of_rules() {
    require!(crate::tool("nft"));
    let network = require!(PodNetwork::new(Topology::Routed));
    let a = network.pod(1);
    let b = network.pod(2);
    let tcp = a.probes(&b, Traffic::Tcp(80));
    let udp = a.probes(&b, Traffic::Udp(80));
    let flows: Vec<_> = tcp.iter().chain(&udp).map(Flow::open).collect();
    filter(&network, "th dport 80 drop");
    for flow in &flows {
        assert!(flow.reaches_client() && !flow.reaches_server(), "{flow}");
    }

    filter(&network, "udp dport 80 drop");
    probe_during(&tcp, &udp, || {}).assert_clean();
    let stats = probe_during(&tcp, &udp, || filter(&network, "tcp dport 80 drop"));
    assert!(!stats.lost.is_empty() && !stats.leaked.is_empty(), "{stats}");
}
