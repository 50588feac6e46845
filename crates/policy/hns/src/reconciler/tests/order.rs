//! The order of calls, driven one result at a time.

use std::sync::Arc;

use fairlead_model::plan::{self, DefaultAction, Filter, Profile};
use fairlead_model::{ObjectName, Uid};
use serde_json::{Value, json};

use crate::reconciler::*;

/// A reconciler whose plan has `pods` isolated pods, and whose listing gave `endpoints` ids.
fn listed(pods: u8, endpoints: u128, now: Instant) -> Reconciler {
    let options = Options {
        allow_to_node: Ports::Any,
        peer_coalesce: Duration::ZERO,
        resync: Duration::from_secs(5),
    };
    let ingress = Filter {
        otherwise: DefaultAction::Deny,
        ..Filter::default()
    };
    let profile = Arc::new(Profile {
        ingress,
        ..Profile::default()
    });
    let pod = |n: u8| {
        let pod = ObjectName::new("default", &format!("p{n}"));
        let addresses = [[198, 18, 1, n].into()].into();
        (
            Uid::new(&format!("p{n}")),
            Some(plan::Endpoint {
                pod,
                addresses,
                links: Default::default(),
                node_local_dns: Default::default(),
                profile: profile.clone(),
            }),
        )
    };
    let mut reconciler = Reconciler::new(options, None, now);
    reconciler.apply(
        &PlanUpdate {
            endpoints: (0..pods).map(pod).collect(),
            ..PlanUpdate::default()
        },
        now,
    );
    assert!(matches!(reconciler.jobs(now)[..], [Job::List, Job::CheckDsr]));
    reconciler.finish(JobResult::CheckedDsr(Ok(crate::DirectServerReturn::Enabled)), now);
    reconciler.finish(listing(endpoints), now);
    reconciler
}

fn listing(endpoints: u128) -> JobResult {
    JobResult::Listed(Ok((0..endpoints).map(Uuid::from_u128).collect()))
}

/// The endpoint of the pod that has the id's number.
fn read(id: Uuid, policies: &Value) -> JobResult {
    let address = format!("198.18.1.{}", id.as_u128());
    let reply = json!({"IpConfigurations": [{"IpAddress": address}], "Policies": policies});
    JobResult::Read(id, Ok(Box::new(Endpoint::parse(&reply))))
}

fn reads(jobs: Vec<Job>) -> Vec<Uuid> {
    jobs.into_iter()
        .filter_map(|job| if let Job::Read(id) = job { Some(id) } else { None })
        .collect()
}

#[test]
fn thousands_of_remote_endpoints_need_little_state_and_keep_no_new_one_waiting() {
    let now = Instant::now();
    let mut reconciler = listed(0, 4000, now);
    let remote = |id| JobResult::Read(id, Ok(Box::new(Endpoint::parse(&json!({"Flags": 1})))));
    let first = reads(reconciler.jobs(now));
    reconciler.listing.run_by(now);
    assert!(matches!(reconciler.jobs(now)[..], [Job::List]));
    reconciler.finish(listing(4001), now);
    for id in &first {
        reconciler.finish(remote(*id), now);
    }

    let mut seen = first;
    loop {
        let batch = reads(reconciler.jobs(now));
        assert!(reconciler.states.len() <= MAX_CALLS);
        assert_eq!(reconciler.report(now).waiting_for.is_none(), batch.is_empty());
        if batch.is_empty() {
            break;
        }
        for id in &batch {
            reconciler.finish(remote(*id), now);
        }
        seen.extend(batch);
    }
    assert_eq!(seen.len(), 4001);
    assert!(seen[..2 * MAX_CALLS].contains(&Uuid::from_u128(4000)));
}

#[test]
fn checks_for_drift_do_not_starve_a_new_endpoint() {
    let mut now = Instant::now();
    let mut reconciler = listed(40, 40, now);
    let in_force = json!([
        {"Type": "ACL", "Settings": {"Action": "Block", "Direction": "In", "Priority": 2999}},
        {"Type": "ACL", "Settings": {"Action": "Allow", "Direction": "Out", "Priority": 65500}},
    ]);
    // Reads are so slow that every known endpoint is always overdue.
    let mut round = |reconciler: &mut Reconciler| {
        let batch = reads(reconciler.jobs(now));
        for id in &batch {
            reconciler.finish(read(*id, &in_force), now);
        }
        now += Duration::from_secs(6);
        batch
    };
    assert_eq!(
        (0..6)
            .flat_map(|_| round(&mut reconciler))
            .collect::<BTreeSet<_>>()
            .len(),
        40
    );
    reconciler.finish(listing(41), Instant::now());
    assert!((0..4).any(|_| round(&mut reconciler).contains(&Uuid::from_u128(40))));
}

#[test]
fn others_acls_that_a_failed_write_took_away_are_put_back_once() {
    let now = Instant::now();
    let id = Uuid::from_u128(0);
    let theirs = json!({"Type": "ACL", "Settings": {"Action": "Block", "Direction": "Out", "Priority": 200}});
    let mut reconciler = listed(1, 1, now);
    let mut copies_sent = |held: Value, result: Result<(), HcnError>, seconds: u64| {
        let now = now + Duration::from_secs(seconds);
        assert_eq!(reads(reconciler.jobs(now)), [id]);
        reconciler.finish(read(id, &held), now);
        let Some(Job::Write(_, request)) = reconciler.jobs(now).into_iter().next() else {
            panic!("no write")
        };
        reconciler.finish(JobResult::Written(id, result), now);
        request.matches(&theirs.to_string()).count()
    };
    let failed = || {
        Err(HcnError {
            code: 0x803B_0017,
            message: String::new(),
        })
    };
    assert_eq!(copies_sent(json!([theirs]), failed(), 0), 1);
    assert_eq!(copies_sent(json!([theirs]), failed(), 10), 1);
    assert_eq!(copies_sent(json!([]), failed(), 20), 1);
    assert_eq!(copies_sent(json!([]), Ok(()), 30), 1);
    // After a good write, an ACL that is missing was removed by its owner.
    assert_eq!(copies_sent(json!([]), Ok(()), 40), 0);
}
