//! What an `Update` does to what the endpoint already holds.

use fairlead_hns::acl::{Acl, Purpose};
use fairlead_hns::endpoint::{Endpoint, RawAcl};
use fairlead_hns::hcn::ErrorKind;
use fairlead_hns::merge;
use fairlead_model::policy::Direction;
use serde_json::Value;

use super::{Experiments, allow, allow_all, quote, update};
use crate::hns_probe::ProbeError;
use crate::hns_probe::questions::Question;
use crate::hns_probe::report::Observation;

const RESENDING: &str = "what is resent as it was read stays as it was";

/// Writes what works on every AKS node. If that fails here, the scratch endpoint is unlike a pod's, and
/// no later failure could be held against the agent.
pub(super) fn control(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let mut outcome = experiments.send(&experiments.request(&allow_all()))?;
    if let Err(error) = outcome.result.clone()
        && error.kind() == ErrorKind::InvalidPayload
        && !experiments.other_policies.is_empty()
    {
        experiments.other_policies.clear();
        outcome = experiments.send(&experiments.request(&allow_all()))?;
        if outcome.result.is_ok() {
            let found = format!("an Update is refused if it resends OutBoundNAT: {error}");
            experiments.record(
                Question::OtherPolicies,
                Observation::relied_on(RESENDING, false, found),
            );
        }
    }
    let fault = match (outcome.result, outcome.after.acls.len()) {
        (Ok(()), 2) => None,
        (Ok(()), count) => Some(format!("accepted, but {count} are read back")),
        (Err(error), _) => Some(format!("refused: {error}")),
    };
    let found = format!(
        "two ACLs on an endpoint that was never attached: {}",
        fault.as_deref().unwrap_or("accepted and read back")
    );
    experiments.record(Question::Unattached, Observation::noted(found));
    fault.map_or(Ok(()), |fault| {
        Err(ProbeError::ControlFailed {
            outcome: fault.to_string(),
        })
    })
}

pub(super) fn replacement(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let outcome = experiments.write(&[allow(&[])])?;
    let held = priorities(&outcome.after);
    let holds = outcome.result.is_ok() && held == [1000];
    let found = match outcome.result {
        Ok(()) => format!("an Update with one ACL at 1000, over two at 65500, leaves {held:?}"),
        Err(error) => format!("a second Update is refused: {error}"),
    };
    experiments.record(
        Question::Atomicity,
        Observation::relied_on("an Update replaces every ACL", holds, found),
    );
    holds.then_some(()).ok_or(ProbeError::UpdateDoesNotReplace)
}

/// Uses the same request that the agent would send.
pub(super) fn resending(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let before = experiments.reset()?;
    let block = [Acl::for_all_traffic(Direction::Ingress, Purpose::Block)].into();
    let outcome = experiments.send_or_stop(&merge::update_request(&block, &before))?;
    let theirs = |endpoint: &Endpoint| {
        let mut policies: Vec<Value> = endpoint.foreign.iter().map(|acl| acl.0.clone()).collect();
        policies.extend(endpoint.other_policies.iter().cloned());
        policies.sort_by_key(Value::to_string);
        policies
    };
    let sent = theirs(&before);
    let held = theirs(&outcome.after);
    let (holds, fate) = match outcome.result {
        Err(error) => (false, format!("refused: {error}")),
        Ok(()) if sent == held => (true, "unchanged".into()),
        Ok(()) if sent.len() != held.len() => {
            (false, format!("{} policies become {}", sent.len(), held.len()))
        }
        Ok(()) => (
            false,
            format!(
                "changed to {}",
                quote(held.iter().filter(|policy| !sent.contains(policy)))
            ),
        ),
    };
    let what = if before.other_policies.is_empty() {
        "others' ACLs (the endpoint has no OutBoundNAT)"
    } else {
        "others' ACLs and OutBoundNAT"
    };
    let found = format!("{what}, resent beside a Block: {fate}");
    experiments.record(
        Question::OtherPolicies,
        Observation::relied_on(RESENDING, holds, found),
    );
    Ok(())
}

/// `Any` is an address that HNS is known to refuse. The valid ACL ahead of it shows a partial write.
pub(super) fn rejection(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let before = priorities(&experiments.reset()?);
    let invalid = allow(&[("RemoteAddresses", "Any".into()), ("Priority", 1001.into())]);
    let outcome = experiments.write(&[allow(&[]), invalid])?;
    let Err(error) = outcome.result else {
        let found = "an ACL with the address Any is accepted, so no rejection was seen";
        experiments.record(Question::Atomicity, Observation::noted(found));
        return Ok(());
    };
    let after = priorities(&outcome.after);
    let found = format!("a rejected Update over ACLs at {before:?} leaves {after:?}");
    let assumed = "a rejected Update changes nothing; otherwise the pod is open until the agent's next write";
    experiments.record(
        Question::Atomicity,
        Observation::expected(assumed, before == after, found),
    );
    let assumed = "the code says that the payload is invalid; otherwise the agent tries it three times";
    let found = format!("the rejection: {error}");
    experiments.record(
        Question::Atomicity,
        Observation::expected(assumed, error.kind() == ErrorKind::InvalidPayload, found),
    );
    Ok(())
}

/// Tries requests that the agent never sends. They come last, since they may take the other policies away.
pub(super) fn omissions(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let before = experiments.reset()?;
    let outcome = experiments.write(&[])?;
    let fate = match outcome.result {
        Err(error) => format!("is refused: {error}"),
        Ok(()) => format!(
            "leaves {} of {} ACLs",
            outcome.after.acls.len(),
            before.acls.len()
        ),
    };
    experiments.record(
        Question::OtherPolicies,
        Observation::noted(format!("an Update with no ACL {fate}")),
    );

    if !outcome.after.other_policies.is_empty() {
        let outcome = experiments.send_or_stop(&update(&allow_all()))?;
        let fate = match outcome.result {
            Err(error) => format!("is refused: {error}"),
            Ok(()) if outcome.after.other_policies.is_empty() => "removes it".into(),
            Ok(()) => "keeps it".into(),
        };
        experiments.record(
            Question::OtherPolicies,
            Observation::noted(format!("an Update that leaves out OutBoundNAT {fate}")),
        );
    }
    Ok(())
}

fn priorities(endpoint: &Endpoint) -> Vec<u64> {
    let mut priorities: Vec<_> = endpoint
        .acls
        .iter()
        .map(RawAcl::priority)
        .map(Option::unwrap_or_default)
        .collect();
    priorities.sort_unstable();
    priorities
}
