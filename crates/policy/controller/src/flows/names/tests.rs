use std::net::Ipv4Addr;

use fairlead_dataplane::{Connection, Outcome};
use fairlead_model::labels::Labels;
use fairlead_model::{ObjectName, Uid};

use super::*;

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 1, 1));
const START: u64 = 1_800_000_000;

#[derive(Default)]
struct Node {
    names: Names,
    index: Index,
}

impl Node {
    fn apply(&mut self, delta: Delta<Uid, Pod>, second: u64) -> Vec<String> {
        let change = Change::RemotePods(delta);
        let named = self
            .names
            .observe(&change, &self.index, Timestamp(START + second));
        self.index.apply(change);
        named.iter().map(|(_, end, _)| end.to_string()).collect()
    }

    /// Returns the name of a client of this node.
    fn client(&mut self, source: IpAddr, idle: u64, second: u64) -> Option<String> {
        let flow = Observation {
            connection: Connection {
                source,
                destination: [10, 0, 0, 1].into(),
                protocol: 6,
                port: 80,
            },
            outcome: Outcome::Open { was_learned: false },
            count: 1,
            idle: Duration::from_secs(idle),
            is_from_node: false,
            is_to_node: true,
            name: None,
            learned_patterns: Vec::new(),
        };
        let [from, _] = self
            .names
            .ends_of(&flow, &self.index, Timestamp(START + second))?;
        Some(from.to_string())
    }
}

fn pod(name: &str, created: u64) -> Pod {
    Pod {
        node: Some("n2".into()),
        addresses: [CLIENT].into(),
        created: (START + created).cast_signed(),
        ..Pod::planned(Uid::new(name), ObjectName::new("batch", name), Labels::default())
    }
}

#[test]
fn a_pod_that_waited_for_its_address_gets_no_connection_of_the_last_owner() {
    let mut node = Node::default();
    node.apply(Delta::Put(pod("old", 0)), 0);
    node.apply(Delta::Delete(Uid::new("old")), 100);
    node.apply(Delta::Put(pod("new", 10)), 105);
    assert_eq!(node.client(CLIENT, 30, 110), None);
    assert_eq!(node.client(CLIENT, 5, 110).unwrap(), "batch/new");
}

#[test]
fn a_node_keeps_its_name_only_while_it_has_a_pod_and_yields_to_a_newer_one() {
    let on_host = |name, node: &str, created| Pod {
        node: Some(node.into()),
        host_network: true,
        ..pod(name, created)
    };
    let mut node = Node::default();
    node.apply(
        Delta::Replace(vec![on_host("a", "n2", 0), on_host("b", "n2", 0)]),
        0,
    );
    for (delta, expected) in [
        (Delta::Delete(Uid::new("a")), "node n2"),
        (Delta::Put(on_host("c", "n3", 1)), "node n3"),
        (Delta::Put(on_host("b", "n2", 0)), "node n3"),
        (Delta::Delete(Uid::new("b")), "node n3"),
        (Delta::Delete(Uid::new("c")), "10.0.1.1"),
    ] {
        node.apply(delta, 2);
        assert_eq!(node.client(CLIENT, 0, 2).unwrap(), expected);
    }
}

#[test]
fn a_job_first_seen_as_finished_gets_its_name_despite_a_flood_and_an_old_one_does_not() {
    let finished = |name, created| Pod {
        lifecycle: Lifecycle::Finished,
        ..pod(name, created)
    };
    let mut node = Node::default();
    for number in 0..2 * MAX_FLOWS as u32 {
        node.client(Ipv4Addr::from(0xc612_0000 + number).into(), 0, 1000);
    }
    node.client(CLIENT, 0, 1000);
    let jobs = vec![finished("old", 0), finished("new", 995)];
    assert_eq!(node.apply(Delta::Replace(jobs), 1002), ["batch/new"]);
}

#[test]
fn a_pod_that_ends_with_no_address_is_read_only_if_a_new_client_lacks_a_name() {
    let mut node = Node::default();
    node.client([203, 0, 113, 9].into(), 0, 0);
    let pending = Pod {
        addresses: Box::default(),
        ..pod("job", 10)
    };
    node.apply(Delta::Put(pending), 10);
    node.client([203, 0, 113, 9].into(), 0, 11);
    node.apply(Delta::Delete(Uid::new("job")), 12);
    assert!(node.names.take_pods_to_read().is_empty());
    node.client(CLIENT, 0, 13);
    assert_eq!([(); 2].map(|()| node.names.take_pods_to_read().len()), [1, 0]);
}
