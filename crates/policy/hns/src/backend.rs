//! The back end's loop. It passes requests and results to the reconciler, and publishes its status.
//!
//! Each call to HNS runs on a thread of its own, so the loop never waits for one.

use std::sync::Arc;
use std::time::Instant;

use fairlead_dataplane::{Channels, Confirmation, Context, Event, InitialRulesRequest, Request, Status};
use fairlead_runtime::metrics::{Labelled, Metrics, set};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::task::JoinSet;

use crate::hcn::{ErrorKind, Hcn, HcnError};
use crate::job::JobResult;
use crate::reconciler::{AuditRecord, Options, Reconciler, UnprotectedStart};

pub fn run(hcn: Arc<dyn Hcn>, context: Context) -> impl Future<Output = ()> {
    let Context {
        config,
        restored,
        mut channels,
        role,
    } = context;
    let saved = restored.map(|restored| restored.plan);
    let options = Options {
        allow_to_node: config.allow_to_node.clone(),
        peer_coalesce: config.peer_coalesce,
        resync: config.resync,
    };
    let mut reconciler = Reconciler::new(options, saved, Instant::now());
    let metrics = HnsMetrics::new(&role.metrics);
    let mut calls = JoinSet::new();
    let mut requests = Vec::new();
    async move {
        loop {
            let now = Instant::now();
            for job in reconciler.jobs(now) {
                let hcn = hcn.clone();
                calls.spawn_blocking(move || job.run(&*hcn));
            }
            for AuditRecord {
                pod,
                endpoint,
                count,
                acls,
            } in reconciler.take_audit_records()
            {
                tracing::info!(%pod, %endpoint, count, acls, "audit: would write these ACLs");
            }
            for UnprotectedStart { uid, pod, endpoint } in reconciler.take_unprotected_starts() {
                metrics.unprotected_starts.inc();
                _ = channels.events.send(Event::StartedUnprotected {
                    uid,
                    pod,
                    endpoint: endpoint.to_string(),
                });
            }
            let report = reconciler.report(now);
            set(&metrics.capped, report.capped_endpoints);
            set(&metrics.foreign_allows, report.foreign_allows);
            channels.publish(Status {
                revision: report.revision,
                waiting_for: report.waiting_for,
                pod_reports: report.pod_reports,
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
                count = channels.requests.recv_many(&mut requests, Channels::MAX_BATCH) => {
                    if count == 0 {
                        return;
                    }
                    for request in requests.drain(..).flatten() {
                        handle(request, &mut reconciler, Instant::now());
                    }
                }
            }
        }
    }
}

fn handle(request: Request, reconciler: &mut Reconciler, now: Instant) {
    match request {
        Request::Update(update) => reconciler.apply(&update, now),
        Request::Confirm(Confirmation {
            fresh_addresses,
            reply,
        }) => {
            reconciler.expect_endpoints(&fresh_addresses, now);
            _ = reply.send(());
        }
        Request::ConfirmEndpoint(request) => reconciler.hold(request, now),
        Request::Record(_) => {}
        Request::InitialRules(InitialRulesRequest { pod, reply }) => {
            _ = reply.send(reconciler.initial_acls(&pod, now));
        }
    }
}

struct HnsMetrics {
    writes: Labelled<Counter>,
    errors: Labelled<Counter>,
    capped: Gauge,
    foreign_allows: Gauge,
    unprotected_starts: Counter,
}

impl HnsMetrics {
    fn new(metrics: &Metrics) -> Self {
        let writes: Labelled<Counter> = metrics.register(
            "hns_writes",
            "Writes to HNS endpoints; each can reset a pod's connections",
        );
        for result in ["ok", "rejected", "error"] {
            _ = writes.get_or_create(&[("result", result)]);
        }
        Self {
            writes,
            errors: metrics.register("hns_errors", "Failed calls to HNS"),
            capped: metrics.register(
                "hns_rewrites_capped",
                "Endpoints on which HNS does not keep ACLs as written",
            ),
            foreign_allows: metrics
                .register("hns_foreign_allows", "Others' Allow ACLs that outrank our Blocks"),
            unprotected_starts: metrics.register(
                "hns_born_unprotected",
                "Endpoints created without the ACLs that were handed out for them",
            ),
        }
    }

    fn count(&self, done: &JobResult) {
        let (call, error) = match done {
            JobResult::Listed(result) | JobResult::ListedUnattached(result) => {
                ("list", result.as_ref().err())
            }
            JobResult::Found(results) => ("list", results.iter().find_map(|(_, found)| found.as_ref().err())),
            JobResult::CheckedDsr(result) => ("load-balancers", result.as_ref().err()),
            JobResult::Read(_, result) => ("read", result.as_ref().err()),
            JobResult::Written(_, result) => ("write", result.as_ref().err()),
            JobResult::RemovedNpmSets(result) => ("remove-npm-sets", result.as_ref().err()),
        };
        self.errors
            .get_or_create(&[("call", call)])
            .inc_by(error.is_some().into());
        if matches!(done, JobResult::Written(..)) {
            let result = match error.map(HcnError::kind) {
                None => "ok",
                Some(ErrorKind::InvalidPayload) => "rejected",
                Some(_) => "error",
            };
            self.writes.get_or_create(&[("result", result)]).inc();
        }
    }
}
