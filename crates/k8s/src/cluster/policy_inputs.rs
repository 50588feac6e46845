//! The watches of the policy role. Those that are costly, or take rights that few need, run only on demand.

use std::collections::BTreeMap;
use std::convert::identity;
use std::sync::Arc;

use fairlead_model::interner::Interner;
use fairlead_model::pod::PeerNode;
use fairlead_model::{Change, Delta};
use tokio::sync::{mpsc, watch};

use super::cluster_policies::LastKnown;
use super::requests::NewestVersion;
use super::{Cluster, resources};
use crate::Report;

/// The watches that the policy role needs now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub remote_pods: bool,
    pub nodes: bool,
    pub dns_service: bool,
}

/// What the policy role tells its source.
pub struct PolicySubscription {
    pub demand: watch::Receiver<Demand>,
    pub cluster_policies: LastKnown,
}

impl Cluster {
    /// Watches policies, namespaces, the node's pods and the DNS pods, and whatever else is in demand.
    pub async fn watch_policy_inputs(
        &self,
        node: &str,
        subscription: PolicySubscription,
        reports: &mpsc::Sender<Report>,
    ) {
        let client = &self.client;
        let policies = resources::policies(client);
        let namespaces = resources::namespaces(client);
        let local_pods = resources::local_pods(client, node);
        let dns_pods = resources::dns_pods(client);
        let remote_pods = resources::remote_pods(client, node);
        let nodes = resources::peer_nodes(client);
        let dns_service = resources::dns_service(client);
        // All pods come from one watch cache, so the version of any list tells whether that cache is recent enough.
        let newest_pods = NewestVersion::default();
        let follow_remote_pods = || async {
            let mut interner = Interner::default();
            let intern = |pod| interner.share(pod);
            remote_pods.follow_with(&newest_pods, intern, reports).await;
        };
        let follow_nodes = || async {
            let mut known = KnownNodes::default();
            let is_news = |delta: &_| known.update(delta);
            let newest = NewestVersion::default();
            nodes.follow_filtered(&newest, identity, is_news, reports).await;
        };
        let on_demand = |resource, is_wanted, unwatched| OnDemand {
            resource,
            is_wanted,
            unwatched,
            demand: subscription.demand.clone(),
            reports,
        };
        tokio::join!(
            policies.follow(reports),
            self.watch_cluster_policies(&subscription.cluster_policies, reports),
            namespaces.follow(reports),
            local_pods.follow_with(&newest_pods, identity, reports),
            dns_pods.follow_with(&newest_pods, identity, reports),
            on_demand(
                remote_pods.name,
                |demand| demand.remote_pods,
                Some(Change::RemotePodsUnwatched)
            )
            .run(follow_remote_pods),
            on_demand(nodes.name, |demand| demand.nodes, Some(Change::NodesUnwatched)).run(follow_nodes),
            on_demand(dns_service.name, |demand| demand.dns_service, None)
                .run(|| dns_service.follow(reports)),
            self.poll_unsupported_policies(reports),
        );
    }
}

struct OnDemand<'a> {
    resource: &'static str,
    is_wanted: fn(&Demand) -> bool,
    /// It is sent each time that the watch ends.
    unwatched: Option<Change>,
    demand: watch::Receiver<Demand>,
    reports: &'a mpsc::Sender<Report>,
}

impl OnDemand<'_> {
    async fn run<F: Future<Output = ()>>(mut self, follow: impl Fn() -> F) {
        let resource = self.resource;
        let is_wanted = self.is_wanted;
        while self.demand.wait_for(is_wanted).await.is_ok() {
            tokio::select! {
                () = follow() => return,
                _ = self.demand.wait_for(|demand| !is_wanted(demand)) => {}
            }
            let objects = Vec::new();
            _ = self.reports.send(Report::Unreadable { resource, objects }).await;
            let changes = Vec::from_iter(self.unwatched.clone());
            _ = self.reports.send(Report::Changes { resource, changes }).await;
        }
    }
}

/// Nearly every event of a Node is a status report that changes neither its labels nor its addresses.
#[derive(Default)]
struct KnownNodes(BTreeMap<Arc<str>, PeerNode>);

impl KnownNodes {
    /// Returns whether the delta may change anything.
    fn update(&mut self, delta: &Delta<Arc<str>, PeerNode>) -> bool {
        match delta {
            Delta::Put(node) => return self.0.insert(node.name.clone(), node.clone()).as_ref() != Some(node),
            Delta::Delete(name) => _ = self.0.remove(name),
            Delta::Replace(nodes) => {
                self.0 = nodes
                    .iter()
                    .map(|node| (node.name.clone(), node.clone()))
                    .collect();
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_passed_on_only_if_it_differs() {
        let node = PeerNode {
            name: "n2".into(),
            labels: Default::default(),
            addresses: [fairlead_testkit::arbitrary::address("192.0.2.2")].into(),
            is_unreadable: false,
        };
        let moved = PeerNode {
            addresses: Default::default(),
            ..node.clone()
        };
        let mut known = KnownNodes::default();
        for (delta, is_news) in [
            (Delta::Replace(vec![node.clone()]), true),
            (Delta::Put(node), false),
            (Delta::Put(moved.clone()), true),
            (Delta::Delete("n2".into()), true),
            (Delta::Put(moved), true),
        ] {
            assert_eq!(known.update(&delta), is_news, "{delta:?}");
        }
    }
}
