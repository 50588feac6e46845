//! The role's main loop. It stands by while Azure CNS has a pod on the node, and serves the node otherwise.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use fairlead_cns::deletes::AsyncDeletes;
use fairlead_model::lease::Owner;
use fairlead_runtime::http_server;
use fairlead_runtime::overview::{IpamOverview, OwnerOverview};
use fairlead_runtime::status::RoleStatus;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;

use super::error::TaskError;
use super::inputs::NodeView;
use super::metrics::Operation;
use super::state::IpamState;
use super::{Service, api, azure_state, gc, host, missed_releases, nnc_spec};

const RETRY: Duration = Duration::from_secs(1);
const CONFLIST_RESYNC: Duration = Duration::from_secs(5);
/// The status is refreshed in the background, so that no request pays for it.
const STATUS_INTERVAL: Duration = Duration::from_millis(50);

pub(super) async fn run(service: Arc<Service>, view: watch::Receiver<NodeView>, status: RoleStatus) {
    tokio::select! {
        () = gc::run(&service) => {}
        () = serve_unless_cns_does(service.clone(), view, status) => {}
    }
}

async fn serve_unless_cns_does(
    service: Arc<Service>,
    mut view: watch::Receiver<NodeView>,
    status: RoleStatus,
) {
    let config = &service.config;
    // The directory is created first, because the plugins leave their releases there until the API answers.
    let deletes = (config.is_from_azure() && config.cns.async_delete)
        .then(|| AsyncDeletes::new(&config.cns.async_delete_path));
    if let Some(deletes) = &deletes {
        _ = deletes.create();
    }
    if let Some(unusable_checkpoint) = &service.store.unusable_checkpoint {
        status.waiting_for(unusable_checkpoint);
        return std::future::pending().await;
    }
    status.waiting_for("this node's pods");
    _ = view.wait_for(|view| view.knows_pods).await;
    loop {
        let Some(listener) = take_over(&service, &view, &status).await else {
            _ = tokio::time::timeout(RETRY, view.changed()).await;
            continue;
        };
        let mut cns_watch = view.clone();
        let serving = async {
            tokio::select! {
                () = api::serve(service.clone(), listener) => {}
                () = missed_releases::replay(&service, deletes.as_ref()) => {}
                () = host::keep_versions(&service) => {}
                () = host::keep_interface(&service, &view) => {}
                () = nnc_spec::keep_written(&service, view.clone()) => {}
                () = keep_status(&service, view.clone(), &status) => {}
                () = keep_conflist(&service) => {}
            }
        };
        // The port is let go last, so that CNS never serves while we still write its file.
        let until_cns_returns = async {
            _ = cns_watch.wait_for(|view| view.cns_pod.is_some()).await;
            _ = service.store.change(IpamState::hand_back).await;
        };
        tokio::select! {
            () = serving => return,
            () = until_cns_returns => {}
        }
    }
}

/// Returns the listener, if the node is now ours and has an API; otherwise the status says why not.
async fn take_over(
    service: &Service,
    view: &watch::Receiver<NodeView>,
    status: &RoleStatus,
) -> Option<Option<TcpListener>> {
    let stand_by = |reason: String| {
        status.show_ipam(None);
        status.standing_by(reason);
        None
    };
    let cns_pod = view.borrow().cns_pod.clone();
    if let Some(pod) = cns_pod {
        return stand_by(format!(
            "Azure CNS hands out this node's addresses (the pod {pod})"
        ));
    }
    // The port comes first: whoever has it may still be changing the files.
    let listener = match service.config.listen {
        None => None,
        Some(address) => match http_server::bind(address) {
            Ok(listener) => Some(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return stand_by(format!("another program listens on {address}"));
            }
            Err(error) => {
                status.waiting_for(format!("a socket on {address}: {error}"));
                return None;
            }
        },
    };
    let adopted = adopt_owners(service).await;
    adopted
        .as_ref()
        .inspect_err(|error| status.waiting_for(format!("the addresses' owners: {error}")))
        .ok()?;
    tracing::info!(adopted = adopted.ok(), "handing out this node's addresses");
    Some(listener)
}

async fn adopt_owners(service: &Service) -> Result<usize, TaskError> {
    let config = service.config.clone();
    let records = tokio::task::spawn_blocking(move || azure_state::read(&config)).await?;
    service
        .metrics
        .outcome(Operation::TakeOver, records.as_ref().map(drop));
    let azure_state::AzureState {
        owners,
        endpoints,
        damage,
    } = records?;
    for damage in &damage {
        service.metrics.outcome(Operation::TakeOver, Err(damage));
    }
    Ok(service
        .store
        .change(|state| state.take_over(owners, endpoints))
        .await?)
}

/// The answer completes the words "waiting for".
fn waiting_for(state: &IpamState) -> Option<&'static str> {
    state
        .pool
        .waiting_for()
        .or(match state.pool.has_programmed_addresses() {
            true => None,
            false if state.pool.has_pending_programming() => {
                Some("the wireserver to confirm that the addresses are programmed")
            }
            false => Some("Azure to give the node addresses"),
        })
}

/// Once ready, a full pool or a faulty object is a matter for the metrics.
async fn keep_status(service: &Service, mut view: watch::Receiver<NodeView>, status: &RoleStatus) {
    let mut watched = service.store.watch();
    let mut was_ready = false;
    loop {
        let state = watched.borrow_and_update().clone();
        let missing_input = view.borrow_and_update().waiting_for.clone();
        was_ready = state.pool.waiting_for().is_none() && (was_ready || waiting_for(&state).is_none());
        match waiting_for(&state).filter(|_| !was_ready) {
            Some(what) => status.waiting_for(missing_input.unwrap_or_else(|| what.into())),
            None => status.ready(),
        }
        status.show_ipam(Some(overview(&state)));
        sleep(STATUS_INTERVAL).await;
        tokio::select! {
            changed = watched.changed() => if changed.is_err() { return },
            Ok(()) = view.changed() => {}
        }
    }
}

fn overview(state: &IpamState) -> IpamOverview {
    let stats = state.pool.stats();
    let owner = |owner: &Owner| OwnerOverview {
        pod: owner.pod.as_ref().map(ToString::to_string),
        sandbox: owner.sandbox.id().into(),
        addresses: owner.addresses.iter().copied().collect(),
    };
    let mut owners: Vec<_> = state.pool.allocations().owners().map(owner).collect();
    owners.sort_by(|a, b| a.pod.cmp(&b.pod));
    IpamOverview {
        assigned: stats.assigned,
        available: stats.available,
        pending_programming: stats.pending_programming,
        pending_release: stats.pending_release,
        withheld: stats.unowned,
        leaked: stats.leaked,
        contested: stats.conflicting,
        requested: state.wanted.as_ref().map(|spec| spec.requested),
        owners,
    }
}

/// The file lets the node become Ready, so it waits until a pod can get an address.
async fn keep_conflist(service: &Service) {
    let Some(conflist) = &service.config.cns.conflist else {
        return std::future::pending().await;
    };
    service.store.wait_for(|state| waiting_for(state).is_none()).await;
    loop {
        let path = conflist.path.display();
        let copy = conflist.clone();
        let Ok(written) = tokio::task::spawn_blocking(move || copy.write()).await else {
            return;
        };
        if matches!(written, Ok(true)) {
            tracing::info!(%path, "wrote the conflist");
        }
        let outcome = written
            .map(drop)
            .map_err(|error| format!("cannot write {path}: {error}"));
        service.metrics.outcome(Operation::Conflist, outcome);
        fairlead_runtime::ticker::wait(CONFLIST_RESYNC).await;
    }
}
