//! The matrix works on sets of ports and addresses; the evaluator, on one connection.

use fairlead_model::ObjectName;
use fairlead_model::inventory::{Inventory, WorkloadName};
use fairlead_model::pod::Pod;
use fairlead_model::ports::{Ports, Protocol};
use fairlead_policy_engine::{Connection, TrafficPeer, evaluate};
use fairlead_testkit::arbitrary::{self, OUTSIDE_ADDRESSES, World, address};
use proptest::prelude::*;

use crate::cluster_view::address_pairs;
use crate::{ClusterView, Matrix, MatrixPeer};

/// Pods named by UID, and an outside address.
#[derive(Clone, Copy)]
enum Peer<'a> {
    Pod(&'a Pod),
    Outside(&'a str),
}

fn contains(matrix: &Matrix, from: Peer<'_>, to: Peer<'_>, (protocol, port): (Protocol, u16)) -> bool {
    let is = |end: MatrixPeer<'_>, peer_ref| match (end, peer_ref) {
        (MatrixPeer::Workload(WorkloadName { name, .. }), Peer::Pod(pod)) => *name == pod.name,
        (MatrixPeer::Outside(addresses), Peer::Outside(text)) => addresses.contains(address(text)),
        _ => false,
    };
    matrix.connections().iter().any(|connection| {
        is(connection.from, from) && is(connection.to, to) && connection.ports.contains(protocol, port)
    })
}

fn is_allowed(
    view: &ClusterView<'_>,
    from: Peer<'_>,
    to: Peer<'_>,
    (protocol, port): (Protocol, u16),
) -> bool {
    let peer = |peer_ref, ip| match peer_ref {
        Peer::Pod(pod) => TrafficPeer::Pod(pod, ip),
        Peer::Outside(text) => TrafficPeer::Outside(address(text)),
    };
    let pairs = match (from, to) {
        (Peer::Pod(from), Peer::Pod(to)) => address_pairs(&from.addresses, &to.addresses),
        _ => vec![(None, None)],
    };
    pairs.into_iter().any(|(a, b)| {
        evaluate(
            &view.cluster,
            &Connection {
                from: peer(from, a),
                to: peer(to, b),
                protocol,
                port,
            },
        )
        .allowed()
    })
}

proptest! {
    #![proptest_config(arbitrary::seeded(25))]

    #[test]
    fn the_matrix_and_its_differences_agree_with_the_evaluator(old in arbitrary::world(), new in arbitrary::world()) {
        // Without nodes, since the matrix knows nothing of where a pod runs.
        let named = |pod: Pod| Pod { name: ObjectName::new(&pod.name.namespace, pod.uid.as_str()), node: None, ..pod };
        let pods: Vec<_> = old.pods().into_iter().map(named).collect();
        let namespaces = Vec::from_iter(old.namespaces.values().cloned());
        let inventory = Inventory::default();
        let policies = [&old, &new].map(|world: &World| Vec::from_iter(world.policies.values().cloned()));
        let [before, after] = [0, 1].map(|side| ClusterView::new(&namespaces, &policies[side], &pods, &inventory, Ports::NONE));
        let matrix = Matrix::of(&after, None);
        let opened = matrix.without(&Matrix::of(&before, None));

        let everyone: Vec<_> = before.pods().map(Peer::Pod).chain(OUTSIDE_ADDRESSES.map(Peer::Outside)).collect();
        for (i, j) in (0..everyone.len()).flat_map(|i| (0..before.pods().count()).flat_map(move |j| [(i, j), (j, i)])) {
            for service in arbitrary::services().filter(|_| i != j) {
                let from = everyone[i];
                let to = everyone[j];
                let allowed = is_allowed(&after, from, to, service);
                assert_eq!(contains(&matrix, from, to, service), allowed);
                assert_eq!(contains(&opened, from, to, service), allowed && !is_allowed(&before, from, to, service));
            }
        }
    }
}
