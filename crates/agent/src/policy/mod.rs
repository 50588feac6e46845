//! The policy role: changes go through the index to the HNS reconciler, whose calls run on
//! threads of their own. This loop never waits for HNS, the disk or the API server.

mod peer_watch;
mod reporter;
mod saved;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairlead_hns::{Done, Hcn, Options, Reconciler};
use fairlead_model::Change;
use fairlead_model::ports::Ports;
use fairlead_policy::{Index, Pending};
use fairlead_source::manifests::FirstLoad;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::peer_watch::PeerWatch;
use self::reporter::Reporter;
use self::saved::Saver;
use crate::RoleContext;
use crate::inputs::Inputs;
use crate::status::RoleStatus;

/// So that a flood of changes cannot keep the loop from HNS.
const CHANGES_AT_ONCE: usize = 1024;

#[derive(Clone, Debug)]
pub struct PolicyConfig {
    /// Counted as the node's, beside those that Kubernetes reports.
    pub more_node_addresses: BTreeSet<IpAddr>,
    pub allow_to_node: Ports,
    pub peer_coalesce: Duration,
    pub peer_watch_linger: Duration,
    pub resync: Duration,
}

pub(crate) fn spawn(
    config: &PolicyConfig,
    hcn: Arc<dyn Hcn>,
    context: RoleContext,
    inputs: &mut Inputs,
    tasks: &mut JoinSet<()>,
) {
    let (saver, saved) = Saver::open(&context);
    let first_load =
        if saved.is_some() { FirstLoad::MustBeFaultless } else { FirstLoad::MayHaveFaultyPolicies };
    let inputs = inputs.for_policy(first_load);
    let options = Options {
        allow_to_node: config.allow_to_node.clone(),
        peer_coalesce: config.peer_coalesce,
        resync: config.resync,
    };
    let role = PolicyRole {
        index: Index::new(config.more_node_addresses.clone()),
        reconciler: Reconciler::new(options, saved, Instant::now()),
        peer_watch: PeerWatch::new(config.peer_watch_linger),
        remote_pods_wanted: inputs.remote_pods_wanted,
        reporter: Reporter::new(&context, inputs.cluster, tasks),
        status: context.status,
        saver,
    };
    tasks.spawn(role.run(hcn, inputs.changes));
}

struct PolicyRole {
    index: Index,
    reconciler: Reconciler,
    peer_watch: PeerWatch,
    remote_pods_wanted: watch::Sender<bool>,
    reporter: Reporter,
    status: RoleStatus,
    saver: Saver,
}

impl PolicyRole {
    async fn run(mut self, hcn: Arc<dyn Hcn>, mut changes: mpsc::UnboundedReceiver<Vec<Change>>) {
        let mut calls = JoinSet::new();
        let mut batches = Vec::new();
        loop {
            let now = Instant::now();
            for job in self.reconciler.jobs(now) {
                let hcn = hcn.clone();
                calls.spawn_blocking(move || job.run(&*hcn));
            }
            self.saver.save_if_due(self.reconciler.plan(), now);
            self.publish(now);

            // The deadline is never more than a second off, which also serves the other timers.
            tokio::select! {
                () = tokio::time::sleep_until(self.reconciler.deadline(now).into()) => {}
                () = self.saver.finished() => {}
                Some(first) = calls.join_next() => {
                    for result in std::iter::once(first).chain(std::iter::from_fn(|| calls.try_join_next())) {
                        let Ok(done) = result else { return };
                        self.finish(done);
                    }
                }
                count = changes.recv_many(&mut batches, CHANGES_AT_ONCE) => {
                    if count == 0 {
                        return;
                    }
                    self.absorb(batches.drain(..).flatten());
                }
            }
        }
    }

    fn absorb(&mut self, changes: impl Iterator<Item = Change>) {
        let was_complete = self.index.pending().is_empty();
        let mut policies_changed = false;
        for change in changes {
            policies_changed |= matches!(change, Change::Policies(_));
            self.index.apply(change);
        }
        if policies_changed {
            self.reporter.policies(self.index.policies());
        }
        let Some(update) = self.index.flush() else { return };
        let now = Instant::now();
        self.reconciler.apply(&update, now);
        let only_peers_changed =
            was_complete && update.endpoints.is_empty() && update.node_addresses.is_none();
        self.saver.changed(only_peers_changed, now);
        if update.node_addresses.is_some_and(|addresses| addresses.is_empty()) {
            tracing::warn!(
                "the node has no known address, so isolated pods refuse its probes; see --node-ip"
            );
        }
    }

    fn finish(&mut self, done: Done) {
        self.reporter.call(&done);
        self.reconciler.finish(done, Instant::now());
    }

    fn publish(&mut self, now: Instant) {
        let watching = self.peer_watch.update(self.index.wants_remote_pods(), now);
        if self.remote_pods_wanted.send_if_modified(|wanted| std::mem::replace(wanted, watching) != watching)
        {
            tracing::info!(watching, "the need to watch other nodes' pods changed");
        }
        let report = self.reconciler.report(now);
        self.reporter.node(&report, self.index.sizes(), watching, now);

        let lists: Vec<_> = self.index.pending().into_iter().map(list_name).collect();
        match report.waiting_for {
            _ if !lists.is_empty() => self.status.waiting_for(lists.join(", ")),
            Some(what) => self.status.waiting_for(what),
            None => self.status.ready(),
        }
    }
}

fn list_name(list: Pending) -> &'static str {
    match list {
        Pending::Node => "the Node named by --node",
        Pending::Policies => "the network policies",
        Pending::LocalPods => "this node's pods",
        Pending::Namespaces => "the namespaces",
        Pending::RemotePods => "other nodes' pods",
    }
}
