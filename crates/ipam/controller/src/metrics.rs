//! The role's metrics, ours and CNS's, and the reporting of its faults.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use fairlead_ipam_pool::{AllocationError, Limits, Stats};
use fairlead_model::lease::Owner;
use fairlead_model::pool_config::{Container, Kind};
use fairlead_runtime::RoleContext;
use fairlead_runtime::metrics::{Labelled, Metrics};
use fairlead_runtime::status::RoleStatus;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::error::RequestError;
use super::state::IpamState;
use super::store::Store;

type Histograms = Family<[(&'static str, &'static str); 3], Histogram, fn() -> Histogram>;

const CUSTOMER_METRIC: (&str, &str) = ("customer_metric", "customer metric");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReleaseReason {
    Release,
    Missed,
    #[cfg_attr(
        not(target_os = "linux"),
        allow(dead_code, reason = "our plugin is for Linux")
    )]
    Gc,
    Gone,
    Abandoned,
    Reboot,
}

const RELEASE_REASONS: [&str; 6] = ["release", "missed-release", "gc", "gone", "abandoned", "reboot"];

#[derive(Clone, Copy)]
pub(super) enum Operation {
    PoolConfig,
    TakeOver,
    Scan,
    Reclaim,
    AsyncDelete,
    Wireserver,
    HostInterface,
    Spec,
    Conflist,
}

const OPERATIONS: [&str; 9] = [
    "supply",
    "take-over",
    "survey",
    "reclaim",
    "async-delete",
    "wireserver",
    "host-interface",
    "spec",
    "conflist",
];

#[derive(Clone)]
pub(super) struct IpamMetrics {
    requests: Labelled<Counter>,
    duration: Histogram,
    ended: Labelled<Counter>,
    errors: Labelled<Counter>,
    http: Histograms,
    status: RoleStatus,
    /// The last error of each operation is kept, so that a lasting fault is logged once.
    faults: Arc<Mutex<BTreeMap<&'static str, String>>>,
}

impl IpamMetrics {
    pub fn new(context: &RoleContext) -> Self {
        let metrics = &context.metrics;
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 15));
        let this = Self {
            requests: metrics.register("ipam_requests", "Requests for addresses"),
            duration: seconds(),
            ended: metrics.register("ipam_released_addresses", "Addresses that were taken back"),
            errors: metrics.register("ipam_errors", "Failures of the work beside requests"),
            http: Family::new_with_constructor(seconds),
            status: context.status.clone(),
            faults: Arc::default(),
        };
        metrics.add(
            "ipam_request_duration_seconds",
            "How long requests for addresses took",
            this.duration.clone(),
        );
        metrics.unprefixed(|registry| {
            registry.register(
                "http_request_latency_seconds",
                "How long CNS's routes took",
                this.http.clone(),
            );
        });
        // A counter must be seen at zero for its first increase to show.
        let results = ["ok"]
            .into_iter()
            .chain(AllocationError::REASONS)
            .chain(RequestError::REASONS);
        for result in results {
            _ = this.requests.get_or_create(&[("result", result)]);
        }
        for reason in RELEASE_REASONS {
            _ = this.ended.get_or_create(&[("reason", reason)]);
        }
        for operation in OPERATIONS {
            _ = this.errors.get_or_create(&[("operation", operation)]);
        }
        this
    }

    pub fn observe_request(&self, error: Option<&RequestError>, elapsed: Duration) {
        self.requests
            .get_or_create(&[("result", error.map_or("ok", RequestError::reason))])
            .inc();
        self.duration.observe(elapsed.as_secs_f64());
        if let Some(error) = error {
            self.status.failed(error.to_string());
        }
    }

    pub fn observe_route(
        &self,
        route: &'static str,
        verb: &'static str,
        code: &'static str,
        elapsed: Duration,
    ) {
        self.http
            .get_or_create(&[("url", route), ("verb", verb), ("cns_return_code", code)])
            .observe(elapsed.as_secs_f64());
    }

    pub fn released(&self, reason: ReleaseReason, owners: &[Owner]) {
        let reason = RELEASE_REASONS[reason as usize];
        for Owner {
            sandbox,
            pod,
            addresses,
        } in owners
        {
            self.ended
                .get_or_create(&[("reason", reason)])
                .inc_by(addresses.len() as u64);
            let pod = pod.as_ref().map(ToString::to_string);
            tracing::info!(pod, sandbox = sandbox.id(), ?addresses, reason, "released");
        }
    }

    pub fn outcome(&self, operation: Operation, outcome: Result<(), impl Display>) {
        let operation = OPERATIONS[operation as usize];
        let mut faults = self.faults.lock().unwrap_or_else(PoisonError::into_inner);
        let Err(error) = outcome.map_err(|error| error.to_string()) else {
            if faults.remove(operation).is_some() {
                tracing::info!(operation, "it works again");
            }
            return;
        };
        self.errors.get_or_create(&[("operation", operation)]).inc();
        if faults.insert(operation, error.clone()).as_ref() != Some(&error) {
            tracing::error!(operation, "{error}");
            self.status.failed(error);
        }
    }
}

/// The gauges are read from the pool at each scrape, so they cannot go stale.
pub(super) fn publish_pool(metrics: &Metrics, store: Store, with_cns_names: bool) {
    metrics.unprefixed(|registry| {
        registry.register_collector(Box::new(PoolGauges {
            store,
            with_cns_names,
        }))
    });
}

struct PoolGauges {
    store: Store,
    with_cns_names: bool,
}

impl fmt::Debug for PoolGauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PoolGauges")
    }
}

impl Collector for PoolGauges {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let state = self.store.state();
        if !state.is_serving {
            return Ok(());
        }
        let stats = state.pool.stats();
        let states = [
            ("assigned", stats.assigned),
            ("available", stats.available),
            ("pending-programming", stats.pending_programming),
            ("pending-release", stats.pending_release),
        ];
        let discrepancies = [
            ("withheld", stats.unowned),
            ("leaked", stats.leaked),
            ("contested", stats.conflicting),
            ("outside", stats.outside),
        ];
        for (name, help, label, values) in [
            ("fairlead_ipam_addresses", "The pool's addresses", "state", states),
            (
                "fairlead_ipam_doubtful_addresses",
                "Addresses on which the records disagree",
                "kind",
                discrepancies,
            ),
        ] {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (value, count) in values {
                family
                    .encode_family(&[(label, value)])?
                    .encode_gauge(&signed(count))?;
            }
        }
        if self.with_cns_names {
            encode_as_cns(&mut out, &state, stats)
        } else {
            Ok(())
        }
    }
}

fn encode_as_cns(out: &mut DescriptorEncoder<'_>, state: &IpamState, stats: Stats) -> fmt::Result {
    let Some(pool_config) = state.pool.pool_config() else {
        return Ok(());
    };
    let Some(first) = pool_config.containers.first() else {
        return Ok(());
    };
    let limits = pool_config
        .scaling
        .as_ref()
        .map(|scaling| Limits::of(scaling, state.is_exhausted));
    let requested = state
        .wanted
        .as_ref()
        .or(pool_config.scaling.as_ref().map(|scaling| &scaling.spec));
    let [assigned, available, nc_versions, releasing, secondary] = [
        stats.assigned,
        stats.available,
        stats.pending_programming,
        stats.pending_release,
        stats.total(),
    ]
    .map(signed);
    let requested = requested.map_or(secondary, |spec| spec.requested);
    let is_dynamic = |container: &&Arc<Container>| container.kind == Kind::Dynamic;
    let primary = signed(pool_config.containers.iter().filter(is_dynamic).count() as u64);

    // The encoder escapes nothing.
    let plain = |text: &str| text.replace(['"', '\\', '\n'], "_");
    let name = plain(&first.subnet_name);
    let cidr = first.primary.address.trunc().to_string();
    let id = plain(&first.subnet_arm_id);
    let subnet = [("subnet", &*name), ("subnet_cidr", &cidr), ("podnet_arm_id", &id)];
    let labels = [&subnet[..], &[CUSTOMER_METRIC]].concat();
    let mut gauge = |name: String, labels: &[(&str, &str)], value: i64| {
        let mut family = out.encode_descriptor(&name, "As Azure CNS names it", None, MetricType::Gauge)?;
        family.encode_family(&labels)?.encode_gauge(&value)
    };
    for (name, value) in [
        ("pod_allocated_ips", assigned),
        ("available_ips", available),
        ("batch_size", limits.map_or(0, |limits| signed(limits.batch))),
        ("current_available_ips", available + nc_versions),
        ("expect_available_ips", requested - assigned),
        ("max_ips", limits.map_or(secondary, |limits| signed(limits.max))),
        ("pending_programming_ips", nc_versions),
        ("pending_release_ips", releasing),
        ("primary_ips", primary),
        ("requested_ips", requested),
        ("secondary_ips", secondary),
        ("total_ips", secondary + primary),
        ("subnet_exhaustion_state", state.is_exhausted.into()),
    ] {
        gauge(format!("cx_ipam_{name}"), &labels, value)?;
    }
    for (name, value) in [
        ("allocated", secondary),
        ("assigned", assigned),
        ("available", available),
        ("pending_programming", nc_versions),
        ("pending_release", releasing),
    ] {
        gauge(format!("cx_{name}_ips_v2"), &[CUSTOMER_METRIC], value)?;
    }
    let name = "cx_ipam_subnet_exhaustion_state_count";
    let mut family = out.encode_descriptor(name, "Changes to this state", None, MetricType::Counter)?;
    for (state, count) in ["false", "true"].into_iter().zip(state.exhaustion_changes) {
        let labels = [&subnet[..], &[("subnet_exhaustion_state", state)]].concat();
        family
            .encode_family(&labels)?
            .encode_counter::<prometheus_client::encoding::NoLabelSet, _, u64>(&count, None)?;
    }
    Ok(())
}

fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
