//! Removes our ACLs from every endpoint in one pass, for `fairlead uninstall`.

use fairlead_runtime::uninstall::{Error, Outcome};
use uuid::Uuid;

use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, Hcn, HcnError, ObjectKind};
use crate::job::{live_endpoints, read_endpoint};
use crate::{merge, namespaces};

/// A failed write may remove other programs' ACLs, so the same request is sent again.
const ATTEMPTS: usize = 3;

#[derive(Debug, Default)]
pub struct Removal {
    pub written: usize,
    /// This counts the endpoints that keep the fallback, because an update with no ACL has an unknown effect.
    pub with_fallback: usize,
    pub failures: Vec<(Uuid, HcnError)>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot list the endpoints: {0}")]
struct ListError(HcnError);

/// Runs this back end's part of `fairlead uninstall`.
pub fn uninstall(hcn: &dyn Hcn, outcome: &mut Outcome) -> Result<(), Error> {
    let Removal {
        written,
        with_fallback,
        failures,
    } = remove_acls(hcn).map_err(|error| Error::role(ListError(error)))?;
    if written > 0 {
        outcome.removed.push(format!("our ACLs (endpoints: {written})"));
    }
    if with_fallback > 0 {
        outcome.left.push(format!(
            "the allow-all fallback, which goes with its pod (endpoints: {with_fallback})"
        ));
    }
    Error::unless_empty(
        failures
            .iter()
            .map(|(id, error)| format!("endpoint {id}: {error}")),
    )
}

/// A failure on one endpoint does not stop the others. Azure NPM's ACLs stay.
pub fn remove_acls(hcn: &dyn Hcn) -> Result<Removal, HcnError> {
    let mut removal = Removal::default();
    let attached = live_endpoints(hcn)?;
    let mut remove = |id: &Uuid| match remove_from(hcn, *id, &mut removal) {
        Err(error) if error.kind() != ErrorKind::NotFound => removal.failures.push((*id, error)),
        _ => {}
    };
    attached.iter().for_each(&mut remove);
    namespaces::unattached_endpoints(hcn, &attached)?
        .iter()
        .for_each(remove);
    Ok(removal)
}

fn remove_from(hcn: &dyn Hcn, id: Uuid, removal: &mut Removal) -> Result<(), HcnError> {
    let endpoint = Endpoint {
        keeps_npm: true,
        ..*read_endpoint(hcn, id)?
    };
    let Some(wanted) = merge::acls_when_not_enforced(&endpoint).filter(|_| !endpoint.never_a_local_pod)
    else {
        return Ok(());
    };
    if !merge::is_in_force(&wanted, &endpoint) {
        let request = merge::update_request(&wanted, &endpoint);
        let write = || hcn.modify(ObjectKind::Endpoint, id, &request);
        (1..ATTEMPTS).fold(write(), |result, _| result.or_else(|_| write()))?;
        removal.written += 1;
    }
    removal.with_fallback += usize::from(!wanted.is_empty());
    Ok(())
}
