//! What the page shows, in the shape that `page/data.d.ts` describes. Its size follows the classes and the
//! rules, not the pairs of workloads.

use std::collections::BTreeMap;

use fairlead_manifests::Snapshot;
use fairlead_model::inventory::WorkloadName;
use fairlead_model::plan::{Action, TierKind};
use fairlead_model::pod::Pod;
use fairlead_model::policy::Direction;
use fairlead_policy_analysis::usage::Usage;
use fairlead_policy_analysis::{
    Cause, ClusterView, Ends, Matrix, MatrixPeer, Party, PortTable, WorkloadPods,
};
use serde::Serialize;

use super::numbered::Numbered;
use super::usage::{Traffic, UsageData};
use crate::text::{self, plain};

/// The positions of the two external peers.
pub const ADDRESSES: usize = 0;
pub const OTHER_PODS: usize = 1;
const EXTERNAL: [(&str, &str); 2] = [
    (
        "IP addresses",
        "Addresses that no pod has, such as the internet's. Traffic from a pod's own node is always allowed.",
    ),
    (
        "Other pods",
        "Pods that the input lacks, whose own policies are unknown. One that is labelled like a workload of \
         its namespace gets that workload's access too.",
    ),
];

#[derive(Default, Serialize)]
pub struct Data {
    peers: Vec<Peer>,
    groups: Numbered<Vec<usize>>,
    ends: Numbered<End>,
    connections: Vec<Connection>,
    matches: Vec<Match>,
    sources: Numbered<Source>,
    policies: usize,
    namespace: Option<String>,
    warnings: Vec<String>,
    usage: Option<UsageData>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Peer {
    Workload {
        namespace: String,
        name: String,
        kind: String,
        has_replicas: bool,
        isolated_by: Vec<usize>,
    },
    External {
        namespace: (),
        name: &'static str,
        description: &'static str,
    },
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct End {
    groups: Vec<usize>,
    label: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Connection {
    from: usize,
    to: usize,
    ports: String,
    all_ports: bool,
    is_exception: bool,
    rules: Vec<usize>,
}

#[derive(Serialize)]
struct Match {
    from: usize,
    to: usize,
    rules: Vec<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Source {
    name: String,
    direction: &'static str,
    location: String,
}

impl Data {
    pub fn of(
        snapshot: &Snapshot,
        view: &ClusterView<'_>,
        namespace: Option<&str>,
        warnings: &[String],
        traffic: Option<&Traffic<'_>>,
    ) -> Self {
        let mut data = Self {
            policies: snapshot.policies.len() + snapshot.cluster_policies.len(),
            namespace: namespace.map(plain),
            warnings: warnings.iter().map(plain).collect(),
            ..Self::default()
        };
        data.peers
            .extend(EXTERNAL.map(|(name, description)| Peer::External {
                namespace: (),
                name,
                description,
            }));
        let mut positions = BTreeMap::new();
        for (name, workload) in &view.groups {
            positions.insert(name, data.peers.len());
            let isolated_by = data.sources(snapshot, &isolating(view, workload));
            data.peers.push(Peer::Workload {
                namespace: plain(&name.name.namespace),
                name: plain(&name.name.name),
                kind: plain(&name.kind),
                has_replicas: name.kind != WorkloadName::POD,
                isolated_by,
            });
        }

        let (matrix, matches) = Matrix::with_rules(view, namespace);
        let mut groups = Vec::new();
        for members in &matrix.connections.groups {
            let peers = members.iter().filter_map(|member| match member {
                MatrixPeer::Workload(name) => positions.get(name).copied(),
                _ => None,
            });
            groups.push(data.groups.number(peers.collect()));
        }
        for block in &matrix.connections.blocks {
            let connection = Connection {
                from: data.block_end(&block.from, &groups),
                to: data.block_end(&block.to, &groups),
                ports: block.ports.to_string(),
                all_ports: block.ports == PortTable::all(),
                is_exception: false,
                rules: data.sources(snapshot, &block.causes),
            };
            data.connections.push(connection);
        }
        for block in &matches {
            let found = Match {
                from: data.block_end(&block.from, &groups),
                to: data.block_end(&block.to, &groups),
                rules: data.sources(snapshot, &block.causes),
            };
            data.matches.push(found);
        }
        for exposure in &matrix.exposure {
            let (sources, destinations) = exposure.ends();
            for (from, to) in sources
                .iter()
                .flat_map(|from| destinations.iter().map(move |to| (from, to)))
            {
                let connection = Connection {
                    from: data.party_end(from, &positions),
                    to: data.party_end(to, &positions),
                    ports: plain(exposure.ports_text()),
                    all_ports: exposure.ports == PortTable::all(),
                    is_exception: exposure.ports.is_empty() && exposure.named_ports.is_empty(),
                    rules: data.sources(snapshot, &exposure.causes),
                };
                data.connections.push(connection);
            }
        }
        if let Some(traffic) = traffic {
            let usage = Usage::of(view, &snapshot.nodes, &matrix, traffic.record, namespace);
            let sources = |causes: &[Cause<'_>]| data.sources(snapshot, causes);
            data.usage = Some(UsageData::of(
                &usage,
                traffic,
                &positions,
                EXTERNAL.len(),
                sources,
            ));
        }
        data
    }

    /// `groups` has our number for each of the matrix's groups.
    fn block_end(&mut self, ends: &Ends, groups: &[usize]) -> usize {
        match ends {
            Ends::Groups(listed) => self.ends.number(End {
                groups: listed.iter().map(|group| groups[*group]).collect(),
                label: None,
            }),
            Ends::Outside(addresses) => self.end(vec![ADDRESSES], Some(text::addresses(addresses))),
        }
    }

    fn party_end(&mut self, party: &Party<'_>, positions: &BTreeMap<&WorkloadName, usize>) -> usize {
        match party {
            Party::Workloads(names) => {
                let peers = names.iter().filter_map(|name| positions.get(name).copied());
                self.end(peers.collect(), None)
            }
            Party::Pods(_) => self.end(vec![OTHER_PODS], Some(plain(party))),
            Party::Nodes(_) | Party::Domains(_) => self.end(vec![ADDRESSES], Some(plain(party))),
            Party::Outside(addresses) => self.end(vec![ADDRESSES], Some(text::addresses(addresses))),
        }
    }

    fn end(&mut self, peers: Vec<usize>, label: Option<String>) -> usize {
        let groups = vec![self.groups.number(peers)];
        self.ends.number(End { groups, label })
    }

    fn sources(&mut self, snapshot: &Snapshot, causes: &[Cause<'_>]) -> Vec<usize> {
        let source = |cause: &Cause<'_>| {
            let direction = cause.direction.name();
            let location = snapshot.location(cause.policy, cause.rule.map(|rule| (cause.direction, rule)));
            Source {
                name: match cause.tier {
                    TierKind::NetworkPolicy => plain(cause),
                    tier => plain(format_args!("{cause} ({tier:?} {:?})", cause.action)),
                },
                direction,
                location: plain(location),
            }
        };
        causes
            .iter()
            .map(|cause| self.sources.number(source(cause)))
            .collect()
    }
}

/// A workload counts as isolated in a direction only if all its pods are. A Deny is listed if it selects any.
fn isolating<'a>(view: &ClusterView<'a>, workload: &WorkloadPods<'a>) -> Vec<Cause<'a>> {
    let pods = view.distinct(workload.pods.iter().copied());
    let mut causes = Vec::new();
    for direction in Direction::BOTH {
        let by_pod: Vec<Vec<_>> = pods
            .iter()
            .map(|pod| view.cluster.isolating(pod, direction).collect())
            .collect();
        if by_pod.iter().all(|policies| !policies.is_empty()) {
            causes.extend(by_pod.iter().flatten().map(|(policy, _)| Cause {
                tier: TierKind::NetworkPolicy,
                policy: &policy.name,
                direction,
                rule: None,
                action: Action::Deny,
                is_denial: true,
            }));
        }
        for &policy in view.cluster.cluster_policies() {
            let selects =
                |pod: &&Pod| pod.is_on_pod_network() && view.cluster.is_selected(&policy.subject, pod);
            let rules = policy.rules[direction].iter();
            let denies =
                rules.filter(|rule| rule.action == Action::Deny && workload.pods.iter().any(selects));
            causes.extend(denies.map(|rule| Cause {
                tier: policy.tier.into(),
                policy: &policy.name,
                direction,
                rule: Some(rule.index),
                action: Action::Deny,
                is_denial: true,
            }));
        }
    }
    causes
}
