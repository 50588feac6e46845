//! Answers about ClusterNetworkPolicy that a healthy API server cannot be made to give.

use fairlead_model::{Change, Delta};
use serde_json::json;
use tokio::sync::mpsc;

use super::server::{Answer, Server, page};
use crate::Report;
use crate::cluster::{Cluster, LastKnown};

#[derive(Debug, PartialEq)]
enum Outcome {
    Listed(usize),
    LastKnown(usize),
    /// The source failed twice, and sent no list.
    Waits,
}

/// Runs the watch with one policy known from an earlier run. `list` is 200 for a list of two.
fn outcome(discovery: u16, list: u16) -> Outcome {
    let policy = |name| json!({"metadata": {"name": name, "uid": name}, "spec": {}});
    let server = Server::start(move |request, _| match list {
        _ if !request.head.contains("clusternetworkpolicies") => Answer::Status(discovery),
        200 => page(5, [policy("a"), policy("b")], ""),
        code => Answer::Status(code),
    });
    let cluster = Cluster {
        client: server.client.clone(),
    };
    let last_known = LastKnown::new(serde_json::from_value(json!({"a": policy("a")})).ok());
    let (reports, mut received) = mpsc::channel(1);
    let count = |change: &Change| match change {
        Change::ClusterPolicies(Delta::Replace(policies)) => policies.len(),
        other => panic!("{other:?}"),
    };
    let first_list = async {
        let mut failures = 0;
        while failures < 2 {
            match received.recv().await.unwrap() {
                Report::Changes { changes, .. } => return Outcome::Listed(count(&changes[0])),
                Report::LastKnown(change) if failures > 0 => return Outcome::LastKnown(count(&change)),
                Report::Failure { .. } => failures += 1,
                _ => {}
            }
        }
        Outcome::Waits
    };
    server.run(async {
        tokio::select! {
            () = cluster.watch_cluster_policies(&last_known, &reports) => unreachable!(),
            outcome = first_list => outcome,
        }
    })
}

#[test]
fn the_definition_is_absent_only_if_discovery_and_the_list_agree() {
    for (discovery, list, expected) in [
        (404, 404, Outcome::Listed(0)),
        (404, 403, Outcome::Listed(0)),
        (404, 200, Outcome::Listed(2)),
        (503, 200, Outcome::Listed(2)),
        (503, 404, Outcome::LastKnown(1)),
        (403, 403, Outcome::LastKnown(1)),
        (404, 503, Outcome::Waits),
        (503, 503, Outcome::Waits),
    ] {
        assert_eq!(
            outcome(discovery, list),
            expected,
            "discovery {discovery}, list {list}"
        );
    }
}
