//! What a policy costs a node, as far as the policy alone shows that.

use fairlead_model::labels::{Operator, Selector};
use fairlead_model::policy::{Direction, MAX_ENTRIES, NetworkPolicy, Peer, PolicyRule};
use fairlead_model::ports::Ports;

use crate::index::compile::MAX_SETS_PER_RULE;

/// One IPv6 `except` can leave 127 CIDRs, and HNS is given each of them.
const CIDRS_PER_ENTRY: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::index) struct Size {
    /// A rule counts once for each of its peer sets, and a policy at least once.
    pub rules: usize,
    /// The rules, ports, address ranges and label values.
    pub entries: usize,
    /// The most selectors that one pod can be compared with.
    pub selectors: usize,
    pub has_ingress_named_ports: bool,
    pub has_egress_named_ports: bool,
}

impl Size {
    pub fn of(policy: &NetworkPolicy) -> Self {
        let mut size = Self {
            entries: 1 + selector_entries(&policy.pod_selector),
            ..Self::default()
        };
        for (direction, rule) in policy.all_rules() {
            size.add_rule(direction, rule);
        }
        size.rules = size.rules.max(1);
        if policy.is_oversized {
            size.entries += MAX_ENTRIES;
        }
        size
    }

    fn add_rule(&mut self, direction: Direction, rule: &PolicyRule) {
        let mut selectors = 0;
        self.entries += 1 + rule.named_ports.len();
        if let Ports::Only(protocols) = &rule.ports {
            self.entries += protocols.iter().flat_map(|(_, ports)| ports.ranges()).count();
        }
        for peer in rule.peers.iter().flatten() {
            self.entries += match peer {
                Peer::Block(block) => block.ranges().count().max(block.cidr_count() / CIDRS_PER_ENTRY),
                Peer::Pods(query) => {
                    selectors += 1;
                    selector_entries(&query.namespaces) + selector_entries(&query.pods)
                }
            };
        }
        let egress_names = match direction {
            Direction::Ingress => 0,
            Direction::Egress => rule.named_ports.len(),
        };
        self.rules += (selectors.max(1) * egress_names.max(1)).min(MAX_SETS_PER_RULE);
        self.selectors += selectors + (selectors + 1) * egress_names;
        self.has_egress_named_ports |= egress_names > 0;
        self.has_ingress_named_ports |= direction == Direction::Ingress && !rule.named_ports.is_empty();
    }
}

fn selector_entries(selector: &Selector) -> usize {
    let entries = selector.requirements().map(|required| match &required.operator {
        Operator::In(values) | Operator::NotIn(values) => values.len(),
        Operator::Exists | Operator::DoesNotExist => 1,
    });
    entries.sum()
}
