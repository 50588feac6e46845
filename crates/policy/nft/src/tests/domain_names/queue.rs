//! The queue alone, with the test in the place of its thread.

use std::net::{Ipv4Addr, UdpSocket};

use fairlead_netlink::Queue;
use fairlead_testkit::TIMEOUT;

use super::super::*;
use crate::encode::dns::{QueueStatement, Selection, table};

struct Rig {
    queue: Queue,
    resolver: UdpSocket,
    client: UdpSocket,
    netns: Netns,
}

impl Rig {
    fn new(netns: Netns) -> Self {
        let local = BTreeSet::from([Ipv4Addr::LOCALHOST.into()]);
        let selection = Selection {
            clients: local.clone(),
            local_resolvers: local,
            ..Selection::default()
        };
        let mut kernel = netns.enter(Kernel::open).unwrap();
        let loads = |statement| {
            kernel
                .commit(&diff::replacement(&table(&selection, statement, 7)))
                .is_ok()
        };
        assert!(
            [QueueStatement::Native, QueueStatement::Compat]
                .into_iter()
                .any(loads)
        );
        netns.run("nft add element inet fairlead watchdog '{ 17 }'");
        let bind = |port| UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        let (queue, [resolver, client]) =
            netns.enter(|| (Queue::bind(7, TIMEOUT).unwrap(), [53, 0].map(bind)));
        resolver.connect(client.local_addr().unwrap()).unwrap();
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self {
            queue,
            resolver,
            client,
            netns,
        }
    }

    /// The header has one answer and no error.
    fn send(&self, id: u8) {
        self.resolver.send(&[id, 0, 0x81, 0x80, 0, 1, 0, 1]).unwrap();
    }

    fn next_id(&self) -> u8 {
        let mut id = [0];
        self.client.recv(&mut id).unwrap();
        id[0]
    }

    /// Returns how many packets were read, and how many missed.
    fn drain(&mut self) -> (u32, u32) {
        self.queue.closer().close().unwrap();
        let mut read = 0;
        let mut missed = 0;
        loop {
            let received = self.queue.receive(|_| read += 1).unwrap();
            assert!(!received.timed_out);
            missed += received.missed;
            if received.is_drained {
                return (read, missed);
            }
        }
    }
}

#[test]
fn closing_lets_new_packets_pass_and_releases_the_held_ones() {
    let mut rig = Rig::new(require!(tool("nft").and_then(|_| Netns::new("queue"))));
    rig.send(1);
    rig.send(2);
    rig.queue.closer().close().unwrap();
    rig.send(3);
    assert_eq!(rig.next_id(), 3);
    assert_eq!(rig.drain(), (2, 0));
    assert_eq!([rig.next_id(), rig.next_id()], [1, 2]);
}

#[test]
fn a_held_packet_that_is_lost_with_any_base_chain_is_counted() {
    let mut rig = Rig::new(require!(tool("nft").and_then(|_| Netns::new("queue"))));
    rig.netns.run(
        "ip link add port type veth peer name pod
         nft 'add table netdev other; add chain netdev other c { type filter hook ingress device port priority 0; }'",
    );
    rig.send(1);
    rig.netns.run("ip link del port");
    rig.send(2);
    for _ in 0..2 {
        rig.queue.receive(|_| {}).unwrap();
    }
    assert_eq!(rig.next_id(), 2);
    assert_eq!(rig.drain(), (0, 1));
}
