//! Connections between the pods of the input.

use std::collections::BTreeMap;

use fairlead_model::inventory::WorkloadName;
use fairlead_testkit::arbitrary::{self, OUTSIDE_ADDRESSES, address};
use proptest::prelude::*;

use super::{Input, Peer, is_allowed, world};
use crate::{Connections, Diff, Matrix, MatrixPeer, PortTable};

fn ports(connections: &Connections<'_>, from: Peer<'_>, to: Peer<'_>) -> PortTable {
    let is = |end: MatrixPeer<'_>, peer| match (end, peer) {
        (MatrixPeer::Workload(WorkloadName { name, .. }), Peer::Pod(pod)) => *name == pod.name,
        (MatrixPeer::Outside(addresses), Peer::Outside(address)) => addresses.contains(address),
        _ => false,
    };
    let pairs = connections
        .pairs()
        .filter(|pair| is(pair.from, from) && is(pair.to, to));
    PortTable::sum(pairs.map(|pair| pair.ports))
}

fn between_namespaces<'a>(connections: &'a Connections<'a>) -> BTreeMap<(&'a str, &'a str), PortTable> {
    let namespace = |end| match end {
        MatrixPeer::Workload(workload) => Some(&*workload.name.namespace),
        MatrixPeer::Namespace(name) => Some(name),
        MatrixPeer::Outside(_) => None,
    };
    let mut sums = BTreeMap::<_, PortTable>::new();
    for pair in connections.pairs() {
        if let Some(key) = namespace(pair.from).zip(namespace(pair.to)) {
            sums.entry(key).or_default().add(pair.ports);
        }
    }
    sums
}

proptest! {
    #![proptest_config(arbitrary::seeded(80))]

    #[test]
    fn the_matrix_and_its_differences_agree_with_the_evaluator(old in world(), new in world(), kept in 0..4_usize) {
        let old = Input::of(&old);
        let mut new = Input { pods: old.pods.clone(), ..Input::of(&new) };
        new.policies.retain(|policy| old.policies.iter().take(kept).all(|other| other.name != policy.name));
        new.policies.extend(old.policies.iter().take(kept).cloned());
        new.cluster_policies.retain(|policy| old.cluster_policies.iter().take(kept).all(|other| other.name != policy.name));
        new.cluster_policies.extend(old.cluster_policies.iter().take(kept).cloned());
        let [before, after] = [old.side(), new.side()];
        let matrix = Matrix::of(&after.view, None).connections;
        let opened = Diff::new(&before, &after, None).unwrap().opened.connections;
        assert_eq!(matrix.count(), matrix.pairs().count());
        assert!(matrix.pairs().is_sorted());
        assert_eq!(between_namespaces(&matrix), between_namespaces(&matrix.by_namespace()));
        assert!(opened.blocks.iter().all(|block| !block.causes.is_empty()));

        let outside = OUTSIDE_ADDRESSES.map(|text| Peer::Outside(address(text)));
        let everyone: Vec<_> = old.pods.iter().map(Peer::Pod).chain(outside).collect();
        for (i, j) in (0..everyone.len()).flat_map(|i| (0..old.pods.len()).flat_map(move |j| [(i, j), (j, i)])) {
            let [from, to] = [everyone[i], everyone[j]];
            let [listed, gained] = [&matrix, &opened].map(|connections| ports(connections, from, to));
            for service @ (protocol, port) in arbitrary::services().filter(|_| i != j) {
                let allowed = is_allowed(&after.view.cluster, from, to, service);
                assert_eq!(listed.contains(protocol, port), allowed);
                assert_eq!(gained.contains(protocol, port), allowed && !is_allowed(&before.view.cluster, from, to, service));
            }
        }
    }
}
