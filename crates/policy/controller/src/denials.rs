//! Logs denied packets by the names of their pods.

use std::net::IpAddr;

use fairlead_dataplane::Denial;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Decision, Endpoint, NodePlan};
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
    let policies = responsible_policies(denial, plan).join(",");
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
        policies,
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

/// Names the policy whose Deny rule matches the packet, or else the policies that isolate the pod.
fn responsible_policies(denial: &Denial, plan: &NodePlan) -> Vec<String> {
    let (own, peer) = match denial.direction {
        Direction::Ingress => (denial.destination, denial.source),
        Direction::Egress => (denial.source, denial.destination),
    };
    let by_address = plan.endpoints.values().find(|pod| pod.addresses.contains(&own));
    let Some(pod) = by_address.or_else(|| pod_on_link(denial, plan)) else {
        return Vec::new();
    };
    let filter = &pod.profile[denial.direction];
    let port = denial
        .port
        .split_once('/')
        .and_then(|(number, protocol)| Some((protocol.to_uppercase().parse().ok()?, number.parse().ok()?)));
    if let Decision::Deny(rule) = plan.evaluate(filter, peer, port) {
        return vec![rule.origin.policy.to_string()];
    }
    let policies = filter.tiers.iter().flat_map(|tier| &tier.policies);
    policies
        .take(MAX_POLICIES_LOGGED)
        .map(ToString::to_string)
        .collect()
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
                let logged = responsible_policies(&denial, &plan);
                if let Decision::Deny(rule) = plan.evaluate(filter, probe.peer, probe.port) {
                    assert_eq!(logged, [rule.origin.policy.to_string()]);
                    by_rule += usize::from(filter.tiers.len() > 1);
                } else {
                    assert_eq!(logged.len(), filter.tiers.len());
                }
            }
        }
        assert!(by_rule > 0);
    }
}
