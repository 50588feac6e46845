//! What must be true of the agent's calls in every test, whatever the test is about.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_testkit::hns::{Endpoint, Entry, Finished, Hns, Mark, Object, Policy, Verb};
use fairlead_testkit::{TIMEOUT, wait_until};
use serde_json::Value;

const OUR_PREFIX: &str = "azure-acl.fairlead-";
/// The priority of the allow-all that is handed out with an address.
const INITIAL_FALLBACK_PRIORITY: u64 = 65498;

pub fn ours(policies: &[Policy]) -> Vec<Policy> {
    policies
        .iter()
        .filter(|policy| policy.text("Id").starts_with(OUR_PREFIX))
        .cloned()
        .collect()
}

/// The policies that are neither the agent's nor Azure NPM's, in a fixed order.
pub fn foreign(policies: &[Policy]) -> Vec<Policy> {
    let is_claimed = |policy: &Policy| match policy.text("Id") {
        "" => priority(policy)
            .is_some_and(|priority| matches!(priority, 2900..=2999 | INITIAL_FALLBACK_PRIORITY)),
        id => id.starts_with("azure-acl"),
    };
    let mut foreign: Vec<_> = policies
        .iter()
        .filter(|policy| !is_claimed(policy))
        .cloned()
        .collect();
    foreign.sort_by_key(|policy| serde_json::to_string(policy).unwrap());
    foreign
}

pub fn priority(policy: &Policy) -> Option<u64> {
    policy.settings.get("Priority")?.as_u64()
}

/// With nothing held up, a running agent is soon between calls, and then holds no handle.
pub fn check_handles_are_closed(hns: &Hns) {
    hns.set_faults([]);
    let mark = hns.mark();
    wait_until("the agent to have closed every handle", TIMEOUT, || {
        let is_close = |finished: &Finished| finished.call.verb == Verb::Close;
        let calls = hns.calls_since(mark, |finished| {
            is_close(finished) || finished.call.verb == Verb::Enumerate
        });
        calls.iter().any(|finished| finished.open_handles == 0)
    });
}

pub fn check_history(hns: &Hns) {
    let misuse = hns.calls_since(Mark::START, |call| {
        call.failure.as_ref().is_some_and(|failure| failure.misuse)
    });
    assert!(misuse.is_empty(), "the agent misused HNS: {:?}", misuse[0]);

    for Finished { call, .. } in writes(hns) {
        let request: Value = serde_json::from_str(&call.input).unwrap();
        match call.object {
            Object::Network => assert_eq!(request["RequestType"], "Remove", "sets are only ever removed"),
            Object::Namespace | Object::LoadBalancer => panic!("a write to {:?}", call.object),
            Object::Endpoint => {
                assert_eq!(request["RequestType"], "Update");
                // NPM's own ACLs may go back as they were read.
                let is_npms = |id: &str| id.starts_with("azure-acl-");
                for policy in request["Settings"]["Policies"].as_array().unwrap() {
                    let may_name_one = policy["Settings"]["Id"].as_str().is_some_and(is_npms);
                    assert!(
                        may_name_one || !policy.to_string().contains("azure-npm-"),
                        "{policy} names a set"
                    );
                }
            }
        }
    }

    hns.inspect(|_, history| {
        let mut latest = BTreeMap::new();
        for (index, entry) in history.iter().enumerate() {
            let Entry::Endpoint(after) = entry else { continue };
            let before = latest.insert(&after.id, after);
            // A write's change comes just ahead of its call.
            if let (Some(before), Some(Entry::Finished(finished))) = (before, history.get(index + 1))
                && finished.call.is(Verb::Modify, &after.id)
                && finished.failure.is_none()
            {
                check_write(before, after);
            }
        }
    });
}

pub fn print_writes(hns: &Hns) {
    let writes = writes(hns);
    eprintln!("--- the last of {} writes to HNS", writes.len());
    for Finished { call, failure, .. } in &writes[writes.len().saturating_sub(12)..] {
        eprintln!("{:?} {failure:?} {:.1500}", call.id, call.input);
    }
}

fn writes(hns: &Hns) -> Vec<Finished> {
    hns.calls_since(Mark::START, |finished| finished.call.verb == Verb::Modify)
}

fn check_write(before: &Endpoint, after: &Endpoint) {
    let kept = foreign(&after.policies);
    for policy in foreign(&before.policies) {
        let copies = |policies: &[Policy]| policies.iter().filter(|other| **other == policy).count();
        assert_eq!(
            copies(&kept),
            copies(&before.policies),
            "a write lost or repeated {policy:?}"
        );
    }
    let mut ids = BTreeSet::new();
    for acl in ours(&after.policies) {
        assert!(
            ids.insert(acl.text("Id").to_owned()),
            "two ACLs have the Id of {acl:?}"
        );
        // Outside the band are the fallback, and NPM's wireserver block when it is carried over.
        let is_placed = matches!(
            (acl.text("Action"), priority(&acl)),
            (_, Some(2900..=2999)) | ("Allow", Some(65499) | None) | ("Block", Some(200))
        );
        assert!(is_placed, "{acl:?} is outside our priorities");
    }
}
