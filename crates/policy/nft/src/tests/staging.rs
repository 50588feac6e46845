//! One namespace's large change, beside another's small ones.

use std::net::IpAddr;

use fairlead_model::ObjectName;
use fairlead_model::address::AddressSet;
use fairlead_model::plan::{Action, DefaultAction, Endpoint, Filter, PeerPort, PeerSetName, Peers, Profile};
use fairlead_model::ports::Protocol;
use fairlead_testkit::arbitrary::plans::sample_plans;

use super::members::peer;
use super::ordered::{tier, update_between};
use super::*;

const PODS: u8 = 4;
const SELECTORS: u32 = 600;

fn address(pod: u8) -> IpAddr {
    [198, 51, 100, pod].into()
}

fn endpoint(namespace: &str, number: u8, rules: Vec<(Action, Peers, Ports)>) -> (Uid, Endpoint) {
    let ingress = Filter {
        tiers: vec![tier(rules)],
        otherwise: DefaultAction::Deny,
    };
    let mut pod = sample_plans(1).remove(0).endpoints.pop_first().unwrap().1;
    pod.pod = ObjectName::new(namespace, &number.to_string());
    pod.addresses = [address(number)].into();
    pod.profile = Arc::new(Profile {
        ingress,
        ..Profile::default()
    });
    (Uid::new(&pod.pod.to_string()), pod)
}

/// Each pod of the namespace `large` admits all the selectors, on a port of its own.
fn plan_with_selectors(count: u32) -> NodePlan {
    let mut plan = NodePlan::default();
    for number in 0..count {
        let name = PeerSetName {
            selector: number.to_string().into(),
            port: PeerPort::Irrelevant,
        };
        let set = PeerSet {
            synced: true,
            members: [peer(number)].into(),
        };
        plan.peer_sets.insert(name, set);
    }
    let peers = Peers::Only {
        cidrs: AddressSet::default(),
        sets: plan.peer_sets.keys().cloned().collect(),
    };
    for pod in 1..=PODS {
        let ports = Ports::one(Protocol::Udp, pod.into()..=pod.into());
        plan.endpoints.extend([endpoint(
            "large",
            pod,
            vec![(Action::Accept, peers.clone(), ports)],
        )]);
    }
    plan
}

fn only(pod: Uid, endpoint: Option<Endpoint>) -> PlanUpdate {
    PlanUpdate {
        endpoints: [(pod, endpoint)].into(),
        ..PlanUpdate::default()
    }
}

fn step(table: &mut Table<Kernel>) -> u64 {
    let mut stats = Stats::default();
    table.write(&mut stats).unwrap();
    stats.commits
}

#[track_caller]
fn assert_fresh(netns: &Netns, table: &mut Table<Kernel>) {
    let found = without_loopback_rules(kernel(netns).read().unwrap());
    assert!(found == TableState::from(&Ruleset::of(&table.plan, &table.allow_to_node)));
    assert_eq!(table.reread(), Ok(false));
}

#[test]
fn another_namespaces_pod_goes_in_between_the_steps_of_a_large_change_whose_pods_switch_together() {
    let netns = require!(Netns::new("staging"));
    let [small, large] = [1, SELECTORS].map(plan_with_selectors);
    let mut table = table(kernel(&netns), &small);
    commits(&mut table);
    let mut reader = kernel(&netns);
    let mut jumps_of_large = || {
        let jumps = reader.elements("in4").unwrap();
        Vec::from_iter(jumps.into_iter().take(PODS.into()))
    };

    for (old, new) in [(&small, &large), (&large, &small)] {
        let mut versions = vec![jumps_of_large()];
        table.apply(&update_between(old, new));
        step(&mut table);
        assert!(table.has_steps_left());
        for number in 100..200 {
            let (uid, pod) = endpoint("other", number, Vec::new());
            table.apply(&only(uid.clone(), Some(pod)));
            assert_eq!(step(&mut table), 1);
            assert!(table.isolates(Direction::Ingress, address(number)));
            assert!(!table.is_staging_sandbox(&[address(number)]) && !table.is_staging_sandbox(&[]));
            assert_eq!(table.is_staging_sandbox(&[address(1)]), table.is_staging());

            assert!(step(&mut table) <= 4);
            versions.push(jumps_of_large());
            table.apply(&only(uid, None));
            step(&mut table);
            if !table.has_steps_left() {
                break;
            }
        }
        versions.dedup();
        assert_eq!(versions.len(), 2);
        assert_fresh(&netns, &mut table);
    }
}

#[test]
fn pods_and_peers_that_change_between_the_steps_are_not_lost() {
    let netns = require!(Netns::new("restaging"));
    let [small, large] = [1, SELECTORS].map(plan_with_selectors);
    let mut table = table(kernel(&netns), &small);
    commits(&mut table);
    table.apply(&update_between(&small, &large));
    for _ in 0..2 {
        step(&mut table);
    }

    // A pod's address passes to another namespace at once.
    let (leaver, pod) = large.endpoints.first_key_value().unwrap();
    let (successor, closed) = endpoint("other", 1, Vec::new());
    let mut update = only(leaver.clone(), None);
    update.endpoints.insert(successor, Some(closed));
    table.apply(&update);
    assert_eq!(step(&mut table), 1);

    // A pod whose sandbox has ended frees its address without waiting for its own new rules.
    let (stopped, mut without_sandbox) = large.endpoints.clone().pop_last().unwrap();
    without_sandbox.addresses.clear();
    table.apply(&only(stopped, Some(without_sandbox)));
    assert_eq!(step(&mut table), 1);
    assert!(!table.isolates(Direction::Ingress, address(PODS)));

    // A new sandbox of the large namespace waits.
    let replica = Endpoint {
        addresses: [address(9)].into(),
        ..pod.clone()
    };
    table.apply(&only(Uid::new("replica"), Some(replica)));
    step(&mut table);
    assert!(table.is_staging_sandbox(&[]) && table.is_staging_sandbox(&[address(9)]));
    assert!(!table.isolates(Direction::Ingress, address(9)));

    // Every set goes, and comes back with another member.
    let mut changed = table.plan.clone();
    for set in changed.peer_sets.values_mut() {
        set.members = [peer(SELECTORS)].into();
    }
    table.apply(&PlanUpdate {
        peer_sets: changed
            .peer_sets
            .keys()
            .map(|name| (name.clone(), None))
            .collect(),
        ..PlanUpdate::default()
    });
    table.apply(&update_between(&NodePlan::default(), &changed));
    step(&mut table);
    assert!(table.is_staging());
    commits(&mut table);
    assert!(!table.is_staging_sandbox(&[]));
    assert_fresh(&netns, &mut table);
}

#[test]
fn a_namespace_that_keeps_changing_still_gets_its_switch_and_keeps_the_base_chains_sets() {
    let netns = require!(Netns::new("restless"));
    let [mut small, large] = [1, SELECTORS].map(plan_with_selectors);
    // Only the old rules share this set of ports with `pod_to_node`.
    let ports: Ports = "53,80".parse().unwrap();
    let (uid, pod) = endpoint("large", 1, vec![(Action::Accept, Peers::Any, ports.clone())]);
    small.endpoints.insert(uid, pod);
    let mut table = Table::open(kernel(&netns), NodePlan::default(), ports).unwrap();
    table.apply(&small.as_update());
    commits(&mut table);

    let jumps = || kernel(&netns).elements("in4").unwrap();
    let before = jumps();
    let update = update_between(&small, &large);
    let has_switched = (0..40).any(|_| {
        table.apply(&update);
        step(&mut table);
        jumps() != before
    });
    assert!(has_switched && table.is_staging());
    commits(&mut table);
    assert_fresh(&netns, &mut table);
}
