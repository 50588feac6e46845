//! The flows of an address that a new sandbox gets.

use std::net::IpAddr;
use std::time::Instant;

use super::*;
use crate::Enforcer;
use crate::conntrack::Conntrack;

#[test]
fn fresh_addresses_lose_all_their_flows_and_no_other_is_touched() {
    let netns = require!(tool("conntrack").and_then(|_| Netns::new("fresh")));
    // The kernel is asked to find the flows of a few IPv4 addresses; for the rest, all flows are listed.
    for (prefix, fresh) in [("198.18.0.", 1..=1), ("198.18.1.", 1..=9), ("2001:db8::", 1..=1)] {
        let [ours, client, server, service] = [1, 21, 22, 23].map(|host| format!("{prefix}{host}"));
        for (port, from, to, answerer, zone) in [
            (1, &ours, &server, &server, 0),
            (2, &client, &ours, &ours, 0),
            (3, &client, &service, &ours, 7),
            (4, &client, &server, &server, 0),
            (5, &client, &service, &server, 7),
        ] {
            netns.run(&format!(
                "conntrack -I -p udp -t 100 -w {zone} -s {from} -d {to} --sport 999 --dport {port} \
                 -r {answerer} -q {from} --reply-port-src {port} --reply-port-dst 999"
            ));
        }
        let (mut enforcer, _) = netns
            .enter(|| Enforcer::open(Ports::NONE, None, Instant::now()))
            .unwrap();
        enforcer.apply(&NodePlan::default().as_update());
        let fresh: Vec<IpAddr> = fresh
            .map(|host| format!("{prefix}{host}").parse().unwrap())
            .collect();
        enforcer.delete_flows(&fresh);
        enforcer.converge(Instant::now()).unwrap();

        let left = netns
            .enter(Conntrack::open)
            .unwrap()
            .flows(None, |_| true)
            .unwrap();
        let mut ports: Vec<_> = left.iter().map(|flow| flow.tuple.port).collect();
        ports.sort_unstable();
        assert_eq!(ports, [4, 5], "{fresh:?}");
        netns.run("conntrack -F");
    }
}
