//! What an `Update` does to what the endpoint already holds.

use fairlead_model::policy::Direction;
use serde_json::Value;

use super::{Bench, allow, allow_all, quote, update};
use crate::hns_probe::Stop;
use crate::hns_probe::questions::Question;
use crate::hns_probe::report::Observation;
use fairlead_hns::acl::{Acl, Purpose};
use fairlead_hns::endpoint::{Endpoint, RawAcl};
use fairlead_hns::hcn::ErrorKind;
use fairlead_hns::merge;

const RESENDING: &str = "what is resent as it was read stays as it was";

/// Writes what works on every AKS node. If that fails here, the scratch endpoint is unlike a pod's, and
/// no later failure could be held against the agent.
pub(super) fn control(bench: &mut Bench) -> Result<(), Stop> {
    let mut outcome = bench.send(&bench.request(&allow_all()))?;
    if let Err(error) = outcome.result.clone()
        && error.kind() == ErrorKind::InvalidPayload
        && !bench.other_policies.is_empty()
    {
        bench.other_policies.clear();
        outcome = bench.send(&bench.request(&allow_all()))?;
        if outcome.result.is_ok() {
            let found = format!("an Update is refused if it resends OutBoundNAT: {error}");
            bench.record(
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
    bench.record(Question::Unattached, Observation::noted(found));
    fault.map_or(Ok(()), |fault| {
        Err(Stop::Unfit(format!(
            "the scratch endpoint is of no use, since its first ACLs were {fault}"
        )))
    })
}

pub(super) fn replacement(bench: &mut Bench) -> Result<(), Stop> {
    let outcome = bench.write(&[allow(&[])])?;
    let held = priorities(&outcome.after);
    let holds = outcome.result.is_ok() && held == [1000];
    let found = match outcome.result {
        Ok(()) => format!("an Update with one ACL at 1000, over two at 65500, leaves {held:?}"),
        Err(error) => format!("a second Update is refused: {error}"),
    };
    bench.record(
        Question::Atomicity,
        Observation::relied_on("an Update replaces every ACL", holds, found),
    );
    holds
        .then_some(())
        .ok_or_else(|| Stop::Unfit("each experiment needs an Update to replace the last one's ACLs".into()))
}

/// With the very request that the agent would send.
pub(super) fn resending(bench: &mut Bench) -> Result<(), Stop> {
    let before = bench.reset()?;
    let block = [Acl::for_all_traffic(Direction::Ingress, Purpose::Block)].into();
    let outcome = bench.judge(&merge::update_request(&block, &before))?;
    let theirs = |endpoint: &Endpoint| {
        let mut policies: Vec<Value> = endpoint.foreign.iter().map(|acl| acl.0.clone()).collect();
        policies.extend(endpoint.other_policies.iter().cloned());
        policies.sort_by_key(Value::to_string);
        policies
    };
    let (sent, held) = (theirs(&before), theirs(&outcome.after));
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
    bench.record(
        Question::OtherPolicies,
        Observation::relied_on(RESENDING, holds, found),
    );
    Ok(())
}

/// `Any` is an address that HNS is known to refuse. The valid ACL ahead of it shows a partial write.
pub(super) fn rejection(bench: &mut Bench) -> Result<(), Stop> {
    let before = priorities(&bench.reset()?);
    let invalid = allow(&[("RemoteAddresses", "Any".into()), ("Priority", 1001.into())]);
    let outcome = bench.write(&[allow(&[]), invalid])?;
    let Err(error) = outcome.result else {
        let found = "an ACL with the address Any is accepted, so no rejection was seen";
        bench.record(Question::Atomicity, Observation::noted(found));
        return Ok(());
    };
    let after = priorities(&outcome.after);
    let found = format!("a rejected Update over ACLs at {before:?} leaves {after:?}");
    let assumed = "a rejected Update changes nothing; otherwise the pod is open until the agent's next write";
    bench.record(
        Question::Atomicity,
        Observation::expected(assumed, before == after, found),
    );
    let assumed = "the code says that the payload is invalid; otherwise the agent tries it three times";
    let found = format!("the rejection: {error}");
    bench.record(
        Question::Atomicity,
        Observation::expected(assumed, error.kind() == ErrorKind::InvalidPayload, found),
    );
    Ok(())
}

/// Requests that the agent never sends. They come last, since they may take the other policies away.
pub(super) fn omissions(bench: &mut Bench) -> Result<(), Stop> {
    let before = bench.reset()?;
    let outcome = bench.write(&[])?;
    let fate = match outcome.result {
        Err(error) => format!("is refused: {error}"),
        Ok(()) => format!(
            "leaves {} of {} ACLs",
            outcome.after.acls.len(),
            before.acls.len()
        ),
    };
    bench.record(
        Question::OtherPolicies,
        Observation::noted(format!("an Update with no ACL {fate}")),
    );

    if !outcome.after.other_policies.is_empty() {
        let outcome = bench.judge(&update(&allow_all()))?;
        let fate = match outcome.result {
            Err(error) => format!("is refused: {error}"),
            Ok(()) if outcome.after.other_policies.is_empty() => "removes it".into(),
            Ok(()) => "keeps it".into(),
        };
        bench.record(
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
