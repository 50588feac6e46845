//! When to watch other nodes' pods, the Nodes and the DNS Service: while the rules need them, and a while longer,
//! so that a pod being replaced does not cost a fresh list of the whole cluster.

use std::time::{Duration, Instant};

use fairlead_k8s::cluster::Demand;
use fairlead_policy_engine::Index;
use tokio::sync::watch;

/// Readiness waits this long for the DNS Service. After that its absence fails only the pods with `domainNames`.
const DNS_SERVICE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct OnDemandWatches {
    demand: watch::Sender<Demand>,
    remote_pods: PeerWatch,
    nodes: PeerWatch,
    dns_service: PeerWatch,
    dns_service_deadline: Option<Instant>,
}

impl OnDemandWatches {
    pub fn new(demand: watch::Sender<Demand>, linger: Duration) -> Self {
        Self {
            demand,
            remote_pods: PeerWatch::new(linger),
            nodes: PeerWatch::new(linger),
            dns_service: PeerWatch::new(linger),
            dns_service_deadline: None,
        }
    }

    pub fn update(&mut self, index: &Index, is_recording: bool, now: Instant) -> Demand {
        let has_names = !cfg!(windows) && index.wants_dns_service();
        let demand = Demand {
            remote_pods: self
                .remote_pods
                .update(is_recording || index.wants_remote_pods(), now),
            nodes: self.nodes.update(index.wants_nodes(), now),
            dns_service: self.dns_service.update(has_names, now),
        };
        let deadline = self.dns_service_deadline.unwrap_or(now + DNS_SERVICE_TIMEOUT);
        self.dns_service_deadline = demand.dns_service.then_some(deadline);
        if self
            .demand
            .send_if_modified(|last| std::mem::replace(last, demand) != demand)
        {
            tracing::info!(
                remote_pods = demand.remote_pods,
                nodes = demand.nodes,
                dns_service = demand.dns_service,
                "the need to watch peers changed"
            );
        }
        demand
    }

    /// Domain names allow nothing on Windows, so nothing there waits for the resolvers.
    pub fn awaits_dns_service(&self, now: Instant) -> bool {
        !cfg!(windows) && self.dns_service_deadline.is_none_or(|deadline| now < deadline)
    }
}

struct PeerWatch {
    linger: Duration,
    needed: bool,
    lingers_until: Option<Instant>,
}

impl PeerWatch {
    fn new(linger: Duration) -> Self {
        Self {
            linger,
            needed: false,
            lingers_until: None,
        }
    }

    /// Whether the watch should be running.
    fn update(&mut self, needed: bool, now: Instant) -> bool {
        if std::mem::replace(&mut self.needed, needed) {
            self.lingers_until = Some(now + self.linger);
        }
        needed || self.lingers_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watch_outlasts_the_last_need_by_the_linger() {
        let mut watch = PeerWatch::new(Duration::from_secs(300));
        let start = Instant::now();
        let steps = [
            (0, false, false),
            (1, true, true),
            (900, false, true),
            (1000, true, true),
            (1001, false, true),
        ];
        for (second, needed, expected) in steps
            .into_iter()
            .chain([(1300, false, true), (1301, false, false)])
        {
            assert_eq!(
                watch.update(needed, start + Duration::from_secs(second)),
                expected,
                "at {second} s"
            );
        }
    }
}
