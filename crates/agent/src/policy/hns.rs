//! The Windows back end: the reconciler's calls run on threads of their own, so this loop never waits for HNS.

use std::sync::Arc;
use std::time::Instant;

use fairlead_hns::{Audited, Done, Hcn, HcnError, Options, Reconciler, Remedy};
use fairlead_model::plan::NodePlan;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::task::JoinSet;

use super::PolicyConfig;
use super::backend::{BirthRequest, Condition, Confirmation, Link, Order};
use crate::metrics::{Labelled, Metrics, set};

pub(super) fn run(
    config: &PolicyConfig,
    hcn: Arc<dyn Hcn>,
    saved: Option<NodePlan>,
    mut link: Link,
    metrics: &Metrics,
) -> impl Future<Output = ()> + use<> {
    let options = Options {
        allow_to_node: config.allow_to_node.clone(),
        peer_coalesce: config.peer_coalesce,
        resync: config.resync,
    };
    let (mut reconciler, metrics) =
        (Reconciler::new(options, saved, Instant::now()), HnsMetrics::new(metrics));
    let (mut calls, mut orders) = (JoinSet::new(), Vec::new());
    async move {
        loop {
            let now = Instant::now();
            for job in reconciler.jobs(now) {
                let hcn = hcn.clone();
                calls.spawn_blocking(move || job.run(&*hcn));
            }
            for Audited { pod, endpoint, count, acls } in reconciler.take_audited() {
                tracing::info!(%pod, %endpoint, count, acls, "audit: would write these ACLs");
            }
            for pod in reconciler.take_born_unprotected() {
                metrics.born_unprotected.inc();
                _ = link.born_unprotected.send(pod);
            }
            let report = reconciler.report(now);
            set(&metrics.capped, report.capped_endpoints);
            set(&metrics.foreign_allows, report.foreign_allows);
            link.publish(Condition {
                revision: report.revision,
                waiting_for: report.waiting_for,
                troubled_pods: report.troubled_pods,
                npm_isolates: report.npm_isolates,
            });

            tokio::select! {
                () = tokio::time::sleep_until(reconciler.deadline(now).into()) => {}
                Some(first) = calls.join_next() => {
                    for result in std::iter::once(first).chain(std::iter::from_fn(|| calls.try_join_next())) {
                        let Ok(done) = result else { return };
                        metrics.count(&done);
                        reconciler.finish(done, Instant::now());
                    }
                }
                count = link.orders.recv_many(&mut orders, Link::ORDERS_AT_ONCE) => {
                    if count == 0 {
                        return;
                    }
                    orders.drain(..).flatten().for_each(|order| obey(order, &mut reconciler, Instant::now()));
                }
            }
        }
    }
}

fn obey(order: Order, reconciler: &mut Reconciler, now: Instant) {
    match order {
        Order::Update(update) => reconciler.apply(&update, now),
        Order::Confirm(Confirmation { fresh_addresses, reply }) => {
            reconciler.expect_endpoints(&fresh_addresses, now);
            _ = reply.send(());
        }
        Order::Birth(BirthRequest { pod, reply }) => _ = reply.send(reconciler.acls_at_birth(&pod, now)),
    }
}

struct HnsMetrics {
    writes: Labelled<Counter>,
    errors: Labelled<Counter>,
    capped: Gauge,
    foreign_allows: Gauge,
    born_unprotected: Counter,
}

impl HnsMetrics {
    fn new(metrics: &Metrics) -> Self {
        let writes: Labelled<Counter> =
            metrics.register("hns_writes", "Writes to HNS endpoints; each can reset a pod's connections");
        ["ok", "rejected", "error"]
            .into_iter()
            .for_each(|result| _ = writes.get_or_create(&[("result", result)]));
        Self {
            writes,
            errors: metrics.register("hns_errors", "Failed calls to HNS"),
            capped: metrics
                .register("hns_rewrites_capped", "Endpoints on which HNS does not keep ACLs as written"),
            foreign_allows: metrics
                .register("hns_foreign_allows", "Others' Allow ACLs that outrank our Blocks"),
            born_unprotected: metrics.register(
                "hns_born_unprotected",
                "Endpoints created without the ACLs that were handed out for them",
            ),
        }
    }

    fn count(&self, done: &Done) {
        let (call, error) = match done {
            Done::Listed(result) => ("list", result.as_ref().err()),
            Done::Read(_, result) => ("read", result.as_ref().err()),
            Done::Written(_, result) => ("write", result.as_ref().err()),
            Done::RemovedNpmSets(result) => ("remove-npm-sets", result.as_ref().err()),
        };
        self.errors.get_or_create(&[("call", call)]).inc_by(error.is_some().into());
        if matches!(done, Done::Written(..)) {
            let result = match error.map(HcnError::remedy) {
                None => "ok",
                Some(Remedy::ChangePayload) => "rejected",
                Some(_) => "error",
            };
            self.writes.get_or_create(&[("result", result)]).inc();
        }
    }
}
