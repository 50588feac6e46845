//! What cluster tiers ask of the ACLs besides their order: the node, restarts, and sparing writes.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{
    Action, DefaultAction, Filter, NodePlan, PeerPort, PeerSet, PeerSetName, Peers, Profile, Rule, Tier,
    TierKind,
};
use fairlead_model::policy::ByDirection;
use fairlead_model::ports::Ports;
use fairlead_testkit::arbitrary::address;
use fairlead_testkit::hns::{self as model, presets};

use super::ordered_plans::{cidr, rule};
use super::{compile_with, write};
use crate::acl::Acls;
use crate::compile::{Compiler, Installed, compile};

const NODE: &str = "192.0.2.1";

fn egress(admin: Vec<Arc<Rule>>, baseline: Vec<Arc<Rule>>) -> Profile {
    let tiers = [(TierKind::Admin, admin), (TierKind::Baseline, baseline)].map(|(kind, rules)| Tier {
        kind,
        policies: Vec::new(),
        rules,
    });
    Profile {
        egress: Filter {
            tiers: tiers.into(),
            otherwise: DefaultAction::NoOpinion,
        },
        ..Profile::default()
    }
}

fn everything(action: Action) -> Arc<Rule> {
    rule(action, AddressSet::all(), "all")
}

fn with_peers(action: Action, peers: Peers) -> Arc<Rule> {
    Arc::new(Rule {
        peers,
        ..Rule::clone(&everything(action))
    })
}

fn set_name() -> PeerSetName {
    PeerSetName {
        selector: "app=db".into(),
        port: PeerPort::Irrelevant,
    }
}

fn to_pods(action: Action) -> Arc<Rule> {
    let peers = Peers::Only {
        cidrs: AddressSet::default(),
        sets: [set_name()].into(),
    };
    with_peers(action, peers)
}

fn plan_with_pods(members: &[&str]) -> NodePlan {
    let set = PeerSet {
        synced: true,
        members: members.iter().copied().map(address).collect(),
    };
    NodePlan {
        peer_sets: [(set_name(), set)].into(),
        node_addresses: [address(NODE)].into(),
        ..NodePlan::default()
    }
}

fn allows(acls: &Acls, peer: &str, service: &str) -> bool {
    let endpoint = model::pod_endpoint(&["198.18.0.1"], write(acls, &presets::aks()));
    let packet = format!("out {peer} {service}").parse().unwrap();
    model::evaluate(&endpoint, &packet).unwrap() != model::Verdict::Blocked
}

#[test]
fn allow_to_node_is_behind_the_admin_tier_and_ahead_of_baseline() {
    let admin = vec![rule(Action::Deny, cidr("192.0.2.0/24"), "80")];
    let profile = egress(admin, vec![everything(Action::Deny)]);
    for (to_node, open) in [("80,81", &[81][..]), ("81", &[81]), ("all", &[81, 82])] {
        let acls = compile(&plan_with_pods(&[]), &profile, &to_node.parse().unwrap());
        for port in 80..=82 {
            assert_eq!(
                allows(&acls, NODE, &format!("{port}/tcp")),
                open.contains(&port),
                "{to_node} {port}"
            );
        }
        assert!(!allows(&acls, "192.0.2.2", "81/tcp"));
    }
}

#[test]
fn a_pass_in_the_last_tier_is_no_block() {
    let baseline = vec![
        rule(Action::Pass, cidr("203.0.113.0/24"), "all"),
        everything(Action::Deny),
    ];
    let acls = compile(&NodePlan::default(), &egress(Vec::new(), baseline), &Ports::NONE);
    assert!(allows(&acls, "203.0.113.9", "80/tcp") && !allows(&acls, "198.51.100.9", "80/tcp"));
}

#[test]
fn a_domain_name_allows_nothing() {
    let domains = Peers::Domains(BTreeSet::from(["example.com".parse().unwrap()]));
    let admin = vec![
        with_peers(Action::Accept, domains),
        rule(Action::Deny, cidr("203.0.113.0/24"), "all"),
    ];
    let acls = compile(&NodePlan::default(), &egress(admin, Vec::new()), &Ports::NONE);
    assert!(!allows(&acls, "203.0.113.9", "443/tcp") && allows(&acls, "198.51.100.9", "443/tcp"));
}

#[test]
fn an_accepted_peer_causes_a_write_only_if_it_was_denied() {
    let admin = vec![
        to_pods(Action::Accept),
        rule(Action::Deny, cidr("198.18.2.0/24"), "all"),
    ];
    let profile = egress(admin, Vec::new());
    let installed = compile(&plan_with_pods(&["198.18.1.7"]), &profile, &Ports::NONE);
    let with = |pod| {
        compile_with(
            &plan_with_pods(&[pod]),
            &profile,
            &installed,
            &ByDirection::from_fn(|_| true),
        )
    };
    assert_eq!(with("198.18.1.9"), installed);
    assert!(
        allows(&with("198.18.2.9"), "198.18.2.9", "80/tcp") && !allows(&installed, "198.18.2.9", "80/tcp")
    );
}

/// The checkpoint lacks a pod that the ACLs already had when the agent crashed.
#[test]
fn a_restart_from_an_older_checkpoint_lifts_no_denial_before_the_pods_are_listed() {
    let denied = egress(vec![to_pods(Action::Deny)], Vec::new());
    let passed = egress(
        vec![to_pods(Action::Pass), everything(Action::Accept)],
        vec![everything(Action::Deny)],
    );
    for profile in [denied, passed] {
        let installed = compile(
            &plan_with_pods(&["198.18.2.7", "198.18.2.9"]),
            &profile,
            &Ports::NONE,
        );
        let mut plan = plan_with_pods(&["198.18.2.7"]);
        let mut retained = RetainedPeers::take_from(&mut plan);
        let recompile = |plan: &NodePlan, retained: &RetainedPeers| {
            let compiler = Compiler {
                plan,
                retained,
                allow_to_node: &Ports::NONE,
            };
            let installed = Installed {
                acls: &installed,
                compiled_from: Some(&profile),
            };
            compiler.compile(&profile, installed, &ByDirection::from_fn(|_| true))
        };
        assert_eq!(recompile(&plan, &retained), installed);

        retained.apply(&mut plan, &plan_with_pods(&["198.18.2.7"]).as_update());
        let synced = recompile(&plan, &retained);
        assert!(allows(&synced, "198.18.2.9", "80/tcp") && !allows(&synced, "198.18.2.7", "80/tcp"));
    }
}
