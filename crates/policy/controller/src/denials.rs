//! Logs denied packets by the names of their pods.

use std::net::IpAddr;

use fairlead_dataplane::Denial;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Decision, Endpoint, Filter, NodePlan, Rule, Tier, TierKind};
use fairlead_model::policy::Direction;
use fairlead_policy_engine::Index;

const MAX_POLICIES_LOGGED: usize = 10;

pub(super) fn log(denial: &Denial, index: &Index, plan: &NodePlan) {
    let Denial {
        direction,
        mode,
        source,
        destination,
        port,
        ..
    } = denial;
    let cause = cause(denial, plan).unwrap_or_default();
    let name = |address: &IpAddr, side| {
        let by_link = || pod_on_link(denial, plan).filter(|_| side == *direction);
        let by_address = index.pod_at(*address).map(|pod| &pod.name);
        by_address
            .or_else(|| Some(&by_link()?.pod))
            .map(ToString::to_string)
    };
    let source_pod = name(source, Direction::Egress);
    let destination_pod = name(destination, Direction::Ingress);
    let message = if *mode == Mode::Audit {
        "would deny"
    } else {
        "denied"
    };
    tracing::info!(
        direction = direction.name(),
        %source,
        source_pod,
        %destination,
        destination_pod,
        destination_name = denial.destination_name,
        port,
        tier = cause.tier.map(TierKind::name),
        policies = cause.policies.join(","),
        rule = cause.rule.map(|rule| format!("{}[{}]", direction.name(), rule.origin.rule)),
        rule_name = cause.rule.and_then(|rule| rule_name(rule, *direction, index)),
        "{message}"
    );
}

/// The sender is named by its link, since the source address is another's.
pub(super) fn log_spoofed(denial: &Denial, plan: &NodePlan) {
    let message = if denial.mode == Mode::Audit {
        "would drop a packet with a spoofed source address"
    } else {
        "dropped a packet with a spoofed source address"
    };
    tracing::info!(
        sender_pod = pod_on_link(denial, plan).map(|pod| pod.pod.to_string()),
        source = %denial.source,
        destination = %denial.destination,
        port = denial.port,
        "{message}"
    );
}

fn pod_on_link<'a>(denial: &Denial, plan: &'a NodePlan) -> Option<&'a Endpoint> {
    let link = denial.link?;
    plan.endpoints.values().find(|pod| pod.links.contains(&link))
}

/// What denied a packet.
#[derive(Debug, Default)]
pub(super) struct Cause<'a> {
    pub tier: Option<TierKind>,
    pub policies: Vec<String>,
    pub rule: Option<&'a Rule>,
}

fn cause<'a>(denial: &Denial, plan: &'a NodePlan) -> Option<Cause<'a>> {
    let (own, peer) = match denial.direction {
        Direction::Ingress => (denial.destination, denial.source),
        Direction::Egress => (denial.source, denial.destination),
    };
    let by_address = plan.endpoints.values().find(|pod| pod.addresses.contains(&own));
    let pod = by_address.or_else(|| pod_on_link(denial, plan))?;
    let filter = &pod.profile[denial.direction];
    let port = denial
        .port
        .split_once('/')
        .and_then(|(number, protocol)| Some((protocol.to_uppercase().parse().ok()?, number.parse().ok()?)));
    Some(cause_of(filter, plan.evaluate(filter, peer, port)))
}

/// Finds the Deny rule that matches the packet, or else the policies that isolate the pod.
pub(super) fn cause_of<'a>(filter: &Filter, decision: Decision<'a>) -> Cause<'a> {
    if let Decision::Deny(rule) = decision {
        let has_rule = |tier: &&Tier| tier.rules.iter().any(|other| std::ptr::eq(&**other, rule));
        return Cause {
            tier: filter.tiers.iter().find(has_rule).map(|tier| tier.kind),
            policies: vec![rule.origin.policy.to_string()],
            rule: Some(rule),
        };
    }
    // The plan may allow the packet by now, or a rule may have failed closed. Any tier can then be the cause.
    let tier = decision.is_denied().then_some(TierKind::NetworkPolicy);
    let tiers = filter
        .tiers
        .iter()
        .filter(|other| tier.is_none_or(|kind| other.kind == kind));
    let policies = tiers.flat_map(|tier| &tier.policies).take(MAX_POLICIES_LOGGED);
    Cause {
        tier,
        policies: policies.map(ToString::to_string).collect(),
        rule: None,
    }
}

fn rule_name<'a>(rule: &Rule, direction: Direction, index: &'a Index) -> Option<&'a str> {
    let policy = index
        .cluster_policies()
        .find(|policy| policy.name == *rule.origin.policy)?;
    let mut rules = policy.rules[direction].iter();
    rules
        .find(|other| other.index == rule.origin.rule)?
        .name
        .as_deref()
}

#[cfg(test)]
mod tests {
    use fairlead_testkit::arbitrary::plans;

    use super::*;

    #[test]
    fn a_packet_that_a_deny_rule_matches_is_logged_with_that_policy_alone() {
        let mut by_rule = 0;
        for plan in plans::sample_plans(10) {
            for probe in plans::probes(&plan) {
                let filter = &plan.endpoints[&probe.pod].profile[probe.direction];
                let denial = Denial {
                    direction: probe.direction,
                    mode: Mode::Enforce,
                    link: None,
                    destination_name: None,
                    source: probe.source(),
                    destination: probe.destination(),
                    port: probe.port.map_or("icmp".into(), |(protocol, number)| {
                        format!("{number}/{protocol}").to_lowercase()
                    }),
                };
                let cause = cause(&denial, &plan).unwrap();
                let decision = plan.evaluate(filter, probe.peer, probe.port);
                assert_eq!(cause.tier.is_some(), decision.is_denied());
                if let Decision::Deny(rule) = decision {
                    assert_eq!(cause.policies, [rule.origin.policy.to_string()]);
                    assert_eq!(cause.rule, Some(rule));
                    by_rule += usize::from(filter.tiers.len() > 1);
                } else {
                    assert_eq!(cause.rule, None);
                }
            }
        }
        assert!(by_rule > 0);
    }
}
