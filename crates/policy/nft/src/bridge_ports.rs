//! Keeps the tables that bridged pods need beside the main one. A node without such pods has none.
//!
//! `netdev fairlead` has base chains for each port, because a chain can gain a device only since Linux 6.4.
//! Removing a hook drops the packets that wait in any netfilter queue, so the chains of a pod that has gone
//! are only emptied, and are deleted many at a time.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::Instant;

use fairlead_dataplane::RetainedPeers;
use fairlead_model::Uid;
use fairlead_model::mode::Mode;
use fairlead_model::plan::{Endpoint, NodePlan, PlanUpdate};
use fairlead_model::policy::Direction;
use fairlead_model::report::{PodFault, PodReport};
use fairlead_netlink::{NetlinkFamily, Socket, route};

use crate::denials::{CounterReader, DenialCounter};
use crate::diff::{self, Operation};
use crate::enforcer::Stats;
use crate::kernel::{Kernel, Nftables, TableId};
use crate::ruleset::BridgePort;
use crate::ruleset::flow_chains::Reporting;
use crate::state::{BaseChain, ChainState, TableState};
use crate::uapi::{NF_ACCEPT, NF_NETDEV_EGRESS};
use crate::{Error, Ruleset, probe};

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

const FEATURE: &str = "nf_tables with the netdev family (CONFIG_NF_TABLES_NETDEV) for pods on a bridge";
const MAX_UNUSED_CHAINS: usize = 128;

#[derive(Default)]
pub(crate) struct BridgePorts {
    /// The pods or the node's links may have changed.
    pub is_outdated: bool,
    pub may_have_drifted: bool,
    pub counters_changed: bool,
    /// Denied flows are not logged for the record, because of this refusal.
    pub unlogged: Option<Error>,
    /// The ports for which the tables were last written, and whether the node's mode was `off`.
    written: Option<(Vec<BridgePort>, bool)>,
    /// The write failed, which leaves these pods unenforced.
    failure: Option<(BTreeSet<Uid>, Error)>,
    /// A tc filter takes these pods' packets past their ports' hooks.
    redirected: BTreeSet<Uid>,
    /// One of those pods is not exempt from the source check, and can pass for any peer.
    forgery: Option<Error>,
    /// The kernel refused the tables that tag redirected packets.
    is_physdev_refused: bool,
    has_unsynced_sets: bool,
    has_egress_hook: Option<bool>,
    counters: BTreeSet<DenialCounter>,
    denied: CounterReader,
}

impl BridgePorts {
    /// A change of peers matters only for the bridged pods themselves, or if it ends a doubt.
    pub fn note_update(&mut self, update: &PlanUpdate) {
        let ports = self.written.as_ref().map_or(&[][..], |(ports, _)| ports);
        let is_bridged = |address: &IpAddr| ports.iter().any(|port| port.addresses.contains(address));
        let mut changes = update.peer_sets.values().flatten();
        self.is_outdated |= !update.is_only_of_peers()
            || (ports.iter().any(BridgePort::depends_on_peers)
                && (self.has_unsynced_sets
                    || changes.any(|change| {
                        !change.synced || change.added.iter().chain(&change.removed).any(is_bridged)
                    })));
    }

    /// A kernel that lacks a feature is no error here, so that pods still start. [`Self::check`] reports it.
    pub fn converge(
        &mut self,
        kernel: &mut Kernel,
        plan: &NodePlan,
        retained: &RetainedPeers,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let is_first = self.written.is_none() && self.failure.is_none();
        if !(self.is_outdated || self.may_have_drifted || is_first) {
            return Ok(());
        }
        // A link can go between the listing and the commit, and a kernel may be unable to count or log.
        let mut write = |reporting| self.write(kernel, plan, retained, reporting, stats);
        let result = write(Reporting::CountersAndFlows)
            .or_else(|_| write(Reporting::CountersAndFlows))
            .or_else(|_| write(Reporting::Counters))
            .or_else(|_| write(Reporting::Nothing));
        self.may_have_drifted = false;
        self.has_unsynced_sets = plan.peer_sets.values().any(|set| !set.synced);
        self.find_unchecked_pods(plan);
        let blocking = result.or_else(|error| match error {
            Error::Feature { .. } => Ok(()),
            error => Err(error),
        });
        self.is_outdated = blocking.is_err();
        blocking
    }

    /// Fails if the last write did, which is then tried again.
    pub fn check(&mut self) -> Result<(), Error> {
        self.is_outdated |= self.failure.is_some();
        self.failure
            .as_ref()
            .map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub fn error_for(&self, pod: &Uid) -> Option<&Error> {
        let (pods, error) = self.failure.as_ref()?;
        pods.contains(pod).then_some(error)
    }

    /// Returns why an isolated pod is open, if it can forge its source or be reached with a forged one.
    pub fn forgery_against(&self, uid: &Uid, pod: &Endpoint) -> Option<&Error> {
        let is_reachable = !pod.links.is_empty() && pod.profile[Direction::Ingress].can_deny();
        self.forgery
            .as_ref()
            .filter(|_| is_reachable || self.redirected.contains(uid))
    }

    pub fn redirected_pods(&self, plan: &NodePlan) -> impl Iterator<Item = PodReport> {
        self.redirected.iter().filter_map(|uid| {
            Some(PodReport {
                uid: uid.clone(),
                pod: plan.endpoints.get(uid)?.pod.clone(),
                fault: PodFault::Outranked,
                message:
                    "a tc filter redirects its packets ahead of its bridge port's rules, as the annotation \
                    kubernetes.io/egress-bandwidth does, so their source addresses are not fully checked"
                        .into(),
            })
        })
    }

    pub fn take_denied_packets(
        &mut self,
        kernel: &mut Kernel,
        logged: BTreeSet<DenialCounter>,
        now: Instant,
    ) -> Vec<(DenialCounter, u64)> {
        self.counters_changed = false;
        self.denied
            .increases(self.counters.clone(), logged, now, |counter| {
                kernel.with_table(TableId::PORTS, |kernel| kernel.packets(&counter.chain()).ok())
            })
    }

    fn write(
        &mut self,
        kernel: &mut Kernel,
        plan: &NodePlan,
        retained: &RetainedPeers,
        reporting: Reporting,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let ports = Self::list_ports(plan, retained)
            .map_err(|cause| Error::new("list the bridges' ports", &cause, None))?;
        let wanted = (ports, plan.modes.of_node() == Mode::Off);
        let is_unchanged = self.written.as_ref() == Some(&wanted);
        if is_unchanged && !self.may_have_drifted && !self.is_physdev_refused {
            return Ok(());
        }
        let (ports, is_off) = &wanted;
        let commits_before = stats.commits;
        if let Err(error) = self.write_tables(kernel, ports, *is_off, reporting, stats) {
            let pods = ports.iter().map(|port| port.pod.clone()).collect();
            self.failure = Some((pods, error.clone()));
            self.written = None;
            return Err(error);
        }
        if is_unchanged && stats.commits > commits_before {
            tracing::warn!("the nftables chains of bridged pods were missing or changed; they are restored");
            stats.repairs += 1;
        }
        self.written = Some(wanted);
        let refusal = self.failure.take().map(|(_, error)| error);
        self.unlogged = refusal.filter(|_| reporting != Reporting::CountersAndFlows);
        Ok(())
    }

    fn find_unchecked_pods(&mut self, plan: &NodePlan) {
        self.redirected.clear();
        self.forgery = None;
        let ports = self.written.iter().flat_map(|(ports, _)| ports);
        for port in ports.filter(|port| port.is_redirected && port.is_enforced()) {
            // Even with the tags, its VLAN 0 frames pass no hook of ours on their way to a neighbour.
            self.redirected.insert(port.pod.clone());
            if let Some(pod) = plan.endpoints.get(&port.pod).filter(|_| port.checks_sources()) {
                self.forgery = Some(Error::Bypass(format!(
                    "the bridged pod {} can send from any address, because a tc filter takes its packets past \
                     the source check; remove its annotation kubernetes.io/egress-bandwidth",
                    pod.pod
                )));
            }
        }
    }

    fn list_ports(plan: &NodePlan, retained: &RetainedPeers) -> io::Result<Vec<BridgePort>> {
        if plan.endpoints.values().all(|pod| pod.links.is_empty()) {
            return Ok(Vec::new());
        }
        let mut socket = Socket::open(NetlinkFamily::Route)?;
        let links = route::links(&mut socket)?;
        let mut ports = BridgePort::all(plan, retained, &links);
        // Only an ifb device hands packets back, and most nodes have none.
        if links.iter().any(|link| link.kind.as_deref() == Some("ifb")) {
            for port in &mut ports {
                port.is_redirected = route::redirects_ingress(&mut socket, port.link)?;
            }
        }
        Ok(ports)
    }

    fn write_tables(
        &mut self,
        kernel: &mut Kernel,
        ports: &[BridgePort],
        is_off: bool,
        reporting: Reporting,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let has_egress_hook = ports.is_empty() || self.has_egress_hook(kernel)?;
        let mut wanted = TableState::from(&Ruleset::of_bridge_ports(ports, has_egress_hook, reporting));
        let written = kernel.with_table(TableId::PORTS, |kernel| {
            let installed = kernel.read()?;
            // What the counters hold already belongs to an earlier run.
            if self.counters.is_empty() {
                self.denied
                    .increases(counters(&installed), BTreeSet::new(), Instant::now(), |counter| {
                        kernel.packets(&counter.chain()).ok()
                    });
            }
            if !is_off {
                keep_unused_chains(&installed, &mut wanted);
            }
            commit(kernel, &installed, &wanted, stats)
        });
        written.map_err(|error| match error {
            Error::Feature { attempt, cause, .. } => Error::Feature {
                attempt,
                cause,
                feature: FEATURE,
            },
            error => error,
        })?;
        self.counters = counters(&wanted);
        self.counters_changed = true;

        let tags = TableState::from(&Ruleset::of_redirected_ports(ports));
        let was_refused = std::mem::take(&mut self.is_physdev_refused);
        for table in [TableId::REDIRECTED4, TableId::REDIRECTED6] {
            let written = kernel.with_table(table, |kernel| {
                let installed = kernel.read()?;
                commit(kernel, &installed, &tags, stats)
            });
            match written {
                Err(error) if !tags.chains.is_empty() => {
                    if !was_refused {
                        tracing::warn!(
                            "cannot write the table {table}, which needs nft_compat and xt_physdev: {error}"
                        );
                    }
                    self.is_physdev_refused = true;
                }
                written => written?,
            }
        }

        let fallback = Ruleset::of_closed_bridges(if has_egress_hook { &[] } else { ports });
        kernel.with_table(TableId::BRIDGES, |kernel| {
            let installed = kernel.read()?;
            commit(kernel, &installed, &TableState::from(&fallback), stats)
        })
    }

    fn has_egress_hook(&mut self, kernel: &mut Kernel) -> Result<bool, Error> {
        if let Some(known) = self.has_egress_hook {
            return Ok(known);
        }
        let chain = BaseChain {
            kind: "filter".into(),
            hook: NF_NETDEV_EGRESS,
            priority: 0,
            policy: NF_ACCEPT.cast_unsigned(),
            device: Some("lo".into()),
        };
        let operations = [Operation::AddTable, Operation::AddChain("to_lo", Some(&chain))];
        let has_it = match kernel.with_table(TableId::PORTS, |kernel| {
            kernel.dry_run(probe::SCRATCH_TABLE, &operations)
        }) {
            Ok(()) => true,
            Err(Error::Feature { .. }) => false,
            Err(error) => return Err(error),
        };
        Ok(*self.has_egress_hook.insert(has_it))
    }
}

/// A table that must be replaced keeps none, because their links may be gone.
fn keep_unused_chains(installed: &TableState, wanted: &mut TableState) {
    let mut unused = Vec::new();
    for (name, chain) in &installed.chains {
        match wanted.chains.get(name) {
            Some(new) if new.base != chain.base => return,
            None if BridgePort::is_its_chain(name) => {
                let accepts = |base: &BaseChain| base.policy == NF_ACCEPT.cast_unsigned();
                if chain.base.as_ref().is_some_and(accepts) {
                    let base = chain.base.clone();
                    unused.push((
                        name.clone(),
                        ChainState {
                            base,
                            ..ChainState::default()
                        },
                    ));
                }
            }
            _ => {}
        }
    }
    if installed.flags == wanted.flags && unused.len() <= MAX_UNUSED_CHAINS {
        wanted.chains.extend(unused);
    }
}

/// A table with no chains is deleted.
pub(crate) fn commit(
    kernel: &mut Kernel,
    installed: &TableState,
    wanted: &TableState,
    stats: &mut Stats,
) -> Result<(), Error> {
    let operations = match (wanted.chains.is_empty(), installed.flags) {
        (true, None) => Vec::new(),
        (true, Some(_)) => vec![Operation::DeleteTable],
        (false, _) => diff::difference(installed, wanted),
    };
    if operations.is_empty() {
        return Ok(());
    }
    let result = kernel.commit(&operations).map_err(|rejection| rejection.error);
    stats.commits += u64::from(result.is_ok());
    stats.failed_commits += u64::from(result.is_err());
    result
}

fn counters(table: &TableState) -> BTreeSet<DenialCounter> {
    table
        .chains
        .keys()
        .filter_map(|name| DenialCounter::of_chain(name))
        .collect()
}
