//! Tests of the table against the real kernel, each in a network namespace of its own.

mod domain_names;
mod flow_log;
mod flows;
mod large;
mod long_tiers;
mod many_policies;
mod members;
mod ordered;
mod packets;
mod staging;
mod tiers;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use fairlead_model::address::parse_cidr;
use fairlead_model::plan::{NodePlan, PeerSet, PlanUpdate};
use fairlead_model::policy::Direction;
use fairlead_model::ports::Ports;
use fairlead_model::{Change, Uid};
use fairlead_policy_engine::Index;
use fairlead_testkit::arbitrary::{self, OUTSIDE_ADDRESSES, POD_ADDRESSES, World};
use fairlead_testkit::{Netns, require, run_with_input, tool};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::conntrack::FlowTuple;
use crate::diff::{self, Operation};
use crate::enforcer::{Stats, Table};
use crate::kernel::{Kernel, MessageError, Nftables, Rejection};
use crate::live::Packet;
use crate::loopback::{self, Message};
use crate::ruleset::Set;
use crate::state::TableState;
use crate::{Error, NodeAddresses, Ruleset};

fn plan_of(world: &World) -> NodePlan {
    fairlead_policy_engine::compile(world.changes(), &BTreeSet::new()).unwrap()
}

fn kernel(netns: &Netns) -> Kernel {
    netns.enter(Kernel::open).unwrap()
}

fn table<K: Nftables>(kernel: K, plan: &NodePlan) -> Table<K> {
    let mut table = Table::open(kernel, NodePlan::default(), Ports::NONE).unwrap();
    table.apply(&plan.as_update());
    table
}

fn commits(table: &mut Table<impl Nftables>) -> u64 {
    let mut stats = Stats::default();
    table.write(&mut stats).unwrap();
    while table.has_steps_left() {
        table.write(&mut stats).unwrap();
    }
    stats.commits
}

/// A [`Ruleset`] does not have these rules.
fn without_loopback_rules(mut state: TableState) -> TableState {
    state.sets.remove(loopback::DISPATCH_MAP);
    state.chains.remove(loopback::BASE_CHAIN);
    state
        .chains
        .retain(|name, _| !name.starts_with(loopback::CHAIN_PREFIX));
    state
}

fn out_of_memory(object: Option<&str>) -> Rejection {
    Rejection {
        error: Error::new("write", &io::ErrorKind::OutOfMemory.into(), None),
        object: object.map(Into::into),
    }
}

#[test]
fn edits_add_up_to_a_fresh_table_that_reads_back_as_written() {
    let netns = require!(Netns::new("edits"));
    proptest!(arbitrary::seeded(25), |(mut world in arbitrary::world(), history in vec(arbitrary::change(), 0..12))| {
        let mut index = Index::default();
        for change in world.changes() {
            index.apply(change);
        }
        let mut table = Table::open(kernel(&netns), NodePlan::default(), Ports::NONE).unwrap();
        table.apply(&index.flush().unwrap());
        for change in history {
            assert!(commits(&mut table) <= 1);
            world.apply(change.clone());
            index.apply(change);
            if let Some(update) = index.flush() {
                table.apply(&update);
            }
        }
        commits(&mut table);
        assert_eq!(kernel(&netns).read().map(without_loopback_rules), Ok(TableState::from(&Ruleset::of(&plan_of(&world), &Ports::NONE))));
        assert_eq!(table.reread(), Ok(false));
    });
}

#[test]
fn every_write_leaves_a_fresh_table_however_many_updates_it_gathers_and_whatever_was_removed() {
    let netns = require!(Netns::new("gathers"));
    let rounds = vec((vec(arbitrary::change(), 1..5), prop::bool::weighted(0.1)), 1..10);
    proptest!(arbitrary::seeded(40), |(world in arbitrary::world(), rounds in rounds)| {
        let mut index = Index::default();
        for change in world.changes() {
            index.apply(change);
        }
        let mut reader = kernel(&netns);
        _ = reader.commit(&[Operation::DeleteTable]);
        let mut table = Table::open(kernel(&netns), NodePlan::default(), Ports::NONE).unwrap();
        table.apply(&index.flush().unwrap());
        commits(&mut table);
        for (changes, is_tampered_with) in rounds {
            for change in changes {
                index.apply(change);
                if let Some(update) = index.flush() {
                    table.apply(&update);
                }
            }
            if is_tampered_with {
                let state = reader.read().unwrap();
                let flushes: Vec<_> = state.chains.keys().map(|name| Operation::FlushChain(name)).collect();
                assert!(reader.commit(&flushes).is_ok());
                assert_eq!(table.reread(), Ok(!flushes.is_empty()));
            }
            assert!(commits(&mut table) <= 1);
            assert_eq!(reader.read().map(without_loopback_rules), Ok(TableState::from(&Ruleset::of(&table.plan, &Ports::NONE))));
            assert_eq!(table.reread(), Ok(false));
        }
    });
}

#[test]
fn a_restart_writes_nothing_before_or_after_remote_pods_and_namespaces_are_in() {
    let netns = require!(Netns::new("restart"));
    proptest!(arbitrary::seeded(40), |(world in arbitrary::world())| {
        let whole = plan_of(&world);
        commits(&mut table(kernel(&netns), &whole));

        let mut restarted = Table::open(kernel(&netns), whole.clone(), Ports::NONE).unwrap();
        assert_eq!(commits(&mut restarted), 0, "from the saved plan");
        let mut partial = world.clone();
        partial.apply(Change::RemotePodsUnwatched);
        let mut index = Index::default();
        let lists = partial.changes().into_iter().filter(|change| !matches!(change, Change::Namespaces(_)));
        for change in lists {
            index.apply(change);
        }
        restarted.plan = NodePlan::default();
        restarted.apply(&index.flush().unwrap());
        assert_eq!(commits(&mut restarted), 0, "from local pods alone");
        for change in world.changes() {
            index.apply(change);
        }
        if let Some(update) = index.flush() {
            restarted.apply(&update);
        }
        assert_eq!(commits(&mut restarted), 0, "from all pods");
    });
}

#[test]
fn a_retained_membership_does_not_pass_on_with_a_local_address() {
    let netns = require!(Netns::new("successor"));
    proptest!(arbitrary::seeded(40), |(world in arbitrary::world())| {
        let saved = plan_of(&world);
        commits(&mut table(kernel(&netns), &saved));
        let mut restarted = Table::open(kernel(&netns), saved.clone(), Ports::NONE).unwrap();
        let mut live = saved.clone();
        live.endpoints = live.endpoints.into_iter().map(|(uid, pod)| (Uid::new(&format!("successor of {uid}")), pod)).collect();
        for set in live.peer_sets.values_mut() {
            *set = PeerSet::default();
        }
        restarted.plan = NodePlan::default();
        restarted.apply(&live.as_update());
        commits(&mut restarted);
        let installed = kernel(&netns).read().unwrap();
        let sets = installed.sets.iter().filter(|(name, _)| name.starts_with("pods"));
        let kept: BTreeSet<_> = sets.flat_map(|(_, set)| set.elements.iter()).filter_map(|element| element.address()).collect();
        let members = saved.peer_sets.values().flat_map(|set| set.members.iter().copied());
        assert_eq!(kept, members.filter(|address| !saved.owners().contains_key(address)).collect());
    });
}

proptest! {
    #![proptest_config(arbitrary::seeded(15))]

    #[test]
    fn walking_the_expressions_agrees_with_the_typed_rules(world in arbitrary::world()) {
        let ruleset = Ruleset::of(&plan_of(&world), &Ports::NONE);
        let state = TableState::from(&ruleset);
        let addresses = || POD_ADDRESSES.into_iter().chain(OUTSIDE_ADDRESSES).map(arbitrary::address);
        let pairs = addresses().flat_map(|a| addresses().map(move |b| (a, b))).filter(|(a, b)| a.is_ipv4() == b.is_ipv4());
        for ((client, server), (protocol, port)) in pairs.flat_map(|pair| arbitrary::services().map(move |service| (pair, service))) {
            let sides = Packet::new(client, server, protocol, port).walk(&state, false);
            let allowed = sides.iter().all(|(_, side)| side.as_ref().is_none_or(|verdict| verdict.allowed.unwrap()));
            assert_eq!(allowed, ruleset.allows(&FlowTuple { client, server, protocol: protocol.number(), port, was_learned: false }), "{sides:?}");
        }
    }
}

#[test]
fn the_text_loads_as_the_very_same_expressions() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("text")));
    proptest!(arbitrary::seeded(15), |(world in arbitrary::world())| {
        let node: NodeAddresses = ["127.0.0.0/8", "192.0.2.1/32", "2001:db8::1/128"].map(|cidr| parse_cidr(cidr).unwrap()).into_iter().collect();
        let ruleset = Ruleset::of(&plan_of(&world), &"53/udp,80,443".parse().unwrap()).with_node_addresses(&node);
        run_with_input(netns.command("nft").args(["-f", "-"]), &ruleset.to_string());
        let loaded = kernel(&netns).read().unwrap();
        let wanted = TableState::from(&ruleset);
        assert_eq!(diff::difference(&loaded, &wanted), []);
    });
}

/// The real kernel, except that it has no memory for the sets and chains whose names start thus.
struct NoMemoryFor(&'static str, Kernel);

impl Nftables for NoMemoryFor {
    fn read(&mut self) -> Result<TableState, Error> {
        self.1.read()
    }

    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        match operations
            .iter()
            .filter_map(Operation::adds_to)
            .find(|name| name.starts_with(self.0))
        {
            None => self.1.commit(operations),
            name => Err(out_of_memory(name)),
        }
    }

    fn send_message(&mut self, message: &Message<'_>) -> Result<(), MessageError> {
        self.1.send_message(message)
    }
}

#[test]
fn pods_stay_isolated_and_keep_their_other_allows_when_the_kernel_refuses_a_set() {
    let netns = require!(Netns::new("refusal"));
    proptest!(arbitrary::seeded(15), |(world in arbitrary::world())| {
        let plan = plan_of(&world);
        prop_assume!((1..8).contains(&plan.peer_sets.len()));
        let mut table = table(NoMemoryFor("pods", kernel(&netns)), &plan);
        table.replace(&mut Stats::default()).unwrap();

        let installed = without_loopback_rules(kernel(&netns).read().unwrap());
        let whole = Ruleset::of(&plan, &Ports::NONE);
        assert!(installed.sets.keys().eq(whole.sets.keys().filter(|name| !name.starts_with("pods"))));
        let degraded = &table.degraded.as_ref().unwrap().0;
        for (uid, pod) in &plan.endpoints {
            assert_eq!(degraded.contains(uid), pod.profile.peer_sets().next().is_some());
            for (direction, address) in Direction::BOTH.iter().flat_map(|direction| pod.addresses.iter().map(move |ip| (direction, ip))) {
                assert_eq!(table.isolates(*direction, *address), whole.chain_of(uid, *direction).is_some());
            }
        }
    });
}

/// The real kernel, except that it takes no write while the flag is set.
struct Failing<'a>(Kernel, &'a Cell<bool>);

impl Nftables for Failing<'_> {
    fn read(&mut self) -> Result<TableState, Error> {
        self.0.read()
    }

    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        if !self.1.get() {
            return self.0.commit(operations);
        }
        Err(out_of_memory(None))
    }

    fn send_message(&mut self, message: &Message<'_>) -> Result<(), MessageError> {
        self.0.send_message(message)
    }
}

#[test]
fn a_replacement_that_fails_loses_no_change() {
    let netns = require!(Netns::new("failing"));
    let fails = Cell::new(false);
    proptest!(arbitrary::seeded(40), |(world in arbitrary::world(), history in vec(arbitrary::change(), 1..12))| {
        let mut index = Index::default();
        for change in world.changes() {
            index.apply(change);
        }
        let mut reader = kernel(&netns);
        _ = reader.commit(&[Operation::DeleteTable]);
        let mut table = Table::open(Failing(kernel(&netns), &fails), NodePlan::default(), Ports::NONE).unwrap();
        table.apply(&index.flush().unwrap());
        commits(&mut table);
        for change in history {
            index.apply(change);
            if let Some(update) = index.flush() {
                table.apply(&update);
            }
            fails.set(true);
            assert!(table.replace(&mut Stats::default()).is_err());
            fails.set(false);
            commits(&mut table);
            assert_eq!(reader.read().map(without_loopback_rules), Ok(TableState::from(&Ruleset::of(&table.plan, &Ports::NONE))));
        }
    });
}

#[test]
fn a_rule_that_the_kernel_cannot_run_names_the_missing_feature() {
    let netns = require!(Netns::new("feature"));
    let mut wanted = TableState::from(&Ruleset::of(&NodePlan::default(), &Ports::NONE));
    // This kernel has the module, so the rule gains an expression that no kernel has.
    let rules = Arc::make_mut(&mut wanted.chains.get_mut("exempt").unwrap().rules);
    let rule = rules
        .iter_mut()
        .find(|rule| rule.expressions()[0].name == "ct")
        .unwrap();
    let mut expressions = rule.expressions();
    expressions[1].name = "absent".into();
    *rule = expressions.into_iter().collect();
    let error = kernel(&netns)
        .commit(&diff::replacement(&wanted))
        .err()
        .unwrap()
        .error
        .to_string();
    assert!(
        error.contains("chain exempt") && error.contains("the kernel needs nft_ct"),
        "{error}"
    );
}
