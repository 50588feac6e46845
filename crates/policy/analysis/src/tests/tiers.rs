//! No policy kind has a Deny or a Pass yet, so these are built by hand.

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::Action::{self, Accept, Deny, Pass};
use fairlead_model::policy::{ByDirection, Direction, PodQuery, PolicyRule};
use fairlead_model::ports::Ports;

use crate::PortTable;
use crate::tiers::{Policy, Rule, allowed};

#[test]
fn the_first_match_wins_and_a_pass_skips_the_rest_of_its_tier() {
    let name = ObjectName::new("", "p");
    let source = PolicyRule {
        index: 0,
        peers: None,
        ports: Ports::Any,
        named_ports: Vec::new(),
    };
    let policy = |tier, isolates, rules: &[(Action, &str)]| {
        let rules = rules.iter().map(|(action, ports)| Rule {
            action: *action,
            source: &source,
            ports: PortTable::from(&ports.parse::<Ports>().unwrap()),
            addresses: AddressSet::all(),
        });
        let rules = ByDirection {
            ingress: Some(rules.collect()),
            egress: None,
        };
        Policy {
            name: &name,
            subject: PodQuery::default(),
            tier,
            isolates,
            rules,
        }
    };
    let admin = policy(
        0,
        false,
        &[(Accept, "1"), (Pass, "1-3"), (Deny, "1-4"), (Accept, "4-5")],
    );
    let namespaced = policy(1, true, &[(Accept, "2,4,6")]);
    let baseline = policy(2, false, &[(Pass, "2"), (Deny, "1-7")]);
    let open = |policies: &[&Policy<'_>]| {
        allowed(
            policies,
            Direction::Ingress,
            |_| PortTable::all(),
            |_, rule| Some(rule.ports.clone()),
        )
        .to_string()
    };
    assert_eq!(open(&[&admin, &namespaced, &baseline]), "TCP 1-2,5-6");
    assert_eq!(open(&[&admin, &baseline]), "all ports except TCP 3-4,6-7");
}
