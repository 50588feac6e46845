//! The Linux back end's loop. It applies the requests that have gathered as one change, and publishes the
//! status.
//!
//! It also wakes when another program changes the table, when the node's addresses change, and at each
//! resync.

mod denials;
mod watchdog;

use std::time::{Duration, Instant};

use fairlead_dataplane::{Channels, Config, Confirmation, Context, Request, RestoredPlan, Status};
use fairlead_model::plan::NodePlan;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::RoleStatus;
use fairlead_runtime::ticker;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, yield_now};
use tokio::time::sleep_until;

use self::denials::LoggedCounters;
use self::watchdog::Watchdog;
use crate::dns::DomainNames;
use crate::flows::FlowCapture;
use crate::{AddressMonitor, DenialCounter, Enforcer, Error, Monitor};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A conflicting agent that undoes each repair must not make the loop spin.
const READ_INTERVAL: Duration = Duration::from_millis(200);
/// Each pod that starts or stops changes links several times.
const ADDRESS_READ_INTERVAL: Duration = Duration::from_millis(100);

pub fn run(context: Context) -> impl Future<Output = ()> {
    let Context {
        config,
        restored: saved,
        channels,
        role,
    } = context;
    let logged = LoggedCounters::default();
    let domain_names = DomainNames::new(config.dns_grace, &role, saved.as_ref().map(|saved| &saved.plan));
    denials::listen(logged.clone(), domain_names.learned(), channels.events.clone());
    let mut capture = FlowCapture::start(domain_names.learned(), channels.events.clone());
    let mut backend = Backend {
        config,
        channels,
        logged,
        metrics: NftMetrics::new(&role.metrics),
        status: role.status,
        revision: 0,
        error: None,
        waiting: Vec::new(),
    };
    async move {
        if let Some((mut enforcer, monitors)) = backend.open(saved, &mut capture).await {
            enforcer.capture = Some(capture);
            backend
                .enforce(enforcer.with_domain_names(domain_names), monitors)
                .await;
        }
    }
}

struct Monitors {
    table: Monitor,
    addresses: AddressMonitor,
}

struct Backend {
    config: Config,
    channels: Channels,
    logged: LoggedCounters,
    metrics: NftMetrics,
    status: RoleStatus,
    revision: u64,
    error: Option<Error>,
    waiting: Vec<Confirmation>,
}

impl Backend {
    /// Retries until the kernel answers, since a module can be loaded later. Meanwhile, updates add up to
    /// one plan.
    async fn open(
        &mut self,
        saved: Option<RestoredPlan>,
        capture: &mut FlowCapture,
    ) -> Option<(Enforcer, Monitors)> {
        let mut live: Option<NodePlan> = None;
        loop {
            let open = || -> Result<_, Error> {
                let addresses = AddressMonitor::open()?;
                let (enforcer, table) =
                    Enforcer::open(self.config.allow_to_node.clone(), saved.clone(), Instant::now())?;
                Ok((enforcer, Monitors { table, addresses }))
            };
            let error = match blocking(open).await {
                Ok((mut enforcer, monitors)) => {
                    if let Some(plan) = &live {
                        enforcer.apply(&plan.as_update());
                    }
                    return Some((enforcer, monitors));
                }
                Err(error) => error,
            };
            if self.error.is_some() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            for request in std::iter::from_fn(|| self.channels.requests.try_recv().ok()).flatten() {
                match request {
                    Request::Update(update) => {
                        self.revision = update.revision;
                        live.get_or_insert_default().apply(&update);
                    }
                    Request::Record(namespaces) => capture.set_labelled(namespaces),
                    _ => {}
                }
            }
            let plan = live.as_ref().or(saved.as_ref().map(|saved| &saved.plan));
            let isolated = plan.into_iter().flat_map(NodePlan::enforced);
            let open_pods = isolated.map(|(uid, pod)| PodReport {
                uid: uid.clone(),
                pod: pod.pod.clone(),
                fault: PodFault::Unenforced,
                message: error.to_string(),
            });
            self.publish(Some(error.clone()), open_pods.collect());
            if self.channels.requests.is_closed() {
                return None;
            }
        }
    }

    async fn enforce(&mut self, mut enforcer: Enforcer, monitors: Monitors) {
        let Monitors {
            mut table,
            mut addresses,
        } = monitors;
        let Some(mut table_changes) = listen("nft-monitor", move || table.wait()) else {
            return;
        };
        let Some(mut address_changes) = listen("address-monitor", move || addresses.wait()) else {
            return;
        };
        let mut next_address_read = Instant::now();
        let mut links_changed = false;
        let mut requests = Vec::new();
        let mut pod_network = Ok(());
        let mut next_check = Instant::now();
        let mut next_read = Instant::now();
        let mut pods_changed = false;
        let mut received_revision = self.revision;
        let watchdog = Watchdog::spawn(self.channels.status.clone());
        loop {
            watchdog.busy();
            let now = Instant::now();
            let converged = blocking(|| enforcer.converge(now)).await;
            self.metrics.add(&mut enforcer);
            self.waiting
                .retain(|confirmation| !confirmation.reply.is_closed());
            if converged.is_ok() {
                let is_ready = |each: &mut Confirmation| !enforcer.is_staging_sandbox(&each.fresh_addresses);
                for confirmation in self.waiting.extract_if(.., is_ready) {
                    _ = confirmation.reply.send(());
                }
            }
            if !enforcer.is_staging() {
                self.revision = received_revision;
            }
            let is_routine = next_check <= now;
            if is_routine {
                next_check = ticker::after(now, self.config.resync);
            }
            if pods_changed || links_changed || is_routine {
                pods_changed = false;
                links_changed = false;
                watchdog.set_enforced_pods(enforcer.enforced_pods());
                pod_network = blocking(|| enforcer.check_pod_network()).await;
            }
            // A failed dry run delays no pod's start, since Azure NPM enforces meanwhile.
            let takeover = blocking(|| enforcer.check_takeover(now)).await;
            // A counter must be seen at zero for its first increase to show.
            if is_routine || enforcer.counters_changed() {
                self.metrics
                    .add_denied(blocking(|| enforcer.take_denied_packets(self.logged.take(), now)).await);
            }
            let due = if converged.is_ok() {
                enforcer.deadline()
            } else {
                Some(Instant::now() + RETRY_INTERVAL)
            };
            watchdog.idle();
            self.publish(
                converged.and(pod_network.clone()).and(takeover).err(),
                enforcer.pod_reports(),
            );

            tokio::select! {
                () = sleep_until(due.map_or(next_check, |due| due.min(next_check)).into()) => {}
                notification = async { sleep_until(next_read.into()).await; table_changes.recv().await } => match notification {
                    Some(()) => {
                        enforcer.schedule_table_read();
                        next_read = Instant::now() + READ_INTERVAL;
                    }
                    None => return,
                },
                notification = async { sleep_until(next_address_read.into()).await; address_changes.recv().await } => {
                    if notification.is_none() {
                        return;
                    }
                    enforcer.schedule_address_read();
                    links_changed = true;
                    next_address_read = Instant::now() + ADDRESS_READ_INTERVAL;
                }
                count = self.channels.requests.recv_many(&mut requests, Channels::MAX_BATCH) => if count == 0 {
                    return;
                },
            }
            // While a large change is loading, the timer is always due, and must not win over a waiting request.
            let queued = std::iter::from_fn(|| self.channels.requests.try_recv().ok());
            requests.extend(queued.take(Channels::MAX_BATCH - requests.len()));
            for request in requests.drain(..).flatten() {
                match request {
                    Request::Update(update) => {
                        received_revision = update.revision;
                        pods_changed |= !update.endpoints.is_empty();
                        enforcer.apply(&update);
                    }
                    Request::Confirm(confirmation) => {
                        enforcer.delete_flows(&confirmation.fresh_addresses);
                        // The table must be as we left it, so a pending notification is taken in first.
                        if table_changes.try_recv().is_ok() {
                            enforcer.schedule_table_read();
                        }
                        // The sandbox may have an address that was the node's a moment ago.
                        if address_changes.try_recv().is_ok() {
                            links_changed = true;
                            enforcer.schedule_address_read();
                        }
                        self.waiting.push(confirmation);
                    }
                    Request::Record(namespaces) => {
                        if let Some(capture) = &mut enforcer.capture {
                            capture.set_labelled(namespaces);
                        }
                    }
                    Request::ConfirmEndpoint(_) | Request::InitialRules(_) => {}
                }
            }
        }
    }

    fn publish(&mut self, error: Option<Error>, pod_reports: Vec<PodReport>) {
        match &error {
            _ if error == self.error => {}
            Some(error) => {
                tracing::error!(%error, "policy cannot be enforced in full; will retry");
                self.status.failed(error.to_string());
            }
            None => tracing::info!("policy can be enforced again"),
        }
        let waiting_for = error.as_ref().map(|error| format!("a working datapath: {error}"));
        self.channels.publish(Status {
            revision: self.revision,
            waiting_for,
            pod_reports,
            npm_isolates: false,
        });
        self.error = error;
    }
}

/// The runtime may shut down meanwhile, and its timers then panic. Yielding ends the task first.
async fn blocking<T>(work: impl FnOnce() -> T) -> T {
    let result = block_in_place(work);
    yield_now().await;
    result
}

/// Runs a monitor, and closes the channel if it fails. It has a plain thread, since the runtime waits for
/// its own blocking threads at exit.
fn listen(
    name: &'static str,
    mut wait: impl FnMut() -> std::io::Result<()> + Send + 'static,
) -> Option<mpsc::Receiver<()>> {
    let (sender, receiver) = mpsc::channel(1);
    let report =
        move |error: &std::io::Error| tracing::error!(%error, name, "cannot listen for the kernel's changes");
    let listener = move || {
        while wait().inspect_err(report).is_ok() {
            _ = sender.try_send(());
        }
    };
    std::thread::Builder::new()
        .name(name.into())
        .spawn(listener)
        .inspect_err(report)
        .ok()?;
    Some(receiver)
}

struct NftMetrics {
    commits: Labelled<Counter>,
    messages: Labelled<Counter>,
    repairs: Counter,
    flows: Labelled<Counter>,
    denied: Family<[(&'static str, String); 3], Counter>,
    spoofed: Family<[(&'static str, String); 2], Counter>,
}

impl NftMetrics {
    fn new(metrics: &Metrics) -> Self {
        Self {
            commits: metrics.register("nft_commits", "Batches sent to nftables"),
            messages: metrics.register(
                "nft_member_writes",
                "Members of peer sets that were added or deleted with no commit",
            ),
            repairs: metrics.register(
                "nft_drift_repairs",
                "Times that the table was found missing or changed",
            ),
            denied: metrics.register(
                "denied_packets",
                "Packets that policy denied, or in an audit would have",
            ),
            spoofed: metrics.register(
                "spoofed_packets",
                "Packets that the source check dropped, or in an audit would have",
            ),
            flows: metrics.register(
                "conntrack_flows",
                "Tracked flows that were deleted, cut or released",
            ),
        }
    }

    fn add_denied(&self, packets: Vec<(DenialCounter, u64)>) {
        for (
            DenialCounter {
                namespace,
                direction,
                mode,
                is_spoofed,
            },
            count,
        ) in packets
        {
            if is_spoofed {
                let labels = [("namespace", namespace), ("mode", mode.to_string())];
                self.spoofed.get_or_create(&labels).inc_by(count);
                continue;
            }
            let labels = [
                ("namespace", namespace),
                ("direction", direction.name().into()),
                ("mode", mode.to_string()),
            ];
            self.denied.get_or_create(&labels).inc_by(count);
        }
    }

    fn add(&self, enforcer: &mut Enforcer) {
        let stats = enforcer.take_stats();
        self.repairs.inc_by(stats.repairs);
        for (result, count) in [("ok", stats.commits), ("error", stats.failed_commits)] {
            self.commits.get_or_create(&[("result", result)]).inc_by(count);
        }
        for (result, count) in [("ok", stats.messages), ("error", stats.failed_messages)] {
            self.messages.get_or_create(&[("result", result)]).inc_by(count);
        }
        for (action, count) in [
            ("deleted", stats.flows_deleted),
            ("cut", stats.flows_terminated),
            ("released", stats.flows_released),
        ] {
            self.flows.get_or_create(&[("action", action)]).inc_by(count);
        }
    }
}
