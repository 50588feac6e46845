//! Members of peer sets, which change with no commit.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::ops::Range;

use fairlead_model::address::Family;
use fairlead_model::plan::{Action, DefaultAction, Filter, MemberChange, PlanUpdate};
use fairlead_testkit::arbitrary::plans;
use fairlead_testkit::pods::{Host, PodNetwork, Topology};

use super::ordered::{flow_of, selected, selector, tier};
use super::packets::plan_with_ingress;
use super::tiers::short_and_long_plans;
use super::*;
use crate::batches::Change;
use crate::loopback::{BASE_CHAIN, DEFAULT_SIZE, SetWriter};
use crate::peer_sets::peer_set_name;
use crate::state::{Element, SetDefinition, octets};

pub(super) const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

pub(super) fn peer(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number).into()
}

/// A pod at [`SERVER`] admits these peers.
pub(super) fn plan_that_admits(netns: &Netns, peers: Range<u32>) -> NodePlan {
    let filter = Filter {
        tiers: vec![tier([(Action::Accept, selected(), Ports::Any)])],
        otherwise: DefaultAction::Deny,
    };
    let mut plan = plan_with_ingress(&Host::new(netns, [SERVER]), filter);
    let set = PeerSet {
        synced: true,
        members: peers.map(peer).collect(),
    };
    plan.peer_sets.insert(selector(), set);
    plan
}

pub(super) fn members_change(added: Range<u32>, removed: Range<u32>) -> PlanUpdate {
    let change = MemberChange {
        synced: true,
        added: added.map(peer).collect(),
        removed: removed.map(peer).collect(),
    };
    PlanUpdate {
        peer_sets: [(selector(), Some(change))].into(),
        ..PlanUpdate::default()
    }
}

pub(super) fn set_name() -> String {
    peer_set_name(&selector(), Family::V4, Action::Accept)
}

/// Returns the counts of messages that worked, of those that failed, and of commits.
fn write(table: &mut Table<Kernel>, update: &PlanUpdate) -> [u64; 3] {
    let mut stats = Stats::default();
    table.apply(update);
    table.write(&mut stats).unwrap();
    [stats.messages, stats.failed_messages, stats.commits]
}

fn installed(netns: &Netns, peers: Range<u32>) -> Table<Kernel> {
    let mut table = table(kernel(netns), &plan_that_admits(netns, peers));
    commits(&mut table);
    table
}

#[track_caller]
fn assert_members(netns: &Netns, peers: Range<u32>) {
    let found = kernel(netns).read().unwrap().sets[&set_name()].addresses();
    assert_eq!(found, peers.map(peer).collect());
}

#[test]
fn members_come_and_go_and_come_back_before_the_kernel_has_collected_them() {
    let netns = require!(Netns::new("members"));
    let mut table = installed(&netns, 0..3000);
    for _ in 0..3 {
        assert_eq!(
            write(&mut table, &members_change(3000..3002, 0..1000)),
            [1002, 0, 0]
        );
        assert_members(&netns, 1000..3002);
        assert_eq!(
            write(&mut table, &members_change(0..1000, 3000..3002)),
            [1002, 0, 0]
        );
        assert_eq!(table.reread(), Ok(false));
    }

    let mut restarted = super::table(kernel(&netns), &table.plan);
    assert_eq!(
        write(&mut restarted, &members_change(3000..3001, 0..0)),
        [1, 0, 0]
    );
}

#[test]
fn only_a_message_from_the_node_with_the_secret_changes_a_set() {
    let network = require!(PodNetwork::new(Topology::Routed));
    let node = network.node.netns();
    let pod = network.pod(1);
    let _table = installed(node, 0..1);
    let writer = SetWriter::new(&kernel(node).read().unwrap()).unwrap();
    let set = set_name();
    let element = Element::new(octets(peer(1)));
    let message = writer.message(&set, &element, true).unwrap();
    let socket = |netns: &Netns| netns.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();

    for position in [0, 15] {
        let mut guess = message.payload.clone();
        guess[position] ^= 1;
        socket(node).send_to(&guess, message.destination).unwrap();
    }
    let node_address = (network.node.addresses()[0], message.destination.port());
    let from_pod = socket(pod.netns());
    from_pod.send_to(&message.payload, node_address).unwrap();
    from_pod.send_to(&message.payload, message.destination).unwrap();
    assert_members(node, 0..1);

    assert!(
        socket(node)
            .send_to(&message.payload, message.destination)
            .is_err()
    );
    assert_members(node, 0..2);
}

#[test]
fn a_message_that_another_program_drops_becomes_a_commit() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("dropped")));
    let mut table = installed(&netns, 0..2);
    netns.run(
        "nft 'table ip other { chain c { type filter hook output priority -500; udp dport 9 drop; }; }'",
    );
    assert_eq!(write(&mut table, &members_change(2..4, 0..0)), [0, 1, 1]);
    assert_eq!(write(&mut table, &members_change(0..0, 0..1)), [0, 1, 1]);
    assert_members(&netns, 1..4);

    netns.run("nft delete table ip other");
    assert_eq!(write(&mut table, &members_change(4..5, 0..0)), [1, 0, 0]);
    assert_eq!(table.reread(), Ok(false));
}

#[test]
fn a_message_that_no_rule_takes_becomes_a_commit_and_its_secret_is_replaced() {
    let netns = require!(Netns::new("no-rule"));
    let mut table = installed(&netns, 0..2);
    let mut other = kernel(&netns);
    let first_rules = other.read().unwrap().chains[BASE_CHAIN].clone();
    assert!(other.commit(&[Operation::FlushChain(BASE_CHAIN)]).is_ok());
    assert_eq!(write(&mut table, &members_change(2..3, 0..1)), [0, 1, 1]);
    assert_members(&netns, 1..3);

    assert_eq!(table.reread(), Ok(true));
    assert_eq!(commits(&mut table), 1);
    assert_ne!(other.read().unwrap().chains[BASE_CHAIN], first_rules);
    assert_eq!(write(&mut table, &members_change(3..4, 0..0)), [1, 0, 0]);
}

#[test]
fn a_full_set_fails_the_write_until_it_is_repaired() {
    let netns = require!(Netns::new("full"));
    let mut table = installed(&netns, 0..1);
    let intruders: Vec<_> = (2..=DEFAULT_SIZE)
        .map(|n| Element::new(octets(peer(n))))
        .collect();
    let set = set_name();
    for chunk in intruders.chunks(4000) {
        let fill = Operation::AddElements(&set, chunk.iter().collect());
        assert!(kernel(&netns).commit(&[fill]).is_ok());
    }
    let mut stats = Stats::default();
    table.apply(&members_change(1..2, 0..0));
    assert!(table.write(&mut stats).is_err());
    assert_eq!((stats.messages, stats.failed_messages), (0, 1));

    assert_eq!(table.reread(), Ok(true));
    commits(&mut table);
    assert_members(&netns, 0..2);
}

/// The first release's sets are static, and no rule writes them.
#[test]
fn an_upgrade_keeps_the_members_of_static_sets_until_they_are_synced() {
    for peers in [0..10, 0..9000] {
        let netns = require!(Netns::new("upgrade"));
        let mut plan = plan_that_admits(&netns, peers.clone());
        let mut old = TableState::from(&Ruleset::of(&plan, &Ports::NONE));
        for (_, set) in old.sets.iter_mut().filter(|(name, _)| name.starts_with("pods")) {
            set.definition.flags &= !SetDefinition::DYNAMIC;
        }
        assert!(kernel(&netns).commit(&diff::replacement(&old)).is_ok());

        plan.peer_sets.insert(selector(), PeerSet::default());
        let mut table = table(kernel(&netns), &plan);
        commits(&mut table);
        assert_members(&netns, peers.clone());
        assert_eq!(write(&mut table, &members_change(1..peers.end, 0..0)), [1, 0, 0]);
        assert_members(&netns, 1..peers.end);
    }
}

/// Takes the steps from one plan's table to another's, and checks after each that nothing passes that both
/// plans deny. Returns `false` if there is no such way.
fn takes_safe_steps(
    old: &NodePlan,
    new: &NodePlan,
    steps: impl Fn(Change<'_>) -> Option<Vec<Vec<Operation<'_>>>>,
) -> bool {
    let [mut old_rules, mut new_rules] = [old, new].map(|plan| Ruleset::of(plan, &Ports::NONE));
    let [have, want] = [&old_rules, &new_rules].map(TableState::from);
    let mut denied: Vec<_> = plans::probes(old).iter().map(flow_of).collect();
    denied.retain(|flow| !old_rules.allows(flow) && !new_rules.allows(flow));
    let Some(steps) = steps(Change::new(&have, &want)) else {
        return false;
    };
    let mut state = have.clone();
    for step in steps {
        for operation in &step {
            operation.apply_to(&mut state);
        }
        if step.iter().all(|operation| operation.elements().is_none()) {
            continue;
        }
        let has_switched = ["in4", "out4"]
            .iter()
            .all(|map| state.sets[*map] == want.sets[*map]);
        let rules = if has_switched {
            &mut new_rules
        } else {
            &mut old_rules
        };
        for (name, set) in &mut rules.sets {
            if let Set::Peers(_, members) = set {
                *members = state.sets[name]
                    .elements
                    .iter()
                    .filter_map(Element::address)
                    .collect();
            }
        }
        let opened = denied.iter().find(|flow| rules.allows(flow));
        assert!(opened.is_none(), "{opened:?} after {step:?}");
    }
    assert_eq!(state, want);
    true
}

#[test]
fn no_step_of_a_change_to_rules_and_members_allows_what_both_plans_deny() {
    for pair in short_and_long_plans(15).windows(2) {
        takes_safe_steps(&pair[0], &pair[1], |change| {
            Some(
                change
                    .batches(1)
                    .into_iter()
                    .map(|batch| batch.operations)
                    .collect(),
            )
        });
    }
}

#[test]
fn no_message_allows_what_both_plans_deny_when_a_peer_changes_all_its_sets() {
    for old in short_and_long_plans(10) {
        let owners = old.owners();
        let addresses = POD_ADDRESSES.into_iter().map(arbitrary::address);
        let remote = addresses.filter(|address| !owners.contains_key(address));
        for peers in [
            remote.take(3).collect(),
            BTreeSet::from_iter(owners.keys().copied()),
        ] {
            let mut new = old.clone();
            for set in new.peer_sets.values_mut() {
                set.members = &set.members ^ &peers;
            }
            let has_no_commit = takes_safe_steps(&old, &new, |change| {
                let members = change.by_member()?;
                Some(members.into_iter().map(|member| vec![member]).collect())
            });
            assert!(has_no_commit);
        }
    }
}

#[test]
fn a_pod_has_peer_sets_only_in_its_own_and_its_nodes_families() {
    let netns = require!(Netns::new("families"));
    let mut plan = plan_that_admits(&netns, 0..1);
    let families = |plan: &NodePlan| {
        let sets = Ruleset::of(plan, &Ports::NONE).sets;
        Vec::from_iter(
            sets.keys()
                .filter_map(|name| name.strip_prefix("pods")?.chars().next()),
        )
    };
    assert_eq!(families(&plan), ['4']);
    plan.node_addresses.insert(arbitrary::address("2001:db8::1"));
    assert_eq!(families(&plan), ['4', '6']);
}
