//! Verdicts on endpoints in memory, compared with those of testkit's model of HNS,
//! which shares no code with this crate.

use fairlead_testkit::arbitrary;
use fairlead_testkit::hns::presets::{self, acl};
use fairlead_testkit::hns::{self as model, Policy, Verdict};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use uuid::Uuid;

use super::*;
use crate::ObjectKind;

const POD: &str = "198.18.1.6";
const PEER: &str = "192.0.2.1";

/// Each endpoint's reply, or the code with which reading it fails.
struct ReadOnly(Vec<Result<Value, u32>>);

impl Hcn for ReadOnly {
    fn enumerate(&self, _: ObjectKind, _: &str) -> Result<String, HcnError> {
        let ids: Vec<_> = (0..self.0.len())
            .map(|n| Uuid::from_u128(n as u128).to_string())
            .collect();
        Ok(json!(ids).to_string())
    }

    fn query(&self, _: ObjectKind, id: Uuid, _: &str) -> Result<String, HcnError> {
        let reply = self.0[id.as_u128() as usize].as_ref();
        reply.map(Value::to_string).map_err(|&code| HcnError {
            code,
            message: "no".into(),
        })
    }

    fn modify(&self, _: ObjectKind, _: Uuid, request: &str) -> Result<(), HcnError> {
        panic!("wrote {request}")
    }
}

fn endpoint(address: &str, policies: &[Policy]) -> Value {
    json!({"IpConfigurations": [{"IpAddress": address}], "Policies": policies})
}

fn ask(
    hcn: &ReadOnly,
    client: &str,
    server: &str,
    port: u16,
) -> Result<ByDirection<Option<InstalledVerdict>>, HcnError> {
    Ok(Evaluator::read(hcn)?.connection(
        client.parse().unwrap(),
        server.parse().unwrap(),
        Protocol::Tcp,
        port,
    ))
}

fn inbound(policies: &[Policy], port: u16) -> InstalledVerdict {
    ask(&ReadOnly(vec![Ok(endpoint(POD, policies))]), PEER, POD, port)
        .unwrap()
        .ingress
        .unwrap()
}

#[test]
fn the_deciding_acl_or_the_doubt_is_named() {
    let npm = [presets::aks(), presets::npm_rules("198.18.0.1")].concat();
    let with =
        |action, priority, fields| [presets::aks(), vec![acl(action, "In", priority, fields)]].concat();
    let host_block = Policy::new(
        "ACL",
        json!({"Action": "Block", "Direction": "In", "RuleType": "Host"}),
    );
    for (policies, port, allowed, words) in [
        (presets::bare(), 80, Some(true), "no ACL"),
        (
            presets::aks(),
            80,
            Some(true),
            "ACL with no Id (Allow In, priority 65500)",
        ),
        (
            npm.clone(),
            80,
            Some(false),
            "ACL azure-acl-default-old (Block In, priority 3000)",
        ),
        (
            npm,
            9090,
            None,
            "priority 222), which names one of Azure NPM's sets",
        ),
        (
            with("Allow", 222, json!({"LocalAddresses": "azure-npm-1"})),
            80,
            Some(true),
            "65500",
        ),
        (with("Block", 65500, json!({})), 80, None, "a tie between"),
        (with("Block", 0, json!({})), 80, None, "has no priority"),
        (
            with("Block", 300, json!({"RemotePorts": "999"})),
            80,
            None,
            "source port",
        ),
        (
            with("Block", 300, json!({"RemoteAddresses": "192.0.2.1-192.0.2.9"})),
            80,
            None,
            "cannot read",
        ),
        (
            with("Block", 300, json!({"LocalPort": 81})),
            80,
            None,
            "cannot read",
        ),
        (
            with("Block", 300, json!({"Protocol": 256, "Id": "a\u{1b}b"})),
            80,
            Some(false),
            r"a\u{1b}b",
        ),
        (
            [presets::aks(), vec![host_block]].concat(),
            80,
            Some(false),
            "Windows firewall",
        ),
        (
            vec![acl("Allow", "In", 300, json!({"LocalPorts": "81"}))],
            80,
            Some(false),
            "no ACL matches",
        ),
        (
            vec![acl("Allow", "Out", 300, json!({}))],
            80,
            None,
            "none for this direction",
        ),
    ] {
        let held = inbound(&policies, port);
        assert!(
            held.allowed == allowed && held.by.contains(words),
            "{held:?} lacks {words:?}"
        );
    }
}

#[test]
fn only_live_local_endpoints_count() {
    let marked = |key: &str, value: u8| {
        let mut endpoint = endpoint(PEER, &[]);
        endpoint[key] = value.into();
        Ok(endpoint)
    };
    let closed = Ok(endpoint(POD, &presets::default_deny()));
    let mut hcn = ReadOnly(vec![
        marked("Flags", 1),
        marked("State", 4),
        Err(0x803B_0002),
        closed,
    ]);
    let allowed = |hcn: &ReadOnly| {
        ask(hcn, PEER, POD, 80)
            .map(|ends| [ends.egress, ends.ingress].map(|end| end.map(|held| held.allowed)))
    };
    assert_eq!(allowed(&hcn), Ok([None, Some(Some(false))]));
    hcn.0.extend([Ok(endpoint(PEER, &[])), Ok(endpoint(POD, &[]))]);
    assert_eq!(allowed(&hcn), Ok([Some(Some(true)), Some(None)]));
    hcn.0.push(Err(0x8007_06BA));
    assert_eq!(allowed(&hcn).unwrap_err().code, 0x8007_06BA);
}

fn any_acl() -> impl Strategy<Value = Policy> {
    let heads = (
        select(&["Allow", "Block"][..]),
        select(&["In", "Out"][..]),
        select(&[222, 2910, 2999, 65500][..]),
    );
    let services = select(
        &[
            ("", ""),
            ("256", ""),
            ("6", ""),
            ("6", "80"),
            ("6", "79-81,443"),
            ("17", "80"),
        ][..],
    );
    let remote = select(&["", "", "192.0.2.0/24", "198.51.100.1,192.0.2.1/32", "azure-npm-1"][..]);
    let local = select(&["", "", "", "198.18.1.0/24", "192.0.2.0/24"][..]);
    (heads, services, remote, local).prop_map(|((action, direction, priority), (protocol, ports), remote, local)| {
        let ports_key = if direction == "In" { "LocalPorts" } else { "RemotePorts" };
        let fields = json!({"Protocols": protocol, ports_key: ports, "RemoteAddresses": remote, "LocalAddresses": local});
        acl(action, direction, priority, fields)
    })
}

proptest! {
    #![proptest_config(arbitrary::seeded(500))]

    #[test]
    fn verdicts_agree_with_the_model_of_hns(policies in vec(any_acl(), 0..8), port in select(&[80, 81, 82][..])) {
        let hcn = ReadOnly(vec![Ok(endpoint(POD, &policies))]);
        let stored = model::pod_endpoint(&[POD], policies);
        for peer in [PEER, "198.51.100.1", "203.0.113.1"] {
            let inward = ask(&hcn, peer, POD, port).unwrap();
            let outward = ask(&hcn, POD, peer, port).unwrap();
            for (direction, held) in [("in", inward.ingress.unwrap()), ("out", outward.egress.unwrap())] {
                let expected = model::evaluate(&stored, &format!("{direction} {peer} {port}/tcp").parse().unwrap());
                let agrees = match &expected {
                    Ok(Verdict::Allowed) => held.allowed == Some(true),
                    Ok(Verdict::Blocked) => held.allowed == Some(false),
                    Ok(Verdict::Unmatched) => held.allowed != Some(true) && !held.by.starts_with("ACL"),
                    // The model gives up at a set, even where its members make no difference.
                    Err(model::VerdictError::DependsOnSet(_)) => {
                        held.allowed.is_none() || [peer, "203.0.113.200"].into_iter().all(|member| {
                            let filled = json!(stored.policies).to_string().replace("azure-npm-1", member);
                            let filled = model::pod_endpoint(&[POD], serde_json::from_str(&filled).unwrap());
                            let verdict = model::evaluate(&filled, &format!("{direction} {peer} {port}/tcp").parse().unwrap());
                            verdict.is_ok_and(|verdict| held.allowed == Some(verdict == Verdict::Allowed))
                        })
                    }
                    Err(_) => held.allowed.is_none(),
                };
                assert!(agrees, "{direction} {peer}: {held:?}, but the model says {expected:?}");
            }
        }
    }
}
