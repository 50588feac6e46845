//! The queue alone, with the test in the place of its thread.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::Instant;

use fairlead_netlink::{Queue, QueuedPacket};
use fairlead_testkit::TIMEOUT;

use super::super::*;
use crate::encode::dns::{ANSWER_BURST, ANSWERS_PER_SECOND, QueueStatement, Selection, table};

const OTHER_TENANT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// The header has one answer and no error.
fn answer(id: u8) -> [u8; 8] {
    [id, 0, 0x81, 0x80, 0, 1, 0, 1]
}

struct Rig {
    queue: Queue,
    resolver: UdpSocket,
    client: UdpSocket,
    netns: Netns,
}

impl Rig {
    fn new(netns: Netns) -> Self {
        let clients = [(Ipv4Addr::LOCALHOST, "shop"), (OTHER_TENANT, "other")];
        let selection = Selection {
            clients: clients
                .map(|(ip, namespace)| (ip.into(), namespace.into()))
                .into(),
            local_resolvers: [Ipv4Addr::LOCALHOST.into()].into(),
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

    fn send(&self, id: u8) {
        self.resolver.send(&answer(id)).unwrap();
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
fn a_flood_in_one_namespace_leaves_room_for_the_answers_of_another() {
    let mut rig = Rig::new(require!(tool("nft").and_then(|_| Netns::new("queue"))));
    let closer = rig.queue.closer();
    let mut held = BTreeMap::<u8, u32>::new();
    let start = Instant::now();
    // A held packet fills its sender's buffer, so the queue is read meanwhile.
    thread::scope(|scope| {
        scope.spawn(|| {
            for (client, count) in [(Ipv4Addr::LOCALHOST, 4 * ANSWER_BURST), (OTHER_TENANT, 200)] {
                for _ in 0..count {
                    // The resolver is connected to another port, so it is not told that this one is closed.
                    rig.resolver.send_to(&answer(1), (client, 9)).unwrap();
                }
            }
            closer.close().unwrap();
        });
        // This is the last byte of the destination address.
        let mut count = |packet: QueuedPacket<'_>| *held.entry(packet.bytes[19]).or_default() += 1;
        while !rig.queue.receive(&mut count).unwrap().is_drained {
            assert!(start.elapsed() < TIMEOUT);
        }
    });
    let allowance = f64::from(ANSWER_BURST) + start.elapsed().as_secs_f64() * ANSWERS_PER_SECOND as f64;
    assert!(
        held[&1] >= ANSWER_BURST && f64::from(held[&1]) <= allowance,
        "{held:?}"
    );
    assert_eq!(held[&2], 200);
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
