//! Taking back the addresses whose release never came, or came while the agent was away.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fairlead_cns::deletes::{AsyncDeletes, PendingDelete};
use fairlead_ipam_pool::{Allocation, IpsInUse, Liveness, LivenessCheck};
use fairlead_model::lease::Sandbox;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Service;
use super::books::{Books, Note};
use super::metrics::{Ending, Operation};
use super::orphans::Orphans;

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
/// However short the grace, an absence is seen several times before it counts.
const SURVEYS_IN_GRACE: u32 = 4;
const QUICK_SURVEY: Duration = Duration::from_secs(1);
const LISTING_INTERVAL: Duration = Duration::from_secs(1);
/// No survey is made meanwhile.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn keep_swept(service: &Service) {
    let grace = service.config.grace;
    loop {
        // While CNS serves, we hear of no release, and only a survey can end a binding.
        let is_wanted =
            |books: &Books| books.is_serving || books.notes.values().any(|note| note.pod.is_some());
        let was_serving = service.keeper.wait_for(is_wanted).await.is_serving;
        survey(service).await;
        if service.keeper.books().pool.has_abandoned(grace, Instant::now()) {
            service
                .metrics
                .outcome(Operation::Reclaim, reclaim(service).await);
        }
        tokio::select! {
            () = sleep(SURVEY_INTERVAL.min(grace / SURVEYS_IN_GRACE)) => {}
            _ = service.keeper.wait_for(|books| books.is_serving), if !was_serving => {}
        }
    }
}

/// For a request that would otherwise be refused. A survey that is already slow is not waited for.
pub(super) async fn survey_if_quick(service: &Service) {
    let since = service.surveying_since.borrow().unwrap_or_else(Instant::now);
    if let Some(patience) = QUICK_SURVEY.checked_sub(since.elapsed()) {
        _ = timeout(patience, survey(service)).await;
    }
}

async fn survey(service: &Service) {
    let _one_at_a_time = service.surveying.lock().await;
    // One that was given up on counts until another ends.
    service
        .surveying_since
        .send_modify(|since| _ = since.get_or_insert_with(Instant::now));
    let mut looking = spawn_blocking(addresses_in_use);
    let ips_in_use = match timeout(service.config.grace / 2, &mut looking).await {
        Ok(ips_in_use) => ips_in_use,
        Err(_) => {
            service.metrics.outcome(
                Operation::Survey,
                Err("the node is slow to say which addresses are in use"),
            );
            service.keeper.tell(|books| books.pool.forget_absences());
            // A call cannot be cancelled, so starting over would only pile up threads.
            looking.await
        }
    };
    service.surveying_since.send_replace(None);
    let ips_in_use = ips_in_use.unwrap_or_else(|error| Err(error.to_string()));
    service
        .metrics
        .outcome(Operation::Survey, ips_in_use.as_ref().map(drop));
    let Ok(ips_in_use) = ips_in_use else {
        return service.keeper.tell(|books| books.pool.forget_absences());
    };
    let ended = service.keeper.change(|books| {
        let ended = books
            .pool
            .observe(ips_in_use, &Node(&books.notes), Instant::now());
        books.close(ended)
    });
    service
        .metrics
        .ended(Ending::Gone, &ended.await.unwrap_or_default());
}

async fn reclaim(service: &Service) -> Result<(), String> {
    // An owner that comes while the list is on its way is too young to be judged by it.
    let (grace, now) = (service.config.grace, Instant::now());
    let pods = match &service.cluster {
        Some(cluster) => {
            let listed = tokio::time::timeout(LIST_TIMEOUT, async {
                cluster.wait().await.local_pods(&service.node).await
            })
            .await;
            listed
                .map_err(|_| "the API server did not list the pods in time")?
                .map_err(|error| error.to_string())?
                .into()
        }
        None => service.keeper.books().pods.clone(),
    };
    let ended = service.keeper.change(move |books| {
        let ended = books.pool.reclaim_abandoned(&pods, grace, now);
        books.close(ended)
    });
    service.metrics.ended(Ending::Abandoned, &ended.await?);
    Ok(())
}

/// Each note that a plugin left goes only once its release is on disk.
pub(super) async fn keep_releasing(service: &Service, deletes: Option<&AsyncDeletes>) {
    let mut orphans = Orphans::default();
    loop {
        if let Some(deletes) = deletes {
            let outcome = release_deletes(service, deletes, &mut orphans).await;
            // A deletion under way has neither worked nor failed.
            if outcome.is_err() || orphans.is_idle() {
                service.metrics.outcome(Operation::AsyncDelete, outcome);
            }
        }
        #[cfg(target_os = "linux")]
        {
            let missed = fairlead_cni::missed::MissedDels::of_leases(&service.config.cni_socket);
            for attachment in missed.list() {
                if service
                    .release(super::plugin::sandbox_of(&attachment), Ending::Missed)
                    .await
                    .is_ok()
                {
                    missed.forget(&attachment);
                }
            }
        }
        fairlead_runtime::ticker::wait(LISTING_INTERVAL).await;
    }
}

/// A note that fails holds up no other. The error is the first one's.
async fn release_deletes(
    service: &Service,
    deletes: &AsyncDeletes,
    orphans: &mut Orphans,
) -> Result<(), String> {
    let failed = |error| fairlead_runtime::failed("use", &service.config.cns.async_delete_path, error);
    let notes = deletes.list().map_err(failed)?;
    orphans.keep_only(&notes);
    let mut outcome = Ok(());
    for note in &notes {
        outcome = outcome.and(match release_noted(service, note, orphans).await {
            Ok(true) => deletes.forget(note).map_err(failed),
            other => other.map(drop),
        });
    }
    outcome
}

/// Returns whether it is done. The endpoint goes first, since the release drops the record that names it.
async fn release_noted(
    service: &Service,
    note: &PendingDelete,
    orphans: &mut Orphans,
) -> Result<bool, String> {
    let container = &note.sandbox.container;
    let record = service
        .keeper
        .books()
        .endpoints
        .as_ref()
        .and_then(|records| records.get(container));
    if !orphans.clear(container, record).await? {
        return Ok(false);
    }
    service.release(note.sandbox.clone(), Ending::Missed).await?;
    Ok(true)
}

#[cfg(target_os = "linux")]
pub(super) fn addresses_in_use() -> Result<IpsInUse, String> {
    fairlead_sandbox::survey::addresses_in_use().map_err(|error| error.to_string())
}

/// HNS can lose an endpoint for a while and bring it back, so none is remembered as a link is.
#[cfg(not(target_os = "linux"))]
pub(super) fn addresses_in_use() -> Result<IpsInUse, String> {
    let hcn = fairlead_hns::system().ok_or("this system has no HNS")?;
    let addresses = fairlead_hns::addresses_in_use(&*hcn)
        .map_err(|error| format!("cannot list the endpoints: {error}"))?;
    Ok(addresses
        .into_iter()
        .map(|address| (address, Default::default()))
        .collect())
}

#[cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "only Linux has namespace files")
)]
struct Node<'a>(&'a BTreeMap<Sandbox, Note>);

impl LivenessCheck for Node<'_> {
    #[cfg(target_os = "linux")]
    fn liveness(&self, allocation: &Allocation) -> Liveness {
        let netns = self
            .0
            .get(&allocation.owner.sandbox)
            .and_then(|note| note.plugin.as_ref()?.netns.clone());
        let may_be_there =
            !allocation.links.is_empty() || netns.as_ref().is_some_and(|file| file.path.exists());
        match fairlead_cni::server::is_gone(allocation.links.clone(), netns) {
            true => Liveness::Gone,
            false if may_be_there => Liveness::Alive,
            false => Liveness::Unknown,
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn liveness(&self, _: &Allocation) -> Liveness {
        Liveness::Unknown
    }
}
