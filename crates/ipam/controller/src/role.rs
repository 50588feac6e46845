//! Who serves the node: Azure CNS while it has a pod here, and otherwise we.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use fairlead_cns::deletes::AsyncDeletes;
use fairlead_model::lease::Owner;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;

use super::books::Books;
use super::metrics::Operation;
use super::view::View;
use super::{Service, api, host, spec, sweeper, takeover};
use fairlead_runtime::http_server;
use fairlead_runtime::overview::{IpamOverview, OwnerOverview};
use fairlead_runtime::status::RoleStatus;

const RETRY: Duration = Duration::from_secs(1);
const CONFLIST_RESYNC: Duration = Duration::from_secs(5);
/// Between two refreshes of the status, which no request should pay for.
const STATUS_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn run(service: Arc<Service>, view: watch::Receiver<View>, status: RoleStatus) {
    tokio::select! {
        () = sweeper::keep_swept(&service) => {}
        () = alternate(service.clone(), view, status) => {}
    }
}

async fn alternate(service: Arc<Service>, mut view: watch::Receiver<View>, status: RoleStatus) {
    let config = &service.config;
    // At once: until the API answers, the plugins leave their releases there.
    let deletes = (config.is_from_azure() && config.cns.async_delete)
        .then(|| AsyncDeletes::new(&config.cns.async_delete_path));
    deletes.iter().for_each(|deletes| _ = deletes.create());
    if let Some(obstacle) = &service.keeper.obstacle {
        status.waiting_for(obstacle);
        return std::future::pending().await;
    }
    status.waiting_for("this node's pods");
    _ = view.wait_for(|view| view.knows_pods).await;
    loop {
        let Some(listener) = take_over(&service, &view, &status).await else {
            _ = tokio::time::timeout(RETRY, view.changed()).await;
            continue;
        };
        let (mut rivals, duties) = (view.clone(), async {
            tokio::select! {
                () = api::serve(service.clone(), listener) => {}
                () = sweeper::keep_releasing(&service, deletes.as_ref()) => {}
                () = host::keep_versions(&service) => {}
                () = host::keep_interface(&service, &view) => {}
                () = spec::keep_written(&service, view.clone()) => {}
                () = keep_status(&service, view.clone(), &status) => {}
                () = keep_conflist(&service) => {}
            }
        });
        // The port is let go last, so that CNS never serves while we still write its file.
        let until_cns_returns = async {
            _ = rivals.wait_for(|view| view.cns_pod.is_some()).await;
            _ = service.keeper.change(Books::step_back).await;
        };
        tokio::select! {
            () = duties => return,
            () = until_cns_returns => {}
        }
    }
}

/// Returns the listener, if the node is now ours and has an API; otherwise the status says why not.
async fn take_over(
    service: &Service,
    view: &watch::Receiver<View>,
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

async fn adopt_owners(service: &Service) -> Result<usize, String> {
    let config = service.config.clone();
    let records = tokio::task::spawn_blocking(move || takeover::read(&config)).await;
    let records = records
        .map_err(|error| error.to_string())?
        .map_err(|error| error.to_string());
    service
        .metrics
        .outcome(Operation::TakeOver, records.as_ref().map(drop));
    let takeover::Records {
        owners,
        endpoints,
        damage,
    } = records?;
    damage
        .iter()
        .for_each(|damage| service.metrics.outcome(Operation::TakeOver, Err(damage)));
    service
        .keeper
        .change(|books| books.take_over(owners, endpoints))
        .await
}

/// It completes the words "waiting for".
fn waiting_for(books: &Books) -> Option<&'static str> {
    books
        .pool
        .waiting_for()
        .or(match books.pool.has_programmed_addresses() {
            true => None,
            false if books.pool.has_pending_programming() => {
                Some("the wireserver to confirm that the addresses are programmed")
            }
            false => Some("Azure to give the node addresses"),
        })
}

/// Once ready, a full pool or a faulty object is a matter for the metrics.
async fn keep_status(service: &Service, mut view: watch::Receiver<View>, status: &RoleStatus) {
    let (mut watched, mut was_ready) = (service.keeper.watch(), false);
    loop {
        let (books, lack) = (
            watched.borrow_and_update().clone(),
            view.borrow_and_update().waiting_for.clone(),
        );
        was_ready = books.pool.waiting_for().is_none() && (was_ready || waiting_for(&books).is_none());
        match waiting_for(&books).filter(|_| !was_ready) {
            Some(what) => status.waiting_for(lack.unwrap_or_else(|| what.into())),
            None => status.ready(),
        }
        status.show_ipam(Some(overview(&books)));
        sleep(STATUS_PAUSE).await;
        tokio::select! {
            changed = watched.changed() => if changed.is_err() { return },
            Ok(()) = view.changed() => {}
        }
    }
}

fn overview(books: &Books) -> IpamOverview {
    let stats = books.pool.stats();
    let owner = |owner: &Owner| OwnerOverview {
        pod: owner.pod.as_ref().map(ToString::to_string),
        sandbox: owner.sandbox.id().into(),
        addresses: owner.addresses.iter().copied().collect(),
    };
    let mut owners: Vec<_> = books.pool.allocations().owners().map(owner).collect();
    owners.sort_by(|a, b| a.pod.cmp(&b.pod));
    IpamOverview {
        assigned: stats.assigned,
        available: stats.available,
        pending_programming: stats.pending_programming,
        pending_release: stats.pending_release,
        withheld: stats.unowned,
        leaked: stats.leaked,
        contested: stats.conflicting,
        requested: books.wanted.as_ref().map(|spec| spec.requested),
        owners,
    }
}

/// The file lets the node become Ready, so it waits until a pod can get an address.
async fn keep_conflist(service: &Service) {
    let Some(conflist) = &service.config.cns.conflist else {
        return std::future::pending().await;
    };
    service
        .keeper
        .wait_for(|books| waiting_for(books).is_none())
        .await;
    loop {
        let (path, copy) = (conflist.path.display(), conflist.clone());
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
