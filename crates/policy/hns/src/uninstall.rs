//! Taking our ACLs off every endpoint, once, with no agent.

use fairlead_runtime::uninstall::{Error, Outcome};
use uuid::Uuid;

use crate::endpoint::Endpoint;
use crate::hcn::{ErrorKind, Hcn, HcnError, ObjectKind};
use crate::job::{live_endpoints, read_endpoint};
use crate::merge;

/// A failed write may take others' ACLs with it, so the same request is sent again.
const ATTEMPTS: usize = 3;

#[derive(Debug, Default)]
pub struct Removal {
    pub written: usize,
    /// Endpoints that keep the fallback, since an update with no ACL has an unknown effect.
    pub with_fallback: usize,
    pub failures: Vec<(Uuid, HcnError)>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot list the endpoints: {0}")]
struct ListError(HcnError);

/// This back end's share of `fairlead uninstall`.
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

/// One failing endpoint holds up no other. Azure NPM's ACLs stay.
pub fn remove_acls(hcn: &dyn Hcn) -> Result<Removal, HcnError> {
    let mut removal = Removal::default();
    for id in live_endpoints(hcn)? {
        match remove_from(hcn, id, &mut removal) {
            Err(error) if error.kind() != ErrorKind::NotFound => removal.failures.push((id, error)),
            _ => {}
        }
    }
    Ok(removal)
}

fn remove_from(hcn: &dyn Hcn, id: Uuid, removal: &mut Removal) -> Result<(), HcnError> {
    let endpoint = Endpoint {
        spares_npm: true,
        ..*read_endpoint(hcn, id)?
    };
    let Some(remnant) = merge::remnant(&endpoint).filter(|_| !endpoint.never_a_local_pod) else {
        return Ok(());
    };
    if !merge::is_in_force(&remnant, &endpoint) {
        let request = merge::update_request(&remnant, &endpoint);
        let write = || hcn.modify(ObjectKind::Endpoint, id, &request);
        (1..ATTEMPTS).fold(write(), |result, _| result.or_else(|_| write()))?;
        removal.written += 1;
    }
    removal.with_fallback += usize::from(!remnant.is_empty());
    Ok(())
}
