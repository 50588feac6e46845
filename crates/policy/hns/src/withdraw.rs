//! Taking our ACLs off every endpoint, once, with no agent.

use uuid::Uuid;

use crate::endpoint::Endpoint;
use crate::hcn::{Hcn, HcnError, ObjectKind, Remedy};
use crate::job::{live_endpoints, read_endpoint};
use crate::merge;

/// A failed write may take others' ACLs with it, so the same request is sent again.
const ATTEMPTS: usize = 3;

#[derive(Debug, Default)]
pub struct Withdrawal {
    pub written: usize,
    /// Endpoints that keep the fallback, since an update with no ACL has an unknown effect.
    pub with_fallback: usize,
    pub failures: Vec<(Uuid, HcnError)>,
}

/// One failing endpoint holds up no other. Azure NPM's ACLs stay.
pub fn withdraw(hcn: &dyn Hcn) -> Result<Withdrawal, HcnError> {
    let mut withdrawal = Withdrawal::default();
    for id in live_endpoints(hcn)? {
        match withdraw_from(hcn, id, &mut withdrawal) {
            Err(error) if error.remedy() != Remedy::Forget => withdrawal.failures.push((id, error)),
            _ => {}
        }
    }
    Ok(withdrawal)
}

fn withdraw_from(hcn: &dyn Hcn, id: Uuid, withdrawal: &mut Withdrawal) -> Result<(), HcnError> {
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
        withdrawal.written += 1;
    }
    withdrawal.with_fallback += usize::from(!remnant.is_empty());
    Ok(())
}
