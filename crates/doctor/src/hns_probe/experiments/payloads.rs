//! Which ACLs HNS takes, and whether it gives them back with the same meaning.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fairlead_hns::acl::{self, Acl, Acls, Purpose, Traffic};
use fairlead_hns::endpoint::RawAcl;
use fairlead_hns::{json, merge};
use fairlead_model::address::{AddressSet, parse_cidr};
use fairlead_model::policy::Direction::{self, Egress, Ingress};
use fairlead_model::ports::{PortSet, Protocol};
use serde_json::{Value, json};

use super::{Experiments, Outcome, allow, quote};
use crate::hns_probe::ProbeError;
use crate::hns_probe::questions::Question;
use crate::hns_probe::report::Observation;

const SAME_MEANING: &str = "an ACL is read back with the meaning with which it was written";
const PEER: &str = "203.0.113.0/24";
/// This is the length of the agent's longest list.
const ENTRIES: u16 = 4000;

/// Says how serious it is if HNS rejects an ACL.
#[derive(Clone, Copy)]
enum Importance {
    /// The agent cannot isolate a pod without it.
    Essential,
    Optional,
}

/// One ACL of each purpose and form that an ordinary policy gives.
pub(super) fn round_trip(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let mut acls = Acls::new();
    for direction in Direction::BOTH {
        acls.extend([
            rule(direction, Purpose::Node, None, &[], &["198.51.100.4/32"]),
            rule(
                direction,
                Purpose::Cidrs,
                Some(Protocol::Tcp),
                &[80, 443],
                &["198.51.100.8/32", PEER],
            ),
            rule(
                direction,
                Purpose::Pods,
                Some(Protocol::Udp),
                &[53],
                &["198.51.100.16/32"],
            ),
            Acl::for_all_traffic(direction, Purpose::Block),
            Acl::for_all_traffic(direction, Purpose::Fallback),
        ]);
    }
    let outcome = try_acls(
        experiments,
        Question::Replies,
        "the ACLs of an ordinary policy",
        &acls,
        Importance::Essential,
    )?;
    if outcome.result.is_err() {
        return Ok(());
    }
    let sent = to_policies(&acls);
    let held = &outcome.after.acls;
    let id = |policy: &Value| RawAcl(policy.clone()).id().to_owned();
    let kept = sent
        .iter()
        .filter(|policy| held.iter().any(|acl| acl.id() == id(policy)))
        .count();
    let longest = sent
        .iter()
        .map(|policy| id(policy).len())
        .max()
        .unwrap_or_default();
    let found = format!(
        "{kept} of {} Ids, of up to {longest} characters, are read back",
        sent.len()
    );
    experiments.record(
        Question::Limits,
        Observation::relied_on("the agent's Ids are kept", kept == sent.len(), found),
    );

    let respelled = held.iter().filter(|acl| !sent.contains(&acl.0));
    let found = match respelled.max_by_key(|acl| acl.0.to_string().len()) {
        Some(acl) => format!("ACLs are respelled, as in {}", quote([acl.settings()])),
        None => "no ACL is respelled".into(),
    };
    experiments.record(Question::Replies, Observation::noted(found));
    Ok(())
}

pub(super) fn features(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let from = |peer| rule(Ingress, Purpose::Cidrs, None, &[], &[peer]);
    let sctp = |ports| rule(Ingress, Purpose::Cidrs, Some(Protocol::Sctp), ports, &[PEER]);
    for (question, what, acl) in [
        (
            Question::Limits,
            "a port range",
            tcp(Ingress, PortSet::from_iter([80..=80, 8000..=8080])),
        ),
        (Question::Ipv6, "an IPv6 prefix", from("2001:db8::/32")),
        (Question::Ipv6, "::/0", from("::/0")),
        (Question::Ipv6, "0.0.0.0/0", from("0.0.0.0/0")),
        (Question::Sctp, "SCTP", sctp(&[])),
        (Question::Sctp, "SCTP with a port", sctp(&[3868])),
    ] {
        try_acls(experiments, question, what, &[acl].into(), Importance::Optional)?;
    }
    // The agent's have no peer. These are the node's firewall's, so they admit no address that is in use.
    let on_host = Direction::BOTH.map(|direction| rule(direction, Purpose::HostFallback, None, &[], &[PEER]));
    try_acls(
        experiments,
        Question::HostRules,
        "Host allow rules with no priority",
        &on_host.into(),
        Importance::Essential,
    )
    .map(drop)
}

pub(super) fn defaults(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let held = experiments.reset()?.acls;
    let rule_types: BTreeSet<_> = held
        .iter()
        .map(|acl| json::text(acl.settings(), "RuleType"))
        .collect();
    let observation = if rule_types.iter().all(|rule_type| rule_type.is_empty()) {
        Observation::noted("an ACL with no RuleType is read back with none")
    } else {
        let found = format!("an ACL with no RuleType is read back with {rule_types:?}");
        Observation::relied_on(
            "the default RuleType is Switch",
            held.iter().all(RawAcl::is_on_switch),
            found,
        )
    };
    experiments.record(Question::Defaults, observation);
    try_acls(
        experiments,
        Question::Defaults,
        "two Allows of one priority",
        &many(2),
        Importance::Essential,
    )
    .map(drop)
}

/// Tries values that the agent never writes.
pub(super) fn edge_cases(experiments: &mut Experiments) -> Result<(), ProbeError> {
    let id = |what: &str, id: String| (Question::Limits, format!("an Id {what}"), "Id", json!(id));
    let priority = |number: u16| {
        (
            Question::Defaults,
            format!("priority {number}"),
            "Priority",
            json!(number),
        )
    };
    for (question, what, key, value) in [
        id("of 128 characters", "a".repeat(128)),
        id("of 1024 characters", "a".repeat(1024)),
        id("with _, / and a space", "a_b/c d".into()),
        (
            Question::Ipv6,
            "a list of both families".into(),
            "RemoteAddresses",
            json!("192.0.2.0/24,2001:db8::/32"),
        ),
        priority(1),
        priority(100),
        priority(65535),
    ] {
        let outcome = experiments.write(&[allow(&[(key, value.clone())])])?;
        let held: Vec<_> = outcome
            .after
            .acls
            .iter()
            .map(|acl| json::get(acl.settings(), key))
            .collect();
        let fate = match &outcome.result {
            Err(error) => format!("refused: {error}"),
            Ok(()) if held == [&value] => "accepted".into(),
            Ok(()) => format!("accepted, and read back as {}", quote(held)),
        };
        experiments.record(question, Observation::noted(format!("{what}: {fate}")));
    }
    Ok(())
}

/// Each series grows until HNS refuses, or takes longer than `slow`: pods may be waiting behind the write.
pub(super) fn sizes(experiments: &mut Experiments, slow: Duration) -> Result<(), ProbeError> {
    let lists = [(1, 250), (1, 1000), (1, ENTRIES), (4, ENTRIES)];
    let series: [Vec<(String, Acls)>; 3] = [
        [10, 50, 250, 1000]
            .map(|count| (format!("{count} ACLs"), many(count)))
            .into(),
        lists
            .map(|(count, entries)| {
                (
                    format!("{count} x {entries} addresses"),
                    address_lists(count, entries),
                )
            })
            .into(),
        [250, 1000, ENTRIES]
            .map(|entries| (format!("{entries} ports"), port_list(entries)))
            .into(),
    ];
    for steps in series {
        for (index, (what, acls)) in steps.iter().enumerate() {
            let outcome = try_acls(experiments, Question::Limits, what, acls, Importance::Optional)?;
            if outcome.result.is_err() {
                break;
            }
            if let Some((next, _)) = steps.get(index + 1).filter(|_| outcome.took > slow) {
                let found = format!("{next}: not tried, since the last write took over {slow:?}");
                experiments.record(Question::Limits, Observation::noted(found));
                break;
            }
        }
    }
    Ok(())
}

/// Writes `acls`, and records whether the agent would then find them in force.
fn try_acls(
    experiments: &mut Experiments,
    question: Question,
    what: &str,
    acls: &Acls,
    importance: Importance,
) -> Result<Outcome, ProbeError> {
    let sent = to_policies(acls);
    let request = experiments.request(&sent);
    let outcome = experiments.send_or_stop(&request)?;
    let observation = match (&outcome.result, importance) {
        (Err(error), Importance::Essential) => {
            Observation::relied_on("HNS takes it", false, format!("{what}: refused: {error}"))
        }
        (Err(error), Importance::Optional) => {
            let assumed = "HNS takes it; otherwise the agent reports it, and that traffic stays blocked";
            Observation::expected(assumed, false, format!("{what}: refused: {error}"))
        }
        (Ok(()), _) if merge::is_in_force(acls, &outcome.after) => {
            let bytes = request.len();
            let millis = outcome.took.as_millis();
            Observation::relied_on(
                SAME_MEANING,
                true,
                format!("{what}: accepted and read back ({bytes} bytes, {millis} ms)"),
            )
        }
        (Ok(()), _) => {
            let changed = outcome
                .after
                .acls
                .iter()
                .filter(|acl| !sent.contains(&acl.0))
                .map(RawAcl::settings);
            let held = outcome.after.acls.len();
            let count = sent.len();
            let found = format!(
                "{what}: accepted, but {count} ACLs are read back as {held}, with {}",
                quote(changed)
            );
            Observation::relied_on(SAME_MEANING, false, found)
        }
    };
    experiments.record(question, observation);
    Ok(outcome)
}

fn to_policies(acls: &Acls) -> Vec<Value> {
    acl::policies(acls).iter().map(|policy| json!(policy)).collect()
}

fn rule(
    direction: Direction,
    purpose: Purpose,
    protocol: Option<Protocol>,
    ports: &[u16],
    peers: &[&str],
) -> Acl {
    let traffic = Traffic {
        protocol: protocol.map(Protocol::number),
        ports: (!ports.is_empty()).then(|| ports.iter().map(|port| *port..=*port).collect()),
        addresses: Some(peers.iter().flat_map(|peer| parse_cidr(peer)).collect()),
    };
    Acl {
        direction,
        purpose,
        traffic,
    }
}

fn tcp(direction: Direction, ports: PortSet) -> Acl {
    let acl = rule(direction, Purpose::Cidrs, Some(Protocol::Tcp), &[], &[PEER]);
    acl.with(Traffic {
        ports: Some(ports),
        ..acl.traffic.clone()
    })
}

fn many(count: u16) -> Acls {
    (1..=count)
        .map(|port| tcp(Ingress, PortSet::from_iter([port..=port])))
        .collect()
}

/// Every other port, since neighbours would merge into a range.
fn port_list(entries: u16) -> Acls {
    [tcp(
        Egress,
        (1..=entries).map(|index| 2 * index..=2 * index).collect(),
    )]
    .into()
}

/// Every other address of the range that is reserved for benchmarks.
fn address_lists(count: u16, entries: u16) -> Acls {
    let address = |index: u16| {
        IpAddr::V4(Ipv4Addr::from_bits(
            Ipv4Addr::new(198, 19, 0, 0).to_bits() + 2 * u32::from(index),
        ))
    };
    let list = |list: u16| {
        let addresses: AddressSet = (list * entries..(list + 1) * entries).map(address).collect();
        Acl {
            direction: Ingress,
            purpose: Purpose::Cidrs,
            traffic: Traffic {
                addresses: Some(addresses),
                ..Traffic::default()
            },
        }
    };
    (0..count).map(list).collect()
}
