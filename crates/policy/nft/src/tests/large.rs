//! Changes that take several batches, for each of which the kernel holds a bounded amount of memory.

use std::net::{IpAddr, Ipv6Addr};

use fairlead_model::address::AddressSet;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Action, Peers, Profile};
use fairlead_model::ports::Protocol;

use super::members::{SERVER, members_change, peer, plan_that_admits, set_name};
use super::ordered::{selected, tier};
use super::*;
use crate::batches::MAX_OBJECTS;
use crate::loopback::DEFAULT_SIZE;
use crate::peer_sets::is_peer_set;

const PEERS: u32 = 9000;
const STRANGER: u32 = 130_000;

/// The real kernel, with a model of its table that is checked after every batch.
struct Watched {
    kernel: Kernel,
    model: TableState,
    /// The commit with this number fails, counting from zero.
    failing_commit: Option<usize>,
    commits: usize,
    /// Whether the pod admitted the first peer, and the stranger, after each batch. Repeats are left out.
    verdicts: Vec<[bool; 2]>,
}

impl Watched {
    fn new(netns: &Netns) -> Self {
        Self {
            kernel: kernel(netns),
            model: TableState::default(),
            failing_commit: None,
            commits: 0,
            verdicts: Vec::new(),
        }
    }
}

impl Nftables for Watched {
    fn read(&mut self) -> Result<TableState, Error> {
        self.model = self.kernel.read()?;
        Ok(self.model.clone())
    }

    fn commit(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        self.commits += 1;
        if self.failing_commit == Some(self.commits - 1) {
            return Err(out_of_memory(None));
        }
        self.kernel.commit(operations)?;
        for (name, chain) in &self.model.chains {
            let is_deleted = operations.iter().any(|operation| match operation {
                Operation::DeleteChain(deleted) => deleted == name,
                other => matches!(other, Operation::DeleteTable),
            });
            let is_in_use = self.model.flags == Some(0) && chain.base.is_some() && !chain.rules.is_empty();
            assert!(!(is_deleted && is_in_use), "{name} was deleted while in use");
        }
        let mut announced = 0;
        for operation in operations {
            let before = announced_objects(&self.model, operation);
            operation.apply_to(&mut self.model);
            announced += before.abs_diff(announced_objects(&self.model, operation)).max(1);
        }
        assert!(announced <= MAX_OBJECTS, "a batch of {announced} objects");
        self.verdicts.push([0, STRANGER].map(|number| {
            let verdict = Packet::new(peer(number), SERVER, Protocol::Udp, 1).walk(&self.model, false);
            let mut sides = verdict.iter().flat_map(|(_, side)| side);
            sides.all(|side| side.allowed == Some(true))
        }));
        self.verdicts.dedup();
        Ok(())
    }

    fn send_message(&mut self, message: &Message<'_>) -> Result<(), MessageError> {
        self.kernel.send_message(message)
    }
}

/// Counts the rules or elements that the kernel would announce if the operation removed them.
fn announced_objects(state: &TableState, operation: &Operation<'_>) -> usize {
    match (operation, operation.object()) {
        (Operation::DeleteSet(_), _) => 0,
        (_, Some(name)) => {
            let rules = state.chains.get(name).map_or(0, |chain| chain.rules.len());
            rules + state.sets.get(name).map_or(0, |set| set.elements.len())
        }
        _ => state.chains.values().map(|chain| chain.rules.len()).sum(),
    }
}

/// The pod admits many peers, a block with `excepts` holes, and anyone on each of `ports` TCP ports.
fn large_plan(netns: &Netns, excepts: u16, ports: u16) -> NodePlan {
    let mut plan = plan_that_admits(netns, 0..PEERS);
    let mut cidrs: AddressSet = [parse_cidr("2001:db8::/32").unwrap()].into_iter().collect();
    for number in 1..=excepts {
        cidrs.remove(IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, number, 0, 0, 0, 0, 1)).into());
    }
    let block = Peers::Only {
        cidrs,
        sets: BTreeSet::new(),
    };
    let by_port =
        (1..=ports).map(|port| (Action::Accept, Peers::Any, Ports::one(Protocol::Tcp, port..=port)));
    let rules = [selected(), block].map(|peers| (Action::Accept, peers, Ports::Any));
    for pod in plan.endpoints.values_mut() {
        let mut profile = Profile::clone(&pod.profile);
        profile.ingress.tiers = vec![tier(rules.clone().into_iter().chain(by_port.clone()))];
        pod.profile = profile.into();
    }
    plan
}

/// Returns the update that changes only the pod's rules, so that the table is edited and not rebuilt.
fn new_rules(plan: &NodePlan) -> PlanUpdate {
    PlanUpdate {
        endpoints: plan.as_update().endpoints,
        ..PlanUpdate::default()
    }
}

/// Writes the table, checks it against the plan, and returns the verdicts that packets could meet meanwhile.
#[track_caller]
fn verdicts_during_write(table: &mut Table<Watched>) -> Vec<[bool; 2]> {
    table.kernel.verdicts.clear();
    assert!(commits(table) > 1);
    assert_eq!(table.reread(), Ok(false));
    let mut found = without_loopback_rules(table.kernel.model.clone());
    for (_, set) in found.sets.iter_mut().filter(|(name, _)| is_peer_set(name)) {
        set.definition.size = 0;
    }
    assert!(found == TableState::from(&Ruleset::of(&table.plan, &Ports::NONE)));
    table.kernel.verdicts.clone()
}

const OPEN: [bool; 2] = [true, true];
const ENFORCED: [bool; 2] = [true, false];

#[test]
fn a_hundred_excepts_take_a_hundred_and_one_intervals() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("excepts")));
    let ruleset = Ruleset::of(&large_plan(&netns, 100, 0), &Ports::NONE);
    run_with_input(netns.command("nft").args(["-f", "-"]), &ruleset.to_string());
    let loaded = kernel(&netns).read().unwrap();
    let block = loaded.sets.iter().find(|(name, _)| name.starts_with("cidrs6"));
    assert_eq!(block.unwrap().1.elements.len(), 2 * 101);
    assert!(loaded == TableState::from(&ruleset));
}

#[test]
fn a_large_table_is_loaded_changed_and_deleted_in_bounded_batches_with_one_switch() {
    let netns = require!(Netns::new("batches"));
    let mut table = table(Watched::new(&netns), &large_plan(&netns, 2100, 4100));
    assert_eq!(verdicts_during_write(&mut table), [OPEN, ENFORCED]);

    table.apply(&new_rules(&large_plan(&netns, 2101, 1)));
    assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);

    table.apply(&members_change(PEERS..2 * PEERS, 1..PEERS));
    assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);

    table.apply(&new_rules(&large_plan(&netns, 0, 4100)));
    commits(&mut table);
    assert_eq!(table.remove(), Ok(true));
    assert_eq!(kernel(&netns).read(), Ok(TableState::default()));
}

#[test]
fn a_large_table_is_repaired_in_bounded_batches_and_is_never_worse_than_it_was_found() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("repairs")));
    let mut table = table(Watched::new(&netns), &large_plan(&netns, 2100, 0));
    commits(&mut table);
    let names = &table.kernel.model.sets;
    let block = names.keys().find(|name| name.starts_with("cidrs6")).unwrap();
    let closed = [false, false];
    for (damage, verdicts) in [
        (
            format!("add element inet fairlead {block} {{ ::1 }}"),
            &[ENFORCED][..],
        ),
        (format!("flush set inet fairlead {}", set_name()), &[ENFORCED]),
        (
            format!("flush set inet fairlead {block}; flush map inet fairlead in4"),
            &[closed, ENFORCED],
        ),
        (
            "add table inet fairlead { flags dormant; }".into(),
            &[OPEN, ENFORCED],
        ),
    ] {
        netns.run(&format!("nft '{damage}'"));
        assert_eq!(table.reread(), Ok(true));
        assert_eq!(verdicts_during_write(&mut table), verdicts, "{damage}");
    }

    table.kernel.verdicts.clear();
    table.replace(&mut Stats::default()).unwrap();
    assert_eq!(table.kernel.verdicts, [ENFORCED]);
    assert_eq!(table.reread(), Ok(false));
}

#[test]
fn a_small_tables_base_chains_are_flushed_before_they_are_deleted() {
    let netns = require!(tool("nft").and_then(|_| Netns::new("unhook")));
    let plan = plan_that_admits(&netns, 0..10);
    let mut table = table(Watched::new(&netns), &plan);
    commits(&mut table);

    netns.run(
        "nft 'flush chain inet fairlead pod_to_node; delete chain inet fairlead pod_to_node
              add chain inet fairlead pod_to_node { type filter hook input priority 7; }'",
    );
    assert_eq!(table.reread(), Ok(true));
    assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);

    let mut off = plan.clone();
    off.modes.flag = Mode::Off;
    table.apply(&off.as_update());
    assert_eq!(verdicts_during_write(&mut table), [OPEN]);

    table.apply(&plan.as_update());
    commits(&mut table);
    assert_eq!(table.remove(), Ok(true));
    assert_eq!(kernel(&netns).read(), Ok(TableState::default()));
}

#[test]
fn a_set_that_outgrows_its_size_is_replaced_while_in_use() {
    let netns = require!(Netns::new("growth"));
    let mut table = table(Watched::new(&netns), &plan_that_admits(&netns, 0..10));
    commits(&mut table);
    table.apply(&members_change(10..DEFAULT_SIZE + 1, 0..0));
    assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);

    table.apply(&members_change(DEFAULT_SIZE + 1..DEFAULT_SIZE + 100, 0..0));
    assert_eq!(commits(&mut table), 0);
    assert_eq!(
        commits(&mut super::table(kernel(&netns), &table.plan)),
        0,
        "after a restart"
    );
}

#[test]
fn a_batch_that_fails_is_no_drift_and_leaves_nothing_half_prepared() {
    let netns = require!(Netns::new("interrupted"));
    let mut table = table(Watched::new(&netns), &large_plan(&netns, 0, 0));
    commits(&mut table);
    for (step, excepts) in [(0, 4100), (1, 4101), (2, 4102)] {
        let before = table.kernel.model.clone();
        table.kernel.failing_commit = Some(table.kernel.commits + step);
        table.apply(&large_plan(&netns, excepts, 0).as_update());
        assert!(table.write(&mut Stats::default()).is_err());
        assert_eq!(table.reread(), Ok(false));
        assert!(table.kernel.model == before);
        assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);
    }

    // A change that is staged fails in its second step, and the whole table is written instead.
    table.kernel.failing_commit = Some(table.kernel.commits + 1);
    table.apply(&new_rules(&large_plan(&netns, 4103, 0)));
    assert!(table.write(&mut Stats::default()).is_ok() && table.write(&mut Stats::default()).is_err());
    assert_eq!(table.reread(), Ok(false));
    assert_eq!(verdicts_during_write(&mut table), [ENFORCED]);
}

#[test]
fn a_restart_trusts_no_table_and_no_set_whose_loading_was_cut_short() {
    let netns = require!(Netns::new("cut-short"));
    let saved = plan_that_admits(&netns, 0..PEERS);
    let whole = TableState::from(&Ruleset::of(&saved, &Ports::NONE));
    let empty = TableState {
        flags: Some(0),
        ..TableState::default()
    };
    let mut crashed = kernel(&netns);
    assert!(crashed.commit(&[Operation::AddTable]).is_ok());
    let batches = crate::batches::Change::new(&empty, &whole).batches(MAX_OBJECTS);
    assert!(crashed.commit(&batches[0].operations).is_ok());

    let mut restarted = Table::open(kernel(&netns), saved, Ports::NONE).unwrap();
    assert!(restarted.is_missing());
    commits(&mut restarted);
    assert!(without_loopback_rules(crashed.read().unwrap()) == whole);

    restarted.plan.modes.flag = Mode::Off;
    restarted.apply(&restarted.plan.as_update());
    commits(&mut restarted);
    assert!(
        !restarted.is_missing(),
        "an empty table is what the mode `off` wants"
    );
}
