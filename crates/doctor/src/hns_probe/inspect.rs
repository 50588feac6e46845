//! Inspects HNS without writing. Of the node's endpoints, only counts and the names of fields are reported.

use std::collections::BTreeSet;

use fairlead_hns::endpoint::{Endpoint, Identity, LIVE_STATES};
use fairlead_hns::hcn::ObjectKind;
use fairlead_hns::json;
use serde_json::{Value, json};
use uuid::Uuid;

use super::ProbeError;
use super::questions::Question;
use super::report::{Evidence, Observation};
use super::scratch::{Client, NAME, Scratch};

/// At most this many endpoints are read inside the agent's filter, and as many outside it.
const MAX_READ: usize = 250;

struct Sample {
    id: Uuid,
    reply: Value,
    endpoint: Endpoint,
}

pub(super) fn node(client: &Client, evidence: &mut Evidence) -> Result<(), ProbeError> {
    let all = client.list(ObjectKind::Endpoint, None)?;
    let live = client.live_endpoints()?;
    let listed = sample(client, &live)?;
    let unlisted = sample(client, &(&all - &live))?;
    replies(&listed, evidence);

    let remote = |seen: &[Sample]| seen.iter().filter(|seen| is_remote(&seen.reply)).count();
    let inside = remote(&listed);
    let outside = remote(&unlisted);
    let found = format!(
        "the filter lists {} of {} endpoints; remote are {inside} of {} read inside it, and {outside} of {} outside",
        live.len(),
        all.len(),
        listed.len(),
        unlisted.len()
    );
    if inside == 0 && (outside == 0 || live.len() > MAX_READ) {
        evidence.mark_incomplete(Question::Filters);
        evidence.add(Question::Filters, Observation::noted(found));
    } else {
        let assumed = "the filter leaves out remote endpoints; otherwise the agent reads each once";
        evidence.add(
            Question::Filters,
            Observation::expected(assumed, inside == 0, found),
        );
    }

    // A pod may have started since the listing, and may stop again before the next.
    let mut missed: BTreeSet<_> = unlisted
        .iter()
        .filter(|seen| is_attached_pod(seen))
        .map(|seen| seen.id)
        .collect();
    missed = &missed - &client.live_endpoints()?;
    let missed = sample(client, &missed)?
        .iter()
        .filter(|seen| is_attached_pod(seen))
        .count();
    if missed > 0 || !listed.is_empty() {
        let found = format!("attached local endpoints that the filter misses: {missed}");
        let assumed = "the filter lists every attached endpoint";
        evidence.add(
            Question::Filters,
            Observation::relied_on(assumed, missed == 0, found),
        );
    }
    Ok(())
}

/// An endpoint that cannot be read is left out.
fn sample(client: &Client, ids: &BTreeSet<Uuid>) -> Result<Vec<Sample>, ProbeError> {
    let mut seen = Vec::new();
    for &id in ids.iter().take(MAX_READ) {
        match client.read(ObjectKind::Endpoint, id) {
            Ok(Some(reply)) => seen.push(Sample {
                id,
                endpoint: Endpoint::parse(&reply),
                reply,
            }),
            Ok(None) | Err(ProbeError::Failed(..)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(seen)
}

fn is_remote(reply: &Value) -> bool {
    Endpoint::parse(&json!({"Flags": json::get(reply, "Flags")})).never_a_local_pod
}

fn is_attached_pod(seen: &Sample) -> bool {
    !seen.endpoint.never_a_local_pod
        && json::number(&seen.reply, "State").is_some_and(|state| LIVE_STATES.contains(&state))
}

fn replies(listed: &[Sample], evidence: &mut Evidence) {
    let local: Vec<_> = listed
        .iter()
        .filter(|seen| !seen.endpoint.never_a_local_pod)
        .collect();
    // The node's own endpoint may have neither an address nor a sandbox.
    if local
        .iter()
        .all(|seen| seen.endpoint.identity == Identity::default())
    {
        return evidence.mark_incomplete(Question::Replies);
    }
    let shape = shape(local.iter().map(|seen| &seen.reply));
    evidence.add(
        Question::Replies,
        Observation::noted(format!("the node's endpoints: {shape}")),
    );

    let count = |has: fn(&Endpoint) -> bool| local.iter().filter(|seen| has(&seen.endpoint)).count();
    let usable = count(|endpoint| endpoint.live && !endpoint.identity.addresses.is_empty());
    let in_sandbox = count(|endpoint| endpoint.identity.sandbox.is_some());
    let found = format!(
        "of {} listed local endpoints, {usable} are live with an address, and {in_sandbox} have a sandbox",
        local.len()
    );
    evidence.add(
        Question::Replies,
        Observation::relied_on("a reply gives the pod's address", usable > 0, found),
    );

    let with_ours = count(Endpoint::has_ours);
    let malformed = count(|endpoint| endpoint.has_malformed);
    if with_ours > 0 {
        let found = format!(
            "of {with_ours} endpoints with the agent's ACLs, {malformed} have one that it does not recognise"
        );
        let assumed = "the agent recognises its ACLs on pods; another program may have changed them";
        evidence.add(
            Question::Replies,
            Observation::expected(assumed, malformed == 0, found),
        );
    }

    let with_acls = count(|endpoint| !endpoint.acls.is_empty());
    let with_host = count(|endpoint| endpoint.acls.iter().any(|acl| !acl.is_on_switch()));
    let found = format!("of {with_acls} endpoints with ACLs, {with_host} have a Host rule");
    evidence.add(Question::HostRules, Observation::noted(found));
}

/// Describes the keys of the replies, and the values of two fields whose type is undocumented.
fn shape<'a>(replies: impl Iterator<Item = &'a Value> + Clone) -> String {
    let join = |words: BTreeSet<String>, between| Vec::from_iter(words).join(between);
    let keys = replies
        .clone()
        .filter_map(Value::as_object)
        .flat_map(|fields| fields.keys().cloned());
    let forms = |key| {
        let form = |reply| match json::get(reply, key) {
            Value::Null => "absent".to_owned(),
            value => format!("{:.60}", value.to_string()),
        };
        join(replies.clone().map(form).collect(), " or ")
    };
    format!(
        "keys {}; State is {}; Flags is {}",
        join(keys.collect(), ", "),
        forms("State"),
        forms("Flags")
    )
}

/// Tries filters on the one endpoint whose name, network and state are known.
pub(super) fn filters(client: &Client, scratch: &Scratch, evidence: &mut Evidence) -> Result<(), ProbeError> {
    let shape = shape([scratch.read()?].iter());
    evidence.add(
        Question::Replies,
        Observation::noted(format!("the scratch endpoint: {shape}")),
    );

    let is_listed = client.live_endpoints()?.contains(&scratch.id());
    let found = format!(
        "the filter {} the unattached scratch endpoint",
        if is_listed { "lists" } else { "leaves out" }
    );
    let assumed = "only attached endpoints are listed; the agent leaves alone any that no pod claims";
    evidence.add(
        Question::Filters,
        Observation::expected(assumed, !is_listed, found),
    );

    let finds = |name: &str, network: Uuid| {
        let filter = json!({"Name": name, "VirtualNetwork": network.to_string()});
        client
            .list(ObjectKind::Endpoint, Some(filter))
            .map(|ids| ids.contains(&scratch.id()))
    };
    let combined = || {
        Ok([
            finds(NAME, scratch.network())?,
            finds(NAME, Uuid::max())?,
            finds("no-such-name", scratch.network())?,
        ])
    };
    let outcome = match combined() {
        Ok([true, false, false]) => "both must match".into(),
        Ok([true, true, false]) => "only Name counts".into(),
        Ok([true, false, true]) => "only VirtualNetwork counts".into(),
        Ok([true, true, true]) => "one match is enough, or the filter is ignored".into(),
        Ok([false, ..]) => "it misses an endpoint that matches both".into(),
        Err(ProbeError::Failed(_, error)) if !error.means_going_away() => format!("refused: {error}"),
        Err(error) => return Err(error),
    };
    evidence.add(
        Question::Filters,
        Observation::noted(format!("a filter on Name and VirtualNetwork: {outcome}")),
    );
    Ok(())
}
